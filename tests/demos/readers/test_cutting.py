"""No transition is invented, and none is lost."""

import io
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from copt.demos.cutting import cut
from copt.demos.dataset import Demos, Episode
from copt.demos.options import ReadOptions, order_text
from copt.demos.readers import read_demos
from copt.demos.repairs import repair
from copt.demos.rows import Rows
from copt.errors import InputError
from copt.spaces import Part

lengths = st.lists(st.integers(1, 6), min_size=1, max_size=6)


def numbered(steps, final=True):
    """Observation t of episode i is 100 i + t, and so are its action and its reward."""
    rows = [100.0 * i + np.arange(count + 1) for i, count in enumerate(steps)]
    return Demos([Episode(row if final else row[:-1], row[:-1], row[:-1], terminated=True) for row in rows])


@given(lengths, st.sampled_from(["done", "first", "episode", "step", "next_obs", "lengths"]), st.booleans())
def test_any_one_marker_finds_the_episodes(steps, marker, final):
    step, episode = np.concatenate([np.arange(count) for count in steps]), np.repeat(np.arange(len(steps)), steps)
    obs = (100.0 * episode + step)[:, None]
    done = np.r_[step[1:] == 0, False]  # the tail has no flag
    markers = {"done": done, "first": step == 0, "episode": episode, "step": step, "next_obs": obs + 1}
    if marker == "step" and 1 in steps[:-1]:
        marker = "episode"  # a count that stands still is not a reset
    given = {marker: (markers | {"lengths": np.array(steps)})[marker]}
    stored = numbered(steps).episodes.obs if final and marker != "next_obs" else obs
    demos = Demos(cut(Rows(obs=stored, action=obs, **given))[0])
    assert demos.episodes.steps.tolist() == steps
    transitions = demos.transitions()
    assert len(transitions.obs) == sum(steps) - (0 if final or marker == "next_obs" else len(steps))
    np.testing.assert_array_equal(transitions.next_obs, transitions.obs + 1)
    np.testing.assert_array_equal(transitions.action, transitions.obs)


@given(lengths, st.randoms())
def test_shuffled_rows_find_their_episode_and_place(steps, random):
    pairs = [(i, t) for i, count in enumerate(steps) for t in range(count)]
    episode, step = np.array(random.sample(pairs, len(pairs))).T
    obs = (100.0 * episode + step)[:, None]
    transitions = Demos(cut(Rows(obs=obs, action=obs, episode=episode, step=step))[0]).transitions()
    assert len(transitions.obs) == sum(steps) - len(steps)
    np.testing.assert_array_equal(transitions.next_obs, transitions.obs + 1)


def test_reused_ids_and_missing_rows_are_not_bridged(read_arrays):
    obs = np.arange(9.0)
    assert read_arrays(obs=obs, action=obs, episode=np.repeat([0, 1, 0], 3)).episodes.steps.tolist() == [3, 3, 3]
    demos = read_arrays(obs=obs, action=obs, step=[0, 1, 2, 3, 7, 8, 9, 0, 1])
    assert demos.episodes.steps.tolist() == [4, 3, 2]
    assert "step count skips" in demos.notes[0]


@pytest.mark.parametrize("rows", [4, 5])
def test_a_reset_inside_a_stored_episode_is_not_bridged(read_arrays, rows):
    obs = np.array([[0, 1, 10, 11, 12], [20, 21, 22, 23, 24]], float)[:, :rows, None]
    demos = read_arrays(obs=obs, action=obs[:, :4], done=[[0, 1, 0, 0], [0, 0, 0, 1]])
    assert demos.episodes.steps.tolist() == [2, 2, 4]
    np.testing.assert_array_equal(demos.transitions().next_obs, demos.transitions().obs + 1)


def test_the_first_episode_may_have_one_step_or_none(read_pickled):
    one = {"obs": [np.zeros((1, 3)), np.ones((4, 3))], "actions": [np.zeros((1, 2)), np.ones((4, 2))]}
    assert read_pickled(one).episodes.steps.tolist() == [1, 4]
    none = [{"obs": np.zeros((count + 1, 3)), "actions": np.zeros((count, 2))} for count in (0, 2)]
    assert read_pickled(none).episodes.steps.tolist() == [2]


