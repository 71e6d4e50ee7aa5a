"""Scores with default settings: `python -m benchmarks.scores CASE [TASK...] --data FOLDER`.

The folder holds `TASK.npz` for each dm_control task, and `pusht.zarr`. Each line of output is one run: its scores from
the first evaluation to the last, the CPU time that it took with compiling and evaluation, and the peak memory.
"""

import argparse
import json
import resource
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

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
PUSHT = EnvSpec("gym_pusht:gym_pusht/PushT-v0", {"obs_type": "pixels_agent_pos"})


def control(case: str, task: str, args: argparse.Namespace) -> dict[str, Any]:
    """Train on a dm_control task. A score is the mean return as a share of all ten demonstrations'."""
    options = {"env_steps": 100_000, "eval_every": 25_000} | CASES[case]
    options |= {key: value for key in ("env_steps", "eval_every") if (value := getattr(args, key))}
    spec = EnvSpec(
        f"dm_control/{task}", **{key: options.pop(key) for key in ("pixels", "policy_keys") if key in options}
    )
    path = args.data / f"{task}.npz"
    demos, _ = prepare_demos(path, spec, ReadOptions(action=options.pop("action", None)))
    trainer = copt.train(spec, demos, method=args.method, seeds=[args.seed], **options)
    [curve], expert = trainer.evaluations, copt.read_demos(path).mean_return
    return {"scores": {point["env_steps"]: round(point["mean_return"] / expert, 3) for point in curve}}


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


def pusht(args: argparse.Namespace) -> dict[str, Any]:
    """Clone PushT from its camera. The figure is the mean of each of 50 episodes' best reward."""
    demos = filmed_pusht(next(args.data.rglob("pusht.zarr")))
    [[point]] = copt.train(PUSHT, demos, method="bc", seeds=[args.seed], eval_episodes=50).evaluations
    return {"best_reward": round(point["metrics"]["eval/best_reward"], 3)}


def main() -> None:
    """Print one line of JSON for each task."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scores", description=__doc__)
    parser.add_argument("case", choices=[*CASES, "pusht"])
    parser.add_argument("tasks", nargs="*", help="by default all eight")
    parser.add_argument("--data", type=Path, default=Path())
    parser.add_argument("--method", default="copt-ail")
    parser.add_argument("--seed", type=int, default=11)
    parser.add_argument("--env-steps", type=int)
    parser.add_argument("--eval-every", type=int)
    args = parser.parse_args()
    for task in ["pusht"] if args.case == "pusht" else args.tasks or EIGHT:
        started = time.process_time()
        found = pusht(args) if args.case == "pusht" else control(args.case, task, args)
        found |= {"cpu_s": round(time.process_time() - started), "peak_mb": resource.getrusage(0).ru_maxrss >> 10}
        print(json.dumps({"case": args.case, "task": task, "seed": args.seed} | found), flush=True)


if __name__ == "__main__":
    main()
