"""The benchmark's files hold what they should, at a size where the readers work in bulk."""

import pickle

import numpy as np
import pytest

from copt.demos.readers import read_demos
from copt_service.bench import demo_files
from copt_service.bench.demo_files import EVEN_ONLY, WRITERS, random_episodes


@pytest.mark.parametrize("name", WRITERS)
def test_each_file_reads_back(tmp_path, name):
    data = random_episodes(12, 100, uneven=name not in EVEN_ONLY)
    WRITERS[name](tmp_path / "demos", data)
    for read, written in zip(read_demos(tmp_path / "demos").episodes, data, strict=True):
        np.testing.assert_array_equal(read.action, written.action)
        np.testing.assert_array_equal(read.obs, written.obs[: max(len(read.obs), len(read.action))])


@pytest.mark.parametrize("name", ["step_lists", "iq_learn"])
def test_python_loads_a_spliced_pickle_as_we_do(tmp_path, monkeypatch, name):
    monkeypatch.setattr(demo_files, "MOST_PICKLED", 400)
    data, path = random_episodes(12, 100), tmp_path / "demos"
    WRITERS[name](path, data)
    tree = pickle.loads(path.read_bytes())
    obs = (
        [[*rows[:1], *rest] for rows, rest in zip(tree["states"], tree["next_states"], strict=True)]
        if name == "iq_learn"
        else [one["obs"] for one in tree]
    )
    expected = np.tile(data.obs[:404], (3, 1))
    np.testing.assert_array_equal(np.concatenate(obs), expected)
    np.testing.assert_array_equal(read_demos(path).episodes.obs, expected)
