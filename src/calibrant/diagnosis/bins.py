"""Aggregation of a binary sample into a few hundred narrow probability bins.

The diagnostics operate on these bins instead of rows. With importance weights, each bin also has a
smoothed mean weight for each outcome, from which its design effect is computed.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from calibrant.diagnosis.group_sums import Grouping, GroupSums, choose_grouping
from calibrant.numerics.arrays import MIN_POSITIVE_FLOAT64, logit, sigmoid
from calibrant.numerics.bins import compute_quantile_edges
from calibrant.stats.intervals import compute_wilson_interval
from calibrant.stats.sandwich import compute_variance_inflation
from calibrant.stats.strata import StratifiedSample
from calibrant.validation.sample import Sample

MAX_ABS_LOGIT = 36.0
"""The logit of 1 − 2⁻⁵². The log loss clips more extreme probabilities."""

_QUANTILE_COUNT = 256
_EDGE_LOGITS = np.union1d(np.arange(-12, 12, 1 / 8), np.arange(-MAX_ABS_LOGIT, MAX_ABS_LOGIT))
# The outer edges put probabilities of exactly 0 and 1 in separate bins.
_FIXED_EDGES = np.concatenate([[0.0, MIN_POSITIVE_FLOAT64], sigmoid(_EDGE_LOGITS), [1.0]])
_ARRAY_FIELDS = ("low", "high", "p", "rate", "weight", "squared_weight", "mean_weight")

# The effective sample size per step of the step functions that smooth the mean weights. Smaller
# steps gave false positive rates of up to 13% in simulations with log-normal weights.
_TREND_STEP_SIZE, _OUTCOME_STEP_SIZE = 600, 200


class SortedSample(StratifiedSample):
    """A binary sample of float64 scores and outcomes, in ascending order of probability."""

    @cached_property
    def grouping(self) -> Grouping | None:
        """The groups that the bins are summed by. None if the rows are independent."""
        return choose_grouping(self)


def sort_by_probability(sample: Sample, parent: StratifiedSample | None = None) -> SortedSample:
    """Sort a binary `sample`, which is a segment of `parent` if that is given."""
    p, y = sample.scores.astype(float, copy=False), sample.y
    row_arrays = sample.weights.values, sample.groups, sample.times, sample.follow_up
    if all(array is None for array in row_arrays) and (
        y.dtype.kind != "f" or ((y == 0) | (y == 1)).all()
    ):
        # Non-negative floats sort like their bit patterns. Shifting out the sign bit frees one bit
        # for the outcome, which avoids an argsort.
        sort_keys = p.view(np.uint64) << 1
        sort_keys |= y == 1
        sort_keys.sort()
        p, y = (sort_keys >> 1).view(float), (sort_keys & 1).astype(float)
        return SortedSample(replace(sample, scores=p, y=y, segments=None), parent=parent)
    order = p.argsort()
    sample = replace(
        sample,
        scores=p.take(order),
        y=y.take(order).astype(float),
        weights=sample.weights.take(order, len(order)),
        segments=None,
        groups=None if sample.groups is None else sample.groups.take(order),
        times=None if sample.times is None else sample.times.take(order),
        follow_up=sample.follow_up and sample.follow_up.take(order),
    )
    return SortedSample(sample, parent=parent)


@dataclass(frozen=True, eq=False)
class ProbabilityBins:
    """Statistics of disjoint probability bins, in ascending order along the last axis."""

    low: np.ndarray
    """The minimum probability."""
    high: np.ndarray
    """The maximum probability."""
    p: np.ndarray
    """The mean probability, which a rounding correction can move outside [`low`, `high`]."""
    rate: np.ndarray
    """The mean outcome."""
    weight: np.ndarray
    """Σ w."""
    squared_weight: np.ndarray
    """Σ w² of the non-events and of the events, with shape (2, n_bins)."""
    mean_weight: np.ndarray
    """Σ w² / Σ w of the non-events and of the events, smoothed over neighboring bins."""
    groups: GroupSums | None

    @classmethod
    def from_sample(cls, data: SortedSample) -> ProbabilityBins:
        """Bin `data` at its quantiles and at fixed logits."""
        p, weight = data.sample.scores, data.sample.weights.values
        quantile_edges = compute_quantile_edges(
            p, None if weight is None else weight.cumsum(), _QUANTILE_COUNT
        )
        return cls.from_edges(data, np.concatenate([quantile_edges, _FIXED_EDGES]))

    @classmethod
    def from_edges(cls, data: SortedSample, edges: np.ndarray) -> ProbabilityBins:
        """Bin `data` at the lower `edges`, which include 0. Empty bins are omitted."""
        starts = np.sort(data.sample.scores.searchsorted(edges))
        stops = np.concatenate([starts[1:], [len(data.sample)]])
        return cls.from_start_indices(data, starts[starts < stops])

    @classmethod
    def from_start_indices(cls, data: SortedSample, starts: np.ndarray) -> ProbabilityBins:
        """Bin `data`, with one bin beginning at each row index in `starts`."""
        sample = data.sample
        p, y, weight = sample.scores, sample.y, sample.weights.values
        stops = np.append(starts[1:], len(p))

        def sum_bins(values: np.ndarray, weight: np.ndarray | None) -> np.ndarray:
            return np.add.reduceat(values if weight is None else values * weight, starts)

        weight_sum = (stops - starts).astype(float) if weight is None else sum_bins(weight, None)
        low, high, events = p[starts], p[stops - 1], sum_bins(y, weight)
        if (squares := sample.weights.squares) is None:
            squared_weight = np.array([weight_sum - events, events])
            mean_weight = np.ones((2, len(starts)))
        else:
            squared_weight = np.array([sum_bins(1 - y, squares), sum_bins(y, squares)])
            outcome_weight = np.array([sum_bins(1 - y, weight), events])
            if (censoring := sample.censoring) is None:
                mean_weight = _estimate_mean_weights(outcome_weight, squared_weight, data)
            else:  # the trend that censoring causes is known, so only the rest is smoothed
                trend = sum_bins(censoring.event_factor * censoring.design_effect, weight)
                trend /= weight_sum
                rest = _estimate_mean_weights(outcome_weight, squared_weight / trend, data)
                # Rows that were all censored early have small weights, but no information.
                floor = np.average(rest, axis=1, weights=weight_sum, keepdims=True) / 2
                mean_weight = trend * np.maximum(rest, floor)
            if data.has_heavy_weights:
                shortfall = _compute_null_mean_weights(data, starts) - mean_weight
                mean_weight += data.weight_model.strength * shortfall.clip(0)
        groups = None
        if data.grouping is not None:
            groups = GroupSums.from_grouping(data, data.grouping, stops - starts)
            mean_weight = np.maximum(
                mean_weight, groups.compute_min_design_effect(data.max_burst_fraction.item())
            )
        return cls(
            low=low,
            high=high,
            p=(sum_bins(p, weight) / weight_sum).clip(low, high),
            rate=(events / weight_sum).clip(0, 1),
            weight=weight_sum,
            squared_weight=squared_weight,
            mean_weight=mean_weight,
            groups=groups,
        )

    def count_rows(self, data: SortedSample) -> np.ndarray:
        """Count the rows in each bin, given the `data` that the bins were built from."""
        return np.diff(data.sample.scores.searchsorted(self.low), append=len(data.sample))

    def compute_design_effect(self, true_rate: np.ndarray) -> np.ndarray:
        """Compute each bin's design effect due to weights, if its event rate is `true_rate`.

        It is the expected sandwich variance Σ w² (y − p)² divided by the binomial variance. It is
        valid for outcome-dependent weights, and for bins without events.
        """
        return true_rate * self.mean_weight[0] + (1 - true_rate) * self.mean_weight[1]

    @cached_property
    def effective_size(self) -> np.ndarray:
        """Each bin's effective sample size, assuming calibration and independent rows."""
        return self.weight / self.compute_design_effect(self.p)

    @cached_property
    def variance(self) -> np.ndarray:
        """The binomial variance at `effective_size`: about the event count, if events are rare."""
        return self.effective_size * self.p * (1 - self.p)

    @cached_property
    def proportion(self) -> np.ndarray:
        """Each bin's fraction of the total weight."""
        return self.weight / self.weight.sum()

    @cached_property
    def balanced_weight(self) -> np.ndarray:
        """The mean of `proportion` and normalized `variance`, which upweights rare events."""
        total = self.variance.sum()
        return (self.proportion + self.variance / total) / 2 if total > 0 else self.proportion

    @cached_property
    def logits(self) -> np.ndarray:
        """The logit of `p`, clipped to ±`MAX_ABS_LOGIT`."""
        return logit(self.p).clip(-MAX_ABS_LOGIT, MAX_ABS_LOGIT)

    @cached_property
    def is_zero_or_one(self) -> np.ndarray:
        """The mask of bins whose probability is exactly 0 or 1."""
        return (self.p == 0) | (self.p == 1)

    @cached_property
    def interior(self) -> ProbabilityBins:
        """The bins whose probability is strictly between 0 and 1."""
        return self.take(~self.is_zero_or_one) if self.is_zero_or_one.any() else replace(self)

    @property
    def has_impossible_outcome(self) -> bool:
        """Whether an outcome occurred that had a probability of exactly 0."""
        return bool((self.rate != self.p)[self.is_zero_or_one].any())

    @property
    def has_outcome_dependent_weights(self) -> bool:
        """Whether the outcomes' mean weights differ by a factor over 1.5, as after downsampling."""
        return bool((self.mean_weight.max(axis=0) > 1.5 * self.mean_weight.min(axis=0)).any())

    def remove_rounding_correction(self) -> ProbabilityBins:
        """Return the bins with the model's own probabilities, for display."""
        return replace(self, p=self.p.clip(self.low, self.high))

    def remove_sampling_weights(self) -> ProbabilityBins:
        """Return unweighted bins, with probabilities corrected for case-control sampling.

        Retaining one non-event in 20 multiplies the odds by 20. A likelihood ratio test on these
        bins is exact under such sampling, whereas a test on weighted rates is only asymptotic.
        """
        non_event_weight, event_weight = self.mean_weight
        non_event_count = self.weight * (1 - self.rate) / non_event_weight
        event_count = self.weight * self.rate / event_weight
        p = self.p * non_event_weight / (self.p * non_event_weight + (1 - self.p) * event_weight)
        total_count = non_event_count + event_count
        return ProbabilityBins(
            low=p,
            high=p,
            p=p,
            rate=event_count / total_count,
            weight=total_count,
            squared_weight=np.array([non_event_count, event_count]),
            mean_weight=np.ones_like(self.mean_weight),
            groups=None
            if self.groups is None
            else self.groups.rescale_by_outcome(1 / non_event_weight, 1 / event_weight),
        ).take(p.argsort(kind="stable"))

    def compute_rate_effective_size(self) -> np.ndarray:
        """Compute the effective sample size of each observed rate, given weights and groups."""
        size = self.weight / self.compute_design_effect(self.rate)
        if self.groups is None:
            return size
        clustered_size, degrees_of_freedom = self.groups.compute_effective_sizes()
        return np.minimum(
            size, clustered_size / compute_variance_inflation(np.maximum(degrees_of_freedom, 1))
        )

    def compute_rate_interval(self) -> np.ndarray:
        """Compute the bounds of each rate's 95% Wilson interval, with shape (2, n_bins)."""
        return compute_wilson_interval(self.rate, self.compute_rate_effective_size())

    def take(self, indices: np.ndarray) -> ProbabilityBins:
        """Select bins by integer `indices` or a boolean mask."""
        arrays = {name: getattr(self, name)[..., indices] for name in _ARRAY_FIELDS}
        return ProbabilityBins(
            **arrays, groups=None if self.groups is None else self.groups.take(indices)
        )

    def merge(
        self, sizes: np.ndarray, bin_count: int, weight: np.ndarray, max_logit_range: float = np.inf
    ) -> ProbabilityBins:
        """Merge neighbors into `bin_count` bins with equal sums of `sizes`, averaging by `weight`.

        Bins with a probability of exactly 0 or 1 are not merged. A bin is split at 0.5 if it would
        extend over half of `max_logit_range` on both sides of it.
        """
        new_indices = _assign_equal_weight_bins(sizes, bin_count) + (self.p > 0) + (self.p == 1)
        if max_logit_range < np.inf:
            lower, upper = (
                new_indices[sign * self.logits > max_logit_range / 2] for sign in (-1, 1)
            )
            if len(lower) and len(upper) and lower[-1] == upper[0]:
                new_indices += self.p > 0.5
        starts = np.flatnonzero(np.append(True, new_indices[1:] != new_indices[:-1]))
        weight_sum = np.add.reduceat(weight, starts)
        p, rate, mean_weight = (
            np.add.reduceat(values * weight, starts, axis=-1) / weight_sum
            for values in (self.p, self.rate, self.mean_weight)
        )
        return ProbabilityBins(
            low=self.low[starts],
            high=np.maximum.reduceat(self.high, starts),
            p=p.clip(np.minimum.reduceat(self.p, starts), np.maximum.reduceat(self.p, starts)),
            rate=rate.clip(0, 1),
            weight=weight_sum,
            squared_weight=np.add.reduceat(self.squared_weight, starts, axis=1),
            mean_weight=mean_weight,
            groups=None if self.groups is None else self.groups.rescale(weight).merge_bins(starts),
        )


