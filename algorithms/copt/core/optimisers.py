"""Optimisers for a stack: each run may have its own rate, and no step reads a value back from the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import log, pi
from typing import Literal

import torch
from torch import Tensor, nn

from copt.core.losses import PerRun

BETAS = (0.9, 0.999)
EPSILON = 1e-8
FUSED_ADAM = getattr(torch, "_fused_adamw_", None)
"""Private to torch. Without it the plain form is taken, which is slower."""


@dataclass(frozen=True)
class Rule:
    """The update rule by which a step moves one network: an optimiser and its rate."""

    rate: PerRun
    """The learning rate."""
    kind: Literal["adam", "optimistic", "sgd", "sign"] = "adam"
    """`optimistic` is optimistic Adam; `sign` is its very first step, 2·rate·sign(gradient), every time."""
    weight_decay: PerRun = 0.0
    """As in AdamW."""
    schedule: Callable[[Tensor], Tensor] | None = None
    """The factor on the rate, given how many steps this optimiser has taken, this one included."""


def cosine(count: Tensor, length: PerRun) -> Tensor:
    """A schedule that falls from 1 at the first step towards 0 after `length` of them."""
    return (1 + (pi * (count - 1) / length).cos()) / 2


def by_run(value: PerRun, like: Tensor) -> PerRun:
    """Shape a hyperparameter to combine with a weight, whose leading axis holds each run's copies in turn."""
    if not isinstance(value, Tensor) or value.ndim == 0:
        return value
    copies = len(like) // len(value)
    return value[:, None].expand(-1, copies).reshape(-1, *[1] * (like.ndim - 1))


class Optimiser(nn.Module):
    """The state that one kind of `Rule` keeps for some weights."""

    count: Tensor

    def __init__(self, kind: str, weights: Sequence[Tensor]) -> None:
        super().__init__()
        self.kind, self.weights = kind, list(weights)
        self.register_buffer("count", torch.zeros((), device=weights[0].device))
        self.mean, self.square, self.previous = (
            self._slots(name, kind in kinds)
            for name, kinds in (
                ("mean", ("adam", "optimistic")),
                ("square", ("adam", "optimistic")),
                ("previous", ("optimistic",)),
            )
        )

    def _slots(self, name: str, needed: bool) -> list[Tensor]:
        slots = [torch.zeros_like(weight) for weight in self.weights] if needed else []
        for index, slot in enumerate(slots):
            self.register_buffer(f"{name}{index}", slot)
        return slots

    @torch.no_grad()
    def step(self, rule: Rule, gradients: Sequence[Tensor], *, fuse: bool) -> None:
        """`fuse` allows torch's one-pass Adam, which takes a single rate and which a compiler cannot see into."""
        self.count += 1
        rate = rule.rate * rule.schedule(self.count) if rule.schedule else rule.rate
        shared = not isinstance(rate, Tensor) or rate.numel() == 1
        if fuse and FUSED_ADAM and shared and rule.kind == "adam" and not isinstance(rule.weight_decay, Tensor):
            FUSED_ADAM(
                self.weights,
                [gradient.contiguous() for gradient in gradients],
                self.mean,
                self.square,
                [],
                [self.count] * len(self.weights),
                lr=rate,
                beta1=BETAS[0],
                beta2=BETAS[1],
                weight_decay=rule.weight_decay,
                eps=EPSILON,
                amsgrad=False,
                maximize=False,
            )
            return
        for weight, direction in zip(self.weights, self._directions(list(gradients)), strict=True):
            if isinstance(rule.weight_decay, Tensor) or rule.weight_decay:
                direction = direction + by_run(rule.weight_decay, weight) * weight
            weight -= by_run(rate, weight) * direction

    def _directions(self, gradients: list[Tensor]) -> Sequence[Tensor]:
        if self.kind == "sgd":
            return gradients
        if self.kind == "sign":
            return [2 * gradient.sign() for gradient in gradients]
        # The compiler works an exp out once, but a power again for every weight.
        first, second = (1 - (self.count * log(beta)).exp() for beta in BETAS)
        optimistic = self.kind == "optimistic"
        directions = []
        for index, (gradient, mean, square) in enumerate(zip(gradients, self.mean, self.square, strict=True)):
            mean.lerp_(gradient, 1 - BETAS[0])
            square.lerp_(gradient * gradient, 1 - BETAS[1])
            if optimistic:
                now = mean / (square.sqrt() + EPSILON)
                directions.append((2 * now - self.previous[index]) * (second.sqrt() / first))
                self.previous[index].copy_(now)
            else:
                directions.append(mean * (second.sqrt() / first) / (square.sqrt() + EPSILON * second.sqrt()))
        return directions


@torch.no_grad()
def track(target: nn.Module, source: nn.Module, rate: PerRun) -> None:
    """target ← (1 - rate)·target + rate·source. A rate of 1 copies and 0 keeps."""
    for slow, fast in zip(target.parameters(), source.parameters(), strict=True):
        slow.lerp_(fast, by_run(rate, slow))
