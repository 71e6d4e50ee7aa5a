"""CoPT-AIL: one behavioural-cloning fit starts both the policy and the reward, which is then trained adversarially."""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from copt.core.batch import Batch
from copt.core.losses import PerRun, density_reward_loss, discriminator_loss, nearest_distance, per_row
from copt.core.method import Method
from copt.core.networks import Architecture, Constant, Scorer
from copt.core.optimisers import Rule, track
from copt.core.settings import Count, Period, Range, Scalar, Share, Weight, used
from copt.core.steps import Context, Networks, Step
from copt.errors import InputError
from copt.methods.adversary import contrast_loss
from copt.spaces import Spaces

REWARD_FLOOR = -5.0
LOGIT_LIMIT = 10.0
LEVEL_RATE = 0.1
LANDMARKS = 256
NEAR = 0.1
"""Distances well below this are alike: they say more about which landmarks were drawn than about the state."""
SHARPNESS = 3.0
"""Multiplies the goal's logit. A pose that only resembles the ending must pay nothing, or the policy settles for it."""
GOAL_REWARD = 0.1
"""A step at the goal pays this, which keeps values small enough for the critic to reach them soon."""


@dataclass(frozen=True, kw_only=True)
class DensityReward(Method):
    """The reward r = log q(a|s) / m, where q is a second copy of the policy network."""

    reward_networks: ClassVar[tuple[str, ...]] = ("density",)

    pretrain_policy: Share = 1.0
    pretrain_reward: Share = 1.0
    """1 starts the density q from the cloned policy, and 0 from random weights."""
    density_rate: Scalar = 3e-4
    """Adam's rate for the density q."""
    density_decay: Scalar = 0.0
    """Weight decay of the density q."""
    beta: Scalar = 1.0
    """The weight of the term that keeps the reward of the learner's rows from falling without limit."""
    reward_every: Period = 4
    """Updates between two steps of the reward."""
    per_dimension: bool = True
    """Divide log q by the number of action dimensions."""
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
        """log q(a|s), divided by the action's dimensions if `per_dimension`."""
        log_prob = nets.unless_absorbed(batch.obs, nets.density(batch.obs).log_prob(batch.action), 0.0)
        return (
            log_prob / (len(nets.architecture.branches) or batch.action.shape[-1]) if self.per_dimension else log_prob
        )

    def reward(self, nets: Networks, batch: Batch) -> Tensor:
        return self.log_density(nets, batch)

    def contrast_densities(self, ctx: Context) -> tuple[Tensor, Tensor]:
        """`log_density` of fresh expert rows, and of fresh rows of the learner's."""
        expert, policy = self.log_density(ctx.nets, ctx.contrast(self.reward_rows, newest=self.recent_rows)).chunk(2, 1)
        return expert, policy

    def density_loss(self, ctx: Context) -> Tensor:
        """The paper's reward loss."""
        return density_reward_loss(*self.contrast_densities(ctx), self.beta, REWARD_FLOOR)

    def density_moves(self) -> dict[str, Rule]:
        """The networks that the density step moves."""
        return {"density": Rule(self.density_rate, weight_decay=self.density_decay)}

    def reward_steps(self) -> list[Step]:
        return [
            Step("density", self.density_loss, self.density_moves(), self.reward_every, on_batch=False, beside=True)
        ]


