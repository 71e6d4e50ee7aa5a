"""The tasks, the clock and the evaluation that all learners share. Both virtual environments import this module."""

import json
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from copt.envs import EnvSpec
from copt.rollout.play import Act, play
from copt.scores import score

TARGET = 0.9
EPISODES = 10
EVALUATION_SEED = 1000


class Task(NamedTuple):
    """An environment, the file of its demonstrations, and which of the library's tuned settings GAIL takes."""

    spec: EnvSpec
    demos: str
    tuned_on: str


TASKS = {
    "cartpole-swingup": Task(EnvSpec("dm_control/cartpole-swingup"), "cartpole-swingup.npz", "half_cheetah"),
    "walker-walk": Task(EnvSpec("dm_control/walker-walk"), "walker-walk.npz", "walker"),
    "door": Task(
        EnvSpec("gymnasium_robotics:AdroitHandDoor-v1", max_episode_steps=300), "door-v0_demos.pickle", "half_cheetah"
    ),
}


class Point(NamedTuple):
    """One evaluation, after `seconds` of CPU time and `steps` of interaction."""

    seconds: float
    steps: int
    score: float
    success_rate: float | None


def cpu_seconds() -> float:
    """The CPU time of this process since it started, with that of the compilers that it has run."""
    return sum(os.times()[:4])


class Curve:
    """Evaluates one learner off the clock, and appends each point to `file` as a line of JSON."""

    def __init__(self, spec: EnvSpec, expert_return: float, file: Path) -> None:
        self.spec, self.expert_return, self.file = spec, expert_return, file
        self.last = Point(0.0, -1, -np.inf, None)
        self._evaluating = 0.0
        file.write_text("", "utf-8")

    @property
    def seconds(self) -> float:
        """The CPU time so far, without that of evaluation."""
        return cpu_seconds() - self._evaluating

    @property
    def reached(self) -> bool:
        """Whether the last evaluation reached the target."""
        return self.last.score >= TARGET

    def evaluate(self, act: Act, steps: int) -> None:
        """Add a point for a policy that has learned from `steps` steps. Every policy meets the same starts."""
        seconds = self.seconds
        played = play(act, self.spec, EPISODES, EVALUATION_SEED)
        result = score(float(np.mean([episode.reward.sum() for episode in played])), self.expert_return)
        assert result is not None
        successes = [episode.success for episode in played if episode.success is not None]
        self.last = Point(round(seconds, 1), steps, round(result, 3), float(np.mean(successes)) if successes else None)
        with self.file.open("a", encoding="utf-8") as lines:
            print(json.dumps(self.last._asdict()), file=lines)
        self._evaluating = cpu_seconds() - seconds


def read_curve(file: Path) -> list[Point]:
    """The points that a `Curve` has written."""
    return [Point(**json.loads(line)) for line in file.read_text("utf-8").splitlines()]
