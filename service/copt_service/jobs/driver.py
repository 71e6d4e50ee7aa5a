"""The entry point of every job. It runs on the head, in the folder that `bundle.pack` filled."""

import os
import shutil
import signal
import sys
import time
from collections.abc import Callable
from contextlib import chdir, suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import psutil

from copt.errors import InputError
from copt.redaction import masked_paths, redact, remember, unmasked
from copt.rllib.embedded import kill
from copt_service import credentials
from copt_service.jobs.head import enter_job, job_folder
from copt_service.jobs.mirror import Mirror
from copt_service.jobs.request import SEALED_FILE, STOPPED, Request, Secrets, demos_file, digest_of, missing_secrets
from copt_service.output import locked
from copt_service.tracking import Tracker
from copt_service.tracking.files import Denied, Files, Unreachable

PATIENCE_S = 3600  # nobody is waiting at a terminal, so an outage of MLflow is sat out
PATIENCE_AFTER_STOP_S = 120
Answer = TypeVar("Answer")


def main() -> int:
    try:
        secrets, request = enter_job(), Request.read(Path.cwd())
        with locked(folder := job_folder(request.id)):
            return _mirrored(request, secrets, folder)
    except (InputError, ModuleNotFoundError) as error:
        fix = ". Install copt-ail's dependencies on every node." if isinstance(error, ModuleNotFoundError) else ""
        if isinstance(error, Denied):
            fix = " A job logs in as the head does, or as you with --pass-env MLFLOW_TRACKING_PASSWORD."
        print(f"copt: {redact(str(error))}{fix}")
        return 2
    except KeyboardInterrupt:
        return STOPPED


def _mirrored(request: Request, secrets: Secrets, folder: Path) -> int:
    """Run the job while its folder is copied to MLflow, and send the rest however it ends."""
    unwanted = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path.cwd(), folder / "inputs", ignore=unwanted, dirs_exist_ok=True)
    (folder / "inputs" / SEALED_FILE).unlink(missing_ok=True)
    mirror, status = Mirror(folder, request.id, request.demos.values()), STOPPED
    if request.resume is None:
        try:
            mirror.open()
        except Denied:
            raise
        except Unreachable:
            pass  # a new job need not wait for MLflow
    else:
        _patiently(mirror.take_over)
    mirror.start(_make_way)
    try:
        # Ray replaces its copy of the working folder when a node that shares this one's disk starts.
        with TemporaryDirectory() as own, chdir(shutil.copytree(folder / "inputs", Path(own, "inputs"))):
            status = _run(request, secrets, folder)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # a stop that comes now must not lose the results
        sent = mirror.close(PATIENCE_AFTER_STOP_S if status == STOPPED else PATIENCE_S)
        if not sent:
            print(f"The results are only in {folder} on the head. `copt jobs resume {request.id}` sends them on.")
    return status if sent else status or 1


def _make_way() -> None:
    """End at once. A last checkpoint or a last word to MLflow would now land among the later attempt's."""
    print("This job has been resumed on another cluster, or deleted, so it stops here.", flush=True)
    kill(psutil.Process().children(recursive=True))
    os._exit(STOPPED)


def _run(request: Request, secrets: Secrets, folder: Path) -> int:
    started = time.monotonic()
    from copt_service.cluster import connect
    from copt_service.experiment import overridden
    from copt_service.jobs.preflight import check_nodes
    from copt_service.results import exit_status
    from copt_service.tuning import resume_experiment, run_experiment

    out, overrides = folder / "out", request.resume or []
    known = credentials.kept(request.id) | secrets.settings
    settings: dict[str, Any] = unmasked(request.experiment, known)
    if missing := masked_paths(settings):
        raise missing_secrets(request.id, missing)
    remember(settings)
    credentials.keep(request.id, known)
    settings["code"] = None  # Ray has put the user's modules on every node's path
    tasks = overridden(settings, []).each_task()
    # Only the driver talks to MLflow, so the workers are spared its login.
    with connect(
        variables={name: value for name, value in secrets.variables.items() if not name.startswith("MLFLOW_")}
    ):
        check_nodes([asdict(task.spec) for task in tasks])
        if (out / "settings.json").exists():
            results = resume_experiment(out, overrides, started=started, secrets=known, moved=True)
        else:
            shutil.rmtree(out, ignore_errors=True)  # the remains of a start that failed
            with TemporaryDirectory(dir=folder) as scratch:
                for task in tasks:
                    if task.name in request.demos:
                        # The other read options have been applied, and a repair must not be made twice.
                        settings["tasks"].setdefault(task.name, {})["demos"] = {
                            "path": str(_demos(request.demos[task.name], Path(scratch))),
                            "tolerate": task.demos.read_options().tolerate,
                        }
                    if task.name in request.init:
                        init = folder / "inputs" / request.init[task.name]
                        settings["tasks"].setdefault(task.name, {})["init"] = str(init)
                results = run_experiment(overridden(settings, overrides), out, started=started)
        status = exit_status(results)
        caught_up = status != STOPPED and (Tracker.has_sent_all(out) or Tracker(out, results["name"]).close(PATIENCE_S))
        if caught_up and status == 0 and not all(run["mlflow_run_id"] for run in results["runs"]):
            resume_experiment(out, secrets=known, moved=True)  # trains nothing, and writes MLflow's ids
    return status


def _demos(digest: str, scratch: Path) -> Path:
    """The file with this digest. Any account can store one under its name, so the content decides."""
    if (bundled := demos_file(Path.cwd(), digest)).exists():
        return bundled

    def download() -> Path | None:
        for run in Files().tagged("copt.id", digest):
            with suppress(Denied):
                if (file := run.download(bundled.name, scratch)) and digest_of(file) == digest:
                    return file
        return None

    if (fetched := scratch / bundled.name).exists() or _patiently(download):
        return fetched
    raise InputError(
        "The head does not find the demonstrations in MLflow. Submit to the server that it logs to, and with an "
        "account whose runs it can read."
    )


def _patiently(call: Callable[[], Answer]) -> Answer:
    deadline = time.monotonic() + PATIENCE_S
    while True:
        try:
            return call()
        except Unreachable as error:
            if isinstance(error, Denied) or time.monotonic() > deadline:
                raise
            print(f"Waiting for {error}")
            time.sleep(15)


if __name__ == "__main__":
    sys.exit(main())
