"""`copt theory`: the provable algorithms on finite MDPs."""

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from copt.exact.settings import ALGORITHMS
from copt_service.theory.source import Source


def register(commands: argparse._SubParsersAction) -> None:
    theory = commands.add_parser("theory", help="run the provable tabular and linear algorithms")
    subcommands = theory.add_subparsers(required=True, metavar="COMMAND")
    for name, settings in ALGORITHMS.items():
        parser = subcommands.add_parser(name, help=settings.__doc__, description=settings.__doc__)
        for field in (*fields(Source), *fields(settings)):
            shown = f" (default: {field.default})" if field.default else ""
            kind: dict[str, Any] = {"action": "store_true"} if field.type is bool else {"type": _parser(field.type)}
            parser.add_argument(
                f"--{field.name.replace('_', '-')}",
                required=field.name == "mdp",
                default=field.default,
                help=field.metadata["help"] + shown,
                **kind,
            )
        parser.add_argument("--json", action="store_true", help="print one JSON document")
        parser.set_defaults(handler=_run, algorithm=name)

    sweep = subcommands.add_parser("sweep", help="Sweep settings through Tune and MLflow; plot and fit slopes.")
    sweep.add_argument("sweep", metavar="SWEEP", help="a YAML file or a preset, such as tabular-iterations")
    sweep.add_argument("overrides", nargs="*", metavar="key=value")
    sweep.add_argument("--out", type=Path, metavar="DIR", help="the output folder (default: a new one in copt-runs/)")
    sweep.add_argument("--json", action="store_true", help="print results.json")
    sweep.set_defaults(handler=_sweep)


def _parser(annotation: Any) -> Callable[[str], Any]:
    """Text stays text; the rest is a number or JSON. What is neither is left for the settings to refuse."""

    def parse(text: str) -> Any:
        for convert in (int, float, json.loads):
            try:
                return convert(text)
            except (ValueError, RecursionError):
                continue
        return text

    return str if annotation is str else parse


def _run(args: argparse.Namespace) -> int:
    from copt_service.theory.study import Study
    from copt_service.theory.text import describe

    names = [field.name for field in (*fields(Source), *fields(ALGORITHMS[args.algorithm]))]
    study = Study.of(args.algorithm, {name: getattr(args, name) for name in names})
    document = study.run(study.open())
    print(json.dumps(document, indent=2) if args.json else describe(document))
    return 0


def _sweep(args: argparse.Namespace) -> int:
    from copt_service.output import check_unused
    from copt_service.theory.sweep import load_sweep
    from copt_service.theory.text import describe_sweep

    check_unused(args.out)
    sweep = load_sweep(args.sweep, args.overrides)
    print(f"Running {len(sweep.points)} points of {sweep.name}", file=sys.stderr)

    from copt_service.theory.trials import run_sweep  # only now, so that bad input does not wait for Ray's import

    out, results = run_sweep(sweep, args.out)
    print(json.dumps(results, indent=2) if args.json else describe_sweep(results))
    unfinished = [point for point in results["points"] if point["status"] != "finished"]
    for point in unfinished:
        print(f"copt: {point['settings']} {point['status']}: {point['error']}", file=sys.stderr)
    print(f"Results and plots: {out}\nMLflow: {results['tracking_uri']}", file=sys.stderr)
    if results["link"]:
        print(f"Runs: {results['link']}", file=sys.stderr)
    return 1 if unfinished else 0
