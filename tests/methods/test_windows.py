"""Every method with history, chunks and branches, on fixed rows."""

import numpy as np
import pytest
import torch
from fixed_rounds import SPACES, fragment
from toy_tasks import tiny

from copt.core.agent import Agent, Run
from copt.core.batch import Rows
from copt.core.draws import Draws
from copt.core.steps import Context
from copt.methods import names
from copt.spaces import Spaces

BRANCHES = Spaces(obs_dim=3, branches=(2, 3))


@pytest.mark.parametrize("spaces", [SPACES["box"], BRANCHES], ids=["box", "branches"])
@pytest.mark.parametrize("name", [name for name in names() if "paper" not in name])
def test_every_method_trains_with_history_and_chunks(name, spaces):
    rng = np.random.default_rng(0)
    method = tiny(name, history=2, chunk=2, n_step=3, learn_alpha=name == "sqil").for_spaces(spaces)
    rows = fragment(rng, SPACES["box"], 30, 0)
    rows = rows._replace(action=rng.integers((2, 3), size=(30, 2))) if spaces.discrete else rows
    agent = Agent([Run(method, 0)], spaces, rows if method.needs_demos else None, env_steps=30)
    before = agent.weights("policy")["policy"]
    while not agent.pretrain().pretrained:
        pass
    status = agent.learn(rows, 30) if method.interacts else agent.progress()
    assert all(np.isfinite(loss).all() for loss in status.losses.values())
    assert all(np.isfinite(value).all() and (value != before[key]).any() for key, value in status.weights.items())


def chain(name, **settings):
    """An agent whose demonstration and replay are one long episode of the observations 0, 1, 2, ..."""
    obs, never = np.arange(40, dtype=np.float32)[:, None], np.zeros(40, bool)
    rows = Rows(obs, 0 * obs, obs + 1, 0 * obs[:, 0], never, never, np.zeros(40, int))
    method = tiny(name, scale_inputs=False, absorbing=False, gamma=0.5, **settings)
    agent = Agent([Run(method, 0)], Spaces(obs_dim=1, low=(-1.0,), high=(1.0,)), rows, env_steps=40)
    pool = torch.rand(1, 100_000, generator=torch.Generator().manual_seed(0))
    return agent, Context(agent.nets, agent.replay, Draws(pool), agent.clock)


@pytest.mark.parametrize(
    ("n_step", "chunk", "start", "expected", "steps"),
    [
        (1, 3, 10, 10 * 1.75, 3),
        (4, 1, 10, 10 + 11 / 2 + 12 / 4 + 13 / 8, 4),
        (4, 2, 10, 10 * 1.5 + 12 * 0.375, 4),
        (1, 3, 38, 38 * 1.5, 2),
    ],
)
def test_a_window_is_paid_for_each_of_its_steps_and_discounted_by_their_number(n_step, chunk, start, expected, steps):
    agent, ctx = chain("sqil", n_step=n_step, chunk=chunk)
    vars(agent.method)["reward"] = lambda nets, batch: batch.obs[..., 0]
    batch = agent.method.label(ctx, agent.replay.demo_index()[:, [start] * 20_000])
    assert batch.reward.mean().item() == pytest.approx(expected, rel=3e-3)
    assert (batch.discount == 0.5**steps).all() and (batch.next_obs == start + steps).all()


def constant(network, value):
    for weight in network.parameters():
        weight.data.zero_()
    network.layers[-1].bias.data += value


@pytest.mark.parametrize("window", [{}, {"n_step": 4}, {"chunk": 4}, {"n_step": 4, "chunk": 2}])
@pytest.mark.parametrize("name", ["ppil", "iq-learn"])
@pytest.mark.parametrize("value_term", ["v0", "value_expert"])
def test_the_true_value_of_a_constant_reward_has_the_same_loss_over_any_window(name, window, value_term):
    """With r = 3 and Q = r / (1 - γ), all terms cancel but the penalty on r²."""
    agent, ctx = chain(name, alpha=1e-9, value_term=value_term, **window)
    for network, value in ("critic", 6), ("target", 6), ("reward", 3):
        if hasattr(agent.nets, network):
            constant(getattr(agent.nets, network), value)
    batch = agent.method.label(ctx, agent.replay.demo_index())
    assert agent.method.critic_loss(ctx, batch).item() == pytest.approx(0.5 * 3**2, abs=1e-4)
