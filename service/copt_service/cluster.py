"""Which Ray an experiment runs on: the cluster it was submitted to, or else a private one."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from copt.rllib.embedded import local_ray

__all__ = ["connect", "in_job", "local_ray"]


def in_job() -> bool:
    """Whether Ray Jobs started this process."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


@contextmanager
def connect(num_cpus: int | None = None, variables: Mapping[str, str] | None = None) -> Iterator[None]:
    """Inside a Ray job, join its cluster and give the workers `variables`. Elsewhere, run a private Ray.

    That has `num_cpus`, by default all.
    """
    import ray

    if ray.is_initialized() or not in_job():
        with local_ray(num_cpus):
            yield
    else:
        runtime_env = {"env_vars": dict(variables)} if variables else None
        with ray.init(address="auto", runtime_env=runtime_env, log_to_driver=False, logging_level=logging.ERROR):
            yield
