"""`copt bench`."""

import argparse
import json
from typing import Any

from copt.errors import InputError


def register(commands: Any) -> None:
    parser = commands.add_parser("bench", help="measure how fast this machine trains")
    parser.add_argument("methods", nargs="*", metavar="METHOD", default=["copt-ail"], help="default: copt-ail")
    add_options(parser)
    parser.set_defaults(handler=bench)


def add_options(parser: argparse.ArgumentParser) -> None:
    """The options that `copt bench` shares with the repository's benchmarks."""
    parser.add_argument("--full", action="store_true", help="longer timings and compiled updates")
    parser.add_argument("--json", action="store_true", help="print one JSON document")


def bench(args: argparse.Namespace) -> int:
    from copt_service.bench import check_method, machine, training_rate

    try:
        for method in args.methods:
            check_method(method)
    except InputError as error:
        raise InputError(f"{error}\nOther benchmarks run in the repository: `python -m benchmarks --help`.") from None
    rates = {method: training_rate(method, 6000 if args.full else 600, compile=args.full) for method in args.methods}
    print_figures({"machine": machine(), "training": rates}, args.json)
    return 0


def print_figures(figures: dict[str, Any], as_json: bool) -> None:
    """Print measurements as JSON, or else as YAML with four significant digits."""
    import yaml

    if as_json:
        print(json.dumps(figures, indent=2))
    else:
        rounded = json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.4g}"))
        print(yaml.safe_dump(rounded, sort_keys=False, default_flow_style=None, width=120), end="")
