"""Checks demonstrations against an environment, and fits them to it for training."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from copt.demos import experts
from copt.demos.cutting import with_endings
from copt.demos.dataset import TERMINATED, Demos, Episodes
from copt.demos.diagnose import Diagnosis, alphabetical_order
from copt.demos.findings import Problem, Report, named, option
from copt.demos.fitting import Fit
from copt.demos.frames import as_vectors, changes, frame_repairs, load_frames, match_images
from copt.demos.marks import is_checked, mark_checked
from copt.demos.matching import Mismatch
from copt.demos.options import ReadOptions, order_text
from copt.demos.probing.comparison import Reference
from copt.demos.probing.probe import run_probe
from copt.demos.probing.verdict import Verdict
from copt.demos.readers import read_demos
from copt.demos.recorded import completed, rendered, without_camera
from copt.demos.replay import Replay
from copt.demos.views import Views
from copt.envs import EnvSpec, make_env
from copt.envs.flat import FlatEnv
from copt.envs.quiet import quietly
from copt.envs.states import can_set_state, get_state
from copt.errors import InputError, unknown
from copt.spaces import Part

__all__ = ["Problem", "Report", "check_demos", "fit_demos", "prepare_demos", "settle_endings"]

TOLERABLE = (
    *("non_finite", "action_bounds", "dynamics", "range", "frames"),
    *("column_order", "action_offset", "action_order", "action_range"),
)
DEFAULT_OPTIONS = ReadOptions()


def prepare_demos(
    source: str | Path | Sequence[str | Path] | None,
    spec: EnvSpec,
    options: ReadOptions = DEFAULT_OPTIONS,
    count: int | None = None,
) -> tuple[Demos, list[str]]:
    """All episodes of `source` (None: the bundled expert's), at least `count`, ready to train on; and notices."""
    if source is None:
        demos = experts.bundled_demos(spec, count)
        return mark_checked(demos.without_actions(), spec) if options.ignores_actions else demos, []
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
    unchecked = [f"Not checked: {'; '.join(report.unchecked)}."] if report.unchecked else []
    return report.demos, report.notices + unchecked


def settle_endings(demos: Demos, spec: EnvSpec, options: ReadOptions = DEFAULT_OPTIONS) -> Demos:
    """The same steps, with each ending decided by the environment's time limit and, where possible, its simulator."""
    with closing(make_env(spec)) as env, quietly():
        check = _Check(demos.as_recorded(), env, replace(options, tolerate=None), demos.images, probing=False)
        return with_endings(demos, check.terminated, {})


def check_demos(
    demos: Demos, spec: EnvSpec | str, options: ReadOptions = DEFAULT_OPTIONS, *, replay: bool = True
) -> Report:
    """Compare demonstrations with an environment.

    Args:
        demos: As `read_demos` returned them.
        spec: The environment.
        options: Those that the demonstrations were read with.
        replay: False checks with `reset` and `step` alone, as if the simulator's state could not be set.
    """
    for kind in options.tolerate or ():
        if kind not in TOLERABLE:
            raise unknown("problem to tolerate", kind, TOLERABLE)
    demos = (demos.without_actions() if options.ignores_actions else demos).as_recorded()
    if not demos.has_actions:
        options.refuse_action_repairs()
    with ExitStack() as stack, quietly():
        env = judged = stack.enter_context(closing(make_env(spec)))
        demos, repairs = as_vectors(demos, env.spaces.parts), frame_repairs(options, env.spaces.images)
        try:
            sources = match_images(demos, env.spaces.images, options)
        except Mismatch as mismatch:
            return Report(demos, [Problem("shape", str(mismatch))], list(demos.notes))
        if options.image_repairs and not sources:
            raise InputError("`image_repairs` repairs frames, but no frames are read. Remove it.")
        if sources:
            demos = load_frames(demos, sources, env.spaces.images, repairs)
        if env.env_spec.renders and demos.obs_dim:  # a dm_control task's state says more than its frames
            plain = stack.enter_context(closing(make_env(without_camera(env.env_spec))))
            judged = plain if not sources or Fit(demos, plain, options, sources).report.ok else env
        report = _Check(demos, judged, options, sources, replay=replay).report
        if report.ok:
            _complete(report, env, sources, repairs)
    if report.ok:
        report.demos = mark_checked(report.demos, replace(env.env_spec, action_bounds=judged.env_spec.action_bounds))
    return report


def _complete(report: Report, env: FlatEnv, sources: list[Part], repairs: list[list[str]]) -> None:
    """Lay the demonstrations out as the whole observation, and compare their frames with the simulator's."""
    spaces, name = env.spaces, env.env_spec.id
    if not sources and env.env_spec.renders and report.demos.episodes.state is not None:
        report.demos = rendered(report.demos, env)
        report.notice("The frames were rendered from the stored simulator states.")
    report.demos = completed(report.demos, spaces)
    if len(missing := report.demos.missing) == len(spaces.all_parts):
        return report.problem("shape", f"{name} is observed through its camera, but the file has no frames or states.")
    if missing:
        report.notice(
            f"The recordings lack these parts of the observation: {', '.join(missing)}. Training compares the learner "
            "with the recordings in the other parts."
            + " Frames are used only if the file has every camera's."
            * (not sources and len(spaces.images) > 1)
        )
        report.unchecked.append(f"{', '.join(missing)}, which the file lacks")
    if sources:
        report.notices += filter(None, map(changes, sources, spaces.images))
        (views := Views(report, env)).judge(sources, repairs)
        try:
            report.picture = str(views.draw())
            report.notice(f"Recorded frames are shown above the simulator's in {report.picture}")
        except OSError as error:
            report.notice(f"The picture of the frames could not be saved: {error}.")


class _Check:
    """Fits the demonstrations to the environment, then compares them with its simulator until a problem is found."""

    def __init__(
        self,
        demos: Demos,
        env: FlatEnv,
        options: ReadOptions,
        sources: Sequence[Part] = (),
        *,
        replay: bool = True,
        probing: bool = True,
    ) -> None:
        self.fit = Fit(demos, env, options, sources)
        self.env, self.name, self.options = self.fit.env, env.env_spec.id, options
        self.report, self.terminated = self.fit.report, self.fit.terminated
        self.finals: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self.obstacle = None if replay else "it was switched off"
        self.diagnosis: Diagnosis | None = None
        self.rewards_differ = False
        for stage in [self._replay, self._probe, self._endings, self._remarks] if probing else [self._replay]:
            if self.report.ok:
                stage()

    @property
    def episodes(self) -> Episodes:
        return self.report.demos.episodes

    def _replay(self) -> None:
        if self.obstacle:
            return
        if not self.report.demos.has_actions or not self.env.spaces.obs_dim:
            self.obstacle = f"the recordings have {'only images' if self.report.demos.has_actions else 'no actions'}"
            if (state := self.episodes.state) is not None:
                self._keep_states(can_set_state(self.env) and state.shape[1] == len(get_state(self.env)))
            return
        replay = Replay(self.env.env_spec, self.episodes, self.env.spaces.parts)
        with closing(replay.env):
            self._keep_states(replay.uses_stored_states)
            if replay.obstacle:
                self.obstacle = replay.obstacle
                return
            diagnosis = self.diagnosis = Diagnosis(replay, self.env.env_spec.action_repeat)
            self.report.replay_error = diagnosis.stated_error
            if not diagnosis.explained:
                return
            if misreadings := list(self._misreadings(diagnosis)):
                return self.report.add(*misreadings)
            if self.env.spaces.terminates:
                self.terminated, self.finals = diagnosis.endings(self.terminated)
                self.finals = {} if self.fit.sources else self.finals  # these observations would have no frames
            self.rewards_differ = not diagnosis.rewards_agree()

    def _keep_states(self, usable: bool) -> None:
        if self.episodes.state is not None and not usable:
            self.report.change(state=None)
            self.report.notice(f"The stored simulator states cannot be used in {self.name}, and were set aside.")

    def _probe(self) -> None:
        """Compare with the simulator's own episodes: their starts and ranges always, their motion unless replay did."""
        replayed = self.diagnosis is not None and self.diagnosis.explained
        if self.obstacle:
            self.report.notice(f"Replay was not possible: {self.obstacle}.")
            if (repeat := self.report.demos.action_repeat) not in (None, self.env.env_spec.action_repeat):
                return self.report.problems.append(self._repeat_problem(repeat))
        if not (spaces := self.fit.probed_spaces()).obs_dim:
            return self._without_replay(None)
        probe, verdict = run_probe(self.env, spaces, self.episodes), None
        if probe.failure:
            self.report.notice(
                f"{self.name} failed while it was tried with recorded and random actions: {probe.failure}"
            )
        if probe.episodes is not None:
            reference = Reference(probe, spaces, motion=not replayed, actions=self.report.demos.has_actions)
            verdict = Verdict(reference, replace(self.episodes, action=self.fit.unclipped), self.fit.conversion)
        if self.diagnosis is None:
            self._without_replay(verdict)
        elif replayed:
            error = f"median error {self.diagnosis.error:.1e} of a step"
            self.report.checked.append(f"column order, action timing and physics, by replay ({error})")
            if verdict:  # replay copies a goal or a setting from the file, whatever its value
                self.report.doubt(verdict.units() or verdict.foreign_values())
        else:
            self._unexplained(self.diagnosis, verdict)
        (self.report.checked if verdict else self.report.unchecked).append("starts and ranges")
        if self.report.ok:
            self.report.doubt(verdict.undemonstrated_starts() if verdict else None)
            self._rewards(verdict.reference if verdict else None)

    def _without_replay(self, verdict: Verdict | None) -> None:
        misreadings = list(verdict.misreadings(self._order_problem, self._offset_problem)) if verdict else []
        if self.fit.outside > 0.5 and not any(problem.kind == "action_range" for problem in misreadings):
            self._bounds_problem()
        if not (acted := self.report.demos.has_actions):
            self.report.unchecked.append("that the environment's actions can produce the recorded motion")
        elif not self.env.spaces.obs_dim:
            return self.report.unchecked.append("action timing and the actions' effects, which need more than images")
        elif verdict is None or verdict.actions is None:
            self.report.doubt("Column order, action timing and the actions' effects could not be checked.")
        elif not verdict.actions.timed and not verdict.actions.confirmed.any() and not misreadings:
            self.report.doubt(
                "The recorded actions could not be shown to move the observations as they do in the simulator."
            )
        self.report.add(*misreadings)
        if verdict is None:
            subjects = "column order, action timing and the actions' effects" if acted else "column order"
            return self.report.unchecked.extend([subjects] * bool(self.env.spaces.obs_dim))
        if foreign := verdict.foreign_values():
            self.report.problem(
                "range",
                f"{foreign} Correct their origin or unit, name the `env.kwargs` (--env-kwargs) that recorded them, or "
                f"go on with {option('tolerate', 'range')}.",
            )
        self.report.doubt(verdict.other_motion())
        if self.report.ok:
            self.report.notice(verdict.other_starts(fixed=False))
            self.report.doubt(verdict.other_starts(fixed=True))
            self.report.doubt(verdict.unused_action_range() if acted else None)
        for subject, seen in verdict.coverage():
            (self.report.checked if seen else self.report.unchecked).append(subject)
        self.report.unchecked.append("the exact physics")

    def _unexplained(self, diagnosis: Diagnosis, verdict: Verdict | None) -> None:
        """Replay failed under every reading that it tries. The probe may know another, which replay must confirm."""
        self.report.unchecked.append("column order and action timing, since replay failed")
        if verdict and (misreadings := list(verdict.misreadings(self._order_problem, self._offset_problem))):
            replay = Replay(self.env.env_spec, verdict.repaired(), self.env.spaces.parts)
            with closing(replay.env):
                if not replay.obstacle and Diagnosis(replay, self.env.env_spec.action_repeat).explained:
                    return self.report.add(*misreadings)
            if not verdict.other_motion():  # they explain much, though not everything
                self.report.add(*misreadings)
        if self.fit.outside > 0.01:
            self._bounds_problem()
        self.report.problem(
            "dynamics",
            f"Stepping {self.name} from the recorded states misses the next observation by "
            f"{diagnosis.stated_error:.0%} of a step (median of {diagnosis.rows}). No column order, unit, action "
            "offset or action repeat explains all of it, so the data has other physics, noise or missing rows. Name "
            "the environment and `env.kwargs` (--env-kwargs) that recorded it, or go on with "
            f"{option('tolerate', 'dynamics')}.",
        )

    def _rewards(self, reference: Reference | None) -> None:
        if (reward := self.episodes.reward) is None or self.report.demos.mean_return is None:
            return
        if self.diagnosis is None and reference is not None:
            self.rewards_differ = reference.rewards_differ(self.episodes)
        if not np.ptp(reward) and (self.rewards_differ or (reference and not reference.starts_with_reward(reward[0]))):
            self.report.change(reward=None)
            self.report.doubt(
                f"Every stored reward is {reward[0]:g}, unlike those of {self.name}. They were set aside, so there is "
                "no expert's return to score against."
            )
        elif self.rewards_differ:
            self.report.doubt(
                f"The stored rewards are not those of {self.name}: are these demonstrations of another task? "
                "Imitation ignores them, but scores are relative to their return."
            )

    def _misreadings(self, diagnosis: Diagnosis) -> Iterator[Problem]:
        reading = diagnosis.reading
        if reading.order:
            yield self._order_problem(np.array(reading.order))
        if reading.offset:
            yield self._offset_problem(reading.offset)
        if reading.repeat != self.env.env_spec.action_repeat:
            yield self._repeat_problem(reading.repeat)
        if reading.normalized:
            repair = option("action_units", "normalized")
            yield Problem("action_bounds", f"Actions are scaled to [-1, 1], unlike the environment's. Set {repair}.")

    def _order_problem(self, order: np.ndarray) -> Problem:
        """The environment's column j is in column order[j] of the episodes as they have been fitted so far."""
        spaces, widths, moved = self.env.spaces, self.env.obs_widths, np.flatnonzero(order != np.arange(len(order)))
        found = f"The file has {named(spaces, moved)} in another order than {self.name}"
        if len(moved) == 2:
            found = f"The file has {named(spaces, moved[:1])} and {named(spaces, moved[1:])} swapped"
        if tuple(order) == alphabetical_order(widths):
            found = f"The observation's parts are in alphabetical order, but {self.name} has {', '.join(widths)}"
        # A discrete part has fewer columns in the file than here, and keeps them.
        source = [
            np.r_[held, [-1] * (part.width - len(held))]
            for held, part in zip(self.fit.match.columns, spaces.parts, strict=True)
        ]
        columns = [int(column) for column in np.concatenate(source)[order] if column >= 0]
        if self.options.column_order:
            columns = np.take(self.options.column_order, columns).tolist()
        return Problem("column_order", f"{found}. Set {option('column_order', order_text(columns))}.")

    def _offset_problem(self, offset: int) -> Problem:
        found = "late, beside the observation that it led to" if offset > 0 else "early"
        repair = option("action_offset", self.options.action_offset + offset)
        return Problem("action_offset", f"Each action is stored one row {found}. Set {repair}.")

    def _repeat_problem(self, repeat: int | None) -> Problem:
        return Problem(
            "action_repeat",
            f"The data was recorded at action repeat {repeat}, but the environment runs at "
            f"{self.env.env_spec.action_repeat}. Set `action_repeat: {repeat}` under `env` (--action-repeat={repeat}).",
        )

    def _bounds_problem(self) -> None:
        self.report.problem(
            "action_bounds",
            f"{self.fit.outside_text}. Store actions in the environment's units; if these are in [-1, 1], set "
            f"{option('action_units', 'normalized')}. To clip them, set {option('tolerate', 'action_bounds')}.",
        )

    def _endings(self) -> None:
        if overruled := np.sum((self.episodes.ending == TERMINATED) & ~self.terminated):
            self.report.notice(f"{overruled:,} episodes are flagged as terminated but were only cut off.")
        if self.finals:
            self.report.notice(
                f"{len(self.finals):,} terminations lack a final observation; the simulator supplied it."
            )
        if not self.fit.sources:
            self.report.change(frames=None, frame_ids=None)
        self.report.demos = with_endings(self.report.demos, self.terminated, self.finals)
        if lost := np.sum(self.terminated & ~self.episodes.has_final):
            self.report.notice(f"{lost:,} terminations lack a final observation, so the learner will not see them.")

    def _remarks(self) -> None:
        episodes, limit = self.episodes, self.env.limit
        if self.fit.outside:
            self.report.notice(f"{self.fit.outside_text}, and were clipped.")
        for name, values in ("observation", episodes.obs), ("action", episodes.action):
            if len(constant := np.flatnonzero(np.ptp(values, axis=0) == 0)):
                self.report.notice(
                    f"These {name} columns are constant: {order_text(list(constant))} (counting from 0)."
                )
        lengths = np.add.reduceat(episodes.steps, np.flatnonzero(episodes.is_start))
        setting = "`max_episode_steps` under `env` (--max-episode-steps)"
        if lengths.max() > limit:
            self.report.notice(
                f"Episodes last up to {lengths.max():,} steps, but {self.name} stops at {limit:,}, so returns are not "
                f"comparable. Set {setting} to match."
            )
        elif np.median(lengths) < limit / 2 and self.terminated.sum() < len(lengths) / 2:
            self.report.notice(
                f"The recordings typically last {np.median(lengths):,.0f} steps, much shorter than the time limit of "
                f"{limit:,}. They do not show what to do afterwards, and returns are not comparable. If the task takes "
                f"no longer, lower {setting}."
            )
