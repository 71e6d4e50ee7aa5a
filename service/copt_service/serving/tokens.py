"""Where Ray's token and MLflow's password come from. Neither is ever logged or put on a command line."""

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


def password_for(host: str | None, port: int | None) -> str | None:
    """The password that this user's `copt serve` or `copt ui` made for an MLflow server at this address."""
    return file.read_text() if port and is_loopback(host) and (file := password_file(port)).is_file() else None


def token_file(port: int) -> Path:
    return cache_dir("tokens") / str(port)


def password_file(port: int) -> Path:
    return cache_dir("tokens") / f"mlflow-{port}"


@contextmanager
def new_secret(*files: Path) -> Iterator[str]:
    """A random secret, which only this user can read in `files` for the length of the block."""
    secret = secrets.token_hex(32)
    try:
        for file in files:
            file.unlink(missing_ok=True)
            file.touch(mode=0o600)
            file.write_text(secret)
        yield secret
    finally:
        for file in files:
            file.unlink(missing_ok=True)
