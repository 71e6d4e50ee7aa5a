"""What the training benchmarks train on, and how they time it."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

from copt.envs import EnvSpec
from copt.methods import build_method
from copt.training.plan import Plan, Run
from copt_service.bench import WALKER, random_demos

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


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
