"""Play whole episodes with a policy, to evaluate it or to record demonstrations."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from copt.envs import EnvSpec, make_env
from copt.envs.states import can_set_state, get_state

Act = Callable[[np.ndarray], np.ndarray]

_idle_envs: dict[str, list[Any]] = {}
"""The environments of the latest spec, kept because building one can cost more than an episode."""


@dataclass(frozen=True)
class Played:
    obs: np.ndarray  # [T + 1, d]
    action: np.ndarray  # [T, m] in the environment's units, or [T] if discrete
    reward: np.ndarray  # [T]
    terminated: bool
    state: np.ndarray | None  # [T + 1, n]
    success: bool | None


def episode_seed(seed: int, episode: int) -> int:
    return int(np.random.SeedSequence([seed, episode]).generate_state(1)[0])


def play(
    act: Act, spec: EnvSpec | str, episodes: int, seed: int, *, states: bool = False, batch: int | None = None
) -> list[Played]:
    """Play `batch` episodes at a time (by default all) in lock step, with one call of `act` for each step.

    Row i of what `act` gets is always episode i of the batch; an episode that has ended repeats its last observation.
    `states` asks for simulator states, which are None where they could not be set again.
    """
    spec = EnvSpec(spec) if isinstance(spec, str) else spec
    key = json.dumps(asdict(spec), sort_keys=True, default=repr)
    envs = _idle_envs.pop(key, [])
    batch = min(batch or episodes, episodes)
    envs += [make_env(spec) for _ in range(batch - len(envs))]
    states = states and can_set_state(envs[0])
    seeds = [episode_seed(seed, episode) for episode in range(episodes)]
    played = []
    for start in range(0, episodes, batch):
        played += _lock_step(act, envs, seeds[start : start + batch], states)
    while _idle_envs:
        for env in _idle_envs.popitem()[1]:
            env.close()
    _idle_envs[key] = envs
    return played


def _lock_step(act: Act, envs: list[Any], seeds: list[int], states: bool) -> list[Played]:
    obs = np.stack([env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=False)])
    running = list(range(len(seeds)))
    all_obs, all_actions = [obs], []
    rewards: list[list[float]] = [[] for _ in running]
    visited = [[get_state(envs[i])] if states else [] for i in running]
    terminated = [False for _ in running]
    success: list[bool | None] = [None for _ in running]
    while running:
        action, obs = np.array(act(obs)), obs.copy()
        for i in running.copy():
            obs[i], reward, terminated[i], truncated, _ = envs[i].step(action[i])
            rewards[i].append(reward)
            if envs[i].success is not None:
                success[i] = success[i] or envs[i].success
            if states:
                visited[i].append(get_state(envs[i]))
            if terminated[i] or truncated:
                running.remove(i)
        all_obs.append(obs)
        all_actions.append(action)
    obs, action = np.stack(all_obs, axis=1), np.stack(all_actions, axis=1)
    return [
        Played(
            obs=obs[i, : len(reward) + 1],
            action=action[i, : len(reward)],
            reward=np.array(reward),
            terminated=terminated[i],
            state=np.stack(visited[i]) if states else None,
            success=success[i],
        )
        for i, reward in enumerate(rewards)
    ]
