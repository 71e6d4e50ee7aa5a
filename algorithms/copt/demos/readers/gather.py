"""Collects named columns into `Rows`, whether they hold a row per step or a row per episode."""

from collections.abc import Mapping, Sequence
from functools import cache
from math import prod
from typing import Any

import numpy as np

from copt.demos.cutting import Rows
from copt.demos.dataset import end_to_end
from copt.demos.options import ReadOptions
from copt.demos.readers.columns import check_width, is_list, numbers, shape_of
from copt.demos.readers.roles import assign_roles
from copt.errors import InputError

FLAGS = ("terminated", "truncated", "done", "first")


def gather(
    columns: Mapping[str, Any],
    options: ReadOptions,
    *,
    by_episode: bool | None = None,
    lengths: Any = None,
    may_reset: bool = False,
) -> Rows:
    """`by_episode`: whether the first axis counts episodes; None judges by shape. `lengths` cuts or trims them."""
    roles = assign_roles(columns, options)
    source = _Source(columns)
    if by_episode is None:
        by_episode = _is_by_episode(source, roles)
    found: dict[str, Any] = {}
    if by_episode:
        if "terminated" in roles and not may_reset:  # each further column would cost a read an episode
            roles = {role: names for role, names in roles.items() if role not in ("truncated", "done", "first")}
        steps, extra = source.measure(roles["obs"][0], roles["action"][0], lengths)
        found = {"lengths": steps[steps > 0], "has_final": extra[steps > 0] > 0}
    for role, names in roles.items():
        if role in ("obs", "next_obs", "action", "state"):
            found[role] = source.matrix(names, role)
        elif role not in ("episode", "step"):
            found[role] = source.vector(names[0], role)
    if not by_episode:
        count = len(found["action"])
        for role in {"episode", "step"} & set(roles):
            values = _episode_ids(columns, roles[role]) if role == "episode" else _clock(columns[roles[role][0]])
            if values is not None and (len(values) == count or getattr(options, role)):  # a usual name can mislead
                found[role] = values
        if lengths is not None:
            found["lengths"] = steps = numbers(lengths, "lengths").astype(int).ravel()
            if not len(steps) or steps.min() < 1 or steps.sum() != count:
                raise InputError(f"The episodes' lengths must be positive and add up to the {count} actions.")
    notes = [
        f"{role} is read from {', '.join(roles[role])}. To choose and order the columns, use --{role}."
        for role in ("obs", "action")
        if len(roles[role]) > 1 and not getattr(options, role)
    ]
    return Rows(**found, may_reset=may_reset, notes=notes)


class _Source:
    """Hands out columns as rows of steps."""

    steps: np.ndarray | None = None
    extra: np.ndarray
    padding: np.ndarray

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self.peek = cache(columns.__getitem__)

    def measure(self, obs: str, action: str, lengths: Any) -> tuple[np.ndarray, np.ndarray]:
        """Take the first axis for episodes from now on. Returns each one's steps, and its observations beyond them."""
        stored, rows = _row_counts(self.peek(action)), _row_counts(self.peek(obs))
        if len(rows) != len(stored):
            raise InputError(f"There are observations for {len(rows)} episodes, but actions for {len(stored)}.")
        if (wrong := np.flatnonzero((rows < stored) | (rows > stored + 1))).size:
            raise InputError(f"Episode {wrong[0]} has {stored[wrong[0]]} actions but {rows[wrong[0]]} observations.")
        steps = stored if lengths is None else numbers(lengths, "lengths").astype(int).ravel().clip(0, stored)
        self.steps, self.extra, self.padding = steps, rows - stored, stored - steps
        return steps, self.extra

    def vector(self, name: str, role: str) -> np.ndarray:
        values = self.rows(name, role)
        if values.size != len(values):
            raise InputError(f"{name!r} must hold one value a step, not {values.shape[1:]}.")
        return np.nan_to_num(values.ravel()) != 0 if role in FLAGS else values.ravel()

    def rows(self, name: str, role: str) -> np.ndarray:
        values = self.peek(name)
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
        with np.errstate(over="ignore"):  # too large for float32 becomes infinite, which the check reports
            parts = [_flat(self.rows(name, role), name, role) for name in names]
        if len({len(part) for part in parts}) > 1:
            raise InputError(f"The columns {', '.join(names)} differ in length.")
        check_width(sum(part.shape[1] for part in parts), role)
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)


def _flat(values: np.ndarray, name: str, role: str) -> np.ndarray:
    if not values.size:
        raise InputError(f"There are no steps in {name!r}.")
    exact = role == "state" or (role == "action" and values.dtype.kind != "f")
    return (values if exact else values.astype(np.float32, copy=False)).reshape(len(values), -1)


def _is_by_episode(source: _Source, roles: dict[str, list[str]]) -> bool:
    """Rows of different lengths; or [E, T or T+1, d] beside [E, T, ...], where T > 1: one is a vector environment's."""
    obs = max(map(source.peek, roles["obs"]), key=lambda column: len(shape_of(column)))
    obs_shape, action_shape = shape_of(obs), shape_of(source.peek(roles["action"][0]))
    if len(obs_shape) < 2 or len(action_shape) < 2 or obs_shape[1] - action_shape[1] not in (0, 1):
        return False
    if "reward" in roles and len(shape_of(source.peek(roles["reward"][0]))) < 2:
        return False
    return (len(obs_shape) > 2 and obs_shape[1] > 1) or (is_list(obs) and len(set(map(len, obs))) > 1)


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
    return end_to_end(parts, repr(name)) if parts else np.empty(0)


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


def _clock(column: Any) -> np.ndarray | None:
    clock = np.asarray(column)
    return clock.ravel() if clock.dtype.kind in "iuf" else None
