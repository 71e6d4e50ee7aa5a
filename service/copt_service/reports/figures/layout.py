"""Grids of panels with a legend below."""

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
Legend = Sequence[tuple[str, dict[str, Any]]]

EXPERT: dict[str, Any] = {"color": "black", "linestyle": (0, (1, 2)), "linewidth": 1.1}
UNFINISHED: dict[str, Any] = {"marker": "x", "markersize": 5, "markeredgewidth": 1.1, "linestyle": "none"}
SHARES = -0.04, 1.04
"""The limits of an axis of success rates."""
UNFINISHED_KEY = "did not finish", UNFINISHED | {"color": "#555555"}

_THEME = {
    "text.parse_math": False,  # names stay text, whatever dollar signs they hold
    "figure.constrained_layout.h_pad": 0.08,
    "figure.constrained_layout.w_pad": 0.08,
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
    """A label of at most four lines of `width` letters."""
    return "\n".join(textwrap.wrap(printable(text), width, max_lines=4, placeholder="…"))


def extent(labels: Sequence[str]) -> tuple[float, float]:
    """Roughly the width and height, in inches, of the largest of these wrapped labels."""
    lines = [label.split("\n") for label in labels] or [[""]]
    return 0.075 * max(len(line) for label in lines for line in label), 0.145 * max(map(len, lines))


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
    width, height = {1: (5.5, 3.3), 2: (4.3, 3.2)}.get(columns, (3.0, 2.5))
    names, keys = [wrap(row) for row in rows], [wrap(label) for label, _ in legend]
    if names:
        height = 1 + len(names) * (0.07 + extent(names)[1])
    total_width = columns * width + extent(names)[0]
    key_lines = math.ceil(len(keys) / max(1, total_width // (extent(keys)[0] + 0.6)))
    total_height = lines * height + key_lines * (0.05 + extent(keys)[1])
    figure = Figure((total_width, total_height), dpi=DPI, layout="constrained")
    grid, axes = figure.add_gridspec(lines, columns), []
    for index, title in enumerate(titles):
        column = index % columns
        ax = figure.add_subplot(grid[index], title=wrap(title, int(11 * width)))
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
        axes.append(ax)
    if keys:
        handles = [Line2D([], [], **look) for _, look in legend]
        key_columns = math.ceil(len(keys) / key_lines)
        figure.legend(handles, keys, loc="outside lower center", ncols=key_columns, frameon=False, handlelength=3)
    return figure, axes


def say(ax: Axes, text: str) -> None:
    """Explain an empty panel."""
    ax.text(0.5, 0.5, text, transform=ax.transAxes, ha="center", va="center", color="#666666")
    ax.set_xticks([])
