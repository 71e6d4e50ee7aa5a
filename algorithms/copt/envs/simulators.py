"""The batched interface that every rollout steps: a list of Gymnasium environments, or one vector environment."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from copy import copy
from typing import Any, NamedTuple, Self

import numpy as np

from copt.envs.failures import EnvironmentExit
from copt.envs.flat import FlatEnv
from copt.envs.sources import build, take_over_time_limit
from copt.envs.spec import EnvSpec
from copt.envs.vector import AutoresetMode, Borrowed, VectorAdapter, row_of
from copt.errors import InputError

slot_being_built: ContextVar[int] = ContextVar("slot_being_built", default=0)
"""While a factory runs, the place that its environment will have in the batch."""


class Transitions(NamedTuple):
    """One step of some slots of a simulator, with one row for each of `slots`."""

    slots: np.ndarray
    obs: np.ndarray
    action: np.ndarray
    next_obs: np.ndarray
    """At the end of an episode its final observation, never the first one of the next."""
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    success: np.ndarray
    """1 or 0, or -1 where the environment reported nothing."""
    info: Callable[[int], dict[str, Any]]
    """The step's `info`, by slot."""


def _raise(slot: int, error: Exception) -> None:
    raise error


class Simulator(ABC):
    """A fixed number of slots, each playing one episode at a time. The caller resets a slot after its episode."""

    resets_singly = True
    """Whether one slot can be reset at any time, so that its episode can be cut short."""

    def __init__(self, env: FlatEnv, size: int) -> None:
        self.env, self.size = env, size
        self.obs = np.zeros((size, env.spaces.row_dim), np.float32)
        """What each slot acts on next."""
        self.steps = np.zeros(size, np.int64)
        """The steps taken in each slot's episode."""
        self.returns = np.zeros(size)
        """The rewards of each slot's episode so far."""
        self.cuts = np.full(size, env.limit)
        """The step at which each slot's episode is truncated, at the latest."""
        self.on_error: Callable[[int, Exception], None] = _raise
        """Called with a slot and its failure. If it returns, the other slots go on."""

    @abstractmethod
    def reset(self, slots: Sequence[int], seeds: Sequence[int]) -> None:
        """Start a new episode in each of `slots`."""

    @abstractmethod
    def acting(self, wanted: np.ndarray) -> np.ndarray:
        """The mask of slots that would take an action if those in the mask `wanted` were asked to."""

    @abstractmethod
    def step(self, actions: np.ndarray, acting: np.ndarray) -> Transitions:
        """Take one step in the slots that are `acting`, given an action for every slot."""

    @abstractmethod
    def raw_obs(self, slot: int) -> Any:
        """The observation that a slot acts on next, as the environment returned it."""

    def _not_finite(self, source: str) -> FloatingPointError:
        name = self.env.env_spec.id
        return FloatingPointError(f"The environment {name} returned a non-finite observation from {source}().")


class EnvList(Simulator):
    """Gymnasium environments, each of which can be stepped, reset and replayed by itself."""

    def __init__(self, envs: list[FlatEnv]) -> None:
        super().__init__(envs[0], len(envs))
        self.envs = envs
        self.shared = len({id(env.unwrapped) for env in envs}) < len(envs)
        """Whether slots are views of one simulator, and so must take turns."""

    def reset(self, slots: Sequence[int], seeds: Sequence[int]) -> None:
        for slot, seed in zip(slots, seeds, strict=True):
            self.steps[slot] = self.returns[slot] = 0
            try:
                obs = self.envs[slot].reset(seed=seed)[0]
                if not np.isfinite(obs).all():
                    raise self._not_finite("reset")
                self.obs[slot] = obs
            except Exception as error:
                self.on_error(slot, error)

    def acting(self, wanted: np.ndarray) -> np.ndarray:
        return wanted

    def step(self, actions: np.ndarray, acting: np.ndarray) -> Transitions:
        obs, infos, results = self.obs.copy(), {}, []
        for slot in acting.nonzero()[0].tolist():
            env = self.envs[slot]
            try:
                next_obs, reward, terminated, truncated, info = env.step(actions[slot])
                if not np.isfinite(next_obs).all():
                    raise self._not_finite("step")
            except Exception as error:
                self.on_error(slot, error)
                continue
            self.obs[slot], infos[slot] = next_obs, info
            self.steps[slot] += 1
            self.returns[slot] += reward
            truncated = truncated or self.steps[slot] >= self.cuts[slot]
            results.append((slot, reward, terminated, truncated, -1 if env.success is None else env.success))
        table = np.array(results, float).reshape(-1, 5).T
        slots, (ended, cut) = table[0].astype(int), table[2:4] > 0
        moves = obs.take(slots, 0), actions.take(slots, 0), self.obs.take(slots, 0)
        return Transitions(slots, *moves, table[1], ended, cut, table[4], infos.__getitem__)

    def raw_obs(self, slot: int) -> Any:
        return self.envs[slot].raw_obs


