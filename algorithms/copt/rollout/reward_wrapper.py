"""A Gymnasium environment that pays a learned reward in place of its own."""

from collections import deque
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from copt.envs import EnvSpec
from copt.envs.flat import FlatEnv
from copt.methods.learned_reward import LearnedReward


class LearnedRewardWrapper(gymnasium.Wrapper):
    """Spaces stay those of `env`; its own reward moves to `info["true_reward"]`.

    `reward` is a model or the folder of a saved policy. A Dict observation is laid out by `obs_keys` (by default in
    the environment's order), which must be the order that the reward was learned in.
    """

    def __init__(
        self, env: gymnasium.Env, reward: LearnedReward | str | Path, obs_keys: tuple[str, ...] | None = None
    ) -> None:
        super().__init__(env)
        self.learned_reward = reward if isinstance(reward, LearnedReward) else LearnedReward.load(reward)
        flat = FlatEnv(env, None, EnvSpec(str(env), obs_keys=obs_keys))
        flat.require(self.learned_reward.spaces, "reward")
        self._flatten = flat.flatten
        self._steps: deque[tuple[np.ndarray, ...]] = deque(maxlen=self.learned_reward.window)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        obs, info = self.env.reset(seed=seed, options=options)
        self._obs = self._flatten(obs)
        self._steps.clear()
        return obs, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        obs, true_reward, terminated, truncated, info = self.env.step(action)
        before, self._obs = self._obs, self._flatten(obs)
        self._steps.append((before, np.array(action).ravel(), self._obs))
        reward = self.learned_reward.latest(*map(np.stack, zip(*self._steps, strict=True)))
        return obs, reward, terminated, truncated, {**info, "true_reward": true_reward}
