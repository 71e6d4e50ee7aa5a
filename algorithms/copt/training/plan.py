"""Everything that one stack of runs needs, checked and resolved before any long work."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from copt.core.agent import Agent, Run, Team
from copt.core.batch import Rows
from copt.core.networks import Architecture
from copt.core.programs import can_compile
from copt.core.steps import Networks
from copt.demos.dataset import Demos, spans
from copt.envs import EnvSpec, make_env, obs_keys_of, spaces_of
from copt.envs.states import can_set_state
from copt.errors import InputError
from copt.rollout.evaluation import Reference, spread_out
from copt.rollout.sampler import ExpertStarts
from copt.spaces import Spaces

__all__ = ["Plan", "Run"]

COMPILE_FROM_UPDATES = {"cpu": 20_000, "cuda": 100_000}
"""Runs with fewer updates end before compiling would pay for itself. On a GPU, 16 stacked runs cost about one."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    runs: Sequence[Run]
    spec: EnvSpec
    spaces: Spaces
    demos: Demos | None = field(repr=False)
    held_out: Demos | None = field(repr=False)
    env_steps: int
    eval_every: int
    eval_episodes: int
    envs_per_run: int
    compile: bool | None

    @classmethod
    def make(
        cls,
        runs: Sequence[Run],
        spec: EnvSpec,
        demos: Demos | str | Path | None,
        *,
        env_steps: int,
        num_demos: int | None = None,
        eval_every: int | None = None,
        eval_episodes: int = 10,
        envs_per_run: int = 1,
        compile: bool | None = None,
    ) -> "Plan":
        """A `Demos` object is taken as it is; a path, or None for the bundled expert, is read and checked."""
        method = runs[0].method
        if len({run.method.stack_key() for run in runs}) > 1:
            raise InputError("The runs of one stack may differ only in seed and in scalar hyperparameters.")
        if env_steps < 0 or eval_episodes < 1 or (eval_every is not None and eval_every < 1):
            raise InputError("env_steps cannot be negative, and evaluation needs a positive period and episode count.")
        with make_env(spec) as env:
            spaces, settable = spaces_of(env), can_set_state(env)
            spec = replace(spec, obs_keys=obs_keys_of(env))  # a saved policy then records its column order
        used = held_out = None
        if method.needs_demos:
            if not isinstance(demos, Demos):
                from copt.demos.check import prepare_demos

                demos, _ = prepare_demos(demos, spec, count=num_demos)
            if demos.obs_dim != spaces.obs_dim:
                raise InputError(f"The demonstrations have {demos.obs_dim} columns; {spec.id} has {spaces.obs_dim}.")
            used, held_out = demos.split(num_demos or len(demos.episodes))
        for run in runs:
            run.method.check(spaces, settable and used is not None and used.episodes.state is not None)
        return cls(
            runs=[Run(run.method.for_spaces(spaces), run.seed) for run in runs],
            spec=spec,
            spaces=spaces,
            demos=used,
            held_out=held_out,
            env_steps=env_steps if method.interacts else 0,
            eval_every=eval_every or max(1000, env_steps // 10),
            eval_episodes=eval_episodes,
            envs_per_run=envs_per_run,
            compile=compile,
        )

    @cached_property
    def architecture(self) -> Architecture:
        return self.runs[0].method.architecture(self.spaces)

    def agent(self, device: torch.device, nets: Networks | None = None, team: Team | None = None) -> Agent:
        method = self.runs[0].method
        work = max(1, len(self.runs) / 16) if device.type == "cuda" else len(self.runs)
        pays = work * self.env_steps * method.updates_per_step >= COMPILE_FROM_UPDATES[device.type]
        if self.compile and not can_compile(device):
            raise InputError("Compiling needs a C++ compiler, and none was found. Install one or set compile to false.")
        compile = pays and can_compile(device) if self.compile is None else self.compile
        demos = rows_of(self.demos) if self.demos else None
        return Agent(
            self.runs,
            self.spaces,
            demos,
            env_steps=self.env_steps,
            device=device,
            compile=compile,
            nets=nets,
            team=team,
        )

    def reference(self) -> Reference | None:
        def thin(demos: Demos) -> Rows:
            return rows_of(demos).take(spread_out(demos.num_transitions))

        return Reference(thin(self.demos), thin(self.held_out) if self.held_out else None) if self.demos else None

    def expert_starts(self) -> ExpertStarts | None:
        if self.demos is None or not any(run.method.expert_resets for run in self.runs):
            return None
        episodes = self.demos.episodes
        assert episodes.state is not None
        rows = spans(episodes.obs_edges[:-1], episodes.steps)
        return ExpertStarts(episodes.state[rows], episodes.obs[rows], spans(0 * episodes.steps, episodes.steps))


def rows_of(demos: Demos) -> Rows:
    """The demonstrations without their rewards, which no imitator may see."""
    obs, action, next_obs, terminated, last = demos.transitions()
    return Rows(obs, action, next_obs, np.zeros(len(obs), np.float32), terminated, last, np.zeros(len(obs), np.int64))
