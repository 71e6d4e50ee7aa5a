"""Which MLflow store to use, and a client for it that fails fast and reports to nobody."""

import fcntl
import itertools
import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlflow import MlflowClient

SQLITE = "sqlite:///"
LOCAL_STORE = SQLITE + "copt-runs/mlflow.db"
_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "AWS_EC2_METADATA_DISABLED": "true",  # or S3 clients ask a cloud metadata address for credentials
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # MLflow's own retries block for minutes
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
}


def mlflow_environment() -> dict[str, str]:
    """This process's environment, with our defaults for MLflow's clients and servers."""
    login = {"MLFLOW_TRACKING_USERNAME": "admin"} if os.environ.get("MLFLOW_TRACKING_PASSWORD") else {}
    return _DEFAULTS | login | os.environ


def tracking_uri(uri: str | None = None, default: str = LOCAL_STORE) -> str:
    """`uri`, else `$MLFLOW_TRACKING_URI`, else `default`. A SQLite path is made absolute."""
    uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or default
    database = sqlite_file(uri)
    return f"{SQLITE}{database}" if database else uri


def sqlite_file(uri: str) -> Path | None:
    """The database file that `uri` names, if it is a SQLite address."""
    return Path(uri.removeprefix(SQLITE)).absolute() if uri.startswith(SQLITE) else None


def is_server(uri: str) -> bool:
    return uri.startswith(("http://", "https://"))


def open_client(uri: str | None = None) -> "MlflowClient":
    """A client for `tracking_uri(uri)`. A missing SQLite store is created."""
    os.environ.update(mlflow_environment())
    from mlflow import MlflowClient

    uri = tracking_uri(uri)
    if database := sqlite_file(uri):
        _create_database(database)
    return MlflowClient(uri)


def experiment_id(client: "MlflowClient", name: str) -> str:
    """The id of the experiment `name`, created if need be. MLflow reserves a deleted name, so `name (2)` follows it."""
    database = sqlite_file(client.tracking_uri)
    names = (name if number == 1 else f"{name} ({number})" for number in itertools.count(1))
    while experiment := client.get_experiment_by_name(name_to_try := next(names)):
        if experiment.lifecycle_stage == "active":
            return experiment.experiment_id
    return client.create_experiment(
        name_to_try,
        artifact_location=_artifacts_beside(database) if database else None,
        tags={"mlflow.experimentKind": "custom_model_development"},  # training runs, not LLM traces
    )


def _artifacts_beside(database: Path) -> str:
    return (database.parent / "artifacts").as_uri()


def _create_database(database: Path) -> None:
    """MLflow's migrations survive neither a second process nor a kill, so run them aside and under a lock."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    database.parent.mkdir(parents=True, exist_ok=True)
    folder = os.open(database.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        if not database.exists():
            draft = database.with_name(database.name + ".new")
            draft.unlink(missing_ok=True)
            SqlAlchemyStore(f"{SQLITE}{draft}", _artifacts_beside(database)).engine.dispose()
            draft.replace(database)
    finally:
        os.close(folder)
