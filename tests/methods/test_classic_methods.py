"""Tests of the classic calibration methods against reference implementations and definitions."""

import tracemalloc

import betacal
import numpy as np
import pytest
import venn_abers
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from scipy.special import betaln, expit, log_softmax, logit, softmax
from sklearn.calibration import _SigmoidCalibration, calibration_curve
from sklearn.exceptions import ConvergenceWarning
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression
from support import make_binary_data, make_multiclass_data, parametrize_tasks

import calibrant as cb
from calibrant.exceptions import NotApplicableError

GRID = np.linspace(0.001, 0.999, 500)
parametrize_row_count = pytest.mark.parametrize("n", [500, 150_000])
parametrize_weighted = pytest.mark.parametrize("weighted", [False, True])


def make_weights(n, weighted):
    return np.random.default_rng(4).exponential(size=n) if weighted else None


def fit_logistic_coefficients(features, y, sample_weight):
    model = LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-12).fit(
        features, y, sample_weight
    )
    return [*model.coef_[0], *model.intercept_]


@parametrize_row_count
@parametrize_weighted
def test_platt_matches_logistic_regression(n, weighted):
    (p, y), sample_weight = make_binary_data(n), make_weights(n, weighted)
    cal = cb.PlattScaling(prior_correction=False).fit(p, y, sample_weight)
    assert_allclose(
        [cal.A_, cal.B_], fit_logistic_coefficients(logit(p)[:, None], y, sample_weight), atol=1e-6
    )


def test_platt_matches_scikit_learn():
    p, y = make_binary_data()
    cal, reference = cb.PlattScaling().fit(p, y), _SigmoidCalibration().fit(logit(p), y)
    assert_allclose([cal.A_, cal.B_], [-reference.a_, -reference.b_], atol=1e-5)


def test_platt_prior_correction_is_unbiased_with_downsampled_negatives():
    rng = np.random.default_rng(0)
    p = expit(rng.normal(-6, 1, 20_000))
    y = rng.random(len(p)) < p
    is_sampled = y | (np.arange(len(p)) % 100 == 0)
    cal = cb.PlattScaling().fit(p[is_sampled], y[is_sampled], np.where(y, 1, 100)[is_sampled])
    assert cal.transform(p).mean() == pytest.approx(y.mean(), rel=0.15)


@parametrize_row_count
@parametrize_weighted
def test_beta_matches_logistic_regression(n, weighted):
    (p, y), sample_weight = make_binary_data(n), make_weights(n, weighted)
    cal = cb.BetaCalibration().fit(p, y, sample_weight)
    expected = fit_logistic_coefficients(
        np.column_stack([np.log(p), -np.log1p(-p)]), y, sample_weight
    )
    assert_allclose([cal.a_ * cal.m_, cal.a_ * (1 - cal.m_), cal.b_], expected, atol=1e-6)


@pytest.mark.parametrize("curvature", [0, 1.5])
def test_beta_matches_betacal_including_negative_unconstrained_slope(curvature):
    p, _ = make_binary_data(3000)
    y = np.random.default_rng(1).random(3000) < expit(
        np.log(p) + (curvature - 1) * np.log1p(-p) + 1
    )
    expected = betacal.BetaCalibration("abm").fit(p, y).predict(GRID)
    assert_allclose(cb.BetaCalibration().fit(p, y).transform(GRID), expected, atol=2e-3)


def test_full_beta_recovers_lower_and_upper_asymptotes():
    p, _ = make_binary_data(40_000)
    y = np.random.default_rng(1).random(len(p)) < 0.1 + 0.7 * expit(2 * logit(p))
    cal = cb.BetaCalibration("full").fit(p, y)
    assert_allclose([cal.floor_, cal.ceiling_], [0.1, 0.8], atol=0.015)


def test_beta_and_histogram_require_explicit_logit_scale():
    p, y = make_binary_data()
    for method in (cb.BetaCalibration, cb.HistogramBinning):
        with pytest.raises(NotApplicableError, match="scale='logit'"):
            method().fit(logit(p), y)
        actual = method(scale="logit").fit_transform(logit(p), y)
        assert_allclose(actual, method().fit_transform(p, y), atol=1e-9)


