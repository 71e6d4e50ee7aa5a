"""`copt run --dry-run`: what an experiment would run, on what, and for about how long."""

import math
import time
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from copt.demos.dataset import Demos
from copt.demos.record import record_demos
from copt.local import trainer_for
from copt.methods import build_method
from copt.training.plan import Plan, Run
from copt_service.display import MOST_ROWS, counted, describe_settings, duration, table
from copt_service.experiment_keys import Experiment
from copt_service.tuning.plan import Launch, expert_experiments, planned
from copt_service.tuning.prints import first_lines_only
from copt_service.tuning.resources import fits
from copt_service.tuning.stored import TrialPlan
from copt_service.tuning.tasks import Prepared

SAMPLE_S = 1.0
"""How long pretraining, and then training, is timed for each method on each task."""
MOST_SAMPLES = 8
START_S = 15.0
"""For Ray, the trials' processes and the report."""


def preview(experiment: Experiment) -> str:
    """The description that `--dry-run` prints. Bad input raises InputError, as it would in a real run."""
    lines, total = [], 0.0
    for each in [*expert_experiments(experiment), experiment]:
        launch = planned(each, dry=True)
        with first_lines_only():
            seconds = _trial_seconds(launch)
        at_once = _trials_at_once(launch)
        rounds = each.search.samples if each.search and each.search.algorithm == "optuna" else 1
        total += START_S + max(max(seconds), rounds * sum(seconds) / min(at_once, rounds * len(seconds)))
        lines += [*_describe(launch, seconds, at_once, rounds), ""]
    return "\n".join(
        [
            *lines,
            f"Estimated time: about {duration(total)}, from a few seconds of training on this machine, uncompiled and "
            "without remote runners. `stop` and pruning can only shorten it.",
            "This was a dry run: nothing was written.",
        ]
    )


def _describe(launch: Launch, seconds: list[float], at_once: int, rounds: int) -> list[str]:
    trials, name = launch.plan.trials, launch.plan.experiment.name
    rows = [
        (run.name, launch.tasks[trial.task].task.label, run.method, describe_settings(run.settings), *cells)
        for trial, time_s in zip(trials, seconds, strict=True)
        for cells in [(str(trial.num_demos or ""), f"{trial.env_steps:,}", duration(time_s))]
        for run in trial.runs
    ]
    layouts = Counter(str(trial.layout) for trial in trials)
    lines = [f"{name}: {counted(len(rows), 'run')} in {counted(len(trials), 'trial')}"]
    lines += table([("run", "env", "method", "settings", "demos", "steps", "time"), *rows[:MOST_ROWS]])
    lines += [f"... and {len(rows) - MOST_ROWS:,} more."] * (len(rows) > MOST_ROWS)
    lines += [f"Optuna goes on to {rounds} candidates for each method."] * (rounds > 1)
    each = ", ".join(f"{counted(count, 'trial')} of {layout}" for layout, count in layouts.items())
    lines.append(f"Resources: {each}; {min(at_once, rounds * len(trials))} at a time on {launch.cluster}.")
    return lines + [f"{task.task.name}: {notice}" for task in launch.tasks.values() for notice in task.notices]


def _trials_at_once(launch: Launch) -> int:
    bundles, most = launch.plan.trials[0].layout.bundles(), launch.plan.experiment.resources.max_concurrent or 256
    return next((count for count in range(1, most) if not fits(bundles * (count + 1), launch.cluster.nodes)), most)


def _trial_seconds(launch: Launch) -> list[float]:
    """Each trial's time. One trial of a method on a task is timed, and stands for the others."""
    timed: dict[tuple[str, str], float] = {}
    for trial in launch.plan.trials:
        if (key := (trial.task, trial.runs[0].method)) not in timed:
            alike = [seconds for (_, method), seconds in timed.items() if method == key[1]]
            enough = alike and len(timed) >= MOST_SAMPLES
            timed[key] = max(alike) if enough else _time_run(launch, trial)
    # A CPU takes about as long for a stack as for its runs in turn, and a GPU takes 16 for the price of one.
    return [
        timed[trial.task, trial.runs[0].method] * math.ceil(len(trial.runs) / (16 if trial.layout.gpus else 1))
        for trial in launch.plan.trials
    ]


def _time_run(launch: Launch, trial: TrialPlan) -> float:
    """Time a little of each phase of the trial's first run, and scale each to its full length."""
    task, planned_run = launch.tasks[trial.task], trial.runs[0]
    method = build_method(planned_run.method, planned_run.hyperparameters)
    demos = _demonstrations(task) if method.needs_demos else None
    device = "cuda" if trial.layout.gpus and torch.cuda.is_available() else "cpu"
    options = {"envs_per_run": trial.layout.envs_per_run(len(trial.runs)), "eval_episodes": 1, "compile": False}
    plan = Plan.make([Run(method, 0)], task.task.spec, demos, env_steps=trial.env_steps, init=task.task.init, **options)  # type: ignore[arg-type]
    threads = torch.get_num_threads()
    torch.set_num_threads(trial.layout.threads)
    try:
        return _time_pretraining(plan, device) + _time_training(plan, device, trial, launch)
    finally:
        torch.set_num_threads(threads)


def _demonstrations(task: Prepared) -> Demos:
    """The task's own, or a stand-in of the same shape where its expert has yet to be trained."""

    def anything(obs: np.ndarray) -> np.ndarray:
        spaces = task.spaces
        if spaces.discrete:
            return np.zeros((len(obs), *spaces.action_shape), np.int64)
        return np.zeros((len(obs), len(spaces.low)), np.float32).clip(spaces.low, spaces.high)

    return task.demos or record_demos(anything, task.task.spec, 1)


_PRETRAINING = ("pretrain_steps", "critic_pretrain_steps", "offline_updates")
_WAITING = ("learning_starts", "random_steps", "actor_delay")


def _time_pretraining(plan: Plan, device: str) -> float:
    settings = plan.runs[0].method.settings()
    updates = sum(settings.get(name, 0) for name in _PRETRAINING if not (plan.init and name == "pretrain_steps"))
    if not updates:
        return 0.0
    trainer, start = trainer_for(plan, device), time.perf_counter()
    done = trainer.advance(SAMPLE_S)["pretrain_updates"]
    return (time.perf_counter() - start) * max(1, updates / max(1, done))


def _time_training(plan: Plan, device: str, trial: TrialPlan, launch: Launch) -> float:
    method = plan.runs[0].method
    settings = method.settings()
    at_once: dict[str, Any] = {name: min(1, settings[name]) for name in (*_PRETRAINING, *_WAITING) if name in settings}
    eager = Run(replace(method, **at_once), 0)
    trainer = trainer_for(replace(plan, runs=[eager], eval_every=max(1, plan.env_steps)), device)
    while True:  # through pretraining, to the first evaluation and the first round, which also warms up
        start = time.perf_counter()
        if (first := trainer.advance(0))["phase"] == "training":
            break
    first_s, start = time.perf_counter() - start, time.perf_counter()
    steps = 0 if first["done"] else trainer.advance(SAMPLE_S)["env_steps"] - first["env_steps"]
    step_s = (time.perf_counter() - start) / steps if steps else first_s / max(1, first["env_steps"])
    episode_s = max(0.0, first_s - step_s * first["env_steps"])
    episodes = launch.plan.experiment.evaluation.episodes * (1 + math.ceil(trial.env_steps / trial.eval_every))
    return step_s * trial.env_steps + episode_s * episodes
