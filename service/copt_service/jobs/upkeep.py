"""Short Ray jobs that reach a job's folder on the head: `send` stores it in MLflow, and `delete` removes it."""

import os
import shutil
import sys
from pathlib import Path

from copt.errors import InputError
from copt.redaction import redact
from copt_service import credentials
from copt_service.jobs.head import enter_job, job_folder
from copt_service.jobs.mirror import Mirror
from copt_service.jobs.request import FOLDER, JOB_VARIABLE, REQUEST_FILE, Request
from copt_service.output import locked


def send(job_id: str, folder: Path) -> None:
    """For a job whose whole run fell in an outage of MLflow."""
    if (folder / "inputs" / REQUEST_FILE).exists():
        Mirror(folder, job_id, Request.read(folder / "inputs").demos.values()).sync()


def delete(job_id: str, folder: Path) -> None:
    """The client sends the stored settings along, since another head may have written the checkpoints."""
    from copt_service.tuning import delete_checkpoints

    for out in (folder / "out", Path(FOLDER, "out").absolute()):
        delete_checkpoints(out)
    credentials.forget(job_id)
    shutil.rmtree(folder)


def main(action: str) -> int:
    try:
        enter_job()
        job_id = os.environ[JOB_VARIABLE]
        with locked(folder := job_folder(job_id)):
            {"send": send, "delete": delete}[action](job_id, folder)
    except InputError as error:
        print(redact(str(error)))
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
