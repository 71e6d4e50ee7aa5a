"""Pretrain, then alternate rounds of steps and updates, evaluating on the way.

Round k is sampled with the weights from before round k - 1's updates, so workers and learner can overlap. The lag is
the same when they do not, so results depend on neither timing nor placement.
"""

from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np

from copt.core.agent import LearnerStatus, Weights
from copt.core.policy import Policy
from copt.core.schedule import Schedule, next_multiple
from copt.envs.failures import Failure
from copt.methods.learned_reward import LearnedReward
from copt.training import snapshots
from copt.training.collector import Collector, select
from copt.training.evaluator import Candidate, Entry, Evaluator
from copt.training.plan import Plan
from copt.training.workers import Learner, Pending, Workers


class Trainer:
    """Trains the runs of one plan. Call `advance` until it reports `done`, then take `policy(i)` and `reward(i)`.

    Attributes:
        env_steps: The steps that each run has learned from.
        errors: For each run, why it failed, or None.
        notices: Everything so far that the user should know.
    """

    def __init__(self, plan: Plan, learner: Learner, samplers: Workers, evaluators: Workers) -> None:
        self.plan, self.learner = plan, learner
        self.method = plan.runs[0].method
        self.schedule = Schedule(self.method)
        self.env_steps, self.wall_s = 0, 0.0
        self.evaluated_at = -1
        self.errors: list[str | None] = [None for _ in plan.runs]
        self.tracebacks: list[str | None] = [None for _ in plan.runs]
        self.notices = list(plan.notices)

        self.collector = Collector(plan, samplers)
        shares = self.collector.shares if evaluators is samplers else {}
        slots = {worker: len(share.runs) * len(share.envs) for worker, share in shares.items()}
        self.evaluator = Evaluator(plan, evaluators, slots, self._fail, self.notify)
        self._pools = [samplers] if evaluators is samplers else [samplers, evaluators]
        self._reported, self._notices_reported = [0 for _ in plan.runs], 0
        self._since = monotonic()
        self.read_learner()

    def read_learner(self) -> None:
        """Take up the learner's weights and input scaling, at the start and after they were set from outside."""
        self._accept(self.learner.progress())
        self.acting = self.progress.weights
        self.scaling = self.learner.weights("scaling")["scaling"]
        for workers in self._pools:
            workers.configure(self.plan.rollout_setup(self.scaling), self.evaluator.reference)

    @property
    def evaluations(self) -> list[list[Entry]]:
        """For each run, its evaluations: `env_steps`, `wall_s`, `mean_return`, `success_rate` and `metrics`."""
        return self.evaluator.curves

    @property
    def eval_steps(self) -> int:
        """The steps of all runs' evaluations, none of which is learned from."""
        return self.evaluator.steps

    @property
    def alive(self) -> list[int]:
        """The runs that have neither failed nor stopped."""
        return [run for run, error in enumerate(self.errors) if error is None and run not in self.evaluator.stopped]

    @property
    def done(self) -> bool:
        """Whether the budget is spent, or no run is left to spend it."""
        return not self.alive or self.evaluated_at >= self.plan.env_steps

    def advance(self, seconds: float) -> dict[str, Any]:
        """Work for about `seconds`, and report. No rollout is in flight afterwards."""
        self._since = monotonic() - self.wall_s
        deadline = monotonic() + seconds
        try:
            if not self.progress.pretrained:
                self._pretrain(deadline)
            else:
                if self.evaluated_at < 0:
                    self._evaluate()
                with ThreadPoolExecutor(1) as helper:
                    self._train(deadline, helper)
            if self.done:
                self.evaluator.hand_out(self.env_steps)
            self.evaluator.collect(keep=0 if self.done else None)
        except Exception:
            self.close()
            raise
        if self.done:
            self.close()
        self.wall_s = monotonic() - self._since
        return self._report()

    def close(self) -> None:
        """Close the environments of this process. It happens by itself at the end of training."""
        for workers in self._pools:
            workers.close()

    def notify(self, notice: str) -> None:
        """Add a notice to the next report, unless it has been given before."""
        if notice not in self.notices:
            self.notices.append(notice)

    def _pretrain(self, deadline: float) -> None:
        while not self.progress.pretrained:
            self._accept(self.learner.pretrain())
            self.acting = self.progress.weights
            if monotonic() > deadline:
                break

    def _start_round(self, start: int) -> tuple[int, Pending]:
        end = min(self.schedule.round_end(start), next_multiple(start, self.plan.eval_every), self.plan.env_steps)
        for_reward = self.schedule.for_reward(start)
        return end, self.collector.start(self.acting, set(self.alive), start, end, for_reward=for_reward)

    def _train(self, deadline: float, helper: Executor) -> None:
        if not self.done and self.env_steps >= self.plan.env_steps:  # resumed with a budget that is already spent
            self._evaluate()
        ahead = None if self.done else self._start_round(self.env_steps)
        while ahead:
            end, pending = ahead
            rows, self.acting = pending.result(), self.progress.weights
            for run, failure in self.collector.failures.items():
                self._fail(run, failure)
            if rows is None:
                return
            learn: Callable[[], LearnerStatus] = partial(self.learner.learn, rows, end)
            if self.progress.concurrent:  # the environments stay on this thread, since some are tied to it
                learn = helper.submit(learn).result
            # No round overlaps an evaluation, which may end the run or need the round's simulator.
            evaluates = end % self.plan.eval_every == 0 or end == self.plan.env_steps
            in_time = monotonic() < deadline
            ahead = self._start_round(end) if in_time and self.alive and not evaluates else None
            self._accept(learn())
            self.env_steps = end
            if evaluates:
                self._evaluate()
                ahead = self._start_round(end) if in_time and not self.done else None

    def _accept(self, progress: LearnerStatus) -> None:
        self.progress = progress
        self._copies: dict[str, Weights] | None = None
        for notice in progress.notices:
            self.notify(notice)
        for name, losses in progress.losses.items():
            for run in np.flatnonzero(~np.isfinite(losses)):
                cause = f"diverged: the {name} loss is {losses[run]} after {progress.updates} updates. Lower the rates."
                self._fail(int(run), Failure(cause))

    def _fail(self, run: int, failure: Failure) -> None:
        if self.errors[run] is None and run not in self.evaluator.stopped:
            self.errors[run], self.tracebacks[run] = failure

    def _evaluate(self) -> None:
        self.evaluated_at, wall_s, candidates = self.env_steps, monotonic() - self._since, []
        for run in self.alive:
            losses = {f"loss/{name}": float(loss[run]) for name, loss in self.progress.losses.items()}
            metrics = losses | {"train/updates": self.progress.updates}
            candidates.append((self.latest(run), {"env_steps": self.env_steps, "wall_s": wall_s, "metrics": metrics}))
        self.evaluator.add(candidates, self.env_steps)
        self.evaluator.collect()

    def _report(self) -> dict[str, Any]:
        stopped = self.evaluator.stopped
        runs = [
            {
                "error": self.errors[run],
                "traceback": self.tracebacks[run],
                "evaluations": curve[self._reported[run] :],
                "stopped_at": stopped[run].env_steps if run in stopped else None,
                "best": self.best(run),
            }
            for run, curve in enumerate(self.evaluations)
        ]
        report = {
            "done": self.done,
            "phase": "training" if self.evaluated_at >= 0 else "pretraining",
            "compiling": self.progress.compiling and not self.done,
            "pretrain_updates": self.progress.pretrain_updates,
            "env_steps": self.env_steps,
            "updates": self.progress.updates,
            "eval_steps": self.eval_steps // len(runs),
            "wall_s": self.wall_s,
            "runs": runs,
            "notices": self.notices[self._notices_reported :],
        }
        self._reported, self._notices_reported = [len(curve) for curve in self.evaluations], len(self.notices)
        for name, key in ("eval_return", "mean_return"), ("success_rate", "success_rate"):
            if values := [curve[-1][key] for curve in self.evaluations if curve and curve[-1][key] is not None]:
                report[name] = float(np.mean(values))
        return report

    # What a user takes home

    def latest(self, run: int) -> Candidate:
        """The run's current networks, or those with which it stopped."""
        if run in self.evaluator.stopped:
            return self.evaluator.stopped[run]
        if self._copies is None:
            self._copies = self.learner.weights("deployed", *self.method.reward_networks)
        networks = {name: select(weights, [run]) for name, weights in self._copies.items()}
        own = {name: {key: value.copy() for key, value in weights.items()} for name, weights in networks.items()}
        return Candidate(run, self.env_steps, own | {"scaling": self.scaling})

    def policy(self, run: int = 0) -> Policy:
        """The run's last policy."""
        return self.latest(run).policy(self.plan)

    def reward(self, run: int = 0) -> LearnedReward | None:
        """The run's last learned reward, or None if its method has none."""
        return self.latest(run).reward(self.plan)

    def best(self, run: int = 0) -> dict[str, Any] | None:
        """`env_steps` of the run's best evaluated policy and the metric that chose it `by`; None before any."""
        return self.evaluator.describe_best(run)

    def best_policy(self, run: int = 0) -> Policy:
        """The run's best evaluated policy, or its last one if none has been evaluated."""
        return (self.evaluator.best.get(run) or self.latest(run)).policy(self.plan)

    def best_reward(self, run: int = 0) -> LearnedReward | None:
        """The learned reward that goes with `best_policy`."""
        return (self.evaluator.best.get(run) or self.latest(run)).reward(self.plan)

    # Stopping and resuming

    def snapshot(self) -> bytes:
        """The whole state of training, in a format whose loading runs no code."""
        return snapshots.take(self)

    def save_snapshot(self, path: str | Path) -> None:
        """Write `snapshot()` to a file, without holding it in memory."""
        snapshots.capture(self).save(path)

    def load_snapshot(self, data: snapshots.SnapshotSource) -> None:
        """Carry on from a snapshot's bytes or file. A damaged one, or one of other settings, raises `InputError`."""
        snapshots.restore(self, data)
        self._reported = [0 for _ in self.plan.runs]
