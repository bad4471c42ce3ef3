"""Tests of Spiegelhalter's and Hosmer and Lemeshow's tests in `diagnose`."""

import numpy as np
import pytest
from scipy import stats
from support import make_binary_data

import calibrant as cb


def test_spiegelhalter_statistic_standardizes_the_brier_score():
    p, y = make_binary_data(500)
    variance = ((1 - 2 * p) ** 2 * p * (1 - p)).sum()
    z = ((y - p) ** 2 - p * (1 - p)).sum() / np.sqrt(variance)
    test = cb.diagnose(y, p).spiegelhalter
    assert [test.statistic, test.p_value] == pytest.approx([z, 2 * stats.norm.sf(abs(z))])


def test_hosmer_lemeshow_statistic_is_pearsons_on_deciles():
    p, y = make_binary_data(500)
    observed, expected = (x[p.argsort()].reshape(10, 50).sum(axis=1) for x in (y, p))
    statistic = stats.chisquare([*observed, *50 - observed], [*expected, *50 - expected]).statistic
    assert cb.diagnose(y, p).to_dict()["hosmer_lemeshow"] == pytest.approx(
        {"statistic": statistic, "p_value": stats.chi2.sf(statistic, 10), "degrees_of_freedom": 10}
    )


def test_tied_scores_reduce_the_degrees_of_freedom():
    diagnosis = cb.diagnose([0.2, 0.5, 0.7], [0.2, 0.4, 0.7], counts=[100] * 3)
    assert diagnosis.hosmer_lemeshow.degrees_of_freedom == 3
    assert diagnosis.hosmer_lemeshow.statistic == pytest.approx(100 / 24)


def test_undefined_statistics_are_none():
    assert cb.diagnose([0, 1] * 10, [0.5] * 20).spiegelhalter is None
    diagnosis = cb.diagnose([0, 1] * 10, [0.0, 1.0] * 10)
    assert diagnosis.hosmer_lemeshow is None and "Hosmer-Lemeshow" in str(diagnosis)


def test_copies_within_groups_add_no_evidence():
    rng = np.random.default_rng(0)
    p = rng.uniform(0.05, 0.5, 2000)
    y, case_ids = rng.random(2000) < p, np.arange(2000).repeat(5)
    actual, expected = cb.diagnose(y[case_ids], p[case_ids], groups=case_ids), cb.diagnose(y, p)
    assert actual.spiegelhalter.p_value == pytest.approx(expected.spiegelhalter.p_value, abs=0.05)
    assert actual.hosmer_lemeshow.p_value == pytest.approx(
        expected.hosmer_lemeshow.p_value, abs=0.1
    )


def test_decile_of_zeros_joins_its_neighbor():
    test = cb.diagnose([0.01, 0.1, 0.5], [0, 0.1, 0.5], counts=[200, 400, 400]).hosmer_lemeshow
    assert test.degrees_of_freedom == 2 and test.p_value > 0.5
