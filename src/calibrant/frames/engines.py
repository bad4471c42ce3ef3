"""Wrapping of each engine's data frames in narwhals, and validation and conversion of columns."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import batched
from typing import TYPE_CHECKING, TypeGuard

import narwhals as nw
import numpy as np
from narwhals.typing import Frame

from calibrant.exceptions import InvalidInputError, InvalidParameterError
from calibrant.validation.categories import CategoricalColumn, factorize_column
from calibrant.validation.errors import format_list, format_value

if TYPE_CHECKING:
    import dask.dataframe as dd
    from pyspark.sql.types import StructField

MERGE_FAN_IN = 16  # partial results per merge task in `reduce_partitions`


def is_dask(frame: object) -> TypeGuard[dd.DataFrame]:
    """Return whether `frame` is a Dask data frame, without importing Dask."""
    dask = sys.modules.get("dask.dataframe")
    return dask is not None and isinstance(frame, dask.DataFrame)


def is_spark_vector(field: StructField) -> bool:
    """Return whether `field` of a Spark schema has Spark ML's vector type."""
    return type(field.dataType).__name__ == "VectorUDT"


def open_frame(frame: object) -> Frame:
    """Wrap `frame` in narwhals. A lazy frame remains lazy.

    Narwhals is removing Dask support, so for a Dask frame the result is an empty pandas frame with
    the same schema. The caller opens each partition separately.
    """
    table = nw.from_native(frame._meta if is_dask(frame) else frame, pass_through=True)
    if not isinstance(table, nw.DataFrame | nw.LazyFrame):
        raise InvalidParameterError(
            "frame must be a pandas, Polars, Arrow, DuckDB, Dask or Spark table, got "
            f"{type(frame).__name__}; open a file first, for example with polars.scan_parquet"
        )
    return _normalize_columns(table) if _is_sql_engine(table) else table


def _is_sql_engine(table: Frame) -> bool:
    return table.implementation.is_spark_like() or table.implementation.is_duckdb()


def _normalize_columns(table: Frame) -> Frame:
    """Convert Spark ML vectors to lists, and number the duplicate column names of a join.

    Narwhals lists a duplicate name only once, which would shift the index of every later column.
    """
    native_frame = table.to_native()
    name_counts, occurrences, names = Counter(native_frame.columns), Counter[str](), []
    for name in native_frame.columns:
        occurrences[name] += 1
        names.append(name if name_counts[name] == 1 else _format_duplicate(name, occurrences[name]))
    fields = native_frame.schema if table.implementation.is_spark_like() else []
    if vector_indices := [i for i, field in enumerate(fields) if is_spark_vector(field)]:
        from pyspark.ml.functions import vector_to_array

        native_frame = _rename_by_index(table).to_native()
        native_frame = native_frame.withColumns(
            {f"c{i}": vector_to_array(native_frame[f"c{i}"]) for i in vector_indices}
        )
        return _rename_columns(nw.from_native(native_frame), names)
    return table if len(name_counts) == len(names) else _rename_columns(table, names)


def _format_duplicate(name: str, occurrence: int) -> str:
    return f"{name} #{occurrence}"


def _rename_columns(table: Frame, names: list[str]) -> Frame:
    """Assign `names` to the columns of a DuckDB or Spark table, by position."""
    native_frame = table.to_native()
    if table.implementation.is_spark_like():
        return nw.from_native(native_frame.toDF(*names))
    from duckdb import SQLExpression

    columns = (SQLExpression(f"#{i}").alias(name) for i, name in enumerate(names, 1))
    return nw.from_native(native_frame.select(*columns))


def _rename_by_index(table: Frame) -> Frame:
    """Rename the columns of a DuckDB or Spark table to c0, c1, and so on."""
    return _rename_columns(table, [f"c{i}" for i in range(len(table.to_native().columns))])


def to_column_names(columns: str | Iterable[str], parameter_name: str = "score") -> list[str]:
    """Convert one or several column names to a non-empty list without duplicates."""
    names = [columns] if isinstance(columns, str) or not np.iterable(columns) else list(columns)
    if not names or len(set(names)) < len(names):
        raise InvalidParameterError(
            f"{parameter_name} must name one or more distinct columns, got [{format_list(names)}]"
        )
    return names


def get_column_index(schema: nw.Schema, name: str, parameter_name: str) -> int:
    """Return the index of the column `name`. Polars would parse some names as patterns."""
    names = schema.names()
    if name in names:
        return names.index(name)
    if _format_duplicate(name, 2) in names:
        raise InvalidParameterError(
            f"{parameter_name}={format_value(name)} matches several columns; rename or drop all "
            "but one"
        )
    raise InvalidParameterError(
        f"{parameter_name}={format_value(name)} is not a column of the frame; expected one of "
        f"{format_list(names)}"
    )


