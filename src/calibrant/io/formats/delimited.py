"""Delimited text: cells separated by commas, semicolons, tabs, vertical bars or spaces.

A data-frame reader does not report a row's line number, its cell count or its byte range. So
`split_records` finds that structure in a few NumPy passes, and Polars only extracts the cells.

A quote opens a quoted cell only at the start of the cell, after optional spaces. Elsewhere, as in
`5" nail`, it is a literal character. If the separator is a space, a run of spaces is one
separator, and leading and trailing spaces on a line are ignored.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice, pairwise
from typing import IO

import numpy as np
import polars as pl

from calibrant.exceptions import DataFileError
from calibrant.io.cells import check_duplicate_column, detect_decimal_mark, format_number_cells
from calibrant.io.formats.base import UTF8_BOM, TextFileTable, TextReader
from calibrant.io.header import (
    MAX_COLUMNS,
    MAX_HEADER_SEARCH_ROWS,
    Header,
    HeaderCandidate,
    build_numbered_header,
    find_header,
    normalize_name,
    parse_number,
)
from calibrant.io.table import (
    ArrowTable,
    Batch,
    BatchTransform,
    SourceFile,
    WriteOptions,
    deduplicate_column_names,
    prefetch_items,
    quote_value,
)
from calibrant.io.totals import check_no_subtotal_rows, check_no_totals_row
from calibrant.validation.number_parsing import parse_number_candidates

SEPARATORS = ",;\t|"
SPACE_SEPARATOR = " "
MAX_HEADER_SEARCH_BYTES = 1 << 18  # the header must start within this prefix of the file
# Polars allocates a kilobyte per column, so a wider table is read as one stacked column.
MIN_WIDE_TABLE_COLUMNS = 2000

_DIALECT_SAMPLE_BYTES = 1 << 16  # read after the header to detect row names and the decimal mark
_QUOTE, _CR, _LF = b'"\r\n'
# These ASCII control characters replace the real delimiters, so Polars needs no quote handling.
_UNIT_SEPARATOR, _RECORD_SEPARATOR = "\x1f", "\x1e"
_LINE_END_PATTERN = re.compile(rb"\r\n?|\n")
_ID_COLUMN_PATTERN = re.compile(r"\b(id|index|name|row|key)$")


class DelimitedTable(TextFileTable):
    """A delimited text file. Its separator is the one that splits some line into `names`."""

    has_untyped_cells = True

    def __init__(self, source: SourceFile, names: Sequence[str]) -> None:
        super().__init__(source)
        self.text_reader, self.has_header = TextReader(source), source.has_header is not False
        head = self._read_head()
        if self.has_header:
            header = self._find_header(head, names)
            self._header_bytes = head[: header.row.end_offset]
        else:
            header = build_numbered_header(_find_first_row(head, names, source), names, source.name)
            self._header_bytes = UTF8_BOM if head.startswith(UTF8_BOM) else b""
        header_row, self.column_indices, self._duplicate_columns = header
        self.columns = [cell.strip() for cell in header_row.cells]
        self.header_line = header_row.line_number
        body = head[len(self._header_bytes) :][:_DIALECT_SAMPLE_BYTES]
        # A single column has no separators, so a comma can only be part of a number.
        self.separator = ";" if len(self.columns) == 1 and b"," in body else header_row.separator
        self.lossless_formats = ("csv", "tsv") if self.separator == "\t" else ("csv",)
        sample = self._split_dialect_sample(body)
        if sample and self.has_header and _has_row_names(sample, self.columns):
            self.columns.insert(0, "")
            self.column_indices = {name: i + 1 for name, i in self.column_indices.items()}
            self._duplicate_columns = {
                name: [i + 1 for i in indices] for name, indices in self._duplicate_columns.items()
            }
        self.decimal = source.decimal or (self._detect_decimal_mark(sample) if sample else None)
        if source.decimal is None and self.decimal != "," and self.separator != ",":
            # Locales that use semicolons separate thousands with a point, but a value such as
            # 0.250 shows that the numbers are padded to three decimals.
            self.has_ambiguous_decimal_point = self.decimal is None or (
                self.separator == ";" and not re.search(rb"\b0\.\d\d0\b", body)
            )

    @property
    def layout(self) -> tuple[object, ...]:
        return *super().layout, self.separator, self.text_reader.encoding

    def iter_batches(self) -> Iterator[Batch]:
        return (batch for batch, _, _ in prefetch_items(self._read_batches()))

    def iter_full_batches(self) -> Iterator[tuple[Batch, ArrowTable]]:
        import pyarrow as pa

        schema = pa.schema(
            (name, pa.large_string()) for name in deduplicate_column_names(self.columns)
        )
        column_indices = range(len(schema))

        def split_columns(cells: pa.Array, row_count: int) -> pa.Table:
            return pa.table(
                [cells.slice(i * row_count, row_count) for i in column_indices], schema=schema
            )

        self._check_encoding(self._header_bytes, 1)
        line = _count_lines(self._header_bytes) + 1
        # Wide rows take much longer to write than to read, so prefetching would only use memory.
        is_wide = len(schema) >= MIN_WIDE_TABLE_COLUMNS
        for batch, block, is_nonblank in (
            self._read_batches() if is_wide else prefetch_items(self._read_batches())
        ):
            self._check_encoding(block.record_bytes, line)
            line += block.line_offsets[-1]
            yield (
                batch,
                split_columns(
                    block.read_stacked_columns(column_indices, is_nonblank).to_arrow(),
                    batch.row_count,
                ),
            )

    def iter_blocks_with_columns(
        self, names: Sequence[str], transform: BatchTransform, include_header: bool
    ) -> Iterator[bytes]:
        """Yield the file's blocks, with the columns `names` appended in the file's own dialect."""
        if include_header:
            is_quoted = self._header_bytes.rstrip().endswith(b'"')
            header_cells = (self.separator + self._quote_name(name, is_quoted) for name in names)
            header_suffix = "".join(header_cells) if self.has_header else ""
            yield self.text_reader.encode(self._header_bytes + header_suffix.encode())
        score_name, style = next(iter(self.column_indices)), None
        for batch, block, is_nonblank in prefetch_items(self._read_batches()):
            if style is None and batch.cells[score_name].is_not_null().any():
                style = self._detect_number_style(batch.cells[score_name], block, is_nonblank)
            insertions = self._format_new_cells(transform(batch), *(style or (False, False)))
            if not is_nonblank.all():
                # A record of only separators is padded, so that the table stays rectangular.
                is_padded = (block.cell_counts == len(self.columns)) & (block.cell_counts > 1)
                insertions = (
                    pl.Series(["", self.separator * len(names)])
                    .gather(is_padded.astype(np.uint32))
                    .scatter(np.flatnonzero(is_nonblank), insertions)
                )
            yield self.text_reader.encode(
                insert_at_offsets(block.record_bytes, block.stops, insertions)
            )

    def _detect_number_style(
        self, scores: pl.Series, block: RecordBlock, is_nonblank: np.ndarray
    ) -> tuple[bool, bool]:
        """Return whether `scores` have a percent sign, and whether the first one is quoted."""
        row = np.flatnonzero(is_nonblank)[scores.is_not_null().arg_true()[0]]
        cell_count = self.column_indices[scores.name] + 1
        stop = parse_record(block.data, block.starts[row], self.separator, cell_count)[1]
        return bool(scores.str.contains("%").any()), block.data[stop - 1 : stop] == b'"'

    def _format_new_cells(
        self, new_columns: pl.DataFrame, is_percent: bool, is_quoted: bool
    ) -> pl.Series:
        """Return the text to append to each record, including the leading separator."""
        cells = format_number_cells(pl.all(), self.decimal, is_percent)
        if is_quoted or self.decimal == self.separator:
            cells = pl.lit('"') + cells + '"'
        missing_marker = "NA" if self.separator == SPACE_SEPARATOR else ""
        return new_columns.select(
            pl.concat_str(pl.lit(""), cells.fill_null(missing_marker), separator=self.separator)
        ).to_series()

    def _quote_name(self, name: str, force_quotes: bool) -> str:
        needs_quotes = force_quotes or any(char in name for char in self.separator + '"\r\n')
        return '"' + name.replace('"', '""') + '"' if needs_quotes else name

    def _find_header(self, head: bytes, names: Sequence[str]) -> Header:
        """Apply `find_header`. If it fails, the error also names any risk in decoding the file."""
        source = self.source
        try:
            candidates = _iter_header_candidates(head, source.name)
            return find_header(candidates, names, source.name, bool(source.has_header))
        except DataFileError as error:
            raise DataFileError(self._append_encoding_advice(str(error))) from None

    def _read_head(self) -> bytes:
        """Read through the end of every line that starts within `MAX_HEADER_SEARCH_BYTES`."""
        head = b""
        for block, _ in self.text_reader.iter_blocks():
            head += block
            if _LINE_END_PATTERN.search(head, MAX_HEADER_SEARCH_BYTES):
                break
            line_start = max(head.rfind(b"\n"), head.rfind(b"\r")) + 1
            self.text_reader.check_line_length(
                len(head) - line_start, _count_lines(head[:line_start]) + 1
            )
        return head

    def _check_encoding(self, data: bytes, first_line: int) -> None:
        self.text_reader.check_encoding(
            data, lambda offset: self.format_location(first_line + _count_lines(data[:offset]))
        )

    def _split_dialect_sample(self, body: bytes) -> RecordBlock | None:
        """Return the complete records in `body`, which may end within a record, or None."""
        terminator = b"\n\n" if len(body) < _DIALECT_SAMPLE_BYTES or _count_lines(body) < 2 else b""
        try:
            block = split_records(body + terminator, self.separator, is_final=False)
        except UnclosedQuoteError:
            return None  # `_iter_record_blocks` reports it with its line number
        return block if len(block.stops) else None

    def _detect_decimal_mark(self, block: RecordBlock) -> str | None:
        """Detect the decimal mark in the requested columns or, failing that, in all columns."""
        mark = detect_decimal_mark([block.read_stacked_columns(list(self.column_indices.values()))])
        if mark is None and self.separator != ",":
            return detect_decimal_mark([block.read_stacked_columns(range(len(self.columns)))])
        return mark

    def _iter_record_blocks(self) -> Iterator[tuple[RecordBlock, int, float]]:
        """Yield `(block, first_line, progress)`, starting at the header's line terminator."""
        skip_count, remainder = len(self._header_bytes), b""
        line = _count_lines(self._header_bytes) + 1
        for chunk, progress in self.text_reader.iter_blocks():
            data, skip_count = remainder + chunk[skip_count:], max(skip_count - len(chunk), 0)
            try:
                block = split_records(data, self.separator, is_final=progress == 1)
            except UnclosedQuoteError as error:
                excerpt = data[error.offset : error.offset + 80].splitlines()[0]
                raise self.build_error(
                    f"the opening quote of {quote_value(excerpt.decode(errors='replace'))} is not "
                    "closed",
                    line + _count_lines(data[: error.offset]),
                ) from None
            lengths = np.diff(block.starts, append=len(data))
            self.text_reader.check_line_length(
                lengths.max(), line + block.line_offsets[lengths.argmax()]
            )
            if len(block.stops):
                yield block, line, progress
            line, remainder = line + block.line_offsets[-1], data[block.starts[-1] :]

    def _read_batches(self) -> Iterator[tuple[Batch, RecordBlock, np.ndarray]]:
        """Yield each validated batch, its block, and the mask of the block's nonblank records."""
        last_nonempty_item, nonempty_count = None, 0
        for block, line, progress in self._iter_record_blocks():
            is_nonblank = ~block.mark_blank_records()
            line_numbers = line + block.line_offsets[:-1]
            self._check_cell_counts(block, is_nonblank, line_numbers)
            self._check_no_merged_rows(block, line_numbers)
            indices = list(self.column_indices.values())
            cells = self._read_cells(block, is_nonblank, indices)[[str(i) for i in indices]]
            cells.columns = list(self.column_indices)
            batch = Batch(self, cells, line_numbers[is_nonblank], progress)
            for name, duplicate_indices in self._duplicate_columns.items():
                for i in duplicate_indices:
                    check_duplicate_column(
                        batch, name, i, self._read_cells(block, is_nonblank, [i]).to_series()
                    )
            if is_nonblank.any():
                last_nonempty_item, nonempty_count = (batch, block, is_nonblank), nonempty_count + 1
            if last_nonempty_item and progress == 1 and self.source.check_totals:
                self._check_no_totals(*last_nonempty_item, is_only_batch=nonempty_count == 1)
            yield batch, block, is_nonblank

    def _read_cells(
        self, block: RecordBlock, is_nonblank: np.ndarray, column_indices: Sequence[int]
    ) -> pl.DataFrame:
        cells = block.read_columns(column_indices, len(self.columns))
        return cells if is_nonblank.all() else cells.filter(is_nonblank)

    def _check_cell_counts(
        self, block: RecordBlock, is_nonblank: np.ndarray, line_numbers: np.ndarray
    ) -> None:
        """Raise for the first nonblank record whose cell count differs from the header's."""
        column_count = len(self.columns)
        for row in np.flatnonzero(is_nonblank & (block.cell_counts != column_count))[:1].tolist():
            cells, cell_count = block.parse_cells(row), int(block.cell_counts[row])
            detail = (
                f"{quote_value(cells[column_count])} follows the last column, "
                f"{quote_value(self.columns[-1])}"
                if len(cells) > column_count
                else f"it ends with {quote_value(cells[-1])} in column "
                f"{quote_value(self.columns[cell_count - 1])}"
            )
            raise self.build_error(
                f"the row has {cell_count} cell{'s' if cell_count > 1 else ''}, but the header has "
                f"{column_count}; {detail}",
                line_numbers[row],
            )

    def _check_no_merged_rows(self, block: RecordBlock, line_numbers: np.ndarray) -> None:
        """Raise for a multiline record that may be rows between two literal quotes.

        Each of its lines has every column, and at least two have numbers or missing values in the
        requested columns where the record does.
        """
        separator = self.separator.encode()
        for row in block.find_multiline_records(min_quoted_separators=len(self.columns) - 1):
            lines = block.data[block.starts[row] : block.stops[row]].splitlines()
            rows = [line.split(separator.strip(b" ") or None) for line in lines if line.strip()]
            if any(len(cells) != len(self.columns) for cells in rows):
                continue
            record = block.parse_cells(row)
            numeric_indices = [
                i
                for i in self.column_indices.values()
                if i < len(record) and parse_number_candidates(record[i])
            ]
            valid_row_count = sum(
                all(
                    parse_number_candidates(cells[i].decode(errors="replace"))
                    for i in numeric_indices
                )
                for cells in rows
            )
            if valid_row_count > 1:
                raise self.build_error(
                    f"a quoted cell spans {len(lines):,} lines that look like rows; if the "
                    "quotes are literal, double them and quote those cells, or remove them. If it "
                    "is one row, quote all its cells",
                    line_numbers[row],
                )

    def _check_no_totals(
        self, batch: Batch, block: RecordBlock, is_nonblank: np.ndarray, is_only_batch: bool
    ) -> None:
        read_cells = partial(self._read_cells, block, is_nonblank)
        last_row = block.parse_cells(int(np.flatnonzero(is_nonblank)[-1]))
        check_no_totals_row(batch, last_row, lambda i: read_cells([i]).to_series())
        if is_only_batch:
            check_no_subtotal_rows(batch, lambda: read_cells(range(len(self.columns))))


