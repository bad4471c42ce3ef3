"""The null distribution of a weighted sum of outcomes, for weights with a heavy tail.

A sandwich variance is too low whenever no row with a large weight happens to be an event, which is
the usual case if events are rare. The weights of the non-events show what was missed, if the two
outcomes' weights have the same distribution up to a factor. That factor is 1 for exposures, and the
sampling rate after downsampling. Each row then has a known weight w₀ as a non-event and w₁ as an
event, and its weighted residual has the variance w₀ w₁ p (1 − p).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import chdtr

from calibrant.stats.partition import Partition
from calibrant.validation.follow_up import CensoringWeights
from calibrant.validation.sample import Weights

_MAX_LIGHT_TAIL_KURTOSIS = 2.0  # E w⁴ / (E w²)², which is at most 1.8 for uniform weights
_RATIO_T_STATISTIC = 3.0  # below this, the weights are assumed not to depend on the outcome
_NARROW_VARIANCE_RATIO = 0.05  # of the rarer outcome's log weights to the other's
_SPREAD_TEST_LEVEL = 1e-4  # the probability of so low a ratio, below which the model is rejected
_RELIABLE_DEGREES_OF_FREEDOM = 50.0  # a sandwich variance with this many needs no correction


@dataclass(frozen=True, eq=False)
class WeightModel:
    """Each row's weights under both outcomes, fitted in each stratum."""

    y: np.ndarray
    p: np.ndarray
    weights: Weights
    strata: Partition
    get_default_ratio: Callable[[], float]
    """Returns w₁ / w₀ for a stratum that lacks one of the outcomes."""

    @cached_property
    def _observation_weight(self) -> np.ndarray:
        weight = self.weights.to_array()
        return weight if self.weights.counts is None else self.weights.to_squared_array() / weight

    @cached_property
    def _outcome_counts(self) -> np.ndarray:
        """The numbers of non-events and of events, with shape (2, n_strata)."""
        return self._sum_by_outcome(self.weights.to_count_array())

    @cached_property
    def _outcome_indicators(self) -> tuple[np.ndarray, np.ndarray]:
        return 1 - self.y, self.y

    def _sum_by_outcome(self, values: np.ndarray) -> np.ndarray:
        return np.array([self.strata.sum(y, values) for y in self._outcome_indicators])

    @cached_property
    def is_applicable(self) -> np.ndarray:
        """Whether each stratum's weights have a heavy tail within an outcome, and fit the model."""
        squares = self.weights.to_squared_array()
        second, fourth = map(self._sum_by_outcome, (squares, squares * self._observation_weight**2))
        is_heavy = (self._outcome_counts * fourth > _MAX_LIGHT_TAIL_KURTOSIS * second**2).any(0)
        return np.asarray(is_heavy & self._has_common_spread() if is_heavy.any() else is_heavy)

    @cached_property
    def _log_weight(self) -> np.ndarray:
        return np.log(self._observation_weight.clip(1e-50))

    def _has_common_spread(self) -> np.ndarray:
        """Test that the rarer outcome's log weights do not vary far less than the other's.

        They do after downsampling the non-events at a rate that depends on `p`.
        """
        counts, outcome_counts = self.weights.to_count_array(), self._outcome_counts.clip(1e-9)
        means = self._sum_by_outcome(counts * self._log_weight) / outcome_counts
        mean = self.strata.expand(means[0]) + self.y * self.strata.expand(means[1] - means[0])
        squares = (self._log_weight - mean) ** 2
        order = outcome_counts.argsort(axis=0), np.arange(self.strata.size)
        minority_variance, variance = (self._sum_by_outcome(counts * squares) / outcome_counts)[
            order
        ]
        if not (is_narrow := minority_variance < _NARROW_VARIANCE_RATIO * variance).any():
            return ~is_narrow
        # A few outliers among equal weights are easily missed, which lowers the degrees of freedom.
        fourth_moment = (self._sum_by_outcome(counts * squares**2) / outcome_counts)[order][1]
        kurtosis = (fourth_moment / (variance**2).clip(1e-300)).clip(3)
        degrees_of_freedom = (2 * (outcome_counts[order][0] - 1) / (kurtosis - 1)).clip(1e-9)
        p_value = chdtr(degrees_of_freedom, degrees_of_freedom * _NARROW_VARIANCE_RATIO)
        return np.asarray(~is_narrow | (p_value > _SPREAD_TEST_LEVEL))

    @cached_property
    def _log_ratio(self) -> np.ndarray:
        """Estimate ln(w₁ / w₀), by regressing the log weights on `y` and `p`."""
        counts = self.weights.to_count_array()
        variables = [np.ones(len(counts)), self.p, self.y, self._log_weight]
        products = self.strata.sum_outer_products(variables, counts)
        pivots, min_pivot = [], 1e-12 * products[:, 0, 0] + 1e-300
        for _ in range(3):  # Gaussian elimination removes the effect of each variable from the rest
            pivots.append(pivot := np.maximum(products[:, 0, 0], min_pivot))
            coefficients = products[:, 0, 1:] / pivot[:, None]
            products = products[:, 1:, 1:] - products[:, 1:, :1] * coefficients[:, None]
        residual_variance = (products[:, 0, 0] / (pivots[0] - 3).clip(1)).clip(1e-12)
        log_ratio = coefficients[:, 0].clip(-50, 50)
        log_ratio *= log_ratio**2 * pivots[2] > _RATIO_T_STATISTIC**2 * residual_variance
        if (is_absent := self._outcome_counts.min(axis=0) < 1e-9).any():
            log_ratio[is_absent] = np.log(self.get_default_ratio())
        return np.asarray(log_ratio)

    @property
    def ratio(self) -> np.ndarray:
        """w₁ / w₀ in each stratum."""
        return np.exp(self._log_ratio)

    @cached_property
    def outcome_weights(self) -> tuple[np.ndarray, np.ndarray]:
        """The weight of one observation of each row, as a non-event and as an event."""
        if not self._log_ratio.any():
            return self._observation_weight, self._observation_weight
        log_ratio = self.strata.expand(self._log_ratio)
        non_event_weight = self._observation_weight * np.exp(-self.y * log_ratio)
        return non_event_weight, non_event_weight * self.strata.expand(self.ratio)

    @cached_property
    def null_squares(self) -> np.ndarray:
        """w₀ w₁, summed over the observations of each row."""
        return self.compute_null_squares(self.y, self.weights.to_squared_array())

    def compute_null_squares(self, y: np.ndarray, squares: np.ndarray) -> np.ndarray:
        """Convert Σ w² to Σ w₀ w₁, for these rows or, with one stratum, for sums of them."""
        if not (log_ratio := self._log_ratio).any():
            return squares
        return np.asarray(squares * np.exp((1 - 2 * y) * self.strata.expand(log_ratio)))

    @cached_property
    def null_variance(self) -> np.ndarray:
        """The variance of each row's weighted residual, if `p` is calibrated."""
        return self.null_squares * self.p * (1 - self.p)

    @cached_property
    def strength(self) -> np.ndarray:
        """The weight of the model in each stratum's variance, from 0 to 1."""
        return self.compute_strength(self.strata, slice(None))

    def compute_strength(self, strata: Partition, rows: np.ndarray | slice) -> np.ndarray:
        """Compute `strength` for the selected `rows`, which `strata` partitions.

        It falls as Satterthwaite's degrees of freedom of the sandwich variance grow.
        """
        if not self.is_applicable.any():
            return np.zeros(strata.size)
        non_event_weight, event_weight = (weight[rows] for weight in self.outcome_weights)
        residual_range = event_weight + self.p[rows] * (non_event_weight - event_weight)
        variance = self.null_variance[rows]
        fourth_moment = strata.sum(residual_range**2, variance).clip(1e-300)
        reliability = strata.sum(variance) ** 2 / fourth_moment / _RELIABLE_DEGREES_OF_FREEDOM
        return np.asarray(self.is_applicable * (2 - 2 * reliability).clip(0, 1))


@dataclass(frozen=True, eq=False)
class CensoredWeightModel(WeightModel):
    """The model of the user's weights, `base`, combined with the known effect of `censoring`."""

    base: WeightModel
    censoring: CensoringWeights

    @cached_property
    def is_applicable(self) -> np.ndarray:
        return self.base.is_applicable

    @cached_property
    def _log_ratio(self) -> np.ndarray:
        ratio = compute_censoring_ratio(self.y, self.base.weights, self.censoring, self.strata)
        return np.asarray(self.base._log_ratio + np.log(ratio))


def compute_censoring_ratio(
    y: np.ndarray, base_weights: Weights, censoring: CensoringWeights, strata: Partition
) -> np.ndarray:
    """Compute the factor by which `censoring` multiplies w₁ / w₀ in each stratum."""
    weight = base_weights.to_array() * censoring.factor * (1 - y + 1e-12)
    event_sums = strata.sum(censoring.event_factor, weight)
    return np.asarray(event_sums / strata.sum(censoring.factor, weight).clip(1e-300)).clip(1)
