"""Which settings to try, which runs to stop early, and which settings won.

Everything is worked out from the entries of results.json, so a resumed search needs no state of its own.
"""

import json
import math
from collections.abc import Iterator
from itertools import product
from random import Random
from statistics import fmean
from typing import Any

import numpy as np

from copt_service.results import RunEntry, headline, series
from copt_service.search_settings import Asha, Dimension, Search

Candidate = dict[str, Any]
ATTEMPTS = 20


def _draw(dimension: Dimension, rng: Random) -> Any:
    if dimension.choice:
        return rng.choice(dimension.choice)
    if dimension.integer:
        return rng.randint(*dimension.integer)
    low, high = dimension.extremes
    value = math.exp(rng.uniform(math.log(low), math.log(high))) if dimension.log_uniform else rng.uniform(low, high)
    return min(high, max(low, value))


def candidates(search: Search, names: list[str]) -> Iterator[Candidate]:
    """The grid, or the random sample, over those dimensions that `names` lists. Repeats are left out."""
    if search.algorithm == "grid":
        for values in product(*(search.space[name].extremes for name in names)):
            yield dict(zip(names, values, strict=True))
        return
    seen: set[str] = set()
    for index in range(search.samples * ATTEMPTS):
        # A stream for each dimension, so that methods with different hyperparameters try the same values.
        drawn = {name: _draw(search.space[name], Random(f"{search.seed} {index} {name}")) for name in names}
        if len(seen) < search.samples and (key := json.dumps(drawn)) not in seen:
            seen.add(key)
            yield drawn


def proposals(search: Search, names: list[str], runs: list[RunEntry]) -> Iterator[Candidate]:
    """Untried settings from Optuna's TPE sampler, best guess first, given one method's runs so far."""
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

    def distribution(dimension: Dimension) -> BaseDistribution:
        if dimension.choice:
            return CategoricalDistribution(dimension.extremes)
        low, high = dimension.extremes
        if dimension.integer:
            return IntDistribution(low, high)
        return FloatDistribution(low, high, log=bool(dimension.log_uniform))

    tried = by_candidate(search, runs)
    if len(tried) >= search.samples or not names:
        return
    space = {name: distribution(search.space[name]) for name in names}
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    seed = Random(f"{search.seed} {len(tried)}").getrandbits(32)
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=min(10, max(3, search.samples // 3)))
    study = optuna.create_study(direction="maximize", sampler=sampler)
    metric = merit_metric(search, runs)
    for key, group in tried.items():
        if all(run["status"] in ("finished", "pruned", "failed") for run in group):
            value = _merit(metric, group)
            study.add_trial(optuna.trial.create_trial(params=json.loads(key), distributions=space, value=value))
    for _ in range(ATTEMPTS):
        if _key(search, proposed := study.ask(space).params) not in tried:
            yield proposed
    yield from (drawn for drawn in candidates(search, names) if _key(search, drawn) not in tried)


def _key(search: Search, settings: Candidate) -> str:
    return json.dumps({name: settings[name] for name in search.space if name in settings})


def by_candidate(search: Search, runs: list[RunEntry]) -> dict[str, list[RunEntry]]:
    groups: dict[str, list[RunEntry]] = {}
    for run in runs:
        groups.setdefault(_key(search, run["settings"]), []).append(run)
    return groups


def metric_of(search: Search, runs: list[RunEntry]) -> str:
    """What the search judges by, with `auto` decided from the runs so far."""
    return headline(runs) if search.metric == "auto" else search.metric


def merit_metric(search: Search, runs: list[RunEntry]) -> str:
    """What candidates are ranked by over all tasks."""
    return _return_or_score(runs) if (metric := metric_of(search, runs)) == "return" else metric


def _return_or_score(runs: list[RunEntry]) -> str:
    """Scores weigh tasks alike, but only if every candidate has them can they replace returns."""
    return "score" if all(run["score"] is not None for run in runs if run["mean_return"] is not None) else "return"


def _series(metric: str, run: RunEntry) -> list[tuple[int, float]]:
    """The metric at each evaluation, signed so that more is better."""
    sign = -1 if metric.endswith("distance") else 1
    return [(step, sign * value) for step, value in series(run, metric) if math.isfinite(value)]


def _merit(metric: str, runs: list[RunEntry]) -> float:
    """The mean last value over a candidate's tasks and seeds. A failure is worst."""
    if metric == "score":
        values = [run["score"] for run in runs]
    else:
        values = [points[-1][1] if (points := _series(metric, run)) else None for run in runs]
    return -math.inf if None in values or any(run["status"] == "failed" for run in runs) else fmean(values)


def best_settings(search: Search, runs: list[RunEntry]) -> dict[str, Candidate]:
    """For each method, the candidate whose finished runs did best, among those that lost the fewest runs on the way."""
    best = {}
    for method in dict.fromkeys(run["method"] for run in runs):
        own = [run for run in runs if run["method"] == method]
        ranks, metric = {}, merit_metric(search, own)
        # Success rates often tie, at 0 or at 1.
        tiebreak = _return_or_score(own) if metric == "success_rate" else metric
        for key, group in by_candidate(search, own).items():
            if (finished := [run for run in group if run["status"] == "finished"]) and key != "{}":
                ranks[key] = len(finished), _merit(metric, finished), _merit(tiebreak, finished)
        if ranks:
            best[method] = json.loads(max(ranks, key=ranks.__getitem__))
    return best


def should_prune(search: Search, asha: Asha, run: RunEntry, runs: list[RunEntry], since: int) -> bool:
    """ASHA's rule (Li et al., 2020), for the rungs that `run` has passed after step `since`.

    A run competes with those of its own task and method only, which Tune's single bracket would not respect.
    """
    peers = [other for other in runs if all(other[key] == run[key] for key in ("env", "method", "num_demos"))]
    metric = metric_of(search, runs)
    rung = float(asha.grace_steps or max(1, run["budget"] // 9))
    while rung * math.sqrt(asha.reduction) <= run["budget"]:  # nearer the end, stopping saves too little
        if rung > since and (own := _value_at(metric, run, rung)) is not None:
            others = [
                value for peer in peers if peer is not run and (value := _value_at(metric, peer, rung)) is not None
            ]
            if others and own < np.quantile(others, 1 - 1 / asha.reduction):
                return True
        rung *= asha.reduction
    return False


def _value_at(metric: str, run: RunEntry, rung: float) -> float | None:
    return next((value for step, value in _series(metric, run) if step >= rung), None)
