"""Videos of a policy. The episode is played here and drawn by another process, where OpenGL can crash harmlessly."""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import chain, repeat
from pathlib import Path
from typing import Self

import numpy as np

from copt.envs import EnvSpec
from copt.envs.failures import describe
from copt.errors import InputError
from copt.rollout.play import Act, Played, episode_seed, play

TIME_LIMIT_S = 300
STRAY_SHARE = 0.1
"""How far a repeated episode may stray from the played one, as a share of the range that observations cover."""


@dataclass(frozen=True)
class Clip:
    """The first `seconds` of an episode, in real time."""

    seconds: float = 10.0
    height: int = 240
    fps: int = 20

    def __post_init__(self) -> None:
        if not (0 < self.seconds <= 120 and 32 <= self.height <= 1080 and 1 <= self.fps <= 50):
            raise InputError("A video takes up to 120 seconds, a height of 32 to 1080 pixels and 1 to 50 fps.")
        if self.seconds * self.fps * self.height**2 > 3e8:
            raise InputError("That video would not fit in memory. Lower its seconds, height or fps.")


class VideoError(Exception):
    """Why there is no video, in one line."""


def check_video_path(path: Path) -> None:
    """Refuse a format that cannot be written."""
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise InputError(f"Cannot write a video to {path}. Name a .gif or .mp4 file.")


def write_video(act: Act, spec: EnvSpec, path: Path, *, seed: int = 0, clip: Clip | None = None) -> str | None:
    """Film the first episode that `play` gives with this seed. Returns None, or one line on why there is no video."""
    try:
        with Camera(clip or Clip()) as camera:
            camera.film(act, spec, path, seed=seed)
    except VideoError as error:
        return f"No video: {error}"
    return None


class Camera:
    """A drawing process that serves many videos. It ends with the `with` block, or when this process dies."""

    def __init__(self, clip: Clip, time_limit_s: float = TIME_LIMIT_S) -> None:
        self.clip, self.time_limit_s = clip, time_limit_s
        software = {"MUJOCO_GL": "osmesa"} if sys.platform == "linux" else {}
        headless = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", "MESA_SHADER_CACHE_DISABLE": "true"}
        # With our import path, so that it finds the user's environment wherever we did.
        env = {**software, **os.environ, **headless, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "copt_service.reports.renderer"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env=env,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.process.kill()
        with suppress(BrokenPipeError), self.process:
            pass

    def film(
        self, act: Act, spec: EnvSpec, path: Path, *, seed: int = 0, label: str = "", demo: np.ndarray | None = None
    ) -> None:
        """Write one episode to `path`, beside the demonstration with the simulator states `demo`, if given."""
        try:
            (episode,) = play(act, spec, 1, seed)
            _require_repeatable(episode, spec, seed)
            job = {
                "spec": asdict(spec),
                "clip": asdict(self.clip),
                "path": str(path.resolve()),
                "seed": episode_seed(seed, 0),
                "actions": episode.action.tolist(),
                "label": label,
                "demo": None if demo is None else demo.tolist(),
            }
            request = json.dumps(job)
        except VideoError:
            raise
        except Exception as error:
            raise VideoError(one_line(error)) from error
        assert self.process.stdin and self.process.stdout
        timer = threading.Timer(self.time_limit_s, self.process.kill)
        timer.start()
        try:
            with suppress(BrokenPipeError):
                print(request, file=self.process.stdin, flush=True)
            answer = self.process.stdout.readline()
        finally:
            timer.cancel()
        if not answer:
            status = self.process.wait()
            raise VideoError(f"the renderer crashed or took over {self.time_limit_s:g} s (status {status}).")
        if problem := json.loads(answer):
            raise VideoError(problem)


def _require_repeatable(episode: Played, spec: EnvSpec, seed: int) -> None:
    """The drawing process repeats the actions in its own simulator, where they must lead to much the same episode."""
    actions = chain(episode.action, repeat(episode.action[-1]))
    (again,) = play(lambda obs: next(actions)[None], spec, 1, seed)
    first, second = (each.obs if each.obs.size else each.frames.astype(np.int16) for each in (episode, again))
    steps = min(len(first), len(second))
    if abs(second[:steps] - first[:steps]).mean() > STRAY_SHARE * np.ptp(first, axis=0).mean():
        raise VideoError("the environment does not repeat an episode from its seed, so the film would show another.")


def one_line(error: Exception) -> str:
    """The error without line breaks or secrets."""
    return " ".join(describe(error).split())
