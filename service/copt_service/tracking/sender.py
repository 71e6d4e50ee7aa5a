"""The process that carries a Tracker's journal to MLflow. It tries for as long as its parent lives."""

import fcntl
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

from copt_service.tracking.errors import describe
from copt_service.tracking.journal import Event, Journal
from copt_service.tracking.store import open_client

if TYPE_CHECKING:
    from copt_service.tracking.runs import Runs

POLL_S = 0.2
RETRY_S = 2.0
LONGEST_RETRY_S = 60.0
LAST_TRY_S = 30.0
KILLED = "The experiment's driver was killed. Resuming carries on from the last checkpoint."


class Sender:
    """Sends until `orphaned` is set. It then makes one last try, and marks the runs that are still open as failed."""

    def __init__(self, journal: Journal, orphaned: threading.Event) -> None:
        self._journal, self._orphaned = journal, orphaned
        self._progress = journal.progress()

    def run(self) -> None:
        while True:
            last = self._orphaned.is_set()
            try:
                return self._follow()
            except Exception as error:  # a dead server, a locked database and a wrong password can all be put right
                if last:
                    return
                self._progress.problem = describe(error)
                self._save()
                self._orphaned.wait(RETRY_S)

    def _follow(self) -> None:
        client, journal, progress = open_client(), self._journal, self._progress
        from copt_service.tracking.runs import Runs  # imports MLflow, which `open_client` has now configured

        header = journal.header()
        runs = Runs(client, header["experiment"], header["id"], journal.folder.parent)
        if not progress.run_ids.items() <= runs.ids.items() or progress.offset > journal.events.stat().st_size:
            progress.offset, progress.postponed = 0, []  # the store or the journal has been replaced
        progress.run_ids, progress.experiment_id = runs.ids, runs.experiment_id
        retry_at, delay = 0.0, RETRY_S
        while True:
            last = self._orphaned.is_set()
            for event, offset in journal.read(progress.offset):
                if "kind" in event and not self._send(runs, event):
                    progress.postponed.append(event)
                progress.offset = offset
                self._save()
            if last:
                return runs.fail_open(KILLED)
            if progress.postponed and time.monotonic() > retry_at:
                progress.postponed = [event for event in progress.postponed if not self._send(runs, event)]
                self._save()
                delay = min(2 * delay, LONGEST_RETRY_S) if progress.postponed else RETRY_S
                retry_at = time.monotonic() + delay
            self._orphaned.wait(POLL_S)

    def _send(self, runs: "Runs", event: Event) -> bool:
        """False if an upload failed. Files take another route than metrics, so that must not hold up the rest."""
        from copt_service.tracking.runs import Rejected, TooLarge

        try:
            runs.apply(event)
        except TooLarge as error:
            print(f"Skipped {error}, which is larger than the server or its proxy accepts (HTTP 413).", flush=True)
            self._progress.too_large.append(str(error))
        except Rejected as error:
            print(f"Skipped {event['kind']} of {event['key']!r}: {error}", flush=True)
        except Exception as error:
            if event["kind"] not in ("artifact", "model"):
                raise
            self._progress.problem = describe(error)
            return False
        self._progress.problem = None
        return True

    def _save(self) -> None:
        if not self._orphaned.is_set():  # by now the file may belong to a resumed experiment
            self._journal.save(self._progress)


def _watch_parent(orphaned: threading.Event) -> None:
    os.read(sys.stdin.fileno(), 1)
    orphaned.set()
    time.sleep(LAST_TRY_S)
    os._exit(0)


def main(out: Path) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # stopping a Ray job signals every descendant
        signal.signal(number, signal.SIG_IGN)
    os.nice(5)
    threading.Thread(target=_watch_parent, args=[orphaned := threading.Event()], daemon=True).start()
    journal = Journal(out)
    # The sender of a killed driver must finish first, or it would end the runs that this one has opened again.
    fcntl.flock(os.open(journal.folder, os.O_RDONLY), fcntl.LOCK_EX)
    Sender(journal, orphaned).run()
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
