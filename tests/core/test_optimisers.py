import numpy as np
import pytest
import torch

from copt.core.optimisers import Optimiser, Rule


def descend(rule, gradients, fuse=False):
    weight = torch.ones_like(gradients[0])
    optimiser = Optimiser(rule.kind, [weight])
    for gradient in gradients:
        optimiser.step(rule, [gradient], fuse=fuse)
    return weight


@pytest.mark.parametrize(("rates", "fuse"), [([0.1, 0.003], False), ([0.1, 0.1], True)])
def test_each_run_follows_torch_adamw_at_its_own_rate(rates, fuse):
    gradients = torch.randn(6, 4, 3, 2, generator=torch.Generator().manual_seed(0))  # two copies for each run
    ours = descend(Rule(rates[0] if fuse else torch.tensor(rates), weight_decay=0.2), gradients, fuse)
    for run, rate in enumerate(rates):
        weight = torch.ones(2, 3, 2, requires_grad=True)
        reference = torch.optim.AdamW([weight], lr=rate, weight_decay=0.2)
        for weight.grad in gradients[:, 2 * run : 2 * run + 2]:
            reference.step()
        torch.testing.assert_close(ours[2 * run : 2 * run + 2], weight.detach())


def test_optimistic_adam_by_hand():
    mean, square = 0.9 * 0.2 + 0.1 * -1, 0.999 * 0.004 + 0.001
    first, second = 0.2 / np.sqrt(0.004), mean / np.sqrt(square)
    stride = 0.01 * np.sqrt(1 - 0.999**2) / (1 - 0.9**2)
    ours = descend(Rule(0.01, "optimistic"), torch.tensor([[2.0], [-1.0]]))
    assert ours.item() == pytest.approx(1 - 2 * 0.01 - stride * (2 * second - first), abs=1e-5)


def test_a_sign_step_is_optimistic_adams_first():
    gradients = torch.tensor([[3.0, -0.01]])
    torch.testing.assert_close(descend(Rule(0.01, "sign"), gradients), descend(Rule(0.01, "optimistic"), gradients))
