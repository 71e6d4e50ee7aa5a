"""Shares one round of steps out among the workers, and remembers where every episode stands."""

from collections.abc import Sequence

from copt.core.agent import Weights
from copt.core.batch import Rows
from copt.rollout.sampler import Cursor, Order, Stream
from copt.training.plan import Plan
from copt.training.workers import Pending, Workers


class Collector:
    def __init__(self, plan: Plan, workers: Workers) -> None:
        self.plan, self.workers = plan, workers
        self.cursors: dict[str, Cursor] = {}
        self.failures: dict[int, str] = {}

    def _stream(self, run: int, env: int, for_reward: bool) -> Stream:
        method, seed = self.plan.runs[run].method, self.plan.runs[run].seed
        name, resets = (f"reward{env}", 0.0) if for_reward else (f"env{env}", method.expert_resets)
        return Stream(run, seed, name, method.cut_share, method.cut_steps, resets)

    def _shares(self, runs: Sequence[int], envs: int) -> list[tuple[int, list[int], list[int]]]:
        """(worker, runs, environments). A run keeps its workers when others fail, so their episodes stay live."""
        total = len(self.plan.runs)
        groups = min(self.workers.count, total)
        sharing = self.workers.count // groups
        return [
            (group * sharing + part, mine, list(range(part, envs, sharing)))
            for group in range(groups)
            if (mine := [run for run in runs if run * groups // total == group])
            for part in range(min(sharing, envs))
        ]

    def start(self, weights: Weights, runs: Sequence[int], start: int, end: int, *, for_reward: bool) -> Pending:
        """Have each of `runs` take its steps from `start` to `end`."""
        envs = min(self.plan.envs_per_run, end - start)
        steps = [len(range(start + env, end, envs)) for env in range(envs)]
        random = start < self.plan.runs[0].method.random_steps
        pending = []
        for worker, mine, their_envs in self._shares(runs, envs):
            streams = [self._stream(run, env, for_reward) for run in mine for env in their_envs]
            order = Order(
                weights=select(weights, mine),
                streams=streams,
                cursors=[self.cursors.get(_key(stream), Cursor()) for stream in streams],
                steps=[steps[env] for env in their_envs] * len(mine),
                env_steps=start,
                random=random,
            )
            pending.append(self.workers.submit(worker, order))

        def gather() -> Rows | None:
            fragments: dict[Stream, Rows] = {}
            for rows, cursors, failures in (each.result() for each in pending):
                fragments |= rows
                self.cursors |= {_key(stream): cursor for stream, cursor in cursors.items()}
                self.failures |= failures
            # The same order whichever worker held which environment.
            return Rows.join([fragments[stream] for stream in sorted(fragments, key=_key)]) if fragments else None

        return Pending(gather)


def select(weights: Weights, runs: list[int]) -> Weights:
    """Some runs' share of a network with one copy for each run; a view where they are neighbours."""
    index = slice(runs[0], runs[-1] + 1) if runs[-1] - runs[0] == len(runs) - 1 else runs
    return {key: value[index] for key, value in weights.items()}


def _key(stream: Stream) -> str:
    return f"{stream.run}.{stream.name}"
