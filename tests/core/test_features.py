"""Derived columns are found where they were planted, and nowhere else."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from copt.core.batch import Rows
from copt.core.features import meeting_columns, meeting_offsets, wrapping_columns


def rows_of(episodes):
    obs, next_obs = (np.float32(np.concatenate([each[part] for each in episodes])) for part in (np.s_[:-1], np.s_[1:]))
    last = np.concatenate([np.arange(len(each) - 1) == len(each) - 2 for each in episodes])
    return Rows(obs, obs[:, :1], next_obs, 0 * obs[:, 0], last & False, last, np.zeros(len(obs), int))


def reaching(rng, count, offset):
    """Columns: a hand, noise, a target that the hand stops `offset` away from, and the hand's previous position."""
    episodes = []
    for _ in range(count):
        target, steps = rng.uniform(-1, 1), rng.integers(20, 40)
        hand = np.linspace(rng.uniform(-1, 1), target + offset, steps)
        episodes.append(np.stack([hand, rng.normal(size=steps), np.full(steps, target), [hand[0], *hand[:-1]]], 1))
    return rows_of(episodes)


@given(st.integers(0, 1000), st.floats(-3, 3))
def test_the_columns_that_meet_are_found_with_their_offset(seed, offset):
    demos = reaching(np.random.default_rng(seed), 20, offset)
    assert meeting_columns(demos) == ((0, 2),)
    assert meeting_offsets(demos, [(0, 2)]) == pytest.approx([offset], abs=1e-5)


def test_too_few_episodes_give_no_pairs():
    assert meeting_columns(reaching(np.random.default_rng(0), 3, 0.0)) == ()


def test_only_an_angle_that_wraps_is_taken_for_one():
    turning = np.linspace(0, 20, 200)
    columns = turning % (2 * np.pi), turning, np.sin(turning), 100 * (turning % 1)
    assert wrapping_columns(rows_of([np.stack(columns, 1)])) == (0,)
