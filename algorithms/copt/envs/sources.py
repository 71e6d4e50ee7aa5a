"""From an id to the environment that it names: a dm_control task, a Gymnasium id or a user's factory."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from typing import Any

import gymnasium
from gymnasium.wrappers import TimeLimit

from copt.envs.spec import CONTROL_PREFIX, EnvSpec
from copt.errors import InputError


def build(spec: EnvSpec, *, rewards: bool, render: bool) -> tuple[gymnasium.Env, int | None]:
    """The environment and its own time limit, which the caller must enforce."""
    kwargs = {**spec.kwargs, "render_mode": "rgb_array"} if render else spec.kwargs
    try:
        if spec.id.startswith(CONTROL_PREFIX):
            with _without_opengl("render_mode" not in kwargs):
                from copt.envs.control import ControlEnv
            control = ControlEnv(spec.task, rewards=rewards, **kwargs)
            return control, control.limit
        with warnings.catch_warnings():
            # Demonstrations belong to the version that recorded them, so advice to upgrade does not apply.
            warnings.filterwarnings("ignore", message=".*is out of date")
            env = _call_factory(spec.id, kwargs) if spec.imports_code else _make_registered(spec.id, kwargs)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Could not build the environment {spec.id!r}: {type(error).__name__}: {error}") from error
    if isinstance(env, TimeLimit):
        return env.env, env._max_episode_steps
    return env, env.spec.max_episode_steps if env.spec else None


@contextmanager
def _without_opengl(wanted: bool) -> Iterator[None]:
    """dm_control picks a renderer when first imported, which is slow and warns on a machine with no display."""
    if not wanted or "MUJOCO_GL" in os.environ:
        yield
        return
    os.environ["MUJOCO_GL"] = "off"
    try:
        yield
    finally:
        del os.environ["MUJOCO_GL"]


def _make_registered(name: str, kwargs: dict[str, Any]) -> gymnasium.Env:
    try:
        return gymnasium.make(name, **{"disable_env_checker": True, **kwargs})
    except gymnasium.error.UnregisteredEnv:
        with _without_opengl(True):
            from copt.envs.control import TASKS
        known = [*gymnasium.registry, *(CONTROL_PREFIX + task for task in TASKS)]
        by_task = {EnvSpec(id).task.lower(): id for id in known}
        nearest = get_close_matches(EnvSpec(name).task.lower(), by_task, n=1)
        fix = f"Did you mean {by_task[nearest[0]]!r}? " if nearest else ""
        raise InputError(
            f"Unknown environment {name!r}. {fix}Use a Gymnasium id, dm_control/DOMAIN-TASK or package.module:factory."
        ) from None


def _call_factory(name: str, kwargs: dict[str, Any]) -> gymnasium.Env:
    """`module:factory`, or Gymnasium's `module:Id-v0` for a module that registers environments."""
    module_name, _, attribute = name.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        raise InputError(
            f"The environment {name!r} needs the module {error.name!r}, which cannot be imported. "
            "Install it, run from the folder that holds it, or add that folder to PYTHONPATH."
        ) from None
    if not attribute.isidentifier():
        return _make_registered(attribute, kwargs)
    if not hasattr(module, attribute):
        raise InputError(f"The module {module_name!r} has no {attribute!r}. Name a function or class in it.")
    env = getattr(module, attribute)(**kwargs)
    if not isinstance(env, gymnasium.Env):
        raise InputError(f"{name} returned a {type(env).__name__}. It must return a gymnasium.Env.")
    return env
