"""Operations spelled another way for the compiler, whose own form of them is slow."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# The single-precision fit of M. Giles, "Approximating the erfinv function": (centre, tail), highest power first.
_ERFINV = (
    (2.81022636e-08, -0.000200214257),
    (3.43273939e-07, 0.000100950558),
    (-3.5233877e-06, 0.00134934322),
    (-4.39150654e-06, -0.00367342844),
    (0.00021858087, 0.00573950773),
    (-0.00125372503, -0.0076224613),
    (-0.00417768164, 0.00943887047),
    (0.246640727, 1.00167406),
    (1.50140941, 2.83297682),
)


def erfinv(x: Tensor) -> Tensor:
    """For |x| < 1. Torch's takes one number at a time, and so does every operation that is fused with it."""
    w = -((1 - x) * (1 + x)).log()
    near, far = w - 2.5, w.sqrt() - 3
    centre: Any = 0.0
    tail: Any = 0.0
    for for_centre, for_tail in _ERFINV:
        centre, tail = centre * near + for_centre, tail * far + for_tail
    return x * torch.where(w < 5, centre, tail)


def baddbmm(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    """The bias then joins the next kernel, instead of being copied out to every row first."""
    return alpha * torch.bmm(left, right) + beta * bias


def layer_norm(
    x: Tensor, shape: list[int], scale: Tensor | None, shift: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    """Two plain sums, where the compiler would take Welford's, with a division for every element."""
    axes = list(range(-len(shape), 0))
    mean = x.mean(axes, keepdim=True)
    inverse = ((x - mean).square().mean(axes, keepdim=True) + eps).rsqrt()
    y = (x - mean) * inverse
    y = y if scale is None else y * scale
    return y if shift is None else y + shift, mean, inverse


FOR_GPU: dict[Any, Callable[..., Any]] = {torch.ops.aten.baddbmm.default: baddbmm}
FOR_CPU: dict[Any, Callable[..., Any]] = {
    **FOR_GPU,
    torch.ops.aten.erfinv.default: erfinv,
    torch.ops.aten.native_layer_norm.default: layer_norm,
}
