"""The one step that turns any format's rows into episodes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from copt.demos.dataset import NOT_TERMINATED, TERMINATED, UNKNOWN, Demos, Episodes, end_to_end
from copt.errors import InputError


@dataclass(kw_only=True)
class Rows:
    """Steps in the file's order, with whatever the file says about where episodes end."""

    obs: np.ndarray
    """A row for each step, and perhaps one more for each episode."""
    action: np.ndarray
    next_obs: np.ndarray | None = None
    reward: np.ndarray | None = None
    state: np.ndarray | None = None
    terminated: np.ndarray | None = None
    truncated: np.ndarray | None = None
    done: np.ndarray | None = None
    """An end of either kind."""
    first: np.ndarray | None = None
    episode: np.ndarray | None = None
    """An integer shared by the rows of one episode."""
    step: np.ndarray | None = None
    lengths: np.ndarray | None = None
    """[E]: steps in each episode, where the file stores them apart."""
    has_final: np.ndarray | None = None
    """[E], with `lengths`: which episodes have the extra observation."""
    may_reset: bool = False
    """Whether a flag inside a named episode means a reset. In robomimic and LeRobot it means only success."""
    notes: list[str] = field(default_factory=list)

    def columns(self) -> dict[str, np.ndarray]:
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return {name: array for name, array in arrays.items() if name not in ("lengths", "has_final")}

    def keep(self, rows: np.ndarray) -> None:
        """Keep these rows, in this order."""
        for name in list(self.columns()):
            setattr(self, name, getattr(self, name)[rows])


def join_rows(parts: Sequence[Rows]) -> Rows:
    """The rows of several files as one, for formats that let an episode run on into the next file."""
    if len(parts) == 1:
        return parts[0]
    names = set.intersection(*(set(part.columns()) for part in parts))
    joined: dict[str, Any] = {name: end_to_end([getattr(part, name) for part in parts], name) for name in names}
    return Rows(**joined, notes=[note for part in parts for note in part.notes])


def cut(rows: Rows) -> Episodes:
    """Cut `rows` into episodes. No observation is paired with one across a reset."""
    count = len(rows.action)
    if not count:
        raise InputError("There are no steps in the demonstrations.")
    for name, values in rows.columns().items():
        needed = len(rows.obs) if name in ("obs", "state") else count
        if len(values) != needed:
            raise InputError(f"There are {len(values)} rows of {name}, but {needed} are needed.")
    if rows.episode is not None and rows.lengths is None and len(rows.obs) == count:
        _regroup(rows, rows.episode)
    is_last = _last_steps(rows)
    ends = np.flatnonzero(is_last)
    steps = np.diff(ends, prepend=-1)
    ending = _endings(rows, ends, steps)
    extra = len(rows.obs) - count
    has_final = np.full(len(ends), extra > 0)
    if extra and rows.lengths is not None and rows.has_final is not None:
        has_final = np.isin(ends, np.cumsum(rows.lengths)[rows.has_final] - 1)
    if extra != has_final.sum():
        raise InputError(
            f"{count} actions in {len(ends)} episode(s) need {count} or {count + len(ends)} observations, "
            f"but there are {len(rows.obs)}."
        )
    if not extra and steps.min() > 1 and _closing_rows(rows, ends).all():
        ending = np.where(ending == NOT_TERMINATED, _endings(rows, ends - 1, steps - 1), ending)
        rows.action, rows.reward = rows.action[~is_last], None if rows.reward is None else rows.reward[~is_last]
        steps, has_final = steps - 1, ~has_final
    elif not extra and rows.next_obs is not None:
        final, rows.next_obs = rows.next_obs[ends], None
        rows.state = rows.episode = rows.step = None
        rows.obs, has_final = np.insert(rows.obs, ends + 1, final, axis=0), ~has_final
    return Episodes(
        obs=rows.obs,
        action=rows.action,
        reward=rows.reward,
        state=rows.state,
        steps=steps,
        has_final=has_final,
        ending=ending,
    )


def _closing_rows(rows: Rows, which: np.ndarray) -> np.ndarray:
    """Whether these rows have no action: some logs close an episode with a row of only the final observation."""
    return np.isnan(rows.action[which]).all(axis=1)


def _regroup(rows: Rows, ids: np.ndarray) -> None:
    """Bring each episode's rows together and in order: parallel environments interleave them."""
    same = ids[1:] == ids[:-1]
    run_ids = ids[np.flatnonzero(np.r_[True, ~same])]
    step = rows.step if rows.step is not None and rows.step.dtype.kind in "iu" else None
    if len(np.unique(run_ids)) == len(run_ids) and (step is None or not (same & (step[1:] < step[:-1])).any()):
        return
    if rows.step is None and rows.next_obs is None and 2 * len(run_ids) <= len(ids):
        return  # logs joined end to end reuse their ids, and nothing here could part them again
    _, first_row, group = np.unique(ids, return_index=True, return_inverse=True)
    order = np.argsort(first_row[group], kind="stable")
    if step is not None:
        by_step = np.lexsort((step, first_row[group]))
        if not ((np.diff(group[by_step]) == 0) & (np.diff(step[by_step]) == 0)).any():
            order = by_step
    rows.keep(order)


