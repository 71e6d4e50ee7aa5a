"""`copt run`: an experiment, from its file to its results."""

import argparse
import sys
import time
from pathlib import Path
from typing import Any


def register(commands: Any) -> None:
    parser = commands.add_parser("run", help="run an experiment to its end on this machine")
    parser.add_argument("experiment", metavar="EXPERIMENT", help="a YAML file, or a preset such as quickstart")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as in seeds=0..4 or resources.runners=2")
    parser.add_argument("--out", type=Path, metavar="DIR", help="a new folder (default: copt-runs/NAME-DATE-TIME)")
    parser.add_argument(
        "--dry-run", action="store_true", help="check everything, print the runs, resources and time, and write nothing"
    )
    parser.set_defaults(handler=run)


def run(args: argparse.Namespace) -> int:
    started = time.monotonic()
    from copt_service.experiment import load_experiment
    from copt_service.results import exit_status
    from copt_service.tuning import preview_experiment, run_experiment

    experiment = load_experiment(args.experiment, args.overrides)
    if args.dry_run:
        sys.dont_write_bytecode = True  # or importing the user's environment would leave a __pycache__
        print(preview_experiment(experiment, args.out))
        return 0
    if sys.stdout.isatty():
        print("Starting Ray, and checking the environment and the demonstrations...", flush=True)
    return exit_status(run_experiment(experiment, args.out, started=started))
