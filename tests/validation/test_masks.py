"""Tests of masked classes: their detection, the fits that omit them, and every way to apply one."""

import json
import runpy
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from export_data import parametrize_map_kinds, run_exports
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize, minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from support import parametrize_methods

import calibrant as cb
import calibrant.torch as ct
from calibrant import runtime
from calibrant.exceptions import InputWarning

REFERENCE_PATH = Path(__file__).parents[2] / "examples" / "apply_saved.py"
SENTINELS = [-100, -9999, -1e4, -1e9, np.finfo(np.float32).min, np.finfo(float).min]
PADDINGS = [
    *((scale, value) for scale in ("logit", "logprob") for value in (-np.inf, -100, -9999)),
    ("probability", 0),
    ("percent", 0),
]
parametrize_paddings = pytest.mark.parametrize(("scale", "padding"), PADDINGS)


def make_masked_data(row_count=400, class_count=5, *, is_trailing=True):
    """Return overconfident log probabilities with −inf for masked classes, labels and the mask."""
    rng = np.random.default_rng(0)
    z = rng.normal(0, 1.2, (row_count, class_count))
    option_counts = rng.integers(min(2, class_count - 1), class_count + 1, (row_count, 1))
    mask = np.arange(class_count) >= option_counts
    mask = mask if is_trailing else rng.permuted(mask, axis=1)
    z[mask] = -np.inf
    return log_softmax(3 * z, axis=1), (z + rng.gumbel(size=z.shape)).argmax(axis=1), mask


def convert_to_padded(z, scale, padding):
    x = {"probability": np.exp(z), "percent": 100 * np.exp(z)}.get(scale, z)
    return np.where(z == -np.inf, padding, x)


def compute_log_loss(logits, y):
    return -log_softmax(logits, axis=1)[np.arange(len(y)), y].mean()


def fit_reference_temperature(z, y):
    options = {"xatol": 1e-8}
    return minimize_scalar(lambda t: compute_log_loss(z / t, y), bounds=(1, 20), options=options).x


@pytest.mark.parametrize("is_trailing", [True, False])
@pytest.mark.parametrize(
    ("scale", "padding"), [*PADDINGS, *(("auto", sentinel) for sentinel in SENTINELS)]
)
def test_temperature_maximizes_likelihood_of_unmasked_classes(scale, padding, is_trailing):
    z, y, _ = make_masked_data(1000, is_trailing=is_trailing)
    x, expected = convert_to_padded(z, scale, padding), fit_reference_temperature(z, y)
    cal = cb.TemperatureScaling(scale=scale).fit(x, y)
    assert cal.temperature_ == pytest.approx(expected, rel=1e-5)
    assert_allclose(cal.transform(x), softmax(z / expected, axis=1), rtol=1e-4)


