"""All that lies between an environment's units and the networks'."""

from torch import Tensor, nn

from copt.core.actions import ActionScaling
from copt.core.architecture import Architecture
from copt.core.encoder import Encoder, compress  # noqa: F401 TRANSITION


class Scaling(nn.Module):
    """Shared by every run of a stack, and fixed once it is fitted to the demonstrations."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.encoder = Encoder(architecture)
        self.actions = ActionScaling(architecture)

    # TRANSITION: for callers that do not yet use the explorer

    def fit(self, obs: Tensor, floor: float) -> None:
        self.encoder.fit(obs, floor)

    def features(self, obs: Tensor) -> Tensor:
        return self.encoder(obs[..., None, :])

    def to_unit(self, action: Tensor) -> Tensor:
        return self.actions.to_unit(action[..., None, None] if self.actions.branches else action[..., None, :], action)

    def from_unit(self, action: Tensor) -> Tensor:
        chunk = self.actions.from_unit(action, action)[..., 0, :]
        return chunk[..., 0] if self.actions.branches else chunk
