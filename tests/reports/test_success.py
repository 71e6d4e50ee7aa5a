"""Reports on tasks with a success signal, with a score that would mislead, or with no signal at all."""

import math

import pytest

from copt_service.reports import tables
from copt_service.reports.across import compare
from copt_service.reports.contents import Chart, contents
from copt_service.reports.diagnostics import agreements
from copt_service.reports.figures.layout import theme
from copt_service.reports.groups import group_runs, leading
from copt_service.reports.sources import ExperimentResults

LONGER = "episodes last 50 steps and the recordings 20"


@pytest.fixture
def arm(run):
    """A run whose success rate takes these values, while its return says the opposite."""

    def build(rates, method="ail", seed=0, **changes):
        fields = {"success_curve": list(zip([0, 500, 1000], rates, strict=False)), "success_rate": rates[-1]}
        return run(method, seed, final=100 - 50 * rates[-1], **fields | changes)

    return build


def report(runs):
    notes, sections = contents([ExperimentResults(runs=runs)])
    return " ".join(notes), {item.name: item for items in sections.values() for item in items if hasattr(item, "name")}


def draw(chart: Chart):
    with theme():
        return chart.draw()


def test_success_leads_the_tables_the_ranking_and_the_statistics(arm):
    rates = {"ail": [0.2, 0.4], "dac": [0.8, 1.0]}
    groups = group_runs([arm([0, 0, rate], m, seed) for m in rates for seed, rate in enumerate(rates[m])])
    table = tables.final_scores(groups)
    assert table.columns[3] == "Success" and table.rows[1][3] == (pytest.approx(0.9), 0, 1)
    comparison = compare(groups)
    assert comparison.measure == "success rate"
    assert {v.label: e.value for v, e in comparison.iqm.items()} == pytest.approx({"dac": 0.9, "ail": 0.3})
    assert [group.times_to_target("steps") for group in groups] == [[math.inf] * 2, [math.inf, 1000]]
    swept = group_runs([arm([0, 0, n / 4], settings={"n": n}) for n in range(4)])
    assert [group.variant.label for group in leading(swept, 1)] == ["ail (n=3)"]


def test_a_task_with_success_joins_one_with_scores(arm, run):
    comparison = compare(group_runs([arm([0, 0, 0.5], env="arm", expert_return=None), run(final=70, env="gait")]))
    assert comparison.measure == "success rate or score"
    assert [list(seeds) for seeds in comparison.scores.popitem()[1]] == [[0.5], [0.7]]


def test_the_first_figure_is_of_success_and_holds_a_stopped_run_level(arm):
    stop = {"stop": {"success_rate": 0.9}}
    _, items = report([arm([0, 0.2, 0.4], **stop), arm([0, 1], seed=1, stopped_at=500, env_steps=500, **stop)])
    (ax,) = draw(first := next(iter(items.values()))).axes
    assert (first.name, list(ax.lines[0].get_ydata())) == ("success-steps", pytest.approx([0, 0.6, 0.7]))


def test_a_misleading_score_is_shown_nowhere(arm):
    notes, items = report([arm([0, 0.5, 0.7], why_no_score=LONGER), arm([0, 0.5, 0.9], seed=1)])
    assert f"No scores for task: {LONGER}" in notes
    assert items["final-scores"].rows[0][-2:] == [None, None]
    assert len(draw(items["curves-steps"]).axes[0].lines) == 1  # no level for the demonstrations


def test_doubts_declines_notices_and_the_task_reward_are_stated(arm):
    best = {"best_policy": "best/r", "best_env_steps": 500, "best_by": "success_rate"}
    said = {"doubts": ["Column 3 is constant."], "notices": ["This is a goal task."], "used_task_reward": True}
    notes, items = report([arm([0.3, 0.8, 0.1], **best, **said), arm([0.3, 0.8, 0.75], seed=1, **best, **said)])
    assert notes.count("Column 3 is constant.") == 1 and "task_weight" in notes and "In 1 of 2 runs" in notes
    assert [row[2:] for row in items["best-policies"].rows] == [
        ["0", "success rate 0.10, against 0.80 at 500 steps", "best/r"]
    ]
    assert items["notices"].rows == [["task", "ail", 2, "This is a goal task."]]


def test_without_reward_or_success_the_end_distance_is_the_result(run):
    metrics = {"diagnostics/end_distance": [(0, 3), (500, 2), (1000, 0.5)]}
    notes, items = report([run(final=0, expert_return=None, metrics=metrics)])
    assert "neither reward nor success" in notes and draw(items["curves-steps"]) is None
    assert list(draw(items["end-distance-minutes"]).axes[0].lines[0].get_xydata()[-1]) == [2, 0.5]
    assert items["final-scores"].lines[1][3] == "0.50"


def test_diagnostics_are_ranked_against_success_where_there_is_any(arm):
    metrics = {"diagnostics/end_distance": [(0, 1), (500, 2), (1000, 3)]}
    (found,) = agreements([arm([0.9, 0.5, 0.1], metrics=metrics)])  # its return rises
    assert found.within_runs == pytest.approx(1)


def test_secrets_in_an_old_results_file_reach_no_label(run):
    specs = [{"kwargs": {"token": "hunter2hunter2", "mass": mass}} for mass in (1, 2)]
    labels = [group.variant.label for group in group_runs([run(env_spec=spec) for spec in specs])]
    assert len(labels) == 2 and "hunter2" not in "".join(labels)
