"""What a person sees of a running experiment: a live table on a terminal, plain lines anywhere else, and a summary."""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from shlex import quote
from statistics import fmean
from typing import Any, Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from copt_service.results import Results, Run

MOST_ROWS = 40
REFRESH_S = 0.5
HEARTBEAT_S = 30.0


@dataclass
class _Row:
    """One running trial."""

    runs: list[Run]
    phase: str
    pretrain_updates: int = 0
    origin: tuple[float, int] | None = None
    """The time and the steps from which the rate is measured."""
    rate: float | None = None
    printed: Any = None
    printed_at: float = 0.0

    def cells(self) -> list[str]:
        steps, budget = self.runs[0]["env_steps"], self.runs[0]["budget"]
        if self.phase != "training":
            return [self.phase + (f", {self.pretrain_updates:,} updates" if self.pretrain_updates else "")]
        cells = [f"{steps:,}/{budget:,} steps", _standing(self.runs)]
        if self.rate:
            cells += [f"{self.rate:,.0f} steps/s", f"{_clock((budget - steps) / self.rate)} left"]
        return cells


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}" if minutes >= 60 else f"{minutes}:{rest:02d}"


def _mean(runs: list[Run], key: str, digits: int) -> str:
    values = [run[key] for run in runs if run[key] is not None]
    return f"{fmean(values):.{digits}f}" if values else ""


def _standing(runs: list[Run]) -> str:
    figures = {"score": _mean(runs, "score", 2), "return": _mean(runs, "mean_return", 1)}
    return "  ".join(f"{name} {figure}" for name, figure in figures.items() if figure)


def _tally(runs: list[Run]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(run["status"] for run in runs).items())


def _settings(settings: dict[str, Any]) -> str:
    return " ".join(f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in settings.items())


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


class Progress:
    """`runs` are the entries of results.json, which others keep up to date. Enter it for the live table."""

    def __init__(self, runs: list[Run], started: float) -> None:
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
        self.say(f"{name}: {_count(len(self.runs), 'run')} in {_count(len(layouts), 'trial')} of {each}, into {out}")

    def show(self, trial: str, runs: list[Run], phase: str, pretrain_updates: int) -> None:
        row = self.rows.setdefault(trial, _Row(runs, phase))
        row.runs, row.phase, row.pretrain_updates = runs, phase, pretrain_updates
        now, steps = time.monotonic(), runs[0]["env_steps"]
        if phase == "training":
            since, first = row.origin = row.origin or (now, steps)
            row.rate = (steps - first) / (now - since) if steps > first else None
        news = phase, len(runs[0]["curve"])
        if not self.live and (news != row.printed or now - row.printed_at > HEARTBEAT_S):
            row.printed, row.printed_at = news, now
            self._event("  ".join([trial, *filter(None, row.cells())]))

    def forget(self, trial: str) -> None:
        self.rows.pop(trial, None)

    def ended(self, runs: list[Run]) -> None:
        """`runs` have just ended in the same way."""
        first, others = runs[0], f" and {len(runs) - 1} more" * (len(runs) > 1)
        outcome = first["error"] or _standing(runs)
        self._event(f"{first['name']}{others}  {first['status']} at {first['env_steps']:,} steps  {outcome}".rstrip())

    def _event(self, text: str) -> None:
        self.say(f"[{_clock(self.since_command_s())}] {text}")

    def refresh(self) -> None:
        if not self.live or time.monotonic() - self._refreshed_at < REFRESH_S:
            return
        self._refreshed_at = time.monotonic()
        table = Table.grid(padding=(0, 2))
        for trial, row in list(self.rows.items())[: max(1, self.console.height - 4)]:
            done = ProgressBar(total=max(1, row.runs[0]["budget"]), completed=row.runs[0]["env_steps"], width=12)
            table.add_row(trial, done, "  ".join(filter(None, row.cells())))
        with suppress(OSError):
            self.live.update(Group(table, f"{_clock(self.since_command_s())}  {_tally(self.runs)}"), refresh=True)

    def summarise(self, results: Results, out: Path) -> None:
        groups: dict[tuple[str, ...], list[Run]] = {}
        for run in self.runs:
            groups.setdefault((run["env"], run["method"], _settings(run["settings"])), []).append(run)
        rows: list[tuple[str, ...]] = [("env", "method", "settings", "runs", "steps", "return", "score")]
        for key, runs in list(groups.items())[:MOST_ROWS]:
            shown = [run for run in runs if run["status"] == "finished"] or runs
            steps = f"{min(run['env_steps'] for run in shown):,}"
            rows.append((*key, _tally(runs), steps, _mean(shown, "mean_return", 1), _mean(shown, "score", 2)))
        columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
        lines = ["", *("  ".join(row).rstrip() for row in zip(*padded, strict=True))]
        if len(groups) > MOST_ROWS:
            lines.append(f"... and {len(groups) - MOST_ROWS} more. In all: {_tally(self.runs)}.")
        lines.append("")
        by = "true return, so its score is optimistic" if results["selected_by_true_return"] else "state distance"
        lines += [
            f"Best for {name}, chosen by {by}: {_settings(best)}" for name, best in results["best_settings"].items()
        ]
        errors = Counter(run["error"] for run in self.runs if run["error"])
        lines += [f"{_count(count, 'run')} failed: {error}" for error, count in errors.most_common(5)]
        places = {"Results": "results.json", "Policies": "policies", "Report": "report/report.html", "Errors": "errors"}
        lines += [f"{title + ':':<10}{out / name}" for title, name in places.items() if (out / name).exists()]
        local = results["tracking_uri"].startswith("sqlite")
        lines.append(f"{'MLflow:':<10}{results['tracking_uri']}" + "  (see it with `copt ui`)" * local)
        if results["status"] != "finished":
            lines.append(f"Carry on with: copt resume {quote(str(out))}")
        self.say("\n".join(lines))