@parametrize_row_count
@parametrize_weighted
@pytest.mark.parametrize("decimals", [2, 12])
def test_isotonic_matches_scikit_learn(n, weighted, decimals):
    (p, y), sample_weight = make_binary_data(n), make_weights(n, weighted)
    p, test_scores = p.round(decimals), np.random.default_rng(1).random(n)
    cal = cb.IsotonicCalibration().fit(p, y, sample_weight)
    reference = IsotonicRegression(out_of_bounds="clip").fit(p, y, sample_weight)
    assert_allclose(cal.transform(test_scores), reference.predict(test_scores), atol=1e-9)
    assert_allclose(cal.isotonic_.predict(p), reference.predict(p), atol=1e-9)
    assert_allclose(cal.isotonic_.X_thresholds_, reference.X_thresholds_)
    assert_allclose(cal.isotonic_.y_thresholds_, reference.y_thresholds_)


def test_isotonic_clips_or_returns_nan_out_of_bounds():
    fit_args, test_scores = ([0.2, 0.8], [0, 1]), [-1, 0.1, 0.5, 3]
    nan_calibrator = cb.IsotonicCalibration("nan").fit(*fit_args)
    assert_allclose(nan_calibrator.transform(test_scores), [np.nan, np.nan, 0.5, np.nan])
    assert_allclose(
        cb.IsotonicCalibration(scale="score").fit(*fit_args).transform(test_scores), [0, 0, 0.5, 1]
    )


@parametrize_row_count
@pytest.mark.parametrize("strategy", ["uniform", "quantile"])
def test_histogram_and_ece_match_scikit_learn(n, strategy):
    p, y = make_binary_data(n)
    cal = cb.HistogramBinning(10, strategy).fit(p, y)
    observed, predicted = calibration_curve(y, p, n_bins=10, strategy=strategy)
    assert_allclose(cal.bin_calibrations_, observed)
    expected = np.histogram(p, cal.bin_edges_)[0] @ np.abs(observed - predicted) / n
    assert cb.metrics.expected_calibration_error(y, p, 10, strategy) == pytest.approx(expected)


def test_histogram_maps_empty_bin_to_midpoint():
    cal = cb.HistogramBinning(4).fit([0.1, 0.9], [0, 1])
    assert_allclose(cal.bin_calibrations_, [0, 0.375, 0.625, 1])


