"""How MLflow loads a policy. This file is copied into each model, with the few that it imports from copt."""

import json
from pathlib import Path
from typing import Any

import mlflow.pytorch
import numpy as np
import pandas as pd
import torch

from copt.core.memory import Controller
from copt.spaces import Spaces

DESCRIPTION = "policy.json"


class PolicyModel:
    """`Policy.act` and `Policy.reset` around the traced graph."""

    def __init__(self, folder: Path) -> None:
        description = json.loads((folder / DESCRIPTION).read_text())
        self.graph = mlflow.pytorch.load_model(str(folder), device="cpu")
        self.controller = Controller(
            Spaces.from_dict(description["spaces"]), description["history"], description["chunk"]
        )

    def get_raw_model(self) -> Any:
        """The graph, which takes packed float32 rows and keeps no state."""
        return self.graph

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        """The action for an observation, or for each of a batch. `params={"reset": True}` first starts an episode."""
        if params and params.get("reset"):
            self.controller.reset()
        if isinstance(data, pd.DataFrame):
            return pd.DataFrame(self.controller.act(data.to_numpy(np.float32), self._chunks), index=data.index)
        return self.controller.act(data, self._chunks)

    @torch.no_grad()
    def _chunks(self, history: np.ndarray) -> np.ndarray:
        actions = self.graph(torch.from_numpy(history if self.controller.history > 1 else history[:, 0])).numpy()
        return actions if self.controller.chunk > 1 else actions[:, None]


def _load_pyfunc(path: str) -> PolicyModel:
    return PolicyModel(Path(path))
