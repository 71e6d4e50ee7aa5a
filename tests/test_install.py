"""The declared versions, scripts/setup, and what `scripts/test-range` adds at the other ends of the ranges."""

import ast
import json
import os
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from copt.envs import EnvSpec, make_env

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def pins(text):
    pairs = (line.split("==") for line in text.splitlines() if not line.startswith("#"))
    return {canonicalize_name(name): version for name, version in pairs}


@pytest.mark.parametrize("extra", PROJECT["optional-dependencies"])
def test_each_requirement_has_a_tested_version_within_its_range(extra):
    tested = pins((ROOT / "constraints.txt").read_text())
    if extra == "robotics":
        tested |= pins((ROOT / "constraints-robotics.txt").read_text())
    for requirement in map(Requirement, PROJECT["dependencies"] + PROJECT["optional-dependencies"][extra]):
        assert tested[canonicalize_name(requirement.name)] in requirement.specifier, requirement


def test_every_library_that_the_package_imports_is_declared():
    imported = set()
    for path in [*ROOT.glob("algorithms/**/*.py"), *ROOT.glob("service/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    imported -= {*sys.stdlib_module_names, "copt", "copt_service", "copt_configs"}
    declared = {canonicalize_name(Requirement(line).name) for line in PROJECT["dependencies"]} | {"botocore"}
    imported.remove("metaworld")  # of the robotics extra, and imported only when one of its tasks is named
    providers = packages_distributions()
    assert {name for name in imported if declared.isdisjoint(map(canonicalize_name, providers.get(name, [])))} == set()


STAND_IN = """#!{python} -S
import shutil, sys
from pathlib import Path
sys.version_info = (3, {minor}, 0)
if sys.argv[1] == "-c":
    if {no_venv}:
        sys.modules["ensurepip"] = None
    exec(sys.argv[2])
else:  # -m venv FOLDER
    (folder := Path(sys.argv[3], "bin")).mkdir(parents=True)
    shutil.copy(sys.argv[0], folder / "python")
    (folder / "pip").write_text('#!/bin/sh\\necho 3.{minor} "$@"')
    (folder / "pip").chmod(0o755)
"""


@pytest.fixture
def setup(tmp_path):
    """Runs a copy of scripts/setup where the only Pythons are stand-ins, whose pip prints its arguments."""
    (tools := tmp_path / "bin").mkdir()
    for name in ("bash", "awk", "cat", "cksum", "dirname", "touch"):
        (tools / name).symlink_to(shutil.which(name))
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for file in [*ROOT.glob("constraints*.txt"), ROOT / "pyproject.toml"]:
        shutil.copy(file, tmp_path)

    def run(pythons, *extras, no_venv=False, **env):
        for name, minor in pythons.items():
            (tools / name).write_text(STAND_IN.format(python=sys.executable, minor=minor, no_venv=no_venv))
            (tools / name).chmod(0o755)
        env |= {"PATH": str(tools), "HOME": str(tmp_path)}
        return subprocess.run([tmp_path / "scripts/setup", *extras], env=env, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("default", [10, 13])
def test_setup_passes_over_a_python_that_cannot_work(setup, default):
    done = setup({"python3": default, "python3.12": 12})
    assert (done.returncode, done.stdout.split()[0]) == (0, "3.12")


@pytest.mark.parametrize(
    ("pythons", "options", "advice"),
    [
        ({"python3": 13}, {}, "needs Python 3.11 or 3.12"),
        ({"python3": 12}, {"no_venv": True}, "apt install python3.12-venv"),
        ({"python3": 12, "mine": 14}, {"PYTHON": "mine"}, "PYTHON=mine is not"),
    ],
)
def test_setup_says_in_one_line_what_to_install(setup, tmp_path, pythons, options, advice):
    done = setup(pythons, **options)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and advice in line
    assert not (tmp_path / ".venv").exists()


def test_pip_and_so_the_network_is_needed_again_only_when_something_has_changed(setup, tmp_path):
    assert setup({"python3": 11}).stdout
    (tmp_path / ".venv/bin/copt").touch(0o755)
    assert [bool(setup({}, *extras).stdout) for extras in ([], ["dev"], ["dev"], [])] == [False, True, False, False]
    (tmp_path / "pyproject.toml").write_text("changed")
    assert [bool(setup({}, *extras).stdout) for extras in ([], [], ["dev"])] == [True, False, True]


def test_robotics_replaces_all_of_mujoco_and_a_later_setup_keeps_it(setup, tmp_path):
    removal, _ = setup({"python3": 11}, "robotics").stdout.splitlines()
    assert {"uninstall", "mujoco", "mujoco-core"} <= set(removal.split())
    (later,) = setup({}, "dev").stdout.splitlines()
    assert later.endswith(" .[robotics,dev]")
    chosen = (tmp_path / ".venv/constraints.txt").read_text()
    assert chosen.count("\nmujoco==") == 1
    assert pins(chosen) == pins((ROOT / "constraints.txt").read_text()) | pins(
        (ROOT / "constraints-robotics.txt").read_text()
    )


@pytest.mark.parametrize(
    ("module", "name", "kwargs", "actions"),
    [
        ("gymnasium", "dm_control/quadruped-walk", {}, 12),
        ("gymnasium_robotics", "FetchPickAndPlace-v4", {}, 4),
        ("gymnasium_robotics", "FrankaKitchen-v1", {}, 9),
        ("metaworld", "Meta-World/MT1", {"env_name": "reach-v3"}, 4),
        ("gym_pusht", "gym_pusht/PushT-v0", {}, 2),
    ],
)
def test_the_simulators_step(module, name, kwargs, actions):
    pytest.importorskip(module, reason="needs the robotics extra")
    with make_env(EnvSpec(name, kwargs)) as env:
        assert env.action_space.shape == (actions,)
        first, _ = env.reset(seed=0)
        env.action_space.seed(0)
        second, *_ = env.step(env.action_space.sample())
    assert np.isfinite(second).all() and not np.array_equal(first, second)


@pytest.mark.slow
def test_a_tiny_run_finishes(tmp_path):
    """Through Tune, RLlib and MLflow, on whichever Ray and MuJoCo this interpreter finds."""
    tiny = "env_steps=300 pretrain_steps=20 env.max_episode_steps=100 evaluation.episodes=1 report=false"
    command = [sys.executable, "-m", "copt_service", "run", "quickstart", "--out", "out", *tiny.split()]
    env = os.environ | {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (run,) = json.loads((tmp_path / "out/results.json").read_text())["runs"]
    assert (run["status"], run["env_steps"]) == ("finished", 300)


def test_a_meta_world_task_follows_its_seed_and_brings_recordings_that_stop_at_success():
    pytest.importorskip("metaworld")
    from copt.demos.experts import bundled_demos
    from copt.envs import EnvSpec, make_env

    spec = EnvSpec("metaworld/pick-place")
    with make_env(spec) as env:
        first, again, other = (env.reset(seed=seed)[0][-3:] for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).any()
    ends = [episode.obs[-1] for episode in bundled_demos(spec).episodes]
    assert len(ends) == 10 and all(sum((end[4:7] - end[-3:]) ** 2) < 0.07**2 for end in ends)
