"""The stochastic policy that takes training steps, for many environments of a stack of runs at once."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from copt.core.architecture import Architecture
from copt.core.memory import Memory
from copt.core.scaling import Scaling
from copt.core.stored import Weights, load_actor, load_weights
from copt.core.vision import Vision, vision_for


class _Sampling(nn.Module):
    """Histories and uniforms, both [runs, environments, ...], to a chunk of actions for each environment."""

    def __init__(self, actor: nn.Module, scaling: Scaling, vision: Vision | None) -> None:
        super().__init__()
        self.actor, self.scaling, self.vision = actor, scaling, vision

    def forward(self, history: Tensor, uniform: Tensor) -> Tensor:
        history = self.vision(history) if self.vision else history
        unit = self.actor(self.scaling.encoder(history)).sample(uniform)
        # A run can overflow before the trainer sees it diverge, and must not take the others down.
        return self.scaling.actions.from_unit(unit.nan_to_num(), history[..., -1, :])


class Explorer:
    """Acts for `runs` times `envs` environments, which are the rows of every array, run by run."""

    def __init__(self, architecture: Architecture, scaling: Weights, runs: int, envs: int) -> None:
        self.architecture, self._grid = architecture, (runs, envs)
        self.noise_width = architecture.actions
        """How many uniforms `act` takes for each environment."""
        self.memory = Memory(architecture.spaces, architecture.window, architecture.chunk, runs * envs)
        with torch.inference_mode(False):  # tracing needs ordinary tensors
            self.actor, self.scaling = architecture.actor(runs).requires_grad_(False), Scaling(architecture)
            load_weights(self.scaling, scaling)
            self.vision = vision_for(runs, architecture)
            sampling = _Sampling(self.actor, self.scaling, self.vision).requires_grad_(False)
            example = torch.zeros(runs, envs, *self.memory.frames.shape[1:]), torch.zeros(runs, envs, self.noise_width)
            # Traced, since Python's share of so small a network would cost more than most simulators' steps.
            with warnings.catch_warnings(action="ignore"):  # that the shapes are fixed
                self._sample = torch.jit.trace(sampling, example, check_trace=False).forward

    def load(self, weights: Weights) -> None:
        """Act with these weights of the runs' actors from now on. Actions that are already queued are still played."""
        load_actor(self.actor, self.vision, weights)

    def act(
        self, obs: np.ndarray, uniform: np.ndarray, *, random: bool = False, active: np.ndarray | None = None
    ) -> np.ndarray:
        """An action in the environment's units for each row of `obs`, drawn by `uniform` [N, noise_width].

        With `random`, actions are uniform and ignore the actor. A row that is not `active` keeps its memory, and its
        action is to be ignored.
        """

        def predict(frames: np.ndarray) -> np.ndarray:
            history, noise = (torch.from_numpy(x.reshape(*self._grid, *x.shape[1:])) for x in (frames, uniform))
            if random:
                chunks = self.scaling.actions.from_unit(2 * noise - 1, history[..., -1, :])
            else:
                with torch.jit.optimized_execution(False):  # it would change rounding after the first few calls
                    chunks = self._sample(history, noise)
            return chunks.numpy().reshape(self.memory.queue.shape)

        return self.memory.step(obs, predict, active)

    def reset(self, rows: Any = slice(None)) -> None:
        """Start a new episode in `rows`, which is an index, several or a mask."""
        self.memory.reset(rows)

    def state(self, row: int) -> np.ndarray:
        """One environment's history and queued actions as a float32 vector; empty if there are none."""
        return self.memory.state(row)

    def restore(self, row: int, state: np.ndarray) -> None:
        """The inverse of `state`."""
        self.memory.restore(row, state)
