"""Carrying on from an output folder: what may change, what must not have, and whether the folder is a copy.

Nothing here but `separate` writes anything, so a refusal leaves the folder as it was.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from copt.envs import differences
from copt.errors import InputError
from copt.redaction import masked_paths, secrets_in, unmasked
from copt_service import credentials
from copt_service.experiment import Experiment, overridden, secret_of
from copt_service.results import RunEntry, is_extended, is_over, read_runs, read_versioned
from copt_service.tuning.checkpoints import Checkpoints
from copt_service.tuning.plan import Launch, check_cameras, method_of, prepare_tasks
from copt_service.tuning.resources import Cluster, fits
from copt_service.tuning.storage import check_writable
from copt_service.tuning.stored import VERSION, ExperimentPlan, TaskRecord, TrialPlan, new_id, upgraded
from copt_service.tuning.tasks import Prepared
from copt_service.yaml_input import validated


def stored_experiment(out: Path, overrides: Sequence[str], secrets: Mapping[str, Any]) -> Experiment:
    """The experiment in `out` after the overrides, with its secrets: those given, else those kept on this machine."""
    document = read_versioned(out / "settings.json", VERSION)
    if not isinstance(public := document.get("experiment"), dict):
        raise InputError(f"{out} does not hold an experiment. Name the folder that `copt run` wrote.")
    known = credentials.kept(str(document.get("id"))) | dict(secrets)
    hidden, others = masked_paths(public), []
    for override in overrides:
        if not (given := secret_of(override)):
            others.append(override)
        elif paths := [path for path in hidden if _as_override(path) == given[0]]:
            known |= dict.fromkeys(paths, given[1])
        else:
            raise InputError(f"{given[0]} is not a masked secret of this experiment, so it cannot change on resuming.")
    if missing := masked_paths(data := unmasked(public, known)):
        again = " ".join(dict.fromkeys(f"{_as_override(path)}=VALUE" for path in missing))
        raise InputError(f"Secrets are not stored in an output folder. Give them again on resuming: {again}")
    return overridden(data, others)


def _as_override(path: str) -> str:
    return re.sub(r"^env\.\d+\.", "env.", path)


def resumed(out: Path, experiment: Experiment, *, moved: bool) -> Launch:
    """What is left to do in `out`, once every check has passed. `experiment` is the stored one after the overrides.

    `moved` vouches that `out` replaces the folder that ran, wherever that was.
    """
    document = read_versioned(out / "settings.json", VERSION)
    try:
        plan = validated(ExperimentPlan, upgraded(document, experiment))
        sizes = {key: document["experiment"][key] for key in ("resources", "evaluation")}
    except (KeyError, TypeError) as error:
        raise InputError(f"{out / 'settings.json'} is damaged ({error!r}). Restore it from a backup.") from None
    names = [run.name for trial in plan.trials for run in trial.runs]
    if len(set(names)) < len(names):
        raise InputError(f"Two runs in {out} share a name, so their results are mixed. Start a new experiment.")
    before = validated(Experiment, {"env": "any", **sizes})
    resized = (before.resources, before.evaluation) != (experiment.resources, experiment.evaluation)
    runs = read_runs(file) if (file := out / "results.json").exists() else []
    tasks = prepare_tasks(experiment, out, {record.name: record.stem for record in plan.tasks})
    launch = Launch(plan, {task.task.name: task for task in tasks}, Cluster.survey(experiment.resources), runs)
    check_cameras(tasks)
    launch.is_copy = not moved and _is_copy(plan, out)
    if experiment.checkpoints.path:
        check_writable(plan.store(out), dry=launch.is_copy)

    by_name, continuing = {run["name"]: run for run in runs}, []
    for trial in plan.trials:
        _restore_secrets(trial, experiment)
        own = [by_name[run.name] for run in trial.runs if run.name in by_name]
        trial.env_steps = launch.tasks[trial.task].task.env_steps * trial.interacts
        _check_budget(trial, max((run["env_steps"] for run in own), default=0))
        if not own or any(not is_over(run) or is_extended(run, trial.env_steps, experiment.stop_rule) for run in own):
            _check_can_continue(launch, out, trial, own)
            _refit(launch, trial, resized)
            continuing.append(trial)
    for record in plan.tasks:
        if trials := [trial for trial in continuing if trial.task == record.name]:
            _check_environment(launch, record, trials, out)
    return launch


def _restore_secrets(trial: TrialPlan, experiment: Experiment) -> None:
    for run in trial.runs:
        if masked_paths(run.hyperparameters):
            run.hyperparameters = unmasked(
                run.hyperparameters, secrets_in(method_of(experiment, run.method, {}).settings())
            )


def _check_budget(trial: TrialPlan, taken: int) -> None:
    if trial.env_steps < taken:
        raise InputError(f"{trial.name} has already taken {taken:,} steps. Set env_steps to that or more.")


def _check_can_continue(launch: Launch, out: Path, trial: TrialPlan, runs: list[RunEntry]) -> None:
    task, store = launch.tasks[trial.task], launch.plan.store(out)
    if any(run["demos_hash"] not in (None, task.digest) for run in runs):
        raise InputError(f"The demonstrations of {trial.name} have changed. Restore {out / task.file}.")
    if checkpoint := Checkpoints(store, trial.name).latest():
        _check_budget(trial, checkpoint.env_steps)
    elif any(run["checkpoint_steps"] is not None or run["status"] == "finished" for run in runs):
        raise InputError(
            f"{trial.name} has no checkpoint in {store}. Restore it there, give checkpoints.path=WHERE, "
            "or start a new experiment."
        )


def _refit(launch: Launch, trial: TrialPlan, resized: bool) -> None:
    """Keep the trial's resources, on which exact resuming depends, unless they were changed or no longer fit."""
    experiment, cluster, runs = launch.plan.experiment, launch.cluster, len(trial.runs)
    if not resized and fits(trial.layout.bundles(), cluster.nodes):
        return
    layout = cluster.layout(
        experiment, trials=len(launch.plan.trials), runs=runs, interacts=trial.interacts, memory=trial.layout.memory
    )
    if trial.interacts and layout.envs_per_run(runs) != (envs := trial.layout.envs_per_run(runs)):
        raise InputError(
            f"{trial.name} began with {envs} environments a run, and these resources give it "
            f"{layout.envs_per_run(runs)}. Keep resources.runners times resources.envs_per_runner as it was."
        )
    cluster.check_fit(layout, experiment.resources)
    trial.layout = layout


