"""Assign rows to rating grades, from a number of grades, their edges or a column of labels."""

from numbers import Number
from typing import NamedTuple, cast

import numpy as np

from calibrant.decisions.common import (
    cast_thresholds,
    format_exact_percent,
    round_converted_percentages,
)
from calibrant.exceptions import AmbiguousInputError, InvalidInputError, InvalidParameterError
from calibrant.numerics.bins import compute_bin_edges, find_bin_indices
from calibrant.validation.categories import CategoricalColumn
from calibrant.validation.containers import ArrayLike, as_array, as_float_array, squeeze_column
from calibrant.validation.errors import (
    build_row_error,
    check_integer_range,
    format_list,
    format_value,
)
from calibrant.validation.options import Label
from calibrant.validation.sample import Sample
from calibrant.validation.segment_layout import format_band_labels
from calibrant.validation.segments import SegmentEncoder

MAX_GRADES = 10_000


class GradeAssignment(NamedTuple):
    """The grade index of each row, and the grade names. Some grades may be empty."""

    codes: np.ndarray
    names: list[Label] | None
    """None for numbered grades. A name of None denotes the rows with a missing grade."""


def validate_original_scores(scores: ArrayLike | None, sample: Sample) -> np.ndarray | None:
    """Validate the `scores` argument of `backtest`, and select the rows that are in `sample`."""
    if scores is None:
        return None
    row_count, row_indices = sample.metadata.row_count, sample.metadata.row_indices
    if row_count is None:
        raise InvalidParameterError(
            "scores needs one value per row, but y is a summary, which has no rows; omit scores="
        )
    sample.metadata.check_alignment(scores=scores)
    values = squeeze_column(as_float_array(scores, "scores"))
    if values.shape != (row_count,):
        raise InvalidInputError(
            f"scores has shape {values.shape}, but expected ({row_count},); pass one score per row"
        )
    selection = slice(None) if row_indices is None else row_indices
    is_missing = np.zeros(len(values), bool)
    is_missing[selection] = np.isnan(values[selection])
    if is_missing.any():
        raise build_row_error(
            "scores", values, is_missing, "the score is missing; impute it or drop the row"
        )
    return values[selection]


def resolve_grades(
    grades: int | ArrayLike, sample: Sample, scores: np.ndarray | None
) -> GradeAssignment:
    """Interpret `grades` as a number of quantile bins, a list of edges or one grade per row."""
    if not hasattr(grades, "__len__") or isinstance(grades, str):
        if not isinstance(grades, Number):
            raise InvalidParameterError(
                f"grades={format_value(grades)} is invalid; pass a number of grades such as 10, a "
                "list of edges, or the grade of each row"
            )
        check_integer_range("grades", grades, 1, MAX_GRADES)
        p = sample.scores
        edges = compute_bin_edges(p, sample.weights.values, cast(int, grades), "quantile")
        return GradeAssignment(find_bin_indices(edges.astype(p.dtype), p), None)
    grades = cast(ArrayLike, grades)
    values = squeeze_column(as_array(grades, "grades"))
    if len(values) != sample.metadata.row_count:
        return assign_grades_from_edges(values, sample, scores)
    if _is_ambiguous(values, sample, scores):
        raise AmbiguousInputError(
            f"grades ({format_list(values)}) could be edges or one grade per row; pass the grades "
            "as strings, or add or remove an outer edge, such as 0 or 1"
        )
    return assign_grades_from_column(grades, sample)


def assign_grades_from_column(
    grades: ArrayLike | CategoricalColumn, sample: Sample
) -> GradeAssignment:
    """Encode `grades`, which has one label per row."""
    column = cast(CategoricalColumn, sample.with_segments(grades, "grades").segments)
    encoder = SegmentEncoder.from_column(column)
    if len(encoder) > MAX_GRADES:
        raise InvalidInputError(
            f"grades has {len(encoder):,} distinct values, but the limit is {MAX_GRADES:,}; to bin "
            "the rows by probability, pass a number of grades, such as 10"
        )
    return GradeAssignment(encoder.encode(column), [*encoder.labels, None])


def assign_grades_from_edges(
    edges: np.ndarray, sample: Sample, scores: np.ndarray | None
) -> GradeAssignment:
    """Bin the probabilities into [low, high), or bin `scores` if an edge is outside [0, 1].

    The first and last bins are unbounded, so every row gets a grade.
    """
    if not _is_valid_edges(edges, scores is not None):
        row_count = sample.metadata.row_count
        row_description = (
            "a summary has no rows" if row_count is None else f"there are {row_count:,} rows"
        )
        raise InvalidParameterError(
            f"grades ({format_list(edges)}) must be strictly monotone edges (probabilities such as "
            "0.05 for 5%, or values of the original scores if those are passed) or one grade per "
            f"row; it has {len(edges):,} values, and {row_description}"
        )
    edges = np.sort(edges.astype(float))
    if scores is None or 0 <= edges[0] <= edges[-1] <= 1:
        values, inner_edges = round_converted_percentages(sample), edges[(edges > 0) & (edges < 1)]
        edge_labels = [format_exact_percent(edge) for edge in inner_edges]
        inner_edges = cast_thresholds(inner_edges, values.dtype)
    else:
        values, inner_edges = scores, edges[np.isfinite(edges)]
        edge_labels = [format_value(edge) for edge in inner_edges]
    return GradeAssignment(
        inner_edges.astype(values.dtype).searchsorted(values, side="right"),
        format_band_labels(edge_labels),
    )


def _is_valid_edges(values: np.ndarray, has_scores: bool) -> bool:
    """Return whether `values` is strictly monotone and, unless `has_scores`, within [0, 1]."""
    if values.ndim != 1 or values.dtype.kind not in "iuf" or not 0 < len(values) <= MAX_GRADES:
        return False
    is_monotone = (values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all()
    is_in_range = ~np.isnan(values) if has_scores else (values >= 0) & (values <= 1)
    return bool(is_monotone and is_in_range.all())


def _is_ambiguous(values: np.ndarray, sample: Sample, scores: np.ndarray | None) -> bool:
    """Return whether per-row `values` are also valid edges that would group the rows differently.

    Consecutive integers are always interpreted as one grade per row.
    """
    if len(sample) <= 1 or not _is_valid_edges(values, scores is not None):
        return False
    if values.dtype.kind in "iu" and (np.abs(np.diff(values.astype(float))) == 1).all():
        return False
    return len(np.unique(assign_grades_from_edges(values, sample, scores).codes)) < len(sample)
