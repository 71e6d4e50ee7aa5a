"""The guides run as they are written, each in an empty folder. tests/envs runs the one on your own data."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from doc_blocks import blocks_of

pytestmark = pytest.mark.slow


def serve(command, folder, env, stack):
    """`copt serve` on free ports. Returns the address of its Jobs API."""
    log = folder / "serve.log"
    words = [*command.split(), "--port=0", "--ray-port=0", "--mlflow-port=0"]
    output = stack.enter_context(log.open("w"))
    server = stack.enter_context(subprocess.Popen(words, cwd=folder, env=env, stdout=output, stderr=output))
    stack.callback(server.send_signal, signal.SIGINT)
    while not (found := re.search(r"Ray Jobs: (\S+)", log.read_text())):
        assert server.poll() is None, log.read_text()
        time.sleep(0.3)
    return found[1]


def follow(guide, folder):
    """Write the guide's files and run its commands, which share their variables. Returns what each block printed."""
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    env.pop("MLFLOW_TRACKING_URI", None)
    (folder / ".variables").touch()
    printed = []
    with ExitStack() as stack:
        for block in blocks_of(guide):
            if title := block.options.get("title"):
                (folder / title).write_text(block.text)
            elif "background" in block.options:
                env["RAY_API_SERVER_ADDRESS"] = serve(block.text, folder, env, stack)
            elif block.language == "sh":
                names = " ".join(re.findall(r"(?m)^(\w+)=", block.text))
                script = f". ./.variables\n{block.text}" + f"declare -p {names} >>.variables" * bool(names)
                done = subprocess.run(["bash", "-ec", script], cwd=folder, env=env, capture_output=True, text=True)
                assert done.returncode == int(block.options.get("exit", 0)), done.stdout + done.stderr
                printed.append(done.stdout)
                print(done.stdout + done.stderr)
    return printed


def runs_in(folder):
    return json.loads((folder / "results.json").read_text())["runs"]


def test_the_arm_learns_to_reach_its_goals(tmp_path):
    printed = follow("docs/robot-arm.md", tmp_path)
    assert "goal task" in printed[1]
    assert runs_in(tmp_path / "second")[0]["num_demos"] == 40
    assert float(printed[-1]) >= 0.7


def test_a_method_of_ones_own_runs_beside_a_built_in_one(tmp_path):
    follow("docs/adding-a-method.md", tmp_path)
    own, _ = runs_in(tmp_path / "mine")
    assert own["hyperparameters"]["judge_rate"] == 3e-3 and own["metrics"]["loss/judge"]
    assert (tmp_path / "mine/report/report.html").exists()


def test_a_sweep_is_submitted_extended_and_fetched(tmp_path):
    printed = follow("docs/sweep.md", tmp_path)
    assert [(run["status"], run["env_steps"]) for run in runs_in(tmp_path / "compared")] == [("finished", 400)] * 4
    assert "models:/pole/1" in printed[-1]
    assert (tmp_path / "compared/report/report.html").exists()
