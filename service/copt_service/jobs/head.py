"""What the programs that run on the head share: the job's folder and its environment."""

import os
from pathlib import Path

from copt.cache import cache_dir
from copt.errors import InputError
from copt.redaction import remember
from copt_service.jobs.request import Secrets
from copt_service.tracking.store import mlflow_environment


def job_folder(job_id: str) -> Path:
    """This job's folder on this head, which only the head's account can read. It is created if need be."""
    folder = Path(os.environ.get("COPT_JOBS_DIR") or cache_dir("jobs")) / job_id
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o700)
    return folder


def enter_job() -> Secrets:
    """Take on the variables that the client has sent. Call it before anything imports MLflow."""
    secrets = Secrets.unseal(Path.cwd())
    remember(secrets.variables)
    os.environ.update(secrets.variables)
    os.environ.update(mlflow_environment())
    if not os.environ.get("MLFLOW_TRACKING_URI"):
        raise InputError("The head has no MLFLOW_TRACKING_URI. Set it there, or pass --cluster-tracking-uri.")
    return secrets
