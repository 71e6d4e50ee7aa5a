"""IQ-Learn (Garg et al., 2021): no reward network; the critic's own Bellman residual is the reward."""

from dataclasses import asdict, dataclass, replace
from typing import Annotated, Literal

import torch
from torch import Tensor, nn

from copt.core.batch import Batch
from copt.core.losses import PerRun, masked_mean, per_row
from copt.core.method import Method
from copt.core.networks import Architecture
from copt.core.optimisers import by_run, track
from copt.core.settings import Count, Period, Range, Scalar
from copt.core.steps import Context, Networks, Phase, Step
from copt.methods.presets import PUBLISHED
from copt.spaces import Spaces


@dataclass(frozen=True, kw_only=True)
class IqLearn(Method):
    """L = -E_E[ρ] + (value term) + w·E[ρ²], with ρ = Q(s, a) - γ(1 - d)V(s'). The paper's 1/(4c) is w.

    Over a window of n steps, ρ is (Q - γⁿV') / Σ γ^i: the reward of one step that would explain the whole window.
    """

    value_term: Literal["value", "value_expert", "v0"] = "v0"
    """E[V - γV'] over all rows (`value`) or the expert's (`value_expert`), or (1 - γ)·E_E[V] (`v0`)."""
    residual_weight: Scalar = 0.5
    """w, the weight of the squared implicit reward."""
    offline_updates: Count = 0
    """If positive, the method takes this many updates on the demonstrations alone and never interacts."""
    n_step: Period = 1
    alpha: Annotated[float, Range(1e-9, 1e9, stacks=True)] = 0.03

    @property
    def interacts(self) -> bool:
        return not self.offline_updates

    def for_spaces(self, spaces: Spaces) -> Method:
        return replace(DiscreteIqLearn(**asdict(self)), average_rate=0.0) if spaces.discrete else self

    def share_of_expert(self, ctx: Context) -> PerRun:
        return self.expert_share if self.interacts else 1.0

    def pretraining(self) -> list[Phase]:
        return super().pretraining() + ([] if self.interacts else [Phase(self.steps(), self.offline_updates)])

    def q(self, ctx: Context, batch: Batch) -> Tensor:
        """Q(s, a) of each head."""
        return ctx.nets.critic(batch.obs, batch.action)

    def critic_loss(self, ctx: Context, batch: Batch) -> Tensor:
        next_value, value = self.next_value(ctx, batch), self.value(ctx, ctx.nets.critic, batch.obs)
        residual = self.per_step(self.q(ctx, batch) - next_value[:, None], batch)
        if self.value_term == "v0":
            value_term = (1 - self.gamma) * masked_mean(value, batch.expert)
        elif self.value_term == "value_expert":
            value_term = masked_mean(self.per_step(value - next_value, batch), batch.expert)
        else:
            value_term = self.per_step(value - next_value, batch).mean(-1)
        penalty = self.residual_weight * residual.square().mean((-2, -1))
        return value_term - masked_mean(residual.mean(1), batch.expert) + penalty


@dataclass(frozen=True, kw_only=True)
class DiscreteIqLearn(IqLearn):
    """No actor is trained: π = softmax(Q/α), so the policy is a rescaled copy of the critic."""

    def critic(self, runs: int, architecture: Architecture) -> nn.Module:
        return architecture.actor(runs)

    def q(self, ctx: Context, batch: Batch) -> Tensor:
        return (ctx.nets.critic(batch.obs).logits * batch.action).sum(-1)[:, None]

    def value(self, ctx: Context, critic: nn.Module, obs: Tensor) -> Tensor:
        branches, alpha = critic(obs).logits.split(ctx.nets.architecture.branches, -1), per_row(self.alpha)
        soft = torch.stack([alpha * (q / per_row(alpha)).logsumexp(-1) for q in branches]).sum(0)
        return ctx.nets.unless_absorbed(obs, soft, torch.stack([q[..., 0] for q in branches]).sum(0))

    @torch.no_grad()
    def after_adopting(self, nets: Networks) -> None:
        track(nets.critic, nets.policy, 1.0)
        for weight in nets.critic.layers[-1].parameters():
            weight *= by_run(self.alpha, weight)
        if hasattr(nets, "target"):
            track(nets.target, nets.critic, 1.0)

    @torch.no_grad()
    def copy_critic(self, ctx: Context) -> None:
        """Set the policy's logits to Q/α."""
        track(ctx.nets.policy, ctx.nets.critic, 1.0)
        for weight in ctx.nets.policy.layers[-1].parameters():
            weight /= by_run(self.alpha, weight)

    def actor_step(self) -> Step:
        return Step("actor", self.copy_critic, every=self.actor_every, on_batch=False)


_default, _paper = IqLearn(), IqLearn(**PUBLISHED, value_term="value")
METHODS = {
    "iq-learn": _default,
    "iq-learn-paper": _paper,
    "iq-learn-offline": replace(_default, offline_updates=10_000, value_term="value_expert"),
    "iq-learn-offline-paper": replace(_paper, offline_updates=100_000, value_term="value_expert", batch_size=256),
}
