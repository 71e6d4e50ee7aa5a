import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from copt_service.reports.statistics import align, improvement, iqm, mean, mean_band, profile, spearman

# Few distinct values, so that ties are common.
scores = st.integers(-8, 8).map(lambda n: n / 4)
seeds = st.lists(scores, min_size=1, max_size=6).map(np.array)
suites = st.lists(seeds, min_size=1, max_size=4)
SAMPLE = list(np.random.default_rng(1).normal([[0.2], [0.5], [0.6], [0.9]], 0.2, (4, 8)))


def scipy_interval(tasks, statistic):
    """SciPy resamples each of several samples apart, which is the stratified bootstrap."""
    options = {"method": "percentile", "n_resamples": 20_000, "vectorized": True, "random_state": 2}
    return stats.bootstrap(tasks, statistic, **options).confidence_interval


@given(st.lists(st.floats(-1e3, 1e3), min_size=2, max_size=9).filter(lambda x: np.ptp(x) > 1e-3))
def test_mean_has_students_interval(values):
    expected = stats.ttest_1samp(values, 0).confidence_interval(0.95)
    np.testing.assert_allclose(mean(np.array(values)), [np.mean(values), *expected], atol=1e-6)


@given(suites)
def test_iqm_is_the_trimmed_mean_with_tasks_weighing_the_same(tasks):
    # 240 copies a task: a multiple of 4, for an exact trim, and of every number of seeds.
    copies = np.concatenate([np.repeat(task, 240 // len(task)) for task in tasks])
    assert iqm(tasks).value == pytest.approx(stats.trim_mean(copies, 0.25))


def test_iqm_interval_agrees_with_scipy():
    expected = scipy_interval(SAMPLE, lambda *tasks, axis: stats.trim_mean(np.concatenate(tasks, axis), 0.25, axis))
    np.testing.assert_allclose(iqm(SAMPLE)[1:], expected, atol=0.006)


def test_resampling_stays_within_tasks():
    assert iqm([np.zeros(3), np.ones(3)]) == pytest.approx((0.5, 0.5, 0.5))


@given(st.lists(st.tuples(seeds, seeds), min_size=1, max_size=4))
def test_improvement_is_the_mean_mann_whitney_statistic(pairs):
    expected = np.mean([stats.mannwhitneyu(x, y).statistic / (len(x) * len(y)) for x, y in pairs])
    assert improvement(*zip(*pairs, strict=True)).value == pytest.approx(expected)


def test_improvement_interval_agrees_with_scipy():
    def wins(a, b, c, d, axis):
        return (
            sum(stats.mannwhitneyu(x, y, axis=axis, method="asymptotic").statistic for x, y in ((a, c), (b, d))) / 128
        )

    tasks = [SAMPLE[1], SAMPLE[3], SAMPLE[2], SAMPLE[2] + 0.2]
    np.testing.assert_allclose(improvement(tasks[:2], tasks[2:])[1:], scipy_interval(tasks, wins), atol=0.02)


@given(suites)
def test_profile_is_the_mean_survival_function(tasks):
    thresholds = np.linspace(-2, 2, 17)
    expected = np.mean([stats.ecdf(task).sf.evaluate(thresholds) for task in tasks], 0)
    np.testing.assert_allclose(profile(tasks, thresholds).value, expected, atol=1e-12)


def test_profile_and_curve_intervals_agree_with_scipy():
    expected = scipy_interval(SAMPLE, lambda *tasks, axis: (np.concatenate(tasks, axis) > 0.5).mean(axis))
    np.testing.assert_allclose(np.ravel(profile(SAMPLE, np.array([0.5]))[1:]), expected, atol=1 / 32)
    _, low, high = mean_band(np.transpose(SAMPLE))
    expected = [scipy_interval([task], np.mean) for task in SAMPLE]
    np.testing.assert_allclose(np.c_[low, high], expected, atol=0.015)


def test_the_band_of_three_seeds_is_their_range():
    np.testing.assert_allclose(np.ravel(mean_band(np.array([[1.0], [2.0], [6.0]]))), [3, 1, 6])


def test_one_seed_gives_no_interval():
    one, three = np.array([0.5]), np.array([0.1, 0.2, 0.9])
    found = [mean(one), mean_band(one[None]), iqm([one, three]), profile([three, one], three)]
    assert [tuple(estimate[1:]) for estimate in (*found, improvement([three], [one]))] == [(None, None)] * 5


@given(st.lists(st.tuples(scores, scores), max_size=12))
def test_spearman_agrees_with_scipy(pairs):
    x, y = [x for x, _ in pairs], [y for _, y in pairs]
    defined = len(pairs) > 2 and len(set(x)) > 1 and len(set(y)) > 1
    assert spearman(x, y) == (pytest.approx(stats.spearmanr(x, y).statistic) if defined else None)


def test_curves_are_aligned_only_where_all_were_measured():
    grid, values = align([[(0, 0), (4, 8)], [(1, 10), (2, 20), (5, 50)]])
    assert grid.tolist() == [1, 2, 4]
    assert values.tolist() == [[2, 4, 8], [10, 20, 40]]
