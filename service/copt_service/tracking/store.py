"""Which MLflow store to use, and a client for it that fails fast and reports to nobody."""

import fcntl
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from copt_service.serving.tokens import password_for

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.store.artifact.artifact_repo import ArtifactRepository

ADMIN = "admin"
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
    login = {"MLFLOW_TRACKING_USERNAME": ADMIN} if os.environ.get("MLFLOW_TRACKING_PASSWORD") else {}
    return _DEFAULTS | login | os.environ


def tracking_uri(uri: str | None = None, default: str = LOCAL_STORE) -> str:
    """`uri`, else `$MLFLOW_TRACKING_URI`, else `default`. A SQLite path is made absolute."""
    uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or default
    database = sqlite_file(uri)
    return f"{SQLITE}{database}" if database else uri


def sqlite_file(uri: str) -> Path | None:
    """The database file that `uri` names, if it is a SQLite address."""
    return Path(uri.removeprefix(SQLITE)).absolute() if uri.startswith(SQLITE) else None


def is_databricks(uri: str) -> bool:
    """Whether `uri` is `databricks` or `databricks://PROFILE`."""
    return uri.partition("://")[0] == "databricks"


def is_server(uri: str) -> bool:
    """Whether `uri` names a service that several machines can reach, rather than a database."""
    return uri.startswith(("http://", "https://")) or is_databricks(uri)


def open_client(uri: str | None = None) -> "MlflowClient":
    """A client for `tracking_uri(uri)`. A missing SQLite store is created.

    If this user's `copt serve` or `copt ui` made up the server's password, the client logs in with it.
    """
    os.environ.update(mlflow_environment())
    from mlflow import MlflowClient

    uri = tracking_uri(uri)
    if database := sqlite_file(uri):
        _create_database(database)
    return MlflowClient(_with_own_login(uri))


def all_pages(search: Callable[..., Any], *arguments: Any, **options: Any) -> list[Any]:
    """Everything that one of the client's `search_*` methods finds."""
    found = list(page := search(*arguments, **options))
    while page.token:
        found += (page := search(*arguments, **options, page_token=page.token))
    return found


def artifacts_at(client: "MlflowClient", location: str) -> "ArtifactRepository":
    """The files of a run or a model. The client's own methods cannot delete, and keep the first login that they saw."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
    from mlflow.utils.uri import add_databricks_profile_info_to_artifact_uri

    uri = client.tracking_uri
    return get_artifact_repository(add_databricks_profile_info_to_artifact_uri(location, uri), tracking_uri=uri)


def _with_own_login(uri: str) -> str:
    """The login goes in the address, since MLflow would send one from the environment to every other server too."""
    if uri.startswith("http://"):
        url = urlsplit(uri)
        if not url.username and (password := password_for(url.hostname, url.port)):
            return url._replace(netloc=f"{ADMIN}:{password}@{url.netloc}").geturl()
    return uri


def artifacts_beside(database: Path) -> str:
    """Where the artifacts of a SQLite store go."""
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
            SqlAlchemyStore(f"{SQLITE}{draft}", artifacts_beside(database)).engine.dispose()
            draft.replace(database)
    finally:
        os.close(folder)
