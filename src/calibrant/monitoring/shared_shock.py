"""A sequential test of the event rate, for large groups whose rows share a random shock.

A test that is valid under any dependence cannot tell a low event rate from a rare catastrophe that
has not happened yet, so this one assumes a model. The groups that end in a period form one
observation. Its event count is beta-binomial, with a mean within the tolerance. The variance of the
shock and its autocorrelation are unknown constants, which are integrated out under the null
hypothesis and the alternatives alike. The evidence is thus a Bayes factor, for which Ville's
inequality holds on average over their prior.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import betaln

from calibrant.monitoring.statistics import PeriodSample, compute_onset_prior
from calibrant.numerics.arrays import logit, sigmoid

_MIN_GROUP_SIZE = 20  # smaller groups leave enough power to the test without assumptions
# The priors, tuned on simulated streams. Shifts are in logits beyond the tolerance; a small one
# resembles a run of shocks, so it has little weight.
_SHIFT_PRIOR = {
    0.1: 0.01,
    0.25: 0.03,
    0.5: 0.1,
    0.9: 0.6,
    1.5: 0.2,
    2.2: 0.04,
    3.0: 0.015,
    4.2: 0.005,
}
_AUTOCORRELATION_PRIOR = {0.0: 0.92, 0.4: 0.03, 0.7: 0.04, 0.9: 0.01}
# In logits, and equally probable. The largest describes a group of identical rows.
_SHOCK_STDS = np.geomspace(0.03, 100, 20)
# An observation gives only a few nats, so the onset prior is concentrated on the first ones.
_INITIAL_ONSET_PROBABILITY = 0.3
_MEDIAN_ONSET = 40
_MAX_IMPUTATION_BIAS = 0.25  # in logits, from the worst-case values of missing labels


class ShockTest(NamedTuple):
    """The natural logarithms of the test's evidence and of its components."""

    log_e_values: np.ndarray
    """The Bayes factor after each period."""
    log_ratios: np.ndarray
    """Each alternative's log likelihood ratio in each period, for its most probable shock."""
    log_weights: np.ndarray
    """The log prior probability of each alternative."""


def compute_shock_test(
    data: PeriodSample, is_unlabeled: np.ndarray, alpha_proportion: np.ndarray, tolerance: float
) -> ShockTest | None:
    """Test for a shift beyond `tolerance` logits, or return None if there are no large groups.

    `alpha_proportion` scales the weight of the test that starts in each period.
    """
    if data.sample.groups is None:
        return None
    end_period, row_scale, periods, group_counts = _find_observations(data, data.sample.groups)
    if not len(periods):
        return None

    def sum_by_observation(values: np.ndarray | float) -> np.ndarray:
        return np.bincount(end_period, values * data.weight * row_scale)[periods]

    weight_sum, y = sum_by_observation(1.0), data.y * ~is_unlabeled
    # Pooling is safe here: an underestimated design effect is absorbed by the shock's variance.
    squared_residual = ((y - data.p) ** 2 + y * (1 - y)) * ~is_unlabeled + 1e-30
    importance = data.sample.weights.to_squared_array() / data.weight * row_scale
    size = weight_sum * (
        sum_by_observation(squared_residual).cumsum()
        / sum_by_observation(squared_residual * importance).cumsum()
    )
    missing_proportion = sum_by_observation(is_unlabeled) / weight_sum
    onset_prior = compute_onset_prior(len(periods), _MEDIAN_ONSET)
    onset_prior *= 1 - _INITIAL_ONSET_PROBABILITY
    onset_prior[0] += _INITIAL_ONSET_PROBABILITY
    log_onset_prior = np.log(onset_prior * alpha_proportion[periods])
    log_shock_prior = np.log([*_AUTOCORRELATION_PRIOR.values()]).repeat(len(_SHOCK_STDS))

    log_weights = np.log([*_SHIFT_PRIOR.values()] * 2) - np.log(2)
    log_factors, log_ratios = list[np.ndarray](), np.zeros((len(log_weights), data.period_count))
    for sign in (1, -1):
        # The missing labels take the value that opposes a shift in this direction.
        rate = (sum_by_observation(y) / weight_sum + (sign < 0) * missing_proportion).clip(0, 1)
        p = data.apply_rounding_correction(sign)
        if (exposure := data.exposure) is not None:
            # The cost is about that of the most probable shift.
            bounds = exposure.compute_bounds(sign * data.weight * p * (exposure.std > 0))
            p = p * np.where(exposure.std > 0, bounds.clip(1e-6), 1)
        z = logit(sum_by_observation(p) / weight_sum)
        null_z = z + sign * tolerance
        null = _compute_log_likelihoods(rate, size, group_counts, null_z)
        # A rate that mostly reflects those values must not inflate the shock's variance.
        is_censored = missing_proportion > _MAX_IMPUTATION_BIAS * sigmoid(-sign * z)
        is_censored &= sign * (rate - sigmoid(null_z)) < 0
        log_posterior = log_shock_prior[:, None] + (null * ~is_censored).cumsum(axis=1)
        log_posterior -= np.logaddexp.reduce(log_posterior)
        for shift in _SHIFT_PRIOR:
            ratios = (
                _compute_log_likelihoods(rate, size, group_counts, null_z + sign * shift) - null
            )
            ratios[:, is_censored] = ratios[:, is_censored].clip(None, 0)
            sums = ratios.cumsum(axis=1)
            joint = log_posterior + sums
            joint += np.logaddexp.accumulate(log_onset_prior - sums + ratios, axis=1)
            log_ratios[len(log_factors), periods] = ratios[joint.max(axis=1).argmax()]
            log_factors.append(np.logaddexp.reduce(joint))
    log_e_values = np.append(
        -np.inf, np.logaddexp.reduce(np.array(log_factors) + log_weights[:, None])
    )
    observation_counts = periods.searchsorted(np.arange(data.period_count), side="right")
    return ShockTest(log_e_values[observation_counts], log_ratios, log_weights)


