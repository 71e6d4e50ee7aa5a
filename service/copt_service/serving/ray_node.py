"""`ray start` for a head or a worker, with token authentication and without Ray's outside requests."""

import os
import shutil
import socket
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from copt.errors import InputError
from copt.rllib.embedded import AGENTS_FOLLOW_NODE, LOOPBACK, NO_REPORTS, offline_home
from copt_service.serving.network import answers, is_loopback, own_address
from copt_service.serving.process import Server
from copt_service.serving.ray_hook import REAL_HOME
from copt_service.tracking.store import mlflow_environment

MLFLOW_PORT_LABEL = "copt/mlflow-port"
_RAY_START = ["ray.scripts.scripts", "start", "--block"]
_SHARED_MEMORY = Path("/dev/shm")
_OBJECT_STORE_LIMIT = "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES"
_LEAST_OBJECT_STORE_BYTES = 2**29
_PATIENCE = {  # Ray's own limits are too short for a busy machine
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "240",
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "240",
}


@dataclass(frozen=True, kw_only=True)
class Node:
    """What heads and workers share. `cpus` and `gpus` default to all; `scratch` takes logs and sockets."""

    token: str
    scratch: Path
    cpus: int | None = None
    gpus: int | None = None

    def head(
        self,
        host: str,
        jobs_port: int,
        ray_port: int,
        mlflow_port: int | None,
        env: dict[str, str],
        autoscaler: Sequence[str] = ("--no-monitor",),
    ) -> Server:
        """A head whose jobs see `env`. Clients read `mlflow_port` from its labels."""
        address = own_address(host)
        command = [*_RAY_START, "--head", f"--port={ray_port}", "--disable-usage-stats", *autoscaler]
        command += [f"--dashboard-host={host}", f"--dashboard-port={jobs_port}"]
        command.append("--include-dashboard=true")  # or the head would run on without its Jobs API
        if mlflow_port:
            command.append(f"--labels={MLFLOW_PORT_LABEL}={mlflow_port}")
        hook = {"RAY_START_HOOK": "copt_service.serving.ray_hook.configure", REAL_HOME: str(Path.home())}
        env = env | hook | offline_home(self.scratch)
        return self._server(address, command, env, partial(answers, address, jobs_port, "/api/gcs_healthz"))

    def worker(self, host: str, port: int) -> Server:
        try:
            with socket.create_connection((host, port), timeout=10) as probe:
                address = probe.getsockname()[0]
        except OSError as error:
            raise InputError(f"No Ray head at {host}:{port}: {error}. Use the address that the head printed.") from None
        if is_loopback(address):
            return self._server(address, ["copt_service.serving.loopback_worker", f"--address={address}:{port}"], {})
        return self._server(address, [*_RAY_START, f"--address={host}:{port}"], {})

    def _server(
        self, address: str, command: list[str], env: dict[str, str], api: Callable[[], bool] = lambda: True
    ) -> Server:
        command = [*command, f"--node-ip-address={address}", f"--temp-dir={self.scratch}"]
        command += [f"--num-{kind}={n}" for kind, n in (("cpus", self.cpus), ("gpus", self.gpus)) if n is not None]
        # Ray's fixed ports would clash between two nodes of one machine.
        command += ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
        log = self.scratch / "ray.log"
        env = self._environment(address) | env
        return Server("Ray", command, env, log, lambda: b"Ray runtime started" in log.read_bytes() and api())

    def _environment(self, address: str) -> dict[str, str]:
        return (
            _PATIENCE
            | object_store_limit()
            | mlflow_environment()
            | NO_REPORTS
            | AGENTS_FOLLOW_NODE
            | (LOOPBACK if is_loopback(address) else {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"})
            | {
                "PATH": os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]),  # a job's `python`
                "PYTHONUNBUFFERED": "1",
                "TMPDIR": str(self.scratch),  # Ray's API server makes sockets there too
                "RAY_AUTH_MODE": "token",
                "RAY_AUTH_TOKEN": self.token,
                "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
                "RAY_enable_worker_prestart": "0",  # a job's workers need its code, so early ones are never used
                "RAY_prestart_worker_first_driver": "0",
            }
        )


def object_store_limit() -> dict[str, str]:
    """Keep Ray's object store within the shared memory, which in a container is far less than the machine's.

    Ray would take up to 10 GB whatever the room, and then put the store on disk. That is better only than a tiny one.
    """
    room = int(0.9 * shutil.disk_usage(_SHARED_MEMORY).free) if _SHARED_MEMORY.is_dir() else 0
    return {_OBJECT_STORE_LIMIT: str(room)} if _LEAST_OBJECT_STORE_BYTES <= room < 10**10 else {}
