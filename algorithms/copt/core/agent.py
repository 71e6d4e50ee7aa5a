"""The one agent that all methods share. It owns the state of a stack of runs and takes the steps a method declares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, takewhile
from math import lcm
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from copt import migrations
from copt.core.architecture import Architecture
from copt.core.batch import Batch, Rows
from copt.core.compile_helpers import start_helpers
from copt.core.draws import Draws
from copt.core.features import meeting_offsets
from copt.core.kernels import Kernel, failure_cause
from copt.core.method import Method
from copt.core.optimisers import Optimiser, cosine
from copt.core.policy import Policy
from copt.core.programs import Batches, Block, Loop, fast_maths
from copt.core.replay import REPLAY, ROLLOUTS, Replay
from copt.core.scaling import Scaling
from copt.core.schedule import Schedule
from copt.core.steps import Context, Networks, Phase, Step
from copt.core.stored import VISION, Weights
from copt.core.vision import Vision
from copt.errors import InputError
from copt.spaces import Spaces

PRETRAIN_STRIDE = 250
"""Pretraining advances this many steps a call, so that a caller can report and stop in between."""
COMPILED_PRETRAINING = 50_000
"""Shorter pretraining is over before compiling it would pay."""
THREADED_PRODUCT = 1 << 22
"""Layers with fewer multiplications gain little from threads, and crawl when a thread waits for a busy core."""
STATE_VERSION = 2


@dataclass(frozen=True)
class Run:
    """One training run: a method with its hyperparameters, and a seed."""

    method: Method
    seed: int


class LearnerStatus(NamedTuple):
    """Where an agent stands after a call."""

    updates: int
    pretrain_updates: int
    pretrained: bool
    weights: Weights
    """Of the actor that explores."""
    losses: dict[str, np.ndarray]
    """The latest of each step, [runs]."""
    concurrent: bool
    """Whether `learn` now spends its time outside Python, so that another thread can sample meanwhile."""
    notices: tuple[str, ...] = ()
    """What the user should be told, such as that compiling failed."""
    compiling: bool = False
    """Whether the next update will first be compiled, or loaded from the cache."""


@dataclass(frozen=True)
class Replica:
    """This learner's place among several that hold the same weights and rows, and draw different batches."""

    rank: int
    average: Callable[[Sequence[Tensor]], Sequence[Tensor]]
    broadcast: Callable[[Tensor], object]
    """Overwrites a tensor with the first learner's."""


class SavedReward(Protocol):
    """What an agent reads of a `LearnedReward`."""

    method: Method
    nets: Networks


def period_of(steps: Sequence[Step]) -> int:
    """The updates in one block, after which the pattern of steps repeats."""
    return lcm(*(step.every for step in steps))


