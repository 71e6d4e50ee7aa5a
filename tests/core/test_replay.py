import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from copt.core.batch import Rows
from copt.core.encoder import ABSORBED
from copt.core.replay import Replay
from copt.core.scaling import Scaling
from copt.methods import build_method
from copt.spaces import Spaces


def replay(capacity, demos=None, env_steps=20_000, **overrides):
    method = build_method("sqil", {"scale_inputs": False, "absorbing": False} | overrides)
    scaling = Scaling(method.architecture(Spaces(obs_dim=1, low=(0.0,), high=(100.0,))))
    return Replay(scaling, demos, runs=2, capacities=(capacity, 1), env_steps=env_steps)


def rows(start, count, run=0, terminated=False, ends=True, env=0):
    """The observation counts the steps, and the action is 50 more than its last digit."""
    obs = np.arange(start, start + count, dtype=np.float32)[:, None]
    last = (np.arange(count) == count - 1) & ends
    return Rows(obs, obs % 10 + 50, obs + 1, obs[:, 0] * 0, last & terminated, last, *np.full((count, 2), (run, env)).T)


def every(table, **options):
    return table.policy_index(torch.linspace(0, 0.9999, 200).expand(2, -1), **options)


def in_order(table, count):
    return table.policy_index((torch.arange(count) + 0.5).expand(2, -1) / count)


@given(st.integers(1, 12), st.lists(st.integers(1, 15), min_size=1, max_size=6))
def test_each_run_keeps_its_own_newest_rows(capacity, counts):
    table, total = replay(capacity), 0
    for count in counts:
        table.add(Rows.join([rows(1000 + total, count, run=1), rows(total, count)]))
        total += count
    batch, newest = table[every(table)], set(range(max(0, total - capacity), total))
    assert set(batch.obs[0].flatten().tolist()) == newest == set((batch.obs[1] - 1000).flatten().tolist())
    assert set(table[every(table, newest=2)].obs[0].flatten().tolist()) == set(sorted(newest)[-2:])


@settings(max_examples=60)
@given(
    st.sampled_from([3, 8, 20, 500]),
    st.lists(
        st.lists(st.tuples(st.integers(0, 3), st.sampled_from([0, 0, 0, 1])), min_size=1, max_size=25), max_size=9
    ),
)
def test_windows_hold_only_their_own_episode_however_environments_interleave_and_the_ring_wraps(capacity, rounds):
    """A second replay is saved and loaded after every round."""
    table, resumed = (replay(capacity, history=3) for _ in range(2))
    clock, given_obs = [0, 10_000, 20_000, 30_000], []
    for steps in rounds:
        parts = []
        for env, ends in steps:
            parts.append(rows(clock[env], 1, ends=bool(ends), env=env))
            given_obs.append(clock[env])
            clock[env] += 100 - clock[env] % 100 if ends or clock[env] % 100 > 90 else 1
        state, resumed = resumed.state(), replay(capacity, history=3)
        resumed.load_state(state)
        for each in table, resumed:
            each.add(Rows.join(parts))
        held = table.rows().obs[:, 0].tolist()
        assert held == given_obs[-len(held) :] and min(capacity, len(given_obs)) / 2 <= len(held) <= capacity
        batch = table.read(every(table), 4)
        now, steps = batch.obs[0, :, -1], batch.steps[0]
        assert set(now.tolist()) == set(held) and batch.next_obs[0, :, -1].equal(now + steps)
        assert set(batch.obs[0].diff().flatten().tolist()) <= {0, 1}
        if capacity == 500:  # nothing has been dropped, so windows are as long as their episodes allow
            assert batch.obs[0, :, 0].equal(now - (now % 100).clamp(max=2))
            assert steps.tolist() == [sum(obs + i in given_obs for i in range(4)) for obs in now.tolist()]
        torch.testing.assert_close(resumed.read(every(resumed), 4)[:7], batch[:7], rtol=0, atol=0)
        np.testing.assert_equal(resumed.state(), table.state())


