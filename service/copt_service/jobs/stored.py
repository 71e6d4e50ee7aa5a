"""A job's files in MLflow, as a client reads and deletes them."""

import json
import logging
import re
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from copt_service.jobs.mirror import ATTEMPT, MISSING, RESULTS, demos_tag
from copt_service.tracking.files import Denied, Files, RunFiles, Unreachable

log = logging.getLogger(__name__)


def find(files: Files, job_id: str) -> RunFiles | None:
    """The run that holds a job's files. Text that cannot be an id never reaches a query."""
    return files.of_job(job_id) if re.fullmatch(r"\w[\w.+-]*", job_id) else None


def download_out(run: RunFiles, folder: Path) -> Path | None:
    """The job's output folder. A running job may prune a checkpoint between its listing and its download."""
    if missing := run.tags().get(MISSING):
        log.warning("These files were too large for MLflow, and are only on the head: %s.", missing)
    for attempt in ("1", "2"):
        (folder / attempt).mkdir()
        with suppress(Unreachable):
            return run.download("out", folder / attempt)
    return run.download("out", folder)


def download_settings(run: RunFiles, folder: Path) -> None:
    """The settings.json of the job and of its experts, which say where their checkpoints are."""
    for name in run.names("out"):
        if re.fullmatch(r"out/(experts[^/]*/)?settings\.json", name):
            run.download(name, folder)


def fail_open_runs(files: Files, run: RunFiles) -> None:
    """End the MLflow runs that a job left open because its head was lost with it."""
    with TemporaryDirectory() as scratch:
        if file := run.download(RESULTS, Path(scratch)):
            results = json.loads(file.read_bytes())
            ids = filter(None, (entry["mlflow_run_id"] for entry in [results, *results["runs"]]))
            files.fail_open_runs(ids, "The job's driver was lost.")


def withdraw(run: RunFiles) -> None:
    """Stop the job if it runs on another cluster. An account that may not change the job is refused here."""
    run.set_tag(ATTEMPT, "deleted")


def delete(files: Files, run: RunFiles, *, with_demos: bool) -> None:
    """Delete a job's files and, `with_demos`, the large demonstrations that no other job uses."""
    digests = [name.removeprefix(demos_tag("")) for name in run.tags() if name.startswith(demos_tag(""))]
    with suppress(Unreachable):  # those runs may be gone already
        fail_open_runs(files, run)
    run.delete()
    for digest in digests if with_demos else []:
        if digest.isalnum() and not files.tagged(demos_tag(digest), "true"):
            for upload in files.tagged("copt.id", digest):
                with suppress(Denied):  # another account's copy
                    upload.delete()
