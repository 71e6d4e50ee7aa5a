"""From an experiment to its runs, and from runs to trials."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from copt.core.method import Method
from copt.envs import fingerprint
from copt.errors import InputError, unknown
from copt.methods import build_method, hyperparameters
from copt.methods.tasks import decision, for_task
from copt.training.parallel import build_for_envs
from copt.training.plan import Plan, Run
from copt_service.experiment_keys import Experiment
from copt_service.output import DistinctNames, readable
from copt_service.results import RunEntry
from copt_service.tuning.prints import first_lines_only
from copt_service.tuning.resources import Cluster, Layout, live_nodes
from copt_service.tuning.search import Candidate, by_candidate, candidates, proposals
from copt_service.tuning.storage import check_writable
from copt_service.tuning.stored import ExperimentPlan, RunPlan, TaskRecord, TrialPlan
from copt_service.tuning.targets import check_targets
from copt_service.tuning.tasks import Prepared, prepare

MAX_RUNS = 20_000
PROCESS_BYTES = 1 << 30
"""About what a trial's process takes besides its runs."""
OPTUNA_CANDIDATES_AT_ONCE = 8  # more at once would be a random search


@dataclass
class Launch:
    """An experiment that has passed every check, and is ready to start or to carry on."""

    plan: ExperimentPlan
    tasks: dict[str, Prepared]
    cluster: Cluster
    runs: list[RunEntry] = field(default_factory=list)
    """What results.json holds so far."""
    is_copy: bool = False
    """Whether its folder is a copy of another, from whose checkpoints and MLflow runs it must be parted."""


@dataclass(frozen=True)
class Draft:
    """A run that has yet to be put in a trial."""

    run: RunPlan
    method: Method
    task: Prepared
    num_demos: int | None
    for_envs: Callable[[int], Method]
    """The method as it is for so many environments a run, which only the trial's resources decide."""

    @property
    def size(self) -> int:
        """The bytes that the run takes, with the demonstrations' frames."""
        frames = self.task.demos.episodes.frames if self.task.demos and self.num_demos else None
        shown = 0 if frames is None else frames.nbytes
        return self.method.bytes_per_run(self.task.spaces, self.task.task.env_steps) + shown


def method_of(experiment: Experiment, name: str, candidate: Candidate, device: str = "cpu", envs: int = 1) -> Method:
    """Later values win: shared hyperparameters, `pretrain_steps`, the method's own section, the search's."""
    shared = {key: value for key, value in experiment.hyperparameters.items() if not isinstance(value, dict)}
    if experiment.pretrain_steps is not None:
        shared["pretrain_steps"] = experiment.pretrain_steps
    known = hyperparameters(name)
    own: Any = experiment.hyperparameters.get(name, {})
    given = {key: value for key, value in shared.items() if key in known} | own | candidate
    return build_for_envs(name, given, device=device, envs=envs)


def searched(experiment: Experiment, method: str) -> list[str]:
    """The dimensions of the search that `method` has."""
    known = hyperparameters(method)
    return [name for name in (experiment.search.space if experiment.search else []) if name in known]


def check_methods(experiment: Experiment) -> list[Method]:
    """Refuse unknown methods and hyperparameters, and values out of range anywhere in the search."""
    known = {key for name in experiment.method for key in hyperparameters(name)}
    space = experiment.search.space if experiment.search else {}
    for key, value in experiment.hyperparameters.items():
        if isinstance(value, dict) and key not in known:
            build_method(key, value)
        elif key not in known:
            raise InputError(f"hyperparameters: {unknown('hyperparameter', key, known)}")
        elif isinstance(value, dict | list):
            raise InputError(f"hyperparameters.{key} takes one value. To try several, move it to search.space.")
    for key in space.keys() - known:
        raise InputError(f"search.space: {unknown('hyperparameter', key, known)}")
    for name in experiment.method:
        for key in searched(experiment, name):
            for value in space[key].extremes:
                method_of(experiment, name, {key: value})
    return [method_of(experiment, name, {}) for name in experiment.method]


def planned(experiment: Experiment, *, dry: bool = False) -> Launch:
    """A new experiment's trials on the running Ray. Unless `dry`, the store for checkpoints is tried by writing."""
    tasks = prepare_tasks(experiment)
    cluster = Cluster.survey(experiment.resources)
    check_cameras(tasks)
    check_drafts(drafts := first_drafts(experiment, tasks, cluster.device(experiment.resources)))
    records = [TaskRecord(name=task.task.name, stem=task.task.stem, fingerprint=task.fingerprint) for task in tasks]
    plan = ExperimentPlan(experiment=experiment, tasks=records, trials=pack(experiment, drafts, cluster))
    if experiment.checkpoints.path:
        check_writable(plan.store(Path()), dry=dry)
    return Launch(plan, {task.task.name: task for task in tasks}, cluster)


