"""Selective classification: a confidence threshold with a guaranteed error rate."""

import math
import sys
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np

from calibrant.decisions import learn_then_test
from calibrant.decisions.common import format_exact_percent
from calibrant.exceptions import InvalidInputError, InvalidParameterError
from calibrant.formatting.docstrings import fill_docstring
from calibrant.formatting.result import TableResult, to_jsonable
from calibrant.formatting.tables import TextTable
from calibrant.formatting.values import format_percent
from calibrant.methods.cutoffs import find_min_scores
from calibrant.metrics.binary_views import to_top_label_sample
from calibrant.runtime.document import JsonValue
from calibrant.validation.containers import ArrayLike
from calibrant.validation.errors import format_option, format_value
from calibrant.validation.options import Label, ScaleName, ScaleOption
from calibrant.validation.sample import Sample
from calibrant.validation.scales import LOGPROB, PERCENT, PROBABILITY, SCALES, Scale
from calibrant.validation.validators import AggregatedInput, validate_evaluation_input

# The quantity to compare with the threshold: for a top-label score, and for a two-sided one.
_RULE_QUANTITIES = {
    "probability": ("the top class's probability", "the larger of p and 1 - p"),
    "percent": ("the percentage", "the larger of the percentage and 100 minus it"),
    "logit": ("the logit", "the absolute value of the logit"),
    "logprob": ("the log probability", "the larger of log(p) and log(1 - p)"),
}
_SIGNIFICAND_BITS = np.array([[8], [11], [24]])  # of bfloat16, float16 and float32


class RiskCoverage(NamedTuple):
    """The risk-coverage curve: the accepted proportion and its error rate at each threshold."""

    confidence: np.ndarray
    coverage: np.ndarray
    risk: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Abstention(TableResult):
    """The result of `abstention`.

    Attributes
    ----------
    threshold : float or None
        The minimum confidence at which to accept a prediction, on `scale`. None if no threshold is
        valid.
    coverage : float
        The proportion of the rows that are accepted, or 0 if `threshold` is None.
    risk : float or None
        The error rate among the accepted rows.
    rows : int
        The number of observations.
    rows_needed : int or None
        If `threshold` is None, the estimated sample size at which one would be valid. None if no
        sample size would be sufficient.
    error, confidence : float
        The requested maximum error rate and confidence level.
    two_sided : bool
        Whether a row's confidence is max(p, 1 − p), as it is for two classes.
    curve : RiskCoverage
        The arrays ``confidence``, ``coverage`` and ``risk``, for each candidate threshold. This
        ``confidence`` is a probability on every scale.
    scale : str
        The scale of `threshold`: that of the input for one score per row, and otherwise
        "probability".
    verdict : str
    table : TextTable
    dropped_rows : mapping
        The number of input rows that were left out, by reason.

    Examples
    --------
    >>> result = abstention([1] * 20, [0.9] * 20)
    >>> result.threshold, result.rows_needed
    (None, 59)
    """

    threshold: float | None
    coverage: float
    risk: float | None
    rows: int
    rows_needed: int | None
    error: float
    confidence: float
    two_sided: bool
    curve: RiskCoverage
    scale: ScaleName = "probability"

    def _format_conclusion(self) -> str:
        error, level = format_exact_percent(self.error), format_exact_percent(self.confidence)
        if self.threshold is None or self.risk is None:
            text = f"No threshold can promise, with {level} confidence, at most {error} errors."
            if self.rows_needed is None:
                return f"{text} Even the surest answers here are wrong too often."
            return (
                f"{text} That would take about {self.rows_needed:,} rows like these, and there "
                f"{'is' if self.rows == 1 else 'are'} {self.rows:,}."
            )
        quantity = _RULE_QUANTITIES[self.scale][self.two_sided]
        rule = f"Answer where {quantity} is at least {self.threshold!r}, and abstain elsewhere."
        return (
            f"{'Answer every case.' if self.coverage == 1 else rule} With {level} confidence, at "
            f"most {error} of the answers to cases like these are then wrong. Here it answers "
            f"{format_percent(self.coverage)} of the rows, {format_percent(self.risk)} wrongly."
        )

    @property
    def table(self) -> TextTable:
        """The error rate at several coverage levels, and at the selected threshold."""
        confidence, coverage, risk = self.curve
        coverage_levels = [0.1, 0.25, 0.5, 0.75, 1.0, self.coverage or 1.0]

        def format_confidence(p: float) -> str:
            score = _to_scale(p, SCALES[self.scale])
            is_logarithmic = self.scale in ("logit", "logprob")
            return format_percent(p) + (f" ({self.scale} {score:.4g})" if is_logarithmic else "")

        rows = [
            [
                format_percent(coverage[i]),
                format_confidence(confidence[i]),
                format_percent(risk[i]),
                "yes" if coverage[i] == self.coverage else "",
            ]
            for i in np.unique(coverage.searchsorted(coverage_levels))
        ]
        note = "These are the rates on these rows. Only a chosen threshold carries the promise."
        return TextTable(["Answered", "Least confidence", "Wrong", "Chosen"], rows, note)

    def to_dict(self) -> dict[str, JsonValue]:
        return to_jsonable(
            {
                "verdict": self.verdict,
                "dropped_rows": self.dropped_rows,
                # JSON has no -inf, and null means that no threshold is valid.
                "threshold": self.threshold and max(self.threshold, -sys.float_info.max),
                "scale": self.scale,
                "coverage": self.coverage,
                "risk": self.risk,
                "rows": self.rows,
                "rows_needed": self.rows_needed,
                "error": self.error,
                "confidence": self.confidence,
                "two_sided": self.two_sided,
                "curve": {
                    "confidence": self.curve.confidence.tolist(),
                    "coverage": self.curve.coverage.tolist(),
                    "risk": self.curve.risk.tolist(),
                },
            }
        )


