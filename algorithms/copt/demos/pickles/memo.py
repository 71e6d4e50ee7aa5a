"""What a pickle may refer back to, and the runs of steps that are read past it in bulk."""

import re
from bisect import bisect_right
from collections import Counter
from operator import attrgetter
from typing import IO, Any, NamedTuple

import numpy as np

from copt.demos.lazy import field_of
from copt.demos.pickles.patterns import LONGEST, Pattern, counting, matched
from copt.demos.pickles.steps import ARRAYS, Block, finished, nodes, steps_of

_WINDOW = 2**16
_LONG_GETS = re.compile(rb"(?:j....)*", re.DOTALL)


class _Known(NamedTuple):
    """A pattern, and the memo entries of the step that it was learned from."""

    pattern: Pattern
    entries: list[Any]
    paths: list[tuple[str, ...] | None]
    """For each entry that is the step or a value in it."""


class _Run(NamedTuple):
    """`length` repeats: in the memo from `first` on, and in the file from `position` on."""

    first: int
    length: int
    position: int
    known: _Known


class Memo(dict[int, Any]):
    """Of the steps read in bulk, only their place in the file is remembered."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.count = 0
        self._stream = stream
        self._runs: list[_Run] = []
        self._known: dict[Any, _Known] = {}
        self._previous: dict[Any, tuple[int, int, int]] = {}
        self._misses: Counter[Any] = Counter()

    def read_on(self, stack: list[Any]) -> None:
        """After a step is finished: push the steps that follow it, while they are pickled alike."""
        step = stack[-1]
        form: Any = (step.dtype, step.shape) if isinstance(step, ARRAYS) else (type(step), len(step))
        if isinstance(step, dict):
            form += (next(iter(step), None),)
        self._misses[form] += 1
        is_due = self._misses[form].bit_count() <= 2  # try ever less often where it does not pay
        if is_due and (self._read_run(form, stack) or (self._learn(form, stack) and self._read_run(form, stack))):
            self._misses[form] = 0
        self._previous[form] = (self._stream.tell(), self.count, len(stack))

    def _learn(self, form: Any, stack: list[Any]) -> bool:
        """From the opcodes since the step before, if this one directly follows it."""
        start, first, height = self._previous.get(form, (0, 0, -1))
        size, stride = self._stream.tell() - start, self.count - first
        if len(stack) != height + 1 or not 0 < stride < size <= LONGEST:
            return False
        self._stream.seek(start)
        pattern = Pattern.of(self._stream.read(size), stack[-1])
        if pattern is None or len(pattern.indices) not in (0, stride):
            return False
        entries = [finished(self.get(index)) for index in range(first, self.count)]
        paths = {id(node): path for path, node in nodes(stack[-1])}
        self._known[form] = _Known(pattern, entries, [paths.get(id(entry)) for entry in entries])
        return True

    def _read_run(self, form: Any, stack: list[Any]) -> bool:
        if (known := self._known.get(form)) is None:
            return False
        position, data = self._stream.tell(), self._stream.read(_WINDOW)
        if count := known.pattern.count(data, self.count):
            self._runs.append(_Run(self.count, count, position, known))
            self.count += count * len(known.entries)
            _push(stack, known.pattern.rows(data, count))
        self._stream.seek(position + count * known.pattern.size)
        return count > 0

    def recall(self, index: int, stack: list[Any]) -> None:
        """Push an entry of a run, and with it those of the next steps if the pickle goes on to ask for them."""
        run = self._runs[bisect_right(self._runs, index, key=attrgetter("first")) - 1]
        pattern, entries, paths = run.known
        row, entry = divmod(index - run.first, stride := len(entries))
        path = paths[entry]
        if not 0 <= row < run.length or (path is None and isinstance(entries[entry], bytes | tuple)):
            raise KeyError(index)
        if path is None:  # such as the step's dtype, which is the same in every repeat
            return stack.append(entries[entry])
        here, data = self._stream.tell(), self._stream.read(5 * (run.length - row - 1))
        asked = np.frombuffer(data[: matched(_LONG_GETS, data)], "u1,<u4")["f1"]
        count = 1 + counting(asked, index + stride, stride)
        self._stream.seek(run.position + row * pattern.size)
        _push(stack, field_of(pattern.rows(self._stream.read(count * pattern.size), count), path))
        self._stream.seek(here + 5 * (count - 1))


def _push(stack: list[Any], rows: np.ndarray) -> None:
    stack.extend([Block(rows)] if len(rows) > 2 else steps_of(rows))  # two could be a key and its value
