"""What each feature costs through Python, the command line and a job, on a small and a large input.

Training is kept very short, so that the figures show what reading, checking, sending and starting cost. The CPU time
is that of every process, the cluster's included. `python -m benchmarks.features camera` times single features.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks import feature_task

COPT = [sys.executable, "-P", "-m", "copt_service"]
EPISODES = {"small": 10, "large": 2000}
EPISODES_WITH_CAMERA = {"small": 10, "large": 200}
ENVS = {"small": 8, "large": 256}
FEATURES = ("named-parts", "goal", "no-actions", "camera", "many-envs")
STEPS = 256
SHORT = {"pretrain_steps": 50, "learning_starts": 128, "random_steps": 0}
SHORT |= {"camera_pretrain_steps": 20, "completion_steps": 20}
TRAIN = f"""
import copt, json
keys = json.load(open("experiment.yaml"))
options = {{key: keys[key] for key in ("hyperparameters", "stop", "init") if key in keys}}
options |= {{"envs_per_run": keys["resources"]["envs_per_runner"], "eval_episodes": 2, "env_steps": {STEPS}}}
trainer = copt.train(copt.EnvSpec(**keys["env"]), keys["demos"], **options)
assert not any(trainer.errors), trainer.errors
trainer.policy().save("trained")
"""


def prepare(feature: str, size: str, folder: Path) -> None:
    """Write the task, its recordings and the experiment."""
    shutil.copy(feature_task.__file__, folder)
    camera, files = feature == "camera", ["a.hdf5", "b.hdf5"][: 1 + (feature == "named-parts")]
    episodes = (EPISODES_WITH_CAMERA if camera else EPISODES)["small" if feature == "many-envs" else size]
    for seed, name in enumerate(files):
        share = episodes // len(files)
        feature_task.record(folder / name, share, camera=camera, actions=feature != "no-actions", seed=seed)
    env: dict[str, Any] = {"id": "feature_task:Point", "kwargs": {"camera": camera}}
    keys: dict[str, Any] = {
        "env": {"id": "feature_task:points"} if feature == "many-envs" else env,
        "demos": files,
        "env_steps": STEPS,
        "hyperparameters": SHORT,
        "evaluation": {"episodes": 2},
        "resources": {"cpus": 1, "envs_per_runner": ENVS[size] if feature == "many-envs" else 1},
        "report": False,
    }
    (experiment := folder / "experiment.yaml").write_text(json.dumps(keys))
    if feature == "goal":
        timed([[sys.executable, "-c", TRAIN]], folder)
        (folder / "trained").rename(folder / "start")
        keys |= {"init": "start", "stop": {"success_rate": 0.9}, "hyperparameters": SHORT | {"task_weight": 0.1}}
        experiment.write_text(json.dumps(keys))


def cpu_seconds() -> dict[int, float]:
    """What each living descendant of this process has used."""
    used = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            used[process.pid] = sum(process.cpu_times()[:2])
    return used


def timed(commands: Sequence[Sequence[str]], folder: Path) -> dict[str, float]:
    """Run commands in turn. `JOB` in one stands for the first line that the one before printed."""
    before, seen, started, job = cpu_seconds(), {}, time.monotonic(), ""
    env = os.environ | {"OMP_NUM_THREADS": "1", "MLFLOW_TRACKING_URI": f"sqlite:///{folder.parent}/mlflow.db"}
    for command in commands:
        words = [job if word == "JOB" else word for word in command]
        with (folder / "log").open("w") as log, subprocess.Popen(words, cwd=folder, env=env, stdout=log) as process:
            while process.poll() is None:
                seen.update(cpu_seconds())
                time.sleep(0.25)
        if process.returncode:
            raise RuntimeError(f"{words} failed:\n{(folder / 'log').read_text()}")
        job = (folder / "log").read_text().partition("\n")[0]
    cpu_s = sum(used - before.get(pid, 0) for pid, used in seen.items())
    return {"wall_s": round(time.monotonic() - started, 1), "cpu_s": round(cpu_s, 1)}


@contextmanager
def cluster(folder: Path) -> Iterator[str]:
    """`copt serve` on free ports of this machine, and the address of its Jobs API."""
    log, command = folder / "serve.log", [*COPT, "serve", "--port=0", "--ray-port=0", "--mlflow-port=0"]
    with log.open("w") as output, subprocess.Popen(command, cwd=folder, stdout=output, stderr=output) as server:
        try:
            while not (found := re.search(r"Ray Jobs: (\S+)", log.read_text())):
                if server.poll() is not None:
                    raise RuntimeError(log.read_text())
                time.sleep(0.5)
            yield found[1]
        finally:
            server.send_signal(signal.SIGINT)


def measure(quick: bool, features: Sequence[str] = FEATURES) -> dict[str, Any]:
    """The quick form takes only the small inputs."""
    figures: dict[str, Any] = {}
    with tempfile.TemporaryDirectory(prefix="copt-bench-") as scratch:
        cases = [Path(scratch, f"{feature}.{size}") for feature in features for size in list(EPISODES)[: 2 - quick]]

        def note(case: Path, route: str, *commands: Sequence[str]) -> None:
            figures.setdefault(case.name, {})[route] = timed(commands, case)
            print(case.name, route, figures[case.name][route], file=sys.stderr, flush=True)

        for case in cases:
            case.mkdir()
            prepare(case.stem, case.suffix[1:], case)
            note(case, "python", [sys.executable, "-c", TRAIN])
            note(case, "command", [*COPT, "run", "experiment.yaml", "--out=ran"])
        with cluster(Path(scratch)) as address:
            for case in cases:
                submit = [*COPT, "submit", "experiment.yaml", "--follow", f"--address={address}"]
                note(case, "job", submit, [*COPT, "jobs", "fetch", "JOB", "--out=fetched", f"--address={address}"])
    return figures


if __name__ == "__main__":
    print(json.dumps(measure(quick=False, features=sys.argv[1:] or FEATURES), indent=1))
