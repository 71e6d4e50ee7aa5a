"""Simulators as users have them: unseeded, shared, wrapped, failing, batched, or changed since the last run."""

import json
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from odd_tasks import Point, homing, point

from copt.envs import EnvSpec, differences, fingerprint, make_env, reports_success
from copt.envs.states import can_set_state, get_state, set_state
from copt.errors import InputError
from copt.rollout.evaluation import summarise
from copt.rollout.play import play

MODES = ["NEXT_STEP", "SAME_STEP", "DISABLED"]


def trajectories(spec, episodes=5, act=homing):
    return [episode.obs for episode in play(act, spec, episodes, 0)]


@pytest.mark.parametrize("spec", [point(mode="frozen"), point("vector", autoreset="NEXT_STEP", mode="frozen")])
def test_a_simulator_that_ignores_its_seed_plays_distinct_episodes(spec):
    assert len({obs[0].tobytes() for obs in trajectories(spec)}) == 5


def test_one_that_only_fails_to_pass_its_seed_on_is_seeded_all_the_same():
    np.testing.assert_equal(trajectories(point(mode="drops_seed")), trajectories(point()))


@pytest.mark.parametrize("factory", ["singleton", "GlobalClient"])
def test_a_shared_simulator_plays_the_episodes_of_a_private_one(factory):
    np.testing.assert_equal(trajectories(point(factory)), trajectories(point()))


def test_playing_builds_one_simulator_and_closes_it_even_after_an_error():
    Point.unclosed.clear()
    play(lambda obs: 0 * obs + (len(Point.unclosed) - 1) * 9, point(), 3, 0)  # a second one would put it out of bounds
    with pytest.raises(RuntimeError, match=r"called sys.exit\('licence server lost'\)"):
        play(homing, point(mode="quit"), 10, 0)
    assert not Point.unclosed


def wrapped_pendulum(limit=None):
    return gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("Pendulum-v1", max_episode_steps=limit))


@pytest.mark.parametrize(("own", "asked", "steps"), [(None, 500, 500), (1100, None, 1100), (None, None, 200)])
def test_a_time_limit_under_another_wrapper_is_found(own, asked, steps):
    spec = EnvSpec(f"{__name__}:wrapped_pendulum", {"limit": own}, max_episode_steps=asked)
    [episode] = play(lambda obs: np.zeros((1, 1)), spec, 1, 0)
    assert len(episode.action) == steps


@pytest.mark.parametrize(("key", "named"), [("success", None), ("is_success", None), ("solved", "solved")])
def test_success_on_any_step_counts_even_within_a_repeated_action(key, named):
    spec = replace(point(goal=0.5, key=key), success=named, action_repeat=3)
    played = play(lambda obs: np.float32(-0.3 * np.sign(obs) * (obs[:, :1] > 0)), spec, 30, 0)
    passed = [[e.obs[:-1] + 0.1 * repeats * e.action for repeats in (1, 2, 3)] for e in played]
    expected = [bool((np.abs(places).max(-1) < 0.5).any()) for places in passed]
    assert [episode.success for episode in played] == expected
    assert 0 < summarise(played).success_rate == np.mean(expected) < 1
    assert sum(info[key] for episode in played for info in episode.info) < sum(expected)


def test_no_report_of_success_is_no_rate_and_a_misspelt_key_is_refused():
    assert summarise(play(homing, point(), 2, 0)).success_rate is None and not reports_success(point())
    with pytest.raises(InputError, match=r"only the info keys \['success'\]"):
        reports_success(replace(point(goal=0.1), success="sucess"))


def test_a_scripted_controller_gets_raw_observations_and_is_reset_for_each_episode():
    class Controller:
        def __init__(self):
            self.calls = []

        def reset(self):
            self.calls.append(0)

        def act(self, obs):
            self.calls[-1] += 1
            return homing(obs["x"])

    for how in (lambda controller: controller), (lambda controller: controller.act):
        played = play(how(controller := Controller()), point("TensorPoints", name="raw"), 3, 0, raw=True)
        assert controller.calls == [20, 20, 20] and all(episode.success for episode in played)


