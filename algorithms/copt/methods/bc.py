"""Behavioural cloning: pretraining and nothing after it."""

from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor, nn

from copt.core.batch import Batch
from copt.core.method import Method
from copt.core.networks import Architecture
from copt.core.settings import Share, Weight
from copt.core.steps import Context, Step
from copt.methods.presets import PUBLISHED


@dataclass(frozen=True, kw_only=True)
class Bc(Method):
    """By default the very fit that starts `copt-ail`."""

    loss: Literal["both", "likelihood", "squared-error"] = "both"
    """What is minimised: the negative log-`likelihood`, the `squared-error` of the mean, or `both`."""
    pretrain_policy: Share = 1.0
    average_rate: Weight = 0.0

    @property
    def interacts(self) -> bool:
        return False

    def networks(self, runs: int, architecture: Architecture) -> dict[str, nn.Module]:
        return {"policy": architecture.actor(runs)}

    def cloning_loss(self, ctx: Context, batch: Batch) -> Tensor:
        if self.loss == "both":
            return super().cloning_loss(ctx, batch)
        policy = ctx.nets.policy(batch.obs)
        if self.loss == "likelihood":
            return -policy.log_prob(batch.action).mean(-1)
        return (policy.soft_mode - batch.action).square().mean((-2, -1))

    def steps(self) -> list[Step]:
        return []


METHODS = {
    "bc": Bc(),
    "bc-paper": replace(Bc(**PUBLISHED), loss="squared-error", pretrain_steps=10_000, pretrain_rate=3e-4),
}
