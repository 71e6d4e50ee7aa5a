"""Turns journal events into MLflow calls, so that applying an event twice equals applying it once."""

import hashlib
import platform
import re
import shutil
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput, Metric, Param, Run, RunTag, ViewType
from mlflow.exceptions import MlflowException

from copt_service.tracking.journal import Event
from copt_service.tracking.store import experiment_id

MODEL_NAME = "policy"
_PACKAGES = ("copt-ail", "torch", "ray", "mlflow", "numpy", "gymnasium", "dm_control", "mujoco")
_STATUS = {"finished": "FINISHED", "failed": "FAILED"}  # MLflow's only word for the others is KILLED
_LONGEST_VALUE = 5000


class Rejected(Exception):
    """An event that can never be sent. It is skipped, so that it does not hold up the rest."""


def find_runs(client: MlflowClient, experiment: str, identity: str) -> list[Run]:
    """The runs of a Tracker, given the id of its experiment and its `copt.id`."""
    runs: list[Run] = []
    token = None
    while True:
        page = client.search_runs([experiment], f"tags.`copt.id` = '{identity}'", ViewType.ALL, page_token=token)
        runs += page
        if not (token := page.token):
            return runs


class Runs:
    """The runs of one journal. It asks the store what exists, so make a new one after any failure."""

    def __init__(self, client: MlflowClient, experiment: str, identity: str, out: Path) -> None:
        self._client, self._identity, self._out = client, identity, out
        self._experiment = experiment_id(client, experiment)
        found = {run.data.tags["copt.key"]: run for run in find_runs(client, self._experiment, identity)}
        self.ids = {key: run.info.run_id for key, run in found.items()}
        self._earlier_metrics = {(run.info.run_id, name) for run in found.values() for name in run.data.metrics}
        self._steps: dict[tuple[str, str], set[int]] = {}

    def apply(self, event: Event) -> None:
        if event["kind"] != "start" and event["key"] not in self.ids:
            raise Rejected("the run was never started")
        try:
            getattr(self, f"_{event['kind']}")(event)
        except MlflowException as error:
            before_mlflow_3 = event["kind"] == "model" and error.error_code == "ENDPOINT_NOT_FOUND"
            if before_mlflow_3 or error.error_code in ("INVALID_PARAMETER_VALUE", "INVALID_STATE"):
                raise Rejected(error.message) from error
            raise

    def _start(self, event: Event) -> None:
        key = event["key"]
        if key not in self.ids:
            marks = {"copt.id": self._identity, "copt.key": key}
            if event["parent"] in self.ids:
                marks["mlflow.parentRunId"] = self.ids[event["parent"]]
            run = self._client.create_run(self._experiment, event["time_ms"], marks, event["name"][:250])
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
        new = [
            Metric(name, value, event["time_ms"], step)
            for name, value in event["values"].items()
            if step not in self._logged_steps(run_id, name)
        ]
        self._client.log_batch(run_id, new)
        for metric in new:
            self._logged_steps(run_id, metric.key).add(step)

    def _logged_steps(self, run_id: str, name: str) -> set[int]:
        if (run_id, name) not in self._steps:
            history = self._client.get_metric_history(run_id, name) if (run_id, name) in self._earlier_metrics else []
            self._steps[run_id, name] = {metric.step for metric in history}
        return self._steps[run_id, name]

    def _artifact(self, event: Event) -> None:
        run_id, source, name = self.ids[event["key"]], self._existing(event), PurePosixPath(event["name"])
        folder = "/".join(name.parts[:-1]) or None
        if source.is_dir():
            self._client.log_artifacts(run_id, str(source), str(name))
        elif source.name == name.name:
            self._client.log_artifact(run_id, source, folder)
        else:  # MLflow names an artifact after its file
            with TemporaryDirectory() as scratch:
                self._client.log_artifact(run_id, shutil.copy(source, Path(scratch, name.name)), folder)

    def _model(self, event: Event) -> None:
        from copt_service.tracking.model import save_model

        run_id, source = self.ids[event["key"]], self._existing(event)
        digest = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(source.glob("policy.*")))).hexdigest()
        same = self._client.search_logged_models(
            [self._experiment], f"source_run_id = '{run_id}' AND tags.`copt.digest` = '{digest}'"
        )
        if same and same[0].status == "READY":
            return
        with TemporaryDirectory() as scratch:
            try:
                save_model(source, Path(scratch))
            except Exception as error:
                raise Rejected(f"the policy could not be exported: {error}") from error
            (model,) = same[:1] or [
                self._client.create_logged_model(self._experiment, MODEL_NAME, run_id, {"copt.digest": digest})
            ]
            self._client.log_model_artifacts(model.model_id, scratch)
        outputs = self._client.get_run(run_id).outputs
        if not outputs or model.model_id not in {output.model_id for output in outputs.model_outputs}:
            self._client.log_outputs(run_id, [LoggedModelOutput(model.model_id, step=0)])
        self._client.finalize_logged_model(model.model_id, "READY")

    def _end(self, event: Event) -> None:
        run_id = self.ids[event["key"]]
        tags = [RunTag("copt.status", event["status"])]
        if event["error"]:
            tags.append(RunTag("copt.error", event["error"][-_LONGEST_VALUE:]))
        self._client.log_batch(run_id, tags=tags)
        self._client.set_terminated(run_id, _STATUS.get(event["status"], "KILLED"), event["time_ms"])

    def _existing(self, event: Event) -> Path:
        path = (self._out / event["path"]).resolve()
        if not path.exists():
            raise Rejected(f"{path} is gone")
        return path


def _legal(values: dict[str, str]) -> dict[str, str]:
    """One name that MLflow refuses would lose the whole batch."""
    return {re.sub(r"[^\w.\-/ ]", "_", name)[:240]: value[:_LONGEST_VALUE] for name, value in values.items()}


@cache
def _versions() -> dict[str, str]:
    versions = {"version.python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[f"version.{package}"] = version(package)
        except PackageNotFoundError:
            versions[f"version.{package}"] = "not installed"
    return versions
