"""Logs to MLflow without ever waiting for it: each call appends to a file, and another process does the sending."""

import logging
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from copt.redaction import masked, redact
from copt_service.tracking.journal import Journal, Progress
from copt_service.tracking.links import link_to_runs
from copt_service.tracking.store import LOCAL_STORE, tracking_uri

log = logging.getLogger(__name__)
PATIENCE_S = 180.0


class Tracker:
    """The MLflow runs of the folder `out`, each known by a key of the caller's choice.

    The queue lives in `out/tracking`, so a later Tracker on the same folder reopens the same runs and sends what is
    left. The store is `uri`, else `$MLFLOW_TRACKING_URI`, else the one this folder used before, else the local one.
    With `fork`, for a copy of a folder, the whole history goes to new runs and the earlier ones are left alone.

    Always `close` it. If this process ends without that, the runs that are still open are marked as failed.
    """

    def __init__(self, out: Path, experiment: str, uri: str | None = None, *, fork: bool = False) -> None:
        self._out = Path(out).absolute()
        self._journal = Journal(self._out)
        self._journal.open_for_writing(experiment)
        if fork:
            self._journal.fork()
        before = self._journal.progress()
        uri = tracking_uri(uri, default=before.uri or LOCAL_STORE)
        self.uri = redact(uri)
        self._journal.save(
            replace(before, problem=None, too_large=[]) if before.uri == self.uri else Progress(self.uri)
        )
        self._run_ids: dict[str, str] = {}
        self._sender = self._start_sender(uri) if find_spec("mlflow") else None

    @staticmethod
    def has_sent_all(out: Path) -> bool:
        """Whether the earlier Trackers of this folder have left nothing to send."""
        journal = Journal(out)
        return journal.is_sent(journal.progress())

    def start(
        self,
        key: str,
        name: str,
        params: Mapping[str, Any] | None = None,
        tags: Mapping[str, Any] | None = None,
        parent: str | None = None,
    ) -> None:
        """Create the run, or mark it as running again. A parameter that has changed since becomes a tag."""
        params, tags = _as_text(masked(params or {})), _as_text(masked(tags or {}))
        self._queue("start", key, name=name, params=params, tags=tags, parent=parent)

    def metrics(self, key: str, step: int, values: Mapping[str, float | None]) -> None:
        """Log `values` at `step`. A metric that the run already has at this step keeps its first value."""
        numbers = {name: float(value) for name, value in values.items() if value is not None}
        self._queue("metrics", key, step=int(step), values=numbers)

    def dataset(self, key: str, name: str, path: Path, digest: str, profile: Mapping[str, Any]) -> None:
        """Name the file `path` as a dataset that the run trains on. The file itself is not uploaded."""
        self._queue("dataset", key, name=name, path=os.path.relpath(path, self._out), digest=digest, profile=profile)

    def artifact(self, key: str, path: Path, name: str | None = None) -> None:
        """Attach a file or folder, as it is when its turn comes, under `name` (by default its own)."""
        self._queue("artifact", key, path=os.path.relpath(path, self._out), name=name or Path(path).name)

    def model(self, key: str, policy_folder: Path) -> None:
        """Log a saved policy as the run's MLflow model `policy`, which loads with torch alone."""
        self._queue("model", key, path=os.path.relpath(policy_folder, self._out))

    def end(self, key: str, status: str, error: str | None = None) -> None:
        """Close the run as `finished`, `failed`, `stopped` or `pruned`."""
        self._queue("end", key, status=status.lower(), error=error and redact(error))

    def discard(self, key: str) -> None:
        """Delete the run. MLflow keeps it among the deleted ones."""
        self._queue("discard", key)

    def run_id(self, key: str) -> str | None:
        """MLflow's id of the run, once MLflow has been reached."""
        if key not in self._run_ids:
            self._run_ids = self._journal.progress().run_ids
        return self._run_ids.get(key)

    def link(self, parent: str | None = None) -> str | None:
        """Where a browser finds the experiment's runs, or the curves under `parent`, once MLflow has been reached."""
        experiment_id = self._journal.progress().experiment_id
        return experiment_id and link_to_runs(self.uri, experiment_id, parent and self.run_id(parent))

    def flush(self, timeout: float = PATIENCE_S) -> bool:
        """Wait until everything is sent (True), or until nothing has been sent for `timeout` seconds (False)."""
        offset, deadline, warned = -1, 0.0, False
        while True:
            progress = self._journal.progress()
            if self._journal.write_pending() and self._journal.is_sent(progress):
                self._run_ids = progress.run_ids
                return True
            if progress.offset != offset:
                offset, deadline = progress.offset, time.monotonic() + timeout
            if not self._sender or self._sender.poll() is not None or time.monotonic() > deadline:
                return False
            if progress.problem and not warned:
                log.warning("Waiting up to %.0f s for MLflow at %s: %s", timeout, self.uri, progress.problem)
                warned = True
            time.sleep(0.05)

    def close(self, timeout: float = PATIENCE_S) -> bool:
        """`flush`, then end the sending process."""
        try:
            return self.flush(timeout)
        finally:
            if self._sender:
                with self._sender:
                    self._sender.kill()
                    self._sender.wait()  # before its input closes, which it would take for our death
            for file in self._journal.progress().too_large:
                log.warning("MLflow at %s refused %s for its size (HTTP 413).", self.uri, file)

    def _queue(self, kind: str, key: str, **fields: Any) -> None:
        self._journal.append({"kind": kind, "key": key, "time_ms": int(time.time() * 1000), **fields})

    def _start_sender(self, uri: str) -> "subprocess.Popen[bytes]":
        # A process rather than a thread: MLflow's import takes seconds, and a call that hangs can be killed.
        with self._journal.log.open("ab") as output:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "copt_service.tracking.sender", str(self._out)],
                env=os.environ | {"MLFLOW_TRACKING_URI": uri, "OMP_NUM_THREADS": "1"},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C is for the experiment, whose last words still have to be sent
            )


def _as_text(values: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Nested settings as flat text, `a.b`."""
    flat: dict[str, str] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            flat |= _as_text(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = redact(str(value))
    return flat
