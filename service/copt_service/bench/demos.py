"""Time and memory to import a million transitions from each binary format, and how quickly `inspect` answers."""

import json
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from copt.demos.dataset import Demos, Episode
from copt.demos.minari_export import write_minari

OBS_DIM, ACTION_DIM = 17, 6
_CHILD = """
import re, sys, time
from copt_service.cli import main
status = main(sys.argv[1:])
print(time.process_time(), re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
sys.exit(status)
"""


class Data(NamedTuple):
    """[E, T+1, d], [E, T, m] and [E, T]."""

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray

    def flat(self, *names: str) -> dict[str, np.ndarray]:
        """Observation, action, reward, last-step flag, episode and step, a row a step, under as many names as given."""
        episode, step = np.indices(self.reward.shape)
        columns: tuple[Any, ...] = (self.obs[:, :-1], self.action, self.reward, step == step.max(), episode, step)
        return {name: column.reshape(-1, *column.shape[2:]) for name, column in zip(names, columns, strict=False)}

    def episodes(self) -> Iterable[tuple[np.ndarray, ...]]:
        return zip(*self, strict=True)

    def demos(self) -> Demos:
        return Demos([Episode(*episode) for episode in zip(*self, strict=True)])


def _table(columns: dict[str, Any]) -> pa.Table:
    def lists(values: Any) -> pa.Array:
        if np.ndim(values) == 1:
            return pa.array(values)
        offsets = np.arange(len(values) + 1) * values.shape[1]
        return pa.ListArray.from_arrays(offsets, lists(values.reshape(-1, *values.shape[2:])))

    return pa.table({name: lists(values) for name, values in columns.items()})


def _hdf5(path: Path, arrays: dict[str, Any]) -> None:
    with h5py.File(path, "w") as file:
        file.update(arrays)


def _npz(path: Path, arrays: dict[str, Any]) -> None:
    with path.open("wb") as file:
        np.savez(file, **arrays)


def _imitation_arrow(path: Path, data: Data) -> None:
    table = _table(
        {"obs": data.obs, "acts": data.action, "rews": data.reward, "terminal": np.ones(len(data.obs), bool)}
    )
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=1000)


def _drq(path: Path, data: Data) -> None:
    path.mkdir()
    for i, (obs, action, reward) in enumerate(data.episodes()):
        rest = {"action": np.r_[action[:1], action], "reward": np.r_[reward[:1], reward]}
        _npz(path / f"episode_{i}.npz", {"observation": obs, "discount": np.ones(len(obs), np.float32), **rest})


def _rllib(path: Path, data: Data) -> None:
    from ray.rllib.utils.compression import pack

    columns = data.flat("obs", "actions", "rewards", "truncateds", "eps_id")
    packed = {"obs": columns.pop("obs"), "new_obs": data.obs[:, 1:].reshape(-1, OBS_DIM)}
    table = _table(columns)
    for name, rows in packed.items():
        table = table.append_column(name, pa.array(map(pack, rows), pa.large_string()))
    pq.write_table(table, path)


def _rllib_episodes(path: Path, data: Data) -> None:
    """An episode's state in msgpack, with an array for every step."""

    def steps(rows: np.ndarray) -> dict[str, Any]:
        form = {b"nd": True, b"type": rows.dtype.str, b"kind": b"", b"shape": rows.shape[1:]}
        return {"data": [form | {b"data": row.tobytes()} for row in rows], "lookback": 0}

    cells = (
        {"id_": str(i), "t_started": 0, "is_terminated": False}
        | dict(zip(("observations", "actions", "rewards"), map(steps, episode), strict=True))
        for i, episode in enumerate(data.episodes())
    )
    pq.write_table(pa.table({"item": pa.array(map(msgpack.packb, cells), pa.large_binary())}), path, 25)


def _minari_arrow(path: Path, data: Data) -> None:
    for i, (obs, action, reward) in enumerate(data.episodes()):
        flags = dict.fromkeys(("terminations", "truncations"), np.zeros(len(obs), bool))
        padded = {"actions": np.r_[action, action[:1]], "rewards": np.r_[reward, reward[:1]]}
        (folder := path / "data" / str(i)).mkdir(parents=True)
        table = _table({"observations": obs, **padded, **flags})
        with pa.ipc.new_file(str(folder / "part-0.arrow"), table.schema) as writer:
            writer.write_table(table)


