"""Keeps a copy of a job's folder in MLflow, since Ray Jobs can download nothing and a head's disk may be lost.

One job may have folders on several heads. Two tags of its MLflow run say which of them counts:

- `copt.attempt` names the latest attempt. Any other that is still running uploads nothing more, and stops.
- `copt.writer` names the latest attempt that changed the stored results. A folder that was not that attempt's is out
  of date, and is replaced with the stored copy before anything is uploaded from it.
"""

import json
import os
import posixpath
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from copt.errors import InputError
from copt_service.jobs.request import REQUEST_FILE
from copt_service.tracking.files import Files, RunFiles, TooLarge, Unreachable

EVERY_S = 30.0
RETRY_S = 5.0
ATTEMPT, WRITER, MISSING = "copt.attempt", "copt.writer", "copt.missing"
RESULTS = "out/results.json"
_LOCAL_ONLY = ("progress.json", "progress.new", "sender.log")  # how far this machine has got with its own store
_LAST = {"request.json": 1, "settings.json": 1, "results.json": 2}  # so that what they name arrives before them


class Superseded(Exception):
    """The job has been resumed on another head, or deleted."""


def demos_tag(digest: str) -> str:
    """The tag of the jobs that use these demonstrations."""
    return f"copt.demos.{digest}"


