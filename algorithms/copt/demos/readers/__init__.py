"""Reads demonstrations in any supported format."""

from pathlib import Path

from copt.demos.archives import Npz
from copt.demos.dataset import HEADER, Demos, Episode
from copt.demos.limits import explained
from copt.demos.options import ReadOptions
from copt.demos.repairs import repair

__all__ = ["ReadOptions", "read_demos"]


def read_demos(path: str | Path, options: ReadOptions = ReadOptions()) -> Demos:  # noqa: B008 (frozen)
    with explained(path), Npz(path) as arrays:
        if HEADER not in arrays:
            columns = (arrays[name] for name in ("observations", "actions", "rewards", "physics"))
            return repair(Demos([Episode(*row) for row in zip(*columns, strict=True)], "npz"), options)
    return repair(Demos.load(path), options)