def write_delimited(
    frames: Iterable[pl.DataFrame], file: IO[bytes], options: WriteOptions, separator: str
) -> None:
    """Write `frames` to `file` as delimited UTF-8 text."""
    file.writelines(
        frame.write_csv(
            separator=separator, include_header=options.include_header and i == 0
        ).encode()
        for i, frame in enumerate(frames)
    )


# Record splitting


class UnclosedQuoteError(Exception):
    """The quoted cell at `offset` spans lines, and is not closed at the end of a cell."""

    def __init__(self, offset: int) -> None:
        self.offset = offset


@dataclass(frozen=True)
class RecordBlock:
    """The complete records at the start of `data`.

    Record i is `data[starts[i]:stops[i]]`, has `cell_counts[i]` cells, and begins `line_offsets[i]`
    lines into `data`. `starts` and `line_offsets` have one more entry, for the remainder of `data`.
    """

    data: bytes
    separator: str
    starts: np.ndarray
    stops: np.ndarray
    cell_counts: np.ndarray
    line_offsets: np.ndarray
    separator_offsets: np.ndarray

    @property
    def record_bytes(self) -> bytes:
        """`data` without the trailing incomplete record."""
        return self.data[: self.starts[-1]]

    def mark_blank_records(self) -> np.ndarray:
        """Return a mask of the records that contain only separators, quotes and whitespace."""
        is_blank_byte = np.zeros(256, bool)
        is_blank_byte[list(b' \t\r\n"\x1a' + self.separator.encode())] = True
        data = np.frombuffer(self.data, np.uint8)[: self.starts[-1]]
        is_blank = is_blank_byte[data[self.starts[:-1]]]
        if is_blank.any():
            byte_mask = np.frombuffer(data.tobytes().translate(is_blank_byte.tobytes()), bool)
            is_blank = np.logical_and.reduceat(byte_mask, self.starts[:-1])
        return is_blank

    def find_multiline_records(self, min_quoted_separators: int) -> list[int]:
        """List the records that span lines and have `min_quoted_separators` inside quotes."""
        is_multiline = np.diff(self.line_offsets) > 1
        if self.data[self.starts[-1] - 1] not in (_CR, _LF):  # the last line has no terminator
            is_multiline[-1] = self.line_offsets[-1] > self.line_offsets[-2]
        if not is_multiline.any():
            return []
        offsets = np.flatnonzero(np.frombuffer(self.data, np.uint8) == ord(self.separator))
        quoted_counts = np.diff(offsets.searchsorted(self.starts)) - (self.cell_counts - 1)
        return np.flatnonzero(is_multiline & (quoted_counts >= min_quoted_separators)).tolist()

    def parse_cells(self, row: int) -> list[str]:
        """Return the cells of the record at index `row`."""
        return parse_record(self.data, self.starts[row], self.separator, MAX_COLUMNS)[0]

    def read_columns(self, column_indices: Sequence[int], column_count: int) -> pl.DataFrame:
        """Read the columns at `column_indices` as strings, named by index, one row per record."""
        if column_count < MIN_WIDE_TABLE_COLUMNS:
            return self._read_frame(_UNIT_SEPARATOR, column_indices, column_count)
        cells, row_count = self.read_stacked_columns(column_indices), len(self.stops)
        return pl.DataFrame(
            {
                str(column_index): cells.slice(i * row_count, row_count)
                for i, column_index in enumerate(column_indices)
            }
        )

    def read_stacked_columns(
        self, column_indices: Sequence[int], rows: np.ndarray | slice = slice(None)
    ) -> pl.Series:
        """Read the columns at `column_indices`, concatenated. A short record gives nulls."""
        cells = self._read_frame(_RECORD_SEPARATOR, [0], 1).to_series()
        first_cell_indices = (self.cell_counts.cumsum() - self.cell_counts)[rows]
        offsets = np.array(column_indices, np.uint32)[:, None]
        cell_indices = pl.Series((offsets + first_cell_indices.astype(np.uint32)).ravel())
        return cells.gather(
            cell_indices.scatter(np.flatnonzero(offsets >= self.cell_counts[rows]), None)
        )

    def _read_frame(
        self, cell_separator: str, column_indices: Sequence[int], column_count: int
    ) -> pl.DataFrame:
        """Replace the separators with `cell_separator`, and parse the result with Polars."""
        data = self.record_bytes
        for control_character in (_UNIT_SEPARATOR, _RECORD_SEPARATOR):
            data = data.replace(control_character.encode(), b" ")
        # A dummy first row stops Polars from detecting a compression signature or byte-order mark.
        dummy_row = ("x" + _UNIT_SEPARATOR * (column_count - 1) + _RECORD_SEPARATOR).encode()
        # The extra byte terminates a last record that has no line terminator.
        buffer = np.frombuffer(
            bytearray().join([dummy_row, data[: self.stops[-1]], b"\n"]), np.uint8
        )
        records_view = buffer[len(dummy_row) :]
        records_view[self.separator_offsets] = ord(cell_separator)
        records_view[self.stops] = ord(_RECORD_SEPARATOR)
        crlf_offsets = self.stops[:-1][self.starts[1:-1] - self.stops[:-1] == 2]
        if len(crlf_offsets):
            buffer = np.delete(buffer, len(dummy_row) + crlf_offsets + 1)
        frame = pl.read_csv(
            buffer.tobytes(),
            has_header=False,
            separator=_UNIT_SEPARATOR,
            eol_char=_RECORD_SEPARATOR,
            quote_char=None,
            schema={str(i): pl.String for i in range(column_count)},
            columns=sorted(column_indices),
            truncate_ragged_lines=True,
            encoding="utf8-lossy",
        )[1:]
        if self.separator == SPACE_SEPARATOR:
            frame = frame.select(pl.all().str.strip_chars(SPACE_SEPARATOR))
        if b'"' in data:
            has_quotes = frame.select(pl.all().str.contains('"', literal=True).any()).row(
                0, named=True
            )
            frame = frame.with_columns(
                _strip_quotes(name) for name in has_quotes if has_quotes[name]
            )
        return frame


