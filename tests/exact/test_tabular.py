import json
import math
from dataclasses import replace

import numpy as np
import pytest

from copt.errors import InputError
from copt.exact import benchmarks, result
from copt.exact.settings import Tabular
from copt.exact.tabular import behaviour_cloning, run_tabular

NAMES = ("bc", "policy-pretrained", "copt", "best-response", "oal")
# Means over 100 draws from an independent prototype, at the default settings: the gap of each of NAMES, then the
# evaluation error and the worst-case gap of the two algorithms. Its random MDP need not be our instance.
REFERENCE = {
    "cliff": ([1.366, 0.901, 0.677, 0.645, 3.651], [1.37, 0.71], [1.22, 1.07]),
    "grid": ([0.320, 0.248, 0.225, 0.210, 0.570], [0.33, 1.42], [1.78, 1.82]),
    "random": ([0.134, 0.121, 0.106, 0.113, 0.461], [0.13, 1.64], [1.68, 1.75]),
}


@pytest.mark.parametrize(("name", "expert", "uniform"), [("cliff", 4.187, 0.500), ("grid", 0.642, 0.068)])
def test_benchmark_values(name, expert, uniform):
    constants = benchmarks.BENCHMARKS[name]().constants
    assert (round(constants["expert_value"], 3), round(constants["uniform_value"], 3)) == (expert, uniform)


def test_the_cliff_matches_its_closed_form():
    # The good states are alike, and a fall is worth ln 3 of entropy for each remaining step.
    soft, value = 0.0, 0.0
    for remaining in range(10):
        stay, fall = math.exp(1 + soft), 2 * 3.0**remaining
        soft, value = math.log(stay + fall), stay / (stay + fall) * (1 + value)
    constants = benchmarks.cliff().constants
    assert constants["expert_value"] == pytest.approx(value, abs=1e-12)
    assert constants["uniform_value"] == pytest.approx(sum(3.0**-h for h in range(1, 11)), abs=1e-12)


@pytest.mark.parametrize("name", REFERENCE)
def test_the_reference_table_is_reproduced_within_sampling_error(name):
    values = run_tabular(benchmarks.BENCHMARKS[name](), Tabular(control=True)).values
    columns = [("gap", NAMES, 5e-4), ("evaluation_error", NAMES[1:3], 5e-3), ("worst_case_gap", NAMES[1:3], 5e-3)]
    for (quantity, algorithms, rounding), expected in zip(columns, REFERENCE[name], strict=True):
        for algorithm, mean in zip(algorithms, expected, strict=True):
            draws = values[quantity][algorithm]
            error_of_difference = draws.std(ddof=1) * math.sqrt(2 / 100)
            assert draws.mean() == pytest.approx(mean, abs=2.5 * error_of_difference + rounding), (quantity, algorithm)
    gap = values["gap"]
    assert gap["copt"].mean() < gap["policy-pretrained"].mean() < gap["bc"].mean() < gap["oal"].mean()
    assert (gap["copt"] < gap["policy-pretrained"]).mean() >= 0.97


def test_the_papers_step_size_reverses_the_order_on_the_cliff():
    gap = run_tabular(benchmarks.cliff(), Tabular(step_size="paper")).summary()["gap"]
    assert gap["policy-pretrained"] < gap["copt"]


def test_bc_smooths_counts_and_is_uniform_at_unseen_states():
    np.testing.assert_allclose(behaviour_cloning(np.array([[3, 1], [0, 0]]), 1), [[4 / 6, 2 / 6], [0.5, 0.5]])


def test_sampled_counts_have_the_mean_and_variance_of_independent_episodes():
    mdp, episodes, draws = benchmarks.random(horizon=4, states=3, actions=2), 20, 4000
    counts, chance = mdp.sample_demos(episodes, draws, np.random.default_rng(0)), mdp.expert_occupancy
    variance = episodes * chance * (1 - chance)
    assert (counts.sum((2, 3)) == episodes).all()
    assert (np.abs(counts.mean(0) - episodes * chance) < 4 * np.sqrt(variance / draws)).all()
    np.testing.assert_allclose(counts.var(0), variance, rtol=0.15)


