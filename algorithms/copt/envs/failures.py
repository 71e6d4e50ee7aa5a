"""How an environment's own failure is reported."""

import traceback
from pathlib import Path
from typing import NamedTuple

from copt.redaction import redact


class EnvironmentExit(RuntimeError):
    """The environment called `sys.exit`, which would otherwise end the process as if it had been killed."""

    def __str__(self) -> str:
        name, code = self.args
        return f"The environment {name} called sys.exit({code!r})."


class Failure(NamedTuple):
    """An exception as text without secrets, so that it can be stored or sent to another process."""

    cause: str
    traceback: str | None = None

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """The failure that a caught exception stands for."""
        return cls(describe(error), redact("".join(traceback.format_exception(error))))


def describe(error: BaseException) -> str:
    """The error in one line. One with no message, such as a bare assertion, gives the line that raised it."""
    text = str(error)
    if not text and (frames := traceback.extract_tb(error.__traceback__)):
        text = f"`{frames[-1].line}` at {Path(frames[-1].filename).name}:{frames[-1].lineno}"
    return redact(f"{type(error).__name__}: {text}")