def _strip_quotes(name: str) -> pl.Expr:
    """Return an expression that unquotes and unescapes the quoted cells of the column `name`."""
    cells = pl.col(name).str.strip_chars(" ")
    content = cells.str.strip_prefix('"').str.strip_suffix('"')
    is_quoted = cells.str.starts_with('"') & cells.str.ends_with('"')
    return pl.when(is_quoted).then(content.str.replace_all('""', '"', literal=True)).otherwise(name)


def split_records(data: bytes, separator: str, is_final: bool) -> RecordBlock:
    """Split `data` into records. An unterminated last record is included only if `is_final`.

    >>> block = split_records(b'a,"x\\ny"\\r\\nb\\nc', ",", is_final=False)
    >>> block.cell_counts.tolist(), block.line_offsets.tolist()
    ([2, 1], [0, 2, 3])
    """
    array = np.frombuffer(data, np.uint8)
    line_ends = _find_line_ends(array, b"\r" in data)
    if not is_final and data.endswith(b"\r"):  # its LF may be in the next block
        line_ends = line_ends[:-1]
    separator_offsets = np.flatnonzero(array == ord(separator))
    if separator == SPACE_SEPARATOR:
        separator_offsets = _select_separating_spaces(array, separator_offsets)
    last_line_indices = np.arange(len(line_ends))
    if b'"' in data:
        quote_offsets = _find_quotes(data, separator, is_final)
        last_line_indices = np.flatnonzero(np.searchsorted(quote_offsets, line_ends) & 1 == 0)
        separator_offsets = separator_offsets[
            np.searchsorted(quote_offsets, separator_offsets) & 1 == 0
        ]
    ends = line_ends[last_line_indices]
    stops = ends - ((array[ends] == _LF) & (array[np.maximum(ends - 1, 0)] == _CR))
    starts, line_offsets = np.append(0, ends + 1), np.append(0, last_line_indices + 1)
    if is_final and starts[-1] < len(data):
        starts, stops = np.append(starts, len(data)), np.append(stops, len(data))
        line_offsets = np.append(line_offsets, len(line_ends))
    cumulative_counts = np.searchsorted(separator_offsets, starts)
    return RecordBlock(
        data,
        separator,
        starts,
        stops,
        cell_counts=np.diff(cumulative_counts) + 1,
        line_offsets=line_offsets,
        separator_offsets=separator_offsets[: cumulative_counts[-1]],
    )


