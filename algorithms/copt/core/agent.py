"""The one agent that all methods share. It owns the state of a stack of runs and takes the steps a method declares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from math import lcm
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from copt.core.batch import Batch, Rows
from copt.core.draws import Draws
from copt.core.method import Method
from copt.core.optimisers import Optimiser
from copt.core.programs import Batches, Block, Kernel, Loop, fast_maths
from copt.core.replay import REPLAY, ROLLOUTS, Replay
from copt.core.scaling import Scaling
from copt.core.schedule import Schedule
from copt.core.steps import Context, Networks, Step
from copt.errors import InputError
from copt.spaces import Spaces

PRETRAIN_STRIDE = 250
"""Pretraining advances this many steps a call, so that a caller can report and stop in between."""
COMPILED_PRETRAINING = 50_000
"""Shorter pretraining is over before compiling it would pay."""
THREADED_PRODUCT = 1 << 22
"""Layers with fewer multiplications gain little from threads, and crawl when a thread waits for a busy core."""

Weights = dict[str, np.ndarray]


@dataclass(frozen=True)
class Run:
    method: Method
    seed: int


class Progress(NamedTuple):
    updates: int
    pretrain_updates: int
    pretrained: bool
    weights: Weights
    """Of the actor that explores."""
    losses: dict[str, np.ndarray]
    """The latest of each step, [runs]."""
    concurrent: bool
    """Whether `learn` now spends its time outside Python, so that another thread can sample meanwhile."""


@dataclass(frozen=True)
class Team:
    """This learner's place among several that hold the same weights and rows, and draw different batches."""

    rank: int
    average: Callable[[Sequence[Tensor]], Sequence[Tensor]]


def period_of(steps: Sequence[Step]) -> int:
    """The updates in one block, after which the pattern of steps repeats."""
    return lcm(*(step.every for step in steps))