def _find_observations(
    data: PeriodSample, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return each row's end period and scale, and the tested periods with their group counts.

    The scale caps a group's weight at the mean of the groups that end with it. Otherwise the rare
    shocks of the largest would give the event rate a heavier tail than the model has.

    A period is tested if the groups that end in it are large, and hold most rows of the periods
    that they span. Otherwise they may be selected by outcome, like loans that end in default.
    """
    groups = np.unique(groups, return_inverse=True)[1]
    last_period = np.zeros(groups.max() + 1, int)
    np.maximum.at(last_period, groups, data.period)
    end_period, first_period = last_period[groups], np.arange(data.period_count)
    np.minimum.at(first_period, end_period, data.period)
    counts = data.sample.weights.to_count_array()
    weights, group_counts = np.bincount(groups, data.weight), np.bincount(last_period)
    mean_weights = np.bincount(last_period, weights)[last_period] / group_counts[last_period]
    scale = np.minimum(mean_weights / weights, 1)
    weight_sum, squared_weight_sum = (
        np.bincount(last_period, (weights * scale) ** power) for power in (1, 2)
    )
    size_sum = np.bincount(end_period, counts)
    cumulative_counts = np.append(0, np.bincount(data.period, counts).cumsum())
    periods = np.flatnonzero(
        (size_sum >= _MIN_GROUP_SIZE * group_counts)
        & (2 * size_sum > cumulative_counts[1:] - cumulative_counts[first_period])
    )
    effective_counts = weight_sum[periods] ** 2 / squared_weight_sum[periods]
    return end_period, scale[groups], periods, effective_counts


def _compute_log_likelihoods(
    rate: np.ndarray, size: np.ndarray, group_counts: np.ndarray, z: np.ndarray
) -> np.ndarray:
    """Compute the log likelihood, up to a constant, of each event `rate` with mean logit `z`.

    The result has one row per autocorrelation and shock variance, and one column per observation.
    """
    autocorrelation = np.array([*_AUTOCORRELATION_PRIOR])[:, None, None]
    coefficient = autocorrelation * (np.arange(len(z)) > 0)
    variance = _SHOCK_STDS[:, None] ** 2 / group_counts
    variance = variance * (1 - coefficient**2) / (1 - autocorrelation**2)
    previous_residual = np.roll(logit((rate * size + 0.5) / (size + 1)) - z, 1)
    # The second term offsets Jensen's inequality, so that the marginal mean stays at `z`.
    conditional_z = z + coefficient * (
        previous_residual + np.log1p(variance) * (0.5 - sigmoid(z)) / (1 + coefficient)
    )
    a, b = (1 + np.exp(conditional_z)) / variance, (1 + np.exp(-conditional_z)) / variance
    log_likelihoods = betaln(a + rate * size, b + (1 - rate) * size) - betaln(a, b)
    return np.asarray(log_likelihoods.reshape(-1, len(z)))