def test_temperature_of_padded_truthfulqa(shared):
    rows = json.loads((shared / "files" / "truthfulqa_llama3_8b.json").read_text())
    z = np.full((len(rows), max(len(row["p"]) for row in rows)), -np.inf)
    for logits, row in zip(z, rows, strict=True):
        logits[: len(row["p"])] = np.log(row["p"])
    for scale, padding in PADDINGS:
        cal = cb.TemperatureScaling(scale=scale, classes=range(z.shape[1]))
        cal.fit(convert_to_padded(z, scale, padding), [row["y"] for row in rows])
        assert cal.temperature_ == pytest.approx(5.556, abs=1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_scaler_masks_lowest_value_of_dtype(dtype):
    z, y, mask = make_masked_data()
    logits = torch.tensor(z).to(dtype)
    padded_logits = logits.clamp(min=torch.finfo(dtype).min)
    scaler = ct.TemperatureScaler().fit(padded_logits, torch.tensor(y))
    expected = fit_reference_temperature(logits.double().numpy(), y)
    assert scaler.calibrator_.temperature_ == pytest.approx(expected, rel=1e-4)
    assert not scaler(padded_logits).float().softmax(1)[mask].any()


def test_vector_scaling_maximizes_likelihood_of_unmasked_classes():
    z, y, mask = make_masked_data(1000)

    def compute_logits(theta):
        return np.where(mask, -np.inf, np.where(mask, 0, z) * theta[:5] + theta[5:])

    theta = minimize(lambda theta: compute_log_loss(compute_logits(theta), y), np.zeros(10)).x
    p = cb.VectorScaling(penalty=0, scale="logit").fit_transform(z, y)
    assert_allclose(p, softmax(compute_logits(theta), axis=1), atol=1e-3)


def test_one_vs_rest_curve_is_fitted_to_unmasked_rows():
    z, y, mask = make_masked_data()
    rows = ~mask[:, 4]
    expected = cb.PlattScaling().fit(np.exp(z[rows, 4]), y[rows] == 4)
    class_map = cb.PlattScaling().fit(np.exp(z), y).map_.base_map
    assert class_map.slope[4] == pytest.approx(expected.map_.slope)


@pytest.mark.parametrize("class_count", [2, 5])
@parametrize_methods
def test_fit_is_independent_of_padding(make_calibrator, class_count):
    z, y, mask = make_masked_data(class_count=class_count)
    expected = {}
    for scale, padding in PADDINGS[: 6 if class_count == 2 else None]:
        x = convert_to_padded(z, scale, padding)
        p = make_calibrator(scale=scale).fit(x, y).transform(x)
        assert not p[mask].any()
        assert_allclose(p.sum(axis=1), 1)
        assert_allclose(p, expected.setdefault(scale == "logit", p), atol=1e-6)


@pytest.mark.parametrize("scale", ["logit", "logprob"])
@pytest.mark.parametrize("class_count", [2, 5])
@parametrize_methods
def test_masks_apply_after_fit_without_masks(make_calibrator, class_count, scale):
    z, y, mask = make_masked_data(class_count=class_count)
    rows = ~mask.any(axis=1)
    cal = make_calibrator(scale=scale).fit(z[rows], y[rows])
    assert not cal.transform(z)[mask].any()
    for sentinel in SENTINELS[1:]:
        assert_array_equal(cal.transform(np.maximum(z, sentinel)), cal.transform(z))


@pytest.mark.parametrize("class_count", [2, 5])
@pytest.mark.parametrize(("scale", "padding"), [("logit", -1e9), ("logprob", -np.inf)])
@parametrize_methods
def test_masked_label_is_excluded_and_reported(make_calibrator, scale, padding, class_count):
    z, y, mask = make_masked_data(class_count=class_count)
    x, row = convert_to_padded(z, scale, padding), mask[:, -1].argmax()
    expected = make_calibrator(scale=scale).fit(np.delete(x, row, axis=0), np.delete(y, row))
    y[row] = class_count - 1
    with pytest.warns(InputWarning, match=r"true class is masked in 1 row"):
        cal = cb.load(make_calibrator(scale=scale).fit(x, y).to_bytes())
    assert (cal.n_masked_labels_, expected.n_masked_labels_) == (1, 0)
    assert_allclose(cal.transform(x), expected.transform(x), atol=1e-9)


def test_soft_labels_are_conditioned_on_unmasked_classes():
    z, _, mask = make_masked_data()
    soft_labels = 0.999 * softmax(z / 3, axis=1) + 0.001 * mask / mask.sum(axis=1).clip(1)[:, None]
    cal = cb.TemperatureScaling().fit(z, soft_labels / soft_labels.sum(axis=1, keepdims=True))
    assert cal.temperature_ == pytest.approx(3, rel=1e-4)


@pytest.mark.parametrize("method", [cb.TemperatureScaling, cb.AutoCalibration])
def test_padding_that_is_often_true_is_a_low_score(method):
    z, y, mask = make_masked_data()
    y[np.flatnonzero(mask[:, -1])[:40]] = 4
    expected = method(scale="logit").fit_transform(z, y)
    assert expected[mask].min() > 1e-4
    assert_allclose(method(scale="logit").fit_transform(np.maximum(z, -1e9), y), expected)


@pytest.mark.parametrize("min_samples_leaf", [1, 5])
@pytest.mark.parametrize("tree_count", [10, 50])
def test_forest_zero_is_not_a_mask(tree_count, min_samples_leaf):
    X, y = make_classification(1500, n_informative=8, n_classes=4, class_sep=3, random_state=0)
    forest = RandomForestClassifier(tree_count, min_samples_leaf=min_samples_leaf, random_state=0)
    p, y = forest.fit(X[:700], y[:700]).predict_proba(X[700:]), y[700:]
    is_true_class_zero = p[np.arange(len(y)), y] == 0
    assert (p == 0).any()
    for rows in (slice(None), ~is_true_class_zero):
        assert cb.TemperatureScaling().fit(p[rows], y[rows]).transform(p).min() > 0
    y[(p[:, 0] == 0).argmax()] = 0
    with np.errstate(divide="ignore"):
        log_p = np.log(p)
    assert cb.AutoCalibration(scale="logprob").fit(log_p, y).n_masked_labels_ == 0


def test_underflow_is_not_a_mask():
    z, y, _ = make_masked_data(class_count=5)
    rows = np.isfinite(z).all(axis=1)
    p = softmax(20 * z[rows], axis=1).astype(np.float32)
    assert (p == 0).any()
    assert cb.AutoCalibration().fit_transform(p, y[rows]).min() > 0


@pytest.mark.parametrize(("center", "std"), [(-100, 10), (-2e4, 50), (0, 1e6)])
def test_low_logits_are_not_sentinels(center, std):
    z = np.random.default_rng(0).normal(center, std, (500, 4)).round()
    y = (z / std + np.random.default_rng(1).gumbel(size=z.shape)).argmax(axis=1)
    assert cb.TemperatureScaling(scale="logit").fit_transform(z, y).min() > 0


def test_mixed_sentinels_are_masks_despite_fully_padded_row():
    z, y, mask = make_masked_data()
    x = np.where(mask, np.resize([-np.inf, -1e9, -9999], (len(z), 1)), z)
    x[0], mask[0] = -1e9, False
    assert_array_equal(cb.TemperatureScaling().fit_transform(x, y) == 0, mask)


@pytest.mark.parametrize("class_count", [2, 5])
@pytest.mark.parametrize(
    "make_fit",
    [
        lambda x, y, by: (cb.AutoCalibration().fit(x, y).with_prior(np.bincount(y) / len(y)), {}),
        lambda x, y, by: (cb.PerGroup(cb.AutoCalibration()).fit(x, y, groups=by), {"groups": by}),
        lambda x, y, by: (cb.OnlineCalibration().fit(x, y, time=np.sort(by)), {}),
        lambda x, y, by: (cb.IsotonicCalibration(out_of_bounds="nan").fit(x, y), {}),
    ],
    ids=["prior", "segments", "online", "bounded"],
)
def test_wrappers_are_independent_of_padding(make_fit, class_count):
    z, y, mask = make_masked_data(class_count=class_count)
    outputs = []
    for x in (z + 1, np.maximum(z + 1, -9999)):
        cal, options = make_fit(x, y, np.arange(len(y)) % 4)
        outputs.append(cal.transform(x, **options))
    assert not outputs[0][mask].any()
    assert np.isfinite(outputs).all()
    assert_allclose(*outputs)


def test_online_update_keeps_masks_and_counts_masked_labels():
    z, y, mask = make_masked_data(600)
    cal = cb.OnlineCalibration(scale="logprob").fit(z[:200], y[:200])
    for start in (200, 400):
        y[start + mask[start:, -1].argmax()] = 4
        with pytest.warns(InputWarning, match="masked in 1 row"):
            cal = cb.load(cal.to_bytes()).partial_fit(z[start:][:200], y[start:][:200])
    assert cal.n_masked_labels_ == 2
    assert not cal.transform(z)[mask].any()


def test_multicalibration_ignores_rows_with_one_class():
    z, y, mask = make_masked_data(class_count=2)
    features = pl.DataFrame({"index": np.arange(len(y)) % 3})
    cal = cb.Multicalibration(scale="logit").fit(z, y, features=features)
    p = cal.transform(z, features=features)
    assert not p[mask].any()
    assert_allclose(p, cb.AutoCalibration(scale="logit").fit_transform(z, y), atol=0.02)


def test_interval_of_masked_class_is_zero():
    z, y, mask = make_masked_data()
    intervals = cb.VennAbers(scale="logit").fit(z, y).predict_interval(z)
    assert not intervals[mask].any()
    assert intervals[~mask][:, 1].all()


@parametrize_paddings
def test_evaluation_is_independent_of_padding(scale, padding):
    z, y, _ = make_masked_data()
    x = convert_to_padded(z, scale, padding)
    assert cb.metrics.log_loss(y, x, scale=scale) == pytest.approx(compute_log_loss(z, y))
    actual, expected = (
        cb.compare(scores, y, methods=["temperature"], scale=name).to_dict()["results"]
        for scores, name in ((x, scale), (z, "logit"))
    )
    assert [row["log_loss"] for row in actual] == pytest.approx(
        [row["log_loss"] for row in expected]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scale", "padding", "class_count"),
    [("logit", -100, 5), ("logprob", -9999, 5), ("percent", 0, 5), ("logprob", -9999, 2)],
)
@parametrize_map_kinds
def test_every_backend_matches_transform(make_calibrator, scale, padding, class_count):
    z, y, mask = make_masked_data(class_count=class_count)
    x = convert_to_padded(z, scale, padding)
    cal = make_calibrator(scale=scale).fit(x[200:], y[200:])
    x, z, mask = x[:200], z[:200], mask[:200]  # a fitted score can be on the edge of a step
    apply_reference, saved = runpy.run_path(str(REFERENCE_PATH))["apply"], cal.to_bytes()
    reference = np.array([apply_reference(json.loads(saved), row) for row in x[:20].tolist()])
    for actual in (*run_exports(cal, x), runtime.load(saved).transform(x), reference):
        assert_allclose(actual, cal.transform(x)[: len(actual)], atol=1e-9)
        assert not actual[mask[: len(actual)]].any()
    logits = torch.tensor(z if scale == "percent" else x)
    for requires_grad in (False, True):
        assert not ct.Scaler(cal)(logits.requires_grad_(requires_grad)).softmax(1)[mask].any()


@pytest.mark.parametrize("is_enabled", [False, True])
def test_version_2_file_masks_only_negative_infinity(is_enabled):
    z, y, _ = make_masked_data()
    document = json.loads(cb.AutoCalibration(scale="logprob").fit(z, y).to_bytes())
    document["version"] = 2
    document["intake"] = {
        "scale": "logprob",
        "keeps_masks": is_enabled,
        "missing_codes": [],
        "spread": None,
    }
    cal = cb.load(json.dumps(document).encode())
    x = np.full((2, cal.n_features_in_), -1.0)
    x[:, 0] = -np.inf, -9999
    p = cal.transform(x)
    assert (p[0, 0] == 0) == is_enabled
    assert p[1, 0] > 0


@parametrize_map_kinds
def test_row_of_zeros_is_uniform_in_every_backend(make_calibrator):
    z, y, _ = make_masked_data()
    cal = make_calibrator(scale="probability").fit(np.exp(z), y)
    x, saved = np.zeros((1, 5)), json.loads(cal.to_bytes())
    reference = runpy.run_path(str(REFERENCE_PATH))["apply"](saved, x[0].tolist())
    scaler_output = ct.Scaler(cal, scale="probability")(torch.tensor(x)).exp()
    for actual in (cal.transform(x), *run_exports(cal, x), reference, scaler_output):
        assert_allclose(actual, 0.2)
