import json
import re
from dataclasses import replace

import gymnasium
import numpy as np
import pytest

from copt.demos.check import check_demos, fit_demos, prepare_demos, settle_endings
from copt.demos.dataset import Demos, Episode
from copt.demos.experts import load_expert
from copt.demos.readers import ReadOptions, read_demos
from copt.demos.record import record_demos
from copt.demos.repairs import repair
from copt.envs import EnvSpec
from copt.errors import InputError
from copt_service.cli import main

BENCHMARK = [
    *("cartpole-swingup", "finger-spin", "hopper-stand", "hopper-hop"),
    *("walker-stand", "walker-walk", "walker-run", "cheetah-run"),
]
WALKER, PENDULUM = EnvSpec("dm_control/walker-walk", max_episode_steps=100), EnvSpec("Pendulum-v1")
CAR = EnvSpec("MountainCarContinuous-v0")
WALKER_SORTED = [14, *range(14), *range(15, 24)]  # height, orientations, velocity


def noise(spec, width, bound=1.0, episodes=2):
    rng = np.random.default_rng(0)
    return record_demos(lambda obs: rng.uniform(-bound, bound, (len(obs), width)).astype("f4"), spec, episodes)


def rocking(obs):
    return np.where(obs[:, 1:] >= 0, 1, -1).astype("f4")


def changed(demos, **arrays):
    return replace(demos, episodes=replace(demos.episodes, **arrays))


def shifted(demos, rows):
    return Demos([replace(episode, action=np.roll(episode.action, rows, 0)) for episode in demos.episodes])


def kinds(demos, spec, options=None):
    return [problem.kind for problem in check_demos(demos, spec, options or ReadOptions()).problems]


def passes_after_the_named_repairs(demos, spec):
    messages = " ".join(problem.message for problem in check_demos(demos, spec).problems)
    named = {name: int(v) if re.fullmatch(r"-?\d+", v) else v for name, v in re.findall(r"`(\w+): (\S+)`", messages)}
    spec, options = replace(spec, action_repeat=named.get("action_repeat", 1)), ReadOptions(**named)
    report = check_demos(repair(demos, options), spec, options)
    return report.ok and report.replay_error < 0.01


@pytest.fixture(scope="module", params=["with states", "without states"])
def strip(request):
    return lambda demos: demos if request.param == "with states" else changed(demos, state=None)


@pytest.mark.parametrize("task", BENCHMARK)
def test_the_benchmark_files_pass(shared, task, strip):
    report = check_demos(strip(read_demos(shared / "demos" / f"{task}.npz")), f"dm_control/{task}")
    assert report.ok and report.replay_error < 1e-3 and not report.notices


@pytest.mark.slow
@pytest.mark.parametrize("task", BENCHMARK)
def test_a_shift_is_found_in_each_benchmark_file(shared, task, strip):
    demos = strip(read_demos(shared / "demos" / f"{task}.npz"))
    assert kinds(shifted(demos, 1), f"dm_control/{task}") == ["action_offset"]


def test_the_hopper_sample_passes_with_its_actions_clipped(shared):
    demos, notices = prepare_demos(shared / "samples/cs285_hopper.pkl", EnvSpec("Hopper-v4"))
    assert any("43.7%" in notice and "clipped" in notice for notice in notices)
    assert not any("not possible" in notice for notice in notices)
    assert np.abs(demos.episodes.action).max() == 1 and not demos.transitions().terminated.any()


@pytest.mark.parametrize(
    ("sample", "env", "terminations"),
    [
        ("imitation_pendulum.npz", "Pendulum-v1", 0),
        ("rllib_cartpole.json", "CartPole-v0", 1),
        ("rllib_cartpole.json", "CartPole-v1", 1),
    ],
)
def test_the_samples_flags_mean_what_the_simulator_says(shared, sample, env, terminations):
    report = check_demos(read_demos(shared / "samples" / sample), env)
    assert report.ok and report.replay_error < 1e-3
    assert report.demos.transitions().terminated.sum() == terminations


def test_a_log_that_goes_on_past_terminations_gains_none(shared):
    options = ReadOptions(obs="state_*", action="action_command", episode="episode")
    demos, _ = prepare_demos(shared / "samples/cartpole_log.csv", EnvSpec("CartPole-v1"), options)
    assert demos.num_transitions == 4900 and not demos.episodes.ending.any()


