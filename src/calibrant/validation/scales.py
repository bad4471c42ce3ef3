"""Score scales, and the validation of scores against them.

A `Scale` defines its valid range and its conversions to logits and probabilities. Its methods use
only the array API, so maps can call them on NumPy, torch, ONNX and SQL values. Percentages and log
probabilities are converted to their `base` scale during validation, so no method or map sees them.
"""

import math

import numpy as np

from calibrant.numerics.arrays import (
    MAX_FINITE_SCORE,
    MIN_POSITIVE_FLOAT64,
    Array,
    as_float,
    cast_like,
    clip,
    compute_one_vs_rest_logits,
    get_namespace,
    log_sigmoid,
    log_softmax,
    logit,
    sigmoid,
    softmax,
    to_column_major,
    to_numpy,
)
from calibrant.numerics.blocks import map_blocks, reduce_blocks
from calibrant.validation.containers import as_float_array
from calibrant.validation.errors import build_row_error, format_option
from calibrant.validation.options import ScaleName

MIN_ROUNDED_PROBABILITY, MAX_ROUNDED_PROBABILITY = -1e-4, 1 + 1e-4
ROW_SUM_TOLERANCE = 0.03


class Scale:
    """Base class of the scales. The defaults treat scores as unbounded logits."""

    name: ScaleName
    bounds = (-MAX_FINITE_SCORE, MAX_FINITE_SCORE)
    """The scores that correspond to probabilities of 0 and 1."""
    logit_clip_bounds = (-MAX_FINITE_SCORE, MAX_FINITE_SCORE)
    """The default finite logits to which scores at `bounds` are clipped."""
    is_probability = False
    is_ranking_only = False
    """Whether the scores imply no probability, so that there is no identity calibration."""
    supports_masking = False
    """Whether a multiclass score of −inf excludes that class."""
    edge_tolerance = 0.0
    """The distance within which a score counts as equal to a bin edge."""

    def __repr__(self) -> str:
        return self.name.upper()

    def __reduce__(self) -> str:
        return repr(self)  # copying or unpickling returns the module-level singleton

    @property
    def base(self) -> Scale:
        """The scale to which scores are converted before methods and maps receive them."""
        return self

    def to_base(self, x: Array, *, multiclass: bool = False) -> Array:
        """Convert valid scores to `base`, elementwise or, if `multiclass`, by row."""
        return x

    def is_valid(self, x: Array) -> Array:
        """Return whether each float64 score is in this scale's range. NaN is always invalid."""
        raise NotImplementedError

    def is_valid_row(self, x: Array) -> Array:
        """Return whether each row of multiclass scores is valid, with shape (n, 1)."""
        return get_namespace(x).all(self.is_valid(x), axis=1, keepdims=True)

    def format_error_template(self) -> str:
        """Return the error message for an invalid score, with ``{}`` in place of its value."""
        return (
            "{} is too large for a score; drop the row, or pass "
            f"{format_option('scale', 'logit')} for logits"
        )

    def clip_scores(self, x: Array) -> Array:
        """Clip valid scores that exceed `bounds` because of rounding."""
        return x

    def to_logits(self, x: Array, low: Array = None, high: Array = None) -> Array:
        """Convert binary scores to float64 logits, clipped to [`low`, `high`]."""
        return clip(as_float(x), low, high)

    def to_class_logits(self, x: Array, floor: float) -> Array:
        """Convert multiclass scores to logits. Probabilities are first clipped below at `floor`."""
        return as_float(x, use_float32=True)

    def to_finite_logits(self, x: Array) -> Array:
        """Convert multiclass scores to float64 logits, clipped to ±`MAX_FINITE_SCORE`."""
        return clip(to_column_major(as_float(x)), -MAX_FINITE_SCORE, MAX_FINITE_SCORE)

    def from_logits(self, z: Array, *, multiclass: bool = False) -> Array:
        """Convert logits to this scale, elementwise or, if `multiclass`, by row."""
        return z

    def to_probabilities(self, x: Array, edge_tolerance: float = 0.0) -> Array:
        """Convert scores to probabilities elementwise, adding `edge_tolerance` to logits first."""
        return sigmoid(as_float(x) + edge_tolerance)

    def to_one_vs_rest(self, x: Array) -> Array:
        """Convert multiclass scores to one-vs-rest scores on the same scale."""
        return x

    def to_positive_score(self, x: Array) -> Array:
        """Reduce binary scores of shape (n,), (n, 1) or (n, 2) to the positive class's score."""
        if x.ndim == 1:
            return x
        return x[:, 0] if x.shape[1] == 1 else self._combine_columns(x[:, 0], x[:, 1])

    def _combine_columns(self, negative: Array, positive: Array) -> Array:
        return as_float(positive) - as_float(negative)


