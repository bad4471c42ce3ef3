"""Bin edges, and bin search with a specialized implementation for each array library.

Bins are half-open intervals [low, high), except the last, which is closed. Scores are compared
with the edges in the dtype of the scores.
"""

from functools import lru_cache
from typing import Literal

import numpy as np

from calibrant.numerics.arrays import Array, gather, get_namespace, is_onnx_export_tensor

# Large arrays are searched with a lookup table that maps each bucket of a fine grid to a bin.
_DISCARDED_MANTISSA_BITS = 12  # leaves 11 bits of a float32: 2,048 buckets per doubling of the odds
_ODDS_BUCKET_COUNT = (0x7F800000 >> _DISCARDED_MANTISSA_BITS) + 1  # includes infinite odds
_BUCKETS_PER_COLUMN = 1024


def find_bin_indices(edges: Array, x: Array) -> Array:
    """Return the index of the last of the ascending lower `edges` that is at most `x`.

    No value of `x` may be below the first edge. If `edges` has one row per column of `x`, the
    result indexes the flattened `edges`.
    """
    if edges.ndim == 1 and isinstance(x, np.ndarray):
        if x.size >= 256 and 1 < len(edges) <= 2**13:
            if _is_uniform(edges.tobytes(), edges.dtype):
                return _search_uniform_edges(edges, x)
            if x.size >= 2**14 and edges[0] < edges[-1]:
                return _search_with_table(edges, x)
        return edges[1:].searchsorted(x, side="right")
    if isinstance(x, np.ndarray) and x.size >= 2**14 and len(edges) <= 2**8 and edges.size <= 2**15:
        return _search_columns_with_table(edges, x)
    if edges.ndim == 1 and hasattr(x, "contiguous") and not is_onnx_export_tensor(x):
        return get_namespace(x).searchsorted(edges[1:], x.contiguous(), side="right")
    return x.locate(edges) if hasattr(x, "locate") else _search_by_bisection(edges, x)


def _search_by_bisection(edges: Array, x: Array, column: Array = None) -> Array:
    """Run a branchless binary search. `column` selects the row of 2-D `edges` for each value."""
    xp, candidate_count = get_namespace(x), edges.shape[-1]
    index = xp.zeros_like(x, dtype=xp.int64)
    if edges.ndim == 2:
        column = xp.arange(edges.shape[0], device=x.device) if column is None else column
        index = index + candidate_count * column
    while candidate_count > 1:
        step = candidate_count // 2
        index = index + step * xp.astype(gather(edges, index + step) <= x, xp.int64)
        candidate_count -= step
    return index


@lru_cache(maxsize=8)
def _is_uniform(edge_bytes: bytes, dtype: np.dtype) -> bool:
    edges = np.frombuffer(edge_bytes, dtype)
    uniform_edges = (np.arange(len(edges)) / len(edges)).astype(dtype)
    return dtype != np.float16 and bool((edges == uniform_edges).all())


