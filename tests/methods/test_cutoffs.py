"""Tests of `inverse_transform`, `with_mean` and `InterceptShift`."""

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import expit, logit
from support import CALIBRATOR_CLASSES, make_binary_data, make_multiclass_data, parametrize_methods

import calibrant as cb
from calibrant.exceptions import InvalidParameterError, NotApplicableError

P, Y = make_binary_data(4000)
SCORES_BY_SCALE = {
    "probability": P,
    "percent": 100 * P,
    "logprob": np.log(P),
    "logit": logit(P),
    "score": np.round(600 - 40 * logit(P)),
}
MONOTONE_METHODS = ["auto", "platt", "isotonic", "venn-abers"]


def assert_cutoffs_are_exact(cal, targets, cutoffs, direction, **transform_options):
    assert (cal.transform(cutoffs, scale=cal.scale_, **transform_options) >= targets).all()
    adjacent_scores = np.nextafter(cutoffs, -direction * np.inf)
    assert (cal.transform(adjacent_scores, scale=cal.scale_, **transform_options) < targets).all()


@pytest.mark.parametrize("scale", SCORES_BY_SCALE)
@pytest.mark.parametrize("method", MONOTONE_METHODS)
def test_cutoff_separates_scores_at_target_probability(method, scale):
    scores, direction = SCORES_BY_SCALE[scale], -1 if scale == "score" else 1
    cal = CALIBRATOR_CLASSES[method](scale=scale).fit(scores, Y)
    p = cal.transform(scores)
    targets = np.append([0.2, 0.5, 0.8], np.sort(p)[[1000, 2000, 3000]])  # on plateaus
    cutoffs = cal.inverse_transform(targets)
    assert_cutoffs_are_exact(cal, targets, cutoffs, direction)
    for cutoff, target in zip(cutoffs, targets, strict=True):
        np.testing.assert_array_equal(direction * scores >= direction * cutoff, p >= target)


@parametrize_methods
def test_cutoff_is_exact_after_prior_shift(make_calibrator):
    cal = make_calibrator().fit(P, Y).with_prior(0.3)
    assert_cutoffs_are_exact(cal, 0.4, cal.inverse_transform([0.4]), 1)


def test_platt_cutoff_matches_closed_form():
    cal = cb.PlattScaling().fit(P, Y)
    assert cal.inverse_transform(0.05) == pytest.approx(expit((logit(0.05) - cal.B_) / cal.A_))
    assert isinstance(cal.inverse_transform(0.05), float)
    assert cal.inverse_transform([[0.1], [0.2]]).shape == (2, 1)


@pytest.mark.parametrize("out_of_bounds", ["clip", "nan"])
def test_inverse_transform_rejects_probability_outside_output_range(out_of_bounds):
    cal = cb.IsotonicCalibration(out_of_bounds).fit([0.2] * 4 + [0.8] * 4, [0, 0, 0, 1, 0, 1, 1, 1])
    assert cal.inverse_transform([0.5, 0.75]) == pytest.approx([0.5, 0.8])
    for target in (0.1, 0.9):
        with pytest.raises(InvalidParameterError, match=r"output range, from 0\.25 to 0\.75"):
            cal.inverse_transform(target)


def test_cutoff_of_minimum_probability_is_lower_bound_of_scale():
    y = [0, 0, 0, 1, 0, 1, 1, 1]
    assert cb.IsotonicCalibration().fit([0.2] * 4 + [0.8] * 4, y).inverse_transform(0.25) == 0
    assert cb.IsotonicCalibration().fit([-2] * 4 + [2] * 4, y).inverse_transform(0.25) == -np.inf


@pytest.mark.parametrize("make_calibrator", [cb.HistogramBinning, cb.BayesianBinning])
def test_inverse_transform_rejects_non_unique_cutoff(make_calibrator):
    scores = np.linspace(0, 1, 3000, endpoint=False)
    rates = np.select([scores < 0.3, scores < 0.5, scores < 0.7], [0.1, 0.6, 0.3], 0.9)
    cal = make_calibrator().fit(scores, rates)
    with pytest.raises(InvalidParameterError, match="more than once"):
        cal.inverse_transform(0.45)
    assert cal.inverse_transform(0.75) == pytest.approx(0.7, abs=0.02)


