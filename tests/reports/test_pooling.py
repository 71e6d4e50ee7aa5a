import math

import pytest
from scipy import stats

from copt_service.reports import tables
from copt_service.reports.across import compare
from copt_service.reports.diagnostics import agreements
from copt_service.reports.groups import group_runs, leading
from copt_service.reports.sources import read_results


def sizes(runs):
    return {group.variant.label: len(group.runs) for group in group_runs(runs)}


@pytest.mark.parametrize(
    ("first", "second", "labels"),
    [
        ({}, {"budget": 2000}, ["env_steps=1000", "env_steps=2000"]),
        ({}, {"num_demos": 1, "demos_hash": "b"}, ["num_demos=4", "num_demos=1"]),
        ({}, {"demos_hash": "b"}, ["demo set=1", "demo set=2"]),
        ({"settings": {"lr": 0.1}}, {"settings": {"lr": 0.2}}, ["lr=0.1", "lr=0.2"]),
        ({"settings": {"lr": 0.10001}}, {"settings": {"lr": 0.10002}}, ["lr=0.10001", "lr=0.10002"]),
        ({"hyperparameters": {"a": 1, "b": [1]}}, {"hyperparameters": {"a": 1, "b": [2]}}, ["b=[1]", "b=[2]"]),
        ({"hyperparameters": {"a": None}}, {"hyperparameters": {"a": 1}}, ["a=None", "a=1"]),
        ({}, {"init_hash": "abcdef99"}, ["init=None", "init=abcdef"]),
        ({"env_spec": {"repeat": 1}}, {"env_spec": {"repeat": 2}}, ["repeat=1", "repeat=2"]),
        ({"env_spec": {"limit": None}}, {"env_spec": {"limit": 9}}, ["limit=None", "limit=9"]),
    ],
)
def test_unlike_runs_are_not_pooled(run, first, second, labels):
    runs = [run(seed=0, **first), run(seed=1, **first), run(seed=2, **second)]
    assert sizes(runs) == {f"ail ({labels[0]})": 2, f"ail ({labels[1]})": 1}


def test_a_swept_setting_is_not_pooled_with_a_default(run):
    assert sizes([run(seed=0), run(seed=1, settings={"lr": 0.1})]) == {"ail": 1, "ail (lr=0.1)": 1}


def test_experiments_that_cannot_be_pooled_go_by_their_names(run):
    before, after = run(experiment="before"), run(experiment="after")
    assert sizes([before, after, run("bc", experiment="after")]) == {"before: ail": 1, "after: ail": 1, "bc": 1}
    assert sizes([before, run(seed=1, experiment="longer", budget=2000)]) == {"before: ail": 1, "longer: ail": 1}
    assert sizes([before, run(seed=1, experiment="more seeds")]) == {"ail": 2}
    assert set(sizes([before, run(env="other", experiment="other task")])) == {"ail"}
    assert [row[-1] for row in tables.all_runs(group_runs([before, after])).rows] == ["after", "before"]


def test_a_repeated_seed_is_no_new_sample(run):
    assert sizes([run(seed=0), run(seed=1), run(seed=0)]) == {"ail": 2, "ail [repeat 2]": 1}


def test_what_a_method_does_not_use_does_not_split_the_others(run):
    runs = [run(), run("bc", env_steps=0, budget=0), run("expert", num_demos=None, demos_hash=None)]
    assert sizes(runs) == {"ail": 1, "bc": 1, "expert": 1}


def test_a_bare_results_file_is_split_by_steps_and_expert_return(folder):
    def entry(seed, steps, expert=10):
        return {
            "env": "e",
            "method": "m",
            "seed": seed,
            "status": "finished",
            "env_steps": steps,
            "expert_return": expert,
        }

    short, long = (
        folder([entry(0, 50), entry(1, 50)], "a"),
        folder([entry(2, 99), entry(3, 99, 7)], "b"),
    )
    assert sizes(read_results(short).runs + read_results(long).runs) == {
        "a: m": 2,
        "b: m (demo set=1)": 1,
        "b: m (demo set=2)": 1,
    }


def test_unfinished_runs_are_listed_but_not_averaged(run):
    statuses = ["failed", "stopped", "pruned", "running", "pending"]
    runs = [run(final=60), run(seed=1), run(seed=2, mean_return=math.nan)]
    groups = group_runs(runs + [run(seed=3 + i, final=1, status=status) for i, status in enumerate(statuses)])
    ((_, _, tally, final, _, score),) = tables.final_scores(groups).rows
    assert (final.value, score.value) == pytest.approx((70, 0.7))
    assert tally == "2 finished, 1 failed, 1 no final return, 1 pending, 1 pruned, 1 running, 1 stopped"
    assert [row[3] for row in tables.unfinished(groups).rows] == ["no final return", *statuses]


@pytest.mark.parametrize(
    ("finals", "expected"),
    [
        ([90, 200, 89], ["2 of 3", 1000, 2.0]),
        ([200, 95], ["2 of 2", 750, 1.5]),
        ([200, 10], ["1 of 2", math.inf, math.inf]),
    ],
)
def test_runs_that_never_reach_the_expert_count_as_infinitely_late(run, finals, expected):
    groups = group_runs([run(seed=seed, final=final) for seed, final in enumerate(finals)])
    assert tables.time_to_expert(groups).rows[0][3:] == expected


def test_ninety_percent_of_a_negative_return_is_ten_percent_worse(run):
    (group,) = group_runs([run(expert_return=-200, curve=[(0, -1200), (400, -221), (700, -220), (900, -150)])])
    assert group.times_to_target("steps") == [700]


def test_methods_are_compared_only_on_tasks_that_they_share(run):
    runs = [run(method, env=env, final=final) for method, final in [("ail", 40), ("dac", 80)] for env in "ab"]
    comparison = compare(group_runs([*runs, run("sqil", env="a"), run(env="unscored", expert_return=None)]))
    assert (comparison.tasks, comparison.left_out) == (["a", "b"], ["sqil", "unscored"])
    assert [(variant.label, comparison.iqm[variant].value) for variant in comparison.scores] == [
        ("dac", pytest.approx(0.8)),
        ("ail", pytest.approx(0.4)),
    ]
    assert [estimate.value for estimate in comparison.beats.values()] == [1]


def test_a_sweep_shows_its_best_settings_and_keeps_every_method(run):
    runs = [run(final=n, settings={"n": n}) for n in range(9)] + [run("dac", final=0, status="failed")]
    assert [group.variant.label for group in leading(group_runs(runs), 2)] == ["ail (n=7)", "ail (n=8)", "dac"]


def test_diagnostics_are_ranked_against_the_true_return(run):
    distances = [[3, 2, 1], [5, 6, 4], [9, 8, 2], [1, 2, 3]]
    finals = [90, 30, 50, 70]
    runs = []
    for seed, (distance, final) in enumerate(zip(distances, finals, strict=True)):
        metrics = {"state_distance": distance, "expert_reward": [7, 7, 7], "policy_reward": distance}
        series = {f"diagnostics/{name}": list(zip([0, 500, 1000], y, strict=True)) for name, y in metrics.items()}
        runs.append(run(seed=seed, final=final, metrics=series))
    gap, distance = agreements(runs)
    between = -stats.spearmanr([last for *_, last in distances], finals).statistic
    assert (distance.within_runs, distance.between_runs) == pytest.approx((0.75, between))  # median of 1, 0.5, 1, -1
    assert (gap.within_runs, gap.between_runs) == pytest.approx((-0.75, -between))
