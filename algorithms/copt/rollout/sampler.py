"""Training rollouts for a stack of runs.

An order says everything about the steps to take, including how far each episode has come. A sampler's live
environments are therefore only a cache: a new sampler, after a crash or a resume, replays the episode's actions and
returns the same rows.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from copt.core.agent import Weights
from copt.core.batch import Rows
from copt.core.draws import derive_seed
from copt.core.networks import Architecture
from copt.core.scaling import Scaling
from copt.envs import EnvSpec, episode_limit, make_env
from copt.envs.states import set_state


class ExpertStarts(NamedTuple):
    """Moments of the demonstrations at which an episode can start."""

    state: np.ndarray
    obs: np.ndarray
    """As recorded: sensors that depend on the previous action cannot be rebuilt from the state."""
    elapsed: np.ndarray


class Cursor(NamedTuple):
    """Where one environment stands: its episode's number, and the actions taken in it so far."""

    episode: int = 0
    actions: np.ndarray = np.zeros(0, np.float32)


@dataclass(frozen=True)
class Stream:
    """One environment of one run, and the way its episodes start and are cut short."""

    run: int
    seed: int
    name: str
    cut_share: float
    cut_steps: int
    expert_resets: float

    def noise(self, env_steps: int, steps: int, width: int) -> np.ndarray:
        """Uniforms for the round that starts at `env_steps`."""
        return np.random.default_rng(derive_seed(self.seed, self.name, env_steps)).random((steps, width), np.float32)


