"""The Tune trial: it builds the RLlib algorithm, loads the latest checkpoint, trains, and saves as it goes.

Tune's own checkpoints are not used, so a retry after a crash and `copt resume` take the same path.
"""

import gc
import platform
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from ray import tune
from ray.exceptions import RayError, RayTaskError

from copt.demos.dataset import Demos
from copt.demos.marks import mark_checked
from copt.envs import EnvSpec
from copt.envs.failures import Failure, describe
from copt.errors import InputError
from copt.methods import build_method
from copt.redaction import redact, remember
from copt.training import snapshots
from copt_service.experiment_keys import Checkpointing, Resources
from copt_service.tuning import transfers
from copt_service.tuning.checkpoints import Checkpoints
from copt_service.tuning.prints import Capture
from copt_service.tuning.storage import Folder
from copt_service.tuning.stored import TrialPlan

COUNTERS = ("env_steps", "updates", "eval_steps", "pretrain_updates")
LEAST_INTERVAL_S = 60.0
SAVING_SHARE = 0.03  # of the time, at most, when the interval is left to us


@dataclass(frozen=True)
class TrialConfig:
    """All that a trial needs, on whichever node it lands."""

    plan: TrialPlan
    spec: EnvSpec = field(repr=False)  # it may hold secrets, and Tune writes the config down
    demos: str | None
    """A file in `out`."""
    init: str | None
    """A policy's folder in `out`."""
    stop: dict[str, float] | None
    out: Folder
    prints: Folder
    """Where the driver collects what the trial's processes print."""
    checkpoints: Checkpoints
    checkpointing: Checkpointing
    eval_episodes: int
    resources: Resources


@dataclass
class StepReport:
    """What one step of a trial tells the driver."""

    phase: str = "starting"
    counters: dict[str, int] = field(default_factory=dict)
    wall_s: float | None = None
    runs: list[dict[str, Any]] = field(default_factory=list)
    """For each run, its `error`, `traceback` and `stopped_at`, and its new `evaluations`."""
    policies: list[str] = field(default_factory=list)
    """The runs whose policy has just been written."""
    best: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each run whose best policy has just been written, its `env_steps` and the metric that it is best `by`."""
    checkpointed: bool = False
    notices: list[str] = field(default_factory=list)
    """About checkpoints and files, for the screen."""
    decisions: list[str] = field(default_factory=list)
    """The trainer's notices, which also go into results.json."""
    ending: Literal["finished", "halted", "failed"] | None = None
    error: str | None = None
    traceback: str | None = None


def algorithm_config(given: TrialConfig, demos: Demos | None, init: Path | None = None) -> Any:
    """RLlib's configuration for a trial."""
    from copt.rllib import ImitationConfig
    from copt.training.plan import Run

    plan, layout = given.plan, given.plan.layout
    env_config = asdict(given.spec)
    timeout_s = 2 * given.resources.stall_s  # the driver's watch comes first, because it can restart the trial
    config: Any = ImitationConfig()  # RLlib takes fractions of a CPU, though its annotations say int
    return (
        config.environment(env_config.pop("id"), env_config=env_config)
        .imitation(
            runs=[Run(method=build_method(run.method, run.hyperparameters), seed=run.seed) for run in plan.runs],
            demos=demos,
            num_demos=plan.num_demos,
            env_steps=plan.env_steps,
            eval_every=plan.eval_every,
            compile=given.resources.compile,
            threads=layout.threads,
            stop=given.stop,
            init=init,
        )
        .env_runners(
            env_runner_cls=_capturing_runner(given.prints, plan.name),
            num_env_runners=layout.runners,
            num_envs_per_env_runner=layout.envs_per_runner,
            num_cpus_per_env_runner=layout.cpus_per_runner,
            sample_timeout_s=timeout_s,
        )
        .learners(
            num_learners=layout.learners,
            num_gpus_per_learner=layout.gpus,
            num_cpus_per_learner=layout.cpus_per_learner if layout.learners else layout.cpus,
        )
        .evaluation(
            evaluation_duration=given.eval_episodes,
            evaluation_num_env_runners=layout.evaluators,
            evaluation_sample_timeout_s=timeout_s,
        )
        .resources(num_cpus_for_main_process=layout.cpus)
    )


def _capturing_runner(inbox: Folder, trial: str) -> type:
    """The runner class, extended so that what a remote one prints goes to the driver."""
    from copt.rllib import runner

    class ImitationRunner(runner.ImitationRunner):  # Ray names each process after its class
        def __init__(self, **kwargs: Any) -> None:
            self.capture = Capture(inbox, trial) if kwargs.get("worker_index") else None
            super().__init__(**kwargs)

        def stop(self) -> None:
            super().stop()
            if self.capture:
                self.capture.close()

    return ImitationRunner


def cause_of(error: BaseException) -> str:
    """The error's own words, without Ray's wrapping and traceback."""
    while isinstance(error, RayTaskError) and error.cause is not None:
        error = error.cause
    if isinstance(error, RayError) and not getattr(error, "actor_init_failed", False):
        return f"A process of the trial was lost ({type(error).__name__}): killed, out of memory, or its node is gone."
    if isinstance(error, ImportError):
        return f"{error} on {platform.node()}. Install it on every node."
    text = redact(str(error)) if isinstance(error, InputError) else describe(error)
    return (text.strip().splitlines()[-1] if 'File "' in text else text)[:2000]


