"""The check of a simulator that can only be reset and stepped."""

import json
import re
import sys
import time
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict

from copt.demos.check import check_demos, fit_demos
from copt.demos.conversions import Conversion
from copt.demos.dataset import Demos, Episode
from copt.demos.options import ReadOptions
from copt.demos.probing import probe
from copt.demos.probing.relations import Relations, variables
from copt.demos.probing.windows import Windows, jackknife
from copt.demos.readers import read_demos
from copt.demos.record import record_demos
from copt.demos.repairs import repair
from copt.envs import EnvSpec
from copt.errors import InputError
from copt.spaces import Spaces
from copt_service.cli import main


class Arm(gymnasium.Env):
    """Three joints of different stiffness and a gripper follow their commands, and a goal stands still."""

    observation_space = Dict([("joints", Box(-9, 9, (3,))), ("grip", Box(-9, 9, (1,))), ("goal", Box(-9, 9, (3,)))])

    def __init__(self, lowest=0.5, bound=2.0, fault=None):
        self.lowest, self.fault, self.steps = lowest, fault, 0
        self.action_space = Box(np.float32([-bound] * 3 + [-1]), np.float32([bound] * 3 + [1]))

    def observe(self):
        return {"goal": self.goal, "joints": self.pose[:3], "grip": self.pose[3:]}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.pose = np.r_[self.np_random.uniform(-0.1, 0.1, 3), -1]
        self.goal = self.np_random.uniform([self.lowest, 0.5, 0.5], 1.5)
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        if self.fault and self.steps == 130:
            self.fault()
        self.pose = self.pose + [0.1, 0.15, 0.25, 0.3] * (action - self.pose)
        return self.observe(), -np.abs(self.pose[:3] - self.goal).sum(), False, False, {}


gymnasium.register("ProbedArm-v0", Arm, max_episode_steps=40)
ARM, PENDULUM = EnvSpec("ProbedArm-v0"), EnvSpec("Pendulum-v1")


def reach(obs):
    error = obs["goal"] - obs["joints"]
    return np.r_[obs["joints"] + error.clip(-0.5, 0.5), 1 if np.abs(error).max() < 0.4 else -1]


@pytest.fixture(scope="module")
def sound():
    return record_demos(reach, ARM, 8, raw=True)


def changed(demos, **arrays):
    return replace(demos, episodes=replace(demos.episodes, **arrays), parts=())


def shifted(demos, rows):
    moved = [np.clip(np.arange(len(episode.action)) - rows, 0, len(episode.action) - 1) for episode in demos.episodes]
    return Demos([replace(each, action=each.action[at]) for each, at in zip(demos.episodes, moved, strict=True)])


def repaired(demos, spec, report):
    named = re.findall(r"`(\w+): (\S+)`", " ".join(problem.message for problem in report.problems))
    options = ReadOptions(**{name: int(value) if name == "action_offset" else value for name, value in named})
    return fit_demos(repair(demos, options), spec, options)[0]


def test_sound_data_passes_and_the_last_line_says_what_that_rests_on(sound):
    report = check_demos(sound, ARM)
    assert report.ok and not report.doubts and report.demos.mean_return == sound.mean_return
    seen, unseen = report.summary.split("Not checked")
    assert seen.startswith("no problem found: 8 episodes") and "action timing" in seen and "columns 0-3" in seen
    assert "columns 4-6" in unseen and "physics" in unseen


@pytest.mark.parametrize(
    ("fault", "kinds", "words"),
    [
        (lambda obs, action: (obs[:, [0, 2, 1, 3, 4, 5, 6]], action), ["column_order"], "1 (joints) and obs"),
        (lambda obs, action: (obs[:, [4, 5, 6, 3, 0, 1, 2]], action), ["column_order"], "alphabetical"),
        (lambda obs, action: (np.c_[np.degrees(obs[:, :3]), obs[:, 3:]], action), ["range"], "0-2 (joints)"),
        (lambda obs, action: (np.degrees(obs), action), ["range"], "degrees for radians"),
        (lambda obs, action: (np.c_[obs[:, :4], 1000 * obs[:, 4:]], action), ["range"], "1000 times too large"),
        (lambda obs, action: (np.radians(obs), action), ["range"], "57.3 times too small"),
        (lambda obs, action: (obs, action * [1, -1, 1, 1]), ["action_range"], "action column 1 is inverted"),
        (lambda obs, action: (obs, np.c_[action[:, :3], action[:, 3] < 0]), ["action_range"], "3=1..0"),
        (lambda obs, action: (obs, np.c_[action[:, :3], action[:, 3] > 0]), ["action_range"], "3=0..1"),
        (lambda obs, action: (obs, np.c_[np.degrees(action[:, :3]), action[:, 3]]), ["action_range"], "0-2=-114"),
        (lambda obs, action: (obs, action[:, [3, 1, 2, 0]]), ["action_order"], "action columns 0,3"),
        (lambda obs, action: (np.degrees(obs), action * [1, 1, 1, -1]), ["range", "action_range"], "column 3 is inv"),
    ],
)
def test_a_fault_is_named_and_the_named_repair_undoes_it(sound, fault, kinds, words):
    obs, action = fault(sound.episodes.obs, sound.episodes.action)
    demos = changed(sound, obs=obs, action=action)
    report = check_demos(demos, ARM)
    assert [problem.kind for problem in report.problems] == kinds
    assert words in report.problems[-1].message and report.summary.startswith("failed")
    episodes = repaired(demos, ARM, report).episodes
    np.testing.assert_allclose(episodes.obs, sound.episodes.obs, atol=1e-4)
    np.testing.assert_allclose(episodes.action, sound.episodes.action, atol=1e-4)


