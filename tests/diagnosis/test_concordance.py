"""Tests of Uno's C against a sum over all pairs."""

import numpy as np
import pytest
from censoring_quality import simulate_cohort
from lifelines import KaplanMeierFitter

import calibrant as cb


def compute_pairwise_concordance(cohort, weight):
    """Compute Wolbers's C, with one Kaplan-Meier curve of the censoring."""
    time, event, risk = cohort.duration, cohort.event, cohort.risk
    censoring = KaplanMeierFitter().fit(time, event == 0)
    ipcw = 1 / censoring.predict(np.minimum(time, 1) - 1e-9).to_numpy()
    case_weight = (weight * ipcw * (event == 1) * (time <= 1))[:, None]
    pair_weight = case_weight * weight
    pair_weight *= np.where(time > time[:, None], ipcw[:, None], ipcw * (event == 2))
    return np.average((np.sign(risk[:, None] - risk) + 1) / 2, weights=pair_weight)


@pytest.mark.parametrize(("row_count", "tolerance"), [(100, 1e-9), (1500, 2e-4)])
def test_concordance_without_censoring_matches_all_pairs(row_count, tolerance):
    rng = np.random.default_rng(0)
    cohort = simulate_cohort(rng, row_count, "competing", is_censored=False)
    weight = rng.uniform(1, 3, row_count)
    actual = cb.diagnose(cohort.outcome, cohort.risk, weight).concordance.value
    assert actual == pytest.approx(compute_pairwise_concordance(cohort, weight), abs=tolerance)


@pytest.mark.parametrize(("row_count", "tolerance"), [(80, 1e-9), (1500, 0.005)])
def test_concordance_with_independent_censoring_matches_all_pairs(row_count, tolerance):
    cohort = simulate_cohort(np.random.default_rng(0), row_count)
    actual = cb.diagnose(cohort.outcome, cohort.risk).concordance.value
    expected = compute_pairwise_concordance(cohort, np.ones(row_count))
    assert actual == pytest.approx(expected, abs=tolerance)


def test_concordance_interval_matches_the_jackknife():
    cohort = simulate_cohort(np.random.default_rng(0), 120, "competing", is_censored=False)
    values = [compute_pairwise_concordance(cohort, weight) for weight in 1 - np.eye(120)]
    _, low, high = cb.diagnose(cohort.outcome, cohort.risk).concordance
    assert (high - low) / 3.92 == pytest.approx(np.std(values) * np.sqrt(119), rel=0.05)


def test_perfect_concordance_has_an_interval():
    outcome = cb.TimeToEvent(np.arange(1, 21), np.ones(20), horizon=10)
    value, low, high = cb.diagnose(outcome, np.linspace(0.9, 0.1, 20)).concordance
    assert (value, high) == pytest.approx((1, 1))
    assert 0.6 < low < 0.9
