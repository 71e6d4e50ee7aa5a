"""A checkpoint appears whole or not at all."""

import signal
import subprocess
import sys

import pytest

from copt.errors import InputError
from copt.training import snapshots
from copt_service.output import claim_folder, locked
from copt_service.tuning.checkpoints import Checkpoints
from copt_service.tuning.storage import Folder, open_store

# The kernel lets the first 1,000 bytes through. Then it kills the writer, or fails the write as a full disk does.
CUT_SHORT = """
import pathlib, resource, signal, sys
from copt_service.tuning.checkpoints import Checkpoints
from copt_service.tuning.storage import Folder
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
Checkpoints(Folder(pathlib.Path(sys.argv[1])), "trial").save(bytes(10**6), keep=1)
"""


@pytest.fixture
def checkpoints(tmp_path):
    return Checkpoints(Folder(tmp_path), "trial")


def snapshot(env_steps):
    return snapshots.pack({"env_steps": env_steps}, {})


def test_the_newest_is_restored_and_older_ones_are_pruned(checkpoints):
    assert checkpoints.latest() is None
    for number in range(12):
        checkpoints.save(snapshot(number), keep=2)
    assert checkpoints.latest() == (snapshot(11), 11, []) and len(checkpoints.names()) == 2


@pytest.mark.parametrize(("action", "status", "files"), [("SIG_DFL", -signal.SIGXFSZ, 2), ("SIG_IGN", 1, 1)])
def test_a_kill_or_a_full_disk_in_mid_write_leaves_the_previous_one(checkpoints, tmp_path, action, status, files):
    checkpoints.save(snapshot(1), keep=1)
    writer = subprocess.run([sys.executable, "-c", CUT_SHORT, tmp_path, action], capture_output=True)
    assert (writer.returncode, len(list((tmp_path / "trial").iterdir()))) == (status, files)
    assert checkpoints.latest() == (snapshot(1), 1, [])
    checkpoints.save(b"after", keep=1)
    assert [file.read_bytes() for file in (tmp_path / "trial").iterdir()] == [b"after"]


def test_a_damaged_one_is_passed_over_but_never_for_a_fresh_start(checkpoints, tmp_path):
    checkpoints.save(snapshot(1), keep=2)
    checkpoints.save(snapshot(2), keep=2)
    old, new = (tmp_path / "trial" / name for name in checkpoints.names())
    new.write_bytes(snapshot(2).replace(b": 2}", b": 3}"))
    assert checkpoints.latest()[1:] == (1, [f"Checkpoint {new.name} is damaged; using the one before it."])
    old.write_bytes(b"")
    with pytest.raises(InputError, match="Every checkpoint"):
        checkpoints.latest()


@pytest.mark.parametrize("address", ["gs://bucket", "s3://", "s3://key:secret@bucket"])
def test_other_addresses_are_refused_without_being_repeated(address):
    with pytest.raises(InputError, match=r"^checkpoints.path must be a folder or s3://BUCKET/PREFIX, with no login"):
        open_store(address, "x")


def test_output_folders_are_never_reused_or_shared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = claim_folder(None, "../a b"), claim_folder(None, "../a b")
    assert first != second and first.parent == second.parent == tmp_path / "copt-runs"
    with pytest.raises(InputError, match="never overwritten"):
        claim_folder(first.parent, "x")
    with locked(first), pytest.raises(InputError, match="still running"), locked(first):
        pass
