"""Nothing leaves the machine, nothing is written to the home folder but our cache, and no process stays behind."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

BUILD_ALGO = """
import os, psutil, ray
from copt.rllib import ImitationConfig
config = ImitationConfig().environment("Pendulum-v1").imitation(method="expert", env_steps=10, compile=False)
config.build_algo()
assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
ours = psutil.Process().children(recursive=True)
listening = {c.laddr.ip for p in ours for c in p.net_connections() if c.status == psutil.CONN_LISTEN}
assert listening <= {"127.0.0.1", "::ffff:127.0.0.1"}, listening
print(*[process.pid for process in ours])
"""
RUN = "copt run quickstart env_steps=500 pretrain_steps=20 evaluation.episodes=1 resources.cpus=1"
SERVE = """
copt serve > serve.log & head=$!
until grep -q Ctrl-C serve.log; do kill -0 $head; sleep 1; done
copt serve --join 127.0.0.1:6379 --cpus 1 > worker.log & worker=$!
trap 'kill $worker $head; wait' EXIT
until grep -q Joined worker.log; do kill -0 $worker; sleep 1; done
job=$(copt submit "$0")
copt jobs logs --follow "$job"
copt jobs fetch "$job"
"""


@pytest.fixture
def user(tmp_path):
    """The environment of a user who has set nothing, so that what the tests set cannot hide a bad default."""
    (home := tmp_path / "home").mkdir()
    kept = {name: os.environ[name] for name in ("OMP_NUM_THREADS", "LANG", "TMPDIR") if name in os.environ}
    yield kept | {"HOME": str(home), "PATH": os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])}
    written = {path.relative_to(home).parts[:2] for path in home.rglob("*")}
    assert written <= {(".cache",), (".cache", "copt")}


def test_build_algo_starts_a_loopback_ray_and_leaves_nothing(user, tmp_path):
    done = subprocess.run([sys.executable, "-c", BUILD_ALGO], env=user, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    started = set(map(int, done.stdout.splitlines()[-1].split()))
    left = [process for process in psutil.process_iter() if process.pid in started]
    assert started and all(p.status() == psutil.STATUS_ZOMBIE for p in psutil.wait_procs(left, timeout=3)[1])


@pytest.mark.slow
@pytest.mark.parametrize("script", [RUN, SERVE], ids=["run", "serve"])
def test_no_call_names_an_outside_address(script, user, slider, tmp_path):
    """strace itself ends only when every descendant has, so a process left behind fails this test too."""
    isolated = ["unshare", "--net"] + ["--map-root-user"] * (os.geteuid() != 0)
    if not all(map(shutil.which, ("strace", "unshare", "ip"))) or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("needs strace, ip, and leave to make a network namespace")
    trace = tmp_path / "trace"
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-s0", "-o", trace]
    command = [*isolated, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *strace, "bash", "-ec", script, slider()]
    done = subprocess.run(command, env=user, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    calls = re.findall(r'port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', Path(trace).read_text())
    assert calls
    assert {host.removeprefix("::ffff:") for _, host in calls} <= {"127.0.0.1", "::1"}
    assert "53" not in {port for port, _ in calls}  # a resolver on loopback would pass the question on
