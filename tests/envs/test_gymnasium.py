import json
import sys
from dataclasses import asdict

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from copt.envs import EnvSpec, make_env
from copt.envs.states import can_set_state, get_state, set_state
from copt.errors import InputError
from copt.rollout.play import episode_seed, play
from copt.spaces import Part, Spaces

VECTOR = spaces.Box(-1, 1, (2,))


class Echo(gymnasium.Env):
    """Shows the given observation, and keeps the last action."""

    def __init__(self, observation_space=VECTOR, action_space=VECTOR, obs=None):
        self.observation_space, self.action_space, self.obs = observation_space, action_space, obs

    def reset(self, *, seed=None, options=None):
        return self.obs, {}

    def step(self, action):
        self.action = action
        return self.obs, 1.0, False, False, {}


gymnasium.register("Echo-v0", Echo)


@pytest.mark.parametrize("name", ["Pendulum-v1", "CartPole-v1", "MountainCarContinuous-v0", "Acrobot-v1", "Hopper-v4"])
def test_steps_equal_gymnasium_s_and_resume_from_a_state(name, recwarn):
    env = make_env(name)
    assert not recwarn.list and can_set_state(env)
    stock = gymnasium.make(name)
    assert env.limit == stock.spec.max_episode_steps
    env.reset(seed=3), stock.reset(seed=3), stock.action_space.seed(0)
    for _ in range(5):
        state, action = get_state(env), stock.action_space.sample()
        (obs, *rest, _), (expected, *expected_rest, _) = env.step(action), stock.step(action)
        assert obs.dtype == np.float32 and (obs == expected.astype(np.float32)).all() and rest == expected_rest
    env.reset(seed=4)
    set_state(env, state, elapsed=env.limit - 1)
    again, _, _, truncated, _ = env.step(action)
    assert truncated and again == pytest.approx(obs, abs=1e-6)


def test_action_repeat_sums_rewards_and_stops_at_a_termination():
    def pushed(repeat):
        return play(lambda obs: np.ones(len(obs), int), EnvSpec("CartPole-v1", action_repeat=repeat), 1, 0)[0]

    single, triple = pushed(1), pushed(3)
    assert triple.terminated and triple.reward.sum() == single.reward.sum() and triple.reward[0] == 3
    np.testing.assert_array_equal(triple.obs[[1, -1]], single.obs[[3, -1]])
    assert make_env(EnvSpec("CartPole-v1", action_repeat=3)).limit == 167


def test_the_time_limit_can_be_raised_and_is_never_absent():
    [episode] = play(lambda obs: np.zeros((1, 1)), EnvSpec("Pendulum-v1", max_episode_steps=230), 1, 0)
    assert len(episode.action) == 230 and not episode.terminated
    assert make_env("Echo-v0").limit == 1000


def test_dict_observations_follow_the_recorded_order():
    parts = spaces.Dict(b=VECTOR, a=spaces.Discrete(3), camera=spaces.Box(0, 1, (64, 64, 3)))
    kwargs = {"observation_space": parts, "obs": {"a": 2, "b": [0.5, -0.5], "camera": None}}
    env = make_env(EnvSpec("Echo-v0", kwargs, obs_keys=("a", "b")))
    assert list(env.reset()[0]) == [0, 0, 1, 0.5, -0.5] and tuple(env.obs_widths) == ("a", "b")
    with pytest.raises(InputError, match="leave that part of a Dict out with obs_keys"):
        make_env(EnvSpec("Echo-v0", kwargs))
    with pytest.raises(InputError, match="Did you mean 'camera'"):
        make_env(EnvSpec("Echo-v0", kwargs, obs_keys=("camra",)))


