"""Collects named columns into `Rows`, whether they hold a row per step or a row per episode."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any

import numpy as np

from copt.demos.dataset import end_to_end
from copt.demos.lazy import Stored
from copt.demos.limits import spend
from copt.demos.matching import described
from copt.demos.options import ReadOptions
from copt.demos.readers.axes import PACED, has_two_axes, is_step_major
from copt.demos.readers.cameras import frames_in
from copt.demos.readers.columns import Columns, as_clock, check_width, is_list, numbers, shape_of
from copt.demos.readers.parts import describe, without_images
from copt.demos.readers.roles import assign_roles, next_columns, plain_name, unassigned
from copt.demos.rows import FLAGS, NoDemos, Rows
from copt.errors import InputError
from copt.spaces import Part

_BLANK = "#action"
_FRAMES_OF = {"obs": "frame", "next_obs": "next_frame"}


def gather(
    columns: Columns,
    options: ReadOptions,
    *,
    by_episode: bool | None = None,
    lengths: Any = None,
    may_reset: bool = False,
) -> Rows:
    """The columns that have a role, a row for each step.

    `by_episode` says whether two axes stand before a step's values; None judges by shape. `lengths` cuts or trims
    episodes. `may_reset` is for layouts that no library fixes: there a flag ends an episode, and steps may come first.
    """
    roles, notes = assign_roles(columns, options), list[str]()
    if by_episode is None:
        by_episode = options.first_axis is not None or has_two_axes(columns, roles)
    axes = 1 + by_episode
    loose = [name for name in roles["obs"] if name in unassigned([name], {}) and not options.obs]
    roles, images = without_images(columns, roles, options, axes, notes)
    parts = {role: describe(columns, roles.get(role, ()), role, axes) for role in ("obs", "action")}
    source, first = _Source(columns, lengths), next(iter(roles["obs"] or images))
    unread = _add_blank_actions(columns, roles, first, axes, lengths, options, loose, notes)
    cameras = _add_frame_numbers(columns, roles, images, source.stored(first) if roles["obs"] else columns[first], axes)
    if by_episode and (may_reset or options.first_axis):
        stated = options.first_axis == "step"
        source.swapped = stated if options.first_axis else is_step_major(source.stored, roles, lengths, notes)
    elif options.first_axis:
        raise InputError("--first-axis does not apply: this file has a row for each step. Leave the option out.")
    found = source.measure((roles["obs"] or roles["frame"])[0], roles["action"][0], notes) if by_episode else {}
    found |= {
        role: source.matrix(roles[role], role) for role in ("obs", "next_obs", "action", "state") if roles.get(role)
    }
    found |= {role: source.matrix(roles[role], role)[:, 0] for role in ("frame", "next_frame") if role in roles}
    if not roles["obs"]:
        found |= {role: np.zeros((len(found[by]), 0), np.float32) for role, by in _FRAMES_OF.items() if by in found}
    source.count = len(found["action"])
    if not by_episode and lengths is not None:
        found["lengths"] = source.positive_lengths(notes)
    for role in roles.keys() - found.keys():
        if role in ("reward", "first", *FLAGS) or getattr(options, role):
            found[role] = source.vector(roles[role], role)
        elif role == "episode":
            found[role] = source.guessed(roles[role], role)
        else:
            with suppress(InputError):  # a usual name can mislead
                found[role] = source.guessed(roles[role], role)
    if options.mask == "none":
        found["mask"] = np.ones(source.count, bool)
    notes += [
        f"{role} is read from {', '.join(roles[role])}. To choose and order the columns, use --{role}."
        for role in ("obs", "action")
        if len(roles[role]) > 1 and not getattr(options, role)
    ]
    is_rlds = "is_last" in columns and ("is_first" in columns or "is_terminal" in columns)
    if is_rlds and len(found["obs"]) == source.count and "next_obs" not in found:
        found["closing"] = source.vector(["is_last"], "done")
    obs_shape = columns.form(first)[0] if roles["obs"] else ()
    return Rows(
        **found,
        per_episode=source.per_episode,
        may_reset=may_reset,
        vectorized=source.swapped or (may_reset and not by_episode and len(obs_shape) > 2 and obs_shape[1] == 1),
        parts=parts["obs"],
        action_parts=parts["action"],
        images=tuple(images.values()),
        cameras=cameras,
        unread=unread,
        notes=notes,
    )


def _add_blank_actions(
    columns: Columns,
    roles: dict[str, list[str]],
    obs: str,
    axes: int,
    lengths: Any,
    options: ReadOptions,
    loose: list[str],
    notes: list[str],
) -> tuple[Part, ...]:
    """Where there are no actions, add some without columns. Returns the columns that might have been the actions."""
    if "action" in roles:
        return ()
    paced = [name for role in PACED for name in roles.get(role, ())[:1] if len(columns.form(name)[0]) >= axes]
    counts, unread = _counts(columns[[*paced, obs][0]], axes), list[Part]()
    if axes == 1 and lengths is not None and counts.sum() == np.sum(lengths) + np.size(lengths):
        counts = counts - np.size(lengths)
    if not options.ignores_actions:
        for name in [*unassigned(columns, roles), *(name for name in loose if name in roles["obs"])]:
            with suppress(InputError):
                if name in columns.shallow or not name.startswith("info"):
                    (shape, dtype), lead = columns.form(name), columns.form(obs)[0][:axes]
                    fits = axes <= len(shape) <= axes + 1 and shape[axes - 1] >= lead[-1] / 2
                    unread += describe(columns, [name], "action", axes) if fits and dtype.kind in "biuf" else ()
        unused = f" These columns were not taken for actions: {described(unread)}." if unread else ""
        notes.append(f"Found no actions, so these are recordings without actions.{unused} See --action.")
    blank = [np.zeros((count, 0), np.float32) for count in counts]
    columns.add(_BLANK, blank[0] if axes == 1 else blank if np.ptp(counts) else np.stack(blank))
    roles["action"] = [_BLANK]
    return tuple(unread)


def _add_frame_numbers(
    columns: Columns, roles: dict[str, list[str]], images: dict[str, Part], obs: Any, axes: int
) -> dict[str, Callable[[], Iterator[Any]]]:
    """Add columns that number the frames, to be cut into episodes in their stead. Returns `Rows.cameras`."""
    if not images:
        return {}
    counts, plain = _counts(obs, axes), {name: plain_name(name) for name in columns}
    twins = {name: next_columns([name], plain) for name in images}
    is_paired = all(twins.values()) and ("next_obs" in roles or not roles["obs"])
    spend(16 * (total := int(counts.sum())))
    for k, role in enumerate(("frame", "next_frame")[: 1 + is_paired]):
        runs = np.split(k * total + np.arange(total), np.cumsum(counts)[:-1])
        columns.add(role := f"#{role}", runs[0] if axes == 1 else runs if np.ptp(counts) else np.stack(runs))
        roles[role[1:]] = [role]

    def frames(name: str) -> Iterator[Any]:
        for each in [name, *twins[name]][: 1 + is_paired]:
            if not np.array_equal(own := _counts(columns[each], axes), counts):
                raise InputError(
                    f"{each!r} has {own.sum():,} frames for {total:,} observations. Store one frame with each."
                )
            yield from frames_in(columns[each], axes)

    return {part.name: partial(frames, name) for name, part in images.items()}


def _counts(column: Any, axes: int) -> np.ndarray:
    """The rows of each episode in a column, or of the whole column if it has only one leading axis."""
    if not shape_of(column):
        raise InputError("The observation is a single value, not a column.")
    return _row_counts(column) if axes == 2 else np.array([len(column)])


class _Source:
    """Hands out columns as rows of steps."""

    swapped = False
    steps: np.ndarray | None = None
    """[E], where the first axis counts episodes. So are `extra`, the observations beyond the steps, and `padding`."""
    extra: np.ndarray
    padding: np.ndarray
    count: int

    def __init__(self, columns: Columns, lengths: Any) -> None:
        self._columns = columns
        self._lengths = None if lengths is None else numbers(lengths, "lengths").astype(int).ravel()
        self.per_episode: set[str] = set()
        self._loaded: dict[str, Any] = {}

    def stored(self, name: str) -> Any:
        """The column as the file has it, read once."""
        if name not in self._loaded:
            self._loaded[name] = np.asarray(values) if isinstance(values := self._columns[name], Stored) else values
        return self._loaded[name]

    def _column(self, name: str) -> Any:
        values = self.stored(name)
        return numbers(values, name).swapaxes(0, 1) if self.swapped and len(shape_of(values)) > 1 else values

    def measure(self, obs: str, action: str, notes: list[str]) -> dict[str, Any]:
        """Take the first axis for episodes from now on. Returns the `lengths` and `has_final` of `Rows`."""
        stored, rows = _row_counts(self._column(action)), _row_counts(self._column(obs))
        if len(rows) != len(stored):
            raise InputError(f"There are observations for {len(rows)} episodes, but actions for {len(stored)}.")
        if (wrong := np.flatnonzero((rows < stored) | (rows > stored + 1))).size:
            raise InputError(f"Episode {wrong[0]} has {stored[wrong[0]]} actions but {rows[wrong[0]]} observations.")
        self.steps = steps = stored if self._lengths is None else self._lengths.clip(0, stored)
        self.extra, self.padding = rows - stored, stored - steps
        note_empty(np.flatnonzero(steps == 0).tolist(), notes)
        return {"lengths": steps[steps > 0], "has_final": self.extra[steps > 0] > 0}

    def positive_lengths(self, notes: list[str]) -> np.ndarray:
        """The stored lengths of episodes that lie end to end."""
        lengths = np.asarray(self._lengths)
        if not len(lengths) or lengths.min() < 0 or lengths.sum() != self.count:
            raise InputError(f"The episodes' lengths must be positive and add up to the {self.count} actions.")
        note_empty(np.flatnonzero(lengths == 0).tolist(), notes)
        return lengths[lengths > 0]

    def matrix(self, names: Sequence[str], role: str) -> np.ndarray:
        with np.errstate(over="ignore"):  # too large for float32 becomes infinite, which the check reports
            parts = [_flat(self._rows(name, role), name, role) for name in names]
        if len({len(part) for part in parts}) > 1:
            raise InputError(f"The columns {', '.join(names)} differ in length.")
        check_width(sum(part.shape[1] for part in parts), role)
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def guessed(self, names: Sequence[str], role: str) -> np.ndarray | None:
        """A column that the user did not name, if it fits its role."""
        values = self.vector(names, role)
        if values is None or len(values) != self.count:
            return None
        # A `mask` without a run of zeros is `1 - done`, as many replay buffers keep.
        return None if names[0].lower() == "mask" and (values[1:] | values[:-1]).all() else values

    def vector(self, names: Sequence[str], role: str) -> np.ndarray | None:
        name = names[0]
        if role in ("episode", "step") and self.steps is not None:
            return None
        if role == "episode":
            return _episode_ids({name: np.asarray(self.stored(name)) for name in names})
        if role in ("step", "time") and self.steps is None:
            return as_clock(self.stored(name))
        if role in ("success", *FLAGS) and (marks := self._marks(name, role)) is not None:
            self.per_episode.add(role)
            return marks
        values = self._rows(name, role)
        if values.size != len(values):
            raise InputError(f"{name!r} must hold one value a step, not {values.shape[1:]}.")
        if role in ("reward", "time"):
            return values.ravel() if role == "reward" else as_clock(values)
        flags = np.nan_to_num(values.ravel()) != 0
        return ~flags if role == "mask" and "pad" in name.lower() and not flags[0] else flags

    def _marks(self, name: str, role: str) -> np.ndarray | None:
        """A flag that is stored once for each episode, on all of its rows. An attempt without a mark did not fail."""
        shape, steps = self._columns.form(name)[0], self.steps
        if steps is None:
            steps = np.array([self.count]) if self._lengths is None else self._lengths
            if role != "success" or prod(shape) != len(steps) or len(steps) == self.count:
                return None
        elif len(shape) > 1 and (role != "success" or prod(shape) != len(steps) or steps.max() == 1):
            return None
        marks = numbers(self._columns.filled(name, True) if role == "success" else self.stored(name), name).ravel()
        if len(marks) != len(steps):
            raise InputError(f"{name!r} covers {len(marks)} episodes, but the actions cover {len(steps)}.")
        return np.repeat(marks != 0, steps)

    def _rows(self, name: str, role: str) -> np.ndarray:
        if not (shape := self._columns.form(name)[0]):
            raise InputError(f"{name!r} is a single value, not a column.")
        check_width(prod(shape[1 if self.steps is None else 2 :]), name)
        values = self._column(name)
        if self.steps is None:
            return numbers(values, name)
        if len(values) != len(self.steps):
            raise InputError(f"{name!r} covers {len(values)} episodes, but the actions cover {len(self.steps)}.")
        needed, counts = self.steps + self.extra * (role in ("obs", "state", "frame")), _row_counts(values)
        if role in ("mask", "time", "success") and self.extra.all() and (counts == needed + self.padding + 1).all():
            values, counts = [rows[:-1] if role == "time" else rows[1:] for rows in values], counts - 1
        if (wrong := np.flatnonzero(counts != needed + self.padding)).size:
            raise InputError(f"Episode {wrong[0]} has {counts[wrong[0]]} rows of {name!r}, not {needed[wrong[0]]}.")
        needed = np.where(self.steps > 0, needed, 0)
        if not is_list(values):
            return numbers(values, name)[np.arange(values.shape[1]) < needed[:, None]]
        parts = [numbers(rows, name)[:count] for rows, count in zip(values, needed.tolist(), strict=True) if count]
        return end_to_end(parts, repr(name)) if parts else np.empty(0)


def note_empty(names: Sequence[object], notes: list[str]) -> None:
    """Tell the user of the attempts that were skipped."""
    if names:
        notes.append(f"Skipped {len(names)} episode(s) without a step: {', '.join(map(str, names[:10]))}.")


def _flat(values: np.ndarray, name: str, role: str) -> np.ndarray:
    if not values.size and not (name == _BLANK and len(values)):
        raise NoDemos(f"There are no steps in {name!r}.")
    exact = role in ("state", "frame", "next_frame") or (role == "action" and values.dtype.kind != "f")
    return (values if exact else values.astype(np.float32, copy=False)).reshape(len(values), -1)


def _row_counts(episodes: Any) -> np.ndarray:
    if len(shape := shape_of(episodes)) < 2:
        raise InputError("Expected a list of steps for each episode, but found single values.")
    if is_list(episodes):
        return np.fromiter(map(len, episodes), np.int64, len(episodes))
    return np.full(shape[0], shape[1])


def _episode_ids(labels: dict[str, np.ndarray]) -> np.ndarray:
    """One integer for each combination of labels, the same in every file of one reading."""
    first = next(iter(labels.values()))
    if len(labels) == 1 and first.dtype.kind in "iu":
        return first.ravel()
    for name, label in labels.items():
        if (blank := np.flatnonzero((label != label) | (label == None))).size:  # noqa: E711 (elementwise)
            raise InputError(f"{name!r} is empty in data row {blank[0] + 1}. Every row must name its episode.")
    keys = zip(*(map(str, label.flat) for label in labels.values()), strict=True)
    return np.fromiter(map(hash, keys), np.int64, first.size)
