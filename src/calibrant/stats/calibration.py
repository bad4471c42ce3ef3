"""The observed/expected (O/E) ratio, calibration intercept and slope of each stratum of a sample.

`diagnose`, `monitor`, `audit` and `backtest` all take these estimates from here.
"""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from calibrant.numerics.arrays import compute_logistic_variance, logit, sigmoid
from calibrant.stats.intervals import Estimate, compute_wald_interval, compute_wilson_interval
from calibrant.stats.regression import (
    fit_logistic_intercept,
    fit_logistic_regression,
    fit_stratified_regressions,
)
from calibrant.stats.sandwich import EstimatingEquation, invert_information
from calibrant.stats.strata import StratifiedSample
from calibrant.validation.logit_sample import LogitSample

_MIN_EXPECTED_RATE = 1e-100  # below this, the O/E ratio is undefined


class EventRates(NamedTuple):
    """The weighted event rate and mean probability of each stratum."""

    observed: np.ndarray
    expected: np.ndarray
    effective_size: np.ndarray
    """The number of independent, identically distributed rows that give O/E the same variance."""
    independent_size: np.ndarray
    """`effective_size` if the rows were independent, given only their weights."""

    def compute_rate_intervals(self) -> np.ndarray:
        """Compute the bounds of the 95% Wilson interval of `observed`, with shape (2, n_strata)."""
        return compute_wilson_interval(self.observed, self.effective_size)

    def compute_ratios(self) -> list[Estimate | None]:
        """Compute each O/E ratio with its interval, or None if no events are expected."""
        rates = np.vstack([self.observed, self.compute_rate_intervals()])
        ratios = (rates / self.expected.clip(_MIN_EXPECTED_RATE)).T.tolist()
        return [
            Estimate(*ratio) if expected > _MIN_EXPECTED_RATE else None
            for ratio, expected in zip(ratios, self.expected.tolist(), strict=True)
        ]


def estimate_event_rates(data: StratifiedSample) -> EventRates:
    """Estimate the rates of a binary sample of probabilities, whose strata are not empty."""
    p = data.sample.scores.astype(float, copy=False)
    ratio = _Ratio(data, p, data.sum_weighted(p) / data.total_weight)
    size = ratio.compute_independent_size()
    effective_size = size if data.is_independent else ratio.compute_dependent_size(size)
    return EventRates(data.event_rate, ratio.expected, effective_size, size)


def compute_proportion_size(data: StratifiedSample, rates: EventRates) -> np.ndarray:
    """Compute each stratum's effective size, if all its rows had the same probability.

    Dependence has the design effect that it has on the O/E ratios of `rates`.
    """
    size = data.total_weight
    if data.sample.weights.has_importance:
        size = _Ratio(data, np.ones(len(data.y)), np.ones(len(size))).compute_independent_size()
        # After downsampling, the mean probability that the rate is tested against is noisy too.
        size = np.minimum(size, rates.independent_size)
    if data.is_independent:
        return size
    dependent_size = size * rates.effective_size / rates.independent_size
    if data.time_steps is not None:
        return dependent_size
    return np.asarray(dependent_size.clip(compute_effective_cluster_count(data), size))


