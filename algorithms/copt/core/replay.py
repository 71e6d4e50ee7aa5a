"""Demonstrations and every run's steps, stored once and unscaled on the learner's device, and read in windows."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from copt.core.batch import Batch, Rows
from copt.core.losses import PerRun, per_row
from copt.core.ring import LOOP, Ring, Writes, slots_for
from copt.core.scaling import Scaling

REPLAY, ROLLOUTS = 0, 1
"""Each run has two rings: the steps that its critic learns from, and rollouts made for the reward alone."""
LEARNER_LOOP, EXPERT_LOOP, LOOPS = 0, 1, 2
"""The first two slots hold the absorbing state, which is linked to itself on both sides."""
BEFORE, AFTER = 0, 1


class Stored(NamedTuple):
    """Steps as they are stored: an observation, and what led to it."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    terminated: Tensor
    expert: Tensor


class Replay:
    """An index is the slot of the step at which a transition arrives. Each part of a `Batch` follows links from it.

    No size is a Python number in what is read, so compiled updates serve any budget and any demonstrations.
    """

    def __init__(
        self,
        scaling: Scaling,
        demos: Rows | None,
        *,
        runs: int = 0,
        capacities: Sequence[int] = (1, 1),
        env_steps: int = 1 << 40,
        device: torch.device | str = "cpu",
    ) -> None:
        """Each ring keeps its `capacities` transitions. No more is allocated than `env_steps` could fill."""
        self.scaling, self.runs = scaling, runs
        self.architecture = architecture = scaling.architecture
        self.widths = (architecture.spaces.obs_dim, prod(architecture.spaces.action_shape), 3)
        self.demo_steps = 0 if demos is None else len(demos.obs)
        most = max(1, 2 * self.demo_steps)  # a step may be an episode's first, and may be followed by a loop
        expert = Ring(most, most, reach=1, offset=LOOPS, queue_offset=0, loop=EXPERT_LOOP)
        writes = [expert.add(demos, expert=True, absorbing=architecture.absorbing)] if demos and self.demo_steps else []

        slots, entries, most = LOOPS + expert.stored, expert.written, max(1, 2 * env_steps)
        self.rings: list[Ring] = []
        for size in np.repeat(np.maximum(capacities, 1), runs).tolist():
            room = min(size, most), min(slots_for(size), most)
            self.rings.append(Ring(*room, reach=size // 4, offset=slots, queue_offset=entries, loop=LEARNER_LOOP))
            entries, slots = entries + room[0], slots + room[1]

        self.steps = torch.empty(slots, sum(self.widths), device=device)
        self.links = torch.empty(slots, 2, dtype=torch.int32, device=device)
        self.queue = torch.zeros(max(2, entries), dtype=torch.int32, device=device)
        self.episodes = torch.tensor(_episodes(expert), dtype=torch.int32, device=device)
        """For each expert slot, its episode's first transition and length."""
        self.expert_counts = torch.tensor([self.demo_steps, expert.written], device=device)
        """Expert transitions without and with the absorbing state's loops."""
        self.bounds = torch.zeros(4, 2, runs, 1, dtype=torch.int64, device=device)
        """For each ring and run: where its queue lies, its capacity, its oldest entry's number and its length."""
        self.steps[:LOOPS] = 0
        self.steps[:LOOPS, -2] = self.steps[EXPERT_LOOP, -1] = 1
        self.links[:LOOPS] = torch.arange(LOOPS)[:, None]
        self._write(writes)

    @property
    def tables(self) -> list[Tensor]:
        """The tensors whose length depends on the budget or the demonstrations."""
        return [self.steps, self.links, self.queue, self.episodes]

    @property
    def tensors(self) -> list[Tensor]:
        """All that drawing and reading use."""
        return [*self.tables, self.expert_counts, self.bounds, *self.scaling.buffers()]

    # Writing

    def add(self, rows: Rows, ring: int = REPLAY) -> None:
        """Store rows. One that continues its environment's previous row is linked to it, so windows cross rounds."""
        order = np.argsort(rows.run, kind="stable")
        shares = np.split(order, np.bincount(rows.run, minlength=self.runs).cumsum()[:-1])
        absorbing = self.architecture.absorbing
        self._write(
            [
                self.rings[ring * self.runs + run].add(rows.take(share), expert=False, absorbing=absorbing)
                for run, share in enumerate(shares)
                if len(share)
            ]
        )

    def _write(self, writes: Sequence[Writes]) -> None:
        for table, parts in zip((self.steps, self.links, self.queue), zip(*writes, strict=True), strict=False):
            index, values = (torch.from_numpy(np.concatenate(column)) for column in zip(*parts, strict=True))
            table[index.to(table.device)] = values.to(table)
        bounds = [(ring.queue_offset, ring.capacity, ring.first, ring.written - ring.first) for ring in self.rings]
        self.bounds.copy_(torch.tensor(bounds).view(2, self.runs, 1, 4).movedim(-1, 0))

    # Drawing

    def expert_index(self, uniform: Tensor, *, absorbing: bool = True) -> Tensor:
        """Transitions of the demonstrations, and unless `absorbing` is false also the loops after their ends."""
        return _take(self.queue, (uniform * self.expert_counts[int(absorbing)]).long()).long()

    def early_index(self, index: Tensor, uniform: Tensor, bias: PerRun) -> Tensor:
        """A transition in the episode of each expert transition `index`, uniform^(1 + bias) of the way through it.

        The start of an episode is a small share of the demonstrations, but a learner has to get it right first.
        """
        start, length = _take(self.episodes, index).long().unbind(-1)
        return start + torch.minimum((uniform ** (1 + per_row(bias)) * length).long(), length - 1)

    def late_index(self, index: Tensor, uniform: Tensor, low: PerRun, high: PerRun) -> Tensor:
        """A transition in the episode of each expert transition `index`, between these shares of it from its end."""
        start, length = _take(self.episodes, index).long().unbind(-1)
        back = (per_row(low) + uniform * per_row(high - low)) * length
        return start + (length - 1 - back.long()).clamp(min=0)

    def policy_index(self, uniform: Tensor, ring: int = REPLAY, newest: int = 0) -> Tensor:
        """Transitions of each run's own ring: any of them, or one of its `newest`."""
        offset, capacity, first, length = self.bounds[:, ring].unbind()
        length = length.clamp(min=1)
        if newest:
            rank = length - 1 - (uniform * length.clamp(max=newest)).long()
        else:
            rank = ((uniform * length).long() - first) % length
        return _take(self.queue, offset + (first + rank) % capacity).long()

    def demo_index(self) -> Tensor:
        """Every transition of the demonstrations, in order, as [1, N]."""
        return self.queue[None, : self.demo_steps].long()

    # Reading

    def stored(self, index: Tensor) -> Stored:
        """The steps in the slots `index`."""
        obs, action, numbers = _take(self.steps, index).split(self.widths, -1)
        return Stored(obs, action, *numbers.unbind(-1))

    def _follow(self, index: Tensor, side: int, count: int) -> list[Tensor]:
        slots = [index]
        for _ in range(count - 1):
            slots.append(_take(self.links, slots[-1])[..., side].long())
        return slots

    def onward(self, index: Tensor, count: int) -> Tensor:
        """`index` and the transitions after it, [..., count]. The last stored one of an episode repeats."""
        return torch.stack(self._follow(index, AFTER, count), -1)

    def before(self, index: Tensor) -> Tensor:
        """The slots of the observations at which the transitions `index` start."""
        return self._follow(index, BEFORE, 2)[1]

    def arrival(self, index: Tensor) -> Tensor:
        """The features of the observations at which the transitions `index` arrive."""
        return self._observe(index)[0]

    def reaches_end(self, index: Tensor, span: int) -> Tensor:
        """Whether the window of `span` steps from `index` holds a termination or the last step of a demonstration."""
        last, beyond = self._follow(index, AFTER, span + 1)[-2:]
        step = self.stored(last)
        return (step.terminated > 0) | ((step.expert > 0) & (last == beyond))

    def _observe(self, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The features of the history that ends at `index`, its raw observation, and whether that is terminal."""
        history = self.stored(torch.stack(self._follow(index, BEFORE, self.architecture.history)[::-1], -1))
        terminated = history.terminated[..., -1] > 0
        return self.scaling.encoder(history.obs, terminated), history.obs[..., -1, :], terminated

    def read(self, index: Tensor, span: int) -> Batch:
        """The windows of `span` steps, at least a chunk, that start with the transitions `index` [runs, B].

        Where the stored episode ends sooner, so does the window, and its chunk is filled by holding the last action.
        """
        slots = self.onward(index, span)
        chunk = self.stored(slots[..., : self.architecture.chunk])
        obs, raw_obs, absorbed = self._observe(self.before(index))
        next_obs, _, terminated = self._observe(slots[..., -1])
        action, ones = self.scaling.actions.to_unit(chunk.action, raw_obs), torch.ones_like(chunk.reward[..., 0])
        if self.architecture.absorbing:
            action, discount = torch.where(absorbed[..., None], self.scaling.actions.rest, action), ones
        else:
            discount = ones * ~terminated
        steps = ones + (slots[..., 1:] != slots[..., :-1]).sum(-1) if span > 1 else ones
        return Batch(obs, action, next_obs, chunk.reward[..., 0], discount, chunk.expert[..., 0], steps, index)

    def __getitem__(self, index: Tensor) -> Batch:
        """The windows of one chunk that start with the transitions `index` [runs, B]."""
        return self.read(index, self.architecture.chunk)

    def rows(self, run: int = 0, ring: int = REPLAY) -> Rows:
        """The transitions in one ring, oldest first. `last` marks those that no stored one continues."""
        held = self.rings[ring * self.runs + run]
        index = torch.from_numpy(held.slot(held.queued[held.queued != LOOP])).to(self.steps.device)
        step, spaces = self.stored(index), self.architecture.spaces
        action = step.action.reshape(len(index), *spaces.action_shape)
        columns = (
            *(self.stored(self.before(index)).obs, action.long() if spaces.discrete else action, step.obs, step.reward),
            *(step.terminated > 0, self.links[index, AFTER] == index, torch.full_like(index, run)),
        )
        return Rows(*(column.cpu().numpy() for column in columns))

    # Stopping and resuming

    def state(self) -> dict[str, np.ndarray]:
        """Only the steps in use, so that a checkpoint grows with the run and not with the capacity."""
        state: dict[str, np.ndarray] = {}
        for name, ring in self._named_rings().items():
            steps = self.steps[torch.from_numpy(ring.slot(ring.held)).to(self.steps.device)].cpu().numpy()
            state |= {f"{name}.{key}": value for key, value in (ring.state() | {"steps": steps}).items()}
        return state

    def load_state(self, state: dict[str, np.ndarray]) -> None:
        """Take the place of all that the rings hold. They may be larger or smaller than those that were saved."""
        for name, ring in self._named_rings().items():
            own = {key.removeprefix(f"{name}."): value for key, value in state.items() if key.startswith(f"{name}.")}
            self._write([ring.load(own, self.widths[0])])

    def clear(self) -> None:
        """Empty the rings, and keep the demonstrations."""
        for ring in self.rings:
            ring.clear()
        self._write([])

    def _named_rings(self) -> dict[str, Ring]:
        return {f"{ring}.{run}": self.rings[ring * self.runs + run] for ring, run in np.ndindex(2, self.runs)}


def windows_of(rows: Rows, scaling: Scaling) -> Batch:
    """The window that starts at each of `rows`, as [1, N]. History and chunks come from rows that follow on."""
    replay = Replay(scaling, rows)
    return replay[replay.demo_index()]


def _take(table: Tensor, index: Tensor) -> Tensor:
    return table.index_select(0, index.flatten()).view(*index.shape, *table.shape[1:])


def _episodes(expert: Ring) -> np.ndarray:
    """The demonstrations lie episode after episode, each behind the step that holds its first observation."""
    held = expert.held
    starts = held[expert.links[held, BEFORE] == held]
    sizes = np.diff(starts, append=expert.stored)
    episodes = np.stack((LOOPS + starts + 1, sizes - 1), 1).repeat(sizes, 0)
    return np.concatenate(([[LEARNER_LOOP, 1], [EXPERT_LOOP, 1]], episodes))
