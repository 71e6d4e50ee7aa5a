"""Episodes with frames, without actions or with missing parts, in memory and in our own format."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from copt.demos.dataset import Demos, Episode
from copt.errors import InputError
from copt.spaces import Part

EYE = Part(path=("eye",), shape=(32, 32, 3), dtype="uint8")


def filmed(lengths, obs_dim=0, action_dim=0):
    rng = np.random.default_rng(0)
    return [
        Episode(
            rng.normal(size=(steps + 1, obs_dim)),
            rng.normal(size=(steps, action_dim)),
            frames=rng.integers(256, size=(steps + 1, EYE.width), dtype=np.uint8),
        )
        for steps in lengths
    ]


@pytest.mark.parametrize(("obs_dim", "action_dim"), [(0, 0), (0, 2), (3, 0)])
def test_frames_and_missing_parts_are_stored(tmp_path, obs_dim, action_dim):
    episodes = filmed([4, 2, 5], obs_dim, action_dim)
    demos = Demos(episodes, images=[EYE], missing=["velocity"])
    demos.save(tmp_path / "demos.npz")
    loaded = Demos.load(tmp_path / "demos.npz")
    assert (loaded.images, loaded.missing, loaded.has_actions) == ((EYE,), ("velocity",), action_dim > 0)
    assert loaded.digest() == demos.digest() != replace(demos, missing=()).digest()
    assert loaded.transitions().action.shape == (11, action_dim)
    for ours, theirs in zip(loaded.episodes.take(np.array([2, 0])), episodes[::-2], strict=True):
        np.testing.assert_array_equal(ours.frames, theirs.frames, strict=True)


def test_frames_are_held_once(tmp_path):
    demos = Demos(filmed([10_000] * 3), images=[EYE])
    frames = demos.episodes.frames
    assert all(np.shares_memory(part.episodes.frames, frames) for part in demos.split(2))
    tracemalloc.start()
    demos.save(tmp_path / "demos.npz")
    saving = tracemalloc.get_traced_memory()[1]
    Demos.load(tmp_path / "demos.npz")
    loading = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert saving < 0.5 * frames.nbytes and loading < 1.1 * frames.nbytes


def test_frames_must_be_named_bytes():
    [episode] = filmed([3])
    with pytest.raises(InputError, match="`images` must list"):
        Demos([episode])
    with pytest.raises(InputError, match="must be uint8"):
        Demos([replace(episode, frames=episode.frames / 255)], images=[EYE])
