"""An agent's state, and starting from a saved policy."""

import numpy as np
import pytest
import torch
from fixed_rounds import SPACES, fragment
from toy_tasks import tiny

from copt import InputError, LearnedReward, Policy
from copt.core.agent import Agent, Run
from copt.core.stored import load_weights


def agent_for(name, demos_seed=0, seeds=(0,), kind="box", **settings):
    spaces = SPACES[kind]
    demos = fragment(np.random.default_rng(demos_seed), spaces, 30, 0)
    return Agent([Run(tiny(name, **settings).for_spaces(spaces), seed) for seed in seeds], spaces, demos, env_steps=30)


def saved(agent):
    method, architecture = agent.runs[0].method, agent.nets.architecture
    agent.pretrain()
    policy, reward = Policy(architecture), LearnedReward(method, architecture.spaces, architecture)
    weights = agent.weights("scaling", "policy", *method.reward_networks)
    load_weights(policy.actor, weights["policy"])
    load_weights(policy.scaling, weights["scaling"])
    for name in method.reward_networks:
        load_weights(getattr(reward.nets, name), weights[name])
    return policy, reward


def test_a_state_brings_its_scaling_to_an_agent_with_other_demonstrations():
    first, second = agent_for("bc"), agent_for("bc", demos_seed=1)
    assert not first.scaling.encoder.mean.equal(second.scaling.encoder.mean)
    second.load_state(first.state())
    np.testing.assert_equal(second.weights("scaling"), first.weights("scaling"))


def test_a_state_that_does_not_fit_changes_nothing():
    agent = agent_for("copt-ail", seeds=(1,))
    before = agent.state()
    with pytest.raises(InputError, match="does not fit"):
        agent.load_state(agent_for("copt-ail", critics=3).state())
    np.testing.assert_equal(agent.state(), before)


def test_every_run_starts_from_the_saved_policy_and_reward_and_skips_cloning():
    source, agent = agent_for("copt-ail"), agent_for("copt-ail", demos_seed=1, seeds=(5, 6))
    agent.adopt(*saved(source))
    resumed = agent_for("copt-ail", demos_seed=1, seeds=(5, 6))
    resumed.load_state(agent.state())
    assert resumed.pretrain()[1:3] == (0, True) and not agent.notices
    np.testing.assert_equal(resumed.weights("scaling"), source.weights("scaling"))
    for name in "policy", "average", "density", "discriminator":
        for key, value in source.weights(name)[name].items():
            np.testing.assert_equal(resumed.weights(name)[name][key], np.concatenate((value, value)))


def test_cloning_carries_on_from_a_saved_policy():
    policy, reward = saved(agent_for("copt-ail"))
    agent = agent_for("bc", seeds=(5,))
    agent.adopt(policy, reward)
    assert agent.pretrain().pretrain_updates == 4
    moved = (agent.nets.policy.layers[0].weight - policy.actor.layers[0].weight).abs().max()
    assert 0 < moved < 4 * agent.method.pretrain_rate


def test_another_methods_reward_is_left_out_with_a_notice():
    agent = agent_for("dac")
    before = agent.weights("discriminator")
    agent.adopt(*saved(agent_for("copt-ail")))
    np.testing.assert_equal(agent.weights("discriminator"), before)
    assert "only the policy" in agent.progress().notices[0]


def test_discrete_iq_learn_keeps_the_policy_that_it_starts_from():
    policy, _ = saved(agent_for("bc", kind="discrete"))
    agent = agent_for("iq-learn", kind="discrete", seeds=(5,), critic_rate=0)
    agent.adopt(policy)
    agent.update(1)
    torch.testing.assert_close(agent.nets.policy.state_dict(), policy.actor.state_dict())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policy_width": 8, "history": 2}, "Set hyperparameters.policy_width=8 hyperparameters.history=2"),
        ({"kind": "discrete"}, "actions of 3 choices"),
    ],
)
def test_a_policy_of_another_shape_is_refused_with_the_settings_that_would_fit(settings, message):
    with pytest.raises(InputError, match=message):
        agent_for("copt-ail").adopt(*saved(agent_for("bc", **settings)))
