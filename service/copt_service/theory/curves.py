"""A sweep's finished points as curves, each with its slope on log-log axes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Curve:
    """One quantity of one algorithm against the sweep's x, at fixed values of the other swept `settings`."""

    quantity: str
    algorithm: str
    settings: dict[str, Any]
    x: list[float]
    mean: list[float | None]
    standard_error: list[float | None]
    slope: float | None
    left_out: int  # of the fit and the plot: means that are not positive and finite


def curves_of(points: Sequence[Mapping[str, Any]], x: str, quantities: Sequence[str]) -> list[Curve]:
    rows = defaultdict(list)
    for point in sorted((point for point in points if point["result"]), key=lambda point: point["settings"][x]):
        others = {name: value for name, value in point["settings"].items() if name != x}
        for quantity in quantities:
            for algorithm, mean in point["result"][quantity].items():
                error = point["result"]["standard_error"][quantity][algorithm]
                rows[quantity, repr(others), algorithm].append((others, point["settings"][x], mean, error))
    curves = []
    for (quantity, _, algorithm), row in rows.items():
        others_each, xs, means, errors = map(list, zip(*row, strict=True))
        curves.append(Curve(quantity, algorithm, others_each[0], xs, means, errors, *log_log_slope(xs, means)))
    return curves


def log_log_slope(x: Sequence[float], y: Sequence[float | None]) -> tuple[float | None, int]:
    """The least-squares slope of ln y on ln x, and how many points had no logarithm. A gap can be negative."""
    heights = np.array(y, dtype=float)
    kept = heights > 0
    slope = float(np.polyfit(np.log(x)[kept], np.log(heights[kept]), 1)[0]) if kept.sum() > 1 else None
    return slope, int((~kept).sum())


def label(settings: Mapping[str, Any]) -> str:
    """Such as `cliff, demos=10`."""
    return ", ".join(Path(value).name if name == "mdp" else f"{name}={value}" for name, value in settings.items())
