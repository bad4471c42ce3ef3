"""Sandwich variances, robust to weights, clustering and serial correlation.

With few or unequal clusters, the uncorrected cluster-robust estimator (CR0) is biased downward. So
each cluster's residual is adjusted for its leverage (CR2), and intervals use Student's t with
Satterthwaite's degrees of freedom: Bell and McCaffrey (2002), Survey Methodology 28, 169. Both
corrections vanish as the number of clusters grows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from calibrant.stats.clusters import MAX_TIME_STEPS, Clusters
from calibrant.stats.intervals import Z_CRITICAL_95
from calibrant.stats.partition import Partition
from calibrant.stats.strata import StratifiedSample

MIN_ADJUSTED_LEVERAGE = 0.005  # a lower leverage changes a standard error by less than 0.25%
MIN_LEVERAGE_COMPLEMENT = 0.02  # floor of 1 − leverage, for a cluster that dominates an estimate
# It would be 0.5 for the true kurtosis, which a sample understates. Chosen by simulation.
_KURTOSIS_WEIGHT = 1.5


def compute_variance_inflation(degrees_of_freedom: np.ndarray | float) -> np.ndarray:
    """Compute the variance factor that makes a normal 95% interval as wide as a t interval."""
    return (stdtrit(degrees_of_freedom, 0.975) / Z_CRITICAL_95) ** 2


class Variance(NamedTuple):
    """Estimated variances and their degrees of freedom, as arrays of the same shape."""

    value: np.ndarray
    degrees_of_freedom: np.ndarray

    def add(self, excess: np.ndarray) -> Variance:
        """Add a non-negative `excess`, which is treated as known."""
        ratio = 1 + np.minimum(excess / 1e6, self.value) * 1e6 / self.value.clip(1e-300)
        return Variance(self.value + excess, self.degrees_of_freedom * ratio**2)

    def inflate(self) -> np.ndarray:
        """Return the variance whose normal 95% interval equals the t interval."""
        return np.asarray(self.value * compute_variance_inflation(self.degrees_of_freedom))


@dataclass(frozen=True, eq=False)
class EstimatingEquation:
    """The equation Σ w x r = 0 that defines a vector of coefficients in each stratum of `data`.

    Its variances have shape (n_strata, n_contrasts).
    """

    data: StratifiedSample
    features: np.ndarray
    """x, with shape (n_coefficients, n_rows)."""
    residual: np.ndarray
    """r, averaged over each row's observations."""
    mean_square: np.ndarray
    """r², averaged over each row's observations."""
    derivative: np.ndarray
    """The derivative of −r with respect to the linear predictor."""
    null_variance: np.ndarray | None = None
    """The expectation of r² for a typical weight, which enables the `WeightModel`."""
    contrasts: np.ndarray | None = None
    """The linear combinations to estimate, of shape (n_strata, n_contrasts, n_coefficients)."""

    @classmethod
    def from_rates(
        cls,
        data: StratifiedSample,
        features: np.ndarray,
        rate: np.ndarray,
        derivative: np.ndarray | None = None,
        contrasts: np.ndarray | None = None,
    ) -> EstimatingEquation:
        """Build the equation for r = y − `rate`. `derivative` defaults to that of the logistic."""
        y, residual, variance = data.y, data.y - rate, (rate * (1 - rate)).clip(0)
        mean_square = residual**2 + y * (1 - y)  # a soft label is an event rate
        derivative = variance if derivative is None else derivative
        return cls(data, features, residual, mean_square, derivative, variance, contrasts)

    @cached_property
    def _inverse_information(self) -> np.ndarray:
        weight = self.data.weight * self.derivative
        return invert_information(self.data.strata.sum_outer_products(self.features, weight))

    @cached_property
    def _loadings(self) -> np.ndarray:
        """The derivative of each contrast with respect to the score Σ w x r."""
        inverse = self._inverse_information
        return inverse if self.contrasts is None else self.contrasts @ inverse

    def _propagate(self, row_variance: np.ndarray) -> np.ndarray:
        """Compute the variances for independent rows, whose w r have `row_variance`."""
        covariance = self.data.strata.sum_outer_products(self.features, row_variance)
        return np.vecdot(self._loadings @ covariance, self._loadings).clip(0)

    @cached_property
    def _empirical_variance(self) -> np.ndarray:
        return self._propagate(self.data.sample.weights.to_squared_array() * self.mean_square)

    @cached_property
    def _censoring_design_effect(self) -> np.ndarray | float:
        """The factor for estimated censoring weights, which `_empirical_variance` includes."""
        if (censoring := self.data.sample.censoring) is None:
            return 1.0
        squares = self.data.sample.weights.to_squared_array() / censoring.design_effect
        return self._empirical_variance / self._propagate(squares * self.mean_square).clip(1e-300)

    @cached_property
    def _shortfall(self) -> np.ndarray:
        """The correction for heavy rows, whose outcomes say little about their variance."""
        if self.null_variance is None or not self.data.has_heavy_weights:
            return np.zeros(self._loadings.shape[:2])
        model = self.data.weight_model
        squares = model.compute_null_squares(
            self.data.y, self.data.sample.weights.to_squared_array()
        )
        excess = self._propagate(squares * self.null_variance) - self._empirical_variance
        # A sum of rare events is skewed, so its interval needs the larger variance. A slope's score
        # has terms of both signs, and the null variance suffices if the rows are independent.
        if len(self.features) == 1 or not self.data.is_independent:
            excess = excess.clip(0)
        return np.asarray(model.strength[:, None] * excess)

    @property
    def independent_variance(self) -> np.ndarray:
        """The variances given the weights, if the rows were independent."""
        return np.asarray(self._empirical_variance + self._shortfall)

    def estimate_variance(self) -> Variance:
        """Estimate the variances, given the weights, groups and times of the sample."""
        data, by_group = self.data, None
        if data.is_independent:
            return Variance(self.independent_variance, np.full(self._shortfall.shape, np.inf))
        if data.group_clusters is not None:
            by_group = self._estimate_clustered_variance(data.group_clusters)
        if (steps := data.time_steps) is None:
            assert by_group is not None
            return by_group.add(self._shortfall)
        windows = Clusters.from_time_steps(steps, data.strata, data.weight * self.residual)
        by_time = self._estimate_clustered_variance(windows)
        if by_group is None or (groups := data.sample.groups) is None:
            return by_time.add(self._shortfall)
        # Two-way clustering adds the covariance within a group that lies outside a window.
        pairs = groups * np.int64(MAX_TIME_STEPS) + steps // windows.window_length
        by_both = self.estimate_grouped_variance(np.unique(pairs, return_inverse=True)[1])
        excess = (by_group.inflate() - by_both.inflate()).clip(0)
        return by_time.add(excess + self._shortfall)

    def estimate_grouped_variance(self, groups: np.ndarray) -> Variance:
        """Estimate the CR2 variances for the codes `groups`, in place of the sample's own."""
        return self._estimate_clustered_variance(Clusters.from_groups(groups, self.data.strata))

    def _estimate_clustered_variance(self, clusters: Clusters) -> Variance:
        """Estimate the CR2 variances. The rows of a stratum with one cluster are independent."""
        features, strata, weight = self.features, clusters.strata, self.data.weight
        scores = np.column_stack([clusters.sum(x * weight * self.residual) for x in features])
        information = np.empty((len(scores), len(features), len(features)))
        for i, j in zip(*np.triu_indices(len(features)), strict=True):
            terms = features[i] * features[j] * weight * self.derivative
            information[:, i, j] = information[:, j, i] = clusters.sum(terms)

        eigenvalues, eigenvectors = np.linalg.eigh(self._inverse_information)
        whitening = strata.expand(eigenvectors * np.sqrt(eigenvalues.clip(0))[:, None])
        leverage = whitening.mT @ information @ whitening
        scores = adjust_for_leverage(
            np.vecmat(scores, whitening), np.einsum("gii->g", leverage), leverage.__getitem__
        )
        contrasts = np.eye(len(features))[None] if self.contrasts is None else self.contrasts
        influence = np.matvec(whitening, scores)
        if self.contrasts is not None:
            influence = np.matvec(strata.expand(contrasts), influence)
        loadings = strata.expand(self._loadings)
        independent_variance = np.vecdot(loadings @ information, loadings).clip(0)

        length = clusters.window_length
        variance = strata.sum(influence**2) * self._censoring_design_effect
        excess_fraction = 1 - self._empirical_variance * length / np.maximum(
            variance, self._empirical_variance * length
        ).clip(1e-300)
        cluster_counts = strata.sum(clusters.sum(weight) > 0)[:, None]
        degrees_of_freedom = compute_degrees_of_freedom(
            independent_variance, excess_fraction, strata, cluster_counts, len(features)
        )
        if length > 1:
            # Rare events come in bursts, so a few windows can make up most of the variance.
            fractions = influence**2 / strata.expand(strata.sum(influence**2).clip(1e-300))
            excess_kurtosis = (cluster_counts * strata.sum(fractions**2) - 3).clip(0)
            degrees_of_freedom = np.minimum(
                degrees_of_freedom, cluster_counts / (1 + _KURTOSIS_WEIGHT * excess_kurtosis)
            )
        degrees_of_freedom = (degrees_of_freedom + 1) * clusters.independent_fraction - 1
        is_clustered = cluster_counts > length
        return Variance(
            np.where(is_clustered, variance * clusters.variance_factor, self._empirical_variance),
            np.where(is_clustered, degrees_of_freedom.clip(1), np.inf),
        )


