"""Reading and setting the simulator's state, for expert resets and for replaying demonstrations.

An environment takes part if it is a dm_control task, a Gymnasium MuJoCo task, has `get_state()` and
`set_state(state)` over one vector, or keeps that vector in an attribute `state` as the classic control tasks do.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from copt.envs.flat import FlatEnv


def can_set_state(env: FlatEnv) -> bool:
    """Resets the environment if that is the only way to tell."""
    simulator: Any = env.unwrapped
    if _has_accessors(simulator):
        return getattr(simulator, "state_is_complete", True)
    if _is_gymnasium_mujoco(simulator):
        return True
    if getattr(simulator, "state", None) is None:
        env.reset(seed=0)
    state = getattr(simulator, "state", None)
    return isinstance(state, np.ndarray | tuple | list) and all(isinstance(x, int | float | np.number) for x in state)


def get_state(env: FlatEnv) -> np.ndarray:
    simulator: Any = env.unwrapped
    if _has_accessors(simulator):
        return np.array(simulator.get_state(), np.float64)
    if _is_gymnasium_mujoco(simulator):
        return simulator.state_vector()
    return np.array(simulator.state, np.float64)


def set_state(env: FlatEnv, state: np.ndarray, elapsed: int = 0) -> None:
    """After a reset, move to `state`, as if `elapsed` steps of the episode had passed."""
    simulator: Any = env.unwrapped
    state = np.array(state, np.float64)
    if _has_accessors(simulator):
        simulator.set_state(state)
    elif _is_gymnasium_mujoco(simulator):
        simulator.set_state(state[: simulator.model.nq], state[simulator.model.nq :])
    else:
        simulator.state = state.astype(getattr(simulator.state, "dtype", np.float64))
    env.elapsed = elapsed


def _has_accessors(simulator: Any) -> bool:
    return hasattr(simulator, "get_state") and hasattr(simulator, "set_state")


def _is_gymnasium_mujoco(simulator: Any) -> bool:
    return hasattr(simulator, "state_vector") and hasattr(simulator, "set_state")
