"""Short episodes with fixed actions, which show how an environment behaves and whether it has changed."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from copt.envs import EnvSpec, make_env
from copt.envs.flat import FlatEnv
from copt.envs.simulators import is_batched, is_stock
from copt.envs.vector import VectorAdapter
from copt.errors import InputError
from copt.redaction import is_secret
from copt.spaces import Spaces

EPISODES, STEPS = 8, 8
COPIES, COPIES_IF_RANDOM = 2, 5
TOLERANCE = 1e-3
"""Of a column's size. Rounding differs between machines."""
FRAME_GRID, FRAME_TOLERANCE = 4, 6.0
"""An image is kept as the mean of each channel in a grid of cells. Renderers differ by a few of its 255 levels."""
NOISE_MARGIN = 4
"""A change must exceed this many times the widest range that copies of an unchanged environment showed."""


def probe(env: FlatEnv, seed: int, meanwhile: Callable[[], object] = tuple) -> list[np.ndarray]:
    """The first observation, the last one and the return of a short episode with arbitrary but fixed actions."""
    first = last = env.reset(seed=seed)[0]
    total = 0.0
    meanwhile()
    for action in probe_actions(env, seed, STEPS):
        last, reward, terminated, truncated, _ = env.step(action)
        total += reward
        if terminated or truncated:
            break
    return [np.nan_to_num(np.array(x, np.float64), posinf=0, neginf=0) for x in (first, last, [total])]


def probe_actions(env: FlatEnv, seed: int, steps: int) -> np.ndarray:
    """Random actions that depend only on the seed, from the middle half of the bounds."""
    spaces, rng = env.spaces, np.random.default_rng(seed)
    if spaces.discrete:
        return rng.integers(spaces.choices or spaces.branches, size=(steps, *spaces.action_shape))
    low, high = np.array(spaces.low), np.array(spaces.high)
    low = np.where(np.isfinite(low), low, np.minimum(high, 1) - 2)
    high = np.where(np.isfinite(high), high, np.maximum(low, -1) + 2)
    return (low + (high - low) * rng.uniform(0.25, 0.75, (steps, len(low)))).astype(np.float32)


class SimulatorTraits(NamedTuple):
    """What training has to allow for in an environment."""

    limit: int
    vector: bool
    """It is a vector environment whose slots only step together."""
    stock: bool
    """Copies of it are cheap and independent, so evaluation plays its episodes in lock step."""
    repeats: bool
    """The same seed and actions give the same episode."""
    shared: bool
    """A process can hold only one copy."""


def traits_of(env: FlatEnv) -> SimulatorTraits:
    """Find the traits of a user's environment by trying it."""
    vector, stock = isinstance(env.env, VectorAdapter), is_stock(env)
    repeats = not vector and (stock or _repeats_itself(env))
    shared = not (stock or is_batched(env)) and _is_shared(env, repeats)
    return SimulatorTraits(env.limit, vector, stock, repeats, shared)


def _repeats_itself(env: FlatEnv) -> bool:
    return all(_same(probe(env, seed), probe(env, seed)) for seed in range(2))


def _is_shared(env: FlatEnv, repeats: bool) -> bool:
    """Whether a second copy is impossible, is the same object, or moves this one, as with a global physics client."""
    try:
        other = make_env(env.env_spec)
    except InputError:
        return True
    with other:
        if other.unwrapped is env.unwrapped:
            return True
        return repeats and not _same(probe(env, 0), probe(env, 0, lambda: probe(other, 1)))


def shows_success(env: FlatEnv) -> bool:
    """Whether `info` says anything about success within one episode. It must, if the spec names the key."""
    env.reset(seed=0)
    keys: set[str] = set()
    for action in probe_actions(env, 0, min(env.limit, 10_000)):
        *_, terminated, truncated, info = env.step(action)
        keys |= set(map(str, info))
        if env.success is not None:
            return True
        if terminated or truncated:
            break
    if env.env_spec.success:
        raise InputError(
            f"env.success is {env.env_spec.success!r}, but a whole episode of {env.env_spec.id} had only the info keys "
            f"{sorted(keys)}. Name one of these, or have the environment report False until it succeeds."
        )
    return False


