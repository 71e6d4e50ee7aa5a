"""RLlib's configuration, carrying ours."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from inspect import signature
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Self

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.utils import force_list
from ray.rllib.utils.from_config import NotProvided

from copt.demos.dataset import Demos
from copt.demos.marks import mark_checked
from copt.errors import InputError
from copt.methods import build_method
from copt.rllib.embedded import ensure_ray
from copt.rllib.learner import ImitationLearner
from copt.rllib.module import ImitationModule
from copt.rllib.options import SUPPORTED, refuse_unsupported
from copt.rllib.runner import ImitationRunner, env_spec
from copt.training.parallel import build_for_envs
from copt.training.plan import DemoSource, Plan, Run

UNCHANGED: Any = NotProvided


class ImitationConfig(AlgorithmConfig):
    """What to learn goes in `imitation(...)`. An option of RLlib's either takes effect or is refused by name."""

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class=algo_class or resolve_name("copt.rllib.algorithm:Imitation"))
        self.method = "copt-ail"
        self.hyperparameters: Mapping[str, Any] = {}
        self.demos: DemoSource = None
        self.num_demos: int | None = None
        self.env_steps: int | None = None
        self.eval_every: int | None = None
        self.runs: Sequence[Run] | None = None
        self.stop: Mapping[str, float] | None = None
        self.init: str | Path | None = None
        self.compile: bool | None = None
        self.threads: int | None = None
        self.iteration_s = 2.0

        self.runner_callbacks: list[type] | None = None
        self.env_runner_cls: Any = ImitationRunner
        self.num_env_runners = 0
        self.sample_timeout_s = 600.0
        self.evaluation_sample_timeout_s = 3600.0
        self.max_num_env_runner_restarts = 20
        self._dont_auto_sync_env_runner_states = True  # every request carries its own weights
        # With RLlib's own defaults here, a user who asked for those very values could not be told that they are unused.
        self.lr = self.gamma = self.train_batch_size = None  # type: ignore[assignment]

    def imitation(
        self,
        *,
        method: str = UNCHANGED,
        hyperparameters: Mapping[str, Any] = UNCHANGED,
        demos: DemoSource = UNCHANGED,
        num_demos: int | None = UNCHANGED,
        env_steps: int | None = UNCHANGED,
        eval_every: int | None = UNCHANGED,
        runs: Sequence[Run] | None = UNCHANGED,
        stop: Mapping[str, float] | None = UNCHANGED,
        init: str | Path | None = UNCHANGED,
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
            env_steps: The budget of each run; by default 50,000, or 1,000 for each environment if that is more.
            eval_every: Environment steps between evaluations; by default a tenth of the budget.
            runs: A stack to train as one model, in place of `method`, `hyperparameters` and the seed.
            stop: `{"success_rate": x}` or `{"score": x}`: a run ends once fresh episodes confirm that it is that good.
            init: The folder of a saved policy to start from.
            compile: Whether to compile the updates; by default, where the run is long enough to gain.
            threads: Torch threads of each learner; by default torch's own choice.
            iteration_s: Roughly how long one `train()` lasts. It never changes what is learned.
        """
        for name, value in list(locals().items()):
            if name != "self" and value is not UNCHANGED:
                setattr(self, name, value)
        return self

    @classmethod
    def from_state(cls, state: Any) -> Any:
        """The config in an RLlib checkpoint. One from before `init` existed is given the settings that it ran with."""
        if "init" in state:
            return super().from_state(state)
        kept = SUPPORTED | set(signature(cls.imitation).parameters) | {"class"}  # the rest had no effect then
        config: Any = super().from_state({key: value for key, value in state.items() if key in kept})
        if isinstance(old := config.demos, Demos):  # unpickled without today's fields, and used unchecked then
            config.demos = mark_checked(Demos(old.episodes, old.format, old.action_repeat), env_spec(config))
        if config.runs:
            runs = [Run(replace(run.method, task="gait"), run.seed) for run in config.runs]
            return config.imitation(runs=runs, method="copt-ail", hyperparameters={})
        device = "cuda" if config.num_gpus_per_learner else "cpu"
        method = build_method(config.method, {**config.hyperparameters, "task": "gait"}, device=device)
        return config.imitation(hyperparameters=method.settings())

    def validate(self) -> None:
        """Refuse every option that would have no effect."""
        if (
            self.in_evaluation or self.runner_callbacks is not None
        ):  # a copy for the workers, of a config that has passed
            return super().validate()
        refuse_unsupported(self, ImitationConfig(), own=set(signature(ImitationConfig.imitation).parameters))
        if not issubclass(self.env_runner_cls, ImitationRunner):
            raise InputError("RLlib's env_runner_cls must be copt.rllib.runner.ImitationRunner or a subclass of it.")
        if not isinstance(self.evaluation_duration, int):
            raise InputError(f"evaluation_duration must be a number of episodes, not {self.evaluation_duration!r}.")
        if self.runs and (self.hyperparameters or self.method not in ("copt-ail", self.runs[0].method.name)):
            raise InputError("imitation(runs=...) holds its own methods. Leave out method and hyperparameters.")
        super().validate()

    def plan(self) -> Plan:
        """The checked plan of the runs that this config describes."""
        envs = self.num_envs_per_env_runner * max(1, self.num_env_runners // len(self.runs or [0]))
        device = "cuda" if self.num_gpus_per_learner else "cpu"
        return Plan.make(
            self.runs
            or [Run(build_for_envs(self.method, self.hyperparameters, device=device, envs=envs), self.seed or 0)],
            env_spec(self),
            self.demos,
            env_steps=self.env_steps,
            num_demos=self.num_demos,
            eval_every=self.eval_every,
            eval_episodes=int(self.evaluation_duration),
            envs_per_run=envs,
            stop=self.stop,
            init=self.init,
            compile=self.compile,
            local_rollouts=not self.num_env_runners,
        )

    def for_workers(self, model_config: dict[str, Any]) -> "ImitationConfig":
        """What RLlib's setup copies to every worker: the stack's shape, but not the demonstrations.

        The callbacks are set aside for the runners, or `on_algorithm_init` would come before there is a trainer.
        """
        config = self.copy(copy_frozen=False).imitation(demos=None).rl_module(model_config=model_config)
        config.runner_callbacks = [each for each in force_list(self.callbacks_class) if each is not RLlibCallback]
        config.callbacks_class, config.callbacks_on_algorithm_init = RLlibCallback, None
        return config

    def build_algo(self, *args: Any, **kwargs: Any) -> Any:
        """Starts a private Ray on loopback unless one is running."""
        ensure_ray()
        return super().build_algo(*args, **kwargs)

    def get_default_learner_class(self) -> type[ImitationLearner]:
        return ImitationLearner

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(module_class=ImitationModule)
