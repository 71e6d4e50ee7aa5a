"""The calls behind `copt submit` and `copt jobs`."""

import os
import re
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import copt
import copt_configs
import copt_service
from copt.errors import InputError, unknown
from copt.redaction import redact
from copt_service.jobs.api import JobsApi
from copt_service.jobs.request import Request
from copt_service.output import check_unused, file_safe
from copt_service.tracking.files import Files
from copt_service.tracking.store import is_server

if TYPE_CHECKING:
    from ray.job_submission import JobDetails

    from copt_service.experiment import Experiment

DEFAULT_ADDRESS = "http://127.0.0.1:8265"
_POLL_S = 1.0
# By default Ray kills a job 3 s after SIGTERM, which leaves no time for a last checkpoint and its upload.
_GRACEFUL_STOP = {"RAY_JOB_STOP_SIGNAL": "SIGINT", "RAY_JOB_STOP_WAIT_TIME_S": "600"}


@dataclass(frozen=True)
class Job:
    """The latest attempt at an experiment. Resuming keeps `id` and makes a new Ray job, `submission_id`."""

    id: str
    name: str
    status: str
    """`pending`, `running`, `stopped`, `failed` or `finished`."""
    started_s: float
    submission_id: str
    message: str

    @property
    def done(self) -> bool:
        return self.status not in ("pending", "running")


