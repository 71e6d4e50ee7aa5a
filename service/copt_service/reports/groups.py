"""Which runs may be pooled: only different seeds of one method, with the same settings, budget and demonstrations."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from copt.scores import score
from copt_service.reports.sources import RunResult
from copt_service.reports.statistics import Estimate, mean
from copt_service.results import headline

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
    metric: str
    """What the task's runs are judged by first: "success_rate", "return", or, with neither, "end_distance"."""
    runs: list[RunResult] = field(default_factory=list)

    @property
    def complete(self) -> list[RunResult]:
        return [run for run in self.runs if run.complete]

    def finals(self, metric: str) -> np.ndarray:
        """Each finished seed's last value. Empty unless all have one, since those that do may be the better ones."""
        values = [run.final(metric) for run in self.complete]
        return np.array([] if None in values else values, float)

    def final(self, metric: str) -> Estimate | None:
        """The mean of `finals`, with its interval."""
        if not len(values := self.finals(metric)):
            return None
        parts = (part for part in mean(values) if part is not None)
        return Estimate(*(min(1.0, max(0.0, part)) if metric == "success_rate" else part for part in parts))

    @property
    def scale(self) -> str:
        """The figure by which tasks are compared, on which 1 is as good as the demonstrations or better."""
        return "success_rate" if self.metric == "success_rate" else "score"

    @property
    def expert_returns(self) -> set[float]:
        """The levels that this group's returns may be compared with."""
        if any(run.why_no_score for run in self.runs):
            return set()
        return {run.expert_return for run in self.runs if run.expert_return is not None}

    def times_to_target(self, clock: str) -> list[float]:
        """Per evaluated run, the time of its first success rate, or else score, of 0.9; infinity if it had none."""
        if self.metric == "success_rate":
            curves = [run.evaluations(clock, "success_rate") for run in self.runs]
        else:
            scored = [run for run in self.runs if run.expert_return and self.expert_returns]
            curves = [[(x, score(y, run.expert_return) or 0) for x, y in run.evaluations(clock)] for run in scored]
        return [next((x for x, y in curve if y >= TARGET - 1e-12), math.inf) for curve in curves if curve]


def by(key: Callable[[T], K], items: Iterable[T]) -> dict[K, list[T]]:
    """`items` split by `key`, in the order of first appearance."""
    parts = defaultdict(list)
    for item in items:
        parts[key(item)].append(item)
    return dict(parts)


def task_metric(runs: list[RunResult]) -> str:
    """What one task's runs are judged by. A file from another tool may give a success rate without a curve."""
    evaluated = [run for run in runs if run.evaluated]
    if evaluated and all(run.success_rate is not None for run in evaluated):
        return "success_rate"
    return "end_distance" if headline([vars(run) for run in evaluated]) == "end_distance" else "return"


def group_runs(runs: list[RunResult]) -> list[Group]:
    """Groups in the order of task and label. A seed that comes again is no new sample, so it starts another group."""
    groups: dict[tuple[str, Variant], Group] = {}
    metrics = {env: task_metric(own) for env, own in by(lambda run: run.env, runs).items()}
    seen: Counter[tuple[str, str, int]] = Counter()
    for run, label in zip(runs, _named(runs, _labels(runs)), strict=True):
        seen[run.env, label, run.seed] += 1
        repeat = seen[run.env, label, run.seed]
        key = run.env, Variant(run.method, label if repeat == 1 else f"{label} [repeat {repeat}]")
        groups.setdefault(key, Group(*key, metrics[run.env])).runs.append(run)
    return [groups[key] for key in sorted(groups)]


def _labels(runs: list[RunResult]) -> list[str]:
    """For each run, its method and the conditions that set it apart."""
    apart = _differences(runs)
    # Three digits read best, but must not make two settings look like one.
    labels = [_label(run.method, values, ".3g") for run, values in zip(runs, apart, strict=True)]
    exact = [_label(run.method, values, "") for run, values in zip(runs, apart, strict=True)]
    return labels if len(set(labels)) == len(set(exact)) else exact


def _named(runs: list[RunResult], labels: list[str]) -> list[str]:
    """Where several experiments ran a method on one task and cannot be pooled, their names tell its runs apart."""
    contested = set()
    for (_, method), part in by(lambda i: (runs[i].env, runs[i].method), range(len(runs))).items():
        pooled = len({labels[i] for i in part}) == 1 and len({runs[i].seed for i in part}) == len(part)
        if not pooled and len({runs[i].experiment for i in part}) > 1:
            contested.add(method)
    named = list(labels)
    for name, part in by(lambda i: runs[i].experiment, range(len(runs)) if contested else ()).items():
        for index, label in zip(part, _labels([runs[i] for i in part]), strict=True):
            if runs[index].method in contested:
                named[index] = f"{name}: {label}"
    return named


def _differences(runs: list[RunResult]) -> list[dict[str, Any]]:
    """For each run, its values of the conditions that differ within some task."""
    sets = by(lambda run: (run.env, run.num_demos), runs)
    demo_sets = {key: list(dict.fromkeys(filter(None, map(_demos, part)))) for key, part in sets.items()}

    def setup(run: RunResult) -> dict[str, Any]:
        # A number, not the hash, so that the first set of one task lines up with the first of another.
        demo_set = (demos := _demos(run)) and demo_sets[run.env, run.num_demos].index(demos) + 1
        budget = run.budget or (run.status == "finished" and run.env_steps)
        used = {"env_steps": not run.offline and budget, "num_demos": run.num_demos, "demo set": demo_set}
        return run.env_spec | {key: value for key, value in used.items() if value}

    def tuning(run: RunResult) -> dict[str, Any]:
        swept = {key.rpartition(".")[2]: value for key, value in run.settings.items()}
        start_and_stop = {"init": run.init_hash and run.init_hash[:6], "stop": run.stop}
        return {**start_and_stop, **run.hyperparameters, **(swept if len(swept) == len(run.settings) else run.settings)}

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


def _demos(run: RunResult) -> str | float | None:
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


def _merit(group: Group) -> list[float]:
    """The mean of the group's headline figure, with more being better, and then its mean return."""
    finals = [group.finals(group.metric) * (-1 if group.metric == "end_distance" else 1), group.finals("return")]
    return [values.mean() if len(values) else -math.inf for values in finals]


def leading(groups: list[Group], per_method: int) -> list[Group]:
    """The groups of each method's best variants by last results, so that a large sweep still gives legible figures."""
    tasks = by(lambda group: group.task, groups)
    standing: dict[Variant, float] = defaultdict(float)
    for rivals in tasks.values():
        ranked = sorted(rivals, key=_merit)
        for place, group in enumerate(ranked, 1):
            standing[group.variant] += place / len(ranked)
    methods = by(lambda variant: variant.method, sorted(standing, key=lambda variant: -standing[variant]))
    best = {variant for variants in methods.values() for variant in variants[:per_method]}
    # A random search may draw other settings for each task, and no method may vanish from a task for that.
    for part in by(lambda group: (group.task, group.variant.method), groups).values():
        if best.isdisjoint(group.variant for group in part):
            best.add(max((group.variant for group in part), key=lambda variant: standing[variant]))
    return [group for group in groups if group.variant in best]
