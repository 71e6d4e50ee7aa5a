"""`copt ui`: MLflow's pages for the local store."""

import argparse

from copt_service.cli.serve import add_store_options


def register(commands: argparse._SubParsersAction) -> None:
    summary = "serve the MLflow UI on $MLFLOW_TRACKING_URI, else on copt-runs/mlflow.db"
    parser = commands.add_parser("ui", help=summary, description=summary)
    parser.add_argument("--host", default="127.0.0.1", help="beyond loopback, set MLFLOW_TRACKING_PASSWORD")
    parser.add_argument("--port", type=int, help="default: 5000 if it is free; 0 picks a free one")
    add_store_options(parser)
    parser.set_defaults(handler=_ui)


def _ui(args: argparse.Namespace) -> int:
    from copt_service.serving.commands import ui, until_stopped

    return until_stopped(ui, args)
