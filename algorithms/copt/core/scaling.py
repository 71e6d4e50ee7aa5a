"""All that lies between an environment's units and the networks'."""

from torch import nn

from copt.core.actions import ActionScaling
from copt.core.architecture import Architecture
from copt.core.encoder import Encoder


class Scaling(nn.Module):
    """Shared by every run of a stack, and fixed once it is fitted to the demonstrations."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.encoder = Encoder(architecture)
        self.actions = ActionScaling(architecture)
