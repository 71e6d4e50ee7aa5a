"""Decides which episodes ended in a termination. Files often flag a time limit as one, or flag nothing."""

from dataclasses import replace

import numpy as np

from copt.demos.dataset import TERMINATED, Demos
from copt.demos.diagnose import Diagnosis
from copt.demos.replay import Replay
from copt.envs.flat import FlatEnv

MAX_REPLAYED_ENDINGS = 2000


def judge_by_length(demos: Demos, env: FlatEnv) -> np.ndarray:
    """[E] bool: the file's flags, except at the time limit and in environments that never terminate."""
    return demos.likely_terminated() & (demos.episodes.steps != env.limit) & env.spaces.terminates


def judge_by_replay(
    terminated: np.ndarray, replay: Replay, diagnosis: Diagnosis
) -> tuple[np.ndarray, dict[int, tuple[np.ndarray, np.ndarray]]]:
    """Overrule `terminated` wherever the simulator can take the episode's last step.

    Also returns the observation and state that it reached, for terminations whose final observation is missing.
    """
    episodes, repeat = replay.episodes, diagnosis.reading.repeat
    last_rows, last_steps = episodes.obs_edges[:-1] + episodes.steps - 1, episodes.step_edges[1:] - 1
    verdicts, finals = terminated.copy(), {}
    for i, (row, step) in enumerate(zip(last_rows[:MAX_REPLAYED_ENDINGS], last_steps, strict=False)):
        outcome = replay.step(row, episodes.action[step], repeat)
        if episodes.has_final[i] and not diagnosis.replays(outcome.obs[-1], row):
            continue
        verdicts[i] = outcome.terminated[-1]
        if (
            verdicts[i]
            and episodes.steps[i] > 1
            and replay.step(row - 1, episodes.action[step - 1], repeat).terminated[-1]
        ):
            return terminated, {}  # the recording went on past a termination, so its ends follow another rule
        if verdicts[i] and not episodes.has_final[i]:
            finals[i] = outcome.obs[-1], outcome.state
    return verdicts, finals


def with_endings(demos: Demos, terminated: np.ndarray, finals: dict[int, tuple[np.ndarray, np.ndarray]]) -> Demos:
    """Store the verdicts, and append the given final observations and states to their episodes."""
    episodes = replace(demos.episodes, ending=terminated * TERMINATED)
    if finals:
        which, has_final = list(finals), episodes.has_final.copy()
        has_final[which] = True
        at, (obs, state) = episodes.obs_edges[1:][which], zip(*finals.values(), strict=True)
        episodes = replace(
            episodes,
            obs=np.insert(episodes.obs, at, obs, axis=0),
            state=None if episodes.state is None else np.insert(episodes.state, at, state, axis=0),
            has_final=has_final,
        )
    return replace(demos, episodes=episodes)
