"""Losses as pure functions. Per-row values are [..., B]; a loss reduces the last axis and keeps the runs."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import softplus

PerRun = float | Tensor
"""A hyperparameter: one number for the whole stack, or a tensor [runs]."""


def per_row(value: PerRun) -> PerRun:
    """Shape a hyperparameter to combine with per-row values [runs, B]."""
    return value[..., None] if isinstance(value, Tensor) else value


def squared_error(predicted: Tensor, action: Tensor) -> Tensor:
    """‖predicted - action‖² of each row: [..., B, m] -> [..., B]."""
    return (predicted - action).square().sum(-1)


def mixture_loss(scores: Tensor, proposals: Tensor, action: Tensor, scale: PerRun) -> Tensor:
    """E[-scale·log Σ_k softmax(scores)_k·exp(-e_k / scale)], where e_k is proposal k's mean absolute error.

    Shapes: scores [..., B, modes], proposals [..., B, modes, m], action [..., B, m] -> [...].
    """
    error = (proposals - action[..., None, :]).abs().mean(-1)
    return -scale * (scores.log_softmax(-1) - error / per_row(per_row(scale))).logsumexp(-1).mean(-1)


def nearest_distance(x: Tensor, points: Tensor) -> Tensor:
    """The root mean square distance to the nearest of `points`: [..., B, d], [..., N, d] -> [..., B]."""
    squared = (points.square().sum(-1)[..., None, :] - 2 * x @ points.mT).amin(-1) + x.square().sum(-1)
    return (squared.clamp(min=0) / x.shape[-1]).sqrt()


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean over rows where `mask` is 1, and 0 if there are none."""
    return (values * mask).sum(-1) / mask.sum(-1).clamp(min=1)


def td_loss(q: Tensor, target: Tensor) -> Tensor:
    """Σ_heads E[(Q - target)²]. Shapes: q [..., heads, B], target [..., B] -> [...]."""
    return (q - target[..., None, :]).square().sum(-2).mean(-1)


def n_step_return(rewards: Tensor, length: Tensor, gamma: PerRun) -> Tensor:
    """Σ_{i < length} γ^i r_i. Shapes: rewards [..., B, n], length [..., B] -> [..., B]."""
    delay = torch.arange(rewards.shape[-1], device=rewards.device, dtype=rewards.dtype)
    return (rewards * per_row(per_row(gamma)) ** delay * (delay < length[..., None])).sum(-1)


def discounted_steps(length: Tensor, gamma: PerRun) -> Tensor:
    """Σ_{i < length} γ^i: what a reward of 1 a step is worth over a window."""
    log_gamma = _log_gamma(gamma, length)
    return torch.expm1(length * log_gamma) / torch.expm1(log_gamma)


def _log_gamma(gamma: PerRun, like: Tensor) -> Tensor:
    return (per_row(gamma) + torch.zeros_like(like)).clamp(min=1e-30).log()


def sample_delay(uniform: Tensor, length: Tensor, gamma: PerRun) -> tuple[Tensor, Tensor]:
    """(i, w) with E[w·r_i] = Σ_{i < length} γ^i r_i: i is drawn in proportion to γ^i, and w is Σ γ^i."""
    log_gamma = _log_gamma(gamma, length)
    delay = torch.minimum((uniform * torch.expm1(length * log_gamma)).log1p() / log_gamma, length - 1)
    return delay.long(), discounted_steps(length, gamma)


def density_reward_loss(expert_reward: Tensor, policy_reward: Tensor, beta: PerRun, floor: float) -> Tensor:
    """CoPT-AIL's reward loss, E_π[r⁺ + β·exp(-r⁺)] - E_E[r] with r⁺ = max(r, floor).

    The exponential stops the reward of the learner's rows from falling without limit.
    """
    floored = policy_reward.clamp(min=floor)
    return (floored + per_row(beta) * (-floored).exp()).mean(-1) - expert_reward.mean(-1)


def discriminator_loss(expert_logit: Tensor, policy_logit: Tensor) -> Tensor:
    """E_E[softplus(-f)] + E_π[softplus(f)], least at f = log(d_expert / d_policy)."""
    return softplus(-expert_logit).mean(-1) + softplus(policy_logit).mean(-1)


def moment_loss(expert_reward: Tensor, policy_reward: Tensor) -> Tensor:
    """E_π[r] - E_E[r]: how much the reward prefers the learner."""
    return policy_reward.mean(-1) - expert_reward.mean(-1)


def squared_slope(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """‖∇f(x)‖² of each row, itself differentiable: [..., B, d] -> [..., B]."""
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
    return slope.square().sum(-1)


def gradient_penalty(
    function: Callable[[Tensor], Tensor], expert: Tensor, policy: Tensor, mix: Tensor, centre: float
) -> Tensor:
    """E[(‖∇f(x)‖ - centre)²] at x = mix·expert + (1 - mix)·policy. Shapes: rows [..., B, d], mix [..., B]."""
    squared = squared_slope(function, torch.lerp(policy, expert, mix[..., None]))
    return (((squared + 1e-12).sqrt() - centre).square() if centre else squared).mean(-1)
