"""The one folder in the user's home that we write to. Everything in it can be made again."""

import os
from pathlib import Path


def cache_dir(name: str) -> Path:
    """`$XDG_CACHE_HOME/copt/NAME` (by default under `~/.cache`), created if need be."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "copt" / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
