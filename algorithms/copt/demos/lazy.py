"""Containers whose entries are read or made only when asked for."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np

from copt.demos.limits import spend

POSITION = "#"
"""Starts the names of a tuple's fields in `Records`."""
_MEMBER_BYTES = 128


class LazyMapping(Mapping[str, Any]):
    """Lists and tests its names without reading anything. A subclass sets `_entries` and defines `__getitem__`."""

    _entries: Mapping[str, Any]
    """Each name, with whatever the subclass needs to find it."""

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


class Records(Sequence[Any]):
    """A list of dicts or tuples of one form, kept as a structured array."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        return Records(self.rows[index]) if isinstance(index, slice) else _record(self.rows[index])

    def columns(self) -> list[np.ndarray]:
        return [self.rows[name] for name in self.rows.dtype.names or ()]


def field_of(rows: np.ndarray, path: tuple[str, ...]) -> np.ndarray:
    return reduce(getitem, path, rows)  # type: ignore[arg-type]


def _record(row: Any) -> Any:
    if not (names := row.dtype.names):
        return row
    spend(_MEMBER_BYTES * len(names))
    return tuple(row) if names[0].startswith(POSITION) else {name: _record(row[name]) for name in names}
