"""Transitions, as simulators produce them and as losses take them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

ABSORBED = 10.0
"""The absorbing state's flag. It lies far from every real state, so that no gradient penalty blurs the two."""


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


class Rows(_Columns):
    """N transitions in the environment's units. Those of one environment are in time order."""

    def __new__(cls, *columns: np.ndarray, **named: np.ndarray) -> "Rows":
        rows = super().__new__(cls, *columns, **named)
        return rows if len(rows.env) else rows._replace(env=np.zeros(len(rows.obs), np.int64))

    @staticmethod
    def join(parts: "Sequence[Rows]") -> "Rows":
        return Rows(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, index: np.ndarray) -> "Rows":
        return Rows(*(column[index] for column in self))


class Batch(NamedTuple):
    """Scaled transitions. Vectors are [runs, B, width] and numbers [runs, B]."""

    obs: Tensor
    action: Tensor
    next_obs: Tensor
    reward: Tensor
    discount: Tensor
    """What the value of `next_obs` is multiplied by. Stored rows hold 1, or 0 after a termination."""
    expert: Tensor
    """1 on rows from the demonstrations, else 0."""
    ahead: Tensor
    """How many of the following stored rows continue this one."""

    @property
    def pair(self) -> Tensor:
        """(s, a) as one vector."""
        return torch.cat((self.obs, self.action), -1)
