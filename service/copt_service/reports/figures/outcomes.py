"""Figures of where the runs ended: final results, time to the expert's level, and sweeps."""

import json
import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from copt_service.reports.figures.curves import CLOCKS
from copt_service.reports.figures.layout import EXPERT, SHARES, UNFINISHED, UNFINISHED_KEY, panels, say, wrap
from copt_service.reports.figures.style import Style, Styles, styles
from copt_service.reports.groups import Group, Variant, by, task_metric
from copt_service.reports.sources import RunResult
from copt_service.results import METRICS

SEED: dict[str, Any] = {"marker": "|", "markersize": 9, "markeredgewidth": 0.9, "linestyle": "none"}
NEVER = 1.14  # where runs that never got there are drawn, as a share of the longest run


def final_results(groups: list[Group], looks: Styles, metric: str) -> Figure | None:
    """Each seed's last value of one of `results.METRICS`, and the means with their intervals."""
    if not groups:
        return None
    levels = metric == "return" and any(group.expert_returns for group in groups)
    tasks = by(lambda group: group.task, groups)
    rows = {variant: row for row, variant in enumerate(looks)}
    runs = [run for group in groups for run in group.runs]
    legend = [
        ("mean, 95% interval", {"color": "#555555", "marker": "o"}),
        ("one seed", SEED | {"color": "#555555"}),
        *[("demonstrations", EXPERT)] * levels,
        *[UNFINISHED_KEY] * any(not run.complete for run in runs),
    ]
    figure, axes = panels(
        list(tasks), f"Final {METRICS[metric]}", legend=legend, rows=[variant.label for variant in rows]
    )
    for ax, part in zip(axes, tasks.values(), strict=True):
        estimates = [(group.variant, estimate) for group in part if (estimate := group.final(metric))]
        for group in part:
            row, colour = rows[group.variant], looks[group.variant].colour
            _strip(ax, list(group.finals(metric)), row, color=colour, **SEED)
            early = [value for run in group.runs if not run.complete and (value := run.final(metric)) is not None]
            _strip(ax, early, row, color=colour, **UNFINISHED)
        for variant, estimate in estimates:
            ax.plot(estimate.value, rows[variant], **looks[variant].point, markersize=5.5, zorder=3)
        if not ax.lines:
            say(ax, "nothing evaluated")
        for level in {level for group in part for level in group.expert_returns if levels}:
            ax.axvline(level, **EXPERT)
        ax.margins(x=0.08)
        # Fixed before the intervals are drawn, as one from two seeds can dwarf the data.
        left, right = ax.get_xlim()
        ax.set_xlim(SHARES if metric == "success_rate" else (min(left, 0), right + 0.04 * max(left, 0)))
        for variant, (_, low, high) in estimates:
            if low is not None and high is not None:
                ax.plot([low, high], [rows[variant]] * 2, color=looks[variant].colour)
    return figure


def times_to_expert(groups: list[Group], looks: Styles, clock: str) -> Figure | None:
    tasks = by(lambda group: group.task, (group for group in groups if group.times_to_target(clock)))
    if not tasks:
        return None
    rows = {variant: row for row, variant in enumerate(looks)}
    figure, axes = panels(list(tasks), CLOCKS[clock], rows=[variant.label for variant in rows])
    for ax, part in zip(axes, tasks.values(), strict=True):
        end = max(x for group in part for run in group.runs for x, _ in run.evaluations(clock, _timed(group))) or 1
        for group in part:
            row, style, times = rows[group.variant], looks[group.variant], group.times_to_target(clock)
            reached = [time for time in times if time < math.inf]
            # Evaluations fall on the same steps, so seeds would hide each other without this spread.
            spread = np.linspace(-0.3, 0.3, len(reached) + 2)[1:-1]
            ax.plot(reached, row + spread, **style.point, alpha=0.85)
            if never := len(times) - len(reached):
                ax.text(NEVER * end, row, f"{never}/{len(times)}", ha="center", va="center", size=7.5)
        ax.axvspan(1.03 * end, 1.25 * end, color="#F0F0F0", linewidth=0, zorder=1)
        ax.set_xlim(-0.04 * end, 1.25 * end)
        ticks = [
            tick
            for tick in ax.xaxis.get_major_locator().tick_values(0, end)
            if tick <= end * (0.9 if len(tasks) > 1 else 1)
        ]
        labels = [ax.xaxis.get_major_formatter()(tick) for tick in ticks]
        ax.set_xticks([*ticks, NEVER * end], [*labels, "never"])
        ax.get_xgridlines()[-1].set_visible(False)
    return figure


