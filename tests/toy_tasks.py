"""A task so small that a test can learn it, and demonstrations of it."""

from typing import ClassVar

import gymnasium as gym
import numpy as np

from copt.demos.record import record_demos
from copt.envs import EnvSpec
from copt.methods import build_method, hyperparameters
from copt.training.plan import Plan, Run


class Slide(gym.Env):
    """Push a puck to the origin and hold it there. Actions lie in [0, 100], and 70 is no push.

    The second observation is constant. With `cliff`, leaving [-cliff, cliff] ends the episode.
    """

    learning_steps: ClassVar[list] = []

    def __init__(self, discrete=False, cliff=np.inf, start=(-1.0, 1.0), corrupt=False, breaks_above=np.inf):
        self.breaks_above = breaks_above
        self.discrete, self.cliff, self.start, self.corrupt = discrete, cliff, start, corrupt
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
        self.action_space = gym.spaces.Discrete(3) if discrete else gym.spaces.Box(0, 100, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.array([self.np_random.uniform(*self.start)])
        return np.float32([self.state[0], 5]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        if self.state[0] > self.breaks_above:
            raise RuntimeError("the puck broke")
        self.learning_steps.append(action)
        self.state = self.state + 0.2 * (action - 1 if self.discrete else (action[0] - 70) / 30)
        reward = -1e6 * self.state[0] if self.corrupt else float(abs(self.state[0]) < 0.2)
        return np.float32([self.state[0], 5]), reward, bool(abs(self.state[0]) > self.cliff), False, {}


def slide(**kwargs):
    return EnvSpec("toy_tasks:Slide", kwargs, max_episode_steps=20)


def demonstrations(spec, episodes=4):
    def expert(obs):
        if spec.kwargs.get("discrete"):
            return 1 - np.sign(obs[:, 0]).astype(int) * (abs(obs[:, 0]) > 0.15)
        return np.float32(70 - 30 * np.clip(3 * obs[:, :1], -1, 1))

    return record_demos(expert, spec, episodes)


TINY = {
    "width": 16,
    "policy_width": 16,
    "batch_size": 16,
    "reward_batch": 8,
    "pretrain_steps": 4,
    "critic_pretrain_steps": 4,
    "learning_starts": 0,
    "random_steps": 0,
    "actor_delay": 0,
    "updates_per_step": 0.25,
    "round_steps": 20,
    "cut_steps": 7,
    "cycle_steps_for_critic": 30,
    "cycle_steps_for_reward": 10,
    "reward_repeats": 2,
}


def tiny(name, **overrides):
    settings = {key: value for key, value in TINY.items() if key in hyperparameters(name)}
    if "offline" in name:
        settings["offline_updates"] = 4
    if name == "ppil-paper":
        settings["inner_steps"] = 2
    return build_method(name, settings | overrides)


def tiny_plan(methods, seeds=(0,), spec=None, demos=None, **options):
    spec = spec or slide(cliff=1.2)
    runs = [Run(method, seed) for method, seed in zip(methods, seeds, strict=True)]
    options = {"env_steps": 160, "eval_every": 80, "eval_episodes": 1} | options
    return Plan.make(runs, spec, demos or demonstrations(spec), **options)


def finish(trainer):
    while not trainer.advance(seconds=60)["done"]:
        pass
    return trainer
