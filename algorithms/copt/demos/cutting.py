"""Where episodes end, and which ends are terminations. Every format's rows go through `cut`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from copt.demos.dataset import NOT_TERMINATED, TERMINATED, UNKNOWN, Demos, Episodes
from copt.demos.rows import NoDemos, Rows
from copt.errors import InputError

_LONGEST_STALL = 30
"""In periods of the clock. Where nothing else marks episodes, a longer gap is the pause between two."""


@dataclass(kw_only=True)
class _Steps(Rows):
    """Rows with one observation each, and what is known so far of their episodes."""

    last: np.ndarray
    resumes: np.ndarray
    """The first row after dropped frames."""
    has_next: np.ndarray
    """Whether `next_obs` would be the final observation, should the episode end here."""
    next_state: np.ndarray | None = None
    is_paired: bool
    """Whether the file itself stores each step's next observation."""

    @property
    def flagged(self) -> np.ndarray:
        return np.logical_or.reduce([np.zeros_like(self.last), *self.flags().values()])

    def cut_after(self, breaks: np.ndarray, reason: str, resumes: np.ndarray | bool = False) -> None:
        """End an episode after each row in `breaks`, which is [N-1] bool."""
        if count := (breaks := breaks & ~self.last[:-1]).sum():
            self.last[:-1] |= breaks
            self.resumes[1:] |= breaks & resumes
            self.has_next[:-1] &= ~breaks | self.is_paired
            self.notes.append(f"Cut {count} more time(s), where {reason}.")


def cut(rows: Rows) -> tuple[Episodes, np.ndarray | None]:
    """Cut `rows` into episodes. No observation is paired with one across a reset, padding or dropped frames.

    Also returns, for each episode, the share of its attempt's rows that the file flags as a success.
    """
    steps = _marked(rows)
    _drop_padding(steps)
    for name in steps.per_episode & steps.flags().keys():
        setattr(steps, name, steps.flags()[name] & steps.last)
    if steps.vectorized:
        _follow_autoresets(steps)
    _cut_at_breaks(steps)
    episodes = _episodes(steps)
    if steps.success is None:
        return episodes, None
    attempt = np.cumsum(_firsts(steps.last) & ~steps.resumes) - 1
    return episodes, (np.bincount(attempt, steps.success) / np.bincount(attempt))[attempt[steps.last]]


def _firsts(last: np.ndarray) -> np.ndarray:
    return np.r_[True, last[:-1]]


def _marked(rows: Rows) -> _Steps:
    """The episodes that the file marks, with final observations moved from `obs` to `next_obs`."""
    if not (count := len(rows.action)):
        raise NoDemos("There are no steps in the demonstrations.")
    for name, values in rows.columns().items():
        if len(values) != (needed := len(rows.obs) if name in ("obs", "state", "frame") else count):
            raise InputError(f"There are {len(values)} rows of {name}, but {needed} are needed.")
    extra = len(rows.obs) - count
    if rows.episode is not None and rows.lengths is None and not extra:
        _regroup(rows, rows.episode)
    last, is_paired = _marked_ends(rows), rows.next_obs is not None and not extra
    steps = _Steps(**vars(rows), last=last, resumes=last & False, has_next=last | True, is_paired=is_paired)
    if not extra:
        steps.has_next &= is_paired
        steps.state = None if is_paired else rows.state
        if is_paired and rows.frame is not None and rows.next_frame is None:
            steps.next_frame = np.full(count, -1)
        return steps
    has_final = np.ones(last.sum(), bool) if rows.has_final is None else rows.has_final
    if extra != has_final.sum():
        raise InputError(
            f"{count} actions in {last.sum()} episode(s) need {count} or {count + last.sum()} observations, "
            f"but there are {len(rows.obs)}."
        )
    steps.has_next = has_final[np.cumsum(_firsts(last)) - 1]
    at = np.arange(count) + np.r_[0, np.cumsum(last & steps.has_next)[:-1]]
    steps.obs, steps.next_obs = rows.obs[at], rows.obs[at + steps.has_next]
    if rows.state is not None:
        steps.state, steps.next_state = rows.state[at], rows.state[at + steps.has_next]
    if rows.frame is not None:
        steps.frame, steps.next_frame = rows.frame[at], rows.frame[at + steps.has_next]
    return steps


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