def get_scalar_column(schema: nw.Schema, name: str, parameter_name: str) -> nw.Expr:
    """Return an expression for the column `name`, which must not have a nested type."""
    index = get_column_index(schema, name, parameter_name)
    if schema[name].is_nested():
        raise InvalidInputError(
            f"{parameter_name}={format_value(name)} has the nested type {schema[name]}; expected "
            "one number or string per row"
        )
    return nw.nth(index)


def check_numeric_column(schema: nw.Schema, name: str, parameter_name: str) -> None:
    """Check that the column `name` exists and has a numeric or boolean type."""
    get_scalar_column(schema, name, parameter_name)
    if not schema[name].is_numeric() and schema[name] != nw.Boolean:
        raise InvalidInputError(
            f"{parameter_name}={format_value(name)} is a column of {schema[name]}; cast it to a "
            "numeric type"
        )


def cast_to_float[Values: (nw.Expr, nw.Series)](
    values: Values, dtype: nw.dtypes.DType, implementation: nw.Implementation
) -> Values:
    """Cast `values`, of type `dtype`, to the nearest float64.

    Arrow's cast of a decimal is not correctly rounded, and its parsing of text is.
    """
    uses_arrow = implementation.is_pyarrow() or implementation.is_pandas_like()
    return (values.cast(nw.String) if uses_arrow and dtype.is_decimal() else values).cast(
        nw.Float64
    )


def to_float_array(values: nw.Series, use_float32: bool) -> np.ndarray:
    """Convert `values` to float32 if `use_float32`, else to float64. A missing value is NaN."""
    return (
        values.cast(nw.Float32)
        if use_float32
        else cast_to_float(values, values.dtype, values.implementation)
    ).to_numpy()


def to_exact_array(values: nw.Series) -> np.ndarray:
    """Convert `values` to NumPy, as objects if integers would be rounded or would overflow."""
    has_null_integers = values.dtype.is_integer() and values.null_count()
    if has_null_integers or values.dtype in (nw.Int128, nw.UInt128):
        return np.array(values.to_list(), object)
    return values.to_numpy()


def to_categorical_column(values: nw.Series, name: str | None = None) -> CategoricalColumn:
    """Factorize a segment column into its distinct values and each row's code."""
    return factorize_column(to_exact_array(values), name)


def project_columns(table: Frame, columns: dict[str, nw.Expr]) -> Frame:
    """Select the expressions in `columns`, with their keys as the new names."""
    if not _is_sql_engine(table):
        return table.select(**columns)
    # Narwhals would parse a dot in a name as a field path, and these engines ignore case.
    return _with_binary_collation(_rename_by_index(table).select(**columns))


def _with_binary_collation(table: Frame) -> Frame:
    """Make DuckDB or Spark group text by its bytes, so that 'a' and 'A' remain distinct.

    The column names of `table` must be valid unquoted identifiers.
    """
    native_frame, is_spark = table.to_native(), table.implementation.is_spark_like()
    collation = "UTF8_BINARY" if is_spark else '"binary"'
    columns = [
        f"CAST({name} AS STRING) COLLATE {collation} AS {name}" if dtype == nw.String else name
        for name, dtype in table.collect_schema().items()
    ]
    return nw.from_native(
        native_frame.selectExpr(*columns) if is_spark else native_frame.select(", ".join(columns))
    )


def reduce_partitions[T](
    frame: dd.DataFrame, map_partition: Callable[[object], T], merge: Callable[[list[T]], T]
) -> T:
    """Apply `map_partition` to each partition of `frame`, and `merge` the results on the workers.

    The reduction tree is fixed, so sums do not depend on scheduling or on worker failures.
    """
    from dask.delayed import delayed

    tasks = [delayed(map_partition)(partition) for partition in frame.to_delayed()]
    while len(tasks) > 1:
        tasks = [
            delayed(merge)(list(batch)) for batch in batched(tasks, MERGE_FAN_IN, strict=False)
        ]
    return tasks[0].compute()


def collect_frame(frame: Frame) -> nw.DataFrame:
    """Run a query whose result is small, without loading its input into memory."""
    if isinstance(frame, nw.DataFrame):
        return frame
    return (
        frame.collect(engine="streaming") if frame.implementation.is_polars() else frame.collect()
    )