def _iq_learn(path: Path, data: Data) -> None:
    obs, action, reward = ([tuple(episode) for episode in column] for column in data)
    states = {"states": [rows[:-1] for rows in obs], "next_states": [rows[1:] for rows in obs]}
    path.write_bytes(pickle.dumps({**states, "actions": action, "rewards": reward, "lengths": list(map(len, action))}))


def _by_episode(data: Data) -> list[dict[str, np.ndarray]]:
    return [dict(zip(("obs", "actions", "rewards"), episode, strict=True)) for episode in data.episodes()]


WRITERS: dict[str, Callable[[Path, Data], object]] = {
    "copt": lambda path, data: data.demos().save(path),
    "npz": lambda path, data: _npz(path, data.flat("obs", "actions", "rewards", "dones")),
    "d4rl": lambda path, data: _hdf5(path, data.flat("observations", "actions", "rewards", "terminals")),
    "minari": lambda path, data: write_minari(data.demos(), path),
    "minari_arrow": _minari_arrow,
    "robomimic": lambda path, data: _hdf5(
        path, {f"data/demo_{i}/{key}": value for i, demo in enumerate(_by_episode(data)) for key, value in demo.items()}
    ),
    "imitation_arrow": _imitation_arrow,
    "lerobot": lambda path, data: pq.write_table(
        _table(data.flat("observation.state", "action", "next.reward", "next.done", "episode_index", "frame_index")),
        path,
    ),
    "drq": _drq,
    "copt_ail": lambda path, data: path.write_bytes(pickle.dumps([None, data.obs[:, :-1].copy(), *data[1:]])),
    "episode_dicts": lambda path, data: path.write_bytes(pickle.dumps(_by_episode(data))),
    "step_lists": lambda path, data: path.write_bytes(
        pickle.dumps([{key: list(rows) for key, rows in episode.items()} for episode in _by_episode(data)])
    ),
    "rllib_packed": _rllib,
    "rllib_episodes": _rllib_episodes,
    "iq_learn": _iq_learn,
}
_WITH_NEXT_OBS = ("rllib_packed", "iq_learn")
_PICKLED_STEPS = (
    "step_lists",
    "rllib_episodes",
    *_WITH_NEXT_OBS,
)  # slow to write, so left out of the largest and the quick runs


def measure(quick: bool) -> dict[str, Any]:
    """Memory is the whole process's peak, the interpreter and its libraries included."""
    usual = [name for name in WRITERS if name not in _PICKLED_STEPS]
    figures = {"inspect_small": {name: run_case(name, 2, 100, "inspect") for name in ("npz", "d4rl", "lerobot")}}
    if quick:
        return figures | {"million": {name: run_case(name, 1000, 1000) for name in ("npz", "d4rl", "lerobot")}}
    return figures | {
        "million": {name: run_case(name, 1000, 1000) for name in WRITERS},
        "ten_thousand_20_step_episodes": {name: run_case(name, 10_000, 20) for name in usual},
        "ten_million": {name: run_case(name, 10_000, 1000) for name in usual},
    }


def run_case(name: str, episodes: int, steps: int, command: str = "import") -> dict[str, float]:
    """Write random episodes in one format, and run the command on them in a new process."""
    rng = np.random.default_rng(0)
    shapes = (steps + 1, OBS_DIM), (steps, ACTION_DIM), (steps,)
    data = Data(*(rng.random((episodes, *shape), np.float32) for shape in shapes))
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "demos")
        WRITERS[name](path, data)
        file_mb = sum(file.stat().st_size for file in Path(scratch).rglob("*")) / 1e6
        out = ["--out", f"{scratch}/out.npz"] if command == "import" else []
        start = time.perf_counter()
        printed = subprocess.check_output([sys.executable, "-c", _CHILD, "demos", command, str(path), "--json", *out])
        wall = time.perf_counter() - start
    facts, usage = printed.splitlines()
    if json.loads(facts)["steps"] != episodes * steps:
        raise RuntimeError(f"{name} was misread: {facts!r}")
    cpu, peak_kb = map(float, usage.split())
    data_mb = (sum(column.nbytes for column in data) + data.obs.nbytes * (name in _WITH_NEXT_OBS)) / 1e6
    return {
        "wall_s": round(wall, 2),
        "cpu_s": round(cpu, 2),
        "peak_mb": round(peak_kb * 1024 / 1e6),
        "data_mb": round(data_mb),
        "file_mb": round(file_mb),
    }
