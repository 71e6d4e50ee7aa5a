"""Transitions, as simulators produce them and as losses take them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

ABSORBED = 10.0
"""The absorbing state's flag. It lies far from every real state, so that no gradient penalty blurs the two."""


class Rows(NamedTuple):
    """N transitions in time order and in the environment's units."""

    obs: np.ndarray
    action: np.ndarray
    next_obs: np.ndarray
    reward: np.ndarray
    """Zero unless the method learns from the true reward."""
    terminated: np.ndarray
    last: np.ndarray
    """True where the next row does not follow on from this one."""
    run: np.ndarray
    """Which run of the stack the row belongs to."""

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
