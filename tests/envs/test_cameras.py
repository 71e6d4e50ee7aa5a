"""Image parts from the simulator to a played episode."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import numpy as np
import pytest
from camera_tasks import LIMIT, Seen, draw, frames_at, homing, seen
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st

from copt.core.memory import Controller, Memory
from copt.envs import EnvSpec, differences, fingerprint, make_env
from copt.envs.states import get_state, render_states
from copt.errors import InputError
from copt.rollout.evaluation import summarise
from copt.rollout.play import play
from copt.spaces import Part, Spaces


def test_images_follow_the_vectors_with_their_channels_last():
    env = make_env(seen())
    row, spaces, obs = env.reset(seed=0)[0], env.spaces, env.raw_obs
    assert (spaces.obs_dim, [part.image_shape for part in spaces.images]) == (3, [(16, 16, 3), (16, 20, 3)])
    vectors, frames = spaces.split(row)
    np.testing.assert_array_equal(vectors, np.r_[obs["position"], obs["joints"]], strict=True)
    np.testing.assert_array_equal(frames, frames_at([obs["position"]])[0], strict=True)
    for packed in spaces.join(vectors, frames), spaces.pack(obs), spaces.pack([obs])[0], spaces.pack(row):
        np.testing.assert_array_equal(packed, row, strict=True)
    assert Spaces.from_dict(json.loads(json.dumps(asdict(spaces)))) == spaces


@given(st.integers(8, 20), st.integers(8, 20), st.sampled_from([1, 3, 4]), st.booleans())
def test_either_order_of_axes_packs_alike(height, width, channels, first):
    image = np.random.default_rng(0).integers(256, size=(2, height, width, channels), dtype=np.uint8)
    native = image.transpose(0, 3, 1, 2) if first else image
    spaces = Spaces(obs_dim=0, images=(Part(shape=native.shape[1:], dtype="uint8"),))
    assert spaces.images[0].image_shape == (height, width, channels)
    np.testing.assert_array_equal(spaces.pack(native), image.reshape(2, -1))
    np.testing.assert_array_equal(spaces.pack(native[0].tolist()), image[0].ravel())


def test_a_plain_grey_image_is_a_whole_observation():
    first, _ = played = play(lambda rows: np.zeros((len(rows), 2)), seen(parts="depth"), 2, 0)
    assert first.obs.shape == (LIMIT + 1, 0) and first.frames.shape == (LIMIT + 1, 256)
    assert not summarise(played).identical


def test_hidden_parts_are_neither_needed_nor_read():
    env = make_env(seen(policy_keys=("wrist", "joints")))
    row, spaces = env.reset(seed=0)[0], env.spaces
    assert spaces.hidden == ("position", "front")
    expected = np.r_[0, 0, row[2], np.zeros(768), row[3 + 768 :]]
    only, spoilt = {key: env.raw_obs[key] for key in ("joints", "wrist")}, np.r_[np.nan, row[1:]]
    for obs in only, only | {"position": "broken", "front": None}, spoilt:
        np.testing.assert_array_equal(Controller(spaces, 1, 1).act(obs, lambda history: history), expected)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make_env(seen(policy_keys=("frnt",))), "Did you mean 'front'"),
        (lambda: make_env(seen(policy_keys=("front",), obs_keys=("joints",))), "not among obs_keys"),
        (lambda: make_env(seen(policy_keys=("front",), parts="front")), "needs Dict observations"),
        (lambda: seen(policy_keys=()), "policy_keys is empty"),
        (lambda: EnvSpec("Pendulum-v1", pixels=True), "AddRenderObservation"),
        (lambda: EnvSpec("dm_control/cartpole-swingup", pixels=True, obs_keys=["position"]), "leaves the part"),
        (lambda: make_env(seen(parts="front")).spaces.pack(draw([0, 0], "front") / 255), "without scaling it"),
    ],
)
def test_a_mistake_with_images_is_refused_with_its_fix(build, message):
    with pytest.raises(InputError, match=message):
        build()


def test_a_frame_in_another_layout_than_declared_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules[Seen.__module__].PARTS, "front", Box(0, 255, (3, 16, 16), np.uint8))
    with pytest.raises(InputError, match=r"\(3, 16, 16\).*but returned \(16, 16, 3\)"):
        make_env(seen(parts="front")).reset()


@pytest.mark.parametrize(
    "spec", [seen(), seen("vector"), seen("vector", autoreset="NextStep"), seen("vector", tensors=True)]
)
def test_played_frames_show_the_positions_beside_them(spec):
    for episode in play(homing, spec, 3, 0):
        np.testing.assert_array_equal(episode.frames, frames_at(episode.obs[:, :2]), strict=True)
        assert episode.obs.shape == (LIMIT + 1, 3)
    assert [len(episode.frames) for episode in play(homing, spec, 2, 0, frames=False)] == [1, 1]


def test_memory_is_stored_with_a_byte_for_each_pixel():
    env = make_env(seen())
    first, second = (Memory(env.spaces, 3, 2, 1) for _ in range(2))
    for seed in range(3):
        first.step(env.reset(seed=seed)[0][None], lambda history: history[:, 1:, :2])
    second.restore(0, state := first.state(0))
    assert state.nbytes == 3 * env.spaces.pixels + 4 * (1 + 3 * 3 + 2 * 2)
    np.testing.assert_equal(*([each.frames, each.queue, each.played] for each in (first, second)))


def test_the_fingerprint_is_small_and_notices_a_moved_camera():
    before, again, after = (fingerprint(seen(parts=["front"], mirrored=flag)) for flag in (False, False, True))
    assert len(json.dumps(before)) < 20_000 and not differences(before, again)
    assert differences(before, after) == ["the same seeds and actions give other camera frames"]


@pytest.fixture(scope="module")
def walker():
    spec = EnvSpec("dm_control/walker-walk", policy_keys=["pixels"], action_repeat=2, max_episode_steps=5)
    try:
        make_env(spec)
    except InputError as error:
        if "cannot render" not in str(error):
            raise
        pytest.skip("needs OpenGL")
    return spec


def test_dm_control_offers_its_camera_alone_or_beside_the_state(walker):
    both, plain = make_env(walker), make_env("dm_control/walker-walk")
    alone = make_env(EnvSpec(walker.id, pixels=True))
    assert both.spaces.hidden == tuple(plain.spaces.columns) and not alone.spaces.parts
    np.testing.assert_array_equal(both.reset(seed=1)[0], np.r_[plain.reset(seed=1)[0], alone.reset(seed=1)[0]])
    red, _, blue = np.moveaxis(alone.raw_obs["pixels"].astype(int), -1, 0)
    body = np.argwhere(red > blue + 30)  # the walker is orange and all else is blue
    assert 50 < len(body) < 600 and abs(body.mean(0) - 32).max() < 12
    assert blue[0].mean() > blue[24].mean()  # the sky darkens towards the horizon


def test_a_stored_state_gives_the_frame_that_was_seen_whichever_thread_steps(walker):
    other = make_env(EnvSpec("dm_control/cartpole-swingup", pixels=True))
    with ThreadPoolExecutor(1) as pool:
        played = pool.submit(play, lambda rows: np.ones((len(rows), 6)), walker, 3, 0, states=True).result()
    other.reset(seed=0)
    env = make_env(walker)
    for episode in played:
        np.testing.assert_array_equal(render_states(env, episode.state), episode.frames)
        assert len(np.unique(episode.frames, axis=0)) == 6
    np.testing.assert_array_equal(get_state(env), played[-1].state[-1])


def test_a_machine_that_cannot_render_says_what_to_install():
    code = "from copt.envs import *; make_env(EnvSpec('dm_control/cartpole-swingup', pixels=True))"
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | {"MUJOCO_GL": "off"}, capture_output=True)
    assert b"cannot render the camera of dm_control/cartpole-swingup" in done.stderr and b"libosmesa6" in done.stderr
