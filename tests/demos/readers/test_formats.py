"""Every format gives back the same three episodes."""

import gzip
import json
import pickle
import shutil
from collections import defaultdict

import gymnasium
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from copt.demos.minari_export import write_minari
from copt.demos.readers import ReadOptions, read_demos
from copt.spaces import Spaces

UNFLAGGED, UNKNOWN = (False,) * 3, (None,) * 3


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file[name] = values
    return path


@pytest.mark.parametrize(
    ("name", "format", "expected"),
    [
        ("imitation", "imitation", {"terminated": (None, False, False)}),
        ("imitation.pkl", "imitation", {"terminated": (None, False, False)}),
        ("d3rlpy.h5", "d3rlpy", {"final": False}),
        ("d3rlpy_tuple.h5", "d3rlpy", {"final": False}),
        ("lerobot_v2", "lerobot", {"final": False, "terminated": UNFLAGGED}),
        ("lerobot_v3", "lerobot", {"final": False, "terminated": UNFLAGGED}),
        ("rllib_episodes", "rllib", {"actions": False}),
        ("rllib_steps", "rllib", {"actions": False}),
        ("rllib_plain", "rllib", {"actions": False}),
    ],
)
def test_files_written_by_their_own_library(fixtures, truth, name, format, expected):
    demos = read_demos(fixtures / name)
    assert (demos.format, demos.action_dim) == (format, 2)
    truth.check(demos, **expected)


@pytest.mark.parametrize("packed", [[], ["obs", "new_obs"]])
@pytest.mark.parametrize("multi_agent", [False, True])
def test_rllib_json(tmp_path, truth, packed, multi_agent):
    from ray.rllib.offline import JsonWriter
    from ray.rllib.policy.sample_batch import SampleBatch

    flat = truth.flat
    batch = SampleBatch(
        obs=flat.obs,
        new_obs=flat.next_obs,
        actions=flat.action,
        rewards=flat.reward,
        terminateds=flat.terminated,
        truncateds=flat.truncated,
        eps_id=9 - flat.episode,
    )
    writer = JsonWriter(str(tmp_path), compress_columns=packed)
    for part in batch[:2], batch[2:6], batch[6:]:
        writer.write(part.as_multi_agent() if multi_agent else part)
    writer.cur_file.close()
    truth.check(read_demos(tmp_path))


def test_ray_s_pickled_tensor_types_are_not_loaded(tmp_path, truth):
    """Ray 2.49 to 2.54 wrote them, and once `ray.data` is imported Arrow would pass them to Ray."""
    import ray.data  # noqa: F401

    flat = truth.flat
    tensor = {"ARROW:extension:name": "ray.data.arrow_tensor_v2", "ARROW:extension:metadata": pickle.dumps((3,))}
    fields = [pa.field(name, pa.large_list(pa.float32()), metadata=tensor) for name in ("obs", "new_obs")]
    table = pa.table({"actions": list(flat.action), "rewards": flat.reward, "eps_id": flat.episode})
    for field, rows in zip(fields, (flat.obs, flat.next_obs), strict=True):
        table = table.append_column(field, pa.array(list(rows), field.type))
    pq.write_table(table, tmp_path / "steps.parquet")
    truth.check(read_demos(tmp_path), terminated=UNFLAGGED)


@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("kind", ["box", "dict", "tuple"])
def test_minari(tmp_path, truth, storage, kind):
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    def box(size):
        return gymnasium.spaces.Box(-1000, 1000, (size,))

    space, split = {
        "box": (box(3), lambda obs: obs),
        "dict": (gymnasium.spaces.Dict({"z": box(2), "a": box(1)}), lambda obs: {"z": obs[:, 1:], "a": obs[:, :1]}),
        "tuple": (gymnasium.spaces.Tuple([box(1), box(2)]), lambda obs: (obs[:, :1], obs[:, 1:])),
    }[kind]
    ends = [np.arange(len(reward)) == len(reward) - 1 for reward in truth.reward]
    MinariStorage.new(tmp_path / "data", space, box(2), data_format=storage).update_episodes(
        EpisodeBuffer(
            observations=split(truth.obs[i]),
            actions=truth.action[i],
            rewards=truth.reward[i],
            terminations=end & (i == 0),
            truncations=end & (i > 0),
            infos={"clock": np.arange(len(end) + 1)},
        )
        for i, end in enumerate(ends)
    )
    demos = read_demos(tmp_path)
    assert demos.format == "minari"
    truth.check(demos)


