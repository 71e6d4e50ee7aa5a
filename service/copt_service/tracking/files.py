"""MLflow's artifact store as the disk that a client and a cluster share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from copt.errors import InputError
from copt_service.tracking.redaction import describe, redact
from copt_service.tracking.store import experiment_id, open_client

if TYPE_CHECKING:
    from mlflow import MlflowClient

EXPERIMENT = "copt-jobs"


class Unreachable(InputError):
    """MLflow did not answer, or refused."""


class Files:
    """Files in the runs of the experiment `copt-jobs`. A run is found by its tag `copt.id`: a job's id, or a digest."""

    def __init__(self, uri: str | None = None) -> None:
        self._uri = uri

    def upload_once(self, identity: str, file: Path) -> None:
        """Store `file`, unless a complete upload with this identity is there."""
        with self._calling() as client:
            run_id = self._find(client, identity)
            if run_id and client.get_run(run_id).info.status == "FINISHED":
                return
            if not run_id:
                experiment = experiment_id(client, EXPERIMENT)
                run_id = client.create_run(experiment, tags={"copt.id": identity}, run_name=file.name).info.run_id
            client.log_artifact(run_id, file)
            client.set_terminated(run_id)

    def download(self, identity: str, name: str, folder: Path) -> Path | None:
        """Bring the file or folder `name` into `folder`. None if the store does not have it."""
        with self._calling() as client:
            run_id = self._find(client, identity)
            if not run_id or name not in {entry.path for entry in client.list_artifacts(run_id)}:
                return None
            return Path(client.download_artifacts(run_id, name, str(folder)))

    def _find(self, client: "MlflowClient", identity: str) -> str | None:
        from copt_service.tracking.runs import find_runs

        runs = find_runs(client, experiment_id(client, EXPERIMENT), identity)
        return next((run.info.run_id for run in runs if run.info.lifecycle_stage == "active"), None)

    @contextmanager
    def _calling(self) -> Iterator["MlflowClient"]:
        client = open_client(self._uri)
        from mlflow.exceptions import MlflowException

        try:
            yield client
        except (MlflowException, OSError) as error:
            raise Unreachable(
                f"MLflow at {redact(client.tracking_uri)}: {describe(error)}. Check that it runs, and for a login "
                "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD."
            ) from None
