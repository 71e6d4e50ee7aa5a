"""The entry point of every job. It runs on the head, in the folder that `bundle.pack` filled."""

import os
import shutil
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from copt.cache import cache_dir
from copt.errors import InputError
from copt.redaction import redact
from copt_service.jobs.mirror import Mirror
from copt_service.jobs.request import Request, demos_file
from copt_service.tracking import Tracker
from copt_service.tracking.files import Files, Unreachable
from copt_service.tracking.store import mlflow_environment

PATIENCE_S = 3600  # nobody is waiting at a terminal, so an outage of MLflow is sat out
PATIENCE_AFTER_STOP_S = 60
STOPPED = 130


def main() -> int:
    if not os.environ.get("MLFLOW_TRACKING_URI"):
        print("copt: The head has no MLFLOW_TRACKING_URI. Set it there, or pass --cluster-tracking-uri.")
        return 2
    os.environ.update(mlflow_environment())  # before Tune imports MLflow, on a cluster that is not ours
    request = Request.read(Path.cwd())
    folder = Path(os.environ.get("COPT_JOBS_DIR") or cache_dir("jobs")) / request.id
    shutil.copytree(Path.cwd(), folder / "inputs", ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
    mirror, status = Mirror(folder, request.id), 1
    try:
        status = _run(request, folder)
    except (InputError, ModuleNotFoundError) as error:
        fix = ". Install copt-ail's dependencies on every node." if isinstance(error, ModuleNotFoundError) else ""
        print(f"copt: {redact(str(error))}{fix}")
        status = 2
    except KeyboardInterrupt:
        status = STOPPED
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # a stop that comes now must not lose the results
        sent = mirror.close(PATIENCE_AFTER_STOP_S if status == STOPPED else PATIENCE_S)
    if not sent:
        print(f"The results are only in {folder} on the head. `copt jobs resume {request.id}` sends them to MLflow.")
        return status or 1
    return status


def _run(request: Request, folder: Path) -> int:
    started = time.monotonic()
    from copt_service.cluster import connect
    from copt_service.experiment import overridden
    from copt_service.jobs.preflight import check_nodes
    from copt_service.results import exit_status
    from copt_service.tuning import resume_experiment, run_experiment

    out, overrides = folder / "out", request.resume or []
    settings: dict[str, Any] = request.experiment | {
        "code": None
    }  # Ray has put the user's modules on every node's path
    tasks = overridden(settings, []).each_task()
    with connect():
        check_nodes([asdict(task.spec) for task in tasks])
        if request.resume is not None and not (out / "settings.json").exists():
            _download(request.id, "out", out)  # this head is not the one that the job ran on
        if (out / "settings.json").exists():
            results = resume_experiment(out, overrides, started=started)
        else:
            shutil.rmtree(out, ignore_errors=True)  # the remains of a start that failed
            with TemporaryDirectory(dir=folder) as scratch:
                for task in (task for task in tasks if task.name in request.demos):
                    # The other read options have been applied, and a repair must not be made twice.
                    settings["tasks"].setdefault(task.name, {})["demos"] = {
                        "path": str(_demos(request.demos[task.name], Path(scratch))),
                        "tolerate": task.demos.read_options().tolerate,
                    }
                results = run_experiment(overridden(settings, overrides), out, started=started)
        status = exit_status(results)
        caught_up = status != STOPPED and Tracker(out, results["name"]).close(PATIENCE_S)
        if caught_up and status == 0 and not all(run["mlflow_run_id"] for run in results["runs"]):
            resume_experiment(out)  # trains nothing, and writes the ids that MLflow has given since
    return status


def _demos(digest: str, scratch: Path) -> Path:
    bundled = demos_file(Path.cwd(), digest)
    file = bundled if bundled.exists() else scratch / bundled.name
    if not file.exists() and not _download(digest, file.name, file):
        raise InputError("The cluster's MLflow server lacks the demonstrations. Submit to the server that it logs to.")
    return file


def _download(identity: str, name: str, target: Path) -> bool:
    with TemporaryDirectory(dir=target.parent) as scratch:
        found = _patiently(lambda: Files().download(identity, name, Path(scratch)))
        if found:
            shutil.rmtree(target, ignore_errors=True)
            found.replace(target)
    return bool(found)


def _patiently(call: Callable[[], Path | None]) -> Path | None:
    deadline = time.monotonic() + PATIENCE_S
    while True:
        try:
            return call()
        except Unreachable as error:
            if time.monotonic() > deadline:
                raise
            print(f"Waiting for {error}")
            time.sleep(15)


if __name__ == "__main__":
    sys.exit(main())
