"""The shapes of what the networks read and write."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from copt.core.heads import Head, HeadName, head_for
from copt.spaces import Spaces


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """All that is needed to rebuild an actor and its scaling.

    The networks' observation is `history` frames, oldest first, and then the flag of the absorbing state if there is
    one. A frame is the packed observation followed by the columns derived from it. The networks' action is `chunk`
    actions in a row.
    """

    spaces: Spaces
    width: int
    head: HeadName
    trunk: int
    layer_norm: bool
    compress: bool
    absorbing: bool
    depth: int = 2
    modes: int = 1
    history: int = 1
    chunk: int = 1
    anchors: tuple[int, ...] = ()
    """With relative actions, the observation column that each action column is an offset from, or -1 for none."""
    differences: tuple[tuple[int, int], ...] = ()
    """Pairs of observation columns whose difference is a derived column."""
    angles: tuple[int, ...] = ()
    """Observation columns whose sine and cosine are derived columns."""

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Architecture":
        """The inverse of `asdict`, also after a round trip through JSON."""
        plain = {key: _tuples(value) for key, value in fields.items() if key != "spaces"}
        return cls(spaces=Spaces.from_dict(fields["spaces"]), **plain)

    def __post_init__(self) -> None:
        named = (*(column for column in self.anchors if column != -1), *sum(self.differences, ()), *self.angles)
        if named and not 0 <= min(named) <= max(named) < self.spaces.obs_dim:
            raise ValueError(f"the columns {named} are not all in the observation")

    @property
    def frame(self) -> int:
        """Width of one encoded observation."""
        return self.spaces.obs_dim + len(self.differences) + 2 * len(self.angles)

    @property
    def window(self) -> int:
        """How many of the latest observations a policy has to remember."""
        return self.history

    @property
    def features(self) -> int:
        """Width of `Batch.obs`."""
        return self.history * self.frame + self.absorbing

    @property
    def actions(self) -> int:
        """Width of `Batch.action`."""
        return self.chunk * self.spaces.action_dim

    @property
    def pair(self) -> int:
        """Width of (s, a) as one vector."""
        return self.features + self.actions

    @property
    def branches(self) -> tuple[int, ...]:
        """The widths of the one-hot vectors that make up `Batch.action`; empty for continuous actions."""
        return self.chunk * ((self.spaces.choices,) if self.spaces.choices else self.spaces.branches)

    def present(self, *, derived: bool = True) -> "View":
        """The newest frame alone, for a network that should not read the history, or the derived columns."""
        start = (self.history - 1) * self.frame
        return View(start, start + (self.frame if derived else self.spaces.obs_dim), self.absorbing)

    def actor(self, runs: int) -> Head:
        """A policy network for each run, with all weights zero."""
        return head_for(self)(runs, self)


@dataclass(frozen=True)
class View:
    """Some columns of `Batch.obs`, and the flag of the absorbing state if there is one."""

    start: int
    stop: int
    flag: bool

    @property
    def width(self) -> int:
        """How many columns it selects."""
        return self.stop - self.start + self.flag

    def __call__(self, obs: Tensor) -> Tensor:
        if self.stop + self.flag == obs.shape[-1]:
            return obs[..., self.start :]
        columns = obs[..., self.start : self.stop]
        return torch.cat((columns, obs[..., -1:]), -1) if self.flag else columns


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
