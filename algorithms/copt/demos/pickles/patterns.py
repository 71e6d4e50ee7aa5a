"""Learns how one step is pickled, and reads its repeats in bulk.

Following the opcodes one by one would take a minute and gigabytes for a million steps.
"""

import pickletools
import re
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from copt.demos.lazy import field_of
from copt.demos.limits import spend
from copt.demos.pickles.steps import BRANCHES, STEP_BYTES, as_row, nodes

LONGEST = 2 * STEP_BYTES
_RAW = ("BINBYTES", "SHORT_BINBYTES", "BYTEARRAY8", "BINSTRING", "SHORT_BINSTRING")
_NUMBERS = {"BINFLOAT": ">f8", "BININT1": "u1", "BININT2": "<u2", "BININT": "<i4"}
_TRUE, _EITHER = 0x88, rb"[\x88\x89]"


class _Gap(NamedTuple):
    """Bytes that may differ from step to step."""

    start: int
    size: int
    kind: str
    """"raw", "flag" or the dtype of a number."""


class _Leaf(NamedTuple):
    """Where the values of one array or number lie in a step's opcodes."""

    path: tuple[str, ...]
    start: int
    like: np.ndarray
    is_flag: bool


@dataclass(frozen=True)
class Pattern:
    """The opcodes of one step, with its numbers and its memo indices left open."""

    size: int
    repeats: re.Pattern[bytes]
    indices: list[int]
    """Where memo indices stand. Before protocol 4 they are written out."""
    leaves: list[_Leaf]
    row: np.ndarray

    @classmethod
    def of(cls, pickled: bytes, step: Any) -> "Pattern | None":
        """None unless `pickled` is short, makes `step` and nothing else, and holds its numbers as they are."""
        if len(pickled) > LONGEST or (row := as_row(step)) is None:
            return None
        ops: list[Any] = list(pickletools.genops(pickled + b"."))
        if not (gaps := _gaps(ops)) or (leaves := _leaves(pickled, step, gaps)) is None:
            return None
        indices = [at + 1 for op, _, at in ops if op.name == "LONG_BINPUT"]
        text, done = b"", 0
        for start, size, kind in sorted([*gaps, *(_Gap(at, 4, "<u4") for at in indices)]):
            text += re.escape(pickled[done:start]) + (_EITHER if kind == "flag" else b".{%d}" % size)
            done = start + size
        repeats = re.compile(b"(?:%s)*" % (text + re.escape(pickled[done:])), re.DOTALL)
        return cls(len(pickled), repeats, indices, leaves, row)

    def count(self, data: bytes, index: int = 0) -> int:
        """How many steps `data` starts with, whose memo indices count up from `index`."""
        count = matched(self.repeats, data) // self.size
        if not count or not self.indices:
            return count
        found = np.stack([np.ndarray(count, "<u4", data, at, (self.size,)) for at in self.indices], axis=1)
        return counting(found.ravel(), index, 1) // len(self.indices)

    def rows(self, data: bytes, count: int) -> np.ndarray:
        spend(count * self.row.nbytes)
        rows = self.row.repeat(count, axis=0)
        for path, start, like, is_flag in self.leaves:
            found = np.ndarray((count, *like.shape), like.dtype, data, start, (self.size, *like.strides))
            field_of(rows, path)[...] = found == _TRUE if is_flag else found
        return rows


def matched(repeats: re.Pattern[bytes], data: bytes) -> int:
    return match.end() if (match := repeats.match(data)) else 0


def counting(values: np.ndarray, first: int, stride: int) -> int:
    """How many of the first `values` are first, first + stride and so on."""
    return int(np.append(values == first + stride * np.arange(len(values)), False).argmin())


def _gaps(ops: list[Any]) -> list[_Gap] | None:
    """The values in the one item that `ops` push. None if they do more: between the arrays of [(a,), (b,)] is a tuple.

    Follows the opcodes on a stack whose items are lists of gaps.
    """
    stacks: list[list[list[_Gap]]] = [[]]
    for (op, arg, at), (_, _, end) in pairwise(ops):
        taken, marked = op.stack_before, []
        if pickletools.markobject in taken:
            taken, marked = taken[: taken.index(pickletools.markobject)], stacks.pop()
        if not stacks or len(stacks[-1]) < len(taken):
            return None
        gaps = [gap for item in [*reversed([stacks[-1].pop() for _ in taken]), *marked] for gap in item]
        if op.name in ("REDUCE", "BUILD"):  # an array's shape and order are fixed
            gaps = [gap for gap in gaps if gap.kind == "raw"]
        elif op.name in _RAW and len(arg) > 1:  # Python shares single bytes, so they stay fixed too
            gaps = [_Gap(end - len(arg), len(arg), "raw")]
        elif op.name in _NUMBERS:
            gaps = [_Gap(at + 1, end - at - 1, _NUMBERS[op.name])]
        elif op.name in ("NEWTRUE", "NEWFALSE"):
            gaps = [_Gap(at, 1, "flag")]
        if op.name == "MARK":
            stacks.append([])
        elif op.stack_after:
            stacks[-1].append(gaps)
    return stacks[0][0] if len(stacks) == 1 and len(stacks[0]) == 1 else None


def _leaves(pickled: bytes, step: Any, gaps: list[_Gap]) -> list[_Leaf] | None:
    """Pair the values in `step` with the gaps, in order. None unless each explains the other."""
    leaves, left = [], iter(gaps)
    for path, node in nodes(step):
        if type(node) in BRANCHES or getattr(node, "nbytes", None) == 1:
            continue
        value, (start, size, kind) = np.asarray(node), next(left, _Gap(0, 0, "raw"))
        if kind == "raw":
            if pickled[start : start + size] != value.tobytes() or not value.flags.c_contiguous:
                return None
            like = value
        else:  # one number, or a list of floats with an opcode before each
            rest = [_Gap(start + 9 * i, 8, ">f8") for i in range(1, value.size)]
            if value.ndim > (kind == ">f8") or list(islice(left, len(rest))) != rest:
                return None
            like = np.ndarray(value.shape, "u1" if kind == "flag" else kind, pickled, start, (9,) * value.ndim)
        leaves.append(_Leaf(path, start, like, kind == "flag"))
    return None if next(left, None) else leaves
