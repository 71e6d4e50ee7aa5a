"""What `copt serve`, `copt ui` and `copt submit` refuse before they start anything, and what a job is sent."""

import socket
import sys

import pytest

from copt.errors import InputError
from copt_service.cli import main
from copt_service.experiment import load_experiment
from copt_service.jobs import bundle
from copt_service.jobs.request import Request, demos_file
from copt_service.serving import commands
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
