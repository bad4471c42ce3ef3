"""The pilot fit of a multiclass sample: clip bounds, a temperature and effective row weights.

A relative logit is a logit minus the maximum of its row. A row's margin is the difference between
its two largest distinct logits.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from calibrant.maps.adjusted_softmax import (
    apply_temperature,
    compute_clipped_exp,
    compute_relative_logits,
)
from calibrant.numerics.arrays import MAX_FINITE_SCORE, cast_like, subtract_row_max
from calibrant.numerics.blocks import add_tuples, map_blocks, reduce_blocks
from calibrant.numerics.optimization import compute_temperature_derivatives, minimize_newton
from calibrant.numerics.progress import track_progress
from calibrant.validation.sample import Sample, Weights

MAX_CACHED_SCORES = 2**22  # larger samples are transformed again in each pass, to save memory
MIN_SCORES_FOR_PROGRESS = 2**24  # larger fits take seconds, so they show a progress bar
MIN_SCORES_FOR_FLOAT32 = 2**18  # larger samples are fitted in float32
MAX_FIT_ROWS = 2**17  # larger samples are subsampled, mostly among the rows with small errors
MAX_RANGE_IN_MARGINS = 1e3  # a logit this many median margins below its row's maximum is clipped
TEMPERATURE_PRIOR_STRENGTH = 2.0  # shrinks towards T = 1; tuned on samples of 30 and 80 rows


class BlockCache[T]:
    """The blocks of a sample's scores after `transform`, cached for repeated passes."""

    def __init__(self, sample: Sample, transform: Callable[[np.ndarray], T]) -> None:
        self._sample, self._transform = sample, transform
        self._cache: dict[int, T] = {}

    def sum(self, kernel: Callable[[T, slice], tuple[object, ...]]) -> tuple[np.ndarray, ...]:
        """Sum each element of ``kernel(block, row_slice)`` over the blocks, in float64."""

        def sum_block(x: np.ndarray, row_indices: np.ndarray) -> tuple[np.ndarray, ...]:
            start = int(row_indices[0])
            block = self._cache[start] if start in self._cache else self._transform(x)
            if self._sample.score_count <= MAX_CACHED_SCORES:
                self._cache[start] = block
            return tuple(
                np.asarray(total, float) for total in kernel(block, slice(start, start + len(x)))
            )

        return reduce_blocks(
            sum_block, self._sample.scores, np.arange(len(self._sample)), combine=add_tuples
        )

    def map_rows(self, kernel: Callable[[T, slice], np.ndarray]) -> np.ndarray:
        """Concatenate ``kernel(block, row_slice)``, which returns one number per row."""
        output = np.empty(len(self._sample))

        def fill_block(block: T, rows: slice) -> tuple[()]:
            output[rows] = kernel(block, rows)
            return ()

        self.sum(fill_block)
        return output


