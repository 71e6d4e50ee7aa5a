"""Real runs on a simulator that reports success, holds a secret, or misbehaves on request."""

import json
import shutil
import signal
import sys

import numpy as np
import psutil
import pytest
import yaml

from copt.core.policy import Policy
from copt.demos.dataset import Demos, Episode
from copt_service.tracking import open_client

pytestmark = pytest.mark.slow
COPT = [sys.executable, "-P", "-m", "copt_service"]
SECRET = "hunter2-hunter2"
POINT = """
import pathlib, sys, time
import gymnasium, numpy as np

class Point(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def __init__(self, mode="", token=None):
        assert token in (None, "SECRET"), "the licence server refuses this token"
        self.mode, self.token, self.steps, self.own = mode, token, 0, np.random.default_rng()
        self.trains = any("default_worker" in word for word in sys.argv)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = (self.own if self.mode == "unseeded" else self.np_random).uniform(-1, 1, 2)
        return np.float32(self.x), {}

    def step(self, action):
        self.steps, self.x = self.steps + 1, self.x + 0.1 * action
        due = self.trains and self.steps == 130
        if self.token:
            print("logged in with", self.token)
        if self.mode == "loud":
            print(self.steps, "x" * 100_000)
        if due and self.mode == "quit":
            sys.exit("licence server lost")
        if due and self.mode == "hang":
            pathlib.Path(__file__).with_name("hung").touch()
            time.sleep(3600)
        assert not (due and self.mode == "assert")
        if self.trains and pathlib.Path(__file__).with_name("slow").exists():
            time.sleep(0.005)
        reward = np.nan if self.mode == "nan" and self.trains else 2 - abs(self.x).sum()
        info = {"is_success": abs(self.x).max() < 0.25} if self.mode == "goal" else {}
        return np.float32(self.x), reward, False, False, info
""".replace("SECRET", SECRET)


class Lab:
    """A user's folder with the simulator, its demonstrations and an experiment."""

    def __init__(self, folder, machines, uri):
        self.folder, self.machines, self.client = folder, machines, open_client(uri)
        self.env = {"MLFLOW_TRACKING_URI": uri}
        (folder / "point.py").write_text(POINT)
        for name, seed in (("a", 0), ("b", 1)):
            paths = np.random.default_rng(seed).uniform(-1, 1, (10, 1, 2)) * 0.9 ** np.arange(21)[:, None]
            Demos([Episode(x, -x[:-1], 2 - abs(x[1:]).sum(1)) for x in np.float32(paths)]).save(folder / f"{name}.npz")
        experiment = {
            "env": {"id": "point:Point", "max_episode_steps": 20},
            "demos": ["a.npz", "b.npz"],
            "env_steps": 600,
            "pretrain_steps": 300,
            "hyperparameters": {"width": 16, "batch_size": 16, "updates_per_step": 0.1},
            "evaluation": {"every": 200, "episodes": 3},
            "resources": {"compile": False, "cpus": 1},
            "report": False,
        }
        (folder / "point.yaml").write_text(yaml.safe_dump(experiment))

    def start(self, *arguments, out="out"):
        return self.machines.start(
            *COPT, "run", self.folder / "point.yaml", "--out", self.folder / out, *arguments, **self.env
        )

    def finish(self, command, status=0):
        assert command.process.wait() == status, command.log.read_text()
        return command.log.read_text()

    def run(self, *arguments, out="out", status=0):
        return self.finish(self.start(*arguments, out=out), status)

    def resume(self, *arguments, out="out", status=0):
        return self.finish(self.machines.start(*COPT, "resume", self.folder / out, *arguments, **self.env), status)

    def runs(self, out="out"):
        file = self.folder / out / "results.json"
        return json.loads(file.read_text())["runs"] if file.exists() else []

    def logged(self, run, name="eval/return"):
        return sorted([point.step, point.value] for point in self.client.get_metric_history(run["mlflow_run_id"], name))


@pytest.fixture
def lab(tmp_path, machines, mlflow_store):
    return Lab(tmp_path, machines, mlflow_store.tracking_uri)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_success_stop_best_and_init(lab, tmp_path):
    printed = lab.run("env.kwargs.mode=goal", "stop.success_rate=0.5", "env_steps=5000", "report=true", "video=false")
    (run,) = lab.runs()
    assert (run["status"], run["num_demos"], run["used_task_reward"]) == ("finished", 20, False)
    assert run["env_steps"] == run["stopped_at"] < 5000 and run["success_rate"] >= 0.5
    assert lab.logged(run, "eval/success_rate") == run["success_curve"]
    assert f"success {run['success_rate']:.2f}" in printed and "met `stop`" in printed
    assert run["best_by"] == "success_rate"
    assert Policy.load(tmp_path / "out" / run["best_policy"]).info["env_steps"] == run["best_env_steps"]
    assert (tmp_path / "out/report/report_files/success-steps.png").exists()

    start = shutil.copytree(tmp_path / "out" / run["policy"], tmp_path / "start")
    lab.run("env.kwargs.mode=goal", f"init={start}", "pretrain_steps=0", "env_steps=200", out="second")
    assert lab.runs("second")[0]["curve"][0][1] == pytest.approx(run["mean_return"])
    shutil.rmtree(start)
    lab.resume("env_steps=400", out="second")

    lab.resume("stop=null", f"env_steps={run['env_steps'] + 200}", "report=false")
    assert (lab.runs()[0]["env_steps"], lab.runs()[0]["stopped_at"]) == (run["env_steps"] + 200, None)


