"""Sets of dependent rows: the user's groups, and overlapping windows of time.

The sum of squared window totals, divided by the window length, is Newey and West's (1987) variance
with the Bartlett kernel. So serial correlation uses the same estimator as groups.
"""

from typing import NamedTuple

import numpy as np

from calibrant.stats.partition import Partition

MAX_TIME_STEPS = 1000
"""More distinct times are merged, so that a window spans a useful part of a dense series."""
_MAX_AUTOCORRELATION = 0.95
_MAX_NOISY_DECAY = 0.55  # bounds a ratio of autocorrelations, whose denominator may be near 0


class Clusters(NamedTuple):
    """Clusters of rows, each within one stratum."""

    cells: Partition
    """The rows of each cluster or, for windows, of each (stratum, time step) pair."""
    strata: Partition
    """The stratum of each cluster."""
    window_length: int = 1
    variance_factor: float = 1.0
    """Converts a sum of squared cluster totals to a variance."""

    @classmethod
    def from_groups(cls, groups: np.ndarray, strata: Partition) -> Clusters:
        """Build a cluster for the rows of each of `groups` in each of `strata`."""
        return cls(*strata.intersect(groups))

    @classmethod
    def from_time_steps(cls, steps: np.ndarray, strata: Partition, scores: np.ndarray) -> Clusters:
        """Build the windows over `steps`, with a length that suits the rows' weighted `scores`."""
        step_count = int(steps.max()) + 1
        length, captured_fraction = choose_window_length(np.bincount(steps, scores))
        if strata.codes is not None:
            steps = steps + step_count * strata.codes.astype(np.intp)
            window_count = step_count + length - 1
            strata = Partition(np.arange(strata.size).repeat(window_count), strata.size)
        cells = Partition(steps, step_count * strata.size)
        return cls(cells, strata, length, 1 / (length * captured_fraction))

    def sum(self, values: np.ndarray) -> np.ndarray:
        """Sum the rows' `values` over each cluster."""
        sums, length = self.cells.sum(values), self.window_length
        if length == 1:
            return sums
        padded_sums = np.pad(sums.reshape(self.strata.size, -1), [(0, 0), (length - 1,) * 2])
        return np.lib.stride_tricks.sliding_window_view(padded_sums, length, 1).sum(2).ravel()

    @property
    def independent_fraction(self) -> float:
        """The number of independent clusters that one overlapping window is equivalent to."""
        return 3 * self.window_length / (2 * self.window_length**2 + 1)


def choose_window_length(series: np.ndarray) -> tuple[int, float]:
    """Choose the Bartlett bandwidth for `series`, with the fraction of variance that it captures.

    The model is an AR(1) error plus the noise of the outcomes, so that the autocorrelation at lag k
    is ρ φᵏ⁻¹. Andrews's (1991) bandwidth for it minimizes the squared error, and is lengthened for
    coverage. Noise can hide a persistent error, so there is also a minimum length.
    """
    step_count, centered = len(series), series - series.mean()
    variance = max(float(centered @ centered), 1e-300)
    first, second, third = (float(centered[k:] @ centered[:-k]) / variance for k in (1, 2, 3))
    # The sample autocorrelation is biased by −(1 + 3ρ) / T (Kendall 1954). The second term
    # allows for its uncertainty in a short series.
    correlation = min(
        max(first + (1 + 3 * first) / step_count + 4 / (step_count + 12), 0), _MAX_AUTOCORRELATION
    )
    decay = max(min((second + third) / max(first + second, 1e-9), _MAX_NOISY_DECAY), correlation)
    mean_lag = 2 * correlation / (1 - decay) / (1 - decay + 2 * correlation)
    andrews_length = 1.1447 * (mean_lag**2 * step_count) ** (1 / 3)
    length = max(round(min(max(1.3 * andrews_length, 0.6 * step_count**0.5), step_count / 3)), 1)
    return length, 1 - mean_lag * (1 - decay**length) / length
