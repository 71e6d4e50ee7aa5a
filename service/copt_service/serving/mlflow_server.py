"""`mlflow server`, with a login whenever a password is set and always beyond loopback."""

import os
import secrets
import socket
from functools import partial
from pathlib import Path

from copt.errors import InputError
from copt_service.serving.network import answers, is_loopback, own_address
from copt_service.serving.process import Server
from copt_service.tracking.store import mlflow_environment, open_client, sqlite_file

_SHORTEST_PASSWORD = 12  # MLflow's rule
# The first would start a dozen more processes, and the second relays requests to outside services.
_NO_LLM_FEATURES = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_ENABLE_AI_GATEWAY": "false"}


def mlflow_server(store: str, artifacts: str | None, host: str, port: int, scratch: Path) -> Server:
    """A server for the database `store`, which keeps uploads in `artifacts` (by default beside a SQLite file)."""
    database = sqlite_file(store)
    if not artifacts and not database:
        raise InputError("A database server cannot hold artifacts. Add --artifacts with a folder or an s3:// address.")
    if database and not artifacts:
        artifacts = str(database.parent / "artifacts")
    elif artifacts and "://" not in artifacts:
        artifacts = os.path.abspath(artifacts)
    # The store goes by the environment, since its address may hold a password and a command line is public.
    env = _NO_LLM_FEATURES | mlflow_environment() | {"MLFLOW_BACKEND_STORE_URI": store}
    arguments = ["mlflow", "server", f"--host={host}", f"--port={port}", f"--artifacts-destination={artifacts}"]
    arguments.append(f"--workers={env.get('MLFLOW_WORKERS', 1)}")
    if env.get("MLFLOW_TRACKING_PASSWORD") or not is_loopback(host):
        env = _login_settings(env, host, port, scratch) | env
        arguments.append("--app-name=basic-auth")
    if database and not database.exists():
        open_client(store)  # which creates it safely, even while a run does the same
    return Server(
        "MLflow", arguments, env, scratch / "mlflow.log", partial(answers, own_address(host), port, "/health")
    )


def _login_settings(env: dict[str, str], host: str, port: int, scratch: Path) -> dict[str, str]:
    password = env.get("MLFLOW_TRACKING_PASSWORD", "")
    if len(password) < _SHORTEST_PASSWORD:
        raise InputError(
            f"MLflow on {host} needs a login. Set MLFLOW_TRACKING_PASSWORD to {_SHORTEST_PASSWORD} characters or more."
        )
    # The one account is made afresh at each start. In a lasting database MLflow would ignore a changed password.
    config = scratch / "auth.ini"
    config.write_text(
        "[mlflow]\n"
        "default_permission = NO_PERMISSIONS\n"
        f"database_uri = sqlite:///{scratch / 'auth.db'}\n"
        "auth_cache_ttl_seconds = 60\n"  # or every request pays for a password hash
    )
    names = {host, own_address(host), socket.gethostname()}
    return {
        "MLFLOW_AUTH_CONFIG_PATH": str(config),
        "MLFLOW_AUTH_ADMIN_USERNAME": env["MLFLOW_TRACKING_USERNAME"],
        "MLFLOW_AUTH_ADMIN_PASSWORD": password,
        "MLFLOW_FLASK_SERVER_SECRET_KEY": secrets.token_hex(32),
        "MLFLOW_SERVER_ALLOWED_HOSTS": "*",  # the login, not the Host header, is what keeps strangers out
        "MLFLOW_SERVER_CORS_ALLOWED_ORIGINS": ",".join(f"http://{name}:{port}" for name in sorted(names)),
    }
