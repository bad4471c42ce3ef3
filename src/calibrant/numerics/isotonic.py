"""Isotonic regression of outcomes on scores, and the Venn-Abers predictor derived from it."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression

from calibrant.numerics.blocks import BLOCK_SIZE, map_blocks, map_parallel


class ScoreBlocks(NamedTuple):
    """Disjoint score intervals in ascending order, with their total weights and mean outcomes."""

    min_score: np.ndarray
    max_score: np.ndarray
    weight: np.ndarray
    event_rate: np.ndarray


def fit_isotonic_blocks(x: np.ndarray, y: np.ndarray, weight: np.ndarray | None) -> ScoreBlocks:
    """Fit the isotonic regression of `y` in [0, 1] on `x`. `event_rate` is the fitted value."""
    is_positive = y == 1
    has_hard_labels = y.dtype.kind != "f" or np.count_nonzero(y) == np.count_nonzero(is_positive)
    if weight is None and has_hard_labels and 0 < np.count_nonzero(is_positive) < len(y):
        return _fit_unweighted_binary(x, is_positive)
    ties = group_tied_scores(x, y, weight)
    starts, stops, weight_sums, rate = _pool_adjacent_violators(ties.event_rate, ties.weight)
    return ScoreBlocks(ties.min_score[starts], ties.max_score[stops - 1], weight_sums, rate)


def group_tied_scores(x: np.ndarray, y: np.ndarray, weight: np.ndarray | None) -> ScoreBlocks:
    """Aggregate the rows into one block per distinct value of `x`."""
    order = x.argsort()
    x, y = x.take(order), y.take(order).astype(float)
    weight = np.ones(len(x)) if weight is None else weight.take(order)
    is_distinct = x[1:] != x[:-1]
    if is_distinct.all():
        return ScoreBlocks(x, x, weight, y)
    starts = np.flatnonzero(np.append(True, is_distinct))
    weight_sums = np.add.reduceat(weight, starts)
    return ScoreBlocks(
        x[starts], x[starts], weight_sums, np.add.reduceat(weight * y, starts) / weight_sums
    )


def _pool_adjacent_violators(rate: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, ...]:
    """Run PAVA, and return each block's start index, stop index, weight and event rate."""
    result = isotonic_regression(rate, weights=weight)
    starts, stops = result.blocks[:-1], result.blocks[1:]
    return starts, stops, result.weights, result.x[starts].clip(0, 1)


def _fit_unweighted_binary(x: np.ndarray, is_positive: np.ndarray) -> ScoreBlocks:
    """Fit the isotonic regression of unweighted 0/1 outcomes, without an argsort.

    Order the rows by score, with positives first among ties. A block can end only where a negative
    precedes a positive, so each run of positives forms one group with the following negatives.
    Sorting the two classes separately is sufficient to count the rows of each group.
    """

    def sort_scores(mask: np.ndarray) -> np.ndarray:
        scores = x.compress(mask)
        if (scores[1:] < scores[:-1]).any():  # `diagnose` passes sorted scores
            scores.sort()
        return scores

    if len(x) > BLOCK_SIZE:
        positives, negatives = map_parallel(sort_scores, [is_positive, ~is_positive])
        chunks = np.array_split(positives, len(positives) // 2**13 + 1)
        rank = np.concatenate(map_parallel(lambda chunk: _compute_ranks(negatives, chunk), chunks))
    else:
        positives, negatives = sort_scores(is_positive), sort_scores(~is_positive)
        rank = negatives.searchsorted(positives)
    run_starts = np.flatnonzero(rank[1:] != rank[:-1]) + 1
    prefix = [0, 0] if rank[0] else [0]  # negatives below every positive form a separate group
    positive_offsets = np.concatenate([prefix, run_starts, [len(positives)]])
    negative_offsets = np.concatenate(
        [[0], rank[:1][: len(prefix) - 1], rank.take(run_starts), [len(negatives)]]
    )
    event_counts = (positive_offsets[1:] - positive_offsets[:-1]).astype(float)
    row_counts = event_counts + (negative_offsets[1:] - negative_offsets[:-1])
    starts, stops, weight, rate = _pool_adjacent_violators(event_counts / row_counts, row_counts)
    min_score = np.where(rate > 0, positives.take(positive_offsets[starts]), negatives[0])
    max_score = np.where(rate < 1, negatives.take(negative_offsets[stops] - 1), positives[-1])
    return ScoreBlocks(min_score, max_score, weight, rate)


def _compute_ranks(values: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Search only the slice of `values` that the ascending `queries` span, for cache locality."""
    start, stop = values.searchsorted(queries[[0, -1]])
    return values[start:stop].searchsorted(queries) + start


def compute_venn_abers_upper(rate: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute the upper Venn-Abers probability at every insertion position, without refitting.

    It is the isotonic fit at a positive of weight 1 inserted before each of the ascending groups,
    or after the last. Return the positions at which it increases, and its value from each onward.

    In the cumulative sum diagram, the fit is the slope of a supporting line after the points to
    the left of the insertion are translated by (−1, −1). That line passes through one translated
    point and one vertex of the greatest convex minorant. Bisection finds the minimum slope from
    each translated point to a vertex, and the result is the running maximum of those slopes.
    """
    cumulative_weight, cumulative_events = np.zeros((2, len(rate) + 1))
    weight.cumsum(out=cumulative_weight[1:])
    (weight * rate).cumsum(out=cumulative_events[1:])
    vertices = isotonic_regression(rate, weights=weight).blocks
    vertex_weight, vertex_events = cumulative_weight[vertices], cumulative_events[vertices]

    def find_min_slopes(positions: np.ndarray) -> np.ndarray:
        start_weight, start_events = cumulative_weight[positions], cumulative_events[positions]

        def compute_slope(vertex: np.ndarray) -> np.ndarray:
            event_count = vertex_events.take(vertex, mode="clip") - start_events + 1
            return event_count / (vertex_weight.take(vertex, mode="clip") - start_weight + 1)

        vertex = vertices.searchsorted(positions)
        stride = 1
        while (compute_slope(vertex + stride) < compute_slope(vertex + stride - 1)).any():
            stride *= 2
        while stride := stride // 2:
            vertex += stride * (compute_slope(vertex + stride) < compute_slope(vertex + stride - 1))
        return compute_slope(vertex)

    # The fit does not change across a group that contains only positives.
    positions = np.flatnonzero(np.append(True, rate < 1))
    upper = np.maximum.accumulate(map_blocks(find_min_slopes, positions, float)).clip(max=1)
    is_increase = np.diff(upper, prepend=-1) > 0
    return np.append(positions[is_increase], len(rate)), np.append(upper[is_increase], 1.0)
