"""Every decision to infer a scale or a class order from values, or to reject input for them.

The policy has four rules:

1. An option that was passed, or that a column name determines, is trusted. An explicit `scale`
   disables every inference about the scale, in the fit and in later batches.
2. An option is inferred once, in the fit, where the outcomes can contradict it. The result is
   saved in a `ScoreSchema`. A model that is only weak or biased contradicts nothing.
3. A later batch is rejected if it is invalid on the saved scale, or if another scale explains it
   decisively better than any slice or shift of the fitted scores.
4. If two interpretations are plausible and nothing determines which is meant, the error names the
   option that selects each one.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from calibrant.exceptions import (
    AmbiguousInputError,
    InvalidInputError,
    RowError,
    ScaleMismatchError,
)
from calibrant.numerics.arrays import Array, as_float, get_namespace, softmax, to_numpy
from calibrant.numerics.blocks import compute_value_range, reduce_blocks
from calibrant.validation.constants import MAX_TYPICAL_LOGIT, MISSING_VALUE_CODES
from calibrant.validation.containers import as_2d_array, as_float_array
from calibrant.validation.distribution import LogitConverter, ScoreDistribution, sort_finite_scores
from calibrant.validation.errors import (
    build_row_error,
    format_list,
    format_option,
    format_predicted_class_hint,
    format_value,
)
from calibrant.validation.evidence import (
    EVIDENCE_THRESHOLD,
    ClassSubsample,
    compute_decreasing_evidence,
    compute_increasing_evidence,
    compute_midranks,
    compute_trend_evidence,
    find_class_permutation,
)
from calibrant.validation.labels import LabelMappingSource
from calibrant.validation.options import CLI_MODE, ScaleName, ScaleOption
from calibrant.validation.sample import Sample
from calibrant.validation.scales import (
    LOGIT,
    LOGPROB,
    PERCENT,
    PROBABILITY,
    ROW_SUM_TOLERANCE,
    SCALES,
    SCORE,
    Scale,
    check_row_sums,
)
from calibrant.validation.schema import ScoreSchema

_MAX_DISCRETE_VALUES = 10  # so few distinct values, or rows, cannot identify a scale
_MIN_ROWS_FOR_INFERENCE = 20
_MAX_FIT_SUBSAMPLE_SCORES, _MAX_BATCH_SUBSAMPLE_SCORES = 2**12, 2**10
_MAX_MIXTURE_TEST_ROWS = 2**15
_IMAGE_EVIDENCE_THRESHOLD = 4.5  # a likelihood ratio of 90, after the penalties
_MIN_HARMFUL_LOGIT_ERROR = 0.1  # a scale whose misreading matters less is not tested
_MAX_ABS_BOUNDED_LOGIT = 16.0  # the logit of a score at a bound of its scale
_MAX_SHIFT_SPREAD_RATIO = 3.0  # a batch whose spread changed by more is not a shift
_MIN_UNIT_RATIO = 10.0  # of the spreads of two columns that have different units
_MAX_ABSENT_CLASS_SHARE = 0.25  # of the probability, for a named column without a label
_MISSING_CODE_SET = frozenset(MISSING_VALUE_CODES)
_TAIL_LENGTHS = 30  # the margin for a heavy tail, in lengths of its outermost 5%
# With more columns, one column of half-precision logits can be all integers by coincidence.
_MAX_CHECKED_COLUMNS = 100
_MAX_ASSIGNMENT_CLASSES = 2048  # the assignment problem is too slow for more classes
_MAX_CONFUSION_MATRIX_CLASSES = 128  # with more, a small subsample cannot cover every class
_SCALE_DESCRIPTIONS: dict[Scale, str] = {
    LOGIT: "logits",
    LOGPROB: "log probabilities",
    PERCENT: "percentages",
    PROBABILITY: "probabilities",
}


class LabelMapping(NamedTuple):
    """How labels were mapped to score columns. It is only needed until that mapping is checked."""

    source: LabelMappingSource
    alternative_order: list[int] | None = None
    """Each class's column in another order that is equally conventional."""
    is_one_hot: bool = False
    """Whether the input labels had one column for each class."""


# The scale, from the scores alone


def resolve_scale(
    option: ScaleOption, x: Array, score_range: tuple[float, float], counts: np.ndarray | None
) -> Scale:
    """Return the scale that `option` names or, for "auto", infer it from all the scores `x`.

    Raise if the scores are ambiguous. `score_range` is the minimum and the maximum of `x`.
    """
    if option != "auto":
        return SCALES[option]
    low, high = score_range
    is_single_column = x.ndim == 1 or x.shape[1] == 1
    if math.isnan(low):
        return LOGIT  # check_scores rejects NaN on every scale
    if PROBABILITY.is_valid(low) and PROBABILITY.is_valid(high):
        if not is_single_column:
            check_row_sums(
                x,
                "scores",
                f"{_format_non_class_columns_advice()}. If they are the classes of one model, pass "
                + _format_scale_options("probability", "logit"),
            )
        return PROBABILITY
    _check_probability_outliers(x, counts)
    if not is_single_column:
        _check_integer_columns(x)
        if PERCENT.is_valid(low) and PERCENT.is_valid(high):
            _check_percentage_rows(to_numpy(x))
        return LOGIT
    _check_fitted_missing_codes(x, score_range)
    is_ranking = low >= 0 and (
        high > MAX_TYPICAL_LOGIT or not reduce_blocks(_has_fractional_values, x)
    )
    return SCORE if is_ranking else LOGIT


