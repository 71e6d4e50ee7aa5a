"""The diagnostics that need no true reward, and how well each tracks the true return where there is one."""

from dataclasses import dataclass

import numpy as np

from copt_service.reports.groups import by
from copt_service.reports.sources import Run
from copt_service.reports.statistics import spearman

# In each of these, lower should mean closer to the expert.
DISTANCES = {
    "reward_gap": "Learned reward: expert minus learner",
    "state_distance": "Distance to the demonstrations' states",
    "held_out_action_error": "Action error on held-out demonstrations",
    "demo_action_error": "Action error on the training demonstrations",
}


def series(run: Run, name: str) -> list[tuple[float, float]]:
    """(environment steps, value) of one diagnostic."""
    if name == "reward_gap":
        learner = dict(series(run, "policy_reward"))
        return [(x, y - learner[x]) for x, y in series(run, "expert_reward") if x in learner]
    return sorted((x, y) for x, y in run.metrics.get(f"diagnostics/{name}", []) if x is not None and y is not None)


def against_return(run: Run, name: str) -> list[tuple[float, float]]:
    """(true return, diagnostic) at each evaluation that has both."""
    returns = dict(run.evaluations("steps"))
    return [(returns[x], y) for x, y in series(run, name) if x in returns]


@dataclass(frozen=True)
class Agreement:
    """Rank correlation of the true return with minus a distance, on one task: 1 is perfect and 0 is no guide."""

    diagnostic: str
    task: str
    runs: int
    within_runs: float | None
    """Over one run's evaluations, median over the runs: does it show whether this run is improving?"""
    between_runs: float | None
    """Over the runs' last evaluations: does it pick the better run?"""


def agreements(runs: list[Run]) -> list[Agreement]:
    """Distances to different demonstrations cannot be ranked together, so each set counts as a task."""
    tasks: dict[str, list[Run]] = {}
    for env, own in sorted(by(lambda run: run.env, filter(_is_diagnosed, runs)).items()):
        sets = list(by(lambda run: (run.num_demos, run.demos_hash), own).values())
        tasks |= {env if len(sets) == 1 else f"{env} (demonstrations {n})": part for n, part in enumerate(sets, 1)}
    found = []
    for name in DISTANCES:
        for task, part in tasks.items():
            pairs = [np.array(points) * [1, -1] for run in part if (points := against_return(run, name))]
            if pairs:
                within = median([spearman(*points.T) for points in pairs])
                between = spearman(*np.transpose([points[-1] for points in pairs]))
                found.append(Agreement(name, task, len(pairs), within, between))
    return found


def _is_diagnosed(run: Run) -> bool:
    return any(name.startswith("diagnostics/") for name in run.metrics)


def median(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.median(known)) if known else None
