"""How much we agree to read, and what we say about a file that cannot be read."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from copt.errors import InputError

MAX_BYTES = 8 * 2**30
MAX_EXPANSION, FREE_BYTES = 100, 512 * 2**20
MAX_DEPTH = 32
MAX_FILES = 200_000
MAX_WIDTH = 10_000
MAX_FRAME_VALUES = 3 * 4096 * 4096


@dataclass
class _Allowance:
    stored: int
    spent: int = 0


_allowance: ContextVar[_Allowance] = ContextVar("allowance")


@contextmanager
def allowance(stored: int) -> Iterator[None]:
    """Add up every `spend` inside, for files that take `stored` bytes on disk."""
    token = _allowance.set(_Allowance(stored))
    try:
        yield
    finally:
        _allowance.reset(token)


def spend(size: int) -> None:
    """Declare bytes before allocating them, so that what is too large is refused without being read."""
    account = _allowance.get(_Allowance(MAX_BYTES))
    account.spent += max(size, 0)
    if account.spent > MAX_BYTES:
        raise InputError(f"The data is larger than the limit of {MAX_BYTES // 2**30} GiB. Read fewer episodes or keys.")
    if account.spent > max(FREE_BYTES, MAX_EXPANSION * account.stored):
        raise InputError(
            f"{account.stored:,} bytes would expand to {account.spent:,} or more; above {FREE_BYTES // 2**20} MiB "
            f"the limit is {MAX_EXPANSION} times the stored size. If the data is real, save it uncompressed."
        )


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InputError(f"The data contains itself, or is nested deeper than the limit of {MAX_DEPTH} levels.")


@contextmanager
def explained(source: object) -> Iterator[None]:
    """Name `source` in any error. Each format's library has its own exceptions for damaged input."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{source}: {error}") from None
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"Cannot read {error.filename or source}: {error.strerror or error}.") from None
    except RecursionError:
        raise InputError(f"{source}: The data is nested deeper than the limit of {MAX_DEPTH} levels.") from None
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip()[:200]}"
        raise InputError(f"{source}: The file is truncated or damaged ({cause}). Copy or export it again.") from error
