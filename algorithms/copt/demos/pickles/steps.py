"""Steps as the rows of one array. A step is a small array, or a dict or tuple of those and of numbers."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from copt.demos.draining import drain
from copt.demos.lazy import POSITION, Records, field_of
from copt.demos.limits import spend

ARRAYS = (np.ndarray, np.generic)
BRANCHES = (dict, tuple)
STEP_BYTES = 2**12
BATCH = 1000
"""Python adds this many items to a list or dict at a time, so a shorter batch is the last."""
_MANY_STEPS, _MOST_NODES = 8, 64


@dataclass(slots=True)
class Block:
    """On the stack, in place of the steps that are its rows."""

    rows: np.ndarray


class List(list):
    """A list in the making. While its items are steps of one form, it keeps them in `blocks` instead."""

    __slots__ = ("blocks", "whole")

    def __init__(self, items: Any = ()) -> None:
        super().__init__(items)
        self.blocks: list[np.ndarray] = []
        self.whole: Any = None

    def add(self, items: Sequence[Any], batched: bool) -> bool:
        """Whether `items` are the whole list, and a step of floats. `batched`: whether the protocol can tell."""
        is_step = batched and not self.blocks and 0 < len(items) < BATCH and type(items[0]) is float
        rows = None if self else _stacked(items, 1 if self.blocks or is_step else _MANY_STEPS)
        if rows is not None and all(_form(block) == _form(rows) for block in self.blocks[:1]):
            self.blocks.append(rows)
            return is_step
        self.extend(unblocked([*map(Block, self.blocks), *items]))
        self.blocks.clear()
        return False


def finished(item: Any) -> Any:
    """What to put in a container: by then a list is complete, and its blocks become one array."""
    if type(item) is not List:
        return item
    if item.blocks:
        item.whole = steps_of(item.blocks.pop() if len(item.blocks) == 1 else drain(item.blocks))
    return item if item.whole is None else item.whole


def unblocked(items: Sequence[Any]) -> list[Any]:
    if {Block, List}.isdisjoint(map(type, items)):
        return list(items)
    return [step for item in items for step in (steps_of(item.rows) if type(item) is Block else (finished(item),))]


def make_tuple(items: Sequence[Any]) -> Any:
    rows = _stacked(items, _MANY_STEPS)
    return tuple(unblocked(items)) if rows is None else steps_of(rows)


def steps_of(rows: np.ndarray) -> Any:
    return Records(rows) if rows.dtype.names else rows


def _members(node: Any) -> Iterable[tuple[Any, Any]]:
    """Under the names of their fields."""
    if type(node) is tuple:
        return ((f"{POSITION}{i}", value) for i, value in enumerate(node))
    return node.items() if type(node) is dict else ()


def nodes(step: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """`step` and everything in it, in the order of its pickle."""
    yield path, step
    for name, value in _members(step):
        yield from nodes(value, (*path, name))


def as_row(step: Any) -> np.ndarray | None:
    """[1, ...], structured unless `step` is an array; None if it is no step."""
    if isinstance(step, ARRAYS):
        return np.asarray(step)[None] if step.dtype.kind in "biuf" and 0 < step.nbytes <= STEP_BYTES else None
    found = list(islice(nodes(step), _MOST_NODES))
    if not 1 < len(found) < _MOST_NODES or not all(_fits(node, step) for _, node in found):
        return None
    row = np.zeros(1, _dtype(step))
    for path, node in found:
        if type(node) not in BRANCHES:
            field_of(row, path)[0] = node
    return row if row.nbytes <= STEP_BYTES else None


def _fits(node: Any, step: Any) -> bool:
    """Dicts may nest, but a tuple is flat: readers take it for an axis."""
    if type(node) is dict:
        return type(step) is dict and bool(node) and all(type(key) is str and key[:1] not in POSITION for key in node)
    return node is step or (isinstance(node, (*ARRAYS, float, int)) and as_row(np.asarray(node)) is not None)


def _dtype(node: Any) -> np.dtype:
    if fields := [(name, _dtype(value)) for name, value in _members(node)]:
        return np.dtype(fields, align=True)
    return np.dtype((np.asarray(node).dtype, np.shape(node)))


def _form(rows: np.ndarray) -> tuple[Any, ...]:
    return rows.dtype, rows.shape[1:]


def _stacked(items: Sequence[Any], fewest: int) -> np.ndarray | None:
    """One array in place of many steps of one form, which take more memory than their numbers."""
    kinds = set(map(type, items))
    if Block not in kinds and (len(items) < fewest or (fewest > 1 and not kinds.isdisjoint(BRANCHES))):
        return None
    if kinds in ({float}, {bool}):
        return np.array(items)
    blocks: list[np.ndarray] = []
    for item in items:
        rows = item.rows if type(item) is Block else as_row(finished(item))
        if rows is None or (blocks and _form(rows) != _form(blocks[0])):
            return None
        spend(0 if type(item) is Block else rows.nbytes)
        blocks.append(rows)
    return np.concatenate(blocks, dtype=blocks[0].dtype) if sum(map(len, blocks)) >= fewest else None