def test_windows_cross_rounds_of_one_step_from_thousands_of_environments():
    table, envs = replay(100_000), np.arange(4096)
    for step in range(4):
        obs, never = np.float32(10 * envs + step)[:, None], envs < 0
        table.add(Rows(obs, 0 * obs, obs + 1, 0 * obs[:, 0], never, never, 0 * envs, envs))
    batch = table.read(in_order(table, 4 * 4096), 4)
    assert batch.steps[0].tolist() == np.repeat([4, 3, 2, 1], 4096).tolist()
    assert len(table.state()["0.0.steps"]) == 5 * 4096  # each observation is stored once


def test_a_row_that_does_not_start_where_the_last_one_arrived_starts_an_episode():
    table = replay(100)
    for start in 0, 2, 50:
        table.add(rows(start, 2, ends=False))
    assert table.read(in_order(table, 6), 9).steps[0].tolist() == [4, 3, 2, 1, 2, 1]


def test_a_chunk_that_runs_off_its_episode_holds_the_last_action_and_is_shorter():
    table = replay(100, history=2, chunk=3)
    table.add(Rows.join([rows(0, 4), rows(7, 1)]))
    batch = table[in_order(table, 5)]
    assert batch.obs[0].tolist() == [[0, 0], [0, 1], [1, 2], [2, 3], [7, 7]]
    assert (50 * batch.action[0]).round().tolist() == [[0, 1, 2], [1, 2, 3], [2, 3, 3], [3, 3, 3], [7, 7, 7]]
    assert batch.next_obs[0].tolist() == [[2, 3], [3, 4], [3, 4], [3, 4], [7, 8]]
    assert batch.steps[0].tolist() == [3, 3, 2, 1, 1]


def test_a_checkpoint_loads_under_a_smaller_budget():
    table, smaller = replay(100), replay(100, env_steps=3)
    table.add(rows(0, 20))
    smaller.load_state(table.state())
    assert smaller.rows().obs[:, 0].tolist() == [15, 16, 17, 18, 19]


def test_only_a_termination_adds_an_absorbing_row():
    table = replay(10, absorbing=True)
    table.add(Rows.join([rows(5, 2), rows(5, 2, run=1, terminated=True)]))
    batch = table[in_order(table, 3)]
    assert (batch.next_obs[0, :, 1] == 0).all() and (batch.discount == 1).all()
    assert batch.obs[1].tolist() == [[5, 0], [6, 0], [0, ABSORBED]]
    assert batch.next_obs[1].tolist() == [[6, 0], [0, ABSORBED], [0, ABSORBED]]
    np.testing.assert_allclose(batch.action[1, :, 0], [0.1, 0.12, 0], atol=1e-6)


def test_without_absorbing_states_only_a_termination_stops_bootstrapping():
    table = replay(2)
    table.add(Rows.join([rows(5, 2), rows(5, 2, run=1, terminated=True)]))
    assert table[in_order(table, 2)].discount.tolist() == [[1, 1], [1, 0]]


@given(st.lists(st.integers(1, 30), min_size=1, max_size=4), st.sampled_from([0.0, 1.0, 3.0]))
def test_early_rows_stay_in_their_episode_and_follow_the_power_law(lengths, bias):
    demos = Rows.join([rows(100 * episode, length) for episode, length in enumerate(lengths)])
    table = replay(1, demos)
    uniform = (torch.arange(2000)[None] + 0.5) / 2000
    for index, obs in zip(table.demo_index()[0], demos.obs[:, 0].astype(int), strict=True):
        steps = table[table.early_index(index.expand(1, 2000), uniform, bias)].obs.flatten() - obs // 100 * 100
        length = lengths[obs // 100]
        shares = np.bincount(steps.long(), minlength=length).cumsum() / 2000
        np.testing.assert_allclose(shares, (np.arange(1, length + 1) / length) ** (1 / (1 + bias)), atol=1e-3)
