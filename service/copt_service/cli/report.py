"""`copt report` and `copt video`."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from copt.errors import InputError, unknown


def register(commands: argparse._SubParsersAction) -> None:
    report = commands.add_parser("report", help="write curves, tables and intervals as one self-contained page")
    report.add_argument("sources", nargs="*", type=Path, metavar="DIR", help="result folders or results.json files")
    report.add_argument("--mlflow", metavar="EXPERIMENT", help="also read this MLflow experiment, by name or id")
    report.add_argument("--tracking-uri", metavar="URI", help="default: $MLFLOW_TRACKING_URI, else the local store")
    report.add_argument(
        "--out", type=Path, metavar="FILE.html", help="default: DIR/report/report.html for one DIR, else ./report.html"
    )
    report.set_defaults(handler=_report)

    video = commands.add_parser("video", help="film an experiment's policies beside a demonstration, into DIR/videos")
    video.add_argument("folder", type=Path, metavar="DIR", help="a result folder")
    video.add_argument("--seconds", type=float, default=10.0, help="from the start of the episode (default: 10)")
    video.add_argument("--height", type=int, default=240, help="in pixels (default: 240)")
    video.add_argument("--fps", type=int, default=20, help="about this many frames a second (default: 20)")
    video.add_argument("--format", choices=["gif", "mp4"], default="gif")
    video.set_defaults(handler=_video)

    for parser in (report, video):
        parser.add_argument("--env", action="append", help="only this environment; may be repeated")
        parser.add_argument("--method", action="append", help="only this method; may be repeated")
    video.add_argument("--seed", action="append", type=int, help="only the run with this seed; may be repeated")


def _report(args: argparse.Namespace) -> int:
    from copt_service.reports.sources import read_folders, read_mlflow

    if not args.sources and not args.mlflow:
        raise InputError("Name a result folder, or an MLflow experiment with --mlflow.")
    experiments, notes = read_mlflow(args.mlflow, args.tracking_uri) if args.mlflow else ([], [])
    experiments += read_folders(args.sources)
    _select(experiments, args)
    alone = len(args.sources) == 1 and args.sources[0].is_dir() and not (args.mlflow or args.env or args.method)

    from copt_service.reports.page import write_page

    out = args.out or (args.sources[0] / "report" if alone else Path()) / "report.html"
    large = sum(len(experiment.runs) for experiment in experiments) >= 50
    print(write_page(experiments, out, notes, processes=min(4, os.cpu_count() or 1) if large else 1))
    return 0


def _video(args: argparse.Namespace) -> int:
    from copt_service.reports.sources import read_results
    from copt_service.reports.video import Camera, Clip, VideoError

    clip, results = Clip(args.seconds, args.height, args.fps), read_results(args.folder / "results.json")
    _select([results], args)

    from copt_service.reports.run_videos import film_run

    if not (runs := sorted((run for run in results.runs if run.policy), key=lambda run: run.env)):
        raise InputError(f"No such run in {args.folder} has saved a policy yet.")
    with Camera(clip) as camera:
        try:
            for run in runs:
                print(film_run(camera, args.folder, run, suffix=f".{args.format}", trusted=args.env or ()))
        except VideoError as error:
            print(f"No video: {error}", file=sys.stderr)
            return 1
    return 0


def _select(experiments: list[Any], args: argparse.Namespace) -> None:
    """Keep only the runs that --env, --method and --seed ask for."""
    fields = {"env": ("env", "env_id"), "method": ("method",), "seed": ("seed",)}

    def names(run: Any, key: str) -> set[str]:
        return {str(getattr(run, field)) for field in fields[key]}

    for key in fields:
        if wanted := set(map(str, getattr(args, key, None) or ())):
            known = {name for experiment in experiments for run in experiment.runs for name in names(run, key)}
            if absent := wanted - known:
                raise unknown(key, min(absent), known)
            for experiment in experiments:
                experiment.runs = [run for run in experiment.runs if wanted & names(run, key)]
