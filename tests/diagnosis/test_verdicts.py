"""Tests of the status and verdict of `diagnose` with local errors, rounding and duplicate rows."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import brier_score_loss

import calibrant as cb
from calibrant.exceptions import InvalidParameterError


def sample_outcomes(rng, true_probability):
    return rng.random(len(true_probability)) < true_probability


@pytest.mark.slow
@pytest.mark.parametrize("use_groups", [False, True])
def test_miscalibrated_tail_is_detected_and_localized(use_groups):
    rng, groups = np.random.default_rng(0), np.arange(500_000) // 3 if use_groups else None
    for _ in range(2 if use_groups else 20):
        p = expit(rng.normal(-3, 1.5, 500_000))
        true_probability = np.where(p >= np.sort(p)[-500], 0.02, p)
        diagnosis = cb.diagnose(sample_outcomes(rng, true_probability), p, groups=groups)
        assert diagnosis.status == "off"
        assert diagnosis.stretch.low > 0.75
        assert diagnosis.emax > 0.7
        # The tail must not distort the fit at lower probabilities.
        assert diagnosis.ici.high < diagnosis.tolerance
        assert diagnosis.verdict.startswith("Off in places")


@pytest.mark.parametrize(("score_count", "rows_per_score"), [(1000, 1000), (5000, 100), (200, 100)])
def test_ici_includes_independent_errors_of_discrete_scores(score_count, rows_per_score):
    rng, covered_count = np.random.default_rng(0), 0
    for _ in range(20):
        z = rng.normal(0, 1.5, score_count)
        true_probability = expit(z + rng.normal(0, 0.5, score_count))
        diagnosis = cb.diagnose(
            rng.binomial(rows_per_score, true_probability) / rows_per_score,
            expit(z),
            counts=[rows_per_score] * score_count,
        )
        true_ici = np.abs(true_probability - expit(z)).mean()
        assert diagnosis.status == "off"
        assert diagnosis.ici.value == pytest.approx(true_ici, rel=0.15)
        covered_count += not diagnosis.ici.excludes(true_ici)
    assert covered_count >= 19
    assert "changes sharply" in diagnosis.verdict


def test_significant_two_percent_odds_error_is_within_default_tolerance():
    rng, z = np.random.default_rng(0), np.linspace(-7, 5, 10_000)
    rates = rng.binomial(1000, expit(z + 0.02)) / 1000
    diagnosis = cb.diagnose(rates, expit(z), counts=[1000] * len(z))
    assert (diagnosis.status, diagnosis.detected) == ("fine", True)
    assert "no gap large enough to matter" in diagnosis.verdict
    assert cb.diagnose(rates, expit(z), counts=[1000] * len(z), tolerance=0.01).status == "off"


def test_verdict_reports_negligible_error_only_if_upper_bound_is_within_tolerance():
    rng, fine_status_count = np.random.default_rng(0), 0
    for _ in range(40):
        p = expit(rng.normal(-3, 1, 7500))
        diagnosis = cb.diagnose(sample_outcomes(rng, 1.12 * p), p)
        assert ("large enough to matter" in diagnosis.verdict) == (
            diagnosis.ici.high <= diagnosis.tolerance
        )
        if diagnosis.status == "fine":
            fine_status_count += 1
            assert "at most" in diagnosis.verdict.partition(". ")[0]
    assert fine_status_count


@pytest.mark.parametrize("tolerance", [0, -0.1, 10, float("nan"), "0.1", True])
def test_diagnose_rejects_invalid_tolerance(tolerance):
    with pytest.raises(InvalidParameterError, match="relative error in the odds"):
        cb.diagnose([0, 1], [0.2, 0.8], tolerance=tolerance)


@pytest.mark.parametrize(("decimals", "mean", "dtype"), [(2, -3, float), (3, 6, np.float32)])
def test_probabilities_rounded_to_zero_or_one_do_not_inflate_type_i_error(decimals, mean, dtype):
    rng, diagnoses = np.random.default_rng(0), []
    for _ in range(60):
        true_probability = expit(rng.normal(mean, 1.5, 20_000))
        diagnoses.append(
            cb.diagnose(
                sample_outcomes(rng, true_probability),
                true_probability.round(decimals).astype(dtype),
            )
        )
    assert sum(diagnosis.impossible for diagnosis in diagnoses) > 20
    assert sum(diagnosis.status == "off" for diagnosis in diagnoses) <= 4


@pytest.mark.parametrize(
    ("p", "rates", "text"), [([0.67, 1], [0.3, 0.3], "100%"), ([0.33, 0], [0.7, 0.7], "0%")]
)
def test_rounding_correction_is_not_displayed_as_model_probability(p, rates, text):
    diagnosis = cb.diagnose(rates, p, counts=[100, 100])
    stretch = diagnosis.stretch
    assert stretch.low == stretch.high == stretch.predicted == p[1]
    assert f"the model says {text} and" in diagnosis.verdict
    assert diagnosis.curve.build_display_bins().p.tolist() == sorted(p)


def test_rounded_zero_is_not_named_as_largest_gap():
    p = np.array([0, 0.2, 0.4, 0.6])
    diagnosis = cb.diagnose([0.003, 0.25, 0.5, 0.68], p, counts=[1000, 500, 500, 500])
    assert "40.0% and the observed rate is 50.0%" in diagnosis.verdict


@pytest.mark.parametrize(("rate_at_zero", "nonzero_probability"), [(0.03, 0.21), (0.004, 0.01)])
def test_event_rate_at_zero_beyond_rounding_error_has_status_off(rate_at_zero, nonzero_probability):
    assert (
        cb.diagnose(
            [rate_at_zero, nonzero_probability], [0, nonzero_probability], counts=[50_000, 5000]
        ).status
        == "off"
    )


def test_duplicate_rows_are_detected_after_shuffling():
    rng = np.random.default_rng(0)
    p = expit(rng.normal(-2, 1, 4000))
    y, customer_ids = sample_outcomes(rng, p), rng.permutation(np.arange(4000).repeat(3))
    assert "groups=" in cb.diagnose(y[customer_ids], p[customer_ids]).verdict
    assert not cb.diagnose(y[customer_ids], p[customer_ids], groups=customer_ids).repeats
    for decimals in (1, 2, 4):  # ties caused by rounding are not duplicates
        assert not cb.diagnose(y, p.round(decimals)).repeats


def test_brier_score_of_event_rates_with_counts_matches_expanded_rows():
    p, counts = [0.02, 0.1], [1000, 1000]
    expanded_rows = (
        np.concatenate([np.arange(1000) < 20, np.arange(1000) < 100]),
        np.repeat(p, 1000),
    )
    diagnosis, expected = cb.diagnose(p, p, counts=counts), cb.diagnose(*expanded_rows)
    assert (
        diagnosis.brier.score
        == pytest.approx(brier_score_loss(*expanded_rows))
        == pytest.approx(0.0548)
    )
    assert vars(diagnosis.brier) == pytest.approx(vars(expected.brier))
    assert cb.metrics.brier_score(p, p, counts=counts) == pytest.approx(0.0548)
    assert cb.metrics.brier_score(p, p) == 0
    assert diagnosis.scaled_brier == pytest.approx(1 - 0.0548 / (0.06 * 0.94))


def test_binary_ece_uses_top_label_only_when_requested():
    compute_ece = cb.metrics.expected_calibration_error
    assert compute_ece([1, 1], [0.3, 0.7], 2) == pytest.approx(0.5)
    assert compute_ece([1, 1], [0.3, 0.7], 2, kind="top-label") == pytest.approx(0.2)


@pytest.mark.parametrize("groups", [None, np.arange(300) // 2])
def test_zero_events_with_low_expected_count_is_not_significant(groups):
    diagnosis = cb.diagnose(np.zeros(300), np.full(300, 0.001), groups=groups)
    assert diagnosis.status == "too little data"
    assert diagnosis.p_value > 0.3
