"""Puts a comparison with the simulator into words: problems with their repairs, doubts, and what stayed unchecked."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from copt.demos.conversions import Conversion, action_bounds
from copt.demos.dataset import Episodes
from copt.demos.findings import Problem, named, numbered, option
from copt.demos.probing.comparison import Reference
from copt.demos.probing.ranges import UNITS, Extent
from copt.demos.repairs import shift_actions

MOST_BROKEN = 0.5


class Verdict:
    """What a `Reference` says of `episodes`, which `conversion` has already been applied to."""

    def __init__(self, reference: Reference, episodes: Episodes, conversion: Conversion) -> None:
        self.reference, self.episodes, self.spaces = reference, episodes, reference.spaces
        self.comparison = reference.compare(episodes)
        self.layout, self.actions = self.comparison.layout, self.comparison.actions
        self.extent = Extent.of(episodes).corrected(*self.layout)
        low, high = action_bounds(self.spaces)
        order, ranges = (self.actions.order, self.actions.ranges) if self.actions else (np.arange(len(low)), {})
        self._further = Conversion(self.layout.scale, order, ranges, low, high)
        self._repairs = conversion.then(self.layout.order, self._further).options()

    def repaired(self) -> Episodes:
        """The episodes as they should have been read."""
        obs = self._further.observations(self.episodes.obs[:, self.layout.order])
        action = self._further.actions(self.episodes.action).clip(self._further.low, self._further.high)
        episodes = replace(
            self.episodes, obs=obs, action=action.round().astype(int) if self.spaces.discrete else action
        )
        return shift_actions(episodes, self.actions.offset) if self.actions and self.actions.offset else episodes

    def misreadings(
        self, order_problem: Callable[[np.ndarray], Problem], offset_problem: Callable[[int], Problem]
    ) -> Iterator[Problem]:
        """The problems that an option repairs. Two are worded by the caller, since replay finds them too."""
        if (self.layout.order != np.arange(len(self.layout.order))).any():
            yield order_problem(self.layout.order)
        if (self.layout.scale != 1).any():
            yield Problem("range", f"{self.units()} Set {self._repair('obs_scale')}.")
        if self.actions is None:
            return
        if self.actions.offset:
            yield offset_problem(self.actions.offset)
        if len(moved := np.flatnonzero(self.actions.order != np.arange(len(self.actions.order)))):
            found = f"The file has {numbered('action', moved)} in another order than the environment."
            yield Problem("action_order", f"{found} Set {self._repair('action_order')}.")
        if self.actions.ranges:
            found = " ".join(self._action_range(k, *ends) for k, ends in self.actions.ranges.items())
            yield Problem("action_range", f"{found} Set {self._repair('action_range')}.")

    def units(self) -> str:
        """The columns that seem to be in other units, and by what factor."""
        sentences, own = [], self.reference.ranges.own
        for scale in np.unique(self.layout.scale[self.layout.scale != 1]):
            columns, factor = np.flatnonzero(self.layout.scale == scale), max(scale, 1 / scale)
            large, small = UNITS[min(UNITS, key=lambda known: abs(known - factor))]
            size, mistake = ("large", f"{large} for {small}") if scale < 1 else ("small", f"{small} for {large}")
            sentences.append(
                f"The values of {named(self.spaces, columns)} reach {self.extent.size[columns].max() / scale:.3g}, and "
                f"the environment's {own.size[columns].max():.3g}: they are likely {factor:.4g} times too {size}, as "
                f"with {mistake}."
            )
        return " ".join(sentences)

    def foreign_values(self) -> str | None:
        """A sentence on the columns whose values the simulator never came near, if there are any."""
        if not len(columns := np.flatnonzero(self.reference.ranges.foreign(self.extent) & self.reference.free)):
            return None
        first, own = columns[0], self.reference.ranges.own
        return (
            f"The environment does not produce the values of {named(self.spaces, columns)}: column {first} runs from "
            f"{self.extent.low[first]:.4g} to {self.extent.high[first]:.4g} in the file, and from "
            f"{own.low[first]:.4g} to {own.high[first]:.4g} in the simulator."
        )

    def other_starts(self, *, fixed: bool) -> str | None:
        """A sentence on the columns in which the recordings do not start as the simulator does, if there are any.

        `fixed` asks for those in which they all start alike, which trimming would not explain, and False for the rest.
        """
        starts, own = self.extent.starts, self.reference.ranges.own.starts
        alike = (np.ptp(starts, axis=0) == 0) & (len(starts) > 1)
        elsewhere = self.reference.ranges.starting_elsewhere(self.extent) & self.reference.free & (alike == fixed)
        if not len(columns := np.flatnonzero(elsewhere)):
            return None
        cause = "have another origin or scale" if fixed else "have been trimmed"
        return (
            f"The recordings start where the environment does not, in {named(self.spaces, columns)}: column "
            f"{columns[0]} at about {np.median(starts[:, columns[0]]):.3g}, against "
            f"{np.median(own[:, columns[0]]):.3g}. They may {cause}, or come from other settings."
        )

    def undemonstrated_starts(self) -> str | None:
        """A sentence on the simulator's starts that no recording comes near, if they are many."""
        shares = self.reference.ranges.undemonstrated(self.extent) * self.reference.free
        if not shares.any():
            return None
        worst, starts = int(shares.argmax()), self.reference.ranges.own.starts
        return (
            f"{shares[worst]:.0%} of the environment's starts are unlike any demonstrated state: it starts "
            f"{named(self.spaces, [worst])} anywhere from {starts[:, worst].min():.3g} to {starts[:, worst].max():.3g}"
            f", but the recordings stay within {self.extent.low[worst]:.3g} to {self.extent.high[worst]:.3g}. Record "
            "from those starts too, or narrow the environment's."
        )

    def other_motion(self) -> str | None:
        """A sentence if the file does not move as the simulator does, whichever way it is read."""
        if self.comparison.broken <= MOST_BROKEN:
            return None
        return (
            f"The recordings do not move as the environment does: they break {self.comparison.broken:.0%} of the "
            "relations between columns that its own steps obey. They may have other columns, another time step or "
            "action repeat, or noise."
        )

    def unused_action_range(self) -> str | None:
        """A sentence on actions that look scaled for another range, where their effect could not settle it."""
        low, high = self._further.low, self._further.high
        action = self.episodes.action.reshape(len(self.episodes.action), -1)
        least, most = action.min(0), action.max(0)
        switch = (least == 0) & (most == 1) & (low < 0)
        small = (least >= -1) & (most <= 1) & (most - least > 1) & (high - low >= 10)
        unsettled = (switch | small) & ~(self.actions.confirmed if self.actions else np.False_)
        if self.spaces.discrete or not len(columns := np.flatnonzero(unsettled)):
            return None
        k = columns[0]
        return (
            f"The file uses only part of the range of {numbered('action', columns)}: {least[k]:.3g} to {most[k]:.3g} "
            f"of {low[k]:.3g} to {high[k]:.3g}. If the recorder had its own scale, give it with "
            f"{option('action_range', f'{k}={least[k].round():g}..1')}."
        )

    def coverage(self) -> Iterator[tuple[str, bool]]:
        """Each thing that comparing motion can show, and whether it did."""
        related, actions = self.comparison.related, self.actions
        if related is None:
            also = (
                ", action timing and the actions' effects, which need" if self.episodes.action.size else ", which needs"
            )
            yield f"column order{also} more steps or fewer columns", False
            return
        for wanted in True, False:
            if len(columns := np.flatnonzero((related == wanted) & self.reference.free)):
                which = (
                    "the observation's columns" if len(columns) == len(related) else numbered("observation", columns)
                )
                yield f"the order of {which}" if wanted else f"{which} beyond starts and ranges", wanted
            if actions and len(columns := np.flatnonzero(actions.confirmed == wanted)):
                which = "each action" if len(columns) == len(actions.confirmed) else numbered("action", columns)
                yield f"the direction of {which}", wanted
        if actions:
            yield "action timing", actions.timed

    def _repair(self, name: str) -> str:
        return option(name, self._repairs[name])

    def _action_range(self, k: int, first: float, last: float) -> str:
        low, high = self._further.low[k], self._further.high[k]
        fault = "inverted" if first > last else "on another scale"
        return (
            f"The file's action column {k} is {fault}: its {first + 0:.4g} acts as the environment's {low:.4g}, and "
            f"its {last + 0:.4g} as {high:.4g}."
        )