class ImitationTrial(tune.Trainable):
    """The process outlives the trial and takes the next one, which so pays for no imports."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return tune.PlacementGroupFactory(config["trial"].plan.layout.bundles())

    def setup(self, config: dict[str, Any]) -> None:
        self.given: TrialConfig = config["trial"]
        remember([self.given.spec.kwargs, *(run.hyperparameters for run in self.given.plan.runs)])
        self.capture = Capture(self.given.prints, self.given.plan.name)
        self.algorithm: Any = None
        self.written_best: dict[str, Any] = {}
        self.halted = False
        self.trained = False
        self.errors: list[str | None] = [None] * len(self.given.plan.runs)
        self.interval_s = LEAST_INTERVAL_S if (every := self.given.checkpointing.every_s) is None else every
        self.saved_at = time.monotonic()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self.setup(new_config)
        return True

    def halt(self) -> None:
        """Make the next step a last checkpoint. The driver calls this between two steps."""
        self.halted = True

    def step(self) -> dict[str, Any]:
        report = StepReport()
        try:
            if self.halted:
                report.ending = "halted"
            elif self.algorithm is None:
                self._start(report)
            else:
                self._train(report)
            if self.trained and (report.ending or time.monotonic() - self.saved_at >= self.interval_s):
                self._save(report)
        except Exception as error:
            if self._worth_a_retry(error):
                raise
            with suppress(Exception):  # training cannot go on, but the best policy so far need not be lost
                for index, run in enumerate(self.given.plan.runs):
                    self._save_best(index, run.name, report)
            report.ending, report.error, report.traceback = "failed", cause_of(error), Failure.of(error).traceback
        finally:
            self.capture.flush()
        return {"done": report.ending is not None, "report": report}

    def cleanup(self) -> None:
        if self.algorithm is not None:
            algorithm, self.algorithm = self.algorithm, None
            algorithm.stop()
            del algorithm
            gc.collect()  # frees the replay, and the runners' places in the placement group
        self.capture.close()

    def _worth_a_retry(self, error: Exception) -> bool:
        """A lost process or a spoilt GPU context, rather than a fault that would come again.

        One lost learner can raise anything at all in the others.
        """
        cause = error.cause if isinstance(error, RayTaskError) else error
        lost = isinstance(cause, RayError | torch.AcceleratorError | torch.OutOfMemoryError)
        return lost or (self.given.plan.layout.learners > 0 and not isinstance(error, InputError | ImportError))

    def _start(self, report: StepReport) -> None:
        given = self.given
        demos = None
        if given.demos:  # the driver has checked them; a version 1 folder's copy does not say so
            with transfers.opened(given.out, given.demos) as file:
                demos = mark_checked(Demos.load(file), given.spec)
        with tempfile.TemporaryDirectory() as init:
            for name in given.out.names(given.init) if given.init else []:
                Path(init, name).write_bytes(given.out.read(f"{given.init}/{name}"))
            self.algorithm = algorithm_config(given, demos, Path(init) if given.init else None).build_algo()
        report.phase = "pretraining"
        if checkpoint := given.checkpoints.latest():
            self.algorithm.load_snapshot(checkpoint.snapshot)
            report.phase, report.notices = "restored", checkpoint.notices
        self.saved_at = time.monotonic()

    def _train(self, report: StepReport) -> None:
        result = self.algorithm.train()
        self.trained = True
        self.errors = [run["error"] for run in result["runs"]]
        report.phase, report.wall_s, report.runs = result["phase"], float(result["wall_s"]), result["runs"]
        report.phase = "compiling" if result.get("compiling") else report.phase
        report.counters = {name: int(result[name]) for name in COUNTERS}
        report.decisions = list(result["notices"])
        report.ending = "finished" if result["done"] else None

    def _save(self, report: StepReport) -> None:
        """Write the checkpoint and the policies. Training goes on if that fails, but cannot finish with no policy."""
        started = time.monotonic()
        if keep := self.given.checkpointing.keep:
            snapshot = snapshots.capture(self.algorithm.trainer)
            try:
                self.given.checkpoints.save(snapshot, 1 if report.ending == "finished" else keep)
                report.checkpointed = True
            except Exception as error:  # the file system's, or any of boto3's many
                report.notices.append(f"Could not write a checkpoint, so any earlier one stands: {cause_of(error)}")
        try:
            for index, run in enumerate(self.given.plan.runs):
                if self.errors[index] is None:
                    self._write(f"policies/{run.name}", self.algorithm.policy(index), self.algorithm.reward(index))
                    report.policies.append(run.name)
                self._save_best(index, run.name, report)
        except OSError as error:
            problem = f"Could not write the policy to {self.given.out}: {cause_of(error)}"
            if report.ending == "finished":
                raise InputError(f"{problem}. Make room, then resume.") from error
            report.notices.append(problem)
        self.saved_at = time.monotonic()
        if self.given.checkpointing.every_s is None:
            self.interval_s = max(LEAST_INTERVAL_S, (self.saved_at - started) / SAVING_SHARE)

    def _save_best(self, index: int, name: str, report: StepReport) -> None:
        """Write the run's best policy if it is a new one. A run that has since failed still has its best."""
        if (best := self.algorithm.best(index)) and best != self.written_best.get(name):
            self._write(f"best/{name}", self.algorithm.best_policy(index), self.algorithm.best_reward(index))
            report.best[name] = self.written_best[name] = best

    def _write(self, folder: str, *networks: Any) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            for network in networks:
                if network is not None:
                    network.save(scratch)
            for file in sorted(Path(scratch).iterdir()):
                self.given.out.write(f"{folder}/{file.name}", file.read_bytes())
