"""The keys of an experiment file, with their defaults and the checks on their values."""

from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    SerializerFunctionWrapHandler,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_serializer,
    model_validator,
)

from copt.demos.options import ReadOptions
from copt.envs import EnvSpec
from copt.errors import InputError, unknown
from copt.training.budget import default_env_steps
from copt_service.output import DistinctNames, readable
from copt_service.search_settings import Search
from copt_service.yaml_input import (
    Count,
    Lowered,
    Section,
    Seeds,
    Whole,
    describe,
    distinct,
    key_form,
    listed,
    respelt,
)

MAX_WORKERS = 10_000


def _method_name(name: str) -> str:
    return name if ":" in name else key_form(name).replace("_", "-")


def _hyperparameters(values: dict[str, Any]) -> dict[str, Any]:
    """A key above a mapping names a method; any other is a hyperparameter."""
    shared = respelt({key: value for key, value in values.items() if not isinstance(value, dict)})
    return shared | {_method_name(key): respelt(value) for key, value in values.items() if isinstance(value, dict)}


def _auto(value: Any) -> Any:
    return None if isinstance(value, str) and value.lower() == "auto" else value


Auto = BeforeValidator(_auto)
Text = Annotated[str, Field(min_length=1, max_length=200)]
Positive = Annotated[float, Field(gt=0)]
Cores = Annotated[float, Field(ge=0.01, le=MAX_WORKERS)]
Workers = Annotated[Whole, Field(le=MAX_WORKERS)]
Episodes = Annotated[Count, Field(le=MAX_WORKERS)]
MethodName = Annotated[Text, AfterValidator(_method_name)]
Hyperparameters = Annotated[dict[str, JsonValue], AfterValidator(_hyperparameters)]
Counts = Annotated[list[Count], Field(min_length=1), BeforeValidator(listed), AfterValidator(distinct)]


class Env(Section):
    """An environment and how it is observed."""

    id: Text
    """`dm_control/DOMAIN-TASK`, `metaworld/TASK`, a Gymnasium id, or `module:factory` for your own."""
    name: Text | None = None
    """What results and `{task}` call it. Needed only where two environments have the same id."""
    kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Arguments for the task, for `gymnasium.make` or for the factory."""
    action_repeat: Count = 1
    """The simulator steps that each action is held for."""
    obs_keys: Annotated[tuple[str, ...], BeforeValidator(listed)] | None = None
    """The parts of a Dict observation to use, in order. By default all."""
    max_episode_steps: Count | None = None
    """The time limit. By default the environment's own, or 1,000 simulator steps."""
    success: Text | None = None
    """The `info` key that reports success. By default `success` or `is_success`, if present."""
    action_bounds: tuple[float | list[float], float | list[float]] | None = None
    """[low, high], for actions that the environment leaves unbounded. By default they come from the demonstrations."""
    pixels: bool = False
    """Observe a dm_control task through its camera alone."""
    policy_keys: Annotated[tuple[str, ...], BeforeValidator(listed)] | None = None
    """The parts of the observation that the policy may read. Training may use the rest. By default all."""

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        return {"id": value} if isinstance(value, str) else value

    @property
    def spec(self) -> EnvSpec:
        return EnvSpec(**self.model_dump(exclude={"name"}))

    @property
    def task(self) -> str:
        return self.name or self.spec.task


class Expert(Section):
    """Train on the true reward first, and record the demonstrations from the best seed's last policy."""

    env_steps: Count
    """The expert's budget."""
    episodes: Episodes = 10
    """How many demonstrations it records."""
    method: MethodName = "expert"
    """A method that needs no demonstrations."""
    seeds: Seeds = Field(default_factory=lambda: [0])
    """One expert is trained for each."""
    hyperparameters: Hyperparameters = Field(default_factory=dict)
    """What differs from that method's defaults."""


class DemoSource(Section):
    """Files with their `ReadOptions`, an expert to train, or neither: the bundled expert."""

    model_config = ConfigDict(extra="allow")
    path: str | Annotated[list[str], Field(min_length=1)] | None = None
    """A file, folder or glob, or a list of them that is joined in order. `{task}` stands for the task's name."""
    expert: Expert | None = None
    """An expert to train and record, in place of a path."""

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | list) else value

    @field_validator("path", mode="before")
    @classmethod
    def _plain_paths(cls, value: Any) -> Any:
        if isinstance(value, list):
            if not value or not all(path and isinstance(path, str) for path in value):
                raise InputError("list one path or more. Read options go beside `path`, and hold for every file")
            distinct(value)
        return value

    @property
    def paths(self) -> list[str]:
        return [self.path] if self.path and isinstance(self.path, str) else list(self.path or [])

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        known = [option.name for option in fields(ReadOptions)]
        for key in self.model_extra or {}:
            if key not in known:
                raise unknown("key", key, [*known, "path", "expert"])
        if self.path and self.expert:
            raise InputError("give either a path or an expert to train, not both")
        self.read_options()
        reading = [key for key in self.model_extra or {} if key != "action" or not self.ignores_actions]
        if reading and not self.path:
            raise InputError(f"{', '.join(reading)} says how to read a file, but there is no path. Add one")
        return self

    @property
    def ignores_actions(self) -> bool:
        """Whether `action: none` is set, which an expert's demonstrations take too."""
        return self.read_options().ignores_actions

    def read_options(self) -> ReadOptions:
        try:
            return TypeAdapter(ReadOptions).validate_python(self.model_extra or {})
        except ValidationError as error:
            raise InputError(describe(error)) from None


