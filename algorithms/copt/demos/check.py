"""Checks demonstrations against an environment, and fits them to it for training."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from copt.demos import experts
from copt.demos.dataset import TERMINATED, Demos
from copt.demos.diagnose import Diagnosis, alphabetical_order, denormalize
from copt.demos.endings import judge_by_length, judge_by_replay, with_endings
from copt.demos.marks import is_checked, mark_checked
from copt.demos.matching import Match, Mismatch, match_parts, packed
from copt.demos.options import ReadOptions, order_text
from copt.demos.readers import read_demos
from copt.demos.replay import Replay
from copt.envs import EnvSpec, make_env
from copt.envs.flat import FlatEnv
from copt.envs.quiet import quietly
from copt.errors import InputError, unknown

TOLERABLE = ("non_finite", "action_bounds", "dynamics")
DEFAULT_OPTIONS = ReadOptions()


@dataclass(frozen=True)
class Problem:
    kind: str
    """shape, non_finite, action_bounds, column_order, action_offset, action_repeat or dynamics."""
    message: str


@dataclass
class Report:
    demos: Demos
    """If `ok`, ready to train on: actions within bounds and in the environment's form, and every ending settled."""
    problems: list[Problem] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    replay_error: float | None = None
    """The median one-step miss as a share of the step; None if replay was not possible."""

    @property
    def ok(self) -> bool:
        return not self.problems


def prepare_demos(
    source: str | Path | Sequence[str | Path] | None,
    spec: EnvSpec,
    options: ReadOptions = DEFAULT_OPTIONS,
    count: int | None = None,
) -> tuple[Demos, list[str]]:
    """All episodes of `source` (None: the bundled expert's), at least `count`, ready to train on; and notices."""
    if source is None:
        return experts.bundled_demos(spec, count), []
    # A file may be older than the environment's code, so it is checked whatever it has passed before.
    demos, notices = fit_demos(read_demos(source, options).marked_checked(None), spec, options)
    if count is not None:
        demos.split(count)  # refuses a count that is too large
    return demos, notices


def fit_demos(demos: Demos, spec: EnvSpec, options: ReadOptions = DEFAULT_OPTIONS) -> tuple[Demos, list[str]]:
    """Like `check_demos`, but any problem raises `InputError`. What it returns passes again unchanged."""
    if options == DEFAULT_OPTIONS and is_checked(demos, spec):
        return demos, []
    report = check_demos(demos, spec, options)
    if not report.ok:
        listed = "".join(f"\n  {problem.kind}: {problem.message}" for problem in report.problems)
        raise InputError(f"The demonstrations do not fit {spec.id}.{listed}")
    return report.demos, report.notices


def settle_endings(demos: Demos, spec: EnvSpec) -> Demos:
    """The same steps, with each ending decided by the environment's time limit and, where possible, its simulator."""
    with closing(make_env(spec)) as env, quietly():
        check = _Check(demos, env, DEFAULT_OPTIONS)
        return with_endings(demos, check.terminated, {})


def check_demos(demos: Demos, spec: EnvSpec | str, options: ReadOptions = DEFAULT_OPTIONS) -> Report:
    """`options` are those that the demonstrations were read with."""
    for kind in options.tolerate or ():
        if kind not in TOLERABLE:
            raise unknown("problem to tolerate", kind, TOLERABLE)
    if options.action_units not in (None, "env", "normalized"):
        raise unknown("action_units", str(options.action_units), ("env", "normalized"))
    with closing(make_env(spec)) as env, quietly():
        report = _Check(demos, env, options).report
    if report.ok:
        report.demos = mark_checked(report.demos, env.env_spec)
    return report


def _option(name: str, value: object) -> str:
    return f"`{name}: {value}` under `demos` (--{name.replace('_', '-')}={value})"


