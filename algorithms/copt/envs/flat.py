"""The one wrapper around every environment: packed observations, flat actions, action repeat and the episode clock."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple, flatdim

from copt.envs.failures import EnvironmentExit
from copt.envs.spec import CONTROL_PREFIX, EnvSpec
from copt.errors import InputError, unknown
from copt.spaces import Part, Spaces

DEFAULT_LIMIT = 1000
MAX_OBS_DIM = 10_000
SUCCESS_KEYS = ("success", "is_success")
BOUND_MARGIN = 0.1
"""Bounds taken from demonstrations reach beyond their actions by this share of the range, on each side."""

_resets = count()
_latest_reset: dict[int, int] = {}
"""For each simulator, by `id`, the number of its latest reset through any `FlatEnv`."""


class FlatEnv(gymnasium.Wrapper):
    """Observations are float32 vectors. Actions are vectors in the environment's units, or integers from 0."""

    raw_obs: Any = None
    """The latest observation, as the environment returned it."""
    success: bool | None = None
    """Whether the latest step, or any of its repeats, reported success. None if it reported nothing."""

    def __init__(self, env: gymnasium.Env, own_limit: int | None, spec: EnvSpec, *, rewards: bool = True) -> None:
        super().__init__(env)
        self.limit = spec.max_episode_steps or math.ceil((own_limit or DEFAULT_LIMIT) / spec.action_repeat)
        self.elapsed = 0
        self.success_keys = (spec.success,) if spec.success else SUCCESS_KEYS
        self._rewards = rewards
        self._repeats = range(spec.action_repeat)
        self._simulator_id, self._own_reset = id(env.unwrapped), -1

        space = env.observation_space
        chosen = _chosen_parts(space, spec)
        for part in chosen.values() or [space]:
            _require_vector(part, spec.id)
        self.obs_widths = {key: flatdim(part) for key, part in chosen.items()}
        self._parts = tuple(x for key, part in chosen.items() for x in _leaves(part, (key,))) or tuple(_leaves(space))
        plain = all(len(part.path) == 1 and not part.choices for part in self._parts)
        self._plain_keys = [part.path[0] for part in self._parts] if plain else []
        self._own_actions: Any = env.action_space
        self._describe(spec)

    def _describe(self, spec: EnvSpec) -> None:
        self.env_spec = spec
        actions = _flat_actions(self._own_actions, spec)
        terminates = not spec.id.startswith(CONTROL_PREFIX) or spec.task.startswith("lqr")
        obs_dim = sum(part.width for part in self._parts)
        self.spaces = Spaces(obs_dim=obs_dim, parts=self._parts, terminates=terminates, **actions)
        self.observation_space, self.action_space = gym_spaces(self.spaces)

    @property
    def unbounded(self) -> bool:
        """Whether some action still lacks a finite bound."""
        return not np.isfinite((*self.spaces.low, *self.spaces.high)).all()

    def bound(self, actions: np.ndarray) -> None:
        """Take the bounds that the environment lacks from demonstrated actions [N, m], and note them in `env_spec`.

        Actions of another width change nothing; checking the demonstrations reports them.
        """
        shown = np.reshape(actions, (len(actions), -1)).astype(np.float64)
        shown = shown[np.isfinite(shown).all(1)]
        if not self.unbounded or shown.shape[1] != len(self.spaces.low) or not len(shown):
            return
        own_low, own_high = np.array(self.spaces.low), np.array(self.spaces.high)
        shown = shown.clip(own_low, own_high)
        margin = BOUND_MARGIN * np.where(np.ptp(shown, axis=0) > 0, np.ptp(shown, axis=0), 1 + abs(shown[0]))
        low = np.where(np.isfinite(own_low), own_low, shown.min(0) - margin)
        high = np.where(np.isfinite(own_high), own_high, shown.max(0) + margin)
        self.set_bounds(low, high)

    def set_bounds(self, low: Any, high: Any) -> None:
        """Keep actions within these bounds from now on, and note them in `env_spec`."""
        self._describe(replace(self.env_spec, action_bounds=(low, high)))

    def require(self, spaces: Spaces, owner: str) -> None:
        """Refuse a saved network that was made for other spaces."""
        own = self.spaces
        if self.unbounded and len(spaces.low) == len(own.low):
            own = replace(own, low=spaces.low, high=spaces.high)
        if _described(spaces) != _described(own):
            raise InputError(
                f"The {owner} takes {_described(spaces)}, but {self.env_spec.id} has {_described(own)}. "
                "Use the environment that it was trained in."
            )
        theirs, ours = list(spaces.columns), list(own.columns)
        if theirs != ours and sorted(theirs) == sorted(ours):
            raise InputError(
                f"The {owner} takes the parts {theirs}, but {self.env_spec.id} has them in the order {ours}. "
                "Give that order as obs_keys."
            )

    @property
    def interrupted(self) -> bool:
        """Whether the episode is lost, because another wrapper of the same simulator has reset it since."""
        return _latest_reset.get(self._simulator_id) != self._own_reset

    def claim(self) -> None:
        """Note that the simulator's episode is now this wrapper's."""
        self._own_reset = _latest_reset[self._simulator_id] = next(_resets)

    def flatten(self, obs: Any, *batch: int) -> np.ndarray:
        """One observation, or a batch, as new rows. A part may come in any shape that has the declared size."""
        if self._plain_keys and not batch:  # the usual case, which every step pays for
            with suppress(LookupError, TypeError, ValueError):
                row = np.concatenate([obs[key] for key in self._plain_keys], axis=None, dtype=np.float32)
                if len(row) == self.spaces.obs_dim:
                    return row
        try:
            columns = [part.pack(np.asarray(part.find(obs)).reshape(batch + part.shape)) for part in self._parts]
            return np.concatenate(columns, -1, dtype=np.float32)
        except InputError:
            raise
        except ValueError:
            declared = {part.name or "observation": part.shape for part in self._parts}
            raise InputError(
                f"{self.env_spec.id} declares the shapes {declared}, but returned {obs!r:.200}. "
                "Make its observation_space describe what it returns."
            ) from None

    def own_action(self, action: Any, *batch: int) -> Any:
        """One flat action, or a batch, in the form that the environment declares."""
        space = self._own_actions
        if isinstance(space, Discrete) and not batch:
            return int(action)
        action = np.array(action, space.dtype).reshape(batch + space.shape)
        # Rounding a float64 bound to float32 can move it outwards.
        return action.clip(space.low, space.high) if space.dtype == np.float64 else action

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        simulator: Any = self.unwrapped
        if seed is not None and isinstance(simulator._np_random, np.random.Generator | None):
            simulator._np_random = np.random.default_rng(seed)  # some draw from it, yet do not pass the seed on
        self.claim()
        try:
            self.raw_obs, info = self.env.reset(seed=None if seed is None else int(seed), options=options)
        except SystemExit as stop:
            raise EnvironmentExit(self.env_spec.id, stop.code) from stop
        self.elapsed, self.success = 0, None
        return self.flatten(self.raw_obs), info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        action, total, self.success = self.own_action(action), 0.0, None
        for _ in self._repeats:
            try:
                self.raw_obs, reward, terminated, truncated, info = self.env.step(action)
            except SystemExit as stop:
                raise EnvironmentExit(self.env_spec.id, stop.code) from stop
            if self._rewards:
                total += float(reward)
            if info and (success := self.success_in(info)) is not None:
                self.success = self.success or success
            if terminated or truncated:
                break
        self.elapsed += 1
        truncated = bool(truncated) or self.elapsed >= self.limit
        return self.flatten(self.raw_obs), total, bool(terminated), truncated, info

    def close(self) -> None:
        if not self.interrupted:
            del _latest_reset[self._simulator_id]
        super().close()

    def success_in(self, info: Mapping[str, Any]) -> bool | None:
        """What one step's `info` says about success, or None if it says nothing."""
        for key in self.success_keys:
            if (value := info.get(key)) is None:
                continue
            if np.asarray(value).dtype.kind in "biuf":
                return bool(np.all(np.asarray(value) > 0))
            if self.env_spec.success:
                raise InputError(
                    f"{self.env_spec.id} gives info[{key!r}] = {value!r:.60}, which is neither true nor false. "
                    "Name the key that reports success in env.success."
                )
        return None


