"""One experiment from its plan to its summary: experts first, if any are to be trained, and then the Tune run."""

from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from threading import Event

from copt.core.policy import Policy
from copt.demos.record import record_demos
from copt_service.display import Display
from copt_service.output import unwritable
from copt_service.quiet_tune import run_quietly
from copt_service.results import Results, RunEntry
from copt_service.tuning.checkpoints import Checkpoints
from copt_service.tuning.monitor import Abandoned, Monitor, Queue
from copt_service.tuning.plan import Launch, expected_trials, expert_experiments, pack, planned, proposed_drafts
from copt_service.tuning.prints import Prints, first_lines_only
from copt_service.tuning.recorder import Recorder
from copt_service.tuning.resuming import resumed, separate
from copt_service.tuning.storage import Folder
from copt_service.tuning.stored import Home, TrialPlan
from copt_service.tuning.tasks import Prepared
from copt_service.tuning.trial import ImitationTrial, TrialConfig

OnResults = Callable[[Path], None] | None


class Driver:
    """Carries out a launch. `moved` is as in `resume_experiment`, and holds for the experts' folders too."""

    def __init__(self, launch: Launch, *, moved: bool = False) -> None:
        self.launch, self.moved = launch, moved
        self.plan, self.tasks, self.cluster, self.runs = launch.plan, launch.tasks, launch.cluster, launch.runs

    def run(self, out: Path, stop: Event, started: float, on_results: OnResults = None) -> Results:
        """Train whatever is left to train, until `stop` is set, and return what results.json then holds."""
        display = Display(self.runs, started)
        try:
            recorder = self._open(out, display, on_results)
        except OSError as error:
            raise unwritable(out, error) from None
        complete = False
        try:
            self._enter(recorder, self.plan.trials)
            display.announce(self.plan.experiment.name, out, [str(trial.layout) for trial in self.plan.trials])
            if self.launch.is_copy:
                display.say("This folder may be a copy, so it now has checkpoints and MLflow runs of its own.")
            for name, task in self.tasks.items():
                for notice in task.notices:
                    display.say(f"{name}: {notice}")
            self._train_experts(recorder, stop)
            with display, closing(Prints(out, display.event)) as prints, suppress(Abandoned):
                self._tune(recorder, prints, stop)
            complete = True
        finally:
            recorder.close(stopped=stop.is_set(), complete=complete)
        display.summarise(recorder.results, out, recorder.tracker.link())
        return recorder.results

    def _open(self, out: Path, display: Display, on_results: OnResults) -> Recorder:
        """Write what the trials need. Until settings.json says that a copy is at home, it is parted again."""
        for task in self.tasks.values():
            task.store(out)
        if self.launch.is_copy:
            separate(self.launch, out)
        try:
            self.plan.keep_secrets()
        except OSError as error:
            display.say(f"Could not keep the experiment's secrets ({error}). Resuming will ask for them.")
        self.plan.home = Home.of(out)
        return Recorder(out, self.launch, display, on_results)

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
            begun = (out / "settings.json").exists()
            driver = Driver(resumed(out, experiment, moved=self.moved) if begun else planned(experiment))
            out.mkdir(exist_ok=True)
            runs = driver.run(out, stop, recorder.display.started, lambda _: recorder.announce())["runs"]
            for task in tasks:
                own = [run for run in runs if run["env"] == task.task.label]
                if all(run["status"] in ("finished", "failed") for run in own):
                    self._record(recorder, task, own, out)

    def _record(self, recorder: Recorder, task: Prepared, experts: list[RunEntry], folder: Path) -> None:
        trials = [trial for trial in self.plan.trials if trial.task == task.task.name and trial.num_demos]
        if not (finished := [run for run in experts if run["status"] == "finished"]):
            runs = [run for trial in trials for run in recorder.open_runs(trial)]
            recorder.end(runs, "failed", f"Its expert failed: {experts[0]['error']}")
            return
        best = max(finished, key=lambda run: (run["success_rate"] or 0, run["mean_return"] or 0))
        with first_lines_only():
            task.adopt(record_demos(Policy.load(folder / best["policy"]).act, task.task.spec, task.episodes or 1))
        task.store(recorder.out)
        earned = "" if task.expert_return is None else f": return {task.expert_return:.1f}"
        recorder.display.say(f"Recorded {task.episodes} episodes of {best['name']}{earned}.")
        self._enter(recorder, trials)

    def _tune(self, recorder: Recorder, prints: Prints, stop: Event) -> None:
        experiment, out = self.plan.experiment, recorder.out
        resources, store = experiment.resources, self.plan.store(out)

        def configs(trials: list[TrialPlan]) -> list[TrialConfig]:
            return [
                TrialConfig(
                    plan=trial,
                    spec=self.tasks[trial.task].task.spec,
                    demos=self.tasks[trial.task].file if trial.num_demos else None,
                    init=self.tasks[trial.task].init_folder if self.tasks[trial.task].init else None,
                    stop=experiment.stop_rule,
                    out=Folder(out),
                    prints=prints.inbox,
                    checkpoints=Checkpoints(store, trial.name),
                    checkpointing=experiment.checkpoints,
                    eval_episodes=experiment.evaluation.episodes,
                    resources=resources,
                )
                for trial in trials
                if any(run["status"] == "pending" for run in recorder.of(trial))
            ]

        def proposed() -> list[TrialConfig]:
            ready = [task for task in self.tasks.values() if task.digest or not task.episodes]
            drafts = proposed_drafts(experiment, ready, self.runs, self.cluster.device(resources))
            if trials := pack(experiment, drafts, self.cluster, taken=recorder.runs):
                self.plan.trials += trials
                self.plan.write(out)
                self._enter(recorder, trials)
            return configs(trials)

        if stop.is_set() or not (first := configs(self.plan.trials) or proposed()):
            return
        adaptive = experiment.search is not None and experiment.search.algorithm == "optuna"
        run_quietly(
            ImitationTrial,
            search_alg=Queue(first, proposed, stop),
            num_samples=-1,
            callbacks=[Monitor(recorder, prints, stop)],
            max_failures=resources.retries,
            max_concurrent_trials=resources.max_concurrent or (expected_trials(experiment, len(first)) * adaptive),
            max_pending=self.cluster.most_pending(resources, adaptive=adaptive),
            reuse_actors=True,
        )
