"""The process that carries a Tracker's journal to MLflow. It tries for as long as its parent lives."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

from copt_service.tracking.journal import Journal, Progress
from copt_service.tracking.redaction import describe
from copt_service.tracking.store import open_client

POLL_S = 0.2
RETRY_S = 2.0


def send_forever(journal: Journal) -> None:
    progress = journal.progress()
    while True:
        try:
            _follow(journal, progress)
        except Exception as error:  # a dead server, a locked database and a wrong password can all be put right
            progress.problem = describe(error)
            journal.save(progress)
            time.sleep(RETRY_S)


def _follow(journal: Journal, progress: Progress) -> None:
    client = open_client()
    from copt_service.tracking.runs import Rejected, Runs  # imports MLflow, which `open_client` has now configured

    header = journal.header()
    runs = Runs(client, header["experiment"], header["id"], journal.folder.parent)
    if not progress.run_ids.items() <= runs.ids.items() or progress.offset > journal.events.stat().st_size:
        progress.offset = 0  # the store or the journal has been replaced
    progress.run_ids = runs.ids
    while True:
        for event, offset in journal.read(progress.offset):
            try:
                if "kind" in event:
                    runs.apply(event)
            except Rejected as error:
                print(f"Skipped {event['kind']} of {event['key']!r}: {describe(error)}", flush=True)
            progress.offset, progress.problem = offset, None
            journal.save(progress)
        time.sleep(POLL_S)


def _exit_with_parent() -> None:
    sys.stdin.buffer.read()
    os._exit(0)


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):  # stopping a Ray job signals every descendant
        signal.signal(number, signal.SIG_IGN)
    os.nice(5)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    send_forever(Journal(Path(sys.argv[1])))
