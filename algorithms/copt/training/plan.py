"""Everything that one stack of runs needs, checked and resolved before any long work."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from copt.core.agent import Agent, Replica, Run, Weights
from copt.core.batch import Rows
from copt.core.kernels import can_compile
from copt.core.networks import Architecture
from copt.core.policy import Policy
from copt.core.steps import Networks
from copt.demos.dataset import Demos, spans
from copt.envs import EnvSpec
from copt.envs.flat import FlatEnv
from copt.envs.probes import SimulatorTraits, hints_at_success, shows_success, traits_of
from copt.envs.simulators import flat_envs
from copt.envs.states import can_observe, can_set_state
from copt.errors import InputError
from copt.methods.learned_reward import LearnedReward
from copt.methods.tasks import TaskTraits, decision, for_task
from copt.rollout.evaluation import Reference, compared_rows
from copt.rollout.sampler import ExpertStarts, RolloutSetup, TaskSignal
from copt.spaces import Spaces
from copt.training.budget import default_env_steps
from copt.training.stopping import StopCondition

__all__ = ["Plan", "Run"]

COMPILE_FROM_UPDATES = {"cpu": 20_000, "cuda": 100_000}
"""Runs with fewer updates end before compiling would pay for itself. On a GPU, 16 stacked runs cost about one."""

DemoSource = Demos | str | Path | Sequence[str | Path] | None


class SavedPolicy(NamedTuple):
    """A policy to start from, and its learned reward if it has one."""

    policy: Policy
    reward: LearnedReward | None

    @classmethod
    def load(cls, path: str | Path, method: str) -> "SavedPolicy":
        """`method` is the one being trained, whose code the reward may therefore use."""
        policy, folder = Policy.load(path), Path(path).parent if Path(path).is_file() else Path(path)
        return cls(policy, LearnedReward.load(folder, method) if (folder / "reward.json").exists() else None)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The runs of one stack with their environment, demonstrations and budget. Make one with `Plan.make`."""

    runs: Sequence[Run]
    spec: EnvSpec
    spaces: Spaces
    architecture: Architecture
    simulator: SimulatorTraits
    demos: Demos | None = field(repr=False)
    held_out: Demos | None = field(repr=False)
    init: SavedPolicy | None = field(repr=False)
    task_signal: TaskSignal
    env_steps: int
    eval_every: int
    eval_episodes: int
    envs_per_run: int
    stop: StopCondition | None
    compile: bool | None
    notices: tuple[str, ...]

    @classmethod
    def make(
        cls,
        runs: Sequence[Run],
        spec: EnvSpec,
        demos: DemoSource,
        *,
        env_steps: int | None = None,
        num_demos: int | None = None,
        eval_every: int | None = None,
        eval_episodes: int = 10,
        envs_per_run: int = 1,
        stop: Mapping[str, float] | None = None,
        init: str | Path | None = None,
        compile: bool | None = None,
        local_rollouts: bool = True,
    ) -> "Plan":
        """Check the inputs against each other, or raise `InputError`.

        Args:
            runs: Methods and seeds that can be trained as one model.
            spec: The environment.
            demos: Demonstrations, one path or several, or None for the bundled expert. They are checked first.
            env_steps: The budget of each run; by default 50,000, or 1,000 for each environment if that is more.
            num_demos: Train on the first so many episodes, and hold the rest out for diagnostics.
            eval_every: Steps between evaluations; by default a tenth of the budget, and at least 1,000.
            eval_episodes: Episodes in each evaluation.
            envs_per_run: The environments that each run steps.
            stop: `{"success_rate": x}` or `{"score": x}`: a run ends once fresh episodes confirm that it is that good.
            init: The folder of a saved policy to start from.
            compile: Whether to compile the updates; by default, where the run is long enough to gain.
            local_rollouts: Whether this process steps the environments, and so needs a vector environment's full size.
        """
        method = runs[0].method
        if len({run.method.stack_key() for run in runs}) > 1:
            raise InputError("The runs of one stack may differ only in seed and in scalar hyperparameters.")
        env_steps = default_env_steps(envs_per_run) if env_steps is None else env_steps
        if env_steps < 0 or min(eval_episodes, envs_per_run) < 1 or (eval_every is not None and eval_every < 1):
            raise InputError(
                "env_steps cannot be negative, and eval_every, eval_episodes and envs_per_run must be at least 1."
            )
        saved = None if init is None else SavedPolicy.load(init, method.name)
        wants_signal = any(getattr(run.method, "task_weight", 0) for run in runs)
        size = len(runs) * envs_per_run if local_rollouts else 1
        with flat_envs(spec, size=size, exact=local_rollouts)[0] as env:
            settable, observes, traits = can_set_state(env), can_observe(env), traits_of(env)
            has_success = bool(spec.success or wants_signal or "success_rate" in (stop or {})) and shows_success(env)
            hinted = bool(spec.success) or (method.task == "auto" and hints_at_success(env))
        all_demos, notices = _checked_demos(demos, spec, num_demos) if method.needs_demos else (None, [])
        used, held_out = all_demos.split(num_demos or len(all_demos.episodes)) if all_demos else (None, None)
        _settle_bounds(env, all_demos, saved)
        spaces = env.spaces
        if used:
            task = traits_of_task(used, spaces, hinted)
            runs = [Run(for_task(run.method, task, saved and saved.policy.architecture), run.seed) for run in runs]
            notices += decision(runs[0].method, task) if runs[0].method != method else []
        for run in runs:
            run.method.check(spaces, settable and used is not None and used.episodes.state is not None)
        missing, actionless = (used.missing, not used.has_actions) if used else ((), False)
        runs = [Run(run.method.for_spaces(spaces), run.seed) for run in runs]
        if saved:
            env.require(saved.policy.spaces, "policy to start from")
            architecture = runs[0].method.architecture_from(saved.policy.architecture, spaces)
        else:
            architecture = runs[0].method.architecture(spaces, rows_of(used) if used else None)
        architecture = replace(architecture, missing=missing, actionless=actionless)
        runs[0].method.check_recordings(architecture, observes)
        signal: TaskSignal = "success" if has_success else "reward"
        env_steps *= method.interacts
        return cls(
            runs=runs,
            # A saved policy then records its column order.
            spec=replace(env.env_spec, obs_keys=tuple(env.obs_widths) or None),
            spaces=spaces,
            architecture=architecture,
            simulator=traits,
            demos=used,
            held_out=held_out,
            init=saved,
            task_signal="reward" if not method.needs_demos else signal if wants_signal else None,
            env_steps=env_steps,
            eval_every=eval_every or max(1000, env_steps // 10),
            eval_episodes=eval_episodes,
            envs_per_run=envs_per_run,
            stop=StopCondition.make(stop, all_demos, env.limit, has_success) if stop else None,
            compile=compile,
            notices=(*notices, *_remarks(env, spec, traits, env_steps, envs_per_run)),
        )

    def agent(self, device: torch.device, nets: Networks | None = None, replica: Replica | None = None) -> Agent:
        """A new agent for these runs. `nets`, if given, come from the method's `build`."""
        work = max(1, len(self.runs) / 16) if device.type == "cuda" else len(self.runs)
        pays = work * self.env_steps * self.runs[0].method.updates_per_step >= COMPILE_FROM_UPDATES[device.type]
        if self.compile and not can_compile(device):
            raise InputError("Compiling needs a C++ compiler, and none was found. Install one or set compile to false.")
        automatic: Any = "auto" if pays and can_compile(device) else False
        agent = Agent(
            self.runs,
            self.spaces,
            rows_of(self.demos, self.task_signal) if self.demos else None,
            frames=frames_of(self.demos) if self.demos else None,
            env_steps=self.env_steps,
            device=device,
            compile=automatic if self.compile is None else self.compile,
            nets=nets,
            replica=replica,
            architecture=self.architecture,
        )
        if self.init:
            agent.adopt(*self.init)
        return agent

    def rollout_setup(self, scaling: Weights) -> RolloutSetup:
        """What a worker needs to step this stack's environments, given the agent's input scaling."""
        return RolloutSetup(
            spec=self.spec,
            architecture=self.architecture,
            scaling=scaling,
            task_signal=self.task_signal,
            starts=self._expert_starts(),
            shared_simulator=self.simulator.shared,
            isolate=len(self.runs) > 1,
        )

    def reference(self) -> Reference | None:
        """What evaluation compares a policy with."""
        if self.demos is None:
            return None
        lacking = self.architecture.columns_of(self.demos.missing)
        held = np.setdiff1d(np.arange(self.spaces.obs_dim), lacking)
        whole = Reference.of(rows_of(self.demos), None, held)
        held_out = _first_rows(self.held_out) if self.held_out else None
        return replace(whole, demos=_first_rows(self.demos), held_out=held_out)

    def _expert_starts(self) -> ExpertStarts | None:
        if self.demos is None or not any(run.method.expert_resets for run in self.runs):
            return None
        episodes = self.demos.episodes
        assert episodes.state is not None
        rows = spans(episodes.obs_edges[:-1], episodes.steps)
        obs = None if self.demos.missing or self.spaces.images else episodes.obs[rows]  # else the simulator observes
        return ExpertStarts(episodes.state[rows], obs, spans(0 * episodes.steps, episodes.steps))


def rows_of(demos: Demos, signal: TaskSignal = None) -> Rows:
    """The demonstrations without their rewards, which no imitator may see unless `task_weight` asks for a `signal`.

    Each demonstration then counts as succeeding at its last step.
    """
    obs, action, next_obs, terminated, last = demos.transitions()
    reward, episodes = (last & (signal == "success")).astype(np.float32), demos.episodes
    if signal == "reward" and episodes.reward is not None:
        reward = episodes.reward[spans(episodes.step_edges[:-1], episodes.steps + episodes.has_final - 1)]
    return Rows(obs, action, next_obs, reward, terminated, last, np.zeros(len(obs), np.int64))


def frames_of(demos: Demos) -> np.ndarray | None:
    """The images of each observation that is part of a transition. They are not copied if all are."""
    episodes = demos.episodes
    sizes = episodes.steps + episodes.has_final
    return episodes.frames if episodes.frames is None or sizes.min() > 1 else episodes.frames[(sizes > 1).repeat(sizes)]


def traits_of_task(demos: Demos, spaces: Spaces, reports_success: bool) -> TaskTraits:
    """What the defaults depend on, for demonstrations that have been fitted to these spaces."""
    return TaskTraits.of(rows_of(demos), spaces, reports_success, frames=frames_of(demos), missing=demos.missing)


def _first_rows(demos: Demos) -> Rows:
    """As many rows as the diagnostics read, with their images."""
    rows, frames = rows_of(demos), frames_of(demos)
    rows = rows.take(np.arange(min(len(rows.obs), compared_rows(0 if frames is None else frames.shape[1]))))
    places = np.arange(len(rows.obs)) + rows.last.cumsum() - rows.last
    return rows if frames is None else rows._replace(frames=frames[places], next_frames=frames[places + 1])


def _checked_demos(demos: DemoSource, spec: EnvSpec, count: int | None) -> tuple[Demos, list[str]]:
    from copt.demos.check import fit_demos, prepare_demos  # runners need a plan, but none of the readers

    return fit_demos(demos, spec) if isinstance(demos, Demos) else prepare_demos(demos, spec, count=count)


def _settle_bounds(env: FlatEnv, demos: Demos | None, saved: SavedPolicy | None) -> None:
    """Give an unbounded box the bounds of the policy to start from, or else of the demonstrations."""
    if env.unbounded and saved and len(saved.policy.spaces.low) == len(env.spaces.low):
        env.set_bounds(saved.policy.spaces.low, saved.policy.spaces.high)
    if demos and demos.has_actions:
        env.bound(demos.episodes.action)
    if env.unbounded:
        raise InputError(
            f"{env.env_spec.id} has actions without bounds, and there are no recorded actions to take them from. "
            "Set env.action_bounds to [low, high]."
        )


def _remarks(env: FlatEnv, spec: EnvSpec, traits: SimulatorTraits, env_steps: int, envs: int) -> list[str]:
    remarks = []
    if env.env_spec.action_bounds != spec.action_bounds:
        low, high = (np.round(side, 3).tolist() for side in (env.spaces.low, env.spaces.high))
        remarks.append(f"{spec.id} does not bound its actions, so they stay between {low} and {high} (action_bounds).")
    if not (traits.repeats or traits.vector):
        remarks.append(f"{spec.id} does not repeat an episode from its seed, so a run cannot be repeated exactly.")
    if envs > 1 and 0 < env_steps < envs * env.limit:
        remarks.append(
            f"Each of the {envs:,} environments takes only {env_steps // envs:,} steps, where an episode has up to "
            f"{env.limit:,}. Raise env_steps if the later part of an episode has to be practised."
        )
    return remarks
