"""The saved distribution of a fit's scores, and the likelihood of a later batch under it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from calibrant.numerics.arrays import MAX_FINITE_SCORE, logit, sigmoid

_LEVELS = np.linspace(0, 1, 21)  # the minimum, every fifth percentile and the maximum
_TAIL_PROBABILITY = 0.002  # the assumed probability of a score beyond each fitted extreme
_BIN_COUNT = 8
_MIN_BIN_PROBABILITY = 1e-12
_MAX_EFFECTIVE_FITTED_ROWS = 2000  # beyond this, interpolation limits the accuracy of the CDF

# Each hypothesis pays a penalty, in units of log likelihood, for its free parameters.
_SHIFTS = np.linspace(-1.5, 1.5, 13)  # in standard deviations
_SHIFT_PENALTIES = 10 * _SHIFTS**2
"""For a shift that comes together with another scale or with a slice."""
_SLICE_PENALTY_PER_ROW, _MAX_SLICE_PENALTY = 0.1, 14.0
"""For a slice whose two bounds coincide with those of the other scale."""
_MIN_COMMON_SLICE_MASS = 0.05  # a slice with fewer of the fitted scores pays the log of the ratio
_MAX_DEVIANCE_PER_ROW = 0.2  # a hypothesis that fits worse is no explanation of the batch

type LogitConverter = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class ScoreDistribution:
    """The distribution of the finite scores of `row_count` rows."""

    quantiles: tuple[float, ...]
    """At evenly spaced levels, from the minimum to the maximum."""
    row_count: float

    @classmethod
    def from_scores(cls, x: np.ndarray, row_count: float) -> ScoreDistribution | None:
        """Compute the distribution of the scores `x`. Return None if none is finite."""
        values = sort_finite_scores(x)
        if len(values) == 0:
            return None
        indices = (_LEVELS * (len(values) - 1) + 0.5).astype(int)
        return cls(tuple(values[indices].tolist()), float(row_count))

    def merge(self, other: ScoreDistribution) -> ScoreDistribution:
        """Return the distribution of the rows of both."""
        knots, total = np.union1d(self.quantiles, other.quantiles), self.row_count + other.row_count
        row_counts = sum(
            np.interp(knots, part.quantiles, np.linspace(0, part.row_count, len(part.quantiles)), 0)
            for part in (self, other)
        )
        quantiles = np.interp(_LEVELS[1:-1] * total, row_counts, knots)
        return ScoreDistribution(tuple(np.r_[knots[0], quantiles, knots[-1]].tolist()), total)

    def compute_quantiles(self, *levels: float) -> list[float]:
        """Interpolate the quantiles at `levels`."""
        saved_levels = np.linspace(0, 1, len(self.quantiles))
        return np.interp(levels, saved_levels, self.quantiles).tolist()

    def compute_image_evidence(
        self, x: np.ndarray, to_logits: LogitConverter, other_to_logits: LogitConverter
    ) -> float:
        """Compute the log likelihood ratio of another scale against any shift or slice.

        The batch `x` has at least two distinct finite scores. `to_logits` converts from the fitted
        scale, and `other_to_logits` from the other one. Shifts are on the logit scale.
        """
        sorted_scores = sort_finite_scores(x)
        histogram, quantiles = _Histogram.from_sorted(sorted_scores), self.quantiles
        logit_quantiles = to_logits(np.array(quantiles))
        low, median, high = to_logits(np.array(self.compute_quantiles(0.25, 0.5, 0.75)))
        deviation = (high - low) / 1.35 or np.ptp(logit_quantiles) / 4
        if deviation == 0:
            return 0.0
        # The error of the fitted quantiles limits what a large batch can show.
        weight = 1 / (1 + len(sorted_scores) / min(self.row_count, _MAX_EFFECTIVE_FITTED_ROWS))
        effective_rows = weight * len(sorted_scores)

        def compute_cdfs(edges: np.ndarray, shifts: np.ndarray) -> np.ndarray:
            return _compute_cdf(logit_quantiles, edges - shifts[:, None])

        def compute_cost(
            cdfs: np.ndarray, mass: np.ndarray | float, penalties: np.ndarray
        ) -> float:
            cdfs = cdfs / np.maximum(mass, _MIN_BIN_PROBABILITY)
            return float((weight * histogram.compute_deviance(cdfs) + penalties).min())

        shifts = deviation * _SHIFTS
        image_cost = compute_cost(
            compute_cdfs(other_to_logits(histogram.edges), shifts), 1, _SHIFT_PENALTIES
        )
        if image_cost > len(histogram.counts) + _MAX_DEVIANCE_PER_ROW * effective_rows:
            return 0.0

        edges, batch_logits = to_logits(histogram.edges), to_logits(sorted_scores)
        drifts = np.append(shifts, np.median(batch_logits) - median)
        drift_penalties = (drifts / max(deviation, 1)) ** 2 / 2
        costs = [compute_cost(compute_cdfs(edges, drifts), 1, drift_penalties)]
        cdfs = compute_cdfs(edges, shifts)
        masses = np.maximum(cdfs[:, -1:] - cdfs[:, :1], _MIN_BIN_PROBABILITY)
        slice_penalty = min(_SLICE_PENALTY_PER_ROW * effective_rows, _MAX_SLICE_PENALTY)
        slice_penalty += max(math.log(_MIN_COMMON_SLICE_MASS / masses.item(len(shifts) // 2)), 0)
        costs.append(compute_cost(cdfs, masses, _SHIFT_PENALTIES + slice_penalty))
        if batch_logits[0] * batch_logits[-1] >= 0:  # a bound at a probability of 0.5 is common
            negative_mass = compute_cdfs(np.zeros(1), shifts)
            mass = negative_mass if batch_logits[0] < 0 else 1 - negative_mass
            costs.append(compute_cost(cdfs, mass, 4 * _SHIFT_PENALTIES))
        return min(costs) - image_cost


def sort_finite_scores(x: np.ndarray) -> np.ndarray:
    """Return the finite elements of `x` in ascending order, as float64."""
    values = x.astype(float).ravel()
    values.sort()
    if len(values) and -MAX_FINITE_SCORE < values.item(0) <= values.item(-1) < MAX_FINITE_SCORE:
        return values
    return values[np.abs(values) < MAX_FINITE_SCORE]


def _compute_cdf(quantiles: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Estimate the distribution function at `x`, from `quantiles` that are not all equal.

    Its logit is piecewise linear, and the tails beyond the extremes are exponential.
    """
    levels = logit(np.linspace(0, 1, len(quantiles)).clip(_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY))
    low, high = quantiles[0], quantiles[-1]
    tail_slope = (levels[-1] - levels[0]) / (high - low)
    return sigmoid(np.interp(x, quantiles, levels) + tail_slope * (x - x.clip(low, high)))


class _Histogram(NamedTuple):
    """A batch in bins of about equal size. No edge equals a score, so ties stay in one bin."""

    edges: np.ndarray
    counts: np.ndarray

    @classmethod
    def from_sorted(cls, x: np.ndarray) -> _Histogram:
        """Bin the ascending scores `x`, which have at least two distinct values."""
        values, starts = np.unique(x, return_index=True)
        padded = np.r_[2 * values[0] - values[1], values, 2 * values[-1] - values[-2]]
        edges, starts = (padded[:-1] + padded[1:]) / 2, np.append(starts, len(x))
        cuts = np.unique(starts.searchsorted(np.linspace(0, len(x), _BIN_COUNT + 1)))
        return cls(edges[cuts], np.diff(starts[cuts]))

    def compute_deviance(self, cdfs: np.ndarray) -> np.ndarray:
        """Compute half the multinomial deviance of the counts under each row of `cdfs`."""
        expected = np.diff(cdfs).clip(_MIN_BIN_PROBABILITY) * self.counts.sum()
        return np.log(self.counts / expected) @ self.counts
