"""MATLAB files: structs become dicts, cells and struct arrays lists, and matrices get a row for each step."""

import zlib
from typing import IO, Any

import h5py
import numpy as np
from scipy.io import loadmat

from copt.demos.lazy import Stored
from copt.demos.limits import check_depth, spend
from copt.demos.options import ReadOptions
from copt.demos.readers.columns import Columns, first_leaf, is_list, narrowed
from copt.demos.readers.hdf5 import Group, stored
from copt.demos.readers.roles import assign_roles
from copt.demos.rows import MissingColumns
from copt.errors import InputError

_COMPRESSED = 15
_FEW = 10
_OBJECTS = "MATLAB's tables and other objects cannot be read. Save table2struct(T, 'ToScalar', true), or plain arrays."


def read_matlab(stream: IO[bytes], options: ReadOptions) -> Any:
    """Versions 5 to 7."""
    _spend_on_compressed(stream)
    variables = loadmat(stream, simplify_cells=True)
    arrays = {name: value for name, value in variables.items() if not name.startswith("__") and name != "None"}
    if "None" in variables and not arrays:
        raise InputError(_OBJECTS)
    return _oriented(arrays, options)


def read_matlab_hdf5(file: h5py.File, options: ReadOptions) -> Any:
    """Version 7.3."""
    tree = _from_hdf5(file, 0)
    if "#subsystem#" in file and all(isinstance(value, str) for value in tree.values()):
        raise InputError(_OBJECTS)
    return _oriented(tree, options)


def _spend_on_compressed(stream: IO[bytes]) -> None:
    order: Any = "little" if stream.read(128).endswith(b"IM") else "big"
    while len(tag := stream.read(8)) == 8:
        data, inflater = stream.read(int.from_bytes(tag[4:], order)), zlib.decompressobj()
        for start in range(0, len(data) if int.from_bytes(tag[:4], order) == _COMPRESSED else 0, 2**14):
            spend(len(inflater.decompress(data[start : start + 2**14])))
    stream.seek(0)


def _from_hdf5(node: h5py.Group | h5py.Dataset, depth: int) -> Any:
    """What `loadmat` gives for older files. MATLAB stores the axes in reverse, and cells as references."""
    check_depth(depth)
    spend(2**10)
    if isinstance(node, h5py.Group):
        names = [name for name in Group(node.file, node.name.rstrip("/")).stored_here if not name.startswith("#")]
        fields = {name: _from_hdf5(node[name], depth + 1) for name in names}
        if fields and all(isinstance(fields[name], list) and "MATLAB_class" not in node[name].attrs for name in names):
            return [dict(zip(names, values, strict=True)) for values in zip(*fields.values(), strict=True)]
        return fields
    if node.attrs.get("MATLAB_empty"):
        return np.empty(0)
    if node.attrs.get("MATLAB_class") == b"char" or "MATLAB_object_decode" in node.attrs:
        return ""
    array = stored(node)
    if h5py.check_ref_dtype(node.dtype):
        return [_from_hdf5(node.file[reference], depth + 1) for reference in np.asarray(array).flat]
    if node.ndim > 3:
        return Stored(node.shape[::-1], node.dtype, lambda: np.asarray(array).T)
    return np.asarray(array).T.squeeze()


def _oriented(node: Any, options: ReadOptions) -> Any:
    """MATLAB's users keep a step in a row or in a column. Move the axis of a step's values last."""
    if is_list(node):
        return [_oriented(item, options) for item in node]
    if not isinstance(node, dict):
        return node
    try:
        roles = assign_roles(columns := Columns(node), options)
    except MissingColumns:
        return {name: _oriented(value, options) for name, value in node.items()}
    obs, action = (
        [np.shape(first_leaf(columns[name])) for name in roles.get(role, roles["obs"])] for role in ("obs", "action")
    )
    shapes = [max((shape for shape in side if len(shape) < 4), key=len, default=()) for side in (obs, action)]
    wide, other = sorted(shapes, key=len, reverse=True)
    return _moved(node, _value_axis(wide, other), len(wide))


def _value_axis(wide: tuple[int, ...], other: tuple[int, ...]) -> int:
    """The axis without which observations and actions have one shape, but for a final observation."""

    def fits(axis: int) -> bool:
        rest, others = np.delete(wide, axis), np.delete(other, axis) if len(other) == len(wide) else np.array(other)
        return len(rest) == len(others) and bool((abs(rest - others) <= 1).all())

    axes = [axis for axis in range(len(wide)) if fits(axis)]
    if len(wide) == 2:  # a few steps are likelier to be a few values
        return min([axis for axis in axes if wide[1 - axis] >= _FEW] or (1, 0), key=wide.__getitem__)
    differing = [axis for axis in axes if len(other) == len(wide) and other[axis] != wide[axis] < max(wide)]
    return max(differing or axes, default=len(wide) - 1)


def _moved(node: Any, axis: int, rank: int) -> Any:
    if isinstance(node, dict):
        return {name: _moved(value, axis, rank) for name, value in node.items()}
    if is_list(node):
        return [_moved(item, axis, rank) for item in node]
    if isinstance(node, np.ndarray) and node.ndim == 1:
        return narrowed(node)  # counts and labels are doubles too
    return np.moveaxis(node, axis, -1) if isinstance(node, np.ndarray) and node.ndim == rank > 1 else node