@fill_docstring
def abstention(
    y: ArrayLike | AggregatedInput,
    p: ArrayLike | None = None,
    error: float = 0.05,
    confidence: float = 0.95,
    *,
    top_label: bool = False,
    sample_weight: ArrayLike | None = None,
    counts: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    scale: ScaleOption = "probability",
    pos_label: Label = None,
    classes: ArrayLike | None = None,
) -> Abstention:
    """Find a confidence threshold above which the model's error rate is at most `error`.

    The prediction is the most probable class, and the confidence is its probability. The threshold
    is selected with exact binomial tests (Learn then Test: Angelopoulos et al., 2021,
    arXiv:2110.01052). The guarantee does not require calibration. It requires independent rows
    from the distribution of future cases, which were not used to fit the model or a calibrator.

    Parameters
    ----------
    {y, p}
    error : float, default 0.05
        The maximum error rate among the accepted predictions.
    confidence : float, default 0.95
        The probability, over the sampling of these rows, that the guarantee holds.
    top_label : bool, default False
        If True, `p` is the confidence of a prediction and `y` indicates whether it was correct.
    sample_weight, groups : array-like of shape (n,), optional
        Unequal weights or rows that share a group raise an error, as they void the guarantee.
    {counts}
    {scale of p}
    {pos_label, classes}

    Returns
    -------
    Abstention
        Its ``threshold`` is on `scale` for one score per row, and a probability for several.

    Examples
    --------
    >>> y, p = [1, 0, 1, 0], [0.99, 0.99, 0.7, 0.7]
    >>> result = abstention(y, p, error=0.05, counts=[594, 6, 280, 120])
    >>> result.threshold, result.coverage, result.risk
    (0.8, 0.6, 0.01)
    """
    sample = validate_evaluation_input(y, p, sample_weight, counts, pos_label, classes, scale)
    return compute_abstention(sample.with_groups(groups), error, confidence, top_label)


def compute_abstention(
    sample: Sample, error: float = 0.05, confidence: float = 0.95, top_label: bool = False
) -> Abstention:
    """Compute the result of `abstention` for a validated sample of probabilities."""
    for name, value, example in (("error", error, 0.05), ("confidence", confidence, 0.95)):
        if not isinstance(value, Real) or not 1e-12 <= value < 1:
            raise InvalidParameterError(
                f"{name}={format_value(value)} must lie between 0 and 1, such as {example}"
            )
    _check_iid(sample)
    error, confidence = float(error), float(confidence)
    two_sided = sample.is_binary and not top_label
    row_confidence, error_counts = _count_errors(to_top_label_sample(sample), two_sided)
    scale = sample.input_scale if sample.metadata.column_count == 1 else PROBABILITY
    # 1 - 0.07 differs from 0.93 by a rounding error, and no threshold may separate the two.
    # Percentages may have had single precision before they were converted. The epsilon of half
    # precision would chain all values into one tie.
    is_double = row_confidence.dtype == np.float64 and scale is not PERCENT
    tie_tolerance = float(np.finfo(np.float64 if is_double else np.float32).eps) * two_sided
    candidates = learn_then_test.build_candidate_thresholds(
        row_confidence, error_counts, sample.weights.counts, tie_tolerance
    )
    row_count = candidates.accepted_counts[-1]
    curve = RiskCoverage(
        candidates.min_accepted.astype(float),
        candidates.accepted_counts / row_count,
        candidates.error_counts / candidates.accepted_counts,
    )
    common_fields = error, confidence, two_sided, curve, scale.name

    index = learn_then_test.select_valid_threshold(
        candidates.accepted_counts, candidates.error_counts, error, 1 - confidence
    )
    if index is None:
        required_rows = learn_then_test.estimate_required_rows(candidates, error, 1 - confidence)
        return Abstention(
            None,
            0.0,
            None,
            int(row_count),
            required_rows,
            *common_fields,
            dropped_rows=sample.metadata.dropped_rows,
        )
    bounds = float(candidates.max_rejected[index]), float(candidates.min_accepted[index])
    if math.isinf(bounds[0]):
        threshold = _to_scale(0.5 if two_sided else 0.0, scale)
    else:
        threshold = learn_then_test.round_threshold(*bounds, row_confidence.dtype)
        if scale is not PROBABILITY or row_confidence.dtype == np.float32:  # possibly bfloat16
            threshold = _convert_threshold(threshold, *bounds, scale)
    coverage, risk = float(curve.coverage[index]), float(curve.risk[index])
    return Abstention(
        threshold,
        coverage,
        risk,
        int(row_count),
        None,
        *common_fields,
        dropped_rows=sample.metadata.dropped_rows,
    )