@pytest.mark.parametrize("autoreset", MODES)
def test_a_vector_environment_plays_the_episodes_of_single_ones_with_their_final_observations(autoreset):
    def outwards(obs):
        return np.float32(0.2 * np.sign(obs))

    batched = play(outwards, point("vector", autoreset=autoreset, wall=1.1, goal=0.6), 7, 0, batch=3)
    single = play(outwards, point(wall=1.1, goal=0.6), 7, 0)
    assert {episode.terminated for episode in single} == {episode.success for episode in single} == {True, False}
    np.testing.assert_equal([vars(episode) for episode in batched], [vars(episode) for episode in single])


def test_a_vector_environment_that_cannot_repeat_actions_is_refused():
    with pytest.raises(InputError, match="leave action_repeat out"):
        make_env(replace(point("vector", autoreset="NEXT_STEP"), action_repeat=2))


def test_bounds_come_from_the_user_or_else_from_the_demonstrations():
    spec, shown = point(mode="unbounded"), np.array([[-3.0, 1.0], [7.0, 2.0]])
    (env := make_env(spec)).bound(shown)
    np.testing.assert_allclose(env.env_spec.action_bounds, [[-4, 0.9], [8, 2.1]])
    own = replace(spec, action_bounds=(-2, [2, 5]))
    (env := make_env(own)).bound(shown)
    assert env.env_spec == own and make_env(own).spaces.high == (2, 5)
    with pytest.raises(InputError, match="has 2 actions"):
        make_env(replace(spec, action_bounds=([0, 0, 0], 1)))


class DictState(Point):
    def get_state(self):
        return {"x": self.x, "clock": {"t": self.t}}

    def set_state(self, state):
        self.x, self.t = state["x"], state["clock"]["t"].__index__()


class OpaqueState(DictState):
    def get_state(self):
        return {"handle": object()}


def test_a_state_may_be_a_dict_of_numbers_and_anything_else_cannot_be_set():
    env = make_env(f"{__name__}:DictState")
    assert can_set_state(env) and not can_set_state(make_env(f"{__name__}:OpaqueState"))
    env.reset(seed=0), env.step([1, 0])
    state, (expected, *_) = get_state(env), env.step([0, 1])
    env.reset(seed=1), set_state(env, state)
    assert (env.step([0, 1])[0] == expected).all() and env.unwrapped.t == 2


def reacher(hide_goal):
    from gymnasium.envs.mujoco.reacher_v5 import ReacherEnv

    class Own(ReacherEnv):
        def _get_obs(self):
            return super()._get_obs() + hide_goal * self.goal.sum()  # drawn at each reset, and no part of the joints

    return Own()


@pytest.mark.parametrize("hide_goal", [False, True])
def test_joints_count_as_the_state_only_if_they_are_all_of_it(hide_goal):
    assert can_set_state(make_env(EnvSpec(f"{__name__}:reacher", {"hide_goal": hide_goal}))) != hide_goal


def test_a_fingerprint_notices_other_gravity():
    stored = json.loads(json.dumps(fingerprint(EnvSpec("Pendulum-v1"))))
    assert differences(stored, fingerprint(EnvSpec("Pendulum-v1", {"g": 10.0}))) == []
    assert differences(stored, fingerprint(EnvSpec("Pendulum-v1", {"g": 2.0})))
    assert "from 200 to 50" in differences(stored, fingerprint(EnvSpec("Pendulum-v1", max_episode_steps=50)))[0]


@pytest.mark.parametrize("mode", ["", "frozen", "noisy", "unseeded"])
def test_a_fingerprint_notices_changed_code_and_not_randomness(mode, monkeypatch):
    stored = json.loads(json.dumps(fingerprint(point(mode=mode))))
    assert not any(differences(stored, fingerprint(point(mode=mode))) for _ in range(3))
    monkeypatch.setattr(Point, "speed", 0.02)
    assert differences(stored, fingerprint(point(mode=mode)))
