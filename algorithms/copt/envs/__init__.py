"""Environments as the learner sees them: flat observations, flat or discrete actions, and a time limit."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from copt.envs.spec import EnvSpec

if TYPE_CHECKING:
    from copt.envs.flat import FlatEnv

__all__ = ["EnvSpec", "differences", "fingerprint", "make_env", "reports_success"]


def make_env(spec: EnvSpec | str, *, rewards: bool = True, render: bool = False) -> FlatEnv:
    """Build an environment, or raise `InputError` if it is unknown or its spaces are unsupported.

    With `rewards=False` every reward is 0.0, and dm_control tasks skip computing it. With `render=True`,
    `env.render()` returns an RGB array. Of a vector environment, this is the first environment.
    """
    from copt.envs.simulators import flat_envs

    return flat_envs(EnvSpec(spec) if isinstance(spec, str) else spec, rewards=rewards, render=render)[0]


def fingerprint(spec: EnvSpec) -> dict[str, Any]:
    """JSON values that record how the environment behaves, from a few short episodes with fixed seeds and actions."""
    from copt.envs.probes import measure

    return measure(spec)


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """A phrase for each way in which two fingerprints differ by more than the environment's own randomness."""
    from copt.envs.probes import compare

    return compare(old, new)


def reports_success(spec: EnvSpec) -> bool:
    """Whether one episode's `info` says anything about success. It must, if `spec` names the key."""
    from copt.envs.probes import shows_success

    with make_env(spec) as env:
        return shows_success(env)
