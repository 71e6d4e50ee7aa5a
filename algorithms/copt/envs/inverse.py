"""Guessing the simulator's state from an observation, so that demonstrations without states can be replayed.

These are guesses: the caller must test each on steps whose outcome it knows.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from copt.envs.flat import FlatEnv
from copt.envs.spec import CONTROL_PREFIX

StateFinder = Callable[[np.ndarray], np.ndarray]
MAX_SOLVED_JOINTS = 16


def state_finders(env: FlatEnv, obs: np.ndarray, states: np.ndarray) -> Iterator[StateFinder]:
    """Ways from an observation to a state, cheapest first, given examples `obs` [N, d] of `states` [N, n]."""
    yield _copying(obs, states)
    if not env.spaces.obs_dim:
        return
    simulator: Any = env.unwrapped
    if env.env_spec.id.startswith(CONTROL_PREFIX) and simulator.model.nq == simulator.model.nv <= MAX_SOLVED_JOINTS:
        yield partial(_solve, env, states[0])


def _copying(obs: np.ndarray, states: np.ndarray) -> StateFinder:
    """Read each entry from the column that equals it, or from those that equal its cosine and sine.

    Entries that no column shows, such as a runner's horizontal position, keep the first example's value.
    """

    def column_of(values: np.ndarray) -> np.ndarray:
        agreement = np.isclose(values[:, :, None], obs[:, None, :], rtol=1e-5, atol=1e-7).mean(0)
        # Not every example need agree: some environments clip the velocities that they report.
        return np.where(agreement.max(1) > 0.3, agreement.argmax(1), -1)

    direct, cos, sin = column_of(states), column_of(np.cos(states)), column_of(np.sin(states))

    def find(row: np.ndarray) -> np.ndarray:
        state = np.where((cos >= 0) & (sin >= 0), np.arctan2(row[sin], row[cos]), states[0])
        return np.where(direct >= 0, row[direct], state)

    return find


def _solve(env: FlatEnv, example: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Gauss-Newton on a dm_control task's own observation function, over joint positions and velocities."""
    import mujoco

    simulator: Any = env.unwrapped
    model, data, joints = simulator.model, simulator.data, simulator.model.nq

    def observe(x: np.ndarray) -> np.ndarray:
        data.qpos[:], data.qvel[:] = x[:joints], x[joints:]
        mujoco.mj_step1(model, data)  # leaves force sensors alone, so they do not disturb the fit
        parts = simulator.observe(frame=False)
        return np.concatenate([parts[key] for key in env.spaces.columns], axis=None)

    x, nudge = np.concatenate([model.qpos0, np.zeros(joints)]), 1e-6
    for _ in range(10):
        here = observe(x)
        jacobian = np.transpose([observe(moved) - here for moved in x + nudge * np.eye(len(x))]) / nudge
        step = np.linalg.lstsq(jacobian, target - here, rcond=1e-6)[0]
        x += step
        if np.abs(step).max() < 1e-3:  # convergence is quadratic, so what remains is far smaller
            break
    # An angle found a whole turn away looks the same, but would press against the joint's limit.
    hinges, middle = model.jnt_type == mujoco.mjtJoint.mjJNT_HINGE, model.jnt_range.mean(1)
    x[:joints] -= hinges * 2 * np.pi * np.round((x[:joints] - middle) / (2 * np.pi))
    return np.concatenate([x, example[len(x) :]])
