"""Gymnasium's toy-text environments as exact MDPs, from the transition table they publish."""

from typing import Any

import gymnasium
import numpy as np

from copt.errors import InputError
from copt.exact.mdp import Mdp, check_size

DEFAULT_HORIZON = 50


def toy_text_ids() -> list[str]:
    return [name for name, spec in gymnasium.registry.items() if ".toy_text." in str(spec.entry_point)]


def toy_text(env_id: str, horizon: int | None = None, env_kwargs: dict[str, Any] | None = None) -> Mdp:
    """The environment with one more state, which absorbs every ended episode and pays its zero reward.

    Rewards outside [0, 1] are shifted and scaled into it. With the horizon fixed, that keeps the order of policies.
    """
    if not isinstance(env_kwargs, dict | None):
        raise InputError(f"""env_kwargs must be a mapping such as {{"is_slippery": false}}, not {env_kwargs!r}.""")
    try:
        with gymnasium.make(env_id, **(env_kwargs or {})) as env:
            world: Any = env.unwrapped
            time_limit = env.spec and env.spec.max_episode_steps
    except (TypeError, ValueError, KeyError) as error:
        raise InputError(f"Cannot make {env_id} with env_kwargs {env_kwargs}: {error}") from error
    if not hasattr(world, "P") or getattr(world, "fickle_passenger", False):
        raise InputError(f"{env_id} has no table that holds all its transitions. Write its MDP to an .npz file.")
    if horizon is None:
        horizon = time_limit or DEFAULT_HORIZON
    ended, actions = len(world.P), len(world.P[0])
    check_size(horizon, ended + 1, actions)
    kernel, reward = np.zeros((ended + 1, actions, ended + 1)), np.zeros((ended + 1, actions))
    kernel[ended, :, ended] = 1
    for state, action in np.ndindex(ended, actions):
        for probability, next_state, paid, terminated in world.P[state][action]:
            kernel[state, action, ended if terminated else next_state] += probability
            reward[state, action] += probability * paid
    if reward.min() < 0 or reward.max() > 1:
        reward = (reward - reward.min()) / np.ptp(reward)
    return Mdp(kernel, reward, np.append(world.initial_state_distrib, 0), horizon)
