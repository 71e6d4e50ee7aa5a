"""What environments print: the first lines go to the user's screen, and the first and last ones to `logs/TRIAL.txt`.

Each process of a trial writes its output to a file in a private folder of the driver's, in place of Ray's logs. The
driver empties these files as they grow, so they stay small, and a process that crashes keeps its last words.
"""

import ctypes
import io
import logging
import os
import re
import shutil
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, field
from pathlib import Path

from copt.files import write_atomic
from copt.redaction import redact
from copt_service.tuning.storage import Folder

SHOWN_LINES = 10
"""For each trial. A line that has been shown before is not shown again."""
SHOWN_IN_ALL = 50
KEPT_LINES = 200
"""At each end of a log."""
LINE_LENGTH = 300
POLL_S = 0.5
_CHUNK = 2**16
_GAP = "[...]"
_RAYS_OWN = re.compile(r":(actor_name|task_name|job_id|info_message|task_attempt_\w+):")


@dataclass
class _GrowingFile:
    """A file that another process appends to."""

    path: Path
    offset: int = 0

    def new_lines(self, *, final: bool = False) -> list[str]:
        """The whole lines since the last call. Of a flood, only both ends are read and the file is emptied."""
        with self.path.open("r+b") as file:
            size = file.seek(0, os.SEEK_END)
            head = os.pread(file.fileno(), _CHUNK, self.offset)
            whole = head[: max(head.rfind(b"\n"), head.rfind(b"\r")) + 1]
            if size - self.offset <= _CHUNK:
                data = head if final else whole
                self.offset += len(data)
            else:  # lines that a cut runs through are left out, as half a secret would not be recognised
                tail = os.pread(file.fileno(), _CHUNK, max(self.offset + _CHUNK, size - _CHUNK)).partition(b"\n")[2]
                data = (whole or head + b"\n") + f"{_GAP}\n".encode() + tail
                self.offset = size
            if self.offset == size > _CHUNK:
                self.offset = file.truncate(0)
        return [line for line in data.decode(errors="replace").splitlines() if line and not _RAYS_OWN.match(line)]


class Capture:
    """From now on, sends this process's standard output and error to the driver's `inbox`."""

    def __init__(self, inbox: Folder, trial: str) -> None:
        self._inbox, self._name = inbox, f"{trial}~{os.urandom(4).hex()}"
        self._closed, self._lock = threading.Event(), threading.Lock()
        # Their warnings are not the environment's, and their errors reach the driver as exceptions.
        for library in ("ray", "ray.rllib", "ray.tune", "torch"):
            logging.getLogger(library).setLevel(logging.CRITICAL)
        warnings.filterwarnings("ignore", module=r"(ray|torch|copt|copt_service)(\.|$)")
        path = (inbox.path if inbox.is_here else Path(tempfile.gettempdir())) / self._name
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        for standard in (1, 2):
            os.dup2(descriptor, standard)
        os.close(descriptor)
        if not inbox.is_here:
            path.unlink()  # so that a process which is killed leaves nothing on its node
            self._file = _GrowingFile(Path("/dev/fd/1"))
            threading.Thread(target=self._forward, daemon=True).start()

    def flush(self) -> None:
        """Pass on all that has been printed, by Python or by a library in C."""
        with suppress(OSError):
            sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        if not self._inbox.is_here and not self._closed.is_set():
            with self._lock, suppress(Exception):  # a driver that cannot be reached is noticed elsewhere
                if lines := self._file.new_lines():
                    self._inbox.append(self._name, "".join(f"{line}\n" for line in lines).encode())

    def close(self) -> None:
        """Pass on the last lines. What is printed afterwards is dropped."""
        self.flush()
        self._closed.set()

    def _forward(self) -> None:
        while not self._closed.wait(POLL_S):
            self.flush()


@dataclass
class _Log:
    """One trial's lines."""

    lines: list[str]
    shown: int = 0
    unshown: list[str] = field(default_factory=list)


