"""Rates through `copt run` on walker-run: one run, a stack, and the published settings. Meant for a GPU."""

import tempfile
from pathlib import Path
from typing import Any

from benchmarks.sweep import watch_quickstart
from benchmarks.workload import DEVICE
from copt_service.bench import WALKER, random_demos, steady_rate

GPU_CASES = (("copt-ail", 1, 18_000), ("copt-ail", 64, 4500), ("copt-ail-paper", 1, 8000))
CPU_CASES = (("copt-ail", 1, 900), ("copt-ail", 4, 900))


def measure(quick: bool) -> dict[str, Any]:
    """Only a full measurement compiles. Each run is evaluated on one episode, four times."""
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        demos = Path(folder, "demos.npz")
        random_demos(WALKER).save(demos)
        for method, runs, steps in GPU_CASES if DEVICE.type == "cuda" else CPU_CASES:
            watched = watch_quickstart(
                f"env={WALKER} demos={demos} method={method} seeds=1..{runs} stack=true env_steps={steps} "
                f"pretrain_steps=250 evaluation.every={steps // 3} evaluation.episodes=1 resources.compile={not quick}"
            )
            run = watched.results["runs"][0]
            steps_per_s = steady_rate([steps for steps, _ in run["curve"]], run["wall_curve"])
            figures[f"{method}, stack of {runs}"] = {
                "steps_per_s": runs * steps_per_s,
                "updates_per_s": runs * steps_per_s * run["hyperparameters"]["updates_per_step"],
                "command_s": watched.wall_s,
            }
    return figures
