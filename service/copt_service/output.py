"""Output folders that are never overwritten, and the JSON files in them."""

import fcntl
import json
import math
import os
import re
import tempfile
import time
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from typing import Any

from copt.errors import InputError
from copt.files import write_atomic


def file_safe(text: str) -> str:
    """`text` as one short component of a path."""
    return re.sub(r"[^A-Za-z0-9_.]+", "-", text)[:60].strip("-.") or "unnamed"


def readable(text: str) -> str:
    """Like `file_safe`, but letters of any script are kept."""
    words = re.sub(r"[^\w.]+", "-", unicodedata.normalize("NFKC", text))
    return words.encode()[:60].decode(errors="ignore").strip("-.") or "unnamed"


class DistinctNames:
    """Hands out names that differ even on a file system that ignores letter case."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {name.casefold() for name in taken}

    def claim(self, name: str) -> str:
        """`name`, or else the first free one of `name-2`, `name-3` and so on."""
        options = chain([name], (f"{name}-{number}" for number in count(2)))
        free = next(option for option in options if option.casefold() not in self._taken)
        self._taken.add(free.casefold())
        return free


def check_unused(out: Path | None) -> None:
    """Refuse a folder that holds anything."""
    if out is None or not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    carry_on = f", or carry on with `copt resume {out}`" if (out / "settings.json").exists() else ""
    raise InputError(f"{out} already exists and is never overwritten. Choose another --out{carry_on}.")


def check_creatable(folder: Path, fix: str) -> None:
    """Refuse a place that could not be written to, without writing to it."""
    nearest = next(place for place in (folder.absolute(), *folder.absolute().parents) if os.path.exists(place))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write to {folder}: {nearest} is not a folder that you may write to. {fix}.")


def check_room(folder: Path) -> None:
    """Refuse a folder in which its own JSON files could not be written again, as on a full disk."""
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(os.urandom(sum(file.stat().st_size for file in folder.glob("*.json"))))
            probe.flush()
    except OSError as error:
        raise unwritable(folder, error) from None


def unwritable(folder: Path, error: OSError) -> InputError:
    """The error for an output folder that takes no more files."""
    return InputError(
        f"Cannot write to {folder}: {error.strerror or error}. Make room there, or move the folder to a disk that "
        "has some, and try again."
    )


def claim_folder(out: Path | None, name: str) -> Path:
    """Create `out`, by default a new `copt-runs/NAME-DATE-TIME`, and return its absolute path."""
    check_unused(out)
    stem = Path("copt-runs", f"{readable(name)}-{time.strftime('%Y%m%d-%H%M%S')}")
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
