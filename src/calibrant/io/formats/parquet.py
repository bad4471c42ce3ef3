"""The Parquet format: single files and the files of a partitioned directory.

PyArrow is used because it reads one page at a time, whatever the size of a row group, and
preserves every type.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from calibrant.exceptions import DataFileError
from calibrant.io.formats.base import (
    SPARK_VECTOR_FIELDS,
    FieldPath,
    NestedTable,
    get_list_lengths,
    get_nested_field,
)
from calibrant.io.table import MAX_BATCH_CELLS, Batch, SourceFile, prefetch_items, quote_value
from calibrant.io.totals import MAX_SUBTOTAL_SEARCH_ROWS, check_no_subtotal_rows
from calibrant.validation.arrow import convert_arrow_column

# Other entries, such as Spark's, list the columns, so their readers would ignore an appended one.
_PRESERVED_METADATA_KEYS = (b"pandas", b"geo")
_FLAT_TYPE_PREDICATES = (
    pa.types.is_string,
    pa.types.is_large_string,
    pa.types.is_dictionary,
    pa.types.is_string_view,
    pa.types.is_primitive,
)
_LIST_TYPES = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)


class ParquetTable(NestedTable):
    """A Parquet file. Each `key=value` directory in its path adds a string column."""

    location_unit = "row"

    def __init__(self, source: SourceFile, names: Sequence[str]) -> None:
        super().__init__(source)
        with self._open_file() as file:
            self._stored_columns = file.schema_arrow.names
            self._field_types = dict(_iter_field_types(file.schema_arrow, ()))
            self._row_count = file.metadata.num_rows
            leaves = (file.schema.column(i) for i in range(len(file.schema)))
            self._int96_columns = [leaf.path for leaf in leaves if leaf.physical_type == "INT96"]
        self._partition = {
            key: value for key, value in source.partition.items() if key not in self._stored_columns
        }
        self.columns = [*self._stored_columns, *self._partition]
        self._resolve_selectors([*self._field_types, *((key,) for key in self._partition)], names)
        self._selected_columns = list(
            dict.fromkeys(selector.path[0] for selector in self.selectors.values())
        )

    def iter_batches(self) -> Iterator[Batch]:
        columns = [name for name in self._selected_columns if name in self._stored_columns]
        for batch, _ in prefetch_items(self._read_batches(columns)):
            is_only_batch = batch.row_count == self._row_count <= MAX_SUBTOTAL_SEARCH_ROWS
            if is_only_batch and self.source.check_totals:
                check_no_subtotal_rows(batch, self._read_flat_columns)
            yield batch

    def iter_full_batches(self) -> Iterator[tuple[Batch, pa.Table]]:
        return prefetch_items(self._read_batches(None))

    def _get_list_length(self, path: FieldPath) -> int | None:
        if path not in self._field_types or not _is_list_type(self._field_types[path]):
            return None
        with self._open_file() as file:
            for record_batch in file.iter_batches(1024, columns=[path[0]]):
                lengths = get_list_lengths(
                    get_nested_field(convert_arrow_column(record_batch.column(0), path[0]), path)
                )
                for length in lengths.filter(lengths > 0).head(1):
                    return int(length)
        return 0

    def _read_flat_columns(self) -> pl.DataFrame:
        """Read the string and primitive columns, which may contain a subtotal marker."""
        names = [
            name
            for name in self._stored_columns
            if any(predicate(self._field_types[name,]) for predicate in _FLAT_TYPE_PREDICATES)
        ]
        with self._open_file() as file:
            table = file.read(names)
        columns = map(convert_arrow_column, table.columns, table.column_names, strict=True)
        return pl.DataFrame({str(index): column for index, column in enumerate(columns)})

    def _read_batches(self, columns: list[str] | None) -> Iterator[tuple[Batch, pa.Table]]:
        """Yield each batch with an Arrow table of `columns`, or of all columns if None."""
        with self._open_file(self._infer_int96_unit(columns or self._stored_columns)) as file:
            metadata = file.schema_arrow.metadata or {}
            metadata = {key: metadata[key] for key in _PRESERVED_METADATA_KEYS if key in metadata}
            column_count = max(len(columns or self.columns), len(self.selectors))
            batch_size, next_line = max(MAX_BATCH_CELLS // column_count, 1), 1
            for record_batch in (
                file.iter_batches(batch_size, columns=columns) if self._row_count else [None]
            ):
                # Arrow's more convenient constructors import pandas if it is installed.
                table = (
                    pa.Table.from_batches([record_batch]) if record_batch else file.read(columns)
                ).replace_schema_metadata(metadata)
                for key, value in self._partition.items():
                    table = table.append_column(
                        key, pl.repeat(value, len(table), eager=True).to_arrow().cast(pa.string())
                    )
                line_numbers = np.arange(next_line, next_line := next_line + len(table))
                selected_columns = {
                    name: self._get_unique_column(table, name, line_numbers)
                    for name in self._selected_columns
                }
                cells = self._select_cells(selected_columns, line_numbers)
                yield Batch(self, cells, line_numbers, next_line / (self._row_count + 1)), table

    def _get_unique_column(self, table: pa.Table, name: str, line_numbers: np.ndarray) -> pl.Series:
        """Return the column `name`. If the name is duplicated, the columns must be equal."""
        column, *duplicates = (
            convert_arrow_column(table[i], name) for i in table.schema.get_all_field_indices(name)
        )
        for occurrence, duplicate in enumerate(duplicates, 1):
            unequal_rows = (
                column.ne_missing(duplicate).arg_true() if duplicate.dtype == column.dtype else [0]
            )
            if len(line_numbers) and len(unequal_rows):
                indices = [i for i, column_name in enumerate(self.columns) if column_name == name]
                raise self.build_duplicate_column_error(
                    name, indices[0], indices[occurrence], line_numbers[unequal_rows[0]]
                )
        return column

    def _infer_int96_unit(self, columns: list[str]) -> str:
        """Return the time unit that represents Spark's and Hive's INT96 timestamps exactly.

        Microseconds may lose precision, and nanoseconds overflow in the year 2262.
        """
        nanosecond_columns, overflow_columns = [], []
        for name in (name for name in self._int96_columns if name in columns):
            for ns, us in zip(
                self._iter_timestamps(name, "ns"), self._iter_timestamps(name, "us"), strict=True
            ):
                has_nanoseconds = ns != us * 1000  # both sides wrap identically on overflow
                # Older PyArrow wrote times before 1970 that read correctly only as nanoseconds.
                is_before_1970 = has_nanoseconds & ((us - ns // 1000 - 2**64 // 1000).abs() <= 1)
                if has_nanoseconds.any():
                    nanosecond_columns.append(name)
                if ((us.abs() > 2**63 // 1000) & ~is_before_1970).any():
                    overflow_columns.append(name)
        if nanosecond_columns and overflow_columns:
            raise self.build_error(
                "no time unit can represent both the nanoseconds in "
                f"{quote_value(nanosecond_columns[0])} and the years in "
                f"{quote_value(overflow_columns[0])}; save them as microseconds"
            )
        return "ns" if nanosecond_columns else "us"

    def _iter_timestamps(self, name: str, int96_unit: str) -> Iterator[pl.Series]:
        with self._open_file(int96_unit) as file:
            for record_batch in file.iter_batches(columns=[name]):
                yield pl.Series(record_batch.column(0)).to_physical().drop_nulls()

    @contextmanager
    def _open_file(self, int96_unit: str = "us") -> Iterator[pq.ParquetFile]:
        """Open the file, and convert errors in reading it to `DataFileError`."""
        try:
            with pq.ParquetFile(
                self.source.path,
                buffer_size=1 << 17,
                pre_buffer=False,
                coerce_int96_timestamp_unit=int96_unit,
            ) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            if isinstance(error, pa.ArrowNotImplementedError):
                self._check_integer_widths()
            raise DataFileError(f"{self.source.name} is corrupt or truncated: {error}") from None

    def _check_integer_widths(self) -> None:
        """Raise for a column of 128-bit integers, with which PyArrow cannot open the file."""
        schema = pl.scan_parquet(self.source.path, glob=False).collect_schema()
        for name in (name for name, dtype in schema.items() if "Int128" in str(dtype)):
            raise self.build_error(
                f"the column {quote_value(name)} has the type {schema[name]}, which only Polars "
                "reads; cast it to Int64 or String, and save the file again"
            ) from None


def _iter_field_types(
    fields: Iterable[pa.Field], parent_path: FieldPath
) -> Iterator[tuple[FieldPath, pa.DataType]]:
    """Yield the path and the type of each of `fields`, recursing into structs."""
    for field in fields:
        yield (*parent_path, field.name), field.type
        if pa.types.is_struct(field.type) and not _is_list_type(field.type):
            yield from _iter_field_types(field.type, (*parent_path, field.name))


def _is_list_type(dtype: pa.DataType) -> bool:
    """Return whether `dtype` is a list or a Spark vector."""
    if pa.types.is_struct(dtype):
        return {field.name for field in dtype} == SPARK_VECTOR_FIELDS
    return isinstance(dtype, _LIST_TYPES) and not pa.types.is_map(dtype)


def write_parquet(arrow_tables: Iterator[pa.Table], file: IO[bytes]) -> None:
    """Write `arrow_tables`, of which there is at least one, to `file` as Parquet."""
    table = next(arrow_tables)
    # Floats seldom repeat, so their dictionary encoding would be built and then discarded.
    dictionary_columns = [
        field.name for field in table.schema if not pa.types.is_floating(field.type)
    ]
    with pq.ParquetWriter(file, table.schema, use_dictionary=dictionary_columns) as writer:
        while table is not None:
            writer.write_table(table)
            del table  # free it before the next is built: a wide table is large at any row count
            table = next(arrow_tables, None)
