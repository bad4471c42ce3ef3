"""Tests of inference under importance weights, on designs of benchmarks/error_rates.py."""

import numpy as np
import pytest
from error_rates import Design, simulate_rates
from scipy.special import expit
from scipy.stats import binom

import calibrant as cb

RUN_COUNT = 150
MAX_RATE = binom.ppf(0.99, RUN_COUNT, 0.05) / RUN_COUNT


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["log-normal", "Pareto"])
@pytest.mark.parametrize("analysis", ["diagnose", "backtest"])
def test_error_rates_are_nominal_with_heavy_weights_and_rare_events(analysis, weights):
    rates = simulate_rates(analysis, Design("rare", weights, "independent"), RUN_COUNT)
    for name, rate in rates.items():
        assert (rate if "alarm" in name else 1 - rate) <= MAX_RATE, name


@pytest.mark.slow
def test_model_comparison_is_nominal_with_heavy_weights_and_rare_events():
    assert simulate_rates("models", Design("rare", "Pareto", "independent"), 60)["alarm"] <= 0.05


def test_downsampled_rows_keep_their_power():
    design = Design("rare", "downsampling", "independent")
    assert simulate_rates("diagnose", design, 30, odds_factor=1.5)["alarm"] >= 0.85


@pytest.mark.parametrize("odds_factor", [3, 1 / 3])
def test_large_error_is_found_under_heavy_exposures(odds_factor):
    design = Design("rare", "log-normal", "independent")
    assert simulate_rates("diagnose", design, 20, odds_factor)["alarm"] >= 0.85


def make_rare_events(row_count=5000):
    rng = np.random.default_rng(0)
    p = expit(rng.normal(-4, 1, row_count))
    return rng.random(row_count) < p, p, rng


def test_large_exposure_without_an_event_is_no_evidence():
    y, p, _ = make_rare_events()
    weight = np.ones(len(p))
    weight[np.flatnonzero(~y & (p > 0.03))[:3]] = 2000
    diagnosis = cb.diagnose(y, p, weight)
    assert diagnosis.observed_expected.value < 0.5 and diagnosis.observed_expected.high > 1
    assert not diagnosis.detected and not diagnosis.intercept.excludes(0)


def test_weights_that_correct_opposite_errors_are_honored():
    rng = np.random.default_rng(0)
    weight = np.where(np.arange(20_000) % 10 == 0, 18, 1)
    p = rng.uniform(0.2, 0.4, len(weight))
    y = rng.random(len(p)) < p + np.where(weight == 1, 0.1, -0.05)
    assert cb.diagnose(y, p).status == "off"
    assert not cb.diagnose(y, p, weight).detected


def test_downsampling_by_score_has_the_width_of_the_sandwich():
    y, p, rng = make_rare_events(20_000)
    rate = np.where(y, 1, np.minimum(4 * p, 1))
    is_kept = rng.random(len(p)) < rate
    y, p, weight = y[is_kept], p[is_kept], 1 / rate[is_kept]
    ratio = cb.diagnose(y, p, weight).observed_expected
    standard_error = np.linalg.norm(weight * (y - ratio.value * p)) / (weight @ p)
    assert ratio.high - ratio.low == pytest.approx(2 * 1.96 * standard_error, rel=0.02)


def test_aggregated_sample_has_the_intervals_of_its_rows():
    y, p, rng = make_rare_events(60_000)
    weight = 1 + rng.pareto(1.2, len(p))
    period = cb.monitor(y, p, np.zeros(len(p), int), sample_weight=weight).periods[0]
    np.testing.assert_allclose(cb.diagnose(y, p, weight).slope, period.slope, rtol=1e-3)


def test_audit_of_one_outcome_under_heavy_weights_is_finite():
    _, p, rng = make_rare_events(1000)
    with np.errstate(invalid="raise"):
        result = cb.audit(np.zeros(1000), p, {"x": np.arange(1000) % 3}, rng.pareto(1, 1000))
    assert 0 <= result.p_value <= 1


def test_backtest_allows_for_the_sampling_noise_of_the_predicted_rate():
    data, _ = Design("rare", "downsampling", "independent").generate_data(np.random.default_rng(0))
    expected = cb.diagnose(**data).effective_rows
    assert cb.backtest(**data).total.effective_rows == pytest.approx(expected)