def _last_steps(rows: Rows) -> np.ndarray:
    """[N] bool. Stored lengths come first, then episode ids, then flags; any further sign of a reset cuts too."""
    is_last = np.zeros(len(rows.action), bool)
    is_last[-1] = True
    flags = [flag for flag in (rows.terminated, rows.truncated, rows.done) if flag is not None]
    aligned = len(rows.obs) == len(rows.action)
    if rows.lengths is not None:
        is_last[np.cumsum(rows.lengths) - 1] = True
    elif rows.episode is not None:
        is_last[:-1] = rows.episode[1:] != rows.episode[:-1]
    else:
        for flag in flags:
            is_last |= flag
        if rows.first is not None:
            is_last[:-1] |= rows.first[1:]
        elif not flags and rows.step is None and rows.next_obs is None and aligned:
            rows.notes.append("Nothing marks where episodes end, so a file is one episode. See --episode and --done.")
    if rows.may_reset and rows.next_obs is None and flags:
        flagged = np.logical_or.reduce(flags)
        goes_on = flagged[:-1] & ~flagged[1:]
        goes_on[goes_on] = ~_closing_rows(rows, np.flatnonzero(goes_on) + 1)
        _cut_also(rows, is_last, goes_on, "an episode goes on after a flag")
    if rows.step is not None and rows.lengths is None:
        is_last[:-1] |= rows.step[1:] < rows.step[:-1]
        if rows.step.dtype.kind in "iu" and 2 * (counting := np.diff(rows.step) == 1).sum() > len(counting):
            _cut_also(rows, is_last, ~counting, "the step count skips or repeats")
    if rows.next_obs is not None and aligned:
        _cut_also(rows, is_last, _differ(rows.next_obs[:-1], rows.obs[1:]), "a next observation is not the next row's")
    return is_last


def _cut_also(rows: Rows, is_last: np.ndarray, breaks: np.ndarray, reason: str) -> None:
    if count := (breaks & ~is_last[:-1]).sum():
        is_last[:-1] |= breaks
        rows.notes.append(f"Cut {count} more time(s), where {reason}.")


def _differ(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """[N] bool: rows that differ by more than rounding. A NaN is for the check to report, not a reset."""
    if left.shape != right.shape:
        raise InputError(f"Next observations have {left.shape[1]} columns, but observations have {right.shape[1]}.")
    with np.errstate(invalid="ignore", over="ignore"):
        return (abs(left - right) > 1e-6 + 1e-5 * abs(right)).any(axis=1)


def _endings(rows: Rows, ends: np.ndarray, steps: np.ndarray) -> np.ndarray:
    ending = np.full(len(ends), NOT_TERMINATED, np.int8)
    if rows.terminated is not None:
        ending[rows.terminated[ends]] = TERMINATED
    elif rows.done is not None and rows.truncated is not None:
        ending[rows.done[ends] & ~rows.truncated[ends]] = TERMINATED
    elif rows.done is not None and not _marks_goals(rows, ends[rows.done[ends]], steps[rows.done[ends]]):
        went_on = (steps > 1) & rows.done[ends - 1]  # the episode outlived the flag, so it means success
        ending[rows.done[ends] & ~went_on] = UNKNOWN
    return ending


def _marks_goals(rows: Rows, ends: np.ndarray, steps: np.ndarray) -> bool:
    """Whether every flagged row is followed by its own observation: one unbroken walk, as in D4RL's mazes."""
    inner = ends[(ends < len(rows.action) - 1) & (steps > 1)]
    if len(rows.obs) != len(rows.action) or len(inner) < 2:
        return False
    return bool((rows.obs[inner] == rows.obs[inner + 1]).all() and (rows.obs[inner] != rows.obs[inner - 1]).any())


def terminations(episodes: Episodes, limit: float | None = None, terminates: bool = True) -> np.ndarray:
    """[E] bool: the file's flags, except at the time limit and in environments that never terminate.

    A flag of unknown meaning on the longest episodes is a time limit if their length is round, shared or the only one.
    """
    steps, ending = episodes.steps, episodes.ending
    longest = steps == steps.max()
    is_limit = steps.max() % 50 == 0 or longest.sum() > 1 or len(steps) == 1
    flagged = (ending == TERMINATED) | ((ending == UNKNOWN) & ~(longest & is_limit))
    return flagged & (steps != limit) & terminates


def with_endings(demos: Demos, terminated: np.ndarray, finals: dict[int, tuple[np.ndarray, np.ndarray]]) -> Demos:
    """Store the verdicts, and append the given final observations and states to their episodes."""
    episodes = replace(demos.episodes, ending=terminated * TERMINATED)
    if finals:
        which, has_final = list(finals), episodes.has_final.copy()
        has_final[which] = True
        at, (obs, state) = episodes.obs_edges[1:][which], zip(*finals.values(), strict=True)
        episodes = replace(
            episodes,
            obs=np.insert(episodes.obs, at, obs, axis=0),
            state=None if episodes.state is None else np.insert(episodes.state, at, state, axis=0),
            has_final=has_final,
        )
    return replace(demos, episodes=episodes)
