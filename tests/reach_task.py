"""A pusher that is sent to target positions, as in PushT, with Dict observations and an end at the goal."""

import gymnasium as gym
import numpy as np

from copt.demos.dataset import Demos, Episode
from copt.envs import EnvSpec


class Reach(gym.Env):
    def __init__(self, api_key=None):
        position = gym.spaces.Box(0, 500, (2,), np.float64)
        self.observation_space = gym.spaces.Dict(goal=position, pusher=position)
        self.action_space = gym.spaces.Box(0, 500, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.pusher = self.np_random.uniform(100, 400, 2)
        self.goal = self.pusher + self.np_random.uniform(-80, 80, 2)
        return {"pusher": self.pusher, "goal": self.goal}, {}

    def step(self, action):
        self.pusher = self.pusher + 0.5 * (action - self.pusher)
        arrived = bool(abs(self.pusher - self.goal).max() < 15)
        return {"pusher": self.pusher, "goal": self.goal}, float(arrived), arrived, False, {}


def reach(**kwargs):
    return EnvSpec("reach_task:Reach", kwargs, max_episode_steps=20)


def reach_demos(episodes=10):
    env, recorded = Reach(), []
    for seed in range(episodes):
        obs, actions, arrived = [env.reset(seed=seed)[0]], [], False
        while not arrived:
            actions.append(np.float32(env.pusher + (env.goal - env.pusher).clip(-20, 20)))
            following, _, arrived, *_ = env.step(actions[-1])
            obs.append(following)
        rows = np.float32([[*each["goal"], *each["pusher"]] for each in obs])
        recorded.append(Episode(rows, np.array(actions), terminated=True))
    return Demos(recorded)
