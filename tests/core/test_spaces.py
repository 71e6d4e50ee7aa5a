import json
from dataclasses import asdict

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple, flatten
from gymnasium.vector.utils import concatenate, create_empty_array

from copt.envs import EnvSpec, make_env
from copt.errors import InputError
from copt.spaces import Spaces

ARM = Dict(goal=Box(-1, 1, (2,), np.float64), arm=Dict(joints=Box(-1, 1, (2, 3)), tool=Discrete(3, start=1)))
SPACES = [
    ARM,
    Box(-1, 1, (4,), np.float64),
    Box(-1, 1, (1, 3)),
    Box(-1, 1, ()),
    Discrete(4),
    MultiDiscrete([[2, 3], [4, 2]], start=[[0, -1], [5, 0]]),
    Tuple((Discrete(2), Dict(on=MultiBinary(3)), Box(-1, 1, (2,)))),
]


def spaces_for(space):
    class Sampled(gym.Env):
        observation_space, action_space = space, Discrete(2)

    gym.register("Sampled-v0", Sampled)
    try:
        return make_env(EnvSpec("Sampled-v0")).spaces
    finally:
        del gym.registry["Sampled-v0"]


@pytest.mark.parametrize("space", SPACES)
def test_packing_agrees_with_gymnasium(space):
    spaces = spaces_for(space)
    space.seed(0)
    samples = [space.sample() for _ in range(4)]
    rows = np.float32([flatten(space, sample) for sample in samples])
    np.testing.assert_array_equal(spaces.pack(samples[0]), rows[0], strict=True)
    batch = concatenate(space, samples, create_empty_array(space, 4))
    for given in batch, rows, rows.astype(float):
        np.testing.assert_array_equal(spaces.pack(given), rows, strict=True)
    assert Spaces.from_dict(json.loads(json.dumps(asdict(spaces)))) == spaces


def test_parts_are_found_by_name():
    spaces, obs = spaces_for(ARM), ARM.sample()
    row = np.float32(flatten(ARM, obs))
    reordered = {"camera": None} | dict(reversed(obs.items()))
    flat = {"goal": obs["goal"].tolist(), "arm/tool": obs["arm"]["tool"], "arm/joints": obs["arm"]["joints"]}
    np.testing.assert_array_equal(spaces.pack([reordered, flat]), [row, row])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"arm": {"joints": np.zeros((2, 3))}}, "no part 'arm/tool'.*'joints'"),
        ({"goal": np.zeros(3)}, r"'goal' has shape \(3,\), but should have shape \(2,\)"),
        ({"goal": np.zeros((5, 2))}, "batches of one size"),
        ({"goal": ["a", "b"]}, "'goal' must be an array of numbers"),
        ({"arm": {"joints": np.zeros((2, 3)), "tool": 0}}, "whole numbers 1 to 3"),
        ({"goal": [0, np.nan]}, "nan at entry 1 of 'goal'"),
    ],
)
def test_a_wrong_observation_is_refused_with_its_cause(change, message):
    spaces = spaces_for(ARM)
    with pytest.raises(InputError, match=message):
        spaces.require_finite(spaces.pack(ARM.sample() | change))
