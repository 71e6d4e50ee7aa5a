"""The benchmark's files hold what they should, at a size where the readers work in bulk."""

import pickle

import numpy as np
import pytest

from copt.demos.readers import read_demos
from copt_service.bench import demo_files
from copt_service.bench.demo_files import EVEN_ONLY, WRITERS, random_episodes


@pytest.mark.parametrize("name", WRITERS)
def test_each_file_reads_back(tmp_path, name):
    data = random_episodes(70, 30, uneven=name not in EVEN_ONLY)
    WRITERS[name](tmp_path / "demos", data)
    for read, written in zip(read_demos(tmp_path / "demos").episodes, data, strict=True):
        np.testing.assert_array_equal(read.action, written.action)
        np.testing.assert_array_equal(read.obs, written.obs[: max(len(read.obs), len(read.action))])


@pytest.mark.parametrize("name", ["step_lists", "float_lists", "step_dicts", "iq_learn", "iq_learn_protocol_3"])
def test_python_loads_a_spliced_pickle_as_we_do(tmp_path, monkeypatch, name):
    monkeypatch.setattr(demo_files, "MOST_PICKLED", 2000)
    data, spliced, whole = random_episodes(40, 100), tmp_path / "spliced", tmp_path / "whole"
    WRITERS[name](spliced, data)
    whole.write_bytes(pickle.dumps(pickle.loads(spliced.read_bytes())))
    demos = read_demos(spliced)
    np.testing.assert_array_equal(demos.episodes.obs, np.tile(data.obs[:202], (20, 1)))
    assert demos.digest() == read_demos(whole).digest()
