"""Keeps a copy of a job's folder in MLflow, since Ray Jobs can download nothing and a head's disk may be lost."""

import threading
from contextlib import suppress
from pathlib import Path

from copt_service.tracking import Tracker
from copt_service.tracking.files import EXPERIMENT

EVERY_S = 30
_KEY = "files"
_LOCAL_ONLY = ("progress.json", "progress.new", "sender.log")  # how far this machine has got with its own store


class Mirror:
    """Copies `inputs` once, and whatever changes in `out`. Checkpoints are large, so they go only at the end."""

    def __init__(self, folder: Path, job_id: str) -> None:
        self._folder = folder
        self._seen: dict[Path, tuple[int, int]] = {}
        self._tracker = Tracker(folder, EXPERIMENT, identity=job_id)
        self._tracker.start(_KEY, job_id)
        self._tracker.artifact(_KEY, folder / "inputs")
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def close(self, timeout: float) -> bool:
        """Send the last changes. False if MLflow stayed away for `timeout` seconds."""
        self._ended.set()
        self._thread.join()
        self._queue_changes(checkpoints=True)
        self._tracker.end(_KEY, "finished")
        return self._tracker.close(timeout)

    def _follow(self) -> None:
        while not self._ended.wait(EVERY_S):
            if self._tracker.flush(0):  # or an outage would pile up copies of the same files
                self._queue_changes(checkpoints=False)

    def _queue_changes(self, checkpoints: bool) -> None:
        with suppress(FileNotFoundError):  # pruned while we looked; the next round finds the rest
            # results.json goes last, so that what it names has arrived before it.
            for file in sorted((self._folder / "out").rglob("[!.]*"), key=lambda file: file.name == "results.json"):
                name = file.relative_to(self._folder)
                if not file.is_file() or file.name in _LOCAL_ONLY or ("checkpoints" in name.parts and not checkpoints):
                    continue
                stat = file.stat()
                if self._seen.get(file) != (state := (stat.st_mtime_ns, stat.st_size)):
                    self._seen[file] = state
                    self._tracker.artifact(_KEY, file, name.as_posix())