def gym_spaces(spaces: Spaces) -> tuple[Box, Space]:
    """The Gymnasium spaces of packed observations and flat actions."""
    observations = Box(-np.inf, np.inf, (spaces.obs_dim,), np.float32)
    if spaces.discrete:
        return observations, Discrete(spaces.choices) if spaces.choices else MultiDiscrete(list(spaces.branches))
    return observations, Box(np.array(spaces.low, np.float32), np.array(spaces.high, np.float32))


def _described(spaces: Spaces) -> str:
    bounds = ", ".join(f"[{low:.6g}, {high:.6g}]" for low, high in zip(spaces.low, spaces.high, strict=True))
    choices = spaces.choices or list(spaces.branches)
    return f"{spaces.obs_dim} observations and " + (f"actions in {bounds}" if bounds else f"{choices} choices")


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
        for key, inner in space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces):
            yield from _leaves(inner, (*path, key))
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


def _flat_actions(space: Space, spec: EnvSpec) -> dict[str, Any]:
    """The fields of `Spaces` that describe an action space."""
    if isinstance(space, Box) and np.issubdtype(space.dtype, np.floating):
        low, high = _action_bounds(space, spec)
        return {"low": tuple(low.tolist()), "high": tuple(high.tolist())}
    if spec.action_bounds:
        raise InputError(f"action_bounds needs a Box of floats, but {spec.id} has {space}. Remove action_bounds.")
    if isinstance(space, Discrete) and space.start == 0:
        return {"choices": int(space.n)}
    if isinstance(space, MultiBinary) or (isinstance(space, MultiDiscrete) and not space.start.any()):
        counts = np.full(flatdim(space), 2) if isinstance(space, MultiBinary) else space.nvec.ravel()
        return {"branches": tuple(counts.tolist())}
    raise InputError(
        f"{spec.id} has the unsupported action space {space}. Actions must be a Box of floats, MultiBinary, or "
        "Discrete or MultiDiscrete counted from 0: convert them with a gymnasium.ActionWrapper in a factory."
    )


def _action_bounds(space: Box, spec: EnvSpec) -> tuple[np.ndarray, np.ndarray]:
    """The environment's bounds within the user's. The largest floats stand for "no bound" in many environments."""
    low, high = (
        np.where(abs(side) < 1e30, side, np.copysign(np.inf, side)).ravel() for side in (space.low, space.high)
    )
    if spec.action_bounds:
        if any(np.shape(side) not in ((), low.shape) for side in spec.action_bounds):
            raise InputError(f"{spec.id} has {len(low)} actions. Give action_bounds as two numbers, or two such lists.")
        low, high = np.maximum(low, spec.action_bounds[0]), np.minimum(high, spec.action_bounds[1])
    low, high = low.astype(np.float32), high.astype(np.float32)
    if not (low < high).all():
        given = f" within action_bounds {spec.action_bounds}" if spec.action_bounds else ""
        raise InputError(f"{spec.id} has the unsupported action space {space}{given}. Every action needs low < high.")
    return low, high
