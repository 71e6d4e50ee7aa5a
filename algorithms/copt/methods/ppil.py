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
    """L = -E_E[r] + Σ w·δ + (value term) + penalties on r², δ² and Q², with y = γ(1 - d)V(s') and δ = r + y - Q.

    Without a penalty on δ or Q, L has no lower bound: the critic can lift stored actions above a lagging actor's.
    The published code penalises Q², which also keeps values from adding up over time, so the default penalises δ².
    Over a window of n steps, r is the window's discounted reward, and δ is divided by Σ γ^i to stay that of one step.
    """

    reward_networks = ("reward",)

    bellman_rows: Literal["expert", "policy", "all"] = "all"
    """The rows over which the logistic Bellman error is taken."""
    value_term: Literal["v0", "value_expert"] = "v0"
    """(1 - γ)·E_E[V(s)], or E_E[V(s) - y]."""
    kappa: Scalar = 1.0
    """How sharply that error's softmax weights favour the largest δ."""
    reward_penalty: Scalar = 0.5
    """The weight of r²."""
    error_penalty: Scalar = 1.0
    """The weight of δ²."""
    critic_penalty: Scalar = 0.0
    """The weight of Q²."""
    reward_rate: Scalar = 1e-3
    """Adam's rate for the reward."""
    inner_steps: Period = 1
    """Gradient steps of critic and reward on each batch."""
    n_step: Period = 1

    @property
    def labels_rewards(self) -> bool:
        return False

    def networks(self, runs: int, architecture: Architecture) -> dict[str, nn.Module]:
        return super().networks(runs, architecture) | {"reward": Scorer(runs, architecture.pair, self.width)}

    def reward(self, nets: Networks, batch: Batch) -> Tensor:
        return nets.reward(nets.pair(batch))

    def window_reward(self, ctx: Context, index: Tensor, length: Tensor) -> None:
        """The loss computes the reward itself, with its gradient."""

    def critic_loss(self, ctx: Context, batch: Batch) -> Tensor:
        reward, next_value = self.reward(ctx.nets, batch), self.next_value(ctx, batch)
        q, value = ctx.nets.critic(batch.obs, batch.action), self.value(ctx, ctx.nets.critic, batch.obs)
        rows = {"expert": batch.expert, "policy": 1 - batch.expert, "all": torch.ones_like(reward)}[self.bellman_rows]
        earned = reward if self.span == 1 else super().window_reward(ctx, batch.index, batch.steps)
        assert earned is not None
        error = self.per_step((earned + next_value)[:, None] - q, batch)
        bellman = logistic_bellman(error, rows[:, None], per_row(self.kappa)).mean(1)
        start = (
            value * (1 - per_row(self.gamma)) if self.value_term == "v0" else self.per_step(value - next_value, batch)
        )
        return (
            bellman
            + masked_mean(start - reward, batch.expert)
            + self.reward_penalty * reward.square().mean(-1)
            + self.error_penalty * error.square().mean((-2, -1))
            + self.critic_penalty * q.square().mean((-2, -1))
        )

    def critic_step(self) -> Step:
        moves = {"critic": self.rule(self.critic_rate), "reward": self.rule(self.reward_rate)}
        return Step("critic", self.critic_loss, moves, repeats=self.inner_steps)


_paper = replace(
    Ppil(**PUBLISHED),
    tau=0.0,
    bellman_rows="expert",
    value_term="value_expert",
    error_penalty=0.0,
    critic_penalty=0.5,
    reward_rate=3e-4,
    inner_steps=20,
)
METHODS = {"ppil": Ppil(), "ppil-paper": _paper}
