import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from copt.core.batch import ABSORBED, Rows
from copt.core.replay import Replay
from copt.core.scaling import Scaling
from copt.methods import build_method
from copt.spaces import Spaces


def replay(capacity, *, absorbing=False):
    method = build_method("sqil", {"scale_inputs": False, "absorbing": absorbing})
    scaling = Scaling(method.architecture(Spaces(obs_dim=1, low=(0.0,), high=(100.0,))))
    return Replay(scaling, None, 2, (capacity, 1), torch.device("cpu"))


def rows(start, count, run=0, terminated=False):
    obs = np.arange(start, start + count, dtype=np.float32)[:, None]
    last = np.arange(count) == count - 1
    return Rows(obs, obs * 0 + 70, obs + 1, obs[:, 0] * 0, last & terminated, last, np.full(count, run))


def stored(table, **options):
    return table[table.policy_index(torch.linspace(0, 0.9999, 200).expand(2, -1), **options)]


@given(st.integers(1, 12), st.lists(st.integers(1, 15), min_size=1, max_size=6))
def test_each_run_keeps_its_own_newest_rows_and_windows_stay_in_order(capacity, counts):
    table, total = replay(capacity), 0
    for count in counts:
        table.add(Rows.join([rows(1000 + total, count, run=1), rows(total, count)]))
        total += count
    batch = stored(table)
    newest = set(range(max(0, total - capacity), total))
    assert set(batch.obs[0].flatten().tolist()) == newest == set((batch.obs[1] - 1000).flatten().tolist())
    assert set(stored(table, newest=2).obs[0].flatten().tolist()) == set(sorted(newest)[-2:])
    index = table.policy_index(torch.linspace(0, 0.9999, 200).expand(2, -1))
    assert table[index + batch.ahead.long()].obs[..., 0].equal(batch.obs[..., 0] + batch.ahead)
    copy = replay(capacity)
    copy.load_state_dict(table.state_dict())
    assert stored(copy, newest=2).obs.equal(stored(table, newest=2).obs)


def test_only_a_termination_adds_an_absorbing_row():
    table = replay(10, absorbing=True)
    table.add(Rows.join([rows(5, 2), rows(5, 2, run=1, terminated=True)]))
    assert table.written[0].tolist() == [2, 3]
    ended = table[table.starts[0, 1:, None] + torch.arange(3)]
    assert ended.obs[0].tolist() == [[5, 0], [6, 0], [0, ABSORBED]]
    assert ended.next_obs[0].tolist() == [[6, 0], [0, ABSORBED], [0, ABSORBED]]
    np.testing.assert_allclose(ended.action.flatten(), [0.4, 0.4, 0], atol=1e-6)


def test_without_absorbing_states_only_a_termination_stops_bootstrapping():
    table = replay(2)
    table.add(Rows.join([rows(5, 2), rows(5, 2, run=1, terminated=True)]))
    assert table[table.starts[0, :, None] + torch.arange(2)].discount.tolist() == [[1, 1], [1, 0]]


@given(st.lists(st.integers(1, 30), min_size=1, max_size=4), st.sampled_from([0.0, 1.0, 3.0]))
def test_early_rows_stay_in_their_episode_and_follow_the_power_law(lengths, bias):
    demos = Rows.join([rows(100 * episode, length) for episode, length in enumerate(lengths)])
    table = Replay(replay(1).scaling, demos, 1, (1, 1), torch.device("cpu"))
    uniform = (torch.arange(2000)[None] + 0.5) / 2000
    for row, obs in enumerate(demos.obs[:, 0].astype(int)):
        steps = table[table.early_index(torch.full((1, 2000), row), uniform, bias)].obs.flatten() - obs // 100 * 100
        length = lengths[obs // 100]
        shares = np.bincount(steps.long(), minlength=length).cumsum() / 2000
        np.testing.assert_allclose(shares, (np.arange(1, length + 1) / length) ** (1 / (1 + bias)), atol=1e-3)
