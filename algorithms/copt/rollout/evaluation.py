"""Scoring a policy, with diagnostics that need no true reward."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from copt.core.batch import Rows
from copt.core.encoder import compress
from copt.core.policy import Policy
from copt.methods.learned_reward import LearnedReward
from copt.rollout.play import Played

COMPARED_STATES = 1000
CONSECUTIVE_ROWS = 5000
SPREAD_FLOOR = 0.05
END_SPREAD_FLOOR = 0.01
"""Lower, since centimetres decide whether an arm has reached its goal."""


@dataclass(frozen=True, kw_only=True)
class Reference:
    """As much of the demonstrations as the diagnostics compare with."""

    demos: Rows
    """Their first rows, in order."""
    held_out: Rows | None
    """The same of the episodes that training does not see."""
    states: np.ndarray
    """Observations from all over them."""
    ends: np.ndarray
    """The last observation of each."""

    @classmethod
    def of(cls, demos: Rows, held_out: Rows | None) -> "Reference":
        """Thin the demonstrations down to a size that can go to every worker."""
        first, ends = np.arange(CONSECUTIVE_ROWS), demos.next_obs[demos.last]
        return cls(
            demos=demos.take(first[: len(demos.obs)]),
            held_out=held_out and held_out.take(first[: len(held_out.obs)]),
            states=_some(demos.obs),
            ends=_some(ends),
        )


class Evaluation(NamedTuple):
    """What some episodes say about a policy."""

    mean_return: float | None
    """None if a reward was not finite."""
    success_rate: float | None
    """The share of episodes that succeeded at any step; None if the environment reports no success."""
    steps: int
    metrics: dict[str, float]
    terminations: int
    longest: int
    """The steps of the longest episode."""
    identical: bool
    """Whether there were several episodes and all were the same."""


def state_distance(visited: np.ndarray, shown: np.ndarray) -> float:
    """The mean distance to the other set's nearest row, averaged both ways, as a root mean square over columns.

    Columns are standardised by `shown` and compressed, in one way for all methods so that their distances compare.
    """
    distances = _distances(visited, shown, shown, SPREAD_FLOOR)
    return float(distances.amin(0).mean() + distances.amin(1).mean()) / 2


def end_distance(ends: np.ndarray, reference: Reference) -> float:
    """The mean distance from an episode's last observation to the nearest last observation of a demonstration."""
    return float(_distances(ends, reference.ends, reference.states, END_SPREAD_FLOOR).amin(1).mean())


def summarise(played: Sequence[Played]) -> Evaluation:
    """The return and success of some episodes."""
    mean_return = float(np.mean([episode.reward.sum() for episode in played]))
    successes, lengths = [episode.success for episode in played], [len(episode.reward) for episode in played]
    return Evaluation(
        mean_return=mean_return if np.isfinite(mean_return) else None,
        success_rate=None if set(successes) == {None} else successes.count(True) / len(played),
        steps=sum(lengths),
        metrics={
            "eval/best_reward": float(np.mean([episode.reward.max() for episode in played])),
            "eval/episode_steps": float(np.mean(lengths)),
        },
        terminations=sum(episode.terminated for episode in played),
        longest=max(lengths),
        identical=len(played) > 1 and all(np.array_equal(episode.obs, played[0].obs) for episode in played),
    )


def evaluate(
    played: Sequence[Played], policy: Policy, reward: LearnedReward | None, reference: Reference | None
) -> Evaluation:
    """`summarise`, with diagnostics that compare the episodes, the policy and its reward with the demonstrations."""
    summary = summarise(played)
    if reference is None:
        return summary
    moves = [(episode.obs[:-1], episode.action, episode.obs[1:]) for episode in played]
    visited, demos = [np.concatenate(column) for column in zip(*moves, strict=True)], reference.demos
    found = {
        f"{'held_out' if reference.held_out else 'demo'}_action_error": policy.action_error(
            reference.held_out or demos
        ),
        "state_distance": state_distance(_some(visited[0]), reference.states),
        "end_distance": end_distance(np.stack([episode.obs[-1] for episode in played]), reference),
    }
    if reward:
        found["expert_reward"] = float(reward(demos.obs, demos.action, demos.next_obs).mean())
        found["policy_reward"] = float(reward(*(column[:CONSECUTIVE_ROWS] for column in visited)).mean())
    return summary._replace(metrics=summary.metrics | {f"diagnostics/{name}": x for name, x in found.items()})


def _some(rows: np.ndarray) -> np.ndarray:
    """At most `COMPARED_STATES` of the rows. They are random, since a stride could lock onto a gait."""
    return rows[np.random.default_rng(0).choice(len(rows), min(len(rows), COMPARED_STATES), replace=False)]


def _distances(first: np.ndarray, second: np.ndarray, typical: np.ndarray, floor: float) -> torch.Tensor:
    z = [compress(torch.tensor((obs - typical.mean(0)) / (typical.std(0) + floor))) for obs in (first, second)]
    return torch.cdist(z[0], z[1]) / first.shape[1] ** 0.5
