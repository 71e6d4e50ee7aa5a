"""Small frames of MuJoCo scenes, drawn fast enough to observe every step through them.

An OpenGL context belongs to one thread, and other libraries assume that theirs stays current. All drawing therefore
happens on one thread of this module's own, whichever thread steps the environment.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from ctypes.util import find_library
from importlib import import_module
from typing import Any

import mujoco
import numpy as np

from copt.envs.quiet import quietly

SIDE = 64
SAMPLES = 4
"""Of each pixel. They let a frame show motion of less than a pixel, from which a policy reads velocities."""
MAX_GEOMS = 1000


class Camera:
    """The first camera of one simulation. Simulations with the same `task` share their textures and meshes."""

    def __init__(self, task: str, model: mujoco.MjModel, data: mujoco.MjData) -> None:
        self.task, self.model, self.data = task, model, data
        self.terrain = object()
        """Replace it whenever the model's height fields change."""
        self.scene, self._options, self._view = (
            mujoco.MjvScene(model, MAX_GEOMS),
            mujoco.MjvOption(),
            mujoco.MjvCamera(),
        )
        self._options.flags[mujoco.mjtVisFlag.mjVIS_RANGEFINDER] = False  # as in dm_control
        # Shadows and reflections would take most of a software renderer's time.
        for effect in mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION:
            self.scene.flags[effect] = False
        if model.ncam:
            self._view.type, self._view.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, 0
        with quietly():  # a machine that cannot render fails here, while the environment is built
            _renderer.thread.submit(_renderer.load, self).result()

    def frame(self) -> np.ndarray:
        """What the camera sees now, as uint8 [SIDE, SIDE, 3]."""
        everything = mujoco.mjtCatBit.mjCAT_ALL.value
        mujoco.mjv_updateScene(self.model, self.data, self._options, None, self._view, everything, self.scene)
        return _renderer.thread.submit(_renderer.draw, self).result()


class _Renderer:
    """The process's one OpenGL context. Its methods run on `thread`."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1, "copt-render")
        self._opengl: Any = None
        self._tasks: dict[str, mujoco.MjrContext] = {}
        self._terrain: object = None
        self._viewport = mujoco.MjrRect(0, 0, SIDE, SIDE)

    def load(self, camera: Camera) -> mujoco.MjrContext:
        self._opengl = self._opengl or _open_opengl()
        if camera.task not in self._tasks:
            model = copy(camera.model)  # videos of the simulation keep their quality
            quality = model.vis.quality
            quality.shadowsize, quality.offsamples = 0, SAMPLES
            quality.numslices, quality.numstacks, quality.numquads = 8, 4, 1
            model.vis.global_.offwidth = model.vis.global_.offheight = SIDE
            self._tasks[camera.task] = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50.value)
        return self._tasks[camera.task]

    def draw(self, camera: Camera) -> np.ndarray:
        context, frame = self.load(camera), np.empty((SIDE, SIDE, 3), np.uint8)
        if self._terrain is not camera.terrain:
            self._terrain = camera.terrain
            for field in range(camera.model.nhfield):
                mujoco.mjr_uploadHField(camera.model, context, field)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN.value, context)  # each task has a buffer of its own
        mujoco.mjr_render(self._viewport, camera.scene, context)
        mujoco.mjr_readPixels(frame, None, self._viewport, context)
        return frame[::-1].copy()  # OpenGL counts rows from the bottom


def _open_opengl() -> Any:
    os.environ.setdefault("LP_NUM_THREADS", "0")  # Mesa's threads cost more than they save on so small a frame
    os.environ.setdefault("MESA_SHADER_CACHE_DISABLE", "true")  # it would write into the home folder
    stock = import_module(f"mujoco.{_backend()}").GLContext
    # It lasts as long as the process. Freeing it at exit would call a library that is by then half unloaded.
    context = type("LastingContext", (stock,), {"__del__": lambda context: None})(SIDE, SIDE)
    context.make_current()
    return context


def _backend() -> str:
    """The module of `mujoco` that opens a context without a display, unless the user has chosen one."""
    chosen = (os.environ.get("MUJOCO_GL") or os.environ.get("PYOPENGL_PLATFORM") or "").lower()
    if chosen in ("egl", "osmesa", "glfw", "cgl"):
        return chosen
    if chosen:
        raise ValueError(f"MUJOCO_GL is {chosen!r}, which names no way to render")
    if sys.platform != "linux":
        return "cgl" if sys.platform == "darwin" else "glfw"
    return "osmesa" if find_library("OSMesa") and not find_library("EGL_nvidia") else "egl"


_renderer = _Renderer()
_inherited: list[_Renderer] = []


def _start_afresh() -> None:
    """A forked process has lost the thread, and must neither use nor free its parent's context."""
    global _renderer
    _inherited.append(_renderer)
    _renderer = _Renderer()


os.register_at_fork(after_in_child=_start_afresh)
