"""Output folders that are never overwritten, and the JSON files in them."""

import fcntl
import json
import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from copt.errors import InputError
from copt.files import write_atomic


def file_safe(text: str) -> str:
    """`text` as one short component of a path."""
    return re.sub(r"[^A-Za-z0-9_.]+", "-", text)[:60].strip("-.") or "unnamed"


def check_unused(out: Path | None) -> None:
    """Refuse a folder that holds anything."""
    if out is None or not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    carry_on = f", or carry on with `copt resume {out}`" if (out / "settings.json").exists() else ""
    raise InputError(f"{out} already exists and is never overwritten. Choose another --out{carry_on}.")


def claim_folder(out: Path | None, name: str) -> Path:
    """Create `out`, by default a new `copt-runs/NAME-DATE-TIME`, and return its absolute path."""
    check_unused(out)
    stem = Path("copt-runs", f"{file_safe(name)}-{time.strftime('%Y%m%d-%H%M%S')}")
    for attempt in count(1):
        folder = out or (stem if attempt == 1 else Path(f"{stem}-{attempt}"))
        try:
            folder.mkdir(parents=True, exist_ok=out is not None)
            break
        except OSError as error:
            if out is not None or not folder.exists():
                raise InputError(f"Cannot create {folder}: {error.strerror}. Choose another --out.") from None
    return folder.resolve()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes from working in `folder`. The lock ends with this process, however that ends."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"An experiment is still running in {folder}. Stop it first, or let it finish.") from None
        yield
    finally:
        os.close(descriptor)


def write_json(path: Path, document: Any) -> None:
    """Write strict JSON atomically; a number that is not finite becomes null."""
    write_atomic(path, json.dumps(_finite(document), indent=1).encode() + b"\n")


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
