"""The diagnostics that need no true reward, and how well each tracks true success or return where there is one."""

from dataclasses import dataclass

import numpy as np

from copt_service.reports.groups import by, task_metric
from copt_service.reports.sources import RunResult
from copt_service.reports.statistics import spearman

# In each of these, lower should mean closer to the expert.
DISTANCES = {
    "end_distance": "Distance from the recordings' last states",
    "reward_gap": "Learned reward: expert minus learner",
    "state_distance": "Distance to the demonstrations' states",
    "held_out_action_error": "Action error on held-out demonstrations",
    "demo_action_error": "Action error on the training demonstrations",
}


def series(run: RunResult, name: str) -> list[tuple[float, float]]:
    """(environment steps, value) of one diagnostic."""
    if name == "reward_gap":
        learner = dict(series(run, "policy_reward"))
        return [(x, y - learner[x]) for x, y in series(run, "expert_reward") if x in learner]
    return sorted((x, y) for x, y in run.metrics.get(f"diagnostics/{name}", []) if x is not None and y is not None)


def against_truth(run: RunResult, name: str, truth: str = "return") -> list[tuple[float, float]]:
    """(true return or success rate, diagnostic) at each evaluation that has both."""
    values = dict(run.evaluations("steps", truth))
    return [(values[x], y) for x, y in series(run, name) if x in values]


@dataclass(frozen=True)
class Agreement:
    """Rank correlation of success, or else return, with minus a distance on one task: 1 is perfect, 0 no guide."""

    diagnostic: str
    task: str
    runs: int
    within_runs: float | None
    """Over one run's evaluations, median over the runs: does it show whether this run is improving?"""
    between_runs: float | None
    """Over the runs' last evaluations: does it pick the better run?"""


def agreements(runs: list[RunResult]) -> list[Agreement]:
    """Distances to different demonstrations cannot be ranked together, so each set counts as a task."""
    tasks: dict[str, list[RunResult]] = {}
    for env, own in sorted(by(lambda run: run.env, filter(_is_diagnosed, runs)).items()):
        sets = list(by(lambda run: (run.num_demos, run.demos_hash), own).values())
        tasks |= {env if len(sets) == 1 else f"{env} (demonstrations {n})": part for n, part in enumerate(sets, 1)}
    found = []
    for name in DISTANCES:
        for task, part in tasks.items():
            truth = "success_rate" if task_metric(part) == "success_rate" else "return"
            pairs = [np.array(points) * [1, -1] for run in part if (points := against_truth(run, name, truth))]
            if pairs:
                within = median([spearman(*points.T) for points in pairs])
                between = spearman(*np.transpose([points[-1] for points in pairs]))
                found.append(Agreement(name, task, len(pairs), within, between))
    return found


def _is_diagnosed(run: RunResult) -> bool:
    return any(name.startswith("diagnostics/") for name in run.metrics)


def median(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.median(known)) if known else None
