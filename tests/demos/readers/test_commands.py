"""`copt demos inspect` and `copt demos import`."""

import json
import subprocess
import sys

import numpy as np
import pytest

from copt.demos.readers import read_demos
from copt_service.cli import main


@pytest.fixture
def run(capsys):
    def run(*words):
        assert main(["demos", *map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_inspect(run, fixtures):
    facts = run("inspect", fixtures / "imitation")
    expected = {"format": "imitation", "episodes": 3, "transitions": 9, "obs_dim": 3, "action_dim": 2}
    assert facts.items() >= (expected | {"terminations": 1, "mean_return": 22 / 3}).items()
    assert run("inspect", fixtures / "imitation", fixtures / "d3rlpy.h5")["episodes"] == 6


@pytest.mark.parametrize(
    ("name", "env", "terminations"),
    [("imitation_pendulum.npz", "Pendulum-v1", 0), ("rllib_cartpole.json", "CartPole-v1", 1)],
)
def test_the_simulator_settles_flags(run, shared, name, env, terminations):
    assert run("inspect", shared / "samples" / name, "--env", env)["terminations"] == terminations


@pytest.mark.parametrize("to", ["copt", "minari"])
def test_import_stores_repairs_and_never_overwrites(run, capsys, tmp_path, fixtures, truth, to):
    words = ["import", fixtures / "imitation", "--out", tmp_path / "new/out-v0", "--to", to]
    run(*words, "--column-order", "2,0-1")
    np.testing.assert_array_equal(read_demos(words[3]).episodes.obs, np.concatenate(truth.obs)[:, [2, 0, 1]])
    assert main(["demos", *map(str, words)]) == 2
    assert "never overwritten" in capsys.readouterr().err


def test_import_with_an_environment_fits_the_data_to_it(run, tmp_path, shared):
    run("import", shared / "samples/cs285_hopper.pkl", "--env", "Hopper-v4", "--out", tmp_path / "hopper.npz")
    assert abs(read_demos(tmp_path / "hopper.npz").episodes.action).max() == 1


def test_inspect_imports_nothing_heavy(fixtures):
    heavy = "{'torch', 'ray', 'pandas', 'gymnasium'} & set(sys.modules)"
    code = f"import sys; from copt_service.cli import main; sys.exit(main(sys.argv[1:]) or {heavy} or 0)"
    subprocess.run([sys.executable, "-c", code, "demos", "inspect", fixtures / "lerobot_v3"], check=True)
