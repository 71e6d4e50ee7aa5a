"""The hyperparameters of cloning, soft actor-critic and interaction. The encoder and the head declare their own."""

from dataclasses import dataclass
from typing import Annotated

from copt.core.settings import Count, Period, Range, Scalar, Settings, Share, Size, Weight


@dataclass(frozen=True, kw_only=True)
class NetworkSettings(Settings):
    """What a method's networks have in common."""

    width: Size = 256
    """The width of each network's two hidden layers."""
    layer_norm: bool = True
    """Use layer normalisation in actors and critics."""
    orthogonal: bool = False
    """Start from orthogonal weights, not uniform ones."""


@dataclass(frozen=True, kw_only=True)
class CloningSettings(Settings):
    """Behavioural cloning before any interaction."""

    pretrain_policy: Share = 0.0
    """1 starts the policy from behavioural cloning, and 0 from random weights."""
    pretrain_steps: Count = 3000
    """Gradient steps of cloning."""
    pretrain_rate: Scalar = 4e-3
    """Adam's rate in cloning."""
    pretrain_batch: Size = 256
    """Rows in each step of cloning."""
    pretrain_decay: bool = True
    """Lower the rate of cloning to 0 along a cosine."""
    pretrain_weight_decay: Weight = 0.0
    """Weight decay in cloning, as in AdamW."""
    pretrain_likelihood: Scalar = 1e-3
    """The weight in cloning of the likelihood beside the error. A little is enough to fit the policy's spread, and more
    lets a wide spread excuse a poor mean."""
    pretrain_early_bias: Annotated[float, Range(0, 10, stacks=True, gates=True)] = 1.0
    """Rows for cloning lie u^(1 + bias) of the way through their episode, for uniform u."""
    pretrain_absolute: bool = False
    """Clone by absolute, not squared, error. Where recordings differ, it follows most of them instead of their mean."""
    pretrain_noise: Weight = 0.0
    """The standard deviation of noise added to the scaled observations in cloning, which helps with few episodes."""


@dataclass(frozen=True, kw_only=True)
class CriticSettings(Settings):
    """The critic, and the batches that it learns from."""

    critics: Annotated[int, Range(1, 16)] = 2
    """How many critics are trained side by side."""
    pessimism: Share = 0.25
    """The value lies this far from the critics' mean towards their minimum."""
    batch_size: Size = 256
    """Rows in each step of the critic and the actor."""
    reward_batch: Annotated[int, Range(0, 1 << 16)] = 0
    """Rows from each side in a step of the reward; 0 means `batch_size`."""
    expert_share: Share = 0.5
    """The share of each critic batch that comes from the demonstrations."""
    early_bias: Annotated[float, Range(0, 10, stacks=True, gates=True)] = 1.0
    """Those expert rows lie u^(1 + bias) of the way through their episode, for uniform u."""
    n_step: Period = 4
    """Environment steps in a return, or `chunk` if that is more."""
    gamma: Annotated[float, Range(0, 0.99999, stacks=True)] = 0.99
    """The discount for each environment step."""
    critic_rate: Scalar = 2e-3
    """Adam's rate for the critic."""
    tau: Annotated[float, Range(0, 1, stacks=True, gates=True)] = 0.05
    """How far the target critic moves towards the critic in each update; 0 means no target."""
    target_every: Period = 2
    """Updates between two moves of the target critic and the averaged policy."""
    target_clip: Weight = 0.0
    """A limit on the size of the critic's targets; 0 means none."""
    hold_ends: bool = False
    """The step at which a demonstration stops, or an episode terminates, pays its reward for ever."""
    task_weight: Weight = 0.0
    """The weight of the environment's own signal beside the learned reward: its success, or else its reward."""


@dataclass(frozen=True, kw_only=True)
class ActorSettings(Settings):
    """How the policy learns from the critic."""

    actor_rate: Scalar = 2e-3
    """Adam's rate for the policy."""
    actor_every: Period = 2
    """Updates between two steps of the policy."""
    actor_delay: Scalar = 0.0
    """Updates before the policy first moves."""
    alpha: Scalar = 0.01
    """The entropy temperature, or where it starts if it is learned."""
    learn_alpha: bool = False
    """Learn the temperature, towards a fixed entropy."""
    bc_weight: Weight = 0.0
    """The weight in the policy's loss of its squared error on expert rows."""
    anchor_weight: Weight = 0.0
    """The weight in the policy's loss of its squared distance from the clone, on every row. With it, values are
    divided by their spread in the batch, so that the weights mean the same under any reward."""
    anchor_updates: Scalar = 0.0
    """Under that anchor, the weight of the values rises from 0 over so many updates, while the critic is untrained."""
    saturation_weight: Weight = 0.001
    """The weight in the policy's loss of its squared outputs before tanh or softmax."""
    average_rate: Annotated[float, Range(0, 1, stacks=True, gates=True)] = 0.002
    """The policy that is evaluated and saved is a running average of the actor at this rate; 0 means the actor."""
    optimistic: bool = False
    """Train the critic and the policy with optimistic Adam."""


@dataclass(frozen=True, kw_only=True)
class InteractionSettings(Settings):
    """How environment steps are taken, kept and followed by updates."""

    updates_per_step: Annotated[float, Range(1e-4, 1e3)] = 2.0
    """Critic updates for each environment step."""
    learning_starts: Count = 0
    """Environment steps before the first update."""
    random_steps: Count = 0
    """Environment steps of uniformly random actions at the start."""
    round_steps: Size = 50
    """Environment steps that are taken with one set of weights."""
    replay_size: Annotated[int, Range(1, 1 << 24)] = 500_000
    """Transitions kept for each run."""
    cut_share: Share = 0.75
    """The share of training episodes that are cut short at `cut_steps`, as by a time limit."""
    cut_steps: Annotated[int, Range(1, 1e9, stacks=True)] = 250
    """The length at which those episodes are cut."""
    expert_resets: Share = 0.0
    """The chance that a training episode starts at a state of the demonstrations."""
