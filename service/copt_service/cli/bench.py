"""`copt bench`."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from importlib import import_module
from typing import Any

from copt.errors import unknown
from copt_service.bench import ALL, USUAL


def register(commands: Any) -> None:
    parser = commands.add_parser("bench", help="measure speed and memory on this machine")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"from {', '.join(ALL)} (default: {', '.join(USUAL)})")
    parser.add_argument("--full", action="store_true", help="longer timings, larger inputs and compiled updates")
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    parser.set_defaults(handler=bench)


def bench(args: argparse.Namespace) -> int:
    for name in set(args.names) - set(ALL):
        raise unknown("benchmark", name, ALL)
    import yaml

    from copt_service.bench.workload import machine

    figures: dict[str, Any] = {"machine": machine()}
    with redirect_stdout(sys.stderr):
        for name in args.names or USUAL:
            print(f"Measuring {name}...", flush=True)
            figures[name] = import_module(f"copt_service.bench.{name}").measure(quick=not args.full)
    if args.json:
        print(json.dumps(figures, indent=2))
    else:
        rounded = json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.4g}"))
        print(yaml.safe_dump(rounded, sort_keys=False, default_flow_style=None, width=120), end="")
    return 0
