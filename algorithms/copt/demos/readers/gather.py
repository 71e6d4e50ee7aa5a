"""Collects named columns into `Rows`, whether they hold a row per step or a row per episode."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from copt.demos.cutting import Rows
from copt.demos.options import ReadOptions
from copt.demos.readers.columns import check_width, is_list, numbers, shape_of
from copt.demos.readers.roles import assign_roles
from copt.errors import InputError

FLAGS = ("terminated", "truncated", "done", "first")


def gather(
    columns: Mapping[str, Any], options: ReadOptions, *, by_episode: bool | None = None, lengths: Any = None
) -> Rows:
    """`by_episode`: whether the first axis counts episodes; None judges by shape. `lengths` cuts or trims the episodes."""
    roles = assign_roles(columns, options)
    source = _Source(columns)
    if by_episode is None:
        by_episode = _is_by_episode(*(shape_of(source.peek(roles[role][0])) for role in ("obs", "action")))
        if by_episode and "reward" in roles:
            by_episode = len(shape_of(source.peek(roles["reward"][0]))) > 1
    found: dict[str, Any] = {}
    if by_episode:
        stored = _row_counts(source.peek(roles["action"][0]))
        steps = stored if lengths is None else np.minimum(stored, numbers(lengths, "lengths").astype(int).ravel())
        extra = _row_counts(source.peek(roles["obs"][0]))
        if len(extra) != len(stored):
            raise InputError(f"There are observations for {len(extra)} episodes, but actions for {len(stored)}.")
        extra = extra - stored
        if (wrong := np.flatnonzero((extra < 0) | (extra > 1))).size:
            i = wrong[0]
            raise InputError(f"Episode {i} has {stored[i]} actions but {stored[i] + extra[i]} observations.")
        source.steps, source.extra, source.padding = steps, extra, stored - steps
        found = {"lengths": steps[steps > 0], "has_final": extra[steps > 0] > 0}
    for role, names in roles.items():
        if role in ("obs", "next_obs", "action", "state"):
            found[role] = source.matrix(names, role)
        elif role in ("episode", "step"):
            if not by_episode:
                found[role] = (
                    _episode_ids(columns, names) if role == "episode" else _clock(np.asarray(columns[names[0]]))
                )
        else:
            values = source.rows(names[0], role)
            if values.size != len(values):
                raise InputError(f"{names[0]!r} must hold one value a step, not {values.shape[1:]}.")
            found[role] = np.nan_to_num(values.ravel()) != 0 if role in FLAGS else values.ravel()
    for role in ("episode", "step"):  # a usual name can mean something else, such as a file's own number
        if found.get(role) is not None and len(found[role]) != len(found["action"]) and not getattr(options, role):
            del found[role]
    if not by_episode and lengths is not None:
        found["lengths"] = steps = numbers(lengths, "lengths").astype(int).ravel()
        if not len(steps) or steps.min() < 1 or steps.sum() != len(found["action"]):
            raise InputError(
                f"The episodes' lengths must be positive and add up to the {len(found['action'])} actions."
            )
    notes = [
        f"{role} is read from {', '.join(names)}. To choose and order the columns, use --{role}."
        for role, names in roles.items()
        if role in ("obs", "action") and len(names) > 1 and not getattr(options, role)
    ]
    return Rows(**found, notes=notes)


class _Source:
    """Hands out each column once, as rows of steps, so that no more than one is held in its stored form."""

    steps: np.ndarray | None = None
    extra: np.ndarray
    padding: np.ndarray

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self._columns = columns
        self._peeked: dict[str, Any] = {}

    def peek(self, name: str) -> Any:
        if name not in self._peeked:
            self._peeked[name] = self._columns[name]
        return self._peeked[name]

    def rows(self, name: str, role: str) -> np.ndarray:
        values = self._peeked.pop(name) if name in self._peeked else self._columns[name]
        shape = shape_of(values)
        if not shape:
            raise InputError(f"{name!r} is a single value, not a column.")
        check_width(prod(shape[1 if self.steps is None else 2 :]), name)
        if self.steps is None:
            return numbers(values, name)
        if len(values) != len(self.steps):
            raise InputError(f"{name!r} covers {len(values)} episodes, but the actions cover {len(self.steps)}.")
        if role in FLAGS and len(shape) == 1:  # one flag an episode
            flags = np.zeros(self.steps.sum(), bool)
            flags[np.cumsum(self.steps[self.steps > 0]) - 1] = numbers(values, name)[self.steps > 0]
            return flags
        needed = self.steps + self.extra * (role in ("obs", "state"))
        counts = _row_counts(values)
        if (wrong := np.flatnonzero(counts != needed + self.padding)).size:
            raise InputError(f"Episode {wrong[0]} has {counts[wrong[0]]} rows of {name!r}, not {needed[wrong[0]]}.")
        return _end_to_end(values, np.where(self.steps > 0, needed, 0), name)

    def matrix(self, names: Sequence[str], role: str) -> np.ndarray:
        parts = [_flat(self.rows(name, role), name, role) for name in names]
        if len({len(part) for part in parts}) > 1:
            raise InputError(f"The columns {', '.join(names)} differ in length.")
        check_width(sum(part.shape[1] for part in parts), role)
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)


def _flat(values: np.ndarray, name: str, role: str) -> np.ndarray:
    if not values.size:
        raise InputError(f"There are no steps in {name!r}.")
    exact = role == "state" or (role == "action" and values.dtype.kind != "f")
    with np.errstate(over="ignore"):  # becomes infinite, which the check reports
        return (values if exact else values.astype(np.float32, copy=False)).reshape(len(values), -1)


def _is_by_episode(obs: tuple[int, ...], action: tuple[int, ...]) -> bool:
    """[E, T or T+1, d] beside [E, T, ...]. An axis of one is a vector environment's, not time."""
    return len(obs) > 2 and len(action) > 1 and obs[1] > 1 and obs[1] - action[1] in (0, 1)


