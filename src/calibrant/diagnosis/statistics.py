"""Standard statistics of a validation study, with confidence intervals.

They are the AUC, the ECE under the null hypothesis, and a meta-analysis of segments.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc, gammaln, stdtrit, xlogy

from calibrant.diagnosis.bins import ProbabilityBins, SortedSample
from calibrant.diagnosis.ties import TiedRuns
from calibrant.formatting.result import Serializable, to_jsonable
from calibrant.numerics.bins import compute_bin_edges, sum_by_bin
from calibrant.runtime.document import JsonValue
from calibrant.stats.intervals import (
    Z_CRITICAL_95,
    Estimate,
    compute_logit_interval,
    compute_wilson_interval,
)
from calibrant.stats.means import estimate_mean


def estimate_auc(
    data: SortedSample, bins: ProbabilityBins, ties: TiedRuns | None
) -> Estimate | None:
    """Compute the exact AUC (ties count half), with DeLong's interval on the logit scale.

    Return None if `data` has only one outcome.
    """
    sample = data.sample
    y, weight = sample.y, sample.weights.values
    if (auc := _compute_auc(y, weight, ties)) is None:
        return None

    outcome_weights = bins.weight * np.array([1 - bins.rate, bins.rate])
    outcome_totals = outcome_weights.sum(axis=1, keepdims=True)
    if outcome_totals.min() > 0 and 0 < auc < 1:
        influence = (compute_placement_values(outcome_weights) - auc) / outcome_totals
        variance = (outcome_weights * bins.mean_weight * influence**2).sum()
        if bins.groups is not None:
            non_event_values, event_values = np.repeat(
                influence * sample.total_weight, bins.count_rows(data), axis=1
            )
            mean = estimate_mean(y * event_values + (1 - y) * non_event_values, data)
            variance = max(variance, ((mean.high - mean.value) / Z_CRITICAL_95) ** 2)
        return compute_logit_interval(auc, variance)
    # DeLong's variance is 0 for separable classes, so use a Wilson interval on the smaller class.
    minority_size = (outcome_weights / bins.mean_weight).sum(axis=1).min()
    return Estimate(auc, *compute_wilson_interval(np.array(auc), minority_size).tolist())


def _compute_auc(y: np.ndarray, weight: np.ndarray | None, ties: TiedRuns | None) -> float | None:
    """Compute the AUC of outcomes that are sorted by score, or None if only one occurs."""
    if weight is None and ties is None and len(ranks := np.flatnonzero(y != 0)) == y[ranks].sum():
        event_count = len(ranks)  # for hard labels, the Mann-Whitney rank sum is faster
        pair_count = event_count * (len(y) - event_count)
        return (int(ranks.sum()) - math.comb(event_count, 2)) / pair_count if pair_count else None
    events, non_events = (y, 1 - y) if weight is None else (y * weight, (1 - y) * weight)
    if ties is not None:
        events, non_events = (np.add.reduceat(x, ties.starts) for x in (events, non_events))
    if not (events.any() and non_events.any()):
        return None
    u_statistic = (
        np.einsum("i,i", events, non_events.cumsum()) - np.einsum("i,i", events, non_events) / 2
    )
    return float(np.clip(u_statistic / events.sum() / non_events.sum(), 0, 1))


def compute_placement_values(outcome_weights: np.ndarray) -> np.ndarray:
    """Compute DeLong's placement values of a non-event and of an event, at each score.

    They are the proportions of events above it and of non-events below it, where ties count half.
    `outcome_weights` has a row for non-events and a row for events, in ascending order of score.
    """
    totals = outcome_weights.sum(axis=1, keepdims=True)
    non_event_cdf, event_cdf = (outcome_weights.cumsum(axis=1) - outcome_weights / 2) / totals
    return np.array([1 - event_cdf, non_event_cdf])


def compute_null_ece(bins: ProbabilityBins) -> float:
    """Approximate the expectation of the ECE in 10 uniform bins, under perfect calibration."""
    variance = bins.weight * bins.p * (1 - bins.p)
    binomial_variance, weighted_variance = sum_by_bin(
        bins.p,
        compute_bin_edges(bins.p, None, 10, "uniform"),
        variance,
        variance * bins.compute_design_effect(bins.p),
    )
    has_variance = weighted_variance > 0
    design_effect = weighted_variance[has_variance] / binomial_variance[has_variance]
    poisson_mean = binomial_variance[has_variance] / design_effect
    # The mean absolute deviation of a Poisson count with mean v is about 2v for small v, and
    # √(2v/π) for large v. Above v = 1e6, it is extrapolated by that square root law.
    v = np.minimum(poisson_mean, 1e6)
    k = np.floor(v) + 1
    deviation = 2 * np.exp(xlogy(k, v) - v - gammaln(k))
    return float(
        design_effect @ (deviation * np.sqrt(np.maximum(poisson_mean / 1e6, 1))) / bins.weight.sum()
    )


@dataclass(frozen=True)
class Pooled(Serializable):
    """A random-effects meta-analysis of the segments' observed/expected ratios.

    Attributes
    ----------
    observed_expected : Estimate
        The pooled ratio, with the Hartung-Knapp confidence interval.
    prediction : Estimate or None
        The pooled ratio, with the prediction interval for a new segment. None for two segments.
    tau : float
        The DerSimonian-Laird between-segment standard deviation, divided by the pooled ratio.
    i_squared : float
        I², the proportion of the ratios' variance that is due to heterogeneity.
    p_value : float
        The p-value of Cochran's Q test that all segments have the same ratio.

    Examples
    --------
    >>> import calibrant as cb
    >>> result = cb.diagnose([0.1, 0.2, 0.3], [0.2] * 3, counts=[1000] * 3, by=["x", "y", "z"])
    >>> round(result.pooled.observed_expected.value, 2), round(result.pooled.i_squared, 2)
    (1.0, 0.98)
    """

    observed_expected: Estimate
    prediction: Estimate | None
    tau: float
    i_squared: float
    p_value: float

    def to_dict(self) -> dict[str, JsonValue]:
        return to_jsonable(
            {
                "observed_expected": self.observed_expected,
                "prediction": self.prediction,
                "tau": self.tau,
                "i_squared": self.i_squared,
                "p_value": self.p_value,
            }
        )


def fit_random_effects(
    observed: np.ndarray, expected: np.ndarray, size: np.ndarray, min_variance: float
) -> Pooled | None:
    """Pool the segments' `observed` / `expected` rates, given each effective sample `size`.

    Within-segment variances are evaluated at the overall ratio. At a segment's own ratio, more
    events would lower its weight, and zero events would give it infinite weight. `min_variance` is
    the variance of the ratio over all rows, which accounts for groups that span segments, and
    bounds the interval widths from below.
    """
    is_defined = expected > 1e-100
    observed, expected, size = observed[is_defined], expected[is_defined], size[is_defined]
    k = len(size)
    if k < 2 or not size @ observed > 1e-100:
        return None
    ratio = observed / expected
    rate = (expected * (size @ observed) / (size @ expected)).clip(1e-100, 1 - 0.5 / (size + 1))
    within_variance = rate * (1 - rate) / (size * expected**2)

    precision = 1 / within_variance
    q = float(precision @ (ratio - precision @ ratio / precision.sum()) ** 2)
    excess_q = max(q - (k - 1), 0.0)
    tau_squared = excess_q / max(
        precision.sum() - precision @ (precision / precision.sum()), 1e-100
    )
    weight = 1 / (within_variance + tau_squared)
    mean = max(float(weight @ ratio / weight.sum()), 1e-100)
    mean_variance = max(weight @ (ratio - mean) ** 2 / (k - 1), 1) / weight.sum()

    def compute_interval(variance: float, degrees_of_freedom: int) -> Estimate:
        """Compute a t interval on the log scale, so that its bounds are positive."""
        half_width = max(
            stdtrit(degrees_of_freedom, 0.975) * np.sqrt(variance),
            Z_CRITICAL_95 * np.sqrt(min_variance),
        )
        factor = np.exp(min(half_width / mean, 100))
        return Estimate(mean, float(mean / factor), float(mean * factor))

    return Pooled(
        observed_expected=compute_interval(mean_variance, k - 1),
        prediction=compute_interval(mean_variance + tau_squared, k - 2) if k > 2 else None,
        tau=float(np.sqrt(tau_squared) / mean),
        i_squared=excess_q / q if excess_q else 0.0,
        p_value=float(chdtrc(k - 1, q)),
    )
