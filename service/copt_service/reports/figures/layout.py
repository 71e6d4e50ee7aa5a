"""Grids of panels with a legend below. Margins are computed, as Matplotlib's own layout would double the time."""

import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import Formatter, MaxNLocator

from copt_service.reports.formats import printable

DPI = 160
LETTER = 0.072  # inches that a letter of a label takes, with some to spare
Legend = Sequence[tuple[str, dict[str, Any]]]

EXPERT: dict[str, Any] = {"color": "black", "linestyle": (0, (1, 2)), "linewidth": 1.1}
UNFINISHED: dict[str, Any] = {"marker": "x", "markersize": 5, "markeredgewidth": 1.1, "linestyle": "none"}
UNFINISHED_KEY = "did not finish", UNFINISHED | {"color": "#555555"}

_THEME = {
    "text.parse_math": False,  # names stay text, whatever dollar signs they hold
    "font.size": 8.5,
    "axes.titlesize": 9,
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#777777",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#EAEAEA",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "lines.linewidth": 1.5,
    "lines.markersize": 4.5,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
}


@contextmanager
def theme() -> Iterator[None]:
    """Draw and save inside this, so that the user's matplotlibrc changes nothing."""
    with matplotlib.style.context(["default", _THEME]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def wrap(text: str, width: int = 34) -> str:
    return "\n".join(textwrap.wrap(printable(text), width, max_lines=4, placeholder="…"))


def inches(labels: Sequence[str]) -> float:
    """The width of the widest of these wrapped labels."""
    return LETTER * max((len(line) for label in labels for line in label.split("\n")), default=0)


def depth(labels: Sequence[str]) -> float:
    """The height of the tallest, in inches."""
    return 0.142 * max((len(label.splitlines()) for label in labels), default=0)


class ShortNumbers(Formatter):
    """Ticks such as 25k and 1.5M, with one unit along an axis."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        reach = max(map(abs, self.axis.get_view_interval())) if self.axis else 0
        size, unit = (1e6, "M") if reach > 1.5e6 else (1e3, "k") if reach > 5e3 else (1, "")
        return f"{round(x / size, 12):g}{unit}" if abs(x) > 1e-12 else "0"


def panels(
    titles: Sequence[str], x: str, y: str = "", *, legend: Legend = (), rows: Sequence[str] = ()
) -> tuple[Figure, list[Axes]]:
    """One panel for each title. With `rows`, the vertical axis lists these names from the top, at 0, 1, 2..."""
    count = len(titles)
    columns = count if count <= 3 else 3 if count in (5, 6, 9) else 4
    lines = math.ceil(count / columns)
    width, height = {1: (4.6, 2.7), 2: (3.7, 2.5)}.get(columns, (2.35, 1.8))
    left, gap = 0.72, 0.62
    names = [wrap(row) for row in rows]
    if names:
        height = 0.15 + len(names) * (0.07 + depth(names))
        left, gap = inches(names) + 0.2, 0.3
        width = max(3.2, 5.3 - left) if count == 1 else width
    titles = [wrap(title, int(width / LETTER)) for title in titles]
    above = 0.16 + depth(titles)
    total_width = left + columns * width + (columns - 1) * gap + 0.25

    keys = [wrap(label) for label, _ in legend]
    key_columns = max(1, min(len(keys), int((total_width - 0.2) / (inches(keys) + 0.55))))
    key_lines = math.ceil(len(keys) / key_columns)
    key_columns = math.ceil(len(keys) / max(key_lines, 1))
    below = 0.22 + sum(sorted((0.05 + depth([key]) for key in keys), reverse=True)[:key_lines]) + 0.12 * bool(keys)
    total_height = lines * (above + height + 0.3) + below

    figure = Figure((total_width, total_height), dpi=DPI)
    axes = []
    for index, title in enumerate(titles):
        line, column = divmod(index, columns)
        corner = left + column * (width + gap), below + 0.3 + (lines - 1 - line) * (above + height + 0.3)
        ax = figure.add_axes(
            (corner[0] / total_width, corner[1] / total_height, width / total_width, height / total_height)
        )
        ax.set_title(title)
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
            axis.set_major_formatter(ShortNumbers())
        if names:
            ax.set_yticks(*((range(len(names)), names) if column == 0 else ([], [])))
            ax.set_ylim(len(names) - 0.4, -0.6)
            ax.grid(False, axis="y")
            ax.hlines(range(len(names)), 0, 1, "#EAEAEA", linewidth=0.8, transform=ax.get_yaxis_transform(), zorder=0)
        if column == 0:
            ax.set_ylabel(y)
        if index + columns >= count:
            ax.set_xlabel(x)
        # A fixed place spares measuring every tick label at every draw.
        ax.xaxis.set_label_coords(0.5, -0.24 / height)
        ax.yaxis.set_label_coords(-0.52 / width, 0.5)
        axes.append(ax)
    if keys:
        handles = [Line2D([], [], **look) for _, look in legend]
        figure.legend(handles, keys, loc="lower center", ncols=key_columns, frameon=False, handlelength=3)
    return figure, axes


def say(ax: Axes, text: str) -> None:
    """Explain an empty panel."""
    ax.text(0.5, 0.5, text, transform=ax.transAxes, ha="center", va="center", color="#666666")
    ax.set_xticks([])
