"""Tests of the detection of duplicated rows, in every analysis."""

import numpy as np
import pytest
from scipy.special import expit
from support import make_multiclass_data

import calibrant as cb


def make_cases(seed=0, case_count=600):
    rng = np.random.default_rng(seed)
    p = expit(rng.normal(-1, 1, case_count))
    return rng.random(case_count) < p, p


@pytest.mark.parametrize("repeat_count", [2, 20, 300])
def test_duplicated_rows_have_the_result_of_stated_groups(repeat_count):
    y, p = (np.tile(x, repeat_count) for x in make_cases())
    actual, expected = cb.diagnose(y, p), cb.diagnose(y, p, groups=np.arange(len(y)) % 600)
    assert actual.repeats and not expected.repeats and actual.status != "off"
    assert [actual.p_value, *actual.slope] == pytest.approx([expected.p_value, *expected.slope])


def test_every_analysis_reports_duplicates_and_raises_no_alarm():
    y, p = (x.repeat(30) for x in make_cases())
    case_ids = np.arange(len(y)) // 30
    backtest, audit = cb.backtest(y, p, 3), cb.audit(y, p, {"region": case_ids % 7})
    monitor, comparison = cb.monitor(y, p, case_ids // 100), cb.compare(p, y, methods="isotonic")
    assert backtest.total.effective_rows == pytest.approx(600)
    assert not audit.segments and monitor.alarm is None and not comparison.helps
    for result in backtest, audit, monitor, comparison:
        assert result.to_dict()["repeats"] and "count as one case" in result.verdict


def test_model_differences_count_each_case_once():
    y, p = make_cases()
    expected = cb.diagnose(y, {"a": p, "b": p**1.1}).differences[0].brier
    y, p = y.repeat(10), p.repeat(10)
    actual = cb.diagnose(y, {"a": p, "b": p**1.1}).differences[0].brier
    np.testing.assert_allclose(actual, expected, rtol=0.01)


def test_duplicated_multiclass_rows_are_grouped_in_each_class():
    p, y = make_multiclass_data()
    diagnosis = cb.diagnose(y.repeat(4), p.repeat(4, axis=0))
    assert {result.n_groups for result in diagnosis.classes} == {len(y)}


def test_duplicates_of_a_miscalibrated_model_are_still_off():
    y, p = (x.repeat(10) for x in make_cases())
    assert cb.diagnose(y, p**2).status == "off"


def test_distinct_ids_override_the_detection():
    y, p = (x.repeat(5) for x in make_cases())
    assert cb.diagnose(y, p, groups=np.arange(len(y))).effective_rows > 2500


@pytest.mark.parametrize("decimals", [1, 2, 3, 4])
@pytest.mark.parametrize("true_curve", [lambda p: p, lambda p: p > 0.3, lambda p: p < 0.3])
def test_rounded_scores_of_independent_rows_are_not_duplicates(decimals, true_curve):
    p = make_cases(case_count=3000)[1].round(decimals)
    y = np.random.default_rng(1).random(len(p)) < true_curve(p)
    assert not cb.backtest(y, p).repeats