def _marked_ends(rows: Rows) -> np.ndarray:
    """[N] bool. Stored lengths come first, then episode ids, then flags."""
    last = np.arange(len(rows.action)) == len(rows.action) - 1
    if rows.lengths is not None:
        last[np.cumsum(rows.lengths) - 1] = True
        return last
    if rows.episode is not None:
        last[:-1] = rows.episode[1:] != rows.episode[:-1]
    else:
        for flag in rows.flags().values():
            last |= flag & ~np.r_[flag[1:], False] if _stays_true(flag, rows.obs) else flag
        if rows.first is not None:
            last[:-1] |= rows.first[1:]
    if (clock := rows.time if rows.step is None else rows.step) is not None:
        last[:-1] |= clock[1:] < clock[:-1]
    if not _has_marks(rows) and rows.step is None and rows.next_obs is None and last.sum() == 1:
        rows.notes.append("Nothing marks where episodes end, so a file is one episode. See --episode and --done.")
    return last


def _has_marks(rows: Rows) -> bool:
    marks = rows.lengths, rows.episode, rows.first, *rows.flags().values()
    return any(mark is not None for mark in marks) or len(rows.obs) != len(rows.action)


def _stays_true(flag: np.ndarray, obs: np.ndarray) -> bool:
    """Whether runs of a flag are the solved ends of episodes, and not episodes of one step each."""
    held, falls = flag[:-1] & flag[1:], flag[:-1] & ~flag[1:]
    if len(obs) != len(flag) or held.sum() <= falls.sum() or flag[:-1].all():
        return False
    jumps = _jumps(obs[:-1], obs[1:])
    reset = np.median(jumps[falls]) if falls.any() else np.inf
    return bool(np.median(jumps[held]) <= min(3 * np.median(jumps[~flag[:-1]]), reset / 2))


