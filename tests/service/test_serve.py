"""What `copt serve`, `copt ui` and `copt submit` refuse before they start anything, and what a job is sent."""

import json
import os
import socket
import stat
import subprocess
import sys
from types import SimpleNamespace

import pytest

from copt.errors import InputError
from copt_service.cli import main
from copt_service.experiment import load_experiment
from copt_service.jobs import Jobs, bundle, client
from copt_service.jobs.request import SEAL_VARIABLE, Request, Secrets, demos_file
from copt_service.serving import commands, ray_node
from copt_service.serving.network import LOCALHOST, preferred_port
from copt_service.tracking import naming
from copt_service.tuning import check_experiment

ANY_PORTS = ["--port=0", "--ray-port=0", "--mlflow-port=0"]
ELSEWHERE = "--host=127.0.0.2"  # counts as beyond loopback, yet nothing would be exposed if a guard failed


@pytest.fixture(autouse=True)
def bare(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(commands.signal, "signal", lambda *_: None)
    for name in ("RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_URI"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.mark.parametrize(
    ("arguments", "env", "fix"),
    [
        (["serve", ELSEWHERE, *ANY_PORTS], {"MLFLOW_TRACKING_PASSWORD": "x" * 20}, "RAY_AUTH_TOKEN"),
        (["serve", ELSEWHERE, *ANY_PORTS], {"RAY_AUTH_TOKEN": "x" * 20}, "MLFLOW_TRACKING_PASSWORD"),
        (["ui", ELSEWHERE, "--port=0"], {"MLFLOW_TRACKING_PASSWORD": "short"}, "12 characters"),
        (["ui", "--port=0", "--store=postgresql://127.0.0.1/mlflow"], {}, "--artifacts"),
        (["serve", "--port=70000"], {}, "--port"),
        (["serve", "--tracking-uri=sqlite:///a.db"], {}, "--store"),
        (["serve", "--join=nowhere"], {}, "HOST:PORT"),
        (["serve", "--join=127.0.0.1:1"], {}, "token"),
        (["jobs", "list", "--address=ray://127.0.0.1:1"], {}, "not an address"),
        (["jobs", "list"], {"RAY_AUTH_TOKEN_PATH": "missing"}, "Cannot read missing"),
        (["submit", "quickstart", "--pass-env=NOT_SET_ANYWHERE"], {}, "is not set"),
    ],
)
def test_bad_input_ends_in_status_2_with_the_fix(arguments, env, fix, monkeypatch, capsys, tmp_path):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert main(arguments) == 2
    assert fix in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_port_in_use_is_named(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["ui", f"--port={taken.getsockname()[1]}"]) == 2
    assert "Change --port" in capsys.readouterr().err


def test_mlflow_takes_another_port_if_its_usual_one_is_in_use():
    with socket.create_server((LOCALHOST, 0)) as taken:
        usual = taken.getsockname()[1]
        assert preferred_port(LOCALHOST, usual, "") != usual
    assert preferred_port(LOCALHOST, usual, "") == usual


def test_a_service_folder_that_others_could_read_is_closed_to_them(tmp_path):
    (tmp_path / "notes.txt").touch()
    for folder in (tmp_path, tmp_path / "service"):
        (folder / "artifacts").mkdir(parents=True)
        (folder / "mlflow.db").touch()
        folder.chmod(0o755)
        commands._make_private(folder)
    names = [".", "artifacts", "jobs", "mlflow.db", "service"]
    assert [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in names] == [0o755, 0o700, 0o700, 0o600, 0o700]


def test_the_object_store_fits_a_containers_shared_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(ray_node, "_SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(ray_node.shutil, "disk_usage", lambda _: SimpleNamespace(free=2 * 2**30))
    program = "from ray._private.utils import resolve_object_store_memory as size; print(size(512 * 2**30))"
    size = subprocess.check_output([sys.executable, "-c", program], env=os.environ | ray_node.object_store_limit())
    assert 2**30 < int(size) < 2 * 2**30


def test_databricks_is_a_server_whose_experiments_go_in_the_users_folder(monkeypatch):
    from databricks import sdk

    def workspace(profile):
        return SimpleNamespace(current_user=SimpleNamespace(me=lambda: SimpleNamespace(user_name=f"ann@{profile}.org")))

    monkeypatch.setattr(sdk, "WorkspaceClient", workspace)
    uri = Jobs("127.0.0.1:1", tracking_uri="databricks://lab").tracking_uri
    mlflow = SimpleNamespace(
        tracking_uri=uri, get_experiment_by_name=lambda _: None, create_experiment=lambda name, **_: name
    )
    assert naming.experiment_id(mlflow, "arm/pick") == "/Users/ann@lab.org/arm-pick"
    assert naming.experiment_id(mlflow, "/Shared/pick") == "/Shared/pick"


def test_a_version_1_request_is_resumed_with_its_secret_taken_out(tmp_path, monkeypatch):
    experiment = {"name": "old", "env": [{"id": "arm:make", "kwargs": {"token": "in-the-clear", "password": "first"}}]}
    (tmp_path / "copt-job").mkdir()
    stored = {"id": "old-1", "experiment": experiment, "demos": {}, "resume": None, "version": 1}
    (tmp_path / "copt-job" / "request.json").write_text(json.dumps(stored))
    request, hidden = client._resuming(Request.read(tmp_path), ["env_steps=9", "env.kwargs.password=second"])
    request.write(tmp_path)
    monkeypatch.setenv(SEAL_VARIABLE, Secrets(settings=hidden).seal(tmp_path)[SEAL_VARIABLE])
    assert Request.read(tmp_path).resume == ["env_steps=9"]
    assert Secrets.unseal(tmp_path).settings == {
        "env.0.kwargs.token": "in-the-clear",
        "env.0.kwargs.password": "second",
    }
    sent = b"".join(file.read_bytes() for file in (tmp_path / "copt-job").iterdir())
    assert b"in-the-clear" not in sent and b"second" not in sent


@pytest.fixture
def checked(slider):
    for name in ("slider", "slider_sensors"):
        sys.modules.pop(name, None)
    file = slider()
    file.with_name("unrelated.py").touch()
    check_experiment(experiment := load_experiment(file))
    return experiment


def test_a_job_is_sent_the_modules_in_use_and_those_asked_for(checked, tmp_path):
    (tmp_path / "assets" / ".git").mkdir(parents=True)
    (tmp_path / "assets" / "arm.xml").touch()
    (folder := tmp_path / "bundle").mkdir()
    bundle.pack("id", checked, [tmp_path / "assets"], folder, upload=pytest.fail)
    (digest,) = Request.read(folder).demos.values()
    assert {file.relative_to(folder).as_posix() for file in folder.rglob("*.*")} == {
        "slider.py",
        "slider_sensors.py",
        "assets/arm.xml",
        "copt-job/request.json",
        f"copt-job/{digest}.npz",
    }


def test_large_demonstrations_go_apart_and_large_code_is_refused(checked, tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "MOST_DEMOS_BYTES", 100)
    uploaded = []
    bundle.pack("id", checked, [], tmp_path, uploaded.append)
    assert uploaded == [demos_file(tmp_path, *Request.read(tmp_path).demos.values())]
    assert not uploaded[0].exists()
    monkeypatch.setattr(bundle, "MOST_CODE_BYTES", 100)
    with pytest.raises(InputError, match="the code to send exceeds"):
        bundle.pack("id", checked, [], tmp_path, uploaded.append)
