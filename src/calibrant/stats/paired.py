"""Inference on the paired difference between the losses of two forecasts.

A t interval is not monotone in the data: one very large difference widens it by more than it moves
it, so a worse forecast can turn a significant result into an inconclusive one. The bounds here are
the monotone envelope of those of `estimate_mean`.
"""

from collections.abc import Callable
from typing import Literal

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import stdtr

from calibrant.stats.intervals import Estimate, compute_wald_interval
from calibrant.stats.means import estimate_mean_and_variance
from calibrant.stats.sandwich import Variance
from calibrant.stats.strata import StratifiedSample
from calibrant.validation.sample import Sample

type Conclusion = Literal["better", "worse", "tied", "unclear"]

MIN_RELATIVE_DIFFERENCE = 0.001
"""A smaller relative difference in log loss is negligible, even if it is significant."""
TIE_MARGIN = 0.01
"""A tie needs an interval within this proportion of the log loss."""
_MIN_CONCLUSIVE_ROWS = 10  # fewer differences can be nearly equal by chance, with a narrow interval


def estimate_mean_difference(
    differences: np.ndarray, sample: Sample, repeat_counts: np.ndarray | float = 1.0
) -> Estimate:
    """Estimate the mean of `differences`, with a 95% interval that stays informative with outliers.

    Capping the differences can only lower their expectation, so a lower bound for the capped mean
    is one for the mean. The lower bound is the highest over all caps, and the upper bound is its
    mirror image. They are those of `estimate_mean` unless one observation contributes over about a
    quarter of the variance. `differences` is shaped as for `estimate_outcome_mean`.
    """
    data = StratifiedSample(sample)

    def compute_lower_bound(mean: float, variance: Variance) -> float:
        return compute_wald_interval(mean, variance.inflate().item()).low

    low, negative_high = (
        _maximize_over_caps(compute_lower_bound, values, data, repeat_counts)
        for values in (differences, -differences)
    )
    return Estimate(_compute_mean(differences, sample), low, 0.0 - negative_high)


def compute_difference_p_value(differences: np.ndarray, sample: Sample) -> float:
    """Compute the two-sided p-value that corresponds to `estimate_mean_difference`."""

    def compute_surprisal(mean: float, variance: Variance) -> float:
        t = mean / max(variance.value.item(), 1e-200) ** 0.5
        return -float(np.log(max(stdtr(variance.degrees_of_freedom.item(), -t), 1e-300)))

    values = np.sign(_compute_mean(differences, sample)) * differences
    surprisal = _maximize_over_caps(compute_surprisal, values, StratifiedSample(sample), 1.0)
    return min(2 * float(np.exp(-surprisal)), 1.0)


def _maximize_over_caps(
    objective: Callable[[float, Variance], float],
    values: np.ndarray,
    data: StratifiedSample,
    repeat_counts: np.ndarray | float,
) -> float:
    """Maximize `objective` of the mean of `values` over a cap on each observation's weighted value.

    The sums of groups are not capped, since with few groups that would overfit the variance.
    """
    importance = data.weight / data.sample.weights.to_count_array()
    largest_value = (values * importance).max()

    def compute_cost(log_cap_ratio: float) -> float:
        capped_values = np.minimum(values, largest_value * np.exp(log_cap_ratio) / importance)
        return -objective(*_estimate_mean_and_variance(capped_values, data, repeat_counts))

    uncapped = objective(*_estimate_mean_and_variance(values, data, repeat_counts))
    if largest_value <= 0 or -compute_cost(-0.001) <= uncapped:
        return uncapped
    optimum = minimize_scalar(compute_cost, bounds=(-20, 0), options={"xatol": 1e-3})
    return max(uncapped, -float(optimum.fun))


def _compute_mean(values: np.ndarray, sample: Sample) -> float:
    return float(np.average(_average_outcomes(values, sample), weights=sample.weights.values))


def estimate_outcome_mean(values: np.ndarray, sample: Sample) -> Estimate:
    """Estimate the mean of `values` of shape (n_rows,) or (n_classes, n_rows).

    In the second shape, each row has a value for each outcome, and its labels average them. A row
    with a count above 1 also contributes the variance among its observations.
    """
    mean, variance = _estimate_mean_and_variance(values, StratifiedSample(sample), 1.0)
    return compute_wald_interval(mean, variance.inflate().item())


def _estimate_mean_and_variance(
    values: np.ndarray, data: StratifiedSample, repeat_counts: np.ndarray | float
) -> tuple[float, Variance]:
    row_means, counts = _average_outcomes(values, data.sample), data.sample.weights.counts
    if values.ndim == 1 or counts is None:
        return estimate_mean_and_variance(row_means, data, repeat_counts)
    row_variances = _average_outcomes((values - row_means) ** 2, data.sample)
    return estimate_mean_and_variance(row_means, data, repeat_counts, row_variances * (counts > 1))


def get_outcome_proportions(sample: Sample) -> np.ndarray:
    """Return binary or soft labels as an array of shape (n_classes, n_rows)."""
    return np.array([1.0 - sample.y, sample.y]) if sample.is_binary else sample.y.T


def _average_outcomes(values: np.ndarray, sample: Sample) -> np.ndarray:
    return values if values.ndim == 1 else (get_outcome_proportions(sample) * values).sum(axis=0)


def classify_loss_difference(
    difference: Estimate, lower_loss: float, row_count: float
) -> Conclusion:
    """Classify a `difference` in log loss, relative to `lower_loss`, that of the better forecast.

    >>> classify_loss_difference(Estimate(0.001, -0.002, 0.004), 0.5, 100)
    'tied'
    >>> classify_loss_difference(Estimate(0.001, -0.2, 0.2), 0.5, 100)
    'unclear'
    """
    if row_count < _MIN_CONCLUSIVE_ROWS:
        return "unclear"
    if difference.excludes(0) and abs(difference.value) >= MIN_RELATIVE_DIFFERENCE * lower_loss:
        return "better" if difference.value < 0 else "worse"
    return "tied" if max(-difference.low, difference.high) <= TIE_MARGIN * lower_loss else "unclear"
