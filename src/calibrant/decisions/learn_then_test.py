"""Select a confidence threshold that controls the error rate of the accepted predictions.

The method is Learn then Test with multi-start fixed-sequence testing (Angelopoulos et al., 2021,
arXiv:2110.01052). Each candidate threshold has an exact binomial test of the null hypothesis that
the error rate above it exceeds the target. From each start, the threshold is lowered until a test
fails to reject. Only the first true null of a sequence can cause a familywise error, so α is
divided among the starts only, and the error rate need not be monotone in the confidence.
"""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np
from scipy.special import betainc

# A single start would depend entirely on the most confident rows, where some models have their
# highest error rate. Five also leave a margin for sampling error in later batches: see
# docs/decisions.md.
_MAX_START_COUNT = 5
_LAST_START_COVERAGE = 0.8
_COVERAGE_STEP_COUNT = 100  # below 10% coverage, the grid is geometric with a ratio of 1.1


class CandidateThresholds(NamedTuple):
    """Descending thresholds, which depend on the confidences but not on the outcomes."""

    min_accepted: np.ndarray
    """The lowest confidence that each threshold accepts."""
    max_rejected: np.ndarray
    """The highest confidence that each threshold rejects, or -inf."""
    accepted_counts: np.ndarray
    error_counts: np.ndarray


def build_candidate_thresholds(
    confidence: np.ndarray, errors: np.ndarray, counts: np.ndarray | None, tie_tolerance: float
) -> CandidateThresholds:
    """Place thresholds on a grid of coverages, never between values within `tie_tolerance`."""
    if counts is None:
        sorted_confidence, total_count = np.sort(confidence)[::-1], len(confidence)
    else:
        order = confidence.argsort()[::-1]
        sorted_confidence, cumulative_counts = confidence[order], counts[order].cumsum()
        total_count = cumulative_counts[-1]
    is_boundary = sorted_confidence[:-1] - sorted_confidence[1:] > tie_tolerance
    last_indices = np.append(np.flatnonzero(is_boundary), len(confidence) - 1)
    accepted_counts = last_indices + 1.0 if counts is None else cumulative_counts[last_indices]
    linear_steps = np.arange(_COVERAGE_STEP_COUNT // 10, _COVERAGE_STEP_COUNT + 1)
    target_counts = np.append(
        total_count / 10 / 1.1 ** np.arange(math.log(total_count, 1.1)),
        linear_steps * total_count / _COVERAGE_STEP_COUNT,
    )
    selection = np.unique(
        accepted_counts.searchsorted(target_counts).clip(max=len(last_indices) - 1)
    )
    last_indices, accepted_counts = last_indices[selection], accepted_counts[selection]
    if counts is None:
        error_confidence = np.sort(confidence[errors > 0])
        error_counts = len(error_confidence) - error_confidence.searchsorted(
            sorted_confidence[last_indices]
        )
    else:
        error_counts = errors[order].cumsum()[last_indices]
    return CandidateThresholds(
        min_accepted=sorted_confidence[last_indices],
        max_rejected=np.append(sorted_confidence[last_indices[:-1] + 1], np.float64(-np.inf)),
        accepted_counts=accepted_counts,
        error_counts=error_counts.astype(float),
    )


def select_valid_threshold(
    accepted_counts: np.ndarray, error_counts: np.ndarray, max_error_rate: float, alpha: float
) -> int | None:
    """Return the index of the valid candidate with the highest coverage, or None.

    The probability that its true error rate exceeds `max_error_rate` is at most `alpha`.
    """
    total_count, min_count = accepted_counts[-1], _compute_min_sample_size(max_error_rate, alpha)
    if total_count < min_count:
        return None
    # Each doubling of the sample size adds a start.
    start_count = min(_MAX_START_COUNT, 1 + int(math.log2(total_count / min_count)))
    first_size = _compute_min_sample_size(max_error_rate, alpha / start_count)
    size_ratio = max(_LAST_START_COVERAGE * total_count / first_size, 1)
    start_sizes = first_size * size_ratio ** np.linspace(0, 1, start_count)
    starts = accepted_counts.searchsorted(start_sizes).clip(max=len(accepted_counts) - 1)
    correct_counts = accepted_counts - error_counts
    p_values = np.where(
        correct_counts > 0,
        betainc(correct_counts.clip(1), error_counts + 1, 1 - max_error_rate),
        1.0,
    )
    valid_indices = []
    for start, multiplicity in Counter(starts.tolist()).items():
        is_valid = p_values[start:] <= alpha * multiplicity / start_count
        if run_length := int(np.append(is_valid, False).argmin()):
            valid_indices.append(start + run_length - 1)
    return max(valid_indices, default=None)


def _compute_min_sample_size(max_error_rate: float, alpha: float) -> int:
    """Return the number of error-free predictions needed to pass one test at level `alpha`."""
    return math.ceil(math.log(alpha) / math.log1p(-max_error_rate))


def estimate_required_rows(
    candidates: CandidateThresholds, max_error_rate: float, alpha: float
) -> int | None:
    """Estimate the sample size at which the observed error rates would give a valid threshold.

    Return None if no size would. Candidates that accept very few rows are ignored, because they
    can be error-free by chance.
    """
    total_count = candidates.accepted_counts[-1]
    min_count = _compute_min_sample_size(max_error_rate, alpha)
    mask = candidates.accepted_counts >= min(min_count, total_count / 2)
    accepted_counts, error_counts = candidates.accepted_counts[mask], candidates.error_counts[mask]
    if not (error_counts < max_error_rate * accepted_counts).any():
        return None
    sample_size = max(total_count + 1, min_count)
    while sample_size < 1e15:
        scaled_accepted, scaled_errors = (
            counts / total_count * sample_size for counts in (accepted_counts, error_counts)
        )
        if (
            select_valid_threshold(scaled_accepted, scaled_errors, max_error_rate, alpha)
            is not None
        ):
            return int(sample_size)
        sample_size = 1.1 * sample_size + 1
    return None


def round_threshold(max_rejected: float, min_accepted: float, dtype: np.dtype) -> float:
    """Return the shortest rounding of the midpoint that separates both bounds in `dtype`.

    The result lies in the middle half of the interval, so that it is robust to rounding errors.
    """
    midpoint, width = (max_rejected + min_accepted) / 2, min_accepted - max_rejected
    for digit_count in range(1, 17):
        threshold = round(midpoint, digit_count)
        if (
            abs(threshold - midpoint) <= width / 4
            and max_rejected < dtype.type(threshold) <= min_accepted
        ):
            return threshold
    return min_accepted
