"""Random demonstrations of any size, in each binary format's layout."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from copt.demos.dataset import NOT_TERMINATED, Demos, Episodes
from copt.demos.minari_export import write_minari

OBS_DIM, ACTION_DIM = 17, 6


def random_episodes(count: int, steps: int, uneven: bool = True) -> Episodes:
    """An even `count` of episodes of `steps` steps; if `uneven`, in turn a fifth more and a fifth fewer."""
    random: Callable[[Any], Any] = partial(np.random.default_rng(0).random, dtype=np.float32)
    return Episodes(
        obs=random((count * (steps + 1), OBS_DIM)),
        action=random((count * steps, ACTION_DIM)),
        reward=random(count * steps),
        steps=steps + np.resize([1, -1], count) * (steps // 5) * uneven,
        has_final=np.ones(count, bool),
        ending=np.full(count, NOT_TERMINATED),
    )


def _flat(data: Episodes, **names: str) -> dict[str, np.ndarray]:
    """A row a step. Each keyword is a column to include, and its value the name to give it."""
    episode = np.repeat(np.arange(len(data)), data.steps)
    row = np.arange(len(episode))
    step = row - data.step_edges[episode]
    columns = {"action": data.action, "reward": data.reward, "episode": episode, "step": step}
    columns |= {"first": step == 0, "last": step == data.steps[episode] - 1, "never": step < 0}
    columns |= {key: data.obs[row + episode + ahead] for ahead, key in enumerate(("obs", "next_obs")) if key in names}
    return {name: np.asarray(columns[key]) for key, name in names.items()}


def _dicts(data: Iterable[Any], **names: str) -> Iterator[dict[str, np.ndarray]]:
    """Likewise, an episode at a time. `all_obs` includes the final observation."""
    for one in data:
        columns = {"all_obs": one.obs, "obs": one.obs[:-1], "next_obs": one.obs[1:], "action": one.action}
        columns |= {"reward": one.reward, "last": np.arange(len(one.action), 0, -1) == 1}
        yield {name: columns[key] for key, name in names.items()}


def _lists(values: np.ndarray, edges: np.ndarray | None = None) -> pa.Array:
    """Nested Arrow lists, with the rows grouped by `edges` if given."""
    if edges is not None:
        return pa.ListArray.from_arrays(edges, _lists(values))
    if values.ndim == 1:
        return pa.array(values)
    return _lists(values.ravel(), np.arange(len(values) + 1) * values.shape[1])


def _table(columns: dict[str, Any]) -> pa.Table:
    return pa.table({name: _lists(values) for name, values in columns.items()})


def _hdf5(path: Path, arrays: dict[str, Any]) -> None:
    with h5py.File(path, "w") as file:
        file.update(arrays)


def _npz(path: Path, arrays: dict[str, Any], save: Callable[..., None] = np.savez) -> None:
    with path.open("wb") as file:
        save(file, **arrays)


def _pickle(path: Path, tree: Any, protocol: int = 4) -> None:
    path.write_bytes(pickle.dumps(tree, protocol))


def _d4rl(path: Path, data: Episodes) -> None:
    names = {"obs": "observations", "next_obs": "next_observations", "action": "actions", "reward": "rewards"}
    _hdf5(path, _flat(data, **names, never="terminals", last="timeouts"))


def _d3rlpy(path: Path, data: Episodes) -> None:
    episodes = _dicts(data, obs="observations", action="actions", reward="rewards")
    arrays = {
        f"{key}_{i}": value for i, one in enumerate(episodes) for key, value in (one | {"terminated": False}).items()
    }
    _hdf5(path, arrays | {"columns": ["observations", "actions", "rewards", "terminated"], "num_episodes": len(data)})


def _robomimic(path: Path, data: Episodes) -> None:
    arrays: dict[str, Any] = {}
    for i, one in enumerate(_dicts(data, obs="obs", next_obs="next_obs", action="actions", reward="rewards")):
        for group in "obs", "next_obs":
            one[f"{group}/eef"], one[f"{group}/object"] = np.split(one.pop(group), [7], axis=1)
        arrays |= {f"data/demo_{i}/{key}": value for key, value in one.items()}
    _hdf5(path, arrays)


def _imitation_npz(path: Path, data: Episodes) -> None:
    ends = {"indices": data.step_edges[1:-1], "terminal": data.has_final}
    _npz(path, {"obs": data.obs, "acts": data.action, "rews": data.reward, **ends}, np.savez_compressed)


def _imitation_arrow(path: Path, data: Episodes) -> None:
    steps = {name: _lists(rows, data.step_edges) for name, rows in _flat(data, action="acts", reward="rews").items()}
    table = pa.table({"obs": _lists(data.obs, data.obs_edges), **steps, "terminal": data.has_final})
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=1000)


def _minari_arrow(path: Path, data: Episodes) -> None:
    for i, one in enumerate(_dicts(data, action="actions", reward="rewards", last="truncations")):
        padded = {name: np.r_[rows, rows[:1]] for name, rows in one.items()}
        table = _table({"observations": data[i].obs, **padded, "terminations": np.zeros_like(padded["truncations"])})
        (folder := path / "data" / str(i)).mkdir(parents=True)
        with pa.ipc.new_file(str(folder / "part-0.arrow"), table.schema) as writer:
            writer.write_table(table)


def _drq(path: Path, data: Episodes) -> None:
    path.mkdir()
    for i, one in enumerate(_dicts(data, action="action", reward="reward")):
        padded = {name: np.r_[rows[:1], rows] for name, rows in one.items()}
        arrays = {"observation": data[i].obs, **padded, "discount": np.ones_like(padded["reward"])}
        _npz(path / f"episode_{i}.npz", arrays, np.savez_compressed)


def _lerobot(data: Episodes) -> pa.Table:
    names = {"obs": "observation.state", "action": "action", "reward": "next.reward", "last": "next.done"}
    return _table(_flat(data, **names, episode="episode_index", step="frame_index"))


def _lerobot_v2(path: Path, data: Episodes) -> None:
    path.mkdir()
    table = _lerobot(data)
    for i, steps in enumerate(data.steps):
        pq.write_table(table.slice(data.step_edges[i], steps), path / f"episode_{i:06}.parquet")


def _parquet(path: Path, data: Episodes) -> None:
    columns = _flat(data, obs="obs", next_obs="next_obs", action="action", reward="reward", episode="episode")
    for name in "obs", "next_obs", "action":
        columns |= {f"{name}_{i}": values for i, values in enumerate(columns.pop(name).T)}
    pq.write_table(pa.table(columns), path)


def _copt_ail(path: Path, data: Episodes) -> None:
    columns = _flat(data, obs="obs", action="action", reward="reward").values()
    _pickle(path, [None, *(rows.reshape(len(data), -1, *rows.shape[1:]) for rows in columns)])


def _rllib_steps(path: Path, data: Episodes, packed: bool) -> None:
    from ray.rllib.utils.compression import pack

    table = _table(_flat(data, action="actions", reward="rewards", last="truncateds", episode="eps_id"))
    for name, rows in _flat(data, obs="obs", next_obs="new_obs").items():
        cells = pa.array(map(pack, rows), pa.large_string()) if packed else _lists(rows)
        table = table.append_column(name, cells)
    pq.write_table(table, path)


def _rllib_episodes(path: Path, data: Episodes) -> None:
    """An episode's state in msgpack, with an array for every step."""

    def steps(rows: np.ndarray) -> dict[str, Any]:
        form = {b"nd": True, b"type": rows.dtype.str, b"kind": b"", b"shape": rows.shape[1:]}
        return {"data": [form | {b"data": row.tobytes()} for row in rows], "lookback": 0}

    cells = (
        {"id_": str(i), "t_started": 0, "is_terminated": False} | {key: steps(rows) for key, rows in one.items()}
        for i, one in enumerate(_dicts(data, all_obs="observations", action="actions", reward="rewards"))
    )
    pq.write_table(pa.table({"item": pa.array(map(msgpack.packb, cells), pa.large_binary())}), path, 25)


