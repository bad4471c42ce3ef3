"""A binary sample prepared for the smooth methods: finite logits and a bounded row count."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from calibrant.numerics.aggregation import AggregatedRows, aggregate_on_grid
from calibrant.numerics.arrays import to_numpy
from calibrant.numerics.blocks import reduce_blocks
from calibrant.validation.sample import Sample, Weights
from calibrant.validation.scales import LOGIT

MAX_UNAGGREGATED_ROWS = 50_000  # aggregating a larger sample changes a parameter by about 1e-7


@dataclass(frozen=True)
class LogitSample:
    """A `sample` of float64 logits in [`min_logit`, `max_logit`], outcomes and explicit weights."""

    sample: Sample
    min_logit: np.ndarray
    max_logit: np.ndarray

    @classmethod
    def from_sample(cls, sample: Sample, by_outcome: bool = True) -> LogitSample:
        """Convert `sample` to clipped logits. `by_outcome` is passed to `aggregate_on_grid`."""
        low, high = compute_clip_bounds(sample)
        to_logits = partial(sample.scale.to_logits, low=low, high=high)
        logit_range = tuple(to_logits(np.array(sample.score_range)).tolist())
        rows, weights = None, sample.weights
        if len(sample) > MAX_UNAGGREGATED_ROWS:
            rows = aggregate_on_grid(
                to_logits,
                logit_range,
                sample.scores,
                sample.y,
                weights.values,
                weights.squares,
                by_outcome,
            )
        if rows is None:
            rows = AggregatedRows(
                to_logits(to_numpy(sample.scores)),
                sample.y.astype(float),
                weights.to_array(),
                weights.squares,
            )
        z, y, row_weights, squared_weights = rows
        weights = Weights(len(z), row_weights, squared_weights)
        sample = replace(
            sample,
            scores=z,
            y=y,
            scale=LOGIT,
            score_range=logit_range,
            weights=weights,
            follow_up=None,
        )
        return cls(sample, np.array(low), np.array(high))

    def detect_separation(self) -> int:
        """Detect perfect separation, for which logistic regression has no finite optimum.

        Return 1 if a threshold has all positives above it and all negatives below, and −1 for the
        reverse. Return 0 otherwise, including for a constant score.
        """
        z, y = self.sample.scores, self.sample.y
        positives, negatives = z.compress(y > 0), z.compress(y < 1)
        return int(negatives.max() <= positives.min()) - int(positives.max() <= negatives.min())


def compute_clip_bounds(sample: Sample) -> tuple[float, float]:
    """Compute the finite logits to which probabilities of 0 and 1 are clipped.

    If `sample` contains such a score, its bound is one logit beyond the most extreme interior
    score. A random forest's 0 only means the fewest votes, and at −700 it would dominate the fit.
    Otherwise the bound is the scale's default, which clips no score.
    """
    lower_bound, upper_bound = sample.scale.bounds
    min_logit, max_logit = sample.scale.logit_clip_bounds
    if sample.score_range[0] > lower_bound and sample.score_range[1] < upper_bound:
        return min_logit, max_logit

    def compute_interior_extremes(block: np.ndarray) -> np.ndarray:
        block = to_numpy(block).astype(float, copy=False)
        interior = block.compress((block > lower_bound) & (block < upper_bound))
        # The minimum is negated so that np.maximum combines both extremes.
        return np.array([-interior.min(initial=upper_bound), interior.max(initial=lower_bound)])

    extremes: np.ndarray = reduce_blocks(
        compute_interior_extremes, sample.scores, combine=np.maximum
    )
    min_interior_logit, max_interior_logit = sample.scale.to_logits(extremes * [-1, 1])
    if sample.score_range[0] <= lower_bound:
        min_logit = max(min_logit, min(min_interior_logit, -2.0) - 1)
    if sample.score_range[1] >= upper_bound:
        max_logit = max(max_interior_logit, 2.0) + 1
    return float(min_logit), float(max_logit)
