"""`copt demos check` and `copt demos record`: the two that need a simulator."""

import argparse
import json
import os
import re
import sys
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from copt.demos.options import add_read_flags, options_from_flags
from copt.envs.spec import PIXELS
from copt.errors import InputError
from copt_service.env_flags import add_env_flags, add_policy_flags, policy_from_flags, spec_from_flags


def add_check_and_record(subcommands: argparse._SubParsersAction) -> None:
    check = subcommands.add_parser("check", help="compare demonstrations with the simulator, and say what to repair")
    check.add_argument("paths", nargs="+", metavar="PATH", help="a file, a folder or a glob")
    check.add_argument("--json", action="store_true", help="print one JSON document")
    check.add_argument("--no-replay", action="store_true", help="use only reset and step, and never set the state")
    add_env_flags(check, required=True)
    add_read_flags(check)
    check.set_defaults(handler=_check)

    record = subcommands.add_parser(
        "record",
        help="record demonstrations from a saved policy or a scripted controller",
        description="POLICY is a saved policy's folder, or module:function for a controller, which needs --env.",
    )
    add_policy_flags(record)
    record.add_argument("--out", type=Path, required=True, metavar="FILE.npz")
    record.set_defaults(handler=_record)


def _check(args: argparse.Namespace) -> int:
    from copt.demos.check import check_demos
    from copt.demos.readers import read_demos

    options = options_from_flags(args)
    with redirect_stdout(sys.stderr):  # a user's environment may print
        report = check_demos(read_demos(args.paths, options), spec_from_flags(args), options, replay=not args.no_replay)
    if args.json:
        names = ("notices", "doubts", "checked", "unchecked", "replay_error", "picture", "summary")
        facts = {"ok": report.ok, "problems": [asdict(problem) for problem in report.problems]}
        print(json.dumps(facts | {name: getattr(report, name) for name in names}, indent=2))
        return int(not report.ok)
    for problem in report.problems:
        print(f"{problem.kind}: {problem.message}")
    for notice in report.notices:
        print(f"{'doubt' if notice in report.doubts else 'notice'}: {notice}")
    print(report.summary)
    return int(not report.ok)


def _record(args: argparse.Namespace) -> int:
    from copt.core.policy import Policy
    from copt.demos.record import filmed, record_demos

    prepare_new_file(args.out)
    scripted = not args.policy.exists() and re.fullmatch(r"[\w.]+:[\w.]+", str(args.policy)) is not None
    if scripted and not args.env:
        raise InputError("A scripted controller does not say which environment it is for. Give --env.")
    if scripted:
        spec = spec_from_flags(args)
        demos = record_demos(_controller(str(args.policy)), spec, args.episodes, args.seed, raw=True)
    elif (args.pixels or PIXELS in (args.policy_keys or "")) and not Policy.load(args.policy).spaces.images:
        # The policy acts on the state, and the camera films it.
        policy, plain = policy_from_flags(argparse.Namespace(**vars(args) | {"pixels": None, "policy_keys": None}))
        spec = spec_from_flags(args, replace(plain, obs_keys=None))
        demos = record_demos(policy, plain, args.episodes, args.seed)
        demos = filmed(demos, spec) if spec.renders else demos
    else:
        policy, spec = policy_from_flags(args)
        demos = record_demos(policy, spec, args.episodes, args.seed)
    demos.save(args.out)
    earned = "" if demos.mean_return is None else f", mean return {demos.mean_return:.1f}"
    print(f"{args.out}: {args.episodes:,} episodes of {spec.id}{earned}")
    return 0


def _controller(name: str) -> Any:
    """The function that `module:function` names. A class stands for an instance of it, which may keep state."""
    sys.path.append(os.getcwd())
    try:
        found = resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"Cannot load the controller {name!r}: {error}. Name a function as module:function, and run from the "
            "folder that holds the module or add that folder to PYTHONPATH."
        ) from None
    controller = found() if isinstance(found, type) else found
    if not callable(getattr(controller, "act", controller)):
        raise InputError(f"The controller {name!r} cannot be called. Name a function from an observation to an action.")
    return controller


def prepare_new_file(path: Path) -> None:
    """Refuse an --out that exists or cannot be created, before any work is spent on it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)
        path.unlink()
    except OSError as error:
        raise InputError(f"Cannot create {path}: {error.strerror}. Choose another --out.") from None
