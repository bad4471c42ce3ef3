"""Tied probabilities, which result from rounding, discrete scores or duplicated cases."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from calibrant.diagnosis.bins import ProbabilityBins, SortedSample
from calibrant.validation.sample import Sample

_MIN_SEPARATE_BIN_COUNT = 20  # a probability with this many observations gets a separate bin
_MAX_ROUNDING_STEPS = 10**5  # steps from 0 to 1; float32 cannot resolve a finer rounding


class TiedRuns(NamedTuple):
    """The runs of equal probabilities in a sample that is sorted by probability."""

    starts: np.ndarray
    observation_counts: np.ndarray

    @classmethod
    def from_sample(cls, sample: Sample) -> TiedRuns | None:
        """Find the runs, or return None if `sample` has neither ties nor counts."""
        is_distinct, counts = sample.scores[1:] != sample.scores[:-1], sample.weights.counts
        if counts is None and is_distinct.all():
            return None
        starts = np.flatnonzero(np.append(True, is_distinct))
        return cls(
            starts,
            np.diff(starts, append=len(sample))
            if counts is None
            else np.add.reduceat(counts, starts),
        )

    def split_bins(self, data: SortedSample, bins: ProbabilityBins) -> ProbabilityBins:
        """Split `bins` so that each frequent probability has a separate bin."""
        is_frequent = self.observation_counts >= _MIN_SEPARATE_BIN_COUNT
        starts = np.union1d(
            data.sample.scores.searchsorted(bins.low),
            self.starts[is_frequent | np.roll(is_frequent, 1)],
        )
        if len(starts) == len(bins.low):
            return bins
        return ProbabilityBins.from_start_indices(data, starts)


def detect_rounding_step(p: np.ndarray) -> float:
    """Return the step to which `p` was rounded, capped at 0.1, or 0 if it was not rounded."""
    steps = p.astype(float) * _MAX_ROUNDING_STEPS
    if np.abs(steps - steps.round()).max() > 0.01:
        return 0.0
    common_divisor = np.gcd.reduce(steps.round().astype(int), initial=_MAX_ROUNDING_STEPS)
    return min(float(common_divisor) / _MAX_ROUNDING_STEPS, 0.1)


def apply_rounding_correction(bins: ProbabilityBins, max_ici_change: float) -> ProbabilityBins:
    """Move rounded probabilities of 0 and 1 toward their observed rates, by up to half a step.

    Each move changes the mean absolute error by at most `max_ici_change`, so that rounding which
    causes a larger error is still reported as miscalibration. The bins' bounds are unchanged, so
    `ProbabilityBins.remove_rounding_correction` can restore the model's probabilities.
    """
    indices = np.flatnonzero(bins.is_zero_or_one & (bins.rate != bins.p))
    if len(indices) == 0 or not (step := detect_rounding_step(np.append(bins.low, bins.high))):
        return bins
    max_shift = np.minimum(step / 2, max_ici_change / bins.proportion[indices])
    p = bins.p.copy()
    p[indices] = bins.rate[indices].clip(p[indices] - max_shift, p[indices] + max_shift)
    return replace(bins, p=p)
