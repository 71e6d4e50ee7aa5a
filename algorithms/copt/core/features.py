"""Choosing, from the demonstrations, the derived columns that spare a user from writing features."""

from collections.abc import Sequence

import numpy as np

from copt.core.batch import Rows

MOST_DIFFERENCES = 32
MOST_COLUMNS = 1024
"""Pairs are sought among this many columns, since their number grows with the square."""
FEWEST_EPISODES = 5
MOMENTS = (0.4, 0.55, 0.7, 0.85, 1.0)
"""Shares of an episode's length at which episodes are compared with each other."""
CLOSE, NEARLY_CLOSE = 0.3, 0.65


def episodes_of(demos: Rows) -> list[np.ndarray]:
    """Each episode's observations, the final one included."""
    ends = np.flatnonzero(demos.last[:-1]) + 1
    pieces = zip(np.split(demos.obs, ends), np.split(demos.next_obs, ends), strict=True)
    return [np.concatenate((obs, next_obs[-1:])) for obs, next_obs in pieces]


def meeting_columns(demos: Rows) -> tuple[tuple[int, int], ...]:
    """Pairs of columns that the expert brings together, such as a gripper's x and an object's.

    At some moment, each varies from episode to episode while their difference hardly does. Coordinates come in runs,
    so the pairs next to a clear one are accepted on weaker evidence.
    """
    if demos.last[:-1].sum() + 1 < FEWEST_EPISODES:
        return ()
    columns = _distinct_columns(demos)
    ratio = _compare(demos, columns)[1].min(0)
    found = {(int(columns[i]), int(columns[j])): ratio[i, j] for i, j in np.argwhere(ratio < NEARLY_CLOSE) if i < j}
    kept = [(i, j) for i, j in found if any(found.get((i + shift, j + shift), 1) < CLOSE for shift in (-1, 0, 1))]
    return tuple(sorted(sorted(kept, key=found.__getitem__)[:MOST_DIFFERENCES]))


def meeting_offsets(demos: Rows, pairs: Sequence[tuple[int, int]]) -> list[float]:
    """The mean difference within each pair of columns, at the moment when they meet."""
    if not pairs:
        return []
    means, ratios = _compare(demos, np.ravel(pairs))
    moments = [(ratios[:, first, first + 1].argmin(), first) for first in range(0, 2 * len(pairs), 2)]
    return [float(means[moment, first] - means[moment, first + 1]) for moment, first in moments]


def _compare(demos: Rows, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """At each moment, over episodes: the columns' means, and each difference's spread as a share of its columns'."""
    episodes, overall = episodes_of(demos), demos.obs.std(0)[columns]
    means, ratios = [], []
    for moment in MOMENTS:
        obs = np.array([episode[int(moment * (len(episode) - 1)), columns] for episode in episodes])
        least = np.minimum.outer(obs.std(0), obs.std(0))
        varies = least >= 0.1 * np.maximum.outer(overall, overall)
        means.append(obs.mean(0))
        ratios.append(np.where(varies, _spread_of_differences(obs, obs) / (least + 1e-30), np.inf))
    return np.array(means), np.array(ratios)


def wrapping_columns(demos: Rows) -> tuple[int, ...]:
    """Columns that are angles in radians: they span no more than a turn, and jump by about one."""
    jumps = abs(demos.next_obs - demos.obs).max(0) > 0.9 * 2 * np.pi
    return tuple(np.flatnonzero(jumps & (np.ptp(demos.obs, axis=0) <= 2 * np.pi + 1e-3)).tolist())


def _distinct_columns(demos: Rows) -> np.ndarray:
    """The columns that vary, less those that repeat an earlier column or its previous value."""
    varying = np.flatnonzero(np.ptp(demos.obs, axis=0) > 0)[:MOST_COLUMNS]
    stride = max(1, len(demos.obs) // 5000)
    obs, next_obs = demos.obs[::stride, varying], demos.next_obs[::stride, varying]
    apart = np.minimum(_spread_of_differences(obs, obs), _spread_of_differences(obs, next_obs))
    return varying[~np.triu(apart < 1e-3 * obs.std(0), 1).any(0)]


def _spread_of_differences(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[i, j]: the standard deviation over rows of first[:, i] - second[:, j]."""
    first, second = (x - x.mean(0, np.float64) for x in (first, second))
    variance = np.add.outer(first.var(0), second.var(0)) - 2 * first.T @ second / len(first)
    return np.sqrt(variance.clip(0))
