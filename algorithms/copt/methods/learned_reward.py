"""The reward that a run learned, as a model of its own."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from copt.core.batch import Batch
from copt.core.method import Method
from copt.core.scaling import Scaling
from copt.core.steps import Networks
from copt.core.stored import load_network, save_network
from copt.errors import InputError
from copt.methods import build_method
from copt.spaces import Spaces


class LearnedReward(nn.Module):
    """r(obs, action, next_obs) of one run, in the environment's own units."""

    def __init__(self, method: Method, spaces: Spaces) -> None:
        super().__init__()
        self.method, self.spaces = method, spaces
        architecture = method.architecture(spaces)
        networks = method.networks(1, architecture)
        self.scaling = Scaling(architecture)
        self.nets = Networks(architecture, {name: networks[name] for name in method.reward_networks})
        self.requires_grad_(False).eval()

    @torch.inference_mode()
    def forward(self, obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
        """One reward for each of N rows."""
        now, taken, then = (torch.tensor(np.asarray(x), dtype=torch.float32)[None] for x in (obs, action, next_obs))
        zeros, scaling = torch.zeros(now.shape[:2]), self.scaling
        batch = Batch(scaling.features(now), scaling.to_unit(taken), scaling.features(then), *[zeros] * 4)
        reward = self.method.reward(self.nets, batch)
        assert reward is not None
        return reward[0].numpy()

    def save(self, folder: str | Path) -> None:
        description = {"method": self.method.name, "settings": self.method.settings(), "spaces": asdict(self.spaces)}
        save_network(self, description, Path(folder), "reward")

    @classmethod
    def load(cls, folder: str | Path, method: str | None = None) -> "LearnedReward":
        """`method` is needed only for a method named by its module, which a file may not make us import."""

        def build(description: dict[str, Any]) -> LearnedReward:
            name = description["method"]
            if ":" in name and name != method:
                raise InputError(f"This reward needs the code of {name!r}. If you trust it, pass method={name!r}.")
            return cls(build_method(name, description["settings"]), Spaces.from_dict(description["spaces"]))

        return load_network(Path(folder), "reward", build)
