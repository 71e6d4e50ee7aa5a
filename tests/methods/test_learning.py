"""Every rival learns a toy task by interaction. Each test is the mean of three seeds, trained as one stack."""

import gymnasium as gym
import numpy as np
import pytest
from reach_task import reach, reach_demos
from toy_tasks import demonstrations, slide

import copt
from copt.demos.dataset import Episode

SMALL = {
    "width": 32,
    "batch_size": 64,
    "pretrain_steps": 0,
    "updates_per_step": 0.5,
    "round_steps": 20,
    "n_step": 1,
    "gamma": 0.8,
    "tau": 0.1,
    "alpha": 0.05,
    "average_rate": 0.02,
}
CYCLES = {"cycle_steps_for_critic": 40, "cycle_steps_for_reward": 20, "reward_repeats": 4, "updates_per_step": 0.75}
WINDOWS = {"history": 2, "chunk": 2, "n_step": 3}


def returns(spec, demos, name, settings):
    """The mean return before any interaction, and at the end."""
    options = {"env_steps": 1250, "eval_every": 1250, "eval_episodes": 10, "seeds": (0, 1, 2)}
    trainer = copt.train(spec, demos, method=name, hyperparameters=SMALL | settings, device="cpu", **options)
    return np.mean([[run[0]["mean_return"], run[-1]["mean_return"]] for run in trainer.evaluations], 0)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("dac", {"penalty_weight": 0.1, "reward_every": 2}),
        ("sqil", {}),
        ("iq-learn", {}),
        ("ppil", {}),
        ("filter", CYCLES | {"penalty_weight": 1}),
        ("hype", CYCLES | {"penalty_weight": 1}),
        *(pytest.param(name, WINDOWS, marks=pytest.mark.slow) for name in ("ail", "sqil", "iq-learn", "ppil")),
    ],
)
def test_it_learns_from_random_weights(name, settings):
    demos = demonstrations(slide(), 10)
    first, last = returns(slide(), demos, name, settings) / demos.mean_return
    assert first < 0.3 and last > 0.75


def test_csil_improves_on_its_clone():
    """Its reward is the clone's, so it needs one. These demonstrations never show how to reach the goal from afar."""
    settings = {"pretrain_steps": 150, "pretrain_batch": 64, "critic_pretrain_steps": 20, "alpha": 0.01}
    first, last = returns(slide(), demonstrations(slide(start=(-0.1, 0.1)), 10), "csil", settings)
    assert last > max(first + 2, 0.8 * demonstrations(slide(), 10).mean_return)


def test_relative_actions_let_a_short_fit_reach_goals_that_absolute_ones_miss():
    settings = {"history": 2, "chunk": 4, "pretrain_steps": 300, "average_rate": 0, "task": "gait"}
    absolute, relative = (
        returns(reach(), reach_demos(20), "bc", settings | {"relative_actions": on})[-1] for on in (False, True)
    )
    assert absolute < 0.7 and relative > 0.85


class Grid(gym.Env):
    """Walk to the origin. Each axis has its own choice of down, stay or up."""

    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (2,)), gym.spaces.MultiDiscrete([3, 3])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = np.float32(self.np_random.integers(-3, 4, 2))
        return self.place, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.place = np.float32(self.place + action - 1).clip(-4, 4)
        return self.place, float(not self.place.any()), False, False, {}


def test_multi_discrete_actions_are_learned_by_interaction(monkeypatch):
    monkeypatch.setitem(gym.registry, "Grid-v0", gym.envs.registration.EnvSpec("Grid-v0", Grid, max_episode_steps=10))
    env, episodes = Grid(), []
    for seed in range(20):
        obs = [env.reset(seed=seed)[0]]
        obs += [env.step(1 - np.sign(env.place).astype(int))[0] for _ in range(10)]
        episodes.append(Episode(np.array(obs), 1 - np.sign(obs[:-1]).astype(int)))
    first, last = returns("Grid-v0", copt.Demos(episodes), "sqil", {})
    assert first < 3 and last > 7.5  # the expert arrives within three steps, and so earns at least 8
