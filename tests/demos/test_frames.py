"""Frames from files, fitted to an environment's cameras and compared with them."""

import io
import json
import pickle
import tracemalloc
from dataclasses import replace

import h5py
import imageio_ffmpeg
import numpy as np
import pandas as pd
import pytest
import zarr
from camera_tasks import LIMIT, draw, frames_at, homing, seen
from PIL import Image

from copt.demos.check import check_demos, prepare_demos
from copt.demos.dataset import Demos
from copt.demos.experts import bundled_demos
from copt.demos.frames import load_frames
from copt.demos.readers import ReadOptions, read_demos
from copt.demos.record import record_demos
from copt.envs import EnvSpec, make_env
from copt.errors import InputError
from copt.spaces import Part
from copt_service.cli import main

BOTH, FRONT = seen(parts=["position", "front", "wrist"]), seen(parts=["position", "front"])


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr("copt.demos.probing.probe.STEPS", 200)


@pytest.fixture(scope="module")
def expert():
    return record_demos(homing, BOTH, 8)


@pytest.fixture(scope="module")
def takes(expert):
    """Arrays [episode, step, ...] as a recorder has them: the wrist camera has its channels first."""
    position, action = (np.stack([getattr(one, name) for one in expert.episodes]) for name in ("obs", "action"))
    images = {name: np.array([[draw(p, name) for p in one] for one in position]) for name in ("front", "wrist")}
    return {"position": position, **images}, action


def encoded(frame, format="PNG"):
    Image.fromarray(frame).save(file := io.BytesIO(), format, quality=95)
    return file.getvalue()


def write_groups(path, obs, action, paired=False):
    with h5py.File(path, "w") as file:
        for i, steps in enumerate(action):
            file[f"data/demo_{i}/actions"] = steps
            for name, values in obs.items():
                file[f"data/demo_{i}/obs/{name}"] = values[i][: len(steps) + 1 - paired]
                if paired:
                    file[f"data/demo_{i}/next_obs/{name}"] = values[i][1:]
    return path


def write_buffer(path, obs, action):
    root = zarr.open_group(path, mode="w")
    root["meta/episode_ends"] = np.arange(1, len(action) + 1) * (LIMIT + 1)
    root["data/action"] = np.concatenate(np.concatenate([action, action[:, -1:]], 1))
    for name, values in obs.items():
        root[f"data/{name}"] = np.concatenate(
            values if name == "position" else values.repeat(2, 3).repeat(2, 2 + 2 * (name == "wrist"))
        ).astype("f")


def write_folder(path, obs, action):
    path.mkdir()
    for i, steps in enumerate(action):
        np.savez_compressed(path / f"take_{i}.npz", action=steps, **{name: one[i] for name, one in obs.items()})


def write_arrays(path, obs, action):
    path.mkdir()
    for name, values in (obs | {"actions": action}).items():
        np.save(path / name, values)


def write_pickle(path, obs, action):
    steps = [[{name: one[i, t] for name, one in obs.items()} for t in range(LIMIT + 1)] for i in range(len(action))]
    path.write_bytes(pickle.dumps([{"observations": o, "actions": a} for o, a in zip(steps, action, strict=True)]))


WRITERS = {
    "robomimic.h5": write_groups,
    "paired.h5": lambda *given: write_groups(*given, paired=True),
    "buffer.zarr": write_buffer,
    "stacked.npz": lambda path, obs, action: np.savez(path, action=action, **{f"obs/{k}": v for k, v in obs.items()}),
    "takes": write_folder,
    "arrays": write_arrays,
    "steps.pkl": write_pickle,
}


def test_recording_keeps_the_frames(expert):
    np.testing.assert_array_equal(expert.episodes.frames, frames_at(expert.episodes.obs), strict=True)


@pytest.mark.parametrize("parts", [("position", "front", "wrist"), ("wrist", "front")])
@pytest.mark.parametrize("name", WRITERS)
def test_every_container_gives_the_same_frames(tmp_path, expert, takes, name, parts):
    WRITERS[name](tmp_path / name, {part: takes[0][part] for part in parts}, takes[1])
    demos = pickle.loads(pickle.dumps(read_demos(tmp_path / name)))
    assert demos.episodes.frames is None and demos.obs_dim == 2 * ("position" in parts)
    chosen = replace(demos, episodes=demos.episodes.take(order := np.random.default_rng(0).permutation(8)[:5]))
    loaded = load_frames(chosen, sorted(demos.images, key=lambda part: part.name), expert.images)
    np.testing.assert_array_equal(loaded.episodes.frames, expert.episodes.take(order).frames, strict=True)


def padded(frames):
    cells = [np.frombuffer(encoded(frame), np.uint8) for frame in frames]
    return np.array([np.pad(cell, (0, 2000 - len(cell))) for cell in cells])


def ragged(frames):
    return np.array(
        [np.frombuffer(encoded(frame, "JPEG"), np.uint8) for frame in frames] + [None], h5py.vlen_dtype("u1")
    )[:-1]


