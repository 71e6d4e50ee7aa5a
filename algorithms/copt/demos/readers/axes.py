"""Tells which axes of a file's arrays count episodes and which count steps."""

from collections.abc import Callable
from typing import Any

import numpy as np

from copt.demos.readers.cameras import leading_axes
from copt.demos.readers.columns import Columns, is_list, numbers
from copt.errors import InputError

PACED = ("action", "reward", "next_obs", "terminated", "truncated", "done", "first")
"""The roles whose columns have a row for each step, and none for a final observation."""
_SAMPLE = 200
_FIX = "--first-axis step if it counts the steps of parallel environments, or --first-axis episode"


def has_two_axes(columns: Columns, roles: dict[str, list[str]]) -> bool:
    """Whether two axes stand before a step's values, as in [E, T or T+1, d] beside [E, T, m], where T > 1."""
    forms = {name: columns.form(name) for name in roles["obs"]}
    leads = {name: leading_axes(columns, name) for name in forms}
    shapes = {name: shape for name, (shape, _) in forms.items() if not leads[name]}
    shapes = shapes or {name: (*shape[: leads[name]], 1) for name, (shape, _) in forms.items()}
    if paced := [names[0] for role in PACED if (names := roles.get(role)) and role != "next_obs"]:
        action = columns.form(paced[0])[0]
    elif "episode" in roles or any(dtype == np.uint8 and len(shape) == 3 for shape, dtype in forms.values()):
        return False
    else:
        action = min(shapes.values(), key=len)
    if len(action) < 2 or any(len(shape) > 1 and shape[1] - action[1] not in (0, 1) for shape in shapes.values()):
        return False
    reward = columns.form(roles["reward"][0])[0] if "reward" in roles else None
    name = max(shapes, key=lambda name: len(shapes[name]))
    if len(obs := shapes[name]) < 2 or (reward is not None and len(reward) < 2):
        return False
    if obs[1] > 1 and (len(obs) > 2 or (reward is not None and reward[1] > 1)):
        return True
    return is_list(column := columns[name]) and len(set(map(len, column))) > 1


def is_step_major(read: Callable[[str], Any], roles: dict[str, list[str]], lengths: Any, notes: list[str]) -> bool:
    """Whether columns with two leading axes are [step, environment], as a vector environment's buffers are."""
    if not roles["obs"]:
        return False
    obs, action = read(roles["obs"][0]), read(roles["action"][0])
    if len(action) < 2 or len({*map(len, obs), *map(len, action)}) != 1:
        return False
    count, size = len(action), len(action[0])
    if len(obs) != count or (lengths is not None and count != size):
        return len(obs) == count + 1 or (len(obs) == count and np.size(lengths) == size)

    def corner(names: list[str]) -> np.ndarray:
        arrays = [numbers([rows[:_SAMPLE] for rows in read(name)[:_SAMPLE]], name) for name in names]
        arrays = [array.reshape(*array.shape[:2], -1) for array in arrays]
        return np.nan_to_num(np.concatenate(arrays, axis=2, dtype=float), posinf=0, neginf=0)

    if size < 2 or any(len({*map(len, read(name))}) != 1 for name in roles["obs"]):
        return False
    sample = corner(roles["obs"])
    verdict = None
    if "next_obs" in roles:
        following = corner(roles["next_obs"])
        verdict = _only(np.mean(following[:-1] == sample[1:]) > 0.8, np.mean(following[:, :-1] == sample[:, 1:]) > 0.8)
    if verdict is None and "mask" in roles and np.shape(mask := read(roles["mask"][0]))[:2] == (count, size):
        mask = numbers(mask, "the mask") != 0
        verdict = _only((mask[:-1] >= mask[1:]).all(), (mask[:, :-1] >= mask[:, 1:]).all())
    if verdict is None:
        verdict = _moves_along_first_axis(sample, count > size)
    if verdict is None and "done" in roles and np.shape(done := read(roles["done"][0]))[:2] == (count, size):
        verdict = _only(np.all(done[-1]), np.all(numbers(done, "the flags")[:, -1]))
    if verdict is None and not is_list(obs) and 4 * size < count and size <= 16:
        raise InputError(f"Nothing shows what the first axis of the [{count}, {size}, ...] arrays is. Use {_FIX}.")
    if verdict:
        notes.append(f"Read the arrays as {count} steps of {size} environments or episodes. See --first-axis.")
    return bool(verdict)


def _only(first: Any, second: Any) -> bool | None:
    """Whether a sign of time shows on the first axis; None if it shows on both or neither."""
    return None if bool(first) == bool(second) else bool(first)


def _moves_along_first_axis(obs: np.ndarray, is_longer: bool) -> bool | None:
    """Neighbours in time are alike, whereas the order of episodes is arbitrary.

    The von Neumann ratio measures this: it is 1 for values in random order, and near 0 for a smooth path.
    """
    moves = np.array([np.mean(np.diff(obs, axis=axis) ** 2, axis=(0, 1)) for axis in (0, 1)])
    spreads = np.array([2 * obs.var(axis=axis, ddof=1).mean(axis=0) for axis in (0, 1)])
    if not (varying := (spreads > 1e-12).all(axis=0)).any():
        return None
    first, second = np.mean(moves[:, varying] / spreads[:, varying], axis=1)
    is_closer = np.median(moves[0, varying] / moves[1, varying]) < 1
    if first < 0.7 * second and ((second > 0.7 and min(obs.shape[:2]) >= 8) or (is_closer and is_longer)):
        return True
    return False if second < 0.7 or (first < 0.7 and not is_closer) else None
