"""Writing tables with appended columns, one batch at a time, in the format of the output's suffix.

The formats and their writers are listed in `calibrant.io.formats.FORMATS`.
"""

import gzip
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import IO, cast

import polars as pl

from calibrant.exceptions import DataFileError
from calibrant.io.cells import is_non_text_dtype, is_opaque_dtype
from calibrant.io.compression import COMPRESSION_SUFFIXES
from calibrant.io.formats import FORMATS, FileFormat, detect_file_format
from calibrant.io.formats.base import TextFileTable
from calibrant.io.header import normalize_name
from calibrant.io.table import ArrowTable, BatchTransform, Table, WriteOptions, quote_value

# Unsupported formats are too many to list, so any suffix of this shape is assumed to denote one. A
# date, a version number and the ten random letters of mktemp do not match.
_FORMAT_SUFFIX_PATTERN = re.compile(r"\.(?!v\d+$)(?:[a-z][a-z0-9]{0,7}|7z)")
_GENERIC_SUFFIXES = {".bak", ".dat", ".data", ".log", ".new", ".out", ".part", ".temp", ".tmp"}
_SUFFIX_ADVICE = (
    "use one of the suffixes "
    + ", ".join(suffix for file_format in FORMATS.values() for suffix in file_format.suffixes[:1])
    + ", and add .gz to compress text"
)
_UNITS_PER_DAY = {"D": 1, "ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}


def write_tables(
    tables: Iterable[Table],
    names: Sequence[str],
    transform: BatchTransform,
    file: IO[bytes],
    output_name: str,
) -> None:
    """Write the rows of `tables` to `file`, with the columns `names` from `transform` appended.

    `infer_output_format` selects the format from `output_name`. If that is the input's format,
    text retains all its bytes, and a workbook all its other content.
    """
    tables = _validate_tables(tables, names)
    first_table = next(tables)
    format_key = infer_output_format(output_name, first_table)
    file_format = FORMATS[format_key]
    with ExitStack() as stack:
        if output_name.lower().endswith(".gz"):
            if file_format.is_compressed:
                raise DataFileError(
                    f"{output_name}: {file_format.display_name} is already compressed; remove .gz"
                )
            file = cast(IO[bytes], stack.enter_context(gzip.GzipFile("", "wb", 6, file, 0)))
        if format_key in first_table.lossless_formats:
            first_table.write_with_columns(tables, names, transform, file)
            return
        arrow_tables = _iter_arrow_tables(chain([first_table], tables), transform)
        if file_format.arrow_writer:
            file_format.arrow_writer(arrow_tables, file)
        else:
            assert file_format.frame_writer  # a format with `suffixes` has one of the two writers
            frames = (_to_writable_frame(table, file_format) for table in arrow_tables)
            # The score columns are requested first, and each gives one new column.
            score_indices = list(first_table.column_indices.values())[: len(names)]
            options = WriteOptions(
                first_table.has_header, first_table.has_untyped_cells, score_indices
            )
            file_format.frame_writer(frames, file, options)


def infer_output_format(output_name: str, table: Table) -> str:
    """Return the key in `FORMATS` of the format in which to write `table` to `output_name`.

    A suffix that denotes no format selects the input's format. An empty `output_name` means
    standard output, where a text file retains its format and any other file becomes CSV.
    """
    if not output_name:
        return table.lossless_formats[0] if isinstance(table, TextFileTable) else "csv"
    suffix = _get_suffix(output_name)
    if "xlsx" in table.lossless_formats:
        from calibrant.io.formats.xlsx_writer import get_workbook_suffix

        workbook_suffix = get_workbook_suffix(table.source.path)
        if suffix == workbook_suffix:
            return "xlsx"
        if suffix == ".xlsx":
            raise DataFileError(
                f"{output_name}: {table.source.name} is an {workbook_suffix} workbook, which Excel "
                f"would not open as .xlsx; use the suffix {workbook_suffix}"
            )
    if suffix[1:] in table.lossless_formats:
        return suffix[1:]
    for format_key, file_format in FORMATS.items():
        if suffix in file_format.suffixes:
            return format_key
    # An unknown suffix is accepted if the input has it too, since the output is then a copy.
    if suffix in COMPRESSION_SUFFIXES or (
        _FORMAT_SUFFIX_PATTERN.fullmatch(suffix)
        and suffix not in {*_GENERIC_SUFFIXES, _get_suffix(table.source.path.name)}
    ):
        raise DataFileError(f"{output_name}: {suffix} files cannot be written; {_SUFFIX_ADVICE}")
    if table.lossless_formats:
        return table.lossless_formats[0]
    if FORMATS[input_format_key := detect_file_format(table.source)].arrow_writer:
        return input_format_key
    raise DataFileError(
        f"{output_name}: the format of {table.source.name} cannot be written; {_SUFFIX_ADVICE}"
    )


def _get_suffix(file_name: str) -> str:
    """Return the lower-case suffix of `file_name`, ignoring `.gz`."""
    return Path(file_name.lower().removesuffix(".gz")).suffix


def _validate_tables(tables: Iterable[Table], names: Sequence[str]) -> Iterator[Table]:
    """Yield `tables`, checking that they have the same layout and none of the columns `names`."""
    first_table, new_names = None, set(map(normalize_name, names))
    for table in tables:
        first_table = first_table or table
        for name in (name for name in table.columns if normalize_name(name) in new_names):
            raise DataFileError(
                f"{table.format_location(table.header_line)} already has a column "
                f"{quote_value(name)}; choose another suffix with --suffix"
            )
        if table.layout != first_table.layout:
            raise DataFileError(
                f"{table.source.name} differs from {first_table.source.name} in its columns, "
                "format, separator or encoding; apply to each separately"
            )
        yield table


def _iter_arrow_tables(tables: Iterable[Table], transform: BatchTransform) -> Iterator[ArrowTable]:
    """Yield all the columns of each batch of `tables`, followed by those from `transform`."""
    schema = None
    for table in tables:
        for batch, arrow_table in table.iter_full_batches():
            for column in transform(batch):
                arrow_table = arrow_table.append_column(column.name, column.to_arrow())
            schema = schema or arrow_table.schema
            if not arrow_table.schema.equals(schema):
                raise DataFileError(
                    f"{table.source.name} differs from the preceding files in its column types; "
                    "apply to each separately"
                )
            yield arrow_table
            del arrow_table  # free it before the next is built, as `write_parquet` does


def _to_writable_frame(arrow_table: ArrowTable, file_format: FileFormat) -> pl.DataFrame:
    """Convert `arrow_table` to Polars, and raise for a column that `file_format` cannot store."""
    from calibrant.validation.arrow import convert_arrow_table

    frame = convert_arrow_table(arrow_table)
    for column in frame:
        if column.dtype != pl.String and (description := _find_unwritable(column, file_format)):
            raise DataFileError(
                f"{file_format.display_name} cannot store {description} "
                f"{quote_value(column.name)}; use -o OUT.parquet"
            )
    return frame


def _find_unwritable(values: pl.Series, file_format: FileFormat) -> str | None:
    """Describe what `file_format` cannot store in `values` or their nested values, if anything."""
    dtype = values.dtype
    if is_opaque_dtype(dtype) or (
        not file_format.supports_non_text_dtypes and is_non_text_dtype(dtype)
    ):
        return "the column"
    if isinstance(dtype, pl.Map):
        return _find_unwritable(values.map.entries(), file_format)
    if dtype.is_nested():
        children = values.struct.unnest() if isinstance(dtype, pl.Struct) else [values.explode()]
        return next(
            filter(None, (_find_unwritable(child, file_format) for child in children)), None
        )
    if not file_format.supports_infinity and dtype.is_float() and values.is_infinite().any():
        return "the infinities in"
    if isinstance(dtype, pl.Date | pl.Datetime):
        days = values.to_physical() // _UNITS_PER_DAY[getattr(dtype, "time_unit", "D")]
        if not days.is_between(*file_format.epoch_day_bounds).all():
            return "the infinite or out-of-range dates in"
    return None
