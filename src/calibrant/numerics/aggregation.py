"""Aggregate a large binary sample into the bins of a fine grid, in one pass.

A smooth loss is nearly linear within a bin. A fit to each bin's mean score, computed separately
for positives and negatives, therefore differs from the fit to the rows by the square of the bin
width, about 1e-7. That bound does not hold for a method that can fit a discontinuity, so for such
methods the rows of bins that may contain one are not aggregated.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.special import entr

from calibrant.numerics.arrays import Array, as_float, get_namespace, move_to_device_of, to_numpy
from calibrant.numerics.blocks import reduce_blocks

_DISCARDED_MANTISSA_BITS = 42  # leaves 10 bits of a float64: 1,024 bins per doubling of a distance
_MAX_BINS_PER_SIDE = 24 * 1024
# A bin is aggregated unless that may increase the log loss by more than the sum of these two.
_ABSOLUTE_LOSS_TOLERANCE = 10.0  # in nats; exceeds the sampling noise of a smooth curve
_RELATIVE_LOSS_TOLERANCE = 1e-4  # as a proportion of the total log loss


class AggregatedRows(NamedTuple):
    """The mean value, outcome, weight sum and squared weight sum of each aggregated row."""

    value: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    squared_weight: np.ndarray | None


def aggregate_on_grid(
    convert: Callable[[Array], Array],
    value_range: tuple[float, float],
    x: Array,
    y: Array,
    weight: Array,
    squared_weight: Array,
    by_outcome: bool = True,
) -> AggregatedRows | None:
    """Aggregate rows by ``convert(x)``, or return None if `value_range` needs too many bins.

    The bin width grows with the distance from the median, so outliers do not reduce resolution.

    Rank-based methods need ``by_outcome=False``. The positives and negatives of a bin then have a
    common mean, because a rounding difference between two means of tied rows would be fitted as
    a discontinuity. Bins that may contain a true discontinuity are returned as individual rows.
    """
    subsample = np.array(convert(x[:: max(1, len(x) // 2000)]).tolist())
    center = float(np.median(subsample))
    radius = max(value_range[1] - center, center - value_range[0])
    deviations = np.abs(subsample[subsample != center] - center)
    grid_scale = float(np.median(deviations)) if len(deviations) else radius or 1.0
    first_bin, last_bin = (
        int(np.float64(distance).view(np.int64)) >> _DISCARDED_MANTISSA_BITS
        for distance in (grid_scale, grid_scale + radius)
    )
    if last_bin - first_bin > _MAX_BINS_PER_SIDE:
        return None
    # A key is 4 × (distance in bins) + 2 × (is below the center) + outcome.
    key_count = 4 * (last_bin - first_bin + 2)

    def sum_by_key(key: Array, offset: Array, weight: Array, squared_weight: Array) -> Array:
        xp = get_namespace(offset)
        columns = [weight, offset if weight is None else offset * weight]
        columns += [] if squared_weight is None else [squared_weight]
        return xp.stack(
            [as_float(xp.bincount(key, column, minlength=key_count)) for column in columns]
        )

    def locate_rows(x: Array) -> tuple[Array, Array, Array]:
        """Return the distance and side terms of each row's key, and its offset from `center`."""
        xp = get_namespace(x)
        offset = convert(x) - center
        distance = xp.abs(offset)
        distance += grid_scale
        key = distance.view(xp.int64)
        key >>= _DISCARDED_MANTISSA_BITS
        key -= first_bin
        key <<= 2
        return key, (offset < 0).view(xp.uint8) * 2, offset

    def aggregate_block(x: Array, y: Array, weight: Array, squared_weight: Array) -> Array:
        xp = get_namespace(x)
        key, side, offset = locate_rows(x)
        is_positive = y == 1
        if not xp.isdtype(y.dtype, "real floating") or (is_positive | (y == 0)).all():
            key += side + is_positive
            return sum_by_key(key, offset, weight, squared_weight)
        key += side
        return sum(  # a soft label splits the row's weight between the two outcomes
            sum_by_key(
                key + outcome,
                offset,
                proportion if weight is None else proportion * weight,
                None if squared_weight is None else proportion * squared_weight,
            )
            for outcome, proportion in enumerate((1 - as_float(y), as_float(y)))
        )

    def select_unaggregated_rows(
        x: Array, y: Array, weight: Array, squared_weight: Array
    ) -> list[AggregatedRows]:
        key, side, _ = locate_rows(x)
        mask = move_to_device_of(is_unaggregated, x)[key + side] > 0
        weight = np.ones(int(mask.sum())) if weight is None else to_numpy(weight[mask])
        squares = None if squared_weight is None else to_numpy(squared_weight[mask])
        return [AggregatedRows(to_numpy(convert(x[mask])), to_numpy(y[mask]), weight, squares)]

    sums = to_numpy(reduce_blocks(aggregate_block, x, y, weight, squared_weight))
    is_unaggregated = (
        np.zeros(key_count, dtype=bool)
        if by_outcome
        else _detect_discontinuities(*sums[:2]).repeat(2)
    )
    keys = np.flatnonzero((sums[0] > 0) & ~is_unaggregated)
    weight_sums, offset_sums, *squared_sums = sums.take(keys, axis=1)
    if by_outcome:
        mean_offset = offset_sums / weight_sums
    else:
        bin_sums = sums[:2].take(keys, axis=1) + sums[:2].take(keys ^ 1, axis=1)
        mean_offset = bin_sums[1] / bin_sums[0]
    aggregated_rows = AggregatedRows(
        (center + mean_offset).clip(*value_range),
        (keys % 2).astype(float),
        weight_sums,
        squared_sums[0] if squared_sums else None,
    )
    if not is_unaggregated.any():
        return aggregated_rows
    parts = reduce_blocks(select_unaggregated_rows, x, y, weight, squared_weight)
    return AggregatedRows._make(
        None if column[0] is None else np.concatenate(column)
        for column in zip(aggregated_rows, *parts, strict=True)
    )