class Prints:
    """The driver's side of `Capture`. `say` shows one line to the user."""

    def __init__(self, out: Path, say: Callable[[str], None]) -> None:
        self.inbox = Folder(Path(tempfile.mkdtemp(prefix="copt-prints-")))
        self._folder, self._say = out / "logs", say
        self._files: dict[str, _GrowingFile] = {}
        self._logs: dict[str, _Log] = {}
        self._shown: set[str] = set()
        self._next_poll = 0.0

    def poll(self) -> None:
        """Take in what running trials have printed, unless that has just been done."""
        if time.monotonic() >= self._next_poll:
            for name in self.inbox.names("."):
                self._read(name, final=False)
            self._next_poll = time.monotonic() + POLL_S

    def ended(self, trial: str, *, badly: bool) -> None:
        """Take in the rest of a trial's lines. After a failure the last of them are shown, as they may explain it."""
        for name in self.inbox.names("."):
            if name.rpartition("~")[0] == trial:
                self._read(name, final=True)
                self._files.pop(name).path.unlink()
        if (log := self._logs.pop(trial, None)) and badly:
            for line in log.unshown:
                self._say(f"{trial} printed: {line}")

    def close(self) -> None:
        for trial in {name.rpartition("~")[0] for name in self.inbox.names(".")}:
            self.ended(trial, badly=False)
        shutil.rmtree(self.inbox.path, ignore_errors=True)

    def _read(self, name: str, *, final: bool) -> None:
        file = self._files.setdefault(name, _GrowingFile(self.inbox.path / name))
        if not (lines := file.new_lines(final=final)):
            return
        trial = name.rpartition("~")[0]
        path = self._folder / f"{trial}.txt"
        if trial not in self._logs:
            self._logs[trial] = _Log(path.read_text("utf-8", "replace").splitlines() if path.is_file() else [])
        log, lines = self._logs[trial], [_presentable(line) for line in _both_ends(lines)]
        log.lines = _both_ends(log.lines + lines)
        with suppress(OSError):
            write_atomic(path, "".join(f"{line}\n" for line in log.lines).encode())
        for line in (line for line in lines if line != _GAP and line not in self._shown):
            if log.shown < SHOWN_LINES and len(self._shown) < SHOWN_IN_ALL:
                log.shown += 1
                self._shown.add(line)
                self._say(f"{trial} printed: {line}")
            else:
                if not log.unshown and log.shown:
                    self._say(f"{trial} printed more, which is in {path}")
                log.unshown = [*log.unshown[-4:], line]


def _both_ends(lines: list[str]) -> list[str]:
    return lines if len(lines) <= 2 * KEPT_LINES else [*lines[:KEPT_LINES], _GAP, *lines[1 - KEPT_LINES :]]


def _presentable(line: str) -> str:
    text = re.sub(r"\x1b\[[\d;]*\w|[\x00-\x08\x0a-\x1f\x7f]", "", redact(line))
    return text if len(text) <= LINE_LENGTH else f"{text[:LINE_LENGTH]} {_GAP}"


class _FirstLines(io.TextIOWrapper):
    """A stream that passes the first different lines on to standard error. Libraries may ask it for its descriptor."""

    def __init__(self) -> None:
        super().__init__(open(os.devnull, "wb"), "utf-8")  # noqa: SIM115
        self._target, self._rest = sys.stderr, ""
        self._shown: set[str] = set()

    def write(self, text: str) -> int:
        if len(self._shown) < SHOWN_LINES:
            *lines, self._rest = (self._rest[:_CHUNK] + text).split("\n")
            for line in map(_presentable, filter(None, lines)):
                if line not in self._shown and len(self._shown) < SHOWN_LINES:
                    self._shown.add(line)
                    print(line, file=self._target, flush=True)
        return len(text)


@contextmanager
def first_lines_only(*, errors_too: bool = True) -> Iterator[None]:
    """Bound what an environment prints in this process, while it is checked, recorded or filmed."""
    stream = _FirstLines()  # never closed: a logging handler that is made meanwhile goes on writing to it
    try:
        with redirect_stdout(stream), redirect_stderr(stream if errors_too else sys.stderr):
            yield
    finally:
        stream.write("\n")
