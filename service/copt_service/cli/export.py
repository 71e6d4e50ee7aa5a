"""`copt export`."""

import argparse
from pathlib import Path

from copt_service.demo_commands import prepare_new_file


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("export", help="write a saved policy as one ONNX file, with its scaling inside")
    parser.add_argument("policy", type=Path, metavar="POLICY", help="a folder with policy.json, as in DIR/policies/RUN")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.onnx")
    parser.add_argument("--float32", action="store_true", help="use no float64 inside, for runtimes that lack it")
    parser.set_defaults(handler=_export)


def _export(args: argparse.Namespace) -> int:
    prepare_new_file(args.out)

    from copt.core.policy import Policy
    from copt.export import to_onnx
    from copt.files import write_atomic

    policy = Policy.load(args.policy)
    write_atomic(args.out, to_onnx(policy.float() if args.float32 else policy))
    action = "int64 [batch]" if policy.spaces.discrete else f"float32 [batch, {policy.spaces.action_dim}]"
    print(f"{args.out}: obs float32 [batch, {policy.spaces.obs_dim}] -> action {action}")
    return 0
