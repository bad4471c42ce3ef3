"""Export of a binary calibration map as one SQL expression.

The map's own array functions are traced on `SqlTerm` values. Extreme scores get separate CASE
branches, so that the main formula needs no overflow guards.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from calibrant.exceptions import ExportError, InvalidParameterError
from calibrant.export.graph import convert_to_map_scale
from calibrant.export.sql.covariates import build_feature_expression, build_segment_cases
from calibrant.export.sql.dialect import (
    LINE_BREAK,
    MIN_PORTABLE_MAGNITUDE,
    Dialect,
    finalize_sql,
    format_case_expression,
)
from calibrant.export.sql.expression import ValueRange
from calibrant.export.sql.terms import SqlTerm, TraceContext, select_first_match
from calibrant.maps import CalibrationMap, FeatureCorrectionMap, compute_calibrated_probabilities
from calibrant.maps.base import BinaryMap
from calibrant.numerics.arrays import MAX_FINITE_SCORE, Array
from calibrant.runtime.model import CalibrationModel
from calibrant.validation.errors import format_value

# A map within this distance of its limit is treated as constant. The sigmoid is at a logit of −92,
# so the next candidate threshold is above −276, where EXP needs a guard in limited-range dialects.
_SATURATION_TOLERANCE = 1e-40
_SCORE_THRESHOLDS = np.array(
    [float(f"{digit}e{exponent}") for exponent in range(120) for digit in (1, 2, 5)]
)
_PROBABILITY_THRESHOLDS = np.array([float(f"1e-{exponent}") for exponent in range(1, 121)])


@dataclass(frozen=True, eq=False)
class SaturatingMap(BinaryMap):
    """A map that traces `inner` as a constant where it saturates, and as a formula elsewhere."""

    inner: BinaryMap

    @property
    def is_interior(self) -> bool:  # type: ignore[override]
        return self.inner.is_interior

    def compute_logits(self, x: SqlTerm) -> SqlTerm:
        return self._trace_piecewise(self.inner.compute_logits, x)

    def compute_probabilities(self, x: SqlTerm) -> SqlTerm:
        return self._trace_piecewise(self.inner.compute_probabilities, x)

    def _trace_piecewise(self, function: Callable[[Array], Array], x: SqlTerm) -> SqlTerm:
        """Trace ``function(x)`` with a constant branch for each extreme range of `x`."""

        def evaluate_at(score: float) -> float:
            return float(function(np.array([score]))[0])

        is_smooth, dialect = not self.inner.is_lookup_table, x.trace.dialect
        low, high, min_magnitude = x.value_range
        epsilon = MIN_PORTABLE_MAGNITUDE
        cases = []
        if self.scale.is_probability:
            start = _find_saturation(function, _PROBABILITY_THRESHOLDS, 0.0) if is_smooth else None
            if start is not None:
                cases, low = [(x < start, evaluate_at(start))], start
            elif dialect.has_limited_range:  # it cannot represent scores in (0, epsilon)
                cases, low = [(x < epsilon, evaluate_at(0.0))], epsilon
            elif is_smooth:
                cases, low = [(x <= 0, evaluate_at(0.0))], np.nextafter(0, 1)
            if is_smooth:
                cases, high = [*cases, (x >= 1, evaluate_at(1.0))], np.nextafter(1, 0)
        elif is_smooth:
            if (start := _find_saturation(function, -_SCORE_THRESHOLDS, -np.inf)) is not None:
                cases, low = [(x < start, evaluate_at(start))], start
            if (end := _find_saturation(function, _SCORE_THRESHOLDS, np.inf)) is not None:
                cases, high = [*cases, (x > end, evaluate_at(end))], end
            if dialect.raises_on_underflow and evaluate_at(-epsilon) == evaluate_at(epsilon):
                cases, min_magnitude = [*cases, (abs(x) < epsilon, evaluate_at(0.0))], epsilon
        formula = function(x.with_value_range(low, high, min_magnitude))
        return select_first_match(cases, formula, x.trace)


def _find_saturation(
    function: Callable[[Array], Array], thresholds: np.ndarray, limit: float
) -> float | None:
    """Return the first of `thresholds` from which `function` equals its value at `limit`.

    `thresholds` must be ordered towards `limit`. Returns None if `function` does not saturate.
    """
    values = function(np.append(thresholds, limit))
    unsaturated_indices = np.flatnonzero(~(np.abs(values - values[-1]) <= _SATURATION_TOLERANCE))
    index = unsaturated_indices[-1] + 1 if len(unsaturated_indices) else 0
    return float(thresholds[index]) if index < len(thresholds) else None


def to_sql(
    model: CalibrationModel, column: str, dialect: str, by: str | Sequence[str] | None, quote: bool
) -> str:
    """Return SQL for the positive-class probability, which is NULL for an invalid score.

    See `Calibrator.to_sql` for the parameters.
    """
    model, calibration_map = model.bind_single_column(column), model.map
    if not calibration_map.is_binary:
        raise ExportError(
            "SQL export requires a binary calibrator, but this one is multiclass or multilabel; "
            "export it to ONNX or torch"
        )
    if by is not None and model.segments is None:
        raise InvalidParameterError(
            f"by={format_value(by)} requires a PerGroup, but this calibrator has no groups; omit it"
        )
    model.require_second_class_positive("SQL")
    sql_dialect = Dialect(dialect, quote=quote)
    identifier = sql_dialect.format_identifier(column, "column")
    trace = TraceContext(sql_dialect, [])
    score = trace.create_term(sql_dialect.cast_to_double(identifier))

    def trace_map(row_map: CalibrationMap, x: SqlTerm) -> SqlTerm:
        trace.nan_conditions.clear()
        saturating_map = SaturatingMap(row_map.scale, cast(BinaryMap, row_map.base_map))
        row_map = row_map.replace_base_map(saturating_map)
        with np.errstate(all="ignore"):
            p = compute_calibrated_probabilities(row_map, x, np.float64)
        if not isinstance(p, SqlTerm):
            p = trace.create_term(sql_dialect.cast_to_double(sql_dialect.format_number(p)))
        null_clauses = dict.fromkeys(trace.nan_conditions, "NULL").items()
        return trace.create_term(format_case_expression(null_clauses, p.text))

    def trace_corrected_map(score_sql: str, correction_sql: str) -> str:
        correction = trace.create_term(correction_sql)
        row_map = cast(FeatureCorrectionMap, calibration_map).apply_correction(correction)
        return trace_map(row_map, trace.create_term(score_sql, map_input.value_range)).text

    # Only valid scores reach the formula, and a valid ranking score is within these bounds.
    max_score = MAX_FINITE_SCORE if model.scale.is_ranking_only else np.inf
    valid_score = trace.create_term(score.text, ValueRange(-max_score, max_score))
    with np.errstate(all="ignore"):
        map_input = convert_to_map_scale(model.scale, valid_score)
    segment_index = None
    if (segments := model.segments) is not None:
        segment_columns = [
            sql_dialect.format_identifier(name, "by", strict=True)
            for name in segments.resolve_columns(by)
        ]
        segment_index = build_segment_cases(segments, segment_columns, trace)
    if model.features is None:
        result = calibration_map.apply_with_context(trace_map, map_input, segment_index).text
    else:
        result = build_feature_expression(
            cast(FeatureCorrectionMap, calibration_map),
            map_input.text,
            sql_dialect,
            trace_corrected_map,
        )
    conditions = [model.scale.is_valid(score).text]
    if missing_codes := ", ".join(f"{code:.17g}" for code in model.score_schema.missing_codes):
        conditions.append(f"{score.text} NOT IN ({missing_codes})")
    # This guard comes first, since MySQL's strict mode raises an error on a lossy cast.
    if sql_dialect.supports_function("IS_NUMBER"):
        conditions.insert(0, sql_dialect.format_call("IS_NUMBER", identifier))
    return finalize_sql(format_case_expression([(f"{LINE_BREAK}  AND ".join(conditions), result)]))
