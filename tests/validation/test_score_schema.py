"""Tests of percent and logprob scales, missing-value codes and scale mismatches."""

import json
from contextlib import nullcontext

import numpy as np
import polars as pl
import pytest
from export_data import make_multilabel_data, run_exports
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, log_softmax, logit, softmax
from support import (
    make_binary_data,
    make_multiclass_data,
    parametrize_methods,
    parametrize_tasks,
)

import calibrant as cb
from calibrant import runtime
from calibrant.exceptions import InvalidInputError, RowError, ScaleMismatchError

SCALE_CONVERTERS = {"percent": lambda p: 100 * p, "logprob": np.log}
parametrize_scales = pytest.mark.parametrize("scale", SCALE_CONVERTERS)


@parametrize_scales
@parametrize_tasks
@parametrize_methods
def test_fit_on_scale_matches_fit_on_probabilities(make_calibrator, make_data, scale):
    p, y = make_data()
    x = SCALE_CONVERTERS[scale](p)
    cal = cb.load(make_calibrator(scale=scale).fit(x, y).to_bytes())
    probabilities = (
        x / 100 if scale == "percent" else np.exp(x) if p.ndim == 1 else softmax(x, axis=1)
    )
    assert cal.scale_ == scale
    assert_allclose(cal.transform(x), make_calibrator().fit_transform(probabilities, y), atol=1e-6)


@parametrize_scales
@parametrize_tasks
def test_exports_diagnose_and_compare_support_scale(make_data, scale):
    p, y = make_data()
    x = SCALE_CONVERTERS[scale](p)
    cal = cb.AutoCalibration(scale=scale).fit(x, y)
    for actual in run_exports(cal, x):
        assert_allclose(actual, cal.transform(x), atol=1e-9)
    assert cb.diagnose(y, x, scale=scale).ece == pytest.approx(cb.diagnose(y, p).ece)
    winner = cb.compare(x, y, scale=scale, methods=["beta", "platt"]).winner
    assert winner.log_loss == pytest.approx(
        cb.compare(p, y, methods=["beta", "platt"]).winner.log_loss
    )
    with pytest.raises(RowError, match=f"scale is '{scale}'"):
        cal.transform(x + 50)


@parametrize_scales
def test_summarize_and_per_label_support_scale(scale):
    p, y = make_binary_data(5000)
    x = SCALE_CONVERTERS[scale](p)
    cal = cb.PlattScaling().fit(cb.summarize(pl.DataFrame({"x": x, "y": y}), "x", "y", scale=scale))
    assert_allclose(cal.transform(x), cb.PlattScaling().fit_transform(p, y), atol=1e-5)
    p, y = make_multilabel_data()
    actual = cb.PerLabel(cb.PlattScaling(scale=scale)).fit_transform(SCALE_CONVERTERS[scale](p), y)
    assert_allclose(actual, cb.PerLabel(cb.PlattScaling()).fit_transform(p, y))


def test_logprob_rows_may_sum_to_less_than_one():
    p, y = make_multiclass_data()
    log_probabilities = np.log(p * np.random.default_rng(0).uniform(0.3, 1, (400, 1)))
    assert cb.metrics.log_loss(y, log_probabilities, scale="logprob") == pytest.approx(
        cb.metrics.log_loss(y, p)
    )
    log_probabilities[5, 1] = np.nan
    with pytest.raises(RowError, match="row 5, column 1: the score is missing"):
        cb.AutoCalibration(scale="logprob").fit(log_probabilities, y)


P, Y = make_binary_data(3000)
Z, MULTICLASS_Y = np.log(make_multiclass_data()[0]) + 1, make_multiclass_data()[1]


