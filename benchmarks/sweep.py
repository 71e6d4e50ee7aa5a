"""Whether a sweep of 200 tiny trials completes through `copt run`, and what a trial costs beyond its training."""

import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from copt_service.results import Results

TINY = "env_steps=200 pretrain_steps=20 env.max_episode_steps=100 hyperparameters.width=32 evaluation.episodes=1"


@dataclass
class Watched:
    results: Results
    exit_status: int
    wall_s: float
    memory: list[tuple[int, float]]
    """Once a second while training: the first run's steps, and the megabytes (PSS) of all the command's processes."""


def watch_quickstart(overrides: str) -> Watched:
    """Run the quickstart with these overrides in a scratch folder, with an MLflow store of its own."""
    with tempfile.TemporaryDirectory(prefix="copt-bench-") as folder:
        file, log, memory = Path(folder, "out/results.json"), Path(folder, "log"), []
        command = [sys.executable, "-m", "copt_service", "run", "quickstart", f"--out={file.parent}", "report=false"]
        env = os.environ | {"MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db"}
        started = time.monotonic()
        with (
            log.open("wb") as output,
            psutil.Popen(command + overrides.split(), env=env, stdout=output, stderr=output) as process,
        ):
            while process.poll() is None:
                time.sleep(1)
                with suppress(psutil.Error, FileNotFoundError):
                    pss = sum(each.memory_full_info().pss for each in [process, *process.children(recursive=True)])
                    runs = json.loads(file.read_bytes())["runs"]
                    if any(run["status"] == "running" for run in runs):
                        memory.append((runs[0]["env_steps"], pss / 1e6))
        if not file.exists():
            raise RuntimeError(log.read_text())
        return Watched(json.loads(file.read_bytes()), process.returncode, time.monotonic() - started, memory)


def measure(quick: bool) -> dict[str, Any]:
    trials = 12 if quick else 200
    watched = watch_quickstart(f"seeds=1..{trials} stack=false resources.device=cpu {TINY}")
    runs, startup_s = watched.results["runs"], watched.results["startup_s"]
    return {
        "trials": trials,
        "finished": sum(run["status"] == "finished" for run in runs),
        "mlflow_runs": len({run["mlflow_run_id"] for run in runs} - {None}),
        "exit_status": watched.exit_status,
        "wall_s": watched.wall_s,
        "startup_s": startup_s,
        "wall_s_per_trial": (watched.wall_s - startup_s) / trials,
        "median_training_s": median(run["wall_s"] for run in runs),
        "peak_pss_mb": max((pss for _, pss in watched.memory), default=None),
    }
