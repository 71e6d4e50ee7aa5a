import pickle
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from copt.demos.readers import ReadOptions, read_demos


@pytest.fixture(scope="session")
def fixtures():
    return Path(__file__).parent / "fixtures"


@pytest.fixture(scope="session")
def truth(fixtures):
    """Three episodes of 3, 1 and 5 steps, of which the first terminates: by episode, and as flat columns."""
    source = runpy.run_path(str(fixtures / "make.py"))
    obs, action, reward = map(list, zip(*map(source["episode"], range(3)), strict=True))
    rows = np.arange(9)

    def check(demos, *, final=True, terminated=(True, False, False), actions=True):
        assert len(demos.episodes) == 3
        for i, episode in enumerate(demos.episodes):
            np.testing.assert_array_equal(episode.obs, obs[i] if final else obs[i][:-1])
            np.testing.assert_array_equal(episode.reward, reward[i])
            if actions:
                np.testing.assert_array_equal(episode.action, action[i])
        assert [episode.terminated for episode in demos.episodes] == list(terminated)

    flat = SimpleNamespace(
        obs=np.concatenate([part[:-1] for part in obs]),
        next_obs=np.concatenate([part[1:] for part in obs]),
        action=np.concatenate(action),
        reward=np.concatenate(reward),
        episode=np.repeat([0, 1, 2], [3, 1, 5]),
        step=np.r_[0:3, 0:1, 0:5],
        terminated=rows == 2,
        truncated=np.isin(rows, [3, 8]),
        done=np.isin(rows, [2, 3, 8]),
    )
    return SimpleNamespace(obs=obs, action=action, reward=reward, flat=flat, check=check)


@pytest.fixture
def read_pickled(tmp_path):
    def read(data, **options):
        (tmp_path / "demos.pkl").write_bytes(data if isinstance(data, bytes) else pickle.dumps(data))
        return read_demos(tmp_path / "demos.pkl", ReadOptions(**options))

    return read


@pytest.fixture
def read_arrays(tmp_path):
    def read(options=None, **arrays):
        np.savez(tmp_path / "demos.npz", **arrays)
        return read_demos(tmp_path / "demos.npz", ReadOptions(**options or {}))

    return read
