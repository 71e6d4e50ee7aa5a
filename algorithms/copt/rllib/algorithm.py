"""The Algorithm: RLlib builds the runners and learners, and our trainer drives them."""

from typing import Any

import numpy as np
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, EPISODE_RETURN_MEAN, EVALUATION_RESULTS
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME as LIFETIME_STEPS
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from copt.core.policy import Policy
from copt.methods.learned_reward import LearnedReward
from copt.rllib.config import ImitationConfig
from copt.rllib.learner import Learners
from copt.rllib.module import ImitationModule
from copt.rllib.runner import RemoteRunners
from copt.rollout.evaluation import Grade
from copt.training.trainer import Trainer
from copt.training.workers import Workers

SNAPSHOT = "snapshot"


class Imitation(Algorithm):
    config: ImitationConfig
    metrics: MetricsLogger

    @classmethod
    def get_default_config(cls) -> ImitationConfig:
        return ImitationConfig(cls)

    def setup(self, config: Any) -> None:
        given = config if isinstance(config, ImitationConfig) else self.get_default_config().update_from_dict(config)
        plan = given.plan()
        # What RLlib copies to every worker: the stack's shape, but not the demonstrations.
        self.config = given.copy(copy_frozen=False).imitation(demos=None)
        self.config.rl_module(model_config={"runs": list(plan.runs), "spaces": plan.spaces})
        super().setup(self.config)
        self.config = given
        runners, examiners = self.env_runner_group, self.eval_env_runner_group
        assert runners is not None and self.learner_group is not None
        samplers: Workers = (
            RemoteRunners(runners, given.sample_timeout_s) if given.num_env_runners else self.env_runner.worker
        )
        evaluators = RemoteRunners(examiners, given.evaluation_sample_timeout_s) if examiners else samplers
        self.trainer = Trainer(plan, Learners(self.learner_group, plan), samplers, evaluators)

    def training_step(self) -> None:
        before = self.trainer.env_steps
        self._report = self.trainer.advance(self.config.iteration_s)
        sampled = (self.trainer.env_steps - before) * len(self.trainer.plan.runs)
        self.metrics.log_value((ENV_RUNNER_RESULTS, LIFETIME_STEPS), sampled, reduce="lifetime_sum")

    def step(self) -> dict[str, Any]:
        results = super().step() | self._report
        if "eval_return" in results:
            results[EVALUATION_RESULTS] = {ENV_RUNNER_RESULTS: {EPISODE_RETURN_MEAN: results["eval_return"]}}
        return results

    def evaluate(self, parallel_train_future: Any = None) -> dict[str, Any]:
        """Score the current policies now, apart from the curve."""
        exams = [self.trainer.submit_exam(run) for run in self.trainer.alive]
        mean = float(np.mean([grade.mean_return for exam in exams if isinstance(grade := exam.result(), Grade)]))
        return {ENV_RUNNER_RESULTS: {EPISODE_RETURN_MEAN: mean}}

    def policy(self, run: int = 0) -> Policy:
        return self.trainer.policy(run)

    def reward(self, run: int = 0) -> LearnedReward | None:
        return self.trainer.reward(run)

    def get_module(self, module_id: str = DEFAULT_MODULE_ID) -> ImitationModule:
        """The first run's current policy, as an inference-only module."""
        plan, policy = self.trainer.plan, self.policy()
        observations, actions = (self.spaces or {})[module_id]
        module = ImitationModule(
            observation_space=observations,
            action_space=actions,
            inference_only=True,
            model_config={"runs": list(plan.runs), "spaces": plan.spaces},
        )
        module.load_state_dict(policy.state_dict())
        return module

    def snapshot(self) -> bytes:
        """The whole state in our own format, which unlike RLlib's holds no pickle."""
        return self.trainer.snapshot()

    def load_snapshot(self, data: bytes) -> None:
        self.trainer.load_snapshot(data)

    def get_checkpointable_components(self) -> list[Any]:
        """None: the snapshot covers learners and runners together."""
        return []

    def get_state(self, components: Any = None, *, not_components: Any = None, **kwargs: Any) -> dict[str, Any]:
        return super().get_state(components=[]) | {SNAPSHOT: self.snapshot()}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.load_snapshot(state[SNAPSHOT])
