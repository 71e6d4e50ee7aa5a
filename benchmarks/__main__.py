"""`python -m benchmarks NAME...`."""

import argparse
import sys
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path

from copt_service.bench import machine
from copt_service.cli.bench import add_options, print_figures


def names() -> list[str]:
    """The benchmarks in this folder, found without importing them."""
    modules = sorted(Path(__file__).parent.glob("*.py"))
    return [module.stem for module in modules if "\ndef measure(quick" in module.read_text("utf-8")]


def main() -> None:
    """Run the benchmarks that the command line names, and print their figures."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Measure the figures in the docs.")
    parser.add_argument("names", nargs="+", choices=names())
    add_options(parser)
    args = parser.parse_args()
    figures = {"machine": machine()}
    with redirect_stdout(sys.stderr):
        for name in args.names:
            print(f"Measuring {name}...", flush=True)
            figures[name] = import_module(f"benchmarks.{name}").measure(quick=not args.full)
    print_figures(figures, args.json)


if __name__ == "__main__":
    main()
