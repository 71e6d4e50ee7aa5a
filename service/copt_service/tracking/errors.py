"""What the errors of MLflow's client mean. It raises its own for the REST API, and those of `requests` for files."""

import re

from copt.redaction import redact

UNAUTHORIZED, FORBIDDEN, TOO_LARGE = 401, 403, 413


def http_status(error: Exception) -> int | None:
    """The status with which the server, or a proxy before it, answered."""
    if (response := getattr(error, "response", None)) is not None and hasattr(response, "status_code"):
        return response.status_code
    if stated := re.search(r"failed with error code (\d{3})|(\d{3}) Client Error", str(error)):
        return int(stated[1] or stated[2])
    return {"UNAUTHENTICATED": UNAUTHORIZED, "PERMISSION_DENIED": FORBIDDEN}.get(getattr(error, "error_code", ""))


def describe(error: Exception) -> str:
    """An error of MLflow's client in one short line."""
    if http_status(error) == TOO_LARGE:
        return "it is larger than the server or its proxy accepts (HTTP 413)"
    text = redact(" ".join(str(error).split()))
    return "it does not answer" if "Max retries exceeded" in text and "error responses" not in text else text[:300]