@pytest.mark.parametrize(("n", "k"), [(300, 2), (80_000, 2), (300, 5), (60_000, 5), (3000, 200)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@parametrize_weighted
def test_temperature_minimizes_log_loss(n, k, dtype, weighted):
    (p, y), sample_weight = make_multiclass_data(n, k), make_weights(n, weighted)
    z = np.log(p).astype(dtype)

    def compute_log_loss(t):
        return -np.average(
            log_softmax(z.astype(float) / t, axis=1)[np.arange(n), y], 0, sample_weight
        )

    expected = minimize_scalar(compute_log_loss, bracket=(1.2, 2), tol=1e-8).x
    assert cb.TemperatureScaling().fit(z, y, sample_weight).temperature_ == pytest.approx(
        expected, rel=1e-6
    )


@pytest.mark.parametrize("k", [2, 4])
def test_ece_temperature_matches_grid_search(k):
    p, y = make_multiclass_data(500, k)

    def compute_ece(t):
        return cb.metrics.expected_calibration_error(y, softmax(np.log(p) / t, axis=1))

    temperature = cb.TemperatureScaling("ece").fit(p, y).temperature_
    assert compute_ece(temperature) <= compute_ece(cb.TemperatureScaling().fit(p, y).temperature_)
    assert compute_ece(temperature) <= min(map(compute_ece, np.geomspace(0.5, 5, 300))) + 1e-3


@pytest.mark.parametrize("method", [cb.TemperatureScaling, cb.PlattScaling])
def test_fit_warns_when_max_iter_is_reached(method):
    with pytest.warns(ConvergenceWarning, match="max_iter=1"):
        method(max_iter=1).fit(*make_binary_data())


@parametrize_tasks
@pytest.mark.parametrize(
    "make_calibrator",
    [lambda: cb.PlattScaling(False), cb.BetaCalibration, cb.IsotonicCalibration,
     cb.TemperatureScaling, lambda: cb.HistogramBinning(5, "quantile")],
)  # fmt: skip
def test_unpenalized_fit_treats_weights_and_counts_equally(make_calibrator, make_data):
    scores, y = make_data()
    counts = np.random.default_rng(2).integers(0, 4, 400)
    weighted_probabilities = make_calibrator().fit(scores, y, counts).transform(scores)
    assert_allclose(
        weighted_probabilities,
        make_calibrator().fit(scores, y, counts=counts).transform(scores),
        atol=1e-8,
    )


@pytest.mark.parametrize("seed", range(8))
def test_venn_abers_interval_matches_two_isotonic_fits(seed):
    rng = np.random.default_rng(seed)
    x, test_scores = rng.integers(0, 15, 40).astype(float), np.arange(-1, 16, 0.5)
    y = rng.random(40) < expit((x - 7) * rng.normal())

    boundary_probabilities = cb.VennAbers().fit(x, y).transform([0, 14])
    is_increasing = bool(boundary_probabilities[1] >= boundary_probabilities[0])
    assert is_increasing == (np.corrcoef(x, y)[0, 1] > 0) or abs(np.corrcoef(x, y)[0, 1]) < 0.4

    def predict_with_added_row(score, label):
        return (
            IsotonicRegression(increasing=is_increasing)
            .fit([*x, score], [*y, label])
            .predict([score])[0]
        )

    expected = [
        [predict_with_added_row(score, 0), predict_with_added_row(score, 1)]
        for score in test_scores
    ]
    assert_allclose(cb.VennAbers().fit(x, y).predict_interval(test_scores), expected, atol=1e-12)


def test_venn_abers_matches_reference_package():
    p, y = make_binary_data(2000)
    reference = venn_abers.VennAbers()
    reference.fit(np.column_stack([1 - p, p]), y)
    expected_probabilities, expected_intervals = reference.predict_proba(
        np.column_stack([1 - GRID, GRID])
    )
    cal = cb.VennAbers().fit(p, y)
    assert_allclose(cal.predict_interval(GRID), expected_intervals, atol=1e-12)
    assert_allclose(cal.predict_proba(GRID), expected_probabilities, atol=1e-12)


def test_venn_abers_multiclass_intervals_are_one_vs_rest():
    p, y = make_multiclass_data()
    intervals = cb.VennAbers().fit(p, y).predict_interval(p)
    assert_allclose(intervals[:, 2], cb.VennAbers().fit(p[:, 2], y == 2).predict_interval(p[:, 2]))


def test_bayesian_binning_matches_published_definition():
    p, y = make_binary_data(120)
    log_evidences, curves = [], []
    for bin_count in range(1, 7):
        edges = np.r_[
            0,
            np.sort(p).reshape(bin_count, -1)[:-1, -1] / 2
            + np.sort(p).reshape(bin_count, -1)[1:, 0] / 2,
            1,
        ]
        positive_counts, bin_size = np.histogram(p, edges, weights=y)[0], 120 / bin_count
        a = 2 / bin_count * (edges[1:] + edges[:-1]) / 2
        b = 2 / bin_count - a
        log_evidences.append(
            (betaln(a + positive_counts, b + bin_size - positive_counts) - betaln(a, b)).sum()
        )
        curves.append(((a + positive_counts) / (a + b + bin_size))[np.digitize(GRID, edges) - 1])
    actual = cb.BayesianBinning(max_bins=6).fit(p, y).transform(GRID)
    assert_allclose(actual, softmax(log_evidences) @ curves, atol=1e-8)


def test_large_inputs_stay_within_peak_memory_limit(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    (p, y), (q, labels) = make_binary_data(4_000_000), make_multiclass_data(400_000, 10)
    cal = cb.IsotonicCalibration().fit(p[:9999], y[:9999])
    for operation, max_bytes in [
        (lambda: cb.PlattScaling().fit(p, y), p.nbytes / 4),
        (lambda: cb.BetaCalibration().fit(p, y), p.nbytes / 4),
        (lambda: cb.TemperatureScaling().fit(q, labels), q.nbytes / 4),
        (lambda: cb.metrics.expected_calibration_error(y, p), p.nbytes / 4),
        (lambda: cb.metrics.log_loss(y, p), p.nbytes / 4),
        (lambda: cal.transform(p), p.nbytes * 1.2),
    ]:
        tracemalloc.start()
        operation()
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak_bytes < max_bytes


@given(st.integers(3, 8), st.integers(2, 200), st.integers(1, 50), st.integers(0, 999))
def test_multiclass_isotonic_matches_scikit_learn_per_class(k, n, level_count, seed):
    rng = np.random.default_rng(seed)
    y = np.append([0, k - 1], rng.integers(k, size=n - 2))
    x = (
        rng.integers(level_count, size=(n, k))
        + rng.integers(-3, 9) * (y[:, None] == np.arange(k))
        + 0.0
    )
    curves = cb.IsotonicCalibration(scale="score", classes=range(k)).fit(x, y).isotonic_
    grid = np.arange(-4, 60, 0.5)
    for class_index in np.unique(y):
        reference = IsotonicRegression(out_of_bounds="clip").fit(
            x[:, class_index], y == class_index
        )
        assert_allclose(curves[class_index].predict(grid), reference.predict(grid), atol=1e-12)
        assert curves[class_index].X_thresholds_[[0, -1]].tolist() == [
            x[:, class_index].min(),
            x[:, class_index].max(),
        ]
