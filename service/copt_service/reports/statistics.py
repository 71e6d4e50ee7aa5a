"""The statistics of a report, on plain arrays. Every interval is a 95% one, and one seed gives none.

Those across tasks follow Agarwal et al. (2021), "Deep reinforcement learning at the edge of the statistical
precipice". They take `tasks`: one array of per-seed values for each task. Each task weighs the same, however many
seeds it has.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

RESAMPLES = 2000
Tasks = Sequence[np.ndarray]


class Estimate(NamedTuple):
    value: float
    low: float | None = None
    high: float | None = None


class Band(NamedTuple):
    """An estimate at each point of a curve."""

    value: np.ndarray
    low: np.ndarray | None = None
    high: np.ndarray | None = None

    def scalar(self) -> Estimate:
        return Estimate(*(float(part) for part in self if part is not None))


def mean(values: np.ndarray) -> Estimate:
    """The mean with Student's t interval, which unlike a bootstrap is not too narrow for three seeds."""
    n, centre = len(values), float(values.mean())
    if n < 2:
        return Estimate(centre)
    half = float(stdtrit(n - 1, 0.975) * values.std(ddof=1) / np.sqrt(n))
    return Estimate(centre, centre - half, centre + half)


def align(curves: Sequence[ArrayLike]) -> tuple[np.ndarray, np.ndarray]:
    """A grid over the range of x that all [(x, y), ...] curves cover, and each interpolated on it: [seeds, grid]."""
    points = [np.asarray(curve, float).T for curve in curves]
    grid = np.unique(np.concatenate([x for x, _ in points]))
    grid = grid[(grid >= max(x[0] for x, _ in points)) & (grid <= min(x[-1] for x, _ in points))]
    if len(grid) > (most := np.clip(max(len(x) for x, _ in points), 60, 200)):
        grid = np.linspace(grid[0], grid[-1], most)
    return grid, np.array([np.interp(grid, x, y) for x, y in points])


def mean_band(values: np.ndarray) -> Band:
    """The mean of [seeds, grid] with a bootstrap interval. With two or three seeds that is their range."""
    return _percentiles(_shares([values])[0] @ values, [values])


def iqm(tasks: Tasks) -> Estimate:
    """Interquartile mean: the mean of the middle half of all runs. A run on a quartile counts in part."""
    weights = np.concatenate([np.full(len(seeds), 1 / len(seeds) / len(tasks)) for seeds in tasks])
    values = np.concatenate([seeds[draw] for seeds, draw in zip(tasks, _draws(tasks), strict=True)], axis=1)
    order = values.argsort(1)
    mass = np.diff(weights[order].cumsum(1).clip(0.25, 0.75), prepend=0.25)
    return _percentiles(2 * (mass * np.take_along_axis(values, order, 1)).sum(1), tasks).scalar()


def profile(tasks: Tasks, thresholds: np.ndarray) -> Band:
    """Performance profile: the share of runs that score above each threshold."""
    shares = [share @ (seeds[:, None] > thresholds) for seeds, share in zip(tasks, _shares(tasks), strict=True)]
    return _percentiles(np.mean(shares, 0), tasks)


def improvement(tasks: Tasks, rival: Tasks) -> Estimate:
    """The probability that a run beats one of the rival's on a task picked at random. A tie counts half."""
    both = [*tasks, *rival]
    shares = _shares(both)
    wins = [
        ((ours @ (np.sign(x[:, None] - y) + 1) / 2) * theirs).sum(1)
        for x, y, ours, theirs in zip(tasks, rival, shares[: len(tasks)], shares[len(tasks) :], strict=True)
    ]
    return _percentiles(np.mean(wins, 0), both).scalar()


def spearman(x: ArrayLike, y: ArrayLike) -> float | None:
    """Rank correlation, or None for under three pairs or where one side is constant."""
    ranks = []
    for values in (x, y):
        _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
        if len(inverse) < 3 or len(counts) < 2:
            return None
        ranks.append((counts.cumsum() - counts / 2)[inverse])
    return float(np.corrcoef(ranks)[0, 1])


def _draws(tasks: Tasks) -> list[np.ndarray]:
    """A stratified bootstrap: per task, [1 + RESAMPLES, seeds] indices into its seeds. Row 0 is the sample itself."""
    rng = np.random.default_rng(0)
    return [np.vstack([np.arange(n), rng.integers(n, size=(RESAMPLES, n))]) for n in map(len, tasks)]


def _shares(tasks: Tasks) -> list[np.ndarray]:
    """`_draws` as each seed's share of each resample, so that a resampled mean is one matrix product."""
    shares = []
    for draw in _draws(tasks):
        rows, n = draw.shape
        shares.append(
            np.bincount((draw + n * np.arange(rows)[:, None]).ravel(), minlength=draw.size).reshape(-1, n) / n
        )
    return shares


def _percentiles(statistic: np.ndarray, tasks: Tasks) -> Band:
    if min(map(len, tasks)) < 2:
        return Band(statistic[0])
    ordered = np.sort(statistic[1:].T).T  # several times faster than np.percentile's selection
    return Band(statistic[0], ordered[RESAMPLES // 40], ordered[-1 - RESAMPLES // 40])
