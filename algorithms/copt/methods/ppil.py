"""PPIL (Viano et al., 2022), deep variant: reward and critic descend one logistic Bellman objective together."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn

from copt.core.batch import Batch
from copt.core.losses import PerRun, masked_mean, per_row
from copt.core.method import Method
from copt.core.networks import Architecture, Scorer
from copt.core.settings import Period, Scalar
from copt.core.steps import Context, Networks, Step
from copt.methods.presets import PUBLISHED


def logistic_bellman(error: Tensor, mask: Tensor, kappa: PerRun) -> Tensor:
    """Σ w·δ over the rows in `mask`, w = sg(softmax κδ): its gradient is that of (1/κ)·log mean exp(κδ)."""
    weights = (per_row(kappa) * error.detach()).masked_fill(mask == 0, -1e30).softmax(-1)
    return (weights * error).sum(-1)


@dataclass(frozen=True, kw_only=True)
class Ppil(Method):
    """L = -E_E[r] + Σ w·δ + E_E[V(s) - y] + w_r·E[r²] + w_Q·E[Q²], with y = γ(1 - d)V(s') and δ = r + y - Q."""

    reward_networks = ("reward",)

    bellman_rows: Literal["expert", "policy", "all"] = "all"
    kappa: Scalar = 1.0
    reward_penalty: Scalar = 0.5
    critic_penalty: Scalar = 0.0
    reward_rate: Scalar = 1e-3
    inner_steps: Period = 1
    n_step: Period = 1

    def networks(self, runs: int, architecture: Architecture) -> dict[str, nn.Module]:
        return super().networks(runs, architecture) | {"reward": Scorer(runs, architecture.pair, self.width)}

    def reward(self, nets: Networks, batch: Batch) -> Tensor:
        return nets.reward(batch.pair)

    def window_reward(self, ctx: Context, index: Tensor, length: Tensor) -> None:
        """The loss computes the reward itself, with its gradient."""

    def critic_loss(self, ctx: Context, batch: Batch) -> Tensor:
        reward, next_value = self.reward(ctx.nets, batch), self.next_value(ctx, batch)
        q, value = ctx.nets.critic(batch.obs, batch.action), self.value(ctx, ctx.nets.critic, batch.obs)
        rows = {"expert": batch.expert, "policy": 1 - batch.expert, "all": torch.ones_like(reward)}[self.bellman_rows]
        bellman = logistic_bellman((reward + next_value)[:, None] - q, rows[:, None], per_row(self.kappa)).mean(1)
        penalty = self.reward_penalty * reward.square().mean(-1) + self.critic_penalty * q.square().mean((-2, -1))
        return bellman + masked_mean(value - next_value - reward, batch.expert) + penalty

    def critic_step(self) -> Step:
        moves = {"critic": self.rule(self.critic_rate), "reward": self.rule(self.reward_rate)}
        return Step("critic", self.critic_loss, moves, repeats=self.inner_steps)


_paper = replace(Ppil(**PUBLISHED), tau=0.0, bellman_rows="expert", kappa=1.0, critic_penalty=0.5)
METHODS = {"ppil": Ppil(), "ppil-paper": replace(_paper, reward_rate=3e-4, inner_steps=20)}
