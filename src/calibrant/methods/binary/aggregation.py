"""Aggregate a binary sample into a few hundred bins, so that fitting time is independent of n."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.special import expit, logit

from calibrant.numerics.isotonic import group_tied_scores
from calibrant.stats.regression import fit_logistic_regression
from calibrant.stats.strata import StratifiedSample
from calibrant.validation.logit_sample import LogitSample
from calibrant.validation.sample import Sample
from calibrant.validation.scales import Scale

BIN_RESOLUTION = 100  # a bin spans at most 1/100 of the rows, and of the compressed score range
BLOCK_RESOLUTION = 200  # a merged isotonic block spans at most 1/200 of the range of the fit
HALF_INFORMATION_SAMPLE_SIZE = 10  # the Kish effective sample size at which weights are halved
MAX_RARE_EVENT_COUNT = 50  # effective events, beyond which they show the tail of their weights
EXTRAPOLATION_MARGIN = 3.0  # logits by which the grid extends beyond the observed scores


@dataclass(frozen=True)
class AggregatedScores:
    """Bins in ascending order of `z`: the logit of a probability, or any other score unchanged."""

    scale: Scale
    z: np.ndarray
    counts: np.ndarray
    """The effective number of observations in each bin."""
    event_rates: np.ndarray
    value_range: tuple[float, float]
    clip_bounds: tuple[float, float]
    """The values of `z` that replace the lower and upper bounds of the scale."""
    source: AggregatedScores | None = field(default=None, repr=False)
    """The finer bins that were merged into these, or None if no bins were merged."""

    @classmethod
    def from_sample(cls, sample: Sample) -> AggregatedScores:
        """Aggregate `sample` by distinct score, and merge adjacent bins if there are too many."""
        logits = LogitSample.from_sample(sample, by_outcome=False)
        rows = logits.sample
        z, _, counts, rates = group_tied_scores(rows.scores, rows.y, rows.weights.values)
        if rows.weights.has_importance:
            counts = counts * _estimate_information_ratio(rows, z, counts)
        clip_bounds = float(logits.min_logit), float(logits.max_logit)
        bins = cls(sample.scale, z, counts, rates.clip(0, 1), rows.score_range, clip_bounds)
        return bins._merge_bins() if len(z) > 2 * BIN_RESOLUTION else bins

    def _merge_bins(self) -> AggregatedScores:
        """Merge adjacent bins, limiting each result's width in rank and in compressed value."""
        starts = _find_integer_crossings(
            BIN_RESOLUTION * self.quantile_rank,
            BIN_RESOLUTION * _rescale_to_unit_interval(self.compress(self.z)),
        )
        min_z, max_z = self.z[starts], self.z[np.append(starts[1:], 0) - 1]
        counts, z_sums, event_sums = (
            np.add.reduceat(self.counts * values, starts)
            for values in (1, self.z, self.event_rates)
        )
        z, rates = (z_sums / counts).clip(min_z, max_z), (event_sums / counts).clip(0, 1)
        return replace(self, z=z, counts=counts, event_rates=rates, source=self)

    @property
    def unmerged(self) -> AggregatedScores:
        """The same observations in the finest available bins."""
        return self.source or self

    @cached_property
    def block_starts(self) -> np.ndarray:
        """The index in `unmerged` of each isotonic block, after merging nearly equal blocks."""
        result = isotonic_regression(
            self.unmerged.event_rates, weights=self.unmerged.counts, increasing=self.direction > 0
        )
        starts = result.blocks[:-1]
        # After the arcsine square root transform, equal errors cost equal log loss at any rate.
        angles = np.arcsin(np.sqrt(result.x[starts].clip(0, 1)))
        return starts[_find_integer_crossings(BLOCK_RESOLUTION * _rescale_to_unit_interval(angles))]

    @cached_property
    def block_bounds(self) -> np.ndarray:
        """The minimum and maximum `z` of each isotonic block, interleaved."""
        last_indices = np.append(self.block_starts[1:], 0) - 1
        return self.unmerged.z[np.column_stack([self.block_starts, last_indices]).ravel()]

    @cached_property
    def proportion(self) -> np.ndarray:
        """The proportion of the observations in each bin."""
        return self.counts / self.counts.sum()

    @cached_property
    def quantile_rank(self) -> np.ndarray:
        """The proportion of the observations below the midpoint of each bin."""
        return _compute_quantile_ranks(self.counts)

    @cached_property
    def prevalence(self) -> float:
        """The overall event rate, clipped to the open interval (0, 1)."""
        return float((self.proportion @ self.event_rates).clip(1e-12, 1 - 1e-12))

    @cached_property
    def direction(self) -> int:
        """1 if the event rate increases with the score, or else −1, by a rank trend test.

        Probabilities and logits get −1 only if the trend is below −2 standard errors.
        """
        centered_rank = self.quantile_rank - 0.5
        trend = self.counts @ (centered_rank * (self.event_rates - self.prevalence))
        variance = self.counts @ centered_rank**2 * self.prevalence * (1 - self.prevalence)
        return -1 if trend < -(1e-6 if self.scale.is_ranking_only else 2) * np.sqrt(variance) else 1

    @cached_property
    def _center_and_unit(self) -> tuple[float, float]:
        """(0, 1) for logits; for ranking scores, the median and a third of the 20-80% range."""
        if not self.scale.is_ranking_only:
            return 0.0, 1.0
        low, median, high = np.interp([0.2, 0.5, 0.8], self.quantile_rank, self.z).tolist()
        unit = max((high - low) / 3, 1e-12 * abs(median), 1e-300) if len(self.z) > 1 else 1.0
        return median, unit

    def standardize(self, z: np.ndarray) -> np.ndarray:
        """Center and scale ranking scores `z` to the typical range of logits; keep logits."""
        center, unit = self._center_and_unit
        return (z - center).clip(-1e100 * unit, 1e100 * unit) / unit

    def compress(self, z: np.ndarray) -> np.ndarray:
        """Standardize `z` and apply 2 arcsinh(z / 2): linear near 0, logarithmic in the tails."""
        return 2 * np.arcsinh(self.standardize(z) / 2)

    @cached_property
    def grid(self) -> np.ndarray:
        """The `z` values at which models are evaluated: bins, block bounds and regular points."""
        center, unit = self._center_and_unit
        margin = max(EXTRAPOLATION_MARGIN * unit, 1e-6 * max(map(abs, self.value_range)))
        bounds = np.clip(
            [self.value_range[0] - margin, self.value_range[1] + margin], *self.clip_bounds
        )
        low, high = self.compress(bounds)
        points = center + 2 * unit * np.sinh(np.linspace(low, high, BIN_RESOLUTION)[1:-1] / 2)
        # A regular point very close to a knot would add only rounding error.
        knots = np.unique(np.concatenate([self.z, self.block_bounds, bounds]))
        next_indices = knots.searchsorted(points).clip(1, len(knots) - 1)
        distances = np.minimum(points - knots[next_indices - 1], knots[next_indices] - points)
        return np.union1d(knots, points[distances > 1e-6 * unit])

    @cached_property
    def grid_indices(self) -> np.ndarray:
        """The index of each bin in `grid`."""
        return self.grid.searchsorted(self.z)