class _Score(Scale):
    name = "score"
    is_ranking_only = True

    def is_valid(self, x: Array) -> Array:
        return abs(x) < MAX_FINITE_SCORE


class _Logit(Scale):
    name: ScaleName = "logit"
    supports_masking = True
    # The exponentials of NumPy, ONNX and SQL differ in the last bit.
    edge_tolerance = 2.0**-36

    def is_valid(self, x: Array) -> Array:
        # Databases order NaN above all numbers, so only an upper bound excludes it in SQL.
        return -abs(x) <= 0

    def is_valid_row(self, x: Array) -> Array:
        """Allow classes that are masked by −inf, but require a finite maximum in each row."""
        row_max = get_namespace(x).max(x, axis=1, keepdims=True)
        return super().is_valid_row(x) & (abs(row_max) < MAX_FINITE_SCORE)

    def to_one_vs_rest(self, x: Array) -> Array:
        return compute_one_vs_rest_logits(as_float(x))


class _Probability(Scale):
    name = "probability"
    bounds = (0.0, 1.0)
    logit_clip_bounds = (-700.0, 37.0)
    is_probability = True

    def is_valid(self, x: Array) -> Array:
        return (x >= MIN_ROUNDED_PROBABILITY) & (x <= MAX_ROUNDED_PROBABILITY)

    def format_error_template(self) -> str:
        return (
            "{} is not a probability in [0, 1], but scale is 'probability'; correct or drop the "
            f"row, or fit with {format_option('scale', 'logit')}, 'percent', 'logprob' or 'score'"
        )

    def clip_scores(self, x: Array) -> Array:
        return clip(x, 0.0, 1.0)

    def to_logits(self, x: Array, low: Array = None, high: Array = None) -> Array:
        return clip(logit(as_float(x)), low, high)

    def to_class_logits(self, x: Array, floor: float) -> Array:
        xp, x = get_namespace(x), as_float(x, use_float32=True)
        return xp.log(
            clip(x, max(floor, MIN_POSITIVE_FLOAT64 if x.dtype == xp.float64 else 2.0**-149))
        )

    def to_finite_logits(self, x: Array) -> Array:
        x = to_column_major(as_float(x))
        return get_namespace(x).where(x > 0, self.to_class_logits(x, 1e-300), -MAX_FINITE_SCORE)

    def from_logits(self, z: Array, *, multiclass: bool = False) -> Array:
        return softmax(as_float(z)) if multiclass else sigmoid(as_float(z))

    def to_probabilities(self, x: Array, edge_tolerance: float = 0.0) -> Array:
        return x

    def _combine_columns(self, negative: Array, positive: Array) -> Array:
        # A row that sums to about 1 is not normalized, which could move it across a bin edge.
        xp, total = get_namespace(negative), negative + positive
        p = (positive + 0.5 * xp.astype(total == 0, total.dtype)) / xp.where(total == 0, 1, total)
        return xp.where(xp.abs(total - 1) <= ROW_SUM_TOLERANCE, positive, p)


class _Percent(Scale):
    name = "percent"

    @property
    def base(self) -> Scale:
        return PROBABILITY

    def is_valid(self, x: Array) -> Array:
        return (x >= 100 * MIN_ROUNDED_PROBABILITY) & (x <= 100 * MAX_ROUNDED_PROBABILITY)

    def format_error_template(self) -> str:
        return "{} is not a percentage in [0, 100], but scale is 'percent'; correct or drop the row"

    def to_base(self, x: Array, *, multiclass: bool = False) -> Array:
        return clip(as_float(x) / 100, 0.0, 1.0)

    def from_logits(self, z: Array, *, multiclass: bool = False) -> Array:
        return 100 * PROBABILITY.from_logits(z, multiclass=multiclass)


