"""A few seconds of the simulator's own behaviour, gathered with nothing but `reset` and `step`."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from itertools import count, cycle
from typing import NamedTuple, TextIO

import numpy as np

from copt.demos.conversions import action_bounds
from copt.demos.dataset import Episode, Episodes
from copt.envs.failures import EnvironmentExit, describe
from copt.envs.flat import FlatEnv
from copt.errors import InputError
from copt.spaces import Spaces

STEPS, MAX_EPISODES = 3000, 300
FEW_STARTS, MANY_STARTS = 60, 200
"""Resets beyond the first number are made only while they are cheap."""
MAX_CPU_SECONDS, MAX_SECONDS = 5.0, 20.0
"""A slower simulator gives fewer steps. The second limit is for one that computes in another process."""
MAX_STEP_SECONDS, MAX_FAILURES = 10.0, 5
SEED = 30_000
MIRRORED_FROM = 0.25
SCHEDULE = ((0.0, 250), (0.3, 60), (1.0, 40), (0.1, 100), (0.6, 40), (0.3, 60), (1.0, 40))
"""For each episode in turn: the share of random action that is mixed into a recording's, and the most steps."""


class Probe(NamedTuple):
    """What the simulator did."""

    starts: np.ndarray
    episodes: Episodes | None
    """None if it took no step."""
    failure: str | None = None
    """The last error that it raised."""


def run_probe(env: FlatEnv, spaces: Spaces, recorded: Episodes) -> Probe:
    """Play the recorded actions (or random ones) from fresh starts, with more or less noise, and then reset some more.

    The recorded actions take the simulator near the recorded states, and the noise shows what each action does.
    The noise stays within the bounds of `spaces`.
    """
    rng, cpu, wall = np.random.default_rng(0), time.process_time(), time.monotonic()

    def spent() -> float:
        return max((time.process_time() - cpu) / MAX_CPU_SECONDS, (time.monotonic() - wall) / MAX_SECONDS)

    starts: list[np.ndarray] = []
    failures: list[str] = []
    seeds, played, steps = count(SEED), [], 0
    turns = zip(cycle(SCHEDULE), cycle(rng.permutation(len(recorded))), strict=False)
    with redirect_stdout(_nowhere()):
        while len(failures) < MAX_FAILURES and (not starts or spent() < 1):
            stepping = steps < STEPS and len(starts) < MAX_EPISODES and (not starts or spent() < 0.8)
            if not stepping and len(starts) >= (MANY_STARTS if spent() < 0.4 else FEW_STARTS):
                break
            (noise, most), index = next(turns)
            actions = recorded[index].action[:most] if recorded.action.size else _wandering(most, spaces, rng)
            actions = _perturbed(actions, noise, spaces, rng)
            obs, rewards = [], []
            try:
                obs.append(env.reset(seed=next(seeds))[0])
                for action in actions if stepping else ():
                    with _time_limit(MAX_STEP_SECONDS):
                        seen, reward, terminated, truncated, _ = env.step(action)
                    if not np.isfinite(seen).all():
                        break
                    obs.append(seen)
                    rewards.append(reward)
                    if terminated or truncated or spent() >= 1:
                        break
            except InputError:
                raise
            except Exception as error:  # a simulator may refuse random actions, which says nothing of the data
                lost = isinstance(error, TimeoutError | EnvironmentExit)
                failures += [describe(error)] * (MAX_FAILURES if lost else 1)
            starts += obs[:1]
            if rewards and np.isfinite(obs[0]).all():
                played.append(Episode(np.array(obs), actions[: len(rewards)], np.array(rewards)))
            steps += len(rewards)
    finite = np.array([start for start in starts if np.isfinite(start).all()])
    return Probe(finite, Episodes.join(list(played)) if played else None, failures[-1] if failures else None)


def _wandering(steps: int, spaces: Spaces, rng: np.random.Generator) -> np.ndarray:
    """Random actions that are each held for a while, in place of recorded ones."""
    (low, high), shape = action_bounds(spaces), (steps, *spaces.action_shape)
    drawn = (
        rng.integers(spaces.branches or spaces.choices, size=shape)
        if spaces.discrete
        else rng.uniform(low, high, shape)
    )
    return np.repeat(drawn, rng.integers(1, 16), axis=0)[:steps]


def _perturbed(action: np.ndarray, noise: float, spaces: Spaces, rng: np.random.Generator) -> np.ndarray:
    if spaces.discrete:
        choice = rng.integers(spaces.branches or spaces.choices, size=action.shape)
        return np.where(rng.random(action.shape) < noise, choice, action)
    low, high = action_bounds(spaces)
    if noise >= MIRRORED_FROM:  # so that the probe also goes where the file does if a column of it is inverted
        action = np.where(rng.random(len(low)) < 0.5, low + high - action, action)
    drawn = rng.uniform(low, high, action.shape)
    # Holding a draw for a while moves a slow system further than fresh draws, which cancel.
    held = np.repeat(drawn, 8, axis=0)[: len(action)]
    drawn = np.where(rng.random(action.shape) < 0.5, drawn, held)
    return ((1 - noise) * action + noise * drawn).astype(np.float32)


@cache
def _nowhere() -> TextIO:
    """Never closed, since a simulator may keep the stream that it first printed to."""
    return open(os.devnull, "w")


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Raise `TimeoutError` in a call that hangs. Only the main thread has an alarm; another's is put back after."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def expire(*_: object) -> None:
        raise TimeoutError(f"a step took over {seconds:g} seconds")

    handler, start = signal.signal(signal.SIGALRM, expire), time.monotonic()
    pending, period = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, pending and max(pending - (time.monotonic() - start), 1e-3), period)
