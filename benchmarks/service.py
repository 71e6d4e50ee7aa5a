"""What RLlib, Tune and MLflow cost over the bare loop, with the command's start-up time and peak memory."""

from typing import Any

import torch

from benchmarks.sweep import watch_quickstart
from benchmarks.workload import DEVICE
from copt.local import train
from copt_service.bench import steady_rate


def measure(quick: bool) -> dict[str, Any]:
    env_steps = 6000 if quick else 20_000
    every, cpus = env_steps // 4, 1
    watched = watch_quickstart(
        f"env_steps={env_steps} pretrain_steps=250 evaluation.every={every} evaluation.episodes=2 "
        f"resources.cpus={cpus} resources.compile=false"
    )
    run = watched.results["runs"][0]
    threads = torch.get_num_threads()
    torch.set_num_threads(cpus)
    options: dict[str, Any] = {"eval_every": every, "eval_episodes": 2, "compile": False, "device": DEVICE.type}
    bare = train(run["env"], hyperparameters=run["hyperparameters"], env_steps=env_steps, **options).evaluations[0]
    torch.set_num_threads(threads)
    served_rate = steady_rate([steps for steps, _ in run["curve"]], run["wall_curve"])
    bare_rate = steady_rate([point["env_steps"] for point in bare], [point["wall_s"] for point in bare])
    return {
        "startup_s": watched.results["startup_s"],
        "peak_pss_mb": max(pss for _, pss in watched.memory),
        "copt_run_steps_per_s": served_rate,
        "bare_steps_per_s": bare_rate,
        "share_of_bare": served_rate / bare_rate,
        "same_curve": [point["mean_return"] for point in bare] == [value for _, value in run["curve"]],
    }