def _format_non_class_columns_advice() -> str:
    features_option = "--features" if CLI_MODE.get() else "features= to Multicalibration"
    return (
        "if the columns are separate models, pass one at a time. If only one is a score, pass it "
        f"alone, and the others as {features_option}"
    )


def _format_scale_options(*names: ScaleName) -> str:
    return " or ".join(format_option("scale", name) for name in names)


def _build_missing_code_error(
    x: np.ndarray, is_suspect: np.ndarray, template: str, *scale_names: ScaleName
) -> RowError:
    """Build the error for a score that is either a missing-value code or on another scale."""
    return build_row_error(
        "scores",
        x,
        is_suspect,
        f"{template}; if it is invalid or a missing-value code, drop such rows; otherwise pass "
        + _format_scale_options(*scale_names),
    )


def _has_fractional_values(block: Array) -> bool:
    return bool((block != get_namespace(block).floor(block)).any())


def _is_outside_unit_interval(x: Array) -> Array:
    return ~PROBABILITY.is_valid(as_float(x, use_float32=True))


def _check_probability_outliers(x: Array, counts: np.ndarray | None) -> None:
    """Raise if `x` is in [0, 1] except for under 1% of its scores, or for codes such as −1."""

    def are_codes(outliers: Array) -> bool:
        return bool((outliers == outliers[:1]).all()) or not _has_fractional_values(outliers)

    def count_outliers(block: Array, counts: np.ndarray | None) -> float:
        is_outlier = _is_outside_unit_interval(block).reshape(len(block), -1)
        if counts is None:
            return float(get_namespace(block).count_nonzero(is_outlier))
        return float(counts @ is_outlier.sum(axis=1))

    threshold = 0.01 * (len(x) if counts is None else counts.sum()) * math.prod(x.shape[1:])
    head = x[: len(x) // 16 + 1]
    first_scores = head[:64].reshape(-1)[:1024]
    outliers = first_scores[_is_outside_unit_interval(first_scores)]
    if not are_codes(outliers) and reduce_blocks(count_outliers, head, None) >= threshold:
        return  # fast path: for real logits, the first rows already exceed the threshold
    x = to_numpy(x)
    is_outlier = _is_outside_unit_interval(x)
    if (are_codes(x[is_outlier]) or count_outliers(x, counts) < threshold) and (
        len(np.unique(x[~is_outlier])) >= _MAX_DISCRETE_VALUES
    ):
        raise _build_missing_code_error(
            x,
            is_outlier,
            "{} is outside [0, 1], unlike the other scores",
            "logit",
            "percent",
            "score",
        )


def _check_integer_columns(x: Array) -> None:
    """Raise if an integer column, such as IDs or labels, is among columns of fractional logits."""
    if (
        x.shape[1] > _MAX_CHECKED_COLUMNS
        or len(x) < 30
        or not any(float(value).is_integer() for value in x[0].tolist())
    ):
        return
    rows = to_numpy(x[:: len(x) // 1000 + 1])
    is_integer = rows == np.floor(rows)
    is_id_column = (
        is_integer.all(axis=0) & (rows.min(axis=0) < rows.max(axis=0)) & (rows >= 0).all(axis=0)
    )
    if is_id_column.any() and (is_integer.mean(axis=0) < 0.1).any():
        raise build_row_error(
            "scores",
            rows[:1],
            is_id_column[None],
            "{} is in a column of integers, but another column is fractional; if it contains IDs "
            f"or labels, drop the column; {_format_non_class_columns_advice()}. If they are "
            f"classes, pass {_format_scale_options('logit', 'score')}",
        )


def _check_percentage_rows(x: np.ndarray) -> None:
    """Raise if the rows sum to about 100, since they could be percentages or logits."""
    for rows in (x[:16], x):
        sums = rows.sum(axis=1, dtype=float)
        if not (_is_near(sums, 1) | _is_near(sums, 100)).all():
            return
    if (is_fraction := _is_near(sums, 1)).any():
        raise build_row_error(
            "scores",
            sums.round(4),
            is_fraction,
            "the row sums to {}, but others sum to 100; convert all rows to probabilities",
        )
    raise AmbiguousInputError(
        "cannot infer the scale, because the rows of scores sum to 100; pass "
        + _format_scale_options("percent", "logit")
    )


def _is_near(sums: np.ndarray, total: float) -> np.ndarray:
    return np.abs(sums / total - 1) <= ROW_SUM_TOLERANCE


def _check_fitted_missing_codes(x: Array, score_range: tuple[float, float]) -> None:
    """Raise if an extreme of `x` resembles a missing-value code, and not the other scores."""
    codes = [
        bound
        for bound in score_range
        if bound in MISSING_VALUE_CODES or (bound < 0 and bound.is_integer())
    ]
    if not codes:
        return
    x = to_numpy(x)
    other_scores = x[(x != codes[0]) & (x != codes[-1])]
    distribution = _estimate_distribution(other_scores, None) if other_scores.size else None
    if distribution is None or len(np.unique(other_scores)) <= _MAX_DISCRETE_VALUES:
        return
    # A heavy tail explains an isolated extreme, but not one that is repeated.
    is_repeated = len(x) - len(other_scores) > 2
    if codes := _select_implausible_scores(codes, distribution, allow_heavy_tail=not is_repeated):
        raise _build_missing_code_error(
            x, np.isin(x, codes), "{} is far from the other scores", "score", "logit"
        )


def _select_implausible_scores(
    scores: Iterable[float], distribution: ScoreDistribution, *, allow_heavy_tail: bool = True
) -> list[float]:
    """Select the `scores` that are negative among points, or far outside `distribution`."""
    low, second, *_ = quantiles = distribution.quantiles
    penultimate, high = quantiles[-2:]
    margin, factor = max((high - low) / 2, MAX_TYPICAL_LOGIT), allow_heavy_tail * _TAIL_LENGTHS
    is_points = low >= 0 and high > MAX_TYPICAL_LOGIT
    min_score = 0 if is_points else low - margin - factor * (second - low)
    max_score = high + margin + factor * (high - penultimate)
    return [float(score) for score in scores if not min_score <= score <= max_score]


# The saved result, and later batches


def add_distribution(
    schema: ScoreSchema,
    x: Array,
    score_range: tuple[float, float],
    counts: np.ndarray | None,
    *,
    is_scale_inferred: bool,
) -> ScoreSchema:
    """Return `schema` with what the checks of later batches need from the fitted scores `x`."""
    is_probability = schema.scale.is_probability
    # On any other scale, such probabilities fail the range check.
    if is_probability and (x.ndim == 2 or score_range[1] - score_range[0] > 0.5):
        distribution = None
    else:
        distribution = _estimate_distribution(x, counts, score_range)
    codes: list[float] = []
    if distribution and is_scale_inferred and x.ndim == 1 and not is_probability:
        codes = _select_implausible_scores(MISSING_VALUE_CODES, distribution)
    return replace(
        schema,
        missing_codes=tuple(codes),
        distribution=distribution,
        is_scale_inferred=is_scale_inferred,
    )


def merge_distribution(schema: ScoreSchema, other: ScoreDistribution | None) -> ScoreSchema:
    """Return `schema` after a fit to more scores, whose distribution is `other`."""
    if schema.distribution is None or other is None:
        return replace(schema, missing_codes=(), distribution=None)
    distribution = schema.distribution.merge(other)
    codes = _select_implausible_scores(schema.missing_codes, distribution)
    return replace(schema, missing_codes=tuple(codes), distribution=distribution)


def _estimate_distribution(
    x: Array, counts: np.ndarray | None, score_range: tuple[float, float] | None = None
) -> ScoreDistribution | None:
    """Estimate the distribution of `x` from a subsample, or of the difference of two columns."""
    row_count = len(x) if counts is None else counts.sum()
    max_rows = max(_MAX_FIT_SUBSAMPLE_SCORES * len(x) // math.prod(x.shape), 1)
    if counts is None:
        scores = to_numpy(x[:: (len(x) - 1) // max_rows + 1])
    else:
        positions = np.linspace(0.5, row_count - 0.5, int(min(row_count, max_rows)))
        scores = to_numpy(x[counts.cumsum().searchsorted(positions)])
    if x.ndim == 2 and x.shape[1] == 2:
        with np.errstate(invalid="ignore", over="ignore"):
            scores = LOGIT.to_positive_score(scores)
    elif x.ndim == 1 and (counts is not None or len(scores) < len(x)):
        scores = np.append(scores, score_range or compute_value_range(x))
    return ScoreDistribution.from_scores(scores, row_count)


def check_batch_scale(schema: ScoreSchema, x: Array, *, multilabel: bool = False) -> None:
    """Raise ScaleMismatchError if the valid batch `x` is decisively on another scale."""
    distribution, scale = schema.distribution, schema.scale
    if (
        not schema.is_scale_inferred
        or distribution is None
        or distribution.row_count < _MIN_ROWS_FOR_INFERENCE
        or len(x) <= _MAX_DISCRETE_VALUES
    ):
        return
    if x.ndim == 1 and _is_typical(x[:: len(x) // 12 + 1].tolist(), scale, distribution):
        return
    max_rows = max(_MAX_BATCH_SUBSAMPLE_SCORES * len(x) // math.prod(x.shape), 16)
    rows = x[:: (len(x) - 1) // max_rows + 1]
    rows = rows if isinstance(rows, np.ndarray) else as_float_array(rows, "scores")
    if rows.size > len(rows) and not multilabel:
        description = None if scale.is_probability else _identify_class_rows(rows, distribution)
    else:
        description = _identify_scale(rows.ravel(), scale, distribution)
    if description is not None:
        low, high = compute_value_range(as_float_array(x, "scores"))
        raise ScaleMismatchError(
            f"these scores, from {low:.3g} to {high:.3g}, look like {description}, but the "
            f"calibrator was fitted on the {scale.name} scale, to scores from "
            f"{distribution.quantiles[0]:.3g} to {distribution.quantiles[-1]:.3g}; convert them "
            f"or, if they are on that scale, pass {format_option('scale', scale.name)}"
        )


def _is_typical(scores: list[float], scale: Scale, distribution: ScoreDistribution) -> bool:
    """Return whether a few `scores` of a batch rule out every other scale, as they usually do."""
    scores.sort()
    low, high = scores[1], scores[-2]
    if (
        low in _MISSING_CODE_SET
        or not distribution.quantiles[0] <= low <= high <= distribution.quantiles[-1]
    ):
        return False
    for image in _list_images(scale, distribution):
        if (
            image.low <= high
            and low <= image.high
            and image.scale.is_valid(low)
            and image.scale.is_valid(high)
        ):
            return False
    return True


class _Image(NamedTuple):
    """The central 90% of the fitted scores, converted to another `scale`."""

    scale: Scale
    low: float
    high: float


def _build_logit_converter(
    scale: Scale, fitted_scale: Scale, distribution: ScoreDistribution
) -> LogitConverter:
    """Build the conversion of scores on `scale` to logits.

    Ranking scores are taken as proportions of the power of 10 that bounds the fitted ones.
    """
    bound = math.inf if fitted_scale is LOGIT else _MAX_ABS_BOUNDED_LOGIT
    if not scale.is_ranking_only:
        return lambda x: scale.base.to_logits(
            scale.base.clip_scores(scale.to_base(x)), -bound, bound
        )
    unit = 10.0 ** math.ceil(math.log10(max(distribution.quantiles[-1], 1)))
    return lambda x: PROBABILITY.to_logits(PERCENT.to_base(100 * x / unit), -bound, bound)


@lru_cache(maxsize=256)
def _list_images(scale: Scale, distribution: ScoreDistribution) -> list[_Image]:
    """List the images of `distribution` that are valid on `scale`, and harmful if misread."""
    to_logits, images = _build_logit_converter(scale, scale, distribution), []
    z = to_logits(np.array(distribution.compute_quantiles(0.05, 0.25, 0.5, 0.75, 0.95)))
    for other_scale in _SCALE_DESCRIPTIONS:
        with np.errstate(under="ignore"):
            x = other_scale.from_logits(z)
            error = np.abs(to_logits(x) - z).mean()
        if error > _MIN_HARMFUL_LOGIT_ERROR and scale.is_valid(x[1:4]).all():
            images.append(_Image(other_scale, float(x[0]), float(x[-1])))
    return images


def _identify_scale(x: np.ndarray, scale: Scale, distribution: ScoreDistribution) -> str | None:
    """Describe the other scale that decisively explains the 1-D batch `x`, if there is one."""
    values = sort_finite_scores(x)
    if len(values) and values.item(0) in _MISSING_CODE_SET:  # such as −1 among probabilities
        x, values = x[x > values[0]], values[values > values[0]]
    if len(values) <= _MAX_DISCRETE_VALUES or (low := values.item(0)) == (high := values.item(-1)):
        return None
    median = values.item(len(values) // 2)
    for image in _list_images(scale, distribution):
        if image.low <= median <= image.high and all(map(image.scale.is_valid, (low, high))):
            build = partial(_build_logit_converter, fitted_scale=scale, distribution=distribution)
            with np.errstate(under="ignore", over="ignore"):
                evidence = distribution.compute_image_evidence(x, build(scale), build(image.scale))
            if evidence > _IMAGE_EVIDENCE_THRESHOLD:
                return _SCALE_DESCRIPTIONS[image.scale]
    is_outside = not distribution.quantiles[0] <= median <= distribution.quantiles[-1]
    return "another scale" if is_outside and _has_other_unit(values, scale, distribution) else None


def _has_other_unit(values: np.ndarray, scale: Scale, distribution: ScoreDistribution) -> bool:
    """Return whether sorted `values`, mostly outside the fitted range, are not a shift or a tail.

    Points have no defined image on the other scales, so only their spread can be compared.
    """
    if scale.is_probability or len(np.unique(values)) <= _MAX_DISCRETE_VALUES:
        return False
    low, median, high = np.quantile(values, [0.15, 0.5, 0.85])
    fitted_min, fitted_low, fitted_high = distribution.compute_quantiles(0, 0.15, 0.85)
    spread, fitted_spread = high - low, fitted_high - fitted_low
    if scale is LOGIT:
        return median > MAX_TYPICAL_LOGIT and spread > _MAX_SHIFT_SPREAD_RATIO * fitted_spread
    quantiles = distribution.quantiles
    if quantiles[-1] <= 100 < median / 2:  # points after percentages
        return True
    return _has_fractional_values(values) and (
        np.abs(values).max() < fitted_min / 2
        or len(set(quantiles)) <= _MAX_DISCRETE_VALUES < len(quantiles)
        or (median < 0 and _MAX_SHIFT_SPREAD_RATIO * spread < fitted_spread)
        or values[-1] <= 1 <= fitted_min
    )


def _identify_class_rows(rows: np.ndarray, distribution: ScoreDistribution) -> str | None:
    """Describe the scale of multiclass `rows`, if they are probabilities or percentages."""
    low, high = compute_value_range(rows)
    if not PERCENT.is_valid(low) or (rows == rows[0]).all():
        return None
    sums = rows.sum(axis=1, dtype=float)
    for scale, total in ((PROBABILITY, 1), (PERCENT, 100)):
        if _is_near(sums, total).all():
            return _SCALE_DESCRIPTIONS[scale]
    # A top-k list or the outputs of sigmoids do not sum to 1.
    fitted_quartiles = np.array(distribution.compute_quantiles(0.25, 0.75))
    is_unit_interval_rare = rows.shape[1] > 2 and not PROBABILITY.is_valid(fitted_quartiles).all()
    return "probabilities" if is_unit_interval_rare and PROBABILITY.is_valid(high) else None


# The inferred scale and class order, against the outcomes


def validate_inferred_options(
    sample: Sample, mapping: LabelMapping, *, scale_inferred: bool, evaluation_only: bool
) -> Sample:
    """Return `sample`, or raise if its outcomes contradict the inferred scale or label `mapping`.

    If `mapping` has an alternative class order that fits better, the result uses that order. With
    `evaluation_only`, a score that refers to label 1 by convention may decrease with the outcome,
    since the evaluation reports that.
    """
    if mapping.source != "explicit":
        _check_argument_order(sample)
    if scale_inferred and sample.metadata.column_count == 1:
        _check_inferred_scale(sample, evaluation_only=evaluation_only)
        _check_single_scale(sample)
    if mapping.source == "explicit":
        return sample
    if mapping.alternative_order is not None:
        sample = _select_class_order(sample, mapping.alternative_order)
    if not sample.is_binary:
        _check_rows_not_sorted(sample)
        _check_class_order(sample, mapping)
    elif sample.metadata.column_count == 2 or not (
        sample.scale.is_ranking_only or (evaluation_only and mapping.source == "convention")
    ):
        _check_score_direction(sample, mapping, scale_inferred)
    return sample


def check_no_zero_padding(sample: Sample, z: Array) -> None:
    """Raise if rows of the class logits `z` end in zeros that are never the true class."""
    rows = slice(None, None, sample.score_count // _MAX_FIT_SUBSAMPLE_SCORES + 1)
    if sample.y.ndim == 2 or not (z[rows, -1] == 0).any():
        return
    rows = slice(None, None, sample.score_count // 2**18 + 1)
    z, y = to_numpy(z[rows]).astype(float), sample.y[rows]
    is_zero = z == 0
    is_padding = np.logical_and.accumulate(is_zero[:, ::-1], axis=1)[:, ::-1]
    # A reference class has a logit of 0 in every row.
    if is_zero[:, -1].all() or (is_zero != is_padding).any() or is_padding[range(len(y)), y].any():
        return
    with np.errstate(under="ignore"):
        expected_count = softmax(z)[is_padding].sum()
    if expected_count > 2 * EVIDENCE_THRESHOLD:
        raise InvalidInputError(
            "some rows of scores end in zeros that are never the true class, which suggests "
            "padding, but 0 is a high logit or log probability; replace the padding with -inf"
        )


def check_columns_are_classes(sample: Sample, columns: Array, *, are_named: bool) -> None:
    """Raise if the outcomes of `sample` show that its input `columns` are not one per class.

    If the columns `are_named` for the labels, only one that matches no label is in doubt.
    """
    if are_named:
        finding = None if sample.is_binary else _describe_unmatched_column(sample)
    elif sample.is_binary:
        finding = _describe_parallel_columns(sample, columns)
    else:
        finding = _describe_columns_without_labels(sample, columns)
    if finding is not None:
        raise AmbiguousInputError(
            f"expected one column of scores per class, but {finding}; "
            f"{_format_non_class_columns_advice()}. If they are the classes of one model, pass "
            + format_option("classes", sample.input_classes.tolist())
        )


def _describe_unmatched_column(sample: Sample) -> str | None:
    """Describe a column of logits that has much of the probability, and no label."""
    if sample.scale is not LOGIT or len(sample) < 5 * _MIN_ROWS_FOR_INFERENCE:
        return None
    if not (is_absent := sample.class_totals == 0).any():
        return None
    with np.errstate(under="ignore"):
        p = softmax(to_numpy(sample.scores[:: sample.score_count // 2**16 + 1]).astype(float))
    shares = p.mean(axis=0) * is_absent
    if shares.max() < _MAX_ABSENT_CLASS_SHARE:
        return None
    name = format_value(sample.classes[shares.argmax()])
    return f"the column {name} gets {shares.max():.0%} of the probability, and matches no label"


def _describe_parallel_columns(sample: Sample, columns: Array) -> str | None:
    """Describe two `columns` that have the same trend, and whose sum beats their difference."""

    def as_sample(scores: Array) -> Sample:
        return replace(sample, scores=scores, scale=SCORE)

    negative, positive = columns[:, 0], columns[:, 1]
    if sample.metadata.columns_swapped:
        negative, positive = positive, negative
    # Each pair starts with the column for which this trend is unexpected, so the test ends early.
    for compute_evidence, pair, trend in (
        (compute_increasing_evidence, (negative, positive), "increase"),
        (compute_decreasing_evidence, (positive, negative), "decrease"),
    ):
        if all(compute_evidence(as_sample(column)) > 2 for column in pair):
            rank_sums = compute_midranks(to_numpy(negative)) + compute_midranks(to_numpy(positive))
            threshold = max(EVIDENCE_THRESHOLD, compute_trend_evidence(sample))
            if compute_evidence(as_sample(rank_sums)) > threshold:
                return f"both columns {trend} with class {format_value(sample.classes[1])}"
    return None


def _describe_columns_without_labels(sample: Sample, columns: Array) -> str | None:
    """Describe `columns` that outnumber the labels, unless they behave like class scores.

    They do if each row is a distribution, or if the top score has a balanced accuracy above
    chance. Columns of one unit that say nothing about the labels may be those of a weak model.
    """
    y, k = sample.y, len(sample.classes)
    max_label_count = k - 1 if k <= _MAX_CHECKED_COLUMNS else 2
    if y.ndim == 2 or len(y) < _MIN_ROWS_FOR_INFERENCE or len(set(y[:256].tolist())) == k:
        return None
    if not 2 <= len(labels := np.flatnonzero(sample.class_totals)) <= max_label_count:
        return None
    rows = slice(None, None, sample.score_count // 2**16 + 1)
    x, y = to_numpy(columns[rows]).astype(float), y[rows]
    with np.errstate(under="ignore"):
        sums = (np.exp(x) if LOGPROB.is_valid(x.max()) else x).sum(axis=1)
    label_counts = np.bincount(y, minlength=x.shape[1])[labels].clip(1)
    recalls = np.bincount(y, x.argmax(axis=1) == y, x.shape[1])[labels] / label_counts
    if (
        _is_near(sums, 100 if sample.input_scale is PERCENT else 1).all()
        or recalls.sum() > 1 + label_counts.min() ** -0.5
    ):
        return None
    binary_sample = replace(sample.take(rows), scale=SCORE)
    with np.errstate(invalid="ignore"):  # a quartile may be masked
        spreads = np.ptp(np.quantile(x, [0.25, 0.75], axis=0), axis=0)
    spreads = spreads[spreads > 0]
    has_one_unit = spreads.max(initial=0) < _MIN_UNIT_RATIO * spreads.min(initial=math.inf)
    if has_one_unit and not any(
        compute_trend_evidence(binary_sample.as_binary(column, y == labels[1])) > EVIDENCE_THRESHOLD
        for column in (x.T[:_MAX_CHECKED_COLUMNS] if len(labels) == 2 else ())
    ):
        return None
    return (
        f"y has only the labels {format_list(sample.classes[labels])}, and the highest of the "
        f"{x.shape[1]} columns does not predict them"
    )


def _check_argument_order(sample: Sample) -> None:
    """Raise if the scores are all 0 or 1 and most labels are soft, which suggests a swap."""
    y = sample.y
    if y.dtype.kind != "f" or sample.score_range != (0, 1) or len(sample) <= 2:
        return
    rows = slice(None, None, len(sample) // 1000 + 1)
    x = to_numpy(sample.scores[rows])
    is_soft = as_2d_array((y[rows] > 0) & (y[rows] < 1)).any(axis=1)
    if ((x == 0) | (x == 1)).all() and (
        np.average(is_soft, weights=sample.weights.to_array()[rows]) > 0.5
    ):
        raise AmbiguousInputError(
            "y contains probabilities and the scores are all 0 or 1, so the arguments appear to be "
            "reversed; swap them or, if this is intended, pass "
            + format_option("classes", sample.classes.tolist())
        )


def _check_inferred_scale(sample: Sample, *, evaluation_only: bool) -> None:
    """Raise if the event rate contradicts the inferred scale and matches an alternative scale.

    With `evaluation_only`, the result depends on the scale, so contradicted logits that are
    truncated at 0 raise even if no alternative matches.
    """
    if (alternative := _find_alternative_scale(sample, evaluation_only)) is None:
        return
    x, weights = to_numpy(sample.scores).astype(float), sample.weights.to_array()
    with np.errstate(under="ignore"):
        p, alternative_p = sample.scale.to_probabilities(x), alternative.to_base(x).clip(0, 1)
    observed, expected, alternative_expected = (
        weights @ sample.y,
        weights @ p,
        weights @ alternative_p,
    )
    residual = observed - expected
    variance = sample.weights.to_squared_array() @ (p * (1 - p))
    is_contradicted = residual**2 > 2 * EVIDENCE_THRESHOLD * (variance + abs(residual) / 3)
    alternative_fits = (
        abs(observed - alternative_expected) < abs(residual) / 2
        and 1 / 3 < (observed + 1) / (alternative_expected + 1) < 3
    )
    if alternative is LOGPROB:
        # The logits of a model that underestimates can match in the mean, so also require a trend.
        # An overconfident model's log probabilities do not match, but accumulate just below 0.
        near_zero_count = len(np.unique(x[x > -0.02]))
        alternative_fits = near_zero_count >= 20 or (
            alternative_fits and compute_increasing_evidence(sample) > EVIDENCE_THRESHOLD / 2
        )
        is_contradicted = is_contradicted or near_zero_count >= max(20, len(x) / 10)
    elif alternative_fits:  # the logits of the other class can match in the mean
        alternative_fits = compute_decreasing_evidence(sample) <= EVIDENCE_THRESHOLD
    if not is_contradicted:
        return

    total, scale_option = sample.total_weight, format_option("scale", sample.scale.name)
    mismatch = (
        f"the observed event rate is {observed / total:.1%}, but the scores predict "
        f"{expected / total:.1%} as {_SCALE_DESCRIPTIONS[sample.scale]}"
    )
    if alternative_fits:
        advice = f"pass {format_option('scale', alternative.name)}"
        raise ScaleMismatchError(
            f"{mismatch} and {alternative_expected / total:.1%} as "
            f"{_SCALE_DESCRIPTIONS[alternative]}; "
            f"{'clip them to [0, 1]' if alternative is PROBABILITY else advice}, or else pass "
            f"{scale_option} or {format_option('scale', 'score')}"
        )
    if (
        evaluation_only
        and sample.scale is LOGIT
        and _is_truncated_at_zero(np.abs(x))
        and compute_trend_evidence(sample) > EVIDENCE_THRESHOLD
    ):
        raise ScaleMismatchError(
            f"{mismatch}, and they are bounded at 0 like odds or logarithms; convert them to "
            f"probabilities or, if they are logits, pass {scale_option}"
        )


def _check_single_scale(sample: Sample) -> None:
    """Raise if the scores in [0, 1] are probabilities among percentages or logits.

    If the event rate is monotone in the score, no conversion of some scores improves the ranking.
    """
    if sample.scale.is_probability:
        return
    probe = to_numpy(sample.scores[:: len(sample) // _MAX_FIT_SUBSAMPLE_SCORES + 1])
    distances = np.abs(probe - 0.5)
    if 2 * np.count_nonzero(distances <= 0.5) <= np.count_nonzero(distances <= 1.5):
        return  # the scores are no denser in [0, 1] than next to it
    rows = slice(None, None, len(sample) // _MAX_MIXTURE_TEST_ROWS + 1)
    x = to_numpy(sample.scores[rows])
    is_probability = (x >= 0) & (x <= 1)
    scale = PERCENT if PERCENT.is_valid(np.array(sample.score_range)).all() else LOGIT
    with np.errstate(under="ignore"):
        z = PROBABILITY.to_logits(x.clip(0, 1))
        converted = np.where(is_probability, scale.from_logits(z), x)
    subsample = replace(sample.take(rows), scale=SCORE)
    ranks, new_ranks = (compute_midranks(z, subsample.weights.values) for z in (x, converted))
    if all(
        compute_increasing_evidence(replace(subsample, scores=gains, scale=LOGIT))
        > EVIDENCE_THRESHOLD
        for gains in (new_ranks - ranks, new_ranks + ranks)
    ):
        share = np.average(is_probability, weights=subsample.weights.values)
        raise ScaleMismatchError(
            f"the scores appear to mix two scales: they predict y far better if the {share:.0%} in "
            f"[0, 1] are read as probabilities and the others as {_SCALE_DESCRIPTIONS[scale]}; "
            "convert all rows to one scale or, if they are on one, pass "
            + _format_scale_options(scale.name, "score")
        )


def _find_alternative_scale(sample: Sample, evaluation_only: bool) -> Scale | None:
    """Return the other plausible scale of bounded logits, or of a column named "percent"."""
    low, high = sample.score_range
    if sample.scale is LOGIT and LOGPROB.is_valid(high):
        return LOGPROB
    # A linear probability model exceeds [0, 1]. A fit can learn its curve on any scale.
    if sample.scale is LOGIT and -1 < low < 0 and high < 2 and evaluation_only:
        return PROBABILITY
    if sample.scale is LOGIT and low >= 0 and high <= 100:
        return PERCENT
    names = sample.metadata.column_names
    has_percent_name = names and re.search("pct|percent|%", str(names[0]).casefold())
    return PERCENT if has_percent_name and sample.scale is PROBABILITY else None


def _is_truncated_at_zero(distances: np.ndarray) -> bool:
    """Return whether the density of nonnegative logit `distances` stays high down to 0."""
    first_bin_count, second_bin_count = (
        len(np.unique(distances[(distances > start) & (distances <= start + 0.25)]))
        for start in (0, 0.25)
    )
    return first_bin_count >= max(10, second_bin_count / 2)


def _check_score_direction(sample: Sample, mapping: LabelMapping, scale_inferred: bool) -> None:
    """Raise if the score of a binary `sample` predicts the negative class."""
    if compute_decreasing_evidence(sample) <= EVIDENCE_THRESHOLD and not (
        mapping.source == "conflicting" and _is_calibrated_for_negative_class(sample)
    ):
        return
    if sample.metadata.column_count == 2:
        raise _build_class_order_error(sample, mapping, [1, 0])
    negative_class, positive_class = sample.classes.tolist()
    override_option = (
        format_option("classes", [negative_class, positive_class])
        if mapping.source in ("inferred", "conflicting")
        else format_option("pos_label", positive_class)
    )
    if sample.scale.is_probability and 0.5 <= sample.score_range[0] < 0.55:
        raise AmbiguousInputError(
            "the score is never below 0.5, and does not increase with class "
            f"{format_value(positive_class)}. If it is the confidence in a predicted class, "
            f"{format_predicted_class_hint()}. If it is the probability of one class, pass "
            f"{format_option('pos_label', negative_class)} or {override_option}"
        )
    ranking_advice = f", or {format_option('scale', 'score')} if it is only a ranking score"
    raise AmbiguousInputError(
        f"the positive class was inferred to be {format_value(positive_class)}, but the score "
        f"predicts {format_value(negative_class)}; pass "
        f"{format_option('pos_label', negative_class)}"
        f"{ranking_advice if scale_inferred and sample.scale is LOGIT else ''}. If the model is "
        f"really inverted, pass {override_option}"
    )


def check_not_survival_probabilities(sample: Sample, mapping: LabelMapping) -> None:
    """Raise if the scores of a time-to-event `sample` predict the absence of the event."""
    if mapping.source == "explicit" or sample.scale.is_ranking_only:
        return
    evidence = compute_decreasing_evidence(sample)
    if evidence > EVIDENCE_THRESHOLD or (
        evidence > EVIDENCE_THRESHOLD / 4 and _is_calibrated_for_negative_class(sample)
    ):
        raise AmbiguousInputError(
            "events are rarer where the score is higher, as if it were a survival probability; "
            "pass the risk by the horizon, which is 1 - survival, or pass "
            f"{format_option('scale', 'score')} to calibrate a ranking score. If the model is "
            f"really inverted, pass {format_option('pos_label', 1)}"
        )


def _is_calibrated_for_negative_class(sample: Sample) -> bool:
    """Return whether the score is roughly calibrated as the probability of the negative class."""
    if compute_increasing_evidence(sample) > EVIDENCE_THRESHOLD:
        return False
    centered_p = to_numpy(sample.to_probabilities().scores).astype(float) - 0.5
    weighted_p = sample.weights.to_array() * centered_p
    # The slope of y − 0.5 on p − 0.5 is 1 if calibrated, 0 if uninformative and −1 if inverted.
    return bool(weighted_p @ (sample.y - 0.5) < -0.5 * (weighted_p @ centered_p))


def _check_rows_not_sorted(sample: Sample) -> None:
    """Raise if the rows were sorted, so that columns often nearly tie but never cross."""
    if sorted(first_row := sample.scores[0, :10].tolist()) not in (first_row, first_row[::-1]):
        return
    x = to_numpy(sample.scores[:: sample.score_count // 2**16 + 1])
    if not ((x[:, 1:] <= x[:, :-1]).all() or (x[:, 1:] >= x[:, :-1]).all()):
        return
    with np.errstate(under="ignore"):
        distances = np.abs(np.diff(sample.scale.to_finite_logits(x[:, :10]), axis=1))
    if any(_is_truncated_at_zero(column) and column.max() > 1 for column in distances.T):
        raise AmbiguousInputError(
            "every row of scores is sorted, as in a top-k list; expected one column per class. To "
            "use only the top score, as the confidence in a predicted class, "
            f"{format_predicted_class_hint()}. If the columns are classes, pass "
            + format_option("classes", sample.classes.tolist())
        )


def _check_class_order(sample: Sample, mapping: LabelMapping) -> None:
    """Raise if another assignment of classes to columns fits significantly better."""
    if len(sample.classes) > _MAX_ASSIGNMENT_CLASSES or _is_argmax_consistent(sample, mapping):
        return
    if (order := find_class_permutation(ClassSubsample.from_sample(sample))) is not None:
        raise _build_class_order_error(sample, mapping, order)


def _is_argmax_consistent(sample: Sample, mapping: LabelMapping) -> bool:
    """Return whether a subsample's confusion matrix has a dominant diagonal.

    This cheap test accepts most models without solving the assignment problem.
    """
    k = len(sample.classes)
    if sample.y.ndim == 2 or sample.weights.counts is not None:
        return False
    has_many_classes = k > _MAX_CONFUSION_MATRIX_CLASSES
    rows = slice(None, None, len(sample) // (256 if has_many_classes else 256 * k) + 1)
    predictions, y = to_numpy(sample.scores[rows]).argmax(axis=1), sample.y[rows]
    if has_many_classes:  # labels that are column indices only need an accuracy well above 1/k
        return (
            mapping.source == "convention" and int((predictions == y).sum()) >= 8 + 10 * len(y) / k
        )
    confusion_matrix = np.bincount(y * k + predictions, minlength=k * k).reshape(k, k)
    diagonal = confusion_matrix.diagonal().copy()
    np.fill_diagonal(confusion_matrix, 0)
    max_off_diagonal = confusion_matrix.max(axis=0)
    return bool((diagonal - max_off_diagonal > 2 * np.sqrt(diagonal + max_off_diagonal)).all())


def _build_class_order_error(
    sample: Sample, mapping: LabelMapping, order: list[int]
) -> AmbiguousInputError:
    """Build the error for score columns that predict the classes in `order`."""
    inferred_classes, predicted_classes = sample.classes.tolist(), sample.classes[order].tolist()
    advice = (
        f"reorder the columns of y as {predicted_classes}"
        if mapping.is_one_hot and inferred_classes == list(range(len(order)))
        else f"pass {format_option('classes', predicted_classes)}"
    )
    return AmbiguousInputError(
        f"the classes of the score columns were inferred to be {format_list(inferred_classes)}, "
        f"but the columns predict {format_list(predicted_classes)}; {advice}. If the model really "
        f"confuses these classes, pass {format_option('classes', inferred_classes)}"
    )


def _select_class_order(sample: Sample, columns: list[int]) -> Sample:
    """Assign class i to ``columns[i]`` if that increases the objective; else return `sample`."""
    objective = ClassSubsample.from_sample(sample).compute_mean_log_probabilities()
    if objective[np.arange(len(columns)), columns].sum() <= objective.trace():
        return sample
    return replace(
        sample, y=np.take(columns, sample.y), classes=sample.classes[np.argsort(columns)]
    )
