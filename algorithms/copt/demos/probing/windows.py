"""Short stretches of steps, on which a file and the simulator are compared, and the error bars of such comparisons."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from copt.demos.dataset import Episodes, spans

BLOCKS = 12
MIN_WINDOWS = 2 * BLOCKS


class Windows(NamedTuple):
    """N stretches of four steps, in time order. The middle two are judged, and the outer two are their context."""

    obs: np.ndarray  # [d, 5, N]
    action: np.ndarray  # [m, 4, N]

    def thinned(self, most: int) -> "Windows":
        """At most this many, evenly spread."""
        every = -(-self.obs.shape[-1] // most)
        return Windows(*(np.ascontiguousarray(array[..., ::every]) for array in self))


def draw_windows(episodes: Episodes, most: int, *, favour_starts: bool = False) -> Windows | None:
    """None if the episodes are too short. Their early steps are the ones most like a probe's."""
    counts = np.maximum(episodes.steps + episodes.has_final - 4, 0)
    if counts.sum() < MIN_WINDOWS:
        return None
    chosen = np.arange(counts.sum())
    if len(chosen) > most:
        weights = 1 / (spans(0 * counts, counts) + 10.0) ** favour_starts
        chosen = np.sort(np.random.default_rng(0).choice(chosen, most, replace=False, p=weights / weights.sum()))
    rows = spans(episodes.obs_edges[:-1], counts)[chosen] + np.arange(5)[:, None]
    steps = spans(episodes.step_edges[:-1], counts)[chosen] + np.arange(4)[:, None]
    arrays = episodes.obs[rows], episodes.action.reshape(len(episodes.action), -1)[steps]
    return Windows(*(np.ascontiguousarray(array.transpose(2, 0, 1), np.float32) for array in arrays))


def jackknife(statistic: Callable[[np.ndarray], np.ndarray], terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A function of the means of `terms` [..., N], and its standard error.

    Neighbouring windows are not independent, so whole blocks of them are left out in turn.
    """
    blocks = np.array([block.mean(-1, dtype=np.float64) for block in np.array_split(terms, BLOCKS, axis=-1)])
    without = np.array([statistic((blocks.sum(0) - block) / (BLOCKS - 1)) for block in blocks])
    return statistic(blocks.mean(0)), np.sqrt((BLOCKS - 1) * without.var(0))
