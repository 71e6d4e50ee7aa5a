"""Records demonstrations by playing a policy."""

from contextlib import closing

import numpy as np

from copt.demos.dataset import Demos, Episode
from copt.demos.marks import mark_checked
from copt.envs import EnvSpec, make_env
from copt.rollout.play import Act, play

BATCH = 10


def record_demos(act: Act, spec: EnvSpec, episodes: int, seed: int = 0, *, raw: bool = False) -> Demos:
    """Episodes with their rewards, their true endings and, where it can be set again, the simulator's state.

    `act` gets a batch of packed observations, or with `raw` one observation as the environment returned it.
    """
    played = play(act, spec, episodes, seed, states=True, batch=BATCH, raw=raw)
    recorded = [Episode(each.obs, each.action, each.reward, each.state, each.terminated) for each in played]
    with closing(make_env(spec)) as env:
        spaces = env.spaces
    demos = Demos(recorded, action_repeat=spec.action_repeat, parts=spaces.parts)
    action = demos.episodes.action
    in_bounds = not spaces.low or np.array_equal(action, action.clip(*np.array([spaces.low, spaces.high], np.float32)))
    return mark_checked(demos, spec) if in_bounds and np.isfinite(demos.episodes.obs).all() else demos
