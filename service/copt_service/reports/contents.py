"""What a report says, section by section."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from copt_service.reports import tables
from copt_service.reports.across import MAX_RIVALS, compare
from copt_service.reports.diagnostics import DISTANCES, agreements
from copt_service.reports.figures import aggregates, curves, outcomes
from copt_service.reports.figures.style import Styles, styles
from copt_service.reports.formats import Table
from copt_service.reports.groups import Group, group_runs, leading
from copt_service.reports.sources import ExperimentResults, RunResult
from copt_service.results import METRICS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_PANELS = 16
MAX_DIAGNOSTIC_PANELS = 8
MAX_LINES = 16
MAX_SETTINGS = 6


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    caption: str
    draw: Callable[[], "Figure | None"]
    """Gives None where the runs hold nothing for this figure."""


Sections = dict[str, list[Chart | Table | str]]


def contents(experiments: list[ExperimentResults]) -> tuple[list[str], Sections]:
    """The notes that head the page, and its sections by title."""
    runs = [run for experiment in experiments for run in experiment.runs]
    groups = group_runs(runs)
    per_method = min(MAX_SETTINGS, max(2, MAX_LINES // len({run.method for run in runs})))
    best = leading(groups, per_method)
    tasks = list(dict.fromkeys(group.task for group in groups))
    drawn = [group for group in best if group.task in tasks[:MAX_PANELS]]
    looks = styles(group.variant for group in best)

    notes = _cautions(experiments, groups)
    if len(best) < len(groups):
        notes.append(
            f"Curves and comparisons show the best {per_method} settings of each method, chosen by their results, "
            "which flatters them. The sweep figure and the tables for each task hold all settings."
        )
    if len(tasks) > MAX_DIAGNOSTIC_PANELS:
        notes.append(
            f"Figures by task stop after {MAX_PANELS} tasks, and those of diagnostics after {MAX_DIAGNOSTIC_PANELS}. "
            "Choose others with --env."
        )
    diagnosed = [group for group in drawn if group.task in tasks[:MAX_DIAGNOSTIC_PANELS]]
    sweep = "One point for each run on any task; lines join the means of finished runs at each value."
    return notes, {
        "Learning curves": _learning_curves(drawn, looks),
        "Final results": _final_results(groups, drawn, looks),
        f"Time to {tables.target(groups)}": _time_to_expert(groups, drawn, looks),
        "Across tasks" if len(tasks) > 1 else "Comparison": _across_tasks(best, looks),
        "Sweep": [Chart("sweep", "Last result against each setting", sweep, partial(outcomes.sweep, runs, MAX_PANELS))],
        "Diagnostics without the true reward": _diagnostics(runs, diagnosed, looks),
        "Runs": [tables.unfinished(groups), tables.declines(groups), tables.notices(groups), tables.all_runs(groups)],
    }


def _cautions(experiments: list[ExperimentResults], groups: list[Group]) -> list[str]:
    runs = [run for group in groups for run in group.runs]
    early = [run for run in runs if not run.complete]
    by_return = [run for group in groups if group.metric == "return" for run in group.runs]
    unknown = sorted({run.env for run in by_return if run.mean_return is not None and not run.expert_return})
    negative = sorted({run.env for run in runs if (run.reference_return or 0) < 0})
    blind = sorted({group.task for group in groups if group.metric == "end_distance"})
    rewarded = sorted({run.method for run in runs if run.used_task_reward})
    worse = len(tables.declines(groups).rows)
    cautions = {
        f"Not in the means: {tables.tally(early)}. Figures mark them with ×; “Runs” gives the causes.": early,
        f"In {worse} of {len(runs)} runs the last policy is clearly worse than an earlier one, which was kept too. "
        "“Runs” says where.": worse,
        "A search used true success or return to choose or prune runs, so these results are not reward-free.": any(
            experiment.selected_by_true_return for experiment in experiments
        ),
        f"Runs of {', '.join(rewarded)} also learned from the environment's own success signal or reward "
        "(task_weight), so they are not reward-free.": rewarded,
        "Some runs ended early because they met `stop`. Their last policy was chosen by its evaluations, and mean "
        "curves hold it level from there on.": any(run.stopped_at is not None for run in runs),
        "Where only one seed finished there is no interval, and a difference may be luck.": any(
            len(group.complete) == 1 for group in groups
        ),
        "Runs that differ in settings, budget or demonstrations, or that repeat a seed, are not pooled. "
        "Their names say how they differ.": any(group.variant.label != group.variant.method for group in groups),
        f"No scores for {', '.join(unknown)}: the demonstrations' return is unknown or zero.": unknown,
        f"There is neither reward nor success on {', '.join(blind)}. Results there are end distances: how far episodes "
        "end from where the recordings do, so lower is better.": blind,
        f"The expert's return is negative on {', '.join(negative)}. The score there is 1 + (return − expert) / "
        "|expert|: 0.9 is a return 10% worse than the expert's, and poor policies score far below 0.": negative,
    }
    doubts = [f"Doubt about {run.env}: {doubt}" for run in runs for doubt in run.doubts]
    unscored = {run.env: f"No scores for {run.env}: {run.why_no_score}." for run in runs if run.why_no_score}
    return [*dict.fromkeys(doubts), *(text for text, applies in cautions.items() if applies), *unscored.values()]


def _judged_by(groups: list[Group], metric: str) -> list[Group]:
    """The groups to draw for `metric`. Returns are drawn beside success rates, but not where there is no reward."""
    if metric == "return":
        return [group for group in groups if group.metric != "end_distance"]
    return [group for group in groups if group.metric == metric]


def _learning_curves(drawn: list[Group], looks: Styles) -> list[Chart | Table | str]:
    caption = (
        "Mean of the finished seeds, with a 95% bootstrap interval: for two or three seeds just their range, which "
        "understates the doubt. Methods that use no simulator, such as BC, are level lines."
    )
    timing = "Wall time includes pretraining, and depends on the machine and on what else ran on it."
    return [
        Chart(
            f"{name}-{clock}",
            f"{METRICS[metric].capitalize()} against {x}",
            text,
            partial(curves.learning_curves, _judged_by(drawn, metric), looks, clock, metric),
        )
        for metric, name in (("success_rate", "success"), ("end_distance", "end-distance"), ("return", "curves"))
        for clock, x, text in (("steps", "environment steps", caption), ("minutes", "wall time", timing))
    ]


def _final_results(groups: list[Group], drawn: list[Group], looks: Styles) -> list[Chart | Table | str]:
    def chart(name: str, metric: str, meaning: str) -> Chart:
        draw = partial(outcomes.final_results, _judged_by(drawn, metric), looks, metric)
        return Chart(name, f"Final {METRICS[metric]}s", f"The last policy, never the best one seen. {meaning}", draw)

    return [
        chart("final-success", "success_rate", "An episode counts if it succeeds at any step."),
        chart("final-end-distance", "end_distance", "Lower is better."),
        chart("final-returns", "return", "A score, where there is one, is this return divided by the expert's."),
        tables.task_matrix(groups, "success_rate"),
        tables.task_matrix(groups, "score"),
        tables.final_scores(groups),
    ]


def _time_to_expert(groups: list[Group], drawn: list[Group], looks: Styles) -> list[Chart | Table | str]:
    caption = (
        f"Each run's first evaluation at {tables.target(groups)}. The grey column counts those that never got there."
    )
    charts = [
        Chart(f"{clock}-to-expert", clock.title(), caption, partial(outcomes.times_to_expert, drawn, looks, clock))
        for clock in curves.CLOCKS
    ]
    return [*charts, tables.time_to_expert(groups)]


def _across_tasks(groups: list[Group], looks: Styles) -> list[Chart | Table | str]:
    comparison = compare(groups)
    if comparison is None or (len(comparison.tasks) == 1 and len(comparison.scores) == 1):
        return []
    text = (
        f"The last {comparison.measure} of each finished run on {', '.join(comparison.tasks)}. Each task weighs the "
        "same. Intervals come from resampling seeds within each task, and are too narrow with under about five seeds."
    )
    if comparison.left_out:
        text += f" Left out for want of a result on every task: {', '.join(comparison.left_out)}."
    if len(comparison.scores) > MAX_RIVALS:
        text += f" Probabilities of improvement are for the {MAX_RIVALS} highest interquartile means."
    middle = "The mean of the middle half of all runs, with its 95% interval."
    above = "A curve that is nowhere below another is better at every level."
    beats = "The chance that a run of the row's method beats one of the column's, on a task picked at random."
    return [
        text,
        Chart("iqm", "Interquartile mean", middle, partial(aggregates.interquartile_means, comparison, looks)),
        Chart("profiles", "Performance profiles", above, partial(aggregates.profiles, comparison, looks)),
        Chart("improvement", "Probability of improvement", beats, partial(aggregates.improvements, comparison)),
        tables.interquartile_means(comparison),
        tables.improvements(comparison),
    ]


def _diagnostics(runs: list[RunResult], drawn: list[Group], looks: Styles) -> list[Chart | Table | str]:
    def chart(name: str, title: str, caption: str, y: str, beside: str = "") -> Chart:
        draw = partial(curves.diagnostic_curves, drawn, looks, name, y, beside)
        return Chart(name.replace("_", "-"), title, caption, draw)

    def distance(name: str, y: str, caption: str) -> Chart:
        return chart(name, DISTANCES[name], caption, y)

    found = agreements(runs)
    reward = "Mean per step. The gap should close as the learner nears the expert. Each method has its own scale."
    scatter = "One point for each evaluation. The reward is learnt along with the policy, so its scale drifts."
    return [
        tables.diagnostics_overall(found),
        tables.diagnostics_by_task(found),
        chart("policy_reward", "Learned reward on learner and expert data", reward, "Learned reward", "expert_reward"),
        distance("end_distance", "Distance", "From each episode's last state to the nearest recording's."),
        distance("state_distance", "Distance", "Mean distance to the nearest neighbour, both ways, in scaled inputs."),
        distance(
            "held_out_action_error",
            "Action error",
            "Mean squared, on episodes beyond num_demos, which training never sees.",
        ),
        distance("demo_action_error", "Action error", "No episodes were held out, so this shows fit, not skill."),
        Chart(
            "reward-against-return",
            "Learned reward against true return",
            scatter,
            partial(curves.reward_against_return, drawn, looks),
        ),
    ]
