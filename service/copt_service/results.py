"""results.json: one entry for each environment, method, setting and seed."""

import json
from pathlib import Path
from typing import Any

from copt.errors import InputError

VERSION = 1
Run = dict[str, Any]
Results = dict[str, Any]


def score(mean_return: float | None, expert_return: float | None) -> float | None:
    """1 at the expert's return. It is return / expert where the expert's is positive, and always rises with return."""
    if mean_return is None or not expert_return:
        return None
    return mean_return / expert_return if expert_return > 0 else 2 - mean_return / expert_return


def new_run(**identity: Any) -> Run:
    return identity | {
        "status": "pending",
        "error": None,
        "env_steps": 0,
        "updates": 0,
        "eval_steps": 0,
        "wall_s": 0.0,
        "checkpoint_steps": None,
        "mean_return": None,
        "expert_return": None,
        "score": None,
        "num_demos": None,
        "demos": None,
        "demos_hash": None,
        "policy": None,
        "mlflow_run_id": None,
        "curve": [],
        "wall_curve": [],
        "metrics": {},
    }


def add_evaluation(run: Run, evaluation: dict[str, Any]) -> None:
    """Extend the run's curves. Points from this step on are dropped first: a restarted run passes them again."""
    step = int(evaluation["env_steps"])
    kept = sum(before < step for before, _ in run["curve"])
    run["curve"][kept:] = [[step, evaluation["mean_return"]]]
    run["wall_curve"][kept:] = [evaluation["wall_s"]]
    for series in run["metrics"].values():
        while series and series[-1][0] >= step:
            series.pop()
    for name, value in evaluation["metrics"].items():
        run["metrics"].setdefault(name, []).append([step, value])
    run["mean_return"] = evaluation["mean_return"]
    run["score"] = score(run["mean_return"], run["expert_return"])


def is_over(run: Run) -> bool:
    """Whether resuming leaves this run alone. One that diverged would do so again; other failures get a try."""
    return run["status"] in ("finished", "pruned") or (run["error"] or "").startswith("diverged")


def exit_status(results: Results) -> int:
    """0 if all went to plan, 130 after a stop, and 1 if anything failed."""
    if results["status"] == "stopped":
        return 130
    return int(results["status"] != "finished")


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """One of the JSON files in an experiment's folder."""
    try:
        document = json.loads(path.read_bytes())
        found = document["version"]
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"There is no {path}. Name the folder that `copt run` wrote.") from None
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"Cannot read {path} ({error!r:.100}). Restore it, or start a new experiment.") from None
    if found != version:
        raise InputError(f"{path} has format version {found!r}, and this copt reads {version}. Upgrade copt.")
    return document
