"""Hostile and damaged files: no code runs, nothing huge is allocated, and the message says what is wrong."""

import base64
import gzip
import json
import os
import pickle
import zipfile

import h5py
import lz4.frame
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from copt.demos import limits
from copt.demos.readers import read_demos
from copt.errors import InputError


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def packed(value):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value))).decode()


@pytest.mark.parametrize("container", ["pkl", "npy", "npz", "pt", "json", "parquet"])
def test_code_in_a_pickle_never_runs(tmp_path, container):
    path, witness = tmp_path / f"demos.{container}", tmp_path / "ran"
    data = {"obs": np.array([Call(os.mkdir, (str(witness),))]), "actions": [0]}
    if container == "pkl":
        path.write_bytes(pickle.dumps(data))
    elif container == "npy":
        np.save(path, data)
    elif container == "npz":
        np.savez(path, **data)
    elif container == "pt":
        import torch

        torch.save(data, path)
    elif container == "json":
        path.write_text(json.dumps({**data, "type": "SampleBatch", "obs": packed(data["obs"])}))
    else:  # behind an innocent first cell
        pq.write_table(pa.table({"eps_id": [0, 0], "actions": [0, 0], "obs": [packed(np.ones(1)), packed(data)]}), path)
    with pytest.raises(InputError, match="mkdir, which is not on the allow-list"):
        read_demos(path)
    assert not witness.exists()


@pytest.mark.parametrize("nested", [False, True])
def test_ray_s_pickled_arrow_cells_never_run(tmp_path, nested):
    """Once `ray.data` is imported, turning such a cell into a Python value unpickles it."""
    from ray.data.extensions import ArrowPythonObjectArray

    path, witness = tmp_path / "demos.arrow", tmp_path / "ran"
    cells = ArrowPythonObjectArray.from_objects([Call(os.mkdir, (str(witness),))])
    table = pa.table({"item": pa.ListArray.from_arrays([0, 1], cells) if nested else cells})
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table)
    with pytest.raises(InputError, match="'item' must hold plain text or bytes"):
        read_demos(path)
    assert not witness.exists()


def test_unused_pickles_stay_closed(read_arrays):
    demos = read_arrays(obs=np.ones(3), acts=[0, 1], infos=[Call(print, ())] * 2, indices=[], terminal=[True])
    assert demos.num_transitions == 2


def doubled(container, times):
    node = container([0.0])
    for _ in range(times):
        node = container([node] * 8)
    return node


