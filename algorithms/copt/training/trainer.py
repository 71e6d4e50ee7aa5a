"""Pretrain, then alternate rounds of steps and updates, evaluating on the way.

Round k is sampled with the weights from before round k - 1's updates, so workers and learner can overlap. The lag is
the same when they do not, so results depend on neither timing nor placement.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from math import isfinite
from time import monotonic
from typing import Any

import numpy as np

from copt.core.agent import Progress, Weights
from copt.core.draws import derive_seed
from copt.core.policy import Policy
from copt.core.schedule import Schedule, next_multiple
from copt.errors import InputError
from copt.methods.learned_reward import LearnedReward
from copt.rollout.evaluation import Exam
from copt.rollout.sampler import Cursor, Setup, load_weights
from copt.training import snapshots
from copt.training.collector import Collector, select
from copt.training.plan import Plan
from copt.training.workers import Learning, Pending, Workers

EVALUATIONS_IN_FLIGHT = 2
"""For each run. Training waits beyond this, so that slow evaluation cannot pile up work without limit."""


class Trainer:
    def __init__(self, plan: Plan, learner: Learning, samplers: Workers, evaluators: Workers) -> None:
        self.plan, self.learner, self.evaluators = plan, learner, evaluators
        self.method = plan.runs[0].method
        self.schedule = Schedule(self.method)
        self.scaling = learner.weights("scaling")["scaling"]
        true_reward, stacked = not self.method.needs_demos, len(plan.runs) > 1
        setup = Setup(plan.spec, plan.architecture, self.scaling, true_reward, plan.expert_starts(), isolate=stacked)
        reference = plan.reference()
        for workers in {id(samplers): samplers, id(evaluators): evaluators}.values():
            workers.brief(setup, reference)
        self.collector = Collector(plan, samplers)

        self.progress = learner.progress()
        self.acting = self.progress.weights
        self.env_steps = self.eval_steps = 0
        self.wall_s = 0.0
        self.examined = -1
        self.errors: list[str | None] = [None for _ in plan.runs]
        self.evaluations: list[list[dict[str, Any]]] = [[] for _ in plan.runs]
        self._reported = [0 for _ in plan.runs]
        self._exams: deque[tuple[int, dict[str, Any], Pending]] = deque()
        self._submitted = 0
        self._copies: dict[str, Weights] | None = None
        self._since = monotonic()

    @property
    def alive(self) -> list[int]:
        return [run for run, error in enumerate(self.errors) if error is None]

    @property
    def done(self) -> bool:
        return not self.alive or self.examined >= self.plan.env_steps

    def advance(self, seconds: float) -> dict[str, Any]:
        """Work for about `seconds`, and report. No rollout is in flight afterwards."""
        self._since = monotonic() - self.wall_s
        deadline = monotonic() + seconds
        if not self.progress.pretrained:
            self._pretrain(deadline)
        else:
            if self.examined < 0:
                self._examine()
            if not self.done:
                with ThreadPoolExecutor(1) as helper:
                    self._train(deadline, helper)
        self._collect(keep=0 if self.done else None)
        self.wall_s = monotonic() - self._since
        return self._report()

    def _pretrain(self, deadline: float) -> None:
        while not self.progress.pretrained:
            self._accept(self.learner.pretrain())
            self.acting = self.progress.weights
            if monotonic() > deadline:
                break

    def _order(self, start: int, weights: Weights) -> tuple[int, Pending]:
        end = min(self.schedule.round_end(start), next_multiple(start, self.plan.eval_every), self.plan.env_steps)
        for_reward = self.schedule.for_reward(start)
        return end, self.collector.start(weights, self.alive, start, end, for_reward=for_reward)

    def _train(self, deadline: float, helper: Executor) -> None:
        ahead = self._order(self.env_steps, self.acting) if self.env_steps < self.plan.env_steps else None
        if not ahead:  # resumed with a budget that is already spent
            self._examine()
        while ahead:
            end, pending = ahead
            rows, self.acting = pending.result(), self.progress.weights
            self._fail(self.collector.failures)
            if rows is None:
                return
            more = end < self.plan.env_steps and monotonic() < deadline and self.alive
            learn: Callable[[], Progress] = partial(self.learner.learn, rows, end)
            if self.progress.concurrent:  # the environments stay on this thread, since some are tied to it
                learn = helper.submit(learn).result
            ahead = self._order(end, self.acting) if more else None
            self._accept(learn())
            self.env_steps = end
            if end % self.plan.eval_every == 0 or end == self.plan.env_steps:
                self._examine()

    def _accept(self, progress: Progress) -> None:
        self.progress, self._copies = progress, None
        for name, losses in progress.losses.items():
            for run in np.flatnonzero(~np.isfinite(losses)):
                cause = f"diverged: the {name} loss is {losses[run]} after {progress.updates} updates. Lower the rates."
                self._fail({int(run): cause})

    def _fail(self, causes: dict[int, str]) -> None:
        for run, cause in causes.items():
            self.errors[run] = self.errors[run] or cause

    # Evaluation

    def _examine(self) -> None:
        self._collect(keep=(EVALUATIONS_IN_FLIGHT - 1) * len(self.alive))
        self.examined, wall_s = self.env_steps, monotonic() - self._since
        for run in self.alive:
            losses = {f"loss/{name}": float(loss[run]) for name, loss in self.progress.losses.items()}
            metrics = losses | {"train/updates": self.progress.updates}
            entry = {"env_steps": self.env_steps, "wall_s": wall_s, "metrics": metrics}
            self._exams.append((run, entry, self.submit_exam(run)))

    def submit_exam(self, run: int) -> Pending:
        """Every evaluation of a run uses the same starts, none of which training sees."""
        seed = derive_seed(self.plan.runs[run].seed, "evaluation")
        exam = Exam(self.policy(run), self.reward(run), self.plan.spec, self.plan.eval_episodes, seed)
        self._submitted += 1
        return self.evaluators.submit(self._submitted % self.evaluators.count, exam)

    def _collect(self, keep: int | None) -> None:
        """Take in finished evaluations, in order, and wait until at most `keep` remain."""
        while self._exams and ((keep is not None and len(self._exams) > keep) or self._exams[0][2].ready()):
            run, entry, pending = self._exams[0]
            grade = pending.result()
            self._exams.popleft()
            if isinstance(grade, str):
                self._fail({run: grade})
                continue
            self.eval_steps += grade.steps
            metrics = {name: value for name, value in (entry["metrics"] | grade.metrics).items() if isfinite(value)}
            self.evaluations[run].append(
                entry | {"mean_return": grade.mean_return, "success_rate": grade.success_rate, "metrics": metrics}
            )

    def _report(self) -> dict[str, Any]:
        runs = [
            {"error": error, "evaluations": evaluations[seen:]}
            for error, evaluations, seen in zip(self.errors, self.evaluations, self._reported, strict=True)
        ]
        self._reported = [len(evaluations) for evaluations in self.evaluations]
        latest = [evaluations[-1]["mean_return"] for evaluations in self.evaluations if evaluations]
        return {
            "done": self.done,
            "phase": "training" if self.examined >= 0 else "pretraining",
            "pretrain_updates": self.progress.pretrain_updates,
            "env_steps": self.env_steps,
            "updates": self.progress.updates,
            "eval_steps": self.eval_steps // len(runs),
            "wall_s": self.wall_s,
            "runs": runs,
            **({"eval_return": float(np.mean(latest))} if latest else {}),
        }

    # What a user takes home

    def _network(self, name: str, run: int) -> Weights:
        if self._copies is None:
            self._copies = self.learner.weights("deployed", *self.method.reward_networks)
        return select(self._copies[name], [run])

    def policy(self, run: int = 0) -> Policy:
        info = {"env": self.plan.spec.public(), "method": self.plan.runs[run].method.name, "env_steps": self.env_steps}
        policy = Policy(self.plan.architecture, info)
        load_weights(policy.scaling, self.scaling)
        load_weights(policy.actor, self._network("deployed", run))
        return policy

    def reward(self, run: int = 0) -> LearnedReward | None:
        if not self.method.reward_networks:
            return None
        reward = LearnedReward(self.plan.runs[run].method, self.plan.spaces)
        load_weights(reward.scaling, self.scaling)
        for name in self.method.reward_networks:
            load_weights(getattr(reward.nets, name), self._network(name, run))
        return reward

    # Stopping and resuming

    _COUNTERS = ("env_steps", "eval_steps", "wall_s", "examined", "errors", "evaluations")

    def _identity(self) -> list[Any]:
        return [self.plan.spec.id, [[run.method.name, run.seed] for run in self.plan.runs]]

    def snapshot(self) -> bytes:
        self._collect(keep=0)
        cursors = self.collector.cursors
        facts = {name: getattr(self, name) for name in self._COUNTERS}
        facts |= {"identity": self._identity(), "episodes": {key: cursor.episode for key, cursor in cursors.items()}}
        actions = {key: cursor.actions for key, cursor in cursors.items()}
        return snapshots.pack(facts, {"agent": self.learner.state(), "acting": self.acting, "actions": actions})

    def load_snapshot(self, data: bytes) -> None:
        facts, groups = snapshots.unpack(data)
        if facts["identity"] != self._identity():
            raise InputError(f"The checkpoint is of {facts['identity']}, not of {self._identity()}.")
        self.learner.load_state(groups["agent"])
        self._accept(self.learner.progress())
        for name in self._COUNTERS:
            setattr(self, name, facts[name])
        self.acting = groups["acting"]
        self.collector.cursors = {key: Cursor(n, groups["actions"][key]) for key, n in facts["episodes"].items()}
        self._reported = [0 for _ in self.plan.runs]
        self._exams.clear()
