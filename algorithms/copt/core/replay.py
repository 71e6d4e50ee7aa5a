"""Demonstrations and every run's replay, in one table allocated once on the learner's device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from copt.core.batch import ABSORBED, Batch, Rows
from copt.core.losses import PerRun, per_row
from copt.core.scaling import Scaling

REPLAY, ROLLOUTS = 0, 1
"""Each run has two rings: the rows that its critic learns from, and rollouts made for the reward alone."""


class Replay:
    def __init__(
        self, scaling: Scaling, demos: Rows | None, runs: int, capacities: Sequence[int], device: torch.device
    ) -> None:
        self.scaling = scaling
        architecture = scaling.architecture
        self.widths = (architecture.features, architecture.spaces.action_dim, architecture.features, 1, 1, 1, 1)
        expert = torch.zeros(0, sum(self.widths)) if demos is None else self._encode(demos, expert=True)[0]
        self.demo_steps = 0 if demos is None else len(demos.obs)
        self.expert_rows = len(expert)
        ends = np.flatnonzero(self._columns(expert).ahead == 0)
        lengths = np.diff(ends, prepend=-1)
        episodes = np.stack((ends + 1 - lengths, lengths), 1).repeat(lengths, 0)
        self.episodes = torch.tensor(episodes, dtype=torch.int32, device=device)
        """For each expert row, its episode's first row and length."""
        self.capacities = capacities
        sizes = np.repeat(capacities, runs)
        self._starts = (self.expert_rows + sizes.cumsum() - sizes).reshape(2, runs)
        self.table = torch.zeros(self.expert_rows + sizes.sum(), sum(self.widths), device=device)
        self.table[: self.expert_rows] = expert
        self.written = np.zeros((2, runs), np.int64)
        self.starts = torch.tensor(self._starts, device=device)
        self.fill = torch.tensor(self.written, device=device)

    def _encode(self, rows: Rows, *, expert: bool) -> tuple[Tensor, np.ndarray]:
        """Table rows and their runs. Each termination leads to the absorbing state, whose rows come last."""
        scaling, count = self.scaling, len(rows.obs)
        ends = np.flatnonzero(rows.last | rows.terminated | (np.arange(count) == count - 1))
        table = torch.empty(count, sum(self.widths))
        batch = self._columns(table)
        batch.obs.copy_(scaling.features(torch.tensor(rows.obs)))
        batch.action.copy_(scaling.to_unit(torch.tensor(rows.action)))
        batch.next_obs.copy_(scaling.features(torch.tensor(rows.next_obs)))
        batch.reward.copy_(torch.tensor(rows.reward))
        batch.discount.copy_(torch.tensor(~rows.terminated))
        batch.expert.fill_(expert)
        batch.ahead.copy_(torch.tensor(ends[np.searchsorted(ends, np.arange(count))] - np.arange(count)))
        if not (scaling.architecture.absorbing and rows.terminated.any()):
            return table, rows.run
        loops = torch.zeros(int(rows.terminated.sum()), table.shape[1])
        loop = self._columns(loops)
        loop.obs[:, -1] = loop.next_obs[:, -1] = ABSORBED
        loop.discount.fill_(1)
        loop.action[:, 0] = scaling.architecture.spaces.discrete
        loop.expert.fill_(expert)
        batch.next_obs[torch.tensor(rows.terminated)] = loop.obs
        batch.discount.fill_(1)
        return torch.cat((table, loops)), np.concatenate((rows.run, rows.run[rows.terminated]))

    def _columns(self, table: Tensor) -> Batch:
        obs, action, next_obs, numbers = table.split((*self.widths[:3], 4), -1)
        return Batch(obs, action, next_obs, *numbers.unbind(-1))

    def add(self, rows: Rows, ring: int = REPLAY) -> None:
        table, owner = self._encode(rows, expert=False)
        capacity, written = self.capacities[ring], self.written[ring]
        counts = np.bincount(owner, minlength=len(written))
        rank = np.empty(len(owner), np.int64)
        rank[np.argsort(owner, kind="stable")] = np.arange(len(owner)) - np.repeat(counts.cumsum() - counts, counts)
        slot = (written[owner] + rank) % capacity
        self._columns(table).ahead.clamp_(max=torch.tensor(capacity - 1 - slot))  # a window never wraps round
        kept = rank >= counts[owner] - capacity
        index = torch.tensor((self._starts[ring][owner] + slot)[kept])
        self.table[index.to(self.table.device)] = table[torch.tensor(kept)].to(self.table.device)
        written += counts
        self.fill.copy_(torch.tensor(self.written))

    def expert_index(self, uniform: Tensor, *, absorbing: bool = True) -> Tensor:
        return (uniform * (self.expert_rows if absorbing else self.demo_steps)).long()

    def early_index(self, index: Tensor, uniform: Tensor, bias: PerRun) -> Tensor:
        """A row in the episode of each expert row `index`, uniform^(1 + bias) of the way through it.

        The start of an episode is a small share of the demonstrations, but a learner has to get it right first.
        """
        start, length = self.episodes[index].long().unbind(-1)
        return start + torch.minimum((uniform ** (1 + per_row(bias)) * length).long(), length - 1)

    def policy_index(self, uniform: Tensor, ring: int = REPLAY, newest: int = 0) -> Tensor:
        """Rows of each run's own ring: any of them, or one of its `newest`."""
        start, size = self.starts[ring, :, None], self.fill[ring, :, None].clamp(1, self.capacities[ring])
        if not newest:
            return start + (uniform * size).long()
        return start + (self.fill[ring, :, None] - 1 - (uniform * size.clamp(max=newest)).long()) % size

    def __getitem__(self, index: Tensor) -> Batch:
        """The rows at `index` [runs, B]."""
        return self._columns(self.table.index_select(0, index.flatten()).view(*index.shape, -1))

    def _filled(self, ring: int, run: int) -> Tensor:
        start = self._starts[ring, run]
        return self.table[start : start + min(self.written[ring, run], self.capacities[ring])]

    def state_dict(self) -> dict[str, Tensor]:
        """Only the rows in use, so that a checkpoint grows with the run and not with the capacity."""
        rings = {f"{ring}.{run}": self._filled(ring, run) for ring, run in np.ndindex(self.written.shape)}
        return {"written": torch.tensor(self.written), **rings}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.written[:] = state["written"].numpy()
        for ring, run in np.ndindex(self.written.shape):
            rows = state[f"{ring}.{run}"]
            if len(rows) < self.capacities[ring]:  # it may have wrapped round under a smaller budget
                self.written[ring, run] = len(rows)
            self._filled(ring, run).copy_(rows)
        self.fill.copy_(torch.tensor(self.written))
