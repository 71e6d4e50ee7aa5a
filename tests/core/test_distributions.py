import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

from copt.core.distributions import Categorical, NoisyMode, SquashedNormal, TruncatedNormal


def column(*values):
    return torch.tensor(values, dtype=torch.float64)[:, None]


@given(st.floats(-3, 3), st.floats(-5, 2), st.floats(0.001, 0.999))
def test_truncated_normal_agrees_with_scipy(logit, log_std, quantile):
    mean, std = np.tanh(logit), np.exp(log_std)
    reference = stats.truncnorm((-1 - mean) / std, (1 - mean) / std, mean, std)
    ours = TruncatedNormal(column(logit), column(log_std))
    action, log_prob = ours.rsample(column(quantile))
    assert action.item() == pytest.approx(reference.ppf(quantile), abs=1e-7)
    assert log_prob.item() == pytest.approx(reference.logpdf(action.item()), abs=1e-6)
    assert ours.log_prob(column(0.3)).item() == pytest.approx(reference.logpdf(0.3), rel=1e-7)


def test_gradients_pass_through_a_truncated_sample():
    inputs = column(0.4, -2.0).requires_grad_(), column(-1.0, 0.5).requires_grad_()
    assert torch.autograd.gradcheck(lambda *x: TruncatedNormal(*x).rsample(column(0.2, 0.9)), inputs)


@pytest.mark.parametrize("kind", [TruncatedNormal, SquashedNormal, NoisyMode])
@pytest.mark.parametrize("spread", [-5.0, 2.0])
def test_extreme_draws_give_finite_actions_within_bounds(kind, spread):
    logits, uniform = torch.tensor([[-30.0], [30.0], [0.0], [0.0]]), torch.tensor([[0.0], [1 - 2**-24]] * 2)
    action, log_prob = kind(logits, torch.full((4, 1), spread)).rsample(uniform)
    assert action.abs().max() <= 1
    assert log_prob.isfinite().all()


def test_squashed_density_integrates_to_one_and_matches_its_samples():
    policy = SquashedNormal(column(0.3), column(-0.7))
    assert integrate.quad(lambda a: policy.log_prob(column(a)).exp().item(), -1, 1)[0] == pytest.approx(1, abs=1e-6)
    action, log_prob = policy.rsample(column(0.8))
    assert action.item() == pytest.approx(np.tanh(stats.norm(0.3, np.exp(-0.7)).ppf(0.8)))
    assert log_prob.item() == pytest.approx(policy.log_prob(action).item())


def test_noise_in_the_losses_never_exceeds_its_clip_and_gradients_pass_the_bound():
    logits = column(*[0.0] * 99, 2.0).requires_grad_()
    action, _ = NoisyMode(logits, torch.tensor(1.0)).rsample(torch.linspace(0, 0.999, 100)[:, None])
    assert action[:99].abs().max().item() == pytest.approx(0.3)
    assert action[99].item() == pytest.approx(1)
    assert torch.autograd.grad(action[99], logits)[0][99].item() == pytest.approx(1 - np.tanh(2) ** 2)


def test_categorical_is_exact():
    logits = np.array([0.5, -1.0, 2.0])
    policy = Categorical(torch.tensor(logits).expand(1000, 3))
    probs, log_prob = policy.rsample(torch.zeros(1000, 3))
    np.testing.assert_allclose(probs[0], special.softmax(logits))
    assert log_prob[0].item() == pytest.approx(-stats.entropy(special.softmax(logits)))
    grid = (torch.arange(1000)[:, None].expand(-1, 3) + 0.5) / 1000
    np.testing.assert_allclose(policy.sample(grid).mean(0), special.softmax(logits), atol=1e-3)
    assert policy.log_prob(policy.mode)[0].item() == pytest.approx(special.log_softmax(logits)[2])