class _LogProbability(_Logit):
    name = "logprob"

    @property
    def base(self) -> Scale:
        return PROBABILITY

    def is_valid(self, x: Array) -> Array:
        return x <= MAX_ROUNDED_PROBABILITY - 1

    def format_error_template(self) -> str:
        return "{} is above 0, but scale is 'logprob'; correct or drop the row"

    def to_base(self, x: Array, *, multiclass: bool = False) -> Array:
        """Exponentiate. Multiclass rows are renormalized, since a top-k list sums to below 1."""
        x = as_float(x)
        return softmax(x) if multiclass else get_namespace(x).exp(clip(x, None, 0.0))

    def from_logits(self, z: Array, *, multiclass: bool = False) -> Array:
        return log_softmax(as_float(z)) if multiclass else log_sigmoid(as_float(z))


PROBABILITY, LOGIT, SCORE = _Probability(), _Logit(), _Score()
PERCENT, LOGPROB = _Percent(), _LogProbability()
SCALES: dict[str, Scale] = {
    scale.name: scale for scale in (PROBABILITY, PERCENT, LOGIT, LOGPROB, SCORE)
}


def check_scores(
    x: Array,
    score_range: tuple[float, float],
    scale: Scale,
    parameter_name: str = "scores",
    error_template: str | None = None,
    *,
    multilabel: bool = False,
) -> Array:
    """Return `x` clipped to the bounds of `scale`. Raise RowError for NaN or an invalid score.

    `score_range` is the minimum and the maximum of `x`. `error_template` overrides the message of
    `scale`.
    """
    low, high = score_range
    if not (scale.is_valid(low) and scale.is_valid(high)):
        x = as_float_array(x, parameter_name)
        if math.isnan(low):
            raise build_row_error(
                parameter_name, x, np.isnan(x), "the score is missing (NaN); drop the row"
            )
        raise build_row_error(
            parameter_name,
            x,
            ~scale.is_valid(as_float(x)),
            error_template or scale.format_error_template(),
        )
    if max(-low, high) >= MAX_FINITE_SCORE and x.ndim == 2 and x.shape[1] > 1 and not multilabel:
        _check_row_maxima(as_float_array(x, parameter_name), scale, parameter_name)
    return scale.clip_scores(x) if low < scale.bounds[0] or high > scale.bounds[1] else x


def _check_row_maxima(x: np.ndarray, scale: Scale, parameter_name: str) -> None:
    """Raise RowError if the maximum of a row of multiclass logits is not finite."""
    is_invalid = map_blocks(lambda block: ~scale.is_valid_row(as_float(block)), x, bool)
    if not is_invalid.any():
        return
    if x[is_invalid.argmax()].max() > 0:
        raise build_row_error(
            parameter_name,
            x,
            x >= np.float64(MAX_FINITE_SCORE),
            "the logit is {}; replace it with a finite value",
        )
    raise build_row_error(
        parameter_name,
        x[:, :1],
        is_invalid,
        "every logit is {}, but at least one must be finite; drop the row",
    )


def check_row_sums(x: np.ndarray, parameter_name: str, advice: str) -> None:
    """Raise RowError, with `advice`, if a row of probabilities does not sum to about 1."""

    def compute_max_deviation(block: np.ndarray) -> float:
        block = as_float(block, use_float32=True)
        # A matrix product is much faster than sum(axis=1) on short rows.
        sums = block @ cast_like(np.ones(block.shape[1]), block)
        return float(max(sums.max() - 1, 1 - sums.min()))

    # Each probability may have been rounded to two decimals.
    tolerance = min(max(ROW_SUM_TOLERANCE, 0.005 * x.shape[1]), 0.15)
    if reduce_blocks(compute_max_deviation, x, combine=max) > tolerance:
        sums = to_numpy(x).sum(axis=1, dtype=float)
        is_invalid = np.abs(sums - 1) >= min(tolerance, np.abs(sums - 1).max())
        raise build_row_error(
            parameter_name, sums.round(4), is_invalid, "the row sums to {}, not 1; " + advice
        )
