"""Goal tasks: how they are recognised, which defaults they get, and what those do."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import scipy.special
import scipy.stats
import torch
from toy_tasks import tiny

import copt
from copt.core.agent import Agent, Run
from copt.core.batch import Rows
from copt.core.draws import Draws
from copt.core.losses import mixture_loss
from copt.core.steps import Context
from copt.demos.dataset import Demos, Episode
from copt.demos.marks import mark_checked
from copt.export import to_onnx
from copt.methods import build_method, names
from copt.methods.dac import Dac
from copt.methods.tasks import PROGRESS, TaskTraits, for_task, progress
from copt.spaces import Spaces

GOAL = TaskTraits("a test says so", continuous=True, episodes=10, steps=600, target_positions=False)


class Reach(gym.Env):
    """Bring a hand to within 0.03 of a target."""

    observation_space = gym.spaces.Dict({name: gym.spaces.Box(-9, 9, (2,)) for name in ("hand", "target")})
    action_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self, lies=False):
        self.lies = lies

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hand, self.target = np.float32(self.np_random.uniform(-1, 1, (2, 2)))
        return {"hand": self.hand, "target": self.target}, {}

    def step(self, action):
        self.hand = self.hand + 0.1 * action
        there = bool(np.linalg.norm(self.hand - self.target) < 0.03) != self.lies
        return {"hand": self.hand, "target": self.target}, float(there), False, False, {"success": there}


@pytest.fixture(scope="module")
def reach():
    """The task, and ten recordings that stop at success."""
    if "GoalTestReach-v0" not in gym.registry:
        gym.register("GoalTestReach-v0", Reach, max_episode_steps=40)
    env, episodes = Reach(), []
    for seed in range(10):
        obs, actions, info = [env.reset(seed=seed)[0]], [], {}
        while not info.get("success"):
            actions.append(np.clip(3 * (env.target - env.hand), -1, 1))
            seen, *_, info = env.step(actions[-1])
            obs.append(seen)
        episodes.append(Episode(np.array([[*each["hand"], *each["target"]] for each in obs]), np.array(actions)))
    return Demos(episodes)


def train(demos, method="copt-ail", env_steps=200, lies=False, init=None, episodes=1, **settings):
    spec = copt.EnvSpec("GoalTestReach-v0", {"lies": lies})
    options = {"env_steps": env_steps, "eval_episodes": episodes, "eval_every": 10**6, "init": init}
    return copt.train(spec, mark_checked(demos, spec), method=method, hyperparameters=settings, **options)


def same_weights(first, second):
    return all(map(torch.equal, first.policy().state_dict().values(), second.policy().state_dict().values()))


def test_a_gait_with_a_clock_is_no_goal_task_but_a_reach_is():
    time = np.arange(1000)[:, None]
    gait = np.hstack([np.sin(time / 7 + np.arange(5)), time])
    assert progress([gait]) < PROGRESS < progress([time * np.arange(1.0, 4)])
    assert progress([time * np.ones(3)]) == pytest.approx(0.925 - 0.45, abs=0.01)


def test_chosen_values_win_over_the_defaults_of_a_goal_task():
    method = for_task(build_method("copt-ail", {"gamma": 0.99, "chunk": 1}), GOAL)
    assert (method.task, method.gamma, method.chunk, method.cut_share) == ("goal", 0.99, 1, 0)
    assert for_task(Dac(gamma=0.5), GOAL).gamma == 0.5
    assert for_task(replace(build_method("dac"), gamma=0.5), GOAL).gamma == 0.5
    assert for_task(build_method("copt-ail"), GOAL).gamma == pytest.approx(1 - 1 / 60, abs=1e-4)


def test_stored_settings_are_not_adapted_again():
    method = for_task(build_method("copt-ail"), GOAL)
    assert for_task(build_method("copt-ail", method.settings()), replace(GOAL, steps=50_000)) == method


def test_gaits_and_published_forms_keep_their_settings_and_ail_does_not_clone():
    for method, traits in (
        (build_method("copt-ail"), replace(GOAL, goal_reason=None)),
        (build_method("copt-ail", {"task": "gait"}), GOAL),
        (build_method("copt-ail-paper"), GOAL),
    ):
        assert for_task(method, traits) == replace(method, task="gait")
    assert for_task(build_method("ail"), GOAL).pretrain_policy == 0
    assert for_task(build_method("dac"), GOAL).pretrain_policy == 1


@pytest.mark.parametrize(("start", "signal"), [(10, 0.0), (38, 0.0), (10, 2.0), (38, 2.0)])
def test_the_end_of_a_recording_pays_for_ever_and_the_task_signal_is_added(start, signal):
    obs, never = np.arange(40, dtype=np.float32)[:, None], np.zeros(40, bool)
    rows = Rows(obs, 0 * obs, obs + 1, obs[:, 0], never, never, np.zeros(40, int))
    method = tiny("sqil", scale_inputs=False, absorbing=False, gamma=0.5, hold_ends=True, task_weight=signal)
    agent = Agent([Run(method, 0)], Spaces(obs_dim=1, low=(-1.0,), high=(1.0,)), rows, env_steps=40)
    ctx = Context(agent.nets, agent.replay, Draws(torch.full((1, 100), 0.5)), agent.clock)
    batch = agent.method.label(ctx, agent.replay.demo_index()[:, [start]])
    delay = np.arange(4 if start == 10 else 100)
    assert batch.reward.item() == pytest.approx((0.5**delay * (1 + signal * np.minimum(start + delay, 39))).sum())
    assert batch.discount.item() == (0.5**4 if start == 10 else 0)


def test_the_mixture_loss_is_that_of_a_mixture_of_laplace_densities():
    rng = np.random.default_rng(0)
    scores, proposals, action = rng.normal(size=(5, 3)), rng.normal(size=(5, 3, 1)), rng.normal(size=(5, 1))
    density = (scipy.special.softmax(scores, 1) * scipy.stats.laplace.pdf(action, proposals[..., 0], 0.3)).sum(1)
    loss = mixture_loss(*map(torch.tensor, (scores, proposals, action)), 0.3)
    assert loss.item() == pytest.approx(-0.3 * np.log(0.6 * density).mean())


@pytest.mark.parametrize("name", [name for name in names() if "paper" not in name and name not in ("expert", "filter")])
def test_every_method_runs_as_a_goal_task(reach, name):
    short = {"offline_updates": 4} if "offline" in name else {"critic_pretrain_steps": 4} if name == "csil" else {}
    trainer = train(reach, name, pretrain_steps=4, width=16, **short)
    assert trainer.errors == [None] and trainer.plan.architecture.differences == ((0, 2), (1, 3))
    assert any("treated as a goal task" in notice for notice in trainer.notices)


def test_bc_is_the_start_of_copt_ail(reach):
    assert same_weights(train(reach, "bc", pretrain_steps=20), train(reach, env_steps=0, pretrain_steps=20))


def test_success_reaches_the_learner_only_through_task_weight(reach):
    for weight in 0, 1:
        honest, lying = (train(reach, lies=lies, pretrain_steps=4, task_weight=weight) for lies in (False, True))
        assert same_weights(honest, lying) == (weight == 0)
    with pytest.raises(copt.InputError, match="task_weight"):
        train(reach, "ppil", task_weight=1)


def test_a_saved_policy_and_reward_load_export_and_start_another_run(reach, tmp_path):
    trainer = train(reach, pretrain_steps=20, policy_modes=3, chunk=3, history=2)
    trainer.policy().save(tmp_path)
    trainer.reward().save(tmp_path)
    obs, action, next_obs, *_ = reach.transitions()
    history = np.stack((obs, next_obs), 1)
    [exported] = onnxruntime.InferenceSession(to_onnx(copt.Policy.load(tmp_path))).run(None, {"obs": history})
    np.testing.assert_allclose(exported, trainer.policy().predict(torch.tensor(history)), atol=1e-5)
    moves = obs, action, next_obs
    np.testing.assert_array_equal(copt.LearnedReward.load(tmp_path)(*moves), trainer.reward()(*moves))
    assert same_weights(train(reach, env_steps=0, init=tmp_path), trainer)


@pytest.mark.slow
def test_the_default_reaches_goals_that_were_never_shown(reach):
    [[cloned, last]] = train(reach, env_steps=8000, episodes=50).evaluations
    assert last["success_rate"] >= max(0.8, cloned["success_rate"] - 0.1)
