"""Actors, critics and reward networks. They take scaled observations and actions in [-1, 1]."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from copt.core.distributions import Categorical, Distribution, NoisyMode, SquashedNormal, TruncatedNormal
from copt.core.layers import Dense, Norm, mlp, relu, trunk
from copt.spaces import Spaces

Head = Literal["truncated", "squashed", "noisy", "stationary"]


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """All that is needed to rebuild an actor and its scaling."""

    spaces: Spaces
    width: int
    head: Head
    trunk: int
    layer_norm: bool
    compress: bool
    absorbing: bool

    @property
    def features(self) -> int:
        """Width of a scaled observation. The flag of the absorbing state, if there is one, comes last."""
        return self.spaces.obs_dim + self.absorbing

    @property
    def pair(self) -> int:
        """Width of (s, a) as one vector."""
        return self.features + self.spaces.action_dim

    def actor(self, runs: int) -> "Actor | StationaryActor":
        stationary = self.head == "stationary" and not self.spaces.discrete
        return StationaryActor(runs, self) if stationary else Actor(runs, self)


class Actor(nn.Module):
    std: Tensor

    def __init__(self, runs: int, architecture: Architecture) -> None:
        super().__init__()
        spaces, inputs = architecture.spaces, architecture.features
        self.head = "categorical" if spaces.discrete else architecture.head
        outputs = spaces.action_dim * (2 if self.head in ("truncated", "squashed") else 1)
        self.layers = nn.Sequential(
            *(trunk(runs, inputs, architecture.trunk) if architecture.trunk else []),
            *mlp(runs, architecture.trunk or inputs, architecture.width, outputs, normed=architecture.layer_norm),
        )
        if self.head == "noisy":
            self.register_buffer("std", torch.ones(runs, 1, 1))

    def forward(self, obs: Tensor) -> Distribution:
        out = self.layers(obs)
        if self.head == "categorical":
            return Categorical(out)
        if self.head == "noisy":
            return NoisyMode(out, self.std)
        logits, spread = out.chunk(2, -1)
        log_std = 3.5 * spread.tanh() - 1.5
        return TruncatedNormal(logits, log_std) if self.head == "truncated" else SquashedNormal(logits, log_std)

    def logits(self, obs: Tensor, actions: int) -> Tensor:
        """The pre-squash mode alone, which is all that deterministic acting needs."""
        return self.layers(obs)[..., :actions]


class StationaryActor(nn.Module):
    """CSIL's actor: periodic features make it fall back to a near-uniform policy away from the data."""

    BOTTLENECK = 12

    def __init__(self, runs: int, architecture: Architecture) -> None:
        super().__init__()
        width, actions = architecture.width, architecture.spaces.action_dim
        body = mlp(runs, architecture.features, width, self.BOTTLENECK, activation=nn.ELU)
        self.phase = nn.Sequential(*body, nn.ELU(), Dense(runs, self.BOTTLENECK, width))
        self.mean = Dense(runs, width, actions, last=True)
        self.factor = nn.Parameter(torch.eye(width).repeat(runs, actions, 1, 1))

    def _features(self, obs: Tensor) -> Tensor:
        """A triangle wave, scaled so that the features have about unit length."""
        phase = self.phase(obs)
        return (2 * (phase.remainder(2) - 1).abs() - 1) * (3 / phase.shape[-1]) ** 0.5

    def forward(self, obs: Tensor) -> Distribution:
        features = self._features(obs)
        return self._distribution(self.mean(features), features)

    def mode_and_spread(self, obs: Tensor) -> tuple[Tensor, Distribution]:
        """The mode, and the policy with gradients to its spread alone."""
        features = self._features(obs)
        logits = self.mean(features)
        return logits.tanh(), self._distribution(logits.detach(), features.detach())

    def _distribution(self, logits: Tensor, features: Tensor) -> Distribution:
        variance = (features[:, None] @ self.factor.tril()).square().sum(-1).mT
        return SquashedNormal(logits, (0.75**0.5 * (1e-5 + variance).sqrt().tanh()).log())

    def logits(self, obs: Tensor, actions: int) -> Tensor:
        return self.mean(self._features(obs))


class Critic(nn.Module):
    """Q(s, a) of each head: [runs, heads, B]. A discrete critic has one output for each choice."""

    def __init__(
        self,
        runs: int,
        architecture: Architecture,
        *,
        width: int,
        heads: int,
        normed: int,
        trunk_width: int = 0,
        activation: Callable[[], nn.Module] = relu,
    ) -> None:
        super().__init__()
        self.heads, self.discrete = heads, architecture.spaces.discrete
        features, actions = architecture.features, architecture.spaces.action_dim
        self.trunk = nn.Sequential(*(trunk(runs, features, trunk_width) if trunk_width else []))
        inputs = (trunk_width or features) + (0 if self.discrete else actions)
        outputs = actions if self.discrete else 1
        self.layers = nn.Sequential(*mlp(runs * heads, inputs, width, outputs, normed=normed, activation=activation))

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        x = self.trunk(obs)
        if not self.discrete:
            x = torch.cat((x, action), -1)
        runs, rows, inputs = x.shape
        q = self.layers(x[:, None].expand(-1, self.heads, -1, -1).reshape(-1, rows, inputs))
        if self.discrete:
            return (q.view(runs, self.heads, rows, -1) * action[:, None]).sum(-1)
        return q.view(runs, self.heads, rows)


class Scorer(nn.Module):
    """One number for each row, [runs, B, inputs] -> [runs, B]: a reward, a cost or a logit."""

    def __init__(
        self,
        runs: int,
        inputs: int,
        width: int,
        *,
        norm_inputs: bool = False,
        activation: Callable[[], nn.Module] = relu,
    ) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *([Norm(inputs, runs)] if norm_inputs else []), *mlp(runs, inputs, width, 1, activation=activation)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x).squeeze(-1)


class Constant(nn.Module):
    """One learned number for each run, starting at 0."""

    def __init__(self, runs: int) -> None:
        super().__init__()
        self.value = nn.Parameter(torch.zeros(runs))
