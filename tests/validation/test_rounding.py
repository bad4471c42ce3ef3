"""Tests of probabilities and percentages that rounding put just outside their range."""

import numpy as np
import polars as pl
import pytest
import torch
from export_data import parametrize_map_kinds, run_exports
from numpy.testing import assert_allclose, assert_array_equal
from support import make_binary_data, make_multiclass_data, parametrize_methods, parametrize_tasks

import calibrant as cb
import calibrant.torch as ct
from calibrant.exceptions import RowError

parametrize_scales = pytest.mark.parametrize(
    ("scale", "factor"), [("auto", 1), ("probability", 1), ("percent", 100)]
)


def make_rounded_data(make_data, factor=1):
    """Return scores with exact zeros, the same scores with −1.2e-7 in their place, and labels."""
    p, y = make_data()
    p = np.where(p < 0.05, 0, p)
    p = p / p.sum(axis=1, keepdims=True) if p.ndim == 2 else p
    return factor * p, factor * np.where(p == 0, -1.2e-7, p), y


@parametrize_scales
@parametrize_tasks
@parametrize_methods
def test_rounding_below_zero_equals_zero(make_calibrator, make_data, scale, factor):
    exact, rounded, y = make_rounded_data(make_data, factor)
    assert_array_equal(
        make_calibrator(scale=scale).fit_transform(rounded, y),
        make_calibrator(scale=scale).fit_transform(exact, y),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_data", "scale", "factor"),
    [
        (make_binary_data, "probability", 1),
        (make_binary_data, "percent", 100),
        (make_multiclass_data, "probability", 1),
    ],
)
@parametrize_map_kinds
def test_exports_clip_rounding_below_zero(make_calibrator, make_data, scale, factor):
    exact, rounded, y = make_rounded_data(make_data, factor)
    cal = make_calibrator(scale=scale).fit(exact, y)
    for actual in run_exports(cal, rounded):
        assert_allclose(actual, cal.transform(exact), atol=1e-9)


@parametrize_scales
def test_metrics_and_summary_clip_rounding_below_zero(scale, factor):
    exact, rounded, y = make_rounded_data(make_binary_data, factor)
    expected = cb.metrics.brier_score(y, exact, scale=scale)
    assert cb.metrics.brier_score(y, rounded, scale=scale) == expected
    summary = cb.summarize(pl.DataFrame({"p": rounded, "y": y}), "p", "y", scale=scale)
    assert cb.metrics.brier_score(summary, scale=scale) == pytest.approx(expected, rel=1e-4)
    assert_allclose(
        cb.AutoCalibration().fit(summary).transform(rounded),
        cb.AutoCalibration(scale=scale).fit_transform(exact, y),
        atol=5e-3,
    )


def test_bounded_map_clips_rounding_below_zero():
    exact, rounded, y = make_rounded_data(make_binary_data)
    cal = cb.IsotonicCalibration(out_of_bounds="nan").fit(rounded, y)
    assert np.isfinite(cal.transform(rounded)).all()
    assert_array_equal(cal.transform(rounded), cal.transform(exact))
    assert np.isnan(cal.transform([-0.01])).all()


@parametrize_tasks
def test_torch_interface_clips_rounding_below_zero(make_data):
    exact, rounded, y = map(torch.tensor, make_rounded_data(make_data))
    scaler = ct.TemperatureScaler(scale="probability").fit(rounded, y)
    assert_array_equal(scaler(rounded), scaler(exact))
    assert ct.CalibrationError(scale="probability")(rounded, y) == ct.CalibrationError(
        scale="probability"
    )(exact, y)


@pytest.mark.parametrize(("scale", "score"), [("probability", -2e-4), ("percent", -0.02)])
def test_score_beyond_rounding_is_rejected(scale, score):
    with pytest.raises(RowError, match="is not a p"):
        cb.PlattScaling(scale=scale).fit(*make_binary_data()).transform([score])
