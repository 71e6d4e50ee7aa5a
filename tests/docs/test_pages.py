"""The commands and Python blocks of every page but the guides really run, with their budgets cut to almost nothing.

A page starts in a folder that holds the files which the pages speak of. `NOT_RUN` lists what is only parsed, and why.
"""

import glob
import os
import re
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from doc_blocks import GUIDES, PAGES, ROOT, blocks_of

import copt
from copt.demos.record import record_demos
from copt.training.plan import Plan
from copt_service import experiment
from copt_service.cli import main
from copt_service.cluster import local_ray

pytestmark = pytest.mark.slow

NOT_RUN = {
    r"^(docker|kubectl|deploy/|export )": "needs containers or Kubernetes, or sets the reader's own login",
    r"^(scripts/|pip |source |apt |uv |python3? -m venv)": "installs; tests/test_install.py runs scripts/setup",
    r"^(pytest|\.ci/run)": "is this test suite",
    r"benchmarks[ ./]|^copt bench .*--full": "takes minutes, on an idle machine",
    r"^copt (serve|submit|jobs|ui)\b|copt_service.jobs": "needs a server; test_guides and tests/service run these",
    r"^copt run (ablation|one-demo|comparison|paper-)|^copt video eight": "trains on eight tasks, from others' files",
    r"^copt run manipulation|metaworld/": "needs the robotics extra",
}
TINY = ["env_steps=100", "pretrain_steps=10", "evaluation.episodes=1", "resources.cpus=1", "report=false"]
RUN = "Pendulum-v1-copt-ail-seed0"


@pytest.fixture(scope="module")
def briefly():
    """Whatever a page trains takes a few steps, on one seed of its first method."""
    load, make = experiment.load_experiment, Plan.make.__func__

    def load_briefly(source, overrides=()):
        whole = load(source, overrides)
        tiny = [*TINY, f"seeds={whole.seeds[0]}", f"method={whole.method[0]}"]
        return load(source, [*overrides, *tiny, *["demos.expert.env_steps=100"] * bool(whole.demos.expert)])

    def make_briefly(cls, *arguments, **options):
        short = {"env_steps": min(options.get("env_steps") or 600, 600), "eval_episodes": 1}
        return make(cls, *arguments, **options | short)

    with pytest.MonkeyPatch.context() as patch, local_ray(num_cpus=2):
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        patch.setattr(experiment, "load_experiment", load_briefly)
        patch.setattr(Plan, "make", classmethod(make_briefly))
        yield


def write_recordings(folder):
    """Files under the names that the pages use for the reader's own."""
    rng = np.random.default_rng(0)

    def recorded(env, actions, episodes=3, steps=50):
        spec = copt.EnvSpec(env, max_episode_steps=steps)
        return record_demos(lambda obs: rng.uniform(-1, 1, (len(obs), actions)), spec, episodes)

    for name in ("demos", "rollouts", "bag"):
        (folder / name).mkdir()
    (pendulum := recorded("Pendulum-v1", 1, steps=200)).save(folder / "my-demos.npz")
    for name, task in (("walker", "run"), ("demos/walker-run", "run"), ("demos/walker-walk", "walk")):
        recorded(f"dm_control/walker-{task}", 6, episodes=10).save(folder / f"{name}.npz")
    record_demos(lambda obs: rng.integers(2, size=len(obs)), copt.EnvSpec("CartPole-v1"), 3).save(
        folder / "rollouts/0.npz"
    )

    def write(name, header, *columns):
        np.savetxt(folder / name, np.column_stack(columns), "%.9g", ",", header=header, comments="")

    obs, action = pendulum.episodes[0].obs[:-1], pendulum.episodes[0].action
    write("log.csv", "run,x,v,angle_0,force,obs_0,obs_1,obs_2,action", np.zeros(200), obs, action, obs, action)
    write("bag/joint_states.csv", "%time,field.position0,field.position1,field.position2", np.arange(200), obs)
    write("bag/target.csv", "%time,field.position0", np.arange(200) + 0.5, action)
    (folder / "controller.py").write_text("def act(obs):\n    return [70.0]\n")


@pytest.fixture(scope="module")
def prepared(briefly, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared")
    write_recordings(folder)
    with chdir(folder):
        assert main(["run", "quickstart", "env=Pendulum-v1", "demos=my-demos.npz", "--out=DIR"]) == 0
    shutil.copytree(folder / "DIR", folder / "OTHER")
    for name in ("POLICY", "DIR/policies/RUN"):
        shutil.copytree(folder / "DIR/policies" / RUN, folder / name)
    shutil.copytree(ROOT / "docs/results", folder / "docs/results")
    for guide in ("docs/own-data.md", "docs/robot-arm.md"):
        for block in blocks_of(guide):
            if title := block.options.get("title"):
                (folder / title).write_text(block.text)
    return folder


def runnable(text):
    return not any(re.search(pattern, text) for pattern in NOT_RUN)


def run_command(words, expected):
    words = [path for word in words for path in (sorted(glob.glob(word)) if "*" in word else []) or [word]]
    words = [re.sub(r"^env_steps=.*", "env_steps=200", os.path.expanduser(word)) for word in words]  # on resuming too
    if words[0] == "copt":
        status = main(words[1:])
    else:
        status = subprocess.run([sys.executable if words[0] == "python" else words[0], *words[1:]]).returncode
    assert status == expected, words


def has_work(page):
    texts = [block.text for block in blocks_of(page) if block.language == "python"]
    texts += [" ".join(words) for block in blocks_of(page) if block.language == "sh" for words in block.commands()]
    return page not in GUIDES and any(map(runnable, texts))


@pytest.mark.parametrize("page", [page for page in PAGES if has_work(page)])
def test_the_page_runs(page, prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path / "work"))
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setenv("HOME", str(tmp_path))
    names = {}
    for block in blocks_of(page):
        if title := block.options.get("title"):
            Path(title).write_text(block.text)
        elif block.language == "python" and runnable(block.text):
            exec(block.text, names)
        elif block.language == "sh":
            for words in block.commands():
                if runnable(" ".join(words)):
                    run_command(words, int(block.options.get("exit", 0)))
