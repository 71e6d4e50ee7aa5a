"""The EnvRunner: rollouts and evaluations, with no state that a restart could lose."""

from contextvars import ContextVar
from dataclasses import fields
from typing import Any

import gymnasium as gym
import ray
import torch
from ray.exceptions import GetTimeoutError
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env import INPUT_ENV_SPACES
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.rllib.utils.checkpoints import Checkpointable
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, EVALUATION_RESULTS
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from ray.tune.registry import ENV_CREATOR, _global_registry, register_env

from copt.core.stored import load_actor, load_weights
from copt.envs import EnvSpec
from copt.envs.flat import gym_spaces
from copt.envs.simulators import slot_being_built
from copt.errors import InputError
from copt.rllib.episodes import EpisodeReporter
from copt.rllib.module import ImitationModule
from copt.rollout.evaluation import Reference
from copt.rollout.sampler import RolloutSetup, SampleRequest
from copt.training.collector import select
from copt.training.workers import Pending, Request, Worker

_SPEC_KEYS = [field.name for field in fields(EnvSpec) if field.name != "id"]
_serving: ContextVar["ImitationRunner | None"] = ContextVar("_serving", default=None)


def env_spec(config: Any) -> EnvSpec:
    """RLlib's `env` and `env_config` as our spec. Keys that are not the spec's own go to the environment."""
    if config.env is None:
        raise InputError("No environment is set. Call config.environment(...).")
    own = {key: value for key, value in config.env_config.items() if key in _SPEC_KEYS}
    kwargs = own.pop("kwargs", {}) | {key: value for key, value in config.env_config.items() if key not in _SPEC_KEYS}
    if isinstance(config.env, str) and not _global_registry.contains(ENV_CREATOR, config.env):
        return EnvSpec(config.env, kwargs, **own)
    name = config.env
    if not isinstance(name, str):
        name = f"{config.env.__module__}.{config.env.__qualname__}"
        register_env(name, config.env)
    return EnvSpec(f"{__name__}:registered_env", {"name": name, "env_config": kwargs}, **own)


def registered_env(name: str, env_config: dict[str, Any], **size: int) -> gym.Env:
    """An environment made RLlib's way: by a class or a `tune.register_env` creator that takes one `EnvContext`."""
    runner = _serving.get()
    context = runner.env_context(env_config | size) if runner else EnvContext(env_config | size, 0, num_workers=0)
    return _global_registry.get(ENV_CREATOR, name)(context)


def inference_module(model_config: dict[str, Any]) -> ImitationModule:
    """A module that only acts, with weights still to be loaded."""
    observations, actions = gym_spaces(model_config["architecture"].spaces)
    return ImitationModule(
        observation_space=observations, action_space=actions, inference_only=True, model_config=model_config
    )


