"""A checkpoint appears whole or not at all."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from copt.errors import InputError
from copt.training.snapshot_format import Snapshot
from copt_service.output import claim_folder, locked
from copt_service.tuning import transfers
from copt_service.tuning.checkpoints import Checkpoints
from copt_service.tuning.storage import Bucket, Folder, open_store

# The kernel lets the first 1,000 bytes through. Then it kills the writer, or fails the write as a full disk does.
CUT_SHORT = """
import pathlib, resource, signal, sys
from copt.training.snapshot_format import Snapshot
from copt_service.tuning.checkpoints import Checkpoints
from copt_service.tuning.storage import Folder
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
Checkpoints(Folder(pathlib.Path(sys.argv[1])), "trial").save(Snapshot({"text": "x" * 10**6}, {}), keep=1)
"""


@pytest.fixture
def checkpoints(tmp_path):
    return Checkpoints(Folder(tmp_path), "trial")


def snapshot(env_steps):
    return Snapshot({"version": 2, "env_steps": env_steps}, {})


def test_the_newest_is_restored_and_older_ones_are_pruned(checkpoints):
    assert checkpoints.latest() is None
    for number in range(12):
        checkpoints.save(snapshot(number), keep=2)
    assert checkpoints.latest()[1:] == (snapshot(11), []) and len(checkpoints.names()) == 2


@pytest.mark.parametrize(("action", "status", "files"), [("SIG_DFL", -signal.SIGXFSZ, 2), ("SIG_IGN", 1, 1)])
def test_a_kill_or_a_full_disk_in_mid_write_leaves_the_previous_one(checkpoints, tmp_path, action, status, files):
    checkpoints.save(snapshot(1), keep=1)
    writer = subprocess.run([sys.executable, "-c", CUT_SHORT, tmp_path, action], capture_output=True)
    assert (writer.returncode, len(list((tmp_path / "trial").iterdir()))) == (status, files)
    assert checkpoints.latest()[1:] == (snapshot(1), [])
    checkpoints.save(snapshot(2), keep=1)
    assert [file.read_bytes() for file in (tmp_path / "trial").iterdir()] == [bytes(snapshot(2))]


def test_a_damaged_one_is_passed_over_but_never_for_a_fresh_start(checkpoints, tmp_path):
    checkpoints.save(snapshot(1), keep=2)
    checkpoints.save(snapshot(2), keep=2)
    old, new = (tmp_path / "trial" / name for name in checkpoints.names())
    new.write_bytes(bytes(snapshot(2)).replace(b": 2}", b": 3}"))
    assert checkpoints.latest()[1:] == (snapshot(1), [f"Checkpoint {new.name} is damaged; using the one before it."])
    old.write_bytes(b"")
    with pytest.raises(InputError, match="Every checkpoint"):
        checkpoints.latest()


def test_a_checkpoint_makes_room_but_never_fills_the_disk(checkpoints, tmp_path, monkeypatch):
    def disk_of(files):
        used = lambda: sum(file.stat().st_size for file in tmp_path.rglob("*.ckpt"))  # noqa: E731
        monkeypatch.setattr(transfers, "free_bytes", lambda store: files * snapshot(1).size - used())

    disk_of(3)
    for number in 1, 2, 3:
        checkpoints.save(snapshot(number), keep=5)
    assert checkpoints.names() == ["00000002.ckpt", "00000003.ckpt"]
    disk_of(2.5)
    with pytest.raises(OSError, match="would fill the disk"):
        checkpoints.save(snapshot(4), keep=5)
    assert checkpoints.latest().env_steps == 3


class Elsewhere(Folder):
    """A folder that takes the path for other nodes, without Ray."""

    is_here = False


class FolderAsBucket(Bucket):
    def _client(self):
        return self

    def upload_fileobj(self, stream, bucket, key):
        Folder(Path(bucket)).write(key, b"".join(iter(lambda: stream.read(5 << 20), b"")))

    def download_fileobj(self, bucket, key, file):
        file.write(Path(bucket, key).read_bytes())


def test_a_large_file_reaches_another_node_or_a_bucket_in_pieces(tmp_path):
    large = Snapshot({}, {"agent": {"frames": np.random.default_rng(0).integers(256, size=(35, 1 << 20), dtype="u1")}})
    for store in Elsewhere(tmp_path / "a", None), FolderAsBucket(str(tmp_path), "b"):
        transfers.upload(store, "trial/file", large.pieces())
        with transfers.opened(store, "trial/file") as file:
            assert file.read() == bytes(large)
    assert [file.name for file in tmp_path.glob("*/trial/*")] == ["file", "file"]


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