class _Ratio:
    """The O/E ratio of each stratum, and the binomial sample sizes that match its variance."""

    def __init__(self, data: StratifiedSample, p: np.ndarray, expected: np.ndarray) -> None:
        self.data, self.p, self.expected = data, p, expected
        is_defined = expected > _MIN_EXPECTED_RATE
        self.value = data.event_rate / expected.clip(_MIN_EXPECTED_RATE) * is_defined

    @cached_property
    def _equation(self) -> EstimatingEquation:
        rate, ones = self.data.strata.expand(self.value) * self.p, np.ones(len(self.p))
        return EstimatingEquation.from_rates(self.data, ones[None], rate, self.p.clip(1e-100))

    def _convert_to_size(self, rate_variance: np.ndarray) -> np.ndarray:
        """Convert the variance of O/E × `expected` to a size, or to 0 if it is uninformative."""
        rate = self.data.event_rate
        outcome_variance = rate * (1 - rate)
        is_informative = rate_variance * self.data.total_weight > 1e-15 * rate
        is_informative &= outcome_variance > 1e-15
        return np.asarray(is_informative * outcome_variance / rate_variance.clip(1e-300))

    def compute_independent_size(self) -> np.ndarray:
        """Compute the size given the weights alone."""
        data, p, weights, total = (
            self.data,
            self.p,
            self.data.sample.weights,
            self.data.total_weight,
        )
        if data.has_heavy_weights:
            variance = self._equation.independent_variance[:, 0] * self.expected.clip(1e-100) ** 2
        else:  # the same sandwich, expanded to take fewer passes over the rows
            squares, strata = weights.effective_squares, data.strata
            weighted_p = p if squares is None else p * squares
            events = data.event_rate * total if data.is_iid else strata.sum(data.y, squares)
            excess = self.value * strata.sum(p, weighted_p) - 2 * strata.sum(data.y, weighted_p)
            variance = (events + self.value * excess) / total**2
        if (size := self._convert_to_size(variance)).all():
            return size
        # With one outcome, the variance is that of the absent outcome's weights.
        squares = data.weight_model.null_squares if weights.has_importance else data.weight
        return np.where(size > 0, size, total**2 / data.strata.sum(squares))

    def compute_dependent_size(self, independent_size: np.ndarray) -> np.ndarray:
        """Compute the size given the groups and times too. It is at most `independent_size`."""
        variance = self._equation.estimate_variance().inflate()[:, 0]
        size = self._convert_to_size(variance * self.expected.clip(1e-100) ** 2)
        cluster_count = compute_effective_cluster_count(self.data)
        if self.data.time_steps is None:  # at worst, each group is one observation
            squares = self.data.strata.sum(self.data.sample.weights.to_squared_array())
            size_per_observation = independent_size * squares / self.data.total_weight**2
            size = np.maximum(size, cluster_count * size_per_observation.clip(None, 1))
        else:  # with one outcome, the variance is unknown
            size = np.where(size > 0, size, cluster_count / self.data.max_burst_fraction)
        return np.where(
            is_one_cluster(cluster_count), independent_size, size.clip(max=independent_size)
        )


def compute_effective_cluster_count(data: StratifiedSample) -> np.ndarray:
    """Compute Kish's effective number of groups, or else of time steps, in each stratum."""
    if data.group_clusters is not None:
        cells, strata = data.group_clusters[:2]
    else:
        assert data.time_steps is not None
        cells, strata = data.strata.intersect(data.time_steps)
    return np.asarray(data.total_weight**2 / strata.sum(cells.sum(data.weight) ** 2))


def is_one_cluster(effective_cluster_count: np.ndarray) -> np.ndarray:
    """Return whether one cluster has all the weight of each stratum, up to rounding."""
    return effective_cluster_count < 1.0001


