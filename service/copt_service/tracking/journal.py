"""The queue between a Tracker and its sender: events appended to one file, and a note of how far sending has got."""

import json
import secrets
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from copt.errors import InputError
from copt.files import write_atomic

VERSION = 2  # version 1 lacks only the events `discard` and `dataset`
Event = dict[str, Any]


@dataclass
class Progress:
    """What the sender has done. It is only a shortcut: sending an event twice changes nothing."""

    uri: str = ""
    offset: int = 0
    run_ids: dict[str, str] = field(default_factory=dict)
    problem: str | None = None
    postponed: list[Event] = field(default_factory=list)
    """Uploads before `offset` that failed, and are tried again once the other events have gone."""
    too_large: list[str] = field(default_factory=list)
    """The files that MLflow has refused for their size."""
    experiment_id: str | None = None


class Journal:
    """`out/tracking/events.jsonl`, whose first line is a header, and `progress.json` beside it."""

    def __init__(self, out: Path) -> None:
        self.folder = out / "tracking"
        self.events = self.folder / "events.jsonl"
        self.log = self.folder / "sender.log"
        self._progress = self.folder / "progress.json"
        self._unwritten = b""

    def open_for_writing(self, experiment: str) -> None:
        """Start the file, or cut off the half line that a kill or a full disk left."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with self.events.open("a+b") as file:
            file.seek(0)
            size = file.truncate(file.read().rfind(b"\n") + 1)
        if not size:
            self.append({"version": VERSION, "id": secrets.token_hex(16), "experiment": experiment})
        elif self.header()["version"] not in (1, VERSION):
            raise InputError(f"{self.events} was written by another version of copt. Use that version.")

    def fork(self) -> None:
        """Give the journal a new id, so that all its events go to new runs."""
        self.save(Progress(self.progress().uri))
        header = self.header() | {"version": VERSION, "id": secrets.token_hex(16)}
        write_atomic(self.events, json.dumps(header).encode() + b"\n" + self.events.read_bytes().partition(b"\n")[2])

    def append(self, event: Event) -> None:
        self._unwritten += json.dumps(event).encode() + b"\n"
        self.write_pending()

    def write_pending(self) -> bool:
        """Write what a full disk has held back. True if nothing is left."""
        with suppress(OSError), self.events.open("ab", buffering=0) as file:
            self._unwritten = self._unwritten[file.write(self._unwritten) :]
        return not self._unwritten

    def header(self) -> Event:
        with self.events.open("rb") as file:
            return json.loads(file.readline())

    def read(self, offset: int) -> Iterator[tuple[Event, int]]:
        """The complete events from byte `offset` on, each with the offset after it. A damaged one is empty."""
        with self.events.open("rb") as file:
            file.seek(offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                offset += len(line)
                try:
                    event = json.loads(line)
                except ValueError:  # a power cut can leave anything in a file
                    event = {}
                yield event, offset

    def progress(self) -> Progress:
        try:
            return Progress(**json.loads(self._progress.read_bytes()))
        except (OSError, ValueError):
            return Progress()

    def is_sent(self, progress: Progress) -> bool:
        return progress.offset == self.events.stat().st_size and not progress.postponed

    def save(self, progress: Progress) -> None:
        draft = self._progress.with_suffix(".new")
        with suppress(OSError):
            draft.write_text(json.dumps(asdict(progress)))
            draft.replace(self._progress)
