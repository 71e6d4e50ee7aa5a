"""Play whole episodes with a policy, to evaluate it or to record demonstrations."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from copt.envs import EnvSpec
from copt.envs.simulators import EnvList, Simulator, Simulators
from copt.envs.states import can_set_state, get_state
from copt.errors import InputError
from copt.rollout.loop import Observer, rollout
from copt.spaces import Spaces

Act = Callable[[Any], Any]
"""A function from observations to actions, a `Policy`, or its bound `act`."""

LOCK_STEP = 20
"""The most episodes that are played at a time by default."""


@dataclass(frozen=True)
class Played:
    """One episode of T steps."""

    obs: np.ndarray
    """[T + 1, obs_dim]: the vector parts, packed."""
    action: np.ndarray
    """[T, m] in the environment's units, or [T] for one discrete choice."""
    reward: np.ndarray
    terminated: bool
    state: np.ndarray | None
    """[T + 1, n]: the simulator's states, if they were asked for and can be set again."""
    success: bool | None
    """Whether any step reported success. None if no step reported anything."""
    info: list[dict[str, Any]]
    """The `info` of each step."""
    frames: np.ndarray
    """[T + 1, pixels]: the images, as `Spaces.split` gives them. Only the first, if they were not asked for."""


def episode_seed(seed: int, episode: int) -> int:
    """The seed that `play` resets the environment with for one of its episodes."""
    return int(np.random.SeedSequence([seed, episode]).generate_state(1)[0])


def play(
    act: Act,
    spec: EnvSpec | str,
    episodes: int,
    seed: int,
    *,
    states: bool = False,
    batch: int | None = None,
    raw: bool = False,
    frames: bool = True,
) -> list[Played]:
    """Play `episodes` episodes in an environment that is built for the purpose and closed afterwards.

    Args:
        act: Gets packed observations [N, row_dim] and returns N actions. Row i stays one episode, and repeats its last
            observation once that has ended. If `act`, or the object that it is a method of, has `reset()`, that is
            called before each batch of episodes.
        spec: The environment.
        episodes: How many to play.
        seed: The same seed gives the same episodes, if the environment follows its seeds.
        states: Whether to keep the simulator's states.
        batch: The most episodes to play at a time. A user's own environment always plays one at a time.
        raw: Give `act` one observation as the environment returned it, and take one action, as a scripted controller
            needs.
        frames: Whether to keep the images of every step.
    """
    most = 1 if raw else min(batch or LOCK_STEP, episodes)
    with Simulators(EnvSpec(spec) if isinstance(spec, str) else spec) as simulators:
        seeds = [episode_seed(seed, episode) for episode in range(episodes)]
        simulator, filmed = simulators.for_episodes(most), range(episodes if frames else 0)
        return play_in(simulator, [act] * episodes, seeds, states=states, batch=most, raw=raw, filmed=filmed)


def play_in(
    simulator: Simulator,
    acts: Sequence[Act],
    seeds: Sequence[int],
    *,
    states: bool = False,
    batch: int | None = None,
    raw: bool = False,
    filmed: Container[int] = (),
    observer: Observer | None = None,
) -> list[Played]:
    """Play one episode for each of `acts` and `seeds`, in a simulator that stays open. See `play` for the options.

    The episodes of one policy must be neighbours, and it acts for those that run side by side in one call. `filmed`
    holds the numbers of the episodes whose images are kept.
    """
    states = states and isinstance(simulator, EnvList) and can_set_state(simulator.env)
    played: list[Played] = []
    while left := seeds[len(played) :]:
        count = min(len(left), batch or simulator.size, simulator.size)
        if isinstance(simulator, EnvList):
            simulator.reset(range(count), left[:count])
        else:
            simulator.reset(range(simulator.size), np.resize(left, simulator.size).tolist())
            if (simulator.obs[:count] == simulator.obs[0]).all():  # copies that ignore seeds may all run alike
                count = 1
        numbers = range(len(played), len(played) + count)
        started = _started([acts[number] for number in numbers], None if raw else simulator.env.spaces)
        played += _lock_step(simulator, started, [number in filmed for number in numbers], states, raw, observer)
    return played


def _started(acts: Sequence[Act], source: Spaces | None) -> Act:
    """Reset the policies of a batch of episodes, and join them into one function of the rows that `source` packs."""
    policies, start = [], 0
    for _, group in groupby(acts, id):
        given, *others = group
        act = getattr(given, "act", given)
        owner = getattr(act, "__self__", act)
        if reset := getattr(owner, "reset", None):
            reset()
        own = getattr(owner, "spaces", None)
        if source and isinstance(own, Spaces) and own.hidden and own.all_parts != source.all_parts:
            act = partial(_on_repacked, act, own, source)
        policies.append((act, slice(start, start := start + 1 + len(others))))
    if len(policies) == 1:
        return policies[0][0]
    return lambda obs: np.concatenate([act(obs[rows]) for act, rows in policies])


def _on_repacked(act: Act, own: Spaces, source: Spaces, rows: np.ndarray) -> Any:
    return act(own.repack(rows, source))


def _lock_step(
    simulator: Any, act: Act, filmed: list[bool], states: bool, raw: bool, observer: Observer | None
) -> list[Played]:
    """Play the episodes that have just started in the first slots. `filmed` says of each whether to keep its images."""
    count, spaces = len(filmed), simulator.env.spaces
    running = np.arange(simulator.size) < count
    seen, shape = simulator.obs[:count].copy(), spaces.action_shape
    (first, first_frames), steps = spaces.split(seen.copy()), []
    films = [[frame] for frame in first_frames]
    infos: list[list[dict[str, Any]]] = [[] for _ in seen]
    visited = [[get_state(simulator.envs[slot])] if states else [] for slot in range(count)]

    def choose(acting: np.ndarray) -> np.ndarray:
        action = np.array([act(simulator.raw_obs(0))] if raw else act(seen.copy()))
        if action.size != count * np.prod(shape, dtype=int):
            raise InputError(f"The policy returned shape {action.shape} for {count} actions, each of shape {shape}.")
        action = action.reshape(count, *shape)
        return action if count == simulator.size else np.resize(action, (simulator.size, *shape))

    for step in rollout(simulator, choose, lambda: running, observer):
        ours = running[step.slots]
        slots, _, action, next_obs, reward, terminated, truncated, success = (
            step[:-1] if ours.all() else [column[ours] for column in step[:-1]]
        )
        seen[slots] = next_obs
        if spaces.images:
            next_obs, frames = spaces.split(next_obs)
            for slot, frame in zip(slots.tolist(), frames, strict=True):
                films[slot] += [frame.copy()] if filmed[slot] else []
        steps.append((slots, action, next_obs, reward, terminated, success))
        running[slots] = ~(terminated | truncated)
        for slot in slots.tolist():
            infos[slot].append(dict(step.info(slot)))
            if states:
                visited[slot].append(get_state(simulator.envs[slot]))
    slots, action, next_obs, reward, terminated, success = map(np.concatenate, zip(*steps, strict=True))
    return [
        Played(
            obs=np.concatenate([first[slot, None], next_obs[rows]]),
            action=action[rows],
            reward=reward[rows],
            terminated=bool(terminated[rows][-1]),
            state=np.stack(visited[slot]) if states else None,
            success=None if success[rows].max() < 0 else bool(success[rows].max()),
            info=infos[slot],
            frames=np.stack(films[slot]) if spaces.images else np.zeros((rows.sum() + 1, 0), np.uint8),
        )
        for slot, rows in enumerate(slots == np.arange(count)[:, None])
    ]
