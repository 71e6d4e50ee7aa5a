"""`mlflow server`, always with a login: any account on the machine can reach a port on loopback."""

import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from copt.errors import InputError
from copt_service.serving.network import answers, is_loopback, own_address
from copt_service.serving.process import Server
from copt_service.serving.tokens import new_secret, password_file
from copt_service.tracking.store import ADMIN, mlflow_environment, open_client, sqlite_file

_SHORTEST_PASSWORD = 12  # MLflow's rule
# The first would start a dozen more processes, and the second relays requests to outside services.
_NO_LLM_FEATURES = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_ENABLE_AI_GATEWAY": "false"}


@contextmanager
def mlflow_server(store: str, artifacts: str | None, host: str, port: int, scratch: Path) -> Iterator[Server]:
    """A server for the database `store`, which keeps uploads in `artifacts` (by default beside a SQLite file).

    On loopback, unless the user has set a password, one is made up and kept in `password_file(port)`.
    """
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
    arguments += [f"--workers={env.get('MLFLOW_WORKERS', 1)}", "--app-name=basic-auth"]
    given = env.get("MLFLOW_TRACKING_PASSWORD", "")
    if (given or not is_loopback(host)) and len(given) < _SHORTEST_PASSWORD:
        raise InputError(
            f"MLflow on {host} needs a login. Set MLFLOW_TRACKING_PASSWORD to {_SHORTEST_PASSWORD} characters or more."
        )
    if database and not database.exists():
        open_client(store)  # which creates it safely, even while a run does the same
    password_file(port).unlink(missing_ok=True)  # that of a server which was killed
    with new_secret(*[] if given else [password_file(port)]) as made_up:
        user = env["MLFLOW_TRACKING_USERNAME"] if given else ADMIN
        env = _login_settings(user, given or made_up, host, port, scratch) | env
        ready = partial(answers, own_address(host), port, "/health")
        with Server("MLflow", arguments, env, scratch / "mlflow.log", ready) as server:
            yield server


def _login_settings(user: str, password: str, host: str, port: int, scratch: Path) -> dict[str, str]:
    # The one account is made afresh at each start. In a lasting database MLflow would ignore a changed password.
    config = scratch / "auth.ini"
    config.write_text(
        "[mlflow]\n"
        "default_permission = NO_PERMISSIONS\n"
        f"database_uri = sqlite:///{scratch / 'auth.db'}\n"
        "auth_cache_ttl_seconds = 60\n"  # or every request pays for a password hash
    )
    names = {host, own_address(host), socket.gethostname(), "localhost", "127.0.0.1"}
    return {
        "MLFLOW_AUTH_CONFIG_PATH": str(config),
        "MLFLOW_AUTH_ADMIN_USERNAME": user,
        "MLFLOW_AUTH_ADMIN_PASSWORD": password,
        "MLFLOW_FLASK_SERVER_SECRET_KEY": secrets.token_hex(32),
        "MLFLOW_SERVER_ALLOWED_HOSTS": "*",  # the login, not the Host header, is what keeps strangers out
        "MLFLOW_SERVER_CORS_ALLOWED_ORIGINS": ",".join(f"http://{name}:{port}" for name in sorted(names)),
    }
