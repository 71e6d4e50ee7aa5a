"""Ray and MLflow for tests, on loopback only."""

import os

import pytest

from copt_service.cluster import local_ray
from copt_service.tracking import open_client
from copt_service.tracking.store import mlflow_environment

os.environ.update(mlflow_environment())  # before any test module imports MLflow


@pytest.fixture(scope="module")
def ray_cluster():
    """A private Ray with two CPUs, which `connect()` and `build_algo()` then use."""
    with local_ray(num_cpus=2):
        yield


@pytest.fixture(scope="session")
def mlflow_store(tmp_path_factory):
    """A client of one SQLite store for the session, since making one takes seconds. Its address is `tracking_uri`."""
    return open_client(f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db")
