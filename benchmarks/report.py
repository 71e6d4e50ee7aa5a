"""How long `copt report` takes from start to end, on made-up results."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from copt.scores import score

METHODS = ["copt-ail", "ail", "bc", "iq-learn", "ppil", "filter", "hype", "dac", "sqil", "copt-ail-paper", "csil"]


def made_up_runs(
    tasks: Sequence[str], methods: Sequence[str], seeds: int, settings: Sequence[dict[str, Any]] = ({},)
) -> list[dict[str, Any]]:
    """Finished entries of results.json, with noisy rising curves and every diagnostic."""
    rng = np.random.default_rng(0)
    runs = []
    for (t, task), (m, method), setting, seed in product(enumerate(tasks), enumerate(methods), settings, range(seeds)):
        steps = np.arange(1 if method == "bc" else 21) * 5000
        expert, pace = 1000.0 - 90 * (t % 8), 2e4 * (1 + m / 3) * rng.lognormal(0, 0.3)
        level = 1 - 0.8 * np.exp(-steps / pace) + rng.normal(0, 0.03, len(steps))
        names = ["policy_reward", "expert_reward", "state_distance", "held_out_action_error"]
        values = np.array([level, 1.1 + 0 * level, 1.2 - level, 1.1 - level]) + rng.normal(0, 0.05, (4, len(steps)))
        seconds = 20 + steps / rng.uniform(300, 400)
        runs.append(
            {
                **{"env": task, "method": method, "seed": seed, "settings": setting, "status": "finished"},
                **{"env_steps": int(steps[-1]), "budget": 100_000, "num_demos": 10, "demos_hash": task},
                **{"mean_return": expert * level[-1], "expert_return": expert, "score": score(level[-1], 1.0)},
                "wall_s": seconds[-1],
                "wall_curve": seconds.tolist(),
                "curve": np.c_[steps, expert * level].tolist(),
                "metrics": {f"diagnostics/{n}": np.c_[steps, v].tolist() for n, v in zip(names, values, strict=True)},
            }
        )
    return runs


def measure(quick: bool) -> dict[str, Any]:
    tasks = [f"task-{index}" for index in range(8)]
    grid = [
        {"actor_lr": rate, "batch_size": size} for rate, size in product(np.geomspace(1e-4, 1e-2, 7), [64, 128, 256])
    ]
    cases = {"small": made_up_runs(tasks[:1], METHODS[:3], 1)}
    if not quick:
        cases["comparison"] = made_up_runs(tasks, METHODS, 6)
        cases["sweep"] = made_up_runs(tasks, METHODS[:1], 3, grid)
    figures: dict[str, Any] = {}
    for name, runs in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "results.json").write_text(json.dumps({"runs": runs}))
            wall, cpu = time.perf_counter(), sum(os.times()[:4])
            subprocess.run([sys.executable, "-m", "copt_service", "report", folder], check=True, capture_output=True)
            wall, cpu = time.perf_counter() - wall, sum(os.times()[:4]) - cpu
            figures[name] = {"runs": len(runs), "wall_s": wall, "cpu_s": cpu}
    return figures
