"""The hyperparameters that every method has, and how several runs' values become one stack's."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple, Self, get_type_hints

import torch
from torch import Tensor

from copt.core.losses import PerRun
from copt.core.networks import Head


class Range(NamedTuple):
    """The values that a field may take, and whether the runs of a stack may differ in it."""

    low: float
    high: float
    stacks: bool = False
    gates: bool = False
    """Zero switches a term off altogether, so runs stack only if they agree on whether it is zero."""


Scalar = Annotated[float, Range(0, 1e9, stacks=True)]
Share = Annotated[float, Range(0, 1, stacks=True)]
Weight = Annotated[float, Range(0, 1e9, stacks=True, gates=True)]
Count = Annotated[int, Range(0, 1e9)]
Size = Annotated[int, Range(1, 1 << 16)]
Period = Annotated[int, Range(1, 100)]


def used(value: PerRun) -> bool:
    """Whether a term with this weight has to be computed."""
    return isinstance(value, Tensor) or value != 0


@dataclass(frozen=True, kw_only=True)
class Settings:
    """In a stack, a `Scalar`, `Share` or `Weight` field is a tensor [runs] if the runs differ in it."""

    name: str = ""
    size: Literal["full", "small"] = "full"

    # Networks
    width: Size = 256
    policy_width: Annotated[int, Range(0, 1 << 16)] = 0
    policy_head: Head = "truncated"
    policy_trunk: Annotated[int, Range(0, 1 << 16)] = 0
    layer_norm: bool = True
    orthogonal: bool = False
    scale_inputs: bool = True
    scale_floor: Annotated[float, Range(1e-9, 1e9)] = 0.05
    absorbing: bool = True

    # Behavioural cloning before any interaction
    pretrain_policy: Share = 0.0
    pretrain_steps: Count = 3000
    pretrain_rate: Scalar = 1e-3
    pretrain_batch: Size = 256

    # Critic
    critics: Annotated[int, Range(1, 16)] = 2
    pessimism: Share = 0.25
    batch_size: Size = 256
    reward_batch: Annotated[int, Range(0, 1 << 16)] = 0
    expert_share: Share = 0.5
    early_bias: Annotated[float, Range(0, 10, stacks=True, gates=True)] = 1.0
    n_step: Period = 4
    gamma: Annotated[float, Range(0, 0.99999, stacks=True)] = 0.99
    critic_rate: Scalar = 2e-3
    tau: Annotated[float, Range(0, 1, stacks=True, gates=True)] = 0.05
    target_every: Period = 2
    target_clip: Weight = 0.0

    # Actor
    actor_rate: Scalar = 2e-3
    actor_every: Period = 2
    actor_delay: Scalar = 0.0
    alpha: Scalar = 0.01
    learn_alpha: bool = False
    bc_weight: Weight = 0.0
    saturation_weight: Weight = 0.001
    average_rate: Annotated[float, Range(0, 1, stacks=True, gates=True)] = 0.002
    optimistic: bool = False

    # Interaction
    updates_per_step: Annotated[float, Range(1e-4, 1e3)] = 2.0
    learning_starts: Count = 0
    random_steps: Count = 0
    round_steps: Size = 50
    replay_size: Annotated[int, Range(1, 1 << 24)] = 500_000
    cut_share: Share = 0.75
    cut_steps: Annotated[int, Range(1, 1e9, stacks=True)] = 250
    expert_resets: Share = 0.0

    @classmethod
    @cache
    def ranges(cls) -> dict[str, Range]:
        hints = get_type_hints(cls, include_extras=True)
        notes = {field.name: getattr(hints[field.name], "__metadata__", ()) for field in fields(cls)}
        return {name: note for name, found in notes.items() for note in found if isinstance(note, Range)}

    def settings(self) -> dict[str, Any]:
        """Every hyperparameter, as JSON values."""
        return {key: value for key, value in asdict(self).items() if key != "name"}

    def stack_key(self) -> tuple[Any, ...]:
        """Equal for methods that can be trained as one model."""
        key = self.settings()
        for name, allowed in self.ranges().items():
            if allowed.stacks:
                key[name] = allowed.gates and used(key[name])
        return type(self), tuple(key.items())

    def stack(self, runs: Sequence["Settings"], device: torch.device) -> Self:
        columns = {name: [getattr(run, name) for run in runs] for name in self.ranges()}
        differing: dict[str, Any] = {
            name: torch.tensor(values, dtype=torch.float32, device=device)
            for name, values in columns.items()
            if len(set(values)) > 1
        }
        return replace(self, **differing)
