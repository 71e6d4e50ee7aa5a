"""A private Ray for one process: on loopback, behind a random token, and silent towards the outside.

Stock `ray.init()` listens on the machine's address, queries cloud metadata servers and writes `~/.ray/auth_token`.
"""

import atexit
import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from unittest.mock import patch

import psutil

NO_REPORTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "MLFLOW_DISABLE_TELEMETRY": "true",  # with it on, merely importing MLflow writes to the home folder
}
LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: on any system, the node's address is 127.0.0.1
    "GLOO_SOCKET_IFNAME": "lo",
}
# Without this, Ray's two agents outlive a node that was killed.
AGENTS_FOLLOW_NODE = {"RAY_enable_pipe_based_agent_to_parent_health_check": "1"}
_LEAN = {
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    "worker_niceness": 0,  # by default 15, at which any other program starves the training
}
_TOKEN = secrets.token_hex(32)  # one for the process, since Ray remembers the first that it reads


@contextmanager
def local_ray(num_cpus: int | None = None) -> Iterator[None]:
    """Run a private Ray for the length of the block, and leave no process behind. Enter it on the main thread.

    A Ray that this process has already started or joined is used as it is, and left running.
    """
    import ray

    if ray.is_initialized():
        yield
        return
    own_token = "RAY_AUTH_TOKEN" not in os.environ
    os.environ.setdefault("RAY_AUTH_TOKEN", _TOKEN)
    before = set(psutil.Process().children())
    daemons: set[psutil.Process] = set()
    try:
        _start(num_cpus)
        daemons = set(psutil.Process().children()) - before
        yield
    finally:
        # Ray does not wait for its workers and agents, which would outlive us by seconds.
        descendants = [process for daemon in daemons if daemon.is_running() for process in daemon.children(True)]
        ray.shutdown()
        kill(descendants)
        if own_token:  # or it would later be offered to real clusters
            os.environ.pop("RAY_AUTH_TOKEN", None)


def ensure_ray() -> None:
    """Start a private Ray that lasts until the interpreter exits, unless one is running."""
    import ray
    from ray.tune.trainable import trainable

    if not ray.is_initialized():
        stack = ExitStack()
        stack.enter_context(local_ray())
        atexit.register(stack.close)
    # Outside Tune, every Algorithm makes itself an empty folder here, by default in ~/ray_results.
    trainable.DEFAULT_STORAGE_PATH = ray._private.worker.global_worker.node.get_session_dir_path()


def kill(processes: list[psutil.Process]) -> None:
    """End these processes at once. Those that are already gone are skipped."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _start(num_cpus: int | None) -> None:
    os.environ.update(NO_REPORTS | LOOPBACK | AGENTS_FOLLOW_NODE)
    import ray
    from ray._private.node import Node

    # The API server is what queries metadata addresses, even with `include_dashboard=False`. It, the autoscaler, the
    # log relay and the agent's metrics cost seconds and memory, serve nothing here, and have no switch in `ray.init`.
    with (
        patch.object(Node, "start_api_server"),
        patch.object(Node, "start_monitor"),
        patch.object(Node, "start_log_monitor"),
        patch("ray._private.utils.get_dashboard_dependency_error", return_value=ImportError("not wanted")),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # read when Ray was first imported
    ):
        ray.init(
            address="local",
            num_cpus=num_cpus,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _system_config=dict(_LEAN),
        )
