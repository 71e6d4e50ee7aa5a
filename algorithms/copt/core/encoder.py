"""From raw observations to the features that every network reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from copt.core.architecture import Architecture
from copt.core.settings import Period, Range, Settings

ABSORBED = 10.0
"""The absorbing state's flag. It lies far from every real state, so that no gradient penalty blurs the two."""
MAGNIFICATION = 5.0
HIDDEN = 1e9
"""The spread that scales a column to nothing."""


@dataclass(frozen=True, kw_only=True)
class EncoderSettings(Settings):
    """What the networks see."""

    history: Period = 1
    """How many of the latest observations the networks read. An episode's first stands in for those before it."""
    scale_inputs: bool = True
    """Standardise observations by the demonstrations, and then take sign(z)·log(1 + |z|)."""
    scale_floor: Annotated[float, Range(1e-9, 1e9)] = 0.05
    """Added to each column's standard deviation, so that constant columns stay finite."""
    derived_inputs: bool = False
    """Add columns that are chosen from the demonstrations: the differences between coordinates that the expert brings
    together, and the sine and cosine of angles that wrap round."""
    absorbing: bool = True
    """A termination leads to an absorbing state, whose reward is learned and paid for ever."""


def compress(z: Tensor) -> Tensor:
    """sign(z)·log(1 + |z|), since a learner strays many deviations from the expert."""
    return z.sign() * z.abs().log1p()


class Encoder(nn.Module):
    """Adds the architecture's derived columns to each observation, scales them all, and lays a history side by side."""

    mean: Tensor
    spread: Tensor
    differences: Tensor
    angles: Tensor
    absorbing_state: Tensor

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.register_buffer("mean", torch.zeros(architecture.frame))
        self.register_buffer("spread", torch.ones(architecture.frame))
        fixed = {
            "differences": torch.tensor(architecture.differences, dtype=torch.int64),
            "angles": torch.tensor(architecture.angles, dtype=torch.int64),
            "absorbing_state": pad(torch.zeros(architecture.features - 1), (0, 1), value=ABSORBED),
        }
        for name, value in fixed.items():
            self.register_buffer(name, value, persistent=False)

    def frame(self, obs: Tensor) -> Tensor:
        """Packed observations with their derived columns, unscaled: [..., columns] -> [..., frame]."""
        derived = []
        if self.architecture.differences:
            derived.append(obs.index_select(-1, self.differences[:, 0]) - obs.index_select(-1, self.differences[:, 1]))
        if self.architecture.angles:
            angles = obs.index_select(-1, self.angles)
            derived += [angles.sin(), angles.cos()]
        return torch.cat((obs, *derived), -1) if derived else obs

    def fit(self, obs: Tensor, floor: float, offsets: Sequence[float] = ()) -> None:
        """Standardise by the demonstrations' observations [N, columns]; `floor` keeps constant columns finite.

        Millimetres matter where two things meet, so each difference is centred on its offset there, and magnified.
        """
        std, mean = torch.std_mean(self.frame(obs), 0, correction=0)
        self.mean.copy_(mean)
        self.spread.copy_(std + floor)
        self.spread[self.angles] = HIDDEN  # its jump would mislead, and its sine and cosine say all
        # Cameras' descriptions are standardised already, and nothing is known of the parts that were not recorded.
        unscaled = self.architecture.columns_of([*self.architecture.missing, *self.architecture.spaces.frame_columns])
        self.mean[unscaled], self.spread[unscaled] = 0, 1
        for column, (pair, offset) in enumerate(zip(self.differences, offsets, strict=False), obs.shape[-1]):
            self.mean[column] = offset
            self.spread[column] = self.spread[pair].mean() / MAGNIFICATION

    def scaled(self, obs: Tensor) -> Tensor:
        """[..., columns] -> [..., frame]."""
        z = (self.frame(obs) - self.mean) / self.spread
        return compress(z) if self.architecture.compress else z

    def forward(self, history: Tensor, terminated: Tensor | None = None) -> Tensor:
        """[..., history, columns] -> [..., features], or the absorbing state where `terminated` [...] is true."""
        z = self.scaled(history).flatten(-2)
        if not self.architecture.absorbing:
            return z
        z = pad(z, (0, 1))
        return z if terminated is None else torch.where(terminated[..., None], self.absorbing_state, z)
