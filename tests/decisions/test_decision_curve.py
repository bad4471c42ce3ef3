"""Tests of `decision_curve`: net benefit against its definition and dcurves, and coverage."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from scipy.stats import norm
from support import make_binary_data

import calibrant as cb
from calibrant.exceptions import InvalidInputError, InvalidParameterError


def compute_row_net_benefit(y, p, thresholds):
    t = np.array(thresholds)[:, None]
    return (p >= t.astype(p.dtype)) * (y - (1 - y) * t / (1 - t))


@pytest.mark.parametrize("dtype", [np.float32, float])
@pytest.mark.parametrize("n", [400, 100_000])
def test_net_benefit_matches_definition_with_ties_and_unsorted_thresholds(dtype, n):
    p, y = make_binary_data(n)
    p, thresholds = p.round(2).astype(dtype), [0.3, 0.07, 0.99, 0.07, 0.5]
    weight = np.random.default_rng(0).lognormal(size=n)
    for sample_weight in (None, weight):
        result = cb.decision_curve(y, p, thresholds, sample_weight=sample_weight)
        for actual, q in ((result.net_benefit, p), (result.treat_all, np.ones(n))):
            np.testing.assert_allclose(
                actual,
                np.average(compute_row_net_benefit(y, q, thresholds), 1, sample_weight),
                atol=1e-12,
            )
        np.testing.assert_allclose(result.gain.value, result.net_benefit - result.treat_all.clip(0))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, float])
@pytest.mark.parametrize("groups", [None, [1, 2, 3, 3]])
def test_only_zero_threshold_treats_zero_probabilities(dtype, groups):
    models = {"a": np.array([0, 0, 0.5, 1], dtype), "b": np.array([0.2, 0.2, 0.5, 0])}
    result = cb.decision_curve([0, 1, 0, 1], models, [0, 1e-60], groups=groups)
    assert result["a"].treated.tolist() == [1, 0.5]
    assert result["a"].net_benefit[0] == result["a"].treat_all[0] == 0.5
    assert result["a"].low[0] < 0.5 < result["a"].high[0]
    for band in (result["a"].gain, result.differences["b"]):
        assert [values[0] for values in band] == [0, 0, 0]


def test_percentage_reaches_equal_threshold():
    y, p = np.arange(1000) % 2, np.arange(1000) / 1000
    expected = cb.decision_curve(y, p, p).treated
    percentages = np.arange(1000) / 10
    single_result = cb.decision_curve(y, percentages, p, scale="percent")
    named_result = cb.decision_curve(y, {"a": percentages}, p, scale="percent")["a"]
    np.testing.assert_array_equal([single_result.treated, named_result.treated], [expected] * 2)


@pytest.mark.slow
def test_net_benefit_matches_dcurves():
    import dcurves

    p, y = make_binary_data(2000)
    # At a threshold of 0, dcurves leaves p = 0 untreated.
    p, thresholds = p.round(2), np.arange(1, 100) / 100
    expected = dcurves.dca(pd.DataFrame({"y": y, "p": p}), "y", ["p"], thresholds)
    result = cb.decision_curve(y, p, thresholds)
    for name, actual in (("p", result.net_benefit), ("all", result.treat_all)):
        np.testing.assert_allclose(actual, expected[expected.model == name].net_benefit, atol=1e-12)


@pytest.mark.parametrize("groups", [None, np.arange(50_000)])
def test_large_sample_intervals_match_wald_intervals(groups):
    p_old, y = make_binary_data(50_000)
    p_new = expit(logit(p_old) + np.random.default_rng(1).normal(size=50_000)).round(1).astype("f4")
    thresholds = [0.7, 0.1, 0.3]
    result = cb.decision_curve(y, {"old": p_old, "new": p_new}, thresholds, groups=groups)
    row_benefits = compute_row_net_benefit(y, p_new, thresholds)
    row_differences = row_benefits - compute_row_net_benefit(y, p_old, thresholds)
    for band, values in (
        ((result["new"].net_benefit, result["new"].low, result["new"].high), row_benefits),
        (result.differences["new"], row_differences),
    ):
        mean, half_width = values.mean(axis=1), 1.96 * values.std(axis=1) / 50_000**0.5
        np.testing.assert_allclose(band[0], mean)
        np.testing.assert_allclose([mean - band[1], band[2] - mean], [half_width] * 2, rtol=0.01)


def test_event_rates_with_counts_and_summary_match_expanded_rows():
    frame = pd.DataFrame(
        {"p": np.repeat([0.1, 0.6], 50), "y": np.repeat([0, 1, 0, 1], [40, 10, 20, 30])}
    )
    expected = cb.decision_curve(frame.y, frame.p)
    for result in (
        cb.decision_curve([0.2, 0.6], [10, 60], counts=[50, 50], scale="percent"),
        cb.decision_curve(cb.summarize(frame, "p", "y")),
    ):
        np.testing.assert_allclose(
            [result.low, *result.gain], [expected.low, *expected.gain], atol=1e-12
        )


@pytest.mark.slow
@pytest.mark.parametrize("group_size", [1, 3, 20])
def test_intervals_have_nominal_coverage(group_size):
    rng, thresholds, groups = (
        np.random.default_rng(0),
        [0.02, 0.1, 0.3, 0.6],
        np.arange(600) // group_size,
    )
    population = expit(-2 + norm.ppf((np.arange(20_000) + 0.5) / 20_000))
    true_net_benefit, is_covered = (
        compute_row_net_benefit(population, population, thresholds).mean(axis=1),
        [],
    )
    for _ in range(1000):
        p = expit(rng.normal(-2, 1, 600))
        latent = (rng.normal(size=600)[groups] + rng.normal(size=600)) / 2**0.5
        result = cb.decision_curve(
            latent < norm.ppf(p), p, thresholds, groups=groups if group_size > 1 else None
        )
        is_covered.append((result.low <= true_net_benefit) & (true_net_benefit <= result.high))
    assert np.mean(is_covered, axis=0).min() >= 0.93


def test_default_threshold_range_depends_on_event_rate():
    for events, expected_bounds in ((2, [0.0005, 0.025]), (70, [0.01, 0.5]), (400, [0.01, 0.99])):
        result = cb.decision_curve([0, 1], [0.1, 0.2], counts=[1000 - events, events])
        assert result.thresholds[[0, -1]].tolist() == expected_bounds


def test_verdict_lists_thresholds_with_significant_gain_or_loss():
    result = cb.decision_curve([0.02, 0.3], [0.02, 0.6], [0.01, 0.1, 0.2, 0.5], counts=[5000, 5000])
    assert "none at thresholds of 10% to 20%" in result.verdict
    assert "worse than one of them at a threshold of 50%" in result.verdict
    assert json.loads(json.dumps(result.to_dict()))["thresholds"] == [0.01, 0.1, 0.2, 0.5]


@pytest.mark.parametrize(
    ("thresholds", "error_class"),
    [
        ([5, 10], InvalidParameterError),
        (1, InvalidParameterError),
        ([], InvalidParameterError),
        ([np.nan], InvalidParameterError),
        ([-0.1], InvalidParameterError),
        ("auto", InvalidParameterError),
    ],
)
def test_decision_curve_rejects_invalid_thresholds(thresholds, error_class):
    with pytest.raises(error_class, match=r"^thresholds"):
        cb.decision_curve([0, 1], [0.2, 0.7], thresholds)


def test_validation_error_includes_model_name():
    with pytest.raises(InvalidInputError, match="model 'new'"):
        cb.decision_curve([0, 1], {"old": [0.2, 0.7], "new": [0.2, 7]})
