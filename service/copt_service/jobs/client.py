"""The calls behind `copt submit` and `copt jobs`."""

import os
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import copt
import copt_configs
import copt_service
from copt.errors import InputError, unknown
from copt.redaction import is_secret, masked, masked_paths, redact, secrets_in
from copt_service import credentials
from copt_service.jobs import stored
from copt_service.jobs.api import JobsApi
from copt_service.jobs.request import FOLDER, JOB_VARIABLE, REQUEST_FILE, STOPPED, Request, Secrets, as_override
from copt_service.output import check_unused, file_safe
from copt_service.tracking.files import Files, Unreachable
from copt_service.tracking.links import runs_page, search_page
from copt_service.tracking.store import is_databricks, is_server

if TYPE_CHECKING:
    from ray.job_submission import JobDetails

    from copt_service.experiment import Experiment

DEFAULT_ADDRESS = "http://127.0.0.1:8265"
_POLL_S = 1.0
_WAITING = "Starting, or waiting for room on the cluster."
# By default Ray kills a job 3 s after SIGTERM, which leaves no time for a last checkpoint and its upload.
_GRACEFUL_STOP = {"RAY_JOB_STOP_SIGNAL": "SIGINT", "RAY_JOB_STOP_WAIT_TIME_S": "600"}


@dataclass(frozen=True)
class Job:
    """The latest attempt at an experiment. Resuming keeps `id` and makes a new Ray job, `submission_id`."""

    id: str
    name: str
    status: str
    """`pending`, `running`, `stopped`, `failed` or `finished`. A job is `pending` while it waits for room."""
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
            passed = {name: os.environ[name] for name in pass_env}
        except KeyError as error:
            raise InputError(f"The variable {error} is to be passed on, but is not set. Set it first.") from None
        if "MLFLOW_TRACKING_PASSWORD" in passed and (user := os.environ.get("MLFLOW_TRACKING_USERNAME")):
            passed["MLFLOW_TRACKING_USERNAME"] = user
        self._hidden = {name: value for name, value in passed.items() if is_secret(name) or masked(value) != value}
        self._passed = {name: value for name, value in passed.items() if name not in self._hidden}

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
                "Give its http(s):// address, or `databricks`, as --tracking-uri or MLFLOW_TRACKING_URI."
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
        self._variables()  # asks the cluster, so a refusal comes before the slow checks
        from copt_service.jobs.bundle import pack
        from copt_service.tuning import check_experiment

        check_experiment(experiment)
        job_id = f"{file_safe(experiment.name)}-{secrets.token_hex(4)}"
        hidden = secrets_in(experiment.model_dump(mode="json"))
        with TemporaryDirectory() as bundle:
            pack(job_id, experiment, include, Path(bundle), lambda file: self._files.upload_once(file.stem, file))
            self._launch(Path(bundle), job_id, hidden)
        return job_id

    def list(self) -> Sequence[Job]:
        """The jobs that this cluster remembers, oldest first."""
        return [self._with_waiting(details) for details in self._latest().values()]

    def get(self, job_id: str) -> Job:
        """One of the jobs that `list` gives."""
        if job_id not in (jobs := self._latest()):
            raise unknown("job", job_id, jobs) if jobs else InputError(f"{self.address} has no jobs. Check --address.")
        return self._with_waiting(jobs[job_id])

    def link(self, job_id: str) -> str | None:
        """Where a browser finds the runs of the job's experiment. None on Databricks, whose pages lie elsewhere."""
        name, uri = self.get(job_id).name, self.tracking_uri
        if is_databricks(uri):
            return None
        # An experiment belongs to the account that creates it, so the job's is made here only under the job's login.
        own_login = any(f"MLFLOW_TRACKING_{part}" in os.environ for part in ("PASSWORD", "TOKEN")) or redact(uri) != uri
        shared = uri == self._advertised or "MLFLOW_TRACKING_PASSWORD" in self._hidden or not own_login
        found = None
        with suppress(Unreachable):
            found = self._files.experiment_of(name, create=shared)
        return runs_page(uri, found) if found else search_page(uri, name)

    def logs(self, job_id: str) -> str:
        """What the latest attempt has printed so far."""
        return self._logs(self._refreshed(self.get(job_id)))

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
        """Block until the job is done."""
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
        """Carry on after a stop or a crash, or to a larger budget. The cluster may be a new one on the same MLflow.

        A job that is still running on another cluster stops there.
        """
        from copt_service.tuning import check_resumable

        check_resumable(overrides)
        attempts = self._ended_attempts(job_id)
        with TemporaryDirectory() as scratch:
            run = stored.find(self._files, job_id)
            if attempts and not (run and run.download(f"inputs/{REQUEST_FILE}", Path(scratch))):
                self._on_head("send", job_id, Path(scratch, "send"))  # MLflow was down for as long as the job ran
                run = stored.find(self._files, job_id)
            bundle = run and run.download("inputs", Path(scratch))
            if not bundle or not (bundle / REQUEST_FILE).exists():
                raise self._not_stored(job_id)
            request, hidden = _resuming(Request.read(bundle), overrides)
            request.write(bundle)
            # Two commands at once choose the same id, and Ray accepts only the first.
            self._launch(bundle, f"{job_id}.r{len(attempts)}", hidden)
        return job_id

    def fetch(self, job_id: str, out: Path | str | None = None) -> Path:
        """Bring the job's folder to `out` (by default `copt-runs/JOB`). While it runs, that is a minute old."""
        out = Path(out or Path("copt-runs", file_safe(job_id))).absolute()
        check_unused(out)
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(prefix=".fetching-", dir=out.parent) as scratch:
                run = stored.find(self._files, job_id)
                if not (found := run and stored.download_out(run, Path(scratch))):
                    raise self._not_stored(job_id)
                return found.replace(out)
        except OSError as error:
            raise InputError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None

    def delete(self, job_id: str) -> None:
        """Delete a job's files and checkpoints, on this head and in MLflow. The MLflow runs with its curves stay."""
        attempts, run = self._ended_attempts(job_id), stored.find(self._files, job_id)
        if not attempts and not run:
            raise self._not_stored(job_id)
        with TemporaryDirectory() as scratch:
            if run:
                stored.withdraw(run)
                (settings := Path(scratch, FOLDER)).mkdir()
                stored.download_settings(run, settings)
            self._on_head("delete", job_id, Path(scratch))
        if run:  # a job that has only just been submitted may need the same demonstrations without having said so
            stored.delete(self._files, run, with_demos=all(job.status != "pending" for job in self.list()))
        with self._api.calling() as ray:
            for attempt in attempts:
                ray.delete_job(attempt.submission_id)
        credentials.forget(job_id)

    @property
    def _files(self) -> Files:
        return Files(self.tracking_uri)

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

    def _launch(self, bundle: Path, submission_id: str, hidden: dict[str, Any]) -> None:
        request = Request.read(bundle)
        metadata = {"copt.job": request.id, "copt.name": request.experiment["name"]}
        self._start("driver", bundle, Secrets(settings=hidden, variables=self._hidden), {}, submission_id, metadata)
        credentials.keep(request.id, hidden)  # for resuming on a head that has never seen them

    def _on_head(self, action: str, job_id: str, bundle: Path) -> None:
        """Run one of `upkeep`'s actions, and leave no trace of it among Ray's jobs."""
        (bundle / FOLDER).mkdir(parents=True, exist_ok=True)
        (bundle / FOLDER / "action").write_text(action)  # Ray takes no empty working folder
        hidden = Secrets(variables=self._hidden)
        submission_id = self._start(f"upkeep {action}", bundle, hidden, {JOB_VARIABLE: job_id})
        with self._api.calling() as ray:
            while not (status := ray.get_job_status(submission_id)).is_terminal():
                time.sleep(_POLL_S)
            output = redact(ray.get_job_logs(submission_id)).strip()
            ray.delete_job(submission_id)
        if status.value != "SUCCEEDED":
            cause = output.splitlines()[-1] if output else status.value.lower()
            raise InputError(f"The head could not {action} the files of {job_id}: {cause}")

    def _start(
        self,
        program: str,
        bundle: Path,
        hidden: Secrets,
        variables: dict[str, str],
        submission_id: str | None = None,
        metadata: dict[str, str] | None = None,
    ) -> str:
        runtime_env = {
            "working_dir": str(bundle),
            "py_modules": [copt, copt_service, copt_configs],
            "env_vars": self._variables() | variables | hidden.seal(bundle),
        }
        with self._api.calling() as ray:
            return ray.submit_job(
                entrypoint=f"exec python -m copt_service.jobs.{program}",
                submission_id=submission_id,
                metadata=metadata,
                runtime_env=runtime_env,
            )

    def _attempts(self) -> Sequence["JobDetails"]:
        with self._api.calling() as ray:
            ours = [each for each in ray.list_jobs() if each.submission_id and "copt.job" in (each.metadata or {})]
        return sorted(ours, key=lambda details: details.start_time or 0)

    def _latest(self) -> dict[str, "JobDetails"]:
        return {_job(details).id: details for details in self._attempts()}

    def _ended_attempts(self, job_id: str) -> Sequence[Job]:
        attempts = [job for job in map(_job, self._attempts()) if job.id == job_id]
        if not all(job.done for job in attempts):
            raise InputError(f"The job {job_id} is still running. Stop it first, or let it finish.")
        return attempts

    def _with_waiting(self, details: "JobDetails") -> Job:
        """Ray calls a job running as soon as its driver is."""
        job = _job(details)
        waiting = job.status == "running" and self._api.is_waiting(details.job_id)
        return replace(job, status="pending", message=_WAITING) if waiting else job

    def _not_stored(self, job_id: str) -> InputError:
        where = f"MLflow at {redact(self.tracking_uri)}"
        if job_id in (jobs := self._latest()):
            return InputError(
                f"{where} has no files of the {_job(jobs[job_id]).status} job {job_id} that this account can see. "
                f"See `copt jobs logs {job_id}`."
            )
        hint = str(unknown("job", job_id, jobs)) if jobs else "Check --address and --tracking-uri."
        return InputError(f"Neither {self.address} nor {where} has a job {job_id} that this account can see. {hint}")

    def _refreshed(self, job: Job) -> Job:
        with self._api.calling() as ray:
            return _job(ray.get_job_info(job.submission_id))

    def _logs(self, job: Job) -> str:
        with self._api.calling() as ray:
            text = ray.get_job_logs(job.submission_id) if job.status != "pending" else ""
        return redact(text + (f"{job.message}\n" if job.message else ""))


def _resuming(request: Request, overrides: Sequence[str]) -> tuple[Request, dict[str, Any]]:
    """The request with these overrides, and apart from it every secret of the job that this machine knows."""
    from copt_service.experiment import secret_of

    hidden = credentials.kept(request.id) | secrets_in(request.experiment)  # a version 1 request holds its own
    public, others = masked(request.experiment), []
    for override in overrides:
        if not (given := secret_of(override)):
            others.append(override)
        elif paths := [path for path in masked_paths(public) if given[0] in (path, as_override(path))]:
            hidden |= dict.fromkeys(paths, given[1])
        else:
            raise InputError(f"{given[0]} is not a secret of this job, so it cannot change on resuming.")
    return replace(request, experiment=public, resume=others), hidden


def _job(details: "JobDetails") -> Job:
    metadata = details.metadata or {}
    status = {"SUCCEEDED": "finished"}.get(details.status.value, details.status.value.lower())
    if details.driver_exit_code == STOPPED:
        status = "stopped"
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