def _check_environment(launch: Launch, record: TaskRecord, trials: list[TrialPlan], out: Path) -> None:
    """Refuse to join results from two environments in one curve or one mean, unless the user says so."""
    task: Prepared = launch.tasks[record.name]
    before, record.fingerprint = record.fingerprint, task.fingerprint
    begun = [run for run in launch.runs if run["env"] == task.task.label and run["curve"]]
    if before is None or not begun or not (changes := differences(before, task.fingerprint)):
        return
    what = f"The environment of {record.name} has changed since its runs began: {'; '.join(changes)}"
    if not launch.plan.experiment.checkpoints.allow_changed_env:
        policy = next((out / run["policy"] for run in begun if run["policy"]), "POLICY")
        raise InputError(
            f"{what}. Undo the change; or start a new experiment from the policy, with `copt run ... init={policy}`; "
            "or, to carry on all the same, resume with checkpoints.allow_changed_env=true."
        )
    names = {run.name for trial in trials for run in trial.runs}
    for run in launch.runs:
        if run["name"] in names:
            run["doubts"].append(
                f"{what}. The run went on in the new one after {run['checkpoint_steps'] or 0:,} steps."
            )
    task.notices.append(f"{what}. Carrying on, as asked.")


def _is_copy(plan: ExperimentPlan, out: Path) -> bool:
    """Whether another folder may hold the same experiment. A move to another disk cannot be told from a copy."""
    if plan.home is None:  # version 1 did not note its folder, and only a shared store puts checkpoints at risk
        return plan.experiment.checkpoints.path is not None
    if plan.home.inode != out.stat().st_ino:
        return True
    with suppress(OSError, ValueError, KeyError, TypeError):  # on another disk, a copy may get the same inode
        home = Path(plan.home.path)
        return not home.samefile(out) and json.loads((home / "settings.json").read_bytes())["id"] == plan.id
    return False


def separate(launch: Launch, out: Path) -> None:
    """Give a copied folder an id and checkpoints of its own. The original's are only read."""
    plan = launch.plan
    shared, plan.id = plan.store(out), new_id()
    for run in launch.runs:
        run["mlflow_run_id"] = None
    if not plan.experiment.checkpoints.path:
        return
    check_writable(plan.store(out))
    for trial in plan.trials:
        theirs = Checkpoints(shared, trial.name)
        with suppress(InputError):  # a damaged checkpoint of a trial that is not going on
            if checkpoint := theirs.latest():
                replace(theirs, store=plan.store(out)).save(checkpoint.snapshot, keep=1)


def delete_stored(out: Path) -> None:
    """Remove what the experiment in `out` keeps for resuming: its checkpoints and its secrets."""
    document = read_versioned(out / "settings.json", VERSION)
    place = {key: document["experiment"][key] for key in ("name", "checkpoints")}
    plan = validated(ExperimentPlan, upgraded(document, validated(Experiment, {"env": "any", **place})))
    store = plan.store(out)
    for trial in plan.trials:
        for name in store.names(trial.name):
            store.delete(f"{trial.name}/{name}")
    credentials.forget(plan.id)
