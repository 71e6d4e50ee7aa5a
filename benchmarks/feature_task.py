"""The task of the `features` benchmark: a point that moves to a goal, and recordings of it."""

from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import h5py
import numpy as np

SIDE, STEPS = 48, 50


class Point(gymnasium.Env):
    """Its state cannot be set, so its recordings are checked without replay."""

    action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def __init__(self, camera: bool = False) -> None:
        place = gymnasium.spaces.Box(-4, 4, (2,), np.float64)
        image = {"front": gymnasium.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)} if camera else {}
        self.observation_space, self.camera = gymnasium.spaces.Dict({"hand": place, "goal": place, **image}), camera

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        self.hand, self.goal = self.np_random.uniform(-1, 1, (2, 2))
        self.steps = 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        self.hand, self.steps = self.hand + 0.05 * action, self.steps + 1
        return self._observe(), 0.0, False, self.steps >= STEPS, {"success": abs(self.hand - self.goal).max() < 0.05}

    def _observe(self) -> dict[str, Any]:
        if not self.camera:
            return {"hand": self.hand, "goal": self.goal}
        image = np.zeros((SIDE, SIDE, 3), np.uint8)
        for channel, place in enumerate((self.hand, self.goal)):
            row, column = np.clip((place + 1.2) * SIDE / 2.4, 0, SIDE - 4).astype(int)
            image[row : row + 4, column : column + 4, channel] = 255
        return {"hand": self.hand, "goal": self.goal, "front": image}


def points(num_envs: int) -> gymnasium.vector.VectorEnv:
    """Many points in one vector environment."""
    return gymnasium.vector.SyncVectorEnv([partial(Point)] * num_envs)


def record(path: Path, episodes: int, *, camera: bool = False, actions: bool = True, seed: int = 0) -> None:
    """Write a trembling controller's episodes in robomimic's layout."""
    env, rng = Point(camera), np.random.default_rng(seed)
    with h5py.File(path, "w") as file:
        for episode in range(episodes):
            seen, pushes = [env.reset(seed=int(rng.integers(2**31)))[0]], []
            for _ in range(STEPS):
                pushes.append(np.clip(4 * (env.goal - env.hand) + rng.normal(0, 0.2, 2), -1, 1))
                seen.append(env.step(pushes[-1])[0])
            for name in seen[0]:
                file[f"data/demo_{episode}/obs/{name}"] = [obs[name] for obs in seen[:-1]]
            if actions:
                file[f"data/demo_{episode}/actions"] = pushes
