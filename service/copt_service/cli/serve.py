"""`copt serve`: a Ray head with an MLflow server, or a worker that joins one."""

import argparse
import os
from pathlib import Path


def register(commands: argparse._SubParsersAction) -> None:
    summary = "run a Ray head with the Jobs API and an MLflow server, or join one as a worker"
    parser = commands.add_parser("serve", help=summary, description=summary)
    parser.add_argument("--join", metavar="HOST:PORT", help="be a worker of this head")
    parser.add_argument("--cpus", type=_count, metavar="N", help="CPUs that this node offers (default: all)")
    parser.add_argument("--gpus", type=_count, metavar="N", help="GPUs that this node offers (default: all)")
    head = parser.add_argument_group("on the head (port 0 picks a free one)")
    head.add_argument(
        "--host", default="127.0.0.1", help="beyond loopback, set RAY_AUTH_TOKEN and MLFLOW_TRACKING_PASSWORD"
    )
    head.add_argument("--port", type=int, default=8265, help="of the Jobs API (default: 8265)")
    head.add_argument("--ray-port", type=int, default=6379, metavar="PORT", help="that workers join (default: 6379)")
    head.add_argument("--mlflow-port", type=int, metavar="PORT", help="of MLflow (default: 5000 if it is free)")
    head.add_argument(
        "--dir", type=Path, default=Path("copt-runs/service"), help="for jobs and MLflow (default: %(default)s)"
    )
    head.add_argument("--tracking-uri", metavar="URL", help="use this MLflow server and start none")
    add_store_options(head)
    parser.set_defaults(handler=_serve)


def add_store_options(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--store",
        metavar="URI",
        default=os.environ.get("MLFLOW_BACKEND_STORE_URI"),
        help="MLflow's database (default: $MLFLOW_BACKEND_STORE_URI, else SQLite)",
    )
    parser.add_argument(
        "--artifacts",
        metavar="PLACE",
        default=os.environ.get("MLFLOW_ARTIFACTS_DESTINATION"),
        help="a folder or s3:// address (default: $MLFLOW_ARTIFACTS_DESTINATION, else beside the SQLite file)",
    )


def _count(text: str) -> int:
    if not text.isdigit():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def _serve(args: argparse.Namespace) -> int:
    from copt_service.serving.commands import head, until_stopped, worker

    return until_stopped(worker if args.join else head, args)