def test_minari_loads_our_export(tmp_path, monkeypatch, fixtures, truth):
    import minari

    spaces = Spaces(obs_dim=3, low=(-300, -300), high=(0, 0))
    assert write_minari(read_demos(fixtures / "imitation"), tmp_path / "ours-v0", spaces) == []
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    dataset = minari.load_dataset("ours-v0")
    assert (dataset.total_steps, dataset.action_space) == (9, gymnasium.spaces.Box(-300, 0, (2,)))
    for episode, obs in zip(dataset, truth.obs, strict=True):
        np.testing.assert_array_equal(episode.observations, obs)
    truth.check(read_demos(tmp_path / "ours-v0"))


def test_export_invents_no_final_observation(tmp_path, read_arrays, truth):
    import minari

    flat = truth.flat
    demos = read_arrays(obs=flat.obs, actions=flat.step % 2, terminated=flat.terminated, truncated=flat.truncated)
    assert len(write_minari(demos, tmp_path / "ours-v0")) == 3
    dataset = minari.MinariDataset(tmp_path / "ours-v0/data")
    assert [(len(episode), episode.terminations.any()) for episode in dataset] == [(2, False), (4, False)]
    assert dataset.action_space == gymnasium.spaces.Discrete(2)


def test_d4rl_and_d3rlpy_1(tmp_path, truth):
    flat = truth.flat

    def read(**more):
        base = {"observations": flat.obs, "actions": flat.action, "rewards": flat.reward, "metadata/name": "SAC"}
        return read_demos(write_hdf5(tmp_path / "data.h5", base | more))

    truth.check(read(terminals=flat.terminated, timeouts=flat.truncated, next_observations=flat.next_obs))
    truth.check(read(terminals=flat.terminated, timeouts=flat.truncated), final=False)
    truth.check(read(terminals=flat.done), final=False, terminated=UNKNOWN)
    truth.check(read(terminals=1.0 * flat.terminated, episode_terminals=1.0 * flat.done), final=False)
    truth.check(read(terminals=flat.done, episode_terminals=flat.done), final=False, terminated=UNKNOWN)


def test_robomimic(tmp_path, truth):
    arrays = {"mask/valid": np.array([b"demo_10"])}
    for number, obs, action, reward in zip((1, 2, 10), truth.obs, truth.action, truth.reward, strict=True):
        demo = {"actions": action, "rewards": reward, "dones": reward > 1, "states": np.zeros((len(action), 7))}
        for group, rows in ("obs", obs[:-1]), ("next_obs", obs[1:]):
            image = np.zeros((len(rows), 64, 64, 3), np.uint8)
            demo |= {f"{group}/eef": rows[:, :1], f"{group}/object": rows[:, 1:], f"{group}/agentview_image": image}
        arrays |= {f"data/demo_{number}/{name}": values for name, values in demo.items()}
    path = write_hdf5(tmp_path / "low_dim.hdf5", arrays)
    demos = read_demos(path)
    truth.check(demos, terminated=UNFLAGGED)
    assert demos.format == "robomimic" and "obs/eef, obs/object" in demos.notes[-1]
    (chosen,) = read_demos(path, ReadOptions(obs="object,eef", subset="valid")).episodes
    np.testing.assert_array_equal(chosen.obs, truth.obs[2][:, [1, 2, 0]])
    filmed = read_demos(path, ReadOptions(obs="agentview_image"))
    assert (filmed.obs_dim, [part.name for part in filmed.images]) == (0, ["agentview_image"])


def test_drq_drops_the_dummy_row_and_sorts_files_by_number(tmp_path, truth):
    for number, obs, action, reward in zip((1, 2, 10), truth.obs, truth.action, truth.reward, strict=True):
        np.savez_compressed(
            tmp_path / f"episode_{number}_{len(action)}.npz",
            observation=obs,
            action=np.r_[[[0, 0]], action],
            reward=np.r_[0, reward][:, None],
            discount=np.r_[np.ones(len(action)), number != 1][:, None],
            physics=2 * obs,
        )
    (tmp_path / "config.json").write_text('{"seed": 1}')
    for path in tmp_path, tmp_path / "episode_*.npz":
        demos = read_demos(path)
        truth.check(demos)
        np.testing.assert_array_equal(demos.episodes.state, 2 * demos.episodes.obs)