def test_a_secret_reaches_no_file_and_a_copy_leaves_its_original_alone(lab, tmp_path):
    printed = lab.run(f"env.kwargs.token={SECRET}", f"checkpoints.path={tmp_path / 'store'}")
    (first,) = lab.runs()
    shutil.copytree(tmp_path / "out", tmp_path / "copy")
    (store,) = (tmp_path / "store").iterdir()
    before = contents(store)
    printed += lab.resume("env_steps=1000", out="copy")
    (copy,) = lab.runs("copy")
    assert contents(store) == before and lab.logged(first) == first["curve"] == copy["curve"][:-2]
    assert copy["mlflow_run_id"] != first["mlflow_run_id"] and lab.logged(copy) == copy["curve"]

    (tmp_path / "out").rename(tmp_path / "moved")
    lab.env["XDG_CACHE_HOME"] = str(tmp_path / "another machine")
    assert "env.kwargs.token=VALUE" in lab.resume("env_steps=800", out="moved", status=2)
    printed += lab.resume("env_steps=800", f"env.kwargs.token={SECRET}", out="moved")
    (moved,) = lab.runs("moved")
    assert (moved["mlflow_run_id"], moved["curve"]) == (first["mlflow_run_id"], copy["curve"][:-1])

    mlflow = type(tmp_path)(lab.client.tracking_uri.removeprefix("sqlite:///")).parent
    shared = contents(mlflow) | contents(tmp_path / "moved") | contents(tmp_path / "copy") | contents(store.parent)
    assert not [file for file, content in shared.items() if SECRET.encode() in content]
    assert any(file.name == "settings.json" for file in contents(mlflow))
    assert SECRET not in printed and "printed: logged in with ***" in printed


def test_faults_are_named_with_their_place_and_prints_are_bounded(lab, tmp_path):
    modes = ("quit", "assert", "nan", "loud")
    envs = [{"id": "point:Point", "name": mode, "kwargs": {"mode": mode}, "max_episode_steps": 20} for mode in modes]
    printed = lab.run(f"env={json.dumps(envs)}", "env_steps=200", "resources.max_concurrent=1", status=1)
    quits, asserts, nan, loud = lab.runs()
    assert [run["status"] for run in (quits, asserts, nan, loud)] == ["failed"] * 3 + ["finished"]
    assert "licence server lost" in quits["error"] and "reward" in nan["error"]
    assert 'in step: assert not (due and self.mode == "assert")' in printed
    assert "point.py" in (tmp_path / f"out/errors/{asserts['name']}.txt").read_text()
    assert f"{loud['name']} printed: 1 xxx" in printed and len(printed) < 20_000
    assert (tmp_path / f"out/logs/{loud['name']}.txt").stat().st_size < 130_000


def test_a_remote_runner_prints_too_and_a_second_sigterm_ends_its_hang(lab, tmp_path):
    command = lab.start("env.kwargs.mode=hang", f"env.kwargs.token={SECRET}", "resources.runners=1")
    command.wait_for("printed: logged in")
    lab.machines.until((tmp_path / "hung").exists)
    family = command.family()
    command.process.send_signal(signal.SIGTERM)
    command.wait_for("Stopping after")
    command.process.send_signal(signal.SIGTERM)
    lab.finish(command, 130)
    assert lab.runs()[0]["status"] == "stopped"
    assert not [p for p in psutil.wait_procs(family[1:], timeout=10)[1] if p.status() != psutil.STATUS_ZOMBIE]


def test_after_a_crash_in_an_unseeded_simulator_mlflow_has_the_curve_of_the_results(lab, tmp_path):
    (tmp_path / "slow").touch()
    command = lab.start("env.kwargs.mode=unseeded", "env_steps=2000")
    discarded = lab.machines.until(lambda: lab.runs() and lab.runs()[0]["curve"][1:])
    next(p for p in command.family() if p.name().startswith("ray::ImitationT")).kill()
    (tmp_path / "slow").unlink()
    assert "a new MLflow run replaces" in lab.finish(command)
    (run,) = lab.runs()
    assert lab.logged(run) == run["curve"] and discarded[0] not in run["curve"]
    info = lab.client.get_run(run["mlflow_run_id"])
    parent = info.data.tags["mlflow.parentRunId"]
    assert len(lab.client.search_runs([info.info.experiment_id], f"tags.`mlflow.parentRunId` = '{parent}'")) == 1


def test_a_changed_simulator_is_resumed_only_on_request_and_the_results_say_so(lab, tmp_path):
    lab.run("env_steps=200")
    (tmp_path / "point.py").write_text(POINT.replace("0.1 * action", "0.02 * action"))
    lab.resume("env_steps=400", "checkpoints.allow_changed_env=true")
    (run,) = lab.runs()
    assert run["env_steps"] == 400 and "in the new one after 200 steps" in run["doubts"][-1]
    assert "allow_changed_env" not in (tmp_path / "out/settings.json").read_text()
