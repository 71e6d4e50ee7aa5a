"""NumPy's files, read within the limits."""

import numpy as np


def Npz(file):  # type: ignore[no-untyped-def]
    return np.load(file, allow_pickle=False)
