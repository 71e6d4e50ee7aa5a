"""Runs an experiment to its end on Tune, or carries one on. Importing this package imports neither Ray nor torch."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from copt.errors import InputError
from copt_service.cluster import connect
from copt_service.experiment import Experiment, secret_of
from copt_service.output import check_creatable, check_room, check_unused, claim_folder, locked
from copt_service.results import Results
from copt_service.tuning.signals import stop_signals
from copt_service.yaml_input import key_form, parse_override

__all__ = [
    "check_experiment",
    "check_resumable",
    "delete_checkpoints",
    "preview_experiment",
    "resume_experiment",
    "run_experiment",
]

OnResults = Callable[[Path], None] | None
_MAY_CHANGE = re.compile(
    r"env_steps|tasks\..+\.env_steps|(resources|checkpoints|stop)(\..+)?|evaluation\.runners|report|video|code"
)


def check_experiment(experiment: Experiment) -> None:
    """Raise InputError for whatever is wrong with the experiment, short of not fitting a cluster. Needs no Ray."""
    from copt_service.tuning.plan import check_drafts, first_drafts, prepare_tasks

    with _importable(experiment.code):
        check_drafts(first_drafts(experiment, prepare_tasks(experiment), "cpu"))


def check_resumable(overrides: Sequence[str]) -> None:
    """Refuse overrides that would make the checkpoints those of another experiment. A secret may be given again."""
    for override in overrides:
        key = ".".join(map(key_form, parse_override(override)[0]))
        if not _MAY_CHANGE.fullmatch(key) and not secret_of(override):
            raise InputError(
                f"{key} cannot change on resuming; only env_steps, tasks.TASK.env_steps, stop, resources, checkpoints, "
                "evaluation.runners, report, video and code can. Start a new experiment with `copt run`, and give "
                "it init=POLICY to go on from a policy of this one."
            )


def preview_experiment(experiment: Experiment, out: Path | None = None) -> str:
    """Make every check of `run_experiment`, and describe the runs, resources and time. Nothing is written."""
    check_unused(out)
    check_creatable(out or Path("copt-runs"), "Choose another --out")
    with _importable(experiment.code), connect():
        from copt_service.tuning.preview import preview

        return preview(experiment)


def run_experiment(
    experiment: Experiment, out: Path | None = None, on_results: OnResults = None, *, started: float | None = None
) -> Results:
    """Run into the new folder `out`, and return what its results.json holds. Call it on the main thread.

    It uses the Ray that is running, else the cluster of the surrounding job, else a private one. SIGINT and SIGTERM
    stop it after a last checkpoint. `on_results` is given the path of results.json each time that is written.
    `startup_s` and the printed clock count from this call, or from `started`, an earlier `time.monotonic()`.
    """
    started = started or time.monotonic()
    check_unused(out)
    with _importable(experiment.code), connect():
        from copt_service.tuning.driver import Driver
        from copt_service.tuning.plan import planned

        # NumPy's threads spin while they wait for a core, and Ray's processes are still starting on the others.
        with threadpool_limits(1, "blas"):
            driver = Driver(planned(experiment))
        with locked(folder := claim_folder(out, experiment.name)), stop_signals() as stop:
            check_unused(folder)  # another command may have been given the same folder at the same moment
            return driver.run(folder, stop, started, on_results)


def resume_experiment(
    out: Path,
    overrides: Sequence[str] = (),
    on_results: OnResults = None,
    *,
    started: float | None = None,
    secrets: Mapping[str, Any] | None = None,
    moved: bool = False,
) -> Results:
    """Carry on from the checkpoints of the experiment in `out`. Otherwise like `run_experiment`.

    `secrets` gives the experiment's secrets by dotted path, where this machine has not kept them. A copy of a folder
    gets checkpoints and MLflow runs of its own, unless `moved` says that it takes the original's place.
    """
    started = started or time.monotonic()
    check_resumable(overrides)
    from copt_service.tuning.driver import Driver
    from copt_service.tuning.resuming import resumed, stored_experiment

    experiment = stored_experiment(out, overrides, secrets or {})
    with locked(out):
        check_room(out)
        with _importable(experiment.code), connect():
            driver = Driver(resumed(out.resolve(), experiment, moved=moved), moved=moved)
            with stop_signals() as stop:
                return driver.run(out.resolve(), stop, started, on_results)


def delete_checkpoints(out: Path) -> None:
    """Remove the checkpoints of the experiment in `out` and of its experts, wherever they are, and its kept secrets."""
    from copt_service.tuning.resuming import delete_stored

    for folder in (out, *out.glob("experts*")):
        if (folder / "settings.json").exists():
            delete_stored(folder)


@contextmanager
def _importable(folder: str | None) -> Iterator[None]:
    """Let this process, and those that it starts meanwhile, import the user's modules in `folder`."""
    before = os.environ.get("PYTHONPATH", "")
    if folder:
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [before, folder]))
        sys.path.append(folder)
    try:
        yield
    finally:
        if folder:
            os.environ["PYTHONPATH"] = before
            sys.path.remove(folder)
