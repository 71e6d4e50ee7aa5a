"""The tables of a report. Unlike the figures, they always cover every task and every setting."""

import statistics
from collections import Counter

from copt.envs.spec import CONTROL_PREFIX
from copt_service.reports.across import Comparison
from copt_service.reports.diagnostics import DISTANCES, Agreement, median
from copt_service.reports.formats import Cell, Table
from copt_service.reports.groups import Group, by
from copt_service.reports.sources import Run


def outcome(run: Run) -> str:
    return "no final return" if run.status == "finished" and not run.complete else run.status


def tally(runs: list[Run]) -> str:
    """Such as "2 finished, 1 failed"."""
    counts = sorted(Counter(map(outcome, runs)).items(), key=lambda item: (item[0] != "finished", item[0]))
    return ", ".join(f"{count} {status}" for status, count in counts)


def final_scores(groups: list[Group]) -> Table:
    rows: list[list[Cell]] = [
        [g.task, g.variant.label, tally(g.runs), g.final_return, g.runs[0].expert_return, g.final_score] for g in groups
    ]
    caption = "The last policy of each finished run: mean over seeds, and its 95% t interval in brackets."
    return Table("final-scores", "Final scores", caption, ["Task", "Method", "Runs", "Return", "Expert", "Score"], rows)


def score_matrix(groups: list[Group]) -> Table:
    """The table that papers print: a row for each method and a column for each task."""
    tasks = list(dict.fromkeys(group.task for group in groups if group.final_score))
    rows: list[list[Cell]] = []
    for variant, part in sorted(by(lambda group: group.variant, groups).items()):
        scores = {group.task: estimate.value for group in part if (estimate := group.final_score)}
        rows.append([variant.label, *map(scores.get, tasks), tally([run for group in part for run in group.runs])])
    caption = "Mean score of the finished seeds. The next table has the intervals."
    columns = ["Method", *(task.removeprefix(CONTROL_PREFIX) for task in tasks), "Runs"]
    return Table("scores", "Scores by task", caption, columns, rows if len(tasks) > 1 else [])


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
    return Table("time-to-expert", "Steps and minutes to 90% of the expert", caption, columns, rows)


def interquartile_means(comparison: Comparison) -> Table:
    rows: list[list[Cell]] = [
        [variant.label, len(tasks), sum(map(len, tasks)), comparison.iqm[variant]]
        for variant, tasks in comparison.scores.items()
    ]
    caption = "With 95% stratified bootstrap intervals in brackets."
    return Table("iqm", "Interquartile mean score", caption, ["Method", "Tasks", "Finished runs", "IQM"], rows)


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
        "Rank correlation with the true return, signed so that 1 is perfect and 0 is no guide; median over tasks. "
        "Within a run: over its evaluations. Between runs: over the last policies of all runs on a task."
    )
    columns = ["Diagnostic", "Tasks", "Within a run", "Shows progress", "Between runs", "Picks the better run"]
    return Table("diagnostics", "How well each diagnostic tracks the true return", caption, columns, rows)


def _verdict(correlation: float | None) -> str:
    if correlation is None:
        return "not measurable"
    return "well" if correlation >= 0.7 else "loosely" if correlation >= 0.4 else "no"


def diagnostics_by_task(found: list[Agreement]) -> Table:
    rows: list[list[Cell]] = [[DISTANCES[a.diagnostic], a.task, a.runs, a.within_runs, a.between_runs] for a in found]
    several = len({agreement.task for agreement in found}) > 1
    caption = "A correlation needs three evaluations, or three runs, whose returns are not all equal."
    columns = ["Diagnostic", "Task", "Runs", "Within a run", "Between runs"]
    return Table("diagnostics-by-task", "The same for each task", caption, columns, rows if several else [])


def unfinished(groups: list[Group]) -> Table:
    rows: list[list[Cell]] = [
        [group.task, group.variant.label, str(run.seed), outcome(run), run.env_steps, run.score, run.error or ""]
        for group in groups
        for run in group.runs
        if not run.complete
    ]
    caption = "These are left out of means and intervals, which flatters a method whose worst runs ended early."
    columns = ["Task", "Method", "Seed", "Status", "Steps", "Last score", "Cause"]
    return Table("unfinished", "Runs that did not finish", caption, columns, rows)


def all_runs(groups: list[Group]) -> Table:
    def row(group: Group, run: Run) -> list[Cell]:
        minutes = None if run.wall_s is None else run.wall_s / 60
        who: list[Cell] = [group.task, group.variant.label, str(run.seed), outcome(run), run.num_demos]
        return [*who, run.env_steps, minutes, run.mean_return, run.score]

    columns = ["Task", "Method", "Seed", "Status", "Demonstrations", "Steps", "Minutes", "Return", "Score"]
    rows = [row(group, run) for group in groups for run in group.runs]
    return Table("runs", "Every run", "Return and score are those of the last policy.", columns, rows)
