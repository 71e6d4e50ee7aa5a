"""Reading and setting the simulator's state, for expert resets and for replaying demonstrations.

An environment takes part if it is a dm_control task, a Gymnasium MuJoCo task, has `get_state()` and
`set_state(state)` over numbers, or keeps one vector in an attribute `state` as the classic control tasks do.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from copt.envs.spec import CONTROL_PREFIX

if TYPE_CHECKING:
    from copt.envs.flat import FlatEnv


def can_set_state(env: FlatEnv) -> bool:
    """Whether `set_state` restores all that the next step depends on. It may reset and step the environment."""
    simulator: Any = env.unwrapped
    if hasattr(simulator, "state_is_complete"):
        return simulator.state_is_complete
    if _has_accessors(simulator):
        env.reset(seed=0)
        try:
            set_state(env, get_state(env))
        except (TypeError, ValueError, NotImplementedError):  # not numbers, or methods with another purpose
            return False
        return True
    if _is_gymnasium_mujoco(simulator):
        return type(simulator).__module__.startswith("gymnasium.envs.") or _carries_over(env)
    if getattr(simulator, "state", None) is None:
        env.reset(seed=0)
    state = getattr(simulator, "state", None)
    return isinstance(state, np.ndarray | tuple | list) and all(isinstance(x, int | float | np.number) for x in state)


def get_state(env: FlatEnv) -> np.ndarray:
    """The state as one vector. The arrays of a dict or tuple are laid end to end."""
    simulator: Any = env.unwrapped
    if _has_accessors(simulator):
        return np.concatenate(list(_arrays(simulator.get_state())), axis=None, dtype=np.float64)
    if _is_gymnasium_mujoco(simulator):
        return simulator.state_vector()
    return np.array(simulator.state, np.float64)


def set_state(env: FlatEnv, state: np.ndarray, elapsed: int = 0) -> None:
    """After a reset, move to `state`, as if `elapsed` steps of the episode had passed."""
    simulator: Any = env.unwrapped
    state = np.array(state, np.float64)
    if _has_accessors(simulator):
        simulator.set_state(_shaped_like(simulator.get_state(), state))
    elif _is_gymnasium_mujoco(simulator):
        simulator.set_state(state[: simulator.model.nq], state[simulator.model.nq :])
    else:
        simulator.state = state.astype(getattr(simulator.state, "dtype", np.float64))
    env.elapsed = elapsed


def can_observe(env: FlatEnv) -> bool:
    """Whether `observe` works, as it does in dm_control tasks."""
    return env.env_spec.id.startswith(CONTROL_PREFIX)


def observe(env: FlatEnv) -> np.ndarray:
    """The packed observation of the state that has just been set."""
    simulator: Any = env.unwrapped
    return env.flatten(simulator.observe())


def render_states(env: FlatEnv, states: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """The frames [N, pixels] that a dm_control task with a camera shows in `states` [N, n], written to `out`."""
    simulator: Any = env.unwrapped
    frames = np.empty((len(states), env.spaces.pixels), np.uint8) if out is None else out
    env.reset(seed=0)
    for frame, state in zip(frames, states, strict=True):
        simulator.set_state(state)
        frame[:] = simulator.camera.frame().ravel()
    return frames


def _carries_over(env: FlatEnv) -> bool:
    """Whether a state leads to the same step in another episode. Many tasks keep their goal outside the joints."""
    from copt.envs.probes import probe_actions

    [action] = probe_actions(env, 0, 1)
    env.reset(seed=0)
    state, expected = get_state(env), env.step(action)[0]
    for seed in 1, 2:
        env.reset(seed=seed)
        try:
            set_state(env, state)
        except TypeError:  # a set_state of its own
            return False
        if not np.allclose(env.step(action)[0], expected, rtol=1e-4, atol=1e-4):
            return False
    return True


def _is_nested(state: Any) -> bool:
    return isinstance(state, Mapping) or (isinstance(state, tuple | list) and not all(map(np.isscalar, state)))


def _arrays(state: Any) -> Iterator[np.ndarray]:
    if not _is_nested(state):
        yield np.asarray(state)
        return
    for item in [state[key] for key in sorted(state)] if isinstance(state, Mapping) else state:
        yield from _arrays(item)


def _shaped_like(example: Any, values: np.ndarray, *, top: bool = True) -> Any:
    """The inverse of laying the arrays of `example` end to end."""
    if not _is_nested(example):
        shaped = values.reshape(np.shape(example))
        return shaped if top else shaped.astype(np.asarray(example).dtype)[()]
    keys = sorted(example) if isinstance(example, Mapping) else range(len(example))
    ends = np.cumsum([sum(array.size for array in _arrays(example[key])) for key in keys])
    pieces = zip(keys, np.split(values, ends[:-1]), strict=True)
    items = {key: _shaped_like(example[key], piece, top=False) for key, piece in pieces}
    return items if isinstance(example, Mapping) else tuple(items.values())


def _has_accessors(simulator: Any) -> bool:
    return hasattr(simulator, "get_state") and hasattr(simulator, "set_state")


def _is_gymnasium_mujoco(simulator: Any) -> bool:
    return hasattr(simulator, "state_vector") and hasattr(simulator, "set_state")
