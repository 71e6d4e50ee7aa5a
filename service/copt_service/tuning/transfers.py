"""Moves files to and from a store a piece at a time, for those that are too large to hold in memory."""

import io
import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from copt.files import replacing
from copt.training.snapshot_format import PIECE_BYTES, joined
from copt_service.tuning.storage import Bucket, Store

Pieces = Iterable[bytes | memoryview]


def upload(store: Store, name: str, pieces: Pieces) -> None:
    """Write `pieces` one after another as the file `name`, which appears whole or not at all."""
    if isinstance(store, Bucket):
        store._client().upload_fileobj(io.BufferedReader(_Stream(pieces)), store.bucket, f"{store.prefix}/{name}")
    elif store.is_here:
        with replacing(store.path / name) as file:
            file.writelines(pieces)
    else:
        partial = str(Path(name).with_name(f".{Path(name).name}.partial"))
        try:
            store.write(partial, b"")
            for piece in joined(pieces):
                store.append(partial, piece)
            store._there(_commit, store.path / partial, store.path / name)
        finally:
            store.delete(partial)


@contextmanager
def opened(store: Store, name: str) -> Iterator[IO[bytes]]:
    """The file `name` on this node's disk: the file itself, or a temporary copy."""
    if not isinstance(store, Bucket) and store.is_here:
        with (store.path / name).open("rb") as own:
            yield own
        return
    with tempfile.TemporaryFile() as copy:
        if isinstance(store, Bucket):
            store._client().download_fileobj(store.bucket, f"{store.prefix}/{name}", copy)
        else:
            while piece := store._there(_read_piece, store.path / name, copy.tell()):
                copy.write(piece)
        copy.seek(0)
        yield copy


def free_bytes(store: Store) -> float:
    """The room that is left in the store."""
    return math.inf if isinstance(store, Bucket) else store._there(_free_bytes, store.path)


class _Stream(io.RawIOBase):
    """Pieces as a file to read from."""

    def __init__(self, pieces: Pieces) -> None:
        self._pieces, self._rest = filter(len, pieces), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest if len(self._rest) else memoryview(next(self._pieces, b""))
        count = min(len(buffer), len(rest))
        buffer[:count], self._rest = rest[:count], rest[count:]
        return count


def _commit(partial: Path, path: Path) -> None:
    with partial.open("rb+") as file:
        os.fsync(file.fileno())
    partial.replace(path)


def _read_piece(path: Path, start: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(PIECE_BYTES)


def _free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).free