def _step_lists(path: Path, data: Episodes, convert: Callable[[Any], list] = list) -> None:
    columns = _dicts(data, all_obs="obs", action="actions", reward="rewards")
    _pickle(path, [{name: convert(rows) for name, rows in one.items()} for one in columns])


def _dict_observations(rows: np.ndarray) -> list[Any]:
    return [{"a": row[:7], "b": row[7:]} for row in rows] if rows.shape[1:] == (OBS_DIM,) else list(rows)


def _iq_learn(path: Path, data: Episodes, protocol: int = 4) -> None:
    """A step's next state is the same object as the next step's state."""
    obs = [tuple(one.obs) for one in data]
    columns = {
        "states": [rows[:-1] for rows in obs],
        "next_states": [rows[1:] for rows in obs],
        "actions": [tuple(one.action) for one in data],
        "rewards": [tuple(one["reward"]) for one in _dicts(data, reward="reward")],
        "dones": [tuple(one["last"].tolist()) for one in _dicts(data, last="last")],
        "lengths": data.steps.tolist(),
    }
    _pickle(path, columns, protocol)


_STEPS = {"obs": "obs", "action": "actions", "reward": "rewards"}
WRITERS: dict[str, Callable[[Path, Episodes], object]] = {
    "copt": lambda path, data: Demos(data).save(path),
    "npz": lambda path, data: _npz(path, _flat(data, **_STEPS, next_obs="next_obs", last="dones")),
    "stable_baselines": lambda path, data: _npz(path, _flat(data, **_STEPS, first="episode_starts")),
    "imitation_npz": _imitation_npz,
    "imitation_arrow": _imitation_arrow,
    "drq": _drq,
    "d4rl": _d4rl,
    "d3rlpy": _d3rlpy,
    "robomimic": _robomimic,
    "minari": lambda path, data: write_minari(Demos(data), path),
    "minari_arrow": _minari_arrow,
    "lerobot_v2": _lerobot_v2,
    "lerobot_v3": lambda path, data: pq.write_table(_lerobot(data), path),
    "parquet": _parquet,
    "rllib_plain": partial(_rllib_steps, packed=False),
    "rllib_packed": partial(_rllib_steps, packed=True),
    "rllib_episodes": _rllib_episodes,
    "copt_ail": _copt_ail,
    "pairs": lambda path, data: _pickle(path, [(one.obs, one.action) for one in data]),
    "episode_dicts": lambda path, data: _pickle(path, list(_dicts(data, **_STEPS, next_obs="next_obs"))),
    "step_lists": _step_lists,
    "float_lists": partial(_step_lists, convert=np.ndarray.tolist),
    "step_dicts": partial(_step_lists, convert=_dict_observations),
    "iq_learn": _iq_learn,
    "iq_learn_protocol_3": partial(_iq_learn, protocol=3),
}
EVEN_ONLY = ("copt_ail",)
