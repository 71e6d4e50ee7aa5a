"""Transitions, as simulators produce them and as losses take them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class _Columns(NamedTuple):
    obs: np.ndarray
    action: np.ndarray
    next_obs: np.ndarray
    reward: np.ndarray
    """Zero unless the method learns from the true reward."""
    terminated: np.ndarray
    last: np.ndarray
    """True where the episode ended, for whatever reason."""
    run: np.ndarray
    """Which run of the stack the row belongs to."""
    env: np.ndarray = np.zeros(0, np.int64)
    """Which of the run's environments made the row, counting from 0. If left out, all rows are of one."""
    frames: np.ndarray = np.zeros((0, 0), np.uint8)
    """The images beside `obs`, as `Spaces.split` gives them. Without cameras they have no columns."""
    next_frames: np.ndarray = np.zeros((0, 0), np.uint8)


class Rows(_Columns):
    """N transitions in the environment's units. Those of one environment are in time order."""

    def __new__(cls, *columns: np.ndarray, **named: np.ndarray) -> "Rows":
        rows = super().__new__(cls, *columns, **named)
        if not len(rows.env):
            rows = rows._replace(env=np.zeros(len(rows.obs), np.int64))
        none = np.zeros((len(rows.obs), 0), np.uint8)
        return rows if rows.frames.shape[1] else rows._replace(frames=none, next_frames=none)

    @staticmethod
    def join(parts: "Sequence[Rows]") -> "Rows":
        """The rows of `parts`, one after another."""
        return Rows(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, index: np.ndarray) -> "Rows":
        """The rows that `index` selects."""
        return Rows(*(column[index] for column in self))


class Batch(NamedTuple):
    """Encoded windows of steps. Vectors are [runs, B, width] and numbers [runs, B].

    `obs` holds the history up to the window's start, `action` its first chunk of actions, and `next_obs` the history
    up to its end. Without history, chunks and n-step returns, a window is one transition.
    """

    obs: Tensor
    """The scaled observations, `architecture.features` wide."""
    action: Tensor
    """In the networks' units, `architecture.actions` wide: within [-1, 1], or one-hot."""
    next_obs: Tensor
    """Like `obs`, at the window's end."""
    reward: Tensor
    """In an update's batch, the discounted sum of the method's own `reward` over the window."""
    discount: Tensor
    """What the value of `next_obs` is multiplied by. Stored rows hold 1, or 0 after a termination."""
    expert: Tensor
    """1 on rows from the demonstrations, else 0."""
    steps: Tensor
    """The steps from `obs` to `next_obs`. They are fewer than were asked for where the stored episode ends."""
    index: Tensor  # type: ignore[assignment]
    """Where the window starts in the replay."""

    @property
    def pair(self) -> Tensor:
        """(s, a) as one vector."""
        return torch.cat((self.obs, self.action), -1)
