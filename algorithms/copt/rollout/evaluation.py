"""Scoring a policy, with diagnostics that need no true reward."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from copt.core.batch import Rows
from copt.core.policy import Policy
from copt.core.scaling import compress
from copt.envs import EnvSpec
from copt.methods.learned_reward import LearnedReward
from copt.rollout.play import play

DIAGNOSTIC_ROWS = 1000
SPREAD_FLOOR = 0.05


@dataclass(frozen=True)
class Reference:
    """A thinned copy of the demonstrations, and of any episodes that training does not see."""

    demos: Rows
    held_out: Rows | None


@dataclass(frozen=True)
class Exam:
    policy: Policy
    reward: LearnedReward | None
    spec: EnvSpec
    episodes: int
    seed: int


class Grade(NamedTuple):
    mean_return: float
    steps: int
    metrics: dict[str, float]
    success_rate: float | None


def score(mean_return: float | None, expert_return: float | None) -> float | None:
    """1 at the expert's return. It is return / expert where the expert's is positive, and always rises with return."""
    if mean_return is None or not expert_return:
        return None
    return mean_return / expert_return if expert_return > 0 else 2 - mean_return / expert_return


def spread_out(count: int) -> np.ndarray:
    """At most `DIAGNOSTIC_ROWS` indices below `count`. They are random, since a stride could lock onto a gait."""
    return np.random.default_rng(0).choice(count, min(count, DIAGNOSTIC_ROWS), replace=False)


def state_distance(visited: np.ndarray, shown: np.ndarray) -> float:
    """The mean distance to the other set's nearest row, averaged both ways, as a root mean square over columns.

    Columns are standardised by `shown` and compressed, in one way for all methods so that their distances compare.
    """
    z = [torch.tensor((obs - shown.mean(0)) / (shown.std(0) + SPREAD_FLOOR)) for obs in (visited, shown)]
    first, second = map(compress, z)
    distances = torch.cdist(first, second) / first.shape[1] ** 0.5
    return float(distances.amin(0).mean() + distances.amin(1).mean()) / 2


def evaluate(exam: Exam, reference: Reference | None) -> Grade:
    policy = exam.policy
    played = play(policy.act, exam.spec, exam.episodes, exam.seed)
    steps = sum(len(episode.reward) for episode in played)
    metrics = {}
    if reference:
        moves = [(episode.obs[:-1], episode.action, episode.obs[1:]) for episode in played]
        visited = [np.concatenate(column)[spread_out(steps)] for column in zip(*moves, strict=True)]
        demos, known = reference.demos, reference.held_out or reference.demos
        unit = policy.scaling.to_unit
        error = unit(policy(torch.tensor(known.obs))) - unit(torch.tensor(known.action))
        metrics["held_out_action_error" if reference.held_out else "demo_action_error"] = float(error.square().mean())
        metrics["state_distance"] = state_distance(visited[0], demos.obs)
        if exam.reward:
            metrics["expert_reward"] = float(exam.reward(demos.obs, demos.action, demos.next_obs).mean())
            metrics["policy_reward"] = float(exam.reward(*visited).mean())
    mean_return = float(np.mean([episode.reward.sum() for episode in played]))
    metrics = {f"diagnostics/{name}": value for name, value in metrics.items()}
    metrics["eval/best_reward"] = float(np.mean([episode.reward.max() for episode in played]))
    metrics["eval/episode_steps"] = steps / len(played)
    reported = any(episode.success is not None for episode in played)
    return Grade(mean_return, steps, metrics, float(np.mean([bool(e.success) for e in played])) if reported else None)
