"""A server as a child process."""

import ctypes
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from copt.redaction import redact
from copt.rllib.embedded import kill

_START_S = 300
_STOP_S = 15
_PR_SET_PDEATHSIG = 1


class ServerFailed(RuntimeError):
    """A server did not start, or died."""


class Server:
    """Runs `python -m ARGUMENTS` for the length of a `with` block, with its output in `log`."""

    def __init__(
        self, name: str, arguments: list[str], env: Mapping[str, str], log: Path, ready: Callable[[], bool]
    ) -> None:
        self.name, self.log = name, log
        self._arguments, self._env, self._ready = arguments, env, ready
        self._family: set[psutil.Process] = set()

    def __enter__(self) -> Self:
        with self.log.open("wb") as output:
            self._process = psutil.Popen(
                [sys.executable, "-P", "-m", *self._arguments],
                env=self._env,
                cwd=self.log.parent,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C reaches only us, and we stop things in order
                preexec_fn=_stop_with_parent if sys.platform == "linux" else None,
            )
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self.running():
                self._process.terminate()
                with suppress(psutil.TimeoutExpired):
                    self._process.wait(_STOP_S)
        finally:
            kill([self._process, *self._family])
            self._process.wait()

    def running(self) -> bool:
        """Whether the server lives. Also notes its descendants, which can no longer be found once it has died."""
        if self._process.poll() is not None:
            return False
        with suppress(psutil.NoSuchProcess):
            self._family = {*filter(psutil.Process.is_running, self._family), *self._process.children(recursive=True)}
        return True

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_S
        while not self._ready():
            if not self.running() or time.monotonic() > deadline:
                raise self.failure("did not start")
            time.sleep(0.2)

    def watch(self, also: Callable[[], None] = lambda: None) -> None:
        """Block while the server lives, calling `also` every second."""
        while self.running():
            also()
            time.sleep(1)
        raise self.failure("has stopped")

    def restart_if_dead(self) -> None:
        if not self.running():
            print(f"{self.failure('has stopped')}\nStarting it again.", file=sys.stderr, flush=True)
            self.__exit__()
            self.__enter__()

    def failure(self, what: str) -> ServerFailed:
        tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-12:])
        return ServerFailed(f"{self.name} {what}. Its last output:\n{redact(tail)}")


def _stop_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
