"""Finds the files behind a path, and opens each by its content, whatever its name says."""

import bz2
import glob
import gzip
import io
import json
import lzma
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple
from zipfile import ZipFile

import numpy as np

from copt.demos.archives import Npz, inflate, read_npy, read_torch
from copt.demos.lazy import Stored
from copt.demos.limits import MAX_BYTES, MAX_FILES, spend
from copt.demos.options import ReadOptions
from copt.demos.pickles import TORCH_MAGIC, read_legacy_torch, unpickle
from copt.demos.readers.columns import first_leaf, natural_order
from copt.demos.rows import NoDemos
from copt.errors import InputError

_SUFFIXES = "npz npy pkl pickle p pt pth h5 hdf5 hdf parquet pq arrow feather json jsonl ndjson csv tsv txt gz bz2 xz"
_SUFFIXES += " mat"
_ZARR = {".zgroup", ".zarray", "zarr.json"}
_NOT_DATA = re.compile(r"[._].*|meta|meta_data|videos|images|cache-.*\.arrow|(\w*metadata|dataset_\w+|state)\.json")
_COMPRESSED: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh9": bz2.open, b"\xfd7zXZ": lzma.open}
_OLD_PICKLE = re.compile(rb"\(+[dl]p[01]\n|\(*c[a-z_.]+\n\w+\n[pq]|\(*[\]}]q[\0\1]")  # protocols 0 and 1 have no header


class Content(NamedTuple):
    """An open file, and the kind of container that it is."""

    path: Path
    kind: str
    tree: Any
    """Mappings, lists and arrays. Where the container allows, an array is read only when asked for."""


def find_files(path: str | Path) -> list[Path]:
    """The file itself, or the data files under a folder or a glob's matches, numbered ones in numerical order."""
    path = Path(path).expanduser()
    if path.is_file():
        return [path]
    matches = [path] if path.exists() else map(Path, glob.iglob(str(path), recursive=True))
    files = list(islice((file for match in matches for file in _walk(match)), MAX_FILES + 1))
    if len(files) > MAX_FILES:
        raise InputError(f"{path} holds more than the limit of {MAX_FILES:,} files. Name fewer.")
    if not files:
        problem = "holds no files of demonstrations" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}. Give a file, a folder or a glob.")
    return sorted(set(files), key=natural_order)


def stored_size(path: Path) -> int:
    """Bytes on disk. A zarr store is a folder."""
    return sum(file.lstat().st_size for file in path.rglob("*")) if path.is_dir() else path.stat().st_size


def _walk(root: Path) -> Iterator[Path]:
    if root.is_file() and not _NOT_DATA.fullmatch(root.name):
        yield root
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if not _NOT_DATA.fullmatch(name) and _ZARR.isdisjoint(names)]
        if _ZARR.intersection(names):
            yield Path(folder)
            continue
        for name in names:
            is_data = name.rpartition(".")[2].lower() in _SUFFIXES.split() or name.endswith(".zarr.zip")
            if is_data and not _NOT_DATA.fullmatch(name) and (file := Path(folder, name)).is_file():
                yield file


@contextmanager
def open_content(path: Path, options: ReadOptions) -> Iterator[Content]:
    """The container at `path`, open for as long as its arrays may be read."""
    with ExitStack() as stack:
        if path.is_dir():
            from copt.demos.readers.zarr_store import read_zarr

            yield Content(path, "zarr", read_zarr(path, None, stack))
            return
        stream: IO[bytes] = stack.enter_context(path.open("rb"))
        head = stream.read(8)
        stream.seek(0)
        for magic, decompress in _COMPRESSED.items():
            if head.startswith(magic):
                stream = inflate(decompress(stream))
        yield Content(path, *_open(stream, path, options, stack))


def _open(stream: IO[bytes], path: Path, options: ReadOptions, stack: ExitStack) -> tuple[str, Any]:
    head = stream.read(1024)
    size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    if not head.strip():
        raise NoDemos("The file is empty.")
    if head.startswith(b"version https://git-lfs"):
        raise InputError("This is a Git LFS pointer, not the data. Fetch the data with `git lfs pull`.")
    if head.startswith(b"PK"):
        archive = stack.enter_context(ZipFile(stream))
        if pickled := [name for name in archive.namelist() if name.endswith("/data.pkl")]:
            return "pickle", read_torch(archive, pickled[0])
        if any(name.rpartition("/")[2] in _ZARR for name in archive.namelist()):
            from copt.demos.readers.zarr_store import read_zarr

            return "zarr", read_zarr(path, archive, stack)
        if not (arrays := Npz(archive)):
            raise InputError("This zip holds no arrays. Unpack an archive first; save a spreadsheet as CSV.")
        return "npz", arrays
    if head.startswith(b"\x93NUMPY"):
        return "pickle", np.asarray(tree) if isinstance(tree := read_npy(stream), Stored) else tree
    if b"\x89HDF" in (head[:4], head[512:516]):
        import h5py  # each container's library is imported only when needed, to keep `inspect` quick

        from copt.demos.readers.hdf5 import Group

        file = stack.enter_context(h5py.File(stream if isinstance(stream, io.BytesIO) else path, "r"))
        if head.startswith(b"MATLAB"):
            from copt.demos.readers.matlab import read_matlab_hdf5

            return "matlab", read_matlab_hdf5(file, options)
        return "hdf5", Group(file)
    if head.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        from copt.demos.readers.arrow import read_ipc, read_parquet

        return ("parquet", read_parquet(stream)) if head[:4] == b"PAR1" else ("arrow", read_ipc(stream, head))
    if size > MAX_BYTES:  # the rest are read whole
        spend(size)
    if head.startswith(b"MATLAB") and head[126:128] in (b"IM", b"MI"):
        from copt.demos.readers.matlab import read_matlab

        return "matlab", read_matlab(stream, options)
    if head.startswith(b"\x80") or _OLD_PICKLE.match(head):
        tree = unpickle(stream)
        return "pickle", read_legacy_torch(stream) if isinstance(tree, int) and tree == TORCH_MAGIC else tree
    if re.match(rb'(\xef\xbb\xbf)?\s*(\{\s*["}]|\[\s*[\[{\]])', head):
        return "json", _json(stream)
    from copt.demos.readers.delimited import read_delimited

    return "csv", read_delimited(stream, options)


def _json(stream: IO[bytes]) -> Any:
    """One document, or one a line."""
    lines = (line for line in stream if line.strip())
    head = list(islice(lines, 2))
    if len(head) == 2 and head[0].rstrip().endswith(b"}") and head[1].startswith(b"{"):
        return [json.loads(line, object_hook=_compact) for line in chain(head, lines)]
    return json.loads(b"".join(chain(head, lines)), object_hook=_compact)


def _compact(record: dict[str, Any]) -> dict[str, Any]:
    """Lists of numbers as arrays, at a fraction of the memory."""
    for key, value in record.items():
        if isinstance(value, list) and isinstance(first_leaf(value), int | float):
            with suppress(ValueError):  # ragged lists are episodes of different lengths
                if (array := np.array(value)).dtype.kind in "biuf":
                    record[key] = array
    return record