def _row_counts(episodes: Any) -> np.ndarray:
    if len(shape := shape_of(episodes)) < 2:
        raise InputError("Expected a list of steps for each episode, but found single values.")
    if is_list(episodes):
        return np.fromiter(map(len, episodes), np.int64, len(episodes))
    return np.full(shape[0], shape[1])


def _end_to_end(episodes: Any, counts: np.ndarray, name: str) -> np.ndarray:
    """The first counts[i] rows of each episode."""
    if not is_list(episodes):
        array = numbers(episodes, name)
        if (counts == array.shape[1]).all():
            return array.reshape(-1, *array.shape[2:])
        return array[np.arange(array.shape[1]) < counts[:, None]]
    parts = [numbers(episode, name)[:count] for episode, count in zip(episodes, counts.tolist(), strict=True) if count]
    if len(shapes := {part.shape[1:] for part in parts}) > 1:
        raise InputError(f"Episodes disagree on the shape of one {name!r}: {sorted(shapes)[:5]}.")
    return np.concatenate(parts) if parts else np.empty(0)


def _episode_ids(columns: Mapping[str, Any], names: Sequence[str]) -> np.ndarray:
    """One integer for each combination of labels, the same in every file of one reading."""
    labels = [np.asarray(columns[name]) for name in names]
    if len(labels) == 1 and labels[0].dtype.kind in "iu":
        return labels[0].ravel()
    for name, label in zip(names, labels, strict=True):
        if (blank := np.flatnonzero((label != label) | (label == None))).size:  # noqa: E711 (elementwise)
            raise InputError(f"{name!r} is empty in data row {blank[0] + 1}. Every row must name its episode.")
    keys = zip(*(map(str, label.flat) for label in labels), strict=True)
    return np.fromiter(map(hash, keys), np.int64, labels[0].size)


def _clock(clock: np.ndarray) -> np.ndarray | None:
    return clock.ravel() if clock.dtype.kind in "iuf" else None
