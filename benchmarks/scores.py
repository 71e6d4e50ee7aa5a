"""Scores with default settings: `python -m benchmarks.scores CASE [TASK...] --data FOLDER`.

The folder holds `TASK.npz` for each dm_control task, and `pusht.zarr`. Each line of output is one run: its scores from
the first evaluation to the last, the CPU time that its stack took with compiling and evaluation, and the peak memory.
"""

import argparse
import json
import resource
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

import copt
from copt.demos.check import prepare_demos
from copt.demos.dataset import Demos
from copt.demos.options import ReadOptions
from copt.envs import EnvSpec, make_env

EIGHT = "cartpole-swingup finger-spin hopper-stand hopper-hop walker-stand walker-walk walker-run cheetah-run".split()  # noqa: SIM905
CASES: dict[str, dict[str, Any]] = {
    "state": {"env_steps": 50_000, "eval_every": 5000},
    "one-demo": {"num_demos": 1},
    "no-actions": {"action": "none"},
    "no-actions-one-demo": {"action": "none", "num_demos": 1},
    "camera-with-state": {"policy_keys": ("pixels",)},
    "camera": {"pixels": True},
}
UPRIGHT_COLUMN, UPRIGHT = 47, 0.4
QUADRUPED_RETURN = 992.6
"""Those recordings hold no rewards, so this is the mean return that their source gives."""
PUSHT = EnvSpec("gym_pusht:gym_pusht/PushT-v0", {"obs_type": "pixels_agent_pos"})


class UprightStarts(gymnasium.Wrapper):
    """quadruped-walk from the starts that its recordings cover. The stock task starts in any orientation."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        obs, info = self.env.reset(seed=seed)
        while obs[UPRIGHT_COLUMN] < UPRIGHT:
            obs, info = self.env.reset()
        return obs, info


def upright_quadruped() -> gymnasium.Env:
    """The factory of that task."""
    return UprightStarts(make_env("dm_control/quadruped-walk"))


def control(case: str, task: str, args: argparse.Namespace) -> list[dict[str, Any]]:
    """Train on a dm_control task. A score is the mean return as a share of all the demonstrations'."""
    options: dict[str, Any] = {"env_steps": 100_000, "eval_every": 25_000} | CASES[case]
    options |= {key: value for key in ("env_steps", "eval_every") if (value := getattr(args, key))}
    cameras: dict[str, Any] = {key: options.pop(key) for key in ("pixels", "policy_keys") if key in options}
    quadruped, path = task == "quadruped-walk", next(args.data.rglob(f"{task}.npz"))
    spec = EnvSpec("benchmarks.scores:upright_quadruped" if quadruped else f"dm_control/{task}", **cameras)
    demos, _ = prepare_demos(path, spec, ReadOptions(action=options.pop("action", None)))
    trainer = copt.train(spec, demos, **_training(args), **options)
    expert = QUADRUPED_RETURN if quadruped else copt.read_demos(path).mean_return
    return [
        {"scores": {point["env_steps"]: round(point["mean_return"] / expert, 3) for point in curve}}
        for curve in trainer.evaluations
    ]


def _training(args: argparse.Namespace) -> dict[str, Any]:
    return {"method": args.method, "hyperparameters": args.set, "seeds": args.seeds, "device": args.device}


def filmed_pusht(path: Path) -> Demos:
    """PushT's recordings as the pusher's position and a rendering of each stored state."""
    episodes = copt.read_demos(path).episodes
    with make_env(PUSHT) as env:
        env.reset(seed=0)
        world: Any = env.unwrapped
        frames = np.empty((len(episodes.obs), env.spaces.pixels), np.uint8)
        for frame, (x, y, *block, angle) in zip(frames, episodes.obs.tolist(), strict=True):
            world.agent.position, world.block.angle = (x, y), angle
            world.block.position = block  # after the angle, which would move it
            world.space.reindex_shapes_for_body(world.agent)
            world.space.reindex_shapes_for_body(world.block)
            frame[:] = env.spaces.split(env.spaces.pack(world.get_obs()))[1]
        seen = replace(episodes, obs=episodes.obs[:, :2], frames=frames)
        return Demos(seen, parts=env.spaces.parts, images=env.spaces.images)


def pusht(args: argparse.Namespace) -> list[dict[str, Any]]:
    """Clone PushT from its camera. The figure is the mean of each of 50 episodes' best reward."""
    demos = filmed_pusht(next(args.data.rglob("pusht.zarr")))
    options: dict[str, Any] = _training(args) | {"method": "bc", "eval_episodes": 50}
    curves = copt.train(PUSHT, demos, **options).evaluations
    return [{"best_reward": round(point["metrics"]["eval/best_reward"], 3)} for [point] in curves]


def main() -> None:
    """Print one line of JSON for each task and seed."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scores", description=__doc__)
    parser.add_argument("case", choices=[*CASES, "pusht"])
    parser.add_argument("tasks", nargs="*", help="by default all eight")
    parser.add_argument("--data", type=Path, default=Path())
    parser.add_argument("--method", default="copt-ail")
    parser.add_argument("--set", type=json.loads, default={}, help="hyperparameters, as a JSON object")
    parser.add_argument("--seeds", type=int, nargs="+", default=[11], help="they are trained as one stack")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--env-steps", type=int)
    parser.add_argument("--eval-every", type=int)
    args = parser.parse_args()
    for task in ["pusht"] if args.case == "pusht" else args.tasks or EIGHT:
        started = time.process_time()
        runs = pusht(args) if args.case == "pusht" else control(args.case, task, args)
        cost = {"cpu_s": round(time.process_time() - started), "peak_mb": resource.getrusage(0).ru_maxrss >> 10}
        for seed, found in zip(args.seeds, runs, strict=True):
            named = {"case": args.case, "task": task, "method": args.method, "set": args.set, "seed": seed}
            print(json.dumps(named | found | cost), flush=True)


if __name__ == "__main__":
    main()
