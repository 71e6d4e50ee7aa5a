"""The EnvRunner: flat rollouts and evaluations on a CPU, with no state that a restart could lose."""

from dataclasses import fields
from typing import Any

import gymnasium as gym
import ray
import torch
from ray.exceptions import GetTimeoutError
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env import INPUT_ENV_SPACES
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.rllib.utils.checkpoints import Checkpointable
from ray.tune.registry import ENV_CREATOR, _global_registry, register_env

from copt.envs import EnvSpec, make_env
from copt.errors import InputError
from copt.rollout.evaluation import Exam, Reference
from copt.rollout.sampler import Order, Setup
from copt.training.workers import Pending, Worker

_SPEC_KEYS = [field.name for field in fields(EnvSpec) if field.name != "id"]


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


def registered_env(name: str, env_config: dict[str, Any]) -> gym.Env:
    """An environment made RLlib's way: by a class or a `tune.register_env` creator that takes one dict."""
    return _global_registry.get(ENV_CREATOR, name)(env_config)


class ImitationRunner(EnvRunner, Checkpointable):
    def __init__(self, *, config: Any, **kwargs: Any) -> None:
        super().__init__(config=config, **kwargs)
        self.worker = Worker()
        if self.worker_index:
            torch.set_num_threads(1)

    def sample(self, *, job: Order | Exam, briefing: list[Any], **kwargs: Any) -> Any:  # type: ignore[override]
        """`briefing` holds a reference, which only a new or restarted runner needs to fetch."""
        if self.worker.sampler is None:
            self.worker.brief(*ray.get(briefing[0]))
        return self.worker.do(job)

    def get_spaces(self) -> dict[str, tuple[gym.Space, gym.Space]]:
        with make_env(env_spec(self.config)) as env:
            return dict.fromkeys((INPUT_ENV_SPACES, DEFAULT_MODULE_ID), (env.observation_space, env.action_space))

    def assert_healthy(self) -> None:
        """Environments are built when first needed, and report their faults then."""

    def get_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {}

    def set_state(self, state: Any) -> None:
        """Each order brings its weights and the episodes' positions."""

    def get_ctor_args_and_kwargs(self) -> tuple[tuple[()], dict[str, Any]]:
        return (), {"config": self.config}

    def stop(self) -> None:
        self.worker.close()


class RemoteRunners:
    """A group's remote runners as the trainer sees them. Jobs are repeatable, so Ray retries them after a crash."""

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

    def brief(self, setup: Setup, reference: Reference | None) -> None:
        self.briefing = [ray.put((setup, reference))]

    def submit(self, index: int, job: Order | Exam) -> Pending:
        ref = self.calls[index].remote(job=job, briefing=self.briefing)

        def result() -> Any:
            try:
                return ray.get(ref, timeout=self.timeout_s)
            except GetTimeoutError:
                problem = f"Runner {index + 1} yielded nothing for {self.timeout_s:g} s"
                raise TimeoutError(f"{problem}: its environment hangs, or its node is gone.") from None

        return Pending(result, lambda: bool(ray.wait([ref], timeout=0)[0]))
