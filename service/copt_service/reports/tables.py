"""The tables of a report. Unlike the figures, they always cover every task and every setting."""

import statistics
from collections import Counter

from copt.envs.spec import CONTROL_PREFIX
from copt_service.reports.across import Comparison
from copt_service.reports.diagnostics import DISTANCES, Agreement, median
from copt_service.reports.formats import Cell, Table
from copt_service.reports.groups import Group, by
from copt_service.reports.sources import RunResult
from copt_service.results import decline


def outcome(run: RunResult) -> str:
    return "no final return" if run.status == "finished" and not run.complete else run.status


def tally(runs: list[RunResult]) -> str:
    """Such as "2 finished, 1 failed"."""
    counts = sorted(Counter(map(outcome, runs)).items(), key=lambda item: (item[0] != "finished", item[0]))
    return ", ".join(f"{count} {status}" for status, count in counts)


def _shown(groups: list[Group]) -> dict[str, str]:
    """The headings of the figures that lead a row, beside return and score, by metric."""
    metrics = {"success_rate": "Success", "end_distance": "End distance"}
    return {metric: name for metric, name in metrics.items() if any(group.metric == metric for group in groups)}


def final_scores(groups: list[Group]) -> Table:
    """Each group's last results, with their intervals."""
    shown = _shown(groups)
    rows: list[list[Cell]] = []
    for group in groups:
        leading = [group.final(metric) if group.metric == metric else None for metric in shown]
        returns = [group.final("return"), min(group.expert_returns, default=None), group.final("score")]
        rows.append([group.task, group.variant.label, tally(group.runs), *leading, *returns])
    caption = "The last policy of each finished run: mean over seeds, and its 95% t interval in brackets."
    columns = ["Task", "Method", "Runs", *shown.values(), "Return", "Expert", "Score"]
    return Table("final-scores", "Final results", caption, columns, rows)


def task_matrix(groups: list[Group], metric: str) -> Table:
    """The table that papers print, of "score" or "success_rate": a row for each method and a column for each task."""
    tasks = list(dict.fromkeys(group.task for group in groups if group.final(metric)))
    rows: list[list[Cell]] = []
    for variant, part in sorted(by(lambda group: group.variant, groups).items()):
        means = {group.task: estimate.value for group in part if (estimate := group.final(metric))}
        rows.append([variant.label, *map(means.get, tasks), tally([run for group in part for run in group.runs])])
    words = metric.replace("_", " ")
    caption = f"Mean {words} of the finished seeds. “Final results” has the intervals."
    columns = ["Method", *(task.removeprefix(CONTROL_PREFIX) for task in tasks), "Runs"]
    name = "scores" if metric == "score" else "success-rates"
    return Table(name, f"{words.capitalize()}s by task", caption, columns, rows if len(tasks) > 1 else [])


def declines(groups: list[Group]) -> Table:
    """The runs whose last policy is clearly worse than an earlier one."""
    rows: list[list[Cell]] = [
        [group.task, group.variant.label, str(run.seed), words, run.best_policy or ""]
        for group in groups
        for run in group.runs
        if (words := decline(vars(run)))
    ]
    caption = "The best policy was picked by these same evaluations, which flatters it. No statistic here uses it."
    columns = ["Task", "Method", "Seed", "Last policy", "Best policy's folder"]
    return Table("best-policies", "Runs whose last policy is not their best", caption, columns, rows)


def notices(groups: list[Group]) -> Table:
    """What the trainer decided or noticed by itself."""
    said = Counter((g.task, g.variant.label, notice) for g in groups for run in g.runs for notice in run.notices)
    rows: list[list[Cell]] = [[task, label, count, notice] for (task, label, notice), count in said.items()]
    caption = "What was decided from the data, or noticed, during training."
    return Table("notices", "Notices", caption, ["Task", "Method", "Runs", "Notice"], rows)


def target(groups: list[Group]) -> str:
    """In words, the level whose first reaching is timed."""
    words = {"success_rate": "90% success", "score": "90% of the expert"}
    return " or ".join(text for scale, text in words.items() if any(group.scale == scale for group in groups))


