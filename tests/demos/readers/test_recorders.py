"""Episodes as recorders write them: padded, step-major, failed, empty, stalled, or with flags that stay true."""

import gymnasium
import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from copt.demos.dataset import Demos
from copt.demos.readers import ReadOptions, read_demos
from copt.errors import InputError

LENGTHS = [40, 25, 31, 36, 22, 28]


def walks(lengths=LENGTHS, seed=0):
    """For each episode, T+1 observations and the T actions that were added to them."""
    rng = np.random.default_rng(seed)
    actions = [rng.uniform(0.02, 0.1, (length, 3)).astype("f") for length in lengths]
    return [(rng.normal(0, 3, 3) + np.r_[[[0, 0, 0]], action.cumsum(0)], action) for action in actions]


def assert_sound(demos, transitions):
    """Every transition is a real one, and none is lost."""
    obs, action, next_obs, *_ = demos.transitions()
    np.testing.assert_allclose(next_obs - obs, action, atol=1e-4)
    assert len(obs) == transitions


def padded(arrays, rows, **how):
    return np.stack([np.pad(array, [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1), **how) for array in arrays])


@pytest.mark.parametrize("step_major", [False, True])
@pytest.mark.parametrize("final", [0, 1])
@pytest.mark.parametrize("how", ["existence_mask", "mask", "is_pad", "lengths", "zeros", "nan", "edge"])
def test_padding(read_arrays, step_major, final, how):
    obs, actions = zip(*((obs[: len(action) + final], action) for obs, action in walks()), strict=True)
    fill = {"mode": "edge"} if how == "edge" else {"constant_values": {"zeros": 0, "nan": np.nan}.get(how, 7)}
    arrays = {"obs": padded(obs, 40 + final, **fill), "actions": padded(actions, 40, **fill)}
    valid = np.arange(40) < np.array(LENGTHS)[:, None]
    if "mask" in how or how == "is_pad":
        arrays[how] = valid != (how == "is_pad")
    elif how == "edge":
        arrays["dones"] = np.arange(40) >= np.array(LENGTHS)[:, None] - 1
    arrays = {name: array.swapaxes(0, step_major * 1) for name, array in arrays.items()}
    demos = read_arrays(**arrays, **({"lengths": LENGTHS} if how == "lengths" else {}))
    assert demos.episodes.steps.tolist() == LENGTHS
    assert_sound(demos, 182 - 6 * (1 - final))


def test_a_folder_of_step_major_arrays_with_a_mask(tmp_path):
    obs, actions = zip(*((obs[:-1], action) for obs, action in walks()), strict=True)
    for name, arrays in ("observations_seq", obs), ("actions_seq", actions), ("existence_mask", map(np.ones, LENGTHS)):
        np.save(tmp_path / name, padded(arrays, 40).swapaxes(0, 1))
    assert read_demos(tmp_path).episodes.steps.tolist() == LENGTHS
    assert read_demos(tmp_path, ReadOptions(mask="none")).episodes.steps.tolist() == [40] * 6


def test_rows_that_only_look_like_padding_are_kept(read_arrays):
    (obs, action), (other, again) = walks([9, 9])
    not_done = np.tile(np.arange(9) < 8, (2, 1))
    assert_sound(read_arrays(obs=[obs, other], actions=[action, again], mask=not_done), 18)
    home = np.array([[1, 1], [0, 0], [0, 0], [0, 1], [0, 0], [0, 0], [0, 0]])
    assert len(read_arrays(obs=home, actions=np.zeros(7)).episodes.action) == 7


def test_the_unused_end_of_a_buffer_and_masked_rows(read_arrays):
    ((obs, action),) = walks([20])
    assert_sound(read_arrays(obs=padded([obs[:-1]], 30)[0], actions=padded([action], 30)[0]), 19)
    holed = read_arrays(obs=obs[:-1], actions=action, valid=np.arange(20) != 7)
    assert_sound(holed, 17)
    assert holed.episodes.is_start.tolist() == [True, False]


