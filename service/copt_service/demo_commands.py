"""`copt demos check` and `copt demos record`: the two that need a simulator."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path

from copt.demos.options import add_read_flags, options_from_flags
from copt.errors import InputError
from copt_service.env_flags import add_env_flags, add_policy_flags, policy_from_flags, spec_from_flags


def add_check_and_record(subcommands: argparse._SubParsersAction) -> None:
    check = subcommands.add_parser("check", help="replay demonstrations in the simulator, and say what to repair")
    check.add_argument("path", metavar="PATH", help="a file, a folder or a glob")
    check.add_argument("--json", action="store_true")
    add_env_flags(check, required=True)
    add_read_flags(check)
    check.set_defaults(handler=_check)

    record = subcommands.add_parser("record", help="record demonstrations from a saved policy")
    add_policy_flags(record)
    record.add_argument("--out", type=Path, required=True, metavar="FILE.npz")
    record.set_defaults(handler=_record)


def _check(args: argparse.Namespace) -> int:
    from copt.demos.check import check_demos
    from copt.demos.readers import read_demos

    options = options_from_flags(args)
    with redirect_stdout(sys.stderr):  # a user's environment may print
        report = check_demos(read_demos(args.path, options), spec_from_flags(args), options)
    if args.json:
        problems = [asdict(problem) for problem in report.problems]
        facts = {"ok": report.ok, "problems": problems, "notices": report.notices, "replay_error": report.replay_error}
        print(json.dumps(facts, indent=2))
        return int(not report.ok)
    for problem in report.problems:
        print(f"{problem.kind}: {problem.message}")
    for notice in report.notices:
        print(f"notice: {notice}")
    if report.ok:
        error = report.replay_error
        replayed = "" if error is None else f" The median replay error is {error:.1e} of a step."
        print(f"ok: {len(report.demos.episodes):,} episodes fit {args.env}.{replayed}")
    return int(not report.ok)


def _record(args: argparse.Namespace) -> int:
    from copt.demos.record import record_demos

    prepare_new_file(args.out)
    policy, spec = policy_from_flags(args)
    demos = record_demos(policy.act, spec, args.episodes, args.seed)
    demos.save(args.out)
    print(f"{args.out}: {args.episodes:,} episodes of {spec.id}, mean return {demos.mean_return:.1f}")
    return 0


def prepare_new_file(path: Path) -> None:
    """Refuse an --out that exists or cannot be created, before any work is spent on it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)
        path.unlink()
    except OSError as error:
        raise InputError(f"Cannot create {path}: {error.strerror}. Choose another --out.") from None
