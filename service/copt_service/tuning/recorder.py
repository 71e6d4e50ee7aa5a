"""Keeps results.json and the MLflow runs in step with what the trials report."""

import signal
import textwrap
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from copt.files import write_atomic
from copt.redaction import masked, redact
from copt_service.display import Display
from copt_service.output import write_json
from copt_service.results import VERSION, Results, RunEntry, add_evaluation, is_extended, is_over, new_run
from copt_service.tracking import Tracker
from copt_service.tuning.curves import SentCurves, points_of
from copt_service.tuning.plan import Launch
from copt_service.tuning.prints import first_lines_only
from copt_service.tuning.search import best_settings, metric_of
from copt_service.tuning.signals import handled_by
from copt_service.tuning.stored import TrialPlan
from copt_service.tuning.tasks import Prepared
from copt_service.tuning.trial import StepReport

PARENT = "experiment"
WRITING_SHARE = 0.02  # of the driver's time, at most: a large sweep's file takes a while
PATIENCE_AFTER_STOP_S = 10
_PARAMS = ("env", "method", "seed", "budget", "num_demos", "demos_hash", "expert_return", "hyperparameters", "env_spec")
NOTE_WIDTH = 130
_OUTCOME = {"eval/success_rate": "success_rate", "eval/score": "score", "eval/return": "mean_return"}
_BEST_BY = {"mean_return": "return"}


