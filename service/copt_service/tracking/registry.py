"""Giving a run's policy a name in MLflow's model registry."""

from copt.errors import InputError
from copt.redaction import redact
from copt_service.tracking.errors import describe
from copt_service.tracking.store import open_client, sqlite_file


def register_policy(uri: str, run_id: str, name: str) -> str:
    """Add the run's newest policy as the next version of the model `name`, and return the address that loads it."""
    if (database := sqlite_file(uri)) and not database.exists():
        raise InputError(f"There is no MLflow store at {database}. Name one with --tracking-uri.")
    client = open_client(uri)
    import mlflow

    from copt_service.tracking.runs import MODEL_NAME

    mlflow.set_tracking_uri(client.tracking_uri)  # a registry in a database looks the model up in the global store
    try:
        experiment = client.get_run(run_id).info.experiment_id
        logged = client.search_logged_models([experiment], f"source_run_id = '{run_id}' AND name = '{MODEL_NAME}'")
        if not (ready := [model for model in logged if model.status == "READY"]):
            raise InputError("MLflow does not hold this run's policy yet. `copt resume DIR` sends it.")
        newest = max(ready, key=lambda model: model.creation_timestamp).model_id
        try:
            client.create_registered_model(name)
        except mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        version = client.create_model_version(name, f"models:/{newest}", run_id, model_id=newest).version
    except (mlflow.MlflowException, OSError) as error:
        raise InputError(f"MLflow at {redact(uri)} did not register the policy: {describe(error)}") from None
    return f"models:/{name}/{version}"
