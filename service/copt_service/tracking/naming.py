"""Which MLflow experiment a name stands for, on a store that others use too."""

import getpass
import os
from functools import cache
from typing import TYPE_CHECKING

from copt_service.tracking.errors import FORBIDDEN, http_status
from copt_service.tracking.store import artifacts_beside, is_databricks, sqlite_file

if TYPE_CHECKING:
    from mlflow import MlflowClient

_MOST_REFUSALS = 10  # more would be a server that refuses this account everything


def account() -> str:
    """Who logs in to MLflow."""
    return os.environ.get("MLFLOW_TRACKING_USERNAME") or getpass.getuser()


def experiment_name(client: "MlflowClient", name: str) -> str:
    """`name` as the store takes it. Databricks needs a path, so a plain name goes in the user's own folder."""
    if not is_databricks(client.tracking_uri) or name.startswith("/"):
        return name
    return f"/Users/{_databricks_user(client.tracking_uri)}/{name.replace('/', '-')}"


def experiment_id(client: "MlflowClient", name: str) -> str:
    """The id of an experiment called `name` that this account may write to, created if need be.

    MLflow's names are shared by all accounts and stay taken after deletion. So `name (ACCOUNT)` follows a name that
    belongs to someone else, and `name (2)` follows a deleted one.
    """
    from mlflow.exceptions import MlflowException

    name, number, refusals, contested = experiment_name(client, name), 1, 0, ""
    while True:
        candidate = name if number == 1 else f"{name} ({number})"
        try:
            experiment = client.get_experiment_by_name(candidate)
            if experiment and experiment.lifecycle_stage == "active":
                if client.tracking_uri.startswith("http"):  # only a write shows whether we may write
                    client.set_experiment_tag(experiment.experiment_id, "copt.used", "true")
                return experiment.experiment_id
        except MlflowException as error:
            if http_status(error) != FORBIDDEN or (refusals := refusals + 1) > _MOST_REFUSALS:
                raise
            name, number = (f"{name} ({account()})", 1) if refusals == 1 else (name, number + 1)
            continue
        if experiment:
            number += 1
            continue
        try:
            return _create(client, candidate)
        except MlflowException as error:  # another process may have been faster
            if error.error_code != "RESOURCE_ALREADY_EXISTS" or candidate == contested:
                raise
            contested = candidate


def _create(client: "MlflowClient", name: str) -> str:
    database = sqlite_file(client.tracking_uri)
    return client.create_experiment(
        name,
        artifact_location=artifacts_beside(database) if database else None,
        tags={"mlflow.experimentKind": "custom_model_development"},  # training runs, not LLM traces
    )


@cache
def _databricks_user(uri: str) -> str:
    from databricks.sdk import WorkspaceClient

    return str(WorkspaceClient(profile=uri.partition("://")[2] or None).current_user.me().user_name)
