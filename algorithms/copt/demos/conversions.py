"""The repairs that need the environment: `obs_scale`, `action_order`, `action_range` and `action_units`."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from copt.demos.options import ReadOptions, order_text, parse_order
from copt.errors import InputError, unknown
from copt.spaces import Spaces

Ranges = dict[int, tuple[float, float]]


def action_bounds(spaces: Spaces) -> tuple[np.ndarray, np.ndarray]:
    """The least and greatest value of each action column, discrete ones included."""
    if spaces.discrete:
        high = np.array(spaces.branches or [spaces.choices], np.float32) - 1
        return 0 * high, high
    return np.array(spaces.low, np.float32), np.array(spaces.high, np.float32)


@dataclass(frozen=True)
class Conversion:
    """From a file's values to the environment's. Columns are the environment's, except in `action_order`."""

    obs_scale: np.ndarray
    action_order: np.ndarray
    action_range: Ranges
    """The file's values for `low` and `high`, in the columns where they differ."""
    low: np.ndarray
    high: np.ndarray
    """The bounds of the actions, or -1 and 1 for an action that lacks one."""

    @classmethod
    def of(cls, options: ReadOptions, spaces: Spaces) -> "Conversion":
        """Read the options, or raise `InputError`."""
        low, high = action_bounds(spaces)
        bounded = np.isfinite(high - low)
        if options.action_units not in (None, "env", "normalized"):
            raise unknown("action_units", str(options.action_units), ("env", "normalized"))
        if options.action_units == "normalized" and (spaces.discrete or not bounded.all()):
            raise InputError("`action_units: normalized` needs continuous actions with bounds. Remove it.")
        scale = np.ones(spaces.obs_dim, np.float32)
        for column, [factor] in _entries("obs_scale", options.obs_scale, len(scale), 1, "0-3=0.0174533"):
            scale[column] = factor
        ranges = dict.fromkeys(range(len(low)), (-1.0, 1.0)) if options.action_units == "normalized" else {}
        for column, (first, last) in _entries("action_range", options.action_range, len(low), 2, "4=1..0"):
            ranges[column] = first, last
        order = np.array(parse_order(options.action_order, "action_order") if options.action_order else range(len(low)))
        if sorted(order) != list(range(len(low))):
            raise InputError(f"action_order must list each of the columns 0 to {len(low) - 1} once.")
        return cls(scale, order, ranges, np.where(bounded, low, -1), np.where(bounded, high, 1))

    def observations(self, obs: np.ndarray) -> np.ndarray:
        return obs if (self.obs_scale == 1).all() else obs * self.obs_scale

    def actions(self, action: np.ndarray) -> np.ndarray:
        """[N, m] float32, not clipped."""
        action = action.reshape(len(action), -1).astype(np.float32, copy=False).take(self.action_order, axis=1)
        for k, (first, last) in self.action_range.items():
            action[:, k] = self.low[k] + (action[:, k] - first) / (last - first) * (self.high[k] - self.low[k])
        return action

    def then(self, obs_order: np.ndarray, further: "Conversion") -> "Conversion":
        """This conversion, then a new order of observation columns and a further conversion, as one."""
        ranges = {}
        for k, source in enumerate(further.action_order.tolist()):
            if source in self.action_range or k in further.action_range:
                bounds = self.low[source], self.high[source]
                first, last = self.action_range.get(source, bounds)
                ends = np.array(further.action_range.get(k, (self.low[k], self.high[k])))
                if k in further.action_range:  # its bounds may have been taken from the demonstrations
                    ends = _line((further.low[k], further.high[k]), ends, np.array([self.low[k], self.high[k]]))
                ranges[k] = tuple(_line(bounds, (first, last), ends).round(6).tolist())
        scale, order = self.obs_scale[obs_order] * further.obs_scale, self.action_order[further.action_order]
        return replace(self, obs_scale=scale, action_order=order, action_range=ranges)

    def options(self) -> dict[str, str]:
        """The values of the read options that make this conversion."""
        scales = {j: f"{factor:.6g}" for j, factor in enumerate(self.obs_scale) if factor != 1}
        ranges = {k: f"{first + 0:.6g}..{last + 0:.6g}" for k, (first, last) in self.action_range.items()}
        order = order_text(self.action_order.tolist())
        return {"obs_scale": _text(scales), "action_order": order, "action_range": _text(ranges)}


def _line(xs: tuple, ys: tuple | np.ndarray, at: np.ndarray) -> np.ndarray:
    return ys[0] + (at - xs[0]) / (xs[1] - xs[0]) * (ys[1] - ys[0])


def _entries(name: str, text: str | None, width: int, count: int, example: str) -> Iterator[tuple[int, list[float]]]:
    """Each column of a list such as `0-3=2,7=0.5`, with its `count` numbers."""
    for entry in text.split(",") if text else ():
        columns, _, value = entry.partition("=")
        try:
            numbers = [float(number) for number in value.split("..")]
        except ValueError:
            numbers = []
        if len(numbers) != count or not all(map(math.isfinite, numbers)) or numbers[0] == [*numbers, 0][1]:
            raise InputError(f"{name} takes entries such as {example}, separated by commas, not {entry!r}.")
        for column in parse_order(columns, name):
            if column >= width:
                raise InputError(f"{name} must name columns from 0 to {width - 1}, not {column}.")
            yield column, numbers


def _text(values: dict[int, str]) -> str:
    columns = defaultdict(list)
    for column, value in sorted(values.items()):
        columns[value].append(column)
    return ",".join(f"{run}={value}" for value, listed in columns.items() for run in order_text(listed).split(","))