def test_npz_layouts(read_arrays, truth):
    flat, ragged = truth.flat, lambda parts: np.fromiter(parts, object)
    rest = {"actions": flat.action, "rewards": flat.reward}
    baselines = read_arrays(obs=flat.obs, episode_starts=flat.step == 0, episode_returns=[6, 1, 15], **rest)
    assert baselines.format == "stable-baselines"
    truth.check(baselines, final=False, terminated=UNFLAGGED)
    all_obs = np.concatenate(truth.obs)
    imitation = read_arrays(obs=all_obs, acts=flat.action, rews=flat.reward, indices=[3, 4], terminal=[1, 0, 0])
    truth.check(imitation, terminated=(None, False, False))
    truth.check(read_arrays(observations=all_obs, dones=flat.done, **rest), terminated=UNKNOWN)
    truth.check(read_arrays(states=flat.obs, episode_ends=[3, 4, 9], **rest), final=False, terminated=UNFLAGGED)
    by_episode = read_arrays(obs=ragged(truth.obs), actions=ragged(truth.action), rewards=ragged(truth.reward))
    truth.check(by_episode, terminated=UNFLAGGED)
    named = read_arrays(
        {"obs": "x", "action": "u", "reward": "r", "episode": "run"},
        x=flat.obs,
        u=flat.action,
        r=flat.reward,
        run=flat.episode,
    )
    truth.check(named, final=False, terminated=UNFLAGGED)


@pytest.mark.parametrize("container", [list, tuple])
def test_copt_ail_pickle_moves_rewards_back_a_step(read_pickled, container):
    states, rewards = np.arange(24.0).reshape(2, 4, 3), np.array([[0, 1, 2, 3], [0, 4, 5, 6]])
    demos = read_pickled(container([np.zeros((2, 4, 9, 84, 84), np.uint8), states, -states[..., :2], rewards]))
    assert (demos.format, demos.num_transitions, demos.mean_return) == ("copt-ail", 6, 10.5)
    assert demos.episodes[1].reward.tolist() == [4, 5, 6, 0]
    np.testing.assert_array_equal(demos.episodes[1].obs, states[1])


@pytest.mark.parametrize("how", ["pkl", "npy", "pt", "old pt", "tensors in a pickle"])
def test_iq_learn(tmp_path, truth, how):
    data, path = defaultdict(list), tmp_path / "experts.npy"
    for obs, action, reward in zip(truth.obs, truth.action, truth.reward, strict=True):
        steps = {"states": obs[:-1], "next_states": obs[1:], "actions": action, "rewards": reward}
        for name, values in (steps | {"dones": reward == len(reward)}).items():
            data[name].append(tuple(values))
        data["lengths"].append(len(action))
    if how == "pkl":
        path.write_bytes(pickle.dumps(data))
    elif how == "npy":
        np.save(path, data)
    else:
        import torch

        padded = {
            name: torch.nn.utils.rnn.pad_sequence([torch.tensor(np.array(part)) for part in parts]).transpose(0, 1)
            for name, parts in data.items()
            if name != "lengths"
        } | {"lengths": torch.tensor(data["lengths"])}
        if how.endswith("pt"):
            torch.save(padded, path, _use_new_zipfile_serialization=how == "pt")
        else:
            path.write_bytes(pickle.dumps(padded))
    demos = read_demos(path)
    assert demos.format == "iq-learn"
    truth.check(demos, terminated=UNKNOWN)