@dataclass(frozen=True)
class Setup:
    spec: EnvSpec
    architecture: Architecture
    scaling: Weights
    true_reward: bool
    starts: ExpertStarts | None
    isolate: bool = False
    """Report an environment's exception as its run's failure, so that the rest of a stack can go on."""

    @contextmanager
    def guard(self, failures: dict[int, str], run: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.isolate:
                raise
            failures[run] = f"{type(error).__name__}: {error}"


@dataclass(frozen=True)
class Order:
    """`streams` holds equally many environments for each run in `weights`, run by run."""

    weights: Weights
    streams: list[Stream]
    cursors: list[Cursor]
    steps: list[int]
    env_steps: int
    random: bool


class Sample(NamedTuple):
    rows: dict[Stream, Rows]
    cursors: dict[Stream, Cursor]
    failures: dict[int, str]


def load_weights(network: torch.nn.Module, weights: Weights) -> None:
    network.load_state_dict({key: torch.tensor(value) for key, value in weights.items()})


class _Episode:
    """A live environment, following one stream."""

    def __init__(self, setup: Setup, stream: Stream) -> None:
        self.setup, self.stream = setup, stream
        self.env = make_env(setup.spec, rewards=setup.true_reward)
        self.number = -1
        self.actions: list[Any] = []

    def start(self, number: int) -> None:
        stream, starts = self.stream, self.setup.starts
        rng = np.random.default_rng(derive_seed(stream.seed, stream.name, "episode", number))
        self.number, self.actions = number, []
        self.obs = self.env.reset(seed=int(rng.integers(1 << 31)))[0]
        self.cut = stream.cut_steps if rng.random() < stream.cut_share else episode_limit(self.env)
        if starts is not None and rng.random() < stream.expert_resets:
            row = rng.integers(len(starts.obs))
            set_state(self.env, starts.state[row], int(starts.elapsed[row]))
            self.obs = starts.obs[row]

    def seek(self, cursor: Cursor) -> None:
        if self.number != cursor.episode or not np.array_equal(self.cursor.actions, cursor.actions):
            self.start(cursor.episode)
            for action in cursor.actions:
                self.step(action)

    @property
    def cursor(self) -> Cursor:
        return Cursor(self.number, np.array(self.actions))

    def step(self, action: np.ndarray) -> tuple[Any, ...]:
        """The columns of `Rows`. A time limit or a cut ends the episode but is no termination."""
        obs = self.obs
        self.obs, reward, terminated, truncated, _ = self.env.step(action)
        self.actions.append(action)
        last = terminated or truncated or len(self.actions) >= self.cut
        row = obs, action, self.obs, reward, terminated, last, self.stream.run
        if last:
            self.start(self.number + 1)
        return row


class _Explorer(torch.nn.Module):
    """Raw observations and uniforms, both [runs, environments, ...], to one action for each environment."""

    def __init__(self, actor: torch.nn.Module, scaling: Scaling) -> None:
        super().__init__()
        self.actor, self.scaling = actor, scaling

    def forward(self, obs: torch.Tensor, uniform: torch.Tensor) -> torch.Tensor:
        unit = self.actor(self.scaling.features(obs)).sample(uniform)
        # A run can overflow before the trainer sees it diverge, and must not take the others down.
        return self.scaling.from_unit(unit.nan_to_num()).flatten(0, 1)


class Sampler:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.scaling = Scaling(setup.architecture)
        load_weights(self.scaling, setup.scaling)
        self._explorers: dict[tuple[int, int], tuple[torch.nn.Module, Any]] = {}
        self._episodes: dict[Stream, _Episode] = {}

    def _explorer(self, weights: Weights, runs: int, envs: int) -> Any:
        """Traced, since Python's share of so small a network would cost more than most simulators' steps."""
        if (runs, envs) not in self._explorers:
            architecture = self.setup.architecture
            actor, spaces = architecture.actor(runs).requires_grad_(False), architecture.spaces
            example = torch.zeros(runs, envs, spaces.obs_dim), torch.zeros(runs, envs, spaces.action_dim)
            with warnings.catch_warnings(action="ignore"):  # that the shapes are fixed
                traced = torch.jit.trace(_Explorer(actor, self.scaling), example, check_trace=False)
            self._explorers = {(runs, envs): (actor, traced.forward)}
        network, explore = self._explorers[runs, envs]
        load_weights(network, weights)
        return explore

    @torch.inference_mode()
    @torch.jit.optimized_execution(False)  # it would change rounding after the first few calls
    def sample(self, order: Order) -> Sample:
        runs, longest = len(next(iter(order.weights.values()))), max(order.steps)
        explore = self._explorer(order.weights, runs, len(order.streams) // runs)
        episodes = [self._episode(stream, cursor) for stream, cursor in zip(order.streams, order.cursors, strict=True)]
        width = self.setup.architecture.spaces.action_dim
        uniforms = torch.from_numpy(np.stack([s.noise(order.env_steps, longest, width) for s in order.streams], 1))
        rows: list[list[tuple[Any, ...]]] = [[] for _ in episodes]
        failures: dict[int, str] = {}
        for step, uniform in enumerate(uniforms.unflatten(1, (runs, -1))):
            if order.random:
                actions = self.scaling.from_unit(2 * uniform - 1).flatten(0, 1).numpy()
            else:
                obs = np.array([episode.obs for episode in episodes]).reshape(*uniform.shape[:2], -1)
                actions = explore(torch.from_numpy(obs), uniform).numpy()
            for episode, action, steps, taken in zip(episodes, actions, order.steps, rows, strict=True):
                if step < steps and episode.stream.run not in failures:
                    with self.setup.guard(failures, episode.stream.run):
                        taken.append(episode.step(action))
        fragments = {}
        for stream, taken in zip(order.streams, rows, strict=True):
            if stream.run not in failures:
                with self.setup.guard(failures, stream.run):
                    fragments[stream] = self._fragment(taken)
        return Sample(fragments, {episode.stream: episode.cursor for episode in episodes}, failures)

    def _fragment(self, taken: list[tuple[Any, ...]]) -> Rows:
        rows = Rows(*map(np.array, zip(*taken, strict=True)))
        if not np.isfinite(rows.next_obs).all():
            raise FloatingPointError(f"The environment {self.setup.spec.id} returned a non-finite observation.")
        rows.last[-1] = True
        return rows._replace(reward=rows.reward.astype(np.float32))

    def _episode(self, stream: Stream, cursor: Cursor) -> _Episode:
        if stream not in self._episodes:
            self._episodes[stream] = _Episode(self.setup, stream)
        self._episodes[stream].seek(cursor)
        return self._episodes[stream]

    def close(self) -> None:
        for episode in self._episodes.values():
            episode.env.close()
