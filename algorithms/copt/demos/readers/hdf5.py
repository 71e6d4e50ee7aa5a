"""HDF5 files as nested mappings, through h5py's low-level calls: five times faster on many small datasets."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from h5py import h5d, h5g, h5l, h5o, h5s

from copt.demos.limits import spend
from copt.demos.readers.columns import check_width, natural_order
from copt.errors import InputError

_ENTRY_BYTES = 4096  # charged for each group listed, since hard links can make a small file's tree enormous


class Group(Mapping[str, Any]):
    """Members in alphabetical order, which is also the order of a Gymnasium Dict."""

    def __init__(self, parent: h5g.GroupID, name: bytes = b"/") -> None:
        self._parent, self._name = parent, name

    def __getitem__(self, name: str) -> Any:
        group, key = h5g.open(self._parent, self._name), name.encode()
        if not group.links.exists(key):
            raise KeyError(name)
        if group.links.get_info(key).type != h5l.TYPE_HARD:
            raise InputError(f"{name!r} is a link, which could lead to another file. Store the data itself.")
        member = h5o.open(group, key)
        if not isinstance(member, h5d.DatasetID):
            return Group(self._parent, self._name + b"/" + key)
        layout = member.get_create_plist()
        if layout.get_external_count() or layout.get_layout() == h5d.VIRTUAL:
            raise InputError(f"{name!r} keeps its data in another file. Store the data itself.")
        shape, dtype = member.shape, member.dtype
        check_width(prod(shape[2:]) * (shape[1] if len(shape) > 3 else 1), name)  # before gigabytes of images are read
        spend(prod(max(size, 1) for size in shape) * dtype.itemsize)
        values = np.empty(shape, dtype)
        if values.size:
            member.read(h5s.ALL, h5s.ALL, values)
        return values

    @cached_property
    def _names(self) -> dict[str, None]:
        spend(_ENTRY_BYTES)
        names: list[bytes] = []
        group = h5g.open(self._parent, self._name)
        group.links.iterate(names.append)
        decoded = [name.decode() for name in names]
        is_tuple = all(name.startswith("_index_") for name in decoded)  # Minari's spelling of a Tuple space
        return dict.fromkeys(sorted(decoded, key=natural_order if is_tuple else None))

    @cached_property
    def branches(self) -> set[str]:
        group = h5g.open(self._parent, self._name)
        hard = (name for name in self if group.links.get_info(name.encode()).type == h5l.TYPE_HARD)
        return {name for name in hard if h5o.get_info(group, name.encode()).type == h5o.TYPE_GROUP}

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