def _assign_equal_weight_bins(weights: np.ndarray, bin_count: int) -> np.ndarray:
    """Assign consecutive items to `bin_count` quantile bins, by their cumulative mid-weight."""
    midpoints = (weights.cumsum() - weights / 2) / (weights.sum() or 1.0)
    return np.maximum.accumulate((midpoints * (bin_count - 1e-9)).astype(np.intp))


def _estimate_mean_weights(
    weight: np.ndarray, squared_weight: np.ndarray, data: SortedSample
) -> np.ndarray:
    """Smooth Σ w² / Σ w along the bins. The arrays have shape (2, n_bins), one row per outcome.

    A trend common to both outcomes is fitted first. Each outcome then deviates from it at a
    resolution that depends on its own sample size, because overfitting would bias the test.
    """
    if not squared_weight.any(axis=1).all():  # impute an absent outcome's weights from the other's
        ratio = data.weight_ratio
        scale = np.array([[1], [ratio]] if squared_weight[0].any() else [[1 / ratio], [1]])
        weight, squared_weight = weight.sum(axis=0) * scale, squared_weight.sum(axis=0) * scale**2
    effective_size = np.divide(
        weight**2, squared_weight, out=np.zeros_like(weight), where=squared_weight > 0
    )
    trend = _fit_weight_trend(weight, squared_weight, effective_size.sum(axis=0))
    return np.array(
        [
            _fit_outcome_weights(trend, weight[y], squared_weight[y], effective_size[y])
            for y in (0, 1)
        ]
    )


