"""A point that is to reach the centre, seen by cameras that draw with NumPy."""

from functools import partial

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict

from copt.demos.record import record_demos
from copt.envs import EnvSpec

SIDE, LIMIT = 16, 12
SHAPES = {"front": (SIDE, SIDE, 3), "wrist": (3, SIDE, SIDE + 4), "depth": (SIDE, SIDE)}
QUICK = {"camera_pretrain_steps": 4, "camera_width": 4, "camera_batch": 8, "camera_updates_per_step": 0.05}
"""Hyperparameters under which the cameras' networks cost next to nothing."""
PARTS = {"position": Box(-2, 2, (2,)), "joints": Box(-2, 2, (1,))}
PARTS |= {name: Box(0, 255, shape, np.uint8) for name, shape in SHAPES.items()}


def draw(position, name):
    """A blob at `position`, in the named camera's own layout. No two channels are alike."""
    width = SIDE + 4 * (name == "wrist")
    x, y = np.meshgrid(np.linspace(-1.2, 1.2, width), np.linspace(-1.2, 1.2, SIDE))
    blob = 255 * np.exp(-((x - position[0]) ** 2 + (y - position[1]) ** 2) / 0.1)
    colour = np.stack([blob, blob / 2, 255 - blob])
    return {"front": colour.transpose(1, 2, 0), "wrist": colour, "depth": blob}[name].astype(np.uint8)


class Seen(gym.Env):
    """`parts` is a list for a Dict observation, or one name for a plain Box."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    action_space = Box(-1, 1, (2,))

    def __init__(self, parts=("front", "position", "wrist", "joints"), render_mode=None, mirrored=False):
        self.parts, self.mirrored = parts, mirrored
        self.observation_space = PARTS[parts] if isinstance(parts, str) else Dict([(key, PARTS[key]) for key in parts])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.steps = self.np_random.uniform(-1, 1, 2).astype(np.float32), 0
        return self.observe(), {}

    def step(self, action):
        self.state, self.steps = np.clip(self.state + np.float32(0.2 * action), -1, 1), self.steps + 1
        return self.observe(), -float(np.linalg.norm(self.state)), False, self.steps >= LIMIT, {}

    def observe(self):
        seen = {name: draw(-self.state if self.mirrored else self.state, name) for name in SHAPES}
        seen |= {"position": self.state.copy(), "joints": self.state[:1].copy()}
        return seen[self.parts] if isinstance(self.parts, str) else {key: seen[key] for key in self.parts}

    def render(self):
        return draw(self.state, "front")


class InTensors(gym.vector.VectorWrapper):
    def reset(self, **kwargs):
        obs, info = self.env.reset(**kwargs)
        return {key: torch.from_numpy(value) for key, value in obs.items()}, info

    def step(self, actions):
        obs, *rest = self.env.step(actions.numpy())
        return {key: torch.from_numpy(value) for key, value in obs.items()}, *rest


def vector(num_envs, tensors=False, autoreset="SameStep", **kwargs):
    envs = gym.vector.SyncVectorEnv([partial(Seen, **kwargs)] * num_envs, autoreset_mode=autoreset)
    return InTensors(envs) if tensors else gym.vector.VectorWrapper(envs)


def without_render(**kwargs):
    env = Seen(**kwargs)
    env.metadata = {"render_modes": []}
    return env


def seen(factory="Seen", policy_keys=None, obs_keys=None, **kwargs):
    return EnvSpec(f"{__name__}:{factory}", kwargs, obs_keys=obs_keys, policy_keys=policy_keys, max_episode_steps=LIMIT)


def frames_at(positions):
    """What the default parts show, as `Spaces.split` lays it out."""
    return np.stack([np.r_[draw(p, "front").ravel(), draw(p, "wrist").transpose(1, 2, 0).ravel()] for p in positions])


def homing(rows):
    """An expert for packed rows that start with `position`."""
    return np.clip(-4 * rows[:, :2], -1, 1)


def demos_in(spec):
    return record_demos(homing, spec, 3)