def vector_buffers(env_id, mode, steps, count=4):
    envs = gymnasium.make_vec(env_id, count, "sync", vector_kwargs={"autoreset_mode": mode}, max_episode_steps=30)
    envs.action_space.seed(0)
    obs, rows = envs.reset(seed=0)[0], []
    for _ in range(steps):
        next_obs, reward, terminated, truncated, _ = envs.step(action := envs.action_space.sample())
        rows.append({"obs": obs, "actions": action, "rewards": reward, "dones": terminated | truncated})
        rows[-1]["next_obs"] = obs = next_obs
    return rows


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("form", ["plain", "next_obs", "one more observation", "late flags", "step dicts"])
@pytest.mark.parametrize("env_id", ["Pendulum-v1", "CartPole-v1"])
def test_a_vector_environment_s_buffers(read_pickled, env_id, mode, form):
    rows = vector_buffers(env_id, mode, 100)
    data = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    dones = data["dones"].copy()
    if form == "one more observation":
        data["obs"] = np.r_[data["obs"], data["next_obs"][-1:]]
    if form == "late flags":
        data["dones"] = np.r_[dones[:1], dones[:-1]]
    if form != "next_obs":
        del data["next_obs"]
    demos = read_pickled(rows if form == "step dicts" else data)
    obs, _, next_obs, *_ = demos.transitions()
    if env_id == "CartPole-v1":  # the position follows the velocity, except across a reset
        np.testing.assert_allclose(next_obs[:, [0, 2]], obs[:, [0, 2]] + 0.02 * obs[:, [1, 3]], atol=1e-5)
    else:
        turn = np.angle((next_obs[:, :2] @ [1, 1j]) / (obs[:, :2] @ [1, 1j]))
        np.testing.assert_allclose(turn, 0.05 * next_obs[:, 2], atol=1e-4)
    assert 396 - dones.sum() <= len(obs) <= 400
    assert 0 <= len(demos.episodes) - dones.sum() <= 4


@settings(max_examples=25)
@given(st.integers(2, 60), st.integers(12, 60), st.booleans(), st.integers(0, 99))
def test_the_axis_of_time_is_found(tmp_path_factory, count, steps, step_major, seed):
    obs, actions = (np.stack(arrays)[:, :steps] for arrays in zip(*walks([steps] * count, seed), strict=True))
    path = tmp_path_factory.mktemp("axes") / "demos.npz"
    np.savez(path, obs=obs.swapaxes(0, step_major * 1), actions=actions.swapaxes(0, step_major * 1))
    assert_sound(read_demos(path), count * (steps - 1))


def test_axes_that_nothing_tells_apart_need_the_option(read_arrays):
    noise = {"obs": np.random.default_rng(0).random((200, 4, 3)), "actions": np.ones((200, 4, 1))}
    with pytest.raises(InputError, match="--first-axis step"):
        read_arrays(**noise)
    assert [len(read_arrays({"first_axis": axis}, **noise).episodes) for axis in ("step", "episode")] == [4, 200]


@pytest.mark.parametrize("empty", ["demo_0", "demo_9"])
def test_failed_and_empty_attempts_in_hdf5(tmp_path, empty):
    with h5py.File(path := tmp_path / "isaac.hdf5", "w") as file:
        file.create_group(f"data/{empty}").attrs["success"] = False
        for i, (obs, action) in enumerate(walks(), 1):
            file[f"data/demo_{i}/obs"], file[f"data/demo_{i}/actions"] = obs[:-1], action
            file[f"data/demo_{i}"].attrs["success"] = i % 2 == 1
    demos = read_demos(path)
    assert demos.episodes.steps.tolist() == LENGTHS[::2]
    assert empty in demos.notes[0] and "3 of 6" in demos.notes[1] and "--keep-failed" in demos.notes[1]
    assert read_demos(path, ReadOptions(keep_failed=True)).episodes.steps.tolist() == LENGTHS


def test_failed_and_empty_attempts_elsewhere(tmp_path, read_pickled):
    episodes = [{"obs": obs, "actions": action, "success": i != 1} for i, (obs, action) in enumerate(walks([5, 6, 7]))]
    nothing = [{}, {"obs": [], "actions": []}, {"obs": [np.zeros(3)], "actions": [], "success": False}]
    assert read_pickled(nothing + episodes).episodes.steps.tolist() == [5, 7]
    with pytest.raises(InputError, match=r"Every attempt .* --keep-failed"):
        read_pickled(episodes[1:2])
    (folder := tmp_path / "each").mkdir()
    for i, episode in enumerate([*episodes, nothing[1]]):
        np.savez(folder / f"episode_{i}", **episode)
    demos = read_demos(folder)
    assert demos.episodes.steps.tolist() == [5, 7] and "episode_3" in demos.notes[0]
    labelled = {"obs": np.arange(4), "action": np.ones(4), "episode": [0, 0, 1, 1], "success": [0, 0, 1, 1]}
    assert read_pickled(labelled).episodes.obs.ravel().tolist() == [2, 3]


