"""One run of GAIL or SQIL. This module runs in the virtual environment that holds the `imitation` library."""

import argparse
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.resources import files
from pathlib import Path

import jsonpickle
import numpy as np
from imitation.algorithms.adversarial.gail import GAIL
from imitation.algorithms.sqil import SQIL
from imitation.data.types import Transitions
from imitation.rewards.reward_nets import NormalizedRewardNet
from imitation.util import logger
from stable_baselines3 import SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from benchmarks.peers.curve import TASKS, Curve
from copt.envs import make_env

ENVS = 8
"""The library's default."""
ENDLESS = 10**9
LEAST_GAP_S, GROWTH = 15.0, 1.15
"""An evaluation is due once the time has grown by this much since the last one, and by this factor."""

Watch = Callable[[BaseAlgorithm], None]


class Finished(Exception):
    """The target is reached or the time is spent. GAIL's loop offers no other way out."""


def train_gail(envs: VecEnv, demos: Transitions, seed: int, watch: Watch, folder: str, tuned_on: str) -> None:
    """GAIL as the library's `train_adversarial` script builds it from a file of tuned settings."""
    file = files("imitation") / f"scripts/config/tuned_hps/gail_seals_{tuned_on}_best_hp_eval.json"
    tuned = jsonpickle.decode(file.read_text("utf-8"))
    rl, policy, reward, options = tuned["rl"], tuned["policy"], tuned["reward"], tuned["algorithm_kwargs"]
    options["demo_batch_size"] = min(options["demo_batch_size"], len(demos))  # the library refuses a larger one
    generator = rl["rl_cls"](
        policy["policy_cls"],
        envs,
        policy_kwargs=policy["policy_kwargs"],
        n_steps=rl["batch_size"] // ENVS,
        seed=seed,
        **rl["rl_kwargs"],
    )
    network = reward["net_cls"](envs.observation_space, envs.action_space, **reward["net_kwargs"])
    GAIL(
        venv=envs,
        demonstrations=demos,
        gen_algo=generator,
        reward_net=NormalizedRewardNet(network, reward["normalize_output_layer"]),
        custom_logger=logger.configure(folder, []),
        **options,
    ).train(ENDLESS, lambda _: watch(generator))


def train_sqil(envs: VecEnv, demos: Transitions, seed: int, watch: Watch) -> None:
    """SQIL on SAC's defaults, as in the library's tutorial for continuous actions. It has no tuned settings."""
    sqil = SQIL(venv=envs, demonstrations=demos, policy="MlpPolicy", rl_algo_class=SAC, rl_kwargs={"seed": seed})

    def go_on(*_: object) -> bool:
        watch(sqil.rl_algo)
        return True

    sqil.train(total_timesteps=ENDLESS, callback=go_on)


def main() -> None:
    """Train until the target is reached or the time is spent, and write the curve."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("learner", choices=["gail", "sqil"])
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("transitions", type=Path)
    parser.add_argument("curve", type=Path)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--tuned-on")
    args = parser.parse_args()
    task, data = TASKS[args.task], dict(np.load(args.transitions))
    curve = Curve(task.spec, float(data.pop("expert_return")), args.curve)
    demos = Transitions(**data, infos=np.array([{} for _ in data["obs"]]))

    def watch(model: BaseAlgorithm) -> None:
        seconds, last = curve.seconds, curve.last.seconds
        if seconds >= min(args.seconds, max(last + LEAST_GAP_S, last * GROWTH)):
            curve.evaluate(lambda obs: model.predict(obs, deterministic=True)[0], model.num_timesteps)
            if curve.reached or seconds >= args.seconds:
                raise Finished

    set_random_seed(args.seed)
    envs = DummyVecEnv([partial(make_env, task.spec, rewards=False)] * ENVS)
    with tempfile.TemporaryDirectory() as folder, suppress(Finished):
        if args.learner == "gail":
            train_gail(envs, demos, args.seed, watch, folder, args.tuned_on or task.tuned_on)
        else:
            train_sqil(envs, demos, args.seed, watch)


if __name__ == "__main__":
    main()