class Mirror:
    """Copies whatever changes in `folder/inputs` and `folder/out`, and removes the checkpoints that were pruned."""

    def __init__(self, folder: Path, job_id: str, digests: Iterable[str] = ()) -> None:
        self._folder, self._job_id = folder, job_id
        self._attempt = secrets.token_hex(8)
        self._tags = {ATTEMPT: self._attempt} | {demos_tag(digest): "true" for digest in digests}
        self._run: RunFiles | None = None
        self._stored: dict[str, tuple[int, int] | None] = {}  # each file's time and size, if known to be the same
        self._refused: dict[str, tuple[int, int]] = {}
        self._ended, self._sent = threading.Event(), False
        self._moved_at = time.monotonic()
        self._thread: threading.Thread | None = None

    def open(self) -> None:
        """Make the run of a new job."""
        run = Files().create(self._job_id, self._tags)
        run.set_tag(ATTEMPT, self._attempt)
        self._run = run

    def take_over(self) -> None:
        """Become the latest attempt at a job that has run before, and bring this head's folder up to date."""
        if not (run := Files().of_job(self._job_id)):
            raise InputError(
                f"The head's MLflow account cannot see the job {self._job_id}. Resume it with the account that it "
                "logged with, through --pass-env MLFLOW_TRACKING_PASSWORD."
            )
        run.set_tag(ATTEMPT, self._attempt)
        out, stored = self._folder / "out", run.names("out")
        # A resumed job's inputs have just come from the store. Only the request is new.
        self._stored = dict.fromkeys(stored) | self._on_disk("inputs") | {f"inputs/{REQUEST_FILE}": None}
        with TemporaryDirectory(prefix=".fetching-", dir=self._folder) as scratch:
            if "out/settings.json" in stored and self._is_out_of_date(run, Path(scratch)):
                newer = run.download("out", Path(scratch))
                if out.exists():
                    shutil.rmtree(aside := self._folder / "out-superseded", ignore_errors=True)
                    out.replace(aside)
                    print(f"Another head has run this job since. This head's older folder is now {aside}.")
                shutil.move(str(newer), out)
                self._stored |= self._on_disk("out")
        self._run = run

    def start(self, on_superseded: Callable[[], None]) -> None:
        """Copy in the background from now on, through any outage."""
        self._thread = threading.Thread(target=self._follow, args=[on_superseded], daemon=True)
        self._thread.start()

    def close(self, timeout: float) -> bool:
        """Send the last changes. False if MLflow took nothing for `timeout` seconds."""
        self._moved_at = time.monotonic()
        self._ended.set()
        while self._thread and self._thread.is_alive() and time.monotonic() < self._moved_at + timeout:
            self._thread.join(0.2)
        return self._sent

    def sync(self) -> None:
        """Bring the stored copy up to date."""
        if not self._run:
            self.open()
        assert self._run
        run, known = self._run, self._stored | self._refused
        tags = self._check_latest(run)
        with TemporaryDirectory() as scratch:
            # Copied before the other files are listed, the results name no checkpoint later than those.
            results = self._folder / RESULTS
            early = {RESULTS: Path(shutil.copy2(results, scratch))} if results.exists() else {}
            files = self._on_disk("inputs") | self._on_disk("out")
            files.pop(RESULTS, None)
            files |= {name: _state(file) for name, file in early.items()}
            changed = [name for name, state in files.items() if known.get(name) != state]
            changed.sort(key=lambda name: (name.startswith("out/"), _LAST.get(posixpath.basename(name), 0)))
            for name in changed:
                self._upload(run, name, early.get(name, self._folder / name), files[name])
        self._remove_pruned(run)
        self._refused = {name: state for name, state in self._refused.items() if name in files}
        if (missing := ", ".join(sorted(self._refused))[:5000]) != tags.get(MISSING, ""):
            run.set_tag(MISSING, missing)

    def _follow(self, on_superseded: Callable[[], None]) -> None:
        failing = False
        while not self._sent:
            last = self._ended.is_set()
            try:
                self.sync()
                self._sent, failing = last, False
                self._ended.wait(EVERY_S)
            except Superseded:
                return on_superseded()
            except Exception as error:  # whatever it is, training goes on and the next round tries again
                if not failing:
                    print(f"Cannot copy the job's files for now. {error}")
                failing = True
                time.sleep(RETRY_S)

    def _upload(self, run: RunFiles, name: str, file: Path, state: tuple[int, int]) -> None:
        if self._check_latest(run).get(WRITER) != self._attempt and name.startswith("out/"):
            with (self._folder / "attempts").open("a") as attempts:
                print(self._attempt, file=attempts)
            run.set_tag(WRITER, self._attempt)
        try:
            run.upload(file, posixpath.dirname(name))
            self._stored[name] = state
            self._refused.pop(name, None)
        except FileNotFoundError:  # a checkpoint that was pruned meanwhile, and whose successor takes its place
            if name.endswith(".ckpt") and (later := max(file.parent.glob("*.ckpt"), default=file)) > file:
                with suppress(FileNotFoundError):
                    self._upload(run, later.relative_to(self._folder).as_posix(), later, _state(later))
        except TooLarge as error:
            if all(posixpath.dirname(other) != posixpath.dirname(name) for other in self._refused):
                print(f"{name} stays only on the head, in {self._folder}. {error}")
            self._refused[name] = state
        self._moved_at = time.monotonic()

    def _remove_pruned(self, run: RunFiles) -> None:
        """A stored checkpoint goes only once another of its trial is stored."""
        stored = {name: (self._folder / name).exists() for name in self._stored if name.endswith(".ckpt")}
        newest = {posixpath.dirname(name): name for name in sorted(stored)}
        in_use = {posixpath.dirname(name) for name, kept in stored.items() if kept}
        for name, kept in stored.items():
            trial = posixpath.dirname(name)
            if not kept and (trial in in_use or name != newest[trial]):
                self._check_latest(run)
                with suppress(Unreachable):  # an account may be allowed to write but not to delete
                    run.remove(name)
                    del self._stored[name]

    def _check_latest(self, run: RunFiles) -> dict[str, str]:
        if (tags := run.tags()).get(ATTEMPT) != self._attempt:
            raise Superseded
        return tags

    def _is_out_of_date(self, run: RunFiles, scratch: Path) -> bool:
        """Steps are compared too, for a folder restored from a backup and for jobs from before there were tags."""
        attempts = file.read_text().split() if (file := self._folder / "attempts").exists() else []
        if not (self._folder / "out" / "settings.json").exists() or run.tags().get(WRITER) not in (None, *attempts):
            return True
        return _steps(run.download(RESULTS, scratch)) > _steps(self._folder / RESULTS)

    def _on_disk(self, top: str) -> dict[str, tuple[int, int]]:
        found = {}
        for folder, _, names in os.walk(self._folder / top):
            for file in (Path(folder, name) for name in names if not name.startswith(".") and name not in _LOCAL_ONLY):
                with suppress(FileNotFoundError):
                    found[file.relative_to(self._folder).as_posix()] = _state(file)
        return found


def _state(file: Path) -> tuple[int, int]:
    stat = file.stat()
    return stat.st_mtime_ns, stat.st_size


def _steps(results: Path | None) -> int:
    if not results or not results.exists():
        return 0
    return sum(run["env_steps"] + run["updates"] for run in json.loads(results.read_bytes())["runs"])
