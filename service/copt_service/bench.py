"""How fast this machine trains. The repository's `benchmarks` folder measures everything else."""

import os
import platform
from functools import cache
from typing import Any

import numpy as np
import torch

from copt.demos.dataset import Demos
from copt.demos.record import record_demos
from copt.envs import EnvSpec, make_env
from copt.errors import InputError
from copt.local import train
from copt.methods import build_method

WALKER = "dm_control/walker-run"


def machine() -> dict[str, Any]:
    """The hardware and versions that a figure depends on."""
    return {
        "cores": os.cpu_count(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }


@cache
def random_demos(env: str) -> Demos:
    """Two episodes of random actions. Speed depends on sizes, not on skill."""
    with make_env(env) as simulator:
        space = simulator.action_space
    space.seed(0)
    return record_demos(lambda obs: np.stack([space.sample() for _ in obs]), EnvSpec(env), 2, 0)


def steady_rate(steps: list[int], seconds: list[float]) -> float:
    """Steps a second from the second evaluation to the last, which leaves out pretraining and warming up."""
    return (steps[-1] - steps[1]) / (seconds[-1] - seconds[1])


def check_method(method: str) -> None:
    """Refuse a method whose steps cannot be timed."""
    if not build_method(method).interacts:
        raise InputError(f"{method} takes no steps in a simulator, so there is no rate to measure. Name another.")


def training_rate(method: str, env_steps: int, *, compile: bool) -> dict[str, float]:
    """Train on walker-run with the method's defaults, learning from the first step, and time the second half."""
    trainer = train(
        EnvSpec(WALKER, max_episode_steps=100),  # so that the evaluations take next to none of the time
        random_demos(WALKER),
        method=method,
        hyperparameters={"pretrain_steps": 0, "learning_starts": 0, "random_steps": 0},
        env_steps=env_steps,
        eval_every=env_steps // 2,
        eval_episodes=1,
        compile=compile,
    )
    curve = trainer.evaluations[0]
    steps_per_s = steady_rate([point["env_steps"] for point in curve], [point["wall_s"] for point in curve])
    return {"steps_per_s": steps_per_s, "minutes_for_50000_steps": 50_000 / steps_per_s / 60}
