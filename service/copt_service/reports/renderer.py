"""The drawing process behind `video.Camera`: reads a JSON job from each line, and answers null or what went wrong."""

import json
import os
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import imageio_ffmpeg
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from copt.envs import EnvSpec, make_env
from copt.envs.failures import NO_OPENGL, lacks_opengl
from copt.envs.flat import FlatEnv
from copt.envs.states import can_set_state, set_state
from copt.errors import InputError
from copt.redaction import redact
from copt_service.reports.video import Clip, VideoError, one_line


class Stage:
    """One environment, set up to be drawn."""

    def __init__(self, spec: EnvSpec, clip: Clip) -> None:
        self.height = clip.height // 2 * 2  # H.264 takes only even sizes
        self.env, self.renders = _built(spec)
        self.draw = _painter(self.env, self.height) if self.renders else partial(_observed, self.env)
        steps_per_second = (self.env.metadata.get("render_fps") or 30) / spec.action_repeat
        self.stride = max(1, round(steps_per_second / clip.fps))
        self.steps = max(1, round(clip.seconds * steps_per_second))
        self.fps = steps_per_second / self.stride
        self._demo: tuple[list[Any], list[Image.Image]] = [], []

    def frame(self) -> Image.Image:
        if (pixels := self.draw()) is None:
            raise VideoError("the environment's render() gives no image. Support render_mode='rgb_array' in it.")
        image = Image.fromarray(np.asarray(pixels, np.uint8)).convert("RGB")
        return image.resize((max(2, round(image.width * self.height / image.height / 2) * 2), self.height))

    def replay(self, seed: int, actions: list[Any]) -> list[Image.Image]:
        self.env.reset(seed=seed)
        frames = [self.frame()]
        for step, action in enumerate(actions[: self.steps], 1):
            _, _, terminated, truncated, _ = self.env.step(np.asarray(action, self.env.action_space.dtype))
            if step % self.stride == 0:
                frames.append(self.frame())
            if terminated or truncated:
                break
        return frames

    def demonstration(self, states: list[Any]) -> list[Image.Image]:
        """Drawn once for all the runs that share it. Empty if the simulator's state cannot be set."""
        if states != self._demo[0] and self.renders and can_set_state(self.env):
            self.env.reset(seed=0)
            frames = []
            for state in states[: self.steps + 1 : self.stride]:
                set_state(self.env, np.array(state))
                frames.append(self.frame())
            self._demo = states, frames
        return self._demo[1]


def _built(spec: EnvSpec) -> tuple[FlatEnv, bool]:
    """The environment, and whether it renders. One that does not is filmed through its cameras, if it has any."""
    try:
        env = make_env(spec, rewards=False, render=True)
    except InputError:
        if not (env := make_env(spec, rewards=False)).spaces.images:
            raise
        return env, False
    return env, not env.spaces.images or "rgb_array" in env.metadata.get("render_modes", ())


def _observed(env: FlatEnv) -> np.ndarray:
    """The images of the latest observation, side by side."""
    height, views = max(part.image_shape[0] for part in env.spaces.images), []
    for part in env.spaces.images:
        image = part.pack(np.reshape(part.find(env.raw_obs), part.shape)).reshape(part.image_shape)
        image = image[..., :3] if image.shape[-1] >= 3 else image[..., :1].repeat(3, -1)
        views.append(np.pad(image, ((0, height - len(image)), (0, 0), (0, 0))))
    return np.hstack(views)


def _painter(env: Any, height: int) -> Callable[[], Any]:
    simulator = env.unwrapped
    if not hasattr(simulator, "physics") and not hasattr(simulator, "mujoco_renderer"):
        return env.render
    # Shadows, reflections and multisampling are most of a software renderer's time.
    width, model = height * 4 // 3, simulator.model
    model.vis.quality.shadowsize, model.vis.quality.offsamples = 0, 0
    model.light_castshadow[:], model.mat_reflectance[:] = 0, 0
    model.vis.global_.offwidth, model.vis.global_.offheight = width, height
    if hasattr(simulator, "physics"):
        return lambda: simulator.physics.render(height, width, camera_id=0)
    simulator.mujoco_renderer.width, simulator.mujoco_renderer.height = width, height
    return env.render


@lru_cache(1)
def _stage(spec: str, clip: Clip) -> Stage:
    return Stage(EnvSpec(**json.loads(spec)), clip)


def _side_by_side(films: list[tuple[str, list[Image.Image]]]) -> list[Image.Image]:
    """Each film under its label. The shorter one holds its last frame."""
    width, height = films[0][1][0].size
    bar = max(16, height // 20 * 2) if any(label for label, _ in films) else 0
    blank = Image.new("RGB", ((width + 2) * len(films) - 2, height + bar), "white")
    for place, (label, _) in enumerate(films):
        title = Image.new("RGB", (width, bar), "white")
        ImageDraw.Draw(title).text((3, bar / 2), label, "black", ImageFont.load_default(max(1, bar * 0.7)), "lm")
        blank.paste(title, (place * (width + 2), 0))
    frames = [blank.copy() for _ in range(max(len(film) for _, film in films))]
    for index, frame in enumerate(frames):
        for place, (_, film) in enumerate(films):
            frame.paste(film[min(index, len(film) - 1)], (place * (width + 2), bar))
    return frames


def _save(frames: list[Image.Image], path: Path, fps: float) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() == ".mp4":
        writer = imageio_ffmpeg.write_frames(str(path), frames[0].size, fps=fps, macro_block_size=2)
        writer.send(None)
        for frame in frames:
            writer.send(frame.tobytes())
        writer.close()
        return
    # One palette and no dithering: a still background then neither flickers nor takes space.
    sample = Image.fromarray(np.vstack([np.asarray(frame)[::2, ::2] for frame in frames[:: len(frames) // 4 + 1]]))
    palette = sample.quantize(127, Image.Quantize.MAXCOVERAGE)
    first, *rest = [frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames]
    first.save(path, save_all=True, append_images=rest, duration=max(20, round(100 / fps) * 10), loop=0)


def _render(job: dict[str, Any]) -> None:
    stage = _stage(json.dumps(job["spec"]), Clip(**job["clip"]))
    films = [(job["label"], stage.replay(job["seed"], job["actions"]))]
    if job["demo"] and (frames := stage.demonstration(job["demo"])):
        films.append(("demonstration", frames))
    _save(_side_by_side(films), Path(job["path"]), stage.fps)


def _explain(error: Exception) -> str:
    if lacks_opengl(error):
        return NO_OPENGL
    return redact(str(error)) if isinstance(error, VideoError | InputError) else one_line(error)


def main() -> None:
    # Simulators print, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        problem = None
        try:
            _render(json.loads(line))
        except Exception as error:
            problem = _explain(error)
        print(json.dumps(problem), file=answers, flush=True)


if __name__ == "__main__":
    main()
