import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize
from torch import tensor

from copt.core import losses


def test_td_loss_sums_heads_and_averages_rows():
    q = tensor([[[1.0, 2.0], [0.0, 5.0]]])
    assert losses.td_loss(q, tensor([[1.0, 3.0]])).tolist() == [(0 + 1) / 2 + (1 + 4) / 2]


def test_three_steps_of_reward_one():
    returns = losses.n_step_return(torch.ones(1, 2, 3), tensor([[3.0, 2.0]]), 0.99)
    np.testing.assert_allclose(returns, [[2.9701, 1.99]], rtol=1e-6)


def test_density_reward_loss_by_hand():
    loss = losses.density_reward_loss(tensor([[1.0, 3.0]]), tensor([[0.0, -9.0]]), 2.0, -5.0)
    assert loss.item() == pytest.approx(((0 + 2) + (-5 + 2 * np.exp(5))) / 2 - 2)


def test_moment_loss_and_masked_squared_error_by_hand():
    assert losses.moment_loss(tensor([[1.0, 3.0]]), tensor([[0.0, 1.0]])).item() == -1.5
    errors = losses.squared_error(tensor([[[1.0, 2.0], [9.0, 9.0]]]), torch.zeros(1, 2, 2))
    assert losses.masked_mean(errors, tensor([[1.0, 0.0]])).item() == 5
    assert losses.masked_mean(errors, torch.zeros(1, 2)).item() == 0


def test_the_best_discriminator_is_the_log_ratio_of_visits():
    expert, policy = np.repeat([0, 1, 2], [5, 2, 1]), np.repeat([0, 1, 2], [1, 3, 6])
    found = optimize.minimize(lambda f: losses.discriminator_loss(tensor(f[expert]), tensor(f[policy])).item(), [0] * 3)
    np.testing.assert_allclose(found.x, np.log([(5 / 8) / 0.1, (2 / 8) / 0.3, (1 / 8) / 0.6]), atol=1e-3)


@given(st.integers(0, 1000), st.sampled_from([0.0, 0.4, 1.0]))
def test_gradient_penalty_of_a_quadratic(seed, centre):
    rng = np.random.default_rng(seed)
    (expert, policy), mix = rng.normal(size=(2, 3, 5, 4)), rng.random((3, 5))
    point = mix[..., None] * expert + (1 - mix[..., None]) * policy
    ours = losses.gradient_penalty(lambda x: x.square().sum(-1), tensor(expert), tensor(policy), tensor(mix), centre)
    np.testing.assert_allclose(ours.detach(), ((np.linalg.norm(2 * point, axis=-1) - centre) ** 2).mean(-1))


@given(st.floats(0, 0.999), st.integers(1, 8))
def test_one_sampled_reward_estimates_the_n_step_return_without_bias(gamma, length):
    rewards, grid = np.arange(1.0, 9), (torch.arange(20_000) + 0.5) / 20_000
    delay, weight = losses.sample_delay(grid, torch.full_like(grid, length), gamma)
    expected = sum(gamma**i * rewards[i] for i in range(length))
    assert (weight * tensor(rewards)[delay]).mean().item() == pytest.approx(expected, rel=2e-3)
