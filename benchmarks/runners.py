"""How sampling scales with remote runners, each stepping several environments."""

import os
from dataclasses import replace
from typing import Any

from benchmarks.workload import rate
from copt.rllib import ImitationConfig
from copt.rllib.embedded import local_ray
from copt.rllib.runner import RemoteRunners
from copt.training.collector import Collector
from copt_service.bench import WALKER, random_demos

ENVS_PER_RUNNER = 4
STEPS_PER_ENV = 250


def measure(quick: bool) -> dict[str, Any]:
    cores = os.cpu_count() or 1
    most = min(14, cores if cores <= 4 else cores - 2)
    config = ImitationConfig().environment(WALKER).imitation(demos=random_demos(WALKER))
    with local_ray():
        algorithm = config.env_runners(num_env_runners=most).build_algo()
        trainer, rates = algorithm.trainer, {}
        runners: RemoteRunners = trainer.collector.workers
        for count in sorted({n for n in (1, 2, 4, 8) if n < most} | {most}):
            runners.count, envs = count, count * ENVS_PER_RUNNER
            collector = Collector(replace(trainer.plan, envs_per_run=envs), runners)

            def one_round(collector: Collector = collector, steps: int = envs * STEPS_PER_ENV) -> int:
                return len(collector.start(trainer.acting, [0], 0, steps, for_reward=False).result().obs)

            rates[count] = rate(one_round, 2 if quick else 6)
        algorithm.stop()
    return {
        f"{count} runners": {"steps_per_s": steps, "share_of_linear": steps / (count * rates[1])}
        for count, steps in rates.items()
    }
