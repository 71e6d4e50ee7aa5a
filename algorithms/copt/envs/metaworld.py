"""Meta-World's tasks for a robot arm, with a new goal in each episode that follows from the seed."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import TimeLimit

from copt.errors import InputError, unknown

LIMIT = 150
"""Steps in an episode. The scripted experts need up to about 130."""


class _Seeded(gymnasium.Wrapper):
    """Meta-World ignores `reset(seed=...)`, and has a method of its own for it."""

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        if seed is not None:
            self.env.seed(seed)  # type: ignore[attr-defined]
        return self.env.reset()

    def render(self) -> Any:
        frame: Any = self.env.render()
        upside_down = str(getattr(self.env, "camera_name", "")).startswith("corner")  # as those cameras are mounted
        return np.ascontiguousarray(frame[::-1, ::-1]) if upside_down and isinstance(frame, np.ndarray) else frame


def make_task(task: str, **kwargs: Any) -> gymnasium.Env:
    """The task `task`, such as `pick-place`, with its goal in the observation."""
    try:
        from metaworld.env_dict import ALL_V3_ENVIRONMENTS
    except ModuleNotFoundError:
        raise InputError("Meta-World is not installed. Install the extra: `scripts/setup robotics`.") from None
    tasks = {name.removesuffix("-v3"): make for name, make in ALL_V3_ENVIRONMENTS.items()}
    if task not in tasks:
        raise unknown("Meta-World task", task, tasks)
    env = tasks[task](**{"camera_name": "corner3", **kwargs})
    # Its own entry points hide the goal, or draw it from a fixed list of 50.
    env._partially_observable = env._freeze_rand_vec = False
    env._set_task_called = env.seeded_rand_vec = True
    del env.sawyer_observation_space
    env.observation_space = env.sawyer_observation_space
    return TimeLimit(_Seeded(env), LIMIT)


def scripted_expert(task: str) -> Callable[[np.ndarray], np.ndarray]:
    """Meta-World's own controller for `task`, from one observation to one action."""
    from metaworld.policies import ENV_POLICY_MAP

    controller = ENV_POLICY_MAP[f"{task}-v3"]()
    return lambda obs: np.clip(controller.get_action(np.array(obs)), -1, 1)