def _compute_null_mean_weights(data: SortedSample, starts: np.ndarray) -> np.ndarray:
    """Compute each outcome's mean weight under `data.weight_model`, smoothed over the bins."""
    p, model = data.sample.scores, data.weight_model
    information = data.weight * (p * (1 - p)).clip(1e-100)
    weight, squared_weight, total, *sums = (
        np.add.reduceat(values, starts)
        for values in (
            data.weight,
            model.null_squares,
            information,
            *(information * weight for weight in model.outcome_weights),
        )
    )
    size = weight**2 / squared_weight.clip(1e-300)
    step_count = weight.sum() ** 2 / squared_weight.sum() / _TREND_STEP_SIZE
    return np.array([_compute_stepwise_ratio(x, total, size, step_count) for x in sums])


def _fit_weight_trend(
    weight: np.ndarray, squared_weight: np.ndarray, effective_size: np.ndarray
) -> np.ndarray:
    """Fit Σ w² ≈ Σ w × level[outcome] × trend[bin] by alternating updates, and return the trend."""
    trend, step_count = np.ones(len(effective_size)), effective_size.sum() / _TREND_STEP_SIZE
    for _ in range(3):
        level = squared_weight.sum(axis=1) / (weight @ trend)
        trend = _compute_stepwise_ratio(
            (1 / level) @ squared_weight, weight.sum(axis=0), effective_size, step_count
        )
    return trend


