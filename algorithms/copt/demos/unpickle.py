"""Reads the data in a pickle without running it.

`pickle.Unpickler` with a restricted `find_class` is not enough. NumPy's own constructors let a pickle forge object
pointers, one memo index can claim 32 GB, and hashing a nested tuple can hang or crash the interpreter. So we follow the
opcodes here. Nothing is imported, and the only functions called are those in ALLOWED, all of them ours.
"""

import io
import pickletools
from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod
from operator import attrgetter
from typing import IO, Any, NamedTuple

import numpy as np

from copt.demos.limits import check_depth, spend
from copt.errors import InputError

TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_ARRAYS = (np.ndarray, np.generic)
_OBJECT_BYTES = 32  # what one Python object is charged
_MANY_STEPS, _STEP_BYTES = 32, 2**11
_FORM = attrgetter("shape", "dtype")


@dataclass(slots=True)
class _Dtype:
    dtype: np.dtype


class _Record(dict):
    """An instance of a plain data class, as its attributes."""


class _List(list):
    __slots__ = ("memo_index",)


class _Unbuilt:
    """An array whose contents come with a later BUILD, which replaces it here and in the memo."""

    memo_index: int


def _dtype(code: str, *_: object) -> _Dtype:
    if not isinstance(code, str) or len(code) > 12 or (dtype := np.dtype(code)).kind not in "biufOUS":
        raise InputError("The pickle holds an array that is not of numbers, text or lists. Save plain arrays.")
    return _Dtype(dtype)


def _array(data: bytes | str | list, kind: _Dtype, shape: tuple[int, ...], order: str = "C", axes: Any = None) -> Any:
    if kind.dtype.kind == "O":
        if not isinstance(data, list) or len(data) != prod(shape):
            raise ValueError("an object array does not match its shape")
        spend(8 * len(data))
        return np.fromiter(data, object, len(data)).reshape(shape)
    flat = np.frombuffer(_bytes(data), kind.dtype)
    if axes is not None:
        return flat.reshape(shape).transpose(axes)
    return flat if shape == flat.shape else flat.reshape(shape, order="F" if order == "F" else "C")


def _scalar(kind: _Dtype, data: bytes | str) -> Any:
    spend(len(data))
    return np.frombuffer(_bytes(data), kind.dtype)[0] if data else ""


def _bytes(data: Any = b"", _encoding: str = "latin1") -> bytes:
    if isinstance(data, bytes):
        return data
    spend(len(data))
    return str.encode(data, "latin1")  # how protocols 0 to 2 spell bytes


def _list(items: Any = (), _maxlen: object = None) -> list:
    spend(_OBJECT_BYTES * len(items))
    return _List(items)


def _dict(pairs: Any = ()) -> dict:
    return _set_items({}, [item for key, value in _list(pairs) for item in (key, value)])


def _set_items(target: dict, items: list) -> dict:
    keys = items[::2]
    if not all(key is None or isinstance(key, str | bytes | int | float | np.generic) for key in keys):
        raise InputError("The pickle has a dictionary key that is not text or a number.")
    dict.update(target, zip(keys, items[1::2], strict=True))
    return target


def _tensor(storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: object) -> Any:
    if storage.dtype.kind not in "biuf":
        raise ValueError("a tensor's storage does not hold numbers")
    size = storage.itemsize
    return np.ndarray(shape, storage.dtype, storage, int(offset) * size, [int(stride) * size for stride in strides])


def read_legacy_torch(stream: IO[bytes]) -> Any:
    """`torch.save` before 1.6, and tensors in plain pickles, from just after the pickled TORCH_MAGIC."""
    storages: dict[str, np.ndarray] = {}

    def storage(key: str, dtype: np.dtype, count: int) -> np.ndarray:
        if key not in storages:
            spend(count * dtype.itemsize)
            storages[key] = np.zeros(count, dtype)
        return storages[key]

    _version, _system, data, keys = (unpickle(stream, storage) for _ in range(4))
    for key in (key for key in keys if isinstance(key, str)):
        stream.read(8)  # the count, which the pickle gave already
        storages[key][:] = np.frombuffer(stream.read(storages[key].nbytes), storages[key].dtype)
    return data


