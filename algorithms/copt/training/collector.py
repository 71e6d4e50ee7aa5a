"""Shares one round of steps out among the workers, and remembers where every episode stands."""

from collections.abc import Collection, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from copt.core.agent import Weights
from copt.core.batch import Rows
from copt.envs.failures import Failure
from copt.rollout.sampler import Cursor, SampleRequest, Stream
from copt.training.plan import Plan
from copt.training.workers import Pending, Workers


class Share(NamedTuple):
    """The runs that one worker steps, and which of each run's environments."""

    runs: list[int]
    envs: range


class Collector:
    """Step g of a run falls to its environment g mod `envs_per_run`, so all take turns however short a round is."""

    def __init__(self, plan: Plan, workers: Workers) -> None:
        self.plan, self.workers = plan, workers
        self.cursors: dict[str, Cursor] = {}
        self.failures: dict[int, Failure] = {}
        total = len(plan.runs)
        groups = min(workers.count, total)
        sharing = workers.count // groups
        self.shares = {
            group * sharing + part: Share(
                [run for run in range(total) if run * groups // total == group], range(part, plan.envs_per_run, sharing)
            )
            for group in range(groups)
            for part in range(min(sharing, plan.envs_per_run))
        }
        """By worker. They never change, so a run's results do not depend on when the others end."""
        self._streams = cache(self._make_streams)

    def _make_streams(self, worker: int, for_reward: bool) -> tuple[Stream, ...]:
        streams = []
        for index in self.shares[worker].runs:
            method, seed = self.plan.runs[index].method, self.plan.runs[index].seed
            episodes = method.cut_share, method.cut_steps, 0.0 if for_reward else method.expert_resets
            streams += [Stream(index, env, for_reward, seed, *episodes) for env in self.shares[worker].envs]
        return tuple(streams)

    def start(self, weights: Weights, runs: Collection[int], start: int, end: int, *, for_reward: bool) -> Pending:
        """Have each of `runs` take its steps from `start` to `end`. The result is `Rows`, or None if all failed."""
        envs, pending = self.plan.envs_per_run, []
        for worker, share in self.shares.items():
            # A vector environment cannot set one kind of episode aside while it plays the other.
            streams = self._streams(worker, for_reward and not self.plan.simulator.vector)
            steps = [len(range(start + (s.env - start) % envs, end, envs)) * (s.run in runs) for s in streams]
            if any(steps):
                request = SampleRequest(
                    weights=select(weights, share.runs),
                    streams=streams,
                    cursors=[self.cursors.get(stream.key) for stream in streams],
                    steps=steps,
                    env_steps=start,
                    random=start < self.plan.runs[0].method.random_steps,
                )
                pending.append(self.workers.submit(worker, request))

        def gather() -> Rows | None:
            parts = []
            for rows, cursors, failures in (each.result() for each in pending):
                parts += [rows] if rows is not None and len(rows.obs) else []
                self.cursors |= cursors
                self.failures |= failures
            if not parts:
                return None
            rows = Rows.join(parts)
            return rows.take(np.lexsort((rows.env, rows.run)))  # the same order whichever worker held what

        return Pending(gather)


def select(weights: Weights, runs: Sequence[int]) -> Weights:
    """Neighbouring runs' share of a network that has one copy for each run, as a view."""
    return {key: value[runs[0] : runs[-1] + 1] for key, value in weights.items()}