def _find_integer_crossings(*sequences: np.ndarray) -> np.ndarray:
    """Return 0 and each index at which one of the increasing `sequences` reaches a new integer."""
    # Values often equal an integer exactly, so 1e-7 keeps rounding error from moving an index.
    crossings = [values.searchsorted(np.arange(values[-1] + 1e-7) - 1e-7) for values in sequences]
    return np.unique(np.concatenate([[0], *crossings]))


def _rescale_to_unit_interval(values: np.ndarray) -> np.ndarray:
    """Rescale monotone `values` linearly, so that the first is 0 and the last is 1."""
    return (values - values[0]) / ((values[-1] - values[0]) or 1)


def _compute_quantile_ranks(weight: np.ndarray) -> np.ndarray:
    return (weight.cumsum() - weight / 2) / weight.sum()


def _estimate_information_ratio(sample: Sample, z: np.ndarray, weight: np.ndarray) -> float:
    """Estimate the effective observations per unit of weight, from a logistic fit on ranks.

    `z` and `weight` are the distinct scores of `sample` and their weight sums.
    """
    ranks = np.interp(sample.scores, z, _compute_quantile_ranks(weight))
    rank_logits = logit(ranks.clip(0.002, 0.998))
    (slope,), intercept = fit_logistic_regression(
        rank_logits[None], sample.compute_platt_targets(), sample.weights.to_array()
    )
    p = expit(slope * rank_logits + intercept)
    ratio = sample.compute_information_ratio(sample.y * (1 - p) ** 2 + (1 - sample.y) * p**2)
    # The sandwich estimate is asymptotic. If a few rows have most of the weight, it counts each of
    # them as several identical observations, so it is discounted.
    concentration = (
        sample.weights.to_squared_array().sum() / sample.total_weight**2 - 1 / sample.total_weight
    )
    ratio /= 1 + HALF_INFORMATION_SAMPLE_SIZE * concentration
    # With few events, it is also too high whenever no event happens to have a large weight. So it
    # moves halfway to the ratio under `WeightModel`, which alone would undercorrect large errors.
    # That model needs each row's weight, so it is limited to samples too small to be summarized.
    data, variance = StratifiedSample(sample.with_probabilities(p)), (p * (1 - p)).clip(1e-12)
    information = sample.compute_null_information_ratio() * sample.class_totals.min()
    if (strength := min(2 - 2 * information / MAX_RARE_EVENT_COUNT, 1)) > 0:
        strength *= data.weight_model.strength.item()
        null_ratio = data.weight @ variance / (data.weight_model.null_squares @ variance)
        ratio *= min(null_ratio / ratio, 1) ** (strength / 2)
    return float(ratio)
