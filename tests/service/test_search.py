"""Choosing settings, stopping early and naming the winner, on results whose truth is known."""

import numpy as np
import pytest
import scipy.stats

from copt.scores import score
from copt_service.results import add_evaluation, new_run
from copt_service.search_settings import Asha, Search
from copt_service.tuning.search import best_settings, candidates, proposals, should_prune


def run_with(curve, settings=None, *, status="finished", env="a", expert=None, distance=0.0, success=None):
    run = new_run(env=env, method="m", settings=settings or {}, budget=900)
    run.update(status=status, expert_return=expert)
    for step, value in curve:
        metrics = {"diagnostics/state_distance": distance, "diagnostics/end_distance": -distance}
        add_evaluation(
            run, {"env_steps": step, "mean_return": value, "success_rate": success, "wall_s": 0, "metrics": metrics}
        )
    return run


def test_random_search_follows_its_distributions_and_its_seed():
    search = Search(space={"x": {"log_uniform": [1e-5, 1e-1]}, "n": {"integer": [1, 3]}}, samples=300)
    drawn = list(candidates(search, ["x", "n"]))
    assert len(drawn) == 300 and drawn == list(candidates(search, ["x", "n"]))
    assert scipy.stats.kstest(np.log10([each["x"] for each in drawn]), "uniform", (-5, 4)).pvalue > 0.01
    assert sorted(each["n"] for each in candidates(search, ["n"])) == [1, 2, 3]


def test_optuna_closes_in_on_the_optimum_and_stops_at_its_samples():
    search, runs = Search(space={"x": {"uniform": [-10, 10]}}, algorithm="optuna", samples=30), []
    while settings := next(proposals(search, ["x"], runs), None):
        x = settings["x"]
        runs.append(run_with([(900, -((x - 3) ** 2))], settings, status="failed" if x < -5 else "finished"))
    assert len(runs) == 30
    assert np.median([abs(run["settings"]["x"] - 3) for run in runs[10:]]) < 3.5  # blind draws give 5
    assert best_settings(search, runs)["m"]["x"] == pytest.approx(3, abs=0.5)


def test_optuna_never_repeats_itself():
    search, runs = Search(space={"x": [1, 2, 3]}, algorithm="optuna"), []
    while settings := next(proposals(search, ["x"], runs), None):
        runs.append(run_with([(900, 0)], settings))
    assert sorted(run["settings"]["x"] for run in runs) == [1, 2, 3]


def test_the_best_settings_have_the_best_mean_score_or_the_least_distance():
    runs = [
        run_with([(900, value)], {"x": x}, env=env, expert=expert, distance=x)
        for x, env, expert, value in [(1, "a", 1000, 900), (1, "b", 10, 1), (2, "a", 1000, 700), (2, "b", 10, 9)]
    ]
    assert best_settings(Search(space={"x": [1, 2]}), runs) == {"m": {"x": 2}}
    assert best_settings(Search(space={"x": [1, 2]}, metric="state_distance"), runs) == {"m": {"x": 1}}


def test_success_decides_where_there_is_any_and_the_return_breaks_its_ties():
    results = {1: (0.5, 99), 2: (0.8, 10), 3: (0.8, 20)}
    runs = [run_with([(900, value)], {"x": x}, success=rate) for x, (rate, value) in results.items()]
    winners = [best_settings(Search(space={"x": [1]}, metric=m), runs)["m"]["x"] for m in ("auto", "Success", "return")]
    assert winners == [3, 3, 1]
    assert [should_prune(Search(space={"x": [1]}), Asha(), run, runs, 0) for run in runs] == [True, False, False]


def test_without_reward_or_success_the_end_distance_decides():
    runs = [run_with([(900, 0)], {"x": x}, distance=x) for x in (1, 2)]
    assert best_settings(Search(space={"x": [1]}), runs) == {"m": {"x": 2}}


def test_one_candidates_score_is_never_ranked_against_anothers_return():
    runs = [run_with([(900, value)], {"x": value}, expert=100) for value in (50, 90)]
    runs[0]["score"] = None
    assert best_settings(Search(space={"x": [1]}), runs) == {"m": {"x": 90}}


@pytest.mark.parametrize(
    ("curve", "since", "pruned"),
    [
        ([(50, 0)], 0, False),  # before the first rung
        ([(100, 25)], 0, False),  # the peers' two-thirds quantile is 23.3
        ([(100, 23)], 0, True),
        ([(100, 23), (200, 0)], 100, False),  # between rungs
        ([(100, 25), (300, 5)], 100, True),
    ],
)
def test_asha_keeps_the_top_third_of_a_task_at_each_rung(curve, since, pruned):
    peers = [run_with([(100, value), (300, value)]) for value in (10, 20, 30)] + [run_with([(100, 999)], env="b")]
    run = run_with(curve)
    assert should_prune(Search(space={"x": [1]}), Asha(), run, [*peers, run], since) == pruned


def test_a_restarted_run_replaces_the_points_that_it_passes_again():
    run = run_with([(0, 1), (100, 2), (200, 3), (0, 1), (100, 4)], expert=8)
    assert (run["curve"], run["score"], len(run["wall_curve"])) == ([[0, 1], [100, 4]], 0.5, 2)
    assert [step for step, _ in run["metrics"]["diagnostics/state_distance"]] == [0, 100]


def test_score_rises_with_return_whatever_its_sign():
    assert [score(90, 100), score(-110, -100), score(1, None), score(1, 0)] == [0.9, pytest.approx(0.9), None, None]
