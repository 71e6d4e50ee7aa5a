"""Puts demonstrations into an environment's layout, units and bounds. Needs its spaces, but takes no step."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

import numpy as np

from copt.demos.conversions import Conversion, action_bounds
from copt.demos.cutting import terminations
from copt.demos.dataset import Demos, Episodes
from copt.demos.findings import Problem, Report, option
from copt.demos.matching import Match, Mismatch, could_hold, described, match_parts, packed
from copt.demos.options import ReadOptions
from copt.demos.recorded import narrowed
from copt.envs import make_env
from copt.envs.flat import FlatEnv
from copt.errors import InputError
from copt.spaces import Part, Spaces


class Fit:
    """`report` holds the fitted demonstrations, or the problems that stopped the work."""

    match: Match
    """For the parts of `env`, which is narrowed to those that were recorded."""
    unclipped: np.ndarray
    """[N, m]: the actions in the environment's units, before they were clipped."""
    outside = 0.0
    """The share of action values that were clipped, which `outside_text` puts into words."""
    outside_text = ""

    def __init__(self, demos: Demos, env: FlatEnv, options: ReadOptions, sources: Sequence[Part] = ()) -> None:
        """`sources` are the file's parts that hold the environment's images."""
        self.env, self.name, self.options, self.sources = env, env.env_spec.id, options, sources
        self.own_bounds = action_bounds(env.spaces)
        self.report = Report(demos, notices=[*demos.notes, *demos.doubts], tolerated=tuple(options.tolerate or ()))
        self.terminated = terminations(demos.episodes, env.limit, env.spaces.terminates)
        for stage in self._shapes, self._finite, self._actions:
            if self.report.ok:
                stage()

    @property
    def episodes(self) -> Episodes:
        """As fitted so far."""
        return self.report.demos.episodes

    def _shapes(self) -> None:
        demos, spaces = self.report.demos, self.env.spaces
        try:
            match = self._match()
            held = {part: at for part, at in zip(spaces.parts, match.columns, strict=True) if len(at)}
            if not held and not self.sources:
                raise Mismatch(f"The file holds none of {described(spaces.all_parts)}, which the environment observes.")
            self.env, self.match = narrowed(self.env, list(held)), match._replace(columns=list(held.values()))
            obs = packed(demos.episodes.obs, self.match.columns, list(held))
        except Mismatch as mismatch:
            several, self.conversion = len(spaces.parts) > 1, Conversion.of(self.options, spaces)
            self.report.problem(
                "shape",
                f"{mismatch} Check that {self.name} is the right environment, or list the file's columns in its "
                f"order with {option('obs', 'NAMES')} or {option('column_order', 'NUMBERS')}"
                f"{', or choose its parts with `env.obs_keys`' * several}.",
            )
        else:
            self.conversion = Conversion.of(self.options, self.env.spaces)
            self.report.change(obs=self.conversion.observations(obs))
            self.report.demos = replace(self.report.demos, parts=tuple(held))
            if unused := ", ".join(match.unused):
                self.report.notice(f"These parts of the file are not observed, and were left out: {unused}.")
            self.report.checked.append("names and shapes" if self.match.by_name else "shapes")
        width = len(self.conversion.low)
        unread = [
            part for part in demos.unread if part not in demos.parts or not self.report.ok or part.name in match.unused
        ]
        if not demos.has_actions and could_hold(unread, [width]):
            self.report.problem(
                "shape",
                f"No column has a usual name for actions, but the {width} of {self.name} could be among "
                f"{described(unread)}. Name them with {option('action', 'NAMES')}, or learn without actions with "
                f"{option('action', 'none')}.",
            )
        if demos.has_actions and demos.action_dim != width:
            self.report.problem(
                "shape",
                f"Actions have {demos.action_dim} columns, but {self.name} has {width}. Check that this is the "
                f"right environment, or choose the file's columns with {option('action', 'NAMES')}.",
            )
        if not demos.num_transitions:
            self.report.problem(
                "shape",
                "No step has a next observation. Say where it is with "
                f"{option('next_obs', 'NAMES')}, or how rows form episodes with {option('episode', 'NAME')}.",
            )

    def _match(self) -> Match:
        """Without names, a file may hold either the parts that `obs_keys` chooses or the whole observation."""
        demos, spec, wanted = self.report.demos, self.env.env_spec, self.env.spaces.parts
        ordered = demos.ordered or self.options.obs is not None
        match = partial(match_parts, demos.parts, demos.obs_dim, ordered=ordered, filmed=bool(self.sources))
        try:
            return match(wanted)
        except Mismatch:
            with suppress(Mismatch):
                named = match_parts(demos.former_parts, sum(part.width for part in demos.former_parts), wanted)
                held = [part for part, at in zip(wanted, named.columns, strict=True) if len(at)]
                columns = dict(zip(held, match(held).columns, strict=True))
                return Match([columns.get(part, np.arange(0)) for part in wanted], by_name=False)
            if spec.obs_keys:
                with suppress(InputError, Mismatch), closing(make_env(replace(spec, obs_keys=None))) as whole:
                    columns = dict(zip(whole.spaces.parts, match(whole.spaces.parts).columns, strict=True))
                    return Match([columns[part] for part in wanted], by_name=False)
            raise

    def _finite(self) -> None:
        episodes = self.episodes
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
            self.report.problem(
                "non_finite",
                f"{len(rows):,} {name} values are NaN or infinite, the first in episode {where[0]}, step "
                f"{rows[0] - edges[where[0]]}, column {columns[0]} (counting from 0). Correct the file, or leave "
                f"those episodes out with {option('tolerate', 'non_finite')}.",
            )
        if spoilt.any() and self.report.ok:
            if spoilt.all():
                self.report.problems.append(Problem("non_finite", "No episode is free of them. Correct the file."))
                return
            self.report.demos = replace(self.report.demos, episodes=episodes.take(np.flatnonzero(~spoilt)))
            self.terminated = self.terminated[~spoilt]
            self.report.notice(f"Left out {spoilt.sum():,} of {len(spoilt):,} episodes.")
        if (state := self.episodes.state) is not None and not np.isfinite(state).all():
            self.report.change(state=None)
            self.report.notice("The stored simulator states are not all finite, and were set aside.")

    def _actions(self) -> None:
        if not self.report.demos.has_actions:
            self.unclipped = self.episodes.action
            return
        action = self.unclipped = self.conversion.actions(self.episodes.action)
        self.env.bound(action)
        low, high = action_bounds(self.env.spaces)
        if self.env.spaces.discrete:
            if (valid := (np.abs(action - action.round()) < 1e-4) & (action > -0.5) & (action < high + 0.5)).all():
                return self.report.change(action=action.round().astype(np.int64))
            row, column = np.argwhere(~valid)[0]
            message = (
                f"{self.name} takes the actions 0 to {high[column]:g}, but the file has {action[row, column]:g}. "
                f"Renumber them with {option('action_range', f'{column}=FIRST..LAST')}, or choose another column with "
                f"{option('action', 'NAME')}."
            )
            return self.report.problems.append(Problem("action_bounds", message))
        clipped = action.clip(low, high)
        self.report.change(action=clipped)
        self.outside = float(np.mean(np.abs(action - clipped) > 1e-6 * (high - low)))
        self.outside_text = (
            f"{self.outside:.1%} of action values, which run from {action.min():.4g} to {action.max():.4g}, lie "
            f"outside the environment's bounds of {low.min():.4g} to {high.max():.4g}"
        )

    def probed_spaces(self) -> Spaces:
        """Bounds that were taken from the file would hide a wrong sign, so the probe tries both."""
        if (spaces := self.env.spaces).discrete:
            return spaces
        size = np.nan_to_num(np.abs(action_bounds(spaces)).max(0), posinf=1)
        low, high = np.where(np.isfinite(self.own_bounds), self.own_bounds, [-size, size]).tolist()
        return replace(spaces, low=tuple(low), high=tuple(high))
