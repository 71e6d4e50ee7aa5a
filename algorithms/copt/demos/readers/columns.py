"""Nested data from any container, seen as named columns."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from copt.demos.lazy import LazyMapping, Stored
from copt.demos.limits import MAX_WIDTH, check_depth
from copt.errors import InputError

POSITION = "_index_"
"""Starts the name of a tuple's member, as in Minari's files."""
_MOST_MEMBERS = 32
_NO_DEFAULT = object()


class Columns(LazyMapping):
    """The leaves of dicts and lists of dicts, by their path ('obs/velocity'), each fetched when asked for.

    A list on the way becomes an axis of the column, so a list of episode dicts reads like a dict of lists of episodes.
    `given` adds or replaces columns, and the names in `order` come first.
    """

    def __init__(self, tree: Any, given: Mapping[str, Any] | None = None, order: Iterable[str] = ()) -> None:
        self._tree, self._given, self._forms = tree, given or {}, dict[str, tuple[tuple[int, ...], np.dtype]]()
        paths = {"/".join(map(str, path)): path for path in _paths(tree, ())} | {name: (name,) for name in self._given}
        self._entries = {name: paths[name] for name in order if name in paths} | paths

    @property
    def shallow(self) -> list[str]:
        """The columns whose `form` is known without reading them."""
        opaque = getattr(first_leaf(self._tree), "opaque", ())
        return [
            name for name, path in self._entries.items() if name in self._given or not path or path[0] not in opaque
        ]

    def add(self, name: str, values: Any) -> None:
        """Add a column that is not in the file."""
        self._given, self._entries = {**self._given, name: values}, {**self._entries, name: (name,)}

    def __getitem__(self, name: str) -> Any:
        try:
            return self.filled(name, _NO_DEFAULT)
        except KeyError:
            raise InputError(f"Some episodes or steps have no {name!r}.") from None

    def filled(self, name: str, default: Any) -> Any:
        """The column, with `default` for the episodes that lack it."""
        return self._given[name] if name in self._given else _pluck(self._tree, self._entries[name], default)

    def form(self, name: str) -> tuple[tuple[int, ...], np.dtype]:
        """The column's shape and type, judged by its first items."""
        if name not in self._forms:
            node, path, axes = self._given if name in self._given else self._tree, self._entries[name], []
            while path:
                if _is_branch(node, path[0]):
                    node, path = _member(node, path[0]), path[1:]
                else:
                    axes.append(len(node))
                    node = _first(node)
            leaf = first_leaf(node)
            self._forms[name] = (
                (*axes, *shape_of(node)),
                leaf.dtype if isinstance(leaf, Stored) else np.asarray(leaf).dtype,
            )
        return self._forms[name]


def is_list(node: Any) -> bool:
    """Whether the node holds Python objects along an axis."""
    return isinstance(node, (list, tuple)) or (isinstance(node, np.ndarray) and node.dtype == object and node.ndim > 0)


def _first(items: Any) -> Any:
    """The first item that is not an empty attempt."""
    return next((item for item in items if not _is_empty(item)), items[0])


def _is_empty(node: Any) -> bool:
    return not len(node) if isinstance(node, list | tuple | dict) else getattr(node, "shape", ())[:1] == (0,)


def first_leaf(node: Any) -> Any:
    """The first thing inside nested lists."""
    while is_list(node) and len(node):
        node = _first(node)
    return node


def shape_of(node: Any) -> tuple[int, ...]:
    """The shape of nested lists and arrays, judged by their first items."""
    if is_list(node):
        return (len(node), *shape_of(_first(node))) if len(node) else (0,)
    return getattr(node, "shape", ())


def is_image(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """Whether one step's array is a picture: a grid of bytes, or a grid of at least 32 by 32 numbers."""
    return len(shape) > 1 and (dtype == np.uint8 or sorted(shape)[-2] >= 32)


def natural_order(name: object) -> list[Any]:
    """A sort key that puts episode_2 before episode_10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(name)))]


def numbers(values: Any, name: str) -> np.ndarray:
    """`values` as an array of numbers, or an error that names the column."""
    try:
        array = np.asarray(values)
        if array.dtype == object:
            array = np.array(array.tolist())
    except InputError:
        raise
    except ValueError:
        raise InputError(f"The rows of {name!r} differ in length.") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name!r} must hold numbers, but holds text, gaps or objects.")
    return array


def narrowed(values: np.ndarray) -> np.ndarray:
    """Whole numbers as integers, since 1 and 1.0 are the same to a spreadsheet and to MATLAB."""
    if values.dtype.kind == "f" and (abs(values) < 2**53).all() and (values % 1 == 0).all():
        return values.astype(np.int64)
    return values


def as_clock(column: Any) -> np.ndarray | None:
    """Counts, time stamps or ISO dates as numbers; None for anything else."""
    clock = np.asarray(column).ravel()
    if clock.dtype.kind in "OU":
        import pandas as pd

        clock = (
            pd.to_datetime(clock.astype(str), format="ISO8601", errors="coerce", utc=True).tz_localize(None).to_numpy()
        )
    if clock.dtype.kind in "uMm" and (clock == clock).all():
        return clock.astype(np.int64)
    return clock if clock.dtype.kind in "if" else None


def check_width(width: int, name: str) -> None:
    """Refuse a step with too many values."""
    if width > MAX_WIDTH:
        raise InputError(
            f"{name!r} has {width:,} values a step; the limit is {MAX_WIDTH:,}. "
            "Store an image with its height and width as axes, or choose other keys with --obs."
        )


def _is_branch(node: Any, key: Any = POSITION) -> bool:
    """A mapping; or a tuple of unlike arrays, which is a `Tuple` observation and not a list of steps or episodes."""
    if type(node) is dict or isinstance(node, Mapping):
        return True
    if type(node) is not tuple or len(node) > _MOST_MEMBERS or not str(key).startswith(POSITION):
        return False
    shapes = (frozenset(item) if isinstance(item, dict) else shape_of(item) for item in node if not _is_empty(item))
    return len({(len(shape), shape[-1:]) if isinstance(shape, tuple) else shape for shape in shapes}) > 1


def _member(node: Any, key: Any) -> Any:
    return node[int(key.removeprefix(POSITION))] if type(node) is tuple else node[key]


def _paths(node: Any, path: tuple) -> Iterator[tuple]:
    check_depth(len(path))
    is_obs = bool(path) and bool(re.match(r"(next_|new_)?(obs|state)", str(path[0])))
    while is_list(node) and len(node) and not (is_obs and _is_branch(node)):
        node = _first(node)
    if type(node) is tuple and node:
        node = {f"{POSITION}{i}": member for i, member in enumerate(node)}
    if not isinstance(node, Mapping):
        yield path
        return
    branches = getattr(node, "branches", node)  # a file's reader knows which entries are groups without reading them
    for key in node:
        if key in branches:
            yield from _paths(node[key], (*path, key))
        else:
            yield (*path, key)


def _pluck(node: Any, path: tuple, default: Any) -> Any:
    if not path:
        return node
    if not _is_branch(node, path[0]):
        return [_pluck(item, path, default) for item in node]
    if default is not _NO_DEFAULT and path[0] not in node:
        return default
    return _pluck(_member(node, path[0]), path[1:], default)