STORED = {
    "channels first": (lambda frames: np.moveaxis(frames, -1, 1), 0),
    "fractions": (lambda frames: frames / 255, 0),
    "twice the size": (lambda frames: frames.repeat(2, 1).repeat(3, 2), 0),
    "transparent": (lambda frames: np.concatenate([frames, frames[..., :1]], -1), 0),
    "a stack": (lambda frames: np.moveaxis(np.concatenate([0 * frames, frames], -1), -1, 1), 0),
    "padded PNG": (padded, 0),
    "JPEG": (ragged, 5),
}


@pytest.mark.parametrize("form", STORED)
def test_frames_as_people_store_them(tmp_path, expert, takes, form):
    (obs, action), (convert, error) = takes, STORED[form]
    path = write_groups(tmp_path / "demos.h5", {"agentview_image": list(map(convert, obs["front"]))}, action)
    demos, _ = prepare_demos(path, FRONT)
    assert demos.missing == ("position",)
    assert np.abs(demos.episodes.frames - obs["front"].reshape(-1, 768).astype(int)).mean() <= error


def test_grey_frames_of_a_plain_box_without_actions(tmp_path, takes):
    grey = takes[0]["front"][..., 0]
    np.savez(tmp_path / "demos.npz", obs=grey)
    report = check_demos(read_demos(tmp_path / "demos.npz"), seen(parts="depth"))
    np.testing.assert_array_equal(report.demos.episodes.frames, grey.reshape(-1, 256))
    assert report.summary.startswith("no problem found") and "upside down or mirrored, which would" in report.summary