class Jobs:
    """The experiments of one Ray cluster. Bad input, a refused token and a silent server raise `InputError`.

    `address` defaults to `$RAY_API_SERVER_ADDRESS`, else to `copt serve` on this machine. `tracking_uri` is the MLflow
    server; it defaults to the one the head advertises, else to `$MLFLOW_TRACKING_URI`. `cluster_tracking_uri` is the
    same server, where the head knows it by another name. `pass_env` names variables that jobs inherit from here.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        tracking_uri: str | None = None,
        cluster_tracking_uri: str | None = None,
        pass_env: Iterable[str] = (),
    ) -> None:
        self._api = JobsApi(address or os.environ.get("RAY_API_SERVER_ADDRESS") or DEFAULT_ADDRESS, token)
        self._tracking_uri, self._cluster_tracking_uri = tracking_uri, cluster_tracking_uri
        try:
            self._passed = {name: os.environ[name] for name in pass_env}
        except KeyError as error:
            raise InputError(f"The variable {error} is to be passed on, but is not set. Set it first.") from None

    @property
    def address(self) -> str:
        return self._api.address

    @cached_property
    def tracking_uri(self) -> str:
        """The MLflow server, as this machine reaches it."""
        uri = self._tracking_uri or self._advertised or os.environ.get("MLFLOW_TRACKING_URI", "")
        if not is_server(uri):
            raise InputError(
                f"Jobs on {self.address} need an MLflow server that the cluster and this machine both reach. "
                "Give its http(s):// address as --tracking-uri or MLFLOW_TRACKING_URI."
            )
        return uri.rstrip("/")

    def submit(
        self, experiment: "Experiment | Path | str", overrides: Sequence[str] = (), *, include: Iterable[Path] = ()
    ) -> str:
        """Check an experiment (a file, a preset or a loaded one) here, send it, and return the job's id.

        `include` names further files and folders for the job's working folder, which is on every node's import path.
        """
        from copt_service.experiment import Experiment, load_experiment, overridden

        if isinstance(experiment, Experiment):
            experiment = overridden(experiment.model_dump(mode="json"), overrides)
        else:
            experiment = load_experiment(experiment, overrides)
        variables = self._variables()  # asks the cluster, so a refusal comes before the slow checks
        from copt_service.jobs.bundle import pack
        from copt_service.tuning import check_experiment

        check_experiment(experiment)
        job_id = f"{file_safe(experiment.name)}-{secrets.token_hex(4)}"
        files = Files(self.tracking_uri)
        with TemporaryDirectory() as bundle:
            pack(job_id, experiment, include, Path(bundle), lambda file: files.upload_once(file.stem, file))
            self._launch(Path(bundle), job_id, variables)
        return job_id

    def list(self) -> Sequence[Job]:
        """The jobs that this cluster remembers, oldest first."""
        with self._api.calling() as ray:
            attempts = [
                _job(details)
                for details in ray.list_jobs()
                if details.submission_id and "copt.job" in (details.metadata or {})
            ]
        return [*{job.id: job for job in sorted(attempts, key=lambda job: job.started_s)}.values()]

    def get(self, job_id: str) -> Job:
        jobs = {job.id: job for job in self.list()}
        if job_id not in jobs:
            raise unknown("job", job_id, jobs) if jobs else InputError(f"{self.address} has no jobs. Check --address.")
        return jobs[job_id]

    def logs(self, job_id: str) -> str:
        """What the latest attempt has printed so far."""
        return self._logs(self.get(job_id))

    def follow(self, job_id: str) -> Iterator[str]:
        """The log as it grows, until the job is done."""
        job, shown = self.get(job_id), 0
        while True:
            job = self._refreshed(job)
            text = self._logs(job)
            if len(text) > shown:
                yield text[shown:]
                shown = len(text)
            if job.done:
                return
            time.sleep(2 * _POLL_S)

    def wait(self, job_id: str) -> Job:
        job = self.get(job_id)
        while not job.done:
            time.sleep(_POLL_S)
            job = self._refreshed(job)
        return job

    def stop(self, job_id: str, *, wait: bool = True) -> Job:
        """Stop with a last checkpoint."""
        job = self.get(job_id)
        with self._api.calling() as ray:
            ray.stop_job(job.submission_id)
        return self.wait(job_id) if wait else job

    def resume(self, job_id: str, overrides: Sequence[str] = ()) -> str:
        """Carry on after a stop or a crash, or to a larger budget. The cluster may be a new one on the same MLflow."""
        from copt_service.tuning import check_resumable

        check_resumable(overrides)
        if any(job.id == job_id and not job.done for job in self.list()):
            raise InputError(f"The job {job_id} is still running. Stop it first, or let it finish.")
        with TemporaryDirectory() as scratch:
            bundle = self._download(job_id, "inputs", Path(scratch))
            replace(Request.read(bundle), resume=list(overrides)).write(bundle)
            self._launch(bundle, f"{job_id}.{secrets.token_hex(2)}", self._variables())
        return job_id

    def fetch(self, job_id: str, out: Path | str | None = None) -> Path:
        """Bring the job's folder to `out` (by default `copt-runs/JOB`). While it runs, that lacks checkpoints."""
        out = Path(out or Path("copt-runs", file_safe(job_id))).absolute()
        check_unused(out)
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(prefix=".fetching-", dir=out.parent) as scratch:
                return self._download(job_id, "out", Path(scratch)).replace(out)
        except OSError as error:
            raise InputError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None

    @cached_property
    def _advertised(self) -> str | None:
        return self._api.advertised_mlflow()

    def _variables(self) -> dict[str, str]:
        """A head that advertises MLflow already knows its address and login."""
        uri = self.tracking_uri
        uri_there = self._cluster_tracking_uri or (uri if uri != self._advertised else None)
        if uri_there and redact(uri_there) != uri_there:
            raise InputError(
                "Ray would store the login in this MLflow address with the job. Leave it out, and set "
                "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD here and on the head."
            )
        return _GRACEFUL_STOP | ({"MLFLOW_TRACKING_URI": uri_there} if uri_there else {}) | self._passed

    def _launch(self, bundle: Path, submission_id: str, variables: dict[str, str]) -> None:
        request = Request.read(bundle)
        with self._api.calling() as ray:
            ray.submit_job(
                entrypoint="exec python -m copt_service.jobs.driver",
                submission_id=submission_id,
                metadata={"copt.job": request.id, "copt.name": request.experiment["name"]},
                runtime_env={
                    "working_dir": str(bundle),
                    "py_modules": [copt, copt_service, copt_configs],
                    "env_vars": variables,
                },
            )

    def _download(self, job_id: str, name: str, folder: Path) -> Path:
        found = re.fullmatch(r"[\w.-]+", job_id) and Files(self.tracking_uri).download(job_id, name, folder)
        if not found:
            status = self.get(job_id).status
            raise InputError(
                f"MLflow at {redact(self.tracking_uri)} has no such files of the {status} job {job_id} yet. "
                f"See `copt jobs logs {job_id}`."
            )
        return found

    def _refreshed(self, job: Job) -> Job:
        with self._api.calling() as ray:
            return _job(ray.get_job_info(job.submission_id))

    def _logs(self, job: Job) -> str:
        with self._api.calling() as ray:
            text = ray.get_job_logs(job.submission_id) if job.status != "pending" else ""
        return redact(text + (f"{job.message}\n" if job.message else ""))


def _job(details: "JobDetails") -> Job:
    metadata = details.metadata or {}
    status = {"SUCCEEDED": "finished"}.get(details.status.value, details.status.value.lower())
    # Where the driver has ended by itself, Ray's message only repeats the log.
    explained = status != "failed" or (details.driver_exit_code or -1) > 0
    return Job(
        id=metadata["copt.job"],
        name=metadata["copt.name"],
        status=status,
        started_s=(details.start_time or 0) / 1000,
        submission_id=str(details.submission_id),
        message="" if explained else (details.message or "").partition(", last available logs")[0],
    )
