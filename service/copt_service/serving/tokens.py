"""Where Ray's token comes from. It is never printed, and never put on a command line."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from copt.cache import cache_dir
from copt.errors import InputError
from copt_service.serving.network import is_loopback


def given_token() -> str | None:
    """The token that the user has set, by either of Ray's two variables."""
    if token := os.environ.get("RAY_AUTH_TOKEN"):
        return token.strip()
    if path := os.environ.get("RAY_AUTH_TOKEN_PATH"):
        try:
            return Path(path).read_text().strip()
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Correct RAY_AUTH_TOKEN_PATH.") from None
    return None


def token_for(host: str | None, port: int | None) -> str | None:
    """The given token, else the one that this user's `copt serve` made for this port, else Ray's own file."""
    files = [token_file(port)] if port and is_loopback(host) else []
    files.append(Path.home() / ".ray" / "auth_token")
    return given_token() or next((file.read_text().strip() for file in files if file.is_file()), None)


def token_file(port: int) -> Path:
    return cache_dir("tokens") / str(port)


@contextmanager
def new_token(*ports: int) -> Iterator[str]:
    """A random token, which this user's clients of these ports find for the length of the block."""
    token = secrets.token_hex(32)
    try:
        for file in map(token_file, ports):
            file.unlink(missing_ok=True)
            file.touch(mode=0o600)
            file.write_text(token)
        yield token
    finally:
        for port in ports:
            token_file(port).unlink(missing_ok=True)
