"""`copt export`."""

import argparse
from pathlib import Path

from copt_service.demo_commands import prepare_new_file


def register(commands: argparse._SubParsersAction) -> None:
    """Add the command to the parser."""
    parser = commands.add_parser("export", help="write a saved policy as one ONNX file, with its scaling inside")
    parser.add_argument("policy", type=Path, metavar="POLICY", help="a folder with policy.json, as in DIR/policies/RUN")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.onnx")
    parser.add_argument("--parts", action="store_true", help="one input for each part of the observation, by name")
    parser.add_argument("--float32", action="store_true", help="use no float64 inside, for runtimes that lack it")
    parser.set_defaults(handler=_export)


def _export(args: argparse.Namespace) -> int:
    prepare_new_file(args.out)

    from copt.core.policy import Policy
    from copt.export import signature, to_onnx
    from copt.files import write_atomic

    model = to_onnx(Policy.load(args.policy), parts=args.parts, float32=args.float32)
    write_atomic(args.out, model)
    print(f"{args.out}: {signature(model)}")
    return 0
