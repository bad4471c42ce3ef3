"""Conversion of Arrow data to Polars, including the types that Polars cannot import."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pyarrow as pa

from calibrant.exceptions import InvalidInputError
from calibrant.validation.errors import format_value

_MAX_DECIMAL128_PRECISION = 38
_EXTENSION_KEY = b"ARROW:extension:name"  # in a field's metadata, if the type is not registered
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_LIST_VIEW_TYPES = (pa.ListViewType, pa.LargeListViewType)


def convert_arrow_column(column: pa.Array | pa.ChunkedArray, name: str) -> pl.Series:
    """Convert `column` to a series. Raise InvalidInputError if Polars has no equivalent type."""
    _, column = _convert_field(pa.field(name, column.type), column)
    try:
        return pl.Series(column)
    except pl.exceptions.ComputeError:
        raise InvalidInputError(
            f"column {format_value(name)} has the unsupported type {column.type}; cast it to a "
            "numeric, string or timestamp type, or drop it"
        ) from None


def convert_arrow_table(table: pa.Table) -> pl.DataFrame:
    """Convert `table` to a data frame, converting each column as `convert_arrow_column` does."""
    for index, field in enumerate(table.schema):
        if _needs_conversion(field):
            table = table.set_column(index, *_convert_field(field, table.column(index)))
    try:
        return pl.DataFrame(table)
    except pl.exceptions.ComputeError:  # Polars' error does not name the column
        for name, column in zip(table.column_names, table.columns, strict=True):
            convert_arrow_column(column, name)
        raise


def _needs_conversion(field: pa.Field) -> bool:
    """Return whether Polars cannot import the type of `field` unchanged."""
    dtype = field.type
    if isinstance(dtype, pa.BaseExtensionType):
        return dtype.storage_type in _TEXT_TYPES
    if _EXTENSION_KEY in (field.metadata or ()):
        return dtype in _TEXT_TYPES
    if isinstance(dtype, pa.TimestampType):  # Polars supports only whole-hour fixed offsets
        return (dtype.tz or "").startswith(("+", "-")) and not dtype.tz.endswith("00")
    if isinstance(dtype, pa.DictionaryType):
        return _needs_conversion(field.with_type(dtype.value_type))
    if isinstance(dtype, pa.MapType) and dtype.key_type not in _TEXT_TYPES:
        return True  # the keys of a JSON object must be strings
    return isinstance(dtype, (pa.Decimal256Type, *_LIST_VIEW_TYPES)) or any(
        _needs_conversion(dtype.field(index)) for index in range(dtype.num_fields)
    )


def _convert_field(
    field: pa.Field, column: pa.Array | pa.ChunkedArray
) -> tuple[pa.Field, pa.Array | pa.ChunkedArray]:
    """Convert `column` to a type that Polars can import, and return its new field and values."""
    if not _needs_conversion(field):
        return field, column
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    dtype = field.type
    if isinstance(dtype, pa.BaseExtensionType):
        array = array.storage
    elif isinstance(dtype, pa.DictionaryType):
        return _convert_field(field.with_type(dtype.value_type), array.dictionary_decode())
    elif isinstance(dtype, pa.TimestampType):
        array = _format_timestamps(array)
    elif isinstance(dtype, pa.Decimal256Type):
        array = array.cast(
            pa.decimal128(dtype.precision, dtype.scale)
            if dtype.precision <= _MAX_DECIMAL128_PRECISION
            else pa.string()
        )
    elif isinstance(dtype, pa.StructType):
        fields, children = zip(
            *map(_convert_field, dtype, array.flatten(), strict=True), strict=True
        )
        array = pa.StructArray.from_arrays(children, fields=fields, mask=array.is_null())
    elif dtype.num_fields:
        array = _convert_lists(array)
    return pa.field(field.name, array.type), array


def _format_timestamps(array: pa.TimestampArray) -> pa.Array:
    """Format timestamps as ISO 8601 strings, which preserve the local time and the offset."""
    utc_times = pl.Series(array.cast(pa.timestamp(array.type.unit)))
    offset = datetime.strptime(array.type.tz, "%z").utcoffset() or timedelta()
    local_times = utc_times.dt.offset_by(f"{offset // timedelta(minutes=1)}m")
    digit_count = {"ns": 9, "us": 6}.get(array.type.unit, 3)
    return local_times.dt.to_string(f"%Y-%m-%d %H:%M:%S%.{digit_count}f{array.type.tz}").to_arrow()


def _convert_lists(array: pa.Array) -> pa.LargeListArray:
    """Rebuild lists, or maps as lists of entries. Arrow's cast of a list view corrupts its rows."""
    if isinstance(array.type, pa.MapType):
        array = array.cast(pa.large_list(array.type.field(0)))
    field, values = _convert_field(array.type.field(0), array.flatten())
    offsets = np.append(0, array.value_lengths().fill_null(0).to_numpy().cumsum())
    return pa.LargeListArray.from_arrays(
        offsets, values, pa.large_list(field), mask=array.is_null()
    )