def write_lerobot(root, version, position, front, action):
    name, rows, (count, length) = "observation.images.front", np.arange(position[..., 0].size), position.shape[:2]
    table = pd.DataFrame({"episode_index": rows // length, "frame_index": rows % length})
    table["observation.state"] = list(np.concatenate(position))
    table["action"] = list(np.concatenate(np.concatenate([action, action[:, -1:]], 1)))
    info = {"fps": 10, "features": {name: {"dtype": "video" if version else "image", "shape": front.shape[2:]}}}
    for folder in "data/chunk-000", "meta/episodes/chunk-000":
        (root / folder).mkdir(parents=True)
    videos = {}
    if version == 2:
        info["video_path"] = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        videos = {f"videos/chunk-000/{name}/episode_{i:06d}.mp4": front[i] for i in range(count)}
    elif version == 3:
        info["video_path"] = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        videos = {f"videos/{name}/chunk-000/file-00{i}.mp4": np.concatenate(front[i::2]) for i in (0, 1)}
        number = np.arange(count)
        places = {"chunk_index": 0, "file_index": number % 2, "from_timestamp": number // 2 * length / 10}
        listing = {"episode_index": number} | {f"videos/{name}/{key}": value for key, value in places.items()}
        pd.DataFrame(listing).to_parquet(root / "meta/episodes/chunk-000/file-000.parquet")
    else:
        table[name] = [{"bytes": encoded(frame), "path": "frame.png"} for frame in np.concatenate(front)]
    for video, frames in videos.items():
        (root / video).parent.mkdir(parents=True, exist_ok=True)
        writer = imageio_ffmpeg.write_frames(root / video, front.shape[2:4], fps=10, quality=9)
        for frame in None, *frames:
            writer.send(frame)
        writer.close()
    table.to_parquet(root / "data/chunk-000/file-000.parquet")
    (root / "meta/info.json").write_text(json.dumps(info))
    return info


@pytest.mark.parametrize("version", [None, 2, 3])
def test_lerobot(tmp_path, takes, version):
    position, front, action = takes[0]["position"][:3], takes[0]["front"][:3], takes[1][:3]
    info = write_lerobot(tmp_path, version, position, front.repeat(4, 2).repeat(4, 3), action)
    frames = prepare_demos(tmp_path, FRONT)[0].episodes.frames
    assert np.abs(frames - front.reshape(-1, 768).astype(int)).mean(1).max() < 3
    if version == 3:
        next(tmp_path.rglob("*.mp4")).unlink()
        with pytest.raises(InputError, match=r"mp4 is missing"):
            prepare_demos(tmp_path, FRONT)
        assert prepare_demos(tmp_path, seen(parts=["position"]))[0].episodes.frames is None
        (tmp_path / "meta/info.json").write_text(json.dumps(info | {"video_path": "../{file_index}.mp4"}))
        with pytest.raises(InputError, match="outside the dataset"):
            prepare_demos(tmp_path, FRONT)


@pytest.mark.parametrize(
    ("spoil", "repair"),
    [
        (lambda frames: frames[..., ::-1, :, :], "front=upside_down"),
        (lambda frames: frames[..., ::-1], "front=bgr"),
        (lambda frames: frames[..., ::-1, ::-1], "front=bgr,front=mirrored"),
    ],
)
def test_the_check_names_the_repair_of_frames(tmp_path, expert, takes, spoil, repair):
    path = write_groups(tmp_path / "demos.h5", takes[0] | {"front": spoil(takes[0]["front"])}, takes[1])
    report = check_demos(read_demos(path), BOTH)
    [problem] = report.problems
    assert problem.kind == "frames" and f"--image-repairs={repair})" in problem.message
    assert Image.open(report.picture).height > 4 * 128
    demos, _ = prepare_demos(path, BOTH, ReadOptions(image_repairs=repair))
    np.testing.assert_array_equal(demos.episodes.frames, expert.episodes.frames)


def test_swapped_cameras_other_names_and_another_view(tmp_path, takes, monkeypatch):
    monkeypatch.setattr("camera_tasks.draw", lambda position, name: draw(position, name) // (1 + 2 * (name == "wrist")))
    (obs, action), spec, path = takes, BOTH, tmp_path / "demos.h5"

    def problem(options=ReadOptions(), **images):  # noqa: B008
        demos = read_demos(write_groups(path, {"position": obs["position"], **images}, action))
        return " ".join(problem.message for problem in check_demos(demos, spec, options).problems)

    front, wrist = obs["front"], obs["wrist"] // 3
    assert not problem(front_rgb=front, wrist_image=wrist)
    assert "are swapped. Set `images: wrist,front`" in problem(front=wrist, wrist=front)
    assert not problem(ReadOptions(images="wrist,front"), front=wrist, wrist=front)
    assert "--images=NAMES" in problem(left=front, right=wrist)
    assert "another view" in problem(front=front[..., [1, 2, 0]], wrist=wrist)
    assert not problem(front=front)
    assert prepare_demos(path, spec)[0].missing == ("front", "wrist")


def test_a_faint_fixed_mark_shows_that_frames_are_upside_down(monkeypatch):
    def faint(position, name):
        frame = 255 - draw(position, "front")[..., [0, 0, 0]] // 8
        frame[2:4, 3:6] -= 80
        return frame

    monkeypatch.setattr("camera_tasks.draw", faint)
    demos = record_demos(lambda rows: np.zeros((len(rows), 2)), spec := seen(parts="front"), 6)
    assert check_demos(demos, spec).ok
    frames = demos.episodes.frames.reshape(-1, 16, 16, 3)[:, ::-1]
    [problem] = check_demos(replace(demos, episodes=replace(demos.episodes, frames=frames)), spec).problems
    assert "--image-repairs=upside_down)" in problem.message


def test_frames_are_loaded_within_bounded_memory_or_refused(tmp_path):
    def sparse(rows, side):
        with h5py.File(tmp_path / "demos.h5", "w") as file:
            file.create_dataset("obs/eye", (rows, side, side, 3), "u1", chunks=(1, 64, 64, 3))
        return read_demos(tmp_path / "demos.h5")

    small = [Part(shape=(16, 16, 3), dtype="uint8")]
    tracemalloc.start()
    load_frames(sparse(500, 256), wanted=small)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.2 * 500 * 256 * 256 * 3
    with pytest.raises(InputError, match="limit of 8 GiB"):
        load_frames(sparse(50_000, 256))
    with pytest.raises(InputError, match="Store smaller frames"):
        load_frames(sparse(3, 20_000), wanted=small)


def test_frames_that_cannot_be_used_are_refused(tmp_path, takes):
    (obs, action), path = takes, tmp_path / "demos.h5"
    for front, message in (obs["front"] / 128 - 1, "values from -1"), (obs["front"][:, 2:], "88 frames for 104"):
        with pytest.raises(InputError, match=message):
            prepare_demos(write_groups(path, obs | {"front": front}, action), FRONT)
    with pytest.raises(InputError, match="holds none of"):
        prepare_demos(write_groups(path, {"position": obs["position"]}, action), seen(parts=["front"]))


@pytest.mark.parametrize("to", ["copt", "minari"])
def test_import_stores_the_frames(tmp_path, expert, takes, to):
    flags = ["--env", BOTH.id, "--env-kwargs", json.dumps(BOTH.kwargs), "--to", to, "--out", str(tmp_path / "out-v0")]
    assert main(["demos", "import", str(write_groups(tmp_path / "demos.h5", *takes)), *flags]) == 0
    np.testing.assert_array_equal(prepare_demos(tmp_path / "out-v0", BOTH)[0].episodes.frames, expert.episodes.frames)


def test_dm_control_frames_are_rendered_with_the_floor_moving():
    spec = EnvSpec("dm_control/hopper-hop", max_episode_steps=60, pixels=True)
    try:
        make_env(spec).close()
    except InputError:
        pytest.skip("this machine cannot render")
    filmed, plain = bundled_demos(spec).split(3)[0], bundled_demos(replace(spec, pixels=False)).split(3)[0]
    np.testing.assert_array_equal(filmed.episodes.action, plain.episodes.action)
    state = plain.episodes.state.copy()
    state[:, 0] = 0
    report = check_demos(Demos(replace(plain.episodes, state=state)), spec)
    assert np.ptp(plain.episodes.state[:, 0]) > 0.5
    np.testing.assert_allclose(report.demos.episodes.state, plain.episodes.state, atol=0.03)
    assert np.abs(report.demos.episodes.frames - filmed.episodes.frames.astype(int)).mean() < 1
