"""`copt resume`: carry on from an experiment's checkpoints."""

import argparse
import time
from pathlib import Path
from typing import Any


def register(commands: Any) -> None:
    parser = commands.add_parser("resume", help="carry on after a stop or a crash, or to a larger budget")
    parser.add_argument("folder", type=Path, metavar="DIR", help="the folder that `copt run` wrote")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as in env_steps=200000")
    parser.set_defaults(handler=resume)


def resume(args: argparse.Namespace) -> int:
    started = time.monotonic()
    from copt_service.results import exit_status
    from copt_service.tuning import resume_experiment

    return exit_status(resume_experiment(args.folder, args.overrides, started=started))
