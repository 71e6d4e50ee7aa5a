"""HDF5 files as nested mappings, through h5py's low-level calls, which are much faster on many small datasets."""

from functools import cached_property, lru_cache
from math import prod
from typing import Any

import numpy as np
from h5py import h5d, h5g, h5i, h5l, h5o, h5s, h5t

from copt.demos.lazy import LazyMapping
from copt.demos.limits import spend
from copt.demos.readers.columns import check_width, natural_order
from copt.errors import InputError

_GROUP_BYTES = 2**16  # charged for each group listed, since hard links can make a small file's tree enormous
_MANY_NAMES = 2**13
_memory_type = lru_cache(h5t.py_create)


class Group(LazyMapping):
    """Members in alphabetical order, which is also the order of a Gymnasium Dict. Links are never followed."""

    def __init__(self, file: h5g.GroupID, path: bytes = b"/") -> None:
        self._file, self._path = file, path
        self._groups: dict[str, Group] = {}

    def __getitem__(self, name: str) -> Any:
        if name in self._groups:
            return self._groups[name]
        path = self._path + name.encode()
        try:
            link = self._file.links.get_info(path)
        except RuntimeError:
            raise KeyError(name) from None
        if link.type != h5l.TYPE_HARD:
            raise InputError(f"{name!r} is a link, which could lead to another file. Store the data itself.")
        if isinstance(member := h5o.open(self._file, path), h5d.DatasetID):
            return _read(member, name)
        return self._groups.setdefault(name, Group(self._file, path + b"/"))

    @cached_property
    def _entries(self) -> dict[str, None]:  # type: ignore[override]
        spend(_GROUP_BYTES)
        names: list[bytes] = []
        self._file.links.iterate(names.append, obj_name=self._path)
        if self._path == b"/" or len(names) > _MANY_NAMES:
            _size_cache(self._file, len(names))
        decoded = [name.decode() for name in names]
        is_tuple = all(name.startswith("_index_") for name in decoded)  # Minari's spelling of a Tuple space
        return dict.fromkeys(sorted(decoded, key=natural_order if is_tuple else None))

    @cached_property
    def branches(self) -> set[str]:
        paths = {name: self._path + name.encode() for name in self}
        hard = (name for name in self if self._file.links.get_info(paths[name]).type == h5l.TYPE_HARD)
        return {name for name in hard if h5o.get_info(self._file, paths[name]).type == h5o.TYPE_GROUP}


def _size_cache(group: h5g.GroupID, names: int) -> None:
    """HDF5's cache of headers grows to hundreds of megabytes, but one pass needs little more than a group's names."""
    file = h5i.get_file_id(group)
    cache = file.get_mdc_config()
    cache.max_size = cache.min_size = min(max(cache.min_size, 2**21 + 64 * names), 2**27)
    cache.set_initial_size, cache.initial_size = True, cache.max_size
    file.set_mdc_config(cache)


def _read(dataset: h5d.DatasetID, name: str) -> np.ndarray:
    layout = dataset.get_create_plist()
    if layout.get_external_count() or layout.get_layout() == h5d.VIRTUAL:
        raise InputError(f"{name!r} keeps its data in another file. Store the data itself.")
    shape, dtype = dataset.shape, dataset.dtype
    if len(shape) > 3:  # before gigabytes of images are read
        check_width(prod(shape[1:]), name)
    spend(prod(size or 1 for size in shape) * dtype.itemsize)
    values = np.empty(shape, dtype)
    if values.size:
        dataset.read(h5s.ALL, h5s.ALL, values, _memory_type(dtype) if dtype.kind in "biuf" else None)
    return values
