"""The sums of each group in each probability bin, for cluster-robust tests on the bins."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, diags_array

from calibrant.stats.clusters import choose_window_length
from calibrant.stats.partition import Partition
from calibrant.stats.sandwich import (
    MIN_LEVERAGE_COMPLEMENT,
    EstimatingEquation,
    adjust_for_leverage,
    compute_degrees_of_freedom,
)
from calibrant.stats.strata import StratifiedSample

_MIN_INFORMATIVE_GROUPS = 10  # groups with the rarer outcome that the sandwich estimator requires


class Grouping(NamedTuple):
    """Each row's group, numbered from 0, for tests that take one set of disjoint groups."""

    codes: np.ndarray
    variance_factor: float = 1.0
    """Accounts for the dependence between the groups."""


def choose_grouping(data: StratifiedSample) -> Grouping | None:
    """Choose between the groups and blocks of time. Return None if there are fewer than two.

    With times, the choice is the one that gives the mean residual the larger variance.
    """
    groups, steps, factor = data.sample.groups, data.time_steps, 1.0
    if steps is not None:
        p = data.sample.scores
        mean_residual = data.sum_weighted(data.y - p) / data.total_weight
        ones = np.ones(len(p))
        equation = EstimatingEquation.from_rates(data, ones[None], p + mean_residual, ones)
        length = choose_window_length(np.bincount(steps, data.weight * equation.residual))[0]
        if data.sample.get_single_class() is not None:  # the residuals then say nothing of that
            length = 1
        variance, groups = max(
            (
                (equation.estimate_grouped_variance(codes).inflate().item(), codes)
                for codes in (steps // length, groups)
                if codes is not None
            ),
            key=lambda pair: pair[0],
        )
        if variance > 1e-100:
            factor = max(equation.estimate_variance().inflate().item() / variance, 1.0)
    if groups is None:
        return None
    if (censoring := data.sample.censoring) is not None:
        factor *= np.average(censoring.design_effect, weights=data.sample.weights.squares)
    codes = (np.cumsum(np.bincount(groups) > 0) - 1)[groups]
    return Grouping(codes, factor) if codes.any() else None


class RegressionCovariance(NamedTuple):
    """The covariance matrix of some coefficients, and the degrees of freedom of each variance."""

    covariance: np.ndarray
    degrees_of_freedom: np.ndarray


@dataclass(frozen=True, eq=False)
class GroupSums:
    """Σ w y (`events`) and Σ w (`weight`), as sparse arrays of shape (n_groups, n_bins)."""

    events: csr_array
    weight: csr_array
    variance_factor: float

    @classmethod
    def from_grouping(
        cls, data: StratifiedSample, grouping: Grouping, bin_lengths: np.ndarray
    ) -> GroupSums:
        """Sum over consecutive bins of `bin_lengths` rows."""
        indices = grouping.codes, np.arange(len(bin_lengths)).repeat(bin_lengths)
        events, weight = (csr_array((x, indices)) for x in (data.weight * data.y, data.weight))
        return cls(events, weight, grouping.variance_factor)

    def __len__(self) -> int:
        return self.weight.shape[0]

    @cached_property
    def totals(self) -> np.ndarray:
        """The total weight of each bin."""
        return self.weight.sum(axis=0)

    def compute_effective_count(self) -> float:
        """Compute Kish's effective number of groups."""
        weight = self.weight.sum(axis=1)
        return float(weight.sum() ** 2 / (weight @ weight))

    def compute_min_design_effect(self, max_burst_fraction: float) -> float:
        """Compute the design effect to assume if too few groups have the rarer outcome.

        It is the size-biased mean of that outcome's weight per group, or of `max_burst_fraction` of
        the total weight if it never occurs. Return 0 if there are enough groups to estimate it.
        """
        weight, events = self.weight.sum(axis=1), self.events.sum(axis=1)
        minority_weight = min(events, weight - events, key=np.sum)
        has_minority = minority_weight > 1e-9 * weight
        if np.count_nonzero(has_minority) >= min(_MIN_INFORMATIVE_GROUPS, len(self) / 2):
            return 0.0
        group_sizes = (
            minority_weight[has_minority] if has_minority.any() else weight * max_burst_fraction
        )
        return float(group_sizes @ group_sizes / group_sizes.sum())

    def take(self, bin_indices: np.ndarray) -> GroupSums:
        """Select bins by integer indices or a boolean mask."""
        columns = np.arange(self.weight.shape[1])[bin_indices]
        return replace(self, events=self.events[:, columns], weight=self.weight[:, columns])

    def rescale(self, totals: np.ndarray) -> GroupSums:
        """Rescale each bin so that its total weight is the corresponding value of `totals`."""
        return self._transform_bins(diags_array(totals / self.totals))

    def rescale_by_outcome(
        self, non_event_factor: np.ndarray, event_factor: np.ndarray
    ) -> GroupSums:
        """Multiply the weights of non-events and of events by separate factors for each bin."""
        events = self.events @ diags_array(event_factor)
        non_events = (self.weight - self.events) @ diags_array(non_event_factor)
        return replace(self, events=events, weight=events + non_events)

    def merge_bins(self, start_indices: np.ndarray) -> GroupSums:
        """Sum the runs of consecutive bins that begin at `start_indices`."""
        old_indices = np.arange(self.weight.shape[1])
        new_indices = start_indices.searchsorted(old_indices, "right") - 1
        return self._transform_bins(
            csr_array((np.ones(len(old_indices)), (old_indices, new_indices)))
        )

    def _transform_bins(self, matrix: csr_array) -> GroupSums:
        return replace(self, events=self.events @ matrix, weight=self.weight @ matrix)

    def compute_residuals(self, rate: np.ndarray) -> csr_array:
        """Compute Σ w (y − `rate`) for each group and bin, scaled by √`variance_factor`."""
        return (self.events - self.weight @ diags_array(rate)) * np.sqrt(self.variance_factor)

    def compute_effective_sizes(self) -> tuple[np.ndarray, np.ndarray]:
        """Compute the effective sample size of each bin's rate, and its degrees of freedom."""
        proportions = self.rescale(np.ones(len(self.totals)))
        rate = proportions.events.sum(axis=0)
        mean_leverage = proportions.weight.power(2).sum(axis=0)
        leverage_complement = (1 - mean_leverage).clip(MIN_LEVERAGE_COMPLEMENT)
        variance = proportions.compute_residuals(rate).power(2).sum(axis=0) / leverage_complement
        # With one outcome or one group, the within-group correlation cannot be estimated, so each
        # group counts as one observation.
        is_informative = (
            (rate > 1e-12) & (rate < 1 - 1e-12) & (leverage_complement > MIN_LEVERAGE_COMPLEMENT)
        )
        return (
            np.where(is_informative, rate * (1 - rate) / variance.clip(1e-300), 1 / mean_leverage),
            np.where(is_informative, 1 / mean_leverage - 1, np.inf),
        )

    def compute_regression_covariance(
        self, features: np.ndarray, rate: np.ndarray, inverse_information: np.ndarray
    ) -> RegressionCovariance:
        """Compute the CR2 covariance of a logistic regression whose fitted values are `rate`.

        `features` has shape (n_coefficients, n_bins).
        """
        eigenvalues, eigenvectors = np.linalg.eigh(inverse_information)
        whitening = eigenvectors * np.sqrt(eigenvalues.clip(0))
        whitened_features, curvature = whitening.T @ features, rate * (1 - rate)
        scores = self.compute_residuals(rate) @ whitened_features.T

        def compute_leverage(group_indices: np.ndarray) -> np.ndarray:
            information = self.weight[group_indices].toarray() * curvature
            return np.asarray((information[:, None] * whitened_features) @ whitened_features.T)

        total_leverage = self.weight @ (curvature * (whitened_features**2).sum(axis=0))
        influence = adjust_for_leverage(scores, total_leverage, compute_leverage) @ whitening.T
        covariance = influence.T @ influence
        independent_variance = self.weight @ (curvature * (inverse_information @ features) ** 2).T
        total_variance = independent_variance.sum(axis=0).clip(1e-300)
        excess_fraction = 1 - total_variance / covariance.diagonal().clip(total_variance)
        (degrees_of_freedom,) = compute_degrees_of_freedom(
            independent_variance, excess_fraction[None], Partition(), len(self), len(features)
        )
        return RegressionCovariance(covariance, degrees_of_freedom)
