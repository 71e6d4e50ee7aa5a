"""`copt register`: a run's policy under a name in MLflow's model registry."""

import argparse
import re
from pathlib import Path

from copt.errors import InputError, unknown


def register(commands: argparse._SubParsersAction) -> None:
    summary = "add a run's last policy to MLflow's model registry, and print the address that loads it"
    parser = commands.add_parser("register", help=summary, description=summary)
    parser.add_argument(
        "folder", type=Path, metavar="DIR", help="the folder that `copt run` or `copt jobs fetch` wrote"
    )
    parser.add_argument("name", metavar="NAME", help="the model's name; registering it again adds a version")
    parser.add_argument("--run", metavar="RUN", help="which run, if several have finished")
    parser.add_argument("--tracking-uri", metavar="URI", help="default: $MLFLOW_TRACKING_URI, else the folder's store")
    parser.set_defaults(handler=_register)


def _register(args: argparse.Namespace) -> None:
    from copt_service.results import VERSION, read_versioned
    from copt_service.tracking import tracking_uri
    from copt_service.tracking.registry import register_policy

    results = read_versioned(args.folder / "results.json", VERSION)
    runs = {run["name"]: run for run in results["runs"] if run["status"] == "finished"}
    if not runs:
        raise InputError(f"No run in {args.folder} has finished. Carry on with `copt resume {args.folder}`.")
    if args.run is None and len(runs) > 1:
        raise InputError(f"{len(runs)} runs have finished. Choose one with --run, such as {next(iter(runs))}.")
    if (name := args.run or next(iter(runs))) not in runs:
        raise unknown("finished run", name, runs)
    if not re.fullmatch(r"\w+", run_id := runs[name]["mlflow_run_id"] or ""):
        raise InputError(f"{name} has not reached MLflow. `copt resume {args.folder}` sends it.")
    print(register_policy(tracking_uri(args.tracking_uri, default=results["tracking_uri"]), run_id, args.name))