class Recorder:
    """Making one writes settings.json and opens the MLflow parent run. It must be closed."""

    def __init__(self, out: Path, launch: Launch, display: Display, on_results: Callable[[Path], None] | None) -> None:
        self.out, self.plan, self.display, self.on_results = out, launch.plan, display, on_results
        experiment = self.plan.experiment
        self.runs = {run["name"]: run for run in launch.runs}
        self._trials: dict[str, TrialPlan] = {}
        self._datasets: dict[str, dict[str, Any]] = {}
        self.tracker = Tracker(out, experiment.name, fork=launch.is_copy)
        try:
            self.plan.write(out)
        except OSError:
            self.tracker.close(0)
            raise
        self.sent = SentCurves(out)
        self.results: Results = {
            "version": VERSION,
            "name": experiment.name,
            "status": "running",
            "tracking_uri": self.tracker.uri,
            "mlflow_run_id": None,
            "startup_s": None,
            "search_metric": None,
            "selected_by_true_return": False,
            "best_settings": {},
            "runs": launch.runs,
        }
        self._changed, self._next_write, self._unwritable = True, 0.0, False
        self._settle_search()
        self._start_parent()

    def _settle_search(self) -> None:
        """What a search judges by is known only once there are results."""
        search = self.plan.experiment.search
        metric = search and metric_of(search, self.results["runs"])
        self.results.update(search_metric=metric, selected_by_true_return=metric in ("return", "success_rate"))

    def _start_parent(self, outcome: Mapping[str, str] | None = None) -> None:
        """Open the parent run, or bring its tags up to date."""
        experiment = self.plan.experiment
        chosen = experiment.model_dump(mode="json", exclude_defaults=True, exclude={"name", "env", "code"})
        tags = {"copt.selected_by_true_return": self.results["selected_by_true_return"], **(outcome or {})}
        self.tracker.start(PARENT, experiment.name, masked(chosen) | {"env": [env.id for env in experiment.env]}, tags)

    def of(self, trial: TrialPlan) -> list[RunEntry]:
        return [self.runs[run.name] for run in trial.runs]

    def open_runs(self, trial: TrialPlan) -> list[RunEntry]:
        return [run for run in self.of(trial) if not is_over(run)]

    def enter(self, trial: TrialPlan, task: Prepared) -> None:
        """List a trial's runs, or bring their budget and demonstrations up to date."""
        stop = self.plan.experiment.stop_rule
        for planned in trial.runs:
            self._trials[planned.name] = trial
            if planned.name not in self.runs:
                identity = {"name": planned.name, "env": task.task.label} | planned.model_dump()
                identity |= {"hyperparameters": masked(planned.hyperparameters), "env_spec": task.task.spec.public()}
                self.runs[planned.name] = new_run(**identity, budget=trial.env_steps)
                self.results["runs"].append(self.runs[planned.name])
            run = self.runs[planned.name]
            if not is_over(run) or is_extended(run, trial.env_steps, stop):
                run.update(status="pending", error=None, budget=trial.env_steps, num_demos=trial.num_demos, stop=stop)
            run.update(task.facts(), used_task_reward=bool(planned.hyperparameters.get("task_weight")))
            if trial.num_demos and task.demos is not None:
                run.update(demos=task.file, demos_hash=task.digest)
                _add_new(run["doubts"], task.demos.doubts)
        if trial.num_demos and task.demos is not None and task.file not in self._datasets:
            profile = {"episodes": task.episodes, "num_rows": int(task.demos.episodes.steps.sum())}
            self._datasets[task.file] = {
                "name": f"{task.task.name} demonstrations",
                "path": self.out / task.file,
                "digest": task.digest,
                "profile": profile | {"mean_return": task.expert_return},
            }
            self.tracker.dataset(PARENT, **self._datasets[task.file])
        self._changed = True

    def start(self, trial: TrialPlan) -> None:
        """The trial has a process."""
        for run in self.open_runs(trial):
            run["status"] = "running"
            self._start_tracked(run)
        self._changed = True

    def _start_tracked(self, run: RunEntry) -> None:
        trial = self._trials[run["name"]]
        params = {key: run[key] for key in _PARAMS} | {key: run[key] for key in ("init_hash", "stop") if run[key]}
        tags: dict[str, Any] = {
            "copt.trial": trial.name,
            "copt.resources": str(trial.layout),
            "copt.settings": str(run["settings"]),
            "copt.used_task_reward": run["used_task_reward"],
        }
        if run["doubts"]:
            tags["copt.doubts"] = " ".join(run["doubts"])
        self.tracker.start(self.sent.key(run["name"]), run["name"], params, tags, parent=PARENT)
        if run["demos"] in self._datasets:
            self.tracker.dataset(self.sent.key(run["name"]), **self._datasets[run["demos"]])

    def _send_curves(self, run: RunEntry, *, final: bool = False) -> None:
        name, points = run["name"], points_of(run)
        if self.sent.contradict(name, points, final=final):
            self.tracker.end(self.sent.key(name), "stopped")
            self.tracker.discard(self.sent.key(name))
            self.sent.start_anew(name)
            self._start_tracked(run)
            self.display.say(f"{name}: Its results differ since the restart, so a new MLflow run replaces its old one.")
        for step, values in self.sent.take_unsent(name, points).items():
            self.tracker.metrics(self.sent.key(name), step, values)

    def update(self, trial: TrialPlan, report: StepReport) -> None:
        """Take in what one step of the trial has reported."""
        for run, news in zip(self.of(trial), report.runs or [{}] * len(trial.runs), strict=True):
            if best := report.best.get(name := run["name"]):
                by = _BEST_BY.get(best["by"], best["by"])
                run.update(best_policy=f"best/{name}", best_env_steps=best["env_steps"], best_by=by)
            if run["status"] != "running":
                continue
            _add_new(run["notices"], report.decisions)
            if news:
                run.update({key: report.counters[key] for key in ("env_steps", "updates", "eval_steps")})
                run.update(wall_s=report.wall_s, stopped_at=news["stopped_at"])
                if run["stopped_at"] is not None:
                    run["env_steps"] = run["stopped_at"]
                for evaluation in news["evaluations"]:
                    add_evaluation(run, evaluation)
                if news["evaluations"]:
                    self._send_curves(run)
            if report.checkpointed:
                run["checkpoint_steps"] = run["env_steps"]
            if name in report.policies:
                run["policy"] = f"policies/{name}"
            if news and news["error"]:
                self.end([run], "failed", news["error"], news["traceback"])
        self._changed = True

    def end(self, runs: list[RunEntry], status: str, error: str | None = None, traceback: str | None = None) -> None:
        """These runs have ended in the same way."""
        error, traceback = error and redact(error), traceback and redact(traceback)
        for run in runs:
            if run["status"] == "running":
                if status in ("finished", "pruned"):
                    self._send_curves(run, final=True)
                    if run["policy"]:
                        self.tracker.model(self.sent.key(run["name"]), self.out / run["policy"])
                self.tracker.end(self.sent.key(run["name"]), status, error)
            run.update(status=status, error=error)
        if runs:
            self.display.ended(runs, traceback)
            if traceback:
                with suppress(OSError):
                    write_atomic(self.out / "errors" / f"{runs[0]['name']}.txt", traceback.encode())
        self._changed = True

    def write(self, *, now: bool = False) -> bool:
        """Write results.json if it has changed and is due. A full disk does not stop the training."""
        started = time.monotonic()
        if not now and not (self._changed and started >= self._next_write):
            return True
        if self.tracker.run_id(PARENT):
            if not self.results["mlflow_run_id"] and not now and (link := self.tracker.link(PARENT)):
                self.display.say(f"Curves: {link}")
            self.results["mlflow_run_id"] = self.tracker.run_id(PARENT)
            for name, run in self.runs.items():
                if run["status"] != "pending":
                    run["mlflow_run_id"] = self.tracker.run_id(self.sent.key(name))
        try:
            write_json(self.out / "results.json", self.results)
            self._changed = self._unwritable = False
        except OSError as error:
            if now or not self._unwritable:
                self.display.say(f"Could not write {self.out / 'results.json'}: {error.strerror}.")
            self._unwritable = True
        self._next_write = time.monotonic() + max(1.0, (time.monotonic() - started) / WRITING_SHARE)
        self.announce()
        return not self._unwritable

    def announce(self) -> None:
        """Tell the caller that the output folder has changed."""
        if self.on_results:
            self.on_results(self.out / "results.json")

    def _show_outcome(self) -> None:
        """The summary as the parent's description, and as its metrics where one mean stands for all its runs."""
        runs, text = self.results["runs"], "\n".join(self.display.outcome(self.results, self.out))
        lines = [part for line in text.splitlines() for part in textwrap.wrap(line, NOTE_WIDTH) or [""]]
        # Indented, it is a block of code in Markdown, where users' names stay text.
        self._start_parent({"mlflow.note.content": textwrap.indent("\n".join(lines), "    ")})
        alike = len({(run["env"], run["method"], str(run["settings"])) for run in runs}) == 1
        if alike and all(run["status"] == "finished" for run in runs):
            columns = {name: [run[key] for run in runs] for name, key in _OUTCOME.items()}
            means = {name: fmean(values) for name, values in columns.items() if None not in values}
            self.tracker.metrics(PARENT, max(run["env_steps"] for run in runs), means)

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
            self._settle_search()
            self.results["best_settings"] = best_settings(experiment.search, runs)
        self._show_outcome()
        sent = False
        try:
            self.write(now=True)
            if stopped or not complete:
                sent = self.tracker.flush(PATIENCE_AFTER_STOP_S)
            else:
                with handled_by(signal.default_int_handler):  # nothing is left to lose by leaving at once
                    if experiment.report and "finished" in statuses:
                        from copt_service.reports.finish import finish_experiment

                        self.display.event("Making the report" + " and the videos" * experiment.video)
                        with first_lines_only(errors_too=False):
                            finish_experiment(self.out, self.tracker, self.sent.key, videos=experiment.video)
                    sent = self.tracker.flush()
        finally:
            if not self.write(now=True):  # now with every run's MLflow id
                self.results["status"] = "failed"
            for name in ("results.json", "settings.json"):
                self.tracker.artifact(PARENT, self.out / name)
            self.tracker.end(PARENT, self.results["status"])
            if not self.tracker.close(PATIENCE_AFTER_STOP_S if sent else 0):
                self.display.say(f"Not everything has reached MLflow. `copt resume {self.out}` sends the rest.")


def _add_new(texts: list[str], more: Iterable[str]) -> None:
    texts += [text for text in dict.fromkeys(map(redact, more)) if text not in texts]
