"""Counting an update's matrix products, and measuring how fast this machine can multiply at best."""

from time import perf_counter
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from copt.core.programs import fast_maths

_PRODUCTS = (torch.ops.aten.mm, torch.ops.aten.bmm, torch.ops.aten.addmm, torch.ops.aten.baddbmm)


class ProductCounter(TorchDispatchMode):
    """Torch's own counter hooks into modules, which fails on a gradient penalty."""

    flops = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.overloadpacket in _PRODUCTS:
            left, right = args[-2:]
            self.flops += 2 * left.numel() * right.shape[-1]
        return function(*args, **kwargs or {})


def peak_gflops(device: torch.device) -> float:
    """The best rate of large square float32 products (TF32 on a GPU, as in training), with the current threads."""
    size = 8192 if device.type == "cuda" else 2048
    left, right, out = torch.randn(3, size, size, device=device)
    best = float("inf")
    with fast_maths():
        for _ in range(6):
            start = perf_counter()
            torch.mm(left, right, out=out)[0, 0].item()
            best = min(best, perf_counter() - start)
    return 2 * size**3 / best / 1e9
