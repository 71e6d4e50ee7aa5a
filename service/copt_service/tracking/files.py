"""MLflow's artifact store as the disk that a client and a cluster share."""

import posixpath
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from copt.errors import InputError
from copt.redaction import redact
from copt_service.tracking.errors import FORBIDDEN, TOO_LARGE, UNAUTHORIZED, describe, http_status
from copt_service.tracking.naming import account, experiment_id
from copt_service.tracking.store import all_pages, artifacts_at, is_databricks, open_client

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

EXPERIMENT = "copt-jobs"


class Unreachable(InputError):
    """MLflow did not answer, or refused."""


class Denied(Unreachable):
    """MLflow refused the login, or the account lacks a permission."""


class TooLarge(Unreachable):
    """MLflow, or a proxy before it, refused a file for its size."""


@contextmanager
def _calling(uri: str | None) -> Iterator["MlflowClient"]:
    client = open_client(uri)
    from mlflow.exceptions import MlflowException

    try:
        yield client
    except FileNotFoundError:
        raise
    except (MlflowException, OSError, ValueError) as error:  # the last is Databricks' word for missing credentials
        where, status = f"MLflow at {redact(client.tracking_uri)}", http_status(error)
        if status == UNAUTHORIZED:
            raise Denied(
                f"{where} refused the login. Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD."
            ) from None
        if status == FORBIDDEN:
            raise Denied(
                f"{where} does not let the account {account()!r} do this: {describe(error)}. Use the account that "
                "the job logs with, or have it grant the permission."
            ) from None
        if status == TOO_LARGE:
            raise TooLarge(f"{where} refused a file: {describe(error)}. Raise that limit.") from None
        raise Unreachable(f"{where}: {describe(error)}. Check that it runs.") from None


@dataclass(frozen=True)
class RunFiles:
    """The files and tags of one run in `copt-jobs`. Files are named by their relative POSIX paths."""

    uri: str | None
    run_id: str
    location: str

    def tags(self) -> dict[str, str]:
        """The run's tags as they are now; none if it has been deleted."""
        with _calling(self.uri) as client:
            run = client.get_run(self.run_id)
        return run.data.tags if run.info.lifecycle_stage == "active" else {}

    def set_tag(self, name: str, value: str) -> None:
        with _calling(self.uri) as client:
            client.set_tag(self.run_id, name, value)

    def names(self, folder: str) -> list[str]:
        """Every file under `folder`, at any depth."""
        with _calling(self.uri) as client:
            entries = artifacts_at(client, self.location).list_artifacts(folder)
        return [name for entry in entries for name in (self.names(entry.path) if entry.is_dir else [entry.path])]

    def upload(self, file: Path, folder: str) -> None:
        with _calling(self.uri) as client:
            artifacts_at(client, self.location).log_artifact(str(file), folder or None)

    def download(self, name: str, folder: Path) -> Path | None:
        """Bring the file or folder `name` into `folder`. None if the run does not have it."""
        with _calling(self.uri) as client:
            store = artifacts_at(client, self.location)
            if name not in {entry.path for entry in store.list_artifacts(posixpath.dirname(name) or None)}:
                return None
            return Path(store.download_artifacts(name, str(folder)))

    def remove(self, name: str) -> None:
        """Delete a file or a folder. Databricks has no call for that, and frees a run's files with the run."""
        with _calling(self.uri) as client:
            if not is_databricks(client.tracking_uri):
                artifacts_at(client, self.location).delete_artifacts(name)

    def delete(self) -> None:
        """Delete the run. By itself MLflow would keep its files."""
        with _calling(self.uri) as client:
            entries = artifacts_at(client, self.location).list_artifacts()
        for entry in entries:
            self.remove(entry.path)
        with _calling(self.uri) as client:
            client.delete_run(self.run_id)


class Files:
    """The runs in the experiment `copt-jobs`, which is `copt-jobs (ACCOUNT)` for every account but the first.

    A run is found by its tag `copt.id`: a job's id, or the digest of a file of demonstrations.
    """

    def __init__(self, uri: str | None = None) -> None:
        self._uri = uri

    def tagged(self, name: str, value: str) -> list[RunFiles]:
        """The runs with this tag that the account can see. Both must be safe in a query."""
        with _calling(self._uri) as client:
            found = all_pages(client.search_experiments, filter_string=f"name LIKE '%{EXPERIMENT}%'")
            return self._search(client, [experiment.experiment_id for experiment in found], name, value)

    def of_job(self, job_id: str) -> RunFiles | None:
        runs = self.tagged("copt.id", job_id)
        if len(runs) > 1:  # resuming runs the code in one of them, and any account can tag a run
            raise InputError(
                f"The MLflow runs {' and '.join(run.run_id for run in runs)} each claim to hold the job {job_id}. "
                "Delete the one that does not."
            )
        return runs[0] if runs else None

    def create(self, identity: str, tags: dict[str, str] | None = None) -> RunFiles:
        """This account's run with this identity, made if need be. It only holds files, so it is never `RUNNING`."""
        with _calling(self._uri) as client:
            experiment = experiment_id(client, EXPERIMENT)
            found = self._search(client, [experiment], "copt.id", identity)
            marks = {"copt.id": identity} | (tags or {})
            run = found[0] if found else self._of(client.create_run(experiment, tags=marks, run_name=identity))
            client.set_terminated(run.run_id)
            return run

    def experiment_of(self, name: str, *, create: bool) -> str | None:
        """The id of the experiment that a job called `name` logs to, if it exists or is to be created."""
        with _calling(self._uri) as client:
            if create:
                return experiment_id(client, name)
            found = client.get_experiment_by_name(name)
            return found.experiment_id if found and found.lifecycle_stage == "active" else None

    def upload_once(self, identity: str, file: Path) -> None:
        """Store `file`, unless this account has already stored it whole."""
        run = self.create(identity)
        if "copt.complete" not in run.tags():
            run.upload(file, "")
            run.set_tag("copt.complete", "true")

    def fail_open_runs(self, run_ids: Iterable[str], cause: str) -> None:
        """End those of these runs that are still running."""
        with _calling(self._uri) as client:
            from copt_service.tracking.runs import end_run

            for info in (client.get_run(run_id).info for run_id in run_ids):
                if (info.status, info.lifecycle_stage) == ("RUNNING", "active"):
                    end_run(client, info.run_id, "failed", cause)

    def _search(self, client: "MlflowClient", experiments: list[str], name: str, value: str) -> list[RunFiles]:
        runs = all_pages(client.search_runs, experiments, f"tags.`{name}` = '{value}'") if experiments else []
        return [self._of(run) for run in runs]

    def _of(self, run: "Run") -> RunFiles:
        return RunFiles(self._uri, run.info.run_id, run.info.artifact_uri)
