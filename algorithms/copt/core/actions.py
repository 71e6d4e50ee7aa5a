"""Between chunks of actions in an environment's units and the vectors that the networks take."""

import numpy as np
import torch
from torch import Tensor, nn

from copt.core.architecture import Architecture
from copt.core.batch import Rows
from copt.spaces import Spaces

TRACKING_ERROR = 0.5
"""An action tracks a column if its root mean square distance from it is under this share of its own deviation."""


def tracked_columns(demos: Rows, spaces: Spaces) -> tuple[int, ...]:
    """For each action column, the column that the policy reads and that it stays nearest to, or -1 for none."""
    obs, action = demos.obs, demos.action
    errors = np.array([np.sqrt(np.square(obs - column[:, None]).mean(0, np.float64)) for column in action.T])
    for name in set(spaces.hidden) & set(spaces.columns):
        errors[:, spaces.columns[name]] = np.inf
    errors = np.pad(errors, ((0, 0), (0, 1)), constant_values=np.inf)  # a camera alone leaves no columns
    tracks = errors.min(1) < TRACKING_ERROR * action.std(0, np.float64)
    return tuple(np.where(tracks, errors.argmin(1), -1).tolist())


class ActionScaling(nn.Module):
    """Chunks [..., chunk, columns] to and from vectors [..., actions] that are in [-1, 1] or one-hot.

    A single discrete action is one column. A relative column is scaled as its offset from the anchor's value at the
    start of the chunk, over the largest such offset in the demonstrations.
    """

    low: Tensor
    high: Tensor
    anchors: Tensor
    reach: Tensor
    rest: Tensor
    """The absorbing state's only action: zero, or the first choice of each branch."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        spaces, self.branches = architecture.spaces, architecture.branches
        self.chunk, self.relative = architecture.chunk, bool(architecture.anchors)
        first_choices = [choice == 0 for size in self.branches for choice in range(size)]
        fixed = {
            "low": torch.tensor(spaces.low, dtype=torch.float32),
            "high": torch.tensor(spaces.high, dtype=torch.float32),
            "anchors": torch.tensor(architecture.anchors, dtype=torch.int64),
            "rest": torch.tensor(first_choices or [0] * architecture.actions, dtype=torch.float32),
        }
        for name, value in fixed.items():
            self.register_buffer(name, value, persistent=False)
        if self.relative:
            self.register_buffer("reach", torch.ones(self.chunk, spaces.action_dim))

    def fit(self, chunks: Tensor, obs: Tensor) -> None:
        """Scale offsets by the demonstrations' chunks [N, chunk, m] and the observations [N, d] that they start at."""
        largest = (chunks - self._anchor(obs)).abs().amax(0)
        self.reach.copy_(torch.maximum(largest, 1e-3 * (self.high - self.low)))

    def _anchor(self, obs: Tensor) -> Tensor:
        return obs.index_select(-1, self.anchors.clamp(min=0))[..., None, :]

    def to_unit(self, chunks: Tensor, obs: Tensor) -> Tensor:
        """The networks' form of `chunks`, which start at the raw observations `obs` [..., obs_dim]."""
        if self.branches:
            entries = zip(chunks.flatten(-2).split(1, -1), self.branches, strict=True)
            return torch.cat([entry == torch.arange(size, device=entry.device) for entry, size in entries], -1).float()
        unit = 2 * (chunks - self.low) / (self.high - self.low).clamp(min=1e-30) - 1
        if self.relative:
            unit = torch.where(self.anchors < 0, unit, (chunks - self._anchor(obs)) / self.reach)
        return unit.clamp(-1, 1).flatten(-2)

    def from_unit(self, unit: Tensor, obs: Tensor) -> Tensor:
        """The inverse of `to_unit`, always within the bounds. Of each branch it takes the largest entry."""
        if self.branches:
            choices = torch.stack([branch.argmax(-1) for branch in unit.split(self.branches, -1)], -1)
            return choices.unflatten(-1, (self.chunk, len(self.branches) // self.chunk))
        unit = unit.unflatten(-1, (self.chunk, self.low.shape[0]))
        chunks = (self.high + self.low) / 2 + (self.high - self.low) / 2 * unit
        if self.relative:
            chunks = torch.where(self.anchors < 0, chunks, self._anchor(obs) + self.reach * unit)
        return torch.minimum(torch.maximum(chunks, self.low), self.high)
