"""The last step of an experiment: its report and videos, attached to the MLflow runs."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from copt_service.reports import write_report
from copt_service.reports.run_videos import film_run, filming_order
from copt_service.reports.sources import read_results
from copt_service.reports.video import Camera, Clip, VideoError, one_line

if TYPE_CHECKING:
    from copt_service.tracking import Tracker

PREVIEW = Clip(seconds=6, height=144, fps=10)
VIDEO_ALLOWANCE_S = 30.0
VIDEO_SHARE = 0.02
"""Videos may take the allowance, or this share of the longest run's wall time if that is more."""


def finish_experiment(out_dir: Path, tracker: Tracker, key: Callable[[str], str] = str, *, videos: bool = True) -> None:
    """Write report/ and videos/ and attach them. Whatever goes wrong is one line on stderr, never an exception.

    `key` gives the tracker's key for a run's name.
    """
    stop = threading.Event()
    made: dict[str, Path] = {}
    # Filming mostly waits for the drawing process, so it overlaps with the report.
    with ThreadPoolExecutor(1) as pool:
        filming = pool.submit(_film, out_dir, made, stop) if videos else None
        try:
            _report(out_dir, tracker)
            if filming and isinstance(error := filming.exception(), Exception):
                print(f"No video: {one_line(error)}", file=sys.stderr)
        finally:
            stop.set()
    # Not from the filming thread: a tracker serves one thread at a time.
    for name, path in made.items():
        tracker.artifact(key(name), path, "video.gif")


def _report(out_dir: Path, tracker: Tracker) -> None:
    try:
        page = write_report([out_dir], out_dir / "report" / "report.html")
        tracker.artifact("experiment", page.parent, "report")
    except Exception as error:
        print(f"No report: {one_line(error)}", file=sys.stderr)


def _film(out_dir: Path, made: dict[str, Path], stop: threading.Event) -> None:
    runs = filming_order(read_results(out_dir).runs)
    allowance = max([VIDEO_ALLOWANCE_S, *(VIDEO_SHARE * (run.wall_s or 0) for run in runs)])
    deadline = time.monotonic() + allowance
    problems: dict[str, str] = {}
    with Camera(PREVIEW, time_limit_s=60) as camera:
        for done, run in enumerate(runs):
            if stop.is_set() or (done and time.monotonic() > deadline):
                print(f"Left {len(runs) - done} videos unmade to save time. Run: copt video {out_dir}", file=sys.stderr)
                break
            if run.env in problems:
                continue
            try:
                made[run.name] = film_run(camera, out_dir, run, trusted=[run.env_id])
            except VideoError as error:
                problems[run.env] = str(error)
    for problem in dict.fromkeys(problems.values()):
        print(f"No video: {problem}", file=sys.stderr)
