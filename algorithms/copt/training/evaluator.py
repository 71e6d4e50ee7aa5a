"""Evaluates the runs of a stack while they train, keeps each one's best policy, and decides when one may stop."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from math import inf, isfinite
from typing import Any, NamedTuple

import numpy as np

from copt.core.agent import Weights
from copt.core.draws import derive_seed
from copt.core.policy import Policy
from copt.core.stored import load_actor, load_weights
from copt.envs.failures import Failure
from copt.methods.learned_reward import LearnedReward
from copt.rollout.evaluation import Evaluation, Reference, evaluate
from copt.rollout.play import episode_seed
from copt.training.plan import Plan
from copt.training.workers import EvaluationRequest, Pending, PolicyEpisodes, Workers

IN_FLIGHT = 2
"""Evaluations for each run. Training waits beyond this, so that slow evaluation cannot pile up work without limit."""
FEWEST_CONFIRMING_EPISODES = 20

Entry = dict[str, Any]
"""One point of a run's curve: `env_steps`, `wall_s`, `mean_return`, `success_rate` and `metrics`."""


class Candidate(NamedTuple):
    """The networks that one run would hand over at one moment: `scaling`, the `deployed` actor and the reward's."""

    run: int
    env_steps: int
    networks: dict[str, Weights]

    def policy(self, plan: Plan) -> Policy:
        """The policy, which describes its environment without any secret."""
        info = {"env": plan.spec.public(), "method": plan.runs[self.run].method.name, "env_steps": self.env_steps}
        policy = Policy(plan.architecture, info)
        load_weights(policy.scaling, self.networks["scaling"])
        load_actor(policy.actor, policy.vision, self.networks["deployed"])
        return policy

    def reward(self, plan: Plan) -> LearnedReward | None:
        """The learned reward, or None if the method has none."""
        method = plan.runs[self.run].method
        if not method.reward_networks:
            return None
        reward = LearnedReward(method, plan.spaces, plan.architecture)
        load_weights(reward.scaling, self.networks["scaling"])
        if reward.vision:
            load_actor(plan.architecture.actor(1), reward.vision, self.networks["deployed"])
        for name in method.reward_networks:
            load_weights(getattr(reward.nets, name), self.networks[name])
        return reward


@dataclass
class Queued:
    """An evaluation that is due. It has `pending` once it has been handed out."""

    candidate: Candidate
    entry: Entry
    pending: Pending | None = None


