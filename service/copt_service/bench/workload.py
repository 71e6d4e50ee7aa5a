"""What the training benchmarks train on. Speed depends on sizes, not on skill, so the demonstrations are random."""

import os
import platform
from collections.abc import Callable
from functools import cache
from time import perf_counter
from typing import Any

import numpy as np
import torch

from copt.demos.dataset import Demos
from copt.demos.record import record_demos
from copt.envs import EnvSpec, make_env
from copt.methods import build_method
from copt.training.plan import Plan, Run

WALKER = "dm_control/walker-run"
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def machine() -> dict[str, Any]:
    return {
        "cores": os.cpu_count(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if DEVICE.type == "cuda" else None,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }


@cache
def random_demos(env: str) -> Demos:
    with make_env(env) as simulator:
        space = simulator.action_space
    space.seed(0)
    return record_demos(lambda obs: np.stack([space.sample() for _ in obs]), EnvSpec(env), 2, 0)


def plan_for(name: str, env: str = WALKER, *, compile: bool = False, **hyperparameters: Any) -> Plan:
    """One run that learns from its first step, with no pretraining to wait for."""
    at_once = {"pretrain_steps": 0, "learning_starts": 0, "random_steps": 0}
    method = build_method(name, at_once | hyperparameters, device=DEVICE.type)
    return Plan.make([Run(method, 0)], EnvSpec(env), random_demos(env), env_steps=100_000, compile=compile)


def rate(work: Callable[[], float], seconds: float) -> float:
    """Units a second, where each call of `work` returns how many it did. The first call is a warm-up."""
    work()
    start, done = perf_counter(), 0.0
    while (elapsed := perf_counter() - start) < seconds:
        done += work()
    return done / elapsed
