"""CSIL (Watson et al., 2023): the cloned policy's log-ratio to a uniform prior is the reward, and then is refined."""

from dataclasses import dataclass, replace
from math import log

import torch
from torch import Tensor, nn

from copt.core.batch import Batch
from copt.core.heads import HeadName, StationaryHead
from copt.core.losses import density_reward_loss, discounted_steps, masked_mean, per_row, squared_slope, td_loss
from copt.core.method import Method
from copt.core.networks import Architecture, Critic
from copt.core.optimisers import Rule, track
from copt.core.settings import Count, Period, Scalar, Share, Weight, used
from copt.core.steps import Context, Networks, Phase, Step
from copt.methods.copt_ail import REWARD_FLOOR
from copt.methods.presets import PUBLISHED

REWARD_CEILING = 6.45


@dataclass(frozen=True, kw_only=True)
class Csil(Method):
    """With any `policy_head` but `stationary` it is simplified: the reward need not fall to 0 away from the data."""

    reward_networks = ("density",)

    policy_head: HeadName = "stationary"
    pretrain_policy: Share = 1.0
    critic_pretrain_steps: Count = 1000
    """SARSA steps on the demonstrations that start the critic."""
    critic_pretrain_rate: Scalar = 1e-3
    """Adam's rate for those SARSA steps."""
    slope_weight: Weight = 1.0
    """The weight of the penalty on the critic's slope at the expert's actions."""
    density_rate: Scalar = 3e-4
    """The rate at which the reward's density is refined."""
    density_sgd: bool = False
    """Refine the density by plain gradient descent, not by Adam."""
    reward_every: Period = 4
    """Updates between two steps of the reward."""
    elu_critic: bool = False
    """Use the published critic, with ELU activations and one normalised layer."""
    alpha: Scalar = 0.01

    def critic(self, runs: int, architecture: Architecture) -> nn.Module:
        if not self.elu_critic:
            return super().critic(runs, architecture)
        return Critic(runs, architecture, width=self.width, heads=self.critics, normed=1, activation=nn.ELU)

    def networks(self, runs: int, architecture: Architecture) -> dict[str, nn.Module]:
        return super().networks(runs, architecture) | {name: architecture.actor(runs) for name in ("prior", "density")}

    def cloning_loss(self, ctx: Context, batch: Batch) -> Tensor:
        """Squared error fits the mean and the features; likelihood fits only the spread."""
        if not isinstance(ctx.nets.policy, StationaryHead):
            return super().cloning_loss(ctx, batch)
        mode, spread = ctx.nets.policy.mode_and_spread(batch.obs)
        return (mode - batch.action).square().mean((-2, -1)) - spread.log_prob(batch.action).mean(-1)

    def after_cloning(self, nets: Networks) -> None:
        super().after_cloning(nets)
        track(nets.prior, nets.policy, 1.0)
        track(nets.density, nets.policy, 1.0)

    def sarsa_loss(self, ctx: Context) -> Tensor:
        """Fits the critic to the value of the expert's own actions."""
        index = ctx.replay.expert_index(ctx.rng.uniform(self.pretrain_batch), absorbing=False)
        batch = ctx.replay[index]
        with torch.no_grad():  # an episode's last row has no next action, and reuses its own
            following = ctx.replay[ctx.replay.onward(index, self.chunk + 1)[..., -1]]
            next_q = ctx.nets.target(batch.next_obs, following.action).amin(1)
            reward = self.reward(ctx.nets, batch) * discounted_steps(batch.steps, self.gamma)
            target = reward + per_row(self.gamma) ** batch.steps * batch.discount * next_q
        return td_loss(ctx.nets.critic(batch.obs, batch.action), target) + self.slope_penalty(ctx, batch)

    def pretraining(self) -> list[Phase]:
        sarsa = Step("sarsa", self.sarsa_loss, {"critic": Rule(self.critic_pretrain_rate)}, on_batch=False)
        return [*super().pretraining(), Phase([sarsa, self.targets_step()], self.critic_pretrain_steps)]

    def reward(self, nets: Networks, batch: Batch) -> Tensor:
        log_prob, branches = nets.density(batch.obs).log_prob(batch.action), nets.architecture.branches
        if branches:
            ratio = (log_prob + sum(map(log, branches))) / len(branches)
        else:
            ratio = log_prob / batch.action.shape[-1] + log(2)
        return nets.unless_absorbed(batch.obs, ratio, 0.0)

    def density_loss(self, ctx: Context) -> Tensor:
        """Raises the reward on the expert's rows, and lowers it towards 0 on the learner's."""
        expert, policy = self.reward(ctx.nets, ctx.contrast(self.reward_rows)).chunk(2, 1)
        return density_reward_loss(expert, policy, 1.0, REWARD_FLOOR) - 1

    def reward_steps(self) -> list[Step]:
        moves = {"density": Rule(self.density_rate, "sgd" if self.density_sgd else "adam")}
        return [Step("density", self.density_loss, moves, self.reward_every, on_batch=False, beside=True)]

    def regulariser(self, ctx: Context, obs: Tensor, action: Tensor, log_prob: Tensor) -> Tensor:
        """A KL to the cloned policy takes the place of entropy."""
        return log_prob - ctx.nets.prior(obs).log_prob(action)

    def next_value(self, ctx: Context, batch: Batch) -> Tensor:
        return super().next_value(ctx, batch).clamp(max=batch.discount * REWARD_CEILING / (1 - per_row(self.gamma)))

    def slope_penalty(self, ctx: Context, batch: Batch) -> Tensor | float:
        """√E_E‖∇_a Q‖², which makes the expert's actions stationary points of Q."""
        if ctx.nets.discrete or not used(self.slope_weight):
            return 0.0
        squared = squared_slope(lambda action: ctx.nets.critic(batch.obs, action).mean(1), batch.action)
        return self.slope_weight * (masked_mean(squared, batch.expert) + 1e-12).sqrt()

    def critic_loss(self, ctx: Context, batch: Batch) -> Tensor:
        return super().critic_loss(ctx, batch) + self.slope_penalty(ctx, batch)


METHODS = {
    "csil": Csil(),
    "csil-paper": replace(
        Csil(**PUBLISHED),
        policy_head="stationary",
        actor_rate=3e-4,
        pretrain_steps=25_000,
        reward_batch=256,
        critic_pretrain_steps=5000,
        critic_pretrain_rate=1e-4,
        density_rate=1e-3,
        density_sgd=True,
        reward_every=1,
        elu_critic=True,
    ),
}