def test_a_success_signal_drops_attempts_only_when_named(read_pickled):
    episodes = [{"obs": obs, "actions": act, "success": np.arange(len(act)) > 5} for obs, act in walks([5, 9])]
    assert len(read_pickled(episodes).episodes) == 2
    assert read_pickled(episodes, success="success").episodes.steps.tolist() == [9]


@pytest.mark.parametrize("unit", ["seconds", "nanoseconds", "dates"])
def test_dropped_frames_are_not_bridged(tmp_path, unit):
    frames, rng = [], np.random.default_rng(0)
    for i, (obs, action) in enumerate(walks([40, 40])):
        time = (np.arange(40) + rng.normal(0, 0.05, 40)) / 30
        time = {"seconds": time, "nanoseconds": 17 * 10**17 + (1e9 * time).astype(int)}.get(
            unit, pd.to_datetime(time, unit="s")
        )
        columns = {f"{role}_{j}": rows[:40, j] for role, rows in (("obs", obs), ("action", action)) for j in range(3)}
        frames.append(pd.DataFrame(columns | {"episode": i, "timestamp": time, "reward": 1}).drop(range(9, 10 + 9 * i)))
    pd.concat(frames).to_csv(path := tmp_path / "log.csv")
    demos = read_demos(path)
    assert_sound(demos, 69 - 4)
    demos.save(tmp_path / "stored.npz")
    assert (demos.episodes.is_start.sum(), Demos.load(tmp_path / "stored.npz").mean_return) == (2, 69 / 2)
    assert read_demos(path, ReadOptions(time="none")).num_transitions == 69 - 2


@pytest.mark.parametrize("flat", [False, True])
def test_a_flag_that_stays_true_is_no_termination(read_pickled, flat):
    episodes = [
        {"obs": obs[:-1], "actions": action, "terminated": np.arange(len(action)) > 23}
        for obs, action in walks([40, 25, 31, 36])
    ]
    demos = read_pickled(
        {name: np.concatenate([one[name] for one in episodes]) for name in episodes[0]} if flat else episodes
    )
    assert demos.episodes.steps.tolist() == [40, 25, 31, 36]
    assert not demos.likely_terminated().any()


def test_maniskill(tmp_path):
    with h5py.File(path := tmp_path / "trajectory.h5", "w") as file:
        for i, (obs, action) in enumerate(walks([40, 20, 30])):
            solved = np.arange(len(action)) > 23
            arrays = {"obs": obs, "actions": action, "env_states/arm": obs, "terminated": solved, "success": solved}
            file.create_group(f"traj_{i}").update(arrays)
    demos = read_demos(path)
    assert (demos.episodes.steps.tolist(), demos.likely_terminated().sum()) == ([40, 30], 0)


@pytest.mark.parametrize("form", ["step dicts", "columns", "flat"])
def test_rlds(read_pickled, form):
    def steps(obs, action):
        t, last = np.arange(len(obs)), len(action)
        flags = {"is_first": t == 0, "is_last": t == last, "is_terminal": (t == last) & (last != 25)}
        return {"observation": obs, "action": np.r_[action, [[0, 0, 0]]], "reward": 1.0 + 9 * (t == last), **flags}

    columns = [steps(*walk) for walk in walks()]
    if form == "step dicts":
        rows = [[{name: one[name][t] for name in one} for t in range(len(one["reward"]))] for one in columns]
        columns = [[row | {"observation": {"state": row["observation"], "task": "go"}} for row in one] for one in rows]
    data = [{"episode_metadata": {"file_path": "a"}, "steps": one} for one in columns]
    demos = read_pickled(
        {name: np.concatenate([one[name] for one in columns]) for name in columns[0]} if form == "flat" else data
    )
    assert_sound(demos, 182)
    assert (demos.episodes.steps.tolist(), demos.likely_terminated().sum(), demos.mean_return) == (LENGTHS, 5, 182 / 6)