def _to_scale(p: float, scale: Scale) -> float:
    """Convert the probability `p` to `scale`. The result is exact for 0 and 0.5."""
    if scale in (PROBABILITY, PERCENT):
        return 100 * p if scale is PERCENT else p
    with np.errstate(divide="ignore"):
        return float(np.log(p if scale is LOGPROB else np.float64(p) / (1 - p)))


def _convert_threshold(
    threshold: float, max_rejected: float, min_accepted: float, scale: Scale
) -> float:
    """Convert a `threshold` between two probabilities to a short score that separates their scores.

    NumPy and torch round a Python float to the dtype of the scores before they compare, so the
    result must not round to a rejected score in any dtype.
    """
    width, score = min_accepted - max_rejected, _to_scale(threshold, scale)
    roundings = np.array([round(score, digit_count) for digit_count in range(17)])
    with np.errstate(all="ignore"):
        significands, exponents = np.frexp(roundings)
        low_precision = np.ldexp(
            np.ldexp(significands, _SIGNIFICAND_BITS).round(), exponents - _SIGNIFICAND_BITS
        )
        p = scale.base.to_probabilities(scale.to_base(np.vstack([roundings, low_precision])))
    is_valid = (
        (np.abs(p[0] - threshold) <= width / 32)
        & (p[0] < min_accepted)
        & (np.abs(p - max_rejected) > 1e-15).all(axis=0)
    )
    if is_valid.any():
        return float(roundings[is_valid.argmax()])
    # A value that is nearer to the accepted score cannot round to the rejected one.
    target = max(min_accepted - width / 4, math.nextafter(max_rejected, 1))
    return float(find_min_scores(scale, np.array([target]))[0])


def _check_iid(sample: Sample) -> None:
    """Raise an error if `sample` has importance weights or rows that share a group."""
    if sample.censoring is not None:
        raise InvalidInputError(
            "y has censored subjects, but the error rate guarantee needs every outcome; pass a "
            "cohort in which every subject was followed to the horizon"
        )
    if sample.weights.has_importance:
        raise InvalidInputError(
            "the rows have unequal importance weights, but the error rate guarantee needs equal "
            f"weights; use {format_option('counts')} if a row represents several cases, or sample "
            "the rows from the distribution of future cases"
        )
    if sample.groups is not None and np.bincount(sample.groups, sample.weights.counts).max() > 1:
        raise InvalidInputError(
            "groups has repeated values, but the error rate guarantee needs independent rows; "
            "keep one randomly sampled row per group"
        )


def _count_errors(sample: Sample, two_sided: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's confidence and its number of misclassified observations."""
    p, y, counts = sample.scores, sample.y, sample.weights.counts
    prediction, confidence = (p > 0.5, np.maximum(p, 1 - p)) if two_sided else (True, p)
    if y.dtype.kind != "f":
        is_error = y != prediction
        return confidence, is_error if counts is None else is_error * counts
    error_counts = np.abs(y - np.float64(1) * prediction) * sample.weights.to_array()
    tolerance = np.maximum(4 * np.finfo(y.dtype).eps * sample.weights.to_array(), 1e-6)
    if (np.abs(error_counts - error_counts.round()) > tolerance).any():
        raise InvalidInputError(
            "y has soft labels, but the error rate guarantee needs integer error counts; pass hard "
            f"labels, or {format_option('counts')} such that each label × count is an integer"
        )
    return confidence, error_counts.round()
