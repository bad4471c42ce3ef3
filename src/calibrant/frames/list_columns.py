"""Conversion between score matrices and columns of lists or Spark ML vectors."""

from typing import TYPE_CHECKING

import narwhals as nw
import numpy as np

from calibrant.exceptions import InvalidInputError
from calibrant.frames.engines import is_dask
from calibrant.validation.constants import MAX_CLASSES
from calibrant.validation.errors import format_value
from calibrant.validation.labels import is_missing

if TYPE_CHECKING:
    import polars as pl

_VECTOR_FIELDS = ["type", "size", "indices", "values"]  # the struct of a Spark vector in Parquet


def is_list_column(frame: object, schema: nw.Schema, name: str) -> bool:
    """Return whether the column `name` may contain a list of scores in each row.

    An object column qualifies, and `to_score_matrix` validates its values.
    """
    if name not in schema:
        return False
    dtype = schema[name]
    if isinstance(dtype, nw.Struct):
        return [field.name for field in dtype.fields] == _VECTOR_FIELDS
    if isinstance(dtype, nw.List | nw.Array):
        return dtype.inner.is_numeric()
    return frame[name].dtype == object if is_dask(frame) else dtype == nw.Object


def is_float32_dtype(dtype: nw.dtypes.DType) -> bool:
    """Return whether `dtype` is float32 or a list of float32."""
    return bool((dtype.inner if isinstance(dtype, nw.List | nw.Array) else dtype) == nw.Float32)


def build_element_names(name: str, width: int) -> list[str]:
    """Return the column names that a calibrator saves for the `width` elements of a list."""
    return [f"{name}[{index}]" for index in range(width)]


def to_score_matrix(
    values: nw.Series, name: str, use_float32: bool, default_width: int = 1
) -> np.ndarray:
    """Convert a list column to a matrix, with NaN for missing values.

    The matrix has `default_width` columns if every list is missing.
    """
    # Input from pandas must not depend on Polars, which can deadlock in a forked process.
    if isinstance(values.dtype, nw.List | nw.Array) and not values.implementation.is_pandas_like():
        import polars as pl

        lists = values.to_polars().cast(pl.List(pl.Float32 if use_float32 else pl.Float64))
        is_present, lists = lists.is_not_null().to_numpy(), lists.drop_nulls()
        width = _validate_width(set(lists.list.len().unique()), name, default_width)
        rows = lists.list.to_array(width).to_numpy()
    else:
        vectors = [_to_dense_vector(value, name) for value in values.to_list()]
        is_present = np.array([vector is not None for vector in vectors], bool)
        present_vectors = [vector for vector in vectors if vector is not None]
        width = _validate_width(set(map(len, present_vectors)), name, default_width)
        rows = np.array(present_vectors)
    x = np.full((len(values), width), np.nan, np.float32 if use_float32 else np.float64)
    x[is_present] = rows.reshape(-1, width)
    return x


def to_list_series(p: np.ndarray, name: str, table: nw.DataFrame) -> nw.Series:
    """Convert the rows of `p` to a list column for `table`. A row with NaN becomes null."""
    if table.implementation.is_pandas_like():
        import pandas as pd

        index = table.to_native().index
        return nw.from_native(pd.Series(to_object_array(p), index, object, name), series_only=True)
    frame = to_polars_list_frame(p, name)
    return nw.from_native(frame if table.implementation.is_polars() else frame.to_arrow())[name]


def to_polars_list_frame(p: np.ndarray, name: str) -> pl.DataFrame:
    """Convert the rows of `p` to a Polars frame of one list column. A row with NaN becomes null."""
    import polars as pl

    is_present = pl.Series(~np.isnan(p).any(axis=1))
    lists = pl.Series(name, np.ascontiguousarray(p)).arr.to_list()
    return lists.to_frame().select(pl.when(is_present).then(pl.first()).alias(name))


def to_object_array(p: np.ndarray) -> np.ndarray:
    """Convert the rows of `p` to Python lists, for pandas. A row with NaN becomes None."""
    lists = np.full(len(p), None)
    for row in np.flatnonzero(~np.isnan(p).any(axis=1)):
        lists[row] = p[row].tolist()
    return lists


def _validate_width(lengths: set[int], name: str, default_width: int) -> int:
    """Return the common length of the lists in the column `name`, which must be positive."""
    if len(lengths) > 1 or 0 in lengths:
        raise InvalidInputError(
            f"column {format_value(name)} has lists of "
            f"{' and of '.join(map(str, sorted(lengths)[:2]))} scores; expected one score per "
            "class in every list"
        )
    return lengths.pop() if lengths else default_width


def _to_dense_vector(value: object, name: str) -> np.ndarray | None:
    """Convert a list or a Spark vector to a 1-D array, or a missing value to None."""
    if to_array := getattr(value, "toArray", None):  # a Spark vector in a pandas column
        value = to_array()
    elif isinstance(value, dict) and list(value) == _VECTOR_FIELDS:
        if value["type"] != 0:  # type 0 is a sparse vector
            return _to_dense_vector(value["values"], name)
        scores = np.zeros(min(int(value["size"]), MAX_CLASSES + 1))
        scores[np.asarray(value["indices"], int)] = value["values"]
        return scores
    if not isinstance(value, list | tuple | np.ndarray):
        if is_missing(value):
            return None
        raise InvalidInputError(
            f"score={format_value(name)} is a column of Object; cast it to a numeric type"
        )
    if isinstance(value, np.ma.MaskedArray):
        value = value.astype(float).filled(np.nan)
    if (scores := np.array(value, float)).ndim != 1:
        raise InvalidInputError(
            f"column {format_value(name)} has lists of lists; expected one flat list per row"
        )
    return scores
