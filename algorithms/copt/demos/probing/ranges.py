"""Compares each observation column's values with the simulator's: at the starts of episodes, and overall."""

import math
from typing import NamedTuple

import numpy as np

from copt.demos.dataset import Episodes
from copt.demos.probing.probe import Probe

UNITS = {180 / math.pi: ("degrees", "radians"), 100: ("centimetres", "metres"), 1000: ("millimetres", "metres")}
"""How much larger a file's values are, for each usual mistake. Each also happens the other way round."""
FACTORS = (*UNITS, *(1 / factor for factor in UNITS))
MIN_STARTS, MAX_STARTS, EARLY_STEPS = 10, 200, 100


class Extent(NamedTuple):
    """What some episodes show of each column. The last axis of every field is the column."""

    starts: np.ndarray
    low: np.ndarray
    high: np.ndarray
    reach: np.ndarray
    """The largest size in a typical episode's early steps."""
    stride: np.ndarray
    """The largest change in one of those steps."""

    @classmethod
    def of(cls, episodes: Episodes) -> "Extent":
        first = np.flatnonzero(episodes.is_start)
        early = [episodes[i].obs[:EARLY_STEPS] for i in first[:: -(-len(first) // MAX_STARTS)]]
        reach = np.median([np.abs(obs).max(0) for obs in early], axis=0)
        stride = np.median([np.abs(np.diff(obs, axis=0)).max(0, initial=0) for obs in early], axis=0)
        return cls(np.array([obs[0] for obs in early]), episodes.obs.min(0), episodes.obs.max(0), reach, stride)

    def corrected(self, order: np.ndarray, scale: np.ndarray) -> "Extent":
        return Extent(*(field[..., order] * scale for field in self))

    @property
    def size(self) -> np.ndarray:
        return np.maximum(-self.low, self.high)


class Ranges:
    """The values that a simulator produced."""

    def __init__(self, probe: Probe) -> None:
        assert probe.episodes is not None
        own, starts = Extent.of(probe.episodes), probe.starts
        self.own = own._replace(
            starts=starts, low=np.minimum(own.low, starts.min(0)), high=np.maximum(own.high, starts.max(0))
        )
        self._first, self._last = starts.min(0), starts.max(0)
        self._slack = 0.25 * (self._last - self._first) + 1e-3 * (own.high - own.low + np.abs(starts).max(0)) + 1e-6
        if len(starts) < MIN_STARTS:
            self._slack = self._slack + np.inf

    def start_miss(self, starts: np.ndarray) -> np.ndarray:
        """[..., E, d] -> [..., d]: about the share of the starts that lie outside the simulator's."""
        beyond = np.square(np.maximum(self._first - starts, starts - self._last).clip(0) / self._slack, dtype=float)
        return np.mean(beyond / (1 + beyond), axis=-2)

    def in_unit(self, file: Extent, factor: float) -> np.ndarray:
        """[d] bool: columns whose values are not the simulator's, but would be if divided by `factor`.

        Going further than a probe is no sign by itself, since only a skilled policy moves some columns at all.
        """
        own, tiny = self.own, 1e-12
        typical = np.median(np.abs(own.starts), axis=0)
        start_ratio = np.median(np.abs(file.starts), axis=0) / factor / (typical + tiny)
        starts_tell = (self.start_miss(file.starts) > 0.5) & (self.start_miss(file.starts / factor) < 0.2)
        starts_tell &= (typical > 1e-6) & _near(start_ratio, 5)
        # A file that begins in mid-episode has other starts, but steps of the usual size.
        still = (own.stride == 0) | (file.stride == 0)
        stride_ratio = file.stride / (own.stride + tiny)
        if factor < 1:
            return starts_tell & (file.size < own.reach / 8) & (still | (stride_ratio < 1 / 8))
        narrow = self._last - self._first < 0.1 * typical
        starts_tell &= narrow | ((file.size > 2 * own.size) & (still | (stride_ratio > 4)))
        steps_tell = (file.size > 6 * own.size) & (file.size > math.pi) & (own.reach > 0.01 * own.size)
        steps_tell &= (stride_ratio > 6) & _near(file.reach / factor / (own.reach + tiny), 6)
        return starts_tell | steps_tell

    def too_large(self, file: Extent, factor: float) -> np.ndarray:
        """[d] bool: columns that go far beyond the simulator's values, and would not if divided by `factor`."""
        return (file.size > 6 * self.own.size + 0.1) & (file.size / factor < 2 * self.own.size + 0.2)

    def units(self, file: Extent, free: np.ndarray) -> np.ndarray:
        """[d]: the one factor that explains the most of the `free` columns, in those columns, and 1 in the others."""
        found = {factor: self.in_unit(file, factor) & free for factor in FACTORS}
        factor = max(found, key=lambda factor: found[factor].sum())
        return np.where(found[factor], np.float32(factor), 1)

    def foreign(self, file: Extent) -> np.ndarray:
        """[d] bool: columns whose values all lie far from any that the simulator produced."""
        own = self.own
        gap = np.maximum(file.low - own.high, own.low - file.high)
        # A column that moves may be taken far by a skilled policy, in a recording whose beginning was cut off.
        allowed = np.where(own.stride > 0, 5, 1) * (own.high - own.low) + 0.05 * own.size + 1e-3
        return (gap > allowed) & (self.start_miss(file.starts) > 0.9)

    def starting_elsewhere(self, file: Extent) -> np.ndarray:
        """[d] bool: columns in which most recordings start where the simulator does not, by a distance that matters."""
        beyond = np.maximum(self._first - file.starts, file.starts - self._last)
        return np.mean(beyond > 2 * self._slack + 0.1 * (file.high - file.low) + 1e-3, axis=0) > 0.7

    def undemonstrated(self, file: Extent) -> np.ndarray:
        """[d]: the share of the simulator's starts that lie on one side of everything recorded, where that is most.

        Recordings that started as the simulator does would all miss a share p with probability (1 - p) ** episodes.
        """
        starts = self.own.starts
        margin = 0.1 * (np.maximum(file.high, self._last) - np.minimum(file.low, self._first)) + 1e-3
        share = np.maximum(np.mean(starts < file.low - margin, axis=0), np.mean(starts > file.high + margin, axis=0))
        telling = (share > 0.5) & ((1 - share) ** len(file.starts) < 0.02) & (len(starts) >= MIN_STARTS)
        return np.where(telling, share, 0)


def _near(ratio: np.ndarray, within: float) -> np.ndarray:
    return (ratio > 1 / within) & (ratio < within)
