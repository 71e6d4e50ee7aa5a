"""Recordings that hold only some of an environment's parts: checked on those alone, then laid out as the whole."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from copt.demos.dataset import Demos
from copt.envs import EnvSpec
from copt.envs.flat import FlatEnv
from copt.envs.spec import PIXELS
from copt.envs.states import render_states
from copt.spaces import Part, Spaces


class _Narrowed:
    def __init__(self, env: FlatEnv, parts: tuple[Part, ...]) -> None:
        self._env, self._parts, self._columns = env, parts, columns_of(parts, env.spaces)
        widths = {key: sum(part.width for part in parts if part.path[0] == key) for key in env.obs_widths}
        self.obs_widths = {key: width for key, width in widths.items() if width}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    @property
    def spaces(self) -> Spaces:
        return replace(self._env.spaces, obs_dim=len(self._columns), parts=self._parts, images=(), hidden=())

    def reset(self, **options: Any) -> tuple:
        obs, info = self._env.reset(**options)
        return obs[self._columns], info

    def step(self, action: Any) -> tuple:
        obs, *outcome = self._env.step(action)
        return obs[self._columns], *outcome


def narrowed(env: FlatEnv, parts: Sequence[Part]) -> Any:
    """`env` as if its observation held only these vector parts."""
    return env if tuple(parts) == env.spaces.all_parts else _Narrowed(env, tuple(parts))


def columns_of(parts: Sequence[Part], spaces: Spaces) -> np.ndarray:
    """The columns of a packed row that hold these vector parts."""
    return np.r_[(slice(0), *(spaces.columns[part.name] for part in parts))].astype(int)


def completed(demos: Demos, spaces: Spaces) -> Demos:
    """In the layout of `spaces`, with zeros in the parts that were not recorded, and those named in `missing`.

    The parts of `demos` must be the environment's own, and any frames must be those of all its images.
    """
    episodes, filmed = demos.episodes, bool(spaces.images) and demos.episodes.frames is not None
    held, obs = [part for part in spaces.parts if part in demos.parts], episodes.obs
    if demos.parts != spaces.parts:
        obs = np.zeros((len(obs), spaces.obs_dim), np.float32)
        obs[:, columns_of(held, spaces)] = episodes.obs[:, columns_of(held, Spaces(obs_dim=0, parts=demos.parts))]
    missing = [part.name for part in (spaces.parts if filmed else spaces.all_parts) if part not in held]
    episodes = replace(episodes, obs=obs, frames=episodes.frames if filmed else None, frame_ids=None)
    images = spaces.images if filmed else ()
    demos = replace(demos, reels=(), unread=(), former_parts=())
    return replace(demos, episodes=episodes, parts=spaces.parts, images=images, missing=tuple(missing))


def without_camera(spec: EnvSpec) -> EnvSpec:
    """A dm_control task that is observed through its camera, observed through its state instead."""
    keys = tuple(key for key in spec.obs_keys or () if key != PIXELS)
    return replace(spec, pixels=False, policy_keys=None, obs_keys=keys or None)


def rendered(demos: Demos, env: FlatEnv) -> Demos:
    """With the frames that a dm_control task's camera shows in the stored states.

    Files that were rebuilt from observations hold a runner's horizontal position at 0, so that the floor would stand
    still. Such a position is integrated from its velocity.
    """
    simulator: Any = env.unwrapped
    model, episodes, state = simulator.model, demos.episodes, np.array(demos.episodes.state)
    substeps = simulator.substeps * env.env_spec.action_repeat
    late = (substeps + 1) / (2 * substeps)  # MuJoCo moves a joint by its velocity at the end of each substep
    for at, dof in zip(model.jnt_qposadr, model.nq + model.jnt_dofadr, strict=True):
        if not state[:, at].any():
            for own in np.split(state, episodes.obs_edges[1:-1]):
                speed = late * own[1:, dof] + (1 - late) * own[:-1, dof]
                own[1:, at] = np.cumsum(speed) * substeps * model.opt.timestep
    episodes = replace(episodes, state=state, frames=render_states(env, state))
    return replace(demos, episodes=episodes, images=env.spaces.images)