def test_lists_of_episodes_and_of_steps(tmp_path, read_pickled, truth):
    columns = zip(truth.obs, truth.action, truth.reward, strict=True)
    episodes = [{"observations": obs, "actions": action, "rewards": reward} for obs, action, reward in columns]
    flat = vars(truth.flat)
    steps = [{name: values[i] for name, values in flat.items()} for i in range(9)]
    truth.check(read_pickled(episodes), terminated=UNFLAGGED)
    truth.check(read_pickled(dict(enumerate(episodes))), terminated=UNFLAGGED)
    truth.check(read_pickled(steps))
    truth.check(read_pickled([steps[:3], steps[3:4], steps[4:]]))
    keyed = [{**one, "observations": [{"z": row[0], "a": row[1:]} for row in one["observations"]]} for one in episodes]
    truth.check(read_pickled(keyed), terminated=UNFLAGGED)
    truth.check(read_pickled(gzip.compress(pickle.dumps(episodes))), terminated=UNFLAGGED)
    truth.check(read_pickled(json.dumps(episodes, default=np.ndarray.tolist, indent=1).encode()), terminated=UNFLAGGED)
    lines = "\n".join(json.dumps(step, default=lambda value: value.tolist()) for step in steps)
    truth.check(read_pickled(lines.encode()))


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize(("count", "steps"), [(2, 300), (300, 2), (300, 1)])
def test_pickles_of_many_steps(tmp_path, read_pickled, protocol, count, steps):
    rng = np.random.default_rng(0)
    obs, action = rng.random((count, steps + 1, 3), np.float32), rng.random((count, steps, 2), np.float32)
    episodes = [{"obs": rows, "actions": acts} for rows, acts in zip(obs, action, strict=True)]
    by_step = [
        {"obs": rows[t], "action": acts[t], "next_obs": rows[t + 1], "done": t == steps - 1}
        for rows, acts in zip(obs, action, strict=True)
        for t in range(steps)
    ]
    for tree in (
        episodes,
        by_step,
        [by_step[i : i + steps] for i in range(0, len(by_step), steps)],
        [one | {"obs": [{"z": row[0], "a": row[1:]} for row in one["obs"]]} for one in episodes],
        [{name: rows.tolist() for name, rows in one.items()} for one in episodes],
        {"obs": [tuple(rows) for rows in obs], "actions": [tuple(acts) for acts in action]},
        list(zip(obs, action, strict=True)),
    ):
        np.save(tmp_path / "demos.npy", np.fromiter(tree, object) if isinstance(tree, list) else tree)
        for demos in read_pickled(pickle.dumps(tree, protocol)), read_demos(tmp_path / "demos.npy"):
            assert demos.episodes.steps.tolist() == [steps] * count
            np.testing.assert_array_equal(demos.episodes.obs, np.concatenate(obs))
            np.testing.assert_array_equal(demos.episodes.action, np.concatenate(action))


@pytest.mark.parametrize("count", [1, 2, 3, 4])
@pytest.mark.parametrize("pair", [tuple, list])
def test_pairs(read_pickled, count, pair):
    obs = np.arange(count * 15.0).reshape(count, 5, 3)
    action = -obs[:, :4, :2]
    for data in pair([obs, action]), pair([list(obs), list(action)]), list(map(pair, zip(obs, action, strict=True))):
        demos = read_pickled(data)
        assert (demos.format, len(demos.episodes)) == ("pairs", count)
        np.testing.assert_array_equal(demos.transitions().next_obs, obs[:, 1:].reshape(-1, 3))
    assert read_pickled(pair([obs[0], -obs[0]])).num_transitions == 4


@pytest.mark.parametrize("write", [pq.write_table, pyarrow.feather.write_feather])
def test_tables(tmp_path, truth, write):
    flat, path = truth.flat, tmp_path / "log"
    scalars = {f"obs_{i}": flat.obs[:, i] for i in range(3)} | {f"next_obs_{i}": flat.next_obs[:, i] for i in range(3)}
    rest = {"action": list(flat.action), "reward": flat.reward, "terminated": flat.terminated}
    write(pa.table(scalars | rest | {"Episode ID": [f"run {i}" for i in flat.episode]}), path)
    truth.check(read_demos(path))
    by_episode = {"obs": [obs.tolist() for obs in truth.obs], "actions": [action.tolist() for action in truth.action]}
    write(pa.table(by_episode | {"rewards": truth.reward, "terminated": [True, False, False]}), path)
    truth.check(read_demos(path))


def test_the_format_option_overrides_recognition(read_arrays):
    columns = dict.fromkeys(["observation", "action", "reward", "discount"], np.arange(4.0))
    assert read_arrays(**columns).episodes.action[0] == 1
    assert read_arrays({"format": "table"}, **columns).episodes.action[0] == 0


def test_a_folder_of_bare_arrays(tmp_path, truth):
    np.savetxt(tmp_path / "expert_observations.csv", truth.flat.obs)
    np.savetxt(tmp_path / "expert_actions.csv", truth.flat.action, delimiter=",")
    np.savetxt(tmp_path / "rewards.txt", truth.flat.reward)
    np.save(tmp_path / "dones.npy", truth.flat.done)
    truth.check(read_demos(tmp_path), final=False, terminated=UNKNOWN)


def test_a_folder_of_mixed_formats_whatever_its_name(tmp_path, fixtures):
    folder = shutil.copytree(fixtures / "imitation", tmp_path / "final[1].npz")
    shutil.copy(fixtures / "d3rlpy.h5", folder)
    demos = read_demos(folder)
    assert (demos.format, len(demos.episodes), demos.num_transitions) == ("d3rlpy+imitation", 6, 15)