def _select_separating_spaces(array: np.ndarray, space_offsets: np.ndarray) -> np.ndarray:
    """Return the last offset of each run of spaces that has a cell on both sides."""
    run_starts = space_offsets[np.diff(space_offsets, prepend=-2) > 1]
    run_ends = space_offsets[np.diff(space_offsets, append=len(array) + 1) > 1]
    is_boundary = np.concatenate([[True], (array == _CR) | (array == _LF), [True]])
    return run_ends[~is_boundary[run_starts] & ~is_boundary[run_ends + 2]]


def _find_line_ends(array: np.ndarray, has_carriage_returns: bool) -> np.ndarray:
    """Return the offset of the last byte of each LF, CRLF or CR line terminator."""
    is_line_end = array == _LF
    if has_carriage_returns:
        is_line_end |= (array == _CR) & ~np.append(is_line_end[1:], False)
    return np.flatnonzero(is_line_end)


def _count_lines(data: bytes) -> int:
    """Count the line terminators in `data`."""
    return data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n")


def _find_quotes(data: bytes, separator: str, is_final: bool) -> np.ndarray:
    """Return the offsets of the opening and closing quotes, which alternate."""
    padded_data = np.frombuffer(b"\n" + data + b"\n", np.uint8)
    offsets = np.flatnonzero(padded_data == _QUOTE) - 1
    outer_neighbors = np.append(padded_data[offsets[::2]], padded_data[offsets[1::2] + 2])
    if not np.isin(outer_neighbors, list(b'\r\n"' + separator.encode())).all():
        offsets = np.array(_find_irregular_quotes(data, separator), int)
    if is_final and len(offsets) % 2:
        raise UnclosedQuoteError(int(offsets[-1]))
    return offsets


