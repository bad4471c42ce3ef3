"""The implementation of `transform_frame`, by SQL pushdown or by a Python function on batches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import narwhals as nw
import numpy as np

from calibrant.exceptions import InvalidInputError, InvalidParameterError, RowError
from calibrant.frames.engines import (
    check_numeric_column,
    get_scalar_column,
    is_dask,
    is_spark_vector,
    open_frame,
    to_categorical_column,
    to_column_names,
    to_float_array,
)
from calibrant.frames.list_columns import (
    build_element_names,
    is_float32_dtype,
    is_list_column,
    to_list_series,
    to_object_array,
    to_polars_list_frame,
    to_score_matrix,
)
from calibrant.frames.pushdown import (
    get_spark_column,
    supports_pushdown,
    transform_with_duckdb_sql,
    transform_with_spark_sql,
)
from calibrant.runtime.model import CalibrationModel
from calibrant.validation.categories import CategoricalColumn
from calibrant.validation.errors import format_list, format_value
from calibrant.validation.features import FeatureTable
from calibrant.validation.options import Label, ScaleOption

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl
    from duckdb import DuckDBPyRelation, Expression
    from duckdb.sqltypes import DuckDBPyType
    from narwhals.typing import IntoSeries
    from pyspark import sql as spark


@dataclass(frozen=True)
class _BatchTransformer:
    """A model and its column names. It is pickled for the workers, so it references no frame."""

    model: CalibrationModel
    score_names: list[str]
    covariate_names: list[str]
    """The segment or feature columns, if the model has any."""
    output_names: list[str]
    use_float32: bool
    is_single_batch: bool
    """True if the batch is the entire table, so that error messages can include a row index."""
    has_list_scores: bool
    """True if one column contains a list of scores per row. The output is then a list too."""

    @property
    def input_names(self) -> list[str]:
        return [*self.score_names, *self.covariate_names]

    def supports_sql(self, dialect: str) -> bool:
        """Return whether the engine can run the transform as SQL in `dialect`."""
        return (
            len(self.score_names) == 1
            and not self.has_list_scores
            and supports_pushdown(self.model, dialect)
        )

    def compute_outputs(self, columns: Sequence[IntoSeries | nw.Series]) -> dict[str, np.ndarray]:
        """Compute the outputs from one series per input name. A missing score yields NaN."""
        series = [nw.from_native(column, series_only=True) for column in columns]
        scores, covariates = series[: len(self.score_names)], series[len(self.score_names) :]
        if self.has_list_scores:
            x = to_score_matrix(
                scores[0], self.score_names[0], self.use_float32, self.model.column_count
            )
        else:
            x = np.array([to_float_array(column, self.use_float32) for column in scores]).T
        is_missing = np.isnan(x).any(axis=1)
        rows = np.flatnonzero(~is_missing) if is_missing.any() else slice(None)
        p = np.full_like(x, np.nan)
        segments = features = None
        if self.model.segments is not None:
            segments = CategoricalColumn.from_columns(
                [to_categorical_column(column) for column in covariates]
            ).take(rows)
        elif covariates:
            values = (column.to_native() for column in covariates)
            features = FeatureTable(dict(zip(self.covariate_names, values, strict=True))).take(rows)
        try:
            p[rows] = self.model.predict_probabilities(x[rows], segments, features=features)
        except RowError as error:
            location = f", row {np.arange(len(x))[rows][error.row]}" if self.is_single_batch else ""
            name = format_value(self.score_names[0 if self.has_list_scores else error.column or 0])
            raise InvalidInputError(f"column {name}{location}: {error.reason}") from None
        return dict(zip(self.output_names, [p] if self.has_list_scores else p.T, strict=True))

    def compute_polars_outputs(self, columns: list[pl.Series]) -> pl.DataFrame:
        """Compute the outputs as a Polars frame, with nulls for missing scores."""
        import polars as pl

        outputs = self.compute_outputs(columns)
        if self.has_list_scores:
            return to_polars_list_frame(outputs[self.output_names[0]], self.output_names[0])
        return pl.DataFrame(outputs, nan_to_null=True)

    def append_outputs(self, frame: object) -> object:
        """Return the eager native `frame` with the output columns appended."""
        table = cast(nw.DataFrame, open_frame(frame))
        outputs = self.compute_outputs([table.get_column(name) for name in self.input_names])
        if self.has_list_scores:
            columns = [to_list_series(p, name, table) for name, p in outputs.items()]
        else:
            output_table = nw.from_dict(outputs, backend=table.implementation)
            columns = [column.fill_nan(None) for column in output_table.iter_columns()]
        return table.with_columns(*columns).to_native()


def add_calibrated_columns[FrameT](
    frame: FrameT,
    model: CalibrationModel,
    score: str | Sequence[str] | None,
    by: str | Sequence[str] | None,
    suffix: str,
    scale: ScaleOption | None,
) -> FrameT:
    """Append a calibrated column for each `score` column. A lazy `frame` remains lazy."""
    model, table = model.with_scale_option(scale), open_frame(frame)
    schema = table.collect_schema()
    score_names = model.sort_columns_by_class(
        _resolve_score_names(score, model.column_names, schema)
    )
    has_list_scores = len(score_names) == 1 and is_list_column(frame, schema, score_names[0])
    if len(score_names) == 1 and not has_list_scores:
        model = model.bind_single_column(score_names[0])
    if not has_list_scores:
        # Validate the column count now, instead of when a lazy frame is collected.
        model.read_scores(np.empty((0, len(score_names))))
        if len(score_names) == 2:  # `score_names` are in class order, so two columns are expected
            model = replace(model, column_count=2)
        for name in score_names:
            check_numeric_column(schema, name, "score")
    covariate_names = _resolve_covariate_names(model, by, schema)
    output_names = [f"{name}{suffix}" for name in score_names]
    existing_names = {str(name).casefold() for name in schema}  # DuckDB and Spark ignore case
    if duplicates := [name for name in output_names if name.casefold() in existing_names]:
        raise InvalidParameterError(
            f"frame already has the output columns {format_list(duplicates)}; drop them, or pass "
            "another suffix="
        )

    is_eager = isinstance(table, nw.DataFrame) and not is_dask(frame)
    transformer = _BatchTransformer(
        model,
        score_names,
        covariate_names,
        output_names,
        use_float32=all(is_float32_dtype(schema[name]) for name in score_names),
        is_single_batch=is_eager,
        has_list_scores=has_list_scores,
    )
    if is_dask(frame):
        meta = transformer.append_outputs(table.to_native())
        return frame.map_partitions(transformer.append_outputs, meta=meta)
    # `table` may have renamed or converted columns, so DuckDB and Spark use the original frame.
    native_frame: Any = (
        frame.to_native() if isinstance(frame, nw.DataFrame | nw.LazyFrame) else frame
    )
    if is_eager:
        result: Any = transformer.append_outputs(table.to_native())
    elif table.implementation.is_polars():
        result = _transform_polars(native_frame, transformer)
    elif table.implementation.is_duckdb():
        result = _transform_duckdb(native_frame, transformer)
    elif table.implementation.is_pyspark() or table.implementation.is_pyspark_connect():
        result = _transform_spark(native_frame, transformer)
    else:
        raise InvalidParameterError(
            f"frame uses the engine {table.implementation}, which cannot run Python functions; "
            "use the calibrator's to_sql"
        )
    return cast(FrameT, result if native_frame is frame else nw.from_native(result))


def _resolve_covariate_names(
    model: CalibrationModel, by: str | Sequence[str] | None, schema: nw.Schema
) -> list[str]:
    """Return the names of the segment or feature columns, and check that `schema` has them."""
    if model.segments is not None:
        names, parameter_name = model.segments.resolve_columns(by), "groups"
    else:
        if by is not None:
            model.encode_context(by, 0)  # raises, since the model has no segments
        names, parameter_name = model.features.names if model.features else [], "feature"
    for name in names:
        get_scalar_column(schema, name, parameter_name)
    return names


def _resolve_score_names(
    score: str | Sequence[str] | None, fitted_names: list[Label] | None, schema: nw.Schema
) -> list[str]:
    """Return the names of the score columns, in the fitted order if they are `fitted_names`."""
    if score is None and fitted_names is None:
        raise InvalidParameterError(
            "score is None, but the calibrator was fitted to unnamed scores; pass the column "
            "names as score="
        )
    if score is None and fitted_names and fitted_names[0] not in schema:
        list_name = str(fitted_names[0]).removesuffix("[0]")
        if fitted_names == build_element_names(list_name, len(fitted_names)):
            return [list_name]
    if score is None or set(to_column_names(score)) == set(fitted_names or ()):
        return to_column_names(cast(list[str], fitted_names))
    return to_column_names(score)


def _transform_polars(frame: pl.LazyFrame, transformer: _BatchTransformer) -> pl.LazyFrame:
    """Append the outputs to a lazy Polars frame with ``map_batches``."""
    import polars as pl

    def transform_batch(batch: pl.Series) -> pl.Series:
        return transformer.compute_polars_outputs(batch.struct.unnest().get_columns()).to_struct()

    names, output_names = frame.collect_schema().names(), transformer.output_names
    inputs = pl.struct(
        pl.nth(names.index(name)).alias(str(i)) for i, name in enumerate(transformer.input_names)
    )
    float_type = pl.Float32 if transformer.use_float32 else pl.Float64
    output_type = pl.List(float_type) if transformer.has_list_scores else float_type
    outputs = inputs.map_batches(
        transform_batch, pl.Struct(dict.fromkeys(output_names, output_type)), is_elementwise=True
    )
    return frame.with_columns(outputs.alias(output_names[0])).unnest(output_names[0])


def _transform_spark(frame: spark.DataFrame, transformer: _BatchTransformer) -> spark.DataFrame:
    """Append the outputs to a Spark data frame, as SQL if possible, else with an Arrow UDF."""
    model, score_names, output_names = (
        transformer.model,
        transformer.score_names,
        transformer.output_names,
    )
    if transformer.supports_sql("spark"):
        return transform_with_spark_sql(
            frame, model, score_names[0], output_names[0], transformer.use_float32
        )
    import pyarrow as pa
    from pyspark.sql import functions, types

    from calibrant.validation.arrow import convert_arrow_column

    def transform_batch(*arrays: pa.Array) -> pa.Array:
        columns = list(map(convert_arrow_column, arrays, transformer.input_names, strict=True))
        float_type = pa.float32() if transformer.use_float32 else pa.float64()
        dtype = pa.struct(
            (name, pa.list_(float_type) if transformer.has_list_scores else float_type)
            for name in output_names
        )
        return transformer.compute_polars_outputs(columns).to_struct().to_arrow().cast(dtype)

    score_type: types.DataType = (
        types.FloatType() if transformer.use_float32 else types.DoubleType()
    )
    score_type = types.ArrayType(score_type) if transformer.has_list_scores else score_type
    if is_spark_vector(frame.schema[score_names[0]]):
        from pyspark.ml.functions import vector_to_array

        inputs = [vector_to_array(get_spark_column(score_names[0]))]
    else:
        inputs = [get_spark_column(name).cast(score_type) for name in score_names]
    use_local_time = model.segments is not None and model.segments.use_local_time
    for name in transformer.covariate_names:
        values = get_spark_column(name)
        if isinstance(frame.schema[name].dataType, types.TimestampType):
            # Arrow would attach the session's time zone, whose name may be valid only in Java.
            pattern = "yyyy-MM-dd HH:mm:ss" if use_local_time else "yyyy-MM-dd HH:mm:ss.SSSSSSXXX"
            values = functions.date_format(values, pattern)
        inputs.append(values)
    fields = types.StructType([types.StructField(name, score_type) for name in output_names])
    outputs = functions.arrow_udf(transform_batch, fields)(*inputs)  # type: ignore[call-overload]
    return frame.select("*", *(outputs[name].alias(name) for name in output_names))


def _transform_duckdb(frame: DuckDBPyRelation, transformer: _BatchTransformer) -> DuckDBPyRelation:
    """Append the outputs to a DuckDB relation, as SQL if possible, else with ``map``.

    ``map`` passes rows through pandas, which would round large integers and decimals. The existing
    columns are therefore cast to text and back, which preserves every digit.
    """
    score_names, output_names = transformer.score_names, transformer.output_names
    if transformer.supports_sql("duckdb"):
        return transform_with_duckdb_sql(
            frame, transformer.model, score_names[0], output_names[0], transformer.use_float32
        )
    from duckdb import SQLExpression, list_type, sqltypes

    fields = list(zip(frame.columns, frame.types, strict=True))  # a join may duplicate a name
    for name, dtype in fields:
        if "UNION(" in str(dtype) or "VARIANT" in str(dtype):
            raise InvalidInputError(
                f"column {format_value(name)} has the type {dtype}, which a round trip through "
                "text would change; select the other columns, or use the calibrator's to_sql"
            )
    score_type = sqltypes.FLOAT if transformer.use_float32 else sqltypes.DOUBLE
    score_type = list_type(score_type) if transformer.has_list_scores else score_type
    dtypes, indices = dict(fields), {name: i for i, (name, _) in enumerate(fields)}
    inputs = [(i, sqltypes.VARCHAR) for i in range(len(fields))]
    inputs += [
        (indices[name], dtypes[name] if dtypes[name].id == "struct" else score_type)
        for name in score_names
    ]
    inputs += [
        (
            indices[name],
            dtypes[name] if str(dtypes[name]) in ("FLOAT", "DOUBLE") else sqltypes.VARCHAR,
        )
        for name in transformer.covariate_names
    ]

    def transform_batch(batch: pd.DataFrame) -> pd.DataFrame:
        outputs = transformer.compute_outputs(
            [batch[name] for name in batch.columns[len(fields) :]]
        )
        return batch.iloc[:, : len(fields)].assign(
            **{
                f"c{i}": to_object_array(p) if transformer.has_list_scores else p
                for i, p in enumerate(outputs.values(), len(fields))
            }
        )

    def cast_column(index: int, dtype: DuckDBPyType, name: str) -> Expression:
        return SQLExpression(f"#{index + 1}").cast(dtype).alias(name)

    batch_types = [sqltypes.VARCHAR] * len(fields) + [score_type] * len(output_names)
    result = frame.select(
        *(cast_column(index, dtype, f"c{i}") for i, (index, dtype) in enumerate(inputs))
    ).map(transform_batch, schema={f"c{i}": dtype for i, dtype in enumerate(batch_types)})
    result_fields = [*fields, *((name, score_type) for name in output_names)]
    return result.select(
        *(cast_column(i, dtype, name) for i, (name, dtype) in enumerate(result_fields))
    )
