"""How an environment's own failure is reported."""

import traceback
from pathlib import Path
from platform import node
from typing import NamedTuple

from copt.errors import InputError
from copt.redaction import redact

NO_OPENGL = (
    "MuJoCo needs an OpenGL library. Install OSMesa (Debian and Ubuntu: apt install libosmesa6), "
    "or set MUJOCO_GL=egl on a machine with a GPU."
)
_OPENGL_PLACES = ("/OpenGL/", "/_render/", "/glfw/", "gl_context", "/osmesa/", "/egl/", "_open_opengl")


class EnvironmentExit(RuntimeError):
    """The environment called `sys.exit`, which would otherwise end the process as if it had been killed."""

    def __str__(self) -> str:
        name, code = self.args
        return f"The environment {name} called sys.exit({code!r})."


def lacks_opengl(error: BaseException) -> bool:
    """A missing OpenGL library surfaces as any of several errors, so it is told by where the error arose."""
    report = "".join(traceback.format_exception(error))
    return any(sign in report for sign in (*_OPENGL_PLACES, "gladLoadGL", "OpenGL platform library"))


def cannot_render(name: str, error: BaseException) -> InputError:
    """The error for an environment that observes through a camera, on a machine that cannot draw its frames."""
    return InputError(f"The machine {node()} cannot render the camera of {name} ({describe(error)}). {NO_OPENGL}")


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
