"""Temperature scaling: fit the inverse temperature β = 1 / T, which multiplies the logits.

A relative logit is a logit minus the maximum of its row. A row's margin is the absolute relative
logit of its true class, which is positive only if the row is misclassified.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from calibrant.exceptions import FitWarning, emit_warning
from calibrant.maps import LogisticMap, SoftmaxMap
from calibrant.maps.multiclass import compute_floored_logits
from calibrant.methods.base import CalibrationMethod
from calibrant.numerics.arrays import (
    MAX_FINITE_SCORE,
    as_float,
    clip,
    get_namespace,
    sigmoid,
    subtract_row_max,
    to_column_major,
    to_numpy,
)
from calibrant.numerics.bins import compute_bin_edges, sum_by_bin
from calibrant.numerics.blocks import BLOCK_SIZE, reduce_blocks
from calibrant.numerics.optimization import (
    compute_temperature_derivatives,
    get_label_logits,
    minimize_newton,
)
from calibrant.stats.regression import check_convergence
from calibrant.validation.constants import MAX_CLASSES, MAX_ITERATIONS
from calibrant.validation.errors import check_choice, check_integer_range
from calibrant.validation.logit_sample import LogitSample
from calibrant.validation.sample import Sample
from calibrant.validation.subsampling import sample_row_indices

MIN_SCALED_BETA = 1e-4  # of β × mean margin: the output is near uniform, but ordered in float32
ECE_SEARCH_FACTOR = 4.0  # the ECE grid spans this factor on each side of the log loss minimizer
ECE_BIN_EDGES = compute_bin_edges(np.empty(0), None, 10, "uniform")


@dataclass(eq=False, repr=False)
class TemperatureMethod(CalibrationMethod):
    """Temperature scaling: softmax(z / T), with one temperature for all classes."""

    name = "temperature"
    maps = (LogisticMap, SoftmaxMap)
    max_device_columns = MAX_CLASSES
    is_parametric = True

    method: Literal["nll", "ece"] = "nll"
    max_iter: int = 100

    def _check_options(self) -> None:
        check_choice("method", self.method, ("nll", "ece"))
        check_integer_range("max_iter", self.max_iter, 1, MAX_ITERATIONS)

    def _fit_binary(self, sample: Sample) -> LogisticMap:
        logits = LogitSample.from_sample(sample)
        beta = self._fit_beta(logits.sample, floor=0.0)
        return LogisticMap(
            sample.scale, logits.min_logit, logits.max_logit, np.array(0.0), np.array(beta)
        )

    def _fit_multiclass(self, sample: Sample) -> SoftmaxMap:
        floor = _compute_probability_floor(sample)
        return SoftmaxMap(sample.scale, np.array(self._fit_beta(sample, floor)), floor)

    def _fit_beta(self, sample: Sample, floor: float) -> float:
        """Fit β to multiclass scores or binary logits, with probabilities clipped at `floor`."""
        beta, is_at_bound = _minimize_log_loss(
            to_two_column_logits(sample) if sample.is_binary else sample, floor, self.max_iter
        )
        if is_at_bound:
            emit_warning(
                "scores is uninformative or negatively associated with y, so the fitted "
                "temperature makes every class about equally likely; check the labels and the "
                "order of the columns",
                FitWarning,
            )
        return _minimize_ece(sample, floor, beta) if self.method == "ece" else beta

    @property
    def _is_top_class_preserved(self) -> bool:
        return True


def _compute_probability_floor(sample: Sample) -> float:
    """Compute the value that replaces probabilities of 0: the smallest positive one divided by e.

    For logits, probabilities are relative to the row's maximum. Return 0 if `sample` has no
    probability of 0, or if those are masks.
    """
    is_probability = sample.scale.is_probability
    if sample.mask_rule.is_enabled or sample.score_range[0] > (0 if is_probability else -math.inf):
        return 0.0

    def find_min_positive(block: np.ndarray) -> float:
        if is_probability:
            return float((block + (block == 0)).min())
        logits = subtract_row_max(as_float(block))
        return math.exp(get_namespace(block).where(logits > -math.inf, logits, 0.0).min())

    return min(reduce_blocks(find_min_positive, sample.scores, combine=min), math.exp(-2)) / math.e


def to_two_column_logits(sample: Sample) -> Sample:
    """Convert a binary `sample` of logits z to a two-class sample with rows [0, z]."""
    z = np.array([np.zeros(len(sample)), sample.scores]).T
    has_hard_labels = ((sample.y == 0) | (sample.y == 1)).all()
    y = sample.y.astype(np.intp) if has_hard_labels else np.array([1 - sample.y, sample.y]).T
    return replace(sample, scores=z, y=y)


def _sum_over_relative_logits(
    kernel: Callable[..., np.ndarray], sample: Sample, floor: float
) -> np.ndarray:
    """Sum ``kernel(relative_logits, y, weight)`` over the blocks of `sample`."""
    # float32 is twice as fast, and its rounding errors average out in a large sample.
    use_float32 = (
        sample.score_count > 4 * BLOCK_SIZE
        and -1e30 < sample.score_range[0] <= sample.score_range[1] < 1e30
    )

    def sum_block(x: np.ndarray, y: np.ndarray, weight: np.ndarray | None) -> np.ndarray:
        float_x = to_column_major(as_float(x, use_float32=use_float32))
        logits = compute_floored_logits(float_x, sample.scale, floor)
        return kernel(sample.mask_logits(logits, x), y, weight)

    with np.errstate(over="ignore", invalid="ignore"):  # logits of −inf are valid
        return reduce_blocks(sum_block, sample.scores, sample.y, sample.weights.values)


def _compute_mean_margin(
    select_logits: Callable[[np.ndarray, np.ndarray], np.ndarray], sample: Sample, floor: float
) -> tuple[float, float]:
    """Compute the mean magnitude of the relative logits that `select_logits` returns.

    Only finite negative values are averaged. Also return the total weight of their rows.
    """

    def sum_block(logits: np.ndarray, y: np.ndarray, weight: np.ndarray | None) -> np.ndarray:
        z = select_logits(logits, y)
        weight = as_float((z < 0) & (z > -MAX_FINITE_SCORE)) * (1.0 if weight is None else weight)
        return np.array([-float(weight @ clip(z, -MAX_FINITE_SCORE)), float(weight.sum())])

    margin_sum, weight_sum = _sum_over_relative_logits(sum_block, sample, floor)
    return (float(margin_sum / weight_sum), float(weight_sum)) if weight_sum else (0.0, 0.0)


def _get_second_logits(relative_logits: np.ndarray, _: np.ndarray) -> np.ndarray:
    """Return the largest negative value in each row of `relative_logits`."""
    xp = get_namespace(relative_logits)
    return as_float(xp.max(xp.where(relative_logits < 0, relative_logits, -np.inf), axis=1))


def _minimize_log_loss(sample: Sample, floor: float, max_iter: int) -> tuple[float, bool]:
    """Run Newton's method on t = β × mean margin; return β, and whether t is at its lower bound."""
    is_large = sample.score_count > 4 * BLOCK_SIZE and len(sample) >= 1024
    start, margin, pseudo_error_weight = 1.5, 0.0, 0.0
    if is_large:  # warm start on a subsample, so that the full sample needs only one pass
        subsample = sample.take(sample_row_indices(len(sample), min(len(sample) // 16, 2**15)))
        if margin := _compute_mean_margin(get_label_logits, subsample, floor)[0]:
            start = _minimize_log_loss(subsample, floor, 100)[0] * margin
    if not margin:
        margin, error_weight = _compute_mean_margin(get_label_logits, sample, floor)
        if sample.scores.shape[1] == 2:  # approximately the solution for normal logits
            start = max(1.2 * (1 - (2 * error_weight / sample.total_weight) ** 2), 0.1)
    if not margin:
        # Without misclassified rows the loss has no minimum, so add Laplace pseudo-errors.
        margin, weight_sum = _compute_mean_margin(_get_second_logits, sample, floor)
        sample_size = sample.total_weight * sample.compute_information_ratio(np.ones(len(sample)))
        pseudo_error_weight = weight_sum / (sample_size + 2)
    if margin < 1e-300:
        return 1.0, False
    loss = _TaylorLoss(sample, floor, margin, pseudo_error_weight, 0.04 if is_large else 0.015)
    result = minimize_newton(
        loss, np.array([start]), lower=np.array([MIN_SCALED_BETA]), max_iter=max_iter
    )
    t = float(check_convergence(result, max_iter)[0])
    return t / margin, t <= MIN_SCALED_BETA


@dataclass
class _TaylorLoss:
    """The log loss and its first two derivatives in t = β × `margin`, for `minimize_newton`.

    Within the relative distance `trust_radius` of the last evaluation on the sample, a fourth-order
    Taylor series replaces a new one. The error in the gradient is about `trust_radius`⁴ / 24.
    """

    sample: Sample
    floor: float
    margin: float
    pseudo_error_weight: float
    trust_radius: float
    expansion_point: float = np.inf

    def __call__(self, theta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        t = float(theta[0])
        if abs(t / self.expansion_point - 1) > self.trust_radius:
            kernel = partial(compute_temperature_derivatives, t / self.margin)
            self.expansion_point = t
            self.derivatives = _sum_over_relative_logits(kernel, self.sample, self.floor).tolist()
        scale = self.expansion_point
        delta = t / scale - 1
        d0, d1, d2, d3, d4 = self.derivatives
        loss = d0 + delta * (d1 + delta / 2 * (d2 + delta / 3 * (d3 + delta / 4 * d4)))
        d1 += delta * (d2 + delta / 2 * (d3 + delta / 3 * d4)) + self.pseudo_error_weight * scale
        d2, d3 = d2 + delta * (d3 + delta / 2 * d4), d3 + delta * d4
        curvature = _compute_householder_curvature(d1, d2, d3, d4) / scale**2
        return loss + self.pseudo_error_weight * t, np.array([d1 / scale]), np.array([[curvature]])


def _compute_householder_curvature(d1: float, d2: float, d3: float, d4: float) -> float:
    """Compute the curvature with which Newton's step is Householder's, from four derivatives.

    That step converges with order four. Far from the minimum it is unreliable, so it is bounded.
    """
    if not abs(d1) < 1e3 * d2:
        return d2
    step = d1 / d2
    numerator, denominator = d2 - step * d3 + step**2 * d4 / 6, d2 - step * d3 / 2
    return d2 * min(max(numerator / denominator, 0.4), 4.0) if denominator > 0 else d2


def _minimize_ece(sample: Sample, floor: float, initial_beta: float) -> float:
    """Find the β that minimizes the ECE, within `ECE_SEARCH_FACTOR` of `initial_beta`.

    The ECE is discontinuous where a row changes bin and has many local minima, so this is a grid
    search, refined twice around the best points.
    """
    sample = replace(sample, scores=to_numpy(sample.scores))

    def compute_ece(log_ratios: np.ndarray) -> np.ndarray:
        def sum_residuals(x: np.ndarray, y: np.ndarray, weight: np.ndarray | None) -> np.ndarray:
            if x.ndim == 2:
                top_class = x.argmax(axis=1)
                y = top_class == y if y.ndim == 1 else y[np.arange(len(y)), top_class]
            bin_sums = []
            for beta in (initial_beta * np.exp(log_ratios)).tolist():
                # Adding 1e-9 keeps an aggregated score of 0.5 in its bin despite rounding error.
                p = sigmoid(beta * x + 1e-9) if x.ndim == 1 else 1 / np.exp(beta * x).sum(axis=1)
                residuals = np.subtract(y, p, dtype=float) * (1.0 if weight is None else weight)
                bin_sums.append(sum_by_bin(p, ECE_BIN_EDGES, residuals)[0])
            return np.array(bin_sums)

        return np.abs(
            reduce_blocks(sum_residuals, sample.scores, sample.y, sample.weights.values)
            if sample.is_binary
            else _sum_over_relative_logits(sum_residuals, sample, floor)
        ).sum(axis=1)

    # A small sample has a rougher objective and cheaper evaluations, so it gets a finer grid.
    step_count = 200 if sample.score_count <= 2 * BLOCK_SIZE else 20
    step = np.log(ECE_SEARCH_FACTOR) / step_count
    grid = np.arange(-step_count, step_count + 1) * step
    errors = compute_ece(grid)
    for center_count in (step_count // 10, step_count // 20):
        centers = grid[np.lexsort((np.abs(grid), errors.round(9)))[:center_count]]
        step /= 5
        neighbors = (centers[:, None] + step * np.array([-4, -3, -2, -1, 1, 2, 3, 4])).ravel()
        grid, errors = np.append(grid, neighbors), np.append(errors, compute_ece(neighbors))
    return initial_beta * float(np.exp(grid[np.lexsort((np.abs(grid), errors.round(9)))[0]]))
