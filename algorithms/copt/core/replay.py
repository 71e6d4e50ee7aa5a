"""Demonstrations and every run's steps, stored once and unscaled on the learner's device, and read in windows."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from copt.core.batch import Batch, Rows
from copt.core.frames import FrameStore, with_checksums
from copt.core.losses import PerRun, per_row
from copt.core.ring import LOOP, Ring, Writes, slots_for
from copt.core.scaling import Scaling
from copt.core.vision import Vision

REPLAY, ROLLOUTS = 0, 1
"""Each run has two rings: the steps that its critic learns from, and rollouts made for the reward alone."""
LEARNER_LOOP, EXPERT_LOOP, LOOPS = 0, 1, 2
"""The first two slots hold the absorbing state, which is linked to itself on both sides."""
BEFORE, AFTER = 0, 1
DESCRIBED_AT_ONCE = 4096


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
        frames: np.ndarray | None = None,
        runs: int = 0,
        capacities: Sequence[int] = (1, 1),
        env_steps: int = 1 << 40,
        device: torch.device | str = "cpu",
    ) -> None:
        """Each ring keeps its `capacities` transitions. No more is allocated than `env_steps` could fill.

        `frames` has an image for each observation of the demonstrations, in place of two for each of their rows. If
        runs annotate the demonstrations, each has its own copy of all but the images.
        """
        self.scaling, self.runs = scaling, runs
        self.architecture = architecture = scaling.architecture
        spaces = architecture.spaces
        self.widths = (spaces.obs_dim + bool(spaces.images), prod(spaces.action_shape), 3)
        self.demo_steps = 0 if demos is None else len(demos.obs)
        most = max(1, 2 * self.demo_steps)  # a step may be an episode's first, and may be followed by a loop
        slots, entries, writes, self.experts = LOOPS, 0, [], []
        for _ in range(max(1, runs * architecture.annotated)):
            expert = Ring(most, most, reach=1, offset=slots, queue_offset=entries, loop=EXPERT_LOOP)
            writes += [self._add(expert, demos, expert=True)] if demos and self.demo_steps else []
            self.experts.append(expert)
            slots, entries = slots + expert.stored, entries + expert.written

        self.expert_slots, most = slice(LOOPS, slots), max(1, 2 * env_steps)
        self.rings: list[Ring] = []
        for size in np.repeat(np.maximum(capacities, 1), runs).tolist():
            room = min(size, most), min(slots_for(size), most)
            self.rings.append(Ring(*room, reach=size // 4, offset=slots, queue_offset=entries, loop=LEARNER_LOOP))
            entries, slots = entries + room[0], slots + room[1]

        self.frames: FrameStore | None = None
        if spaces.images:
            if demos and demos.frames.size:
                frames = _images(demos, writes[0])
            shown = np.zeros((0, spaces.pixels), np.uint8) if frames is None else frames
            self.frames = FrameStore(architecture, shown, (LOOPS, self.expert_slots.stop, slots), device)
        self.steps = torch.empty(slots, sum(self.widths), device=device)
        self.links = torch.empty(slots, 2, dtype=torch.int32, device=device)
        self.queue = torch.zeros(max(2, entries), dtype=torch.int32, device=device)
        episodes = np.concatenate(([[LEARNER_LOOP, 1], [EXPERT_LOOP, 1]], *map(_episodes, self.experts)))
        self.episodes = torch.tensor(episodes, dtype=torch.int32, device=device)
        """For each expert slot, its episode's first transition and length."""
        self.expert_counts = torch.tensor([self.demo_steps, expert.written], device=device)
        """Expert transitions without and with the absorbing state's loops."""
        self.expert_offsets = torch.tensor([[ring.queue_offset] for ring in self.experts], device=device)
        self.bounds = torch.zeros(4, 2, runs, 1, dtype=torch.int64, device=device)
        """For each ring and run: where its queue lies, its capacity, its oldest entry's number and its length."""
        self.steps[:LOOPS] = 0
        self.steps[:LOOPS, -2] = self.steps[EXPERT_LOOP, -1] = 1
        self.links[:LOOPS] = torch.arange(LOOPS)[:, None]
        self._write(writes)

    @property
    def tables(self) -> list[Tensor]:
        """The tensors whose length depends on the budget or the demonstrations."""
        return [self.steps, self.links, self.queue, self.episodes, *([self.frames.codes] if self.frames else [])]

    @property
    def tensors(self) -> list[Tensor]:
        """All that drawing and reading use."""
        return [*self.tables, self.expert_counts, self.expert_offsets, self.bounds, *self.scaling.buffers()]

    # Writing

    def add(self, rows: Rows, ring: int = REPLAY, vision: Vision | None = None) -> None:
        """Store rows. One that continues its environment's previous row is linked to it, so windows cross rounds.

        Their images are described by `vision`.
        """
        order = np.argsort(rows.run, kind="stable")
        shares = np.split(order, np.bincount(rows.run, minlength=self.runs).cumsum()[:-1])
        own = {run: rows.take(share) for run, share in enumerate(shares) if len(share)}
        writes = {run: self._add(self.rings[ring * self.runs + run], own[run], expert=False) for run in own}
        self._write(list(writes.values()))
        if self.frames and vision:
            for run, written in writes.items():
                self.frames.write(written.steps[0], _images(own[run], written))
            self._describe(vision, [writes[run].steps[0] if run in writes else [] for run in range(self.runs)])

    def _add(self, ring: Ring, rows: Rows, *, expert: bool) -> Writes:
        if not rows.action.size:  # they will be inferred
            rows = rows._replace(action=np.zeros((len(rows.obs), self.widths[1]), np.float32))
        rows = with_checksums(rows) if self.architecture.spaces.images else rows
        return ring.add(rows, expert=expert, absorbing=self.architecture.absorbing)

    def calibrate(self, vision: Vision) -> None:
        """Calibrate the cameras, unless they are, on the demonstrations' images or else on the learners' so far."""
        if not self.frames or vision.calibrated:
            return
        expert, count = len(self.frames.shown) > 0, max(128, 8 * self.frames.chunk)
        uniform = (torch.arange(count, device=self.steps.device) / count).expand(self.runs, -1)
        if expert or any(ring.stored for ring in self.rings):
            index = self.expert_index(uniform, absorbing=False) if expert else self.policy_index(uniform)
            vision.calibrate(self.frames.images(self.lagged(index), expert=expert))

    def describe(self, vision: Vision) -> None:
        """Describe every stored image afresh, after `vision` has changed."""
        if self.frames and len(self.frames.shown):
            self._describe(vision, [ring.slot(ring.held) for ring in self.experts], expert=True)
        for rings in self.rings[: self.runs], self.rings[self.runs :]:
            self._describe(vision, [ring.slot(ring.held) for ring in rings])

    @torch.no_grad()
    def _describe(self, vision: Vision, slots: Sequence[Any], *, expert: bool = False) -> None:
        """`slots` holds each run's. Short lists are filled up with the absorbing state, whose images nothing reads."""
        store, most = self.frames, max(map(len, slots), default=0)
        if not (store and most):
            return
        filled = np.array([np.pad(own, (0, most - len(own)), constant_values=LEARNER_LOOP) for own in slots], np.int64)
        index, (sights, embeddings) = torch.from_numpy(filled).to(self.steps.device), store.codes.split(store.widths, 1)
        for piece in index.split(store.chunk, 1):
            embeddings[piece] = vision.embed(store.images(piece, expert=expert))
        for piece in index.split(DESCRIBED_AT_ONCE, 1):
            sights[piece] = vision.describe(embeddings[self.lagged(piece)])

    def annotate(self, slots: Tensor, columns: Tensor, obs: Tensor, action: Tensor | None) -> None:
        """Overwrite some `columns` of the observations in `slots`, and the actions that led to them."""
        obs_dim, vector = self.architecture.spaces.obs_dim, columns < self.architecture.spaces.obs_dim
        self.steps[slots[..., None], columns[vector]] = obs[..., vector]
        if self.frames:
            self.frames.codes[slots[..., None], columns[~vector] - obs_dim] = obs[..., ~vector]
        if action is not None:
            self.steps.split(self.widths, 1)[1][slots] = action.float()

    def _write(self, writes: Sequence[Writes]) -> None:
        for table, parts in zip((self.steps, self.links, self.queue), zip(*writes, strict=True), strict=False):
            index, values = (torch.from_numpy(np.concatenate(column)) for column in zip(*parts, strict=True))
            table[index.to(table.device)] = values.to(table)
        bounds = [(ring.queue_offset, ring.capacity, ring.first, ring.written - ring.first) for ring in self.rings]
        self.bounds.copy_(torch.tensor(bounds).view(2, self.runs, 1, 4).movedim(-1, 0))

    # Drawing

    def expert_index(self, uniform: Tensor, *, absorbing: bool = True) -> Tensor:
        """Transitions of the demonstrations, and unless `absorbing` is false also the loops after their ends."""
        return _take(self.queue, self.expert_offsets + (uniform * self.expert_counts[int(absorbing)]).long()).long()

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
        if self.frames:
            obs = torch.cat((obs[..., :-1], _take(self.frames.codes, index)[..., : self.frames.widths[0]]), -1)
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

    def lagged(self, slots: Tensor, lags: Sequence[int] = ()) -> Tensor:
        """The slots so many steps earlier, [..., lags]; by default the cameras' lags. An episode's first repeats."""
        lags = lags or self.architecture.lags
        earlier = self._follow(slots, BEFORE, max(lags) + 1)
        return torch.stack([earlier[lag] for lag in lags], -1)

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
        history = self.stored(self.lagged(index, range(self.architecture.history)[::-1]))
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
        state = {name: table.to("cpu", copy=True).numpy() for name, table in self._annotations().items()}
        for name, ring in self._named_rings().items():
            slots = torch.from_numpy(ring.slot(ring.held)).to(self.steps.device)
            steps = self.steps[slots].cpu().numpy()
            own = ring.state() | {"steps": steps}
            if self.frames:
                own["codes"] = self.frames.codes[slots].cpu().numpy()
                own["older_frames"], own["newer_frames"] = self.frames.pieces(ring.slot(ring.held))
            state |= {f"{name}.{key}": value for key, value in own.items()}
        return state

    def load_state(self, state: dict[str, np.ndarray]) -> None:
        """Take the place of all that the rings hold. They may be larger or smaller than those that were saved."""
        for name, ring in self._named_rings().items():
            own = {key.removeprefix(f"{name}."): value for key, value in state.items() if key.startswith(f"{name}.")}
            writes = ring.load(own, self.widths[0])
            self._write([writes])
            if self.frames and len(slots := writes.steps[0]):  # a smaller ring takes only the newest
                self.frames.codes[torch.from_numpy(slots)] = torch.tensor(own["codes"][-len(slots) :]).to(self.steps)
                older, newer = own["older_frames"], own["newer_frames"][-len(slots) :]
                self.frames.write(slots[-len(newer) :], newer)
                self.frames.write(slots[: -len(newer)], older[len(older) + len(newer) - len(slots) :])
        for name, table in self._annotations().items():
            table.copy_(torch.tensor(state[name]))

    def _annotations(self) -> dict[str, Tensor]:
        """What the runs have written about the demonstrations."""
        tables = {"expert.steps": self.steps[self.expert_slots]} if self.architecture.incomplete else {}
        return tables | ({"expert.codes": self.frames.codes[self.expert_slots]} if self.frames else {})

    def clear(self) -> None:
        """Empty the rings, and keep the demonstrations."""
        for ring in self.rings:
            ring.clear()
        self._write([])

    def _named_rings(self) -> dict[str, Ring]:
        return {f"{ring}.{run}": self.rings[ring * self.runs + run] for ring, run in np.ndindex(2, self.runs)}


def windows_of(rows: Rows, scaling: Scaling, vision: Vision | None = None) -> Batch:
    """The window that starts at each of `rows`, as [1, N]. History and chunks come from rows that follow on."""
    replay = Replay(scaling, rows)
    if vision:
        replay.describe(vision)
    return replay[replay.demo_index()]


def _take(table: Tensor, index: Tensor) -> Tensor:
    return table.index_select(0, index.flatten()).view(*index.shape, *table.shape[1:])


def _images(rows: Rows, writes: Writes) -> np.ndarray:
    return np.concatenate((rows.frames, rows.next_frames))[writes.sources]


def _episodes(expert: Ring) -> np.ndarray:
    """The demonstrations lie episode after episode, each behind the step that holds its first observation."""
    held = expert.held
    starts = held[expert.links[held, BEFORE] == held]
    sizes = np.diff(starts, append=expert.stored)
    return np.stack((expert.offset + starts + 1, sizes - 1), 1).repeat(sizes, 0)