def _find_irregular_quotes(data: bytes, separator: str) -> list[int]:
    """Find the quotes with a regular expression, if some are not adjacent to a delimiter."""
    delimiters = rb"\r\n" + re.escape(separator.encode())
    padding = b"" if separator == SPACE_SEPARATOR else b" *+"
    template = rb'(?<![^%s])%s("(?:[^"]++|"")*+)(?:(")%s([^%s])?)?'
    offsets = []
    for match in re.finditer(template % (delimiters, padding, padding, delimiters), data):
        if match[3] and re.search(rb"[\r\n]", match[1]):
            raise UnclosedQuoteError(match.start(1))
        offsets += [match.start(1), match.start(2)] if match[2] else [match.start(1)]
    return offsets


@cache
def _compile_cell_pattern(separator: str) -> re.Pattern[bytes]:
    cell_character = rb"[^\r\n%s]" % re.escape(separator.encode())
    quoted_cell = rb'"((?:[^"]++|"")*+)"(?! *+%s)' % cell_character
    quoted_prefix = rb'"((?:[^"\r\n]++|"")*+)"'
    cell = rb"(?: *+(?:%s|%s))?(%s*+)" % (quoted_cell, quoted_prefix, cell_character)
    return re.compile(rb" *+(?=[^\r\n])" + cell if separator == SPACE_SEPARATOR else cell)


