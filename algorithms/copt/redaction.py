"""What counts as a secret, and how secrets are kept out of whatever is printed, stored or uploaded.

A secret is the value of a setting or environment variable with a name such as `token`, `password` or `api_key`, or
the login inside a URL. A setting is addressed by its dotted path, such as `env.0.kwargs.token`.
"""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

MASK = "***"

_SECRET_NAME = re.compile(
    r"(token|password|passwd|passphrase|secrets?|credentials?|authorization|cookie|(^|[_-])auth"
    r"|(secret|access|api|private|licen[cs]e)[_-]?key)$",
    re.IGNORECASE,
)
_SECRET_GROUP = re.compile(r"secrets?|credentials?|auth", re.IGNORECASE)
_URL_LOGIN = re.compile(r"(?<=://)([^/\s]+)@")
_URL_QUERY = re.compile(r"([?&][\w-]*(?:password|token|secret|api_?key|signature)=)([^&\s]+)", re.IGNORECASE)
_SHORTEST_SECRET = 8  # replacing shorter values would mangle ordinary words
_remembered: set[str] = set()


def is_secret(name: str) -> bool:
    """Whether a variable or setting of this name holds a credential."""
    return bool(_SECRET_NAME.search(name))


def masked(settings: Any) -> Any:
    """A copy of nested mappings and lists in which `***` stands for each secret."""
    return _map_leaves(settings, lambda path, value, secret: _mask(value, secret))


def secrets_in(settings: Any) -> dict[str, Any]:
    """The values that `masked` would change, by dotted path."""
    return {path: value for path, value, secret in _leaves(settings) if _is_clear(value, secret)}


def unmasked(settings: Any, secrets: Mapping[str, Any]) -> Any:
    """The reverse of `masked`, given `secrets_in` the original. Values that are not masked stay as they are."""
    return _map_leaves(settings, lambda path, value, _: secrets.get(path, value) if _has_mask(value) else value)


def masked_paths(settings: Any) -> list[str]:
    """The dotted paths of the secrets that have been masked and must be supplied again."""
    return [path for path, value, secret in _leaves(settings) if _has_mask(value) and _mask(value, secret) == value]


def remember(settings: Any) -> None:
    """Make `redact` remove the secrets of these settings from any text, for the life of this process."""
    for _, value, secret in _leaves(settings):
        if secret and _is_clear(value, secret):
            _remembered.add(str(value))
        elif isinstance(value, str):
            _remembered.update(login.rpartition(":")[2] for login in _URL_LOGIN.findall(value))
            _remembered.update(value for _, value in _URL_QUERY.findall(value))


def redact(text: str) -> str:
    """`text` without the logins of its URLs, the values of secret environment variables, and remembered secrets."""
    text = _URL_QUERY.sub(rf"\1{MASK}", _URL_LOGIN.sub("", text))
    known = _remembered | {value for name, value in os.environ.items() if is_secret(name)}
    for value in sorted(known, key=len, reverse=True):  # one secret may contain another
        if len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, MASK)
    return text


def _mask(value: Any, secret: bool) -> Any:
    if value is None or isinstance(value, bool) or (isinstance(value, str) and not value):
        return value  # `use_token: true` gives nothing away
    if secret:
        return MASK
    if isinstance(value, str):
        return _URL_QUERY.sub(rf"\1{MASK}", _URL_LOGIN.sub(f"{MASK}@", value))
    return value


def _is_clear(value: Any, secret: bool) -> bool:
    hidden = _mask(value, secret)
    return hidden is not value and not (isinstance(value, str) and hidden == value)


def _has_mask(value: Any) -> bool:
    return isinstance(value, str) and (value == MASK or f"://{MASK}@" in value or f"={MASK}" in value)


def _leaves(settings: Any) -> list[tuple[str, Any, bool]]:
    found: list[tuple[str, Any, bool]] = []
    _map_leaves(settings, lambda *leaf: found.append(leaf))
    return found


def _map_leaves(
    value: Any, change: Callable[[str, Any, bool], Any], path: tuple[str, ...] = (), secret: bool = False
) -> Any:
    """Apply `change(dotted path, value, whether its name marks it as a secret)` to every value that holds no others."""
    if isinstance(value, Mapping):
        # Everything under `credentials` is secret, but not everything under a task that is called `PickToken`.
        inherited = any(map(_SECRET_GROUP.fullmatch, path))
        return {
            name: _map_leaves(item, change, (*path, str(name)), inherited or is_secret(str(name)))
            for name, item in value.items()
        }
    if type(value) in (list, tuple):
        return type(value)(_map_leaves(item, change, (*path, str(i)), secret) for i, item in enumerate(value))
    return change(".".join(path), value, secret)