@pytest.mark.parametrize(
    ("scores", "y", "scale", "batch"),
    [
        (Z, MULTICLASS_Y, "logit", softmax(Z, axis=1)),
        (Z, MULTICLASS_Y, "logit", 100 * softmax(Z, axis=1)),
        (Z - 1, MULTICLASS_Y, "logit", 0.8 * softmax(Z, axis=1)),
        (logit(P), Y, "logit", P),
        (logit(P), Y, "logit", np.column_stack([1 - P, P])),
        (np.column_stack([3 - logit(P), 3 + logit(P)]) / 2, Y, "logit", P[:, None]),
        (logit(P), Y, "logit", np.log(P)),
        (logit(P), Y, "logit", 100 * P),
        (100 * P, Y, "score", P),
        (500 + 220 * P, Y, "score", logit(P)),
        (np.ceil(5 * P) + 1, Y, "score", P),
    ],
)
def test_batch_on_different_scale_requires_explicit_scale(scores, y, scale, batch):
    cal = cb.PlattScaling().fit(scores, y)
    expected = cb.PlattScaling(scale=scale).fit(scores, y).transform(batch)
    for calibrator in (cal, cb.load(cal.to_bytes()), runtime.load(cal.to_bytes())):
        for method in (calibrator.transform, calibrator.predict_proba, calibrator.predict):
            with pytest.raises(
                ScaleMismatchError, match=f"fitted on the {scale} scale.*scale='{scale}'"
            ):
                method(batch)
            assert_array_equal(method(batch, scale=scale)[:10], method(batch[:10]))
        assert_array_equal(calibrator.transform(batch, scale=scale), expected)
    with pytest.raises(ScaleMismatchError, match="convert the scores"):
        cal.transform(batch, scale="probability")


@pytest.mark.parametrize("deviation", [1, 1.5, 2, 3])
def test_transform_accepts_slices_of_logits(deviation):
    rng = np.random.default_rng(0)
    z = rng.normal(0, deviation, 2000)
    cal = cb.PlattScaling().fit(z, rng.random(2000) < expit(z))
    for _ in range(20):
        z = rng.normal(0, deviation, 1000)
        p, chunks = expit(z), np.sort(z).reshape(-1, 100)
        for batch in [z[(p > 0.5) & (p < 0.7)], z[p < 0.5], z[z < np.quantile(z, 0.1)], *chunks]:
            assert len(cal.transform(batch)) == len(batch)


@pytest.mark.parametrize(
    ("scores", "value"),
    [((999 * expit(logit(P) - 7)).round(), 999), (60 + 5 * (8 * P).round(), 0)],
    ids=["skewed-points", "stated-confidence"],
)
def test_extreme_but_plausible_score_is_valid_in_runtime_and_exports(scores, value):
    cal, x = cb.AutoCalibration().fit(scores, Y), np.append(scores[:50], value)
    assert not scores.min() <= value <= scores.max()
    for actual in run_exports(cal, x):
        assert_allclose(actual, cal.transform(x), atol=1e-9)
    assert_allclose(cal.transform([value] * 100), cal.transform(x)[-1])


def test_transform_accepts_moderate_score_drift():
    z = logit(P)
    for fit_scores, batches in [
        (z, [z + 3, z - 6, z * 4, z / 5, z[z > 0], z[z < -1], np.sort(z)[-100:], z[:11]]),
        (100 * P, [30 * P, 100 * P**4, 70 + 30 * P, np.zeros(500)]),
        (500 + 220 * P, [300 + 550 * P, 700 + 100 * P]),
        (Z, [log_softmax(Z, axis=1), Z * 3, Z / 3]),
    ]:
        cal = cb.PlattScaling().fit(fit_scores, Y if fit_scores.ndim == 1 else MULTICLASS_Y)
        for batch in batches:
            assert len(cal.transform(batch)) == len(batch)


