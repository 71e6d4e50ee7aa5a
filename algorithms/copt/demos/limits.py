"""How much we agree to read, and what we say about a file that cannot be read."""

from collections.abc import Iterator
from contextlib import contextmanager

from copt.errors import InputError

MAX_BYTES = 8 * 2**30


def check_size(size: int, what: str = "The data") -> None:
    """Refuse from a declared size, before anything of that size is allocated."""
    if size > MAX_BYTES:
        raise InputError(f"{what} would take {size / 2**30:,.1f} GiB; the limit is {MAX_BYTES // 2**30} GiB.")


@contextmanager
def explained(source: object) -> Iterator[None]:
    """Name `source` in any error. Each format's library has its own exceptions for damaged input."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    except Exception as error:
        raise InputError(f"{source}: The file is truncated or damaged ({type(error).__name__}: {error}).") from error
