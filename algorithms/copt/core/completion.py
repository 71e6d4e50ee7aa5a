"""Inferring what recordings lack, their actions or some of their parts, from what the learner's own steps show."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from copt.core.actions import ActionScaling
from copt.core.architecture import Architecture
from copt.core.encoder import compress
from copt.core.layers import Standardiser, mlp
from copt.core.replay import Replay

WIDTH = 256
LABELLED_AT_ONCE = 8192


class Completion(nn.Module):
    """From the recorded columns round a step, to the action that led to it and the columns that are missing."""

    columns: Tensor

    def __init__(self, runs: int, architecture: Architecture) -> None:
        super().__init__()
        self.view = replace(architecture, history=1, absorbing=False, full_state=False).present(outlines=True)
        self.missing = architecture.columns_of(architecture.missing)
        self.action_width = architecture.spaces.action_dim * architecture.actionless
        self.actions = ActionScaling(replace(architecture, chunk=1, anchors=()))
        # Velocities may be missing, and an action then shows only in how the positions' change changes.
        inputs = (4 if self.missing else 2) * self.view.width
        self.inputs, self.targets = Standardiser(runs, inputs), Standardiser(runs, len(self.missing))
        self.layers = nn.Sequential(*mlp(runs, inputs, WIDTH, self.action_width + len(self.missing)))
        self.register_buffer("columns", torch.tensor(self.missing, dtype=torch.int64), persistent=False)

    def _infer(self, replay: Replay, slots: Tensor, *, fit: bool = False) -> Tensor:
        """It reads the step's own columns and how its neighbours differ from it, each on its own scale."""
        window = torch.cat((replay.onward(slots, 2), replay.lagged(slots, (1, 2))), -1)
        window = window if self.missing else window[..., ::2]
        seen = self.view(replay.scaling.encoder.frame(replay.stored(window).obs))
        changes = torch.cat((seen[:, :, :1], seen[:, :, 1:] - seen[:, :, :1]), 2).flatten(2)
        z = self.inputs.fit(changes) if fit else self.inputs(changes)
        return self.layers(2 * compress(z / 2))

    def loss(self, replay: Replay, index: Tensor) -> Tensor:
        """The mean absolute error on the learner's transitions `index`, whose actions and columns are known."""
        step, targets = replay.stored(index), []
        if self.action_width:
            targets.append(self.actions.to_unit(step.action[..., None, :], step.obs))
        if self.missing:
            targets.append(self.targets.fit(step.obs.index_select(-1, self.columns)))
        return (self._infer(replay, index, fit=True) - torch.cat(targets, -1)).abs().mean((1, 2))

    @torch.no_grad()
    def complete(self, replay: Replay) -> None:
        """Write the present inferences into each run's copy of the demonstrations."""
        first, last = replay.expert_slots.start, replay.expert_slots.stop
        every = torch.arange(first, last, device=self.columns.device).view(replay.runs, -1)
        for slots in every.split(LABELLED_AT_ONCE, 1):
            inferred = self._infer(replay, slots)
            unit, columns = inferred.split((self.action_width, len(self.missing)), -1)
            action = self.actions.from_unit(unit, unit)[..., 0, :] if self.action_width else None
            replay.annotate(slots, self.columns, self.targets.inverse(columns), action)
