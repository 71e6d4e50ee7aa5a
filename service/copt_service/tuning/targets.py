"""Refuses a `stop` or a `search.metric` that asks for a figure which a task will never have."""

import numpy as np

from copt.envs import make_env, reports_success
from copt.envs.probes import probe_actions
from copt.errors import InputError
from copt.rollout.play import play
from copt.scores import LENGTH_TOLERANCE
from copt_service.experiment_keys import Experiment, Stop
from copt_service.scoring import unlike_lengths
from copt_service.tuning.tasks import Prepared


def check_targets(experiment: Experiment, task: Prepared, *, imitates: bool) -> None:
    """`imitates` says whether every method of the experiment learns from the demonstrations."""
    stop, metric = experiment.stop or Stop.model_construct(), experiment.search and experiment.search.metric
    name, spec = task.task.name, task.task.spec
    wants_success = "stop.success_rate" if stop.success_rate else metric == "success_rate" and "search.metric"
    if (wants_success or spec.success) and not reports_success(spec):
        raise InputError(
            f"{wants_success or 'env.success'} needs a success rate, but {name} reports neither `success` nor "
            "`is_success` in its `info`. Name its own key as env.success, or use another measure."
        )
    if metric in ("end_distance", "state_distance") and not imitates:
        raise InputError(f"search.metric={metric} needs methods that learn from demonstrations. Use another metric.")
    recorded = set(task.spaces.columns) - set(task.demos.missing if task.demos else ())
    if metric in ("end_distance", "state_distance") and not recorded:
        raise InputError(f"search.metric={metric} needs recorded parts that are not images. Use another metric.")
    if stop.score is not None and (reason := _why_no_score(task, imitates)):
        raise InputError(f"stop.score needs a score, but {name} has none: {reason}. Use stop.success_rate, or no stop.")


def _why_no_score(task: Prepared, imitates: bool) -> str | None:
    if not imitates:
        return "a method here uses no demonstrations"
    if task.demos is None:  # an expert will be recorded, over whole episodes
        return None
    if not task.expert_return:
        return "the demonstrations' return is unknown or zero"
    facts, first = task.facts(), task.demos.episodes.action[:1]
    if not task.demos.has_actions:
        with make_env(task.task.spec) as env:
            first = probe_actions(env, 0, 1)
    [episode] = play(lambda obs: np.repeat(first, len(obs), axis=0), task.task.spec, 1, 0, frames=False)
    recorded, played = facts["expert_steps"], len(episode.reward)
    cut_short = not facts["expert_ended"] and played > LENGTH_TOLERANCE * recorded
    too_long = not episode.terminated and recorded > LENGTH_TOLERANCE * played
    return unlike_lengths(recorded, played) if cut_short or too_long else None
