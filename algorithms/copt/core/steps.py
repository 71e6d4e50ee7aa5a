"""The vocabulary in which a method declares its updates."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from copt.core.batch import Batch
from copt.core.draws import Draws
from copt.core.losses import PerRun, per_row
from copt.core.networks import Architecture
from copt.core.optimisers import Rule
from copt.core.replay import REPLAY, Replay
from copt.core.settings import used


class Networks(nn.Module):
    """A method's networks, as attributes."""

    def __init__(self, architecture: Architecture, networks: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.architecture = architecture
        self.compared = architecture.compared
        self.discrete = architecture.spaces.discrete
        for name, network in networks.items():
            self.add_module(name, network)

    def unless_absorbed(self, obs: Tensor, values: Tensor, otherwise: Tensor | float) -> Tensor:
        """`values` [runs, B, ...], but `otherwise` on rows whose `obs` is the absorbing state."""
        if not self.architecture.absorbing:
            return values
        return torch.where(obs[..., -1:] > 0 if values.ndim == 3 else obs[..., -1] > 0, otherwise, values)

    def pair(self, batch: Batch) -> Tensor:
        """`batch.pair` for a reward to read: parts that the recordings lack give way to zeros."""
        zeros = batch.obs.new_zeros(*batch.obs.shape[:-1], self.architecture.features - self.compared.width)
        return torch.cat((self.compared(batch.obs), zeros, batch.action), -1) if zeros.numel() else batch.pair

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name)


@dataclass(frozen=True)
class Context:
    """What a loss may read."""

    nets: Networks
    """The networks that the method's `networks` returned, as attributes."""
    replay: Replay
    """The stored steps, the expert's and the learner's."""
    rng: Draws
    """The only source of random numbers that a loss may use."""
    updates: Tensor
    """Critic steps before this block, as a number on the device."""

    def contrast(self, rows: int, ring: int = REPLAY, newest: int = 0) -> Batch:
        """`rows` fresh expert rows followed by as many of the learner's; `chunk(2, 1)` parts them again."""
        expert = self.replay.expert_index(self.rng.uniform(rows))
        return self.replay[torch.cat((expert, self.replay.policy_index(self.rng.uniform(rows), ring, newest)), 1)]

    def blurred(self, x: Tensor, std: PerRun) -> Tensor:
        """`x` [runs, B, width] plus normal noise."""
        return x + per_row(per_row(std)) * self.rng.normal(*x.shape[1:]) if used(std) else x


@dataclass(frozen=True)
class Step:
    """One gradient step on `function`'s loss [runs]; or, if it moves nothing, an action such as a target update."""

    name: str
    """Its loss is logged as `loss/NAME`."""
    function: Callable[..., Tensor | None]
    """Takes the context, and the update's batch if `on_batch`."""
    moves: Mapping[str, Rule] = field(default_factory=dict)
    """The rule for each network that it trains, by name."""
    every: int = 1
    """Its period, in updates."""
    repeats: int = 1
    """How often it is taken in a row."""
    on_batch: bool = True
    """False for a step that draws its own rows."""
    beside: bool = False
    """It shares no network with the other steps, so it runs once a block is labelled, on a GPU in parallel."""


@dataclass(frozen=True)
class Phase:
    """A part of pretraining: `count` updates made of `steps`, and then a hook that may copy weights about."""

    steps: Sequence[Step]
    count: int
    then: Callable[[Networks], None] = lambda nets: None


@dataclass(frozen=True)
class Refit:
    """A step that is taken in bursts between updates, and a hook that then writes what it has learned to the replay.

    Its rate falls to 0 within each burst, so that no noise is left in what is written.
    """

    step: Step
    per_env_step: float
    first: int
    """The fewest steps in the first burst."""
    growth: float
    """The gap to the next burst is at most this share of the environment steps so far."""
    then: Callable[[Networks, Replay], None] = lambda nets, replay: None
