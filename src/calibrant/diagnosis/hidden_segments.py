"""Search for miscalibration that the choice between bands and single values would hide.

A band can dilute one value's error, and single values can each have too few rows to show a trend.
The subsets of the other partition are screened by a score test, and the most significant get a
full diagnosis. Their p-values have a Bonferroni correction for all the screened subsets.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from calibrant.diagnosis.result import Diagnosis
from calibrant.numerics.arrays import logit
from calibrant.stats.tolerance import SIGNIFICANCE_LEVEL
from calibrant.validation.sample import Sample
from calibrant.validation.segment_layout import SegmentLayout
from calibrant.validation.segments import split_rows_by_segment

_MIN_SUBSET_SIZE = 5  # observations; it keeps chance ties of a continuous column from being tested
_MAX_DIAGNOSED_SUBSETS = 20  # for each partition
_SCREENING_LEVEL = 2 * SIGNIFICANCE_LEVEL  # above the final level, since the tests differ
_MIN_PROBABILITY = 1e-6  # bounds the logits


def find_hidden_segments(
    sample: Sample,
    layout: SegmentLayout,
    overall: Diagnosis,
    segments: Sequence[Diagnosis],
    diagnose: Callable[[Sample], Diagnosis],
) -> tuple[Sequence[Diagnosis], list[Diagnosis]]:
    """Diagnose the subsets in ``layout.alternatives`` of the binary `sample`.

    Return `segments`, which are those of `layout`, and the subsets that are off. The partitions
    share the significance level equally, so the p-values of `segments` are adjusted again.
    """
    partitions = [
        (column, codes)
        for column in layout.alternatives
        if len(
            codes := np.flatnonzero(
                np.bincount(column.codes, sample.weights.counts) >= _MIN_SUBSET_SIZE
            )
        )
    ]
    if not partitions:
        return segments, []
    partition_count, hidden_segments = 1 + len(partitions), list[Diagnosis]()
    segments = [
        replace(segment, adjusted_p_value=min(partition_count * p_value, 1.0))
        for segment in segments
        if (p_value := segment.adjusted_p_value) is not None
    ]
    screen = _ResidualScreen(sample)
    if overall.overall_status == "off":
        screen.remove_linear_error(slice(None))
    for segment in segments:
        if segment.status == "off":
            screen.remove_linear_error(layout.row_indices[segment.name])
    labels = {None, *layout.row_indices}
    for column, codes in partitions:
        p_values = screen.compute_p_values(column.codes)[codes] * len(codes)
        order = p_values.argsort(kind="stable")[:_MAX_DIAGNOSED_SUBSETS]
        for code in codes[order[p_values[order] < _SCREENING_LEVEL]]:
            rows = np.flatnonzero(column.codes == code)
            (label,) = split_rows_by_segment(column.take(rows))
            if label in labels:
                continue
            subset = diagnose(sample.take(rows))
            p_value = min(partition_count * len(codes) * subset.p_value, 1.0)
            subset = replace(subset, name=label, adjusted_p_value=p_value, overlapping=True)
            if subset.status == "off":
                labels.add(label)
                hidden_segments.append(subset)
    return segments, hidden_segments


class _ResidualScreen:
    """A score test of the calibration intercept and slope, for many subsets in one pass."""

    def __init__(self, sample: Sample) -> None:
        p = sample.scores.astype(float).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        self._logits, weight = logit(p), sample.weights.to_array()
        self._residual, self._information = weight * (sample.y - p), weight * p * (1 - p)
        self._variance = sample.weights.to_squared_array() * p * (1 - p)

    def remove_linear_error(self, rows: np.ndarray | slice) -> None:
        """Subtract the intercept and slope error of `rows`, which is already a finding."""
        z = self._logits[rows]
        basis = np.array([np.ones_like(z), z])
        weighted_basis = basis * self._information[rows]
        coefficients = np.linalg.lstsq(weighted_basis @ basis.T, basis @ self._residual[rows])[0]
        self._residual[rows] -= coefficients @ weighted_basis

    def compute_p_values(self, codes: np.ndarray) -> np.ndarray:
        """Compute an approximate p-value for the rows of each code in `codes`."""
        variance = np.bincount(codes, self._variance).clip(1e-300)
        z = self._logits - (np.bincount(codes, self._variance * self._logits) / variance)[codes]
        scores = np.array([np.bincount(codes, self._residual * term) for term in (1, z)])
        variances = np.array([variance, np.bincount(codes, self._variance * z**2)])
        # The Bernstein term, |score| / 3, bounds the statistic of one event at a variance near 0.
        statistic = (scores**2 / (variances + np.abs(scores) / 3 + 1e-9)).sum(axis=0)
        with np.errstate(under="ignore"):
            return np.asarray(np.exp(-statistic / 2))  # chi-squared, with 2 degrees of freedom