@pytest.mark.parametrize("rows", [1, -1])
def test_actions_one_row_off(sound, rows):
    [problem] = check_demos(shifted(sound, rows), ARM).problems
    assert problem.kind == "action_offset" and f"--action-offset={rows}" in problem.message
    tolerated = check_demos(shifted(sound, rows), ARM, ReadOptions(tolerate="action_offset"))
    assert tolerated.ok and "one row" in tolerated.doubts[0]


def test_discrete_actions_that_alternate_are_late_and_not_inverted():
    spec = EnvSpec("CartPole-v1", max_episode_steps=100)
    demos = record_demos(lambda obs: (obs @ [0.1, 0.3, 3, 1] > 0).astype(int), spec, 3)
    assert check_demos(demos, spec, replay=False).ok
    assert [each.kind for each in check_demos(shifted(demos, 1), spec, replay=False).problems] == ["action_offset"]
    inverted = changed(demos, action=1 - demos.episodes.action)
    fitted = repaired(inverted, spec, check_demos(inverted, spec, replay=False))
    np.testing.assert_array_equal(fitted.episodes.action, demos.episodes.action)


def test_an_inverted_action_without_bounds_is_negated(sound):
    spec, demos = replace(ARM, kwargs={"bound": np.inf}), changed(sound, action=sound.episodes.action * [-1, 1, 1, 1])
    fitted = repaired(demos, spec, check_demos(demos, spec))
    np.testing.assert_allclose(fitted.episodes.action, sound.episodes.action, atol=1e-4)


def test_where_replay_fails_the_probe_names_the_cause():
    rng = np.random.default_rng(0)
    demos = record_demos(lambda obs: rng.uniform(-2, 2, (len(obs), 1)), PENDULUM, 2)
    demos = changed(demos, obs=demos.episodes.obs * [1, 1, 180 / np.pi], state=None)
    report = check_demos(demos, PENDULUM)
    assert [problem.kind for problem in report.problems] == ["range"]
    assert check_demos(repaired(demos, PENDULUM, report), PENDULUM).summary.startswith("ok: 2 episodes")


def test_values_that_the_environment_never_produces(sound):
    [problem] = check_demos(changed(sound, obs=sound.episodes.obs - [0, 0, 0, 0, 0, 5, 0]), ARM).problems
    assert problem.kind == "range" and "observation column 5 (goal)" in problem.message


def test_motion_that_no_repair_explains_is_never_passed_in_silence(sound):
    rows = np.random.default_rng(0).permutation(len(sound.episodes.obs))
    report = check_demos(changed(sound, obs=sound.episodes.obs[rows]), ARM)
    assert any("do not move as the environment does" in doubt for doubt in report.doubts)


def test_starts_that_nobody_demonstrated_and_short_recordings(sound):
    report = check_demos(sound, replace(ARM, kwargs={"lowest": -5}, max_episode_steps=200))
    [doubt] = report.doubts
    assert report.ok and "unlike any demonstrated" in doubt and "column 4 (goal)" in doubt
    assert "40 steps, much shorter than the time limit of 200" in report.notices[-1]


def test_placeholder_rewards_give_no_score_and_the_doubt_is_stored(sound, tmp_path):
    fit_demos(changed(sound, reward=np.ones(320)), ARM)[0].save(tmp_path / "fitted.npz")
    stored = read_demos(tmp_path / "fitted.npz")
    assert stored.mean_return is None and "Every stored reward is 1" in stored.doubts[0]
    other = check_demos(changed(sound, reward=sound.episodes.reward + 50), ARM)
    assert other.demos.mean_return is not None and "rewards are not those" in other.doubts[0]


def arms(num_envs=2):
    return gymnasium.vector.SyncVectorEnv([lambda: gymnasium.make("ProbedArm-v0")] * num_envs)


def test_a_vector_environment_is_probed_too(sound):
    spec = EnvSpec(f"{__name__}:arms")
    assert [problem.kind for problem in check_demos(shifted(sound, 1), spec).problems] == ["action_offset"]


