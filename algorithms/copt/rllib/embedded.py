"""A private Ray for one process: on loopback, behind a random token, and silent towards the outside.

Stock `ray.init()` listens on the machine's address, queries cloud metadata servers and writes `~/.ray/auth_token`.
"""

import atexit
import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

NO_REPORTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "MLFLOW_DISABLE_TELEMETRY": "true",  # with it on, merely importing MLflow writes to the home folder
}
LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: on any system, the node's address is 127.0.0.1
    "GLOO_SOCKET_IFNAME": next(
        (name for name, own in psutil.net_if_addrs().items() if any(each.address == "127.0.0.1" for each in own)), ""
    ),
}
# Without this, Ray's two agents outlive a node that was killed.
AGENTS_FOLLOW_NODE = {"RAY_enable_pipe_based_agent_to_parent_health_check": "1"}
_LEAN = {
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_worker_niceness": "0",  # by default 15, at which any other program starves the training
    "AUTOSCALER_METRIC_PORT": "0",  # the fixed ports would be taken from a Ray that the user starts later
    "DASHBOARD_METRIC_PORT": "0",
}
_ATTEMPTS = 3
_TOKEN = secrets.token_hex(32)  # one for the process, since Ray remembers the first that it reads
# A socket's path may have 103 bytes on macOS and 107 on Linux. Ray takes up to 64 of them, and our folders' names 16.
_LONGEST_TMPDIR = 23


@contextmanager
def local_ray(num_cpus: int | None = None) -> Iterator[None]:
    """Run a private Ray for the length of the block, and leave no process or file behind. Enter it on the main thread.

    A Ray that this process has already started or joined is used as it is, and left running.
    """
    import ray

    if ray.is_initialized():
        yield
        return
    os.environ.update(NO_REPORTS)
    # For the block only, or the token would later be offered to real clusters.
    login = {"RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", _TOKEN)}
    with environment(login), _started(num_cpus):
        yield


def ensure_ray() -> None:
    """Start a private Ray that lasts until the interpreter exits, unless one is running."""
    stack = ExitStack()
    stack.enter_context(local_ray())
    atexit.register(stack.close)


@contextmanager
def ray_folder() -> Iterator[Path]:
    """A temporary folder that only this user can read, with a path short enough for Ray's sockets."""
    base = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    with ExitStack() as stack:

        def within(parent: str) -> Path:
            made = tempfile.TemporaryDirectory(prefix="copt-", dir=parent, ignore_cleanup_errors=True)
            return Path(stack.enter_context(made)).absolute()

        (folder := within(base) / "r").mkdir()  # Ray opens its own folder to everyone, so the one above keeps them out
        if len(os.fsencode(folder.parents[1])) > _LONGEST_TMPDIR:  # the files still go where the user asked
            (link := within("/tmp") / "ray").symlink_to(folder)
            folder = link
        yield folder


def offline_home(folder: Path) -> dict[str, str]:
    """Make a home for Ray's daemons in `folder`, and return the variables that point them to it.

    The head queries cloud metadata addresses, even without a dashboard, unless it finds this file in its home.
    """
    (home := folder / "home").mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}


def kill(processes: list[psutil.Process]) -> None:
    """End these processes at once. Those that are already gone are skipped."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set these environment variables for the length of the block."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def _started(num_cpus: int | None) -> ExitStack:
    """Start Ray, and return what stops it. An attempt that fails leaves nothing behind."""
    for _ in range(_ATTEMPTS):
        with ExitStack() as stack:
            folder = stack.enter_context(ray_folder())
            before = set(psutil.Process().children())
            try:
                _start(num_cpus, folder)
            except Exception as error:
                if "timed out during startup" not in str(error):
                    raise
                continue
            finally:
                stack.callback(_stop, set(psutil.Process().children()) - before)
            return stack.pop_all()
    raise RuntimeError(
        f"Ray did not start in {_ATTEMPTS} attempts. It gives its own processes 15 seconds, which is too little on a "
        "very busy machine. Try again when the machine is quieter."
    )


def _stop(daemons: set[psutil.Process]) -> None:
    import ray

    # Ray does not wait for its workers and agents, which would outlive us by seconds.
    descendants = [process for daemon in daemons if daemon.is_running() for process in daemon.children(True)]
    ray.shutdown()
    kill([*descendants, *daemons])


def _start(num_cpus: int | None, folder: Path) -> None:
    import ray
    from ray._private import ray_constants

    for_workers = {"env_vars": {"HOME": str(Path.home())}}
    # Ray read LOOPBACK's first variable into this constant when it was imported, which may be before any code of ours
    # ran, and `ray.init` has no option for it: given 127.0.0.1, it takes the machine's address instead.
    imported_with, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        with environment(LOOPBACK | AGENTS_FOLLOW_NODE | _LEAN | offline_home(folder)):
            ray.init(
                address="local",
                num_cpus=num_cpus,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                runtime_env=for_workers,
                _temp_dir=str(folder),
            )
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = imported_with
