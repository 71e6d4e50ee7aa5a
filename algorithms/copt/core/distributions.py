"""Action distributions. Actions are [..., m] in [-1, 1], or one-hot; densities are [...].

Each turns uniforms into actions, so gradients pass through a sample and the caller owns the randomness.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from math import log, pi

import torch
from torch import Tensor
from torch.nn.functional import softplus

from copt.core.draws import standard_normal

LOG_SQRT_2PI = 0.5 * log(2 * pi)
EDGE = 1 - 1e-6


class Distribution(ABC):
    """A policy at a batch of observations. `logits` is its mode before tanh or argmax."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits

    @cached_property
    def mode(self) -> Tensor:
        """The action that evaluation takes."""
        return self.logits.tanh()

    @property
    def soft_mode(self) -> Tensor:
        """The mode, or a differentiable stand-in for it."""
        return self.mode

    @abstractmethod
    def log_prob(self, action: Tensor) -> Tensor:
        """log π of each row's action."""

    @abstractmethod
    def rsample(self, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """(a, l) such that Q(s, a) and l are differentiable estimates of E[Q] and E[log π]."""

    def sample(self, uniform: Tensor) -> Tensor:
        """An action to explore with."""
        return self.rsample(uniform)[0]


class TruncatedNormal(Distribution):
    """N(tanh(logits), σ²) restricted to [-1, 1]. The mean lies inside, so the mass never underflows."""

    def __init__(self, logits: Tensor, log_std: Tensor) -> None:
        super().__init__(logits)
        self.log_std = log_std
        self._scale = log_std.exp() * 2**0.5
        self._low = torch.erf((-1 - self.mode) / self._scale)
        self._high = torch.erf((1 - self.mode) / self._scale)

    def _log_density(self, z: Tensor) -> Tensor:
        """At z = (a - μ) / (σ√2). The mass is (high - low) / 2."""
        return (log(2) - LOG_SQRT_2PI) * z.shape[-1] - (z * z + self.log_std + (self._high - self._low).log()).sum(-1)

    def _invert(self, uniform: Tensor) -> tuple[Tensor, Tensor]:
        z = torch.erfinv(torch.lerp(self._low, self._high, uniform).clamp(-EDGE, EDGE))
        return torch.addcmul(self.mode, self._scale, z).clamp(-1, 1), z

    def log_prob(self, action: Tensor) -> Tensor:
        return self._log_density((action - self.mode) / self._scale)

    def rsample(self, uniform: Tensor) -> tuple[Tensor, Tensor]:
        action, z = self._invert(uniform)
        return action, self._log_density(z)

    def sample(self, uniform: Tensor) -> Tensor:
        return self._invert(uniform)[0]


class SquashedNormal(Distribution):
    """tanh of N(logits, σ²), as in SAC."""

    def __init__(self, logits: Tensor, log_std: Tensor) -> None:
        super().__init__(logits)
        self.log_std = log_std

    def _log_density(self, noise: Tensor, z: Tensor) -> Tensor:
        log_slope = 2 * (log(2) - z - softplus(-2 * z))
        return -(0.5 * noise * noise + self.log_std + LOG_SQRT_2PI + log_slope).sum(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        z = action.clamp(-EDGE, EDGE).atanh()  # saturated experts sit where atanh is infinite
        return self._log_density((z - self.logits) / self.log_std.exp(), z)

    def rsample(self, uniform: Tensor) -> tuple[Tensor, Tensor]:
        noise = standard_normal(uniform)
        z = torch.addcmul(self.logits, self.log_std.exp(), noise)
        return z.tanh(), self._log_density(noise, z)


class NoisyMode(Distribution):
    """A deterministic policy plus scheduled noise, as in DrQ-v2. It has no entropy term."""

    NOISE_CLIP = 0.3

    def __init__(self, logits: Tensor, std: Tensor) -> None:
        super().__init__(logits)
        self.std = std

    def log_prob(self, action: Tensor) -> Tensor:
        return -(0.5 * ((action - self.mode) / self.std).square() + self.std.log() + LOG_SQRT_2PI).sum(-1)

    def rsample(self, uniform: Tensor) -> tuple[Tensor, Tensor]:
        action = self.mode + (self.std * standard_normal(uniform)).clamp(-self.NOISE_CLIP, self.NOISE_CLIP)
        straight_through = action + (action.clamp(-1, 1) - action).detach()
        return straight_through, torch.zeros_like(action[..., 0])

    def sample(self, uniform: Tensor) -> Tensor:
        return (self.mode + self.std * standard_normal(uniform)).clamp(-1, 1)


class Categorical(Distribution):
    """One choice in each of `branches`, independently; by default there is one branch.

    Critics are linear in the one-hot action, so expectations are exact and need no sample.
    """

    def __init__(self, logits: Tensor, branches: Sequence[int] = ()) -> None:
        super().__init__(logits)
        self.branches = list(branches or logits.shape[-1:])

    def _each(self, function: Callable[..., Tensor], *vectors: Tensor) -> Tensor:
        """`function` of each branch's columns, laid side by side again."""
        if len(self.branches) == 1:
            return function(*vectors)
        return torch.cat(list(map(function, *(vector.split(self.branches, -1) for vector in vectors))), -1)

    @cached_property
    def log_probs(self) -> Tensor:
        """log π of every choice."""
        return self._each(lambda logits: logits.log_softmax(-1), self.logits)

    @cached_property
    def mode(self) -> Tensor:
        return self._each(lambda logits: _one_hot(logits.argmax(-1, keepdim=True), logits), self.logits)

    @property
    def soft_mode(self) -> Tensor:
        return self.log_probs.exp()

    def log_prob(self, action: Tensor) -> Tensor:
        return (action * self.log_probs).sum(-1)

    def rsample(self, uniform: Tensor) -> tuple[Tensor, Tensor]:
        probs = self.soft_mode
        return probs, self.log_prob(probs)

    def sample(self, uniform: Tensor) -> Tensor:
        def choose(probs: Tensor, uniform: Tensor) -> Tensor:
            return _one_hot((probs.cumsum(-1)[..., :-1] <= uniform[..., :1]).sum(-1, keepdim=True), probs)

        return self._each(choose, self.soft_mode, uniform)


def _one_hot(index: Tensor, like: Tensor) -> Tensor:
    return (index == torch.arange(like.shape[-1], device=index.device)).to(like.dtype)
