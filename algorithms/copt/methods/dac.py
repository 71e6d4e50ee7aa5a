"""DAC (Kostrikov et al., 2019): off-policy GAIL with absorbing states. Departs from the paper: SAC, not TD3."""

from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn
from torch.nn.functional import softplus

from copt.core.batch import Batch
from copt.core.layers import relu
from copt.core.losses import discriminator_loss
from copt.core.method import Method
from copt.core.networks import Architecture, Scorer
from copt.core.optimisers import Rule
from copt.core.settings import Period, Scalar, Weight
from copt.core.steps import Context, Networks, Step
from copt.methods.adversary import contrast_loss
from copt.methods.presets import PUBLISHED


@dataclass(frozen=True, kw_only=True)
class Dac(Method):
    """The reward is a function of the logit of a discriminator of (s, a)."""

    reward_networks = ("discriminator",)

    reward_form: Literal["logit", "positive", "negative"] = "logit"
    """With D = sigmoid(ℓ): ℓ, -log(1 - D) as in GAIL, or log D."""
    discriminator_tanh: bool = False
    """Give the discriminator tanh activations, not ReLU."""
    discriminator_rate: Scalar = 1e-3
    """Adam's rate for the discriminator."""
    penalty_weight: Weight = 10.0
    """The weight of the gradient penalty on the discriminator."""
    reward_every: Period = 4
    """Updates between two steps of the reward."""

    def networks(self, runs: int, architecture: Architecture) -> dict[str, nn.Module]:
        scorer = Scorer(runs, architecture.pair, self.width, activation=nn.Tanh if self.discriminator_tanh else relu)
        return super().networks(runs, architecture) | {"discriminator": scorer}

    def reward(self, nets: Networks, batch: Batch) -> Tensor:
        logit = nets.discriminator(nets.pair(batch))
        if self.reward_form == "logit":
            return logit
        return softplus(logit) if self.reward_form == "positive" else -softplus(-logit)

    def reward_loss(self, ctx: Context) -> Tensor:
        """The logistic loss, with a gradient penalty centred on 1."""
        rows = ctx.nets.pair(ctx.contrast(self.reward_rows))
        return contrast_loss(ctx, ctx.nets.discriminator, rows, discriminator_loss, self.penalty_weight, centre=1)

    def reward_steps(self) -> list[Step]:
        moves = {"discriminator": Rule(self.discriminator_rate)}
        return [Step("discriminator", self.reward_loss, moves, self.reward_every, on_batch=False, beside=True)]


_published: dict[str, Any] = {
    "absorbing": True,
    "critics": 2,
    "batch_size": 100,
    "expert_share": 0.0,
    "critic_rate": 1e-3,
    "actor_rate": 1e-3,
    "actor_every": 2,
    "actor_delay": 1000.0,
    "learning_starts": 1000,
    "random_steps": 1000,
}
METHODS = {"dac": Dac(), "dac-paper": Dac(**PUBLISHED | _published, discriminator_tanh=True, reward_every=1)}
