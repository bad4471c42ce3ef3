"""Tests of the calibration errors and the score decomposition in `calibrant.metrics`."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq
from scipy.special import softmax
from scipy.stats import norm
from sklearn import metrics as sklearn_metrics
from sklearn.isotonic import IsotonicRegression
from support import make_binary_data, make_multiclass_data, parametrize_tasks

import calibrant as cb
from calibrant.exceptions import InvalidParameterError
from calibrant.metrics import (
    decompose,
    expected_calibration_error,
    maximum_calibration_error,
    smooth_calibration_error,
)

CALIBRATION_ERRORS = [
    expected_calibration_error,
    maximum_calibration_error,
    smooth_calibration_error,
]
METRICS = {
    **{metric.__name__: metric for metric in CALIBRATION_ERRORS},
    "classwise": lambda *args, **kwargs: expected_calibration_error(
        *args, kind="classwise", **kwargs
    ),
    "brier": lambda *args, **kwargs: decompose(*args, **kwargs).miscalibration,
    "log": lambda *args, **kwargs: decompose(*args, "log", **kwargs).discrimination,
}


@parametrize_tasks
@pytest.mark.parametrize("metric", METRICS.values(), ids=METRICS)
def test_counts_and_weights_match_repeated_rows(metric, make_data):
    p, y = make_data()
    counts = np.arange(len(y)) % 4
    expected = metric(y.repeat(counts), p.repeat(counts, axis=0))
    assert metric(y, p, counts=counts) == pytest.approx(expected, rel=1e-7)
    assert metric(y, p, sample_weight=counts * 1e-3) == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("k", [4, 70])
@pytest.mark.parametrize("metric", CALIBRATION_ERRORS)
def test_multiclass_error_reduces_to_binary_errors(metric, k):
    p, y = make_multiclass_data(n_classes=k)
    options = {"classes": range(k)}
    assert metric(y, p, **options) == metric(p.argmax(axis=1) == y, p.max(axis=1))
    class_errors = [metric(y == column, p[:, column]) for column in range(k)]
    expected = max(class_errors) if metric is maximum_calibration_error else np.mean(class_errors)
    assert metric(y, p, kind="classwise", **options) == pytest.approx(expected)


def test_maximum_error_is_largest_bin_error():
    p, y = make_binary_data()
    bin_errors = pd.Series(y - p).groupby((p * 10).astype(int)).mean()
    assert maximum_calibration_error(y, p) == pytest.approx(bin_errors.abs().max())


def test_smooth_error_matches_definition():
    p, y = make_binary_data(60)
    p[:6] = [0, 0, 0, 1, 1, 1]
    t = np.linspace(0, 1, 2001)[:, None]

    def compute_smoothed_error(bandwidth):
        kernel = sum(
            norm.pdf(t, 2 * k + sign * p, bandwidth) for k in (-1, 0, 1) for sign in (1, -1)
        )
        return np.trapezoid(np.abs(kernel @ (y - p)), t[:, 0]) / len(p)

    expected = brentq(lambda bandwidth: compute_smoothed_error(bandwidth) - bandwidth, 0.01, 1)
    assert smooth_calibration_error(y, p) == pytest.approx(expected, rel=1e-4)
    assert smooth_calibration_error([0, 1], [0.0, 1.0]) == 0
    assert smooth_calibration_error([1], [0.0]) == pytest.approx(1)


@pytest.mark.parametrize(
    ("score_name", "scoring_rule"),
    [("brier", sklearn_metrics.brier_score_loss), ("log", sklearn_metrics.log_loss)],
)
def test_decomposition_matches_scikit_learn(score_name, scoring_rule):
    p, y = make_binary_data()
    p, sample_weight = p.round(2).clip(0.01, 0.99), np.random.default_rng(0).random(len(y))
    isotonic_p = IsotonicRegression().fit(p, y, sample_weight).predict(p)
    base_rate_p = np.full(len(y), np.average(y, weights=sample_weight))
    raw_loss, isotonic_loss, baseline_loss = (
        scoring_rule(y, q, sample_weight=sample_weight) for q in (p, isotonic_p, base_rate_p)
    )
    result = decompose(y, p, score_name, sample_weight=sample_weight)
    components = result.score, result.miscalibration, result.discrimination, result.uncertainty
    assert components == pytest.approx(
        (raw_loss, raw_loss - isotonic_loss, baseline_loss - isotonic_loss, baseline_loss)
    )


@pytest.mark.parametrize("score_name", ["brier", "log"])
def test_decomposition_is_additive_for_multiclass_and_soft_labels(score_name):
    p, y = make_multiclass_data()
    base_rate_p = np.tile(np.bincount(y) / len(y), (len(y), 1))
    result, baseline = decompose(y, p, score_name), decompose(y, base_rate_p, score_name)
    assert result.score == pytest.approx(
        result.miscalibration - result.discrimination + baseline.score
    )
    assert (baseline.miscalibration, baseline.discrimination) == pytest.approx((0, 0), abs=1e-12)
    for soft_labels in (p, p[:, 0]):
        soft_result = decompose(soft_labels, soft_labels, score_name)
        assert soft_result.score == pytest.approx(
            soft_result.uncertainty - soft_result.discrimination, abs=1e-12
        )


def test_metrics_reject_unknown_options():
    with pytest.raises(InvalidParameterError, match="kind='all'"):
        expected_calibration_error([0, 1], [0.2, 0.8], kind="all")
    with pytest.raises(InvalidParameterError, match="score='spherical'"):
        decompose([0, 1], [0.2, 0.8], "spherical")


def test_metrics_match_published_values(shared):
    precipitation = pd.read_csv(shared / "files/precip_Niamey_2016.csv")
    decomposition = decompose(precipitation.obs, precipitation.EMOS)
    assert (round(decomposition.score, 3), round(decomposition.uncertainty, 3)) == (0.232, 0.244)
    assert (round(decomposition.miscalibration, 4), round(decomposition.discrimination, 4)) == (
        0.0183,
        0.0305,
    )

    flares = pd.read_csv(shared / "files/SF.FC.C1.csv")
    assert round(expected_calibration_error(flares["rlz.C1"], flares.DAFFS, 15), 3) == 0.075
    assert round(smooth_calibration_error(flares["rlz.C1"], flares.DAFFS), 3) == 0.067

    task = np.load(shared / "arena/tasks/imagenet_top1_senet154.npz")
    assert round(expected_calibration_error(task["y"], task["scores"]), 4) == 0.0506
    task = np.load(shared / "arena/tasks/cifar100_resnet20.npz")
    z, y = task["scores"], task["y"]
    assert round(expected_calibration_error(y, softmax(z, axis=1), 15), 3) == 0.103
    calibrated_p = cb.TemperatureScaling().fit_transform(z, y)
    assert expected_calibration_error(y, calibrated_p, 15) == pytest.approx(0.017, abs=0.001)