class CalibrationRegression:
    """Cox's (1958) logistic regressions of outcomes on logits, in each stratum of a sample.

    Probabilities of exactly 0 and 1 have no finite logit, and are excluded. An estimate is None if
    it would be infinite. The intervals are Wald's.
    """

    def __init__(self, data: StratifiedSample) -> None:
        p, (low, high) = data.sample.scores, data.sample.score_range
        self._strata, self._is_empty = data.strata, False
        if low <= 0 or high >= 1:
            indices = np.flatnonzero((p > 0) & (p < 1))
            if not len(indices):
                self._is_empty = True
                return
            is_contiguous = indices[-1] - indices[0] < len(indices)
            data = data.take(slice(indices[0], indices[-1] + 1) if is_contiguous else indices)
        self._data, self._strata = data, data.strata
        if self._strata.codes is None:  # a large sample is aggregated
            rows = LogitSample.from_sample(data.sample).sample
        else:
            rows = replace(data.sample, scores=self._row_logits)
        self._fit_data = StratifiedSample(rows, self._strata, source=data)
        self._z, self._y, self._weight = rows.scores, self._fit_data.y, self._fit_data.weight

    @cached_property
    def _row_logits(self) -> np.ndarray:
        return logit(self._data.sample.scores.astype(float, copy=False))

    def estimate_intercepts(self, warm_start: float = 0.0) -> list[Estimate | None]:
        """Estimate calibration-in-the-large: the intercept with the slope fixed at 1."""
        if self._is_empty:
            return [None] * self._strata.size
        z, y, strata = self._z, self._y, self._strata
        is_finite = (strata.sum(y) > 0) & (strata.sum(1 - y) > 0)
        if not is_finite.any():
            return [None] * strata.size
        if strata.codes is None:
            theta = np.array([[fit_logistic_intercept(z, y, self._weight, warm_start)]])
        else:
            features = strata.expand(is_finite)[None].astype(float)
            theta = fit_stratified_regressions(features, z, y, self._weight, strata)
        variance = self._compute_variances(theta[:, 0], np.ones(strata.size), None)
        return _build_intervals(theta[:, 0], variance[:, 0], is_finite)

    def estimate_slopes(
        self, warm_start: tuple[np.ndarray, float] | None = None
    ) -> tuple[list[Estimate | None], list[Estimate | None]]:
        """Estimate the slopes and their joint intercepts. `warm_start` is for a single stratum."""
        if self._is_empty or not (is_finite := self._find_overlap()).any():
            return [None] * self._strata.size, [None] * self._strata.size
        z, y, strata = self._z, self._y, self._strata
        center = strata.compute_mean(z, self._weight)
        if strata.codes is None:
            slope, value = fit_logistic_regression(z[None], y, self._weight, warm_start=warm_start)
            intercept = np.array([value])
        else:
            mask = strata.expand(is_finite)
            features = np.array([mask, (z - strata.expand(center)) * mask])
            value_at_center, slope = fit_stratified_regressions(
                features, np.zeros(len(z)), y, self._weight, strata
            ).T
            intercept = value_at_center - slope * center
        variance = self._compute_variances(intercept, slope, center)
        return (
            _build_intervals(slope, variance[:, 1], is_finite),
            _build_intervals(intercept, variance[:, 0], is_finite),
        )

    def _find_overlap(self) -> np.ndarray:
        """Return whether, in each stratum, no threshold separates the events from the others."""
        z, masks = self._z, (self._y < 1, self._y > 0)
        max_logits = np.array([self._strata.compute_max(z, mask) for mask in masks])
        min_logits = -np.array([self._strata.compute_max(-z, mask) for mask in masks])
        return np.asarray((max_logits > min_logits[::-1] + 1e-9).all(axis=0))

    def _compute_variances(
        self, intercept: np.ndarray, slope: np.ndarray, center: np.ndarray | None
    ) -> np.ndarray:
        """Compute the variances of `intercept` and, if it was fitted around `center`, of `slope`.

        They are from the inverse information if a stratum's rows are iid, or else the sandwich.
        """
        data, strata, z = self._fit_data, self._strata, self._z
        if not data.is_independent:  # aggregation mixes the clusters
            data, z = self._data, self._row_logits
        features, contrasts = np.ones((1, len(z))), np.ones((strata.size, 1, 1))
        if center is not None:
            features = np.array([features[0], z - strata.expand(center)])
            contrasts = np.eye(2) - center[:, None, None] * np.array([[0, 1], [0, 0]])
        logits = strata.expand(intercept) + strata.expand(slope) * z
        derivative = compute_logistic_variance(logits)
        information = strata.sum_outer_products(features, data.weight * derivative)
        iid_variance = np.asarray(np.vecdot(contrasts @ invert_information(information), contrasts))
        if data.is_iid:
            return iid_variance
        equation = EstimatingEquation.from_rates(
            data, features, sigmoid(logits), derivative, contrasts
        )
        variance = equation.estimate_variance()
        is_iid = np.isinf(variance.degrees_of_freedom) & (not data.sample.weights.has_importance)
        return np.where(is_iid, iid_variance, variance.inflate())


def _build_intervals(
    values: np.ndarray, variances: np.ndarray, is_finite: np.ndarray
) -> list[Estimate | None]:
    return [
        compute_wald_interval(value, variance) if has_value else None
        for value, variance, has_value in zip(values, variances, is_finite, strict=True)
    ]