def _jumps(obs: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    """[N]: how far each step moves, with every column in units of its own mean move."""
    with np.errstate(invalid="ignore", over="ignore"):
        moves = np.nan_to_num(abs(next_obs - obs), posinf=0)
    return (moves / (moves.mean(axis=0) + 1e-12)).sum(axis=1) / max(obs.shape[1], 1)


def _drop_padding(steps: _Steps) -> None:
    mask = ~_padding(steps) if steps.mask is None else steps.mask
    if mask.all():
        return
    if not mask.any():
        raise NoDemos("The mask leaves no steps. Name another column with --mask, or use --mask none.")
    steps.notes.append(f"Left out {(~mask).sum():,} rows of padding. To keep them, use --mask none.")
    episode = np.cumsum(_firsts(steps.last))[mask]
    steps.keep(mask)
    steps.last = np.r_[np.diff(episode) > 0, True]
    steps.cut_after(np.diff(np.flatnonzero(mask)) > 1, "the mask leaves out rows", resumes=True)


def _padding(steps: _Steps) -> np.ndarray:
    """[N] bool, without a mask: the zeros, NaNs or copies of a flagged row that fill the end of a buffer."""
    obs = steps.obs if steps.is_paired or steps.next_obs is None else steps.next_obs
    if not obs.size:
        return np.zeros_like(steps.last)
    blank = np.ones_like(steps.last)
    for values in obs, steps.action, steps.reward:
        if values is not None:
            blank &= ((values == 0) | np.isnan(values)).reshape(len(blank), -1).all(axis=1)
    copied = np.r_[False, (steps.flagged & ~steps.last)[:-1]] & steps.flagged
    for values in obs, steps.action:
        copied[copied] = (values[copied] == values[np.flatnonzero(copied) - 1]).all(axis=1)
    ends, episode = np.flatnonzero(steps.last), np.cumsum(_firsts(steps.last)) - 1
    real = np.cumsum(~(blank | copied))
    trailing = (blank | copied) & (real == real[ends][episode])
    if np.ptp(np.diff(ends, prepend=-1)):  # episodes of different lengths were not padded, though the file may be
        trailing &= episode == episode[-1]
    is_a_state = (blank & ~trailing & ~_firsts(steps.last)).any() and not np.isnan(obs[trailing]).any()
    may_be_chance = obs.shape[1] < 3 and not (trailing[1:] & trailing[:-1]).any()
    return trailing & (not (is_a_state or may_be_chance or trailing.all()))


def _follow_autoresets(steps: _Steps) -> None:
    """Find where a vector environment reset: just after each flag, a row later (Gymnasium 1.0), or before it."""
    flagged, jumps = steps.flagged, np.r_[_jumps(steps.obs[:-1], steps.obs[1:]), 0]
    inner = np.flatnonzero(flagged & ~np.roll(flagged, -1) & ~steps.last)
    if len(inner):
        before, at, after = (np.median((jumps * ~steps.last)[inner + offset]) for offset in (-1, 0, 1))
        unpaid = steps.reward is None or not steps.reward[inner + 1].any()
        mostly_paid = steps.reward is not None and np.mean(steps.reward != 0) > 0.5
        if unpaid and (mostly_paid or after > 2 * max(before, at)):
            steps.closing = np.isin(np.arange(len(flagged)), inner + 1)
            steps.last |= steps.closing
            steps.notes.append("The row after each flag holds the final observation; its action was never taken.")
            return
        if before > 3 * max(at, after):
            vars(steps).update({name: np.roll(flag, -1) & ~steps.last for name, flag in steps.flags().items()})
            steps.notes.append("The flags are on the first row of each new episode, and were moved back by one.")
    if steps.next_obs is not None and (flagged := steps.flagged).any():
        jumps = _jumps(steps.obs, steps.next_obs)
        is_reset = np.r_[~_differ(steps.next_obs[:-1], steps.obs[1:]), False] & ~steps.last
        steps.has_next &= ~(flagged & (is_reset | (np.median(jumps[flagged]) > 5 * np.median(jumps))))


def _cut_at_breaks(steps: _Steps) -> None:
    """Cut wherever there is a further sign that a row does not follow from the one before."""
    if steps.vectorized or (steps.may_reset and not steps.is_paired):
        flagged = steps.flagged
        steps.cut_after((flagged[:-1] & ~flagged[1:]) & ~_closing(steps)[1:], "an episode goes on after a flag")
        if steps.first is not None:
            steps.cut_after(steps.first[1:], "a first step is flagged")
    longest: Any = np.inf if _has_marks(steps) else _LONGEST_STALL
    counts = steps.step is not None and steps.step.dtype.kind in "iu" and steps.lengths is None
    if counts and np.sum((strides := np.diff(np.asarray(steps.step, np.int64))) == 1) > len(strides) / 2:
        steps.cut_after(strides != 1, "the step count skips or repeats", (strides >= 0) & (strides < longest))
    if steps.is_paired and steps.next_obs is not None:
        steps.cut_after(_differ(steps.next_obs[:-1], steps.obs[1:]), "a next observation is not the next row's")
    elif steps.time is not None and len(usual := (waits := np.diff(steps.time))[~steps.last[:-1] & ~np.isnan(waits)]):
        period = np.median(usual)
        late = waits > max(1.6 * period, period + 6 * np.median(abs(usual - period)))  # beyond the clock's own jitter
        if period > 0:
            reason = "the time stamps show dropped frames (--time none ignores them)"
            steps.cut_after(late, reason, waits < longest * period)


def _differ(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """[N] bool: rows that differ by more than rounding. A NaN is for the check to report, not a reset."""
    if left.shape != right.shape:
        raise InputError(f"Next observations have {left.shape[1]} columns, but observations have {right.shape[1]}.")
    with np.errstate(invalid="ignore", over="ignore"):
        return (abs(left - right) > 1e-6 + 1e-5 * abs(right)).any(axis=1)


def _closing(steps: _Steps) -> np.ndarray:
    """[N] bool: rows of only a final observation. Logs leave the action of such a row empty.

    Without actions, an episode's last row is one unless it has a reward of its own.
    """
    if steps.closing is not None:
        return steps.closing
    if steps.action.size:
        return np.isnan(steps.action).all(axis=1) & ~steps.has_next
    after_flag = np.roll(steps.flagged & ~steps.last, 1) & ~steps.flagged
    return steps.last & ~steps.has_next & (True if steps.reward is None else np.isnan(steps.reward) | after_flag)


def _episodes(steps: _Steps) -> Episodes:
    closing = _closing(steps) & steps.last
    if steps.closing is None and 2 * closing.sum() <= steps.last.sum():
        closing &= False  # these actions were lost, which is for the check to report
    if (alone := closing & _firsts(steps.last)).any():
        steps.notes.append(f"Skipped {alone.sum()} episode(s) with an observation but no step.")
        steps.keep(~alone)
        closing = closing[~alone]
    if not len(ends := np.flatnonzero(steps.last)):
        raise NoDemos("There are no steps in the demonstrations.")
    appended = np.flatnonzero(steps.last & steps.has_next & ~closing)

    def with_finals(values: np.ndarray, following: np.ndarray | None) -> np.ndarray:
        return values if following is None else np.insert(values, appended + 1, following[appended], axis=0)

    resumed = steps.resumes[_firsts(steps.last)]
    return Episodes(
        obs=with_finals(steps.obs, steps.next_obs),
        action=steps.action[~closing],
        reward=None if steps.reward is None else steps.reward[~closing],
        state=None if steps.state is None else with_finals(steps.state, steps.next_state),
        frame_ids=None if steps.frame is None else with_finals(steps.frame, steps.next_frame),
        steps=np.diff(ends, prepend=-1) - closing[ends],
        has_final=(closing | steps.has_next)[ends],
        ending=_endings(steps, ends, ends - closing[ends]),
        resumed=resumed if resumed.any() else None,
    )


def _endings(steps: _Steps, ends: np.ndarray, last_steps: np.ndarray) -> np.ndarray:
    """What each episode's flag means. One that the episode outlives means success, as in ManiSkill and robomimic."""
    if steps.terminated is not None:
        flag, meaning = steps.terminated, TERMINATED
    elif steps.done is not None and steps.truncated is not None:
        flag, meaning = steps.done & ~steps.truncated, TERMINATED
    elif steps.done is not None and not _marks_goals(steps, np.flatnonzero(steps.done & steps.last)):
        flag, meaning = steps.done, UNKNOWN
    else:
        return np.full(len(ends), NOT_TERMINATED)
    so_far = np.r_[0, np.cumsum(flag)]
    outlived = so_far[last_steps] > so_far[np.r_[0, ends[:-1] + 1]]
    ended = (flag[ends] | flag[last_steps]) & ~outlived
    return np.where(ended & (ended.sum() >= outlived.sum()), meaning, NOT_TERMINATED)


def _marks_goals(steps: _Steps, ends: np.ndarray) -> bool:
    """Whether every flagged row is followed by its own observation: one unbroken walk, as in D4RL's mazes."""
    inner, obs = ends[(ends < len(steps.last) - 1) & ~_firsts(steps.last)[ends]], steps.obs
    return len(inner) > 1 and bool((obs[inner] == obs[inner + 1]).all() and (obs[inner] != obs[inner - 1]).any())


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
