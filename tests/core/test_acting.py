"""History, chunks and relative actions, in training's explorer and in the saved policy."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reach_task import reach_demos
from scipy import special

from copt import InputError, LearnedReward, Policy
from copt.core.actions import tracked_columns
from copt.core.agent import Agent, Run
from copt.core.batch import Rows
from copt.core.distributions import Categorical
from copt.core.encoder import Encoder
from copt.core.explorer import Explorer
from copt.core.memory import Memory
from copt.core.replay import windows_of
from copt.core.stored import load_weights
from copt.methods import build_method
from copt.spaces import Spaces

SPACES = Spaces(obs_dim=4, low=(0.0, 0.0), high=(500.0, 500.0))
STRONG = {"width": 16, "history": 2, "chunk": 3, "relative_actions": True}


def reach_rows():
    obs, action, next_obs, terminated, last = reach_demos().transitions()
    zeros = np.zeros(len(obs), int)
    return Rows(obs, action, next_obs, zeros, terminated, last, zeros)


@pytest.fixture(scope="module")
def agent():
    return Agent([Run(build_method("copt-ail", STRONG), 0)], SPACES, reach_rows(), env_steps=10)


@pytest.fixture
def policy(agent):
    policy, weights = Policy(agent.nets.architecture), agent.weights("policy", "scaling")
    load_weights(policy.actor, weights["policy"])
    load_weights(policy.scaling, weights["scaling"])
    return policy


@given(st.integers(1, 3), st.integers(1, 4), st.lists(st.sampled_from(["step", "step", "reset", "pause", "move"])))
def test_memory_plays_each_chunk_out_from_the_history_at_its_start(history, chunk, events):
    """Action i of a chunk is i followed by the history. The second row only steps, whatever happens to the first."""
    spaces = Spaces(obs_dim=1, low=(0.0,) * (1 + history), high=(1.0,) * (1 + history))
    memory, seen = Memory(spaces, history, chunk, 2), [[], []]

    def predict(frames):
        return np.array([[[i, *row[:, 0]] for i in range(chunk)] for row in frames])

    for time, event in enumerate(events):
        if event == "reset":
            memory.reset(0)
            seen[0] = []
        if event == "move":
            states, memory = [memory.state(row) for row in range(2)], Memory(spaces, history, chunk, 2)
            for row, state in enumerate(states):
                memory.restore(row, state)
        actions = memory.step(np.full((2, 1), time, np.float32), predict, np.array([event != "pause", True]))
        for row in range(event == "pause", 2):
            start = len(seen[row]) // chunk * chunk
            seen[row].append(time)
            frames = [seen[row][max(0, start - back)] for back in reversed(range(history))]
            assert actions[row].tolist() == [len(seen[row]) - 1 - start, *frames]


def test_the_policy_acts_on_the_features_that_it_was_trained_on(agent, policy):
    rows = reach_rows()
    with torch.no_grad():
        unit = agent.nets.policy(agent.replay[agent.replay.demo_index()].obs).mode[0]
    chunks = agent.scaling.actions.from_unit(unit, torch.tensor(rows.obs)).numpy()
    start = 0
    for row, obs in enumerate(rows.obs):
        place = (row - start) % 3
        np.testing.assert_allclose(policy.act(obs), chunks[row - place, place], atol=1e-3)
        if rows.last[row]:
            policy.reset()
            start = row + 1


def test_at_the_median_the_explorer_acts_as_the_policy_does(agent, policy):
    weights = agent.weights("policy", "scaling")
    weights["policy"]["layers.5.bias"][..., 6:] = -20  # the least spread, so that the bounds cut nothing off
    explorer = Explorer(agent.nets.architecture, weights["scaling"], 1, 2)
    explorer.load(weights["policy"])
    for step, obs in enumerate(reach_rows().obs[:16].reshape(8, 2, 4)):
        if step == 4:
            explorer.reset(1)
            policy.reset([1])
        action = explorer.act(obs, np.full((2, explorer.noise_width), 0.5, np.float32))
        np.testing.assert_allclose(action, policy.act(obs), atol=1e-3)


def test_a_policy_with_memory_refuses_another_batch_size_until_it_is_reset(policy):
    first = policy.act(np.full((3, 4), 250.0))
    with pytest.raises(InputError, match="following 3 of them"):
        policy.act(np.zeros(4))
    with pytest.raises(InputError, match="nan at entry 1 in row 0"):
        policy.act(np.tile([0, np.nan, 0, 0], (3, 1)))
    policy.reset()
    np.testing.assert_allclose(policy.act([250] * 4), first[0])


def test_relative_actions_are_offsets_from_the_pusher_and_lose_nothing(agent):
    rows, actions = reach_rows(), agent.scaling.actions
    assert agent.nets.architecture.anchors == (2, 3)
    np.testing.assert_allclose(actions.reach, [[20, 20], [30, 30], [40, 40]], atol=1e-3)  # it moves 10 a step
    unit = agent.replay[agent.replay.demo_index()].action[0]
    np.testing.assert_allclose(unit[:, :2], (rows.action - rows.obs[:, 2:]) / 20, atol=1e-4)
    np.testing.assert_allclose(actions.from_unit(unit, torch.tensor(rows.obs))[:, 0], rows.action, atol=1e-3)


def test_only_columns_that_track_one_are_relative():
    rows = reach_rows()
    gripper = np.random.default_rng(0).uniform(-1, 1, (len(rows.obs), 1))
    assert tracked_columns(rows._replace(action=np.hstack((gripper, rows.action[:, ::-1]))), Spaces(obs_dim=4)) == (
        -1,
        3,
        2,
    )
    with pytest.raises(InputError, match="no action in the demonstrations stays near"):
        build_method("bc", {"relative_actions": True}).architecture(SPACES, rows._replace(action=gripper))


def test_derived_columns_are_scaled_like_the_rest_and_a_view_can_leave_them_out():
    plain = build_method("bc", {"history": 2}).architecture(SPACES)
    architecture = replace(plain, differences=((0, 2),), angles=(1,))
    encoder, obs = Encoder(architecture), np.random.default_rng(0).normal(size=(50, 4))
    encoder.fit(torch.tensor(obs), 0.1)
    frame = np.column_stack((obs, obs[:, 0] - obs[:, 2], np.sin(obs[:, 1]), np.cos(obs[:, 1])))
    z = (frame - frame.mean(0)) / (frame.std(0) + 0.1)
    z = np.sign(z) * np.log1p(abs(z))
    z[:, 1] = 0  # the angle itself is hidden
    features = encoder(torch.tensor(obs[None, :2]))
    np.testing.assert_allclose(features[0], [*z[0], *z[1], 0], atol=1e-6)
    for view, width in (architecture.present(), 7), (architecture.present(derived=False), 4):
        np.testing.assert_allclose(view(features)[0], [*z[1, :width], 0], atol=1e-6)
        assert view.width == width + 1


def test_a_saved_reward_reads_history_and_chunks_from_neighbouring_steps(agent, tmp_path):
    method, rows = agent.runs[0].method, reach_rows()
    reward = LearnedReward(method, SPACES, agent.nets.architecture)
    for name, weights in agent.weights("scaling", *method.reward_networks).items():
        load_weights(reward.scaling if name == "scaling" else getattr(reward.nets, name), weights)
    reward.save(tmp_path)
    reward = LearnedReward.load(tmp_path)
    with torch.no_grad():
        expected = method.reward(agent.nets, windows_of(rows._replace(terminated=rows.last & False), agent.scaling))[0]
    np.testing.assert_allclose(reward(*rows[:3]), expected, atol=1e-5)
    assert reward.window == 4 and not rows.last[:4].any()
    assert reward.latest(*(column[1:5] for column in rows[:3])) == pytest.approx(expected[2].item(), abs=1e-5)


def test_branches_are_independent_choices():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(5, generator=generator)
    policy = Categorical(logits.expand(20_000, 5), (2, 3))
    joint = np.outer(special.softmax(logits[:2].numpy()), special.softmax(logits[2:].numpy()))
    drawn = policy.sample(torch.rand(20_000, 5, generator=generator))
    np.testing.assert_allclose(drawn[:, :2].T @ drawn[:, 2:] / 20_000, joint, atol=0.01)
    chosen = joint[drawn[:, :2].argmax(1), drawn[:, 2:].argmax(1)]
    np.testing.assert_allclose(policy.log_prob(drawn).exp(), chosen, rtol=1e-5)
    assert policy.mode[0, :2] @ torch.tensor(joint) @ policy.mode[0, 2:] == joint.max()
