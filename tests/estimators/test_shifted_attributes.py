"""Tests that the fitted attributes reproduce `transform` after `with_prior`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, logit, softmax
from support import make_binary_data, make_multiclass_data

import calibrant as cb
from calibrant.exceptions import InvalidParameterError

P = np.linspace(0.013, 0.987, 40)


def evaluate_beta_formula(cal, p):
    unscaled_p = expit(cal.a_ * (cal.m_ * np.log(p) - (1 - cal.m_) * np.log1p(-p)) + cal.b_)
    return cal.floor_ + (cal.ceiling_ - cal.floor_) * unscaled_p


FORMULAS = [
    (cb.PlattScaling(), lambda cal, p: expit(cal.A_ * logit(p) + cal.B_)),
    (cb.TemperatureScaling(), lambda cal, p: expit(logit(p) / cal.temperature_ + cal.intercept_)),
    (cb.VectorScaling(), lambda cal, p: expit(cal.coef_ * logit(p) + cal.intercept_)),
    (
        cb.DirichletCalibration(),
        lambda cal, p: expit(cal.coef_ @ np.log([1 - p, p]) + cal.intercept_),
    ),
    (cb.BetaCalibration(), evaluate_beta_formula),
    (cb.BetaCalibration("full"), evaluate_beta_formula),
    (
        cb.HistogramBinning(),
        lambda cal, p: cal.bin_calibrations_[np.digitize(p, cal.bin_edges_) - 1],
    ),
    (cb.IsotonicCalibration(), lambda cal, p: cal.isotonic_.predict(p)),
]


@pytest.mark.parametrize(("cal", "formula"), FORMULAS)
def test_binary_attributes_reproduce_transform(cal, formula):
    p, y = make_binary_data(4000)
    noisy_y = np.where(np.arange(4000) % 8, (p > 0.5) | (y & (p > 0.3)), y)  # gives floor_ > 0
    shifted_cal = cal.fit(p, noisy_y).with_prior(0.7).with_prior(0.05)
    for calibrator in (cal, shifted_cal, cb.load(shifted_cal.to_bytes())):
        assert_allclose(formula(calibrator, P), calibrator.transform(P), rtol=1e-10)


def test_isotonic_thresholds_match_transform():
    shifted_cal = cb.IsotonicCalibration().fit(*make_binary_data()).with_prior(0.05)
    curve = shifted_cal.isotonic_
    assert_allclose(curve.y_thresholds_, shifted_cal.transform(curve.X_thresholds_), atol=1e-12)


def test_description_reports_shifted_values():
    shifted_cal = cb.AutoCalibration().fit(*make_binary_data()).with_prior(0.02)
    assert f"0.9 becomes {shifted_cal.transform([0.9])[0]:.3g}" in shifted_cal.description_
    assert "2% are class 1" in cb.load(shifted_cal.to_bytes()).description_
    shifted_cal = (
        cb.AutoCalibration().fit(*make_multiclass_data(n_classes=3)).with_prior([0.1, 0.1, 0.8])
    )
    assert shifted_cal.description_.endswith("80% are class 2")


@pytest.mark.parametrize(
    ("cal", "get_coefficients"),
    [
        (cb.TemperatureScaling(), lambda cal: np.eye(3) / cal.temperature_),
        (cb.VectorScaling(), lambda cal: np.diag(cal.coef_)),
        (cb.MatrixScaling(), lambda cal: cal.coef_),
        (cb.DirichletCalibration(), lambda cal: cal.coef_),
    ],
)
def test_multiclass_attributes_reproduce_transform(cal, get_coefficients):
    p, y = make_multiclass_data(n_classes=3)
    for calibrator in (cal.fit(p, y), cal.with_prior([0.1, 0.1, 0.8])):
        expected = softmax(
            np.log(p) @ get_coefficients(calibrator).T + calibrator.intercept_, axis=1
        )
        assert_allclose(calibrator.transform(p), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("cal", "attribute_name"),
    [
        (cb.PlattScaling(), "B_"),
        (cb.BetaCalibration(), "b_"),
        (cb.IsotonicCalibration(), "isotonic_"),
        (cb.HistogramBinning(), "bin_calibrations_"),
    ],
)
def test_one_vs_rest_attributes_raise_until_prior_is_restored(cal, attribute_name):
    shifted_cal = cal.fit(*make_multiclass_data(n_classes=3)).with_prior([0.1, 0.1, 0.8])
    with pytest.raises(AttributeError, match="after with_prior"):
        getattr(shifted_cal, attribute_name)
    assert len(getattr(shifted_cal.with_prior(cal.prior_), attribute_name)) == 3


def test_multiclass_shift_preserves_bin_edges_and_rejects_predict_interval():
    p, y = make_multiclass_data(n_classes=3)
    cal = cb.HistogramBinning().fit(p, y)
    assert_array_equal(cal.with_prior([0.1, 0.1, 0.8]).bin_edges_, cal.bin_edges_)
    with pytest.raises(InvalidParameterError, match="with_prior"):
        cb.VennAbers().fit(p, y).with_prior([0.1, 0.1, 0.8]).predict_interval(p)


@pytest.mark.parametrize("scale", ["percent", "logprob"])
def test_isotonic_thresholds_are_on_input_scale(scale):
    percentages = np.arange(1.0, 101.0).repeat(100)
    y = np.tile(np.arange(100), 100) < percentages
    scores = percentages if scale == "percent" else np.log(percentages / 100)
    calibrator = cb.IsotonicCalibration(scale=scale).fit(scores, y)
    curve = calibrator.isotonic_
    np.testing.assert_allclose(curve.X_thresholds_, np.unique(scores), atol=1e-12)
    assert (np.unique(scores) >= curve.X_thresholds_).all()
    np.testing.assert_allclose(curve.predict(scores), calibrator.transform(scores))
    np.testing.assert_allclose(calibrator.transform(curve.X_thresholds_), curve.y_thresholds_)