def time_to_expert(groups: list[Group]) -> Table:
    rows: list[list[Cell]] = []
    for group in groups:
        if steps := group.times_to_target("steps"):
            minutes = group.times_to_target("minutes")
            middle = statistics.median(steps)
            reached = f"{sum(time < float('inf') for time in steps)} of {len(steps)}"
            times = [int(middle) if middle.is_integer() else middle, statistics.median(minutes) if minutes else None]
            rows.append([group.task, group.variant.label, tally(group.runs), reached, *times])
    caption = (
        "Median over all evaluated runs, finished or not. A run that never got there counts as infinitely late, "
        "so the median is “not reached” unless more than half did."
    )
    columns = ["Task", "Method", "Runs", "Reached", "Steps", "Minutes"]
    return Table("time-to-expert", f"Steps and minutes to {target(groups)}", caption, columns, rows)


def interquartile_means(comparison: Comparison) -> Table:
    rows: list[list[Cell]] = [
        [variant.label, len(tasks), sum(map(len, tasks)), comparison.iqm[variant]]
        for variant, tasks in comparison.scores.items()
    ]
    caption = "With 95% stratified bootstrap intervals in brackets."
    return Table(
        "iqm", f"Interquartile mean {comparison.measure}", caption, ["Method", "Tasks", "Finished runs", "IQM"], rows
    )


def improvements(comparison: Comparison) -> Table:
    rows: list[list[Cell]] = [[a.label, b.label, estimate] for (a, b), estimate in comparison.beats.items()]
    caption = "With 95% stratified bootstrap intervals in brackets. An interval that holds 0.5 shows no winner."
    return Table("improvement", "Probability that one method beats another", caption, ["Method", "Rival", "P"], rows)


def diagnostics_overall(found: list[Agreement]) -> Table:
    rows: list[list[Cell]] = []
    for name, tasks in by(lambda agreement: agreement.diagnostic, found).items():
        within, between = median([task.within_runs for task in tasks]), median([task.between_runs for task in tasks])
        rows.append([DISTANCES[name], len(tasks), within, _verdict(within), between, _verdict(between)])
    caption = (
        "Rank correlation with the success rate, or where there is none the true return, signed so that 1 is perfect "
        "and 0 is no guide; median over tasks. "
        "Within a run: over its evaluations. Between runs: over the last policies of all runs on a task."
    )
    columns = ["Diagnostic", "Tasks", "Within a run", "Shows progress", "Between runs", "Picks the better run"]
    return Table("diagnostics", "How well each diagnostic tracks the true result", caption, columns, rows)


def _verdict(correlation: float | None) -> str:
    if correlation is None:
        return "not measurable"
    return "well" if correlation >= 0.7 else "loosely" if correlation >= 0.4 else "no"


def diagnostics_by_task(found: list[Agreement]) -> Table:
    rows: list[list[Cell]] = [[DISTANCES[a.diagnostic], a.task, a.runs, a.within_runs, a.between_runs] for a in found]
    several = len({agreement.task for agreement in found}) > 1
    caption = "A correlation needs three evaluations, or three runs, whose results are not all equal."
    columns = ["Diagnostic", "Task", "Runs", "Within a run", "Between runs"]
    return Table("diagnostics-by-task", "The same for each task", caption, columns, rows if several else [])


def unfinished(groups: list[Group]) -> Table:
    shown = _shown(groups) | {"score": "Score"}
    rows: list[list[Cell]] = [
        [
            group.task,
            group.variant.label,
            str(run.seed),
            outcome(run),
            run.env_steps,
            *map(run.final, shown),
            run.error or "",
        ]
        for group in groups
        for run in group.runs
        if not run.complete
    ]
    caption = "These are left out of means and intervals, which flatters a method whose worst runs ended early."
    columns = [
        "Task",
        "Method",
        "Seed",
        "Status",
        "Steps",
        *(f"Last {name.lower()}" for name in shown.values()),
        "Cause",
    ]
    return Table("unfinished", "Runs that did not finish", caption, columns, rows)


def all_runs(groups: list[Group]) -> Table:
    shown = _shown(groups) | {"return": "Return", "score": "Score"}
    several = len({run.experiment for group in groups for run in group.runs}) > 1

    def row(group: Group, run: RunResult) -> list[Cell]:
        minutes = None if run.wall_s is None else run.wall_s / 60
        who: list[Cell] = [group.task, group.variant.label, str(run.seed), outcome(run), run.num_demos]
        return [*who, run.env_steps, minutes, *map(run.final, shown), *[run.experiment] * several]

    columns = ["Task", "Method", "Seed", "Status", "Demonstrations", "Steps", "Minutes", *shown.values()]
    columns += ["Experiment"] * several
    rows = [row(group, run) for group in groups for run in group.runs]
    return Table("runs", "Every run", "The results are those of the last policy.", columns, rows)
