"""Demonstrations of Meta-World's tasks, recorded from its scripted controllers as a person would record them."""

from contextlib import closing

import numpy as np

from copt.demos.dataset import Demos, Episode
from copt.demos.marks import mark_checked
from copt.envs import EnvSpec, make_env
from copt.envs.metaworld import scripted_expert
from copt.envs.quiet import quietly
from copt.errors import InputError

STEPS_AFTER_SUCCESS = 5
ATTEMPTS = 5
"""For each episode that is wanted."""


def scripted_demos(spec: EnvSpec, count: int, seed: int) -> Demos:
    """`count` episodes that stop soon after they succeed. Attempts that fail are left out."""
    episodes: list[Episode] = []
    with closing(make_env(spec)) as env, quietly():
        expert = scripted_expert(spec.task)
        for attempt in range(ATTEMPTS * count):
            obs, actions, rewards, since_success, over = [env.reset(seed=seed + attempt)[0]], [], [], -1, False
            while not over and since_success < STEPS_AFTER_SUCCESS:
                actions.append(expert(env.raw_obs))
                seen, reward, _, over, _ = env.step(actions[-1])
                obs.append(seen)
                rewards.append(reward)
                since_success += bool(env.success) or since_success >= 0
            if since_success >= 0:
                episodes.append(Episode(np.array(obs), np.array(actions), np.array(rewards)))
            if len(episodes) == count:
                return mark_checked(Demos(episodes, action_repeat=spec.action_repeat, parts=env.spaces.parts), spec)
    raise InputError(
        f"The scripted expert of {spec.id} succeeded in only {len(episodes)} of {ATTEMPTS * count} episodes. "
        "Raise env.max_episode_steps, or name a file as `demos`."
    )
