"""The reward that a run learned, as a model of its own."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from copt import migrations
from copt.core.architecture import Architecture
from copt.core.batch import Rows
from copt.core.method import Method
from copt.core.replay import windows_of
from copt.core.scaling import Scaling
from copt.core.steps import Networks
from copt.core.stored import load_network, save_network
from copt.core.vision import vision_for
from copt.errors import InputError
from copt.methods import build_method, name_of
from copt.spaces import Spaces


class LearnedReward(nn.Module):
    """r(obs, action, next_obs) of one run, in the environment's own units. Call it with a batch of steps."""

    def __init__(self, method: Method, spaces: Spaces, architecture: Architecture | None = None) -> None:
        super().__init__()
        self.method, self.spaces = method, spaces
        self.architecture = architecture = architecture or method.architecture(spaces)
        networks = method.networks(1, architecture)
        self.scaling = Scaling(architecture)
        self.vision = vision_for(1, architecture)
        self.nets = Networks(architecture, {name: networks[name] for name in method.reward_networks})
        self.requires_grad_(False).eval()

    @torch.inference_mode()
    def forward(self, obs: Any, action: Any, next_obs: Any) -> np.ndarray:
        """One reward for each of N steps. Observations may take any form that `Policy.act` takes for a batch.

        A reward that was learned with history or chunks reads them from the neighbouring steps, where one's `next_obs`
        is the following one's `obs`. Give it whole episodes in order.
        """
        now, then = (np.atleast_2d(self.spaces.pack(value)) for value in (obs, next_obs))
        taken, shape = np.asarray(action), (len(now), *self.spaces.action_shape)
        if then.shape != now.shape or taken.size != np.prod(shape):
            raise InputError(
                f"{len(now)} observations need as many next ones and actions of shape {shape}, but there are "
                f"{len(then)} next observations and the actions have shape {taken.shape}."
            )
        zeros, never = np.zeros(len(now), np.int64), np.zeros(len(now), bool)
        (now, frames), (then, next_frames) = self.spaces.split(now), self.spaces.split(then)
        return self.of_rows(
            Rows(now, taken.reshape(shape), then, zeros, never, never, zeros, zeros, frames, next_frames)
        )

    @torch.inference_mode()
    def of_rows(self, rows: Rows) -> np.ndarray:
        """The same for rows, as if no episode terminated."""
        batch = windows_of(rows._replace(terminated=np.zeros_like(rows.terminated)), self.scaling, self.vision)
        reward = self.method.reward(self.nets, batch._replace(expert=0 * batch.expert))
        assert reward is not None
        return reward[0].numpy()

    @property
    def window(self) -> int:
        """How many consecutive steps one reward depends on."""
        return self.architecture.window + self.architecture.chunk - 1

    def latest(self, obs: Any, action: Any, next_obs: Any) -> float:
        """The reward of the chunk that ends these steps, which are an episode's latest `window` or all so far."""
        return float(self(obs, action, next_obs)[-self.architecture.chunk :][0])

    def save(self, folder: str | Path) -> None:
        """Write reward.json and reward.safetensors into `folder`."""
        description = {"method": name_of(self.method), "settings": self.method.settings()}
        description |= {"spaces": asdict(self.spaces), "architecture": asdict(self.architecture)}
        save_network(self, description, Path(folder), "reward")

    @classmethod
    def load(cls, folder: str | Path, method: str | None = None) -> "LearnedReward":
        """`method` is needed only for a method named by its module, which a file may not make us import."""

        def build(description: dict[str, Any]) -> LearnedReward:
            name = description["method"] or method
            if not name:
                raise InputError(f"The reward in {folder} does not name its method. Pass it, as in method='dac'.")
            if ":" in name and name != method:
                raise InputError(f"This reward needs the code of {name!r}. If you trust it, pass method={name!r}.")
            built = build_method(name, migrations.hyperparameters(description["settings"]))
            architecture = description["architecture"] and Architecture.from_dict(description["architecture"])
            return cls(built, Spaces.from_dict(description["spaces"]), architecture)

        return load_network(Path(folder), "reward", build)
