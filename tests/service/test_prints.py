"""What an environment prints reaches the user, bounded and without secrets."""

import os
import subprocess
import sys

import pytest

from copt.redaction import remember
from copt_service.tuning.prints import SHOWN_LINES, Prints, first_lines_only

SECRET = "s3cr3t-of-the-prints"
CRASHES = """
import ctypes, os, pathlib, sys
from copt_service.tuning.prints import Capture
from copt_service.tuning.storage import Folder
capture = Capture(Folder(pathlib.Path(sys.argv[1])), "trial")
ctypes.CDLL(None).puts(b"from C")
capture.flush()
for step in range(5000):
    print("step", step, "x" * 1000, flush=True)
os.write(2, b"fatal: no licence for " + sys.argv[2].encode())
os._exit(1)
"""
ELSEWHERE = """
import os, pathlib, sys
from copt_service.tuning.prints import Capture
from copt_service.tuning.storage import Folder
Folder.is_here = False
capture = Capture(Folder(pathlib.Path(sys.argv[1])), "trial")
for word in ("one", "two"):
    print(word)
    capture.flush()
os._exit(1)
"""


@pytest.fixture
def prints(tmp_path):
    remember({"token": SECRET})
    said = []
    prints = Prints(tmp_path, said.append)
    yield prints, said
    prints.close()
    assert not prints.inbox.path.exists()


def test_a_process_that_floods_and_crashes_leaves_its_first_and_last_words(prints, tmp_path):
    prints, said = prints
    child = subprocess.run([sys.executable, "-c", CRASHES, prints.inbox.path, SECRET], capture_output=True)
    prints.ended("trial", badly=True)
    log = (tmp_path / "logs/trial.txt").read_text()
    assert (child.stdout, child.stderr) == (b"", b"")
    assert (said[0], said[-1]) == ("trial printed: from C", "trial printed: fatal: no licence for ***")
    assert len(said) <= SHOWN_LINES + 6 and len(log) < 130_000
    assert "step 0 " in log and "step 4999 " in log and SECRET not in log


def test_a_file_is_emptied_as_it_grows_and_a_secret_is_never_cut_in_two(prints, tmp_path, monkeypatch):
    prints, said = prints
    monkeypatch.setattr("copt_service.tuning.prints.POLL_S", 0)
    with (prints.inbox.path / "trial~1").open("a", buffering=1) as file:
        for text in (f"one {SECRET[:9]}", f"{SECRET[9:]}\n", ("x" * 100_000 + "\n") * 9, "two\n"):
            print(text, end="", file=file, flush=True)
            prints.poll()
        assert (prints.inbox.path / "trial~1").stat().st_size == len("two\n")
    assert [line.removeprefix("trial printed: ")[:7] for line in said] == ["one ***", "xxxxxxx", "two"]


def test_a_process_on_another_node_forwards_its_lines_and_keeps_no_file(prints, tmp_path):
    prints, said = prints
    (node := tmp_path / "node").mkdir()
    subprocess.run([sys.executable, "-c", ELSEWHERE, prints.inbox.path], env=os.environ | {"TMPDIR": str(node)})
    prints.ended("trial", badly=False)
    assert (said, list(node.iterdir())) == (["trial printed: one", "trial printed: two"], [])


def test_in_this_process_only_the_first_different_lines_get_through(capsys):
    with first_lines_only():
        for step in range(1000):
            print("reset", step // 2)
    assert capsys.readouterr() == ("", "".join(f"reset {n}\n" for n in range(SHOWN_LINES)))
