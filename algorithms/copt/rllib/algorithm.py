"""The Algorithm: RLlib builds the runners and learners, and our trainer drives them."""

import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.utils import force_list
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, EPISODE_LEN_MEAN, EPISODE_RETURN_MEAN, EVALUATION_RESULTS
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME as LIFETIME_STEPS
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from copt.core.policy import Policy
from copt.envs.failures import Failure
from copt.errors import InputError
from copt.methods.learned_reward import LearnedReward
from copt.rllib.config import ImitationConfig
from copt.rllib.learner import Learners
from copt.rllib.module import ImitationModule
from copt.rllib.runner import LocalRunner, RemoteRunners, inference_module
from copt.training import snapshots
from copt.training.evaluator import Entry
from copt.training.snapshots import SnapshotSource
from copt.training.trainer import Trainer

SNAPSHOT = "snapshot"


class Imitation(Algorithm):
    """Any of our methods as an RLlib algorithm. Build it from an `ImitationConfig`, and call `train()` until `done`.

    `trainer` is the same `Trainer` that `copt.train` returns. An argument `run` is an index into the stack of runs.
    """

    config: ImitationConfig
    metrics: MetricsLogger
    _logdir: Any

    @classmethod
    def get_default_config(cls) -> ImitationConfig:
        return ImitationConfig(cls)

    def setup(self, config: Any) -> None:
        """Check the inputs, let RLlib start the runners and learners, and put a trainer over them."""
        given = config if isinstance(config, ImitationConfig) else self.get_default_config().update_from_dict(config)
        plan = given.plan()
        self._model_config = {"runs": list(plan.runs), "architecture": plan.architecture}
        self.config = given.for_workers(self._model_config)
        super().setup(self.config)
        self.config = given
        runners, evaluation_runners = self.env_runner_group, self.eval_env_runner_group
        assert runners is not None and self.learner_group is not None
        samplers: Any = (
            RemoteRunners(runners, given.sample_timeout_s) if given.num_env_runners else LocalRunner(self.env_runner)
        )
        evaluators = (
            RemoteRunners(evaluation_runners, given.evaluation_sample_timeout_s) if evaluation_runners else None
        )
        self._runners = [samplers, evaluators] if evaluators else [samplers]
        self._learners = Learners(self.learner_group, plan)
        self.trainer = Trainer(plan, self._learners, samplers, evaluators or samplers)
        self.trainer.evaluator.before_each = lambda: self._call("on_evaluate_start")
        self.callbacks = [callbacks() for callbacks in force_list(given.callbacks_class)]
        self._call("on_algorithm_init")

    def _setup_logdir(self) -> None:
        """Outside Tune, RLlib would leave an empty folder in ~/ray_results for every Algorithm."""
        if self._storage:
            return super()._setup_logdir()
        self._logdir = tempfile.mkdtemp(prefix="copt-")
        weakref.finalize(self, shutil.rmtree, self._logdir, ignore_errors=True)

    def training_step(self) -> None:
        """Advance the trainer by about `iteration_s` seconds."""
        before = self.trainer.env_steps
        self._report = self.trainer.advance(self.config.iteration_s)
        sampled = (self.trainer.env_steps - before) * len(self.trainer.plan.runs)
        self.metrics.log_value((ENV_RUNNER_RESULTS, LIFETIME_STEPS), sampled, reduce="lifetime_sum")
        self.metrics.aggregate([metrics for runners in self._runners for metrics in runners.take_metrics()])

    def step(self) -> dict[str, Any]:
        """RLlib's results, with the trainer's report on top."""
        results = super().step() | self._report
        logged = results.pop(EVALUATION_RESULTS, {}).get(ENV_RUNNER_RESULTS, {})
        custom = {key: value for key, value in logged.items() if not key.startswith(("episode_", "num_episodes"))}
        if latest := [curve[-1] for curve in self.trainer.evaluations if curve]:
            results[EVALUATION_RESULTS] = _evaluation_results(latest, custom)
        for entry in (entry for run in self._report["runs"] for entry in run["evaluations"]):
            self._call("on_evaluate_end", evaluation_metrics=_evaluation_results([entry], custom))
        return results

    def evaluate(self, parallel_train_future: Any = None) -> dict[str, Any]:
        """Score the current policies now, apart from the curve."""
        trainer, entries = self.trainer, []
        runs = [run for run, error in enumerate(trainer.errors) if error is None]
        for pending in [trainer.evaluator.submit(trainer.latest(run)) for run in runs]:
            if isinstance(result := pending.result(), Failure):
                raise RuntimeError(result.traceback)
            entries.append(result._asdict())
        results = _evaluation_results(entries, {})
        self._call("on_evaluate_end", evaluation_metrics=results)
        return results

    def _call(self, event: str, **arguments: Any) -> None:
        arguments |= {"algorithm": self, "metrics_logger": self.metrics}
        make_callback(event, self.callbacks, getattr(self.config, f"callbacks_{event}"), kwargs=arguments)

    def policy(self, run: int = 0) -> Policy:
        """The run's last policy."""
        return self.trainer.policy(run)

    def reward(self, run: int = 0) -> LearnedReward | None:
        """The run's last learned reward, or None if its method has none."""
        return self.trainer.reward(run)

    def best(self, run: int = 0) -> dict[str, Any] | None:
        """`env_steps` of the run's best evaluated policy and the metric that chose it `by`; None before any."""
        return self.trainer.best(run)

    def best_policy(self, run: int = 0) -> Policy:
        """The run's best evaluated policy, or its last one if none has been evaluated."""
        return self.trainer.best_policy(run)

    def best_reward(self, run: int = 0) -> LearnedReward | None:
        """The learned reward that goes with `best_policy`."""
        return self.trainer.best_reward(run)

    def get_module(self, module_id: str = DEFAULT_MODULE_ID) -> ImitationModule:
        """The first run's current policy, as an inference-only module."""
        _require_default_module([module_id])
        module = inference_module(self._model_config)
        module.load_state_dict(self.policy().state_dict())
        return module

    def set_weights(self, weights: dict[str, dict]) -> None:
        """Load what `get_weights` returned: every network and the input scaling, but no optimiser and no replay."""
        _require_default_module(list(weights))
        self._learners.set_module_state(weights[DEFAULT_MODULE_ID])
        self.trainer.read_learner()

    def snapshot(self) -> bytes:
        """The whole state in our own format, which unlike RLlib's holds no pickle."""
        return self.trainer.snapshot()

    def save_snapshot(self, path: str | Path) -> None:
        """Write `snapshot()` to a file, without holding it in memory."""
        snapshots.capture(self.trainer).save(path)

    def load_snapshot(self, data: SnapshotSource) -> None:
        """Carry on from a snapshot's bytes or file. One that is damaged or has other settings is an `InputError`."""
        self.trainer.load_snapshot(data)

    def get_checkpointable_components(self) -> list[Any]:
        """None: the snapshot covers learners and runners together."""
        return []

    def get_state(self, components: Any = None, *, not_components: Any = None, **kwargs: Any) -> dict[str, Any]:
        """RLlib's counters and metrics, and a snapshot."""
        return super().get_state(components=[]) | {SNAPSHOT: self.snapshot()}

    def set_state(self, state: dict[str, Any]) -> None:
        """Load what `get_state` returned."""
        if SNAPSHOT not in state:
            raise InputError("This is not the whole state that get_state() returns. For weights, use set_weights.")
        super().set_state(state)
        self.load_snapshot(state[SNAPSHOT])


def _require_default_module(ids: list[str]) -> None:
    if ids != [DEFAULT_MODULE_ID]:
        raise InputError(f"There is one module, {DEFAULT_MODULE_ID!r}, and not {ids}.")


def _evaluation_results(entries: Sequence[Entry], custom: dict[str, Any]) -> dict[str, Any]:
    """The mean over some evaluations, under RLlib's names, beside what callbacks have logged."""
    columns = {
        EPISODE_RETURN_MEAN: [entry["mean_return"] for entry in entries],
        EPISODE_LEN_MEAN: [entry["metrics"].get("eval/episode_steps") for entry in entries],
        "success_rate": [entry["success_rate"] for entry in entries],
    }
    means = {name: float(np.mean(values)) for name, values in columns.items() if values and None not in values}
    return {ENV_RUNNER_RESULTS: custom | means}
