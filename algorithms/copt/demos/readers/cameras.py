"""Recognises the columns that hold images, and goes through their frames without loading them all."""

import io
from collections.abc import Iterator
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

from copt.demos.lazy import Stored
from copt.demos.limits import MAX_FRAME_VALUES
from copt.demos.readers.columns import Columns, first_leaf, is_image
from copt.errors import InputError

_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")
_SHORTEST_ENCODED = 60


def frame_form(columns: Columns, name: str, axes: int) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and type of one step's value. For JPEG and PNG cells, those of the frame inside."""
    shape, dtype = columns.form(name)
    if len(shape) >= axes and encoded_axes(columns, name) == axes:
        image = _opened(next(frames_in(columns[name], axes)))
        return (image.height, image.width, 1 if image.mode == "L" else 3), np.dtype(np.uint8)
    return shape[axes:], dtype


def encoded_axes(columns: Columns, name: str) -> int | None:
    """For a column of JPEG or PNG files, the axes before one of them."""
    shape, dtype = columns.form(name)
    is_padded = dtype == np.uint8 and len(shape) in (2, 3) and shape[-1] >= _SHORTEST_ENCODED
    if (dtype.kind == "S" or is_padded) and (axes := len(shape) - is_padded) and all(shape):
        first = next(frames_in(columns[name], axes), b"")
        return axes if bytes(first[:4]).startswith(_SIGNATURES) else None
    return None


def leading_axes(columns: Columns, name: str) -> int | None:
    """For a column that can only hold images, how many axes seem to stand before a frame. Otherwise None."""
    with suppress(InputError):  # reported if the column is read
        shape, dtype = columns.form(name)
        if len(shape) > 3 and (is_image(shape[1:], dtype) or min(shape[-3:]) <= 4 < 8 <= sorted(shape[-3:])[1]):
            return max(1, len(shape) - (3 if min(shape[-3], shape[-1]) <= 4 else 2))
        return encoded_axes(columns, name)
    return None


def frames_in(column: Any, axes: int) -> Iterator[Any]:
    """The values behind the first `axes` axes, in order."""
    if isinstance(column, Stored):
        if (size := prod(column.shape[axes:])) > MAX_FRAME_VALUES:
            raise InputError(f"A frame has {size:,} values; the limit is {MAX_FRAME_VALUES:,}. Store smaller frames.")
        if column.values and axes:
            yield from column.values(axes)
            return
    if not axes:
        yield column
        return
    for item in column:
        yield from frames_in(item, axes - 1)


def decoded(cell: Any) -> np.ndarray:
    """One frame as an array, whether it was stored as numbers or as a JPEG or PNG file."""
    if not isinstance(cell, bytes) and (np.ndim(cell) > 1 or not isinstance(first_leaf(cell), np.ndarray)):
        return np.asarray(cell)
    image = _opened(cell)
    return np.asarray(image if image.mode == "L" or image.mode.startswith("I") else image.convert("RGB"))


def _opened(cell: Any) -> Any:
    from PIL import Image

    image = Image.open(io.BytesIO(bytes(cell)), formats=("JPEG", "PNG"))
    if (size := 3 * image.width * image.height) > MAX_FRAME_VALUES:
        raise InputError(f"A frame has {size:,} values; the limit is {MAX_FRAME_VALUES:,}. Store smaller frames.")
    return image
