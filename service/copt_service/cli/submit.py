"""`copt submit`: send an experiment to a Ray cluster."""

import argparse
from pathlib import Path

from copt_service.cli.jobs import add_cluster_options, add_follow_option, announce, open_jobs


def register(commands: argparse._SubParsersAction) -> None:
    summary = "send an experiment, its code and its demonstrations to a Ray cluster, and print the job's id"
    parser = commands.add_parser("submit", help=summary, description=summary)
    parser.add_argument("experiment", metavar="EXPERIMENT", help="a YAML file or a preset")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument(
        "--include", type=Path, action="append", default=[], metavar="PATH", help="another module or file to send"
    )
    add_cluster_options(parser, launches=True)
    add_follow_option(parser)
    parser.set_defaults(handler=_submit)


def _submit(args: argparse.Namespace) -> int:
    jobs = open_jobs(args)
    return announce(jobs, jobs.submit(args.experiment, args.overrides, include=args.include), args.follow)
