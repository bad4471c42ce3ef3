"""The interface of every file format: a `Table` of named columns that is read in batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple, Self

import numpy as np
import polars as pl

from calibrant.exceptions import DataFileError

if TYPE_CHECKING:
    import pyarrow as pa

type ArrowTable = pa.Table
"""A lazily evaluated alias, so that annotations do not import pyarrow."""
MAX_BATCH_CELLS = 1 << 20
"""The maximum number of cells in a batch of a columnar file: 8 MB of float64."""


@dataclass(frozen=True)
class SourceFile:
    """An input file and the options for reading it."""

    path: Path
    name: str
    """The name for messages. It differs from `path` for a pipe."""
    partition: dict[str, str] = field(default_factory=dict)
    """The keys and values of the `key=value` directories in `path`."""
    index: int = 0
    """The position of the file in its `FileSet`."""
    is_explicit_path: bool = False
    """Whether the user passed this path, rather than a directory or a glob pattern."""
    sheet: str | None = None
    decimal: str | None = None
    has_header: bool | None = None
    """None if a header is expected, but must not look like a row of data."""
    encoding: str | None = None
    check_totals: bool = True
    """Whether to raise for a row that aggregates other rows."""


class DecodingRisk(NamedTuple):
    """The cells of a text file that may be decoded wrongly, and the reason for rejecting one."""

    pattern: str
    reason: str


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of a table, without the blank rows.

    `cells` has the requested columns, under the requested names. `line_numbers` has the line of
    the file on which each row starts, and `progress` is the fraction of the file read so far.
    """

    table: Table
    cells: pl.DataFrame
    line_numbers: np.ndarray
    progress: float

    @property
    def row_count(self) -> int:
        return len(self.line_numbers)

    def filter_rows(self, mask: pl.Series) -> Batch:
        """Return the rows where `mask` is true."""
        return self if mask.all() else self.take(mask.arg_true().to_numpy())

    def take(self, row_indices: np.ndarray) -> Batch:
        """Return the rows at `row_indices`, which must be strictly increasing."""
        if len(row_indices) == self.row_count:
            return self
        return Batch(
            self.table, self.cells[row_indices], self.line_numbers[row_indices], self.progress
        )

    def raise_if_invalid(self, is_invalid: pl.Series, reason: str) -> None:
        """Raise for the first row where `is_invalid`, a mask named after its column, is true.

        The message is the cell's location, its value, and then `reason`.
        """
        if is_invalid.any():
            row, name = int(is_invalid.arg_true()[0]), is_invalid.name
            raise self.table.build_error(
                f"{quote_value(self.cells[name][row])} {reason}", self.line_numbers[row], name
            )


def build_batch_error(
    batches: Sequence[Batch], row: int, name: str | None, reason: str
) -> DataFileError:
    """Build an error with the location of `row`, an index into the concatenation of `batches`."""
    for batch in batches:
        if row < batch.row_count:
            return batch.table.build_error(reason, batch.line_numbers[row], name)
        row -= batch.row_count
    return DataFileError(reason)


BatchTransform = Callable[[Batch], pl.DataFrame]
"""Computes the columns to append to a batch."""


class WriteOptions(NamedTuple):
    """The properties of an input table that its conversion to another format preserves."""

    include_header: bool
    has_untyped_cells: bool
    score_indices: Sequence[int]
    """The indices of the columns that were parsed as scores."""


class Table(ABC):
    """One file, opened for some requested column names.

    `columns` is the full header, and `column_indices` maps each requested name to its index there.
    A glob pattern or a list column appears in `column_indices` as the names that it expands to.
    """

    columns: list[str]
    column_indices: dict[str, int]
    location_unit = "line"
    lossless_formats: tuple[str, ...] = ()
    """The keys in `FORMATS` that `write_with_columns` produces, the table's own format first."""
    header_line: int | None = None
    has_header = True
    has_untyped_cells = False
    """Whether `iter_full_batches` yields numbers as strings too."""
    has_list_lengths = True
    """False if a requested column has lists, but no row from which to infer their length."""
    decimal: str | None = None
    """The decimal mark, if it was passed or could be detected."""
    has_ambiguous_decimal_point = False
    """Whether the point in 9.000 may separate thousands, though no decimal comma was detected."""

    def __init__(self, source: SourceFile) -> None:
        self.source = source

    @abstractmethod
    def iter_batches(self) -> Iterator[Batch]:
        """Yield batches of the requested columns."""

    @abstractmethod
    def iter_full_batches(self) -> Iterator[tuple[Batch, ArrowTable]]:
        """Yield each batch with all the columns of its rows, for conversion to another format."""

    def write_with_columns(
        self,
        other_tables: Iterator[Self],
        names: Sequence[str],
        transform: BatchTransform,
        file: IO[bytes],
    ) -> None:
        """Copy this table and `other_tables` to `file`, with the columns `names` from `transform`.

        A subclass implements this if it has `lossless_formats`.
        """
        raise NotImplementedError

    @property
    def layout(self) -> tuple[object, ...]:
        """The properties that must be equal for two tables to be written to one file."""
        return type(self), self.columns

    def get_decoding_risk(self, name: str) -> DecodingRisk | None:
        """Return which cells of the column `name` may be decoded wrongly, or None if none may."""
        return None

    def get_column_name(self, requested_name: str) -> str:
        """Return the file's own name for the column `requested_name`."""
        return self.columns[self.column_indices[requested_name]]

    def format_location(self, line: int | None = None, name: str | None = None) -> str:
        """Format a line and a requested column, as in `scores.csv, line 7, column 'p'`."""
        parts = [self.source.name]
        if line is not None:
            parts.append(f"{self.location_unit} {line}")
        if name is not None:
            parts.append(f"column {quote_value(self.get_column_name(name))}")
        return ", ".join(parts)

    def build_error(
        self, reason: str, line: int | None = None, name: str | None = None
    ) -> DataFileError:
        """Build an error whose message is the location of `line` and `name`, then `reason`."""
        return DataFileError(f"{self.format_location(line, name)}: {reason}")

    def build_duplicate_column_error(
        self, name: str, first_index: int, duplicate_index: int, line: int | None = None
    ) -> DataFileError:
        """Build the error for two columns called `name` whose values differ at `line`."""
        difference = "" if line is None else f", which differ at {self.location_unit} {line}"
        return self.build_error(
            f"the name {quote_value(name)} is duplicated in columns {first_index + 1} and "
            f"{duplicate_index + 1}{difference}; rename one of them",
            self.header_line,
        )


def quote_value(value: object) -> str:
    """Quote `value` for a message, with control characters escaped and at most 60 characters."""
    text = "" if value is None else str(value)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def deduplicate_column_names(columns: Sequence[str]) -> list[str]:
    """Make `columns` unique by appending the 1-based column number to empty and repeated names."""
    unique_names: dict[str, None] = {}
    for column_number, name in enumerate(columns, 1):
        while not name or name in unique_names:
            name = f"{name or 'column'}_{column_number}"
        unique_names[name] = None
    return list(unique_names)


def prefetch_items[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Yield `items`, computing the next one on a background thread while the current is in use."""
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, items, None)
        while (item := future.result()) is not None:
            future = executor.submit(next, items, None)
            yield item
