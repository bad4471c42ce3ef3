"""Select the periods that have enough labels, and bound estimates over the missing ones."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from calibrant.monitoring.statistics import PeriodSample, select_rows
from calibrant.stats.intervals import Estimate

MAX_MISSING_PROPORTION = 0.05
"""A period that lacks a larger proportion of its labels, by weight, has no statistics."""
# Σ p (1 − p) of a block of periods. All its outcomes are then equal with probability under 1%.
_BLOCK_INFORMATION = 5.0
_MAX_SHIFT_RANGE = 0.2  # in logits, over the values of the missing labels


def find_evaluated_periods(data: PeriodSample, is_unlabeled: np.ndarray) -> np.ndarray:
    """Return a mask of the periods that have enough labels for statistics."""
    return data.sum_weighted(is_unlabeled) <= MAX_MISSING_PROPORTION * data.total_weight


def find_skipped_periods(data: PeriodSample, is_unlabeled: np.ndarray) -> np.ndarray:
    """Return a mask of the periods that have no labels, for a reason other than their outcomes.

    A block that almost surely has both outcomes would have some labels, whichever comes first.
    """
    information, labeled_weight = _sum_by_block(data, ~is_unlabeled)
    return np.asarray((labeled_weight == 0) & (information >= _BLOCK_INFORMATION))


def find_estimation_periods(
    data: PeriodSample, is_unlabeled: np.ndarray, alarm_index: int
) -> np.ndarray:
    """Return a mask of the periods whose labeled rows describe the alarm at `alarm_index`.

    Their missing labels can change the shift by little, or by about as much as at the alarm.
    """
    information, missing_weight = _sum_by_block(data, is_unlabeled)
    shift_range = missing_weight / information
    return np.asarray(shift_range <= max(_MAX_SHIFT_RANGE, 2 * shift_range[alarm_index]))


def _sum_by_block(data: PeriodSample, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each period, the Fisher information and the sum of `values` in its block.

    Small periods are merged into blocks, because their outcomes can decide which are complete.
    """
    information = data.sum_weighted(data.p * (1 - data.p))
    blocks = np.append(0, information.cumsum()[:-1] // _BLOCK_INFORMATION).astype(int)
    blocks = np.unique(blocks, return_inverse=True)[1]
    sums = np.bincount(blocks, data.sum_weighted(values))
    return np.bincount(blocks, information)[blocks], sums[blocks]


def estimate_with_missing_labels(
    estimator: Callable[[PeriodSample], list[Estimate | None]],
    data: PeriodSample,
    is_unlabeled: np.ndarray,
) -> list[Estimate | None]:
    """Estimate from the labeled rows, with intervals that cover any values of the missing labels.

    `estimator` must be increasing in the outcomes, and each period must have a labeled row.
    """
    estimates = estimator(select_rows(data, ~is_unlabeled)[0])
    if not is_unlabeled.any():
        return estimates
    samples = (replace(data.sample, y=np.where(is_unlabeled, y, data.y)) for y in (0, 1))
    lower, upper = (estimator(PeriodSample(sample, data.strata)) for sample in samples)
    return [
        estimate
        and low
        and high
        and Estimate(estimate.value, min(estimate.low, low.low), max(estimate.high, high.high))
        for estimate, low, high in zip(estimates, lower, upper, strict=True)
    ]
