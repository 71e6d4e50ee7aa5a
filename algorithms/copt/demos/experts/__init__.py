"""The experts that ship with the package, so that their tasks need no file of demonstrations."""

import hashlib
import io
import json
from contextlib import closing, suppress
from dataclasses import asdict, replace
from importlib import metadata, resources

import numpy as np

from copt.cache import cache_dir
from copt.demos.dataset import VERSION, Demos
from copt.demos.experts.scripted import scripted_demos
from copt.demos.marks import mark_checked
from copt.demos.matching import match_parts, packed
from copt.demos.record import filmed, record_demos
from copt.demos.recorded import without_camera
from copt.envs import EnvSpec, make_env
from copt.envs.spec import CONTROL_PREFIX, METAWORLD_PREFIX
from copt.errors import InputError
from copt.rollout.play import Act

TASKS = ("cartpole-swingup", "finger-spin", "hopper-hop", "hopper-stand")
MIN_EPISODES, MAX_EPISODES = 10, 1000
SEED = 20_000
"""Far from the seeds that people choose, so that no evaluation starts where a demonstration does."""


def load_expert(task: str) -> Act:
    """A deterministic two-layer policy, trained with TD3 on the task's true reward."""
    with np.load(io.BytesIO(_weights(task))) as stored:
        w0, b0, w1, b1, w2, b2 = (stored[name].astype(np.float32) for name in ("w0", "b0", "w1", "b1", "w2", "b2"))

    def act(obs: np.ndarray) -> np.ndarray:
        x = (np.sign(obs) * np.log1p(np.abs(obs))) @ w0 + b0
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return np.tanh(np.maximum(np.maximum(x, 0) @ w1 + b1, 0) @ w2 + b2)

    return act


def bundled_demos(spec: EnvSpec, count: int | None = None) -> Demos:
    """At least `count` episodes of the task's expert, recorded on first use and then read from the cache."""
    scripted = spec.id.startswith(METAWORLD_PREFIX)
    if not scripted and spec.id not in [CONTROL_PREFIX + task for task in TASKS]:
        make_env(spec).close()  # a misspelt id is the likelier mistake
        raise InputError(
            f"No expert is bundled for {spec.id}, so `demos` must name a file. "
            f"Experts are bundled for: {', '.join(CONTROL_PREFIX + task for task in TASKS)}, {METAWORLD_PREFIX}TASK."
        )
    count = max(count or 0, MIN_EPISODES)
    if count > MAX_EPISODES:
        raise InputError(f"A bundled expert records at most {MAX_EPISODES} episodes, not {count}. Lower num_demos.")
    if spec.renders:  # the expert acts on the state, and rendering is too quick to be worth the room in the cache
        make_env(spec).close()  # fails at once on a machine that cannot render
        return filmed(bundled_demos(without_camera(spec), count), spec)
    if scripted:  # recording takes under a second, so nothing is cached
        return scripted_demos(spec, count, SEED)
    origin = [asdict(spec), count, SEED, VERSION, metadata.version("mujoco"), metadata.version("dm_control")]
    key = hashlib.sha256(json.dumps(origin, sort_keys=True).encode() + _weights(spec.task)).hexdigest()[:16]
    path = cache_dir("demos") / f"{spec.task}-{key}.npz"
    with suppress(InputError):  # missing or damaged
        return Demos.load(path)
    demos = _record(spec, count)
    demos.save(path)
    return demos


def _record(spec: EnvSpec, count: int) -> Demos:
    """The expert sees the whole observation, even where the learner is to see only `obs_keys`."""
    whole = replace(spec, obs_keys=None)
    demos = record_demos(load_expert(spec.task), whole, count, SEED)
    with closing(make_env(spec)) as env:
        parts = env.spaces.parts
    obs = packed(demos.episodes.obs, match_parts(demos.parts, demos.obs_dim, parts).columns, parts)
    return mark_checked(replace(demos, episodes=replace(demos.episodes, obs=obs), parts=parts), spec)


def _weights(task: str) -> bytes:
    return (resources.files(__name__) / f"{task}.npz").read_bytes()
