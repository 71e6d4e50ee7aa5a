"""Finds the order and units of a file's observation columns under which it obeys the simulator's relations."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from copt.demos.probing.ranges import FACTORS, Extent, Ranges
from copt.demos.probing.relations import Relations, variables
from copt.demos.probing.windows import Windows

SCREENING_WINDOWS, FINALISTS, SUSPECTS, MAX_ROUNDS = 100, 6, 16, 12
START_WEIGHT = 2.0
"""What a column's starts count for, beside one relation's loss of at most 3.6."""
LEAST_GAIN, ERROR_BARS = 1.5, 2.0
"""A change of layout must lower the loss by this much, after this many standard errors are taken off."""


class Layout(NamedTuple):
    """The environment's column j is the file's column `order[j]`, times `scale[j]`."""

    order: np.ndarray
    scale: np.ndarray

    @classmethod
    def stated(cls, width: int) -> "Layout":
        return cls(np.arange(width), np.ones(width, np.float32))

    def reordered(self, order: Sequence[int] | np.ndarray) -> "Layout":
        return Layout(self.order[list(order)], self.scale[list(order)])

    def divided(self, columns: np.ndarray | int, factor: float) -> "Layout":
        scale = self.scale.copy()
        scale[columns] /= factor
        return Layout(self.order, scale)

    def applied(self, windows: Windows) -> Windows:
        return windows._replace(obs=windows.obs[self.order] * self.scale[:, None, None])


class ColumnSearch:
    """Makes the best change of layout, for as long as one is clearly better. `layout` is the result.

    `orders` are worth trying besides exchanges of two columns. Only `free` columns are exchanged or rescaled.
    """

    def __init__(
        self,
        relations: Relations,
        ranges: Ranges,
        windows: Windows,
        extent: Extent,
        free: np.ndarray,
        orders: Sequence[Sequence[int]],
    ) -> None:
        self._relations, self._ranges, self._extent, self._free, self._orders = relations, ranges, extent, free, orders
        self._windows, self._few = windows, windows.thinned(SCREENING_WINDOWS)
        self.layout = Layout.stated(len(free))
        for _ in range(MAX_ROUNDS):
            if not self._improve():
                break

    def _improve(self) -> bool:
        relations, now = self._relations, self.layout
        extent = self._extent.corrected(*now)
        loss = relations.loss(relations.errors(variables(now.applied(self._few))).mean(-1))
        miss = self._ranges.start_miss(extent.starts)

        def rough_gain(layout: Layout) -> float:
            which = self._affected(layout)
            errors = relations.errors(variables(layout.applied(self._few)), which).mean(-1)
            return np.sum(loss[which] - relations.loss(errors, which)) + self._start_gain(layout, miss)

        # A misplaced column breaks every relation that it is in, and seldom starts where it should.
        wanted = relations.own_loss @ relations.uses
        suspicion = miss + ((relations.own_loss - loss) @ relations.uses) / np.minimum(wanted, -1)
        suspects = [j for j in np.argsort(-suspicion) if self._free[j]][:SUSPECTS]
        in_units = self._in_units(extent, miss)
        layouts = [layout for layout, _ in in_units]
        layouts += sorted(self._changes(extent, suspects), key=rough_gain, reverse=True)[:FINALISTS]
        gains = self._gains(layouts, miss)
        gains[: len(in_units)] += [evidence for _, evidence in in_units]
        if gains.max() <= LEAST_GAIN:
            return False
        self.layout = layouts[gains.argmax()]
        return True

    def _in_units(self, extent: Extent, miss: np.ndarray) -> list[tuple[Layout, float]]:
        """For each usual mistake of units, the columns whose values suggest it, corrected together; and its gain.

        That is enough to make the change unless a relation objects. Values seldom tell 57 from 100, so degrees lead.
        """
        unscaled, found = self._free & (self.layout.scale == 1), []
        for factor in FACTORS:
            columns, known = self._ranges.in_unit(extent, factor), np.isclose(self.layout.scale * factor, 1)
            # Angles are stored side by side, so less evidence will do next to a column that is known to be wrong.
            columns |= (np.convolve(known, [1, 0, 1])[1:-1] > 0) & self._ranges.too_large(extent, factor)
            if (columns := columns & unscaled).any():
                starts = np.sum((miss - self._ranges.start_miss(extent.starts / factor))[columns].clip(0))
                usual = factor == FACTORS[0] or known.any()
                found.append((self.layout.divided(columns, factor), 2 * LEAST_GAIN + START_WEIGHT * starts + usual))
        return found

    def _changes(self, extent: Extent, suspects: list[int]) -> Iterator[Layout]:
        now, own, width = self.layout, self._ranges.own, len(self._free)
        for i, j in combinations(np.flatnonzero(self._free), 2):
            if i in suspects or j in suspects:
                order = np.arange(width)
                order[[i, j]] = j, i
                yield now.reordered(order)
        yield from map(now.reordered, self._orders)
        if self._free.all():
            miss = self._ranges.start_miss(extent.starts.T[..., None])  # [the file's column, the environment's]
            yield now.reordered(linear_sum_assignment(miss.T - 0.1 * np.eye(width))[1])
        factors = [factor for factor in FACTORS if np.isclose(now.scale * factor, 1).any()] or FACTORS
        for j in np.flatnonzero(self._free & (now.scale == 1)):
            for factor in factors:
                if extent.size[j] > own.reach[j] if factor > 1 else extent.size[j] < own.size[j] / 8:
                    yield now.divided(int(j), factor)

    def _start_gain(self, layout: Layout, miss: np.ndarray) -> float:
        """Shrinking a column brings it to any start near 0, so only what `in_unit` confirms counts for a new unit."""
        gain = miss - self._ranges.start_miss(self._extent.starts[:, layout.order] * layout.scale)
        return START_WEIGHT * gain[(layout.order != self.layout.order) | (gain < 0)].sum()

    def _gains(self, layouts: list[Layout], miss: np.ndarray) -> np.ndarray:
        """How much each layout lowers the loss, at the least."""
        now, gains = self.layout, []
        for layout in layouts:
            gain, error = self._relations.gain(
                now.applied(self._windows), layout.applied(self._windows), self._affected(layout)
            )
            gains.append(gain - ERROR_BARS * error + self._start_gain(layout, miss))
        return np.array(gains)

    def _affected(self, layout: Layout) -> np.ndarray:
        changed = (layout.order != self.layout.order) | (layout.scale != self.layout.scale)
        return self._relations.uses[:, changed].any(1)
