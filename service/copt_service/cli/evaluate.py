"""`copt evaluate`."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from math import isfinite
from pathlib import Path
from statistics import pstdev

from copt_service.env_flags import add_policy_flags, policy_from_flags


def register(commands: argparse._SubParsersAction) -> None:
    """Add the command to the parser."""
    parser = commands.add_parser("evaluate", help="measure a saved policy's success rate and true return")
    add_policy_flags(parser)
    parser.add_argument("--video", type=Path, metavar="FILE", help="film the first episode, as .gif or .mp4")
    parser.add_argument("--json", action="store_true")
    parser.set_defaults(handler=_evaluate)


def _evaluate(args: argparse.Namespace) -> int:
    from copt.rollout.evaluation import summarise
    from copt.rollout.play import play

    if args.video:
        from copt_service.reports.video import check_video_path, write_video

        check_video_path(args.video)
    with redirect_stdout(sys.stderr):  # a user's environment may print
        policy, spec = policy_from_flags(args, all_parts=False)
        played = play(policy, spec, args.episodes, args.seed, frames=False)
        if args.video and (problem := write_video(policy.act, spec, args.video, seed=args.seed)):
            print(problem)
    summary, returns = summarise(played), [float(episode.reward.sum()) for episode in played]
    if summary.mean_return is None:
        print(f"copt: {spec.id} returned a reward that is not finite, so there is no return.", file=sys.stderr)
    if summary.identical:
        print("copt: Every episode was the same, so the result rests on a single start.", file=sys.stderr)
    best_reward = summary.metrics["eval/best_reward"]
    if args.json:
        document = {
            "env": spec.id,
            "success_rate": summary.success_rate,
            "mean_return": summary.mean_return,
            "best_reward": best_reward if isfinite(best_reward) else None,
            "returns": [value if isfinite(value) else None for value in returns],
            "successes": None if summary.success_rate is None else [bool(episode.success) for episode in played],
        }
        print(json.dumps(document))
    else:
        lines = []
        if summary.success_rate is not None:
            successes = round(summary.success_rate * len(played))
            lines.append(f"success rate {summary.success_rate:.2f} ({successes:,} of {len(played):,} episodes)")
        if summary.mean_return is not None:
            lines.append(
                f"mean return {summary.mean_return:.1f} over {len(played):,} episodes "
                f"(standard deviation {pstdev(returns):.1f}, from {min(returns):.1f} to {max(returns):.1f})"
            )
            lines.append(f"an episode's best reward is {best_reward:.3g} on average")
        print(f"{spec.id}: " + "\n  ".join(lines or ["no result"]))
    return int(summary.mean_return is None and summary.success_rate is None)
