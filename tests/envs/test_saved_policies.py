"""What a user does with a saved policy: evaluate, record, and train on its reward."""

import json
from dataclasses import asdict

import gymnasium
import numpy as np
import pytest
import torch
from odd_tasks import point

from copt.core.policy import Policy
from copt.demos.check import check_demos
from copt.demos.readers import read_demos
from copt.envs import EnvSpec, make_env
from copt.errors import InputError
from copt.methods import build_method
from copt.methods.learned_reward import LearnedReward
from copt.rollout.play import episode_seed, play
from copt.rollout.reward_wrapper import LearnedRewardWrapper
from copt.spaces import Spaces
from copt_service.cli import main
from copt_service.reports.video import write_video

SWING = EnvSpec("Pendulum-v1", {"g": 4.0}, action_repeat=2)
LOPSIDED = Spaces(obs_dim=5, low=(0.0, -0.3), high=(10.0, 0.1))


def randomised(network):
    generator = torch.Generator().manual_seed(0)
    for weight in network.parameters():
        weight.copy_(torch.randn(weight.shape, generator=generator) / weight.shape[-min(2, weight.ndim)] ** 0.5)
    obs = 3 + 2 * torch.randn(50, network.spaces.obs_dim, generator=generator)
    network.scaling.encoder.fit(obs, floor=0.01)
    return network


@pytest.fixture
def saved(tmp_path):
    def save(spec, spaces=None):
        architecture = build_method("copt-ail").architecture(spaces or make_env(spec).spaces)
        randomised(Policy(architecture, {"env": asdict(spec)})).save(tmp_path / "policy")
        return str(tmp_path / "policy")

    return save


def evaluated(capsys, *arguments):
    assert main(["evaluate", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_evaluate_plays_the_policy_s_own_environment(saved, capsys):
    folder = saved(SWING)
    policy, env, expected = Policy.load(folder), gymnasium.make("Pendulum-v1", g=4.0), 0.0
    obs, _ = env.reset(seed=episode_seed(5, 0))
    for _ in range(100):
        action = policy.act(obs)
        for _ in range(2):
            obs, reward, *_ = env.step(action)
            expected += reward
    one = [folder, "--episodes", "1", "--seed", "5"]
    assert evaluated(capsys, *one)["mean_return"] == pytest.approx(expected)
    assert evaluated(capsys, *one, "--env", "Pendulum-v1")["returns"] == pytest.approx([expected])
    assert evaluated(capsys, *one, "--env-kwargs", "{}")["mean_return"] != pytest.approx(expected)


def test_evaluate_refuses_an_environment_that_does_not_fit(saved, capsys):
    assert main(["evaluate", saved(SWING), "--env", "CartPole-v1"]) == 2
    assert "3 observations and actions in [-2, 2], but CartPole-v1 has 4" in capsys.readouterr().err


def test_a_policy_file_cannot_make_us_run_code(saved, tmp_path, capsys):
    folder = saved(EnvSpec("os:mkdir", {"path": str(tmp_path / "ran")}), LOPSIDED)
    assert main(["evaluate", folder]) == 2
    assert "name it yourself with --env" in capsys.readouterr().err and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("spec", [SWING, EnvSpec("CartPole-v1")])
def test_recorded_episodes_are_the_evaluated_ones(saved, tmp_path, capsys, spec):
    arguments, out = [saved(spec), "--episodes", "3"], tmp_path / "demos.npz"
    score = evaluated(capsys, *arguments)["mean_return"]
    assert main(["demos", "record", *arguments, "--out", str(out)]) == 0
    demos = read_demos(out)
    assert demos.mean_return == pytest.approx(score) and demos.action_repeat == spec.action_repeat
    assert check_demos(demos, spec).replay_error < 1e-4
    assert main(["demos", "record", *arguments, "--out", str(out)]) == 2


@pytest.mark.parametrize("name", ["Pendulum-v1", "CartPole-v1"])
def test_the_wrapper_pays_the_saved_reward(name, tmp_path):
    reward = randomised(LearnedReward(build_method("copt-ail"), make_env(name).spaces))
    reward.save(tmp_path)
    env, plain = LearnedRewardWrapper(gymnasium.make(name), tmp_path), gymnasium.make(name)
    obs, _ = env.reset(seed=0)
    plain.reset(seed=0), env.action_space.seed(0)
    for _ in range(3):
        action = env.action_space.sample()
        next_obs, paid, _, _, info = env.step(action)
        assert paid == reward([obs], [action], [next_obs])[0] != info["true_reward"] == plain.step(action)[1]
        obs = next_obs
    with pytest.raises(InputError, match="The reward takes"):
        LearnedRewardWrapper(gymnasium.make("Acrobot-v1"), reward)


def test_evaluate_leads_with_the_success_rate(saved, capsys):
    arguments = [saved(point(goal=0.6)), "--env", "odd_tasks:Point"]
    played = play(Policy.load(arguments[0]), point(), 10, 0)
    rate = np.mean([(abs(episode.obs[1:]).max(1) < 0.6).any() for episode in played])
    result = evaluated(capsys, *arguments)
    assert 0 < result["success_rate"] == rate < 1
    assert result["best_reward"] == pytest.approx(np.mean([2 - abs(e.obs[1:]).sum(1).min() for e in played]))
    assert main(["evaluate", *arguments]) == 0
    assert capsys.readouterr().out.startswith(f"odd_tasks:Point: success rate {rate:.2f}")


def test_evaluate_asks_for_a_secret_and_keeps_the_other_arguments(saved, capsys):
    arguments = [saved(point(goal=9, token="hunter2-hunter2")), "--env", "odd_tasks:Point"]
    assert main(["evaluate", *arguments]) == 2
    assert """--env-kwargs '{"token": "***"}'""" in capsys.readouterr().err
    assert evaluated(capsys, *arguments, "--env-kwargs", '{"token": "hunter2-hunter2"}')["success_rate"] == 1


@pytest.mark.parametrize(("mode", "cause"), [("nan_reward", "not finite"), ("quit", "licence server lost")])
def test_evaluate_fails_with_the_simulator_s_fault(saved, capsys, mode, cause):
    assert main(["evaluate", saved(point(mode=mode)), "--env", "odd_tasks:Point"]) == 1
    assert cause in capsys.readouterr().err


def test_an_episode_that_cannot_be_repeated_is_not_filmed(tmp_path):
    far_apart = EnvSpec("odd_tasks:Point", {"mode": "unseeded"}, max_episode_steps=2)
    assert "does not repeat" in write_video(lambda obs: 0 * obs, far_apart, tmp_path / "film.gif")
