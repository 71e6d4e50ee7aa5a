"""The Tune trial: it builds the RLlib algorithm, loads the latest checkpoint, trains, and saves as it goes.

Tune's own checkpoints are not used, so a retry after a crash and `copt resume` take the same path.
"""

import gc
import io
import platform
import tempfile
import time
import traceback
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from ray import tune
from ray.exceptions import RayError, RayTaskError

from copt.demos.dataset import Demos
from copt.envs import EnvSpec
from copt.errors import InputError
from copt.methods import build_method
from copt_service.experiment import Checkpointing, Resources
from copt_service.tuning.checkpoints import Checkpoints
from copt_service.tuning.plan import TrialPlan
from copt_service.tuning.storage import Folder

COUNTERS = ("env_steps", "updates", "eval_steps", "pretrain_updates")
LEAST_INTERVAL_S = 60.0
SAVING_SHARE = 0.03  # of the time, at most, when the interval is left to us


@dataclass(frozen=True)
class Job:
    """All that a trial needs, on whichever node it lands."""

    plan: TrialPlan
    spec: EnvSpec
    demos: str | None
    """A file in `out`."""
    out: Folder
    checkpoints: Checkpoints
    checkpointing: Checkpointing
    eval_episodes: int
    resources: Resources


@dataclass
class Report:
    """What one step of a trial tells the driver."""

    phase: str = "starting"
    counters: dict[str, int] = field(default_factory=dict)
    wall_s: float | None = None
    runs: list[dict[str, Any]] = field(default_factory=list)
    """For each run, its `error` and its new `evaluations`."""
    policies: list[str] = field(default_factory=list)
    """The runs whose policy has just been written."""
    checkpointed: bool = False
    notices: list[str] = field(default_factory=list)
    ending: Literal["finished", "halted", "failed"] | None = None
    error: str | None = None
    traceback: str | None = None


def algorithm_config(job: Job, demos: Demos | None) -> Any:
    from copt.rllib import ImitationConfig
    from copt.training.plan import Run

    plan, layout = job.plan, job.plan.layout
    env_config = asdict(job.spec)
    timeout_s = 2 * job.resources.stall_s  # the driver's watch comes first, because it can restart the trial
    config: Any = ImitationConfig()  # RLlib takes fractions of a CPU, though its annotations say int
    return (
        config.environment(env_config.pop("id"), env_config=env_config)
        .imitation(
            runs=[Run(method=build_method(run.method, run.hyperparameters), seed=run.seed) for run in plan.runs],
            demos=demos,
            num_demos=plan.num_demos,
            env_steps=plan.env_steps,
            eval_every=plan.eval_every,
            compile=job.resources.compile,
            threads=layout.threads,
        )
        .env_runners(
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
            evaluation_duration=job.eval_episodes,
            evaluation_num_env_runners=layout.evaluators,
            evaluation_sample_timeout_s=timeout_s,
        )
        .resources(num_cpus_for_main_process=layout.cpus)
    )


def cause_of(error: BaseException) -> str:
    """The error's own words, without Ray's wrapping and traceback."""
    while isinstance(error, RayTaskError) and error.cause is not None:
        error = error.cause
    if isinstance(error, RayError) and not getattr(error, "actor_init_failed", False):
        return f"A process of the trial was lost ({type(error).__name__}): killed, out of memory, or its node is gone."
    if isinstance(error, ImportError):
        return f"{error} on {platform.node()}. Install it on every node."
    text = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    return (text.strip().splitlines()[-1] if 'File "' in text else text)[:2000]


class ImitationTrial(tune.Trainable):
    """The process outlives the trial and takes the next one, which so pays for no imports."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return tune.PlacementGroupFactory(config["job"].plan.layout.bundles())

    def setup(self, config: dict[str, Any]) -> None:
        self.job: Job = config["job"]
        self.algorithm: Any = None
        self.halted = False
        self.trained = False
        self.errors: list[str | None] = [None] * len(self.job.plan.runs)
        self.interval_s = LEAST_INTERVAL_S if (every := self.job.checkpointing.every_s) is None else every
        self.saved_at = time.monotonic()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self.setup(new_config)
        return True

    def halt(self) -> None:
        """Make the next step a last checkpoint. The driver calls this between two steps."""
        self.halted = True

    def step(self) -> dict[str, Any]:
        report = Report()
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
            report.ending, report.error, report.traceback = "failed", cause_of(error), traceback.format_exc()
        return {"done": report.ending is not None, "report": report}

    def cleanup(self) -> None:
        if self.algorithm is not None:
            algorithm, self.algorithm = self.algorithm, None
            algorithm.stop()
            del algorithm
            gc.collect()  # frees the replay, and the runners' places in the placement group

    def _worth_a_retry(self, error: Exception) -> bool:
        """A lost process or a spoilt GPU context, rather than a fault that would come again.

        One lost learner can raise anything at all in the others.
        """
        cause = error.cause if isinstance(error, RayTaskError) else error
        lost = isinstance(cause, RayError | torch.AcceleratorError | torch.OutOfMemoryError)
        return lost or (self.job.plan.layout.learners > 0 and not isinstance(error, InputError | ImportError))

    def _start(self, report: Report) -> None:
        job = self.job
        demos = Demos.load(io.BytesIO(job.out.read(job.demos))) if job.demos else None
        self.algorithm = algorithm_config(job, demos).build_algo()
        report.phase = "restored" if job.checkpoints.names() else "pretraining"
        report.notices = job.checkpoints.restore(self.algorithm.load_snapshot)
        self.saved_at = time.monotonic()

    def _train(self, report: Report) -> None:
        result = self.algorithm.train()
        self.trained = True
        self.errors = [run["error"] for run in result["runs"]]
        report.phase, report.wall_s, report.runs = result["phase"], float(result["wall_s"]), result["runs"]
        report.counters = {name: int(result[name]) for name in COUNTERS}
        report.ending = "finished" if result["done"] else None

    def _save(self, report: Report) -> None:
        """Write the checkpoint and the policies. Training goes on if that fails, but cannot finish with no policy."""
        started = time.monotonic()
        if keep := self.job.checkpointing.keep:
            snapshot = self.algorithm.snapshot()
            try:
                self.job.checkpoints.save(snapshot, 1 if report.ending == "finished" else keep)
                report.checkpointed = True
            except Exception as error:  # the file system's, or any of boto3's many
                report.notices.append(f"Could not write a checkpoint, so any earlier one stands: {cause_of(error)}")
        try:
            for index, run in enumerate(self.job.plan.runs):
                if self.errors[index] is None:
                    self._save_policy(index, run.name)
                    report.policies.append(run.name)
        except OSError as error:
            problem = f"Could not write the policy to {self.job.out}: {cause_of(error)}"
            if report.ending == "finished":
                raise InputError(f"{problem}. Make room, then resume.") from error
            report.notices.append(problem)
        self.saved_at = time.monotonic()
        if self.job.checkpointing.every_s is None:
            self.interval_s = max(LEAST_INTERVAL_S, (self.saved_at - started) / SAVING_SHARE)

    def _save_policy(self, index: int, name: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            self.algorithm.policy(index).save(folder)
            if (reward := self.algorithm.reward(index)) is not None:
                reward.save(folder)
            for file in sorted(Path(folder).iterdir()):
                self.job.out.write(f"policies/{name}/{file.name}", file.read_bytes())
