"""Joins arrays without holding their contents twice."""

import ctypes
import platform
from typing import Any

import numpy as np

_SHARE_BYTES, _MOST_SHARES = 2**22, 32


def drain(pieces: list[np.ndarray], dtype: Any = None) -> np.ndarray:
    """`np.concatenate(pieces)`, emptying the list as it goes. A piece that nothing else holds is freed once copied."""
    if len(pieces) == 1:
        return np.array(pieces.pop(), dtype)
    dtype = dtype or np.result_type(*{piece.dtype for piece in pieces})
    joined = np.empty((sum(map(len, pieces)), *pieces[0].shape[1:]), dtype)  # its pages cost nothing until written
    shares = min(1 + joined.nbytes // _SHARE_BYTES, _MOST_SHARES)
    count, end = -(-len(pieces) // shares), 0
    while pieces:
        start, end = end, end + sum(map(len, pieces[:count]))
        np.concatenate(pieces[:count], out=joined[start:end])
        del pieces[:count]
        if shares > 1 and platform.libc_ver()[0] == "glibc":  # which would keep freed pieces for other small arrays
            ctypes.CDLL(None).malloc_trim(0)
    return joined
