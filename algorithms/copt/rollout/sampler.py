"""Training rollouts for a stack of runs.

A request says everything about the steps to take, including how far each episode has come. A sampler's live
environments are therefore only a cache: a new sampler, after a crash or a resume, replays the episode's actions and
returns the same rows. A vector environment cannot be replayed, and starts new episodes instead.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from copt.core.agent import Weights
from copt.core.batch import Rows
from copt.core.draws import derive_seed
from copt.core.explorer import Explorer
from copt.core.networks import Architecture
from copt.envs import EnvSpec
from copt.envs.failures import Failure
from copt.envs.flat import FlatEnv
from copt.envs.simulators import EnvList, Simulator, Simulators, Transitions
from copt.envs.states import observe, set_state
from copt.rollout.loop import Observer, rollout

TaskSignal = Literal["reward", "success"] | None
"""What the environment contributes to `Rows.reward`. An imitator gets nothing unless it has a `task_weight`."""

_NOTHING = np.zeros(0, np.float32)


class ExpertStarts(NamedTuple):
    """Moments of the demonstrations at which an episode can start."""

    state: np.ndarray
    obs: np.ndarray | None
    """As recorded: sensors that depend on the previous action cannot be rebuilt from the state."""
    elapsed: np.ndarray
    frames: np.ndarray | None = None
    """As recorded too. Either may be None if `copt.envs.states.can_observe` holds for the environment."""

    def enter(self, env: FlatEnv, row: int) -> np.ndarray:
        """Move an environment that has just been reset to one of these moments, and return its packed observation."""
        set_state(env, self.state[row], int(self.elapsed[row]))
        spaces = env.spaces
        whole = self.obs is not None and (self.frames is not None or not spaces.images)
        packed = np.zeros(spaces.row_dim, np.float32) if whole else observe(env)
        if self.obs is not None:
            packed[: spaces.obs_dim] = self.obs[row]
        if self.frames is not None:
            packed[spaces.obs_dim :] = self.frames[row]
        return packed


class Cursor(NamedTuple):
    """Where one environment stands: its episode's number, the actions taken in it, and what the policy remembers."""

    episode: int
    actions: np.ndarray = _NOTHING
    memory: np.ndarray = _NOTHING


@dataclass(frozen=True)
class Stream:
    """One environment of one run, and the way its episodes start and are cut short."""

    run: int
    env: int
    for_reward: bool
    """Whether its rollouts serve the reward alone."""
    seed: int
    cut_share: float
    cut_steps: int
    expert_resets: float

    @property
    def name(self) -> str:
        """What tells it from the run's other streams."""
        return f"{'reward' if self.for_reward else 'env'}{self.env}"

    @property
    def key(self) -> str:
        """What tells it from every other stream of the stack."""
        return f"{self.run}.{self.name}"

    def generator(self, *keys: int | str) -> np.random.Generator:
        """Random numbers that depend only on the run's seed, the stream's name and `keys`."""
        return np.random.default_rng(derive_seed(self.seed, self.name, *keys))


@dataclass(frozen=True, kw_only=True)
class RolloutSetup:
    """What stays the same for all rollouts of a stack."""

    spec: EnvSpec
    architecture: Architecture
    scaling: Weights
    task_signal: TaskSignal = None
    starts: ExpertStarts | None = None
    shared_simulator: bool = False
    """Whether a process can hold only one copy of the environment."""
    isolate: bool = False
    """Report an environment's exception as its run's failure, so that the rest of a stack can go on."""


@dataclass(frozen=True)
class SampleRequest:
    """One worker's share of a round. `streams` holds equally many environments for each run in `weights`, in order."""

    weights: Weights
    streams: tuple[Stream, ...]
    cursors: list[Cursor | None]
    steps: list[int]
    env_steps: int
    random: bool


class Sample(NamedTuple):
    """The rows of a request, where its streams then stand by key, and the runs whose environment failed."""

    rows: Rows | None
    cursors: dict[str, Cursor]
    failures: dict[int, Failure]


class Sampler:
    """Takes the steps that requests ask for, in simulators that it keeps between them."""

    def __init__(self, setup: RolloutSetup, simulators: Simulators, observer: Observer | None = None) -> None:
        self.setup, self.simulators, self.observer = setup, simulators, observer
        self._episodes: dict[tuple[Stream, ...], _Episodes] = {}

    def sample(self, request: SampleRequest) -> Sample:
        """The same request always gives the same rows, if the environment follows its seeds."""
        if request.streams not in self._episodes:
            rewards = self.observer is not None or self.setup.task_signal == "reward"
            simulator = self.simulators.for_training(len(request.streams), rewards=rewards)
            if self.observer:
                self.observer.opened(simulator)
            self._episodes[request.streams] = _Episodes(self.setup, request.streams, simulator, self.observer)
        return self._episodes[request.streams].sample(request)


