import ctypes.util
import sys
from dataclasses import asdict

import imageio_ffmpeg
import numpy as np
import psutil
import pytest
from PIL import Image, ImageSequence

from copt.core.networks import Architecture
from copt.core.policy import Policy
from copt.demos.dataset import Demos, Episode
from copt.envs import EnvSpec, make_env
from copt.rollout.play import play
from copt_service.cli import main
from copt_service.reports import finish
from copt_service.reports.video import Camera, Clip, VideoError, write_video

SHORT = Clip(seconds=0.5, height=64, fps=10)
LAMP = '''
import os, time
import gymnasium, numpy as np

class Lamp(gymnasium.Env):
    """Its picture is as bright as its state, which starts from the seed and to which each action adds."""
    observation_space = gymnasium.spaces.Box(0, 255, (1,))
    action_space = gymnasium.spaces.Box(0, 20, (1,))
    metadata = {"render_fps": 20}

    def __init__(self, render_mode=None, fault=None):
        self.fault = fault

    def reset(self, *, seed=None, options=None):
        self.state = np.array([seed % 50], np.float32)
        return self.state, {}

    def step(self, action):
        self.state = self.state + action
        return self.state, 0.0, bool(self.state[0] > 230), False, {}

    def render(self):
        print("chatter", flush=True)
        if self.fault == "crash":
            os.kill(os.getpid(), 9)
        if self.fault == "hang":
            time.sleep(600)
        return None if self.fault == "blind" else np.full((8, 8, 3), self.state[0], np.uint8)
'''


@pytest.fixture(autouse=True)
def lamp(tmp_path, monkeypatch):
    """A user's environment on the import path; afterwards, no process may be left."""
    (tmp_path / "lamp.py").write_text(LAMP)
    monkeypatch.syspath_prepend(tmp_path)
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before


def brighten(obs):
    return np.full_like(obs, 10)


def frames(path):
    with Image.open(path) as image:
        return np.array([np.asarray(frame.convert("L"), int) for frame in ImageSequence.Iterator(image)])


def test_the_video_is_the_evaluated_episode_in_real_time(tmp_path):
    spec = EnvSpec("lamp:Lamp")
    assert write_video(brighten, spec, tmp_path / "a.mp4", seed=3, clip=SHORT) is None
    reader = imageio_ffmpeg.read_frames(str(tmp_path / "a.mp4"))
    assert next(reader)["fps"] == 10
    greys = [np.frombuffer(frame, np.uint8).mean() for frame in reader]
    np.testing.assert_allclose(greys, play(brighten, spec, 1, 3)[0].obs[:11:2, 0], atol=3)


def test_the_demonstration_plays_on_the_right(tmp_path):
    spec = EnvSpec("lamp:Lamp")
    with Camera(SHORT) as camera:
        camera.film(brighten, spec, tmp_path / "a.gif", label="<b>é</b>", demo=np.arange(250, 200, -10.0)[:, None])
    film = frames(tmp_path / "a.gif")
    np.testing.assert_allclose(film[:, 40, 30], play(brighten, spec, 1, 0)[0].obs[:11:2, 0], atol=3)
    np.testing.assert_allclose(film[:, 40, 100], [250, 230, 210, 210, 210, 210], atol=3)


@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs libosmesa6")
def test_one_camera_films_each_kind_of_simulator(tmp_path):
    with Camera(SHORT) as camera:
        for name in [
            "dm_control/cartpole-swingup",
            "InvertedPendulum-v5",
            "dm_control/pendulum-swingup",
            "CartPole-v1",
        ]:
            space = make_env(name).action_space
            action = np.full((1, *space.shape), 1, space.dtype)
            camera.film(lambda obs, action=action: action, EnvSpec(name), tmp_path / "a.gif")
            film = frames(tmp_path / "a.gif")
            assert film.shape[1] == 64 and film[0].std() > 5 and (film[0] != film[-1]).any(), name


@pytest.mark.parametrize(
    ("fault", "limit", "message"), [("crash", 60, "crashed"), ("hang", 1, "took over 1 s"), ("blind", 60, "no image")]
)
def test_a_broken_renderer_is_one_line(tmp_path, fault, limit, message):
    with Camera(SHORT, limit) as camera:
        for _ in range(2):
            with pytest.raises(VideoError, match=message):
                camera.film(brighten, EnvSpec("lamp:Lamp", {"fault": fault}), tmp_path / "a.gif")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems come with OpenGL")
def test_without_opengl_one_line_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "def refuse(event, args):\n"
        "    if event == 'ctypes.dlopen' and 'osmesa' in str(args[0]).lower():\n"
        "        raise OSError('cannot open shared object file')\n"
        "sys.addaudithook(refuse)\n"
    )
    problem = write_video(
        lambda obs: obs[:, :1], EnvSpec("dm_control/cartpole-swingup"), tmp_path / "a.gif", clip=SHORT
    )
    assert "apt install libosmesa6" in problem and "\n" not in problem


class Attachments(dict):
    def artifact(self, key, path, name):
        self[key, name] = path


@pytest.fixture
def experiment(run, folder):
    """Two runs with policies and a demonstration, and one that failed before it had a policy."""
    spec = EnvSpec("lamp:Lamp")
    shared = {
        "env": "my lamp",
        "env_spec": asdict(spec),
        "policy": "policy",
        "demos": "demos.npz",
        "expert_return": None,
        "curve": [],
    }
    runs = [run(name="worse", **shared), run(seed=1, final=90, name="better", **shared)]
    out = folder([*runs, run(seed=2, status="failed", curve=[])])
    shape = {"width": 8, "head": "stationary", "trunk": 0, "layer_norm": False, "compress": False, "absorbing": False}
    Policy(Architecture(spaces=make_env(spec).spaces, **shape), {"env": asdict(spec)}).save(out / "policy")
    states = np.arange(9, dtype=np.float32)[:, None]
    Demos([Episode(states, states[1:], state=states)]).save(out / "demos.npz")
    return out


def test_an_experiment_ends_with_its_report_and_a_video_in_each_run(experiment, capsys):
    finish.finish_experiment(experiment, attached := Attachments())
    assert set(attached) == {("experiment", "report"), ("worse", "video.gif"), ("better", "video.gif")}
    assert (attached["experiment", "report"] / "report.html").is_file()
    assert frames(attached["worse", "video.gif"]).shape[2] > 2 * finish.PREVIEW.height
    assert capsys.readouterr().err == ""


def test_a_long_sweep_films_the_best_first_and_names_the_command_for_the_rest(experiment, monkeypatch, capsys):
    monkeypatch.setattr(finish, "VIDEO_ALLOWANCE_S", 0)
    finish.finish_experiment(experiment, Attachments())
    assert [path.name for path in (experiment / "videos").iterdir()] == ["better.gif"]
    assert f"copt video {experiment}" in capsys.readouterr().err
    assert main(["video", str(experiment), "--seed", "0", "--seconds", "1"]) == 2
    assert "name it with --env" in capsys.readouterr().err
    assert main(["video", str(experiment), "--seed", "0", "--seconds", "1", "--env", "lamp:Lamp"]) == 0
    assert (experiment / "videos" / "worse.gif").is_file()


def test_finishing_never_raises(tmp_path, capsys):
    finish.finish_experiment(tmp_path, Attachments())
    assert [line.split(":")[0] for line in capsys.readouterr().err.splitlines()] == ["No report", "No video"]
