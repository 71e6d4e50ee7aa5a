"""What a person sees of a running experiment: a live table on a terminal, plain lines anywhere else, and a summary."""

import re
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from shlex import quote
from statistics import fmean
from typing import Any, Self

from rich.cells import cell_len, set_cell_size
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from copt_service.results import METRICS, Results, RunEntry, decline, headline, series

MOST_ROWS = 40
MOST_REMARKS = 5
REFRESH_S = 0.5
HEARTBEAT_S = 30.0
_PHASES = {
    "pretraining": "pretraining on the demonstrations",
    "compiling": "compiling the updates, which takes up to a minute once and seconds in later runs",
}


@dataclass
class _Row:
    """One running trial."""

    runs: list[RunEntry]
    phase: str
    pretrain_updates: int = 0
    origin: tuple[float, int] | None = None
    """The time and the steps from which the rate is measured."""
    rate: float | None = None
    printed: Any = None
    printed_at: float = 0.0

    @property
    def steps(self) -> int:
        """Of the runs that are still going: in a stack, some may have met `stop`."""
        return max(run["env_steps"] for run in self.runs)

    def cells(self) -> list[str]:
        steps, budget = self.steps, self.runs[0]["budget"]
        if self.phase != "training":
            counting = self.phase == "pretraining" and self.pretrain_updates
            return [_PHASES.get(self.phase, self.phase) + (f", {self.pretrain_updates:,} updates" if counting else "")]
        cells = [f"{steps:,}/{budget:,} steps", _standing(self.runs)]
        if self.rate:
            cells += [f"{self.rate:,.0f} steps/s", f"{_clock((budget - steps) / self.rate)} left"]
        return cells


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}" if minutes >= 60 else f"{minutes}:{rest:02d}"


def duration(seconds: float) -> str:
    """A rough length of time in words."""
    return (
        f"{seconds:.0f} s"
        if seconds < 90
        else f"{seconds / 60:.0f} min"
        if seconds < 5400
        else f"{seconds / 3600:.1f} h"
    )


def _figures(runs: list[RunEntry]) -> dict[str, str]:
    """The runs' mean last results, the most telling first. A figure that only some of them have is left out."""
    evaluated = [run for run in runs if run["curve"]]

    def mean(values: list[float | None], digits: int) -> str:
        known = [value for value in values if value is not None]
        return f"{fmean(known):.{digits}f}" if known and len(known) == len(values) else ""

    by_distance = headline(runs) == "end_distance"
    distances = [points[-1][1] if (points := series(run, "end_distance")) else None for run in evaluated]
    return {
        "success": mean([run["success_rate"] for run in evaluated], 2),
        "end distance": mean(distances, 3) if by_distance else "",
        "score": mean([run["score"] for run in evaluated], 2),
        "return": "" if by_distance else mean([run["mean_return"] for run in evaluated], 1),
    }


def _standing(runs: list[RunEntry]) -> str:
    return "  ".join(f"{name} {figure}" for name, figure in _figures(runs).items() if figure)


