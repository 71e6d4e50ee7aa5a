"""Pickles that hold a small array, or a list of floats, for every step.

Following their opcodes one by one would take a minute and gigabytes for a million steps. But the steps of a list are
pickled alike, so each `Pattern` is learned once and its repeats are read in bulk, as a `Block` of rows.
"""

import pickletools
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from typing import IO, Any, NamedTuple

import numpy as np

from copt.demos.draining import drain
from copt.demos.limits import spend

ARRAYS = (np.ndarray, np.generic)
_MANY_STEPS, _STEP_BYTES, _WINDOW = 8, 2**11, 2**16
_BATCH = 1000  # Python appends this many items to a list at a time
_RAW = ("BINBYTES", "SHORT_BINBYTES", "BYTEARRAY8", "BINSTRING", "SHORT_BINSTRING")
_LONG_GETS = re.compile(rb"(?:j....)*", re.DOTALL)


@dataclass(frozen=True)
class Pattern:
    """The opcodes of one step, with its numbers and its memo indices left open."""

    size: int
    repeats: re.Pattern[bytes]
    indices: list[int]
    """Where memo indices stand. Before protocol 4 they are written out."""
    start: int
    like: np.ndarray
    """The step's numbers as they lie in the pickle, from `start` on."""

    @classmethod
    def of(cls, pickled: bytes, step: Any) -> "Pattern | None":
        """None unless `pickled` is short, and the numbers of `step` stand in it as they are."""
        if len(pickled) > 2 * _STEP_BYTES or step.dtype.kind not in "biuf" or not step.flags.c_contiguous:
            return None
        if step.nbytes < 2:  # Python shares single bytes, so later steps would refer to this one's
            return None
        parsed: list[Any] = list(pickletools.genops(pickled + b"."))
        if not _push_one_item(op for op, _, _ in parsed[:-1]):
            return None
        ops = [(op.name, arg, at, end) for (op, arg, at), (*_, end) in pairwise(parsed)]
        floats = [at + 1 for name, _, at, _ in ops if name == "BINFLOAT"]
        raw = [end - step.nbytes for name, arg, _, end in ops if name in _RAW and len(arg) == step.nbytes]
        if floats and step.shape == (len(floats),) and floats[-1] - floats[0] == 9 * (len(floats) - 1):
            gaps, like = dict.fromkeys(floats, 8), np.ndarray(step.shape, ">f8", pickled, floats[0], (9,))
        elif raw and pickled.startswith(step.tobytes(), raw[-1]):
            gaps, like = {raw[-1]: step.nbytes}, np.ndarray(step.shape, step.dtype, pickled, raw[-1])
        else:
            return None
        start, indices = min(gaps), [at + 1 for name, _, at, _ in ops if name == "LONG_BINPUT"]
        text, done = b"", 0
        for at, size in sorted((gaps | dict.fromkeys(indices, 4)).items()):
            text, done = text + re.escape(pickled[done:at]) + b".{%d}" % size, at + size
        repeats = re.compile(b"(?:%s)*" % (text + re.escape(pickled[done:])), re.DOTALL)
        return cls(len(pickled), repeats, indices, start, like)

    def count(self, data: bytes, index: int = 0) -> int:
        """How many steps `data` starts with, whose memo indices count up from `index`."""
        count = _matched(self.repeats, data) // self.size
        if not count or not self.indices:
            return count
        found = np.stack([np.ndarray(count, "<u4", data, at, (self.size,)) for at in self.indices], axis=1)
        return _counting(found.ravel(), index, 1) // len(self.indices)

    def rows(self, data: bytes, count: int) -> np.ndarray:
        like = self.like
        found = np.ndarray((count, *like.shape), like.dtype, data, self.start, (self.size, *like.strides))
        spend(found.nbytes)
        return found.astype(like.dtype.newbyteorder("="), order="C")


def _push_one_item(ops: Iterable[pickletools.OpcodeInfo]) -> bool:
    """And touch nothing beneath it. Between the arrays of [{'x': a}, {'x': b}], a dict is also filled."""
    heights = [0]  # above the start, and above each open mark
    for op in ops:
        taken = op.stack_before
        if pickletools.markobject in taken:
            taken = taken[: taken.index(pickletools.markobject)]
            heights.pop()
        if not heights or heights[-1] < len(taken):
            return False
        if op.name == "MARK":
            heights.append(0)
        else:
            heights[-1] += len(op.stack_after) - len(taken)
    return heights == [1]


def _matched(repeats: re.Pattern[bytes], data: bytes) -> int:
    return match.end() if (match := repeats.match(data)) else 0


def _counting(values: np.ndarray, first: int, stride: int) -> int:
    """How many of the first `values` are first, first + stride and so on."""
    return int(np.append(values == first + stride * np.arange(len(values)), False).argmin())


@dataclass(slots=True)
class Block:
    """On the stack, in place of the steps that are its rows."""

    rows: np.ndarray