class ImitationRunner(EnvRunner, Checkpointable):
    """Serves the trainer's requests. It builds its environments when it first needs them."""

    def __init__(self, *, config: Any, **kwargs: Any) -> None:
        super().__init__(config=config, **kwargs)
        self.evaluation_metrics = MetricsLogger(root=False)
        self._reporters = EpisodeReporter(self, self.metrics), EpisodeReporter(self, self.evaluation_metrics)
        self.worker = Worker(*self._reporters)
        self.module = inference_module(self.config.model_config)
        self._setup_id: str | None = None
        if self.worker_index:
            torch.set_num_threads(1)

    def env_context(self, env_config: dict[str, Any] | None = None) -> EnvContext:
        """The environment's configuration, with this runner's index and that of the environment being built."""
        return EnvContext(
            self.config.env_config if env_config is None else env_config,
            worker_index=self.worker_index or 0,
            vector_index=slot_being_built.get(),
            num_workers=self.config.num_env_runners,
            recreated_worker=bool(self.worker_index) and ray.get_runtime_context().was_current_actor_reconstructed,
        )

    def serve(self, request: Request) -> Any:
        """Take a round of steps, or play an evaluation's episodes."""
        if isinstance(request, SampleRequest):
            reporter = self._reporters[0]
            load_weights(self.module.scaling, self.worker.setup.scaling)
            load_actor(self.module.actor, self.module.vision, select(request.weights, [0]))
        else:
            reporter = self._reporters[1]
            self.module.load_state_dict(request.episodes[0].policy.state_dict())
        token = _serving.set(self)
        try:
            result = self.worker.serve(request)
        finally:
            _serving.reset(token)
        reporter.after_request()
        return result

    def sample(self, *, request: Request, setup: list[Any], **kwargs: Any) -> Any:  # type: ignore[override]
        """`serve`, with the metrics so far. `setup` holds a reference, which a runner fetches only if it is new."""
        if setup[0].hex() != self._setup_id:
            self.worker.configure(*ray.get(setup[0]))
            self._setup_id = setup[0].hex()
        return self.serve(request), self.all_metrics()

    def get_metrics(self) -> dict[str, Any]:
        """What has been logged about training episodes since the last call."""
        return self.metrics.reduce()

    def all_metrics(self) -> dict[str, Any]:
        """The same about training and evaluation, under the keys that they have in a result."""
        evaluation = {ENV_RUNNER_RESULTS: self.evaluation_metrics.reduce()}
        return {ENV_RUNNER_RESULTS: self.get_metrics(), EVALUATION_RESULTS: evaluation}

    def get_spaces(self) -> dict[str, tuple[gym.Space, gym.Space]]:
        """Packed observations and flat actions."""
        spaces = gym_spaces(self.module.architecture.spaces)
        return dict.fromkeys((INPUT_ENV_SPACES, DEFAULT_MODULE_ID), spaces)

    def assert_healthy(self) -> None:
        """Environments are built when first needed, and report their faults then."""

    def get_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Nothing: each request brings its weights and the episodes' positions."""
        return {}

    def set_state(self, state: Any) -> None:
        """See `get_state`."""

    def get_ctor_args_and_kwargs(self) -> tuple[tuple[()], dict[str, Any]]:
        return (), {"config": self.config}

    def stop(self) -> None:
        """Close the environments."""
        self.worker.close()


class LocalRunner:
    """The algorithm's own runner as the trainer sees it."""

    count = 1

    def __init__(self, runner: ImitationRunner) -> None:
        self.runner = runner
        self.configure, self.close = runner.worker.configure, runner.worker.close

    def submit(self, index: int, request: Request) -> Pending:
        """Serve the request before returning."""
        result = self.runner.serve(request)
        return Pending(lambda: result)

    def take_metrics(self) -> list[dict[str, Any]]:
        """What the runner has logged since the last call."""
        return [self.runner.all_metrics()]


class RemoteRunners:
    """A group's remote runners as the trainer sees them. Requests are repeatable, so Ray retries them after a crash."""

    def __init__(self, group: EnvRunnerGroup, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self.handles = group.foreach_env_runner(
            lambda runner: ray.get_runtime_context().current_actor, local_env_runner=False
        )
        self.count = len(self.handles)
        if not self.count:
            raise RuntimeError("No runner could be started. Check that every node can import copt and the environment.")
        # Retries tick away while a runner restarts, so the timeout and the limit on restarts bound them instead.
        self.calls = [handle.sample.options(max_task_retries=-1) for handle in self.handles]
        self._metrics: list[dict[str, Any]] = []

    def configure(self, setup: RolloutSetup, reference: Reference | None) -> None:
        """Put the settings where each runner fetches them from with its next request."""
        self._setup = [ray.put((setup, reference))]

    def submit(self, index: int, request: Request) -> Pending:
        """Send the request to one runner, without waiting."""
        ref = self.calls[index].remote(request=request, setup=self._setup)

        def result() -> Any:
            try:
                served, metrics = ray.get(ref, timeout=self.timeout_s)
            except GetTimeoutError:
                problem = f"Runner {index + 1} yielded nothing for {self.timeout_s:g} s"
                raise TimeoutError(f"{problem}: its environment hangs, or its node is gone.") from None
            self._metrics.append(metrics)
            return served

        return Pending(result, lambda: bool(ray.wait([ref], timeout=0)[0]))

    def take_metrics(self) -> list[dict[str, Any]]:
        """What the runners have sent with their results since the last call."""
        metrics, self._metrics = self._metrics, []
        return metrics

    def close(self) -> None:
        """Remote runners close their environments when the algorithm stops."""