class TaskValues(Section):
    """One task's exceptions to the experiment's values."""

    env_steps: Whole | None = None
    """This task's budget."""
    num_demos: Counts | None = None
    """This task's number of demonstrations."""
    demos: DemoSource | None = None
    """This task's demonstrations, in the same form as `demos`. `null` is the bundled expert."""
    init: str | None = None
    """This task's policy to start from."""

    @field_validator("demos", mode="before")
    @classmethod
    def _null_is_the_bundled_expert(cls, value: Any) -> Any:
        return {} if value is None else value

    @model_serializer(mode="wrap")
    def _only_exceptions(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if value is not None}


class Stop(Section):
    """End a run, as finished, once it is confirmed to be this good."""

    success_rate: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of episodes that must succeed."""
    score: float | None = None
    """The score to reach, where 1 is the demonstrations' return."""

    @model_validator(mode="after")
    def _one_target(self) -> Self:
        if (self.success_rate is None) == (self.score is None):
            raise InputError("give one of success_rate and score, as in `stop: {success_rate: 0.9}`")
        return self


class EvaluationSettings(Section):
    """How often and how thoroughly policies are evaluated."""

    every: Annotated[Count | None, Auto] = None
    """Steps between evaluations. By default a tenth of the budget, and at least 1,000."""
    episodes: Episodes = 10
    """Episodes in each evaluation."""
    runners: Annotated[Workers | None, Auto] = None
    """Processes that evaluate while training goes on. By default as many as fit."""


class Resources(Section):
    """What one trial takes. None means "choose to fit the machine"."""

    device: Annotated[Literal["auto", "cpu", "cuda"], Lowered] = "auto"
    """Where to learn. `auto` takes a GPU if there is a usable one."""
    cpus: Annotated[Cores | None, Auto] = None
    """The cores, and torch threads, of the trial's own process."""
    gpus: Annotated[Annotated[float, Field(ge=0)] | None, Auto] = None
    """For each learner: 1, or a fraction to share a GPU."""
    gpu_memory_gb: Annotated[Positive | None, Auto] = None
    """The memory that stacks are sized for. By default the local card's, else 16."""
    runners: Annotated[Workers | None, Auto] = None
    """Separate processes that step environments."""
    envs_per_runner: Episodes = 1
    """The environments that each runner steps for a run, and a vector environment's `num_envs`."""
    cpus_per_runner: Annotated[Cores | None, Auto] = None
    """By default 1, or 0.5 where whole cores would not fit."""
    learners: Workers = 0
    """Separate learning processes, which average their gradients. With 0, the trial's own process learns."""
    cpus_per_learner: Annotated[Cores | None, Auto] = None
    """The cores of each separate learner."""
    compile: Annotated[bool | None, Auto] = None
    """Whether to compile the updates. By default, where the run is long enough to gain."""
    max_concurrent: Annotated[Count | None, Auto] = None
    """The most trials at once. By default as many as fit."""
    retries: Whole = 3
    """How often a trial whose process died restarts from its last checkpoint."""
    wait_s: Annotated[Positive | None, Auto] = None
    """How long to wait for nodes to join, instead of refusing a trial that does not fit."""
    stall_s: Positive = 900.0
    """A trial that makes no progress for this long is restarted."""

    @model_validator(mode="after")
    def _consistent_gpus(self) -> Self:
        if self.gpus is not None and self.gpus > 1:
            raise InputError(f"a learner uses at most one GPU, not {self.gpus:g}. For more, set resources.learners")
        if self.gpus is not None and self.device == ("cpu" if self.gpus else "cuda"):
            raise InputError(f"gpus={self.gpus:g} contradicts device={self.device}. Remove one")
        return self


class Checkpointing(Section):
    """Where and how often trials save their state."""

    path: str | None = None
    """A folder or `s3://BUCKET/PREFIX`. By default `checkpoints` in the output folder."""
    every_s: Annotated[Annotated[float, Field(ge=0)] | None, Auto] = None
    """Seconds between checkpoints. By default 60, or more if saving would take over 3% of the time."""
    keep: Whole = 2
    """How many to keep for each trial. With 0 none is taken, which rules out resuming."""
    allow_changed_env: bool = Field(default=False, exclude=True)
    """Resume although the environment behaves differently. It is not stored, so it holds for one command."""


