"""Recordings without actions, or with only some of the observation's parts."""

import json
import pickle
from dataclasses import replace

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import zarr
from camera_tasks import homing, seen

import copt
from copt.demos.check import check_demos, prepare_demos
from copt.demos.dataset import Demos, Episode
from copt.demos.readers import ReadOptions, read_demos
from copt.demos.record import record_demos
from copt.envs import EnvSpec
from copt.errors import InputError
from copt_service.cli import main

NONE = ReadOptions(action="none")
VECTORS = seen(parts=["position", "joints"])


def write_groups(path, episodes, prefix):
    with h5py.File(path, "w") as file:
        for i, episode in enumerate(episodes):
            file.update({f"{prefix}_{i}/{name}": values for name, values in episode.items()})


def table(episodes):
    """A row for each observation. The last of an episode has no action."""
    frames = []
    for i, episode in enumerate(episodes):
        columns = [pd.DataFrame(values).add_prefix(f"{name}_") for name, values in episode.items()]
        frames.append(pd.concat(columns, axis=1).assign(episode=i, time=lambda rows: 0.1 * rows.index))
    return pd.concat(frames)


def write_buffer(path, episodes):
    root = zarr.open_group(path, mode="w")
    root["meta/episode_ends"] = np.cumsum([len(episode["obs"]) for episode in episodes])
    for name in episodes[0]:
        root[f"data/{name}"] = np.concatenate([np.resize(one[name], (len(one["obs"]), 3)) for one in episodes])


def write_folder(path, episodes):
    path.mkdir()
    for i, episode in enumerate(episodes):
        table([episode]).drop(columns="episode").to_csv(path / f"take_{i}.csv", index=False)


def as_steps(episodes):
    return [
        [{name: values[t % len(values)] for name, values in one.items()} for t in range(len(one["obs"]))]
        for one in episodes
    ]


def by_name(episodes):
    return {name: np.array([*(one[name] for one in episodes), None], object)[:-1] for name in episodes[0]}


