"""Runs the comparisons of a file with a probe of the simulator, each on the outcome of the one before."""

from dataclasses import dataclass
from itertools import permutations

import numpy as np

from copt.demos.conversions import action_bounds
from copt.demos.dataset import Episodes
from copt.demos.probing.actions import ActionFindings, compare_actions
from copt.demos.probing.columns import ERROR_BARS, LEAST_GAIN, START_WEIGHT, ColumnSearch, Layout
from copt.demos.probing.probe import Probe
from copt.demos.probing.ranges import MIN_STARTS, Extent, Ranges
from copt.demos.probing.relations import Relations, variables
from copt.demos.probing.windows import draw_windows
from copt.spaces import Spaces

MAX_COLUMNS = 200
"""Wider observations are compared by their ranges alone."""
MIN_PROBED_WINDOWS = 200
COLUMN_WINDOWS, ACTION_WINDOWS = 600, 4000
TIGHT, HOLDS = -1.5, -0.5
"""The loss of a relation that describes the simulator closely, and of one that says something about the file."""


@dataclass(frozen=True)
class Comparison:
    """How a file should be read to behave as the simulator does."""

    layout: Layout
    actions: ActionFindings | None = None
    """None without actions; and, like `related`, if there were too few steps or too many columns to compare motion."""
    related: np.ndarray | None = None
    """[d] bool: columns that, in that layout, move with the others as they do in the simulator."""
    broken: float = 0.0
    """The share of the simulator's close relations that the file does not obey, even in that layout."""


class Reference:
    """What a probe has shown of a simulator."""

    def __init__(self, probe: Probe, spaces: Spaces, *, motion: bool = True, actions: bool = True) -> None:
        """Without `motion`, only ranges are compared, and without `actions`, only the columns with each other."""
        assert probe.episodes is not None
        self.spaces, self.ranges, self._probed = spaces, Ranges(probe), probe.episodes
        self.free = np.repeat([not part.choices for part in spaces.parts], [part.width for part in spaces.parts])
        """[d] bool: the columns that are not one-hot."""
        own = draw_windows(probe.episodes, ACTION_WINDOWS) if motion and spaces.obs_dim <= MAX_COLUMNS else None
        own = own if own is None or actions else own._replace(action=own.action[:0])
        enough = own is not None and own.obs.shape[-1] >= max(MIN_PROBED_WINDOWS, 5 * spaces.obs_dim)
        self._motion = (own, Relations(own)) if own is not None and enough else None

    def compare(self, episodes: Episodes) -> Comparison:
        """`episodes` may hold actions beyond the bounds."""
        extent, windows = Extent.of(episodes), draw_windows(episodes, COLUMN_WINDOWS, favour_starts=True)
        many = draw_windows(episodes, ACTION_WINDOWS, favour_starts=True)
        if self._motion is None or windows is None or many is None:
            return Comparison(Layout(np.arange(len(self.free)), 1 / self.ranges.units(extent, self.free)))
        (own, relations), (low, high) = self._motion, action_bounds(self.spaces)
        if acted := bool(len(own.action)):
            windows = windows._replace(action=windows.action.clip(low[:, None, None], high[:, None, None]))
        layout = ColumnSearch(relations, self.ranges, windows, extent, self.free, self._orders()).layout
        if acted and (layout.order != np.arange(len(self.free))).any():
            # In a symmetric robot, exchanged actions look much like exchanged observations. The better fit wins.
            stated = Layout.stated(len(self.free))
            order = compare_actions(relations, own, many, low, high).order
            gain, error = relations.gain(layout.applied(windows), windows._replace(action=windows.action[order]))
            starts = [self.ranges.start_miss(extent.corrected(*each).starts).sum() for each in (layout, stated)]
            gain += START_WEIGHT * (starts[0] - starts[1]) - ERROR_BARS * error
            layout = stated if gain > LEAST_GAIN and (order != np.arange(len(order))).any() else layout
        actions = compare_actions(relations, own, layout.applied(many), low, high) if acted else None
        loss = relations.loss(relations.errors(variables(layout.applied(windows))).mean(-1))
        related = np.isin(np.arange(len(self.free)), relations.target[loss < HOLDS])
        tight = (relations.own_loss < TIGHT) & np.isin(
            relations.target, np.flatnonzero(extent.corrected(*layout).stride)
        )
        return Comparison(layout, actions, related, float(np.mean(loss[tight] > HOLDS)) if tight.any() else 0.0)

    def rewards_differ(self, episodes: Episodes) -> bool:
        """Whether the first two stored rewards of most episodes lie far from any that the simulator gave there."""
        differing = []
        for step in 0, 1:
            own, stored = (_rewards_at(each, step) for each in (self._probed, episodes))
            if len(own) < MIN_STARTS or not len(stored):
                return False
            slack = np.ptp(own) + 0.1 * np.abs(own).max() + 0.01
            differing.append(np.mean((stored < own.min() - slack) | (stored > own.max() + slack)) > 0.8)
        return all(differing)

    def starts_with_reward(self, reward: float) -> bool:
        """Whether the simulator's first step often earns exactly this."""
        own = _rewards_at(self._probed, 0)
        return not len(own) or np.isclose(own, reward).mean() > 0.25

    def _orders(self) -> list[list[int]]:
        """Whole parts in another order, alphabetical above all, and all columns moved round by a few places."""
        width, places = self.spaces.obs_dim, self.spaces.columns
        stored_orders = permutations(places) if len(places) <= 4 else [sorted(places)]
        orders = [np.argsort(np.r_[tuple(places[name] for name in stored)]) for stored in stored_orders]
        orders += [np.roll(np.arange(width), shift) for shift in range(-3, 4) if self.free.all()]
        return [order.tolist() for order in orders]


def _rewards_at(episodes: Episodes, step: int) -> np.ndarray:
    assert episodes.reward is not None
    rewards = episodes.reward[episodes.step_edges[:-1][(episodes.steps > step) & episodes.is_start] + step]
    return rewards[np.isfinite(rewards)]
