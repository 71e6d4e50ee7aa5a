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
from copt.spaces import Spaces

COMPARED_STATES = 1000
CONSECUTIVE_ROWS = 5000
COMPARED_PIXELS = 6 << 20
"""With cameras, the diagnostics read only as many rows as have this many values in their images."""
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
    """Observations from all over them, in `columns`."""
    ends: np.ndarray
    """The last observation of each, in `columns`."""
    columns: np.ndarray
    """The vector columns that they hold."""

    @classmethod
    def of(cls, demos: Rows, held_out: Rows | None, columns: np.ndarray | None = None) -> "Reference":
        """Thin the demonstrations down to a size that can go to every worker.

        `columns`, as indices or a mask, are the vector columns that the recordings hold, by default all. Without
        actions or images, those columns of the rows have no width.
        """
        first, every = np.arange(compared_rows(demos.frames.shape[1])), np.arange(demos.obs.shape[1])
        held = every if columns is None else every[list(columns)]
        return cls(
            demos=demos.take(first[: len(demos.obs)]),
            held_out=held_out and held_out.take(first[: len(held_out.obs)]),
            states=_some(demos.obs).take(held, 1),
            ends=_some(demos.next_obs[demos.last]).take(held, 1),
            columns=held,
        )

    def holds(self, spaces: Spaces, *, for_policy: bool = False) -> bool:
        """Whether the recordings have actions and every part, or with `for_policy` every part that a policy reads."""
        held = np.isin(np.arange(spaces.row_dim), self.columns)
        held[spaces.obs_dim :] = self.demos.frames.size > 0
        for name in spaces.hidden if for_policy else ():
            held[spaces.row_columns[name]] = True
        return bool(self.demos.action.size and held.all())


def compared_rows(pixels: int) -> int:
    """How many consecutive steps the diagnostics read, if an observation's images have `pixels` values."""
    return min(CONSECUTIVE_ROWS, max(16, COMPARED_PIXELS // max(1, pixels)))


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
    return float(
        _distances(ends.take(reference.columns, 1), reference.ends, reference.states, END_SPREAD_FLOOR).amin(1).mean()
    )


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
        identical=len(played) > 1 and all(_alike(episode, played[0]) for episode in played),
    )


def evaluate(
    played: Sequence[Played], policy: Policy, reward: LearnedReward | None, reference: Reference | None
) -> Evaluation:
    """`summarise`, with diagnostics that compare the episodes, the policy and its reward with the demonstrations."""
    summary = summarise(played)
    if reference is None:
        return summary
    spaces, demos, found = policy.spaces, reference.demos, {}
    if reference.holds(spaces, for_policy=True):
        name = f"{'held_out' if reference.held_out else 'demo'}_action_error"
        found[name] = policy.action_error(reference.held_out or demos)
    if len(reference.columns):
        visited = _some(np.concatenate([episode.obs[:-1] for episode in played]))
        found["state_distance"] = state_distance(visited.take(reference.columns, 1), reference.states)
        found["end_distance"] = end_distance(np.stack([episode.obs[-1] for episode in played]), reference)
    if reward and reference.holds(spaces):
        found["expert_reward"] = float(reward.of_rows(demos).mean())
    if reward and (steps := _first_steps(played, spaces)):
        found["policy_reward"] = float(reward.of_rows(Rows.join(steps)).mean())
    return summary._replace(metrics=summary.metrics | {f"diagnostics/{name}": x for name, x in found.items()})


def _first_steps(played: Sequence[Played], spaces: Spaces) -> list[Rows]:
    """The first steps of the episodes whose images were kept."""
    moves, left = [], compared_rows(spaces.pixels)
    for episode in played:
        if steps := min(left, len(episode.frames) - 1):
            now, then, zeros, never = (
                slice(steps),
                slice(1, steps + 1),
                np.zeros(steps, np.int64),
                np.zeros(steps, bool),
            )
            rows = Rows(episode.obs[now], episode.action[now], episode.obs[then], zeros, never, never, zeros)
            moves.append(rows._replace(frames=episode.frames[now], next_frames=episode.frames[then]))
            left -= steps
    return moves


def _alike(first: Played, second: Played) -> bool:
    """Of the images, only the first may have been kept. The actions then show whether later ones differed."""
    if not np.array_equal(first.frames[:1], second.frames[:1]):
        return False
    return np.array_equal(first.obs, second.obs) and np.array_equal(first.action, second.action)


def _some(rows: np.ndarray) -> np.ndarray:
    """At most `COMPARED_STATES` of the rows. They are random, since a stride could lock onto a gait."""
    return rows[np.random.default_rng(0).choice(len(rows), min(len(rows), COMPARED_STATES), replace=False)]


def _distances(first: np.ndarray, second: np.ndarray, typical: np.ndarray, floor: float) -> torch.Tensor:
    z = [compress(torch.tensor((obs - typical.mean(0)) / (typical.std(0) + floor))) for obs in (first, second)]
    return torch.cdist(z[0], z[1]) / first.shape[1] ** 0.5
