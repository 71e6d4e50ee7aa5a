"""Layers for a stack of runs: inputs are [runs, B, features], and each run has its own weights."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from copt.core.draws import derive_seed


class Dense(nn.Module):
    """`copies` independent affine maps. A run with twin critics holds two neighbouring copies."""

    def __init__(self, copies: int, inputs: int, outputs: int, *, last: bool = False) -> None:
        super().__init__()
        self.last = last
        self.weight = nn.Parameter(torch.zeros(copies, inputs, outputs))
        self.bias = nn.Parameter(torch.zeros(copies, 1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if weight.shape[-1] == 1:  # matrix libraries are several times slower on a single column
            return (x * weight.mT).sum(-1, keepdim=True) + self.bias
        return torch.baddbmm(self.bias, x, weight)


class Conv(Dense):
    """`copies` independent convolutions, each on its own share of the channels of [B, copies·inputs, H, W]."""

    def __init__(self, copies: int, inputs: int, outputs: int, size: int, stride: int) -> None:
        super().__init__(copies, size * size * inputs, outputs)
        self.size, self.stride = size, stride

    def forward(self, x: Tensor) -> Tensor:
        kernels = self.weight.mT.flatten(0, 1).unflatten(1, (self.size, self.size, -1)).permute(0, 3, 1, 2)
        padding = (self.size - self.stride + 1) // 2
        return torch.conv2d(x, kernels, self.bias.flatten(), self.stride, padding, groups=len(self.weight))


class Standardiser(nn.Module):
    """Standardises columns by running statistics, which `fit` updates. They are weights, so they travel as such."""

    RATE = 0.02

    def __init__(self, runs: int, width: int, floor: float = 1e-4) -> None:
        super().__init__()
        self.floor = floor
        self.mean = nn.Parameter(torch.zeros(runs, 1, width))
        self.variance = nn.Parameter(torch.ones(runs, 1, width))

    def fit(self, x: Tensor) -> Tensor:
        """`x` [runs, B, width] by its own statistics, through which gradients pass."""
        mean = x.mean(1, keepdim=True)
        variance = (x - mean).square().mean(1, keepdim=True)
        with torch.no_grad():
            self.mean.lerp_(mean, self.RATE)
            self.variance.lerp_(variance, self.RATE)
        return (x - mean) * (variance + self.floor**2).rsqrt()

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) * (self.variance + self.floor**2).rsqrt()

    def inverse(self, z: Tensor) -> Tensor:
        """Standardised columns in their own units again."""
        return self.mean + z * (self.variance + self.floor**2).sqrt()


class Norm(nn.Module):
    """Layer normalisation; with `copies`, followed by a learned scale and shift for each copy."""

    one: Tensor
    zero: Tensor

    def __init__(self, width: int, copies: int = 0) -> None:
        super().__init__()
        self.affine = copies > 0
        # Torch's CPU kernel is vectorised only when it is given a scale and a shift.
        self.register_buffer("one", torch.ones(width), persistent=False)
        self.register_buffer("zero", torch.zeros(width), persistent=False)
        if self.affine:
            self.scale = nn.Parameter(torch.ones(copies, 1, width))
            self.shift = nn.Parameter(torch.zeros(copies, 1, width))

    def forward(self, x: Tensor) -> Tensor:
        x = torch.layer_norm(x, x.shape[-1:], self.one, self.zero)
        return torch.addcmul(self.shift, x, self.scale) if self.affine else x


def trunk(copies: int, inputs: int, width: int) -> list[nn.Module]:
    """DrQ-v2's bottleneck."""
    return [Dense(copies, inputs, width), Norm(width, copies), nn.Tanh()]


def relu() -> nn.Module:
    """The default activation."""
    return nn.ReLU(inplace=True)


def mlp(
    copies: int,
    inputs: int,
    width: int,
    outputs: int,
    *,
    normed: int = 0,
    depth: int = 2,
    activation: Callable[[], nn.Module] = relu,
) -> list[nn.Module]:
    """`depth` hidden layers, of which the first `normed` are normalised."""
    layers: list[nn.Module] = []
    for level, size in enumerate([inputs] + [width] * (depth - 1)):
        layers += [Dense(copies, size, width), *([Norm(width)] if level < normed else []), activation()]
    return [*layers, Dense(copies, width, outputs, last=True)]


@torch.no_grad()
def initialise(network: nn.Module, name: str, seeds: Sequence[int], *, orthogonal: bool) -> None:
    """Draw each run's weights from its seed alone: orthogonal, or uniform with small last layers."""
    layers = [layer for layer in network.modules() if isinstance(layer, Dense)]
    for run, seed in enumerate(seeds):
        generator = torch.Generator().manual_seed(derive_seed(seed, "weights", name))
        for layer in layers:
            bound = (3 / layer.weight.shape[1]) ** 0.5 * (0.1 if layer.last else 1)
            for weight in layer.weight.unflatten(0, (len(seeds), -1))[run]:
                fresh = torch.empty(weight.shape)
                if orthogonal:
                    weight.copy_(nn.init.orthogonal_(fresh, generator=generator))
                else:
                    weight.copy_(fresh.uniform_(-bound, bound, generator=generator))
