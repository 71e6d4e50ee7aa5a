"""What a policy remembers between the steps of an episode. It needs only NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from copt.errors import InputError
from copt.spaces import Spaces

Predict = Callable[[np.ndarray], np.ndarray]
"""Histories [N, history, row_dim], oldest first, to chunks of actions [N, chunk, *action_shape]."""


class Memory:
    """The latest observations and the queued actions of `count` episodes that run side by side."""

    def __init__(self, spaces: Spaces, history: int, chunk: int, count: int) -> None:
        self.spaces = spaces
        self.stateless = history == chunk == 1
        self.frames = np.zeros((count, history, spaces.row_dim), np.float32)
        self.queue = np.zeros((count, chunk, *spaces.action_shape), np.int64 if spaces.discrete else np.float32)
        self.played = np.zeros(count, np.int64)
        """How many of the queued actions have been taken; 0 at the start of an episode."""

    def reset(self, rows: Any = slice(None)) -> None:
        """Start a new episode in `rows`, which is an index, several or a mask."""
        self.played[rows] = 0

    def step(self, obs: np.ndarray, predict: Predict, active: np.ndarray | None = None) -> np.ndarray:
        """The next action of each episode, given `obs` [N, row_dim]. Rows that are not `active` stay as they are."""
        if self.stateless:
            return predict(obs[:, None])[:, 0]
        active = np.ones(len(obs), bool) if active is None else np.asarray(active, bool)
        frames = np.concatenate((self.frames[:, 1:], obs[:, None]), 1)
        frames[self.played == 0] = obs[self.played == 0, None]
        self.frames[active] = frames[active]
        due = active & (self.played % self.queue.shape[1] == 0)
        if due.any():
            self.queue[due], self.played[due] = predict(frames)[due], 0
        self.played += active
        return self.queue[np.arange(len(obs)), self.played - 1]

    def state(self, row: int) -> np.ndarray:
        """One episode's memory as a float32 vector, which is empty if there is nothing to remember.

        With cameras it is a uint8 vector instead: the bytes of those floats, and then the images.
        """
        if self.stateless or not self.played[row]:
            return np.zeros(0, np.float32)
        vectors, images = self.spaces.split(self.frames[row])
        numbers = np.concatenate((self.played[row], vectors, self.queue[row]), None).astype(np.float32)
        return np.concatenate((numbers.view(np.uint8), images), None) if images.size else numbers

    def restore(self, row: int, state: np.ndarray) -> None:
        """The inverse of `state`."""
        self.reset(row)
        if not len(state):
            return
        vectors, images = np.split(self.frames[row], [self.spaces.obs_dim], -1)  # views
        if images.size:
            state, images.flat[:] = state[: -images.size].copy().view(np.float32), state[-images.size :]
        [self.played[row]], vectors.flat[:], self.queue[row].flat[:] = np.split(state, [1, 1 + vectors.size])


class Controller:
    """Acts on observations as an environment returns them, for one episode or for a batch of them."""

    def __init__(self, spaces: Spaces, history: int, chunk: int) -> None:
        self.spaces, self.history, self.chunk = spaces, history, chunk
        self.memory: Memory | None = None

    def reset(self, rows: Any = None) -> None:
        """Forget every episode, or only those in `rows` of the batch."""
        if rows is None:
            self.memory = None
        elif self.memory:
            self.memory.reset(rows)

    def act(self, obs: Any, predict: Predict) -> np.ndarray:
        """The action for one observation, or one for each of a batch."""
        with np.errstate(over="ignore"):  # a value beyond float32 becomes infinite, and is then refused
            packed = self.spaces.pack(obs, for_policy=True)
        self.spaces.require_finite(packed)
        rows = np.atleast_2d(packed)
        self.memory = memory = self.memory or Memory(self.spaces, self.history, self.chunk, len(rows))
        if not memory.stateless and len(rows) != len(memory.played):
            raise InputError(
                f"This policy remembers each episode's past, and is following {len(memory.played)} of them, but was "
                f"given {len(rows)} observations. Reset it before starting other episodes."
            )
        actions = memory.step(rows, predict)
        return actions if packed.ndim == 2 else actions[0]