def prepare_tasks(
    experiment: Experiment, out: Path | None = None, stems: Mapping[str, str] | None = None
) -> list[Prepared]:
    """Every check that needs no cluster, the quick ones first. On resuming, `stems` name the files in `out`."""
    needs_demos = [method.needs_demos for method in check_methods(experiment)]
    for experts in expert_experiments(experiment):
        first_drafts(experts, prepare_tasks(experts), "cpu")
    tasks = [replace(task, stem=(stems or {}).get(task.name, task.stem)) for task in experiment.each_task()]
    with first_lines_only():
        prepared = [prepare(task, needs_demos=any(needs_demos), out=out) for task in tasks]
        for task in prepared:
            check_targets(experiment, task, imitates=all(needs_demos))
            task.fingerprint = fingerprint(task.task.spec)
    return prepared


def check_cameras(tasks: list[Prepared]) -> None:
    """Refuse a cluster in which some node cannot render. This node has already built every environment."""
    from copt_service.jobs.preflight import check_nodes  # that package imports this one

    if len(live_nodes()) > 1 and (specs := [asdict(task.task.spec) for task in tasks if task.spaces.images]):
        check_nodes(specs)


def expert_experiments(experiment: Experiment) -> list[Experiment]:
    """The experiments that train this one's experts: one for all the tasks that train theirs alike."""
    groups: dict[str, dict[str, Any]] = {}
    for env, task in zip(experiment.env, experiment.each_task(), strict=True):
        if expert := task.demos.expert:
            if build_method(expert.method).needs_demos:
                raise InputError(f"demos.expert.method: {expert.method} needs demonstrations itself. Use `expert`.")
            alike = expert.model_dump(exclude={"env_steps", "episodes"})
            group = groups.setdefault(repr(alike), alike | {"env": [], "tasks": {}})
            group["env"].append(env)
            group["tasks"][task.name] = {"env_steps": expert.env_steps}
    shared = experiment.model_dump(include={"resources", "stack", "code"})
    shared |= {"evaluation": experiment.evaluation.model_dump(exclude={"every"}), "report": False}
    shared["checkpoints"] = experiment.checkpoints
    return [Experiment(name=f"{experiment.name[:190]}-experts", **shared, **group) for group in groups.values()]


def draft(
    experiment: Experiment, tasks: Iterable[Prepared], name: str, number: int, candidate: Candidate, device: str
) -> list[Draft]:
    """The runs of one method with the search's candidate `number`: every task, count of demonstrations and seed."""

    def method_for(task: Prepared, count: int | None, envs: int) -> Method:
        method = method_of(experiment, name, candidate, device, envs)
        start = task.init.architecture if task.init else None
        return for_task(method, task.traits(count), start) if count else method

    drafts, needs_demos = [], method_of(experiment, name, candidate).needs_demos
    for task in tasks:
        counts: list[Any] = (task.task.num_demos or [task.episodes]) if needs_demos else [None]
        swept = len(counts) > 1
        for count in counts:
            for_envs = cache(partial(method_for, task, count))
            method = for_envs(1)
            try:
                method.check(task.spaces, task.has_states)
            except InputError as error:
                raise InputError(f"{task.task.name}: {error}") from None
            if count and not candidate.keys() & {"gamma", "chunk", "history"}:
                task.notices += [text for text in decision(method, task.traits(count)) if text not in task.notices]
            parts = [task.task.stem, readable(name), swept and f"{count}demos", candidate and f"c{number}"]
            resolved = method.settings()
            for seed in experiment.seeds:
                run = RunPlan(
                    name="-".join(part for part in [*parts, f"seed{seed}"] if isinstance(part, str)),
                    method=name,
                    seed=seed,
                    settings=({"num_demos": count} if swept else {}) | candidate,
                    hyperparameters=resolved,
                )
                drafts.append(Draft(run, method, task, count, for_envs))
    return drafts


def proposed_drafts(experiment: Experiment, tasks: list[Prepared], runs: list[RunEntry], device: str) -> list[Draft]:
    """The runs of Optuna's next candidate for each method that has samples left."""
    search, drafts = experiment.search, []
    if not search or search.algorithm != "optuna":
        return []
    for name in experiment.method:
        own = [run for run in runs if run["method"] == name]
        for candidate in proposals(search, searched(experiment, name), own):
            with suppress(InputError):  # a combination that the method refuses
                drafts += draft(experiment, tasks, name, len(by_candidate(search, own)), candidate, device)
                break
    return drafts


def first_drafts(experiment: Experiment, tasks: list[Prepared], device: str) -> list[Draft]:
    """Every run that is known at the start: all of them, except that Optuna begins with one candidate a method."""
    search, drafts = experiment.search, []
    each = len(experiment.seeds) * sum(len(task.task.num_demos or [0]) for task in tasks)
    most = 1 if search and search.algorithm == "optuna" else MAX_RUNS + 1
    tried: dict[str, list[Candidate]] = {
        name: list(islice(candidates(search, searched(experiment, name)), most)) if search else [{}]
        for name in experiment.method
    }
    if each * sum(map(len, tried.values())) > MAX_RUNS:
        raise InputError(f"This is over the limit of {MAX_RUNS:,} runs. Use fewer seeds or settings, or split it.")
    for name, settings in tried.items():
        for number, candidate in enumerate(settings):
            drafts += draft(experiment, tasks, name, number, candidate, device)
    return drafts