def _detect_discontinuities(weight_sums: np.ndarray, offset_sums: np.ndarray) -> np.ndarray:
    """Return a mask of the bins whose aggregation may increase the log loss beyond the tolerance.

    The arguments alternate between a bin's negatives and its positives. The bound follows from
    monotonicity: within a bin, the true curve lies between the event rates of the adjacent bins.
    """
    weight_sums, offset_sums = weight_sums.reshape(-1, 2), offset_sums.reshape(-1, 2)
    count = weight_sums[:, 0] + weight_sums[:, 1]
    bins = np.arange(len(count))
    bins = np.concatenate([bins[1::2][::-1], bins[::2]])  # odd bins are below the center
    bins = bins[count[bins] > 0]
    mask = np.zeros(len(count), dtype=bool)
    count, rate = count[bins], weight_sums[bins, 1] / count[bins]
    is_increasing = (count * (count.cumsum() - (count + count.sum()) / 2)) @ rate >= 0
    rate = isotonic_regression(rate, weights=count, increasing=is_increasing).x.clip(0, 1)
    # The KL divergence of two rates is about twice their squared difference after arcsin(√rate).
    angle = np.pad(np.arcsin(np.sqrt(rate)), 1, mode="edge")
    loss_bound = 2 * count * (angle[2:] - angle[:-2]) ** 2
    if loss_bound.max() < _ABSOLUTE_LOSS_TOLERANCE:
        return mask
    entropy = entr(rate) + entr(1 - rate)
    bins = bins[loss_bound > _ABSOLUTE_LOSS_TOLERANCE + _RELATIVE_LOSS_TOLERANCE * count @ entropy]
    # If both outcomes have the same mean score, the rows are tied and contain no discontinuity.
    products = offset_sums[bins] * weight_sums[bins, ::-1]
    mask[bins] = np.abs(products[:, 0] - products[:, 1]) >= 1e-9 * np.abs(products[:, 0])
    return mask
