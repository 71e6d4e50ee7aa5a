"""Reads demonstrations in any supported format.

`files` opens a container, `layouts` recognises the format inside, `roles` and `gather` collect its columns,
`copt.demos.cutting` cuts them into episodes, and `joining` puts several files together.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from copt.demos.dataset import HEADER, Demos
from copt.demos.limits import allowance, explained
from copt.demos.options import ReadOptions
from copt.demos.readers.files import Content, find_files, open_content, stored_size
from copt.demos.readers.joining import Recording, join, join_rows
from copt.demos.readers.layouts import LAYOUTS, read_rows
from copt.demos.readers.rllib import drop_rewrites
from copt.demos.readers.streams import Signal, as_stream, read_streams
from copt.demos.repairs import repair
from copt.demos.rows import MissingColumns, NoDemos, Rows
from copt.errors import InputError, unknown

__all__ = ["ReadOptions", "read_demos"]

_UNNAMED = (
    "This is one table of numbers without names. Add a header, or number the columns from 0 (--obs 0,1,2 --action 3), "
    "or give a folder that holds it as observations.* beside actions.*."
)


def read_demos(path: str | Path | Sequence[str | Path], options: ReadOptions = ReadOptions()) -> Demos:  # noqa: B008
    """The episodes in a file, a folder or a glob, or in a list of them. Never runs code from the data."""
    if options.format is not None and options.format not in LAYOUTS:
        raise unknown("format", options.format, LAYOUTS)
    found = [find_files(one) for one in ([path] if isinstance(path, str | Path) else path)]
    if not (files := [file for files in found for file in files]):
        raise InputError("The list of demonstrations is empty. Give a file, a folder or a glob.")
    reading = _Reading(options, named={files[0] for files in found if len(files) == 1})
    with allowance(sum(map(stored_size, files))):
        for file in files:
            reading.open(file, alone=len(files) == 1)
        reading.finish()
    if not reading.recordings:
        raise InputError(reading.skipped[0])
    notes = [
        f"Skipped {len(reading.skipped)} file(s) without demonstrations, such as {why}" for why in reading.skipped[:1]
    ]
    return repair(join(reading.recordings, options, notes), options)


class _Reading:
    """Reads files one by one, and keeps those that make sense only with others until all are open."""

    def __init__(self, options: ReadOptions, named: set[Path]) -> None:
        self.options, self.named = options, named
        self.recordings: list[Recording] = []
        self.skipped: list[str] = []
        self.arrays: dict[Path, dict[str, np.ndarray]] = defaultdict(dict)  # obs.npy beside actions.npy
        self.streams: dict[tuple, dict[Path, dict[str, Signal]]] = defaultdict(dict)  # states.csv beside commands.csv
        self.rllib: dict[str, dict[Path, Rows]] = defaultdict(dict)  # its episodes run on into the next file

    @contextmanager
    def _skipping(self, *paths: Path) -> Iterator[None]:
        """A folder may hold other things too, but a file that the user named must hold demonstrations."""
        try:
            with explained(", ".join(map(str, paths[:3]))):
                yield
        except NoDemos as error:
            if self.named.intersection(paths):
                raise
            self.skipped.append(str(error))

    def open(self, file: Path, alone: bool) -> None:
        with self._skipping(file):
            if found := self._read(file, alone):
                self._add(file, *found)  # the file's own tree is freed by now

    def _read(self, file: Path, alone: bool) -> tuple[str, Rows] | None:
        with open_content(file, self.options) as content:
            if content.kind == "npz" and HEADER in content.tree:
                demos = Demos.from_arrays(content.tree)
                self.recordings.append(Recording(file, replace(demos, format="copt").marked_checked(demos.checked)))
            elif isinstance(content.tree, np.ndarray) and content.tree.dtype != object:
                if alone:
                    raise InputError(_UNNAMED)
                self.arrays[file.parent][file.name.partition(".")[0].removesuffix("_seq")] = content.tree
            else:
                try:
                    format, rows = read_rows(content, self.options)
                    if format != "rllib":
                        return format, rows
                    self.rllib[content.kind][file] = rows
                except MissingColumns:
                    if alone or not (stream := as_stream(content.tree, self.options)):
                        raise
                    self.streams[file.parent, *re.findall(r"\d+", file.stem)][file] = stream
        return None

    def _add(self, source: Path, format: str, rows: Rows) -> None:
        self.recordings.append(Recording.cut(source, rows, format, self.options))

    def finish(self) -> None:
        for folder, arrays in self.arrays.items():
            with self._skipping(folder):
                self._add(folder, *read_rows(Content(folder, "arrays", arrays), self.options))
        for streams in self.streams.values():
            with self._skipping(*streams):
                self._add(next(iter(streams)), "streams", read_streams(streams, self.options))
        for kind, pieces in self.rllib.items():
            with self._skipping(*pieces):
                rows = join_rows(list(pieces.values()))
                if kind == "parquet" and len(pieces) > 1:
                    drop_rewrites(rows)
                self._add(next(iter(pieces)), "rllib", rows)
