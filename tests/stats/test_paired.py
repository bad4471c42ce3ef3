"""Tests of the interval, the p-value and the conclusion for a paired difference in loss."""

from dataclasses import replace

import numpy as np
import pytest

from calibrant.stats.intervals import Estimate
from calibrant.stats.means import estimate_mean
from calibrant.stats.paired import (
    classify_loss_difference,
    compute_difference_p_value,
    estimate_mean_difference,
)
from calibrant.stats.strata import StratifiedSample
from calibrant.validation.validators import validate_evaluation_input

ROW_COUNT = 400


def make_sample(design="plain"):
    weight = np.random.default_rng(0).uniform(0.5, 2, ROW_COUNT) if design == "weights" else None
    indices = np.arange(ROW_COUNT)
    sample = validate_evaluation_input(indices % 2, [0.5] * ROW_COUNT, weight, None, None, None)
    context = {"groups": {"groups": indices // 8}, "times": {"times": indices // 2}}
    return replace(sample, **context.get(design, {}))


parametrize_designs = pytest.mark.parametrize("design", ["plain", "weights", "groups", "times"])


@parametrize_designs
def test_interval_without_outliers_equals_t_interval(design):
    differences, sample = np.random.default_rng(1).normal(size=ROW_COUNT), make_sample(design)
    assert estimate_mean_difference(differences, sample) == pytest.approx(
        estimate_mean(differences, StratifiedSample(sample))
    )


@parametrize_designs
def test_lower_bound_does_not_decrease_with_an_outlier(design):
    differences, sample = np.random.default_rng(1).normal(0.07, 0.2, ROW_COUNT), make_sample(design)
    lower_bounds = []
    for outlier in (differences[0], 0.5, 2, 10, 36, 1000):
        differences[0] = outlier
        lower_bounds.append(estimate_mean_difference(differences, sample).low)
        assert compute_difference_p_value(differences, sample) < 0.001
    assert estimate_mean(differences, StratifiedSample(sample)).low < 0 < lower_bounds[0]
    assert np.diff(lower_bounds).min() > -1e-4
    assert estimate_mean_difference(-differences, sample).high == pytest.approx(-lower_bounds[-1])


def test_false_positive_rate_with_outliers_on_both_sides():
    rng, sample, rejection_count = np.random.default_rng(0), make_sample(), 0
    for _ in range(400):
        outliers = rng.choice([-36, 0, 36], ROW_COUNT, p=[0.0025, 0.995, 0.0025])
        differences = rng.normal(0, 0.3, ROW_COUNT) + outliers
        is_rejected = estimate_mean_difference(differences, sample).excludes(0)
        assert is_rejected == (compute_difference_p_value(differences, sample) < 0.05)
        rejection_count += is_rejected
    assert rejection_count / 400 <= 0.07  # 5%, plus two standard errors


@pytest.mark.parametrize(
    ("difference", "row_count", "expected"),
    [
        ((0.02, 0.01, 0.03), 100, "worse"),
        ((-0.02, -0.03, -0.01), 100, "better"),
        ((0.0, -0.004, 0.004), 100, "tied"),
        ((1e-7, 1e-8, 2e-7), 100, "tied"),
        ((0.0, -0.02, 0.02), 100, "unclear"),
        ((0.02, 0.02, 0.02), 3, "unclear"),
    ],
)
def test_conclusion_follows_interval_and_margin(difference, row_count, expected):
    assert classify_loss_difference(Estimate(*difference), 0.5, row_count) == expected
