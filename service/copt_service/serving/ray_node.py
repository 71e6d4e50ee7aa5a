"""`ray start` for a head or a worker, with token authentication and without Ray's outside requests."""

import os
import socket
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from copt.errors import InputError
from copt.rllib.embedded import AGENTS_FOLLOW_NODE, LOOPBACK, NO_REPORTS
from copt_service.serving.network import answers, is_loopback, own_address
from copt_service.serving.process import Server
from copt_service.tracking.store import mlflow_environment

MLFLOW_PORT_LABEL = "copt/mlflow-port"


@dataclass(frozen=True, kw_only=True)
class Node:
    """What heads and workers share. `cpus` and `gpus` default to all; `scratch` takes logs and sockets."""

    token: str
    scratch: Path
    cpus: int | None = None
    gpus: int | None = None

    def head(self, host: str, jobs_port: int, ray_port: int, mlflow_port: int | None, env: dict[str, str]) -> Server:
        """A head whose jobs see `env`. Clients read `mlflow_port` from its labels."""
        address = own_address(host)
        options = ["--head", f"--port={ray_port}", f"--dashboard-host={host}", f"--dashboard-port={jobs_port}"]
        options += ["--disable-usage-stats", "--no-monitor"]
        if mlflow_port:
            options.append(f"--labels={MLFLOW_PORT_LABEL}={mlflow_port}")
        return self._server(address, options, env, partial(answers, address, jobs_port, "/api/gcs_healthz"))

    def worker(self, host: str, port: int) -> Server:
        try:
            with socket.create_connection((host, port), timeout=10) as probe:
                address = probe.getsockname()[0]
        except OSError as error:
            raise InputError(f"No Ray head at {host}:{port}: {error}. Use the address that the head printed.") from None
        return self._server(address, [f"--address={host}:{port}"], {})

    def _server(
        self, address: str, options: list[str], env: dict[str, str], api: partial[bool] | None = None
    ) -> Server:
        options = [*options, f"--node-ip-address={address}", f"--temp-dir={self.scratch}", "--block"]
        options += [f"--num-{kind}={n}" for kind, n in (("cpus", self.cpus), ("gpus", self.gpus)) if n is not None]
        # Ray's fixed ports would clash between two nodes of one machine.
        options += ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
        log = self.scratch / "ray.log"
        return Server(
            "Ray",
            ["copt_service.serving.ray_start", "start", *options],
            self._environment(address) | env,
            log,
            lambda: b"Ray runtime started" in log.read_bytes() and (api is None or api()),
        )

    def _environment(self, address: str) -> dict[str, str]:
        return (
            mlflow_environment()
            | NO_REPORTS
            | AGENTS_FOLLOW_NODE
            | (LOOPBACK if is_loopback(address) else {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"})
            | {
                "PATH": os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]),  # a job's `python`
                "PYTHONUNBUFFERED": "1",
                "RAY_AUTH_MODE": "token",
                "RAY_AUTH_TOKEN": self.token,
                "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
                "RAY_enable_worker_prestart": "0",  # a job's workers need its code, so early ones are never used
                "RAY_prestart_worker_first_driver": "0",
            }
        )