def _nested_storage(data: bytes) -> Any:
    stream = io.BytesIO(data)
    spend(len(data))
    unpickle(stream)
    return read_legacy_torch(stream)


_STORAGES = {"Float": "f4", "Double": "f8", "Half": "f2", "Long": "i8", "Int": "i4", "Short": "i2", "Char": "i1"}
_STORAGES |= {"Byte": "u1", "Bool": "?"}
ALLOWED: Mapping[str, Any] = {
    "numpy.ndarray": None,  # only ever an argument of _reconstruct
    "numpy.dtype": _dtype,
    "numpy.core.multiarray._reconstruct": lambda *_: _Unbuilt(),
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _array,
    "_codecs.encode": _bytes,
    "builtins.bytes": _bytes,
    "builtins.list": _list,
    "builtins.dict": _dict,
    "builtins.object": None,
    "collections.deque": _list,
    "collections.OrderedDict": _dict,
    "collections.defaultdict": lambda *_: {},
    "copyreg._reconstructor": lambda *_: _Record(),
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch.storage._load_from_bytes": _nested_storage,
    **{f"torch.{name}Storage": np.dtype(code) for name, code in _STORAGES.items()},
    **{
        f"imitation.data.types.{name}": lambda: _Record()
        for name in ("Trajectory", "TrajectoryWithRew", "Transitions", "TransitionsWithRew", "DictObs")
    },
}
_MODULE_ALIASES = {
    "numpy._core.multiarray": "numpy.core.multiarray",
    "numpy._core.numeric": "numpy.core.numeric",
    "__builtin__": "builtins",
    "copy_reg": "copyreg",
}


def _allowed(module: str, name: str) -> Any:
    if not isinstance(module, str) or not isinstance(name, str):
        raise ValueError("a name is not text")
    if (full := f"{_MODULE_ALIASES.get(module, module)}.{name}") not in ALLOWED:
        raise InputError(
            f"The pickle asks for {full[:100]}, which is not on the allow-list: loading it could run code. "
            "Save the data as arrays, lists and dicts."
        )
    return ALLOWED[full]


_VALUES = "INT BININT BININT1 BININT2 LONG LONG1 FLOAT BINFLOAT STRING BINSTRING SHORT_BINSTRING UNICODE BINUNICODE"
_VALUES += " SHORT_BINUNICODE BINUNICODE8 BINBYTES SHORT_BINBYTES BINBYTES8 BYTEARRAY8"
_KINDS = dict.fromkeys(_VALUES.split(), "VALUE") | dict.fromkeys(["BINGET", "LONG_BINGET"], "GET")
_KINDS |= dict.fromkeys(["MEMOIZE", "BINPUT", "LONG_BINPUT"], "PUT") | {"NEWOBJ": "REDUCE"}
_OPCODES = {
    op.code.encode("latin1"): (_KINDS.get(op.name, op.name), op.arg and op.arg.reader) for op in pickletools.opcodes
}
_OPCODES[b"\x96"] = ("VALUE", pickletools.read_bytes8)  # BYTEARRAY8, without the copy into a bytearray
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


