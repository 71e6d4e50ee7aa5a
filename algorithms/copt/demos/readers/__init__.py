"""Reads demonstrations in any supported format.

`files` opens a container, `layouts` recognises the format inside, `roles` and `gather` collect its columns, and
`copt.demos.cutting` cuts them into episodes.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from copt.demos.cutting import Rows, cut, join_rows
from copt.demos.dataset import HEADER, Demos, Episodes
from copt.demos.limits import allowance, explained
from copt.demos.options import ReadOptions
from copt.demos.readers.files import Content, find_files, open_content
from copt.demos.readers.layouts import LAYOUTS
from copt.demos.readers.rllib import drop_rewrites
from copt.demos.readers.roles import NoDemos
from copt.demos.repairs import repair
from copt.errors import InputError, unknown

__all__ = ["ReadOptions", "read_demos"]

_UNNAMED = (
    "This is one table of numbers without names. Add a header, or number the columns from 0 (--obs 0,1,2 --action 3), "
    "or give a folder that holds it as observations.* beside actions.*."
)


def read_demos(path: str | Path | Sequence[str | Path], options: ReadOptions = ReadOptions()) -> Demos:  # noqa: B008
    """The episodes in a file, a folder or a glob, or in several of them. Never runs code from the data."""
    if options.format is not None and options.format not in LAYOUTS:
        raise unknown("format", options.format, LAYOUTS)
    paths = [path] if isinstance(path, str | Path) else path
    files = [file for one in paths for file in find_files(one)]
    skipped: list[str] = []
    with allowance(sum(file.stat().st_size for file in files)):
        parts = _read_files(files, options, skipped)
    if not parts:
        raise InputError(skipped[0])
    with explained(", ".join(map(str, paths[:3]))):
        if len(repeats := {part.action_repeat for part in parts} - {None}) > 1:
            raise InputError(f"The files were recorded at different action repeats: {repeats}.")
        notes = list(dict.fromkeys(note for part in parts for note in part.notes))
        notes += [f"Skipped {len(skipped)} file(s) without demonstrations, such as {first}" for first in skipped[:1]]
        formats = "+".join(dict.fromkeys(part.format for part in parts))
        episodes = Episodes.join([part.episodes for part in parts])
        return repair(Demos(episodes, formats, next(iter(repeats), None), notes), options)


def _read_files(files: list[Path], options: ReadOptions, skipped: list[str]) -> list[Demos]:
    parts: list[Demos] = []
    rllib: dict[str, list[Rows]] = defaultdict(list)  # its episodes run on from one file into the next
    loose: dict[Path, dict[str, np.ndarray]] = defaultdict(dict)  # obs.npy beside actions.npy

    def add(content: Content) -> None:
        name = options.format or next(name for name, layout in LAYOUTS.items() if layout.recognise(content))
        rows = LAYOUTS[name].read(content, options)
        if name == "rllib":
            rllib[content.kind].append(rows)
        else:
            parts.append(_demos(rows, content.kind if name == "table" else name))

    for file in files:
        with _skipping(skipped), explained(file), open_content(file, options) as content:
            if content.kind == "npz" and HEADER in content.tree:
                parts.append(replace(Demos.from_arrays(content.tree), format="copt"))
            elif isinstance(content.tree, np.ndarray) and content.tree.dtype != object:
                if len(files) == 1:
                    raise InputError(_UNNAMED)
                loose[file.parent][file.name.partition(".")[0]] = content.tree
            else:
                add(content)
    for folder, arrays in loose.items():
        with _skipping(skipped), explained(folder):
            add(Content(folder, "arrays", arrays))
    for kind, pieces in rllib.items():
        with explained(files[0] if len(files) == 1 else files[0].parent):
            rows = join_rows(pieces)
            if kind == "parquet" and len(pieces) > 1:
                drop_rewrites(rows)
            parts.append(_demos(rows, "rllib"))
    return parts


def _demos(rows: Rows, format: str) -> Demos:
    return Demos(cut(rows), format, notes=rows.notes)


@contextmanager
def _skipping(skipped: list[str]) -> Iterator[None]:
    try:
        yield
    except NoDemos as error:
        skipped.append(str(error))
