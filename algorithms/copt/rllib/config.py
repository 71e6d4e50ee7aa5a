"""RLlib's configuration, carrying ours."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Self

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.utils.from_config import NotProvided

from copt.demos.dataset import Demos
from copt.errors import InputError
from copt.methods import build_method
from copt.rllib.embedded import ensure_ray
from copt.rllib.learner import ImitationLearner
from copt.rllib.module import ImitationModule
from copt.rllib.runner import ImitationRunner, env_spec
from copt.training.plan import Plan, Run

UNCHANGED: Any = NotProvided


class ImitationConfig(AlgorithmConfig):
    """Hyperparameters go in `imitation(hyperparameters=...)`; RLlib's `training(...)` options are refused."""

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class=algo_class or resolve_name("copt.rllib.algorithm:Imitation"))
        self.method = "copt-ail"
        self.hyperparameters: Mapping[str, Any] = {}
        self.demos: Demos | str | Path | None = None
        self.num_demos: int | None = None
        self.env_steps = 50_000
        self.eval_every: int | None = None
        self.runs: Sequence[Run] | None = None
        self.compile: bool | None = None
        self.threads: int | None = None
        self.iteration_s = 2.0

        self.env_runner_cls: Any = ImitationRunner
        self.num_env_runners = 0
        self.sample_timeout_s = 600.0
        self.evaluation_sample_timeout_s = 3600.0
        self.max_num_env_runner_restarts = 20
        self._dont_auto_sync_env_runner_states = True  # every order carries its own weights

    def imitation(
        self,
        *,
        method: str = UNCHANGED,
        hyperparameters: Mapping[str, Any] = UNCHANGED,
        demos: Demos | str | Path | None = UNCHANGED,
        num_demos: int | None = UNCHANGED,
        env_steps: int = UNCHANGED,
        eval_every: int | None = UNCHANGED,
        runs: Sequence[Run] | None = UNCHANGED,
        compile: bool | None = UNCHANGED,
        threads: int | None = UNCHANGED,
        iteration_s: float = UNCHANGED,
    ) -> Self:
        """Set what to learn, and from what.

        Args:
            method: A name from `copt.methods.names()`.
            hyperparameters: What differs from that method's defaults.
            demos: Demonstrations or a path to them; None for the task's bundled expert.
            num_demos: Train on the first so many episodes, and hold the rest out for diagnostics.
            env_steps: The budget of each run. `train()` reports `done` on reaching it.
            eval_every: Environment steps between evaluations; by default a tenth of the budget.
            runs: A stack to train as one model, in place of `method`, `hyperparameters` and the seed.
            compile: Whether to compile the updates; by default, where the run is long enough to gain.
            threads: Torch threads of each learner; by default torch's own choice.
            iteration_s: Roughly how long one `train()` lasts. It never changes what is learned.
        """
        for name, value in list(locals().items()):
            if name != "self" and value is not UNCHANGED:
                setattr(self, name, value)
        return self

    def validate(self) -> None:
        super().validate()
        stock = AlgorithmConfig()
        for name in ("lr", "gamma", "train_batch_size", "_train_batch_size_per_learner", "grad_clip"):
            if getattr(self, name) != getattr(stock, name):
                raise InputError(f"RLlib's {name.lstrip('_')} is not used. Pass imitation(hyperparameters={{...}}).")
        if self.evaluation_interval:
            raise InputError("Evaluation is timed in environment steps: use imitation(eval_every=...).")

    def plan(self) -> Plan:
        device = "cuda" if self.num_gpus_per_learner else "cpu"
        runs = self.runs or [Run(build_method(self.method, self.hyperparameters, device=device), self.seed or 0)]
        return Plan.make(
            runs,
            env_spec(self),
            self.demos,
            env_steps=self.env_steps,
            num_demos=self.num_demos,
            eval_every=self.eval_every,
            eval_episodes=int(self.evaluation_duration),
            envs_per_run=self.num_envs_per_env_runner * max(1, self.num_env_runners // len(runs)),
            compile=self.compile,
        )

    def build_algo(self, *args: Any, **kwargs: Any) -> Any:
        """Starts a private Ray on loopback unless one is running."""
        ensure_ray()
        return super().build_algo(*args, **kwargs)

    def get_default_learner_class(self) -> type[ImitationLearner]:
        return ImitationLearner

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(module_class=ImitationModule)
