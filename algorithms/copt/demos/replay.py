"""Steps the simulator from recorded rows, and measures how far it lands from the recorded outcome."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from copt.demos.dataset import Episodes
from copt.demos.recorded import narrowed
from copt.envs import EnvSpec, make_env
from copt.envs.inverse import StateFinder, state_finders
from copt.envs.states import can_set_state, get_state, set_state
from copt.spaces import Part

TRIALS = 12
TOLERANCE = 0.02
"""A step replays if the simulator misses by less than this share of the step's own size."""


class Outcome(NamedTuple):
    """Row k is the result of holding an action for k + 1 simulator steps. NaN where the simulator failed."""

    obs: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    state: np.ndarray
    """Only the last."""


class Replay:
    """The simulator of `spec`, set up for episodes that hold these `parts`. Usable only if `obstacle` is None.

    It is first tried on steps of its own. So hidden state, randomness or a wrong guess at the state make replay
    impossible, and are never blamed on the demonstrations.
    """

    def __init__(self, spec: EnvSpec, episodes: Episodes, parts: Sequence[Part]) -> None:
        self.env = narrowed(make_env(replace(spec, action_repeat=1, max_episode_steps=sys.maxsize)), parts)
        self.episodes = episodes
        self.uses_stored_states = False
        self._find: StateFinder | None = None
        self._found: dict[bytes, np.ndarray] = {}
        self.obstacle = self._calibrate()

    def step(self, row: int, action: np.ndarray, repeats: int, order: np.ndarray | None = None) -> Outcome:
        """Start from observation `row`, reading its columns in `order`."""
        if self._find is None:
            assert self.episodes.state is not None
            return self._step_from(self.episodes.state[row], action, repeats)
        obs = self.episodes.obs[row] if order is None else self.episodes.obs[row, order]
        if obs.tobytes() not in self._found:
            self._found[obs.tobytes()] = self._find(obs)
        return self._step_from(self._found[obs.tobytes()], action, repeats)

    def _step_from(self, state: np.ndarray, action: np.ndarray, repeats: int) -> Outcome:
        obs = np.full((repeats, self.env.spaces.obs_dim), np.nan)
        reward, terminated, over = np.zeros(repeats), np.zeros(repeats, bool), False
        try:
            set_state(self.env, state)
            for k in range(repeats):
                obs[k:], reward[k], terminated[k:], truncated, _ = self.env.step(action)
                if over := terminated[k] or truncated:
                    break
            state = get_state(self.env)
        except Exception:  # misread data makes impossible states, and a simulator may refuse them in any way
            obs[:], over = np.nan, True
        if over:
            self.env.reset(seed=0)
        return Outcome(obs, reward.cumsum(), terminated, state)

    def _calibrate(self) -> str | None:
        if not can_set_state(self.env):
            return "the environment's state cannot be set (give it get_state() and set_state(state) methods)"
        obs, states, actions, next_obs = self._own_steps()
        self.env.reset(seed=0)
        scale, shuffled = step_scale(obs, next_obs), np.random.default_rng(0).permutation(len(obs))
        trials = sorted(shuffled, key=looks_clipped(obs).__getitem__)[:TRIALS]

        def replays(starts: list[np.ndarray]) -> bool:
            landed = [self._step_from(start, actions[i], 1).obs[0] for start, i in zip(starts, trials, strict=True)]
            errors = relative_error(np.array(landed), obs[trials], next_obs[trials], scale)
            return bool(np.quantile(errors, 0.75, method="lower") < TOLERANCE / 4)

        if not replays(list(states[trials])):
            return "the environment does not repeat its own steps (it is random, or has more state than can be set)"
        if self.episodes.state is not None and self.episodes.state.shape[1] == states.shape[1]:
            self.uses_stored_states = True
            return None
        for find in state_finders(self.env, obs, states):
            if replays([find(row) for row in obs[trials]]):
                self._find = find
                return None
        return "the file has no simulator states for this environment, and its observations do not determine them"

    def _own_steps(self) -> tuple[np.ndarray, ...]:
        """Observations, states, actions and next observations of four short episodes, with the recorded actions."""
        rng, steps = np.random.default_rng(0), []
        spaces = self.env.spaces
        middle = np.add(spaces.low, spaces.high) / 2
        # Out of order, actions can be violent enough to clip every observation, so some episodes soften them.
        for seed, strength in enumerate((1, 0.5, 0.2, 0.1), start=1):
            obs, _ = self.env.reset(seed=seed)
            drawn = self.episodes.action[rng.integers(len(self.episodes.action), size=12)]
            for action in drawn if spaces.discrete else middle + strength * (drawn - middle):
                state = get_state(self.env)
                next_obs, _, terminated, truncated, _ = self.env.step(action)
                steps.append((obs, state, action, next_obs))
                obs = next_obs
                if terminated or truncated:
                    break
        return tuple(np.array(column) for column in zip(*steps, strict=True))


def step_scale(obs: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    """[d]: how far each column typically moves in a step, floored well above float32's resolution."""
    moves = np.sqrt(np.mean(np.square(next_obs - obs, dtype=np.float64), axis=0))
    return np.maximum(moves, 1e-4 * np.abs(obs).mean(0) + 1e-6)


def looks_clipped(obs: np.ndarray) -> np.ndarray:
    """[N] bool: rows that share a continuous column's extreme value. They may hide a larger one, so replay badly."""
    size = np.abs(obs)
    at_extreme = size == size.max(0)
    distinct = np.count_nonzero(np.diff(np.sort(size, axis=0), axis=0), axis=0)
    return at_extreme[:, (at_extreme.sum(0) > 1) & (distinct > 10)].any(1)


def relative_error(
    landed: np.ndarray, obs: np.ndarray, next_obs: np.ndarray, scale: np.ndarray, slack: np.ndarray | float = 0.0
) -> np.ndarray:
    """The miss beyond `slack` over the size of the step, both in units of `scale`. Shapes: [..., d] -> [...]."""
    miss = np.mean(np.maximum(np.abs(landed - next_obs) - slack, 0) / scale, axis=-1)
    size = np.mean(np.abs(next_obs - obs) / scale, axis=-1)
    return np.nan_to_num(miss / (size + 0.05), nan=1e9, posinf=1e9)
