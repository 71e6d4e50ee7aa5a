"""Reading back the results that experiments attached to their MLflow parent runs."""

from pathlib import Path
from typing import TYPE_CHECKING

from copt.errors import InputError, unknown
from copt.redaction import redact
from copt_service.tracking.naming import experiment_name
from copt_service.tracking.store import all_pages, open_client, sqlite_file, tracking_uri

if TYPE_CHECKING:
    from mlflow import MlflowClient

MAX_PARENTS = 1000


def download_results(experiment: str, uri: str | None, folder: Path) -> tuple[list[Path], list[str]]:
    """Each parent run's results.json, oldest first, and the names of those without one. `experiment`: a name or id."""
    uri = tracking_uri(uri)
    if (database := sqlite_file(uri)) and not database.exists():
        raise InputError(f"There is no MLflow store at {database}. Name one with --tracking-uri.")
    try:
        return _download(open_client(uri), experiment, folder)
    except InputError:
        raise
    except Exception as error:
        raise InputError(redact(f"Cannot read from MLflow at {uri}; check --tracking-uri. {error}")) from None


def _download(client: "MlflowClient", experiment: str, folder: Path) -> tuple[list[Path], list[str]]:
    # Names are compared here, never put in a query, so any character is safe in them.
    ids = {found.name: found.experiment_id for found in all_pages(client.search_experiments)}
    if experiment not in ids.values():
        experiment = experiment_name(client, experiment)
    if experiment not in (*ids, *ids.values()):
        raise unknown("MLflow experiment", experiment, ids)
    parents = client.search_runs(
        [ids.get(experiment, experiment)],
        "tags.`copt.key` = 'experiment'",
        max_results=MAX_PARENTS + 1,
        order_by=["attributes.start_time ASC"],
    )
    if len(parents) > MAX_PARENTS:
        raise InputError(f"{experiment!r} holds over {MAX_PARENTS} experiments. Report on some of their folders.")
    files: list[Path] = []
    missing = []
    for parent in (run.info for run in parents):
        if any(file.path == "results.json" for file in client.list_artifacts(parent.run_id)):
            target = folder / str(len(files))
            target.mkdir()
            files.append(Path(client.download_artifacts(parent.run_id, "results.json", str(target))))
        else:
            missing.append(str(parent.run_name))
    return files, missing