def _fit_outcome_weights(
    trend: np.ndarray, weight: np.ndarray, squared_weight: np.ndarray, effective_size: np.ndarray
) -> np.ndarray:
    """Fit one outcome's mean weights as `trend` times a step function, in the observed range."""
    step_count = weight.sum() ** 2 / squared_weight.sum() / _OUTCOME_STEP_SIZE
    observed_weights = squared_weight[squared_weight > 0] / weight[squared_weight > 0]
    factor = _compute_stepwise_ratio(squared_weight, weight * trend, effective_size, step_count)
    return (trend * factor).clip(observed_weights.min(), observed_weights.max())


def _compute_stepwise_ratio(
    numerator: np.ndarray, denominator: np.ndarray, sizes: np.ndarray, step_count: float
) -> np.ndarray:
    """Compute Σ `numerator` / Σ `denominator` over each bin's step. Steps have equal Σ `sizes`."""
    step_indices = _assign_equal_weight_bins(sizes, int(np.clip(step_count, 1, 32)))
    numerator = np.bincount(step_indices, numerator)
    denominator = np.bincount(step_indices, denominator)
    ratio = np.full(len(numerator), numerator.sum() / denominator.sum())  # default for empty steps
    return np.divide(numerator, denominator, out=ratio, where=(numerator > 0) & (denominator > 0))[
        step_indices
    ]
