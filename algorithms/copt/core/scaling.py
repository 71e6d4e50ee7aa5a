"""Between an environment's units and the networks'."""

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, pad

from copt.core.networks import Architecture


def compress(z: Tensor) -> Tensor:
    """sign(z)·log(1 + |z|), since a learner strays many deviations from the expert."""
    return z.sign() * z.abs().log1p()


class Scaling(nn.Module):
    """Shared by every run of a stack, and fixed once it is fitted to the demonstrations."""

    mean: Tensor
    spread: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        spaces = architecture.spaces
        self.register_buffer("mean", torch.zeros(spaces.obs_dim))
        self.register_buffer("spread", torch.ones(spaces.obs_dim))
        self.register_buffer("low", torch.tensor(spaces.low, dtype=torch.float32), persistent=False)
        self.register_buffer("high", torch.tensor(spaces.high, dtype=torch.float32), persistent=False)

    def fit(self, obs: Tensor, floor: float) -> None:
        """Standardise by the demonstrations; `floor` keeps constant columns finite."""
        std, mean = torch.std_mean(obs, 0, correction=0)
        self.mean.copy_(mean)
        self.spread.copy_(std + floor)

    def features(self, obs: Tensor) -> Tensor:
        z = (obs - self.mean) / self.spread
        if self.architecture.compress:
            z = compress(z)
        return pad(z, (0, 1)) if self.architecture.absorbing else z

    def to_unit(self, action: Tensor) -> Tensor:
        """Environment actions as the networks take them: in [-1, 1], or one-hot."""
        if self.architecture.spaces.discrete:
            return one_hot(action.long(), self.architecture.spaces.choices).float()
        return (2 * (action - self.low) / (self.high - self.low).clamp(min=1e-30) - 1).clamp(-1, 1)

    def from_unit(self, action: Tensor) -> Tensor:
        if self.architecture.spaces.discrete:
            return action.argmax(-1)
        centre, radius = (self.high + self.low) / 2, (self.high - self.low) / 2
        return torch.minimum(torch.maximum(centre + radius * action, self.low), self.high)