def test_a_kernel_of_several_blocks_gives_the_same_for_narrow_and_wide_stacks():
    mdp = benchmarks.random(horizon=3, states=150, actions=5)
    policy = np.random.default_rng(0).dirichlet(np.ones(5), (5, 3, 150))
    np.testing.assert_allclose(mdp.occupancy(policy[:2]), mdp.occupancy(policy)[:2])
    np.testing.assert_allclose(mdp.q_values(policy[:2], mdp.reward), mdp.q_values(policy, mdp.reward)[:2])


def test_bounds_follow_their_formulas_and_name_unmet_assumptions():
    run = run_tabular(benchmarks.cliff(), Tabular(step_size="paper", draws=1))
    H, SA, N, K, delta, e4 = 10, 18, 100, 5, 0.1, math.e**4
    eta = math.sqrt(48 * SA * math.log(2 * e4 * H * N**2 / delta) ** 2 / (H**2 * K * N))
    B = 2 * H * math.sqrt(2 * SA * math.log(2 * H / delta) / N)
    B += 4 * math.sqrt(3 * SA * H**4 * math.log(4 * e4 * H * N**2 / delta) ** 2 / (K * N))
    summary = run.summary()
    T = 48 * summary["concentrability"]["bc"] * SA * H**2 * math.log(6 * e4 * SA * H * N**2 / delta) ** 2 / (K * N)
    first = summary["evaluation_error"]["policy-pretrained"] / K
    any_step = 2 * H * math.sqrt(2 * SA * math.log(H / delta) / N) + summary["forward_kl"]["bc"] / (eta * K)
    bounds = {(bound["name"], bound["quantity"]): bound["bound"] for bound in summary["bounds"]}
    assert summary["constants"]["step_size"] == pytest.approx(eta)
    assert bounds["Proposition 1", "gap"] == pytest.approx(first + any_step + eta * H**3 / 2)
    assert bounds["Proposition 1, paper's η", "gap"] == pytest.approx(first + B)
    assert (bounds["Theorem 1", "gap"], bounds["Theorem 1", "evaluation_error / K"]) == pytest.approx((T + B, T))
    assert all(bound["vacuous"] and bound["held"] == 1 and bound["needs"] is None for bound in summary["bounds"])

    cold = run_tabular(replace(benchmarks.cliff(), temperature=0.5), Tabular(draws=1))
    assert {bound.needs for bound in cold.bounds} == {None, "temperature 1", "temperature 1, step_size paper"}


def test_a_bound_below_the_horizon_is_not_flagged():
    run = run_tabular(benchmarks.cliff(horizon=2), Tabular(demos=100_000, iterations=200, draws=2))
    assert not run.summary()["bounds"][0]["vacuous"]


@pytest.mark.filterwarnings("error")
def test_a_nearly_greedy_expert_gives_strict_json():
    summary = run_tabular(replace(benchmarks.cliff(), temperature=1e-6), Tabular(draws=2)).summary()
    assert json.loads(json.dumps(summary, allow_nan=False))["concentrability"] == {"bc": None}
    assert summary["constants"]["expert_value"] == pytest.approx(10)


def test_draws_are_seeded_and_stay_distinct_across_batches(monkeypatch):
    monkeypatch.setattr(result, "BATCH_ENTRIES", 1500)  # two draws of the cliff
    first, again, other = (run_tabular(benchmarks.cliff(), Tabular(draws=5, seed=seed)) for seed in (0, 0, 1))
    assert first.summary() == again.summary() != other.summary()
    assert len(set(first.values["gap"]["copt"])) == 5


def test_rewards_outside_the_unit_interval_are_refused():
    with pytest.raises(InputError, match=r"rewards in \[0, 1\]"):
        run_tabular(replace(benchmarks.cliff(), reward=np.full((6, 3), 2)), Tabular())
