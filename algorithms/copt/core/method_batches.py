"""The part of `Method` that draws batches and labels them with rewards."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from copt.core.batch import Batch
from copt.core.losses import (
    PerRun,
    discounted_steps,
    n_step_return,
    per_row,
    sample_delay,
)
from copt.core.method_networks import MethodNetworks
from copt.core.settings import used
from copt.core.steps import Context, Networks

FOR_EVER = 1e7
"""Steps after which nothing is left under any allowed discount."""


@dataclass(frozen=True, kw_only=True)
class MethodBatches(MethodNetworks):
    """What the critic learns from: windows of steps under the current `reward`."""

    needs_demos: ClassVar[bool] = True
    """False only for a method that is given the true reward instead."""

    def reward(self, nets: Networks, batch: Batch) -> Tensor | None:
        """The reward of each row, computed when the row is drawn; None if the critic's loss needs none."""
        return None

    @property
    def reward_rows(self) -> int:
        """Rows from each side in one step of the reward."""
        return self.reward_batch or self.batch_size

    def share_of_expert(self, ctx: Context) -> PerRun:
        """The share of the critic's next batch that comes from the demonstrations."""
        return self.expert_share

    def draw(self, ctx: Context, batches: int) -> Batch:
        """Rows for several updates at once, [runs, batches·B], each batch with its ⌊share·B⌋ expert rows first."""
        replay, uniform = ctx.replay, ctx.rng.uniform(batches * self.batch_size)
        place = torch.arange(uniform.shape[1], device=uniform.device) % self.batch_size
        from_expert = place + 1 <= per_row(self.share_of_expert(ctx)) * self.batch_size + 1e-3
        expert = replay.expert_index(uniform)
        if used(self.early_bias) and self.needs_demos:
            expert = replay.early_index(expert, ctx.rng.uniform(uniform.shape[1]), self.early_bias)
        return self.label(ctx, torch.where(from_expert, expert, replay.policy_index(uniform)))

    @property
    def span(self) -> int:
        """The steps in the critic's window: a chunk is played to its end before the policy is asked again."""
        return max(self.n_step, self.chunk)

    def label(self, ctx: Context, index: Tensor) -> Batch:
        """The windows of `span` steps that start at `index`, under the current reward."""
        batch, gamma = ctx.replay.read(index, self.span), per_row(self.gamma)
        length = batch.steps
        if self.hold_ends:
            length = torch.where(ctx.replay.reaches_end(index, self.span), FOR_EVER, length)
        reward = self.window_reward(ctx, index, length)
        discount = batch.discount * gamma**length
        if reward is not None and used(self.task_weight):
            reward = reward + per_row(self.task_weight) * self.stored_reward(ctx, index, length)
        if reward is None:
            reward = torch.zeros_like(discount)
        else:  # the absorbing state pays for ever, which needs no bootstrapping
            reward = ctx.nets.unless_absorbed(batch.obs, reward, reward / (1 - gamma))
            discount = ctx.nets.unless_absorbed(batch.obs, discount, 0.0)
        return batch._replace(reward=reward, discount=discount)

    def stored_reward(self, ctx: Context, index: Tensor, length: Tensor) -> Tensor:
        """The discounted sum of the environment's own signal over the `length` steps from `index` on."""
        rewards = ctx.replay.stored(ctx.replay.onward(index, self.span)).reward
        total = n_step_return(rewards, length, self.gamma)
        if not self.hold_ends:
            return total
        beyond = discounted_steps(length, self.gamma) - discounted_steps(length.clamp(max=self.span), self.gamma)
        return total + beyond * rewards[..., -1]

    def window_reward(self, ctx: Context, index: Tensor, length: Tensor) -> Tensor | None:
        """The discounted reward of the `length` steps from `index` on, estimated without bias from one of them.

        Labelling every step would cost n times as much, and neighbouring rewards are alike. A chunk's reward is paid
        on each of its steps, and the window's last step stands for any beyond it.
        """
        if self.span == 1 and not self.hold_ends:
            return self.reward(ctx.nets, ctx.replay[index])
        if self.span == self.chunk and not self.hold_ends:
            weight = discounted_steps(length, self.gamma)
        else:
            delay, weight = sample_delay(ctx.rng.uniform(index.shape[1]), length, self.gamma)
            place = (delay // self.chunk * self.chunk).clamp(max=self.span - 1)
            index = ctx.replay.onward(index, self.span).gather(-1, place[..., None])[..., 0]
        reward = self.reward(ctx.nets, ctx.replay[index])
        return None if reward is None else weight * reward

    def per_step(self, total: Tensor, batch: Batch) -> Tensor:
        """A discounted sum over each window, [runs, B] or [runs, heads, B], as the constant that would add up to it."""
        if self.span == 1:
            return total
        weight = discounted_steps(batch.steps, self.gamma)
        return total / (weight[:, None] if total.ndim == 3 else weight)
