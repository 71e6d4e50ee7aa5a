"""Training in this process, without Ray: the same trainer, agent and rollouts as under RLlib."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from copt.core.devices import best_device
from copt.envs import EnvSpec
from copt.training.parallel import build_for_envs
from copt.training.plan import DemoSource, Plan, Run
from copt.training.trainer import Trainer
from copt.training.workers import Worker


def trainer_for(plan: Plan, device: str = "cpu") -> Trainer:
    """A trainer that learns, samples and evaluates in this process, and has yet to start."""
    worker = Worker()
    return Trainer(plan, plan.agent(torch.device(device)), worker, worker)


def train(
    env: str | EnvSpec,
    demos: DemoSource = None,
    *,
    method: str = "copt-ail",
    hyperparameters: Mapping[str, Any] | None = None,
    seeds: Sequence[int] = (0,),
    env_steps: int | None = None,
    device: str | None = None,
    **options: Any,
) -> Trainer:
    """Learn a policy from demonstrations, once for each seed.

    Args:
        env: An environment id, or an `EnvSpec` with its options.
        demos: Demonstrations, one path or several, or None for the task's bundled expert. They are checked first.
        method: A name from `copt.methods.names()`.
        hyperparameters: What differs from that method's defaults.
        seeds: One run for each, trained together as one model.
        env_steps: The budget of each run; by default 50,000, or 1,000 for each environment if that is more.
        device: Where to learn; by default a GPU if one is usable.
        options: Those of `Plan.make`, such as `num_demos`, `eval_every`, `envs_per_run`, `stop` and `init`.

    Returns:
        The finished trainer. For the seed at index i it has `policy(i)`, `best_policy(i)`, `reward(i)`,
        `evaluations[i]`, and in `errors[i]` the cause if that run failed. `notices` holds what else there is to know.
    """
    device = device or best_device()
    built = build_for_envs(
        method, hyperparameters, device=torch.device(device).type, envs=options.get("envs_per_run", 1)
    )
    spec = EnvSpec(env) if isinstance(env, str) else env
    plan = Plan.make([Run(built, seed) for seed in seeds], spec, demos, env_steps=env_steps, **options)
    trainer = trainer_for(plan, device)
    while not trainer.advance(seconds=float("inf"))["done"]:
        pass
    return trainer
