"""Randomness as an input. Updates read uniforms that were drawn beforehand, so they can be compiled and replayed."""

from math import prod
from zlib import crc32

import numpy as np
import torch
from torch import Tensor


def derive_seed(*keys: int | str) -> int:
    """A 63-bit seed that depends on the keys alone, so that no generator has state to save."""
    words = [crc32(key.encode()) if isinstance(key, str) else key for key in keys]
    return int(np.random.SeedSequence([len(words), *words]).generate_state(1, np.uint64)[0] >> 1)


class Draws:
    """Hands out consecutive columns of a pool of uniforms [runs, width].

    A pool of width 0 is a rehearsal: it hands out 0.5 and counts in `used` how wide the real pool must be.
    """

    def __init__(self, pool: Tensor) -> None:
        self.pool = pool
        self.used = 0

    def uniform(self, *shape: int) -> Tensor:
        """Values in [0, 1), shaped [runs, *shape]."""
        runs, width = self.pool.shape
        start, count = self.used, prod(shape)
        self.used += -(-count // 4) * 4  # compiled GPU kernels want 16-byte alignment
        if width == 0:
            return self.pool.new_full((runs, *shape), 0.5)
        return self.pool[:, start : start + count].view(runs, *shape)

    def normal(self, *shape: int) -> Tensor:
        """Standard normal values, shaped [runs, *shape]."""
        return standard_normal(self.uniform(*shape))


def standard_normal(uniform: Tensor) -> Tensor:
    """The inverse normal CDF, kept finite at 0."""
    return 2**0.5 * torch.erfinv((2 * uniform - 1).clamp(min=-1 + 1e-7))
