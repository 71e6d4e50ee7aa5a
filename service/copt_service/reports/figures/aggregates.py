"""Figures over all tasks."""

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from copt_service.reports.across import MAX_RIVALS, Comparison
from copt_service.reports.figures.layout import EXPERT, extent, panels, wrap
from copt_service.reports.figures.style import Styles
from copt_service.reports.statistics import profile


def interquartile_means(comparison: Comparison, styles: Styles) -> Figure:
    figure, (ax,) = panels(
        [""], f"Interquartile mean {comparison.measure}", rows=[variant.label for variant in comparison.scores]
    )
    for row, variant in enumerate(comparison.scores):
        value, low, high = comparison.iqm[variant]
        if low is not None and high is not None:
            ax.barh(row, high - low, 0.55, low, color=styles[variant].colour, alpha=0.35, linewidth=0)
        ax.plot(value, row, **styles[variant].point, markersize=6)
    ax.axvline(1, **EXPERT)
    ax.use_sticky_edges = False
    ax.set_xlim(left=min(0, ax.get_xlim()[0]))
    return figure


def profiles(comparison: Comparison, styles: Styles) -> Figure:
    legend = [(variant.label, styles[variant].line) for variant in comparison.scores]
    figure, (ax,) = panels([""], comparison.measure.capitalize(), "Share of runs above this level", legend=legend)
    scores = np.concatenate([seeds for tasks in comparison.scores.values() for seeds in tasks])
    thresholds = np.linspace(min(0, scores.min() - 0.02), max(1, scores.max()) + 0.02, 200)
    for place, (variant, tasks) in enumerate(comparison.scores.items()):
        share, low, high = profile(tasks, thresholds)
        marked = [int(np.argmax(share < level + 0.03 * (place % 5))) for level in (0.2, 0.7)]
        ax.plot(thresholds, share, **styles[variant].line, markevery=marked)
        if low is not None and high is not None:
            ax.fill_between(thresholds, low, high, color=styles[variant].colour, alpha=0.12, linewidth=0)
    ax.margins(x=0)
    ax.set_ylim(-0.03, 1.03)
    return figure


def improvements(comparison: Comparison) -> Figure | None:
    """A matrix of the probability that the row's method beats the column's."""
    if not comparison.beats:
        return None
    place = {variant: index for index, variant in enumerate(list(comparison.scores)[:MAX_RIVALS])}
    matrix = np.full((len(place), len(place)), np.nan)
    for (a, b), estimate in comparison.beats.items():
        matrix[place[a], place[b]], matrix[place[b], place[a]] = estimate.value, 1 - estimate.value
    names = [wrap(variant.label) for variant in place]
    columns = names
    if max(len(variant.label) for variant in place) > 23:
        columns = [f"#{index + 1}" for index in place.values()]
        names = [wrap(f"{number} {variant.label}") for number, variant in zip(columns, place, strict=True)]
    label_width, label_height = extent(names)
    size = 0.9 + label_width + 0.42 * len(names), 0.6 + 0.7 * extent(columns)[0] + (0.16 + label_height) * len(names)
    figure = Figure(size, layout="constrained")
    ax = figure.add_subplot()
    shades = LinearSegmentedColormap.from_list("", ["#EE9955", "#F7F7F7", "#66AADD"])
    edges = np.arange(len(names) + 1) - 0.5
    ax.grid(False)
    ax.pcolormesh(edges, edges, matrix, cmap=shades, vmin=0, vmax=1, edgecolors="white", linewidth=1)
    for (row, column), value in np.ndenumerate(matrix):
        if row != column:
            ax.text(column, row, f"{value:.2f}", ha="center", va="center", size=8)
    ax.set_xticks(range(len(names)), columns, rotation=45, ha="right", rotation_mode="anchor")
    ax.set_yticks(range(len(names)), names)
    ax.invert_yaxis()
    ax.spines[:].set_visible(False)
    return figure
