"""Our reading of a pickle holds the values that Python's does."""

import io
import pickle
from collections import OrderedDict, deque
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from copt.demos.pickles import unpickle


def plain(node):
    """Lists, dicts and Python's numbers, whatever holds them."""
    if isinstance(node, np.ndarray | np.generic):
        return node.tolist() if node.dtype != object else list(map(plain, node))
    if isinstance(node, dict):
        return {plain(key): plain(value) for key, value in node.items()}
    return list(map(plain, node)) if isinstance(node, list | tuple | deque) else node


def check(tree, protocol):
    assert plain(unpickle(io.BytesIO(pickle.dumps(tree, protocol)))) == plain(tree)


dtypes = arrays.floating_dtypes() | arrays.integer_dtypes() | arrays.boolean_dtypes()
any_array = arrays.arrays(dtypes, arrays.array_shapes(min_dims=0, min_side=0))
leaves = any_array | any_array.map(np.transpose) | st.floats().map(np.float64) | st.integers() | st.text() | st.none()
trees = st.recursive(leaves, lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(st.text(), x), max_leaves=8)


@pytest.mark.parametrize("protocol", range(6))
@given(trees)
def test_unpickling_agrees_with_python(protocol, tree):
    stored = pickle.dumps([tree, tree], protocol)
    np.testing.assert_equal(unpickle(io.BytesIO(stored)), pickle.loads(stored))


@pytest.mark.parametrize("protocol", range(2, 6))
@pytest.mark.parametrize("shape", [(), (1,), (5,), (2, 3)])
def test_long_runs_of_small_arrays(protocol, shape):
    steps = np.random.default_rng(0).random((2000, *shape), np.float32)
    steps[:3] = 0
    rows = [*steps, *steps.astype(int)[:9], *(step.T for step in steps[:9])]
    data = {"states": tuple(rows[:-1]), "next_states": rows[1:], "again": rows}
    loaded = unpickle(io.BytesIO(pickle.dumps(data, protocol)))
    for name, values in data.items():
        assert [value.tolist() for value in loaded[name]] == [value.tolist() for value in values]


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("steps", [7, 1001])
def test_shared_lists_of_steps_keep_their_values(protocol, steps):
    episodes = [list(episode) for episode in np.random.default_rng(0).random((3, steps, 2))]
    ragged = np.fromiter(episodes[0], object, steps)
    data = {"states": episodes, "again": episodes[::-1], "moved": [tuple(episodes[1][1:])], "ragged": [ragged]}
    loaded = unpickle(io.BytesIO(pickle.dumps(data, protocol)))
    for name, values in data.items():
        np.testing.assert_array_equal([list(rows) for rows in loaded[name]], [list(rows) for rows in values])


STEPS = {
    "arrays": list,
    "scalars": lambda rows: list(rows[:, 0]),
    "matrices": lambda rows: list(rows.reshape(-1, 2, 2)),
    "transposed": lambda rows: [row.reshape(2, 2).T for row in rows],
    "big-endian": lambda rows: list(rows.astype(">f8")),
    "single bytes": lambda rows: list(rows[:, :1].astype(np.int8)),
    "own dtypes": lambda rows: [pickle.loads(pickle.dumps(row)) for row in rows],
    "float lists": np.ndarray.tolist,
    "one float": lambda rows: rows[:, :1].tolist(),
    "float tuples": lambda rows: [2 * tuple(row) for row in rows.tolist()],
    "floats": lambda rows: rows[:, 0].tolist(),
    "flags": lambda rows: (rows[:, 0] > 0).tolist(),
    "dicts": lambda rows: [{"a": row[:3], "b": {"c": row[3], "d": row.tolist()}} for row in rows],
    "ordered dicts": lambda rows: [OrderedDict(z=row[:2], a=row[2:]) for row in rows],
    "dicts of numbers": lambda rows: [
        {"t": 3 * t, "x": float(row[0]), "up": bool(row[1] > 0), "rare": row[2] > 15, "n": int(row[3]) // 15}
        for t, row in enumerate(rows)
    ],
    "pairs": lambda rows: [(row[:3], float(row[3])) for row in rows],
    "transitions": lambda rows: [(row[:2], 1, row[2], row[2:], bool(row[0] > 0)) for row in rows],
    "pairs with a dict": lambda rows: [(row, {"#0": row[0], "": 1}) for row in rows],
    "dicts with text": lambda rows: [{"x": row, "note": "up" if row[0] > 15 else None} for row in rows],
    "chained dicts": lambda rows: [{"obs": a, "next_obs": b} for a, b in pairwise([rows[0], *rows])],
    "whole numbers": lambda rows: rows[:, 0].astype(int).tolist(),
}
WRAPPERS = [
    list,
    tuple,
    deque,
    lambda steps: steps[::-1],
    lambda steps: steps[::2],
    lambda steps: np.fromiter(steps, object),
    lambda steps: [*steps[:-3], tuple(steps[-3:])],
    lambda steps: (*steps[:-4], (*steps[-4:-2], tuple(steps[-2:]))),
    lambda steps: [step[:] if isinstance(step, np.ndarray) else step for step in steps[len(steps) // 2 :]],
    lambda steps: [{"x": step} for step in steps],
    lambda steps: [(None, step) for step in steps],
    lambda steps: [[steps[0]], *([steps[0], step] for step in steps[1:])],
    lambda steps: [steps, [value for step in steps if isinstance(step, dict) for value in step.values()]],
    lambda steps: [steps, [[*step.values()][-1] for step in steps if isinstance(step, dict)]],
    lambda steps: [dict(enumerate(steps)), "text", *steps],
]


@given(st.data(), st.integers(0, 5), st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=3))
def test_any_arrangement_of_steps(data, protocol, kinds):
    rng, steps = np.random.default_rng(0), []
    for kind in kinds:
        rows = rng.normal(0, 9, (data.draw(st.sampled_from([1, 2, 3, 9, 70])), 4)).astype(np.float32)
        steps += STEPS[kind](rows * (rng.random((len(rows), 1)) < data.draw(st.sampled_from([0.1, 1]))))
    check([wrap(steps) for wrap in data.draw(st.lists(st.sampled_from(WRAPPERS), min_size=1, max_size=3))], protocol)
