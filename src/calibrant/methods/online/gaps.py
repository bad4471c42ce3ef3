"""Detection of mistyped times, as a long gap that too few rows follow to confirm it."""

import numpy as np

_MIN_GAP_INTERVALS = 8  # typical intervals between periods
_MIN_GAP_GROWTH = 2  # relative to the longest earlier gap
_MIN_GAP_DAYS = 27  # a mistyped month; shorter gaps are weekends and holidays
_ALWAYS_LONG_DAYS = 350  # a mistyped year is fewer than `_MIN_GAP_INTERVALS` quarters
_MIN_CONFIRMED_FRACTION = 0.25  # of the intervals after a gap, that must have rows
_MIN_CONFIRMING_PERIODS = 3


def find_unconfirmed_gap(
    period_ids: np.ndarray,
    row_counts: np.ndarray,
    start_index: int,
    default_interval: float | None,
    days_per_id: float | None,
) -> int | None:
    """Return the index of a period that is followed by a long and mostly empty span, or None.

    `period_ids` are sorted and distinct, and only those from `start_index` are considered.
    `default_interval` is the typical interval if there is only one; `days_per_id` is None for
    numbers. A span is long if it is many typical intervals and starts with a gap without precedent,
    so sparse and seasonal logs pass. It is confirmed if it has enough periods of the usual size.
    """
    gaps = np.diff(period_ids)
    if len(gaps) > 1:
        # Stray rows make small periods, so their gaps have little weight.
        others = np.arange(len(gaps)) != gaps.argmax()
        weights = np.minimum(row_counts[1:], row_counts[:-1])[others]
        interval = np.quantile(gaps[others], 0.75, weights=weights, method="inverted_cdf")
    elif len(gaps) and default_interval is not None:
        interval = default_interval
    else:
        return None
    spans = period_ids[-1] - period_ids[:-1]
    interval_counts = spans / interval
    is_long = interval_counts > _MIN_GAP_INTERVALS
    if days_per_id is not None:
        days = spans * days_per_id
        is_long &= days >= _MIN_GAP_DAYS
        is_long |= (days >= _ALWAYS_LONG_DAYS) & (interval_counts > 3)
    rows_before = row_counts.cumsum()[:-1]
    # A gap after a few stray rows at the start is no precedent.
    precedents = np.where(rows_before >= row_counts.mean() / 2, gaps, 0)
    longest_gaps = np.maximum.accumulate(np.append(0, precedents[:-1]))
    is_long &= gaps > np.maximum(interval, _MIN_GAP_GROWTH * longest_gaps)

    periods_before = np.arange(1, len(period_ids))
    periods_after = len(period_ids) - periods_before
    usual_periods_after = (row_counts.sum() - rows_before) / (rows_before / periods_before)
    required_count = np.minimum(
        _MIN_CONFIRMED_FRACTION * interval_counts,
        np.maximum(periods_before, _MIN_CONFIRMING_PERIODS),
    )
    is_unconfirmed = (np.minimum(periods_after, usual_periods_after) < required_count) & (
        periods_after < interval_counts / 2  # a log whose volume has fallen has no empty periods
    )
    indices = np.flatnonzero(is_long & is_unconfirmed)
    indices = indices[indices >= start_index]
    return int(indices[0]) if len(indices) else None
