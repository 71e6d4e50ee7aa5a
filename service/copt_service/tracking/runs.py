"""Turns journal events into MLflow calls, so that applying an event twice equals applying it once."""

import hashlib
import json
import platform
import posixpath
import re
import shutil
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, LoggedModelOutput, Metric, Param, Run, RunTag, ViewType
from mlflow.exceptions import MlflowException

from copt_service.tracking.errors import TOO_LARGE, describe, http_status
from copt_service.tracking.journal import Event
from copt_service.tracking.naming import experiment_id
from copt_service.tracking.store import all_pages, artifacts_at

MODEL_NAME = "policy"
_PACKAGES = ("copt-ail", "torch", "ray", "mlflow", "numpy", "gymnasium", "dm_control", "mujoco")
_STATUS = {"finished": "FINISHED", "failed": "FAILED"}  # MLflow's only word for the others is KILLED
_LONGEST_VALUE = 5000


class Rejected(Exception):
    """An event that can never be sent. It is skipped, so that it does not hold up the rest."""


class TooLarge(Rejected):
    """The server or its proxy has refused these files for their size."""


class Runs:
    """The runs of one journal. It asks the store what exists, so make a new one after any failure."""

    def __init__(self, client: MlflowClient, experiment: str, identity: str, out: Path) -> None:
        self._client, self._identity, self._out = client, identity, out
        self.experiment_id = experiment_id(client, experiment)
        found = {run.data.tags["copt.key"]: run for run in self._search()}
        self.ids = {key: run.info.run_id for key, run in found.items()}
        self._earlier_metrics = {(run.info.run_id, name) for run in found.values() for name in run.data.metrics}
        self._steps: dict[tuple[str, str], set[int]] = {}

    def apply(self, event: Event) -> None:
        if event["kind"] != "start" and event["key"] not in self.ids:
            raise Rejected("the run was never started")
        try:
            getattr(self, f"_{event['kind']}")(event)
        except (MlflowException, OSError) as error:
            code = getattr(error, "error_code", None)
            if http_status(error) == TOO_LARGE:
                raise TooLarge(event.get("path", f"the {event['kind']} of {event['key']}")) from error
            before_mlflow_3 = event["kind"] == "model" and code == "ENDPOINT_NOT_FOUND"
            if before_mlflow_3 or code in ("INVALID_PARAMETER_VALUE", "INVALID_STATE"):
                raise Rejected(describe(error)) from error
            raise

    def fail_open(self, cause: str) -> None:
        """End the runs that are still running."""
        for run in self._search():
            if (run.info.status, run.info.lifecycle_stage) == ("RUNNING", "active"):
                end_run(self._client, run.info.run_id, "failed", cause)

    def _search(self) -> list[Run]:
        query = f"tags.`copt.id` = '{self._identity}'"
        return all_pages(self._client.search_runs, [self.experiment_id], query, ViewType.ALL)

    def _start(self, event: Event) -> None:
        key = event["key"]
        if key not in self.ids:
            marks = {"copt.id": self._identity, "copt.key": key}
            if event["parent"] in self.ids:
                marks["mlflow.parentRunId"] = self.ids[event["parent"]]
            run = self._client.create_run(self.experiment_id, event["time_ms"], marks, event["name"][:250])
            self.ids[key] = run.info.run_id
        else:
            run = self._client.get_run(self.ids[key])
            self._client.update_run(self.ids[key], "RUNNING")
        params, tags = _legal(event["params"]), _legal(event["tags"]) | _versions() | {"copt.status": "running"}
        for name in params.keys() & run.data.params.keys():  # MLflow's parameters cannot change
            if (value := params.pop(name)) != run.data.params[name]:
                tags[f"resumed.{name}"] = value
        self._client.log_batch(
            self.ids[key],
            params=[Param(*item) for item in params.items()],
            tags=[RunTag(*item) for item in tags.items()],
        )

    def _metrics(self, event: Event) -> None:
        run_id, step = self.ids[event["key"]], event["step"]
        values = {_legal_name(name): value for name, value in event["values"].items()}
        new = [
            Metric(name, value, event["time_ms"], step)
            for name, value in values.items()
            if step not in self._logged_steps(run_id, name)
        ]
        try:
            self._client.log_batch(run_id, new)
        except MlflowException as error:
            if error.error_code != "INVALID_PARAMETER_VALUE":
                raise
            self._log_each(run_id, new)
        for metric in new:
            self._logged_steps(run_id, metric.key).add(step)

    def _log_each(self, run_id: str, metrics: list[Metric]) -> None:
        """One metric that this server refuses fails a whole batch, so send them singly."""
        for metric in metrics:
            try:
                self._client.log_batch(run_id, [metric])
            except MlflowException as error:
                if error.error_code != "INVALID_PARAMETER_VALUE":
                    raise
                print(f"Skipped the metric {metric.key!r}: {describe(error)}", flush=True)

    def _logged_steps(self, run_id: str, name: str) -> set[int]:
        if (run_id, name) not in self._steps:
            history = self._client.get_metric_history(run_id, name) if (run_id, name) in self._earlier_metrics else []
            self._steps[run_id, name] = {metric.step for metric in history}
        return self._steps[run_id, name]

    def _dataset(self, event: Event) -> None:
        source = json.dumps({"uri": str((self._out / event["path"]).resolve())})
        name, digest = event["name"][:250], event["digest"][:32]
        dataset = Dataset(name, digest, "local", source, profile=json.dumps(event["profile"]))
        use = DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])
        self._client.log_inputs(self.ids[event["key"]], [use])

    def _artifact(self, event: Event) -> None:
        source, name = self._existing(event), PurePosixPath(event["name"])
        store = artifacts_at(self._client, self._client.get_run(self.ids[event["key"]]).info.artifact_uri)
        refused = []
        for file in sorted(filter(Path.is_file, source.rglob("*"))) if source.is_dir() else [source]:
            target = name / file.relative_to(source)
            with TemporaryDirectory() as scratch:  # MLflow names an artifact after its file
                named = file if file.name == target.name else shutil.copy(file, Path(scratch, target.name))
                try:
                    store.log_artifact(str(named), "/".join(target.parts[:-1]) or None)
                except (MlflowException, OSError) as error:
                    if http_status(error) != TOO_LARGE:
                        raise
                    refused.append(str(target))
        if refused:
            raise TooLarge(", ".join(refused))

    def _model(self, event: Event) -> None:
        from copt_service.tracking.model import save_model

        run_id, source = self.ids[event["key"]], self._existing(event)
        digest = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(source.glob("policy.*")))).hexdigest()
        same = self._client.search_logged_models(
            [self.experiment_id], f"source_run_id = '{run_id}' AND tags.`copt.digest` = '{digest}'"
        )
        if same and same[0].status == "READY":
            return
        with TemporaryDirectory() as scratch:
            try:
                save_model(source, Path(scratch))
            except Exception as error:
                raise Rejected(f"the policy could not be exported: {error}") from error
            (model,) = same[:1] or [
                self._client.create_logged_model(self.experiment_id, MODEL_NAME, run_id, {"copt.digest": digest})
            ]
            artifacts_at(self._client, model.artifact_location).log_artifacts(scratch)
        outputs = self._client.get_run(run_id).outputs
        if not outputs or model.model_id not in {output.model_id for output in outputs.model_outputs}:
            self._client.log_outputs(run_id, [LoggedModelOutput(model.model_id, step=0)])
        self._client.finalize_logged_model(model.model_id, "READY")

    def _end(self, event: Event) -> None:
        end_run(self._client, self.ids[event["key"]], event["status"], event["error"], event["time_ms"])

    def _discard(self, event: Event) -> None:
        if self._client.get_run(run_id := self.ids[event["key"]]).info.lifecycle_stage == "active":
            end_run(self._client, run_id, "discarded", None, event["time_ms"])
            self._client.delete_run(run_id)

    def _existing(self, event: Event) -> Path:
        path = (self._out / event["path"]).resolve()
        if not path.exists():
            raise Rejected(f"{path} is gone")
        return path


def end_run(client: MlflowClient, run_id: str, status: str, error: str | None, time_ms: int | None = None) -> None:
    """Close a run with one of our statuses."""
    tags = [RunTag("copt.status", status)]
    if error:
        tags.append(RunTag("copt.error", error[-_LONGEST_VALUE:]))
    client.log_batch(run_id, tags=tags)
    client.set_terminated(run_id, _STATUS.get(status, "KILLED"), time_ms)


def _legal(values: dict[str, str]) -> dict[str, str]:
    return {_legal_name(name): value[:_LONGEST_VALUE] for name, value in values.items()}


def _legal_name(name: str) -> str:
    """MLflow takes few characters, and only names that are plain relative paths. One other fails a whole batch."""
    name = re.sub(r"[^\w.\-/ :]", "_", name)[:240]
    plain = name == posixpath.normpath(name) and not name.startswith(("/", "..")) and name != "."
    return name if plain else re.sub(r"[./]", "_", name) or "_"


@cache
def _versions() -> dict[str, str]:
    versions = {"version.python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[f"version.{package}"] = version(package)
        except PackageNotFoundError:
            versions[f"version.{package}"] = "not installed"
    return versions
