"""Nested data from any container, seen as named columns."""

import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from copt.demos.lazy import LazyMapping
from copt.demos.limits import MAX_WIDTH, check_depth
from copt.errors import InputError


class Columns(LazyMapping):
    """The leaves of dicts and lists of dicts, by their path ('obs/velocity'), each fetched when asked for.

    A list on the way becomes an axis of the column, so a list of episode dicts reads like a dict of lists of episodes.
    """

    def __init__(self, tree: Any) -> None:
        self.tree = tree
        self._entries = {"/".join(map(str, path)): path for path in _paths(tree, ())}

    def __getitem__(self, name: str) -> Any:
        try:
            return _pluck(self.tree, self._entries[name])
        except KeyError:
            raise InputError(f"Some episodes or steps have no {name!r}.") from None


def overlay(*layers: Any) -> Mapping[str, Any]:
    """Each column from the first layer that has it, without reading the others."""
    return ChainMap(*layers)


def is_list(node: Any) -> bool:
    return isinstance(node, (list, tuple)) or (isinstance(node, np.ndarray) and node.dtype == object and node.ndim > 0)


def first_leaf(node: Any) -> Any:
    while is_list(node) and len(node):
        node = node[0]
    return node


def shape_of(node: Any) -> tuple[int, ...]:
    """The shape of nested lists and arrays, judged by their first items."""
    if is_list(node):
        return (len(node), *shape_of(node[0])) if len(node) else (0,)
    return getattr(node, "shape", ())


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


def check_width(width: int, name: str) -> None:
    if width > MAX_WIDTH:
        raise InputError(
            f"{name!r} has {width:,} values a step; the limit is {MAX_WIDTH:,}. "
            "copt learns from states, not images: choose other keys with --obs."
        )


def _paths(node: Any, path: tuple) -> Iterator[tuple]:
    check_depth(len(path))
    node = first_leaf(node)
    if not isinstance(node, Mapping):
        yield path
        return
    branches = getattr(node, "branches", node)  # a file's reader knows which entries are groups without reading them
    for key in node:
        if key in branches:
            yield from _paths(node[key], (*path, key))
        else:
            yield (*path, key)


def _pluck(node: Any, path: tuple) -> Any:
    if not path:
        return node
    if type(node) is dict or isinstance(node, Mapping):
        return _pluck(node[path[0]], path[1:])
    return [_pluck(item, path) for item in node]
