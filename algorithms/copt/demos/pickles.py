"""Reads the data in a pickle without running it.

`pickle.Unpickler` with a restricted `find_class` is not enough. NumPy's own constructors let a pickle forge object
pointers, one memo index can claim 32 GB, and hashing a nested tuple can hang or crash the interpreter. So we follow the
opcodes here. Nothing is imported, and the only functions called are those in ALLOWED, all of them ours.
"""

import io
import pickletools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod
from typing import IO, Any

import numpy as np

from copt.demos.limits import check_depth, spend
from copt.errors import InputError

TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_BATCH = 1000  # Python adds this many items to a list at a time, so a shorter batch is the last
_OBJECT_BYTES = 32  # what one Python object is charged


@dataclass(slots=True)
class _Dtype:
    dtype: np.dtype


class _Record(dict):
    """An instance of a plain data class, as its attributes."""


class _Unbuilt:
    """An array whose contents come with a later BUILD, which replaces it here and in the memo."""

    memo_index: int


def _dtype(code: str, *_: object) -> _Dtype:
    if not isinstance(code, str) or len(code) > 12 or (dtype := np.dtype(code)).kind not in "biufOUS":
        raise InputError("The pickle holds an array that is not of numbers, text or lists. Save plain arrays.")
    return _Dtype(dtype)


def _array(data: Any, kind: _Dtype, shape: tuple[int, ...], order: str = "C", axes: Any = None) -> Any:
    if kind.dtype.kind == "O":
        if not isinstance(data, list | np.ndarray) or len(data) != prod(shape):
            raise ValueError("an object array does not match its shape")
        spend(8 * len(data))
        return np.fromiter(data, object, len(data)).reshape(shape)
    flat = np.frombuffer(_bytes(data), kind.dtype)
    flat = flat.copy() if len(data) < 256 else flat  # smaller than a view with its bytes
    if axes is not None:
        return flat.reshape(shape).transpose(axes)
    return flat if shape == flat.shape else flat.reshape(shape, order="F" if order == "F" else "C")


def _scalar(kind: _Dtype, data: bytes | str) -> Any:
    if kind.dtype.kind in "US":
        spend(len(data))
    return np.frombuffer(_bytes(data), kind.dtype).reshape(())[()] if data else ""


def _bytes(data: Any = b"", _encoding: str = "latin1") -> bytes:
    if isinstance(data, bytes):
        return data
    spend(len(data))
    return str.encode(data, "latin1")  # how protocols 0 to 2 spell bytes


def _list(items: Any = (), _maxlen: object = None) -> list:
    spend(_OBJECT_BYTES * len(items))
    return list(items)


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
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_OPCODES = {
    op.code.encode("latin1"): (_KINDS.get(op.name, op.name), op.arg and op.arg.reader) for op in pickletools.opcodes
}
_OPCODES[b"\x96"] = ("VALUE", pickletools.read_bytes8)  # BYTEARRAY8, without the copy into a bytearray
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LONG_GET = re.compile(rb"j(?=(...[\0-\x0f]))", re.DOTALL)


def unpickle(stream: IO[bytes], storage: Callable[[str, np.dtype, int], np.ndarray] | None = None) -> Any:
    """The next pickle in `stream`, as arrays, lists, tuples, dicts and scalars. `storage` serves PyTorch's files."""
    stack: list[Any] = []
    outer: list[list[Any]] = []
    memo: dict[int, Any] = {}
    kept: set[int] = set()
    count, fetched = 0, _fetched(stream)
    while True:  # the branches are in order of frequency
        if not (code := stream.read(1)):
            raise EOFError("the pickle ends early")
        kind, reader = _OPCODES[code]
        arg: Any = reader(stream) if reader else None
        if kind == "PUT":
            index, count = count if arg is None else arg, count + 1
            if index < 256 or index in fetched or code == b"p":
                memo[index] = stack[-1]
                if type(stack[-1]) is list:
                    kept.add(id(stack[-1]))
                if type(stack[-1]) is _Unbuilt:
                    stack[-1].memo_index = index
        elif kind == "GET":
            stack.append(memo[arg])
        elif kind == "VALUE":
            stack.append(arg)
        elif kind in _CONSTANTS:
            stack.append(_CONSTANTS[kind])
        elif size := _TUPLES.get(kind):
            stack[-size:] = [tuple(stack[-size:])]
        elif kind == "REDUCE":
            arguments = stack.pop()
            stack[-1] = stack[-1](*arguments[:8])
        elif kind == "MARK":
            outer.append(stack)
            stack = []
        elif kind == "TUPLE":
            items, stack = stack, outer.pop()
            stack.append(tuple(items))
        elif kind == "BUILD":
            state, target = stack.pop(), stack[-1]
            stack[-1] = _build(target, state)
            if hasattr(target, "memo_index"):
                memo[target.memo_index] = stack[-1]
        elif kind == "EMPTY_LIST":
            stack.append([])
        elif kind == "EMPTY_DICT":
            stack.append({})
        elif kind in ("APPENDS", "APPEND"):
            items, stack = (stack, outer.pop()) if kind == "APPENDS" else ([stack.pop()], stack)
            list.extend(stack[-1], items)
            is_whole = 1 < len(items) == len(stack[-1]) < _BATCH and id(stack[-1]) not in kept
            if is_whole and set(map(type, items)) == {float}:
                stack[-1] = np.array(items)  # a third of the memory
        elif kind in ("SETITEMS", "SETITEM"):
            items, stack = (stack, outer.pop()) if kind == "SETITEMS" else ([stack.pop(-2), stack.pop()], stack)
            _set_items(stack[-1], items)
        elif kind in ("LIST", "DICT"):
            items, stack = stack, outer.pop()
            stack.append(items if kind == "LIST" else _set_items({}, items))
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
            spend(_expanded_size(stack[-1], {}, 0))
            return stack[-1]
        elif kind not in ("PROTO", "FRAME"):
            raise InputError(f"The pickle uses {kind}, which is not on the allow-list. Save arrays, lists and dicts.")


def _fetched(stream: IO[bytes]) -> set[int]:
    """Every memo index that a LONG_BINGET could ask for. Keeping all entries would take 2 GB for a million steps."""
    start = stream.tell()
    found = {int.from_bytes(match[1], "little") for match in _LONG_GET.finditer(stream.read())}
    stream.seek(start)
    return found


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
    if isinstance(node, (np.ndarray, np.generic)) and not node.dtype.hasobject:
        return _OBJECT_BYTES + (node.nbytes or sum(node.shape))
    if not isinstance(node, (list, tuple, dict, np.ndarray)) or (type(node) is dict and not node):
        return _OBJECT_BYTES + (4 * len(node) if isinstance(node, (str, bytes)) else 0)
    if (size := known.get(id(node))) is None:
        check_depth(depth)
        children = node.values() if isinstance(node, dict) else node.flat if isinstance(node, np.ndarray) else node
        size = _OBJECT_BYTES + sum(_expanded_size(child, known, depth + 1) for child in children)
        if size > 512:  # a step is not worth remembering
            known[id(node)] = size
    return size
