"""Our side of a Tune run: the searcher that hands out trials, and the callback that follows and steers them."""

import pickle
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.search import Searcher

from copt_service.tuning.prints import Prints
from copt_service.tuning.recorder import Recorder
from copt_service.tuning.resources import fits, live_nodes
from copt_service.tuning.search import should_prune
from copt_service.tuning.stored import TrialPlan
from copt_service.tuning.trial import StepReport, TrialConfig, cause_of

WAIT_S = 1800.0
"""How long to wait for nodes, unless `resources.wait_s` says otherwise."""
QUIET_S = 3.0
REMINDER_S = 60.0


class Abandoned(Exception):
    """Ends the Tune run while trials are still waiting to start."""


class Queue(Searcher):
    """The planned trials in order, and then whatever `more` comes up with."""

    def __init__(self, configs: list[TrialConfig], more: Callable[[], list[TrialConfig]], stop: Event) -> None:
        super().__init__()
        self.configs, self.more, self.stop = deque(configs), more, stop

    def suggest(self, trial_id: str) -> Any:
        if not self.configs and not self.stop.is_set():
            self.configs.extend(self.more())
        return {"trial": self.configs.popleft()} if self.configs and not self.stop.is_set() else Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Nothing: `more` reads the results."""


@dataclass
class _Attempt:
    """One process's go at a trial."""

    actor: Any
    moved_at: float = field(default_factory=time.monotonic)
    position: Any = None
    """The counters when they last moved."""
    halted_as: str | None = None
    stalled: bool = False


def _plan(trial: Trial) -> TrialPlan:
    return trial.config["trial"].plan


class Monitor(tune.Callback):
    """Passes each trial's reports on, halts trials that are stopped or pruned, and restarts those that stall."""

    def __init__(self, recorder: Recorder, prints: Prints, stop: Event) -> None:
        self.prints = prints
        self.recorder, self.display, self.stop = recorder, recorder.display, stop
        self.experiment = recorder.plan.experiment
        self.running: dict[str, _Attempt] = {}
        self.busy_at = self.fitted_at = self.looked_at = time.monotonic()
        self.reminded_at = -REMINDER_S
        self.told_of_stop = False
        self.said: set[tuple[str, str]] = set()  # or every seed would repeat its task's notices

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.running[trial.trial_id] = attempt = _Attempt(trial.temporary_state.ray_actor)
        if self.stop.is_set():
            self._halt(attempt, "stopped")
        else:
            self.recorder.start(_plan(trial))

    def on_trial_result(self, iteration: int, trials: list[Trial], trial: Trial, result: Any, **info: Any) -> None:
        report: StepReport = result.pop("report")
        plan, attempt, recorder = _plan(trial), self.running[trial.trial_id], self.recorder
        if report.counters != attempt.position:
            attempt.position, attempt.moved_at = report.counters, time.monotonic()
        if recorder.results["startup_s"] is None:
            recorder.results["startup_s"] = self.display.since_command_s()
        decisions = [notice for notice in report.decisions if (plan.task, notice) not in self.said]
        self.said.update((plan.task, notice) for notice in decisions)
        for notice in (*report.notices, *decisions):
            self.display.say(f"{plan.name}: {notice}")
        first = recorder.of(plan)[0]
        judged = first["curve"][-1][0] if first["curve"] else 0
        recorder.update(plan, report)
        running = [run for run in recorder.of(plan) if run["status"] == "running"]
        if report.ending:
            del self.running[trial.trial_id]
            self.prints.ended(plan.name, badly=any(run["error"] for run in recorder.of(plan)) or bool(report.error))
            self.display.forget(plan.name)
            status = attempt.halted_as if report.ending == "halted" else report.ending
            recorder.end(running, status or "stopped", report.error, report.traceback)
            return
        if running and (report.counters or not report.checkpointed):
            self.display.show(plan.name, running, report.phase, report.counters.get("pretrain_updates", 0))
        search = self.experiment.search
        if search and search.asha and should_prune(search, search.asha, first, recorder.results["runs"], judged):
            self._halt(attempt, "pruned")

    def on_trial_recover(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.display.say(f"{_plan(trial).name}: {self._crash(trial)} Restarting from the last checkpoint, if any.")

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.recorder.end(self.recorder.open_runs(_plan(trial)), "failed", self._crash(trial))

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        now = time.monotonic()
        if self.stop.is_set():
            if not self.told_of_stop:
                self.display.say("Stopping after a last checkpoint. Another Ctrl-C or SIGTERM leaves without one.")
                self.told_of_stop = True
            if not self.running:
                raise Abandoned
        for attempt in self.running.values():
            if self.stop.is_set():
                self._halt(attempt, "stopped")
            if now - attempt.moved_at > self.experiment.resources.stall_s and not attempt.stalled:
                attempt.stalled = True
                ray.kill(attempt.actor)
        if self.running:
            self.busy_at = self.fitted_at = now
        elif now - max(self.busy_at, self.looked_at) > QUIET_S:
            self.looked_at = now
            self._explain_wait([_plan(trial) for trial in trials if trial.status == Trial.PENDING], now)
        self.prints.poll()
        self.recorder.write()
        self.display.refresh()

    def _halt(self, attempt: _Attempt, status: str) -> None:
        if attempt.halted_as is None:
            attempt.halted_as = status
            attempt.actor.halt.remote()

    def _crash(self, trial: Trial) -> str:
        """Forget a trial whose process has failed, and say why it did."""
        attempt = self.running.pop(trial.trial_id, None)
        self.display.forget(_plan(trial).name)
        self.prints.ended(_plan(trial).name, badly=True)
        if attempt and attempt.stalled:
            return (
                f"No progress for {self.experiment.resources.stall_s:g} s: the environment or a runner yields nothing. "
                "If it is only slow, raise resources.stall_s."
            )
        # Callbacks are not given the exception, but Tune has just written it down in this process's own folder.
        if trial.pickled_error_file:
            return cause_of(pickle.loads(Path(trial.pickled_error_file).read_bytes()))
        return cause_of(RuntimeError(Path(trial.error_file).read_text()))

    def _explain_wait(self, waiting: list[TrialPlan], now: float) -> None:
        """Nothing is running: say what is awaited, and give up if the nodes for it do not come."""
        nodes, patience = live_nodes(), self.experiment.resources.wait_s or WAIT_S
        if not waiting or any(fits(layout.bundles(), nodes) for layout in {plan.layout for plan in waiting}):
            self.fitted_at = now
            if not waiting or now - self.busy_at < REMINDER_S / 2:  # a process takes a while to start
                return
            message = f"Waiting for a trial of {waiting[0].layout} to start: other jobs may hold the resources."
        elif now - self.fitted_at > patience:
            error = (
                f"No nodes for {waiting[0].layout} came within {patience:g} s. "
                "Add nodes or raise resources.wait_s, then resume."
            )
            self.recorder.end(
                [r for r in self.recorder.runs.values() if r["status"] in ("pending", "running")], "failed", error
            )
            raise Abandoned
        else:
            message = f"Waiting up to {patience:g} s for the cluster to grow: a trial needs {waiting[0].layout}."
        if now - self.reminded_at >= REMINDER_S:
            self.reminded_at = now
            self.display.say(message)
