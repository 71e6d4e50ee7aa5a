"""From an id to the environment that it names: a dm_control or Meta-World task, a Gymnasium id or a user's factory."""

import atexit
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from importlib import import_module
from inspect import Parameter, signature
from typing import Any

import gymnasium
from gymnasium.wrappers import TimeLimit

from copt.envs.failures import cannot_render, describe, lacks_opengl
from copt.envs.metaworld import make_task
from copt.envs.spec import CONTROL_PREFIX, METAWORLD_PREFIX, EnvSpec
from copt.envs.vector import VectorAdapter, is_vector_env
from copt.errors import InputError
from copt.redaction import masked_paths

_vector_envs: dict[tuple[Any, str], VectorAdapter] = {}
"""The latest vector environment, by its factory and arguments. Many can be built only once in a process."""


def build(spec: EnvSpec, *, rewards: bool, render: bool, size: int = 1, exact: bool = False) -> gymnasium.Env:
    """The environment as its source returns it, or a `VectorAdapter` around a vector environment.

    A vector environment is asked for `size` environments. Unless `exact`, any number will do if it is already built.
    """
    if hidden := masked_paths(spec.kwargs):
        raise InputError(
            f"{spec.id} needs the secret argument {', '.join(hidden)}, which is never stored. Give its value in "
            "env.kwargs, or to a command with --env-kwargs."
        )
    kwargs = {**spec.kwargs, "render_mode": "rgb_array"} if render else spec.kwargs
    try:
        if spec.id.startswith(CONTROL_PREFIX):
            with _without_opengl("render_mode" not in kwargs):
                from copt.envs.control import ControlEnv
            env = ControlEnv(spec.task, rewards=rewards, **kwargs)
            if spec.renders:
                env.add_camera(alone=not (spec.policy_keys or spec.obs_keys), every=spec.action_repeat)
            return env
        with warnings.catch_warnings():
            # Demonstrations belong to the version that recorded them, so advice to upgrade does not apply.
            warnings.filterwarnings("ignore", message=".*is out of date")
            if spec.id.startswith(METAWORLD_PREFIX):
                warnings.simplefilter("ignore")  # that its bounds lose precision
                return make_task(spec.task, **kwargs)
            if spec.imports_code and (factory := _import_factory(spec.id)):
                return _call_factory(spec.id, factory, kwargs, size, exact)
            return _make_registered(spec.id.rpartition(":")[2], kwargs)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        if render and isinstance(error, TypeError) and "render_mode" in str(error):
            raise InputError(
                f"{spec.id} takes no argument render_mode. To film it, accept render_mode='rgb_array' and return a "
                "picture from render()."
            ) from error
        if not render and lacks_opengl(error):
            raise cannot_render(spec.id, error) from error
        raise InputError(f"Could not build the environment {spec.id!r}: {describe(error)}") from error


def take_over_time_limit(env: Any, spec: EnvSpec) -> tuple[gymnasium.Env, int | None]:
    """The environment and its own time limit, which the caller must enforce.

    A `TimeLimit` under other wrappers cannot be removed, so it is lifted if `spec` sets another limit.
    """
    limits = []
    if isinstance(env, TimeLimit):
        env, limits = env.env, [env._max_episode_steps]
    layer = env
    while isinstance(layer, gymnasium.Wrapper):
        if isinstance(layer, TimeLimit):
            # The same wrapper may be handed out again, for a spec that wants its limit back.
            limits.append(vars(layer).setdefault("_declared_steps", layer._max_episode_steps))
            layer._max_episode_steps = sys.maxsize if spec.max_episode_steps else limits[-1]
        layer = layer.env
    if spec.id.startswith(CONTROL_PREFIX) or isinstance(env, VectorAdapter):
        return env, env.limit
    return env, min(limits) if limits else getattr(layer.spec, "max_episode_steps", None)


@atexit.register
def close_vector_envs() -> None:
    """Close the vector environment that this process keeps, if it has one."""
    while _vector_envs:
        _vector_envs.popitem()[1].vector_env.close()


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
        known = list(gymnasium.registry)
        with _without_opengl(True), suppress(ImportError):
            known += [CONTROL_PREFIX + task for task in import_module("copt.envs.control").TASKS]
        by_task = {EnvSpec(id).task.lower(): id for id in known}
        nearest = get_close_matches(EnvSpec(name).task.lower(), by_task, n=1)
        fix = f"Did you mean {by_task[nearest[0]]!r}? " if nearest else ""
        raise InputError(
            f"Unknown environment {name!r}. {fix}If a package registers it, put that package's module in front, as in "
            f"MODULE:{name} or gymnasium_robotics:FetchPickAndPlace-v4. The other forms are dm_control/DOMAIN-TASK, "
            "metaworld/TASK and package.module:factory."
        ) from None


def _import_factory(name: str) -> Callable[..., Any] | None:
    """The factory of `module:factory`, or None for `module:Id-v0`, where the module registers environments."""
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
        return None
    if not hasattr(module, attribute):
        raise InputError(f"The module {module_name!r} has no {attribute!r}. Name a function or class in it.")
    return getattr(module, attribute)


def _call_factory(name: str, factory: Any, kwargs: dict[str, Any], size: int, exact: bool) -> gymnasium.Env:
    key = factory, repr(kwargs)
    parameters = signature(factory).parameters
    resizable = "num_envs" in parameters or any(each.kind is Parameter.VAR_KEYWORD for each in parameters.values())
    resizable &= "num_envs" not in kwargs
    if kept := _vector_envs.get(key):
        if not exact or kept.size == size:
            return kept
        if not resizable:
            raise InputError(
                f"{name} returns {kept.size} environments, where this process has to step {size}. Give it a parameter "
                "num_envs and leave that out of env.kwargs; its value comes from resources.envs_per_runner."
            )
    sized = resizable and ("num_envs" in parameters or kept is not None)
    if sized:
        close_vector_envs()
    env = factory(**kwargs, num_envs=size) if sized else factory(**kwargs)
    if is_vector_env(env):
        close_vector_envs()
        _vector_envs[key] = VectorAdapter(env)
        if sized and exact and env.num_envs != size:
            raise InputError(f"{name} was called with num_envs={size}, but returned {env.num_envs} environments.")
        return _call_factory(name, factory, kwargs, size, exact)
    if not isinstance(env, gymnasium.Env):
        raise InputError(f"{name} returned a {type(env).__name__}. It must return a gymnasium.Env or a VectorEnv.")
    return env
