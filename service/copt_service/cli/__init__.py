"""The `copt` command. Each module here adds its subcommands in `register` and imports the heavy parts only to run."""

import argparse
import atexit
import errno
import gc
import pkgutil
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from copt.errors import InputError
from copt.redaction import redact

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def parse(argv: Sequence[str] | None = None) -> argparse.Namespace:
    """A command's arguments, with the `handler` that carries it out."""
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
    return args


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. Exit status: 0 done, 1 a run or a check failed, 2 bad input."""
    atexit.register(gc.freeze)  # or leaving takes a second, to collect what torch and Ray have imported
    args = parse(argv)
    try:
        return args.handler(args) or 0
    except InputError as error:
        print(redact(f"copt: {error}{_users_frames(error.__cause__)}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            print(f"copt: Cannot write {error.filename or 'a file'}: {error.strerror}. Make room.", file=sys.stderr)
            return 2
        print(redact(traceback.format_exc()), end="", file=sys.stderr)  # an environment's error may quote its secrets
        return 1


def _users_frames(cause: BaseException | None) -> str:
    """Where an environment's own code raised, if that is what bad input came from."""
    frames = traceback.extract_tb(cause.__traceback__ if cause else None)
    if not frames or Path(frames[0].filename).parent.name != "envs":
        return ""
    return "\n" + "".join(traceback.format_list(frames[1:][-5:])).rstrip()
