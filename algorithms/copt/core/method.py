"""The method that all others derive from: soft actor-critic on whatever `reward` returns."""

from collections.abc import Callable
from dataclasses import dataclass
from math import log
from typing import ClassVar

import torch
from torch import Tensor, nn

from copt.core.batch import Batch
from copt.core.distributions import Distribution
from copt.core.layers import initialise
from copt.core.losses import PerRun, masked_mean, per_row, sample_delay, squared_error, td_loss
from copt.core.networks import Architecture, Constant, Critic
from copt.core.optimisers import Rule, track
from copt.core.settings import Settings, used
from copt.core.steps import Context, Networks, Phase, Step
from copt.errors import InputError
from copt.spaces import Spaces


@dataclass(frozen=True, kw_only=True)
class Method(Settings):
    """Override what differs. The agent runs the declared steps and never asks which method it has."""

    needs_demos: ClassVar[bool] = True
    """False only for a method that is given the true reward instead."""
    reward_networks: ClassVar[tuple[str, ...]] = ()
    """The networks that `reward` reads, if it is a function of (s, a, s') that is worth saving."""

    # What the method needs from its surroundings

    @property
    def interacts(self) -> bool:
        return True

    @property
    def reward_cycle(self) -> tuple[int, int, int]:
        """(steps for the critic, then steps rolled out for the reward alone, how many of those are kept)."""
        return 1, 0, 0

    def check(self, spaces: Spaces, has_states: bool) -> None:
        """Refuse, before launch, what cannot work."""
        if self.expert_resets and not has_states:
            raise InputError(
                f"{self.name} starts episodes at expert states, but the demonstrations hold no simulator states or the "
                "environment cannot be set to one. Record them with `copt demos record`, or set expert_resets=0."
            )
        if spaces.discrete and self.policy_head == "noisy":
            raise InputError(f"{self.name} adds noise to continuous actions, but these are discrete. Use `expert`.")

    def for_spaces(self, spaces: Spaces) -> "Method":
        """The form that the method takes on these spaces, where it has more than one."""
        return self

    def bytes_per_run(self, spaces: Spaces, env_steps: int) -> int:
        """A generous estimate of the learner's memory: replay, weights with their optimisers, and activations."""
        width = max(self.width, self.policy_width)
        rows = min(self.replay_size, env_steps) * (2 * spaces.obs_dim + spaces.action_dim + 6)
        weights = 6 * (self.critics + 4) * width * (width + 2 * spaces.obs_dim)
        return 4 * (rows + weights + 40 * (self.critics + self.n_step) * self.batch_size * width)

    # Networks

    def architecture(self, spaces: Spaces) -> Architecture:
        return Architecture(
            spaces=spaces,
            width=self.policy_width or self.width,
            head=self.policy_head,
            trunk=self.policy_trunk,
            layer_norm=self.layer_norm,
            compress=self.scale_inputs,
            absorbing=self.absorbing and spaces.terminates,
        )

    def critic(self, runs: int, architecture: Architecture) -> nn.Module:
        return Critic(runs, architecture, width=self.width, heads=self.critics, normed=2 * self.layer_norm)

    def networks(self, runs: int, architecture: Architecture) -> dict[str, nn.Module]:
        nets = {"policy": architecture.actor(runs), "critic": self.critic(runs, architecture)}
        if used(self.tau):
            nets["target"] = self.critic(runs, architecture)
        if used(self.average_rate):
            nets["average"] = architecture.actor(runs)
        if self.learn_alpha:
            nets["log_alpha"] = Constant(runs)
        return nets

    def build(self, spaces: Spaces, seeds: list[int]) -> Networks:
        architecture = self.architecture(spaces)
        networks = self.networks(len(seeds), architecture)
        for name, network in networks.items():
            copy_of = {"target": "critic", "average": "policy"}
            initialise(network, copy_of.get(name, name), seeds, orthogonal=self.orthogonal)
        return Networks(architecture, networks)

    # Pretraining

    def cloning_loss(self, ctx: Context, batch: Batch) -> Tensor:
        """E[-log π(a|s) + ‖μ - a‖²]. The squared error keeps the mean honest where σ has grown to excuse it."""
        policy = ctx.nets.policy(batch.obs)
        return (squared_error(policy.soft_mode, batch.action) - policy.log_prob(batch.action)).mean(-1)

    def after_cloning(self, nets: Networks) -> None:
        if hasattr(nets, "average"):
            track(nets.average, nets.policy, 1.0)

    def pretraining(self) -> list[Phase]:
        def loss(ctx: Context) -> Tensor:
            index = ctx.replay.expert_index(ctx.rng.uniform(self.pretrain_batch), absorbing=False)
            return self.cloning_loss(ctx, ctx.replay[index])

        if not (used(self.pretrain_policy) and self.pretrain_steps):
            return []
        rule = Rule(self.pretrain_rate * self.pretrain_policy)
        return [
            Phase([Step("cloning", loss, {"policy": rule}, on_batch=False)], self.pretrain_steps, self.after_cloning)
        ]

    # Batches

    def reward(self, nets: Networks, batch: Batch) -> Tensor | None:
        """The reward of each row, computed when the row is drawn; None if the critic's loss needs none."""
        return None

    @property
    def reward_rows(self) -> int:
        """Rows from each side in one step of the reward."""
        return self.reward_batch or self.batch_size

    def share_of_expert(self, ctx: Context) -> PerRun:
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

    def label(self, ctx: Context, index: Tensor) -> Batch:
        """The rows at `index` as n-step transitions under the current reward."""
        first = last = ctx.replay[index]
        gamma = per_row(self.gamma)
        length = (first.ahead + 1).clamp(max=self.n_step)
        if self.n_step > 1:
            last = ctx.replay[index + length.long() - 1]
        reward = self.window_reward(ctx, index, length)
        discount = last.discount * gamma**length
        if reward is None:
            reward = torch.zeros_like(discount)
        else:  # the absorbing state pays for ever, which needs no bootstrapping
            reward = ctx.nets.unless_absorbed(first.obs, reward, reward / (1 - gamma))
            discount = ctx.nets.unless_absorbed(first.obs, discount, 0.0)
        return first._replace(next_obs=last.next_obs, reward=reward, discount=discount)

    def window_reward(self, ctx: Context, index: Tensor, length: Tensor) -> Tensor | None:
        """The discounted reward of the `length` rows from `index` on, estimated without bias from one of them.

        Labelling every row would cost n times as much, and neighbouring rewards are alike.
        """
        if self.n_step == 1:
            return self.reward(ctx.nets, ctx.replay[index])
        delay, weight = sample_delay(ctx.rng.uniform(index.shape[1]), length, self.gamma)
        reward = self.reward(ctx.nets, ctx.replay[index + delay])
        return None if reward is None else weight * reward

    # Soft actor-critic

    def temperature(self, nets: Networks) -> PerRun:
        return self.alpha * nets.log_alpha.value.detach().exp() if self.learn_alpha else self.alpha

    def regulariser(self, ctx: Context, obs: Tensor, action: Tensor, log_prob: Tensor) -> Tensor:
        """What the temperature multiplies: log π, for an entropy bonus."""
        return log_prob

    def act(self, ctx: Context, obs: Tensor) -> tuple[Distribution, Tensor, Tensor]:
        """The policy, a differentiable action and its log-density. The absorbing state has one action only."""
        policy = ctx.nets.policy(obs)
        action, log_prob = policy.rsample(ctx.rng.uniform(*policy.logits.shape[1:]))
        log_prob = ctx.nets.unless_absorbed(obs, self.regulariser(ctx, obs, action, log_prob), 0.0)
        rest = torch.arange(action.shape[-1], device=obs.device) < ctx.nets.discrete  # zero, or the first choice
        return policy, ctx.nets.unless_absorbed(obs, action, rest), log_prob

    def soft_value(self, ctx: Context, critic: nn.Module, obs: Tensor, action: Tensor, log_prob: Tensor) -> Tensor:
        """Q(s, a) - α·log π(a|s), where Q lies `pessimism` of the way from the heads' mean to their minimum."""
        q = critic(obs, action)
        q = q[:, 0] if self.critics == 1 else torch.lerp(q.mean(1), q.amin(1), per_row(self.pessimism))
        return q - per_row(self.temperature(ctx.nets)) * log_prob

    def value(self, ctx: Context, critic: nn.Module, obs: Tensor) -> Tensor:
        """V(s) from one fresh action. Gradients reach the critic only."""
        with torch.no_grad():
            _, action, log_prob = self.act(ctx, obs)
        return self.soft_value(ctx, critic, obs, action, log_prob)

    def next_value(self, ctx: Context, batch: Batch) -> Tensor:
        """γ(1 - d)·V(s'): without gradient from the target critic, or from the live one if `tau` is 0."""
        if not hasattr(ctx.nets, "target"):
            return batch.discount * self.value(ctx, ctx.nets.critic, batch.next_obs)
        with torch.no_grad():
            return batch.discount * self.value(ctx, ctx.nets.target, batch.next_obs)

    def td_target(self, ctx: Context, batch: Batch) -> Tensor:
        target = batch.reward + self.next_value(ctx, batch).detach()
        limit = per_row(self.target_clip)
        return target.clamp(-limit, limit) if used(limit) else target  # type: ignore[arg-type]

    def critic_loss(self, ctx: Context, batch: Batch) -> Tensor:
        return td_loss(ctx.nets.critic(batch.obs, batch.action), self.td_target(ctx, batch))

    def actor_loss(self, ctx: Context, batch: Batch) -> Tensor:
        policy, action, log_prob = self.act(ctx, batch.obs)
        loss = -self.soft_value(ctx, ctx.nets.critic, batch.obs, action, log_prob).mean(-1)
        if used(self.bc_weight):
            loss = loss + self.bc_weight * masked_mean(squared_error(policy.soft_mode, batch.action), batch.expert)
        if used(self.saturation_weight):  # far out, tanh and softmax have no gradient to come back by
            loss = loss + self.saturation_weight * policy.logits.square().sum(-1).mean(-1)
        if self.learn_alpha:
            choices, discrete = action.shape[-1], ctx.nets.discrete
            entropy = 0.5 * log(choices) if discrete else -choices
            loss = loss - ctx.nets.log_alpha.value * (log_prob.detach().mean(-1) + entropy)
        return loss

    # Steps

    def rule(self, rate: PerRun, schedule: Callable[[Tensor], Tensor] | None = None) -> Rule:
        return Rule(rate, "optimistic" if self.optimistic else "adam", schedule=schedule)

    def reward_steps(self) -> list[Step]:
        """Steps that train the reward between updates."""
        return []

    def cycle_steps(self) -> list[Step]:
        """Steps taken at the end of each `reward_cycle`."""
        return []

    def critic_step(self) -> Step:
        return Step("critic", self.critic_loss, {"critic": self.rule(self.critic_rate)})

    def actor_step(self) -> Step:
        def started(count: Tensor) -> Tensor:
            return (count * self.actor_every > self.actor_delay).float()

        moves = {"policy": self.rule(self.actor_rate, started if used(self.actor_delay) else None)}
        if self.learn_alpha:
            moves["log_alpha"] = Rule(self.actor_rate)
        return Step("actor", self.actor_loss, moves, self.actor_every)

    def track_targets(self, ctx: Context) -> None:
        """Rates are per update, so a longer period takes a longer stride."""
        for slow, fast, rate in (("target", "critic", self.tau), ("average", "policy", self.average_rate)):
            if hasattr(ctx.nets, slow):
                track(getattr(ctx.nets, slow), getattr(ctx.nets, fast), 1 - (1 - rate) ** self.target_every)

    def targets_step(self) -> Step:
        return Step("targets", self.track_targets, every=self.target_every, on_batch=False)

    def steps(self) -> list[Step]:
        """One update, in order."""
        return [*self.reward_steps(), self.critic_step(), self.actor_step(), self.targets_step()]