class List(list):
    """A list in the making. While its items are steps of one form, it keeps them in `blocks` instead."""

    __slots__ = ("array", "blocks", "memo_index")

    def __init__(self, items: Any = ()) -> None:
        super().__init__(items)
        self.blocks: list[np.ndarray] = []
        self.array: np.ndarray | None = None
        self.memo_index = -1

    def add(self, items: Sequence[Any], batched: bool) -> bool:
        """Whether `items` are the whole list, and a step of floats. `batched`: whether the protocol can tell."""
        is_step = batched and not self.blocks and 0 < len(items) < _BATCH and type(items[0]) is float
        rows = None if self else _as_rows(items, 1 if self.blocks or is_step else _MANY_STEPS)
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
        item.array = item.blocks.pop() if len(item.blocks) == 1 else drain(item.blocks)
    return item if item.array is None else item.array


def unblocked(items: Sequence[Any]) -> list[Any]:
    return [step for item in items for step in (item.rows if type(item) is Block else (finished(item),))]


def make_tuple(items: Sequence[Any]) -> Any:
    rows = _as_rows(items, _MANY_STEPS)
    return tuple(unblocked(items)) if rows is None else rows


def _form(rows: np.ndarray) -> tuple[Any, ...]:
    return rows.dtype, rows.shape[1:]


def _as_rows(items: Sequence[Any], fewest: int) -> np.ndarray | None:
    """One array in place of many small steps of one form, which take more memory than their numbers."""
    kinds = set(map(type, items))
    if len(items) < fewest and Block not in kinds:
        return None
    if kinds in ({float}, {bool}):
        return np.array(items)
    if not all(kind is Block or issubclass(kind, ARRAYS) for kind in kinds):
        return None
    blocks = [item.rows if type(item) is Block else item[None] for item in items]
    first = blocks[0]
    if first.dtype.kind not in "biuf" or first[0].nbytes > _STEP_BYTES or len(set(map(_form, blocks))) > 1:
        return None
    if sum(map(len, blocks)) < fewest:
        return None
    spend(sum(item.nbytes for item in items if type(item) is not Block))
    return np.concatenate(blocks)


class _Known(NamedTuple):
    """A pattern, and the memo entries of the step that it was learned from: `stride` of them, from `first` on."""

    pattern: Pattern
    first: int
    stride: int
    own: int
    """Which of them is the step itself."""


class _Run(NamedTuple):
    """`length` repeats: in the memo from `first` on, and in the file from `position` on."""

    first: int
    length: int
    position: int
    known: _Known


class Memo(dict[int, Any]):
    """What a pickle may refer back to. Of the steps read in bulk, only their place in the file is remembered."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.count = 0
        self._stream = stream
        self._previous = (0, 0, 0)
        self._runs: list[_Run] = []
        self._known: dict[Any, _Known] = {}
        self._misses: Counter[Any] = Counter()

    def store_step(self, index: int, stack: list[Any]) -> None:
        """Remember the array just finished, and read on while its pattern repeats."""
        self[index] = step = stack[-1]
        form = step.dtype, step.shape
        if step.nbytes > _STEP_BYTES:
            return
        self._misses[form] += 1
        is_due = self._misses[form].bit_count() <= 2  # try ever less often where it does not pay
        if is_due and (
            self._read_run(form, stack) or (self._learn(form, index, stack) and self._read_run(form, stack))
        ):
            self._misses[form] = 0
        self._previous = (self._stream.tell(), self.count, len(stack))

    def _learn(self, form: Any, index: int, stack: list[Any]) -> bool:
        """From the opcodes since the step before, if this one directly follows it."""
        start, first, height = self._previous
        size = self._stream.tell() - start
        if len(stack) != height + 1 or index < first:
            return False
        self._stream.seek(start)
        pattern, stride = Pattern.of(self._stream.read(size), stack[-1]), self.count - first
        if pattern is None or stride <= 0 or len(pattern.indices) not in (0, stride):
            return False
        self._known[form] = _Known(pattern, first, stride, index - first)
        return True

    def _read_run(self, form: Any, stack: list[Any]) -> bool:
        if (known := self._known.get(form)) is None:
            return False
        position, data = self._stream.tell(), self._stream.read(_WINDOW)
        if count := known.pattern.count(data, self.count):
            self._runs.append(_Run(self.count, count, position, known))
            self.count += count * known.stride
            _push(stack, known.pattern.rows(data, count))
        self._stream.seek(position + count * known.pattern.size)
        return count > 0

    def recall(self, index: int, stack: list[Any]) -> None:
        """Push an entry. If it is a step of a run, so are the next ones that the pickle goes on to ask for."""
        if index in self:
            return stack.append(self[index])
        run = self._runs[bisect_right(self._runs, index, key=attrgetter("first")) - 1]
        pattern, first, stride, own = run.known
        row, entry = divmod(index - run.first, stride)
        if not 0 <= row < run.length:
            raise KeyError(index)
        if entry != own:  # such as the step's dtype, which is the same in every repeat
            if isinstance(shared := self[first + entry], bytes | tuple):
                raise KeyError(index)
            return stack.append(shared)
        here, data = self._stream.tell(), self._stream.read(5 * (run.length - row - 1))
        asked = np.frombuffer(data[: _matched(_LONG_GETS, data)], "u1,<u4")["f1"]
        count = 1 + _counting(asked, index + stride, stride)
        self._stream.seek(run.position + row * pattern.size)
        _push(stack, pattern.rows(self._stream.read(count * pattern.size), count))
        self._stream.seek(here + 5 * (count - 1))


def _push(stack: list[Any], rows: np.ndarray) -> None:
    stack.extend([Block(rows)] if len(rows) > 2 else rows)  # two could be a key and its value