def parse_record(data: bytes, start: int, separator: str, max_cells: int) -> tuple[list[str], int]:
    """Return up to `max_cells` cells of the record at offset `start`, and their end offset."""
    cells: list[str] = []
    while len(cells) < max_cells and (match := _compile_cell_pattern(separator).match(data, start)):
        quoted_content = (match[1] or match[2] or b"").replace(b'""', b'"')
        cells.append((quoted_content + match[3]).decode(errors="replace"))
        start = match.end() + 1
        if data[match.end() : start] != separator.encode():
            break
    return (cells, start - 1) if cells else ([""], start)


def insert_at_offsets(data: bytes, offsets: np.ndarray, insertions: pl.Series) -> bytes:
    """Return `data` with each of `insertions` inserted at the corresponding byte offset.

    >>> insert_at_offsets(b"a\\nb\\n", np.array([1, 3]), pl.Series([",1", ",2"]))
    b'a,1\\nb,2\\n'
    """
    run_lengths = np.empty(2 * len(offsets) + 1, np.int64)
    run_lengths[::2] = np.diff(offsets, prepend=0, append=len(data))
    run_lengths[1::2] = insertions.str.len_bytes().to_numpy()
    mask = np.repeat(np.arange(len(run_lengths)) & 1 == 1, run_lengths)
    result = np.empty(len(mask), np.uint8)
    result[mask] = np.frombuffer(insertions.str.join().cast(pl.Binary).item(), np.uint8)
    result[np.logical_not(mask, out=mask)] = np.frombuffer(data, np.uint8)
    return result.tobytes()


