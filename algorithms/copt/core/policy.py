"""The policy that a user takes home."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from copt import migrations
from copt.core.architecture import Architecture
from copt.core.batch import Rows
from copt.core.memory import Controller
from copt.core.replay import windows_of
from copt.core.scaling import Scaling
from copt.core.stored import load_network, save_network
from copt.core.vision import vision_for
from copt.redaction import masked

WIDE_BOUND = 2.0
"""Float32 products round to about 1e-6 of the bound. Beyond this one, float64 keeps all runtimes within 1e-5."""


class Policy(nn.Module):
    """One run's deterministic policy, from raw observations to actions in the environment's units.

    Call `reset()` at the start of each episode and `act(obs)` at each step. `spaces` describes what it takes, and
    `info` says where it was trained.
    """

    def __init__(self, architecture: Architecture, info: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.architecture = architecture
        self.spaces = architecture.spaces
        self.info = info or {}
        self.scaling = Scaling(architecture)
        self.actor = architecture.actor(1)
        self._controller = Controller(self.spaces, architecture.window, architecture.chunk)
        if max(map(abs, (0, *self.spaces.low, *self.spaces.high))) > WIDE_BOUND:
            self.double()
        self.vision = vision_for(1, architecture)  # always float32, since runtimes have no other convolutions
        self.requires_grad_(False).eval()

    def reset(self, rows: Any = None) -> None:
        """Start an episode: forget the history and any queued actions.

        When acting for a batch of episodes, `rows` (indices or a mask) restarts only those.
        """
        self._controller.reset(rows)

    @torch.inference_mode()
    def act(self, obs: Any) -> np.ndarray:
        """The action for one observation, or one for each of a batch, in which row i must stay episode i.

        `obs` is what the environment returned: an array of any number type, a tuple, or a dict in any key order. Packed
        rows are taken too. A missing part, a wrong shape or a NaN raises an `InputError` that names it.
        """
        if not self.spaces.all_parts:
            obs = migrations.pack_without_parts(obs, self.info.get("env", {}).get("obs_keys"), self.spaces.obs_dim)
        return self._controller.act(obs, lambda history: self.predict(torch.from_numpy(history)).numpy())

    def predict(self, history: Tensor) -> Tensor:
        """[N, window, row_dim], oldest first -> [N, chunk, *action_shape]. It keeps no state."""
        history = history.to(self.scaling.encoder.mean.dtype)
        history = self.vision(history[None])[0] if self.vision else history
        logits = self.actor.logits(self.scaling.encoder(history)[None])[0]
        if not self.spaces.discrete:
            return self.scaling.actions.from_unit(logits.tanh(), history[:, -1]).float()
        choices = self.scaling.actions.from_unit(logits, history[:, -1])
        return choices[..., 0] if self.spaces.choices else choices

    def forward(self, obs: Tensor) -> Tensor:
        """`predict`, without the axis of the history or the chunk where that is 1. This is the exported graph."""
        chunks = self.predict(obs if self.architecture.window > 1 else obs[:, None])
        return chunks if self.architecture.chunk > 1 else chunks[:, 0]

    @torch.inference_mode()
    def action_error(self, rows: Rows) -> float:
        """The mean squared error on `rows`, in the networks' units. History is read from rows that follow on."""
        batch = windows_of(rows._replace(terminated=np.zeros_like(rows.terminated)), self.scaling, self.vision)
        return float((self.actor(batch.obs).mode - batch.action).square().mean())

    def description(self) -> dict[str, Any]:
        """What a program needs to know to feed this policy, as JSON values."""
        history, chunk = self.architecture.window, self.architecture.chunk
        return {"parts": self.spaces.describe_parts(), "history": history, "chunk": chunk}

    def save(self, folder: str | Path) -> None:
        """Write policy.json and policy.safetensors into `folder`. Secrets in `info` are masked."""
        description = {"parts": self.spaces.describe_parts(), "architecture": asdict(self.architecture)}
        save_network(self, description | {"info": masked(self.info)}, Path(folder), "policy")

    @classmethod
    def load(cls, folder: str | Path) -> "Policy":
        """Read a policy of this or an earlier release. No code is run from its files."""

        def build(description: dict[str, Any]) -> Policy:
            return cls(Architecture.from_dict(description["architecture"]), description["info"])

        return load_network(Path(folder), "policy", build)
