"""The base of the containers whose entries are read only when asked for."""

from collections.abc import Iterator, Mapping
from typing import Any


class LazyMapping(Mapping[str, Any]):
    """Lists and tests its names without reading anything. A subclass sets `_entries` and defines `__getitem__`."""

    _entries: Mapping[str, Any]
    """Each name, with whatever the subclass needs to find it."""

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
