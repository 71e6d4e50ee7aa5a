"""Joins arrays without holding their contents twice."""

from typing import Any

import numpy as np

from copt.allocator import return_freed_memory
from copt.errors import InputError

_SHARE_BYTES, _MOST_SHARES = 2**22, 32
_MERGE_BYTES = 2**18


def drain(pieces: list[np.ndarray], dtype: Any = None) -> np.ndarray:
    """`np.concatenate(pieces)`, emptying the list as it goes. A piece that nothing else holds is freed once copied."""
    if len(pieces) == 1:
        return np.array(pieces.pop(), dtype)
    dtype = dtype or np.result_type(*{piece.dtype for piece in pieces})
    joined = np.empty((sum(map(len, pieces)), *pieces[0].shape[1:]), dtype)  # its pages cost nothing until written
    shares = min(1 + joined.nbytes // _SHARE_BYTES, _MOST_SHARES)
    count, end = -(-len(pieces) // shares), 0
    while pieces:
        start, end = end, end + sum(map(len, pieces[:count]))
        np.concatenate(pieces[:count], out=joined[start:end])
        del pieces[:count]
        if shares > 1:
            return_freed_memory()
    return joined


def drain_episodes(pieces: list[np.ndarray], name: str, dtype: Any = None) -> np.ndarray:
    """`drain`, or an error that names the column if its rows are not of one shape."""
    if len(shapes := {piece.shape[1:] for piece in pieces}) > 1:
        raise InputError(f"Episodes disagree on the shape of one {name}: {sorted(shapes)[:5]}.")
    return drain(pieces, dtype)


class Pile:
    """Pieces of a column as they arrive. Small ones are merged, since memory is given back only in whole pages."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._pieces: list[np.ndarray] = []
        self._merged = self._loose_bytes = self._next_return = 0

    def append(self, rows: np.ndarray) -> None:
        if self._pieces and rows.shape[1:] != self._pieces[0].shape[1:]:
            raise InputError(f"The rows of {self._name!r} differ in length.")
        self._pieces.append(rows)
        self._loose_bytes += rows.nbytes
        if self._loose_bytes > _MERGE_BYTES:
            self._pieces[self._merged :] = [np.concatenate(self._pieces[self._merged :])]
            self._merged, self._loose_bytes = self._merged + 1, 0
            if self._merged >= self._next_return:  # ever less often, as each walks the whole heap
                self._next_return = self._merged + self._merged // _MOST_SHARES
                return_freed_memory()

    def drain(self) -> np.ndarray:
        return drain(self._pieces)
