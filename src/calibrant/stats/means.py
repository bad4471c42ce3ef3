"""The weighted mean of a value per row, with a sandwich variance."""

import numpy as np

from calibrant.stats.intervals import Estimate, compute_wald_interval
from calibrant.stats.sandwich import EstimatingEquation, Variance
from calibrant.stats.strata import StratifiedSample


def estimate_mean(values: np.ndarray, data: StratifiedSample) -> Estimate:
    """Estimate the mean of `values` over the single stratum of `data`, with a 95% t interval."""
    mean, variance = estimate_mean_and_variance(values, data)
    return compute_wald_interval(mean, variance.inflate().item())


def estimate_mean_and_variance(
    values: np.ndarray,
    data: StratifiedSample,
    repeat_counts: np.ndarray | float = 1.0,
    within_row_variance: np.ndarray | float = 0.0,
) -> tuple[float, Variance]:
    """Estimate the mean of `values`, and its variance given the weights, groups and times.

    `repeat_counts` is how often each original row occurs in `data`; its copies count as one
    observation. `within_row_variance` is the variance among the observations of a row with a count
    above 1.
    """
    sample, ones = data.sample, np.ones(len(values))
    counts = sample.weights.to_count_array()
    mean = float((data.weight * values).sum() / sample.total_weight)
    n = float((counts / np.maximum(repeat_counts, 1)).sum())
    if n < 2 or (sample.groups is not None and sample.groups.min() == sample.groups.max()):
        return mean, Variance(np.array(np.inf), np.array(1.0))
    residual, null_variance = values - mean, None
    mean_square = repeat_counts * (residual**2 + within_row_variance)
    if data.has_heavy_weights:
        # A heavy row could have had the residual of any row with a similar score.
        scaled_squares = (
            mean_square
            * sample.weights.to_squared_array()
            / data.weight_model.null_squares.clip(1e-300)
        )
        bins = data.score_bins
        null_variance = bins.expand(bins.compute_mean(scaled_squares, counts))
    equation = EstimatingEquation(data, ones[None], residual, mean_square, ones, null_variance)
    variance = equation.estimate_variance()
    if np.isinf(variance.degrees_of_freedom).all():
        variance = Variance(variance.value * n / (n - 1), np.array(n - 1))
    return mean, variance