def invert_information(information: np.ndarray) -> np.ndarray:
    """Invert a stack of information matrices, with a negligible ridge in case one is singular."""
    ridge = np.eye(information.shape[-1]) * (1e-13 * information + 1e-100)
    return np.linalg.inv(information + ridge)


def adjust_for_leverage(
    scores: np.ndarray,
    total_leverage: np.ndarray,
    compute_leverage: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """Multiply each cluster's whitened `scores` by (I − H)^(−1/2), in place.

    `total_leverage` is the trace of each H. `compute_leverage` returns H at the given indices.
    """
    indices = np.flatnonzero(total_leverage > MIN_ADJUSTED_LEVERAGE)
    leverage, axes = np.linalg.eigh(compute_leverage(indices))
    rotated_scores = np.vecmat(scores[indices], axes)
    rotated_scores /= np.sqrt((1 - leverage).clip(MIN_LEVERAGE_COMPLEMENT))
    scores[indices] = np.matvec(axes, rotated_scores)
    return scores


def compute_degrees_of_freedom(
    independent_variance: np.ndarray,
    excess_fraction: np.ndarray,
    strata: Partition,
    cluster_counts: np.ndarray | int,
    coefficient_count: int,
) -> np.ndarray:
    """Approximate the degrees of freedom of CR2 variances, with shape (n_strata, n_contrasts).

    `independent_variance` is each cluster's contribution if its rows were independent.
    `excess_fraction` of each variance is due to correlation, which grows with the squared cluster
    size. The result is trace(M)² / trace(M²), where the covariance M of the scaled residuals is
    diagonal plus a term of rank two.
    """

    def normalize(values: np.ndarray) -> np.ndarray:
        return np.asarray(values / strata.expand(strata.sum(values).clip(1e-300)))

    leverage, excess_fraction = normalize(independent_variance), strata.expand(excess_fraction)
    fractions = (1 - excess_fraction) * leverage + excess_fraction * normalize(leverage**2)
    scale, cross_term = 1 / (1 - leverage).clip(MIN_LEVERAGE_COMPLEMENT), fractions - leverage / 2

    def sum_scaled(values: np.ndarray) -> np.ndarray:
        return strata.sum(scale * values)

    trace = sum_scaled(fractions - 2 * leverage * cross_term)
    trace_of_square = sum_scaled(scale * fractions * (fractions - 4 * leverage * cross_term)) + (
        2 * sum_scaled(leverage**2) * sum_scaled(cross_term**2)
        + 2 * sum_scaled(leverage * cross_term) ** 2
    )
    max_value = np.maximum(cluster_counts - 1, 1)
    value = (trace**2 / trace_of_square.clip(1e-300)).clip(1, max_value)
    # Each coefficient after the first removes one more degree of freedom.
    return np.asarray(value * (cluster_counts - coefficient_count) / max_value).clip(1)
