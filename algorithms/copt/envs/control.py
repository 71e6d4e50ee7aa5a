"""dm_control suite tasks as Gymnasium environments, stepped at close to the cost of the physics alone."""

import math
from functools import cache
from typing import Any

import gymnasium
import mujoco
import numpy as np
from dm_control import suite
from dm_control.rl.control import PhysicsError
from gymnasium.spaces import Box, Dict

from copt.envs.camera import SIDE, Camera
from copt.envs.control_shortcuts import cached_physics, domain_module, overriding
from copt.envs.quiet import quietly
from copt.envs.spec import PIXELS
from copt.errors import unknown

TASKS = [f"{domain}-{task}" for domain, task in suite.ALL_TASKS]
UNLIMITED_ACTION = 10.0
"""The bound given to actuators that have none (only in the lqr domain)."""
EPISODE_FIELDS = ("body_pos", "body_quat", "geom_pos", "geom_size", "site_pos", "wrap_prm")
"""The parts of the model that tasks draw anew for each episode, mostly to place a target."""


class ControlEnv(gymnasium.Env):
    """The task's own code computes observations and rewards; `reset(seed=s)` equals its `random=s`.

    There is no time limit here: `limit` says what it should be.
    """

    def __init__(self, name: str, *, rewards: bool = True, render_mode: str | None = None, **kwargs: Any) -> None:
        if name not in TASKS:
            raise unknown("dm_control task", name, TASKS)
        domain, task = name.split("-")
        # The lqr tasks draw their model from this seed, and every copy must be the same task.
        with quietly():  # some of the suite's models use deprecated attributes
            stock = domain_module(domain).SUITE[task](**{"random": 0, **kwargs})
        self.name, self.physics, self.task = name, stock.physics, stock.task
        self.limit = None if math.isinf(stock._step_limit) else math.ceil(stock._step_limit)
        self.render_mode = render_mode
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": round(1 / stock.control_timestep())}
        self.substeps: int = stock._n_sub_steps
        self.model, self.data = self.physics.model.ptr, self.physics.data.ptr
        # Random terrain (quadruped-escape) is too large to store with every step.
        self.state_is_complete = mujoco.mjtGeom.mjGEOM_HFIELD.value not in self.model.geom_type
        self._rewards = rewards
        self.camera: Camera | None = None
        self._camera_alone, self._frame_every, self._steps = False, 1, 0
        self._cached = cached_physics(self.physics)
        self._ctrl, self._warnings = self.data.ctrl, self.data.warning.number
        self._no_warnings = np.zeros_like(self._warnings).tobytes()
        self._runge_kutta = self.model.opt.integrator == mujoco.mjtIntegrator.mjINT_RK4
        # quadruped-escape uploads its terrain to the renderer at each reset, and would start one to do so.
        self._resetting = overriding(self.physics, contexts=property(lambda physics: physics._contexts))

        # A list of pairs keeps the task's order, which Dict would otherwise sort.
        specs = stock.observation_spec().items()
        self.observation_space = Dict([(key, Box(-np.inf, np.inf, part.shape, np.float64)) for key, part in specs])
        bounds = stock.action_spec()
        low, high = np.clip([bounds.minimum, bounds.maximum], -UNLIMITED_ACTION, UNLIMITED_ACTION).astype(np.float32)
        self.action_space = Box(low, high)

    def add_camera(self, *, alone: bool, every: int = 1) -> None:
        """Observe the part `pixels`, `alone` or after the task's own parts.

        Only each `every`-th step has an observation, since that of a repeated action's other steps is never read.
        """
        self.camera = Camera(self.name, self.model, self.data)
        self._camera_alone, self._frame_every = alone, every
        own = [] if alone else list(self.observation_space.items())  # type: ignore[attr-defined]
        self.observation_space = Dict([*own, (PIXELS, Box(0, 255, (SIDE, SIDE, 3), np.uint8))])

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        if seed is not None:
            self.task.random.seed(seed % 2**32)
        with self.physics.reset_context():
            self.task.initialize_episode(self._resetting)
        self._steps = 0
        if self.camera:
            self.camera.terrain = object()
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict]:
        model, data, task, physics = self.model, self.data, self.task, self._cached
        self._ctrl[:] = action
        # As dm_control does: end on the first half of the next step, so that positions and sensors are current.
        if self._runge_kutta:
            mujoco.mj_step(model, data, self.substeps)
        else:
            mujoco.mj_step2(model, data)
            if self.substeps > 1:
                mujoco.mj_step(model, data, self.substeps - 1)
        mujoco.mj_step1(model, data)
        if self._warnings.tobytes() != self._no_warnings:
            raised = np.compress(self._warnings, list(mujoco.mjtWarning.__members__))
            raise PhysicsError(f"The physics of {self.name} became invalid: {', '.join(raised)}")
        reward = task.get_reward(physics) if self._rewards else 0.0
        terminated = task.get_termination(physics) is not None
        if not self.camera:
            return task.get_observation(physics), reward, terminated, False, {}
        self._steps += 1
        return (
            self.observe() if terminated or not self._steps % self._frame_every else {},
            reward,
            terminated,
            False,
            {},
        )

    def observe(self, *, frame: bool = True) -> dict:
        """The observation of the physics as it now stands. Without `frame`, the camera is left out."""
        parts = {} if self._camera_alone else self.task.get_observation(self._cached)
        return parts | {PIXELS: self.camera.frame()} if self.camera and frame else parts

    def render(self) -> Any:
        return self.physics.render(camera_id=0)

    def get_state(self) -> np.ndarray:
        """dm_control's physics state, then whatever the task drew for this episode."""
        drawn = [getattr(self.model, field)[where] for field, where in _drawn_entries(self.name).items()]
        return np.concatenate([self.physics.get_state(), *drawn])

    def set_state(self, state: np.ndarray) -> None:
        """The inverse of `get_state`."""
        self._steps = 0
        with self.physics.reset_context():
            start = len(self.physics.get_state())
            self.physics.set_state(state[:start])
            for field, where in _drawn_entries(self.name).items():
                getattr(self.model, field)[where] = state[start : (start := start + where.sum())]


@cache
def _drawn_entries(name: str) -> dict[str, np.ndarray]:
    """Masks of the model's entries that differ between episodes, found by resetting a spare copy of the task."""
    env = ControlEnv(name)
    draws = []
    for seed in range(3):
        env.reset(seed=seed)
        draws.append({field: getattr(env.model, field).copy() for field in EPISODE_FIELDS})
    masks = {field: np.ptp([draw[field] for draw in draws], axis=0) > 0 for field in EPISODE_FIELDS}
    return {field: mask for field, mask in masks.items() if mask.any()}