@pytest.mark.parametrize("code", [-999, 9999, -1, -99999])
def test_missing_value_code_is_invalid_in_runtime_and_exports(code):
    cal = cb.AutoCalibration().fit((720 - 220 * P).round(), Y)
    x = np.array([600, code, 480, 1000.0])
    for calibrator in (cal, runtime.load(cal.to_bytes())):
        with pytest.raises(RowError, match=f"row 1: {code} is a common missing.*scale='score'"):
            calibrator.transform(x)
        assert np.isfinite(calibrator.transform(x, scale="score")).all()
    for actual in run_exports(cal, x):
        assert np.isnan(actual).tolist() == [False, True, False, False]
    explicit_cal = cb.AutoCalibration(scale="score").fit((720 - 220 * P).round(), Y)
    assert np.isfinite(run_exports(explicit_cal, x)).all()


@pytest.mark.parametrize(
    "calibrator_class", [cb.IsotonicCalibration, cb.VennAbers, cb.AutoCalibration]
)
def test_fit_is_invariant_to_score_direction(calibrator_class):
    credit_scores = (600 - 40 * logit(P)).round()
    assert_allclose(
        calibrator_class().fit_transform(credit_scores, Y),
        calibrator_class().fit_transform(1200 - credit_scores, Y),
        atol=0.01,
    )


def test_log_loss_is_invariant_to_float32_column_order():
    p, y = np.float32([[1e-8, 1], [0.3, 0.7], [0.9, 0.1]]), np.array([0, 1, 0])
    expected = -np.log([1e-8, 0.7, 0.9]).mean()
    assert cb.metrics.log_loss(y, p) == pytest.approx(expected)
    assert cb.metrics.log_loss(1 - y, p[:, ::-1]) == pytest.approx(expected)
    assert not cb.diagnose(y, p).impossible
    assert cb.metrics.log_loss(y, [18.42068, 0.8473, -2.19722], scale="logit") == pytest.approx(
        expected, 1e-5
    )


def test_transform_frame_checks_scale_of_eager_and_lazy_frames():
    cal, frame = cb.PlattScaling().fit(pl.Series("z", logit(P)), Y), pl.DataFrame({"z": P})
    with pytest.raises(ScaleMismatchError, match="fitted on the logit scale"):
        cal.transform_frame(frame)
    with pytest.raises(ScaleMismatchError, match="fitted on the logit scale"):
        cal.transform_frame(frame.lazy()).collect()
    assert cal.transform_frame(frame, scale="logit").equals(
        cal.transform_frame(frame.lazy(), scale="logit").collect()
    )


@pytest.mark.parametrize("scale", ["auto", "logit"])
def test_summary_and_counts_save_distribution_for_batch_check(scale):
    z = logit(P).round(2)
    values, inverse, counts = np.unique(z, return_inverse=True, return_counts=True)
    summary = cb.summarize(pl.DataFrame({"z": z, "y": Y}), "z", "y", scale=scale)
    for cal in (
        cb.PlattScaling().fit(summary),
        cb.PlattScaling(scale=scale).fit(values, np.bincount(inverse, Y) / counts, counts=counts),
    ):
        with pytest.raises(ScaleMismatchError) if scale == "auto" else nullcontext():
            cal.transform(100 * P)


@pytest.mark.parametrize("scale", ["auto", "score"])
def test_version_2_schema_is_migrated(scale):
    scores = 60 + 40 * P
    cal = cb.PlattScaling(scale=scale).fit(scores, Y)
    document = json.loads(cal.to_bytes())
    document["version"] = 2
    document["intake"] = {
        "scale": "score",
        "keeps_masks": False,
        "missing_codes": [-999.0, 999.0, 0.0],
        "spread": {"low": 60.0, "high": 100.0, "unit_share": 0.001, "negative_share": 0.001},
    }
    migrated = cb.load(cb.load(json.dumps(document).encode()).to_bytes())
    x = np.append(scores, [0, 999])
    assert_array_equal(migrated.transform(x), cal.transform(x, scale="score"))
    for batch in ([-999], 0.6 + 0.4 * P):
        with pytest.raises(InvalidInputError) if scale == "auto" else nullcontext():
            migrated.transform(batch)
