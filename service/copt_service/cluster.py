"""Which Ray an experiment runs on: the cluster it was submitted to, or else a private one."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

from copt.rllib.embedded import local_ray

__all__ = ["connect", "in_job", "local_ray"]


def in_job() -> bool:
    """Whether Ray Jobs started this process."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


@contextmanager
def connect(num_cpus: int | None = None) -> Iterator[None]:
    """Join the cluster inside a Ray job. Anywhere else, run a private Ray with `num_cpus` (by default, all)."""
    import ray

    if ray.is_initialized() or not in_job():
        with local_ray(num_cpus):
            yield
    else:
        with ray.init(address="auto", log_to_driver=False, logging_level=logging.ERROR):
            yield