BOMBS = {
    "shared lists": (pickle.dumps({"obs": doubled(list, 20)}), "limit"),
    "a shared array": (pickle.dumps([{"obs": np.zeros(10**5), "action": [0]}] * 10**4), "limit"),
    "shared steps": (pickle.dumps([rows := list(np.zeros((10**3, 250))), *(rows[:] for _ in range(400))]), "limit"),
    "deep lists": (b"\x80\x04" + b"]" * 10**5 + b"a" * (10**5 - 1) + b".", "nested deeper"),
    "a cycle": (b"\x80\x04]\x94h\x00a.", "contains itself"),
    "a deep key": (b"\x80\x04})" + b"\x85" * 10**5 + b"Ns.", "dictionary key"),
    "a costly key": (b"\x80\x02}" + pickle.dumps(doubled(tuple, 20), 2)[2:-1] + b"Ns.", "dictionary key"),
    "a far memo": (b"\x80\x04Nr\xff\xff\xff\x7f.", "neither"),
    "a long claim": (b"\x80\x04\x8e" + (2**50).to_bytes(8, "little") + b".", "truncated"),
    "a huge ndarray": (pickle.dumps(Call(np.ndarray, ((10**12,),))), "damaged"),
    "forged pointers": (pickle.dumps(Call(np.ndarray, ((1,), np.dtype(object), b"A" * 8))), "damaged"),
    "huge bytes": (pickle.dumps(Call(bytes, (10**12,))), "damaged"),
    "deep JSON": (b"[" * 10**5, "nested deeper"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_bombs(read_pickled, name):
    content, message = BOMBS[name]
    with pytest.raises(InputError, match=message):
        read_pickled(content)


def test_a_declared_size_is_refused_before_reading(tmp_path):
    with zipfile.ZipFile(tmp_path / "big.npz", "w") as archive:
        for name in "obs.npy", "actions.npy":
            with archive.open(name, "w") as member:
                np.lib.format.write_array_header_1_0(
                    member, {"descr": "<f4", "fortran_order": False, "shape": (10**11,)}
                )
    with h5py.File(tmp_path / "big.h5", "w") as file:
        for name in "obs", "actions":
            file.create_dataset(name, (10**8, 4), "f4", chunks=True)
    for name, message in ("big.npz", "limit of 8 GiB"), ("big.h5", "100 times"):
        with pytest.raises(InputError, match=message):
            read_demos(tmp_path / name)


def test_compression_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FREE_BYTES", 2**20)
    columns = {"obs": np.zeros(10**6), "action": np.zeros(10**6)}
    np.savez_compressed(tmp_path / "zeros.npz", **columns)
    pq.write_table(pa.table(columns), tmp_path / "zeros.parquet")
    (tmp_path / "zeros.gz").write_bytes(gzip.compress(pickle.dumps(columns)))
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="100 times"):
            read_demos(path)


def test_hdf5_cannot_point_at_other_files(tmp_path):
    (tmp_path / "private").write_bytes(bytes(8))
    with h5py.File(tmp_path / "link.h5", "w") as linked, h5py.File(tmp_path / "raw.h5", "w") as raw:
        linked["actions"] = raw["actions"] = np.zeros(8)
        linked["obs"] = h5py.ExternalLink("raw.h5", "actions")
        raw.create_dataset("obs", (8,), "u1", external=[(str(tmp_path / "private"), 0, 8)])
    for name in "link.h5", "raw.h5":
        with pytest.raises(InputError, match="another file"):
            read_demos(tmp_path / name)


@pytest.mark.parametrize(
    "name", ["imitation.pkl", "d3rlpy.h5", "imitation/data-00000-of-00001.arrow", "rllib_steps/0.parquet"]
)
def test_truncated_files(fixtures, read_pickled, name):
    content = (fixtures / name).read_bytes()
    for share in 0.05, 0.5, 0.9:
        with pytest.raises(InputError, match="truncated"):
            read_pickled(content[: int(share * len(content))])


def test_arrow_offsets_are_not_trusted(fixtures, read_pickled):
    content = (fixtures / "imitation/data-00000-of-00001.arrow").read_bytes()
    sound, wild = (np.array([0, 4, 6, end], "<i4").tobytes() for end in (12, 2**30))
    with pytest.raises(InputError, match="damaged"):
        read_pickled(content.replace(sound, wild))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"PK\x03\x04half a zip", "truncated"),
        (b'{"obs": [1, 2', "truncated"),
        (b"\x89PNG\r\n\x1a\n\0\0", "neither a format we know"),
        (pickle.dumps({"weights": [1]}), "no observations among: weights"),
        (pickle.dumps({"obs": [], "actions": []}), "no steps"),
        (pickle.dumps({"obs": [[1, 2], [3]], "actions": [0, 1]}), "differ in length"),
        (pickle.dumps({"obs": ["a", "b"], "actions": [0, 1]}), "must hold numbers"),
    ],
)
def test_files_without_demonstrations(read_pickled, content, message):
    with pytest.raises(InputError, match=f"demos.pkl: .*{message}"):
        read_pickled(content)


def test_paths_without_files(tmp_path):
    for path, message in (tmp_path, "holds no files"), (tmp_path / "*.npz", "does not exist"):
        with pytest.raises(InputError, match=message):
            read_demos(path)