def _timed(group: Group) -> str:
    return "success_rate" if group.metric == "success_rate" else "return"


def _strip(ax: Axes, values: list[float], row: int, **look: Any) -> None:
    if values:
        ax.plot(values, [row] * len(values), **look)


def sweep(runs: list[RunResult], most: int) -> Figure | None:
    """The last result against each swept setting. Success rates share panels, as do scores; other tasks stand alone."""
    scales: dict[tuple[str, str], list[RunResult]] = {}
    for env, own in by(lambda run: run.env, (run for run in runs if run.evaluated)).items():
        if (metric := task_metric(own)) == "return" and all(run.score is not None for run in own):
            metric = "score"
        name = METRICS.get(metric, metric).capitalize() + f" on {env}" * (metric not in ("score", "success_rate"))
        scales.setdefault((name, metric), []).extend(run for run in own if run.final(metric) is not None)
    parts = [
        (key, scale, [run for run in part if key in run.settings])
        for scale, part in scales.items()
        for key in sorted({key for run in part for key in run.settings})
        if len({_text(run.settings[key]) for run in part if key in run.settings}) > 1
    ][:most]
    if not parts:
        return None
    looks = styles(Variant(run.method, run.method) for _, _, swept in parts for run in swept)
    legend = [(variant.label, style.point) for variant, style in looks.items()]
    legend += [UNFINISHED_KEY] * any(not run.complete for _, _, swept in parts for run in swept)
    titles = [key if len(scales) == 1 else f"{key}: {name}" for key, (name, _), _ in parts]
    figure, axes = panels(titles, "", parts[0][1][0] if len(scales) == 1 else "Last result", legend=legend)
    for ax, (key, (_, metric), swept) in zip(axes, parts, strict=True):
        places = _setting_axis(ax, [run.settings[key] for run in swept])
        for method, placed in by(lambda pair: pair[1].method, zip(places, swept, strict=True)).items():
            _setting_points(ax, placed, looks[Variant(method, method)], metric)
    return figure


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _setting_axis(ax: Axes, values: list[Any]) -> list[float]:
    """Set up a linear, logarithmic or categorical axis, and return each value's place on it."""
    if not all(type(value) in (int, float) and abs(value) < 1e100 for value in values):
        names = sorted(set(map(_text, values)))
        ax.set_xticks(range(len(names)), [wrap(name, max(6, 32 // len(names))) for name in names], size=7.5)
        ax.set_xlim(-0.5, len(names) - 0.5)
        return [names.index(_text(value)) for value in values]
    if min(values) > 0 and max(values) >= 10 * min(values):
        ax.set_xscale("log")
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 3) if max(values) < 300 * min(values) else (1,), numticks=6))
        ax.xaxis.set_minor_locator(NullLocator())
        ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        ax.tick_params("x", labelsize=7.5)
    if len(set(values)) <= 4:
        ax.set_xticks(sorted(set(values)))
    ax.margins(x=0.08)
    return values


def _setting_points(ax: Axes, placed: list[tuple[float, RunResult]], style: Style, metric: str) -> None:
    def heights(part: list[tuple[float, RunResult]]) -> np.ndarray:
        return np.array([run.final(metric) for _, run in part], float)

    states = by(lambda pair: pair[1].complete, placed)
    for complete, part in states.items():
        look = style.point | {"markersize": 3.5} if complete else UNFINISHED | {"color": style.colour}
        ax.plot([x for x, _ in part], heights(part), **look, alpha=0.6 if complete else 0.3, zorder=2 + complete / 2)
    finished = states.get(True, [])
    levels = dict(sorted(by(lambda pair: pair[0], finished).items()))
    # No mean may mix budgets or demonstrations within a task.
    setups = {(x, run.env, run.budget, run.num_demos, run.demos_hash) for x, run in finished}
    if 1 < len(levels) <= 12 and len(setups) == len({setup[:2] for setup in setups}):
        ax.plot(list(levels), [heights(part).mean() for part in levels.values()], **style.line, markersize=6, zorder=3)
