"""The method that all others derive from: soft actor-critic on whatever `reward` returns."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import log
from typing import ClassVar

import torch
from torch import Tensor, nn

from copt.core.architecture import Architecture
from copt.core.batch import Batch
from copt.core.distributions import Distribution
from copt.core.heads import MixtureHead, NoisyHead
from copt.core.losses import (
    PerRun,
    masked_mean,
    mixture_loss,
    per_row,
    squared_error,
    td_loss,
)
from copt.core.method_batches import MethodBatches
from copt.core.method_networks import hyperparameters_of
from copt.core.optimisers import Rule, cosine, track
from copt.core.ring import slots_for
from copt.core.settings import used
from copt.core.steps import Context, Networks, Phase, Refit, Step
from copt.errors import InputError
from copt.spaces import Spaces

__all__ = ["Method", "hyperparameters_of"]

RECLONING_PER_STEP = 0.2
MIXTURE_SCALE = 0.1
"""Proposals within about this share of the actions' spread share the credit for an action."""


@dataclass(frozen=True, kw_only=True)
class Method(MethodBatches):
    """Override what differs. The agent runs the declared steps and never asks which method it has.

    It inherits how networks are built from `MethodNetworks`, and how batches are labelled from `MethodBatches`.
    """

    reward_networks: ClassVar[tuple[str, ...]] = ()
    """The networks that `reward` reads, if it is a function of (s, a, s') that is worth saving."""

    # What the method needs from its surroundings

    @property
    def interacts(self) -> bool:
        """Whether the method takes steps in the environment at all."""
        return True

    @property
    def labels_rewards(self) -> bool:
        """Whether drawn rows are labelled with a reward, to which the critic's target adds the next value."""
        return self.interacts and type(self).reward is not Method.reward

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
        if self.relative_actions and (spaces.discrete or not self.needs_demos):
            raise InputError("relative_actions needs continuous actions and demonstrations of them. Switch it off.")
        if (self.task_weight or self.hold_ends) and not self.labels_rewards:
            raise InputError(f"{self.name} labels no rows with a learned reward: leave task_weight and hold_ends at 0.")
        if self.policy_modes > 1 and self.policy_head != "noisy":
            raise InputError("policy_modes needs continuous actions and policy_head=noisy. Set that, or leave it at 1.")
        if spaces.discrete and self.policy_head == "noisy":
            raise InputError(f"{self.name} adds noise to continuous actions, but these are discrete. Use `expert`.")

    def check_recordings(self, architecture: Architecture, can_observe: bool) -> None:
        """Refuse recordings that this method cannot complete. `can_observe`: a state that is set can be observed."""
        unseen = [name for name in architecture.missing if name not in architecture.spaces.hidden]
        lack = " and ".join(["actions"] * architecture.actionless + [f"the parts {unseen}"] * bool(unseen))
        if lack and not self.interacts:
            raise InputError(
                f"The recordings lack {lack}. Those are inferred from steps in the simulator, and {self.name} takes "
                "none. Use a method that interacts, such as copt-ail, or record them."
            )
        if self.expert_resets and (architecture.missing or architecture.spaces.images) and not can_observe:
            raise InputError(
                f"{self.name} starts episodes at expert states, but this simulator cannot report the whole observation "
                "there. Set expert_resets=0."
            )

    def for_spaces(self, spaces: Spaces) -> "Method":
        """The form that the method takes on these spaces, where it has more than one."""
        return self

    def bytes_per_run(self, spaces: Spaces, env_steps: int) -> int:
        """A generous estimate of the learner's memory: replay, weights with their optimisers, and activations."""
        width = max(self.width, self.policy_width)
        rows = 2 * min(self.replay_size, env_steps) * (spaces.obs_dim + spaces.action_dim + 12)
        ends = 2 * self.history * spaces.obs_dim + 2 * self.chunk * spaces.action_dim
        weights = 6 * (self.critics + 4) * width * (width + ends)
        frames = slots_for(min(self.replay_size, env_steps)) * spaces.pixels + 64 * self.camera_batch * spaces.pixels
        return frames + 4 * (rows + weights + 40 * (self.critics + self.n_step) * self.batch_size * width)

    # Pretraining

    def cloning_loss(self, ctx: Context, batch: Batch) -> Tensor:
        """E[‖μ - a‖² - w·log π(a|s)]. The squared error keeps the mean honest where σ has grown to excuse it."""
        if isinstance(ctx.nets.policy, MixtureHead):
            scores, logits = ctx.nets.policy.proposals(batch.obs)
            scale = MIXTURE_SCALE * batch.action.std((1, 2), correction=0) + 1e-6
            return mixture_loss(scores, logits.tanh(), batch.action, scale)
        policy = ctx.nets.policy(batch.obs)
        likelihood = per_row(self.pretrain_likelihood) * policy.log_prob(batch.action)
        if not self.pretrain_absolute:
            return (squared_error(policy.soft_mode, batch.action) - likelihood).mean(-1)
        error = (policy.soft_mode - batch.action).abs().sum(-1)
        has_spread_to_fit = not isinstance(ctx.nets.policy, NoisyHead)
        return (error - likelihood if has_spread_to_fit else error).mean(-1)

    def after_cloning(self, nets: Networks) -> None:
        """Start the other networks from the cloned policy."""
        for name in ("average", "clone"):
            if hasattr(nets, name):
                track(getattr(nets, name), nets.policy, 1.0)

    def after_adopting(self, nets: Networks) -> None:
        """Start the other networks from a saved policy, which has just been copied to `nets.policy`."""
        self.after_cloning(nets)

    def _fresh_cloning_loss(self, ctx: Context) -> Tensor:
        index = ctx.replay.expert_index(ctx.rng.uniform(self.pretrain_batch), absorbing=False)
        if used(self.pretrain_early_bias):
            index = ctx.replay.early_index(index, ctx.rng.uniform(self.pretrain_batch), self.pretrain_early_bias)
        batch = ctx.replay[index]
        return self.cloning_loss(ctx, batch._replace(obs=ctx.blurred(batch.obs, self.pretrain_noise)))

    def refits(self, architecture: Architecture) -> list[Refit]:
        """An anchor's clone has to follow the annotations, which are its inputs or its targets."""

        def loss(ctx: Context) -> Tensor:
            return self._fresh_cloning_loss(replace(ctx, nets=Networks(architecture, {"policy": ctx.nets.clone})))

        refits = super().refits(architecture)
        if refits and used(self.anchor_weight):
            rule = Rule(self.pretrain_rate / 10, weight_decay=self.pretrain_weight_decay)
            refits.append(
                Refit(
                    Step("recloning", loss, {"clone": rule}, on_batch=False), RECLONING_PER_STEP, 0, refits[-1].growth
                )
            )
        return refits

    def pretraining(self) -> list[Phase]:
        """What is learned before any interaction, in order. A saved policy takes the place of the `cloning` step.

        Recordings that cannot be cloned as they are wait until the first steps have shown how to complete them.
        """

        if not (used(self.pretrain_policy) and self.pretrain_steps):
            return []
        rule = Rule(
            self.pretrain_rate * self.pretrain_policy,
            weight_decay=self.pretrain_weight_decay,
            schedule=partial(cosine, length=self.pretrain_steps) if self.pretrain_decay else None,
        )
        step = Step("cloning", self._fresh_cloning_loss, {"policy": rule}, on_batch=False)
        return [Phase([step], self.pretrain_steps, self.after_cloning)]

    # Soft actor-critic

    def temperature(self, nets: Networks) -> PerRun:
        """α, the weight of the `regulariser`."""
        return self.alpha * nets.log_alpha.value.detach().exp() if self.learn_alpha else self.alpha

    def regulariser(self, ctx: Context, obs: Tensor, action: Tensor, log_prob: Tensor) -> Tensor:
        """What the temperature multiplies: log π, for an entropy bonus."""
        return log_prob

    def act(self, ctx: Context, obs: Tensor) -> tuple[Distribution, Tensor, Tensor]:
        """The policy, a differentiable action and its log-density. The absorbing state has one action only."""
        policy = ctx.nets.policy(obs)
        action, log_prob = policy.rsample(ctx.rng.uniform(*policy.logits.shape[1:]))
        log_prob = ctx.nets.unless_absorbed(obs, self.regulariser(ctx, obs, action, log_prob), 0.0)
        rest = ctx.replay.scaling.actions.rest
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
        """r + γ(1 - d)·V(s'), without gradient."""
        target = batch.reward + self.next_value(ctx, batch).detach()
        limit = per_row(self.target_clip)
        return target.clamp(-limit, limit) if used(limit) else target  # type: ignore[arg-type]

    def critic_loss(self, ctx: Context, batch: Batch) -> Tensor:
        """The squared distance of each head from the TD target."""
        return td_loss(ctx.nets.critic(batch.obs, batch.action), self.td_target(ctx, batch))

    def actor_loss(self, ctx: Context, batch: Batch) -> Tensor:
        """-E[V(s)], plus the anchor, cloning, saturation and temperature terms that are switched on."""
        policy, action, log_prob = self.act(ctx, batch.obs)
        value = self.soft_value(ctx, ctx.nets.critic, batch.obs, action, log_prob)
        loss = -value.mean(-1)
        if used(self.anchor_weight):  # a run that does not clone has nothing to stay near
            distance = squared_error(policy.soft_mode, ctx.nets.clone(batch.obs).soft_mode.detach()).mean(-1)
            trust = ((ctx.updates + 1) / (self.anchor_updates + 1)).clamp(max=1)
            loss = trust * loss / (value.detach().std(-1, correction=0) + 1e-6)
            loss = loss + self.anchor_weight * self.pretrain_policy * distance / self.chunk
        if used(self.bc_weight):
            error = masked_mean(squared_error(policy.soft_mode, batch.action), batch.expert)
            loss = loss + self.bc_weight * error / self.chunk
        if used(self.saturation_weight):  # far out, tanh and softmax have no gradient to come back by
            loss = loss + self.saturation_weight * policy.logits.square().sum(-1).mean(-1)
        if self.learn_alpha:
            branches = ctx.nets.architecture.branches
            entropy = 0.5 * sum(map(log, branches)) if branches else -action.shape[-1]
            loss = loss - ctx.nets.log_alpha.value * (log_prob.detach().mean(-1) + entropy)
        return loss

    # Steps

    def rule(self, rate: PerRun, schedule: Callable[[Tensor], Tensor] | None = None) -> Rule:
        """Adam at `rate`, or its optimistic form if that is switched on."""
        return Rule(rate, "optimistic" if self.optimistic else "adam", schedule=schedule)

    def reward_steps(self) -> list[Step]:
        """Steps that train the reward between updates."""
        return []

    def cycle_steps(self) -> list[Step]:
        """Steps taken at the end of each `reward_cycle`."""
        return []

    def critic_step(self) -> Step:
        """The step that trains the critic. Its name must stay `critic`, since updates are counted by it."""
        return Step("critic", self.critic_loss, {"critic": self.rule(self.critic_rate)})

    def actor_step(self) -> Step:
        """The step that trains the policy, and the temperature if it is learned."""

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
        """The step that moves the target critic and the averaged policy."""
        return Step("targets", self.track_targets, every=self.target_every, on_batch=False)

    def steps(self) -> list[Step]:
        """One update, in order."""
        return [*self.reward_steps(), self.critic_step(), self.actor_step(), self.targets_step()]
