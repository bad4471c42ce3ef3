"""Detection of rows that are copies of fewer cases, as after a join that multiplied them."""

import math
from dataclasses import replace

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.special import pdtr

from calibrant.validation.sample import Sample
from calibrant.validation.subsampling import sample_row_indices

_MIN_DESIGN_EFFECT = 1.2  # duplicates that could not cause this much are ignored
_TEST_LEVEL = 0.001
_MAX_TESTED_ROWS = 100_000
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15  # 2⁶⁴ divided by the golden ratio


def group_duplicate_rows(sample: Sample) -> Sample:
    """Return the binary `sample` with a group for each distinct score, if its rows are duplicated.

    A `sample` that has groups is returned unchanged, as is any other without duplicates.
    """
    if sample.groups is not None or not _has_duplicate_rows(sample):
        return sample
    metadata = replace(sample.metadata, has_inferred_groups=True)
    return replace(
        sample, groups=np.unique(sample.scores, return_inverse=True)[1], metadata=metadata
    )


def _has_duplicate_rows(sample: Sample) -> bool:
    """Test whether far fewer tied scores have both outcomes than they would if independent."""
    scores, y, counts = sample.scores, sample.y, sample.weights.counts
    if len(scores) > _MAX_TESTED_ROWS:
        # If `_MIN_DESIGN_EFFECT` is reached, this many rows are expected to have 40 tied pairs.
        probe = np.sort(scores[sample_row_indices(len(scores), 20 * math.isqrt(len(scores)))])
        if counts is None and (probe[1:] != probe[:-1]).all():
            return False
        # Selection by a hash of the score keeps ties together.
        hashes = scores.view(f"u{scores.itemsize}") * np.uint64(_HASH_MULTIPLIER)
        rows = np.flatnonzero(hashes < 2**64 // len(scores) * _MAX_TESTED_ROWS)
        scores, y, counts = scores[rows], y[rows], None if counts is None else counts[rows]
    sorted_scores = np.sort(scores)
    is_tied = sorted_scores[1:] == sorted_scores[:-1]
    if len(scores) == 0 or (counts is None and not is_tied.any()):
        return False
    codes = sorted_scores[np.append(True, ~is_tied)].searchsorted(scores)
    size = np.bincount(codes, counts).astype(float)
    if size @ (size - 1) < (_MIN_DESIGN_EFFECT - 1) * size.sum():
        return False
    rate = (np.bincount(codes, y if counts is None else y * counts) / size).clip(0, 1)
    # The true rates are assumed to be monotone in the score, in either direction.
    p_mixed = min(
        (
            (1 - fit**size - (1 - fit) ** size).clip(0)
            for increasing in (True, False)
            for fit in [isotonic_regression(rate, weights=size, increasing=increasing).x]
        ),
        key=np.sum,
    )
    expected_count, mixed_count = (
        p_mixed.sum(),
        np.count_nonzero((size > 1) & (rate > 0) & (rate < 1)),
    )
    # The Poisson tail is an upper bound for that of a sum of Bernoulli variables.
    return bool(
        mixed_count < expected_count / 2 and pdtr(mixed_count, expected_count) < _TEST_LEVEL
    )
