"""Whether 256 environments in one vector environment learn with default settings. EnvPool is used if installed."""

import time
from importlib.util import find_spec
from typing import Any

import gymnasium
import numpy as np

from copt.demos.experts import bundled_demos
from copt.demos.record import record_demos
from copt.envs import EnvSpec, make_env
from copt.local import train
from copt.rollout.evaluation import summarise
from copt.rollout.play import Act, play
from copt.scores import score

ENVS = 256
CARTPOLE = "dm_control/cartpole-swingup"


def pendulums(num_envs: int) -> Any:
    """Gymnasium's Pendulum, in a vector environment."""
    return gymnasium.make_vec("Pendulum-v1", num_envs, vectorization_mode="sync")


def cartpoles(num_envs: int) -> Any:
    """dm_control's cartpole-swingup, in a vector environment."""
    if find_spec("envpool"):
        import envpool

        return envpool.make_gymnasium("CartpoleSwingup-v1", num_envs=num_envs, num_threads=1)
    return gymnasium.vector.SyncVectorEnv([lambda: make_env(CARTPOLE).env] * num_envs)


def swing_up(obs: np.ndarray) -> np.ndarray:
    """Pump the pendulum's energy to that of the top, and balance it there."""
    cos, sin, speed = obs.T
    pump = -speed * (speed**2 / 30 + cos - 1) * 10
    return np.where(cos > 0.85, -10 * np.arctan2(sin, cos) - 2 * speed, pump).clip(-2, 2)[:, None].astype(np.float32)


def mean_return(act: Act) -> float | None:
    """On Pendulum, over the same 20 starts for the expert and every policy."""
    return summarise(play(act, "Pendulum-v1", 20, seed=1)).mean_return


def measure(quick: bool) -> dict[str, Any]:
    demos = {
        "cartpoles": bundled_demos(EnvSpec(CARTPOLE)),
        "pendulums": record_demos(swing_up, EnvSpec("Pendulum-v1"), 10),
    }
    figures = {}
    for name, shown in demos.items():
        start = time.process_time()
        trainer = train(f"{__name__}:{name}", shown, envs_per_run=ENVS, env_steps=5_000 if quick else None)
        [curve] = trainer.evaluations
        last, expert = curve[-1]["mean_return"], shown.mean_return
        if name == "pendulums":  # its return depends much on the start, so both play the same ones
            last, expert = mean_return(trainer.policy()), mean_return(swing_up)
        figures[name] = {
            "expert_return": expert,
            "cloned_return": curve[0]["mean_return"],
            "last_return": last,
            "score": score(last, expert),
            "updates": trainer.progress.updates,
            "cpu_s": time.process_time() - start,
        }
        print(name, figures[name], [round(point["mean_return"]) for point in curve], flush=True)
    return figures
