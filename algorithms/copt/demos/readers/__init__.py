"""Reads demonstrations in any supported format.

`files` opens a container, `layouts` recognises the format inside, `roles` and `gather` collect its columns,
`copt.demos.cutting` cuts them into episodes, and `joining` puts several files together.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from copt.demos.dataset import HEADER, Demos, Reel
from copt.demos.limits import allowance, explained
from copt.demos.options import ReadOptions
from copt.demos.readers.files import Content, find_files, open_content, stored_size
from copt.demos.readers.joining import Recording, join, join_rows
from copt.demos.readers.layouts import LAYOUTS, read_rows
from copt.demos.readers.rllib import drop_rewrites
from copt.demos.readers.roles import NAMES
from copt.demos.readers.streams import Signal, as_stream, read_streams
from copt.demos.repairs import repair
from copt.demos.rows import MissingColumns, NoDemos, Rows
from copt.errors import InputError, unknown

__all__ = ["ReadOptions", "open_cameras", "read_demos"]

_COMMANDS = re.compile("action|cmd|command|control|ctrl|target|goal|desired|setpoint|leader")
_UNNAMED = (
    "This is one table of numbers without names. Add a header, or number the columns from 0 (--obs 0,1,2 --action 3), "
    "or give a folder that holds it as observations.* beside actions.*. If it holds only observations, say so with "
    "--action none."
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
    return repair(join(reading.recordings, options, notes, reading.reels), options)


@contextmanager
def open_cameras(reel: Reel) -> Iterator[dict[str, Callable[[], Iterator[Any]]]]:
    """`Rows.cameras` of a file that has been read before."""
    with ExitStack() as stack:
        if reel.path.is_dir() and (files := find_files(reel.path)) != [reel.path]:
            contents = (
                stack.enter_context(open_content(file, reel.options)) for file in files if file.parent == reel.path
            )
            content = Content(reel.path, "arrays", {_stem(one.path): one.tree for one in contents if _is_array(one)})
        else:
            content = stack.enter_context(open_content(reel.path, reel.options))
        rows = read_rows(content._replace(tree={"obs": content.tree}) if _is_array(content) else content, reel.options)[
            1
        ]
        if _frame_count(rows) != reel.size:
            raise InputError("The file has changed since it was read. Read it again.")
        yield rows.cameras


def _is_array(content: Content) -> bool:
    return isinstance(content.tree, np.ndarray) and content.tree.dtype != object


def _stem(file: Path) -> str:
    return file.name.partition(".")[0].removesuffix("_seq")


def _frame_count(rows: Rows) -> int:
    return max((int(ids.max()) + 1 for ids in (rows.frame, rows.next_frame) if ids is not None), default=0)


class _Reading:
    """Reads files one by one, and keeps those that make sense only with others until all are open."""

    def __init__(self, options: ReadOptions, named: set[Path]) -> None:
        self.options, self.named = options, named
        self.recordings: list[Recording] = []
        self.reels: list[Reel] = []
        self.skipped: list[str] = []
        self.arrays: dict[Path, dict[str, np.ndarray]] = defaultdict(dict)  # obs.npy beside actions.npy
        self.streams: dict[tuple, dict[Path, dict[str, Signal]]] = defaultdict(dict)  # states.csv beside commands.csv
        self.unacted: dict[Path, tuple[str, Rows]] = {}  # a stream that is a whole recording, unless commands turn up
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
                demos = demos.without_actions() if self.options.ignores_actions else demos
                self.recordings.append(Recording(file, replace(demos, format="copt").marked_checked(demos.checked)))
            elif _is_array(content) and not alone:
                self.arrays[file.parent][_stem(file)] = content.tree
            elif _is_array(content):
                if not (
                    self.options.ignores_actions or _stem(file).lower() in NAMES["obs"].split() or content.tree.ndim > 2
                ):
                    raise InputError(_UNNAMED)
                return self._rows(content._replace(tree={"obs": content.tree}))
            else:
                group = file.parent, *re.findall(r"\d+", file.stem)
                try:
                    format, rows = self._rows(content)
                    if format == "rllib":
                        self.rllib[content.kind][file] = rows
                    elif (
                        alone
                        or rows.action.size
                        or rows.images
                        or not (stream := as_stream(content.tree, self.options))
                    ):
                        return format, rows
                    else:
                        self.streams[group][file], self.unacted[file] = stream, (format, rows)
                except MissingColumns:
                    if alone or not (stream := as_stream(content.tree, self.options)):
                        raise
                    self.streams[group][file] = stream
        return None

    def _rows(self, content: Content) -> tuple[str, Rows]:
        """The content's format and rows, with its frames numbered on from those of the files before it."""
        format, rows = read_rows(content, self.options)
        if rows.frame is not None:
            first = self.reels[-1].first + self.reels[-1].size if self.reels else 0
            self.reels.append(Reel(content.path.absolute(), self.options, first, _frame_count(rows)))
            rows.frame, rows.cameras = rows.frame + first, {}
            rows.next_frame = None if rows.next_frame is None else rows.next_frame + first
        return format, rows

    def _add(self, source: Path, format: str, rows: Rows) -> None:
        self.recordings.append(Recording.cut(source, rows, format, self.options))

    def finish(self) -> None:
        for folder, arrays in self.arrays.items():
            with self._skipping(folder):
                self._add(folder, *self._rows(Content(folder, "arrays", arrays)))
        for streams in self.streams.values():
            has_commands = len(streams) > 1 and any(_COMMANDS.search(file.stem.lower()) for file in streams)
            with self._skipping(*streams):
                if has_commands or not streams.keys() <= self.unacted.keys():
                    self._add(next(iter(streams)), "streams", read_streams(streams, self.options))
                else:
                    for file in streams:
                        self._add(file, *self.unacted.pop(file))
        for kind, pieces in self.rllib.items():
            with self._skipping(*pieces):
                rows = join_rows(list(pieces.values()))
                if kind == "parquet" and len(pieces) > 1:
                    drop_rewrites(rows)
                self._add(next(iter(pieces)), "rllib", rows)
