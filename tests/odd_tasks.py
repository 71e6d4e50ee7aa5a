"""A point that should go to the origin, in simulators that misbehave or come in batches."""

import sys
from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from copt.demos.marks import mark_checked
from copt.demos.record import record_demos
from copt.envs import EnvSpec


class Point(gym.Env):
    """`mode` names its fault. With `goal`, it reports success on the one step that first brings it that close."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (2,))
    speed = 0.1
    unclosed: ClassVar[set] = set()

    def __init__(self, mode="", goal=None, key="success", wall=np.inf, token=None):
        self.mode, self.goal, self.key, self.wall, self.steps, self.resets = mode, goal, key, wall, 0, 0
        self.own, self.gain = np.random.default_rng(0 if mode == "frozen" else None), self.speed
        if mode == "unbounded":
            self.action_space = gym.spaces.Box(-np.inf, np.inf, (2,))
        if mode == "branches":
            self.action_space = gym.spaces.MultiDiscrete([3, 3])
        self.unclosed.add(self)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=None if self.mode == "drops_seed" else seed)
        self.t, self.resets, self.reached = 0, self.resets + 1, False
        self.x = (self.own if self.mode in ("unseeded", "frozen") else self.np_random).uniform(-1, 1, 2)
        return self.x * (np.nan if self.mode == "nan_reset" and self.resets == 9 else 1), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.steps, self.t = self.steps + 1, self.t + 1
        self.x = self.x + self.gain * (action - (self.mode == "branches"))
        if self.mode == "quit" and self.steps == 130:
            sys.exit("licence server lost")
        assert not (self.mode == "assert" and self.steps == 130)
        reward = {"nan_reward": np.nan, "no_reward": 0}.get(self.mode, 2 - abs(self.x).sum())
        info = {}
        if self.goal:
            info[self.key] = not self.reached and abs(self.x).max() < self.goal
            self.reached |= info[self.key]
        noise = self.own.normal(0, 0.002, 2) if self.mode == "noisy" else 0
        return self.x + noise, float(reward), bool(abs(self.x).max() > self.wall), self.t >= 20, info

    def close(self):
        self.unclosed.discard(self)


_only = Point()


def singleton():
    return _only


class GlobalClient(gym.Env):
    """Each copy is another object, and all drive one simulator."""

    observation_space, action_space = Point.observation_space, Point.action_space
    reset, step = _only.reset, _only.step


def vector(num_envs, autoreset, kind="wrapped", **kwargs):
    makers = [lambda: Point(**kwargs)] * num_envs
    env = (AsyncVectorEnv if kind == "async" else SyncVectorEnv)(makers, autoreset_mode=AutoresetMode[autoreset])
    return VectorWrapper(env) if kind == "wrapped" else env


class TensorPoints(VectorEnv):
    """As GPU simulators are: tensors in and out, changed in place, with no reset of single environments."""

    metadata: ClassVar[dict] = {"autoreset_mode": AutoresetMode.SAME_STEP}
    single_observation_space = gym.spaces.Dict(x=Point.observation_space)
    single_action_space = Point.action_space
    built = 0

    def __init__(self, num_envs, name):
        TensorPoints.built += 1
        self.num_envs, self.x, self.t = num_envs, torch.zeros(num_envs, 2), torch.zeros(num_envs)

    def reset(self, *, seed=None, options=None):
        assert not options
        self.generator = torch.Generator().manual_seed(seed)
        self.x.uniform_(-1, 1, generator=self.generator), self.t.zero_()
        return {"x": self.x}, {}

    def step(self, actions):
        assert isinstance(actions, torch.Tensor)
        self.x += 0.1 * actions
        self.t += 1
        reward, terminated, truncated = 2 - self.x.abs().sum(1), self.x.abs().amax(1) > 1, self.t >= 20
        info = {"final_obs": {"x": self.x.clone()}, "success": self.x.abs().amax(1) < 0.1}
        ended = terminated | truncated
        self.x[ended], self.t[ended] = 2 * torch.rand(int(ended.sum()), 2, generator=self.generator) - 1, 0
        return {"x": self.x}, reward, terminated, truncated, info


def point(factory="Point", **kwargs):
    return EnvSpec(f"odd_tasks:{factory}", kwargs, max_episode_steps=20)


def homing(obs):
    return np.float32(np.clip(-10 * obs, -1, 1))


def point_demos(spec, episodes=4):
    """Recorded in the plain simulator, and passed for `spec`."""
    return mark_checked(record_demos(homing, point(), episodes), spec)
