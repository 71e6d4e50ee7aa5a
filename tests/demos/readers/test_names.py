"""Observations keep their names, shapes and types, and several files are matched by them."""

import json
import pickle

import h5py
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from copt.demos.dataset import Demos, Episode
from copt.demos.minari_export import write_minari
from copt.demos.readers import ReadOptions, read_demos
from copt.errors import InputError
from copt.spaces import Part, Spaces


def forms(parts):
    return [(part.path, part.shape, part.dtype) for part in parts]


def test_dicts_and_tuples_of_each_step(read_pickled):
    steps = [{"z": np.full((2, 2), t, "f"), "arm": (np.full(3, 10.0 + t), t)} for t in range(3)]
    demos = read_pickled([{"observations": steps, "actions": np.zeros((2, 1))}])
    assert forms(demos.parts) == [(("z",), (2, 2), "float32"), (("arm", 0), (3,), "float64"), (("arm", 1), (), "int64")]
    assert demos.episodes.obs[2].tolist() == [2, 2, 2, 2, 12, 12, 12, 2]
    assert read_pickled({"obs": np.zeros((3, 2)), "actions": np.zeros(3)}).parts == ()


def test_an_image_is_known_by_its_shape_and_is_not_loaded(tmp_path):
    with h5py.File(path := tmp_path / "demos.h5", "w") as file:
        file["actions"], file["obs/rgb_gain"], file["obs/joints"] = np.ones((4, 3)), np.ones(4), np.ones((4, 3))
        file.create_dataset("obs/wrist", (4, 3, 20_000, 20_000), "u1", chunks=True)  # too large to be read
        file["range"] = np.zeros((4, 48, 64), "f")
    demos = read_demos(path)
    assert [part.name for part in demos.parts] == ["joints", "rgb_gain"]
    assert forms(demos.images) == [(("wrist",), (3, 20_000, 20_000), "uint8"), (("range",), (48, 64), "float32")]


def test_lerobot_s_cameras_are_listed(tmp_path):
    (tmp_path / "meta").mkdir(), (tmp_path / "data/chunk-000").mkdir(parents=True)
    features = {"observation.images.top": {"dtype": "video", "shape": [480, 640, 3]}}
    (tmp_path / "meta/info.json").write_text(json.dumps({"features": features}))
    columns = {"observation.state": list(np.eye(2)), "action": [0.5, 1], "episode_index": 0, "frame_index": [0, 1]}
    pd.DataFrame(columns).to_parquet(tmp_path / "data/chunk-000/file-000.parquet")
    demos = read_demos(tmp_path)
    assert forms(demos.parts + demos.images) == [
        (("state",), (2,), "float64"),
        (("images.top",), (480, 640, 3), "uint8"),
    ]
    assert not demos.ordered


@pytest.mark.parametrize("options", [{}, {"obs": "obs_*", "action": "action_*"}])
def test_files_with_their_columns_in_other_orders(tmp_path, options):
    frame = pd.DataFrame({"obs_depth": [1, 2], "obs_x": [3.5, 4], "obs_file": "a.png", "action_u": 5, "action_v": 6.5})
    frame = frame.drop(columns="obs_file") if options else frame
    frame.to_csv(tmp_path / "run_0.csv")
    frame.iloc[:, ::-1].to_csv(tmp_path / "run_1.csv")
    demos = read_demos([tmp_path / "run_0.csv", tmp_path / "run_1.csv"], ReadOptions(**options))
    assert forms(demos.parts) == [(("depth",), (), "int64"), (("x",), (), "float64")]
    assert (demos.episodes.obs.tolist(), demos.episodes.action.tolist()) == ([[1, 3.5], [2, 4]] * 2, [[5, 6.5]] * 4)
    frame.rename(columns={"obs_x": "obs_y"}).to_csv(tmp_path / "run_2.csv")
    with pytest.raises(InputError, match=r"run_2.csv: .*this file has: y \(1\). Only the first has: x"):
        read_demos(tmp_path, ReadOptions(**options))


def test_keys_in_other_orders_across_formats(tmp_path):
    a, b, action = np.ones((3, 1)), np.full((3, 2), 2), np.zeros((2, 1))
    (tmp_path / "0.pkl").write_bytes(pickle.dumps([{"obs": {"b": b, "a": a}, "actions": action}]))
    with h5py.File(tmp_path / "1.h5", "w") as file:
        file.update({"obs/a": a, "obs/b": b, "actions": action})
    read_demos(tmp_path / "1.h5").save(tmp_path / "2.npz")
    assert read_demos(tmp_path).episodes.obs.tolist() == [[2, 2, 1]] * 9
    np.savez(tmp_path / "3.npz", obs=np.zeros((3, 3)), actions=action)
    with pytest.raises(InputError, match=r"3\.npz: .*cannot be matched"):
        read_demos(tmp_path)


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_minari_with_a_tuple_in_an_unsorted_dict(tmp_path, storage):
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    eye = Box(0, 255, (32, 32, 3), np.uint8)
    space = Dict([("z", Tuple([Box(-9, 9, (2,)), Discrete(4)])), ("eye", eye), ("a", Box(-9, 9, (1,)))])
    obs = {
        "z": (np.ones((2, 2), "f"), np.array([2, 3])),
        "eye": np.zeros((2, *eye.shape), "u1"),
        "a": np.zeros((2, 1), "f"),
    }
    ends = {"rewards": [0.0], "terminations": [False], "truncations": [True]}
    episode = EpisodeBuffer(observations=obs, actions=np.zeros((1, 1), "f"), **ends)
    MinariStorage.new(tmp_path / "data", space, Box(-1, 1), data_format=storage).update_episodes([episode])
    demos = read_demos(tmp_path)
    assert [part.name for part in demos.parts] == ["z/0", "z/1", "a"]
    assert demos.episodes.obs.tolist() == [[1, 1, 2, 0], [1, 1, 3, 0]]
    assert forms(demos.images) == [(("eye",), (32, 32, 3), "uint8")]


def test_named_parts_go_through_minari_under_a_namespace(tmp_path, monkeypatch):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    parts = (
        Part(path=("z", 0), shape=(1, 2), dtype="float64"),
        Part(path=("z", 1), shape=(), dtype="int64", choices=(3,), starts=(1,)),
        Part(path=("a",), shape=(2,), dtype="int64", choices=(2, 2), starts=(0, 0)),
    )
    obs = np.array([[0.5, 1.5, 0, 0, 1, 1, 0, 0, 1], [2.5, 3.5, 1, 0, 0, 0, 1, 0, 1]])
    demos = Demos([Episode(obs, np.zeros((1, 1)), np.zeros(1))], parts=parts)
    write_minari(demos, tmp_path / "lab/arm/reach-v0", Spaces(obs_dim=9, low=(-1,), high=(1,)))
    assert list(minari.list_local_datasets()) == ["lab/arm/reach-v0"]
    assert minari.namespace.list_local_namespaces() == ["lab", "lab/arm"]
    dataset = minari.load_dataset("lab/arm/reach-v0")
    pair = Tuple([Box(-np.inf, np.inf, (1, 2), np.float64), Discrete(3, start=1)])
    assert dataset.observation_space == Dict(z=pair, a=MultiDiscrete([2, 2]))
    assert dataset[0].observations["z"][1].tolist() == [3, 1]
    back = read_demos(tmp_path / "lab/arm/reach-v0")
    assert forms(back.parts) == forms(parts)
    assert back.episodes.obs.tolist() == [[0.5, 1.5, 3, 0, 1], [2.5, 3.5, 1, 1, 1]]
