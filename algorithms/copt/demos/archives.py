"""NumPy's and PyTorch's files and compressed streams, read within the limits and without running their pickles."""

import io
import zipfile
from collections.abc import Iterator
from functools import cached_property
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from copt.demos.lazy import LazyMapping, Stored
from copt.demos.limits import spend
from copt.demos.pickles import unpickle


def read_npy(stream: IO[bytes]) -> Any:
    """An array; the fields of a structured one; or the dict or list that `np.save` wrapped in one."""
    length = stream.read(2 if npy.read_magic(stream) == (1, 0) else 4)
    header = io.BytesIO(length + stream.read(min(int.from_bytes(length, "little"), 2**16)))
    shape, transposed, dtype = (npy.read_array_header_1_0 if len(length) == 2 else npy.read_array_header_2_0)(header)
    if dtype.hasobject:
        array = unpickle(inflate(stream) if isinstance(stream, zipfile.ZipExtFile) else stream)
        return array if shape else array.item()

    def load() -> np.ndarray:
        stream.seek(0)
        return npy.read_array(stream, allow_pickle=False)

    def values(axes: int) -> Iterator[Any]:
        stream.seek(start)
        for _ in range(prod(shape[:axes])):
            yield np.frombuffer(stream.read(prod(shape[axes:]) * dtype.itemsize), dtype).reshape(shape[axes:])[()]

    start, stored = stream.tell(), Stored(shape, dtype, load, None if transposed else values)
    if shape and not dtype.names:
        return stored
    array = np.asarray(stored)
    return {name: array[name] for name in dtype.names} if dtype.names else array


class Npz(LazyMapping):
    """The arrays of an npz file. Each is opened when asked for."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._opened: dict[str, Any] = {}
        self._entries = {name.removesuffix(".npy"): name for name in archive.namelist() if name.endswith(".npy")}

    @cached_property
    def branches(self) -> set[str]:
        """Pickled observations and actions, which may be dicts. Other pickles (`infos`) stay closed unless named."""
        return {name for name in self.opaque if name.startswith(("obs", "next_obs", "state", "act", "steps"))}

    @cached_property
    def opaque(self) -> set[str]:
        """The entries that are pickles."""
        return set(filter(self._holds_objects, self))

    def _holds_objects(self, name: str) -> bool:
        with self._archive.open(self._entries[name]) as stream:
            return b"'|O'" in stream.read(64)

    def __getitem__(self, name: str) -> Any:
        if name not in self._opened:
            self._opened[name] = read_npy(self._archive.open(self._entries[name]))
        return self._opened[name]


def read_torch(archive: zipfile.ZipFile, pickle_name: str) -> Any:
    """What `torch.save` wrote, with tensors as arrays."""
    storages: dict[str, bytes] = {}

    def storage(key: str, dtype: np.dtype, count: int) -> np.ndarray:
        if key not in storages:
            member = archive.getinfo(f"{Path(pickle_name).parent}/data/{key}")
            spend(member.file_size)
            storages[key] = archive.read(member)
        return np.frombuffer(storages[key], dtype, count)

    with archive.open(pickle_name) as stream:
        return unpickle(inflate(stream), storage)


def inflate(stream: Any) -> io.BytesIO:
    """All of a decompressing stream, whose size is not known until it ends."""
    content = io.BytesIO()
    while block := stream.read(2**20):
        spend(len(block))
        content.write(block)
    content.seek(0)
    return content