def test_alphabetical_keys(strip):
    demos = strip(noise(WALKER, 6))
    demos = changed(demos, obs=demos.episodes.obs[:, WALKER_SORTED])
    [problem] = check_demos(demos, WALKER).problems
    assert problem.kind == "column_order" and "alphabetical" in problem.message
    assert passes_after_the_named_repairs(demos, WALKER)


def test_any_order_is_found_from_stored_states_or_among_few_columns():
    for spec, demos in (WALKER, noise(WALKER, 6)), (PENDULUM, changed(noise(PENDULUM, 1), state=None)):
        demos = changed(demos, obs=np.roll(demos.episodes.obs, 1, axis=1))
        assert kinds(demos, spec) == ["column_order"] and passes_after_the_named_repairs(demos, spec)


@pytest.mark.parametrize("rows", [1, -1])
def test_a_shift_is_found_even_if_the_action_seldom_changes(rows, strip):
    balancing = EnvSpec("dm_control/cartpole-swingup")
    for spec, act in (CAR, rocking), (balancing, load_expert(balancing.task)):
        demos = shifted(strip(record_demos(act, spec, 1)), rows)
        assert kinds(demos, spec) == ["action_offset"] and passes_after_the_named_repairs(demos, spec)


@pytest.mark.parametrize(
    ("task", "repeat"),
    [
        ("cartpole-swingup", 2),
        pytest.param("hopper-hop", 2, marks=pytest.mark.slow),
        pytest.param("finger-spin", 4, marks=pytest.mark.slow),
    ],
)
def test_an_unstated_action_repeat(task, repeat, strip):
    spec = EnvSpec(f"dm_control/{task}")
    demos = record_demos(load_expert(task), replace(spec, action_repeat=repeat), 1)
    demos = replace(strip(demos), action_repeat=None)
    assert kinds(demos, spec) == ["action_repeat"] and passes_after_the_named_repairs(demos, spec)


@pytest.mark.slow
def test_three_faults_at_once():
    demos = shifted(noise(replace(WALKER, action_repeat=2), 6), 1)
    demos = changed(demos, obs=demos.episodes.obs[:, WALKER_SORTED], state=None)
    assert kinds(demos, WALKER) == ["column_order", "action_offset", "action_repeat"]
    assert passes_after_the_named_repairs(demos, WALKER)


def test_other_physics(strip):
    moon = strip(noise(replace(PENDULUM, kwargs={"g": 1.6}), 1))
    assert kinds(moon, PENDULUM) == ["dynamics"]
    assert kinds(moon, PENDULUM, ReadOptions(tolerate="dynamics")) == []
    cheetah = strip(noise(EnvSpec("dm_control/cheetah-run", max_episode_steps=100), 6))
    assert kinds(cheetah, "HalfCheetah-v5") == ["dynamics"]


def test_another_task_of_the_same_body_gets_a_notice():
    demos = record_demos(load_expert("hopper-stand"), EnvSpec("dm_control/hopper-stand", max_episode_steps=400), 1)
    report = check_demos(demos, "dm_control/hopper-hop")
    assert report.ok and "another task" in report.notices[0]


def test_clipped_velocities_do_not_spoil_replay():
    spec = EnvSpec("Walker2d-v5")
    demos = changed(noise(spec, 6, episodes=10), state=None)
    assert (np.abs(demos.episodes.obs) == 10).any(1).mean() > 0.5
    assert check_demos(demos, spec).replay_error < 1e-3


def test_a_log_rounded_to_three_decimals_passes():
    demos = record_demos(rocking, CAR, 3)
    assert kinds(changed(demos, obs=demos.episodes.obs.round(3), state=None), CAR) == []


def test_actions_in_the_wrong_units():
    demos = noise(PENDULUM, 1, bound=2)
    normalized = changed(demos, action=demos.episodes.action / 2)
    assert kinds(normalized, PENDULUM) == ["action_bounds"] and passes_after_the_named_repairs(normalized, PENDULUM)
    assert kinds(changed(demos, action=demos.episodes.action * 10), PENDULUM)[0] == "action_bounds"


def test_a_nan_is_located_and_its_episode_can_be_left_out():
    demos = noise(PENDULUM, 1, episodes=3)
    demos.episodes[1].obs[17, 2] = np.nan
    [problem] = check_demos(demos, PENDULUM).problems
    assert problem.kind == "non_finite" and "episode 1, step 17, column 2" in problem.message
    kept, _ = fit_demos(demos, PENDULUM, ReadOptions(tolerate="non_finite"))
    assert len(kept.episodes) == 2 and np.isfinite(kept.episodes.obs).all()


