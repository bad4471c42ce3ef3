"""Reading feature columns from files, each of which has its own decimal mark.

Numbers are parsed as scores are, so that an error gives its line. Any other text is left to
`calibrant.validation`.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from calibrant.io.cells import (
    detect_decimal_mark,
    list_number_formats,
    normalize_text,
    read_numeric_column,
    read_text_column,
)
from calibrant.io.dataset import Dataset
from calibrant.io.labels import read_categorical_cells
from calibrant.io.table import Batch
from calibrant.validation.column_types import (
    BOOLEAN_DIGITS,
    LEADING_ZERO_PATTERN,
    NUMERIC_MISSING_TOKENS,
    PERCENT_SIGN_PATTERN,
    ColumnType,
    infer_number_type,
)
from calibrant.validation.containers import Column
from calibrant.validation.date_parsing import DOTTED_MONTH_PATTERN
from calibrant.validation.features import FeatureSetEncoder, FeatureTable, UnknownValueCounter
from calibrant.validation.options import DateOrder

_TOKEN_REPLACEMENTS = dict.fromkeys(NUMERIC_MISSING_TOKENS, "") | BOOLEAN_DIGITS
_PREFIX_ROWS = 1000


def read_training_features(
    dataset: Dataset, names: Sequence[str], date_order: DateOrder | None
) -> FeatureTable:
    """Return the `extra_columns` in `names`, as floats if they are numeric, else as strings."""
    marks = {batch.table.decimal for batch in dataset.source_batches} - {None}
    decimal = marks.pop() if len(marks) == 1 else None
    is_explicit = any(batch.table.source.decimal for batch in dataset.source_batches)
    columns: dict[str, Column] = {}
    column_types = {}
    for name in names:
        cells = columns[name] = dataset.extra_columns[name]
        if (column_type := _infer_number_type(cells, decimal, is_explicit)) is None:
            continue
        chunks, start = [], 0
        for batch in dataset.source_batches:
            batch_cells = cells.slice(start, batch.row_count).to_frame()
            chunks.append(_read_numbers(replace(batch, cells=batch_cells), name, column_type))
            start += batch.row_count
        columns[name], column_types[name] = pl.concat(chunks), column_type
    return FeatureTable(columns, column_types=column_types, decimal=decimal, date_order=date_order)


def encode_batch_features(
    batch: Batch, features: FeatureSetEncoder, counter: UnknownValueCounter
) -> np.ndarray:
    """Encode the feature columns of `batch`, parsing each as the type that it had at fit time."""
    cells: dict[str, Column] = {
        encoder.name: _read_numbers(batch, encoder.name, encoder.column_type)
        if encoder.kind in ("number", "boolean") and not encoder.levels
        else read_categorical_cells(batch, encoder.name)
        for encoder in features.encoders
    }
    try:
        table = FeatureTable(cells, column_types={x.name: x.column_type for x in features.encoders})
        return features.encode(table, batch.row_count, counter=counter)
    except ValueError as error:
        raise batch.table.build_error(str(error)) from None


def _infer_number_type(
    cells: pl.Series, file_decimal: str | None, is_explicit: bool
) -> ColumnType | None:
    """Return the type of the strings `cells`, if each is missing or is a number.

    A decimal mark that the cells show overrides `file_decimal`, unless that `is_explicit`.
    """

    def infer_type(subset: pl.Series, decimal: str | None) -> ColumnType | None:
        formats = list_number_formats(subset)
        if any(text.strip().lower() in BOOLEAN_DIGITS for text in formats):
            return None
        column_type = infer_number_type(formats, decimal)
        return None if column_type is None or column_type.words else column_type

    prefix = cells.head(_PREFIX_ROWS)  # it rejects most other columns quickly
    if infer_type(prefix, None) is None or cells.str.contains(LEADING_ZERO_PATTERN).any():
        return None
    if prefix.drop_nulls().str.contains(DOTTED_MONTH_PATTERN).all():
        return None
    formatted_cells = cells.filter(cells.cast(pl.Float64, strict=False).is_null())
    subset = pl.concat([prefix, formatted_cells])
    decimal = (None if is_explicit else detect_decimal_mark([subset])) or file_decimal
    return infer_type(cells if decimal == "," else subset, decimal)


def _read_numbers(batch: Batch, name: str, column_type: ColumnType) -> pl.Series:
    """Apply `read_numeric_column`, also accepting booleans and a feature's missing values."""
    cells, decimal = batch.cells[name], None
    if not cells.dtype.is_numeric() and cells.dtype != pl.Boolean:
        cells = read_text_column(batch, name)
        if not column_type.has_percent_signs:
            batch.raise_if_invalid(
                cells.str.contains(PERCENT_SIGN_PATTERN),
                "has a percent sign, unlike the values in the fit; write it as they were written",
            )
        if column_type.is_formatted and batch.table.source.decimal is None:
            decimal = detect_decimal_mark([cells]) or column_type.decimal
        elif batch.table.decimal is None and cells.str.contains(",", literal=True).any():
            decimal = column_type.decimal
        if cells.cast(pl.Float64, strict=False).null_count() > cells.null_count():
            tokens = normalize_text(cells).str.to_lowercase()
            cells = tokens.replace_strict(_TOKEN_REPLACEMENTS, default=None).fill_null(cells)
    values = read_numeric_column(replace(batch, cells=cells.to_frame()), name, decimal)
    if column_type.has_percent_signs:
        has_sign = cells.cast(pl.String).str.contains(PERCENT_SIGN_PATTERN)
        batch.raise_if_invalid(
            ~has_sign & values.is_finite() & (values.abs() > 1),
            "has no percent sign, unlike other values of the column, here or in the fit; write "
            "each value with one, such as 12.5% for 0.125",
        )
    return values
