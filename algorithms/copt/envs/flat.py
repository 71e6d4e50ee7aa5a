"""The one wrapper around every environment: packed observations, flat actions, action repeat and the episode clock."""

import math
from collections.abc import Iterator, Mapping, Sequence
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
MAX_IMAGE_VALUES = 3 * 1280 * 720
SUCCESS_KEYS = ("success", "is_success")
BOUND_MARGIN = 0.1
"""Bounds taken from demonstrations reach beyond their actions by this share of the range, on each side."""

_resets = count()
_latest_reset: dict[int, int] = {}
"""For each simulator, by `id`, the number of its latest reset through any `FlatEnv`."""


class FlatEnv(gymnasium.Wrapper):
    """Observations are packed rows. Actions are vectors in the environment's units, or integers from 0."""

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
            _require_supported(part, spec.id)
        leaves = [x for key, part in chosen.items() for x in _leaves(part, (key,))] or list(_leaves(space))
        self._parts = tuple(sorted(leaves, key=lambda part: part.is_image))
        self.obs_widths = {key: sum(x.width for x in leaves if x.path[0] == key and not x.is_image) for key in chosen}
        """For each key of a Dict that is used, in order, how many vector columns it gives. An image gives none."""
        plain = all(len(part.path) == 1 and not part.choices and not part.is_image for part in self._parts)
        self._plain_keys = [part.path[0] for part in self._parts] if plain else []
        self._own_actions: Any = env.action_space
        self._describe(spec)

    def _describe(self, spec: EnvSpec) -> None:
        self.env_spec = spec
        actions = _flat_actions(self._own_actions, spec)
        terminates = not spec.id.startswith(CONTROL_PREFIX) or spec.task.startswith("lqr")
        vectors = tuple(part for part in self._parts if not part.is_image)
        self.spaces = Spaces(
            obs_dim=sum(part.width for part in vectors),
            parts=vectors,
            images=self._parts[len(vectors) :],
            hidden=_hidden_parts(self._parts, spec),
            terminates=terminates,
            **actions,
        )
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

    def require(self, spaces: Spaces, owner: str, *, acting_only: bool = False) -> None:
        """Refuse a saved network that was made for other spaces.

        A policy that is `acting_only`, and was trained with `policy_keys`, needs those parts alone and in any order.
        """
        own = self.spaces
        if acting_only and spaces.hidden:
            offered = {(part.name, part.shape, part.choices, part.is_image) for part in own.all_parts}
            for part in spaces.policy_parts:
                if (part.name, part.shape, part.choices, part.is_image) not in offered:
                    raise InputError(
                        f"The {owner} reads {_listed([part])}, but {self.env_spec.id} has {_listed(own.all_parts)}. "
                        "Use an environment that has that part."
                    )
            own = replace(own, obs_dim=spaces.obs_dim, parts=spaces.parts, images=spaces.images)
        if self.unbounded and len(spaces.low) == len(own.low):
            own = replace(own, low=spaces.low, high=spaces.high)
        if _described(spaces) != _described(own):
            raise InputError(
                f"The {owner} takes {_described(spaces)}, but {self.env_spec.id} has {_described(own)}. "
                "Use the environment that it was trained in."
            )
        theirs, ours = list(spaces.row_columns), list(own.row_columns)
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
        """One observation, or a batch, as new rows. A vector may come in any shape that has the declared size."""
        if self._plain_keys and not batch:  # the usual case, which every step pays for
            with suppress(LookupError, TypeError, ValueError):
                row = np.concatenate([obs[key] for key in self._plain_keys], axis=None, dtype=np.float32)
                if len(row) == self.spaces.obs_dim:
                    return row
        try:
            columns = [part.pack(_shaped(part.find(obs), part, batch)) for part in self._parts]
            return np.concatenate(columns, -1, dtype=np.float32)
        except InputError:
            raise
        except ValueError:
            declared = {part.name or "observation": part.shape for part in self._parts}
            raise InputError(
                f"{self.env_spec.id} declares the shapes {declared}, but returned {_shapes(obs)!r:.200}. "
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
    observations = Box(-np.inf, np.inf, (spaces.row_dim,), np.float32)
    if spaces.discrete:
        return observations, Discrete(spaces.choices) if spaces.choices else MultiDiscrete(list(spaces.branches))
    return observations, Box(np.array(spaces.low, np.float32), np.array(spaces.high, np.float32))


def _described(spaces: Spaces) -> str:
    bounds = ", ".join(f"[{low:.6g}, {high:.6g}]" for low, high in zip(spaces.low, spaces.high, strict=True))
    choices = spaces.choices or list(spaces.branches)
    images = "".join(f", an image of shape {part.shape}" for part in spaces.images)
    return f"{spaces.obs_dim} observations{images} and " + (f"actions in {bounds}" if bounds else f"{choices} choices")


def _shapes(obs: Any) -> Any:
    """An observation for a message, with the shape of each array in place of its values."""
    if isinstance(obs, Mapping):
        return {key: _shapes(value) for key, value in obs.items()}
    return obs.shape if isinstance(obs, np.ndarray) else obs


def _listed(parts: Sequence[Part]) -> str:
    return ", ".join(f"{part.name or 'one array'} of shape {part.shape}" for part in parts)


def _shaped(value: Any, part: Part, batch: tuple[int, ...]) -> np.ndarray:
    """`value` in the declared shape. An image whose axes are in another order would come out scrambled."""
    value = np.asarray(value)
    shaped = value.reshape(batch + part.shape)
    if value.shape != shaped.shape and part.is_image and value.squeeze().shape != shaped.squeeze().shape:
        raise ValueError("the axes of an image are in another order")
    return shaped


def _hidden_parts(parts: Sequence[Part], spec: EnvSpec) -> tuple[str, ...]:
    """The parts that `policy_keys` names neither by themselves nor by a Dict that holds them."""
    if not spec.policy_keys:
        return ()
    if not (parts[0].path and isinstance(parts[0].path[0], str)):
        raise InputError(f"policy_keys needs Dict observations, which {spec.id} does not have. Remove policy_keys.")
    names = {part.name: ["/".join(map(str, part.path[: n + 1])) for n in range(len(part.path))] for part in parts}
    known = dict.fromkeys(name for own in names.values() for name in own)
    for key in spec.policy_keys:
        if key not in known and spec.obs_keys and key.split("/")[0] not in spec.obs_keys:
            raise InputError(f"policy_keys names {key!r}, which is not among obs_keys {list(spec.obs_keys)}. Add it.")
        if key not in known:
            raise unknown("policy key", key, known)
    return tuple(name for name, own in names.items() if not set(own) & set(spec.policy_keys))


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


def _require_supported(space: Space, name: str) -> None:
    if isinstance(space, Dict | Tuple):
        for part in space.spaces.values() if isinstance(space, Dict) else space.spaces:
            _require_supported(part, name)
    elif not isinstance(space, Box | Discrete | MultiBinary | MultiDiscrete):
        raise InputError(
            f"{name} has the unsupported observation space {space}. Wrap it so that it returns numbers of a fixed "
            "shape, or leave that part of a Dict out with obs_keys."
        )
    elif next(_leaves(space)).is_image:
        if flatdim(space) > MAX_IMAGE_VALUES:
            raise InputError(
                f"{name} has the unsupported observation space {space}: an image may have at most "
                f"{MAX_IMAGE_VALUES:,} values. Shrink it, for example with gymnasium.wrappers.ResizeObservation."
            )
    elif flatdim(space) > MAX_OBS_DIM:
        raise InputError(
            f"{name} has the unsupported observation space {space}: a part that is not an image may have at most "
            f"{MAX_OBS_DIM:,} values. An image must be one frame of uint8, with the shape (H, W, C), (C, H, W) or "
            "(H, W). Return it in that form, or leave that part of a Dict out with obs_keys."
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
