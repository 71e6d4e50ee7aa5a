"""`copt demos`: look at, convert, check and record demonstrations."""

import argparse
import json
import sys
from collections.abc import Iterable
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import Any

from copt.demos.options import add_read_flags, options_from_flags
from copt.errors import InputError
from copt_service.demo_commands import add_check_and_record
from copt_service.env_flags import add_env_flags, spec_from_flags


def register(commands: Any) -> None:
    parser = commands.add_parser("demos", help="inspect, import, check and record demonstrations")
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")
    inspect = subcommands.add_parser("inspect", help="say what a file, folder or glob of demonstrations holds")
    inspect.set_defaults(handler=_inspect)
    convert = subcommands.add_parser("import", help="convert demonstrations to copt's format or to Minari's")
    convert.set_defaults(handler=_import)
    convert.add_argument("--out", type=Path, required=True, help="the file to write; for Minari, the folder (NAME-v0)")
    convert.add_argument("--to", choices=["copt", "minari"], default="copt", help="the format to write (default: copt)")
    for command in inspect, convert:
        command.add_argument("paths", nargs="+", metavar="PATH", help="a file, a folder or a glob")
        command.add_argument("--json", action="store_true", help="print one JSON document")
        add_env_flags(command)
        add_read_flags(command)
    add_check_and_record(subcommands)


def _inspect(args: argparse.Namespace) -> int:
    from copt.demos.readers import read_demos

    options = options_from_flags(args)
    demos = read_demos(args.paths, options)
    if args.env:
        from copt.demos.check import settle_endings

        with redirect_stdout(sys.stderr):  # a user's environment may print
            demos = settle_endings(demos, spec_from_flags(args), options)
    _show(demos, demos.notes, args.json)
    return 0


def _import(args: argparse.Namespace) -> int:
    from copt.demos.readers import read_demos

    options = options_from_flags(args)
    if args.out.exists():
        raise InputError(f"{args.out} already exists and is never overwritten. Choose another --out.")
    repairs = ("action_units", "action_order", "action_range", "obs_scale", "images", "image_repairs", "tolerate")
    if (given := [name for name in repairs if getattr(options, name)]) and not args.env:
        raise InputError(f"--{given[0].replace('_', '-')} needs --env.")
    demos, spaces = read_demos(args.paths, options), None
    notes = list(demos.notes)
    if args.env:
        from copt.demos.check import fit_demos
        from copt.envs import make_env

        spec = spec_from_flags(args)
        with redirect_stdout(sys.stderr), closing(make_env(spec)) as env:
            spaces = env.spaces
            demos, notices = fit_demos(demos, spec, options)
        notes += notices
    elif demos.reels and not demos.obs_dim:
        from copt.demos.frames import load_frames

        demos = load_frames(demos)
    elif demos.reels:
        notes.append("The images were left out. Give --env to store those that the environment uses, at its size.")
    try:
        if args.to == "minari":
            from copt.demos.minari_export import write_minari

            notes += write_minari(demos, args.out, spaces)
        else:
            demos.save(args.out)
    except OSError as error:
        raise InputError(f"Cannot write {args.out}: {error.strerror or error}. Choose another --out.") from None
    _show(demos, notes, args.json, out=str(args.out))
    return 0


def _show(demos: Any, notes: Iterable[str], as_json: bool, **more: str) -> None:
    import numpy as np

    from copt.demos.cutting import terminations
    from copt.demos.dataset import UNKNOWN
    from copt.spaces import Part

    episodes, notes = demos.episodes, list(dict.fromkeys(notes))
    if unsettled := int((episodes.ending == UNKNOWN).sum()):
        notes.append(f"{unsettled} end flag(s) could be time limits, and were judged by length. --env settles them.")
    lengths = np.add.reduceat(episodes.steps, np.flatnonzero(episodes.is_start))
    facts = {
        "format": demos.format,
        "episodes": len(lengths),
        "steps": len(episodes.action),
        "transitions": demos.num_transitions,
        "shortest": int(lengths.min()),
        "longest": int(lengths.max()),
        "obs_dim": demos.obs_dim,
        "action_dim": demos.action_dim or None,
        "discrete": demos.discrete,
        "terminations": int(terminations(episodes).sum()),
        "mean_return": demos.mean_return,
        "has_states": episodes.state is not None,
        "action_repeat": demos.action_repeat,
        **more,
    }
    unloaded = [*(part.name for part in demos.images if episodes.frames is None), *demos.missing]
    parts = [
        {
            "name": part.name or "obs",
            "shape": list(part.shape),
            "dtype": part.dtype,
            "loaded": part.name not in unloaded,
        }
        for part in (*(demos.parts or [Part(shape=(demos.obs_dim,))] * bool(demos.obs_dim)), *demos.images)
    ]
    notes += [f"These parts were not recorded: {', '.join(demos.missing)}."] * bool(demos.missing)
    if as_json:
        print(json.dumps({**facts, "parts": parts, "doubts": demos.doubts, "notes": notes}))
        return
    words = {None: "unknown", True: "yes", False: "no"}
    for name, value in (facts | {"action_dim": demos.action_dim or "no actions"}).items():
        shown = (
            words[value] if isinstance(value, bool | None) else f"{value:.6g}" if isinstance(value, float) else value
        )
        print(f"{name:<14} {shown}")
    width = max(len(part["name"]) for part in parts)
    for part in parts:
        left_out = "" if part["loaded"] else "  (not loaded)"
        print(f"{'part':<14} {part['name']:<{width}}  {tuple(part['shape'])}  {part['dtype']}{left_out}")
    for note in dict.fromkeys([*notes, *demos.doubts]):
        print(f"{'doubt' if note in demos.doubts else 'note'}: {note}", file=sys.stderr)
