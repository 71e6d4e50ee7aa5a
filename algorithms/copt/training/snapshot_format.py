"""A snapshot as a file: safetensors holding arrays and versioned JSON, then a CRC-32. Reading one runs no code.

The safetensors library builds a whole file in memory. A replay of camera frames can take most of a machine's memory,
so the layout is written and read here, a piece at a time.
"""

import io
import json
import mmap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import IO, Any, Self
from zlib import crc32

import numpy as np

from copt.errors import InputError
from copt.files import replacing

VERSION = 2
FACTS = "facts.json"
LENGTH_BYTES, CHECKSUM_BYTES = 8, 4
PIECE_BYTES = 16 << 20

_TYPES = {"BOOL": np.dtype(bool)} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind in "fiu"
    for size in (1, 2, 4, 8)
    if (kind, size) != ("f", 1)
}
_TYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}


class DamagedSnapshot(InputError):
    """The file is cut short or altered."""


def is_bulky(array: np.ndarray) -> bool:
    """Whether `array` holds so many camera frames that it must never be copied whole."""
    return array.dtype == np.uint8 and array.ndim > 1 and array.nbytes > PIECE_BYTES


def joined(pieces: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    """The same bytes in fewer pieces, for sending to another process, where each piece has a fixed cost."""
    waiting = bytearray()
    for piece in pieces:
        waiting += piece
        if len(waiting) >= PIECE_BYTES // 2:
            yield bytes(waiting)
            waiting.clear()
    yield bytes(waiting)


@dataclass(frozen=True)
class Snapshot:
    """JSON values, and named groups of arrays. An array needs only `shape`, `dtype` and slices of its first axis."""

    facts: dict[str, Any]
    groups: dict[str, dict[str, Any]]

    def _layout(self) -> tuple[bytes, list[Any]]:
        """The header, and the arrays in the file's order, in which each is aligned to its type."""
        text = json.dumps({"version": VERSION, **self.facts}).encode()
        named = {f"{group}/{key}": array for group, arrays in self.groups.items() for key, array in arrays.items()}
        ordered = sorted((named | {FACTS: np.frombuffer(text, np.uint8)}).items(), key=lambda x: -x[1].dtype.itemsize)
        entries, end = {}, 0
        for name, array in ordered:
            span = [end, end := end + _bytes_in(array)]
            entries[name] = {"dtype": _TYPE_NAMES[array.dtype], "shape": array.shape, "data_offsets": span}
        header = json.dumps(entries, separators=(",", ":")).encode()
        header += b" " * (-len(header) % LENGTH_BYTES)
        return len(header).to_bytes(LENGTH_BYTES, "little") + header, [array for _, array in ordered]

    @property
    def size(self) -> int:
        """The bytes that its file takes."""
        header, arrays = self._layout()
        return len(header) + sum(map(_bytes_in, arrays)) + CHECKSUM_BYTES

    def pieces(self) -> Iterator[bytes | memoryview]:
        """The file in order, as views of the arrays."""
        header, arrays = self._layout()
        checksum = crc32(header)
        yield header
        for array in filter(_bytes_in, arrays):
            rows = array if array.shape else np.reshape(array, 1)
            step = max(1, PIECE_BYTES * rows.shape[0] // _bytes_in(rows))
            for start in range(0, rows.shape[0], step):
                piece = np.ascontiguousarray(rows[start : start + step]).reshape(-1).view(np.uint8).data
                checksum = crc32(piece, checksum)
                yield piece
        yield checksum.to_bytes(CHECKSUM_BYTES)

    def __bytes__(self) -> bytes:
        return b"".join(self.pieces())

    def save(self, path: str | Path) -> None:
        """Write the file, which appears whole or not at all."""
        with replacing(Path(path)) as file:
            file.writelines(self.pieces())

    @classmethod
    def read(cls, source: bytes | str | Path | IO[bytes]) -> Self:
        """From a file's contents, its path or the open file. Camera frames stay in the source until they are used."""
        if isinstance(source, str | Path):
            if not Path(source).is_file():
                raise InputError(f"There is no snapshot at {source}.")
            with Path(source).open("rb") as file:
                return cls.read(file)
        try:
            arrays = _arrays_in(_verified(source))
            facts = json.loads(arrays.pop(FACTS).tobytes())
            version, groups = facts["version"], dict[str, dict[str, Any]]()
            for name, array in arrays.items():
                group, key = name.split("/", 1)
                groups.setdefault(group, {})[key] = array
        except (KeyError, TypeError, ValueError) as error:
            raise DamagedSnapshot(f"The checkpoint is damaged ({error}). Use an earlier one.") from error
        if version not in (1, VERSION):
            raise InputError(f"The checkpoint has format version {version}; upgrade copt to read it.")
        return cls(facts, groups)


class _Mapped(np.ndarray):
    """An array in a file. Taking a slice gives back the pages read so far, so that a pass over it takes no memory."""

    pages: mmap.mmap | None = None

    def __getitem__(self, index: Any) -> Any:
        if self.pages is not None:
            self.pages.madvise(mmap.MADV_DONTNEED)
        part = super().__getitem__(index)
        if isinstance(part, _Mapped):
            part.pages = self.pages
        return part


def _bytes_in(array: Any) -> int:
    return prod(array.shape) * array.dtype.itemsize


def _verified(source: bytes | IO[bytes]) -> bytes | mmap.mmap:
    """The whole of `source` without a copy, if its checksum is right."""
    in_memory = isinstance(source, bytes | bytearray | memoryview)
    file: Any = io.BytesIO(source) if in_memory else source  # type: ignore[arg-type]
    left, checksum = file.seek(0, io.SEEK_END) - CHECKSUM_BYTES, 0
    file.seek(0)
    for start in range(0, left, PIECE_BYTES):
        checksum = crc32(file.read(min(PIECE_BYTES, left - start)), checksum)
    if checksum.to_bytes(CHECKSUM_BYTES) != file.read():
        raise ValueError("its checksum is wrong")
    return file.getvalue() if in_memory else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _arrays_in(data: bytes | mmap.mmap) -> dict[str, np.ndarray]:
    body, arrays = LENGTH_BYTES + int.from_bytes(data[:LENGTH_BYTES], "little"), {}
    for name, entry in dict(json.loads(data[LENGTH_BYTES:body])).items():
        start, end = entry["data_offsets"]
        array = np.frombuffer(memoryview(data)[body + start : body + end], _TYPES[entry["dtype"]])
        array = array.reshape(entry["shape"])
        if not is_bulky(array):
            array = array.copy()
        elif isinstance(data, mmap.mmap):
            mapped: _Mapped = array.view(_Mapped)
            mapped.pages, array = data, mapped
        arrays[name] = array
    return arrays