@dataclass(frozen=True, kw_only=True)
class CoptAil(DensityReward):
    """Departs from the paper: the reward adds a discriminator and a distance, and the actor a cloning term."""

    reward_networks = ("density", "level", "discriminator")

    density_weight: Scalar = 0.3
    """The weight of log q in the reward, beside the discriminator's logit."""
    distance_weight: Weight = 4.0
    """The weight in the reward of the distance to the nearest demonstrated state. Far from the demonstrations, where
    the learned terms are flat, it still points the way back."""
    discriminator_rate: Scalar = 1e-3
    """Adam's rate for the discriminator."""
    penalty_weight: Weight = 0.5
    """The weight of the gradient penalty on the discriminator."""
    ending_share: Annotated[float, Range(0, 0.9, stacks=True, gates=True)] = 0.0
    """If not 0, the discriminator recognises the goal: the states in this last share of each demonstration."""
    ending_noise: Weight = 0.7
    """The standard deviation of noise on that discriminator's inputs, so that it accepts goals near those shown."""
    bc_weight: Weight = 3.0
    alpha: Scalar = 0.1

    def networks(self, runs: int, architecture: Architecture) -> dict[str, nn.Module]:
        inputs = architecture.present().width * (1 if used(self.ending_share) else 2)
        own = {"discriminator": Scorer(runs, inputs, self.width), "level": Constant(runs)}
        if used(self.distance_weight):
            own["discriminator"].register_buffer(
                "landmarks", torch.zeros(runs, LANDMARKS, architecture.present().width)
            )
        return super().networks(runs, architecture) | own

    def move(self, nets: Networks, batch: Batch) -> Tensor:
        """(s, s') without their histories, as the discriminator reads it."""
        present = nets.architecture.present()
        return torch.cat((present(batch.obs), present(batch.next_obs)), -1)

    def reward(self, nets: Networks, batch: Batch) -> Tensor:
        density = self.log_density(nets, batch).clamp(min=REWARD_FLOOR)
        if nets.architecture.absorbing or used(self.ending_share):
            # The level of log q is arbitrary, and must not decide whether ending pays. So doing as well as the expert
            # earns what the absorbing state does and no more, and the discriminator alone judges the ending.
            density = nets.unless_absorbed(batch.obs, (density - nets.level.value[:, None]).clamp(max=0), 0.0)
        reward, arrival = per_row(self.density_weight) * density, nets.architecture.present()(batch.next_obs)
        if used(self.distance_weight):
            distance = nearest_distance(arrival, nets.discriminator.landmarks)
            reward = reward - per_row(self.distance_weight) * (distance.square() + NEAR**2).sqrt()
        if used(self.ending_share):
            return GOAL_REWARD * (reward + (SHARPNESS * nets.discriminator(arrival)).sigmoid())
        return reward + nets.discriminator(self.move(nets, batch)).clamp(-LOGIT_LIMIT, LOGIT_LIMIT)

    @torch.no_grad()
    def draw_landmarks(self, ctx: Context) -> None:
        """Fresh states of the demonstrations to measure distances to. So few favour the states that are seen often.

        The last is the demonstrations' last transition, which is the absorbing state if any of them terminates.
        """
        uniform = pad(ctx.rng.uniform(LANDMARKS - 1), (0, 1), value=1 - 1e-7)
        states = ctx.nets.architecture.present()(ctx.replay.arrival(ctx.replay.expert_index(uniform)))
        ctx.nets.discriminator.landmarks.copy_(states)

    def density_loss(self, ctx: Context) -> Tensor:
        """Adds a term that makes `level` a running mean of the expert's log q."""
        expert, policy = self.contrast_densities(ctx)
        gap = ctx.nets.level.value - expert.detach().clamp(min=REWARD_FLOOR).mean(-1)
        return density_reward_loss(expert, policy, self.beta, REWARD_FLOOR) + gap.square() / 2

    def density_moves(self) -> dict[str, Rule]:
        return super().density_moves() | {"level": Rule(LEVEL_RATE, "sgd")}

    def endings_and_others(self, ctx: Context) -> Tensor:
        """States from the demonstrations' endings, followed by as many others.

        Most of those are the learner's. A quarter come from earlier in the demonstrations, so that merely looking like
        the expert does not pay.
        """
        replay, uniform, rows = ctx.replay, ctx.rng.uniform, self.reward_rows

        def shown(count: int, low: PerRun, high: PerRun) -> Tensor:
            return replay.late_index(replay.expert_index(uniform(count), absorbing=False), uniform(count), low, high)

        own = replay.policy_index(uniform(rows - rows // 4), newest=self.recent_rows)
        index = torch.cat((shown(rows, 0.0, self.ending_share), shown(rows // 4, self.ending_share, 1.0), own), 1)
        return ctx.nets.architecture.present()(replay.arrival(index))

    def discriminator_loss(self, ctx: Context) -> Tensor:
        """The logistic loss on moves or on endings, with a gradient penalty centred on 0."""
        if used(self.distance_weight):
            self.draw_landmarks(ctx)
        if used(self.ending_share):
            rows = ctx.blurred(self.endings_and_others(ctx), self.ending_noise)
        else:
            rows = self.move(ctx.nets, ctx.contrast(self.reward_rows, newest=self.recent_rows))
        return contrast_loss(ctx, ctx.nets.discriminator, rows, discriminator_loss, self.penalty_weight, centre=0)

    def reward_steps(self) -> list[Step]:
        moves = {"discriminator": Rule(self.discriminator_rate)}
        step = Step("discriminator", self.discriminator_loss, moves, self.reward_every, on_batch=False, beside=True)
        return [*super().reward_steps(), step]


_default = CoptAil()
METHODS = {
    "copt-ail": _default,
    "policy-pretrained-ail": replace(_default, pretrain_reward=0.0),
    "ail": replace(_default, pretrain_policy=0.0, pretrain_reward=0.0, given=frozenset({"pretrain_policy"})),
}
