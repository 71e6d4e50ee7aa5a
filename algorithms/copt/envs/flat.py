"""The one wrapper around every environment: flat spaces, action repeat and the episode clock."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple, flatdim, flatten

from copt.envs.spec import CONTROL_PREFIX, EnvSpec
from copt.errors import InputError, unknown
from copt.spaces import Part, Spaces

DEFAULT_LIMIT = 1000
MAX_OBS_DIM = 10_000


class FlatEnv(gymnasium.Wrapper):
    """Observations are float32 vectors. Actions are vectors in the environment's units, or integers from 0."""

    def __init__(self, env: gymnasium.Env, own_limit: int | None, spec: EnvSpec, *, rewards: bool = True) -> None:
        super().__init__(env)
        self.env_spec = spec
        self.limit = spec.max_episode_steps or math.ceil((own_limit or DEFAULT_LIMIT) / spec.action_repeat)
        self.elapsed = 0
        self._rewards = rewards
        self._repeats = range(spec.action_repeat)

        space = env.observation_space
        parts = _chosen_parts(space, spec)
        for part in parts.values() or [space]:
            _require_vector(part, spec.id)
        self.obs_widths = {key: flatdim(part) for key, part in parts.items()}
        obs_dim = sum(self.obs_widths.values()) or flatdim(space)
        self.observation_space = Box(-np.inf, np.inf, (obs_dim,), np.float32)
        self.flatten = _parts_flattener(parts) if parts else _flattener(space)

        self.action_space, self._to_action = _flat_actions(env.action_space, spec.id)
        terminates = not spec.id.startswith(CONTROL_PREFIX) or spec.task.startswith("lqr")
        named = tuple(leaf for key, part in parts.items() for leaf in _leaves(part, (key,))) or tuple(_leaves(space))
        if isinstance(self.action_space, Box):
            low, high = tuple(self.action_space.low.tolist()), tuple(self.action_space.high.tolist())
            self.spaces = Spaces(obs_dim=obs_dim, parts=named, low=low, high=high, terminates=terminates)
        else:
            self.spaces = Spaces(
                obs_dim=obs_dim, parts=named, choices=flatdim(self.action_space), terminates=terminates
            )

    def require(self, spaces: Spaces, owner: str) -> None:
        """Refuse a saved network that was made for other spaces."""
        if _described(spaces) != _described(self.spaces):
            raise InputError(
                f"The {owner} takes {_described(spaces)}, but {self.env_spec.id} has {_described(self.spaces)}. "
                "Use the environment that it was trained in."
            )

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        obs, info = self.env.reset(seed=None if seed is None else int(seed), options=options)
        self.elapsed = 0
        return self.flatten(obs), info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        action, total = self._to_action(action), 0.0
        for _ in self._repeats:
            obs, reward, terminated, truncated, info = self.env.step(action)
            if self._rewards:
                total += float(reward)
            if terminated or truncated:
                break
        self.elapsed += 1
        return self.flatten(obs), total, bool(terminated), bool(truncated) or self.elapsed >= self.limit, info


def _described(spaces: Spaces) -> str:
    bounds = ", ".join(f"[{low:.6g}, {high:.6g}]" for low, high in zip(spaces.low, spaces.high, strict=True))
    return f"{spaces.obs_dim} observations and " + (f"actions in {bounds}" if bounds else f"{spaces.choices} choices")


def _chosen_parts(space: Space, spec: EnvSpec) -> dict[str, Space]:
    if not isinstance(space, Dict):
        if spec.obs_keys:
            raise InputError(f"obs_keys needs Dict observations, but {spec.id} has {space}. Remove obs_keys.")
        return {}
    for key in spec.obs_keys or ():
        if key not in space.spaces:
            raise unknown("observation key", key, space.spaces)
    return {key: space[key] for key in spec.obs_keys or space.spaces}


def _leaves(space: Space, path: tuple[str | int, ...] = ()) -> Iterator[Part]:
    if isinstance(space, Dict | Tuple):
        for key, part in space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces):
            yield from _leaves(part, (*path, key))
        return
    part = Part(path=path, shape=space.shape or (), dtype=str(space.dtype))
    if isinstance(space, Discrete | MultiDiscrete):
        counts = space.n if isinstance(space, Discrete) else space.nvec
        part = replace(part, choices=tuple(np.ravel(counts).tolist()), starts=tuple(np.ravel(space.start).tolist()))
    yield part


def _require_vector(space: Space, name: str) -> None:
    if isinstance(space, Dict | Tuple):
        for part in space.spaces.values() if isinstance(space, Dict) else space.spaces:
            _require_vector(part, name)
    elif not isinstance(space, Box | Discrete | MultiBinary | MultiDiscrete):
        raise InputError(
            f"{name} has the unsupported observation space {space}. Wrap it so that it returns numbers of a fixed "
            "shape, or leave that part of a Dict out with obs_keys."
        )
    elif flatdim(space) > MAX_OBS_DIM or (space.dtype == np.uint8 and len(space.shape or ()) > 1):
        raise InputError(
            f"{name} has the unsupported observation space {space}: images, and parts of over {MAX_OBS_DIM:,} values, "
            "cannot be learned from. Use state observations, or leave that part of a Dict out with obs_keys."
        )


def _flattener(space: Space) -> Callable[[Any], np.ndarray]:
    # Always a copy, since an environment may go on to change the array that it returned.
    if isinstance(space, Box):
        return lambda obs: np.array(obs, np.float32).ravel()
    return lambda obs: np.array(flatten(space, obs), np.float32)


def _parts_flattener(parts: dict[str, Space]) -> Callable[[Any], np.ndarray]:
    if all(isinstance(part, Box) for part in parts.values()):
        return lambda obs: np.concatenate([obs[key] for key in parts], axis=None, dtype=np.float32)
    return lambda obs: np.concatenate([_flattener(part)(obs[key]) for key, part in parts.items()])


def _flat_actions(space: Space, name: str) -> tuple[Box | Discrete, Callable[[Any], Any]]:
    """Our action space, and the function that turns one of its actions into the environment's."""
    if isinstance(space, Discrete) and space.start == 0:
        return Discrete(int(space.n)), int
    if not isinstance(space, Box) or not np.issubdtype(space.dtype, np.floating):
        raise InputError(
            f"{name} has the unsupported action space {space}. Actions must be a Box of floats or one Discrete "
            "that starts at 0: convert them with a gymnasium.ActionWrapper in a package.module:factory."
        )
    low, high = space.low.astype(np.float32).ravel(), space.high.astype(np.float32).ravel()
    if not (space.is_bounded() and (low < high).all()):
        raise InputError(
            f"{name} has the unsupported action space {space}. Every action needs finite bounds with low < high: "
            "set them in the environment, or with a gymnasium.ActionWrapper in a package.module:factory."
        )
    flat = Box(low, high, dtype=np.float32)
    if space.dtype == np.float32 and len(space.shape) == 1:
        return flat, partial(np.array, dtype=np.float32)
    # Rounding a float64 bound to float32 can move it outwards.
    return flat, lambda action: np.asarray(action, space.dtype).reshape(space.shape).clip(space.low, space.high)