# Detection of the separator, the header and row names


def _iter_header_candidates(head: bytes, file_name: str) -> Iterator[HeaderCandidate]:
    """Yield each line of `head`, split by each separator.

    Spaces are tried last, because they also separate the words of a title.
    """
    for candidates in _iter_line_candidates(head, SEPARATORS, file_name):
        yield from sorted(candidates, key=lambda row: -len(row.cells))
    space_separated_rows = (
        row for (row,) in _iter_line_candidates(head, SPACE_SEPARATOR, file_name) if any(row.cells)
    )
    for row, next_row in pairwise(space_separated_rows):
        if row.cells[0] == "#" and len(row.cells) > len(next_row.cells):  # numpy.savetxt
            del row.cells[0]
        has_matching_width = len(next_row.cells) - len(row.cells) in (0, 1)
        if has_matching_width and any(parse_number(cell) is not None for cell in next_row.cells):
            yield row


def _find_first_row(head: bytes, names: Sequence[str], source: SourceFile) -> HeaderCandidate:
    """Return the first row of a headerless file, split to maximize its count of numeric cells."""
    tokens = head[:MAX_HEADER_SEARCH_BYTES].removeprefix(UTF8_BOM).split()[:MAX_HEADER_SEARCH_ROWS]
    separators = ";\t|," + SPACE_SEPARATOR
    if (
        list(names) == ["1"]
        and tokens
        and all(re.fullmatch(rb"-?\d+,\d+", token) for token in tokens)
    ):
        if source.decimal is None:
            raise DataFileError(
                f"{source.name} is ambiguous: it may be one column with decimal commas, or two "
                "columns; pass --decimal , or --decimal ."
            )
        separators = ";" if source.decimal == "," else ","
    for candidates in _iter_line_candidates(head, separators, source.name):
        if all(any(map(str.strip, row.cells)) for row in candidates):
            return max(candidates, key=_score_first_row)
    raise DataFileError(f"{source.name} is empty")