class _Episodes:
    """The episodes under way in one simulator, with a slot for each stream."""

    def __init__(
        self, setup: RolloutSetup, streams: Sequence[Stream], simulator: Simulator, observer: Observer | None
    ) -> None:
        self.setup, self.streams, self.simulator, self.observer = setup, streams, simulator, observer
        self.runs, self.envs = np.array([[stream.run, stream.env] for stream in streams]).T
        self.run_count = len(set(self.runs))
        self.explorer = Explorer(setup.architecture, setup.scaling, self.run_count, len(streams) // self.run_count)
        self.numbers = [-1] * len(streams)
        self.actions: list[list[np.ndarray]] = [[] for _ in streams]
        """Of each slot's episode so far, in pieces."""
        self.surplus: Rows | None = None
        """Rows that a vector environment took beyond what was asked for. They open the next round."""
        self.until_cut = np.inf
        """The steps until all slots are reset together, in a vector environment that cannot reset them singly."""
        self.owed = np.zeros(len(streams), np.int64)
        self.failures: dict[int, Failure] = {}
        simulator.on_error = self._fail

    def sample(self, request: SampleRequest) -> Sample:
        self.explorer.load(request.weights)
        self.owed, self.failures = np.array(request.steps), {}
        if isinstance(self.simulator, EnvList):
            rows, cursors = self._sample_list(self.simulator, request)
        else:
            rows, cursors = self._sample_vector(request)
        if rows is not None and self.failures:
            rows = rows.take(~np.isin(rows.run, list(self.failures)))
        return Sample(rows, cursors, self.failures)

    def _fail(self, slot: int, error: Exception) -> None:
        if not self.setup.isolate:
            raise error
        self.failures.setdefault(int(self.runs[slot]), Failure.of(error))
        self.owed[self.runs == self.runs[slot]] = 0

    # Separate environments

    def _sample_list(self, simulator: EnvList, request: SampleRequest) -> tuple[Rows | None, dict[str, Cursor]]:
        slots, steps, cursors = np.flatnonzero(self.owed).tolist(), [], {}
        for group in [[slot] for slot in slots] if simulator.shared else [slots]:
            for slot in group:
                self._seek(simulator, slot, request.cursors[slot] or Cursor(0))
            owing = partial(self._owing, np.isin(np.arange(simulator.size), group))
            for step in rollout(simulator, _Acting(self, request, group), owing, self.observer):
                steps.append(self._kept(step))
                for slot, action in zip(step.slots.tolist(), step.action, strict=True):
                    self.actions[slot].append(action[None])
                    self.owed[slot] -= 1
                self._start_next(step)
            for slot in group:
                taken = np.concatenate(self.actions[slot]) if self.actions[slot] else _NOTHING
                self.actions[slot] = [taken] if len(taken) else []
                cursors[self.streams[slot].key] = Cursor(self.numbers[slot], taken, self.explorer.state(slot))
        return self._rows(steps), cursors

    def _owing(self, among: np.ndarray) -> np.ndarray:
        return among & (self.owed > 0)

    def _seek(self, simulator: EnvList, slot: int, cursor: Cursor) -> None:
        """Bring a slot to `cursor`, by replaying its episode unless it is there already."""
        [taken] = self.actions[slot] or [_NOTHING]
        there = self.numbers[slot] == cursor.episode and np.array_equal(taken, cursor.actions)
        if not there or simulator.envs[slot].interrupted:
            self._start({slot: cursor.episode})
            self.actions[slot] = [cursor.actions] if len(cursor.actions) else []
            only = np.arange(simulator.size) == slot

            def recorded(acting: np.ndarray) -> np.ndarray:
                return np.repeat(cursor.actions[simulator.steps[slot], None], simulator.size, 0)

            def behind() -> np.ndarray:
                return self._owing(only) & (simulator.steps < len(cursor.actions))

            for step in rollout(simulator, recorded, behind):
                if self._start_next(step):  # it does not repeat itself, and has ended sooner this time
                    return
        self.explorer.restore(slot, cursor.memory)

    # A vector environment

    def _sample_vector(self, request: SampleRequest) -> tuple[Rows | None, dict[str, Cursor]]:
        simulator, slots = self.simulator, range(self.simulator.size)
        if self.numbers[0] < 0 or simulator.env.interrupted:
            self._start({slot: cursor.episode + 1 if cursor else 0 for slot, cursor in enumerate(request.cursors)})
        steps, idle = [], 0
        taken = np.zeros(self.runs.max() + 1, np.int64)
        if self.surplus is not None:
            taken += np.bincount(self.surplus.run, minlength=len(taken))

        def short() -> np.ndarray:
            return (taken < np.bincount(self.runs, self.owed))[self.runs]

        for step in rollout(simulator, _Acting(self, request, slots), short, self.observer):
            steps.append(self._kept(step))
            idle = 0 if short()[step.slots].any() else idle + 1
            taken += np.bincount(self.runs[step.slots], minlength=len(taken))
            self._start_next(step)
            self.until_cut -= 1
            # Idle runs have all their slots waiting for episodes that the simulator never ends.
            if self.until_cut <= 0 or idle > simulator.env.limit:
                self._start({slot: number + 1 for slot, number in enumerate(self.numbers)})
        cursors = {stream.key: Cursor(number) for stream, number in zip(self.streams, self.numbers, strict=True)}
        if not (parts := [part for part in (self.surplus, self._rows(steps)) if part is not None]):
            return None, cursors
        rows, due, kept = Rows.join(parts), [], []
        for run in np.unique(self.runs):
            own, asked = np.flatnonzero(rows.run == run), self.owed[self.runs == run].sum()
            due.append(own[:asked])
            kept.append(own[asked:][-simulator.size :])
        self.surplus = rows.take(np.concatenate(kept))
        return rows.take(np.concatenate(due)), cursors

    # Both

    def _start_next(self, step: Transitions) -> bool:
        """Start the next episode wherever one has ended, and say whether any has."""
        ended = step.slots[step.terminated | step.truncated].tolist()
        if ended:
            self._start({slot: self.numbers[slot] + 1 for slot in ended})
        return bool(ended)

    def _start(self, numbers: dict[int, int]) -> None:
        """Start the episode of the given number in each slot. Its seed, cut and start depend on that number alone."""
        simulator, starts, limit = self.simulator, self.setup.starts, self.simulator.env.limit
        generators = {slot: self.streams[slot].generator("episode", number) for slot, number in numbers.items()}
        simulator.reset(list(numbers), [int(rng.integers(1 << 31)) for rng in generators.values()])
        for slot, rng in generators.items():
            stream = self.streams[slot]
            self.numbers[slot], self.actions[slot] = numbers[slot], []
            self.explorer.reset(slot)
            cut = min(stream.cut_steps, limit) if rng.random() < stream.cut_share else limit
            if starts is not None and rng.random() < stream.expert_resets and isinstance(simulator, EnvList):
                try:
                    simulator.obs[slot] = starts.enter(simulator.envs[slot], int(rng.integers(len(starts.state))))
                except Exception as error:
                    self._fail(slot, error)
            if stream.env and stream.cut_share and not numbers[slot]:
                cut = 1 + int(rng.integers(cut))  # or all environments would be at the same stage of their episodes
            if simulator.resets_singly:
                simulator.cuts[slot] = cut
            elif slot == 0 and len(numbers) == simulator.size:
                self.until_cut = cut if cut < limit else np.inf

    def _kept(self, step: Transitions) -> tuple[np.ndarray, ...]:
        """The columns of a step. With cameras, its observations are vectors, and their frames follow as uint8."""
        spaces = self.simulator.env.spaces
        if not spaces.images:
            return step[:-1]
        (obs, frames), (next_obs, next_frames) = spaces.split(step.obs), spaces.split(step.next_obs)
        return *step._replace(obs=obs, next_obs=next_obs)[:-1], frames, next_frames

    def _rows(self, steps: list[tuple[np.ndarray, ...]]) -> Rows | None:
        """A time limit or a cut ends the episode but is no termination."""
        if not steps:
            return None
        columns = map(np.concatenate, zip(*steps, strict=True))
        slots, obs, action, next_obs, reward, terminated, truncated, success, *frames = columns
        signal = {"reward": reward, "success": success > 0, None: np.zeros(len(slots))}[self.setup.task_signal]
        for slot in np.unique(slots[~np.isfinite(signal)]):
            self._fail(slot, FloatingPointError(f"The environment {self.setup.spec.id} returned a non-finite reward."))
        last = terminated | truncated
        owners = self.runs[slots], self.envs[slots]
        return Rows(obs, action, next_obs, signal.astype(np.float32), terminated, last, *owners, *frames)


class _Acting:
    """The exploring policy for one round. Each stream has its own noise, whichever worker holds it."""

    def __init__(self, episodes: _Episodes, request: SampleRequest, slots: Sequence[int]) -> None:
        self.simulator, self.explorer, self.random = episodes.simulator, episodes.explorer, request.random
        self.noise = self._noise(request, slots)

    def _noise(self, request: SampleRequest, slots: Sequence[int]) -> Iterator[np.ndarray]:
        generators = {slot: request.streams[slot].generator(request.env_steps) for slot in slots}
        shape = max(request.steps), self.explorer.noise_width
        while True:
            block = np.zeros((shape[0], self.simulator.size, shape[1]), np.float32)
            for slot, rng in generators.items():
                block[:, slot] = rng.random(shape, np.float32)
            yield from block

    def __call__(self, acting: np.ndarray) -> np.ndarray:
        return self.explorer.act(self.simulator.obs, next(self.noise), random=self.random, active=acting)
