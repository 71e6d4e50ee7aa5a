"""Training in this process, without Ray: the same trainer, agent and rollouts as under RLlib."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from copt.demos.dataset import Demos
from copt.envs import EnvSpec
from copt.methods import build_method
from copt.training.plan import Plan, Run
from copt.training.trainer import Trainer
from copt.training.workers import Worker


def trainer_for(plan: Plan, device: str = "cpu") -> Trainer:
    worker = Worker()
    return Trainer(plan, plan.agent(torch.device(device)), worker, worker)


def train(
    env: str | EnvSpec,
    demos: Demos | str | Path | None = None,
    *,
    method: str = "copt-ail",
    hyperparameters: Mapping[str, Any] | None = None,
    seeds: Sequence[int] = (0,),
    env_steps: int = 50_000,
    device: str | None = None,
    **options: Any,
) -> Trainer:
    """Train one stack to its end. The trainer has `policy(i)`, `reward(i)` and `evaluations[i]` for each seed.

    `options` are those of `Plan.make`, such as `num_demos` and `eval_every`.
    """
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    built = build_method(method, hyperparameters, device=torch.device(device).type)
    spec = EnvSpec(env) if isinstance(env, str) else env
    plan = Plan.make([Run(built, seed) for seed in seeds], spec, demos, env_steps=env_steps, **options)
    trainer = trainer_for(plan, device)
    while not trainer.advance(seconds=float("inf"))["done"]:
        pass
    return trainer
