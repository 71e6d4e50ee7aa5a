import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from copt.envs import EnvSpec, make_env
from copt.envs.states import can_set_state, get_state, set_state

make_env("dm_control/cartpole-swingup")  # imports dm_control without a renderer

from dm_control import suite  # noqa: E402
from dm_control.rl.control import PhysicsError, flatten_observation  # noqa: E402
from dm_control.utils import rewards  # noqa: E402

from copt.envs.control import TASKS  # noqa: E402
from copt.envs.control_shortcuts import SIGMOIDS, tolerance  # noqa: E402

# Stock quadruped-escape cannot reset without OpenGL, and the dog is slow to load.
COMPARED = [
    pytest.param(name, marks=[pytest.mark.slow] if name.startswith("dog") and name != "dog-fetch" else [])
    for name in TASKS
    if name != "quadruped-escape"
]


@pytest.mark.parametrize("name", COMPARED)
def test_every_task_equals_stock_dm_control(name):
    env = make_env(f"dm_control/{name}")
    stock = suite.load(*name.split("-"), task_kwargs={"random": 0})
    env.action_space.seed(0)
    env.reset(seed=1)
    env.step(env.action_space.sample())  # an earlier episode must leave no trace

    stock.task.random.seed(7)
    obs, expected = env.reset(seed=7)[0], stock.reset()
    assert tuple(env.obs_widths) == tuple(expected.observation)
    for _ in range(25):
        np.testing.assert_array_equal(obs, flatten_observation(expected.observation)["observations"].astype("f4"))
        action = env.action_space.sample()
        (obs, reward, *_), expected = env.step(action), stock.step(action)
        assert reward == pytest.approx(expected.reward, rel=1e-10, abs=1e-14)


@given(
    st.lists(st.floats(-50, 50), min_size=1, max_size=4),
    st.sampled_from([(0.0, 0.0), (-1.0, 2.0), (1.0, np.inf)]),
    st.sampled_from([0.0, 0.5, 30.0]),
    st.floats(0.01, 0.99),
)
def test_tolerance_equals_the_stock_one(numbers, bounds, margin, value):
    for sigmoid in [*SIGMOIDS, "cosine"]:
        for x in (numbers[0], np.array(numbers)):
            arguments = (x, bounds, margin, sigmoid, value)
            np.testing.assert_allclose(tolerance(*arguments), rewards.tolerance(*arguments), atol=1e-12)


def test_an_episode_ends_at_the_time_limit_without_terminating():
    env = make_env(EnvSpec("dm_control/cartpole-swingup", action_repeat=4), rewards=False)
    env.reset(seed=0)
    steps = [env.step(np.ones(1))[1:4] for _ in range(env.limit)]
    assert steps == [(0.0, False, False)] * 249 + [(0.0, False, True)]
    assert not env.spaces.terminates


def test_action_bounds_are_the_task_s_own():
    assert max(make_env("dm_control/quadruped-walk").spaces.high) == pytest.approx(1.1)


def test_invalid_physics_raises(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes a log file
    env = make_env("dm_control/cartpole-swingup")
    env.reset(seed=0)
    with pytest.raises(PhysicsError, match="BADCTRL"):
        env.step(np.array([np.nan]))


@pytest.mark.parametrize("name", ["walker-walk", "reacher-easy", "finger-turn_hard", "point_mass-hard", "fish-swim"])
def test_a_state_carries_the_episode_s_target_into_another_episode(name):
    env = make_env(f"dm_control/{name}")
    action = env.action_space.high / 2
    env.reset(seed=0)
    state, expected = get_state(env), env.step(action)
    env.reset(seed=1)
    set_state(env, state, elapsed=999)
    obs, reward, _, truncated, _ = env.step(action)
    np.testing.assert_allclose(obs, expected[0], atol=1e-5)
    assert reward == pytest.approx(expected[1]) and truncated


def test_random_terrain_needs_no_renderer_and_has_no_settable_state():
    env = make_env("dm_control/quadruped-escape")
    env.reset(seed=0)
    assert np.isfinite(env.step(np.zeros(12))[0]).all() and not can_set_state(env)


def test_building_a_task_is_silent_and_loads_neither_torch_nor_opengl(monkeypatch):
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    script = (
        "import os, sys; from copt.envs import make_env; make_env('dm_control/cheetah-run').reset();"
        "print({'torch', 'OpenGL', 'glfw'} & set(sys.modules), os.environ.get('MUJOCO_GL'))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("set() None\n", "")
