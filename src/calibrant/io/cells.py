"""Parsing and formatting cells: decimal commas, thousands separators, percent signs and NA."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import polars as pl

from calibrant.io.table import Batch
from calibrant.validation.constants import STRIP_CHARACTERS
from calibrant.validation.number_parsing import (
    PATTERN_BY_MARK,
    REPLACEMENTS_BY_MARK,
    parse_number,
    parse_number_candidates,
    select_decimal_mark,
)

_MARK_PATTERN = r"[.,．，]\d"


def is_non_text_dtype(dtype: pl.DataType) -> bool:
    """Return whether `dtype` has no string representation: opaque, nested or a duration."""
    return is_opaque_dtype(dtype) or dtype.is_nested() or dtype == pl.Duration


def is_opaque_dtype(dtype: object) -> bool:
    """Return whether `dtype` is binary, or an extension type such as a pandas period."""
    return dtype == pl.Binary or isinstance(dtype, pl.BaseExtension)


def normalize_text(cells: pl.Series) -> pl.Series:
    """Cast `cells` to strings, strip their whitespace, and apply Unicode NFC normalization."""
    return cells.cast(pl.String).str.strip_chars(STRIP_CHARACTERS).str.normalize("NFC")


def list_number_formats(cells: pl.Series) -> list[str]:
    """List the distinct strings in `cells`, after replacing each nonzero digit by 1."""
    return cells.drop_nulls().str.replace_many(list("23456789"), ["1"]).unique().to_list()


def detect_decimal_mark(columns: Iterable[pl.Series]) -> str | None:
    """Return the decimal mark that some cells require, if no cell requires the other mark.

    >>> detect_decimal_mark([pl.Series(["1.234", "0,5"])])
    ','
    >>> detect_decimal_mark([pl.Series(["1,234", "7"])]) is None
    True
    """
    texts = (cells.cast(pl.String) for cells in columns)
    return select_decimal_mark(
        parse_number_candidates(number_format)
        for text in texts
        for number_format in list_number_formats(text.filter(text.str.contains(_MARK_PATTERN)))
    )


def parse_numbers(cells: pl.Series, decimal: str | None) -> tuple[pl.Series, pl.Series]:
    """Return the floats in `cells`, null where missing, and a mask of the unparsable cells.

    `decimal` applies only to ambiguous cells such as 1,234. If it is None, 1.234 has a decimal
    point and 1,234 is unparsable.
    """
    # Fast path: most cells are null or can be cast directly, without regular expressions.
    text = cells.str.replace_many([",", "."], [".", ","]) if decimal == "," else cells
    values = text.cast(pl.Float64, strict=False)
    is_unparsed = values.is_null() & cells.is_not_null()
    if not is_unparsed.any():
        return values.fill_nan(None), is_unparsed
    # The next most common are percentages and numbers with thousands separators.
    unparsed_cells = cells.filter(is_unparsed)
    is_match = unparsed_cells.str.contains(PATTERN_BY_MARK[decimal or "."])
    if decimal is None:
        is_match &= ~unparsed_cells.str.contains(",", literal=True)
    if is_match.any():
        digits = unparsed_cells.filter(is_match).str.replace_many(
            REPLACEMENTS_BY_MARK[decimal or "."]
        )
        values = values.scatter(is_unparsed.arg_true().filter(is_match), digits.cast(pl.Float64))
        is_unparsed = values.is_null() & cells.is_not_null()
        if (unparsed_cells := cells.filter(is_unparsed)).is_empty():
            return values.fill_nan(None), is_unparsed
    unique_cells = unparsed_cells.unique()
    unique_values = pl.Series(
        [parse_number(cell, decimal) for cell in unique_cells], dtype=pl.Float64
    )
    values = values.scatter(
        is_unparsed.arg_true(), unparsed_cells.replace_strict(unique_cells, unique_values)
    )
    return values.fill_nan(None), values.is_null() & cells.is_not_null()


def format_number_cells(values: pl.Expr, decimal: str | None, is_percent: bool) -> pl.Expr:
    """Format `values` so that they round-trip, or as percentages with 15 significant digits."""
    if is_percent:
        values = (values.cast(pl.Float64) * 100).round_sig_figs(15).cast(pl.String) + "%"
    text = values.cast(pl.String)
    return text.str.replace(".", ",", literal=True) if decimal == "," else text


def read_text_column(batch: Batch, name: str) -> pl.Series:
    """Return the column `name` as strings. Raise if its dtype has no string representation."""
    cells = batch.cells[name]
    if is_non_text_dtype(cells.dtype):
        raise batch.table.build_error(
            f"the column has type {cells.dtype}; expected one number or string per row", name=name
        )
    return cells.cast(pl.String)


def read_numeric_column(batch: Batch, name: str, decimal: str | None = None) -> pl.Series:
    """Return the column `name` as floats, null where missing. Raise for any other cell.

    `decimal` is the column's decimal mark, if it is known better than the file's.
    """
    cells = batch.cells[name]
    if cells.dtype in (pl.Float32, pl.Float64):
        return cells.fill_nan(None) if cells.is_nan().any() else cells
    if cells.dtype.is_numeric() or cells.dtype in (pl.Boolean, pl.Null):
        return cells.cast(pl.Float64).fill_nan(None)
    cells = read_text_column(batch, name)
    values, is_invalid = parse_numbers(cells, decimal or batch.table.decimal)
    check_unparsed_cells(batch, is_invalid, "is not a number; correct it, or leave the cell empty")
    batch.raise_if_invalid(
        _mark_missing_percent_signs(cells, values),
        "has no percent sign, unlike other values in the column",
    )
    if batch.table.has_ambiguous_decimal_point and decimal is None:
        batch.raise_if_invalid(
            _mark_ambiguous_points(cells),
            "is ambiguous: the point may be a thousands separator or a decimal point; pass "
            "--decimal , (for thousands) or --decimal .",
        )
    return values


def read_numeric_columns(batch: Batch, names: Sequence[str]) -> pl.DataFrame:
    """Apply `read_numeric_column` to each of `names`.

    String columns are concatenated and parsed in one call, which is faster for a wide table.
    """
    cells, row_count = batch.cells[list(names)], batch.cells.height
    if len(names) > 1 and set(cells.dtypes) == {pl.String}:
        stacked_cells = pl.concat(cells.get_columns(), rechunk=True)
        values, is_invalid = parse_numbers(stacked_cells, batch.table.decimal)
        if not is_invalid.any() and not _mark_missing_percent_signs(stacked_cells, values).any():
            return pl.DataFrame(
                {name: values.slice(i * row_count, row_count) for i, name in enumerate(names)}
            )
    return pl.DataFrame([read_numeric_column(batch, name) for name in names])


def read_score_columns(batch: Batch, names: Sequence[str], has_percent_units: bool) -> pl.DataFrame:
    """Apply `read_numeric_columns`, but read 50% as 50 if `has_percent_units`."""
    if has_percent_units:
        unsigned_columns = [
            cells.str.replace(r"([\d.])\s*[%％]\s*$", "$1")
            for cells in batch.cells[list(names)]
            if cells.dtype == pl.String
        ]
        batch = replace(batch, cells=batch.cells.with_columns(unsigned_columns))
    return read_numeric_columns(batch, names)


def _mark_missing_percent_signs(cells: pl.Series, values: pl.Series) -> pl.Series:
    """Mark cells such as 45 in a column that has 31%, since they may be percentages too."""
    has_sign = cells.str.contains("%", literal=True)
    return ~has_sign & (values.abs() > 1) if has_sign.any() else has_sign


def _mark_ambiguous_points(cells: pl.Series) -> pl.Series:
    """Mark cells such as 9.000, if all of `cells` could be integers with thousands separators."""
    text = cells.str.strip_chars(STRIP_CHARACTERS)
    is_ambiguous = text.str.contains(r"^[1-9]\d{0,2}\.\d{3}$")
    has_integers = text.str.contains(r"^\d+$|\.000$").any()
    has_decimal_point = text.str.contains(r"^[^.]*\d\.\d[^.]*$") & ~is_ambiguous
    return is_ambiguous & (has_integers and not has_decimal_point.any())


def check_unparsed_cells(batch: Batch, is_invalid: pl.Series, reason: str) -> None:
    """Raise for the first cell in `is_invalid`, with `reason` unless `--decimal` would parse it."""
    if is_invalid.any():
        first_cell = batch.cells[is_invalid.name].filter(is_invalid).head(1)
        if not parse_numbers(first_cell, ",")[1].any():
            reason = (
                "is ambiguous: the comma may be a decimal comma or a thousands separator; pass "
                "--decimal"
            )
        batch.raise_if_invalid(is_invalid, reason)


def check_duplicate_column(
    batch: Batch, name: str, duplicate_index: int, duplicate: pl.Series
) -> None:
    """Raise if `duplicate`, a second column called `name`, differs as text and as numbers."""
    texts = [normalize_text(cells).fill_null("") for cells in (batch.cells[name], duplicate)]
    if (is_different := texts[0] != texts[1]).any():
        table = batch.table
        values, duplicate_values = (parse_numbers(text, table.decimal)[0] for text in texts)
        for row in (is_different & (values != duplicate_values).fill_null(True)).arg_true().head(1):
            raise table.build_duplicate_column_error(
                name, table.column_indices[name], duplicate_index, batch.line_numbers[row]
            )