@dataclass(frozen=True)
class Task:
    """One environment with the values that hold for it."""

    name: str
    label: str
    """`env` in results.json."""
    spec: EnvSpec
    demos: DemoSource
    num_demos: list[int] | None
    env_steps: int
    stem: str
    """Its name in file names, which no other task of the experiment has."""
    init: str | None = None
    """The folder of the policy that its runs start from."""


class Experiment(Section):
    """An experiment file after its overrides."""

    name: Text = "experiment"
    """The name in MLflow and in reports. By default the file's name."""
    env: Annotated[list[Env], Field(min_length=1), BeforeValidator(listed)]
    """An environment's id or a mapping with its options. A list trains on each."""
    demos: DemoSource = DemoSource()
    """A path, a list of paths, or a mapping. By default the task's bundled expert."""
    num_demos: Counts | None = None
    """Train on the first so many episodes and hold out the rest. A list tries each number."""
    method: Annotated[list[MethodName], Field(min_length=1), BeforeValidator(listed), AfterValidator(distinct)] = Field(
        default_factory=lambda: ["copt-ail"]
    )
    """A method's name, or `module:Class` for your own. A list tries each."""
    seeds: Seeds = Field(default_factory=lambda: [0])
    """One seed, a list, or a range such as `0..63`."""
    env_steps: Whole = default_env_steps(1)
    """Each run's budget of simulator steps. By default at least 1,000 for each of `resources.envs_per_runner`."""
    pretrain_steps: Whole | None = None
    """The updates that cloning takes. By default the method's own number."""
    init: str | None = None
    """A saved policy's folder to start from. It may hold `{task}`."""
    stop: Stop | None = None
    """End a run early, once it is confirmed to be good enough."""
    hyperparameters: Hyperparameters = Field(default_factory=dict)
    """Values for every method that has them, or under a method's name for it alone."""
    tasks: dict[str, TaskValues] = Field(default_factory=dict)
    """Exceptions for single tasks, under each task's name."""
    search: Search | None = None
    """A search over hyperparameters."""
    stack: Annotated[bool | Count | None, Auto] = None
    """Whether similar runs train as one model, or the most runs in one. By default only on a GPU."""
    evaluation: EvaluationSettings = EvaluationSettings()
    """How often and how thoroughly policies are evaluated."""
    resources: Resources = Resources()
    """What each trial takes. By default the machine is divided among the trials."""
    checkpoints: Checkpointing = Checkpointing()
    """Where and how often trials save their state."""
    report: bool = True
    """Whether to end with a report and videos."""
    video: bool = True
    """Whether that ending includes the videos."""
    code: str | None = None
    """The folder that holds the user's own modules."""

    @model_validator(mode="after")
    def _budget_for_many_envs(self) -> Self:
        if "env_steps" not in self.model_fields_set:
            self.env_steps = default_env_steps(self.resources.envs_per_runner)
        return self

    @model_validator(mode="after")
    def _match_tasks(self) -> Self:
        names: dict[str, str] = {}
        for env in self.env:
            if names.keys() & (own := {env.task.lower(), (env.name or env.id).lower()}):
                raise InputError(
                    f"env: two environments are called {env.task!r}, apart from letter case. "
                    "Remove one, or give it a `name`"
                )
            names |= dict.fromkeys(own, env.task)
        names = {env.id.lower(): env.task for env in self.env} | names
        for key in self.tasks:
            if key.lower() not in names:
                raise InputError(f"tasks: {unknown('task', key, [env.task for env in self.env])}")
        self.tasks = {names[key.lower()]: values for key, values in self.tasks.items()}
        return self

    @property
    def stop_rule(self) -> dict[str, float] | None:
        """`stop` as the trainer and results.json have it."""
        return self.stop.model_dump(exclude_none=True) if self.stop else None

    def each_task(self) -> list[Task]:
        """One task for each environment, with its exceptions applied and `{task}` filled in."""
        tasks, stems = [], DistinctNames()
        for env in self.env:
            own = self.tasks.get(env.task, TaskValues())
            demos = own.demos or self.demos
            if paths := [path.replace("{task}", env.task) for path in demos.paths]:
                demos = demos.model_copy(update={"path": paths if len(paths) > 1 else paths[0]})
            init = (own.init or self.init or "").replace("{task}", env.task) or None
            env_steps = self.env_steps if own.env_steps is None else own.env_steps
            counts = own.num_demos or self.num_demos
            stem = stems.claim(readable(env.task))
            tasks.append(Task(env.task, env.name or env.id, env.spec, demos, counts, env_steps, stem, init))
        return tasks
