"""Log-log plots of a sweep's curves."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from copt_service.reports.figures.layout import panels, say, theme
from copt_service.reports.figures.style import METHODS
from copt_service.reports.groups import by
from copt_service.theory.curves import Curve, label

# isort: split
# Only now, because importing the reports' figures keeps Matplotlib's files out of the user's home.
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter

# Each tabular algorithm looks like its deep counterpart does in the reports.
COUNTERPARTS = {
    "bc": "bc",
    "policy-pretrained": "policy-pretrained-ail",
    "copt": "copt-ail",
    "oal": "ail",
    "best-response": "ppil",
}
LOOKS = list(METHODS.values())


def plot(curves: Sequence[Curve], x: str, path: Path) -> None:
    """Plot curves of one quantity. Lines are algorithms if there are several, and otherwise the other settings."""
    several = len({curve.algorithm for curve in curves}) > 1

    def panel_of(curve: Curve) -> str:
        return label(curve.settings if several else {"mdp": curve.settings["mdp"]})

    def line_of(curve: Curve) -> str:
        others = label({name: value for name, value in curve.settings.items() if name != "mdp"})
        return curve.algorithm if several or not others else others

    names, grouped = list(dict.fromkeys(map(line_of, curves))), by(panel_of, curves)
    with theme():
        figure, axes = panels(list(grouped), x, curves[0].quantity)
        for ax, members in zip(axes, grouped.values(), strict=True):
            for curve in members:
                name = line_of(curve)
                look = METHODS[COUNTERPARTS[name]] if several else LOOKS[names.index(name) % len(LOOKS)]
                _draw(ax, curve, name, *look)
            if all(curve.left_out == len(curve.x) for curve in members):
                say(ax, "no positive mean")
            else:
                _make_log_log(ax)
                ax.legend(
                    title="slope", alignment="left", fontsize=6.5, title_fontsize=6.5, frameon=False, handlelength=1.2
                )
        figure.savefig(path)


def _draw(ax: Axes, curve: Curve, name: str, colour: str, marker: str) -> None:
    """Means with bars of two standard errors. The label says how many are positive, unless all are."""
    mean, error = np.array([curve.mean, curve.standard_error], dtype=float)
    mean[~(mean > 0)] = np.nan
    note = f" ({len(curve.x) - curve.left_out}/{len(curve.x)})" if curve.left_out else ""
    slope = "none" if curve.slope is None else f"{curve.slope:z.2f}"
    ax.plot(curve.x, mean, color=colour, marker=marker, label=f"{name}: {slope}{note}")
    ax.vlines(curve.x, np.maximum(mean - 2 * error, mean / 10), mean + 2 * error, color=colour, linewidth=0.8)


def _make_log_log(ax: Axes) -> None:
    ax.set(xscale="log", yscale="log")
    for axis in (ax.xaxis, ax.yaxis):
        low, high = axis.get_view_interval()
        axis.set_major_locator(LogLocator(subs=(1,) if high / low > 200 else (1, 2, 5)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(NullFormatter())
        axis.set_tick_params(which="minor", size=0)