class VectorSimulator(Simulator):
    """A vector environment, whose slots all step together and cannot be replayed.

    Most cannot reset one slot on request. That slot then waits, and its steps are ignored, until the simulator starts
    its next episode or the caller resets every slot.
    """

    def __init__(self, env: FlatEnv, adapter: VectorAdapter) -> None:
        super().__init__(env, adapter.size)
        self.adapter, self.resets_singly = adapter, adapter.resets_singly
        self._raw: Any = None
        self._live, self._waiting, self._at_start = np.zeros((3, self.size), bool)
        self._seeds = np.arange(self.size)

    def reset(self, slots: Sequence[int], seeds: Sequence[int]) -> None:
        self._seeds[list(slots)], self._waiting[list(slots)], self._live[list(slots)] = seeds, True, False
        self._start_episodes()

    def _start_episodes(self) -> None:
        if not self._waiting.any():
            return
        if self._waiting.all() or self.resets_singly:
            self.env.claim()
            self._raw = self._guarded(self.adapter.reset_many, self._waiting, self._seeds)
            self.obs[self._waiting] = self.env.flatten(self._raw, self.size)[self._waiting]
            self._at_start |= self._waiting
        started = self._waiting & self._at_start
        self._live, self._waiting = self._live | started, self._waiting & ~started
        self.steps[started] = self.returns[started] = 0
        self._require_finite(self.obs, started, "reset")

    def acting(self, wanted: np.ndarray) -> np.ndarray:
        return self._live.copy()

    def step(self, actions: np.ndarray, acting: np.ndarray) -> Transitions:
        resetting = self.adapter.ended & (self.adapter.mode is AutoresetMode.NEXT_STEP)
        step = self._guarded(self.adapter.step_all, self.env.own_action(actions, self.size))
        obs, self._raw, self.obs = self.obs, step.obs, self.env.flatten(step.obs, self.size)
        next_obs = self.obs.copy()
        for slot in np.flatnonzero(step.restarted & acting):
            next_obs[slot] = self.env.flatten(step.final_obs(slot))
        self._require_finite(next_obs, acting, "step")
        self.steps += acting
        self.returns += step.reward
        truncated = step.truncated | (self.steps >= self.cuts)
        slots, success = np.flatnonzero(acting & self._live), np.full(self.size, -1)
        keys = self.env.success_keys
        for slot in slots if any(key in step.info for key in keys) else np.flatnonzero(step.restarted):
            said = self.env.success_in(step.final_info(slot, keys))
            success[slot] = -1 if said is None else said
        self._live &= ~(step.terminated | truncated)
        self._at_start = step.restarted | resetting
        self._start_episodes()
        columns = obs, actions, next_obs, step.reward, step.terminated, truncated, success
        return Transitions._make((slots, *(column[slots] for column in columns), step.final_info))

    def raw_obs(self, slot: int) -> Any:
        return row_of(self._raw, slot)

    def _guarded(self, call: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return call(*arguments)
        except SystemExit as stop:
            raise EnvironmentExit(self.env.env_spec.id, stop.code) from stop

    def _require_finite(self, obs: np.ndarray, mask: np.ndarray, source: str) -> None:
        for slot in np.flatnonzero(mask & ~np.isfinite(obs).all(1)):
            self._live[slot] = False
            self.on_error(int(slot), self._not_finite(source))


def flat_envs(
    spec: EnvSpec, *, rewards: bool = True, render: bool = False, size: int = 1, exact: bool = False
) -> list[FlatEnv]:
    """What one call of the environment's source gives: one environment, or the members of a `SyncVectorEnv`."""
    env = build(spec, rewards=rewards, render=render, size=size, exact=exact)
    members = env.members if isinstance(env, VectorAdapter) else [env]
    if members is None and spec.action_repeat > 1:
        raise InputError(
            f"{spec.id} is a vector environment, which cannot repeat an action for only those of its episodes that go "
            "on. Repeat actions inside it, and leave action_repeat out."
        )
    limited = [take_over_time_limit(member, spec) for member in members or [env]]
    if members and isinstance(env, VectorAdapter):
        limited = [(Borrowed(member), limit) for member, limit in limited]
    return [FlatEnv(member, limit, spec, rewards=rewards) for member, limit in limited]


def is_batched(env: FlatEnv) -> bool:
    """Whether `env` is part of a vector environment."""
    return isinstance(env.env, VectorAdapter | Borrowed)


def is_stock(env: FlatEnv) -> bool:
    """Whether `env` is a dm_control or Gymnasium task, whose copies are cheap, independent and follow their seeds."""
    stock = type(env.unwrapped).__module__.startswith(("gymnasium.envs.", "copt.envs.control"))
    return stock and (isinstance(env.env, Borrowed) or not env.env_spec.imports_code)


class Simulators:
    """Builds the simulators that one process needs of one environment, and closes them all at the end.

    With `shared`, the environment is built once and every slot is a view of it.
    """

    def __init__(self, spec: EnvSpec, *, shared: bool = False) -> None:
        self.spec, self.shared = spec, shared
        self._opened: list[FlatEnv] = []

    def for_training(self, size: int, *, rewards: bool = True) -> Simulator:
        """A simulator of exactly `size` slots. Without `rewards`, it may save the work of computing them."""
        rewards |= self.shared  # evaluation will use the same copy
        envs = self._build(0, size, exact=True, rewards=rewards)
        if isinstance(adapter := envs[0].env, VectorAdapter):
            return VectorSimulator(envs[0], adapter)
        return EnvList(envs + [self._build(slot, size, rewards=rewards)[0] for slot in range(len(envs), size)])

    def for_episodes(self, most: int, size: int | None = None) -> Simulator:
        """A simulator for playing up to `most` episodes at a time. A vector environment is asked for `size` slots.

        A user's environment gets one slot: its copies may be dear, share their state, or all start alike.
        """
        envs = self._build(0, size or most)
        if isinstance(adapter := envs[0].env, VectorAdapter):
            return VectorSimulator(envs[0], adapter)
        if not is_stock(envs[0]):
            return EnvList(envs[:1])
        if not is_batched(envs[0]):
            envs += [self._build(slot, most)[0] for slot in range(1, most)]
        return EnvList(envs[:most])

    def _build(self, slot: int, size: int, exact: bool = False, rewards: bool = True) -> list[FlatEnv]:
        if self.shared and self._opened:
            view = copy(self._opened[0])
            view.claim()
            return [view]
        token = slot_being_built.set(slot)
        try:
            envs = flat_envs(self.spec, rewards=rewards, size=size, exact=exact)
        finally:
            slot_being_built.reset(token)
        self._opened += envs
        return envs

    def close(self) -> None:
        """Close every environment, each simulator once."""
        with ExitStack() as stack:
            for env in {id(env.unwrapped): env for env in self._opened}.values():
                stack.callback(env.close)
            self._opened = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
