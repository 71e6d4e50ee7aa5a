"""Comparing variants over several tasks."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from copt_service.reports.groups import Group, Variant, by
from copt_service.reports.statistics import Estimate, improvement, iqm

MAX_RIVALS = 16


@dataclass(frozen=True)
class Comparison:
    """Variants' last results on the tasks that they share: success rates where a task has them, and else scores."""

    tasks: list[str]
    measure: str
    """What `scores` are, in words."""
    scores: dict[Variant, list[np.ndarray]]
    """For each variant with a finished run on every one of `tasks`, its seeds' scores on each. Best IQM first."""
    iqm: dict[Variant, Estimate]
    beats: dict[tuple[Variant, Variant], Estimate]
    """For each pair among the best `MAX_RIVALS`, the probability that the first beats the second."""
    left_out: list[str]
    """The tasks and variants that could not take part."""


def compare(groups: list[Group]) -> Comparison | None:
    """Compare on the largest set of tasks that some variant has scores on: averages over unlike sets mean nothing."""
    scored = by(lambda group: group.variant, (group for group in groups if len(group.finals(group.scale))))
    if not scored:
        return None
    suites = by(lambda variant: tuple(group.task for group in scored[variant]), scored)
    tasks = max(suites, key=lambda suite: (len(suite), len(suites[suite])))
    scores = {variant: [group.finals(group.scale) for group in scored[variant]] for variant in suites[tasks]}
    iqms = {variant: iqm(seeds) for variant, seeds in scores.items()}
    scores = dict(sorted(scores.items(), key=lambda item: -iqms[item[0]].value))
    beats = {(a, b): improvement(scores[a], scores[b]) for a, b in combinations(list(scores)[:MAX_RIVALS], 2)}
    left_out = {group.task for group in groups if group.task not in tasks}
    left_out |= {group.variant.label for group in groups if group.variant not in scores}
    scales = sorted({group.scale for group in groups if group.task in tasks}, reverse=True)
    measure = " or ".join(scale.replace("_", " ") for scale in scales)
    return Comparison(list(tasks), measure, scores, iqms, beats, sorted(left_out))
