"""Critics and reward networks. They take encoded observations and actions in [-1, 1]."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from copt.core.architecture import Architecture
from copt.core.layers import Norm, mlp, relu, trunk

__all__ = ["Architecture", "Constant", "Critic", "Scorer"]


class Critic(nn.Module):
    """Q(s, a) of each head: [runs, heads, B].

    A discrete critic has one output for each choice, and adds up those of an action's branches.
    """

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
        self.view = architecture.for_critic
        features, actions = self.view.width, architecture.actions
        self.trunk = nn.Sequential(*(trunk(runs, features, trunk_width) if trunk_width else []))
        inputs = (trunk_width or features) + (0 if self.discrete else actions)
        outputs = actions if self.discrete else 1
        self.layers = nn.Sequential(*mlp(runs * heads, inputs, width, outputs, normed=normed, activation=activation))

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        x = self.trunk(self.view(obs))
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