def test_a_count_of_observations_that_fits_neither_reading_is_refused(read_arrays):
    with pytest.raises(InputError, match=r"4 actions in 2 episode.* need 4 or 6 observations, but there are 5"):
        read_arrays(obs=np.arange(5.0), action=np.zeros(4), done=[0, 1, 0, 1])


def test_only_a_recorded_final_observation_is_terminal():
    assert numbered([2, 1]).transitions().terminated.tolist() == [False, True, True]
    without = numbered([3, 1, 2], final=False).transitions()
    assert (without.terminated.any(), without.last.tolist()) == (False, [False, True, True])


@given(lengths, st.booleans(), st.sampled_from([-2, -1, 1, 2]))
def test_action_offset(steps, final, offset):
    transitions = repair(numbered([*steps, 5], final), ReadOptions(action_offset=offset)).transitions()
    np.testing.assert_array_equal(transitions.action, transitions.obs + offset)
    np.testing.assert_array_equal(transitions.next_obs, transitions.obs + 1)
    assert len(transitions.obs) == sum(max(n - abs(offset) - (offset < 0 and not final), 0) for n in [*steps, 5])


@given(st.permutations(range(7)))
def test_column_order_survives_being_written_down(order):
    demos = Demos([Episode(np.tile(np.arange(7), (2, 1)), np.zeros(1))])
    assert repair(demos, ReadOptions(column_order=order_text(order))).episodes.obs[0].tolist() == order


@given(lengths, st.booleans())
def test_saving_and_splitting_keep_the_episodes(steps, final):
    demos, file = replace(numbered([*steps, 2], final), action_repeat=2), io.BytesIO()
    demos.save(file)
    loaded = Demos.load(file)
    first, rest = loaded.split(len(steps))
    assert loaded.action_repeat == 2
    assert first.digest() == numbered(steps, final).digest() != demos.digest()
    assert Demos([*first.episodes, *rest.episodes]).digest() == demos.digest()


def test_episodes_of_different_widths_are_refused(read_pickled):
    episodes = [{"obs": np.zeros((3, width)), "action": np.zeros((2, 1))} for width in (2, 4)]
    with pytest.raises(InputError, match=r"shape of one 'obs': \[\(2,\), \(4,\)\]"):
        read_pickled(episodes)
    with pytest.raises(InputError, match=r"shape of one obs: \[\(2,\), \(4,\)\]"):
        Demos([Episode(**episode) for episode in episodes])


def test_one_list_of_episodes_may_serve_several_columns(read_pickled):
    rows = [np.arange(3.0)[:, None], np.arange(5.0)[:, None]]
    demos = read_pickled({"x": rows, "u": rows}, obs="x,u,x", action="u")
    assert demos.episodes.steps.tolist() == [3, 5]
    np.testing.assert_array_equal(demos.episodes.obs, np.tile(np.concatenate(rows), 3))


def test_a_newer_stored_format_is_refused(read_arrays):
    with pytest.raises(InputError, match=r"version 3.*Upgrade"):
        read_arrays(copt_demos='{"version": 3}')


def test_version_1_opens_with_the_digest_that_it_had(fixtures):
    demos = read_demos(fixtures.parents[2] / "service/stored/version1/demos/Pendulum-v1.npz")
    assert demos.digest() == "cc2df20cf80a9bc884b1b3cc12e0a178c16170a41b0c07a23499e183eb8920da"
    assert (demos.parts, demos.doubts, demos.checked) == ((), (), None)


def test_names_doubts_and_the_check_are_stored(tmp_path):
    parts, file = (Part(path=("arm", 0), shape=(), dtype="float64"),), tmp_path / "demos.npz"
    replace(numbered([2, 1]), parts=parts, doubts=["odd"]).marked_checked("Arm-v0").save(file)
    twice = read_demos([file, file])
    assert (twice.parts, twice.doubts, twice.checked) == (parts, ("odd",), None)
    loaded = read_demos(file)
    assert (loaded.parts, loaded.doubts, loaded.checked) == (parts, ("odd",), "Arm-v0")
    first, _ = loaded.split(1)
    assert (first.parts, first.doubts, first.checked) == (parts, ("odd",), None)
