"""Errors of MLflow's client, made fit to print."""

from copt.redaction import is_secret, redact

__all__ = ["describe", "is_secret", "redact"]


def describe(error: Exception) -> str:
    """An error of MLflow's client in one short line."""
    text = redact(" ".join(str(error).split()))
    return "it does not answer" if "Max retries exceeded" in text and "error responses" not in text else text[:300]
