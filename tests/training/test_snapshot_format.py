"""A snapshot's file is plain safetensors, and moves without a copy of the frames."""

import json
import tracemalloc
from zlib import crc32

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from safetensors.numpy import load, save

from copt.training.snapshot_format import DamagedSnapshot, Snapshot

TYPES = st.sampled_from(["?", "u1", "i4", "i8", "f2", "f4", "f8"])


@given(st.lists(arrays(TYPES, array_shapes(min_dims=0, min_side=0)), min_size=1, max_size=4))
def test_the_safetensors_library_reads_what_we_write_and_we_read_what_it_writes(values):
    group = {str(index): value.T for index, value in enumerate(values)}
    ours = bytes(snapshot := Snapshot({"steps": 3}, {"agent": group}))
    theirs = save(loaded := load(ours[:-4]))
    assert len(ours) == snapshot.size and json.loads(loaded["facts.json"].tobytes()) == {"version": 2, "steps": 3}
    again = Snapshot.read(theirs + crc32(theirs).to_bytes(4))
    for key, value in group.items():
        np.testing.assert_array_equal(loaded[f"agent/{key}"], value, strict=True)
        np.testing.assert_array_equal(again.groups["agent"][key], value, strict=True)


@pytest.mark.parametrize("body", [b"", b"\xff" * 20, (2).to_bytes(8, "little") + b"[]", save({"x": np.zeros(1)})])
def test_another_file_with_a_right_checksum_counts_as_damaged(body):
    with pytest.raises(DamagedSnapshot):
        Snapshot.read(body + crc32(body).to_bytes(4))


def test_frames_go_to_disk_and_back_without_being_held_twice(tmp_path):
    frames = np.arange(100, dtype=np.uint8).repeat(1 << 20).reshape(100, -1)
    tracemalloc.start()
    Snapshot({}, {"agent": {"frames": frames}}).save(tmp_path / "file")
    stored = Snapshot.read(tmp_path / "file").groups["agent"]["frames"]
    _, allocated = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    mapped = psutil.Process().memory_info().rss
    assert all((stored[row] == row).all() for row in range(100))
    assert allocated < frames.nbytes / 4 and psutil.Process().memory_info().rss - mapped < frames.nbytes / 4
