"""Which runs may be pooled: only different seeds of one method, with the same settings, budget and demonstrations."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from copt_service.reports.sources import Run
from copt_service.reports.statistics import Estimate, mean
from copt_service.results import score

TARGET = 0.9
K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


@dataclass(frozen=True, order=True)
class Variant:
    """A method, with whatever sets these runs apart from others in the report. One line of a figure."""

    method: str
    label: str


@dataclass
class Group:
    """The seeds of one variant on one task."""

    task: str
    variant: Variant
    runs: list[Run] = field(default_factory=list)

    @property
    def complete(self) -> list[Run]:
        return [run for run in self.runs if run.complete]

    @property
    def returns(self) -> np.ndarray:
        return np.array([run.mean_return for run in self.complete], float)

    @property
    def scores(self) -> np.ndarray:
        return np.array([run.score for run in self.complete if run.score is not None], float)

    @property
    def expert_returns(self) -> set[float]:
        return {run.expert_return for run in self.runs if run.expert_return is not None}

    @property
    def final_return(self) -> Estimate | None:
        return mean(self.returns) if len(self.returns) else None

    @property
    def final_score(self) -> Estimate | None:
        return mean(self.scores) if len(self.scores) else None

    def times_to_target(self, clock: str) -> list[float]:
        """Per evaluated run, the time of its first evaluation at 90% of the expert; infinity if it never got there."""
        return [
            next((x for x, y in points if (score(y, run.expert_return) or 0) >= TARGET - 1e-12), math.inf)
            for run in self.runs
            if run.expert_return and (points := run.evaluations(clock))
        ]


def by(key: Callable[[T], K], items: Iterable[T]) -> dict[K, list[T]]:
    """`items` split by `key`, in the order of first appearance."""
    parts = defaultdict(list)
    for item in items:
        parts[key(item)].append(item)
    return dict(parts)


def group_runs(runs: list[Run]) -> list[Group]:
    """Groups in the order of task and label. A seed that comes again is no new sample, so it starts another group."""
    apart = _differences(runs)
    # Three digits read best, but must not make two settings look like one.
    labels = [_label(run.method, values, ".3g") for run, values in zip(runs, apart, strict=True)]
    exact = [_label(run.method, values, "") for run, values in zip(runs, apart, strict=True)]
    groups: dict[tuple[str, Variant], Group] = {}
    seen: Counter[tuple[str, str, int]] = Counter()
    for run, label in zip(runs, labels if len(set(labels)) == len(set(exact)) else exact, strict=True):
        seen[run.env, label, run.seed] += 1
        repeat = seen[run.env, label, run.seed]
        key = run.env, Variant(run.method, label if repeat == 1 else f"{label} [repeat {repeat}]")
        groups.setdefault(key, Group(*key)).runs.append(run)
    return [groups[key] for key in sorted(groups)]


def _differences(runs: list[Run]) -> list[dict[str, Any]]:
    """For each run, its values of the conditions that differ within some task."""
    sets = by(lambda run: (run.env, run.num_demos), runs)
    demo_sets = {key: list(dict.fromkeys(filter(None, map(_demos, part)))) for key, part in sets.items()}

    def setup(run: Run) -> dict[str, Any]:
        # A number, not the hash, so that the first set of one task lines up with the first of another.
        demo_set = (demos := _demos(run)) and demo_sets[run.env, run.num_demos].index(demos) + 1
        used = {"env_steps": not run.offline and run.budget, "num_demos": run.num_demos, "demo set": demo_set}
        return run.env_spec | {key: value for key, value in used.items() if value}

    def tuning(run: Run) -> dict[str, Any]:
        swept = {key.rpartition(".")[2]: value for key, value in run.settings.items()}
        return {**run.hyperparameters, **(swept if len(swept) == len(run.settings) else run.settings)}

    shared = set().union(*(_varying(map(setup, part)) for part in by(lambda run: run.env, runs).values()))
    own: dict[str, set[str]] = defaultdict(set)
    for (_, method), part in by(lambda run: (run.env, run.method), runs).items():
        swept = {key.rpartition(".")[2] for run in part for key in run.settings}
        own[method] |= _varying(map(tuning, part), even_if_absent=swept)
    return [
        {key: value for key, value in setup(run).items() if key in shared}
        | {key: value for key, value in tuning(run).items() if key in own[run.method]}
        for run in runs
    ]


def _demos(run: Run) -> str | float | None:
    """What identifies a run's demonstrations. Without a hash, another expert return means other demonstrations."""
    return run.demos_hash if "demos_hash" in run.model_fields_set else run.expert_return


def _varying(rows: Iterable[dict[str, Any]], even_if_absent: Iterable[str] = ()) -> set[str]:
    values = defaultdict(set)
    for row in rows:
        for key, value in (dict.fromkeys(even_if_absent, "") | row).items():
            values[key].add(value if isinstance(value, int | float | str) else json.dumps(value, sort_keys=True))
    return {key for key, seen in values.items() if len(seen) > 1}


def _label(method: str, values: dict[str, Any], digits: str) -> str:
    words = [f"{key}={format(v, digits) if isinstance(v, float) else v}" for key, v in sorted(values.items())]
    return f"{method} ({', '.join(words)})" if words else method


def leading(groups: list[Group], per_method: int) -> list[Group]:
    """The groups of each method's best variants by final return, so that a large sweep still gives legible figures."""
    tasks = by(lambda group: group.task, groups)
    standing: dict[Variant, float] = defaultdict(float)
    for rivals in tasks.values():
        ranked = sorted(rivals, key=lambda group: group.returns.mean() if group.complete else -math.inf)
        for place, group in enumerate(ranked, 1):
            standing[group.variant] += place / len(ranked)
    methods = by(lambda variant: variant.method, sorted(standing, key=lambda variant: -standing[variant]))
    best = {variant for variants in methods.values() for variant in variants[:per_method]}
    # A random search may draw other settings for each task, and no method may vanish from a task for that.
    for part in by(lambda group: (group.task, group.variant.method), groups).values():
        if best.isdisjoint(group.variant for group in part):
            best.add(max((group.variant for group in part), key=lambda variant: standing[variant]))
    return [group for group in groups if group.variant in best]