def _search_uniform_edges(edges: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Compute floor(n x) for edges i / n. The factor is inflated, so rounding only overshoots."""
    scaled_x = x * (len(edges) * (1 + 4 * np.finfo(x.dtype).eps))
    index = scaled_x.clip(0, len(edges) - 1, out=scaled_x).astype(np.int32).astype(np.intp)
    is_overshoot = x < gather(edges, index)
    return index - is_overshoot if is_overshoot.any() else index


def _compute_odds_buckets(x: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map `x` to a non-decreasing grid that is finest near `low` and `high`, where scores cluster.

    Outside [`low`, `high`] the odds are negative, and the sign bit gives an out-of-range bucket.
    """
    x = x.astype(float, copy=False)
    odds = x - low
    with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
        odds /= high - x
        return odds.astype(np.float32).view(np.uint32) >> _DISCARDED_MANTISSA_BITS


@lru_cache(maxsize=8)
def _build_lookup_table(edge_bytes: bytes) -> np.ndarray:
    """Map each bucket to its bin. A bucket that contains edges maps to its last bin, negated."""
    edges = np.frombuffer(edge_bytes)
    buckets = _compute_odds_buckets(edges[1:] + 0.0, edges[0], edges[-1] + 0.0).astype(np.intp)
    buckets_per_bin = np.diff(buckets, prepend=0, append=_ODDS_BUCKET_COUNT)
    table = np.arange(len(edges), dtype=np.int16).repeat(buckets_per_bin)
    table[buckets] *= -1
    return table


def _search_with_table(edges: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Look up each value's bucket, and bisect only for values below an edge in that bucket."""
    edges = edges.astype(float, copy=False)
    buckets = _compute_odds_buckets(x, edges[0], edges[-1]).reshape(-1)
    indices = _build_lookup_table(edges.tobytes()).take(buckets, mode="clip").astype(np.intp)
    ambiguous_rows = np.flatnonzero(indices < 0)
    candidates, scores = -indices.take(ambiguous_rows), x.take(ambiguous_rows)
    overshoots = np.flatnonzero(scores < edges.take(candidates))
    candidates[overshoots] = edges[1:].searchsorted(scores.take(overshoots), side="right")
    indices[ambiguous_rows] = candidates
    return indices.reshape(x.shape)


def _compute_column_buckets(x: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Map `x` to equal-width buckets over each column's edges, numbered across all columns."""
    low = edges[:, 0].astype(float)
    buckets = x - low
    with np.errstate(over="ignore", invalid="ignore"):  # the bucket of a NaN is unspecified
        buckets *= (_BUCKETS_PER_COLUMN - 1) / (edges[:, -1] - low).clip(1e-300)
        buckets = buckets.clip(0, _BUCKETS_PER_COLUMN - 1, out=buckets).astype(np.int32)
    buckets += np.arange(len(edges), dtype=np.int32) * _BUCKETS_PER_COLUMN
    return buckets


@lru_cache(maxsize=4)
def _build_column_table(edge_bytes: bytes, dtype: np.dtype, column_count: int) -> np.ndarray:
    """Map each bucket to its index in the flattened edges, or to -1 if it contains an edge."""
    edges = np.frombuffer(edge_bytes, dtype).reshape(column_count, -1)
    buckets = _compute_column_buckets(edges.T[1:], edges).ravel()
    edge_counts = np.bincount(buckets, minlength=column_count * _BUCKETS_PER_COLUMN)
    indices = edge_counts.cumsum() + np.arange(column_count).repeat(_BUCKETS_PER_COLUMN)
    return np.where(edge_counts > 0, -1, indices).astype(np.int32)


def _search_columns_with_table(edges: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Search 2-D `edges` by table lookup. Equal-width buckets suit logits, which rarely cluster."""
    table = _build_column_table(edges.tobytes(), edges.dtype, len(edges))
    order: Literal["F", "C"] = "F" if x.flags.f_contiguous else "C"
    buckets = _compute_column_buckets(x, edges).ravel(order)
    indices = table.take(buckets, mode="clip").astype(np.intp)
    ambiguous_entries = np.flatnonzero(indices < 0)
    if len(ambiguous_entries) > x.size // 3:
        return _search_by_bisection(edges, x)
    column = ambiguous_entries // len(x) if order == "F" else ambiguous_entries % len(edges)
    scores = x.ravel(order).take(ambiguous_entries)
    indices[ambiguous_entries] = _search_by_bisection(edges, scores, column)
    return indices.reshape(x.shape, order=order)


def compute_bin_edges(
    p: np.ndarray, weight: np.ndarray | None, n_bins: int, strategy: str
) -> np.ndarray:
    """Compute each bin's lower edge in float64. The first is 0, and the last bin ends at 1."""
    if strategy == "uniform":
        return np.arange(n_bins) / n_bins
    if weight is None:
        return compute_quantile_edges(np.sort(p), None, n_bins)
    order = np.argsort(p)
    return compute_quantile_edges(p[order], weight[order].cumsum(), n_bins)


def compute_quantile_edges(
    p: np.ndarray, cumulative_weight: np.ndarray | None, n_bins: int
) -> np.ndarray:
    """Compute equal-weight bin edges for ascending `p`, dropping edges that create empty bins.

    The quantile method is ``"averaged_inverted_cdf"``, the one common definition under which a
    weight of 2 is equivalent to repeating a row.
    """
    if cumulative_weight is None:
        targets = np.arange(1, n_bins) * len(p)
        lower_index, upper_index = (targets - 1) // n_bins, targets // n_bins
    else:
        targets = np.arange(1, n_bins) * (cumulative_weight[-1] / n_bins)
        lower_index = cumulative_weight.searchsorted(targets * (1 - 1e-12))
        upper_index = cumulative_weight.searchsorted(targets * (1 + 1e-12))
    edges = compute_midpoint_edges(p[lower_index], p[upper_index])
    return np.append(0.0, edges[np.diff(p.searchsorted(edges), prepend=0) > 0].astype(float))


def compute_midpoint_edges(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Return the midpoint of `lower` and `upper`, or `upper` where no float lies between them."""
    midpoint = (lower + upper) / 2
    return np.where(midpoint > lower, midpoint, upper)


def sum_by_bin(p: np.ndarray, edges: np.ndarray, *columns: np.ndarray | None) -> np.ndarray:
    """Sum each of `columns` by the bin of `p`. A column of None counts the rows."""
    index = find_bin_indices(edges.astype(p.dtype, copy=False), p)
    return np.array([np.bincount(index, column, len(edges)) for column in columns], float)
