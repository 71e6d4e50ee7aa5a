"""Keeps results.json and the MLflow runs in step with what the trials report."""

import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from copt.files import write_atomic
from copt_service.output import write_json
from copt_service.progress import Progress
from copt_service.results import VERSION, Results, Run, add_evaluation, is_over, new_run
from copt_service.tracking import Tracker
from copt_service.tracking.redaction import redact
from copt_service.tuning.plan import Plan, TrialPlan
from copt_service.tuning.search import best_settings
from copt_service.tuning.signals import handled_by
from copt_service.tuning.tasks import Prepared
from copt_service.tuning.trial import Report

PARENT = "experiment"
WRITING_SHARE = 0.02  # of the driver's time, at most: a large sweep's file takes a while
PATIENCE_AFTER_STOP_S = 10


class Recorder:
    def __init__(
        self, out: Path, plan: Plan, runs: list[Run], progress: Progress, on_results: Callable[[Path], None] | None
    ) -> None:
        self.out, self.plan, self.progress, self.on_results = out, plan, progress, on_results
        self.runs = {run["name"]: run for run in runs}
        self.tracker = Tracker(out, plan.experiment.name)
        search = plan.experiment.search
        self.results: Results = {
            "version": VERSION,
            "name": plan.experiment.name,
            "status": "running",
            "tracking_uri": self.tracker.uri,
            "mlflow_run_id": None,
            "startup_s": None,
            "selected_by_true_return": bool(search and search.metric == "return"),
            "best_settings": {},
            "runs": runs,
        }
        self._changed, self._next_write, self._unwritable = True, 0.0, False
        chosen = plan.experiment.model_dump(mode="json", exclude_defaults=True, exclude={"name", "env", "code"})
        tags = {"copt.selected_by_true_return": self.results["selected_by_true_return"]}
        self.tracker.start(PARENT, plan.experiment.name, chosen | {"env": [e.id for e in plan.experiment.env]}, tags)

    def of(self, trial: TrialPlan) -> list[Run]:
        return [self.runs[run.name] for run in trial.runs]

    def open_runs(self, trial: TrialPlan) -> list[Run]:
        return [run for run in self.of(trial) if not is_over(run)]

    def enter(self, trial: TrialPlan, task: Prepared) -> None:
        """List a trial's runs, or bring their budget and demonstrations up to date."""
        for planned in trial.runs:
            if planned.name not in self.runs:
                identity = {"name": planned.name, "env": task.task.label} | planned.model_dump()
                self.runs[planned.name] = new_run(**identity, env_spec=asdict(task.task.spec), budget=trial.env_steps)
                self.results["runs"].append(self.runs[planned.name])
            run = self.runs[planned.name]
            if not is_over(run) or (run["status"] == "finished" and run["env_steps"] < trial.env_steps):
                run.update(status="pending", error=None, budget=trial.env_steps, num_demos=trial.num_demos)
            run["expert_return"] = task.expert_return
            if trial.num_demos and task.digest:
                run.update(demos=task.file, demos_hash=task.digest)
        self._changed = True

    def start(self, trial: TrialPlan) -> None:
        for run in self.open_runs(trial):
            run["status"] = "running"
            keys = ("env", "method", "seed", "budget", "num_demos", "demos_hash", "expert_return", "hyperparameters")
            params = {key: run[key] for key in keys} | {"env_spec": run["env_spec"]}
            tags = {
                "copt.trial": trial.name,
                "copt.resources": str(trial.layout),
                "copt.settings": str(run["settings"]),
            }
            self.tracker.start(run["name"], run["name"], params, tags, parent=PARENT)
        self._changed = True

    def update(self, trial: TrialPlan, report: Report) -> None:
        for run, news in zip(self.of(trial), report.runs or [{}] * len(trial.runs), strict=True):
            if run["status"] != "running":
                continue
            if news:
                run.update({key: report.counters[key] for key in ("env_steps", "updates", "eval_steps")})
                run["wall_s"] = report.wall_s
                for evaluation in news["evaluations"]:
                    add_evaluation(run, evaluation)
                    values = {"eval/return": run["mean_return"], "eval/score": run["score"]}
                    values |= {"time/wall_s": evaluation["wall_s"], **evaluation["metrics"]}
                    self.tracker.metrics(run["name"], evaluation["env_steps"], values)
            if report.checkpointed:
                run["checkpoint_steps"] = run["env_steps"]
            if run["name"] in report.policies:
                run["policy"] = f"policies/{run['name']}"
            if news and news["error"]:
                self.end([run], "failed", news["error"])
        if report.traceback:
            with suppress(OSError):
                write_atomic(self.out / "errors" / f"{trial.name}.txt", redact(report.traceback).encode())
        self._changed = True

    def end(self, runs: list[Run], status: str, error: str | None = None) -> None:
        error = error and redact(error)
        for run in runs:
            started = run["status"] == "running"
            run.update(status=status, error=error)
            if status in ("finished", "pruned") and run["policy"]:
                self.tracker.model(run["name"], self.out / run["policy"])
            if started:
                self.tracker.end(run["name"], status, error)
        if runs:
            self.progress.ended(runs)
        self._changed = True

    def write_settings(self) -> None:
        write_json(self.out / "settings.json", self.plan.model_dump(mode="json"))

    def write(self, *, now: bool = False) -> bool:
        """Write results.json if it has changed and is due. A full disk does not stop the training."""
        started = time.monotonic()
        if not now and not (self._changed and started >= self._next_write):
            return True
        if self.tracker.run_id(PARENT):
            self.results["mlflow_run_id"] = self.tracker.run_id(PARENT)
            for name, run in self.runs.items():
                if run["status"] != "pending":
                    run["mlflow_run_id"] = self.tracker.run_id(name)
        try:
            write_json(self.out / "results.json", self.results)
            self._changed = self._unwritable = False
        except OSError as error:
            if now or not self._unwritable:
                self.progress.say(f"Could not write {self.out / 'results.json'}: {error.strerror}.")
            self._unwritable = True
        self._next_write = time.monotonic() + max(1.0, (time.monotonic() - started) / WRITING_SHARE)
        self.announce()
        return not self._unwritable

    def announce(self) -> None:
        """Tell the caller that the output folder has changed."""
        if self.on_results:
            self.on_results(self.out / "results.json")

    def close(self, *, stopped: bool, complete: bool) -> None:
        """Settle every status, make the report, and wait for MLflow. `complete` is false after an exception."""
        experiment, runs = self.plan.experiment, self.results["runs"]
        self.end([run for run in runs if run["status"] == "running"], "stopped")
        statuses = {run["status"] for run in runs}
        if statuses & {"pending", "stopped"} and stopped:
            self.results["status"] = "stopped"
        else:
            self.results["status"] = "finished" if complete and statuses <= {"finished", "pruned"} else "failed"
        if experiment.search:
            self.results["best_settings"] = best_settings(experiment.search, runs)
        sent = False
        try:
            self.write(now=True)
            if stopped or not complete:
                sent = self.tracker.flush(PATIENCE_AFTER_STOP_S)
            else:
                with handled_by(signal.default_int_handler):  # nothing is left to lose by leaving at once
                    if experiment.report and "finished" in statuses:
                        from copt_service.reports.finish import finish_experiment

                        finish_experiment(self.out, self.tracker, videos=experiment.video)
                    sent = self.tracker.flush()
        finally:
            if not self.write(now=True):  # now with every run's MLflow id
                self.results["status"] = "failed"
            for name in ("results.json", "settings.json"):
                self.tracker.artifact(PARENT, self.out / name)
            self.tracker.end(PARENT, self.results["status"])
            if not self.tracker.close(PATIENCE_AFTER_STOP_S if sent else 0):
                self.progress.say(f"Not everything has reached MLflow. `copt resume {self.out}` sends the rest.")
