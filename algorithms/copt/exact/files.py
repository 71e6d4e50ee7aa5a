"""An MDP as an `.npz` file of plain arrays, which `numpy.savez` can write. Reading never unpickles."""

import math
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy

from copt.errors import InputError, unknown
from copt.exact.linear_mdp import LinearMdp
from copt.exact.mdp import Mdp, check_entries

VERSION = 1
REQUIRED = ("kernel", "reward", "start")
LINEAR = ("features", "reward_features", "behaviour")
SCALARS = ("horizon", "temperature", "version")


def load_mdp(path: str | Path, horizon: int | None = None) -> Mdp:
    """Read an MDP; a `LinearMdp` if the file has any of its arrays. `horizon` replaces the file's."""
    arrays = _read(Path(path))
    if missing := [name for name in REQUIRED if name not in arrays]:
        raise InputError(f"{path} lacks {', '.join(missing)}. It needs kernel [S, A, S], reward [S, A] and start [S].")
    if (version := _scalar(arrays, "version", VERSION)) != VERSION:
        raise InputError(f"{path} has format version {version}, and this copt reads {VERSION}. Upgrade copt-ail.")
    if horizon is None:
        steps = (len(arrays[name]) for name, rank in (("kernel", 4), ("reward", 3)) if arrays[name].ndim == rank)
        horizon = _scalar(arrays, "horizon", next(steps, None))
    if horizon is None:
        raise InputError(f"{path} does not say how long an episode is. Add `horizon` to it, or pass --horizon.")
    mdp = Mdp(arrays["kernel"], arrays["reward"], arrays["start"], horizon, _scalar(arrays, "temperature", 1.0))
    linear = {name: arrays[name] for name in LINEAR if name in arrays}
    return LinearMdp.of(mdp, **linear) if linear else mdp


def save_mdp(mdp: Mdp, path: str | Path) -> None:
    """Write the file that `load_mdp` reads. What is the same at every step is written once."""
    arrays: dict[str, Any] = {"version": VERSION, "horizon": mdp.horizon, "temperature": mdp.temperature}
    for name in REQUIRED + LINEAR:
        if (array := getattr(mdp, name, None)) is not None:
            arrays[name] = array[0] if array.ndim > 2 and array.strides[0] == 0 else array
    with open(path, "wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


def _read(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.removesuffix(".npy"): member for member in archive.namelist()}
            for name, member in members.items():  # all headers first, so that a bad file costs no memory
                _check_member(archive, name, member)
            return {name: npy.read_array(archive.open(member), allow_pickle=False) for name, member in members.items()}
    except InputError:
        raise
    except (OSError, ValueError, EOFError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path} as an .npz file: {error}. Write it with numpy.savez.") from error


def _check_member(archive: zipfile.ZipFile, name: str, member: str) -> None:
    if name not in REQUIRED + LINEAR + SCALARS:
        raise unknown("array", name, REQUIRED + LINEAR + SCALARS)
    with archive.open(member) as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    if dtype.kind not in "biuf":
        raise InputError(f"{name} has type {dtype}; save it as an array of real numbers.")
    check_entries(name, math.prod(shape))


def _scalar(arrays: dict[str, np.ndarray], name: str, default: Any) -> Any:
    if name not in arrays:
        return default
    if arrays[name].size != 1:
        raise InputError(f"{name} has shape {arrays[name].shape}; it must be one number.")
    return arrays[name].item()