def compute_residuals(p: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Compute `p` minus the labels `y`, which are class indices or rows of soft labels."""
    if y.ndim == 2:
        return p - cast_like(y, p)
    residuals = p.copy(order="K")
    residuals[np.arange(len(y)), y] -= 1
    return residuals


@dataclass(frozen=True)
class PilotFit:
    """A temperature scaling fit, which is the starting point and prior mean of larger models."""

    sample: Sample
    """The rows to fit, with explicit weights in units of effective observations."""
    input_row_count: float
    """The total weight of the input: the number of rows, or the sum of their counts."""
    max_logit_range: float
    """A logit this far below its row's maximum is clipped, as is a probability of 0."""
    clip_bound: float
    """The relative logit that replaces a clipped one: 1 below the lowest of the others."""
    floor: float
    """`clip_bound` if any logit is clipped, or else below −`max_logit_range`."""
    slope: float
    """The inverse temperature, 1 / T."""
    uncalibrated_loss: float
    """The log loss of the input scores, summed over `sample`."""
    brier_score: float
    """The Brier score after temperature scaling."""
    use_float32: bool
    """If True, compute in float32: it is twice as fast, and its rounding errors average out."""

    @classmethod
    def from_sample(cls, sample: Sample, *, exact: bool = False) -> PilotFit:
        """Fit the temperature to `sample`. If `exact`, use neither subsampling nor float32."""
        with track_progress(
            "Finding a temperature", enabled=sample.score_count > MIN_SCORES_FOR_PROGRESS
        ):
            row_maxima, margins, relative_minima = _compute_row_extrema(sample)
            margin = _compute_median_margin(margins, sample.weights.to_array())
            max_logit_range = MAX_RANGE_IN_MARGINS * max(margin, 1.0)
            min_logit = float(relative_minima.min())
            is_clipped = min_logit <= -max_logit_range
            clip_bound = (
                min(_find_min_unclipped(sample, max_logit_range) if is_clipped else min_logit, -2.0)
                - 1
            )
            floor = clip_bound if is_clipped else -max_logit_range - 1
            use_float32 = (
                max(margin, 1 / margin, float(np.abs(row_maxima).max())) < MAX_RANGE_IN_MARGINS**2
                and sample.score_count > MIN_SCORES_FOR_FLOAT32
                and not exact
            )
            use_subsample = len(sample) > MAX_FIT_ROWS and not exact
            to_logits = partial(_compute_fit_logits, sample=sample, floor=floor)
            # In float32, rounding error would affect which rows are subsampled.
            logits = BlockCache(
                sample, partial(to_logits, use_float32=use_float32 and not use_subsample)
            )
            compute_loss = _make_temperature_loss(sample, logits)
            slope = _fit_inverse_temperature(sample, compute_loss, 2 / margin)
            errors = _compute_squared_errors(sample, logits, slope)
            information_ratio = _estimate_information_ratio(sample, logits, slope)
        if sample.y.ndim == 2:  # the expected squared error includes the soft label's variance
            errors = errors + (1 - np.einsum("ij,ij->i", sample.y, sample.y, dtype=float)).clip(0)
        weight = information_ratio * sample.weights.to_array()
        fit_sample = replace(sample, weights=Weights(len(sample), weight))
        if use_subsample:
            fit_sample, information_ratio = _subsample_rows(fit_sample, errors, logits, slope), 1.0
            compute_loss = _make_temperature_loss(fit_sample, BlockCache(fit_sample, to_logits))
        return cls(
            sample=fit_sample,
            input_row_count=sample.total_weight,
            max_logit_range=max_logit_range,
            clip_bound=clip_bound,
            floor=floor,
            slope=slope,
            uncalibrated_loss=information_ratio * float(compute_loss(1.0)[0]),
            brier_score=float(weight @ errors / weight.sum()),
            use_float32=use_float32,
        )

    def compute_log_probabilities(self, x: np.ndarray) -> np.ndarray:
        """Compute ln p for the scores `x`, after temperature scaling."""
        logits = compute_relative_logits(x, self.sample.scale, self.floor, self.use_float32)
        return np.asarray(apply_temperature(logits, self.slope))


def _compute_fit_logits(
    x: np.ndarray, sample: Sample, floor: float, use_float32: bool = False
) -> np.ndarray:
    """Compute the clipped relative logits of the rows `x` of `sample`, with −inf for masks."""
    logits = compute_relative_logits(x, sample.scale, floor, use_float32)
    return sample.mask_logits(logits, x)


def _predict_probabilities(
    logits: np.ndarray, slope: float, biases: np.ndarray | None = None
) -> np.ndarray:
    """Compute softmax(`slope` × `logits` + `biases`) from relative logits."""
    z = logits * slope
    p = compute_clipped_exp(z if biases is None else subtract_row_max(z + cast_like(biases, z)))
    p /= p.sum(axis=1, keepdims=True)
    return p


def _compute_squared_errors(
    sample: Sample, logits: BlockCache[np.ndarray], slope: float, biases: np.ndarray | None = None
) -> np.ndarray:
    """Compute each row's squared error, summed over the classes."""
    return logits.map_rows(
        lambda block, rows: (
            compute_residuals(_predict_probabilities(block, slope, biases), sample.y[rows]) ** 2
        ).sum(axis=1)
    )


def _estimate_information_ratio(
    sample: Sample, logits: BlockCache[np.ndarray], slope: float
) -> float:
    """Estimate the number of effective observations per unit of weight.

    Class biases are fitted first, by iterative scaling. Weights often reverse a resampling of the
    classes, and without biases the errors on heavily weighted rows would make the estimate too low.
    """
    if not sample.weights.has_importance:
        return 1.0
    biases, weight = np.zeros(len(sample.classes)), sample.weights.to_array()

    def sum_probabilities(block: np.ndarray, rows: slice) -> tuple[np.ndarray]:
        return (weight[rows] @ _predict_probabilities(block, slope, biases),)

    for _ in range(5):
        (expected_totals,) = logits.sum(sum_probabilities)
        biases += np.log((sample.class_totals + 0.5) / (expected_totals + 0.5))
    errors = _compute_squared_errors(sample, logits, slope, biases)
    # A bias overfits an observation that dominates its class, so its leverage counts as an error.
    # The leverage uses only class totals, so that a summary gives the same result as its rows.
    square_sums = sample.compute_class_totals(sample.weights.squares)
    class_leverage = (square_sums / (sample.class_totals**2 + 1e-18)).clip(None, 1)
    leverage = class_leverage[sample.y] if sample.y.ndim == 1 else sample.y @ class_leverage
    return sample.compute_information_ratio((1 - leverage) * errors + leverage)


def _compute_row_extrema(sample: Sample) -> np.ndarray:
    """Compute each row's maximum logit, margin and minimum relative logit, with shape (3, n)."""

    def compute_block(x: np.ndarray) -> np.ndarray:
        z = sample.scale.to_finite_logits(x)
        maxima = z.max(axis=1)
        relative_logits = z - maxima[:, None]
        minima = relative_logits.min(axis=1)
        relative_logits[relative_logits == 0] = -MAX_FINITE_SCORE
        return np.column_stack([maxima, -relative_logits.max(axis=1), minima])

    return map_blocks(compute_block, sample.scores, float).T


def _find_min_unclipped(sample: Sample, max_logit_range: float) -> float:
    """Find the lowest relative logit in `sample` that is above −`max_logit_range`."""

    def find_block_min(x: np.ndarray) -> float:
        logits = subtract_row_max(sample.scale.to_finite_logits(x))
        return float((logits * (logits > -max_logit_range)).min())

    return reduce_blocks(find_block_min, sample.scores, combine=min)


def _compute_median_margin(margins: np.ndarray, weight: np.ndarray) -> float:
    """Compute the weighted median of the finite positive `margins`, or 1 if there are none."""
    mask = (margins > 1e-100) & (margins < 1e30)
    if not mask.any():
        return 1.0
    # At exactly 0.5, rounding error could select either of two rows.
    return float(
        np.quantile(margins[mask], 0.49999993, weights=weight[mask], method="inverted_cdf")
    )


def _make_temperature_loss(
    sample: Sample, logits: BlockCache[np.ndarray]
) -> Callable[[float], np.ndarray]:
    """Make a cached function from 1 / T to the log loss of `sample` and its derivatives."""
    weight = sample.weights.to_array()

    @cache
    def compute_loss(beta: float) -> np.ndarray:
        return logits.sum(
            lambda block, rows: (
                compute_temperature_derivatives(beta, block, sample.y[rows], weight[rows]),
            )
        )[0]

    return compute_loss


def _fit_inverse_temperature(
    sample: Sample, compute_loss: Callable[[float], np.ndarray], initial_beta: float
) -> float:
    """Find the posterior mode of 1 / T, under a heavy-tailed prior on ln T centered at T = 1."""
    information_ratio = sample.compute_information_ratio(np.ones(len(sample)))

    def compute_objective(theta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        loss, derivative, variance = information_ratio * compute_loss(float(np.exp(theta[0])))[:3]
        prior_precision = 2 * TEMPERATURE_PRIOR_STRENGTH / (1 + theta[0] ** 2)
        gradient = derivative + prior_precision * theta
        # Limit a step to a factor of e in T: far from the mode, the curvature is unreliable.
        curvature = max(variance + max(derivative, 0.0) + prior_precision, abs(gradient[0]))
        loss += TEMPERATURE_PRIOR_STRENGTH * np.log1p(theta[0] ** 2)
        return loss, gradient, np.array([[curvature]])

    start = np.array([0.0 if 0.1 < initial_beta < 10 else np.log(initial_beta)])
    return float(np.exp(minimize_newton(compute_objective, start, tolerance=1e-3).theta[0]))


def _subsample_rows(
    sample: Sample, errors: np.ndarray, logits: BlockCache[np.ndarray], slope: float
) -> Sample:
    """Select at most `MAX_FIT_ROWS` rows by systematic sampling, with inverse probability weights.

    A row's inclusion probability increases with its error and the rarity of its class, so few
    informative rows are dropped. The result does not depend on the order of the rows.
    """
    weight = sample.weights.to_array()
    labels = sample.y if sample.y.ndim == 1 else sample.y.argmax(axis=1)
    norms = np.sqrt(errors)
    importance = (
        weight * (norms + 0.1 * norms.mean() + 1e-9) / np.sqrt(np.bincount(labels, weight)[labels])
    )
    inclusion_p = importance / importance.sum() * MAX_FIT_ROWS
    for _ in range(10):  # redistribute the probability in excess of 1 to the other rows
        inclusion_p = np.minimum(inclusion_p * MAX_FIT_ROWS / np.minimum(inclusion_p, 1).sum(), 1)
    # A fixed projection of p breaks ties between rows with the same label and error.
    projection = np.sqrt(np.arange(len(sample.classes)))
    tie_breaker = logits.map_rows(
        lambda block, _: _predict_probabilities(block, slope) @ projection
    )
    order = np.lexsort((weight, tie_breaker.round(9), errors.round(9), labels))
    cumulative_counts = np.floor(0.5 + np.cumsum(inclusion_p[order]))
    rows = order[np.diff(cumulative_counts, prepend=0) > 0]
    # Subsampling adds variance, so the new weights are converted to effective observations too.
    weight = weight[rows] / inclusion_p[rows]
    subsample = replace(
        sample.take(rows), weights=Weights(len(rows), weight, weight / inclusion_p[rows])
    )
    information_ratio = subsample.compute_information_ratio(errors[rows])
    return replace(subsample, weights=Weights(len(rows), weight * information_ratio))