def hints_at_success(env: FlatEnv) -> bool:
    """Whether the first few steps say anything about success. A fault is left for training to report, with its run."""
    with suppress(Exception):
        probe(env, 0)
    return env.success is not None


def _same(first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    return all(map(np.array_equal, first, second))


def measure(spec: EnvSpec) -> dict[str, Any]:
    """Probe fresh copies of the environment, one at a time, and keep the range of what they showed."""
    outcomes: list[list[np.ndarray]] = []
    constants: list[set[tuple[str, float]]] = []
    repeats = True
    while len(outcomes) < (COPIES if repeats else COPIES_IF_RANDOM):
        with make_env(spec) as env:
            attributes = vars(env.unwrapped).items()
            constants.append({(k, float(v)) for k, v in attributes if isinstance(v, float) and not is_secret(k)})
            episodes = [probe(env, seed) for seed in range(EPISODES)]
        outcomes.append([np.stack(column) for column in zip(*episodes, strict=True)])
        repeats = repeats and _same(outcomes[0], outcomes[-1])
    spaces = env.spaces
    starts, ends, rewards = map(np.stack, zip(*outcomes, strict=True))
    shown = {"starts": starts[..., : spaces.obs_dim], "dynamics": ends[..., : spaces.obs_dim], "rewards": rewards}
    if spaces.images:
        shown["frames"] = np.concatenate([_thumbnails(rows, spaces) for rows in (starts, ends)], 1)
    ranges = {name: [copies.min(0).tolist(), copies.max(0).tolist()] for name, copies in shown.items()}
    return {
        "version": 1,
        "observations": [f"{part.name} {part.shape}".strip() for part in spaces.all_parts],
        "actions": str(spaces.choices or spaces.branches or np.round([spaces.low, spaces.high], 6).tolist()),
        "time limit": env.limit,
        "ranges": ranges,
        # Randomness can hide a changed constant from the probes.
        "constants": {} if repeats else {k: v for k, v in sorted(set.intersection(*constants)) if np.isfinite(v)},
    }


def _thumbnails(rows: np.ndarray, spaces: Spaces) -> np.ndarray:
    """The images of packed rows [..., row_dim] as a few numbers each."""
    cells = []
    for part in spaces.images:
        images = rows[..., spaces.row_columns[part.name]].reshape(*rows.shape[:-1], *part.image_shape)
        for band in np.array_split(images, FRAME_GRID, -3):
            cells += [cell.mean((-3, -2)) for cell in np.array_split(band, FRAME_GRID, -2)]
    return np.concatenate(cells, -1).round(1)


def compare(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """What differs between two results of `measure`."""
    declared = ("observations", "actions", "time limit")
    if found := [f"its {key} changed from {old[key]} to {new[key]}" for key in declared if old[key] != new[key]]:
        return found
    phrases = {
        "starts": "the same seeds start other episodes",
        "dynamics": "the same actions lead to other observations",
        "rewards": "the same actions earn other rewards",
    }
    found = [phrase for name, phrase in phrases.items() if _apart(old["ranges"][name], new["ranges"][name])][:1]
    if (
        not found
        and "frames" in new["ranges"]
        and _apart(old["ranges"]["frames"], new["ranges"]["frames"], FRAME_TOLERANCE)
    ):
        found = ["the same seeds and actions give other camera frames"]
    before, after = old["constants"], new["constants"]
    return found + [f"its {k} changed from {v} to {after[k]}" for k, v in before.items() if after.get(k, v) != v]


def _apart(old: list[Any], new: list[Any], least: float = 1e-5) -> bool:
    """Whether two sets of ranges [2, episodes, columns] lie further apart anywhere than noise explains."""
    (old_low, old_high), (new_low, new_high) = both = np.array([old, new])
    noise = np.maximum(old_high - old_low, new_high - new_low).max(0)
    gap = np.maximum(new_low - old_high, old_low - new_high)
    return bool((gap > NOISE_MARGIN * noise + TOLERANCE * abs(both).max((0, 1, 2)) + least).any())
