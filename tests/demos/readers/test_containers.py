"""zarr stores, MATLAB files, and logs whose states and commands have their own time stamps."""

import json
import os
import pickle
import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import zarr

from copt.demos import limits
from copt.demos.readers import ReadOptions, read_demos
from copt.errors import InputError

UNFLAGGED = (False,) * 3


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("form", ["folder", "its parent", "zip", "zip of the folder"])
def test_zarr(tmp_path, truth, version, form):
    flat, root = truth.flat, zarr.open_group(path := tmp_path / "all/replay.zarr", mode="w", zarr_format=version)
    arrays = {"data/state": flat.obs, "data/action": flat.action, "data/reward": flat.reward}
    for name, values in (arrays | {"meta/episode_ends": np.array([3, 4, 4, 9])}).items():
        root.create_array(name, data=values, chunks=(2, *values.shape[1:]))
    root.create_array("data/img", shape=(9, 9000, 9000, 3), dtype="f4")
    if form != "folder":
        inside = path if form == "zip" else path.parent
        path = shutil.make_archive(tmp_path / "replay", "zip", inside) if "zip" in form else inside
    demos = read_demos(path)
    truth.check(demos, final=False, terminated=UNFLAGGED)
    assert (demos.format, [(part.name, part.shape) for part in demos.images]) == ("zarr", [("img", (9000, 9000, 3))])


@pytest.mark.parametrize("place", ["compressor", "filters"])
def test_zarr_s_pickle_codec_never_runs(tmp_path, place):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    root = zarr.open_group(path := tmp_path / "demos.zarr", mode="w", zarr_format=2)
    for name in "obs", "actions":
        root.create_array(name, data=np.ones(2), compressors=None)
    codec = {"compressor": {"id": "pickle"}, "filters": [{"id": "pickle"}]}[place]
    (path / "obs/.zarray").write_text(json.dumps(json.loads((path / "obs/.zarray").read_text()) | {place: codec}))
    (path / "obs/0").write_bytes(pickle.dumps(Call()))
    with pytest.raises(InputError, match="'pickle', which is not on the allow-list"):
        read_demos(path)
    assert not (tmp_path / "ran").exists()


def save_as_7_3(path, variables):
    """MATLAB's HDF5 layout: axes reversed; cells, and the fields of struct arrays, as references into #refs#."""

    def write(group, name, value, marked=True):
        if isinstance(value, dict) or value.dtype.names:
            node = group.create_group(name)
            for key in value if isinstance(value, dict) else value.dtype.names:
                write(node, key, value[key], isinstance(value, dict))
        elif value.dtype == object:
            refs = group.file.require_group("#refs#")
            cells = [write(refs, str(len(refs)), cell).ref for cell in value]
            node = group.create_dataset(name, data=np.array(cells, h5py.ref_dtype)[:, None])
        else:
            node = group.create_dataset(name, data=np.atleast_2d(value).T)
        if marked:
            node.attrs["MATLAB_class"] = np.bytes_("struct" if isinstance(node, h5py.Group) else "double")
        return node

    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            write(file, name, value)
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


@pytest.mark.parametrize("save", [scipy.io.savemat, save_as_7_3])
@pytest.mark.parametrize("columns_are_steps", [False, True])
@pytest.mark.parametrize("form", ["matrices", "a struct", "cells", "a struct array", "cells of structs", "pages"])
def test_matlab(tmp_path, save, columns_are_steps, form):
    rng = np.random.default_rng(0)
    obs, actions = rng.random((2, 9, 4)), rng.random((2, 8, 3))
    stored = {"obs": obs, "actions": actions}
    stored = {name: values.swapaxes(1, 2) if columns_are_steps else values for name, values in stored.items()}
    cells = {name: np.fromiter(values, object) for name, values in stored.items()}
    flat = {name: np.concatenate(values, axis=int(columns_are_steps)) for name, values in stored.items()}
    flat["episode_ends"] = np.array([8.0, 16.0])
    variables = {
        "matrices": flat,
        "a struct": {"log": flat, "dt": np.array(0.1)},
        "cells": cells,
        "a struct array": {"demos": np.rec.fromarrays(list(cells.values()), names=list(cells))},
        "cells of structs": {"demos": np.array([{name: stored[name][i] for name in stored} for i in range(2)])},
        "pages": {name: np.moveaxis(values, 0, 2) for name, values in stored.items()},
    }[form]
    save(tmp_path / "demos.mat", variables)
    demos = read_demos(tmp_path)
    assert demos.episodes.steps.tolist() == [8, 8]
    np.testing.assert_allclose(demos.episodes.obs, np.concatenate(obs), rtol=1e-6)
    np.testing.assert_allclose(demos.episodes.action, np.concatenate(actions), rtol=1e-6)


def test_matlab_s_compression_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FREE_BYTES", 2**20)
    scipy.io.savemat(tmp_path / "zeros.mat", {"obs": np.zeros(10**6), "actions": np.zeros(10**6)}, do_compression=True)
    with pytest.raises(InputError, match="100 times"):
        read_demos(tmp_path / "zeros.mat")


def topics(state_ms, command_ms):
    """Every state holds its own time, and so does every command, which is issued 1 ms after a state."""
    states, commands = np.arange(0, 800, state_ms), np.arange(1, 800, command_ms)
    return [
        pd.DataFrame({"%time": 17 * 10**17 + 10**6 * ms, f"{name}0": ms, f"{name}1": ms / 8})
        for name, ms in (("field.position", states), ("field.data", commands))
    ]


@pytest.mark.parametrize(("state_ms", "command_ms"), [(20, 20), (5, 20), (20, 5)])
@pytest.mark.parametrize("form", ["two files", "merged", "one after the other", "arrays"])
def test_streams_are_aligned_by_time(tmp_path, state_ms, command_ms, form):
    states, commands = topics(state_ms, command_ms)
    if form == "two files":
        states.to_csv(tmp_path / "joint_states.csv", index=False)
        commands.to_parquet(tmp_path / "command.parquet")
    elif form == "arrays":
        clocks = {"state_time": states.pop("%time"), "action_time": commands.pop("%time")}
        np.savez(tmp_path / "log", states=states, actions=commands, **clocks)
    else:
        both = pd.concat([states, commands])
        (both.sort_values("%time") if form == "merged" else both).to_csv(tmp_path / "log.csv", index=False)
    (episode,) = read_demos(tmp_path).episodes
    assert (episode.obs[:, 0].tolist(), episode.action[:, 0].tolist()) == ([*range(0, 800, 20)], [*range(1, 800, 20)])


def test_streams_with_the_same_columns_dropouts_and_several_episodes(tmp_path):
    states, commands = topics(20, 20)
    for run in 1, 2:
        states.drop(range(10, 10 * run)).to_csv(tmp_path / f"run{run}_measured.csv", index=False)
        commands.set_axis(states.columns, axis=1).to_csv(tmp_path / f"run{run}_target.csv", index=False)
    demos = read_demos(tmp_path, ReadOptions(obs="run_measured/field.position*", action="run_target"))
    assert demos.episodes.steps.tolist() == [40, 10, 20]
    np.testing.assert_array_equal(demos.episodes.action[:, 0], demos.episodes.obs[:, 0] + 1)


def test_clocks_that_do_not_overlap_are_refused(tmp_path):
    states, commands = topics(20, 20)
    states.to_csv(tmp_path / "joint_states.csv")
    commands.assign(**{"%time": commands["%time"] / 1e9}).to_csv(tmp_path / "command.csv")
    with pytest.raises(InputError, match="share one clock and one unit"):
        read_demos(tmp_path)
