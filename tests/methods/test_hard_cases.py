"""Tests of the calibration methods on numerical edge cases with closed-form solutions."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import make_multiclass_data, parametrize_methods

import calibrant as cb
from calibrant.exceptions import FitWarning, RowError

ece = cb.metrics.expected_calibration_error
UNCORRECTED_PLATT = partial(cb.PlattScaling, prior_correction=False)
FULL_BETA = partial(cb.BetaCalibration, "full")
UNPENALIZED_METHODS = [
    UNCORRECTED_PLATT,
    cb.BetaCalibration,
    FULL_BETA,
    cb.IsotonicCalibration,
    cb.HistogramBinning,
]
TWO_LEVEL_LABELS = np.array([0, 0, 0, 1, 0, 1, 1, 1])


def make_margin_data(margin):
    """Return logits and labels whose maximum likelihood temperature is `margin` / ln 3."""
    return np.array([[0, margin]] * 4, dtype=float), [1, 1, 1, 0]


def make_two_level_data(low, high, dtype=float):
    """Return scores and labels with an event rate of 1/4 at `low` and 3/4 at `high`."""
    return np.array([low] * 4 + [high] * 4, dtype=dtype), TWO_LEVEL_LABELS


@pytest.mark.parametrize("margin", [15, 55, 10_000, 0.02, 1e-30, 1e30])
@pytest.mark.parametrize("mask_value", [None, -np.inf, -3e38])
def test_temperature_is_exact_at_any_logit_magnitude(margin, mask_value):
    z, y = make_margin_data(margin)
    z = z if mask_value is None else np.column_stack([z, [mask_value] * 4])
    cal = cb.TemperatureScaling(scale="logit").fit(z, y)
    assert cal.temperature_ == pytest.approx(margin / np.log(3), rel=1e-6)
    assert_allclose(cal.transform(z)[0], [0.25, 0.75, 0][: z.shape[1]], atol=1e-6)
    assert mask_value is None or cal.transform(z)[0, 2] == 0


@pytest.mark.parametrize(
    "score_bounds", [(-3e6, 3e6), (1e9, 1e9 + 1), (-1e-20, 1e-20), (-1e100, 1e100)]
)
def test_platt_is_exact_at_any_score_magnitude(score_bounds):
    scores, y = make_two_level_data(*score_bounds)
    assert_allclose(
        cb.PlattScaling().fit(scores, y).transform(score_bounds), [1 / 3, 2 / 3], atol=1e-6
    )


@pytest.mark.parametrize("outlier", [1e4, 1e12, 1e60])
def test_platt_is_unaffected_by_correctly_classified_outlier(outlier):
    scores, y = make_two_level_data(-1, 1)
    cal = UNCORRECTED_PLATT().fit([*scores, outlier], [*y, 1])
    assert_allclose(cal.transform([-1, 1]), [0.25, 0.75], atol=1e-6)


@pytest.mark.parametrize("method", ["nll", "ece"])
@pytest.mark.parametrize("row", [[0, 2], [0, 2, -0.5]])
def test_temperature_warns_on_negatively_associated_scores(row, method):
    with pytest.warns(FitWarning, match="negatively associated"):
        cal = cb.TemperatureScaling(method).fit([row] * 5, [0, 0, 0, 0, 1])
    p = cal.transform(np.float32([row]))[0]
    assert cal.temperature_ > 0
    assert p.argmax() == 1
    assert_allclose(p, 1 / len(row), atol=1e-3)


@pytest.mark.parametrize(
    "make_calibrator",
    [
        cb.TemperatureScaling,
        cb.PlattScaling,
        UNCORRECTED_PLATT,
        cb.BetaCalibration,
        FULL_BETA,
        cb.AutoCalibration,
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_separable_classes_give_increasing_probabilities_in_open_unit_interval(
    make_calibrator, dtype
):
    scores = np.array([0.2, 0.3, 0.6, 0.8], dtype)
    p = make_calibrator().fit(scores, [0, 0, 1, 1]).transform(scores)
    assert (np.diff([0, *p, 1]) > 0).all()


def test_multiclass_temperature_applies_laplace_smoothing_to_separable_classes():
    z = 2 * np.eye(3)[[0, 1, 2] * 6]
    p = cb.TemperatureScaling().fit(z, [0, 1, 2] * 6).transform(z)
    assert p[0, 0] == pytest.approx(19 / 20)


def test_full_beta_log_loss_does_not_exceed_abm_on_real_forecasts(shared):
    table = pd.read_csv(shared / "files" / "SF.FC.C1.csv")
    for column in ("DAFFS", "NOAA", "SIDC", "CLIM120"):
        p, y = table[[column, "rlz.C1"]].dropna().T.to_numpy()
        abm_p, full_p = (
            make_calibrator().fit_transform(p, y)
            for make_calibrator in (cb.BetaCalibration, FULL_BETA)
        )
        assert cb.metrics.log_loss(y, full_p) <= cb.metrics.log_loss(y, abm_p) + 1e-12


@parametrize_methods
@pytest.mark.parametrize("large_logits", [np.array([[800, 0, 1]]), np.float32([[90, 0, 1]])])
@pytest.mark.parametrize("k", [2, 3])
def test_large_logits_do_not_overflow(make_calibrator, large_logits, k):
    p, y = make_multiclass_data(n_classes=k)
    actual = make_calibrator(scale="logit").fit(np.log(p), y).transform(large_logits[:, :k])
    assert actual.sum() == pytest.approx(1)
    assert actual.argmax() == 0


@pytest.mark.parametrize("make_calibrator", UNPENALIZED_METHODS)
@pytest.mark.parametrize(
    "fit_args",
    [
        make_two_level_data(0.2, 1.0, np.float32),
        make_two_level_data(0, 1),
        make_two_level_data(0.1, 0.9),
    ],
)
def test_unpenalized_fit_recovers_rates_at_extreme_probabilities(make_calibrator, fit_args):
    assert_allclose(make_calibrator().fit_transform(*fit_args)[[0, -1]], [0.25, 0.75], atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_temperature_infers_probability_scale(dtype):
    cal = cb.TemperatureScaling().fit(*make_two_level_data(0.1, 0.9, dtype))
    assert cal.temperature_ == pytest.approx(2, rel=max(2 * float(np.finfo(dtype).eps), 1e-9))


def test_platt_is_identity_on_calibrated_probabilities():
    y = (np.arange(100) < np.array([[1], [20], [50]])).ravel()
    cal = UNCORRECTED_PLATT().fit(np.repeat([0.01, 0.2, 0.5], 100), y)
    assert_allclose([cal.A_, cal.B_], [1, 0], atol=1e-9)


@parametrize_methods
def test_fit_rejects_missing_value_code_among_probabilities(make_calibrator, shared):
    table = pd.read_csv(shared / "files" / "SF.FC.C1.csv").dropna(subset="MCSTAT")
    with pytest.raises(RowError, match=r"-0\.01 .*scale"):
        make_calibrator().fit(table["MCSTAT"], table["rlz.C1"])


@pytest.mark.parametrize(
    ("scores", "y", "sample_weight", "expected"),
    [
        ([2, 2, 2, 5], [1, 1, 1, 0], None, [0.75] * 4),
        ([1, 1, 4, 4, 4], [0, 1, 0, 1, 1], None, [1 / 2] * 2 + [2 / 3] * 3),
        ([4, 1, 4, 1, 4], [1, 1, 0, 0, 1], None, [2 / 3, 1 / 2, 2 / 3, 1 / 2, 2 / 3]),
        ([1, 2, 3, 4], [0, 1, 0, 1], [1, 0, 0, 1], [0, 1 / 3, 2 / 3, 1]),
        ([1e-20, 1e-18], [0, 1], None, [0, 1]),
    ],
)
def test_isotonic_handles_ties_zero_weights_and_tiny_scores(scores, y, sample_weight, expected):
    assert_allclose(cb.IsotonicCalibration().fit_transform(scores, y, sample_weight), expected)


def test_binning_handles_boundary_and_constant_scores():
    assert ece([0, 0, 0, 1], [0, 0, 0, 0]) == pytest.approx(0.25)
    assert ece([1, 1, 1, 0], [0.8, 0.8, 0.8, 1], 2) == pytest.approx(0.1)
    assert ece([0, 1], [0.3, 0.35]) == pytest.approx(0.175)
    assert ece([0] * 4, [0.9] * 4, strategy="quantile") == pytest.approx(0.9)
    cal = cb.HistogramBinning(strategy="quantile").fit([0.5] * 4, [1, 1, 1, 0])
    assert cal.transform([0.5]) == 0.75


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("n_bins", [3, 10, 15, 49, 100])
@pytest.mark.parametrize("repeat_count", [1, 200])
def test_histogram_bins_are_left_closed(dtype, n_bins, repeat_count):
    edges = (np.arange(n_bins) / n_bins).astype(dtype)
    rates = np.linspace(0, 1, n_bins)
    cal = cb.HistogramBinning(n_bins).fit(
        np.tile(edges, repeat_count), np.tile(rates, repeat_count)
    )
    assert_allclose(cal.bin_calibrations_, rates)
    scores_below_edges = np.tile(np.nextafter(edges[1:], dtype(0)), repeat_count)
    assert_allclose(cal.transform(scores_below_edges), np.tile(rates[:-1], repeat_count), atol=1e-6)
    assert_allclose(cal.transform(np.ones(300, dtype)), 1)


@parametrize_methods
@pytest.mark.parametrize(
    "labels", [(-1, 1), (1, 2), (False, True), ("no", "yes"), ("FALSE", "True")]
)
def test_fit_accepts_binary_labels_of_any_type(make_calibrator, labels):
    scores, y = make_two_level_data(0.1, 0.9)
    cal = make_calibrator().fit(
        pd.Series(scores, index=range(8, 0, -1)), pd.Series(np.array(labels)[y])
    )
    assert_array_equal(cal.transform(scores), make_calibrator().fit_transform(scores, y))
    assert cal.score_classes_.tolist() == list(labels)


@parametrize_methods
@pytest.mark.parametrize("labels", [(1, 2, 3), ("a", "b", "c")])
def test_fit_accepts_multiclass_labels_of_any_type(make_calibrator, labels):
    p, y = make_multiclass_data(100, 3)
    assert_array_equal(
        make_calibrator().fit_transform(p, np.array(labels)[y]),
        make_calibrator().fit_transform(p, y),
    )


@pytest.mark.parametrize("make_calibrator", UNPENALIZED_METHODS)
def test_constant_score_maps_to_base_rate(make_calibrator):
    assert_allclose(make_calibrator().fit_transform([0.7] * 4, [0, 0, 0, 1]), 0.25)


def test_ece_rejects_value_outside_unit_interval():
    with pytest.raises(RowError, match="p, row 1: 2 is not a probability"):
        ece([0, 1], [0.5, 2])


def test_isotonic_returns_normalized_input_for_all_zero_row():
    cal = cb.IsotonicCalibration().fit(np.eye(3) * 0.1 + np.array([[0.3] * 3]), [0, 1, 2])
    assert_allclose(cal.transform([[0.3, 0.2, 0.1]]), [[1 / 2, 1 / 3, 1 / 6]])


def test_venn_abers_matches_closed_form():
    cal = cb.VennAbers().fit([1, 2, 3, 4], [0, 1, 0, 1])
    assert_allclose(cal.predict_interval([2.5]), [[1 / 3, 2 / 3]])
    assert_allclose(cal.transform([2.5]), [0.5])