def table(rows: list[tuple[str, ...]]) -> list[str]:
    """A heading and its rows as aligned lines, without the columns that are empty."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [[set_cell_size(cell, max(map(cell_len, column))) for cell in column] for column in columns]
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def _innermost_frames(traceback: str) -> list[str]:
    """The last places named in a traceback that are in neither this program nor Ray, each with its line of code."""
    frames = re.findall(r'^ *File "([^"]+)", line (\d+), in (.+)\n(?: {4}(.+)\n)?', traceback, re.MULTILINE)
    theirs = dict.fromkeys(frame for frame in frames if not re.search(r"/(copt|copt_service|ray)/", frame[0]))
    return [f"    at {file}:{line}, in {name}: {code.strip()}" for file, line, name, code in list(theirs)[-3:]]


def _tally(runs: list[RunEntry]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(run["status"] for run in runs).items())


def describe_settings(settings: dict[str, Any]) -> str:
    return " ".join(f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in settings.items())


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _remarks(runs: list[RunEntry], out: Path) -> list[str]:
    """What the table does not show, a few lines of each kind."""
    kinds = [
        [
            f"The last policy of {run['name']} is worse than its best: {words}. "
            f"The best is in {out / run['best_policy']}"
            for run in runs
            if run["best_policy"] and (words := decline(run))
        ],
        [
            f"{run['name']} met `stop` after {run['stopped_at']:,} of {run['budget']:,} steps."
            for run in runs
            if run["stopped_at"] is not None
        ],
        list(
            {run["env"]: f"No score for {run['env']}: {why}." for run in runs if (why := run["why_no_score"])}.values()
        ),
        [
            f"{run['env']} gives neither reward nor success. The end distance is how far episodes end from where the "
            "recordings do, so lower is better."
            for run in runs
            if headline([run]) == "end_distance"
        ],
        [f"Doubt about {run['env']}: {doubt}" for run in runs for doubt in run["doubts"]],
        [
            f"{run['method']} also learned from the environment's own signal (task_weight), so it was not reward-free."
            for run in runs
            if run["used_task_reward"]
        ],
    ]
    lines = []
    for kind in (list(dict.fromkeys(kind)) for kind in kinds):
        lines += kind[:MOST_REMARKS]
        lines += [f"... and {len(kind) - MOST_REMARKS} more of these in results.json."] * (len(kind) > MOST_REMARKS)
    return lines


class Display:
    """`runs` are the entries of results.json, which others keep up to date. Enter it for the live table."""

    def __init__(self, runs: list[RunEntry], started: float) -> None:
        self.runs, self.started = runs, started
        self.rows: dict[str, _Row] = {}
        self.console = Console(markup=False, highlight=False, emoji=False)
        self.live = (
            Live(console=self.console, auto_refresh=False, transient=True) if self.console.is_interactive else None
        )
        self._refreshed_at = 0.0

    def __enter__(self) -> Self:
        if self.live:
            self.live.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self.live:
            with suppress(OSError):
                self.live.stop()

    def since_command_s(self) -> float:
        return time.monotonic() - self.started

    def say(self, text: str) -> None:
        text = text.encode(self.console.encoding, "replace").decode(self.console.encoding)
        with suppress(OSError):  # a closed terminal or pipe must not cost the last checkpoint
            if self.live:
                self.console.print(text, soft_wrap=True)
            else:
                print(text, flush=True)

    def announce(self, name: str, out: Path, layouts: list[str]) -> None:
        each = " or ".join(dict.fromkeys(layouts))
        self.say(f"{name}: {counted(len(self.runs), 'run')} in {counted(len(layouts), 'trial')} of {each}, into {out}")

    def show(self, trial: str, runs: list[RunEntry], phase: str, pretrain_updates: int) -> None:
        row = self.rows.setdefault(trial, _Row(runs, phase))
        row.runs, row.phase, row.pretrain_updates = runs, phase, pretrain_updates
        now, steps = time.monotonic(), row.steps
        if phase == "training":
            since, first = row.origin = row.origin or (now, steps)
            row.rate = (steps - first) / (now - since) if steps > first else None
        news = phase, max(len(run["curve"]) for run in runs)
        if not self.live and (news != row.printed or now - row.printed_at > HEARTBEAT_S):
            row.printed, row.printed_at = news, now
            self.event("  ".join([trial, *filter(None, row.cells())]))

    def forget(self, trial: str) -> None:
        self.rows.pop(trial, None)

    def ended(self, runs: list[RunEntry], traceback: str | None = None) -> None:
        """`runs` have just ended in the same way."""
        first, others = runs[0], f" and {len(runs) - 1} more" * (len(runs) > 1)
        outcome = first["error"] or _standing(runs)
        self.event(f"{first['name']}{others}  {first['status']} at {first['env_steps']:,} steps  {outcome}".rstrip())
        for line in _innermost_frames(traceback or ""):
            self.say(line)

    def event(self, text: str) -> None:
        """Say something after the time since the command began."""
        self.say(f"[{_clock(self.since_command_s())}] {text}")

    def refresh(self) -> None:
        if not self.live or time.monotonic() - self._refreshed_at < REFRESH_S:
            return
        self._refreshed_at = time.monotonic()
        grid = Table.grid(padding=(0, 2))
        for trial, row in list(self.rows.items())[: max(1, self.console.height - 4)]:
            done = ProgressBar(total=max(1, row.runs[0]["budget"]), completed=row.steps, width=12)
            grid.add_row(trial, done, "  ".join(filter(None, row.cells())))
        with suppress(OSError):
            self.live.update(Group(grid, f"{_clock(self.since_command_s())}  {_tally(self.runs)}"), refresh=True)

    def outcome(self, results: Results, out: Path) -> list[str]:
        """The table of results, and whatever a reader must know about them."""
        groups: dict[tuple[str, ...], list[RunEntry]] = {}
        for run in self.runs:
            groups.setdefault((run["env"], run["method"], describe_settings(run["settings"])), []).append(run)
        rows: list[tuple[str, ...]] = [("env", "method", "settings", "runs", "steps", *_figures([]))]
        for key, runs in list(groups.items())[:MOST_ROWS]:
            shown = [run for run in runs if run["status"] == "finished"] or runs
            rows.append((*key, _tally(runs), f"{min(run['env_steps'] for run in shown):,}", *_figures(shown).values()))
        lines = table(rows)
        if len(groups) > MOST_ROWS:
            lines.append(f"... and {len(groups) - MOST_ROWS} more. In all: {_tally(self.runs)}.")
        lines += ["", *_remarks(self.runs, out)]
        by = METRICS.get(results["search_metric"])
        by = f"true {by}, so its result is optimistic" if results["selected_by_true_return"] else by
        for name, best in results["best_settings"].items():
            lines.append(f"Best for {name}, chosen by {by}: {describe_settings(best)}")
        errors = Counter(run["error"] for run in self.runs if run["error"])
        return lines + [f"{counted(count, 'run')} failed: {error}" for error, count in errors.most_common(5)]

    def summarise(self, results: Results, out: Path, link: str | None = None) -> None:
        """The outcome, and where everything is. `link` leads to the runs in MLflow."""
        lines = ["", *self.outcome(results, out)]
        places = {"Results": "results.json", "Policies": "policies", "Best": "best", "Report": "report/report.html"}
        places |= {"Printed": "logs", "Errors": "errors"}
        lines += [f"{title + ':':<10}{out / name}" for title, name in places.items() if (out / name).exists()]
        lines.append(f"{'MLflow:':<10}{results['tracking_uri']}")
        if link:
            lines.append(f"{'Runs:':<10}{link}")
        if results["status"] != "finished":
            lines.append(f"Carry on with: copt resume {quote(str(out))}")
        self.say("\n".join(lines))
