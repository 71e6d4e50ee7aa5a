"""A video for each run of an experiment, beside one of its demonstrations."""

import re
from collections.abc import Collection
from pathlib import Path

from copt.core.policy import Policy
from copt.demos.dataset import Demos
from copt.envs import EnvSpec
from copt.errors import InputError
from copt_service.credentials import with_secrets
from copt_service.reports.groups import by
from copt_service.reports.sources import RunResult
from copt_service.reports.video import Camera


def filming_order(runs: list[RunResult]) -> list[RunResult]:
    """The runs that have a policy: each method's best on each task, then the second best of each, and so on."""
    rivals = by(lambda run: (run.env, run.method), (run for run in runs if run.policy))
    ranked = [
        sorted(part, key=lambda run: (not run.complete, -(run.success_rate or 0), -(run.mean_return or 0)))
        for part in rivals.values()
    ]
    places = [(place, run) for part in ranked for place, run in enumerate(part)]
    return [run for _, run in sorted(places, key=lambda pair: (pair[0], pair[1].env))]


def film_run(camera: Camera, folder: Path, run: RunResult, *, suffix: str = ".gif", trusted: Collection[str]) -> Path:
    """Write FOLDER/videos/NAME.gif. Only environment ids in `trusted` may import a module."""
    policy = Policy.load(folder / str(run.policy))
    spec = EnvSpec(**with_secrets(policy.info["env"], folder))
    if spec.imports_code and spec.id not in trusted:
        raise InputError(f"Filming this policy would import {spec.id!r}. If you trust it, name it with --env.")
    name = re.sub(r"[^\w.=,+-]", "_", run.name or Path(str(run.policy)).name)
    path = folder / "videos" / f"{name}{suffix}"
    demo = Demos.load(folder / run.demos).episodes[0].state if run.demos and (folder / run.demos).is_file() else None
    camera.film(policy.act, spec, path, label=f"{run.method}, seed {run.seed}", demo=demo)
    return path
