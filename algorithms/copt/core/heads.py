"""Policy networks, one for each kind of action distribution. Features go in and a `Distribution` comes out."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

import torch
from torch import Tensor, nn

from copt.core.distributions import Categorical, Distribution, NoisyMode, SquashedNormal, TruncatedNormal
from copt.core.layers import Dense, mlp, trunk
from copt.core.settings import Period, Range, Settings

if TYPE_CHECKING:
    from copt.core.architecture import Architecture

HeadName = Literal["truncated", "squashed", "noisy", "stationary"]


@dataclass(frozen=True, kw_only=True)
class HeadSettings(Settings):
    """What the policy predicts, and the network that predicts it."""

    policy_head: HeadName = "truncated"
    """The distribution of continuous actions: a normal `truncated` to the bounds, `squashed` by tanh, `noisy` as in
    DrQ-v2, or `stationary` as in CSIL. Discrete actions are always categorical."""
    policy_width: Annotated[int, Range(0, 1 << 16)] = 0
    """The width of the policy's hidden layers; 0 means `width`."""
    policy_depth: Annotated[int, Range(1, 8)] = 2
    """How many hidden layers the policy has."""
    policy_trunk: Annotated[int, Range(0, 1 << 16)] = 0
    """The width of a normalised tanh bottleneck before the policy; 0 means none."""
    action_noise: Annotated[float, Range(1e-6, 10)] = 1.0
    """The standard deviation of the `noisy` head, on actions scaled to [-1, 1]."""
    policy_modes: Annotated[int, Range(1, 16)] = 1
    """With the `noisy` head, how many alternative actions the policy proposes. It takes the one that it finds most
    likely, and so need not average recordings that go different ways."""
    chunk: Period = 1
    """How many actions the policy predicts at once. All are played before it predicts again."""
    relative_actions: bool = False
    """Predict each action as an offset from the observation column that it tracks in the demonstrations."""


class Head(nn.Module):
    """A policy network for each run: features [runs, B, features] to a distribution over [runs, B, actions]."""

    def logits(self, obs: Tensor) -> Tensor:
        """The mode before tanh or argmax, which is all that deterministic acting needs."""
        raise NotImplementedError


class MlpHead(Head):
    """Hidden layers, and then `outputs` numbers for each action column, of which the first are the logits."""

    outputs = 1

    def __init__(self, runs: int, architecture: "Architecture", outputs: int = 0) -> None:
        super().__init__()
        self.actions, self.view = architecture.actions, architecture.for_policy
        inputs, bottleneck = self.view.width, architecture.trunk
        outputs = outputs or self.outputs * self.actions
        self.layers = nn.Sequential(
            *(trunk(runs, inputs, bottleneck) if bottleneck else []),
            *mlp(
                runs,
                bottleneck or inputs,
                architecture.width,
                outputs,
                normed=architecture.layer_norm,
                depth=architecture.depth,
            ),
        )

    def logits(self, obs: Tensor) -> Tensor:
        return self.layers(self.view(obs))[..., : self.actions]


class TruncatedHead(MlpHead):
    """A normal with a learned spread, truncated to the bounds."""

    outputs = 2
    distribution: type[TruncatedNormal | SquashedNormal] = TruncatedNormal

    def forward(self, obs: Tensor) -> Distribution:
        logits, spread = self.layers(self.view(obs)).chunk(2, -1)
        return self.distribution(logits, 3.5 * spread.tanh() - 1.5)


class SquashedHead(TruncatedHead):
    """The tanh of a normal with a learned spread."""

    distribution = SquashedNormal


class NoisyHead(MlpHead):
    """A deterministic policy with noise of a size that the method sets in `std`."""

    std: Tensor

    def __init__(self, runs: int, architecture: "Architecture", outputs: int = 0) -> None:
        super().__init__(runs, architecture, outputs)
        self.register_buffer("std", torch.ones(runs, 1, 1))

    def forward(self, obs: Tensor) -> Distribution:
        return NoisyMode(self.logits(obs), self.std)


class MixtureHead(NoisyHead):
    """A `NoisyHead` that proposes several actions with a score for each, and takes the one that scores highest."""

    def __init__(self, runs: int, architecture: "Architecture") -> None:
        super().__init__(runs, architecture, architecture.modes * (1 + architecture.actions))
        self.modes = architecture.modes

    def proposals(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The scores [runs, B, modes], and the logits [runs, B, modes, actions]."""
        out = self.layers(self.view(obs)).unflatten(-1, (self.modes, 1 + self.actions))
        return out[..., 0], out[..., 1:]

    def logits(self, obs: Tensor) -> Tensor:
        scores, logits = self.proposals(obs)
        best = scores.argmax(-1, keepdim=True) == torch.arange(self.modes, device=obs.device)
        return (logits * best[..., None]).sum(-2)


class CategoricalHead(MlpHead):
    """An independent choice for each branch of the action."""

    def __init__(self, runs: int, architecture: "Architecture") -> None:
        super().__init__(runs, architecture)
        self.branches = architecture.branches

    def forward(self, obs: Tensor) -> Distribution:
        return Categorical(self.layers(self.view(obs)), self.branches)


class StationaryHead(Head):
    """CSIL's actor: periodic features make it fall back to a near-uniform policy away from the data."""

    BOTTLENECK = 12

    def __init__(self, runs: int, architecture: "Architecture") -> None:
        super().__init__()
        width, actions, self.view = architecture.width, architecture.actions, architecture.for_policy
        body = mlp(runs, self.view.width, width, self.BOTTLENECK, depth=architecture.depth, activation=nn.ELU)
        self.phase = nn.Sequential(*body, nn.ELU(), Dense(runs, self.BOTTLENECK, width))
        self.mean = Dense(runs, width, actions, last=True)
        self.factor = nn.Parameter(torch.eye(width).repeat(runs, actions, 1, 1))

    def _features(self, obs: Tensor) -> Tensor:
        """A triangle wave, scaled so that the features have about unit length."""
        phase = self.phase(self.view(obs))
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

    def logits(self, obs: Tensor) -> Tensor:
        return self.mean(self._features(obs))


HEADS: dict[HeadName, type[Head]] = {
    "truncated": TruncatedHead,
    "squashed": SquashedHead,
    "noisy": NoisyHead,
    "stationary": StationaryHead,
}


def head_for(architecture: "Architecture") -> type[Head]:
    """The class of the architecture's policy network."""
    if architecture.spaces.discrete:
        return CategoricalHead
    return MixtureHead if architecture.modes > 1 else HEADS[architecture.head]
