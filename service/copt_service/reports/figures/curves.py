"""Figures with a panel for each task: learning curves and diagnostics."""

from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from copt_service.reports.diagnostics import against_truth, series
from copt_service.reports.figures.layout import EXPERT, SHARES, UNFINISHED, UNFINISHED_KEY, Legend, panels, say
from copt_service.reports.figures.style import Style, Styles
from copt_service.reports.groups import Group, by
from copt_service.reports.sources import RunResult
from copt_service.reports.statistics import align, mean_band
from copt_service.results import METRICS

CLOCKS = {"steps": "Environment steps", "minutes": "Wall time (minutes)"}
MAX_POINTS = 2000  # in one panel of a scatter plot
Points = Callable[[RunResult], list[tuple[float, float]]]


def learning_curves(groups: list[Group], styles: Styles, clock: str, metric: str) -> Figure | None:
    """One of `results.METRICS` against time."""

    def points(run: RunResult) -> list[tuple[float, float]]:
        return run.evaluations(clock, metric)

    if not any(points(run) for group in groups for run in group.runs):
        return None
    levels = metric == "return" and any(group.expert_returns for group in groups)
    keys = [("demonstrations", EXPERT)] * levels
    figure, tasks = _curves(groups, styles, points, CLOCKS[clock], METRICS[metric].capitalize(), keys, bands=True)
    for ax, part in tasks:
        for level in {level for group in part for level in group.expert_returns if levels}:
            ax.axhline(level, **EXPERT)
        ax.set_ylim(SHARES if metric == "success_rate" else (min(0, ax.get_ylim()[0]), ax.get_ylim()[1]))
    return figure


def diagnostic_curves(groups: list[Group], styles: Styles, name: str, y: str, beside: str = "") -> Figure | None:
    """The diagnostic `name`, with the same quantity on the demonstrations, `beside`, as a dotted line."""
    groups = [group for group in groups if any(series(run, name) for run in group.runs)]
    if not groups:
        return None
    keys = [("on the demonstrations", EXPERT)] * bool(beside)
    figure, tasks = _curves(groups, styles, lambda run: series(run, name), CLOCKS["steps"], y, keys, bands=False)
    for ax, part in tasks:
        for group in part:
            if curves := [curve for run in group.complete if (curve := series(run, beside))]:
                grid, values = align(curves)
                ax.plot(grid, values.mean(0), color=styles[group.variant].colour, ls=EXPERT["linestyle"], lw=1.1)
    return figure


def reward_against_return(groups: list[Group], styles: Styles) -> Figure | None:
    clouds = [(g, [pair for run in g.runs for pair in against_truth(run, "policy_reward")]) for g in groups]
    tasks = by(lambda cloud: cloud[0].task, (cloud for cloud in clouds if cloud[1]))
    # A return that never changes is that of an environment without a reward.
    tasks = {task: part for task, part in tasks.items() if len({x for _, pairs in part for x, _ in pairs}) > 1}
    if not tasks:
        return None
    drawn = {group.variant for part in tasks.values() for group, _ in part}
    legend = [(variant.label, style.point) for variant, style in styles.items() if variant in drawn]
    figure, axes = panels(list(tasks), "True return", "Learned reward", legend=legend)
    for ax, part in zip(axes, tasks.values(), strict=True):
        every = sum(len(pairs) for _, pairs in part) // MAX_POINTS + 1
        for group, pairs in part:
            ax.plot(
                *np.transpose(pairs[::every]),
                **styles[group.variant].point,
                markersize=3,
                alpha=0.6,
                markeredgewidth=0.5,
            )
    return figure


def _curves(
    groups: list[Group], styles: Styles, points: Points, x: str, y: str, keys: Legend, *, bands: bool
) -> tuple[Figure, list[tuple[Axes, list[Group]]]]:
    """A line for each group. Returns the figure, and each task's panel with its groups."""
    tasks = by(lambda group: group.task, groups)
    variants = {group.variant for group in groups if any(map(points, group.runs))}
    legend = [(variant.label, style.line) for variant, style in styles.items() if variant in variants] + list(keys)
    legend += [UNFINISHED_KEY] * any(not run.complete and points(run) for group in groups for run in group.runs)
    figure, axes = panels(list(tasks), x, y, legend=legend)
    for ax, part in zip(axes, tasks.values(), strict=True):
        ends = [curve[-1][0] for group in part for run in group.runs if not run.offline and (curve := points(run))]
        ax.set_xlim(0, 1.02 * max(ends, default=0) or 1)
        if not any(ends):
            ax.set_xticks([])
        for place, group in enumerate(part):
            # Markers are staggered, so that lines which coincide can still be told apart.
            marks = 0.08 + 0.07 * place % 0.25 + np.arange(3) * 0.31
            _draw(ax, group, styles[group.variant], points, marks, bands * (0.2 if len(part) <= 4 else 0.1))
        if not ax.lines:
            say(ax, "nothing evaluated")
    return figure, list(zip(axes, tasks.values(), strict=True))


def _draw(ax: Axes, group: Group, style: Style, points: Points, marks: np.ndarray, shade: float) -> None:
    """The mean of a group's finished runs, with markers at the shares `marks` of its length, and its other runs."""
    for run in group.runs:
        if not run.complete and (curve := points(run)):
            ax.plot(*np.transpose(curve), color=style.colour, markevery=[-1], **UNFINISHED)[0].set(ls="-", lw=0.6)
    if not (curves := [curve for run in group.complete if (curve := points(run))]):
        return
    if all(run.offline for run in group.complete):
        curves = [[(x, curve[-1][1]) for x in np.linspace(*ax.get_xlim(), 30)] for curve in curves]
    end = max(curve[-1][0] for curve in curves)
    for run, curve in zip((run for run in group.complete if points(run)), curves, strict=True):
        if run.stopped_at is not None and curve[-1][0] < end:  # it met `stop`, and keeps that policy
            curve.append((end, curve[-1][1]))
    grid, values = align(curves)
    marked = list((marks * len(grid)).astype(int)) if len(grid) else []
    ax.plot(grid, values.mean(0), **style.line, markevery=marked, zorder=3 + (group.variant.method == "copt-ail"))
    if shade and len(values) > 1:
        _, low, high = mean_band(values)
        ax.fill_between(grid, np.asarray(low), np.asarray(high), color=style.colour, alpha=shade, linewidth=0)
