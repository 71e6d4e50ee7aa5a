"""The policy that a user takes home."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from copt.core.networks import Architecture
from copt.core.scaling import Scaling
from copt.core.stored import load_network, save_network
from copt.spaces import Spaces

WIDE_BOUND = 2.0
"""Float32 products round to about 1e-6 of the bound. Beyond this one, float64 keeps all runtimes within 1e-5."""


class Policy(nn.Module):
    """One run's deterministic policy, from raw observations to actions in the environment's units."""

    def __init__(self, architecture: Architecture, info: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.architecture = architecture
        self.spaces = architecture.spaces
        self.info = info or {}
        self.scaling = Scaling(architecture)
        self.actor = architecture.actor(1)
        self.requires_grad_(False).eval()
        if max(map(abs, (0, *self.spaces.low, *self.spaces.high))) > WIDE_BOUND:
            self.double()

    def forward(self, obs: Tensor) -> Tensor:
        """[N, d] float32 -> [N, m] float32 within the bounds, or [N] int64."""
        features = self.scaling.features(obs.to(self.scaling.mean.dtype))
        logits = self.actor.logits(features[None], self.spaces.action_dim)[0]
        return self.scaling.from_unit(logits) if self.spaces.discrete else self.scaling.from_unit(logits.tanh()).float()

    @torch.inference_mode()
    def act(self, obs: np.ndarray) -> np.ndarray:
        """The action for one observation, or one for each row."""
        rows = torch.tensor(obs, dtype=torch.float32)
        return self(rows).numpy() if rows.ndim == 2 else self(rows[None]).numpy()[0]

    def save(self, folder: str | Path) -> None:
        save_network(self, {"architecture": asdict(self.architecture), "info": self.info}, Path(folder), "policy")

    @classmethod
    def load(cls, folder: str | Path) -> "Policy":
        def build(description: dict[str, Any]) -> Policy:
            fields = description["architecture"]
            return cls(Architecture(**fields | {"spaces": Spaces.from_dict(fields["spaces"])}), description["info"])

        return load_network(Path(folder), "policy", build)
