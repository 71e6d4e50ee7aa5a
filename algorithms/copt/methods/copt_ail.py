"""CoPT-AIL: one behavioural-cloning fit starts both the policy and the reward, which is then trained adversarially."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from copt.core.batch import Batch
from copt.core.losses import density_reward_loss, discriminator_loss, per_row
from copt.core.method import Method
from copt.core.networks import Architecture, Scorer
from copt.core.optimisers import Rule, track
from copt.core.settings import Count, Period, Scalar, Share, Weight
from copt.core.steps import Context, Networks, Step
from copt.errors import InputError
from copt.methods.adversary import contrast_loss
from copt.spaces import Spaces

REWARD_FLOOR = -5.0
LOGIT_LIMIT = 10.0


@dataclass(frozen=True, kw_only=True)
class DensityReward(Method):
    """The reward r = log q(a|s) / m, where q is a second copy of the policy network."""

    reward_networks = ("density",)

    pretrain_policy: Share = 1.0
    pretrain_reward: Share = 1.0
    density_rate: Scalar = 3e-4
    density_decay: Scalar = 0.0
    beta: Scalar = 1.0
    reward_every: Period = 4
    per_dimension: bool = True
    recent_rows: Count = 0
    """The reward's learner rows come from this many newest steps; 0 means the whole replay."""

    def check(self, spaces: Spaces, has_states: bool) -> None:
        super().check(spaces, has_states)
        if self.pretrain_reward and not self.pretrain_policy:
            raise InputError("The reward starts from the cloned policy: set pretrain_policy=1 or pretrain_reward=0.")

    def networks(self, runs: int, architecture: Architecture) -> dict[str, nn.Module]:
        return super().networks(runs, architecture) | {"density": architecture.actor(runs)}

    def after_cloning(self, nets: Networks) -> None:
        super().after_cloning(nets)
        track(nets.density, nets.policy, self.pretrain_reward)

    def log_density(self, nets: Networks, batch: Batch) -> Tensor:
        log_prob = nets.density(batch.obs).log_prob(batch.action)
        return log_prob / batch.action.shape[-1] if self.per_dimension and not nets.discrete else log_prob

    def reward(self, nets: Networks, batch: Batch) -> Tensor:
        return self.log_density(nets, batch)

    def density_loss(self, ctx: Context) -> Tensor:
        rows = ctx.contrast(self.reward_rows, newest=self.recent_rows)
        expert, policy = self.log_density(ctx.nets, rows).chunk(2, 1)
        return density_reward_loss(expert, policy, self.beta, REWARD_FLOOR)

    def reward_steps(self) -> list[Step]:
        moves = {"density": Rule(self.density_rate, weight_decay=self.density_decay)}
        return [Step("density", self.density_loss, moves, self.reward_every, on_batch=False, beside=True)]


@dataclass(frozen=True, kw_only=True)
class CoptAil(DensityReward):
    """Departs from the paper: the reward adds a discriminator f(s, s'), and the actor keeps a cloning term."""

    reward_networks = ("density", "discriminator")

    density_weight: Scalar = 1.0
    discriminator_rate: Scalar = 1e-3
    penalty_weight: Weight = 0.5
    bc_weight: Weight = 1.0
    positive: Share = 0.0
    discriminator_weight: Scalar = 1.0

    def networks(self, runs: int, architecture: Architecture) -> dict[str, nn.Module]:
        discriminator = Scorer(runs, 2 * architecture.features, self.width)
        return super().networks(runs, architecture) | {"discriminator": discriminator}

    def move(self, batch: Batch) -> Tensor:
        return torch.cat((batch.obs, batch.next_obs), -1)

    def reward(self, nets: Networks, batch: Batch) -> Tensor:
        logit = nets.discriminator(self.move(batch)).clamp(-LOGIT_LIMIT, LOGIT_LIMIT)
        logit = torch.lerp(logit, softplus(logit), per_row(self.positive)) * per_row(self.discriminator_weight)
        return per_row(self.density_weight) * self.log_density(nets, batch).clamp(min=REWARD_FLOOR) + logit

    def discriminator_loss(self, ctx: Context) -> Tensor:
        moves = self.move(ctx.contrast(self.reward_rows, newest=self.recent_rows))
        return contrast_loss(ctx, ctx.nets.discriminator, moves, discriminator_loss, self.penalty_weight, centre=0)

    def reward_steps(self) -> list[Step]:
        moves = {"discriminator": Rule(self.discriminator_rate)}
        step = Step("discriminator", self.discriminator_loss, moves, self.reward_every, on_batch=False, beside=True)
        return [*super().reward_steps(), step]


_default = CoptAil()
METHODS = {
    "copt-ail": _default,
    "policy-pretrained-ail": replace(_default, pretrain_reward=0.0),
    "ail": replace(_default, pretrain_policy=0.0, pretrain_reward=0.0),
}
