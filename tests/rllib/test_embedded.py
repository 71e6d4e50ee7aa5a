"""The private Ray, in a process of its own, whose home and temporary folder the test can watch."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from copt.rllib.embedded import local_ray, ray_folder

PROGRAM = """
import json, os, tempfile
from pathlib import Path
import psutil, ray  # before our module, as in most programs that use Tune
from copt.rllib.embedded import NO_REPORTS, local_ray

before = dict(os.environ)
try:
    with local_ray(1):
        ours = psutil.Process().children(recursive=True)
        (head,) = [process for process in ours if process.name() == "gcs_server"]
        seen = {
            "homes": [os.environ["HOME"], ray.get(ray.remote(lambda: os.environ["HOME"]).remote())],
            "head_stays_offline": Path(head.environ()["HOME"], "ray_bootstrap_config.yaml").exists(),
            "listening": [c.laddr.ip for p in ours for c in p.net_connections() if c.status == psutil.CONN_LISTEN],
            "folder": head.environ()["HOME"],
            "logs": len(list(Path(tempfile.gettempdir()).glob("*/r/session_2*/logs/raylet.out"))),
        }
        raise KeyboardInterrupt
except KeyboardInterrupt:
    seen["changed"] = sorted({name for name, _ in os.environ.items() ^ before.items()} - set(NO_REPORTS))
    print(json.dumps(seen))
"""


def test_a_private_ray_runs_under_a_long_tmpdir_and_leaves_nothing_after_ctrl_c(tmp_path):
    home, temporary = tmp_path / "home", tmp_path / ("long" * 20)
    home.mkdir(), temporary.mkdir()
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    env |= {"HOME": str(home), "TMPDIR": str(temporary)}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout.splitlines()[-1])
    assert seen["homes"] == [str(home)] * 2
    assert seen["head_stays_offline"]
    assert {address.removeprefix("::ffff:") for address in seen["listening"]} == {"127.0.0.1"}
    assert seen["logs"] == 1
    assert {"HOME", "RAY_AUTH_TOKEN", "GLOO_SOCKET_IFNAME"}.isdisjoint(seen["changed"])
    assert [*home.iterdir(), *temporary.iterdir()] == []
    assert not Path(seen["folder"]).parents[1].exists()


def test_rays_folder_is_private_and_goes_where_the_user_asked(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    with ray_folder() as folder:
        assert folder.resolve().parents[1] == tmp_path.resolve()
        assert folder.resolve().parent.stat().st_mode & 0o777 == 0o700  # Ray opens the folder itself to everyone
        assert len(f"{folder}/session_2026-01-01_00-00-00_000000_4194304/sockets/plasma_store") <= 103
    assert list(tmp_path.iterdir()) == []


def test_a_start_that_times_out_is_cleared_away_and_tried_again(tmp_path, monkeypatch):
    daemons = []

    def time_out(**options):
        daemons.append(subprocess.Popen(["sleep", "60"]))
        raise Exception("The current node timed out during startup.")

    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setattr("ray.init", time_out)
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.shutdown", lambda: None)
    home = os.environ.get("HOME")
    with pytest.raises(RuntimeError, match="when the machine is quieter"), local_ray():
        pass
    assert [daemon.wait(10) for daemon in daemons] == [-9] * 3
    assert (list(tmp_path.iterdir()), os.environ.get("HOME")) == ([], home)
