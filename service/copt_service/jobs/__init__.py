"""Experiments on a Ray cluster: submit, follow, stop, resume, fetch and delete."""

from copt_service.jobs.client import Job, Jobs

__all__ = ["Job", "Jobs"]