def test_an_observation_that_always_starts_elsewhere_is_a_doubt(sound):
    report = check_demos(changed(sound, obs=sound.episodes.obs + np.eye(7)[3]), ARM)
    assert report.ok and "column 3 at about 0, against -1" in report.doubts[0]


def test_too_few_steps_are_a_doubt_and_no_ok(sound):
    report = check_demos(Demos([Episode(each.obs[:3], each.action[:2]) for each in sound.episodes]), ARM)
    assert report.ok and "could not be checked" in report.doubts[0]
    assert report.summary.startswith("no problem found, with 1 doubt") and "action timing" in report.unchecked[0]


@pytest.mark.parametrize(
    ("fault", "words"),
    [(lambda: 1 / 0, "ZeroDivision"), (lambda: sys.exit("licence"), "licence"), (lambda: time.sleep(20), "took over")],
)
def test_a_simulator_that_fails_is_not_blamed_on_the_data(sound, monkeypatch, fault, words):
    monkeypatch.setattr(probe, "MAX_STEP_SECONDS", 1)
    report = check_demos(sound, replace(ARM, kwargs={"fault": fault}))
    assert report.ok and words in report.notices[1]


@pytest.mark.parametrize(
    "options",
    [
        {"obs_scale": "0=x"},
        {"obs_scale": "9=2"},
        {"obs_scale": "0=0"},
        {"action_range": "0=1..1"},
        {"action_order": "0"},
    ],
)
def test_a_malformed_repair_is_refused(sound, options):
    with pytest.raises(InputError, match=next(iter(options))):
        check_demos(sound, ARM, ReadOptions(**options))


@pytest.mark.parametrize("seed", range(10))
def test_two_conversions_joined_and_written_as_options_equal_one_after_the_other(seed):
    rng, spaces = np.random.default_rng(seed), Spaces(obs_dim=1, low=(-1, 0, -3), high=(1, 5, 2))
    plain, action = Conversion.of(ReadOptions(), spaces), rng.normal(size=(5, 3))
    first, second = (
        replace(plain, action_order=rng.permutation(3), action_range={int(rng.integers(3)): (rng.uniform(1, 2), -1)})
        for _ in range(2)
    )
    joined = Conversion.of(ReadOptions(**first.then(np.arange(1), second).options()), spaces)
    np.testing.assert_allclose(joined.actions(action), second.actions(first.actions(action)), atol=1e-3)


def test_a_known_equation_is_recovered_and_holds_far_from_where_it_was_fitted():
    def windows(size):
        rng = np.random.default_rng(size)
        x, y, action = rng.normal(0, size, (3, 5, 500))
        return Windows(np.float32([x, y, np.cumsum(0.5 * action, axis=0) - 0.5 * action]), np.float32([action[:4]]))

    relations = Relations(windows(1))
    assert relations.weights[relations.of_action][0, 0, 0] == pytest.approx(2, rel=1e-4)
    loss = relations.loss(relations.errors(variables(windows(30))).mean(-1))
    assert loss[relations.of_action] == pytest.approx(np.log(0.02 / 0.72), abs=0.01)


def test_the_jackknife_of_a_mean_is_its_standard_error():
    values = np.random.default_rng(0).normal(size=12)
    assert jackknife(lambda mean: mean, values) == pytest.approx((values.mean(), values.std(ddof=1) / 12**0.5))


def test_record_a_controller_then_inspect_and_check_several_files(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "arm_script.py").write_text("def act(obs):\n    return [*obs['goal'], obs['joints'][0] - 0.5]\n")
    for seed in "0", "1":
        words = ["arm_script:act", "--env", ARM.id, "--episodes", "3", "--seed", seed, "--out", f"{seed}.npz"]
        assert main(["demos", "record", *words]) == 0
    episodes = read_demos("0.npz").episodes
    np.testing.assert_array_equal(episodes[0].action[:, :3], episodes[0].obs[:-1, 4:])
    capfd.readouterr()
    assert main(["demos", "inspect", "0.npz", "1.npz", "--json"]) == 0
    facts = json.loads(capfd.readouterr().out)
    assert (facts["episodes"], facts["steps"], facts["action_dim"]) == (6, 240, 4)
    assert facts["parts"][1] == {"name": "grip", "shape": [1], "dtype": "float32", "loaded": True}
    assert main(["demos", "check", "0.npz", "1.npz", "--env", ARM.id]) == 0
    assert capfd.readouterr().out.splitlines()[-1].startswith("no problem found: 6 episodes. Checked: names and shapes")
    for words, cause in (["arm_script:act"], "--env"), (["arm_script:other", "--env", ARM.id], "no attribute"):
        assert main(["demos", "record", *words, "--out", "new.npz"]) == 2 and cause in capfd.readouterr().err
