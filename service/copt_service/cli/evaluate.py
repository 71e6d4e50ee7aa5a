"""`copt evaluate`."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean, pstdev

from copt_service.env_flags import add_policy_flags, policy_from_flags

BATCH = 20


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("evaluate", help="score a saved policy on the environment's true reward")
    add_policy_flags(parser)
    parser.add_argument("--video", type=Path, metavar="FILE", help="film the first episode, as .gif or .mp4")
    parser.add_argument("--json", action="store_true")
    parser.set_defaults(handler=_evaluate)


def _evaluate(args: argparse.Namespace) -> int:
    from copt.rollout.play import play

    if args.video:
        from copt_service.reports.video import check_video_path, write_video

        check_video_path(args.video)
    with redirect_stdout(sys.stderr):  # a user's environment may print
        policy, spec = policy_from_flags(args)
        played = play(policy.act, spec, args.episodes, args.seed, batch=BATCH)
        if args.video and (problem := write_video(policy.act, spec, args.video, seed=args.seed)):
            print(problem)
    returns = [float(episode.reward.sum()) for episode in played]
    if args.json:
        print(json.dumps({"env": spec.id, "mean_return": fmean(returns), "returns": returns}))
    else:
        print(
            f"{spec.id}: mean return {fmean(returns):.1f} over {len(returns):,} episodes "
            f"(standard deviation {pstdev(returns):.1f}, from {min(returns):.1f} to {max(returns):.1f})"
        )
    return 0