def test_inverse_transform_returns_cutoff_per_segment():
    groups = np.array(["a", "b", "c"])[np.arange(4000) % 3]
    y = np.random.default_rng(0).random(4000) < expit(logit(P) + (groups == "b"))
    cal = cb.PerGroup().fit(P, y, groups=groups)
    cutoffs = cal.inverse_transform([0.5] * 3, groups=["a", "b", None])
    assert cutoffs[1] < cutoffs[2] < cutoffs[0]
    assert_cutoffs_are_exact(cal, 0.5, cutoffs, 1, groups=["a", "b", None])


@pytest.mark.parametrize(
    ("p", "message"),
    [(5, "not a probability"), (np.nan, "nan"), ([[0.4, 0.6]], "must have one column")],
)
def test_inverse_transform_rejects_invalid_probability(p, message):
    with pytest.raises(InvalidParameterError, match=message):
        cb.PlattScaling().fit(P, Y).inverse_transform(p)


def test_inverse_transform_and_with_mean_reject_multiclass():
    scores, y = make_multiclass_data()
    cal = cb.TemperatureScaling().fit(scores, y)
    for operation in (lambda: cal.inverse_transform(0.5), lambda: cal.with_mean(0.5, scores)):
        with pytest.raises(InvalidParameterError, match="requires two classes"):
            operation()


@parametrize_methods
@pytest.mark.parametrize("mean", [0.03, 0.141, 0.9])
def test_with_mean_matches_target_after_save_and_load(make_calibrator, mean):
    cal, new_scores = make_calibrator().fit(P, Y), make_binary_data(500, seed=1)[0] ** 2
    original_probabilities = cal.transform(new_scores)
    shifted_calibrator = cb.load(cal.with_mean(mean, new_scores).to_bytes())
    assert shifted_calibrator.transform(new_scores).mean() == pytest.approx(mean, rel=1e-9)
    np.testing.assert_array_equal(cal.transform(new_scores), original_probabilities)
    assert shifted_calibrator.prior_[1] == mean


def test_with_mean_uses_weights_counts_and_segments():
    rng = np.random.default_rng(0)
    sample_weight, counts, groups = (
        rng.lognormal(size=4000),
        rng.integers(0, 4, 4000),
        np.arange(4000) % 3,
    )
    cal = cb.PerGroup().fit(P, Y, groups=groups)
    p = cal.with_mean(0.02, P, sample_weight, counts=counts, groups=groups).transform(P, groups)
    assert np.average(p, weights=sample_weight * counts) == pytest.approx(0.02, rel=1e-9)


def test_with_mean_is_bounded_by_probabilities_of_zero_and_one():
    scores = [0.1, 0.5, 0.5, 0.9]
    cal = cb.IsotonicCalibration().fit(scores, [0, 0, 1, 1])
    assert cal.with_mean(0.3, scores).transform(scores) == pytest.approx([0, 0.1, 0.1, 1])
    with pytest.raises(
        InvalidParameterError, match=r"25\.0% of the rows have a probability of exactly 1"
    ):
        cal.with_mean(0.2, scores)


@pytest.mark.parametrize("mean", [0, 3, np.nan, "0.03", [0.03]])
def test_with_mean_rejects_invalid_mean(mean):
    with pytest.raises(InvalidParameterError, match="strictly between 0 and 1"):
        cb.PlattScaling().fit(P, Y).with_mean(mean, P)


def test_intercept_shift_matches_event_rate():
    cal = cb.InterceptShift().fit(P, Y)
    shift = brentq(lambda b: expit(logit(P) + b).mean() - Y.mean(), -5, 5)
    assert cal.intercept_ == pytest.approx(shift, abs=1e-9)
    np.testing.assert_allclose(cal.transform(P), expit(logit(P) + shift), rtol=1e-8)
    with pytest.raises(NotApplicableError, match="scale='score'"):
        cb.InterceptShift().fit(SCORES_BY_SCALE["score"], Y)


def test_intercept_shift_matches_class_frequencies():
    rng = np.random.default_rng(0)
    z = rng.normal(0, 1, (20_000, 3))
    y = (z + np.array([1, 0, -1]) + rng.gumbel(size=z.shape)).argmax(axis=1)
    p = cb.InterceptShift().fit(z, y).transform(z)
    np.testing.assert_allclose(p.mean(axis=0), np.bincount(y) / len(y), atol=0.02)
