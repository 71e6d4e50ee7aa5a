import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

GUIDE = Path(__file__).parents[2] / "docs" / "own-data.md"


def test_the_guide_runs_as_written_and_imitates_70_in_0_to_100(tmp_path):
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    env.pop("MLFLOW_TRACKING_URI", None)
    for language, title, status, body in re.findall(
        r'```(\w+)(?: title="(.+?)")?(?: exit=(\d))?\n(.*?)```', GUIDE.read_text(), re.DOTALL
    ):
        if title:
            (tmp_path / title).write_text(body)
        elif language == "sh":
            done = subprocess.run(["sh", "-ec", body], cwd=tmp_path, env=env, capture_output=True, text=True)
            assert done.returncode == int(status or 0), done.stdout + done.stderr
        else:
            assert body in done.stdout
    assert float(done.stdout) == pytest.approx(70, abs=5)
