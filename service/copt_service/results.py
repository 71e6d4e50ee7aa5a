"""results.json: one entry for each environment, method, setting and seed."""

import json
from pathlib import Path
from typing import Any

from copt.errors import InputError
from copt.redaction import masked
from copt.scores import score
from copt_service.scoring import why_no_score

VERSION = 2
RunEntry = dict[str, Any]
Results = dict[str, Any]

METRICS = {
    "success_rate": "success rate",
    "return": "return",
    "end_distance": "end distance",
    "state_distance": "state distance",
}
"""What policies can be ranked by, with the words for each. Of a distance, less is better."""
CLEARLY_WORSE = 0.1
"""Of a success rate in points, and of anything else as a share of the best value."""


def new_run(**identity: Any) -> RunEntry:
    """The entry of a run that has not started."""
    return identity | {
        "status": "pending",
        "error": None,
        "env_steps": 0,
        "updates": 0,
        "eval_steps": 0,
        "wall_s": 0.0,
        "checkpoint_steps": None,
        "stop": None,
        "stopped_at": None,
        "init": None,
        "init_hash": None,
        "used_task_reward": False,
        "success_rate": None,
        "mean_return": None,
        "expert_return": None,
        "score": None,
        "why_no_score": None,
        "expert_steps": None,
        "expert_ended": None,
        "episode_limit": None,
        "num_demos": None,
        "demos": None,
        "demos_hash": None,
        "doubts": [],
        "notices": [],
        "policy": None,
        "best_policy": None,
        "best_env_steps": None,
        "best_by": None,
        "mlflow_run_id": None,
        "curve": [],
        "success_curve": [],
        "wall_curve": [],
        "metrics": {},
    }


def add_evaluation(run: RunEntry, evaluation: dict[str, Any]) -> None:
    """Extend the run's curves. Points from this step on are dropped first: a restarted run passes them again."""
    step = int(evaluation["env_steps"])
    kept = sum(before < step for before, _ in run["curve"])
    run["curve"][kept:] = [[step, evaluation["mean_return"]]]
    run["wall_curve"][kept:] = [evaluation["wall_s"]]
    for points in (run["success_curve"], *run["metrics"].values()):
        while points and points[-1][0] >= step:
            points.pop()
    for name, value in evaluation["metrics"].items():
        run["metrics"].setdefault(name, []).append([step, value])
    run["mean_return"], run["success_rate"] = evaluation["mean_return"], evaluation.get("success_rate")
    if run["success_rate"] is not None:
        run["success_curve"].append([step, run["success_rate"]])
    run["why_no_score"] = why_no_score(run)
    run["score"] = score_of(run, run["mean_return"])


def score_of(run: RunEntry, mean_return: float | None) -> float | None:
    """The score of one of the run's returns, unless it would mislead."""
    return None if run["why_no_score"] else score(mean_return, run["expert_return"])


def series(run: RunEntry, metric: str) -> list[tuple[int, float]]:
    """(environment steps, value) of one of `METRICS` at each evaluation that has it."""
    curves = {"return": run["curve"], "success_rate": run["success_curve"]}
    points = curves[metric] if metric in curves else run["metrics"].get(f"diagnostics/{metric}", [])
    return [(step, value) for step, value in points if step is not None and value is not None]


def headline(runs: list[RunEntry]) -> str:
    """The metric that tells most about all these runs: success, else return, else, with no reward, the end distance."""
    evaluated = [run for run in runs if run["curve"]]
    if evaluated and all(run["success_curve"] for run in evaluated):
        return "success_rate"
    rewarded = any(run["expert_return"] or any(value for _, value in run["curve"]) for run in evaluated)
    return "end_distance" if not rewarded and any(series(run, "end_distance") for run in evaluated) else "return"


def decline(run: RunEntry) -> str | None:
    """In words, how the last policy compares with the best one, if it is clearly worse."""
    metric = run["best_by"]
    values = dict(series(run, metric)) if metric in METRICS else {}
    if run["best_env_steps"] not in values:
        return None
    best, last = values[run["best_env_steps"]], values[max(values)]
    lost = last - best if metric.endswith("distance") else best - last
    if lost <= 0 or lost < CLEARLY_WORSE * (1 if metric == "success_rate" else abs(best)) - 1e-9:
        return None
    return f"{METRICS[metric]} {last:.2f}, against {best:.2f} at {run['best_env_steps']:,} steps"


def is_over(run: RunEntry) -> bool:
    """Whether resuming leaves this run alone. One that diverged would do so again; other failures get a try."""
    return run["status"] in ("finished", "pruned") or (run["error"] or "").startswith("diverged")


def is_extended(run: RunEntry, budget: int, stop: dict[str, float] | None) -> bool:
    """Whether a finished run has more to do under this budget and this rule for stopping."""
    good_enough = run["stopped_at"] is not None and run["stop"] == stop
    return run["status"] == "finished" and run["env_steps"] < budget and not good_enough


def exit_status(results: Results) -> int:
    """0 if all went to plan, 130 after a stop, and 1 if anything failed."""
    if results["status"] == "stopped":
        return 130
    return int(results["status"] != "finished")


def read_runs(path: Path) -> list[RunEntry]:
    """The entries of a results.json in today's form. Version 1 had fewer keys, and secrets in clear text."""
    runs = read_versioned(path, VERSION)["runs"]
    return [new_run() | run | {key: masked(run[key]) for key in ("env_spec", "hyperparameters")} for run in runs]


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """One of the JSON files in an experiment's folder, of any version up to `newest`."""
    try:
        document = json.loads(path.read_bytes())
        found = document["version"]
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"There is no {path}. Name the folder that `copt run` wrote.") from None
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"Cannot read {path} ({error!r:.100}). Restore it, or start a new experiment.") from None
    if found not in range(1, newest + 1):
        raise InputError(f"{path} has format version {found!r}, and this copt reads up to {newest}. Upgrade copt.")
    return document
