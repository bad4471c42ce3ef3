"""Pushdown of a binary map to DuckDB or Spark as SQL, so that no rows are transferred to Python."""

from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from calibrant.exceptions import RowError
from calibrant.export.sql.api import to_sql
from calibrant.export.sql.dialect import Dialect, finalize_sql, format_case_expression
from calibrant.export.sql.terms import SqlTerm
from calibrant.maps import BinaryMap, CalibrationMap, HistogramMap, LogitSpline
from calibrant.numerics.arrays import Array
from calibrant.runtime.model import CalibrationModel
from calibrant.validation.errors import format_value
from calibrant.validation.scales import Scale

if TYPE_CHECKING:
    from duckdb import DuckDBPyRelation
    from pyspark import sql as spark

# With more parameters in a map, DuckDB takes seconds to plan the query, and the JVM no longer
# compiles Spark's generated code, which is then slower than a Python UDF.
_MAX_PARAMETER_COUNTS = {"duckdb": 5000, "spark": 40}
_MAX_SPLINE_PARAMETER_COUNT = 200  # the limit for an `IndexedSpline` in Spark


@dataclass(frozen=True, eq=False)
class IndexedSpline(BinaryMap):
    """A `spline` whose Spark SQL indexes arrays of coefficients by `knot_index_column`.

    The JVM does not compile a CASE with a formula for each of many knots. A CASE that only computes
    the knot index is short enough.
    """

    spline: LogitSpline
    knot_index_column: str

    @property
    def is_interior(self) -> bool:  # type: ignore[override]
        return self.spline.is_interior

    def compute_logits(self, x: Array) -> Array:
        if not isinstance(x, SqlTerm):
            return self.spline.compute_logits(x)
        knots, values = self.spline.knots, self.spline.values
        slopes = np.append(np.diff(values) / np.diff(knots).clip(1e-300), 0)
        format_number = x.trace.dialect.format_number
        knot, value, slope = (
            x.trace.create_term(
                f"ARRAY({', '.join(map(format_number, table))})[{self.knot_index_column}]"
            )
            for table in (knots, values, slopes)
        )
        return value + slope * (self.scale.to_logits(x, knots[0], knots[-1]) - knot)

    def build_knot_index_sql(self, column: str, scale: Scale) -> str:
        """Return the SQL for `knot_index_column`, given a `column` of scores on `scale`."""
        knots, format_number = self.spline.knots[1:], Dialect("spark").format_number
        edges = scale.from_logits(knots)
        # Probabilities near 1 have low resolution, so an edge can round to below its knot.
        is_rounded_down = self.scale.to_logits(scale.to_base(edges)) < knots
        edges = np.where(is_rounded_down, np.nextafter(edges, np.inf), edges)
        cases = [(f"{column} < {format_number(edge)}", str(i)) for i, edge in enumerate(edges)]
        return finalize_sql(format_case_expression(cases, str(len(edges))))


def supports_pushdown(model: CalibrationModel, dialect: str) -> bool:
    """Return whether SQL for `model` is small enough, and equivalent to `transform`.

    For example, SQL cannot warn about an unknown segment.
    """
    base_map = model.map.base_map
    is_indexed = dialect == "spark" and isinstance(base_map, LogitSpline)
    max_count = _MAX_SPLINE_PARAMETER_COUNT if is_indexed else _MAX_PARAMETER_COUNTS[dialect]
    return (
        model.map.is_binary
        and model.map.context is None
        and base_map.bounds is None
        and _count_parameters(model.map) <= max_count
        and find_spec("sqlglot") is not None
    )


def _count_parameters(calibration_map: CalibrationMap) -> int:
    sizes: dict[str, int] = {}
    calibration_map.transform_arrays(lambda name, array: sizes.setdefault(name, array.size))
    return sum(sizes.values())


