"""Convert probabilities on a grid to a strictly monotone linear spline in logits with few knots."""

import numpy as np
from scipy.optimize import isotonic_regression

from calibrant.maps import LogitSpline
from calibrant.methods.binary.aggregation import AggregatedScores
from calibrant.numerics.arrays import MAX_FINITE_SCORE

MIN_SLOPE = 0.01  # logits per compressed logit: breaks ties with a negligible increase in loss
MAX_LINEAR_LOGIT = 16.0  # p ≈ 1e-7; larger logits are log-compressed, so that p never rounds to 1
# The spline's maximum error in logits is this plus a fifth of the smallest possible standard error.
MIN_KNOT_TOLERANCE = 0.003
PROBABILITY_LOGIT_BOUNDS = (-700.0, 38.0)  # the logits of input probabilities are in this range


def build_monotone_curve(
    bins: AggregatedScores, p: np.ndarray, *, keep_top_class: bool, direction: int = 0
) -> LogitSpline:
    """Build the spline for `p`, the negative and positive class probabilities on ``bins.grid``.

    `direction` is 1 for an increasing spline, −1 for a decreasing one, or 0 to infer it.
    """
    weight = np.full(len(bins.grid), 1e-6)
    weight[bins.grid_indices] += bins.proportion
    sign = 1 if keep_top_class else direction or _infer_direction(bins, p[1])
    negative_p = isotonic_regression(p[0], weights=weight, increasing=sign < 0).x
    positive_p = isotonic_regression(p[1], weights=weight, increasing=sign > 0).x
    logits = sign * (np.log(positive_p.clip(1e-300)) - np.log(negative_p.clip(1e-300)))
    excess = np.sign(logits) * np.log1p((np.abs(logits) - MAX_LINEAR_LOGIT).clip(0))
    logits = logits.clip(-MAX_LINEAR_LOGIT, MAX_LINEAR_LOGIT) + excess
    # Isotonic regression leaves constant blocks, which would tie distinct scores. The ramp is
    # strictly increasing, and its total rise is small for any range of scores.
    ramp = MIN_SLOPE * (
        np.arcsinh(bins.compress(bins.grid) / 4) * 4 + np.linspace(0, 0.1, len(bins.grid))
    )
    logits = isotonic_regression(logits - ramp, weights=weight).x + ramp
    tolerance = MIN_KNOT_TOLERANCE + 0.4 / np.sqrt(1 + bins.counts.sum())
    is_knot = _select_knots(bins.grid, logits, tolerance)
    knots, values = _extend_tails(bins, bins.grid[is_knot], logits[is_knot])
    if keep_top_class:
        knots, values = _clip_to_input_sign(knots, values)
    return LogitSpline(bins.scale, knots, sign * values)


def _infer_direction(bins: AggregatedScores, positive_p: np.ndarray) -> int:
    """Return 1 if `positive_p` increases with probabilities or logits, else ``bins.direction``."""
    bin_p = positive_p[bins.grid_indices]
    trend = bins.proportion @ ((bins.quantile_rank - 0.5) * (bin_p - bin_p[0]))
    return 1 if trend > 0 and not bins.scale.is_ranking_only else bins.direction


def _clip_to_input_sign(knots: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Clip a spline so that each output logit has its input's sign; return its knots and values."""
    root = np.interp(0.0, values, knots)
    # Knots close to 0 on both sides leave the side that needs no clipping unchanged.
    z = np.union1d(knots, [-1e-3, 0.0, 1e-3, root])
    logits, bound = np.interp(z, knots, values), MIN_SLOPE * np.arcsinh(z)
    return z, np.where(z > 0, np.maximum(logits, bound), np.minimum(logits, bound)) * (z != 0)


def _select_knots(z: np.ndarray, logits: np.ndarray, tolerance: float) -> np.ndarray:
    """Return a mask of the knots that the Douglas-Peucker algorithm selects for `tolerance`.

    Errors are down-weighted at extreme `logits`, where they have little effect on the probability.
    """
    is_knot = np.zeros(len(z), dtype=bool)
    is_knot[[0, -1]] = True
    error_weight = 1 / (1 + (logits / 6) ** 2)
    while True:
        knots = np.flatnonzero(is_knot)
        errors = (error_weight * np.abs(logits - np.interp(z, z[knots], logits[knots]))).round(8)
        max_errors = np.maximum.reduceat(errors, knots)[is_knot.cumsum() - 1]
        is_new_knot = (errors == max_errors) & (errors > tolerance) & ~is_knot
        if not is_new_knot.any():
            return is_knot
        is_knot |= is_new_knot


def _extend_tails(
    bins: AggregatedScores, knots: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Add knots that extrapolate the spline, with decreasing slope, over all possible scores."""
    width = max(knots[-1] - knots[0], 1e-300)
    slope = (values[-1] - values[0]) / width
    if bins.scale.is_probability:
        distances = np.abs(np.array(PROBABILITY_LOGIT_BOUNDS) - knots[[0, -1]])[:, None]
        tail_heights, fractions = (slope * distances[:, 0]).clip(0.05, 3), [1.0]
    else:
        distances = np.array([width * np.array([1, 1e2, 1e6])] * 2)
        tail_heights, fractions = np.full(2, min(slope * width, 3.0)), [0.5, 0.75, 1.0]
    # A score of 0 or 1 was fitted at its clip bound, so a tail beyond that only breaks ties.
    tail_heights[knots[[0, -1]] == bins.clip_bounds] = 1e-4
    lower_tail, upper_tail = np.outer(tail_heights, fractions)
    knots = np.concatenate([(knots[0] - distances[0])[::-1], knots, knots[-1] + distances[1]])
    values = np.concatenate([(values[0] - lower_tail)[::-1], values, values[-1] + upper_tail])
    knots, indices = np.unique(knots.clip(-MAX_FINITE_SCORE, MAX_FINITE_SCORE), return_index=True)
    return knots, values[indices]
