"""Keeps tokens and passwords out of whatever is printed or stored."""

import os
import re

_SECRET_NAME = re.compile(r"(token|password|passwd|secret|(secret|access|api)_?key)$", re.IGNORECASE)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+@")
_URL_QUERY = re.compile(r"([?&](?:password|token)=)[^&\s]+", re.IGNORECASE)
_SHORTEST_SECRET = 8  # replacing shorter values would mangle ordinary words


def is_secret(name: str) -> bool:
    """Whether a variable or setting of this name holds a credential."""
    return bool(_SECRET_NAME.search(name))


def redact(text: str) -> str:
    """`text` without the logins of its URLs and without the values of secret environment variables."""
    text = _URL_QUERY.sub(r"\1***", _URL_LOGIN.sub("", text))
    for name in filter(is_secret, os.environ):
        if len(os.environ[name]) >= _SHORTEST_SECRET:
            text = text.replace(os.environ[name], "***")
    return text


def describe(error: Exception) -> str:
    """An error of MLflow's client in one short line."""
    text = redact(" ".join(str(error).split()))
    return "it does not answer" if "Max retries exceeded" in text and "error responses" not in text else text[:300]
