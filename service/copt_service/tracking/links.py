"""Addresses of MLflow's pages that open on an experiment's runs."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, urlencode

from copt.cache import cache_dir
from copt.redaction import redact
from copt_service.tracking.store import all_pages, is_databricks, is_server

if TYPE_CHECKING:
    from mlflow import MlflowClient

MLFLOW_PORT = 5000
MOST_LINKS = 5
_FOR_TRAINING = {"workflowType": "machine_learning"}  # or the pages are those for language models


def runs_page(address: str, experiment_id: str, parent_id: str | None = None) -> str:
    """The experiment's table of runs, or the curves of one parent's children, which the table keeps folded away."""
    curves = {
        "compareRunsMode": "CHART",
        "searchFilter": f"tags.mlflow.parentRunId = '{parent_id}'",
        "orderByKey": "tags.`mlflow.runName`",  # in order of date, children are folded into their parent
    }
    query = urlencode(_FOR_TRAINING | (curves if parent_id else {}))
    return f"{redact(address).rstrip('/')}/#/experiments/{quote(experiment_id)}/runs?{query}"


def search_page(address: str, name: str) -> str:
    """The list of the experiments called `name`, for one that has no id yet."""
    return f"{redact(address).rstrip('/')}/#/experiments?{urlencode({'experimentSearchFilter': name} | _FOR_TRAINING)}"


def link_to_runs(store: str, experiment_id: str, parent_id: str | None = None) -> str | None:
    """`runs_page` on the store's own server, or on `copt ui` with a word on starting that. Databricks has neither."""
    if is_server(store):
        return None if is_databricks(store) else runs_page(store, experiment_id, parent_id)
    if (note := _address_file(store)).is_file():
        return runs_page(note.read_text(), experiment_id, parent_id)
    return f"{runs_page(f'http://127.0.0.1:{MLFLOW_PORT}', experiment_id, parent_id)}  (after `copt ui`)"


@contextmanager
def serving(store: str, address: str) -> Iterator[None]:
    """Let this user's other commands know, for the length of the block, where the store's pages are."""
    (note := _address_file(store)).write_text(address)
    try:
        yield
    finally:
        note.unlink(missing_ok=True)


def recent_experiments(client: "MlflowClient") -> dict[str, str]:
    """The names, by id, of the experiments that were launched last, the newest first."""
    if is_databricks(client.tracking_uri):
        return {}
    names = {found.experiment_id: found.name for found in all_pages(client.search_experiments)}
    parents = client.search_runs(
        list(names), "tags.`copt.key` = 'experiment'", max_results=100, order_by=["attributes.start_time DESC"]
    )
    ids = list(dict.fromkeys(run.info.experiment_id for run in parents))
    return {key: names[key] for key in ids[:MOST_LINKS]}


def _address_file(store: str) -> Path:
    return cache_dir("ui") / hashlib.sha256(redact(store).encode()).hexdigest()[:16]
