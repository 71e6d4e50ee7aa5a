"""One experiment from its plan to its summary: experts first, if any are to be trained, and then the Tune run."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import Self

from copt.core.policy import Policy
from copt.demos.record import record_demos
from copt.errors import InputError
from copt_service import results
from copt_service.experiment import Experiment
from copt_service.progress import Progress
from copt_service.quiet_tune import run_quietly
from copt_service.results import Results, Run, is_over, read_versioned
from copt_service.tuning.checkpoints import Checkpoints
from copt_service.tuning.monitor import Abandoned, Monitor, Queue
from copt_service.tuning.plan import (
    Plan,
    TrialPlan,
    expected_trials,
    expert_experiments,
    first_drafts,
    pack,
    prepare_tasks,
    proposed_drafts,
)
from copt_service.tuning.recorder import Recorder
from copt_service.tuning.resources import Cluster, fits
from copt_service.tuning.storage import Folder, check_writable
from copt_service.tuning.tasks import Prepared
from copt_service.tuning.trial import ImitationTrial, Job
from copt_service.yaml_input import validated

OnResults = Callable[[Path], None] | None
MOST_PENDING = 200


@dataclass
class Driver:
    """Making one does every check that can end in InputError, and writes nothing to the output folder."""

    plan: Plan
    tasks: dict[str, Prepared]
    cluster: Cluster
    runs: list[Run] = field(default_factory=list)

    @classmethod
    def planned(cls, experiment: Experiment) -> Self:
        tasks = prepare_tasks(experiment)
        cluster = Cluster.survey(experiment.resources)
        drafts = first_drafts(experiment, tasks, cluster.device(experiment.resources))
        plan = Plan(experiment=experiment, trials=pack(experiment, drafts, cluster))
        if experiment.checkpoints.path:
            check_writable(plan.store(Path()))
        return cls(plan, {task.task.name: task for task in tasks}, cluster)

    @classmethod
    def resumed(cls, out: Path, experiment: Experiment) -> Self:
        """`experiment` is the stored one after the overrides."""
        plan = validated(Plan, read_versioned(out / "settings.json", 1))
        before, plan.experiment = plan.experiment, experiment
        runs = read_versioned(file, results.VERSION)["runs"] if (file := out / "results.json").exists() else []
        tasks = {task.task.name: task for task in prepare_tasks(experiment, out)}
        driver = cls(plan, tasks, Cluster.survey(experiment.resources), runs)
        if experiment.checkpoints.path:
            check_writable(plan.store(out))
        by_name = {run["name"]: run for run in runs}
        resized = (before.resources, before.evaluation) != (experiment.resources, experiment.evaluation)
        for trial in plan.trials:
            own = [by_name[run.name] for run in trial.runs if run.name in by_name]
            trial.env_steps = tasks[trial.task].task.env_steps * trial.interacts
            if trial.env_steps < (taken := max((run["env_steps"] for run in own), default=0)):
                raise InputError(f"{trial.name} has already taken {taken:,} steps. Set env_steps to that or more.")
            extended = any(run["status"] == "finished" and run["env_steps"] < trial.env_steps for run in own)
            if extended or not own or not all(map(is_over, own)):
                driver._check_can_continue(out, trial, own)
                driver._refit(trial, resized)
        return driver

    def _check_can_continue(self, out: Path, trial: TrialPlan, runs: list[Run]) -> None:
        task, store = self.tasks[trial.task], self.plan.store(out)
        if any(run["demos_hash"] not in (None, task.digest) for run in runs):
            raise InputError(f"The demonstrations of {trial.name} have changed. Restore {out / task.file}.")
        had_one = any(run["checkpoint_steps"] is not None or run["status"] == "finished" for run in runs)
        if had_one and not Checkpoints(store, trial.name).names():
            raise InputError(
                f"{trial.name} has no checkpoint in {store}. Restore it there, give checkpoints.path=WHERE, "
                "or start a new experiment."
            )

    def _refit(self, trial: TrialPlan, resized: bool) -> None:
        """Keep the trial's resources, on which exact resuming depends, unless they were changed or no longer fit."""
        experiment, runs = self.plan.experiment, len(trial.runs)
        if not resized and fits(trial.layout.bundles(), self.cluster.nodes):
            return
        layout = self.cluster.layout(experiment, trials=len(self.plan.trials), runs=runs, interacts=trial.interacts)
        if trial.interacts and layout.envs_per_run(runs) != (envs := trial.layout.envs_per_run(runs)):
            raise InputError(
                f"{trial.name} began with {envs} environments a run, and these resources give it "
                f"{layout.envs_per_run(runs)}. Keep resources.runners times resources.envs_per_runner as it was."
            )
        self.cluster.check_fit(layout, experiment.resources)
        trial.layout = layout

    def run(self, out: Path, stop: Event, started: float, on_results: OnResults = None) -> Results:
        progress = Progress(self.runs, started)
        recorder = Recorder(out, self.plan, self.runs, progress, on_results)
        complete = False
        try:
            for task in self.tasks.values():
                task.store(out)
            recorder.write_settings()
            self._enter(recorder, self.plan.trials)
            progress.announce(self.plan.experiment.name, out, [str(trial.layout) for trial in self.plan.trials])
            for name, task in self.tasks.items():
                for notice in task.notices:
                    progress.say(f"{name}: {notice}")
            self._train_experts(recorder, stop)
            with progress, suppress(Abandoned):
                self._tune(recorder, stop)
            complete = True
        finally:
            recorder.close(stopped=stop.is_set(), complete=complete)
        progress.summarise(recorder.results, out)
        return recorder.results

    def _enter(self, recorder: Recorder, trials: list[TrialPlan]) -> None:
        for trial in trials:
            recorder.enter(trial, self.tasks[trial.task])
        recorder.write()

    def _train_experts(self, recorder: Recorder, stop: Event) -> None:
        """Each group of experts is an experiment of its own inside ours, and is resumed like any other."""
        for number, experiment in enumerate(expert_experiments(self.plan.experiment), 1):
            tasks = [self.tasks[env.task] for env in experiment.env]
            if stop.is_set() or not (tasks := [task for task in tasks if task.episodes and task.digest is None]):
                continue
            out = recorder.out / ("experts" if number == 1 else f"experts-{number}")
            driver = Driver.resumed(out, experiment) if (out / "settings.json").exists() else Driver.planned(experiment)
            runs = driver.run(out, stop, recorder.progress.started, lambda _: recorder.announce())["runs"]
            for task in tasks:
                own = [run for run in runs if run["env"] == task.task.label]
                if all(run["status"] in ("finished", "failed") for run in own):
                    self._record(recorder, task, own, out)

    def _record(self, recorder: Recorder, task: Prepared, experts: list[Run], folder: Path) -> None:
        trials = [trial for trial in self.plan.trials if trial.task == task.task.name and trial.num_demos]
        if not (finished := [run for run in experts if run["status"] == "finished"]):
            runs = [run for trial in trials for run in recorder.open_runs(trial)]
            recorder.end(runs, "failed", f"Its expert failed: {experts[0]['error']}")
            return
        best = max(finished, key=lambda run: run["mean_return"])
        task.adopt(record_demos(Policy.load(folder / best["policy"]).act, task.task.spec, task.episodes or 1))
        task.store(recorder.out)
        recorder.progress.say(f"Recorded {task.episodes} episodes of {best['name']}: return {task.expert_return:.1f}.")
        self._enter(recorder, trials)

    def _tune(self, recorder: Recorder, stop: Event) -> None:
        experiment, out = self.plan.experiment, recorder.out
        resources, store = experiment.resources, self.plan.store(out)

        def jobs(trials: list[TrialPlan]) -> list[Job]:
            return [
                Job(
                    plan=trial,
                    spec=self.tasks[trial.task].task.spec,
                    demos=self.tasks[trial.task].file if trial.num_demos else None,
                    out=Folder(out),
                    checkpoints=Checkpoints(store, trial.name),
                    checkpointing=experiment.checkpoints,
                    eval_episodes=experiment.evaluation.episodes,
                    resources=resources,
                )
                for trial in trials
                if any(run["status"] == "pending" for run in recorder.of(trial))
            ]

        def proposed() -> list[Job]:
            ready = [task for task in self.tasks.values() if task.digest or not task.episodes]
            drafts = proposed_drafts(experiment, ready, self.runs, self.cluster.device(resources))
            if trials := pack(experiment, drafts, self.cluster):
                self.plan.trials += trials
                recorder.write_settings()
                self._enter(recorder, trials)
            return jobs(trials)

        if stop.is_set() or not (first := jobs(self.plan.trials) or proposed()):
            return
        adaptive = experiment.search is not None and experiment.search.algorithm == "optuna"
        # Every waiting trial is demand for an autoscaler, but Optuna should choose as late as it can.
        pending = 1 if adaptive else MOST_PENDING if self.cluster.autoscaling else int(self.cluster.total("CPU")) + 1
        run_quietly(
            ImitationTrial,
            search_alg=Queue(first, proposed, stop),
            num_samples=-1,
            callbacks=[Monitor(recorder, stop)],
            max_failures=resources.retries,
            max_concurrent_trials=resources.max_concurrent or (expected_trials(experiment, len(first)) * adaptive),
            max_pending=min(pending, MOST_PENDING),
            reuse_actors=True,
        )