def test_actions_arrive_in_the_environment_s_shape_and_bounds():
    own = spaces.Box(0, 0.1, (2, 2), np.float64)  # 0.1 rounds up in float32
    env = make_env(EnvSpec("Echo-v0", {"action_space": own, "obs": [0, 0]}))
    env.reset()
    env.step(np.float32(env.spaces.high))
    assert env.spaces.action_dim == 4 and own.contains(env.unwrapped.action)
    assert make_env("CartPole-v1").spaces == Spaces(obs_dim=4, parts=(Part(shape=(4,)),), choices=2)


@pytest.mark.parametrize(
    "kwargs",
    [
        {"action_space": spaces.MultiDiscrete([2, 3], start=[1, 1])},
        {"action_space": spaces.Discrete(3, start=-1)},
        {"action_space": spaces.Dict(a=VECTOR)},
        {"action_space": spaces.Box(1, 1, (1,))},
        {"action_space": spaces.Box(0, 5, (1,), np.int64)},
        {"observation_space": spaces.Text(5)},
        {"observation_space": spaces.Tuple([VECTOR, spaces.Sequence(VECTOR)])},
        {"observation_space": spaces.Box(0, 1, (84, 84, 3))},
    ],
)
def test_unsupported_spaces_are_refused(kwargs):
    with pytest.raises(InputError, match="unsupported"):
        make_env(EnvSpec("Echo-v0", kwargs))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (EnvSpec("Pendulm-v1"), "Did you mean 'Pendulum-v1'"),
        (EnvSpec("FetchReach-v4"), "as in MODULE:FetchReach-v4"),
        (EnvSpec("walker-run"), "Did you mean 'dm_control/walker-run'"),
        (EnvSpec("dm_control/walker-rn"), "Did you mean 'walker-run'"),
        (EnvSpec("Pendulum-v1", {"gravity": 1}), "unexpected keyword argument 'gravity'"),
        (EnvSpec("Pendulum-v1", obs_keys=("a",)), "Remove obs_keys"),
        (EnvSpec("no_such_module:make"), "PYTHONPATH"),
        (EnvSpec("fractions:make"), "has no 'make'"),
        (EnvSpec("fractions:Fraction"), "must return a gymnasium.Env"),
    ],
)
def test_a_bad_spec_names_its_cause(spec, message):
    with pytest.raises(InputError, match=message):
        make_env(spec)


def test_a_factory_in_the_current_folder_gets_its_arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "my_swing.py").write_text(
        "import gymnasium\n"
        "def make(g): return gymnasium.make('Pendulum-v1', g=g, max_episode_steps=7)\n"
        "gymnasium.register('MySwing-v0', 'gymnasium.envs.classic_control:PendulumEnv', max_episode_steps=9)\n"
    )
    env = make_env(EnvSpec("my_swing:make", {"g": 2.0}))
    assert env.unwrapped.g == 2.0 and env.limit == 7
    assert make_env("my_swing:MySwing-v0").limit == 9


def test_a_spec_survives_json():
    spec = EnvSpec("dm_control/walker-run", {"time_limit": 5}, 2, ("height", "velocity"), 10)
    assert EnvSpec(**json.loads(json.dumps(asdict(spec)))) == spec and spec.task == "walker-run"


def test_played_episodes_equal_a_plain_loop_whatever_the_batch():
    def lean(obs):
        return (obs[..., 2] > 0).astype(int)

    played = play(lean, "CartPole-v1", 5, 11, states=True)
    assert len({len(episode.action) for episode in played}) > 1
    stock = gymnasium.make("CartPole-v1")
    for i, (episode, in_pairs) in enumerate(zip(played, play(lean, "CartPole-v1", 5, 11, batch=2), strict=True)):
        seen, over = [stock.reset(seed=episode_seed(11, i))[0]], False
        while not over:
            obs, _, over, _, _ = stock.step(lean(seen[-1]))
            seen.append(obs)
        for recorded in episode.obs, in_pairs.obs, episode.state.astype(np.float32):
            np.testing.assert_array_equal(recorded, seen)
        assert episode.terminated and (episode.action == lean(episode.obs[:-1])).all()