def check_drafts(drafts: list[Draft]) -> None:
    """Make the trainer's own checks now, for the runs that have more to get wrong than `draft` has checked."""
    kinds = {(item.task.task.name, item.method.stack_key()): item for item in drafts if _needs_trainers_checks(item)}
    for item in kinds.values():
        task, runs = item.task.task, [Run(item.method, item.run.seed)]
        try:
            with first_lines_only():
                Plan.make(
                    runs,
                    task.spec,
                    item.task.demos,
                    env_steps=task.env_steps,
                    num_demos=item.num_demos,
                    init=task.init,
                    local_rollouts=False,
                )
        except InputError as error:
            raise InputError(f"{task.name}: {error}") from None


def _needs_trainers_checks(item: Draft) -> bool:
    task = item.task
    unbounded = not all(map(math.isfinite, (*task.spaces.low, *task.spaces.high)))
    awaits_expert = item.method.needs_demos and task.demos is None
    incomplete = task.demos is not None and (not task.demos.has_actions or task.demos.missing)
    unusual = task.init or unbounded or incomplete or task.spaces.images or task.spaces.hidden
    return bool(unusual or item.method.relative_actions) and not awaits_expert


def pack(experiment: Experiment, drafts: list[Draft], cluster: Cluster, taken: Iterable[str] = ()) -> list[TrialPlan]:
    """Put runs that can be one model into stacks that fit the memory, and give each trial its resources.

    A run whose name is `taken`, or is that of another draft, gets a number after it.
    """
    if not drafts:
        return []
    names = DistinctNames(taken)
    for item in drafts:
        item.run.name = names.claim(item.run.name)
    resources, search = experiment.resources, experiment.search
    largest = max(drafts, key=lambda item: item.size)
    cluster.check_memory(largest.run.method, largest.size, resources, cameras=bool(largest.task.spaces.images))
    on_gpu = cluster.device(resources) == "cuda"
    stacking = (on_gpu if experiment.stack is None else bool(experiment.stack)) and not (search and search.asha)
    stack_keys = {key: method.stack_key() for key, method in {id(item.method): item.method for item in drafts}.items()}
    groups: dict[Hashable, list[Draft]] = {}
    for item in drafts:
        key = (item.task.task.name, item.num_demos, stack_keys[id(item.method)]) if stacking else item.run.name
        groups.setdefault(key, []).append(item)

    expected = expected_trials(experiment, len(groups))
    room = int(cluster.run_bytes(resources, expected))
    spread = on_gpu and not cluster.autoscaling  # over idle GPUs, but not over ones that would have to be hired
    gpus_each = cluster.total("GPU") // expected // max(1, resources.learners) if spread else 1
    stacks = []
    for group in groups.values():
        most = min(room // max(item.size for item in group), math.ceil(len(group) / max(1, gpus_each)))
        count = math.ceil(len(group) / max(1, experiment.stack if type(experiment.stack) is int else most))
        stacks += [group[len(group) * i // count : len(group) * (i + 1) // count] for i in range(count)]
    # Stacks that were split for memory keep the share of a GPU that they were sized for.
    together = max(expected, min(len(stacks), int(cluster.total("GPU" if on_gpu else "CPU"))))

    if heaviest := max(map(_reserved, stacks)):
        together = min(together, cluster.room_for(heaviest, resources))

    @cache
    def layout(runs: int, interacts: bool, memory: int = 0) -> Layout:
        chosen = cluster.layout(experiment, trials=together, runs=runs, interacts=interacts, memory=memory)
        cluster.check_fit(chosen, resources)
        return chosen

    for stack in stacks:
        if (envs := layout(len(stack), stack[0].method.interacts).envs_per_run(len(stack))) > 1:
            for item in stack:
                item.run.hyperparameters = item.for_envs(envs).settings()
    return [
        TrialPlan(
            name=first.run.name + (f"+{len(others)}" if others else ""),
            task=first.task.task.name,
            num_demos=first.num_demos,
            env_steps=first.task.task.env_steps * first.method.interacts,
            interacts=first.method.interacts,
            eval_every=experiment.evaluation.every or max(1000, first.task.task.env_steps // 10),
            layout=layout(1 + len(others), first.method.interacts, _reserved([first, *others])),
            runs=[item.run for item in (first, *others)],
        )
        for first, *others in stacks
    ]


def _reserved(stack: list[Draft]) -> int:
    """The memory to set aside for a stack. Only with cameras can that run out before the cores do."""
    return sum(item.size for item in stack) + PROCESS_BYTES if stack[0].task.spaces.images else 0


def expected_trials(experiment: Experiment, known: int) -> int:
    """How many trials could run at once, when `known` of them are planned: Optuna adds more as it goes."""
    search = experiment.search
    return known * (min(search.samples, OPTUNA_CANDIDATES_AT_ONCE) if search and search.algorithm == "optuna" else 1)
