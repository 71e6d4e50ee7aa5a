"""The `copt` command. Each module here adds its subcommands in `register` and imports the heavy parts only to run."""

import argparse
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module

from copt.errors import InputError


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. Exit status: 0 done, 1 a run or a check failed, 2 bad input."""
    parser = argparse.ArgumentParser(prog="copt", description="Learn a policy from a few demonstrations.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}").register(commands)
    args, rest = parser.parse_known_args(argv)
    # argparse stops filling a list at the first option, so `key=value` after `--out DIR` arrives here.
    if hasattr(args, "overrides") and not any(word.startswith("-") for word in rest):
        args.overrides += rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    try:
        return args.handler(args) or 0
    except InputError as error:
        print(f"copt: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
