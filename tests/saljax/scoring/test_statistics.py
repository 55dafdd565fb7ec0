import numpy as np
import pytest
from scipy import stats

from saljax.evaluation import Result
from saljax.scoring import statistics


def make_result(name, values):
    rows = np.repeat(values[:, None], 9, axis=1)
    return Result("dataset", name, "standard", {}, {}, [], rows, rows, {}, 0)


def test_bootstrap_interval_matches_normal_interval_of_mean():
    values = np.random.default_rng(0).normal(0.5, 0.1, 400)
    expected = stats.norm.interval(0.95, values.mean(), stats.sem(values))
    intervals = statistics.compute_intervals(make_result("a", values))
    assert intervals["mae"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("gain", [0, 0.001, 0.005])
def test_paired_test_matches_t_test_when_intervals_overlap(gain):
    rng = np.random.default_rng(1)
    baseline = rng.random(300)
    method = baseline + gain + rng.normal(0, 0.01, 300)
    method[:20] = np.nan
    results = [make_result("a", baseline), make_result("b", method)]
    comparison = statistics.compute_comparisons(results)[0]
    expected = stats.ttest_rel(method[20:], baseline[20:])
    assert (comparison.method, comparison.baseline, comparison.images) == ("b", "a", 280)
    assert comparison.difference == pytest.approx(np.nanmean(method - baseline))
    assert comparison.p_value == pytest.approx(expected.pvalue, abs=0.04)
    assert comparison.interval == pytest.approx(tuple(expected.confidence_interval()), abs=2e-4)


def test_identical_methods_have_zero_difference_and_p_value_one():
    results = [make_result(name, np.linspace(0, 1, 9)) for name in "abc"]
    comparisons = statistics.compute_comparisons(results)
    assert len(comparisons) == 27
    assert {(comparison.difference, comparison.p_value) for comparison in comparisons} == {(0, 1)}
