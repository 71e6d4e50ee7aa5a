"""Resuming: what a snapshot of training holds, and when it may be restored."""

from __future__ import annotations

import json
from collections import deque
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from copt import migrations
from copt.errors import InputError
from copt.redaction import masked
from copt.rollout.sampler import Cursor
from copt.spaces import Spaces
from copt.training.evaluator import Candidate, Queued
from copt.training.plan import Plan
from copt.training.snapshot_format import Snapshot

if TYPE_CHECKING:
    from copt.training.trainer import Trainer

SnapshotSource = Snapshot | bytes | str | Path
"""A snapshot, its file's contents, or that file's path."""

_TRAINER_FIELDS = ("env_steps", "wall_s", "evaluated_at", "errors", "tracebacks")


def take(trainer: Trainer) -> bytes:
    """`capture` as the contents of a file."""
    return bytes(capture(trainer))


def capture(trainer: Trainer) -> Snapshot:
    """The trainer's whole state. It first waits for the evaluations that are under way.

    Camera frames are not copied, so write the snapshot before training goes on.
    """
    plan, evaluator, cursors = trainer.plan, trainer.evaluator, trainer.collector.cursors
    evaluator.collect(keep=0)
    groups = {
        "agent": trainer.learner.state(),
        "acting": trainer.acting,
        "actions": {key: cursor.actions for key, cursor in cursors.items()},
        "memory": {key: cursor.memory for key, cursor in cursors.items()},
    }

    def stored(candidate: Candidate) -> list[Any]:
        run, env_steps, networks = candidate
        groups.update({f"run {run} at {env_steps} {name}": weights for name, weights in networks.items()})
        return [run, env_steps, list(networks)]

    facts = {name: getattr(trainer, name) for name in _TRAINER_FIELDS} | {
        "identity": _identity(plan),
        "settings": _settings(plan),
        "demos": plan.demos and plan.demos.digest(),
        "stop": plan.stop and plan.stop.targets,
        "episodes": {key: cursor.episode for key, cursor in cursors.items()},
        "evaluations": evaluator.curves,
        "eval_steps": evaluator.steps,
        "handed_out_at": evaluator.handed_out_at,
        "best": [stored(candidate) for candidate in evaluator.best.values()],
        "stopped": [stored(candidate) for candidate in evaluator.stopped.values()],
        "queue": [[stored(queued.candidate), queued.entry] for queued in evaluator.queue],
    }
    return Snapshot(facts, groups)


def restore(trainer: Trainer, source: SnapshotSource) -> None:
    """Put the trainer into the state of a snapshot, after checking that it belongs to the same plan."""
    snapshot = source if isinstance(source, Snapshot) else Snapshot.read(source)
    facts, groups = snapshot.facts, snapshot.groups
    plan, evaluator = trainer.plan, trainer.evaluator
    if facts["identity"] != _identity(plan):
        raise InputError(f"The checkpoint is of {facts['identity']}, not of {_identity(plan)}.")
    from_version_1 = facts["version"] == 1
    facts = _from_version_1(facts, plan) if from_version_1 else facts
    _require_same_settings(facts["settings"], _settings(plan))

    def candidate(run: int, env_steps: int, names: list[str]) -> Candidate:
        return Candidate(run, env_steps, {name: groups.get(f"run {run} at {env_steps} {name}", {}) for name in names})

    trainer.learner.load_state(groups["agent"])
    for name in _TRAINER_FIELDS:
        setattr(trainer, name, facts[name])
    evaluator.curves, evaluator.steps = facts["evaluations"], facts["eval_steps"]
    evaluator.handed_out_at = facts["handed_out_at"]
    evaluator.best, evaluator.stopped = ({x[0]: candidate(*x) for x in facts[name]} for name in ("best", "stopped"))
    evaluator.queue = deque(Queued(candidate(*each), entry) for each, entry in facts["queue"])
    trainer.read_learner()
    trainer.acting = groups["acting"]
    trainer.collector.failures = {}
    trainer.collector.cursors = {
        key: Cursor(episode, *(groups[name][key] for name in ("actions", "memory") if name in groups))
        for key, episode in facts["episodes"].items()
    }
    if facts["stop"] != (plan.stop and plan.stop.targets):
        # A run can go on under another condition, unless the rest of its stack has trained on without it.
        behind = {run: each for run, each in evaluator.stopped.items() if each.env_steps < trainer.env_steps}
        evaluator.stopped = behind if len(plan.runs) > 1 else {}
    if from_version_1:  # of its evaluated policies, only one from its very last step still exists
        current = [
            run
            for run, curve in enumerate(evaluator.curves)
            if curve[-1:] and curve[-1]["env_steps"] == trainer.env_steps
        ]
        evaluator.best = {run: trainer.latest(run) for run in current}
    if plan.demos and facts["demos"] not in (None, plan.demos.digest()):
        trainer.notify("The checkpoint was trained on other demonstrations. It keeps its own input scaling.")


def _identity(plan: Plan) -> list[Any]:
    return [plan.spec.id, [[run.method.name, run.seed] for run in plan.runs]]


def _settings(plan: Plan) -> dict[str, Any]:
    """What has to stay the same for training to carry on, as it reads back from JSON."""
    settings = {
        "env": plan.spec.public(),
        "envs_per_run": plan.envs_per_run,
        "architecture": asdict(plan.architecture),
        "hyperparameters": [masked(run.method.settings()) for run in plan.runs],
    }
    return _as_read(settings)


def _as_read(values: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(values, default=lambda value: type(value).__name__))


def _require_same_settings(stored: dict[str, Any], current: dict[str, Any]) -> None:
    spaces = Spaces.from_dict(stored["architecture"]["spaces"])  # with the fields that it is too old to have
    pairs = [
        *zip(map(migrations.hyperparameters, stored["hyperparameters"]), current["hyperparameters"], strict=True),
        (stored["env"], current["env"]),
        ({"envs_per_run": stored["envs_per_run"]}, {"envs_per_run": current["envs_per_run"]}),
        (stored["architecture"] | {"spaces": _as_read(asdict(spaces))}, current["architecture"]),
    ]
    for old, new in pairs:
        if changed := [
            f"{key}={old[key]!r:.80}, not {new[key]!r:.80}" for key in new if old.get(key, new[key]) != new[key]
        ]:
            raise InputError(f"The checkpoint was taken with {'; '.join(changed)}. Resume it with its own settings.")


def _from_version_1(facts: dict[str, Any], plan: Plan) -> dict[str, Any]:
    """Version 1 kept no settings. All that is known of them is that it used no option added since.

    Options that only change how rows are drawn, cloned or rewarded leave its networks as valid as they were.
    """
    harmless = "early_bias", "pretrain_decay", "pretrain_likelihood", "pretrain_early_bias"
    older = [{key: getattr(run.method, key) for key in harmless} for run in plan.runs]
    return facts | {
        "settings": _settings(plan) | {"hyperparameters": older},
        "evaluated_at": facts["examined"],
        "handed_out_at": facts["env_steps"],
        "tracebacks": [None for _ in plan.runs],
        "evaluations": [[{"success_rate": None} | entry for entry in curve] for curve in facts["evaluations"]],
        "demos": None,
        "stop": None,
        "best": [],
        "stopped": [],
        "queue": [],
    }