def transform_with_duckdb_sql(
    frame: DuckDBPyRelation,
    model: CalibrationModel,
    score_name: str,
    output_name: str,
    use_float32: bool,
) -> DuckDBPyRelation:
    """Append the calibrated column `output_name` to a DuckDB relation."""
    from duckdb import SQLExpression

    # Columns are selected by position, since a join may produce duplicate names.
    names = frame.columns
    columns = [SQLExpression(f"#{i}").alias(name) for i, name in enumerate(names, 1)]
    x = _generate_unique_name(names)
    scores = SQLExpression(f"CAST(#{names.index(score_name) + 1} AS DOUBLE)").alias(x)
    p = SQLExpression(_build_probability_sql(model, x, score_name, use_float32, "duckdb"))
    return frame.select(*columns, scores).select(*columns, p.alias(output_name))


def transform_with_spark_sql(
    frame: spark.DataFrame,
    model: CalibrationModel,
    score_name: str,
    output_name: str,
    use_float32: bool,
) -> spark.DataFrame:
    """Append the calibrated column `output_name` to a Spark data frame."""
    from pyspark.sql import functions

    x = _generate_unique_name([*frame.columns, output_name])
    index_name = _generate_unique_name([*frame.columns, output_name, x])
    frame = frame.select("*", get_spark_column(score_name).cast("double").alias(x))
    if isinstance(base_map := model.map.base_map, LogitSpline):
        spline = IndexedSpline(base_map.scale, base_map, index_name)
        frame = frame.withColumn(
            index_name, functions.expr(spline.build_knot_index_sql(x, model.scale))
        )
        model = replace(model, map=model.map.replace_base_map(spline))
    p = functions.expr(_build_probability_sql(model, x, score_name, use_float32, "spark"))
    # Exploding a one-element array stops Spark from inlining `p` into each filter on the output.
    return frame.select("*", functions.explode(functions.array(p)).alias(output_name)).drop(
        x, index_name
    )


def get_spark_column(name: str) -> spark.Column:
    """Return the column `name`, quoted so that a dot is not parsed as a field path."""
    from pyspark.sql import functions

    return functions.col("`" + name.replace("`", "``") + "`")


def _generate_unique_name(existing_names: list[str]) -> str:
    name = "__"
    while name in existing_names:
        name += "_"
    return name


def _build_probability_sql(
    model: CalibrationModel, x: str, score_name: str, use_float32: bool, dialect: str
) -> str:
    """Return SQL that calibrates the column `x`, which is the column `score_name` as doubles."""
    sql_dialect, base_map = Dialect(dialect), model.map.base_map
    if use_float32 and isinstance(base_map, HistogramMap) and model.scale.is_probability:
        # `HistogramMap` rounds its edges in the same way for float32 scores.
        starts = base_map.starts.astype(np.float32).astype(float)
        model = replace(model, map=model.map.replace_base_map(replace(base_map, starts=starts)))
    sql_type = "FLOAT" if use_float32 else "DOUBLE"
    # `to_sql` returns NULL where `transform` raises, so the message is only built for those rows.
    error_function = "RAISE_ERROR" if dialect == "spark" else "ERROR"
    message = _build_error_message_sql(model, f"CAST({x} AS {sql_type})", score_name, sql_dialect)
    p = f"COALESCE({to_sql(model, x, dialect, None, quote=True)}, {error_function}({message}))"
    if use_float32 and model.map.is_interior:
        limits = np.finfo(np.float32)
        low, high = map(sql_dialect.format_number, (limits.smallest_normal, 1 - limits.epsneg))
        p = f"LEAST(GREATEST({p}, {low}), {high})"
    return f"CASE WHEN {x} IS NOT NULL AND NOT ISNAN({x}) THEN CAST({p} AS {sql_type}) END"


def _build_error_message_sql(
    model: CalibrationModel, x: str, score_name: str, dialect: Dialect
) -> str:
    """Return SQL for the error message that `transform` raises for the invalid score `x`."""
    prefix, suffix = map(dialect.format_string, model.scale.format_error_template().split("{}"))
    message = f"CONCAT({prefix}, REGEXP_REPLACE(CAST({x} AS STRING), '[.]0$', ''), {suffix})"
    for code in model.score_schema.missing_codes:
        try:
            model.score_schema.check_missing_codes(np.array([code]), (code, code))
        except RowError as error:
            reason = dialect.format_string(error.reason)
            message = f"IF({x} = {dialect.format_number(code)}, {reason}, {message})"
    return f"CONCAT({dialect.format_string(f'column {format_value(score_name)}: ')}, {message})"
