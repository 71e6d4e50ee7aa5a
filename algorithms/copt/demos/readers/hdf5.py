"""HDF5 files as nested mappings. Links and external storage are refused, since they can reach other files."""

from functools import cached_property
from typing import Any

import h5py
import numpy as np

from copt.demos.lazy import LazyMapping, Stored, in_blocks
from copt.demos.limits import spend
from copt.demos.readers.columns import POSITION, natural_order
from copt.demos.readers.roles import NAMES
from copt.errors import InputError

_HARD = h5py.h5l.TYPE_HARD
_GROUP_BYTES = 2**14  # charged for each group listed, since hard links can make a small file's tree enormous


class Group(LazyMapping):
    """Members in alphabetical order, which is also the order of a Gymnasium Dict."""

    opaque = ()

    def __init__(self, file: h5py.File, path: str = "") -> None:
        self._file, self._path = file, path  # an open object takes 30 kB, and there may be several for each episode
        self._groups: dict[str, Group] = {}

    def __getitem__(self, name: str) -> Any:
        if (attribute := self._entries[name]) is not None:
            return attribute
        if name not in self.stored_here:
            raise InputError(f"{name!r} is a link, which could lead to another file. Store the data itself.")
        if name not in self._groups:
            if not isinstance(member := self._file[path := f"{self._path}/{name}"], h5py.Group):
                return stored(member)
            self._groups[name] = Group(self._file, path)
        return self._groups[name]

    @cached_property
    def _entries(self) -> dict[str, Any]:  # type: ignore[override]
        """None for each member; and the attribute that marks an attempt's success, with its value."""
        spend(_GROUP_BYTES)
        group = self._file[self._path or "/"]
        is_tuple = all(name.startswith(POSITION) for name in group)
        marks = {name: _truth(group.attrs[name]) for name in group.attrs if name in NAMES["success"].split()}
        return marks | dict.fromkeys(sorted(group, key=natural_order if is_tuple else None))

    @cached_property
    def stored_here(self) -> dict[str, None]:
        """The members that are not links, as keys."""
        links, members = self._file.id.links, [name for name, attribute in self._entries.items() if attribute is None]
        return {name: None for name in members if links.get_info(f"{self._path}/{name}".encode()).type == _HARD}

    @cached_property
    def branches(self) -> set[str]:
        """The members that are groups."""
        return {
            name for name in self.stored_here if self._file.get(f"{self._path}/{name}", getclass=True) is h5py.Group
        }


def _truth(value: Any) -> bool:
    text = value.decode() if isinstance(value, bytes) else value
    return text.lower() not in ("false", "0", "no") if isinstance(text, str) else bool(np.any(value))


def stored(dataset: h5py.Dataset) -> Any:
    """The dataset, to be read when its values are needed. A small table is read at once, so that it can be closed."""

    def checked() -> h5py.Dataset:
        if dataset.external or dataset.is_virtual:
            raise InputError(f"{dataset.name!r} keeps its data in another file. Store the data itself.")
        return dataset

    is_text = h5py.check_vlen_dtype(dataset.dtype) in (str, bytes, np.uint8)  # or encoded images
    dtype = np.dtype(bytes) if is_text else dataset.dtype
    array = Stored(dataset.shape or (), dtype, lambda: checked()[()], lambda axes: in_blocks(checked(), axes))
    return array if is_text or len(array.shape) > 2 or dataset.nbytes > 2**20 else np.asarray(array)