def test_wrong_widths_stop_a_launch():
    with pytest.raises(InputError, match=r"(?s)3 columns.*has 24.*Actions have 1 columns.*has 6"):
        fit_demos(noise(PENDULUM, 1), WALKER)


def test_actions_take_the_form_that_the_environment_wants():
    falling = record_demos(lambda obs: np.ones(len(obs), int), EnvSpec("CartPole-v1"), 2)
    as_floats = changed(falling, action=falling.episodes.action.astype("f4"))
    assert fit_demos(as_floats, EnvSpec("CartPole-v1"))[0].digest() == falling.digest()
    assert kinds(changed(falling, action=falling.episodes.action + 1), "CartPole-v1") == ["action_bounds"]

    pushing = record_demos(lambda obs: np.ones((len(obs), 1), "f4"), PENDULUM, 1)
    fitted, notices = fit_demos(changed(pushing, action=pushing.episodes.action.astype(int)), PENDULUM)
    assert fitted.digest() == pushing.digest() and notices == [
        "These action columns are constant: 0 (counting from 0)."
    ]


@pytest.mark.parametrize("flag", [True, False, None])
def test_the_simulator_overrules_any_flag(flag):
    [reached] = record_demos(rocking, CAR, 1).episodes
    cut = Episode(reached.obs[:41], reached.action[:40], terminated=flag)
    demos = Demos([replace(reached, terminated=flag), cut])
    assert [episode.terminated for episode in settle_endings(demos, CAR).episodes] == [True, False]


def test_the_simulator_supplies_a_termination_s_missing_observation():
    whole = record_demos(rocking, CAR, 3)
    logged = Demos([Episode(episode.obs[:-1], episode.action) for episode in whole.episodes])
    fitted, notices = fit_demos(logged, CAR)
    np.testing.assert_allclose(fitted.episodes.obs, whole.episodes.obs, atol=1e-6)
    assert fitted.transitions().terminated.sum() == 3 and "the simulator supplied it" in notices[0]
    assert settle_endings(logged, CAR).num_transitions == logged.num_transitions


def test_discrete_observations_become_one_hot():
    walked = record_demos(lambda obs: np.full(len(obs), 2), EnvSpec("FrozenLake-v1"), 3)
    numbered = changed(walked, obs=walked.episodes.obs.argmax(1))
    np.testing.assert_array_equal(fit_demos(numbered, EnvSpec("FrozenLake-v1"))[0].episodes.obs, walked.episodes.obs)


class Drift(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, attribute="state", wind=0.0):
        self.attribute, self.wind = attribute, wind

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        setattr(self, self.attribute, np.zeros(1))
        return np.zeros(1), {}

    def step(self, action):
        position = getattr(self, self.attribute) + action + self.wind * self.np_random.normal()
        setattr(self, self.attribute, position)
        return position, 0.0, False, False, {}


gymnasium.register("CheckDrift-v0", Drift, max_episode_steps=30)


@pytest.mark.parametrize(
    ("spec", "width", "reason"),
    [
        (EnvSpec("CheckDrift-v0", {"attribute": "hidden"}), 1, "cannot be set"),
        (EnvSpec("CheckDrift-v0", {"wind": 0.5}), 1, "does not repeat"),
        (EnvSpec("dm_control/quadruped-walk", max_episode_steps=30), 12, "do not determine"),
    ],
)
def test_impossible_replay_is_said_and_not_blamed_on_the_data(spec, width, reason):
    demos = noise(spec, width, bound=0.8)
    report = check_demos(changed(demos, state=None, ending=np.ones(2)), spec)
    assert report.ok and report.replay_error is None
    assert "Replay was not possible" in report.notices[0] and reason in report.notices[0]
    assert not report.demos.transitions().terminated.any()  # flagged, but at the time limit
    assert kinds(replace(changed(demos, state=None), action_repeat=2), spec) == ["action_repeat"]


def test_the_command_reports_through_its_status_and_json(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shifted(noise(replace(PENDULUM, kwargs={"g": 5}), 1), 1).save("demos.npz")
    command = ["demos", "check", "demos.npz", "--env", "Pendulum-v1", "--env-kwargs", '{"g": 5}', "--json"]
    assert main(command) == 1
    answer = json.loads(capfd.readouterr().out)
    assert answer["ok"] is False and answer["problems"][0]["kind"] == "action_offset"
    assert main([*command, *re.findall(r"\((--\S+)\)", answer["problems"][0]["message"])]) == 0
    assert json.loads(capfd.readouterr().out)["problems"] == []
    assert main(["demos", "check", "demos.npz", "--env", "Pendulm-v1"]) == 2
