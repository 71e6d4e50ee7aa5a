"""HDF5 files as nested mappings. Links and external storage are refused, since they can reach other files."""

from functools import cached_property
from typing import Any

import h5py
import numpy as np

from copt.demos.lazy import LazyMapping, Stored
from copt.demos.limits import spend
from copt.demos.readers.columns import natural_order
from copt.errors import InputError

_GROUP_BYTES = 2**14  # charged for each group listed, since hard links can make a small file's tree enormous


class Group(LazyMapping):
    """Members in alphabetical order, which is also the order of a Gymnasium Dict."""

    def __init__(self, file: h5py.File, path: str = "") -> None:
        self._file, self._path = file, path  # an open object takes 30 kB, and there may be several for each episode

    def _is_stored_here(self, name: str) -> bool:
        return self._file.id.links.get_info(f"{self._path}/{name}".encode()).type == h5py.h5l.TYPE_HARD

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        if not self._is_stored_here(name):
            raise InputError(f"{name!r} is a link, which could lead to another file. Store the data itself.")
        member = self._file[path := f"{self._path}/{name}"]
        return Group(self._file, path) if isinstance(member, h5py.Group) else stored(member)

    @cached_property
    def _entries(self) -> dict[str, None]:  # type: ignore[override]
        spend(_GROUP_BYTES)
        names = list(self._file[self._path or "/"])
        is_tuple = all(name.startswith("_index_") for name in names)  # Minari's spelling of a Tuple space
        return dict.fromkeys(sorted(names, key=natural_order if is_tuple else None))

    @cached_property
    def branches(self) -> set[str]:
        """The members that are groups."""
        return {name for name in filter(self._is_stored_here, self) if self._is_group(name)}

    def _is_group(self, name: str) -> bool:
        return self._file.get(f"{self._path}/{name}", getclass=True) is h5py.Group


def stored(dataset: h5py.Dataset) -> Any:
    """The dataset, to be read when its values are needed. A small table is read at once, so that it can be closed."""

    def load() -> Any:
        if dataset.external or dataset.is_virtual:
            raise InputError(f"{dataset.name!r} keeps its data in another file. Store the data itself.")
        return dataset[()]

    array = Stored(dataset.shape or (), dataset.dtype, load)
    return array if len(array.shape) > 2 or dataset.nbytes > 2**20 else np.asarray(array)
