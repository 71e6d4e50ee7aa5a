"""Success on manipulation tasks with default settings: `python -m benchmarks.manipulation TASK... --data FOLDER`.

A task is `door`, `fetch`, `pusht` or the name of a Meta-World task. The first three read their recordings from the
folder. The seeds are trained as one stack. Each line of output gives every seed's result before any interaction, which
is that of `bc`, and at the end.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

import copt
from copt.envs import EnvSpec
from copt.rollout.evaluation import end_distance
from copt.rollout.play import play
from copt.training.trainer import Trainer

RECORDED = {
    "door": (EnvSpec("gymnasium_robotics:AdroitHandDoor-v1", max_episode_steps=300), "door-v0_demos.pickle", 100_000),
    "pusht": (EnvSpec("gym_pusht:gym_pusht/PushT-v0"), "pusht.zarr", 100_000),
    "fetch": (EnvSpec("benchmarks.manipulation:UnsolvedFetch"), "fetch_teleop.pkl", 50_000),
}
METAWORLD_STEPS = 50_000


class UnsolvedFetch(gymnasium.Wrapper):
    """Fetch's pick-and-place in 100 steps, without the starts at which the block already lies on its goal."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(gymnasium.make("gymnasium_robotics:FetchPickAndPlace-v4", max_episode_steps=100, **kwargs))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        obs, info = self.env.reset(seed=seed)
        while np.linalg.norm(obs["achieved_goal"] - obs["desired_goal"]) < 0.05:
            obs, info = self.env.reset()
        return obs, info


def run(task: str, method: str, args: argparse.Namespace) -> dict[str, Any]:
    """Train `method` on `task`. PushT is judged by each episode's best reward, and the rest by their success."""
    spec, name, steps = RECORDED.get(task, (EnvSpec(f"metaworld/{task}"), None, METAWORLD_STEPS))
    demos, steps, started = name and next(args.data.rglob(name)), args.env_steps or steps, time.process_time()
    options = {"seeds": args.seeds, "env_steps": steps, "eval_every": steps // args.points}
    trainer = copt.train(spec, demos, method=method, eval_episodes=args.episodes, **options)
    curves = trainer.evaluations

    def result(point: dict[str, Any]) -> float:
        return round(point["metrics"]["eval/best_reward"] if task == "pusht" else point["success_rate"], 3)

    return {
        "task": task,
        "method": method,
        "curves": [[result(point) for point in curve] for curve in curves],
        "end_distance": [[round(point["metrics"]["diagnostics/end_distance"], 3) for point in each] for each in curves],
        "cpu_s_per_run": round((time.process_time() - started) / len(args.seeds)),
        **({"success_ends_nearer": success_ends_nearer(trainer)} if args.ends else {}),
    }


def success_ends_nearer(trainer: Trainer) -> float | None:
    """The share of pairs of a successful and a failed episode in which the success has the smaller end distance."""
    played, reference = play(trainer.policy().act, trainer.plan.spec, 60, seed=0), trainer.plan.reference()
    assert reference is not None
    distance = np.array([end_distance(episode.obs[-1:], reference) for episode in played])
    success = np.array([episode.success for episode in played], bool)
    nearer = distance[success, None] < distance[~success]
    return round(float(nearer.mean()), 2) if nearer.size else None


def main() -> None:
    """Print one line of JSON for each task and method."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.manipulation", description=__doc__)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--data", type=Path, default=Path(), help="the folder that holds the recordings, at any depth")
    parser.add_argument("--methods", nargs="+", default=["copt-ail"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--episodes", type=int, default=50, help="in each evaluation")
    parser.add_argument("--points", type=int, default=1, help="evaluations after the first")
    parser.add_argument("--env-steps", type=int)
    parser.add_argument("--ends", action="store_true", help="also check the end distance against true success")
    args = parser.parse_args()
    for task in args.tasks:
        for method in args.methods:
            print(json.dumps(run(task, method, args)), flush=True)


if __name__ == "__main__":
    main()
