"""Logs whose states and commands have their own time stamps, as ROS topics do, brought to a row for each step."""

import fnmatch
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from copt.demos.options import ReadOptions
from copt.demos.readers.columns import Columns, as_clock, numbers
from copt.demos.readers.gather import gather
from copt.demos.readers.roles import NAMES, assign_roles, plain_name, time_column
from copt.demos.rows import FLAGS, MissingColumns, Rows
from copt.errors import InputError

_OWN_CLOCK = re.compile(r"(.+?)s?[/_](?:t|times?|(?:time)?stamps?)|(?:t|times?|timestamps?)_(.+?)s?")


class Signal(NamedTuple):
    """A column with the time of each of its rows."""

    times: np.ndarray
    values: Any


def as_stream(tree: Any, options: ReadOptions) -> dict[str, Signal]:
    """The columns of a table that has time stamps, to be aligned with other files'. Empty for anything else."""
    columns, signals = Columns(tree), {}
    if (clock := time_column(columns, options)) and (times := as_clock(columns[clock])) is not None:
        for name in (name for name in columns if name != clock):
            with suppress(InputError):  # text
                if (values := numbers(columns[name], name)).shape[:1] == times.shape:
                    signals[name] = Signal(times, values)
    return signals


def read_streams(streams: Mapping[Path, dict[str, Signal]], options: ReadOptions) -> Rows:
    """Several files' columns. A file's name, without its numbers, stands before a column's where that is needed."""
    asked = [pattern.partition("/")[0] for pattern in (*(options.obs or ()), *(options.action or ()))]
    counts = Counter(name for stream in streams.values() for name in stream)
    signals = {}
    for path, stream in streams.items():
        file = plain_name(re.sub(r"\d+", "", path.name.partition(".")[0]))
        is_asked = any(fnmatch.fnmatchcase(file, pattern) and not fnmatch.filter(counts, pattern) for pattern in asked)
        is_usual = not asked and file in f"{NAMES['obs']} {NAMES['action']}".split()
        for name, signal in stream.items():
            signals[f"{file}/{name}" if is_asked or is_usual or counts[name] > 1 else name] = signal
    return _aligned(signals, options)


def read_unaligned(columns: Columns, options: ReadOptions) -> Rows | None:
    """One file whose columns have clocks of different lengths, or whose rows hold either a state or a command."""
    owners = {found[1] or found[2]: name for name in columns if (found := _OWN_CLOCK.fullmatch(plain_name(name)))}
    sizes = [shape[0] for name in owners.values() if len(owners) > 1 and (shape := columns.form(name)[0])]
    if sizes and max(sizes) - min(sizes) > 1:
        signals: dict[str, Signal] = {}
        for owner in sorted(owners, key=len):
            if (times := as_clock(columns[owners[owner]])) is not None:
                owned = [name for name in columns if plain_name(name).startswith(owner) and name not in owners.values()]
                signals |= {
                    name: Signal(times, columns[name]) for name in owned if columns.form(name)[0][:1] == times.shape
                }
        with suppress(InputError):
            assign_roles(signals, options)
            return _aligned({name: signals[name] for name in columns if name in signals}, options)
    roles = assign_roles(columns, options)
    if (
        "time" not in roles
        or not ("action" in roles or options.ignores_actions)
        or len(shape := columns.form(roles["time"][0])[0]) != 1
    ):
        return None
    pair = [name for name in (roles["obs"][0], *roles.get("action", ())[:1]) if columns.form(name)[1].kind == "f"]
    filled = [_filled(numbers(columns[name], name)) for name in pair if columns.form(name)[0][:1] == shape]
    if not filled or np.logical_and.reduce(filled).mean() > 0.5:
        return None
    if (times := as_clock(columns[roles["time"][0]])) is None:
        raise InputError(
            f"States and commands are on separate rows, so {roles['time'][0]!r} must hold numbers or dates."
        )
    used = {name for role, names in roles.items() if role != "time" for name in names}
    return _aligned({name: Signal(times, columns[name]) for name in columns if name in used}, options)


def _filled(values: np.ndarray) -> np.ndarray:
    return (values == values).reshape(len(values), -1).any(axis=1)


def _aligned(signals: Mapping[str, Signal], options: ReadOptions) -> Rows:
    """A step is a command with the latest state at or before it. Further commands on the same state are dropped."""
    options = replace(options, time=None)
    roles = assign_roles(signals, options)
    if "action" not in roles and not options.ignores_actions:
        raise MissingColumns(
            f"Found no actions among: {', '.join(list(signals)[:30])}. Name the columns with --action (`action:` in "
            "YAML), or learn without actions with --action none."
        )
    sampled = [*roles["obs"], *roles.get("action", ()), *roles.get("episode", ())]
    summed = [name for role in ("reward", "success", *FLAGS) for name in roles.get(role, ())]
    series = _on_one_clock({name: signals[name] for name in sampled + summed}, sampled)
    states, commands = (
        max((series[name].times for name in roles.get(role, roles["obs"])), key=len) for role in ("obs", "action")
    )
    latest = np.searchsorted(states, commands, side="right") - 1
    start = max(series[name].times[0] for name in sampled)
    times = commands[(np.diff(latest, prepend=-1) > 0) & (commands >= start)]
    if len(times) < min(len(states), len(commands)) / 4 or not len(times):
        raise InputError(
            "The states and the commands barely overlap in time. Check that their time stamps share one clock and "
            "one unit, or name another column of stamps with --time."
        )
    table = {
        name: series[name].values[np.searchsorted(series[name].times, times, side="right") - 1] for name in sampled
    }
    for name in summed:
        step = np.searchsorted(times, series[name].times, side="right")
        table[name] = np.bincount(step, series[name].values.ravel(), len(times) + 1)[1:]
    rows = gather(
        Columns({name: table[name] for name in signals if name in table}), replace(options, step=None), by_episode=False
    )
    rows.time = times
    if "action" in roles:
        rows.notes.append(
            f"Aligned {len(states):,} states and {len(commands):,} commands by time into {len(times):,} steps: "
            "each command goes with the latest state before it."
        )
    return rows


def _on_one_clock(signals: Mapping[str, Signal], needed: list[str]) -> dict[str, Signal]:
    """Without empty rows, and sorted by time. Where the clock starts again, the new run is put after the last."""
    origin = min(np.nanmin(times) for times, _ in signals.values())
    span = max(np.nanmax(times) for times, _ in signals.values()) - origin
    series, restarts = {}, set()
    for name, (times, column) in signals.items():
        filled = _filled(values := np.asarray(column)) & _filled(times)
        if name in needed and not filled.any():
            raise InputError(f"The column {name!r} is empty. Choose the columns with --obs and --action.")
        waits = np.diff(times[filled], prepend=times[filled][:1])
        run = np.cumsum(waits < -5 * np.median(abs(waits))) if filled.any() else waits
        restarts |= {run[-1]} if name in needed else set()
        order = np.argsort(clock := times[filled] - origin + run * 100.0 * span, kind="stable")
        series[name] = Signal(clock[order], values[filled][order])
    if len(restarts) > 1:
        raise InputError("The clock starts again more often in some columns than in others. Save a folder per episode.")
    return series
