"""Containers whose entries are read or made only when asked for."""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from copt.demos.limits import spend
from copt.errors import InputError

_BLOCK_VALUES = 2**22


class LazyMapping(Mapping[str, Any]):
    """Lists and tests its names without reading anything. A subclass sets `_entries` and defines `__getitem__`."""

    _entries: Mapping[str, Any]
    """Each name, with whatever the subclass needs to find it."""

    @property
    def opaque(self) -> Container[str]:
        """The entries whose shape is known only once they are read."""
        return self

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


@dataclass
class Stored:
    """An array that stays in its file until its values are needed."""

    shape: tuple[int, ...]
    dtype: np.dtype
    load: Callable[[], Any]
    values: Callable[[int], Iterator[Any]] | None = None
    """Goes through the values behind that many leading axes, and holds only a few of them at a time."""

    @classmethod
    def of_frames(cls, shape: tuple[int, ...], frames: Callable[[], Iterator[Any]]) -> "Stored":
        """Images that a dataset's metadata describes, and that are encoded or in other files."""

        def refuse() -> None:
            raise InputError("Images can only be part of the observation. Choose another column.")

        return cls(shape, np.dtype(np.uint8), refuse, lambda axes: frames())

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        spend(prod(size or 1 for size in self.shape) * max(self.dtype.itemsize, 1))
        return np.asarray(self.load(), dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(np.asarray(self))


def in_blocks(array: Any, axes: int) -> Iterator[Any]:
    """`Stored.values` for an array that reads only the slices that it is asked for."""
    rows = max(1, _BLOCK_VALUES // max(prod(array.shape[axes:]), 2**14))
    for index in np.ndindex(array.shape[: axes - 1]):
        for start in range(0, array.shape[axes - 1], rows):
            yield from array[(*index, slice(start, start + rows))]