class _Check:
    """Runs the checks in order, fitting `report.demos` to the environment on the way."""

    def __init__(self, demos: Demos, env: FlatEnv, options: ReadOptions) -> None:
        self.env, self.spec, self.options = env, env.env_spec, options
        self.report = Report(demos, notices=list(demos.notes))
        self.terminated = judge_by_length(demos, env)
        self.finals: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self.outside = 0.0
        for stage in self._shapes, self._finite, self._actions, self._replay, self._endings, self._remarks:
            stage()
            if not self.report.ok:
                break

    def _problem(self, kind: str, message: str) -> None:
        if kind in (self.options.tolerate or ()):
            self._notice(f"Tolerating {kind}: {message.split('. ')[0]}.")
        else:
            self.report.problems.append(Problem(kind, message))

    def _notice(self, message: str) -> None:
        self.report.notices.append(message)

    def _change(self, **arrays: Any) -> None:
        self.report.demos = replace(self.report.demos, episodes=replace(self.report.demos.episodes, **arrays))

    def _shapes(self) -> None:
        demos, spaces = self.report.demos, self.env.spaces
        try:
            match = self._match()
            self._change(obs=packed(demos.episodes.obs, match.columns, spaces.parts))
        except Mismatch as mismatch:
            several = len(spaces.parts) > 1
            self._problem(
                "shape",
                f"{mismatch} Check that {self.spec.id} is the right environment, or list the file's columns in its "
                f"order with {_option('obs', 'NAMES')}{', or choose its parts with `env.obs_keys`' * several}.",
            )
        else:
            self.report.demos = replace(self.report.demos, parts=spaces.parts)
            if match.unused:
                self._notice(f"These parts of the file are not observed, and were left out: {', '.join(match.unused)}.")
        if demos.action_dim != (width := 1 if spaces.discrete else spaces.action_dim):
            self._problem(
                "shape",
                f"Actions have {demos.action_dim} columns, but {self.spec.id} has {width}. Check that this is the "
                f"right environment, or choose the file's columns with {_option('action', 'NAMES')}.",
            )
        if not demos.num_transitions:
            self._problem(
                "shape",
                "No step has a next observation. Say where it is with "
                f"{_option('next_obs', 'NAMES')}, or how rows form episodes with {_option('episode', 'NAME')}.",
            )

    def _match(self) -> Match:
        """Without names, a file may hold either the parts that `obs_keys` chooses or the whole observation."""
        demos, wanted = self.report.demos, self.env.spaces.parts
        match = partial(match_parts, demos.parts, demos.obs_dim, ordered=self.options.obs is not None)
        try:
            return match(wanted)
        except Mismatch:
            if self.spec.obs_keys:
                with suppress(InputError, Mismatch), closing(make_env(replace(self.spec, obs_keys=None))) as whole:
                    columns = dict(zip(whole.spaces.parts, match(whole.spaces.parts).columns, strict=True))
                    return Match([columns[part] for part in wanted], by_name=False)
            raise

    def _finite(self) -> None:
        episodes = self.report.demos.episodes
        spoilt = np.zeros(len(episodes), bool)
        for name, values, edges in (
            ("observation", episodes.obs, episodes.obs_edges),
            ("action", episodes.action, episodes.step_edges),
        ):
            if (finite := np.isfinite(values)).all():
                continue
            rows, columns = np.nonzero(~finite)
            where = np.searchsorted(edges, rows, side="right") - 1
            spoilt[where] = True
            self._problem(
                "non_finite",
                f"{len(rows):,} {name} values are NaN or infinite, the first in episode {where[0]}, step "
                f"{rows[0] - edges[where[0]]}, column {columns[0]} (counting from 0). Correct the file, or leave "
                f"those episodes out with {_option('tolerate', 'non_finite')}.",
            )
        if spoilt.any() and self.report.ok:
            if spoilt.all():
                self.report.problems.append(Problem("non_finite", "No episode is free of them. Correct the file."))
                return
            self.report.demos = replace(self.report.demos, episodes=episodes.take(np.flatnonzero(~spoilt)))
            self.terminated = self.terminated[~spoilt]
            self._notice(f"Left out {spoilt.sum():,} of {len(spoilt):,} episodes.")
        if (state := self.report.demos.episodes.state) is not None and not np.isfinite(state).all():
            self._change(state=None)
            self._notice("The stored simulator states are not all finite, and were set aside.")

    def _actions(self) -> None:
        action, spaces = self.report.demos.episodes.action, self.env.spaces
        if spaces.discrete:
            if (valid := np.isin(action, np.arange(spaces.choices))).all():
                return self._change(action=action.astype(np.int64))
            message = (
                f"{self.spec.id} takes the actions 0 to {spaces.choices - 1}, but the file has {action[~valid][0]:g}. "
                f"Renumber them, or choose another column with {_option('action', 'NAME')}."
            )
            return self.report.problems.append(Problem("action_bounds", message))
        action = action.astype(np.float32, copy=False).reshape(len(action), -1)
        if self.options.action_units == "normalized":
            action = denormalize(action, spaces)
        clipped = action.clip(*np.array([spaces.low, spaces.high], np.float32))
        self._change(action=clipped)
        self.outside = float(np.mean(np.abs(action - clipped) > 1e-6 * np.subtract(spaces.high, spaces.low)))
        self.outside_text = (
            f"{self.outside:.1%} of action values, which run from {action.min():.4g} to {action.max():.4g}, lie "
            f"outside the environment's bounds of {min(spaces.low):.4g} to {max(spaces.high):.4g}"
        )

    def _replay(self) -> None:
        demos = self.report.demos
        replay = Replay(self.spec, demos.episodes)
        with closing(replay.env):
            if demos.episodes.state is not None and not replay.uses_stored_states:
                self._change(state=None)
                self._notice(f"The stored simulator states cannot be used in {self.spec.id}, and were set aside.")
            if replay.obstacle:
                return self._without_replay(replay.obstacle)
            diagnosis = Diagnosis(replay, self.spec.action_repeat)
            self.report.replay_error = diagnosis.stated_error
            if not diagnosis.explained:
                return self._unexplained(diagnosis)
            self.report.problems += self._misreadings(diagnosis)
            if not self.report.ok:
                return
            if self.env.spaces.terminates:
                self.terminated, self.finals = judge_by_replay(self.terminated, replay, diagnosis)
            if not diagnosis.rewards_agree():
                self._notice(
                    f"The stored rewards are not those of {self.spec.id}: are these demonstrations of another task? "
                    "Imitation ignores them, but scores are relative to their return."
                )

    def _without_replay(self, obstacle: str) -> None:
        self._notice(f"Replay was not possible: {obstacle}. Column order, action timing and physics are unchecked.")
        if (repeat := self.report.demos.action_repeat) not in (None, self.spec.action_repeat):
            self.report.problems.append(self._repeat_problem(repeat))
        if self.outside > 0.5:
            self._bounds_problem()

    def _unexplained(self, diagnosis: Diagnosis) -> None:
        if self.outside > 0.01:
            self._bounds_problem()
        self._problem(
            "dynamics",
            f"Stepping {self.spec.id} from the recorded states misses the next observation by "
            f"{diagnosis.stated_error:.0%} of a step (median of {diagnosis.rows}). No column order, action offset or "
            "action repeat explains it, so the data has other physics, noise or missing rows. Name the environment "
            f"and `env.kwargs` (--env-kwargs) that recorded it, or go on with {_option('tolerate', 'dynamics')}.",
        )

    def _misreadings(self, diagnosis: Diagnosis) -> Iterator[Problem]:
        reading, options, widths = diagnosis.reading, self.options, self.env.obs_widths
        if reading.order:
            found = "The observation's columns are in another order than the environment's"
            if reading.order == alphabetical_order(widths):
                found = f"The observation's parts are in alphabetical order, but {self.spec.id} has {', '.join(widths)}"
            order = np.take(options.column_order, reading.order) if options.column_order else reading.order
            yield Problem("column_order", f"{found}. Set {_option('column_order', order_text(list(order)))}.")
        if reading.offset:
            found = "late, beside the observation that it led to" if reading.offset > 0 else "early"
            repair = _option("action_offset", options.action_offset + reading.offset)
            yield Problem("action_offset", f"Each action is stored one row {found}. Set {repair}.")
        if reading.repeat != self.spec.action_repeat:
            yield self._repeat_problem(reading.repeat)
        if reading.normalized:
            repair = _option("action_units", "normalized")
            yield Problem("action_bounds", f"Actions are scaled to [-1, 1], unlike the environment's. Set {repair}.")

    def _repeat_problem(self, repeat: int | None) -> Problem:
        return Problem(
            "action_repeat",
            f"The data was recorded at action repeat {repeat}, but the environment runs at {self.spec.action_repeat}. "
            f"Set `action_repeat: {repeat}` under `env` (--action-repeat={repeat}).",
        )

    def _bounds_problem(self) -> None:
        self._problem(
            "action_bounds",
            f"{self.outside_text}. Store actions in the environment's units; if these are in [-1, 1], set "
            f"{_option('action_units', 'normalized')}. To clip them, set {_option('tolerate', 'action_bounds')}.",
        )

    def _endings(self) -> None:
        episodes = self.report.demos.episodes
        if overruled := np.sum((episodes.ending == TERMINATED) & ~self.terminated):
            self._notice(f"{overruled:,} episodes are flagged as terminated but were only cut off.")
        if self.finals:
            self._notice(f"{len(self.finals):,} terminations lack a final observation; the simulator supplied it.")
        self.report.demos = with_endings(self.report.demos, self.terminated, self.finals)
        if lost := np.sum(self.terminated & ~self.report.demos.episodes.has_final):
            self._notice(f"{lost:,} terminations lack a final observation, so the learner will not see them.")

    def _remarks(self) -> None:
        episodes = self.report.demos.episodes
        if self.outside:
            self._notice(f"{self.outside_text}, and were clipped.")
        for name, values in ("observation", episodes.obs), ("action", episodes.action):
            if len(constant := np.flatnonzero(np.ptp(values, axis=0) == 0)):
                self._notice(f"These {name} columns are constant: {order_text(list(constant))} (counting from 0).")
        if episodes.steps.max() > self.env.limit:
            self._notice(
                f"Episodes last up to {episodes.steps.max():,} steps, but {self.spec.id} stops at {self.env.limit:,}, "
                "so returns are not comparable. Set `max_episode_steps` under `env` (--max-episode-steps) to match."
            )
