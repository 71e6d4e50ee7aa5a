"""zarr stores of versions 2 and 3, as a folder or zipped."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing
from math import prod
from pathlib import Path, PurePosixPath
from typing import Any
from zipfile import ZipFile

import numpy as np
import zarr

from copt.demos.lazy import Stored, in_blocks
from copt.demos.limits import check_depth, spend
from copt.errors import InputError

_VERSIONS = {".zarray": 2, "zarr.json": 3}
_MOST_METADATA = 2**24
_CODECS = "blosc zstd gzip zlib lz4 bz2 lzma bytes transpose sharding_indexed delta shuffle crc32 crc32c fletcher32"
_CODECS += " adler32 quantize bitround fixedscaleoffset packbits"


def read_zarr(path: Path, archive: ZipFile | None, stack: ExitStack) -> Any:
    """Nested dicts of arrays that are read when needed. Listing them here means that no other codec is ever built."""
    store = stack.enter_context(closing(zarr.storage.ZipStore(path, mode="r"))) if archive else path
    tree: dict[str, Any] = {}
    for key in sorted(map(PurePosixPath, archive.namelist() if archive else _documents(path))):
        if key.name not in _VERSIONS:
            continue
        with archive.open(str(key)) if archive else (path / key).open("rb") as file:
            metadata = json.loads(file.read(_MOST_METADATA))
        if "shape" not in metadata:
            continue
        array = _stored(store, "/".join(key.parent.parts), _VERSIONS[key.name], metadata)
        if not key.parent.parts:
            return np.asarray(array)
        check_depth(len(key.parts))
        group = tree
        for name in key.parent.parts[:-1]:
            group = group.setdefault(name, {})
        group[key.parent.name] = array
    return tree


def _documents(root: Path) -> Iterator[str]:
    for folder, _, names in os.walk(root):
        yield from (Path(folder, name).relative_to(root).as_posix() for name in names if name in _VERSIONS)


def _dtype(name: Any) -> np.dtype:
    """Whatever is not a number counts as text, which is never read."""
    is_number = isinstance(name, str) and name.lstrip("<>|").startswith(("bool", "b1", "int", "uint", "i", "u", "f"))
    return np.dtype(name if is_number else str)


def _stored(store: Any, name: str, version: Any, metadata: dict[str, Any]) -> Stored:
    def opened() -> Any:
        _check_codecs(metadata, name)
        array = zarr.open_array(store, path=name, mode="r", zarr_format=version)
        _check_codecs(array.metadata.to_dict(), name)  # zarr may resolve an odd name to another array
        spend(prod(array.shards or array.chunks) * array.dtype.itemsize + 2**10 * array.nchunks)
        return array

    dtype = _dtype(metadata.get("data_type", metadata.get("dtype")))
    return Stored(tuple(metadata["shape"]), dtype, lambda: opened()[...], lambda axes: in_blocks(opened(), axes))


def _check_codecs(metadata: dict[str, Any], name: str) -> None:
    for codec in _codec_names([metadata.get(key) for key in ("filters", "compressor", "codecs")]):
        if codec.removeprefix("numcodecs.") not in _CODECS.split():
            raise InputError(
                f"{name!r} is stored with the codec {codec[:40]!r}, which is not on the allow-list: some codecs run "
                "code. Save it with blosc, zstd or gzip."
            )


def _codec_names(node: Any) -> Iterator[str]:
    if hasattr(node, "get_config"):
        node = node.get_config()
    if isinstance(node, dict):
        yield from (str(node[key]) for key in ("id", "name") if key in node)
        node = list(node.values())
    if isinstance(node, list | tuple):
        for member in node:
            yield from _codec_names(member)
