"""Environments as the learner sees them: flat observations, flat or discrete actions, and a time limit."""

from __future__ import annotations

from typing import TYPE_CHECKING

from copt.envs.spec import EnvSpec

if TYPE_CHECKING:
    from copt.envs.flat import FlatEnv
    from copt.spaces import Spaces

__all__ = ["EnvSpec", "episode_limit", "make_env", "obs_keys_of", "spaces_of"]


def make_env(spec: EnvSpec | str, *, rewards: bool = True, render: bool = False) -> FlatEnv:
    """Build an environment, or raise `InputError` if it is unknown or its spaces are unsupported.

    With `rewards=False` every reward is 0.0, and dm_control tasks skip computing it. With `render=True`,
    `env.render()` returns an RGB array.
    """
    from copt.envs.flat import FlatEnv
    from copt.envs.sources import build

    spec = EnvSpec(spec) if isinstance(spec, str) else spec
    return FlatEnv(*build(spec, rewards=rewards, render=render), spec, rewards=rewards)


def spaces_of(env: FlatEnv) -> Spaces:
    return env.spaces


def episode_limit(env: FlatEnv) -> int:
    """The most steps that an episode can last, counting a repeated action once."""
    return env.limit


def obs_keys_of(env: FlatEnv) -> tuple[str, ...] | None:
    """The order in which a Dict observation's parts are laid out; None for other observations."""
    return tuple(env.obs_widths) or None