def _score_first_row(row: HeaderCandidate) -> tuple[int, bool, bool]:
    numeric_count = sum(parse_number(cell) is not None for cell in row.cells)
    return numeric_count, len(row.cells) > 1, len(row.cells) == 1 and row.separator == ","


def _iter_line_candidates(
    head: bytes, separators: str, file_name: str
) -> Iterator[list[HeaderCandidate]]:
    """For each line that may be the header, yield one candidate per character of `separators`."""
    line_starts = chain(
        [len(UTF8_BOM) if head.startswith(UTF8_BOM) else 0],
        (match.end() for match in _LINE_END_PATTERN.finditer(head, 0, MAX_HEADER_SEARCH_BYTES)),
    )
    for line, start in enumerate(islice(line_starts, MAX_HEADER_SEARCH_ROWS), 1):
        candidates = []
        for separator in separators:
            cells, end_offset = parse_record(head, start, separator, MAX_COLUMNS + 1)
            if len(cells) > MAX_COLUMNS:
                raise DataFileError(
                    f"{file_name}, line {line}: row exceeds the limit of {MAX_COLUMNS:,} columns"
                )
            candidates.append(HeaderCandidate(cells, line, separator, end_offset))
        yield candidates


def _has_row_names(block: RecordBlock, header: Sequence[str]) -> bool:
    """Return whether each record starts with a unique name that has no header cell, as in R.

    The other causes of one extra cell per record must be excluded: a trailing separator, a decimal
    comma, and an unnamed last column.
    """
    is_nonblank, cell_count = ~block.mark_blank_records(), len(header) + 1
    if not is_nonblank.any() or (block.cell_counts[is_nonblank] != cell_count).any():
        return False
    cells = block.read_columns(range(cell_count), cell_count).filter(is_nonblank).fill_null("")
    first_column, second_column, last_column = (cells.to_series(i) for i in (0, 1, len(header)))
    if (
        first_column.is_duplicated().any()
        or first_column.str.contains(r"^[-\d]*[.,]\d+$|^$").any()
        or (last_column.str.strip_chars() == "").all()
    ):
        return False
    # If the header starts with a name such as "id" and the second column cannot be ids, the first
    # column is that one. R quotes its row names by default.
    is_quoted = block.data[block.starts[is_nonblank.argmax()] :].startswith(b'"')
    if (
        not is_quoted
        and _ID_COLUMN_PATTERN.search(normalize_name(header[0]))
        and (second_column.is_duplicated().any() or second_column.str.contains(r"\d[.,]\d").any())
    ):
        return False
    return block.separator != "," or pl.concat(cells.get_columns()).str.contains(r"\d\.\d").any()
