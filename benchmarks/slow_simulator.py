"""How much sooner eight runners reach a score of 0.9 than one, on a simulator that sleeps 10 ms a step.

The task is Pendulum from three demonstrations, which are too few for cloning alone. The policy is scored outside the
clock, on a copy that does not sleep.
"""

import os
import time
from pathlib import Path
from statistics import median
from typing import Any

import gymnasium

from benchmarks.many_envs import mean_return, swing_up
from copt.demos.record import record_demos
from copt.envs import EnvSpec
from copt.scores import score

SLEEP_S = 0.01
TARGET = 0.9
BUDGET = 50_000


class SlowPendulum(gymnasium.Wrapper):
    """Stands for a simulator that spends its time in another process or on another machine."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("Pendulum-v1"))

    def step(self, action: Any) -> Any:
        time.sleep(SLEEP_S)
        return super().step(action)


def time_to_target(runners: int, seed: int, budget: int = BUDGET) -> dict[str, Any]:
    """`start_up_s` covers starting the runners, pretraining, compiling and the first round; `training_s` the rest."""
    from copt.rllib import ImitationConfig

    demos, expert_return = record_demos(swing_up, EnvSpec("Pendulum-v1"), 3), mean_return(swing_up)
    started = time.perf_counter()
    config: Any = ImitationConfig()  # RLlib takes fractions of a CPU, though its annotations say int
    algorithm = (
        config.environment(f"{__name__}:SlowPendulum")
        .imitation(demos=demos, env_steps=budget, eval_every=budget, threads=1, iteration_s=1)
        .env_runners(num_env_runners=runners, num_cpus_per_env_runner=0.1)
        .evaluation(evaluation_duration=1)
        .debugging(seed=seed)
        .build_algo()
    )
    while not algorithm.train()["updates"]:
        pass
    start_up_s, training_s, reached, done = time.perf_counter() - started, 0.0, 0.0, False
    while not done and reached < TARGET:
        started = time.perf_counter()
        done = algorithm.train()["done"]
        training_s += time.perf_counter() - started
        reached = score(mean_return(algorithm.policy()), expert_return) or 0.0
    algorithm.stop()
    return {
        "start_up_s": start_up_s,
        "training_s": training_s,
        "env_steps": algorithm.trainer.env_steps,
        "score": reached,
    }


def measure(quick: bool) -> dict[str, Any]:
    from copt.rllib.embedded import local_ray

    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")]))
    seeds = range(1 if quick else 3)
    with local_ray():
        runs = {(runners, seed): time_to_target(runners, seed) for seed in seeds for runners in (1, 8)}
    figures: dict[str, Any] = {f"{runners} runners, seed {seed}": run for (runners, seed), run in runs.items()}
    if all(run["score"] >= TARGET for run in runs.values()):
        for name, keys in (
            ("times_sooner", ["training_s"]),
            ("times_sooner_with_start_up", ["training_s", "start_up_s"]),
        ):
            one, eight = (median(sum(runs[runners, seed][key] for key in keys) for seed in seeds) for runners in (1, 8))
            figures[name] = one / eight
    return figures