class Evaluator:
    """Results are taken in in the order in which they fell due, so nothing depends on how long they take.

    `training_slots` holds the size of each worker's simulator for training, if the same workers also train.
    """

    def __init__(
        self,
        plan: Plan,
        workers: Workers,
        training_slots: dict[int, int],
        fail: Callable[[int, Failure], None],
        notify: Callable[[str], None],
    ) -> None:
        self.plan, self.workers, self.training_slots = plan, workers, training_slots
        self.fail, self.notify = fail, notify
        self.reference: Reference | None = plan.reference()
        self.curves: list[list[Entry]] = [[] for _ in plan.runs]
        self.best: dict[int, Candidate] = {}
        self.stopped: dict[int, Candidate] = {}
        """The policy that was confirmed, for each run that has met the plan's condition to stop."""
        self.queue: deque[Queued] = deque()
        self.steps = 0
        self.handed_out_at = 0
        self.before_each: Callable[[], None] = lambda: None
        self._turn = 0

    def add(self, candidates: list[tuple[Candidate, Entry]], env_steps: int) -> None:
        """Queue one evaluation of each candidate.

        A vector environment that also trains loses its episodes to every evaluation. There, evaluations wait until
        training has had the time for a whole episode.
        """
        self.collect(keep=(IN_FLIGHT - 1) * len(candidates))
        self.queue += [Queued(*pair) for pair in candidates]
        plan = self.plan
        interrupts = plan.simulator.vector and self.training_slots
        if not interrupts or not 0 < env_steps < self.handed_out_at + plan.simulator.limit * plan.envs_per_run:
            self.hand_out(env_steps)

    def hand_out(self, env_steps: int) -> None:
        """Start every evaluation that is waiting."""
        self.handed_out_at = env_steps
        waiting = [queued for queued in self.queue if not queued.pending]
        if not self.plan.simulator.vector:
            for queued in waiting:
                queued.pending = self.submit(queued.candidate)
            return
        # A vector environment steps all its slots anyway, so it plays for several policies at once.
        for worker in range(self.workers.count):
            if own := [queued for queued in waiting if queued.candidate.run % self.workers.count == worker]:
                results = self._request(worker, [self._episodes(queued.candidate) for queued in own], whole=True)
                for queued, pending in zip(own, results, strict=True):
                    queued.pending = pending

    def submit(self, candidate: Candidate, *, fresh: bool = False) -> Pending:
        """Start evaluating a candidate. The result is an `Evaluation` or a `Failure`."""
        policy, reward, seeds = self._episodes(candidate, fresh=fresh)
        workers = self._workers_for(candidate.run, len(seeds))
        parts = [
            self._request(worker, [PolicyEpisodes(policy, reward, share.tolist())], whole=len(workers) == 1)[0]
            for worker, share in zip(workers, np.array_split(seeds, len(workers)), strict=True)
        ]

        def join() -> Evaluation | Failure:
            shares = [part.result() for part in parts]
            failure = next((share for share in shares if isinstance(share, Failure)), None)
            return failure or evaluate([e for share in shares for e in share], policy, reward, self.reference)

        return parts[0] if len(parts) == 1 else Pending(join, lambda: all(part.ready() for part in parts))

    def _episodes(self, candidate: Candidate, *, fresh: bool = False) -> PolicyEpisodes:
        """Every evaluation of a run uses the same seeds, none of which training sees, unless it is to be `fresh`."""
        self.before_each()
        plan, purpose = self.plan, ("confirmation", candidate.env_steps) if fresh else ("evaluation",)
        seed = derive_seed(plan.runs[candidate.run].seed, *purpose)
        count = max(2 * plan.eval_episodes, FEWEST_CONFIRMING_EPISODES) if fresh else plan.eval_episodes
        seeds = [episode_seed(seed, episode) for episode in range(count)]
        return PolicyEpisodes(candidate.policy(plan), candidate.reward(plan), seeds)

    def _request(self, worker: int, episodes: list[PolicyEpisodes], *, whole: bool) -> list[Pending]:
        request = EvaluationRequest(episodes=episodes, whole=whole, slots=self.training_slots.get(worker))
        pending = self.workers.submit(worker, request)
        results = cache(pending.result)
        return [Pending(partial(lambda i: results()[i], index), pending.ready) for index in range(len(episodes))]

    def _workers_for(self, run: int, episodes: int) -> list[int]:
        """Episodes that are played in turn are shared among all workers, if their seeds keep them distinct."""
        traits, count = self.plan.simulator, self.workers.count
        if not traits.repeats:  # another copy might play the very episodes that this one has played
            return [run % count]
        parts = 1 if traits.stock else min(count, episodes)
        self._turn += parts
        return [(self._turn - part) % count for part in range(parts)]

    def collect(self, keep: int | None = None) -> None:
        """Take in the evaluations that have finished, and wait until at most `keep` of those handed out remain."""
        while self.queue and (pending := self.queue[0].pending):
            if not pending.ready() and (keep is None or sum(bool(each.pending) for each in self.queue) <= keep):
                break
            result = pending.result()
            queued = self.queue.popleft()
            if queued.candidate.run not in self.stopped and self._usable(queued.candidate.run, result):
                self._record(queued.candidate, queued.entry, result)

    def _usable(self, run: int, result: Evaluation | Failure) -> bool:
        name, limit = self.plan.spec.id, self.plan.spec.max_episode_steps
        if isinstance(result, Failure):
            self.fail(run, result)
            return False
        self.steps += result.steps
        if result.mean_return is None and result.success_rate is None:
            fix = "Fix it, or return 0 if it has no reward."
            self.fail(run, Failure(f"The environment {name} returned a non-finite reward (NaN or infinity). {fix}"))
            return False
        if result.mean_return is None:
            self.notify(f"{name} returned a non-finite reward, so only its success rate is reported.")
        if result.identical:
            self.notify(f"Every evaluation episode of {name} was the same, so the results rest on a single start.")
        if limit and result.longest < limit and not result.terminations:
            self.notify(f"{name} truncates its episodes by itself after {result.longest} steps, not at {limit}.")
        return True

    def _record(self, candidate: Candidate, entry: Entry, result: Evaluation) -> None:
        run, stop = candidate.run, self.plan.stop
        metrics = {name: value for name, value in (entry["metrics"] | result.metrics).items() if isfinite(value)}
        entry = entry | {"mean_return": result.mean_return, "success_rate": result.success_rate, "metrics": metrics}
        self.curves[run].append(entry)
        best = self.best.get(run)
        if best is None or _rank(entry) >= _rank(self._entry_of(best)):
            self.best[run] = candidate
        # Among many evaluations one is bound to be lucky, so episodes that had no part in the choice must agree.
        if stop and stop.met_by(result) and self._usable(run, again := self.submit(candidate, fresh=True).result()):
            found = {"eval/confirming_return": again.mean_return, "eval/confirming_success_rate": again.success_rate}
            metrics |= {name: value for name, value in found.items() if value is not None}
            if stop.met_by(again):
                self.stopped[run] = candidate

    def _entry_of(self, candidate: Candidate) -> Entry:
        return next(
            entry for entry in reversed(self.curves[candidate.run]) if entry["env_steps"] == candidate.env_steps
        )

    def describe_best(self, run: int) -> dict[str, Any] | None:
        """When the run's best policy was evaluated, and the metric that chose it."""
        if run not in self.best:
            return None
        entry = self._entry_of(self.best[run])
        rewarded = any(each["mean_return"] for each in self.curves[run])
        by = "mean_return" if rewarded or "diagnostics/end_distance" not in entry["metrics"] else "end_distance"
        return {"env_steps": entry["env_steps"], "by": by if entry["success_rate"] is None else "success_rate"}


def _rank(entry: Entry) -> tuple[float, ...]:
    """The success rate decides where there is one. Otherwise the return does, and between equal returns the endings."""
    if entry["success_rate"] is not None:
        return (entry["success_rate"], inf)
    return 0, entry["mean_return"], -entry["metrics"].get("diagnostics/end_distance", inf)