WRITERS = {
    "robomimic.h5": lambda path, episodes: write_groups(path, episodes, "data/demo"),
    "groups.h5": lambda path, episodes: write_groups(path, episodes, "episode"),
    "log.csv": lambda path, episodes: table(episodes).to_csv(path, index=False),
    "log.parquet": lambda path, episodes: table(episodes).to_parquet(path, index=False),
    "episodes.pkl": lambda path, episodes: path.write_bytes(pickle.dumps(episodes)),
    "steps.json": lambda path, episodes: path.write_text(json.dumps(as_steps(episodes), default=np.ndarray.tolist)),
    "ragged.npz": lambda path, episodes: np.savez(path, **by_name(episodes)),
    "cells.mat": lambda path, episodes: scipy.io.savemat(path, by_name(episodes)),
    "buffer.zarr": write_buffer,
    "takes": write_folder,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_without_actions_equals_one_whose_actions_are_ignored(tmp_path, name):
    rng = np.random.default_rng(len(name))
    obs = [rng.normal(size=(rows, 3)).astype("f") for rows in rng.integers(8, 20, size=3)]
    spoilt = [{"obs": rows, "action": rng.choice([0, np.nan, 1e9], (len(rows) - 1, 3))} for rows in obs]
    WRITERS[name](tmp_path / f"a{name}", [{"obs": rows} for rows in obs])
    WRITERS[name](tmp_path / f"b{name}", spoilt)
    plain, ignored = read_demos(tmp_path / f"a{name}"), read_demos(tmp_path / f"b{name}", NONE)
    assert (
        plain.digest()
        == ignored.digest()
        == Demos([Episode(rows, np.zeros((len(rows) - 1, 0))) for rows in obs]).digest()
    )
    assert any("Found no actions" in note for note in plain.notes)


@pytest.mark.parametrize(
    "name", ["d3rlpy.h5", "imitation", "imitation.pkl", "lerobot_v2", "lerobot_v3", "rllib_steps", "rllib_episodes"]
)
def test_other_libraries_files_keep_their_transitions(request, name):
    path = request.path.parent / "readers/fixtures" / name
    whole, ignored = read_demos(path).transitions(), read_demos(path, NONE).transitions()
    assert ignored.action.shape == (len(whole.obs), 0)
    np.testing.assert_array_equal(np.c_[ignored.obs, ignored.next_obs], np.c_[whole.obs, whole.next_obs])


def test_bare_arrays(tmp_path, capsys):
    obs = np.random.default_rng(0).normal(size=(3, 9, 2)).astype("f")
    np.savez(tmp_path / "a.npz", observations=obs, rewards=np.ones((3, 8)))
    np.savez(tmp_path / "b.npz", observations=obs)
    np.save(tmp_path / "c.npy", obs)
    (tmp_path / "d.pkl").write_bytes(pickle.dumps(list(obs)))
    for path in tmp_path.iterdir():
        assert main(["demos", "inspect", str(path), "--json"]) == 0
        facts = json.loads(capsys.readouterr().out)
        assert [facts[key] for key in ("episodes", "steps", "obs_dim", "action_dim")] == [3, 24, 2, None]
    np.savetxt(tmp_path / "e.csv", obs[0], delimiter=",")
    with pytest.raises(InputError, match="--action none"):
        read_demos(tmp_path / "e.csv")
    np.testing.assert_allclose(read_demos(tmp_path / "e.csv", NONE).episodes.obs, obs[0])


@pytest.fixture(scope="module")
def expert():
    return record_demos(homing, VECTORS, 12)


def saved(path, demos, **more):
    """The named columns of each episode, as a pickle."""
    episodes = [
        {name: one.action if at == "action" else one.obs[:, at] for name, at in more.items()} for one in demos.episodes
    ]
    path.write_bytes(pickle.dumps(episodes))
    return path


def test_actions_under_another_name_are_not_overlooked(tmp_path, expert):
    path = tmp_path / "demos.pkl"
    with pytest.raises(InputError, match=r"'joint_cmd' may hold them.*--action none"):
        read_demos(saved(path, expert, obs=slice(3), joint_cmd="action"))
    with pytest.raises(InputError, match=r"could be among thrust \(2\).*--action=NAMES.*--action=none"):
        prepare_demos(saved(path, expert, obs=slice(3), thrust="action"), VECTORS)
    assert prepare_demos(path, VECTORS, ReadOptions(action="thrust"))[0].has_actions
    assert not prepare_demos(path, VECTORS, NONE)[0].has_actions
    demos, notices = prepare_demos(saved(path, expert, obs=slice(3), marker_quality=0), VECTORS)
    assert not demos.has_actions and "not taken for actions: marker_quality (1)" in notices[0]


def test_files_with_and_without_actions_do_not_mix(tmp_path, expert):
    expert.save(tmp_path / "a.npz")
    saved(tmp_path / "b.pkl", expert, **{"obs/position": slice(2), "obs/joints": slice(2, 3)})
    with pytest.raises(InputError, match=r"a.npz has actions, but .*b.pkl has none"):
        read_demos(tmp_path)
    assert len(read_demos(tmp_path, NONE).episodes) == 24
    with pytest.raises(InputError, match="no actions are read"):
        read_demos(tmp_path / "b.pkl", ReadOptions(action_offset=1))


def test_the_check_without_actions_finds_what_it_can_and_says_what_it_cannot():
    spec = EnvSpec("Pendulum-v1")
    demos = record_demos(lambda obs: np.sign(obs[:, 2:]), spec, 4).without_actions()
    report = check_demos(demos, spec)
    assert report.summary.startswith("no problem found: ") and "actions can produce" in report.summary
    swapped = replace(demos, episodes=replace(demos.episodes, obs=demos.episodes.obs[:, [0, 2, 1]]))
    [problem] = check_demos(swapped, spec).problems
    assert "--column-order=0,2,1" in problem.message


def test_a_missing_part_is_named_and_left_at_zero(tmp_path, expert):
    path = saved(tmp_path / "demos.pkl", expert, **{"obs/joints": slice(2, 3), "action": "action"})
    demos, notices = prepare_demos(path, seen())
    assert demos.missing == ("position", "front", "wrist") and demos.episodes.frames is None
    np.testing.assert_array_equal(demos.episodes.obs, expert.episodes.obs * [0, 0, 1])
    assert any("lack these parts of the observation: position, front, wrist" in notice for notice in notices)
    demos.save(tmp_path / "fitted.npz")
    assert prepare_demos(tmp_path / "fitted.npz", seen())[0].digest() == demos.digest()
    assert prepare_demos(tmp_path / "fitted.npz", VECTORS)[0].missing == ("position",)


@pytest.mark.parametrize(
    "columns",
    [
        {"obs/joints": slice(2, 3), "obs/place": slice(2)},  # another name
        {"obs/joints": slice(2, 3), "obs/x": 0, "obs/y": 1},
        {"obs/joints": slice(2, 3), "obs/position": slice(3)},  # another size
        {"obs/speed": [0, 1, 2, 2]},  # nothing in common
        {"obs": slice(2)},  # too few columns, and no names
    ],
)
def test_what_only_looks_like_a_missing_part_is_refused(tmp_path, expert, columns):
    report = check_demos(read_demos(saved(tmp_path / "demos.pkl", expert, **columns, action="action")), VECTORS)
    assert [problem.kind for problem in report.problems] == ["shape"]


def test_the_repair_of_swapped_columns_works_where_parts_are_missing(tmp_path):
    spec = EnvSpec("dm_control/cartpole-swingup", max_episode_steps=60)
    demos = record_demos(lambda obs: np.sin(9 * obs[:, :1] + 1), spec, 3)
    path = saved(tmp_path / "demos.pkl", demos, **{"obs/position": [1, 0, 2], "action": "action"})
    [problem] = check_demos(read_demos(path), spec).problems
    assert "--column-order=1,0,2" in problem.message
    fitted, _ = prepare_demos(path, spec, ReadOptions(column_order="1,0,2"))
    assert fitted.missing == ("velocity",)
    np.testing.assert_array_equal(fitted.episodes.obs, demos.episodes.obs * [1, 1, 1, 0, 0])


def test_ignored_actions_change_no_weight(tmp_path):
    episodes = record_demos(homing, VECTORS, 6).episodes
    settings = {"width": 16, "pretrain_steps": 4, "completion_steps": 4, "learning_starts": 20, "random_steps": 20}

    def weights(name, change):
        np.savez(tmp_path / name, obs=[one.obs for one in episodes], actions=[change(one.action) for one in episodes])
        demos, _ = prepare_demos(tmp_path / name, VECTORS, NONE)
        trainer = copt.train(VECTORS, demos, hyperparameters=settings, env_steps=600, eval_episodes=1)
        assert trainer.progress.pretrain_updates == 4
        return np.concatenate([value.ravel() for key, value in trainer.learner.state().items() if "nets." in key])

    ignored = weights("true.npz", np.copy)
    np.testing.assert_array_equal(weights("corrupt.npz", lambda action: 9 - 50 * action[::-1]), ignored)
