"""Ray, MLflow and `copt serve` for tests, on loopback only."""

import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import yaml

from copt.demos.dataset import Demos, Episode
from copt.rllib.embedded import environment, kill
from copt_service.cluster import local_ray
from copt_service.serving.network import answers, usable_port
from copt_service.tracking import open_client
from copt_service.tracking.store import mlflow_environment

os.environ.update(mlflow_environment())  # before any test module imports MLflow
os.environ.update(RAY_worker_niceness="0")  # or a busy machine starves the trials
COPT = [sys.executable, "-P", "-m", "copt_service"]


@pytest.fixture(scope="module")
def ray_cluster():
    """A private Ray with two CPUs, which `connect()` and `build_algo()` then use."""
    with local_ray(num_cpus=2):
        yield


@pytest.fixture(scope="session")
def mlflow_store(tmp_path_factory):
    """A client of one SQLite store for the session, since making one takes seconds. Its address is `tracking_uri`."""
    return open_client(f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db")


def until(condition):
    """The first true value of `condition()`. The test's time limit ends a hopeless wait."""
    while not (value := condition()):
        time.sleep(0.3)
    return value


class Background:
    """A command that runs until it is stopped. `server["MLflow"]` is the address that it printed after that label."""

    def __init__(self, command, env, folder):
        self.log = folder / f"{time.monotonic_ns()}.log"
        with self.log.open("w") as log:
            command = list(map(str, command))
            self.process = psutil.Popen(command, env=os.environ | env, cwd=folder, stdout=log, stderr=log)

    def __getitem__(self, label):
        return self.wait_for(rf"{label}:? +(\S+)")[1]

    def wait_for(self, pattern):
        def printed():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(pattern, self.log.read_text())

        return until(printed)

    def family(self):
        return [self.process, *self.process.children(recursive=True)] if self.process.poll() is None else []

    def kill(self):
        """As when the machine is taken away."""
        kill(self.family())
        self.process.wait()

    def interrupt(self):
        """Ctrl-C. Returns the exit status and the processes that are left."""
        family = self.family()
        self.process.send_signal(signal.SIGINT)
        status = self.process.wait()
        return status, [p for p in psutil.wait_procs(family[1:], timeout=3)[1] if p.status() != psutil.STATUS_ZOMBIE]


class Machines:
    """Starts servers in a folder of their own, and ends them all with the test module."""

    until = staticmethod(until)

    def __init__(self, folder):
        self.folder, self.started = folder, []

    def start(self, *command, **env):
        self.started.append(Background(command, env, self.folder))
        return self.started[-1]

    def head(self, *options, **env):
        ports = ["--port=0", "--ray-port=0"] + ["--mlflow-port=0"] * ("--tracking-uri" not in options)
        return self.start(*COPT, "serve", *ports, f"--dir=head-{len(self.started)}", *options, NODE="head", **env)

    def worker(self, head, *options, **env):
        worker = self.start(*COPT, "serve", "--join", head["--join"], *options, **{"NODE": "worker"} | env)
        worker.wait_for("Joined")
        return worker

    def ui(self, *options, **env):
        return self.start(*COPT, "ui", *options, **env)

    def copt(self, *arguments, cwd=None, **env):
        command = [*COPT, *map(str, arguments)]
        return subprocess.run(command, env=os.environ | env, cwd=cwd or self.folder, capture_output=True, text=True)

    def stop_all(self):
        while self.started:
            if (server := self.started.pop()).process.poll() is None:
                server.interrupt()


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    machines = Machines(tmp_path_factory.mktemp("machines"))
    yield machines
    machines.stop_all()


@pytest.fixture(scope="module")
def accounts(machines):
    """An MLflow server with the accounts `ann` and `bob`, who cannot see each other's runs.

    `with accounts.login(name):` acts as one of them. `accounts.admin` manages permissions.
    """
    from mlflow.server.auth.client import AuthServiceClient

    def login(name):
        return environment({"MLFLOW_TRACKING_USERNAME": name, "MLFLOW_TRACKING_PASSWORD": f"password-of-{name}"})

    with login("admin"):
        uri = machines.ui("--port=0", f"--store=sqlite:///{machines.folder}/accounts/mlflow.db")["MLflow"]
        for name in ("ann", "bob"):
            (admin := AuthServiceClient(uri)).create_user(name, f"password-of-{name}")
    return SimpleNamespace(uri=uri, login=login, admin=admin, artifacts=machines.folder / "accounts" / "artifacts")


@pytest.fixture
def s3(machines, monkeypatch, tmp_path):
    """A client of a SeaweedFS server that holds the bucket `copt`. Its address and login are in the environment."""
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS (weed) on PATH")
    import boto3

    ports = {
        f"{part}.port{kind}": usable_port("127.0.0.1", 0, "")
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    }
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{ports['s3.port']}")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, secrets.token_hex(12))
    options = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-volume.max=0", "-master.volumeSizeLimitMB=64", "-s3"]
    options += ["-s3.port.iceberg=0", "-master.telemetry=false", *(f"-{name}={port}" for name, port in ports.items())]
    (tmp_path / "s3").mkdir()
    server = machines.start("weed", "server", f"-dir={tmp_path / 's3'}", *options)
    server.wait_for("Start Seaweed S3 API Server")
    until(lambda: answers("127.0.0.1", ports["s3.port"], "/status"))
    client = boto3.client("s3")
    client.create_bucket(Bucket="copt")
    yield client
    server.kill()


SLIDER = """
import hashlib, os, pathlib, time
import gymnasium, numpy as np, psutil
from slider_sensors import sense

class Slider(gymnasium.Env):
    def __init__(self, width, trace, needs=None, api_key=None):
        if api_key and hashlib.sha256(api_key.encode()).hexdigest()[:8] != "98d498ea":
            raise ValueError("wrong key")
        if needs:
            __import__(needs)
        self.width, self.trace = width, pathlib.Path(trace)
        self.observation_space = gymnasium.spaces.Box(-1, 1, (width,))
        self.action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1)
        (self.trace / f"{os.environ.get('NODE')} {psutil.Process().name()[:15]}").touch()
        (self.trace / "home").write_text(os.environ["HOME"])
        return sense(self.x, self.width), {}

    def step(self, action):
        if (self.trace / "slow").exists():
            time.sleep(0.01)
        self.x += 0.1 * float(action[0])
        return sense(self.x, self.width), 1 - abs(self.x), False, False, {}
"""
SENSORS = """
import numpy as np

def sense(x, width):
    return np.sin(np.multiply.outer(x, np.linspace(1, 2, width))).astype(np.float32)
"""


@pytest.fixture(scope="session")
def slider(tmp_path_factory):
    """Writes a user's project (two modules, demonstrations, a tiny experiment) and returns the experiment's file.

    The environment notes each node and process that runs it in `trace/` beside the project, and takes its time while
    that folder holds a file named `slow`. The only `api_key` that it takes is `key-to-the-simulator`.
    """

    def write(*, width=2, episodes=3, steps=20, **keys):
        folder = tmp_path_factory.mktemp("slider") / "project"
        folder.mkdir()
        (trace := folder.with_name("trace")).mkdir()
        (folder / "slider.py").write_text(SLIDER)
        (folder / "slider_sensors.py").write_text(SENSORS)
        x = np.random.default_rng(0).uniform(-1, 1, (episodes, 1)) * 0.9 ** np.arange(steps + 1)
        obs = (np.sin(np.multiply.outer(path, np.linspace(1, 2, width))).astype(np.float32) for path in x)
        demos = [
            Episode(seen, -path[:-1, None].astype(np.float32), 1 - abs(path[1:]), None, False)
            for seen, path in zip(obs, x, strict=True)
        ]
        Demos(demos, format="copt", action_repeat=None).save(folder / "demos.npz")
        experiment = {
            "env": {"id": "slider:Slider", "kwargs": {"width": width, "trace": str(trace)}, "max_episode_steps": steps},
            "demos": "demos.npz",
            "env_steps": 400,
            "pretrain_steps": 20,
            "hyperparameters": {"width": 16, "batch_size": 16},
            "evaluation": {"every": 200, "episodes": 1, "runners": 0},
            "resources": {"compile": False, "cpus": 1},
            "report": False,
        }
        for key, value in keys.items():
            experiment[key] = experiment.get(key, {}) | value if isinstance(value, dict) else value
        (folder / "slide.yaml").write_text(yaml.safe_dump(experiment))
        return folder / "slide.yaml"

    return write


@pytest.fixture(scope="session")
def assert_tracked():
    """Checks that the runs in a folder's results.json finished, each as one MLflow run that holds its whole curve."""

    def check(out: Path, uri: str, steps):
        client, results = open_client(uri), json.loads((out / "results.json").read_text())
        parent = client.get_run(results["mlflow_run_id"])
        children = client.search_runs(
            [parent.info.experiment_id], f"tags.`mlflow.parentRunId` = '{parent.info.run_id}'"
        )
        assert sorted(run.info.run_id for run in children) == sorted(run["mlflow_run_id"] for run in results["runs"])
        assert {run.info.status for run in [parent, *children]} == {"FINISHED"}
        for run in results["runs"]:
            logged = sorted([m.step, m.value] for m in client.get_metric_history(run["mlflow_run_id"], "eval/return"))
            assert (run["status"], [step for step, _ in logged]) == ("finished", list(steps))
            np.testing.assert_allclose(logged, run["curve"])
            assert (out / run["policy"] / "policy.safetensors").exists()
        return results

    return check