class Agent:
    def __init__(
        self,
        runs: Sequence[Run],
        spaces: Spaces,
        demos: Rows | None,
        *,
        env_steps: int,
        device: torch.device | str = "cpu",
        compile: bool = False,
        nets: Networks | None = None,
        team: Team | None = None,
    ) -> None:
        """`env_steps` only bounds the replay. `nets`, if given, come from the method's `build`."""
        self.runs, self.team, self.device = runs, team, torch.device(device)
        self.compile = compile and team is None
        self.capture = self.device.type == "cuda" and team is None
        first = runs[0].method
        self.method = method = first.stack([run.method for run in runs], self.device)
        self.one_thread = len(runs) * first.batch_size * max(first.width, first.policy_width) ** 2 < THREADED_PRODUCT
        self.spare_core = self.device.type == "cpu" and self.one_thread and torch.get_num_threads() > 1
        self.schedule = Schedule(first)
        self.nets = (nets or first.build(spaces, [run.seed for run in runs])).to(self.device)
        self.scaling = Scaling(self.nets.architecture)
        if demos is not None and first.scale_inputs:
            self.scaling.fit(torch.from_numpy(demos.obs), first.scale_floor)
        most = env_steps * (1 + self.nets.architecture.absorbing) * first.interacts
        capacities = [max(1, min(size, most)) for size in (first.replay_size, first.reward_cycle[2])]
        self.replay = Replay(self.scaling, demos, len(runs), capacities, self.device)

        self.phases, self.steps, self.cycle_steps = method.pretraining(), method.steps(), method.cycle_steps()
        self.period = period_of(self.steps)
        declared = chain(*(phase.steps for phase in self.phases), self.steps, self.cycle_steps)
        learning = [step for step in declared if step.moves]
        self.optimisers = nn.ModuleDict(
            {
                f"{step.name}-{name}": Optimiser(rule, list(getattr(self.nets, name).parameters()))
                for step in learning
                for name, rule in step.moves.items()
            }
        )
        self.losses = {step.name: torch.zeros(len(runs), device=self.device) for step in learning}
        self.clock = torch.zeros((), dtype=torch.int64, device=self.device)
        self.counts = dict.fromkeys(("pretrain_updates", "updates", "cycles", "env_steps"), 0)
        self._phase_loops: dict[int, Loop] = {}

    # Learning

    def pretrain(self) -> Progress:
        """Advance pretraining by one stride."""
        done = self.counts["pretrain_updates"]
        for index, phase in enumerate(self.phases):
            if done < phase.count:
                period = period_of(phase.steps)
                count = min(-(-PRETRAIN_STRIDE // period) * period, phase.count - done)
                with fast_maths(one_thread=self.one_thread):
                    if index not in self._phase_loops:
                        compile = self.compile and phase.count >= COMPILED_PRETRAINING
                        self._phase_loops = {index: self._loop(f"phase {index}", phase.steps, compile)}
                    self._phase_loops[index].run(done // period, -(-count // period))
                self.counts["pretrain_updates"] += count
                if done + count == phase.count:
                    phase.then(self.nets)
                break
            done -= phase.count
        return self.progress()

    def learn(self, rows: Rows, env_steps: int) -> Progress:
        """Store one round, which brings each run to `env_steps`, and take every update that is then due."""
        counts, schedule = self.counts, self.schedule
        self.replay.add(rows, ROLLOUTS if schedule.for_reward(counts["env_steps"]) else REPLAY)
        counts["env_steps"] = env_steps
        self.update((schedule.updates(env_steps) - counts["updates"]) // self.period)
        if schedule.cycles(env_steps) > counts["cycles"]:
            with fast_maths(one_thread=self.one_thread):
                self._cycle_loop.run(counts["cycles"], 1)
            counts["cycles"] += 1
        return self.progress()

    def update(self, blocks: int) -> None:
        """Take `blocks` times `period` updates, without waiting for the device."""
        if blocks > 0:
            with fast_maths(one_thread=self.one_thread):
                self._update_loop.run(self.counts["updates"] // self.period, blocks)
            self.counts["updates"] += blocks * self.period

    @cached_property
    def _update_loop(self) -> Loop:
        return self._loop("updates", self.steps, self.compile)

    @cached_property
    def _cycle_loop(self) -> Loop:
        return self._loop("cycles", self.cycle_steps, compile=False)

    def _loop(self, name: str, steps: Sequence[Step], compile: bool) -> Loop:
        period, counted = period_of(steps), any(step.name == "critic" for step in steps)
        changes = list(self._tensors().values())
        hyperparameters = [value for value in vars(self.method).values() if isinstance(value, Tensor)]
        hyperparameters += [
            value
            for step in steps
            for rule in step.moves.values()
            for value in (rule.rate, rule.weight_decay)
            if isinstance(value, Tensor)
        ]
        read = (
            *changes,
            *self.nets.buffers(),
            *hyperparameters,
            self.replay.table,
            self.replay.episodes,
            self.replay.starts,
            self.replay.fill,
        )
        state = list({id(tensor): tensor for tensor in read}.values())
        kernels = {step.name: Kernel(partial(self._take, step, not compile), state) for step in steps}
        draw = Kernel(partial(self._draw, period), state)

        def label(draws: Draws) -> Batches:
            columns = draw(draws) if any(step.on_batch for step in steps) else ()
            return [[column[update] for column in columns] for update in range(period)]

        def lane(beside: bool, draws: Draws, batches: Batches) -> None:
            for update, batch in enumerate(batches, 1):
                for step in steps:
                    if step.beside != beside or update % step.every:
                        continue
                    for _ in range(step.repeats):
                        kernels[step.name](draws, *(batch if step.on_batch else ()))
            if counted and not beside:
                self.clock.add_(period)

        keys = [(run.seed, name, self.team.rank if self.team else 0) for run in self.runs]
        compiled = [draw, *kernels.values()] if compile else []
        block = Block(label, partial(lane, True), partial(lane, False))
        loop = Loop(block, keys, changes=changes, compiled=compiled, capture=self.capture)
        if compile and self.spare_core:
            ahead = [draw, *(kernels[step.name] for step in steps if step.beside)]
            behind = [kernels[step.name] for step in steps if not step.beside]
            shared = _touched(ahead) & (_touched(behind) | {id(self.clock)})
            loop.threaded = shared.isdisjoint(map(id, changes))
        return loop

    @torch.no_grad()
    def _draw(self, batches: int, draws: Draws) -> list[Tensor]:
        """Draw and label a whole block at once. Each column is [batches, runs, B, ...]."""
        batch = self.method.draw(Context(self.nets, self.replay, draws, self.clock), batches)
        return [column.unflatten(1, (batches, -1)).transpose(0, 1).contiguous() for column in batch]

    def _take(self, step: Step, fuse: bool, draws: Draws, *columns: Tensor) -> None:
        ctx = Context(self.nets, self.replay, draws, self.clock)
        with torch.enable_grad():
            loss = step.function(ctx, Batch(*columns)) if step.on_batch else step.function(ctx)
            if loss is None:
                return
            if loss.shape != (len(self.runs),):
                raise ValueError(f"The {step.name} loss must have one value for each run, not {tuple(loss.shape)}.")
            optimisers: list[Any] = [self.optimisers[f"{step.name}-{name}"] for name in step.moves]
            weights = [weight for optimiser in optimisers for weight in optimiser.weights]
            gradients = torch.autograd.grad(loss.sum(), weights, materialize_grads=True)
        remaining = iter(self.team.average(gradients) if self.team else gradients)
        for optimiser in optimisers:
            optimiser.step([next(remaining) for _ in optimiser.weights], fuse=fuse)
        self.losses[step.name].copy_(loss.detach())

    # State

    def progress(self) -> Progress:
        pretrained = self.counts["pretrain_updates"] == sum(phase.count for phase in self.phases)
        return Progress(
            int(self.clock),
            self.counts["pretrain_updates"],
            pretrained,
            self.weights("policy")["policy"],
            _to_numpy(self.losses),
            "_update_loop" in vars(self) and (self.capture or (self.compile and self.spare_core)),
        )

    def weights(self, *names: str) -> dict[str, Weights]:
        """Copies of networks' weights. Besides the method's, there are `scaling` and the `deployed` actor."""
        known = dict(self.nets.named_children()) | {"scaling": self.scaling}
        known["deployed"] = known.get("average", self.nets.policy)
        return {name: _to_numpy(known[name].state_dict()) for name in names}

    def _tensors(self) -> dict[str, Tensor]:
        """All that an update changes."""
        return {
            **self.nets.state_dict(prefix="nets.", keep_vars=True),
            **self.optimisers.state_dict(prefix="optimisers.", keep_vars=True),
            **{f"losses.{name}": loss for name, loss in self.losses.items()},
            "clock": self.clock,
        }

    def state(self) -> Weights:
        replay = {f"replay.{key}": value for key, value in self.replay.state_dict().items()}
        tensors = self._tensors() | replay | {f"counts.{key}": torch.tensor(n) for key, n in self.counts.items()}
        return _to_numpy(tensors)

    def load_state(self, state: Weights) -> None:
        """Copies in place, so compiled kernels and graphs stay valid."""
        for key, tensor in self._tensors().items():
            if key not in state or state[key].shape != tensor.shape:
                raise InputError(
                    f"The checkpoint does not fit these settings: its {key} differs. Use its own settings."
                )
            tensor.detach().copy_(torch.tensor(state[key]))
        replay = {key.removeprefix("replay."): value for key, value in state.items() if key.startswith("replay.")}
        self.replay.load_state_dict({key: torch.tensor(value) for key, value in replay.items()})
        self.counts = {key: state[f"counts.{key}"].item() for key in self.counts}


def _touched(kernels: Sequence[Kernel]) -> set[int]:
    return {id(tensor) for kernel in kernels for tensor in kernel.state}


def _to_numpy(tensors: dict[str, Tensor]) -> Weights:
    return {key: value.detach().to("cpu", copy=True).numpy() for key, value in tensors.items()}
