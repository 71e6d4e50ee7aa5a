"""Moved to `copt.redaction`."""

from copt.redaction import redact

__all__ = ["redact"]