class Agent:
    """The networks, optimisers and replay of a stack of runs, which differ only in seed and scalar hyperparameters."""

    def __init__(
        self,
        runs: Sequence[Run],
        spaces: Spaces,
        demos: Rows | None,
        *,
        env_steps: int,
        frames: np.ndarray | None = None,
        device: torch.device | str = "cpu",
        compile: bool | Literal["auto"] = False,
        architecture: Architecture | None = None,
        nets: Networks | None = None,
        replica: Replica | None = None,
    ) -> None:
        """`env_steps` only bounds the replay. `nets`, if given, come from the method's `build`.

        `frames` holds the images of each observation of the demonstrations, unless their rows do.

        If compiling fails, `compile="auto"` goes on without it and leaves a notice, and `True` raises.
        """
        self.runs, self.replica, self.device = runs, replica, torch.device(device)
        self.compile = replica is None and compile
        self.capture = self.device.type == "cuda" and replica is None
        self.notices: list[str] = []
        first = runs[0].method
        self.method = method = first.stack([run.method for run in runs], self.device)
        self.one_thread = len(runs) * first.batch_size * max(first.width, first.policy_width) ** 2 < THREADED_PRODUCT
        self.cores = torch.get_num_threads() if self.device.type == "cpu" else 1
        self.spare_core = self.one_thread and self.cores > 1
        self._compiling_ahead = False
        self.schedule = Schedule(first)
        nets = nets or first.build(architecture or first.architecture(spaces, demos), [run.seed for run in runs])
        self.nets = nets.to(self.device)
        self.scaling = Scaling(nets.architecture).to(self.device)
        self.replay = Replay(
            self.scaling,
            demos,
            frames=frames,
            runs=len(runs),
            capacities=(first.replay_size, first.reward_cycle[2]),
            env_steps=env_steps * first.interacts,
            device=self.device,
        )
        if demos is not None:
            self._fit_scaling(first, demos)

        self.phases, self.steps, self.cycle_steps = self._phases(method), method.steps(), method.cycle_steps()
        self.refits = method.refits(nets.architecture) if method.interacts else []
        self.period = period_of(self.steps)
        declared = chain(*(phase.steps for phase in self.phases), self.steps, self.cycle_steps)
        learning = [step for step in (*declared, *(refit.step for refit in self.refits)) if step.moves]
        self.optimisers = nn.ModuleDict(
            {
                f"{step.name}-{name}": Optimiser(rule.kind, list(getattr(self.nets, name).parameters()))
                for step in learning
                for name, rule in step.moves.items()
            }
        )
        self.losses = {step.name: torch.zeros(len(runs), device=self.device) for step in learning}
        self.clock = torch.zeros((), dtype=torch.int64, device=self.device)
        self.counts = dict.fromkeys(("pretrain_updates", "pretrain_skipped", "updates", "cycles", "env_steps"), 0)
        self.counts |= {f"{refit.step.name}_{what}": 0 for refit in self.refits for what in ("updates", "at")}
        self.burst = torch.ones(2, device=self.device)
        """The steps of a refit before its present burst, and those in it."""
        self._phase_loops: dict[int, Loop] = {}
        self._refit_loops: dict[int, Loop] = {}
        self.vision: Vision | None = getattr(self.nets, "vision", None)
        if self.vision:
            self.replay.calibrate(self.vision)
        self._describe()

    def _phases(self, method: Method) -> list[Phase]:
        cameras = method.camera_pretraining(self.nets.architecture) if method.needs_demos else []
        return [*cameras, *method.pretraining()]

    def _agree(self) -> None:
        """Landmarks and running statistics follow a learner's own draws, and not the shared gradients."""
        if self.replica:
            for tensor in self.nets.state_dict().values():
                self.replica.broadcast(tensor)

    def _describe(self) -> None:
        if self.vision and self.nets.architecture.clonable:
            self.replay.describe(self.vision)

    def _fit_scaling(self, method: Method, demos: Rows) -> None:
        replay, index = self.replay, self.replay.demo_index()[0]
        obs = replay.stored(replay.before(index)).obs
        if method.scale_inputs:
            offsets = meeting_offsets(demos, self.nets.architecture.differences)
            self.scaling.encoder.fit(obs.contiguous(), method.scale_floor, offsets)
        if self.scaling.actions.relative:
            self.scaling.actions.fit(replay.stored(replay.onward(index, method.chunk)).action, obs)

    @torch.no_grad()
    def adopt(self, policy: Policy, reward: SavedReward | None = None) -> None:
        """Start every run from a saved policy with its scaling, and from its reward if that is this method's kind.

        A method that interacts then skips cloning, which would undo what the policy has learned since it was cloned.
        """
        method, architecture = self.runs[0].method, self.nets.architecture
        if method.architecture_from(policy.architecture, architecture.spaces) != replace(
            architecture, missing=(), actionless=False
        ):
            raise InputError("The policy to start from reads other features than this agent. Use its architecture.")
        self.scaling.load_state_dict(policy.scaling.state_dict())
        _copy_to_each_run(self.nets.policy, dict(policy.actor.named_parameters()))  # but not its exploring noise
        if self.vision:
            _copy_to_each_run(self.vision, policy.get_submodule("vision").state_dict())
            self.replay.describe(self.vision)
        self.method.after_adopting(self.nets)
        if reward is not None and method.reward_networks:
            pairs = [(getattr(self.nets, name), getattr(reward.nets, name, None)) for name in method.reward_networks]
            if type(reward.method) is type(method) and all(_shapes(ours) == _shapes(theirs) for ours, theirs in pairs):
                for name in method.reward_networks:
                    _copy_to_each_run(getattr(self.nets, name), getattr(reward.nets, name).state_dict())
            else:
                self.notices.append("The saved reward is of another method or width, so only the policy was taken.")
        cloning = takewhile(lambda phase: phase.steps[0].name in ("first_vision", "cloning"), self.phases)
        if method.interacts:
            self.counts["pretrain_updates"] = self.counts["pretrain_skipped"] = sum(phase.count for phase in cloning)

    # Learning

    def pretrain(self) -> LearnerStatus:
        """Advance pretraining by one stride."""
        if self.spare_core:
            self._compile_ahead()
        done = self.counts["pretrain_updates"]
        for index, phase in enumerate(self.phases):
            if done < phase.count:
                period = period_of(phase.steps)
                count = min(-(-PRETRAIN_STRIDE // period) * period, phase.count - done)
                with fast_maths(one_thread=self.one_thread and phase.steps[0].name != "first_vision"):
                    if index not in self._phase_loops:
                        self._phase_loops = {index: self._phase_loop(index)}
                    self._phase_loops[index].run(done // period, -(-count // period))
                self._agree()
                self.counts["pretrain_updates"] += count
                if done + count == phase.count:
                    phase.then(self.nets)
                    self._describe()
                break
            done -= phase.count
        return self.progress()

    def learn(self, rows: Rows, env_steps: int) -> LearnerStatus:
        """Store one round, which brings each run to `env_steps`, and take every update that is then due."""
        counts, schedule = self.counts, self.schedule
        self._refit()
        self.replay.add(rows, ROLLOUTS if schedule.for_reward(counts["env_steps"]) else REPLAY, self.vision)
        counts["env_steps"] = env_steps
        self.update((schedule.updates(env_steps) - counts["updates"]) // self.period)
        if schedule.cycles(env_steps) > counts["cycles"]:
            with fast_maths(one_thread=self.one_thread):
                self._cycle_loop.run(counts["cycles"], 1)
            counts["cycles"] += 1
        return self.progress()

    def _refit(self) -> None:
        """Renew the annotations that are due, and then take any pretraining that has been waiting for them."""
        counts, now, due = self.counts, self.counts["env_steps"], False
        for index, refit in enumerate(self.refits):
            name = refit.step.name
            done, last = counts[f"{name}_updates"], counts[f"{name}_at"]
            due = due or now >= self.schedule.next_refit(last, refit.growth)  # each reads what those before it write
            if not due:
                continue
            if self.vision:
                self.replay.calibrate(self.vision)
            count = max(int(refit.per_env_step * (now - last)), refit.first - done)
            self.burst.copy_(torch.tensor([done, max(1, count)]))
            with fast_maths(one_thread=self.one_thread and name != "vision"):
                if index not in self._refit_loops:
                    self._refit_loops[index] = self._refit_loop(index)
                self._refit_loops[index].run(done, count)
                self._agree()
                refit.then(self.nets, self.replay)
            counts[f"{name}_updates"], counts[f"{name}_at"] = done + count, now
        while due and not self._phases_done:
            self.pretrain()

    @property
    def _phases_done(self) -> bool:
        return self.counts["pretrain_updates"] == sum(phase.count for phase in self.phases)

    def _refit_loop(self, index: int) -> Loop:
        def falling(count: Tensor) -> Tensor:
            return cosine(count - self.burst[0], self.burst[1])

        def steps_of(method: Method) -> list[Step]:
            step = method.refits(self.nets.architecture)[index].step
            return [replace(step, moves={name: replace(rule, schedule=falling) for name, rule in step.moves.items()})]

        name = self.refits[index].step.name
        return self._fastest_loop(name, steps_of, name == "completion")

    def update(self, blocks: int) -> None:
        """Take `blocks` times `period` updates, without waiting for the device."""
        if blocks > 0:
            with fast_maths(one_thread=self.one_thread):
                self._update_loop.run(self.counts["updates"] // self.period, blocks)
            self._agree()
            self.counts["updates"] += blocks * self.period

    def _phase_loop(self, index: int) -> Loop:
        long = self.phases[index].count >= COMPILED_PRETRAINING
        return self._fastest_loop(f"phase {index}", lambda method: self._phases(method)[index].steps, long)

    def _compile_ahead(self) -> None:
        if self.compile and self.runs[0].method.interacts and not self._compiling_ahead:
            self._compiling_ahead = True
            build = partial(self._fastest_loop, "updates", lambda method: method.steps(), True)
            start_helpers(build, self.cores, one_thread=self.one_thread)

    @cached_property
    def _update_loop(self) -> Loop:
        self._compile_ahead()
        return self._fastest_loop("updates", lambda method: method.steps(), True)

    @cached_property
    def _cycle_loop(self) -> Loop:
        return self._loop("cycles", self.method, self.cycle_steps, compile=False)

    def _fastest_loop(self, name: str, steps_of: Callable[[Method], Sequence[Step]], worth_compiling: bool) -> Loop:
        if self.compile and worth_compiling:
            try:
                traced = self.runs[0].method.stack([run.method for run in self.runs], self.device, traced=True)
                return self._loop(name, traced, steps_of(traced), compile=True)
            except Exception as error:  # a fault of the method's own comes up again in the plain loop
                if self.compile != "auto":
                    error.add_note(f"Compiling failed: {failure_cause(error)} Set compile to false to run without it.")
                    raise
                self.compile = False
                self.notices.append(f"Compiling failed, so updates run more slowly without it: {failure_cause(error)}")
        return self._loop(name, self.method, steps_of(self.method), compile=False)

    def _loop(self, name: str, method: Method, steps: Sequence[Step], *, compile: bool) -> Loop:
        period, counted = period_of(steps), any(step.name == "critic" for step in steps)
        changes = list(self._tensors().values())
        hyperparameters = [value for value in vars(method).values() if isinstance(value, Tensor)]
        hyperparameters += [
            value
            for step in steps
            for rule in step.moves.values()
            for value in (rule.rate, rule.weight_decay)
            if isinstance(value, Tensor)
        ]
        read = (*changes, *self.nets.buffers(), *hyperparameters, *self.replay.tensors, self.burst)
        state, tables = list({id(tensor): tensor for tensor in read}.values()), self.replay.tables
        kernels = {step.name: Kernel(partial(self._take, step, not compile), state, tables) for step in steps}
        draw = Kernel(partial(self._draw, method, period), state, tables)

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

        keys = [(run.seed, name, self.replica.rank if self.replica else 0) for run in self.runs]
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
    def _draw(self, method: Method, batches: int, draws: Draws) -> list[Tensor]:
        """Draw and label a whole block at once. Each column is [batches, runs, B, ...]."""
        batch = method.draw(Context(self.nets, self.replay, draws, self.clock), batches)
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
        remaining = iter(self.replica.average(gradients) if self.replica else gradients)
        for optimiser, rule in zip(optimisers, step.moves.values(), strict=True):
            optimiser.step(rule, [next(remaining) for _ in optimiser.weights], fuse=fuse)
        self.losses[step.name].copy_(loss.detach())

    # State

    def progress(self) -> LearnerStatus:
        """The counts, the exploring actor's weights and the latest losses. It waits for the device."""
        return LearnerStatus(
            int(self.clock),
            self.counts["pretrain_updates"] - self.counts["pretrain_skipped"],
            self._phases_done or not self.nets.architecture.clonable,
            self.weights("policy")["policy"],
            _to_numpy(self.losses),
            "_update_loop" in vars(self) and (self.capture or (bool(self.compile) and self.spare_core)),
            tuple(self.notices),
            self._phases_done and bool(self.compile) and "_update_loop" not in vars(self),
        )

    def weights(self, *names: str) -> dict[str, Weights]:
        """Copies of networks' weights. Besides the method's, there are `scaling` and the `deployed` actor.

        Both that and the `policy` come with the cameras' networks.
        """
        known = dict(self.nets.named_children()) | {"scaling": self.scaling}
        known["deployed"] = known.get("average", self.nets.policy)
        cameras = _to_numpy(self.vision.state_dict(prefix=VISION)) if self.vision else {}
        return {
            name: _to_numpy(known[name].state_dict()) | (cameras if name in ("policy", "deployed") else {})
            for name in names
        }

    def _tensors(self) -> dict[str, Tensor]:
        """All that an update changes."""
        return {
            **self.nets.state_dict(prefix="nets.", keep_vars=True),
            **self.optimisers.state_dict(prefix="optimisers.", keep_vars=True),
            **{f"losses.{name}": loss for name, loss in self.losses.items()},
            "clock": self.clock,
        }

    def state(self) -> Weights:
        """All that training needs to go on, the scaling included, but not the demonstrations."""
        tensors = self._tensors() | self.scaling.state_dict(prefix="scaling.")
        numbers = {"version": STATE_VERSION} | {f"counts.{key}": count for key, count in self.counts.items()}
        replay = {f"replay.{key}": value for key, value in self.replay.state().items()}
        return _to_numpy(tensors) | replay | {key: np.array(number) for key, number in numbers.items()}

    def load_state(self, state: Weights) -> None:
        """Copies in place, so compiled kernels and graphs stay valid.

        A version 1 state has no scaling, so it must be loaded beside the demonstrations that it was trained on.
        """
        version = state["version"].item() if "version" in state else 1
        if version > STATE_VERSION:
            raise InputError(f"The checkpoint has format version {version}; upgrade copt to read it.")
        tensors = self._tensors() | (self.scaling.state_dict(prefix="scaling.") if version > 1 else {})
        if version == 1:  # it has none, and they are drawn afresh all the time
            tensors.pop("nets.discriminator.landmarks", None)
        for key, tensor in tensors.items():
            if key not in state or state[key].shape != tensor.shape:
                raise InputError(
                    f"The checkpoint does not fit these settings: its {key} differs. Use its own settings."
                )
        for key, tensor in tensors.items():
            tensor.detach().copy_(torch.tensor(state[key]))
        if version == 1:
            self.replay.clear()
            for ring, rows in migrations.replay_from_version_1(state, self.scaling):
                self.replay.add(rows, ring)
        else:
            replay = {key.removeprefix("replay."): value for key, value in state.items() if key.startswith("replay.")}
            self.replay.load_state(replay)
        self.counts = {key: state.get(f"counts.{key}", np.array(0)).item() for key in self.counts}


def _shapes(network: Any) -> list[torch.Size]:
    return [weight.shape[1:] for weight in network.parameters()]


def _copy_to_each_run(stacked: nn.Module, saved: dict[str, Tensor]) -> None:
    for name, ours in stacked.state_dict().items():
        if name in saved:
            ours.unflatten(0, (-1, len(saved[name]))).copy_(saved[name])


def _touched(kernels: Sequence[Kernel]) -> set[int]:
    return {id(tensor) for kernel in kernels for tensor in kernel.state}


def _to_numpy(tensors: dict[str, Tensor]) -> Weights:
    return {key: value.detach().to("cpu", copy=True).numpy() for key, value in tensors.items()}