def read_alike(pickled: bytes, array: Any, data: bytes) -> np.ndarray:
    """[n, *array.shape]: the arrays at the start of `data` that are pickled as `array` was, but for their own bytes."""
    start = pickled.rfind(array.tobytes()) if array.dtype.kind in "iuf" and array.flags.c_contiguous else -1
    if start < 0 or array.nbytes < 4:  # fewer bytes could be mistaken for opcodes
        return np.empty(0)
    end, template = start + array.nbytes, np.frombuffer(pickled, np.uint8)
    rows = np.frombuffer(data, np.uint8, len(data) // len(pickled) * len(pickled)).reshape(-1, len(pickled))
    alike = (rows[:, :start] == template[:start]).all(axis=1) & (rows[:, end:] == template[end:]).all(axis=1)
    count = len(rows) if alike.all() else alike.argmin()
    return rows[:count, start:end].copy().view(array.dtype).reshape(count, *array.shape)


class _Run(NamedTuple):
    """`length` arrays of `like`'s form: in the memo from `first` on, and in the file from `position` on."""

    first: int
    stride: int
    length: int
    position: int
    spacing: int
    like: Any


class _Memo(dict[int, Any]):
    """What a pickle may refer back to.

    Many pickles hold a small array for every step. Runs of those are read in bulk, at a tenth of their opcodes' cost,
    and only their place in the file is remembered.
    """

    def __init__(self, stream: IO[bytes]) -> None:
        self.count = 0
        self._stream = stream
        self._previous = (0, 0, 0, 0)
        self._runs: list[_Run] = []
        self._reread: dict[int, Any] = {}

    def __missing__(self, index: int) -> Any:
        if index not in self._reread:  # references mostly come in order, so the next few are read along
            run = self._runs[bisect_right(self._runs, index, key=attrgetter("first")) - 1]
            row, between = divmod(index - run.first, run.stride)
            if between or not 0 <= row < run.length:
                raise KeyError(index)
            count = min(run.length - row, 32 if index - run.stride in self._reread else 1)
            here, like = self._stream.tell(), run.like
            self._stream.seek(run.position + row * run.spacing)
            data = self._stream.read((count - 1) * run.spacing + like.nbytes)
            self._stream.seek(here)
            arrays = np.ndarray((count, *like.shape), like.dtype, data, strides=(run.spacing, *like.strides))
            self._reread = dict(zip(range(index, index + count * run.stride, run.stride), arrays, strict=True))
        return self._reread[index]

    def store_array(self, index: int, stack: list[Any]) -> None:
        """Remember the array just finished. If it directly follows another, read on while the pattern repeats."""
        self[index] = stack[-1]
        stream, end = self._stream, self._stream.tell()
        start, previous_count, stack_id, height = self._previous
        stride = self.count - previous_count
        if (stack_id, height + 1) == (id(stack), len(stack)) and end - start < 2**12 and stride > 0:
            stream.seek(start)
            pickled, like = stream.read(end - start), stack[-1]
            if len(arrays := read_alike(pickled, like, stream.read(2**16))):
                position = end + pickled.rfind(like.tobytes())
                self._runs.append(_Run(index + stride, stride, len(arrays), position, end - start, like))
            stack.extend(arrays)
            self.count += stride * len(arrays)
            end = stream.seek(end + (end - start) * len(arrays))
        self._previous = (end, self.count, id(stack), len(stack))

    def stacked(self, item: Any) -> Any:
        """`item`, with a finished list of steps made one array."""
        if type(item) is not _List or (array := _stacked(item)) is item:
            return item
        if self.get(index := getattr(item, "memo_index", -1)) is item:
            self[index] = array
        return array


def _stacked(steps: Any) -> Any:
    """One array in place of many small ones of a kind, which take more memory than their numbers."""
    if len(steps) < _MANY_STEPS or not isinstance(first := steps[0], _ARRAYS) or first.dtype.kind not in "biuf":
        return steps
    if first.nbytes > _STEP_BYTES or set(map(type, steps)) != {type(first)} or len(set(map(_FORM, steps))) > 1:
        return steps
    spend(len(steps) * first.nbytes)
    return np.array(steps)


def unpickle(stream: IO[bytes], storage: Callable[[str, np.dtype, int], np.ndarray] | None = None) -> Any:
    """The next pickle in `stream`, as arrays, lists, tuples, dicts and scalars. `storage` serves PyTorch's files."""
    stack: list[Any] = []
    outer: list[list[Any]] = []
    memo = _Memo(stream)
    while True:  # the branches are in order of frequency
        if not (code := stream.read(1)):
            raise EOFError("the pickle ends early")
        kind, reader = _OPCODES[code]
        arg: Any = reader(stream) if reader else None
        if kind == "PUT":
            index, top = memo.count if arg is None else arg, stack[-1]
            memo[index], memo.count = top, memo.count + 1
            if type(top) in (_Unbuilt, _List):
                top.memo_index = index
            elif isinstance(top, _ARRAYS):
                memo.store_array(index, stack)
        elif kind == "GET":
            stack.append(memo[arg])
        elif kind == "VALUE":
            stack.append(arg)
        elif kind == "TUPLE1":
            stack[-1] = (stack[-1],)
        elif kind == "REDUCE":
            arguments = stack.pop()
            stack[-1] = stack[-1](*arguments[:8])
        elif kind == "MARK":
            outer.append(stack)
            stack = []
        elif kind in _CONSTANTS:
            stack.append(_CONSTANTS[kind])
        elif kind == "TUPLE":
            items, stack = stack, outer.pop()
            stack.append(_stacked(tuple(items)))
        elif kind == "TUPLE3":
            stack[-3:] = [tuple(stack[-3:])]
        elif kind == "BUILD":
            state, target = stack.pop(), stack[-1]
            stack[-1] = _build(target, state)
            if hasattr(target, "memo_index"):
                memo.store_array(target.memo_index, stack)
        elif kind == "TUPLE2":
            stack[-2:] = [tuple(stack[-2:])]
        elif kind == "EMPTY_LIST":
            stack[-1:] = [*map(memo.stacked, stack[-1:]), _List()]  # the list before it in the same parent is finished
        elif kind == "EMPTY_DICT":
            stack.append({})
        elif kind in ("APPENDS", "SETITEMS", "LIST", "DICT"):
            items, stack = stack, outer.pop()
            if kind in ("LIST", "DICT"):
                stack.append([] if kind == "LIST" else {})
            (list.extend if kind in ("APPENDS", "LIST") else _set_items)(stack[-1], list(map(memo.stacked, items)))
        elif kind == "APPEND":
            list.append(stack[-2], stack.pop())
        elif kind == "SETITEM":
            _set_items(stack[-3], [stack.pop(-2), stack.pop()])
        elif kind == "STACK_GLOBAL":
            stack[-2:] = [_allowed(*stack[-2:])]
        elif kind == "GLOBAL":
            stack.append(_allowed(*arg.split(" ", 1)))
        elif kind == "BINPERSID" and storage:
            _, dtype, key, _, count, *_ = stack[-1]
            if not isinstance(dtype, np.dtype) or not isinstance(key, str):
                raise ValueError("a tensor's storage is not described")
            stack[-1] = storage(key, dtype, int(count))
        elif kind == "STOP":
            del memo
            spend(_expanded_size(stack[-1], {}, 0))
            return stack[-1]
        elif kind not in ("PROTO", "FRAME"):
            raise InputError(f"The pickle uses {kind}, which is not on the allow-list. Save arrays, lists and dicts.")


def _build(target: Any, state: Any) -> Any:
    if type(target) is _Unbuilt:
        shape, kind, fortran, data = state[-4:]
        return _array(data, kind, shape, "F" if fortran else "C")
    if type(target) is _Dtype:
        target.dtype = target.dtype.newbyteorder(">" if state[1] == ">" else "<")
    elif type(target) is _Record:
        spend(_OBJECT_BYTES * len(state))
        target.update(dict.items(state))
    elif type(target) is not dict:  # an OrderedDict's attributes are not data
        raise ValueError("BUILD on plain data")
    return target


def _expanded_size(node: Any, known: dict[int, int], depth: int) -> int:
    """Bytes once every shared reference is copied out: a few hundred bytes of pickle can describe terabytes."""
    if isinstance(node, _ARRAYS) and not node.dtype.hasobject:
        return _OBJECT_BYTES + (node.nbytes or sum(node.shape))
    if not isinstance(node, (list, tuple, dict, np.ndarray)):
        return _OBJECT_BYTES + (4 * len(node) if isinstance(node, (str, bytes)) else 0)
    if id(node) not in known:
        check_depth(depth)
        children = node.values() if isinstance(node, dict) else node.flat if isinstance(node, np.ndarray) else node
        known[id(node)] = _OBJECT_BYTES + sum(_expanded_size(child, known, depth + 1) for child in children)
    return known[id(node)]
