"""Records demonstrations by playing a policy."""

from contextlib import closing

import numpy as np

from copt.demos.dataset import Demos, Episode
from copt.demos.marks import mark_checked
from copt.demos.recorded import completed, rendered
from copt.envs import EnvSpec, make_env
from copt.errors import InputError
from copt.rollout.play import Act, play

BATCH = 10


def record_demos(act: Act, spec: EnvSpec, episodes: int, seed: int = 0, *, raw: bool = False) -> Demos:
    """Episodes with their rewards, their true endings and, where it can be set again, the simulator's state.

    `act` gets a batch of packed observations, or with `raw` one observation as the environment returned it.
    """
    played = play(act, spec, episodes, seed, states=True, batch=BATCH, raw=raw)
    with closing(make_env(spec)) as env:
        spaces = env.spaces
    recorded = [
        Episode(each.obs, each.action, each.reward, each.state, each.terminated, each.frames if spaces.images else None)
        for each in played
    ]
    demos = Demos(recorded, action_repeat=spec.action_repeat, parts=spaces.parts, images=spaces.images)
    action = demos.episodes.action
    in_bounds = not spaces.low or np.array_equal(action, action.clip(*np.array([spaces.low, spaces.high], np.float32)))
    return mark_checked(demos, spec) if in_bounds and np.isfinite(demos.episodes.obs).all() else demos


def filmed(demos: Demos, spec: EnvSpec) -> Demos:
    """Episodes that were recorded in `without_camera(spec)`, as `spec` observes them."""
    if demos.episodes.state is None:
        raise InputError(f"The states of {spec.id} cannot be stored, so only a camera policy can record its frames.")
    with closing(make_env(spec)) as env:
        return mark_checked(completed(rendered(demos, env), env.spaces), spec)
