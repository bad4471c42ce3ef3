"""The JSON Lines format, and JSON arrays of objects, which are split and then read the same way."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from typing import IO, NamedTuple, Self

import numpy as np
import polars as pl

from calibrant.exceptions import DataFileError
from calibrant.io.formats.base import (
    MAX_BLOCK_LINES,
    SPARK_VECTOR_FIELDS,
    UTF8_BOM,
    FieldPath,
    NestedTable,
    TextFileTable,
    TextReader,
)
from calibrant.io.formats.delimited import insert_at_offsets
from calibrant.io.header import MAX_HEADER_SEARCH_ROWS
from calibrant.io.table import (
    ArrowTable,
    Batch,
    BatchTransform,
    SourceFile,
    WriteOptions,
    quote_value,
)
from calibrant.io.totals import check_no_subtotal_rows

_MAX_NESTING_DEPTH = 8
_SPARK_VECTOR_DTYPE = pl.Struct(
    {"size": pl.Int64, "indices": pl.List(pl.Int64), "values": pl.List(pl.Float64)}
)
_ELEMENT_PREFIX_PATTERN = re.compile(r"\ufeff?\s*[\[,]\s*")
_LONG_INTEGER_PATTERN = re.compile(rb"([:,\[]\s*)(-?\d{19,})(?![\d.eE])")
_STRING_OR_LONG_INTEGER_PATTERN = re.compile(
    rb'"(?:[^"\\]|\\.)*+"|' + _LONG_INTEGER_PATTERN.pattern
)


class LineBlock(NamedTuple):
    """Consecutive complete lines. `progress` is the fraction of the file read so far."""

    lines: list[bytes]
    nonblank_indices: np.ndarray
    first_line_number: int
    progress: float


class JsonLinesTable(TextFileTable, NestedTable):
    """A JSON Lines file. Its columns are the keys of its first `MAX_HEADER_SEARCH_ROWS` objects."""

    lossless_formats = ("jsonl",)

    def __init__(self, source: SourceFile, names: Sequence[str]) -> None:
        super().__init__(source)
        self.text_reader = TextReader(source)
        records = (record for block in self._iter_blocks() for record in self._parse_lines(block))
        first_records = list(islice(records, MAX_HEADER_SEARCH_ROWS))
        if len(first_records) == 1:
            self._check_not_column_oriented(first_records[0])
        self._example_values: dict[FieldPath, object] = {}
        for path, value in (pair for record in first_records for pair in _iter_fields(record, ())):
            if self._example_values.get(path) in (None, []):
                self._example_values[path] = value
        self.columns = [path[0] for path in self._example_values if len(path) == 1]
        self._resolve_selectors(self._example_values, names)
        self._schema = pl.Schema(
            self._build_dtypes([selector.path for selector in self.selectors.values()], 0)
        )

    @property
    def layout(self) -> tuple[object, ...]:
        return type(self), self.text_reader.encoding

    def iter_batches(self) -> Iterator[Batch]:
        for block in self._iter_blocks():
            batch = self._read_batch(block)
            if block.first_line_number == block.progress == 1 and self.source.check_totals:
                check_no_subtotal_rows(
                    batch, partial(self._read_frame, block, _build_string_schema(self.columns))
                )
            yield batch

    def iter_full_batches(self) -> Iterator[tuple[Batch, ArrowTable]]:
        # The schema is inferred from every line, because that of the first lines may lose values.
        try:
            empty_frames = [
                self._read_frame(_quote_long_integers(block), None).clear()
                for block in self._iter_blocks()
            ]
            schema = pl.concat(empty_frames, how="diagonal_relaxed").schema
            for block in self._iter_blocks():
                self.text_reader.check_encoding(
                    b"".join(block.lines), partial(self._format_offset, block)
                )
                block = _quote_long_integers(block)
                yield self._read_batch(block), self._read_frame(block, schema).to_arrow()
        except pl.exceptions.PolarsError as error:
            raise DataFileError(
                f"{self.source.name} has no consistent schema ({str(error).splitlines()[0]}); "
                "write the output as .jsonl"
            ) from None

    def iter_blocks_with_columns(
        self, names: Sequence[str], transform: BatchTransform, include_header: bool
    ) -> Iterator[bytes]:
        """Yield the file's blocks, with the keys `names` appended to each object."""
        keys = [json.dumps(name, ensure_ascii=False) for name in names]
        for block in self._iter_blocks():
            lines, line_indices = block.lines, block.nonblank_indices
            for column in self._read_frame(block, _build_string_schema(names)):
                for row in column.is_not_null().arg_true().head(1):
                    raise DataFileError(
                        f"{self.format_location(block.first_line_number + line_indices[row])} "
                        f"already has the key {quote_value(column.name)}; pass another --suffix"
                    )
            new_columns = transform(self._read_batch(block)).cast(pl.String).fill_null("null")
            members = (pl.lit(f", {key}: ") + pl.nth(i) for i, key in enumerate(keys))
            insertions = new_columns.select(pl.concat_str(members)).to_series()
            is_empty = pl.Series([b":" not in lines[i] for i in line_indices], dtype=pl.Boolean)
            insertions = insertions.str.slice(2).zip_with(is_empty, insertions)
            line_starts = np.cumsum([0, *map(len, lines)])[line_indices]
            offsets = np.array([self._find_insertion_offset(lines[i]) for i in line_indices], int)
            data = insert_at_offsets(b"".join(lines), line_starts + offsets, insertions)
            yield self.text_reader.encode(data if include_header else data.removeprefix(UTF8_BOM))

    def _check_not_column_oriented(self, record: dict[str, object]) -> None:
        """Raise if the file's only `record` appears to map names to columns.

        It would otherwise be read as one row with a score and a label for each of many classes.
        """
        sizes = [len(value) for value in record.values() if isinstance(value, list | dict)]
        if len(set(sizes)) < len(sizes) and not self.source.name.endswith((".jsonl", ".ndjson")):
            raise DataFileError(
                f"{self.source.name} is a single object that appears to be column-oriented; save "
                "one object per row, as to_json(orient='records') does, or a single row as .jsonl"
            )

    def _get_list_length(self, path: FieldPath) -> int | None:
        value = self._example_values[path]
        if isinstance(value, dict) and _is_spark_vector(value):
            return value.get("size") or len(value["values"])
        return len(value) if isinstance(value, list) else None

    def _build_dtypes(self, paths: list[FieldPath], depth: int) -> dict[str, pl.DataType]:
        """Build the dtypes of the fields at `depth` in `paths`, with strings at the leaves."""
        dtypes: dict[str, pl.DataType] = {}
        for prefix in dict.fromkeys(path[: depth + 1] for path in paths):
            if prefix not in paths:
                child_paths = [path for path in paths if path[: depth + 1] == prefix]
                dtypes[prefix[-1]] = pl.Struct(self._build_dtypes(child_paths, depth + 1))
            elif self._get_list_length(prefix) is None:
                dtypes[prefix[-1]] = pl.String()
            else:
                is_list = isinstance(self._example_values[prefix], list)
                dtypes[prefix[-1]] = pl.List(pl.String) if is_list else _SPARK_VECTOR_DTYPE
        return dtypes

    def _extract_object(self, line: bytes) -> bytes:
        """Return the JSON text of the object in `line`."""
        return line.removeprefix(UTF8_BOM).strip()

    def _find_insertion_offset(self, line: bytes) -> int:
        """Return the offset in `line` at which to insert new keys."""
        return line.rindex(b"}")

    def _format_offset(self, block: LineBlock, offset: int) -> str:
        line_ends = np.cumsum([len(line) for line in block.lines])
        return self.format_location(
            block.first_line_number + int(np.searchsorted(line_ends, offset, "right"))
        )

    def _iter_blocks(self) -> Iterator[LineBlock]:
        line_number, partial_line = 1, b""
        for data, progress in self.text_reader.iter_blocks():
            lines = (partial_line + data).splitlines(keepends=True)
            self.text_reader.check_line_length(len(lines[0]) if lines else 0, line_number)
            partial_line = lines.pop() if progress < 1 else b""
            if lines:
                is_nonblank = [bool(line.removeprefix(UTF8_BOM).strip()) for line in lines]
                yield LineBlock(lines, np.flatnonzero(is_nonblank), line_number, progress)
            line_number += len(lines)

    def _read_batch(self, block: LineBlock) -> Batch:
        line_numbers = block.first_line_number + block.nonblank_indices
        try:
            columns = self._read_frame(block, self._schema).to_dict()
        except pl.exceptions.PolarsError:
            raise self._build_schema_error(block) from None
        return Batch(self, self._select_cells(columns, line_numbers), line_numbers, block.progress)

    def _build_schema_error(self, block: LineBlock) -> DataFileError:
        """Bisect `block` for the first line that violates the schema, which Polars omits."""
        indices = block.nonblank_indices
        while len(indices) > 1:
            midpoint = len(indices) // 2
            try:
                self._read_frame(block._replace(nonblank_indices=indices[:midpoint]), self._schema)
                indices = indices[midpoint:]
            except pl.exceptions.PolarsError:
                indices = indices[:midpoint]
        text = self._extract_object(block.lines[indices[0]]).decode(errors="replace")
        return self.build_error(
            f"{quote_value(text)} does not match the schema of the first rows; expected lists and "
            "objects under the same keys",
            block.first_line_number + indices[0],
        )

    def _read_frame(self, block: LineBlock, schema: pl.Schema | None) -> pl.DataFrame:
        if not len(block.nonblank_indices):
            return pl.DataFrame(schema=schema)
        lines = [self._extract_object(block.lines[i]) for i in block.nonblank_indices]
        if all(line.startswith(b"{") for line in lines):
            with suppress(pl.exceptions.PolarsError):
                return pl.read_ndjson(b"\n".join(lines), schema=schema, infer_schema_length=None)
        # Parsing line by line locates an error, and accepts Python's NaN and Infinity literals.
        strict_json = "\n".join(map(json.dumps, self._parse_lines(block))).encode()
        return pl.read_ndjson(strict_json, schema=schema, infer_schema_length=None)

    def _parse_lines(self, block: LineBlock) -> Iterator[dict[str, object]]:
        for i in block.nonblank_indices:
            text = self._extract_object(block.lines[i]).decode(errors="replace").strip()
            try:
                record = json.loads(
                    text, parse_constant=lambda token: None if token == "NaN" else token
                )
            except ValueError, RecursionError:
                record = None
            if not isinstance(record, dict):
                raise self.build_error(
                    f"{quote_value(text)} is not a JSON object; expected one object per line, or "
                    "one array of objects",
                    block.first_line_number + i,
                )
            yield record


class JsonArrayTable(JsonLinesTable):
    """A JSON array of objects, read into memory.

    Each "line" of a `LineBlock` is one object with the bracket or comma that precedes it.
    """

    location_unit = "object"
    lossless_formats = ("json",)

    def write_with_columns(
        self,
        other_tables: Iterator[Self],
        names: Sequence[str],
        transform: BatchTransform,
        file: IO[bytes],
    ) -> None:
        for table in other_tables:
            raise table.build_error("JSON arrays cannot be concatenated; use -o OUT.jsonl")
        file.writelines(self.iter_blocks_with_columns(names, transform, include_header=True))

    @cached_property
    def _chunks(self) -> list[bytes]:
        """The file's text, split after each object. The last chunk has the closing bracket."""
        text = b"".join(data for data, _ in self.text_reader.iter_blocks()).decode(
            errors="surrogateescape"
        )
        decoder, chunks, start = json.JSONDecoder(), [], 0
        try:
            while prefix := _ELEMENT_PREFIX_PATTERN.match(text, start):
                end = decoder.raw_decode(text, prefix.end())[1]
                chunks.append(text[start:end])
                start = end
            if text[start:].strip() != "]":
                raise json.JSONDecodeError("Expecting the end of the array", text, start)
        except (json.JSONDecodeError, RecursionError) as error:
            message = f"{self.source.name} is not a single JSON array: {error}"
            raise DataFileError(self._append_encoding_advice(message)) from None
        return [chunk.encode(errors="surrogateescape") for chunk in [*chunks, text[start:]]]

    def _iter_blocks(self) -> Iterator[LineBlock]:
        object_count = len(self._chunks) - 1
        for start in range(0, object_count, MAX_BLOCK_LINES):
            stop = min(start + MAX_BLOCK_LINES, object_count)
            chunks = self._chunks[start : stop if stop < object_count else None]
            yield LineBlock(chunks, np.arange(stop - start), start + 1, stop / object_count)

    def _extract_object(self, line: bytes) -> bytes:
        # Line breaks can be deleted, because JSON allows them only between tokens.
        return line.removeprefix(UTF8_BOM).lstrip()[1:].translate(None, b"\r\n").strip()

    def _find_insertion_offset(self, line: bytes) -> int:
        return len(line[:-1].rstrip())


def write_json_lines(
    frames: Iterable[pl.DataFrame], file: IO[bytes], options: WriteOptions
) -> None:
    """Write `frames` to `file` as JSON Lines, to which none of `options` applies."""
    file.writelines(frame.write_ndjson().encode() for frame in frames)


def _quote_long_integers(block: LineBlock) -> LineBlock:
    """Convert the integers in `block` that exceed 64 bits to strings, which every format stores."""

    def quote_match(match: re.Match[bytes]) -> bytes:
        is_overflow = match[2] and not -(2**63) <= int(match[2]) < 2**63
        return b'%s"%s"' % match.groups() if is_overflow else match[0]

    if not _LONG_INTEGER_PATTERN.search(b"".join(block.lines)):
        return block
    lines = [_STRING_OR_LONG_INTEGER_PATTERN.sub(quote_match, line) for line in block.lines]
    return block._replace(lines=lines)


def _iter_fields(
    record: dict[str, object], parent_path: FieldPath
) -> Iterator[tuple[FieldPath, object]]:
    """Yield the path and the value of each field of `record`, recursing into objects."""
    for key, value in record.items():
        yield (*parent_path, key), value
        if (
            isinstance(value, dict)
            and len(parent_path) < _MAX_NESTING_DEPTH
            and not _is_spark_vector(value)
        ):
            yield from _iter_fields(value, (*parent_path, key))


def _is_spark_vector(value: dict[str, object]) -> bool:
    return (
        isinstance(value.get("values"), list)
        and isinstance(value.get("size") or 0, int)
        and "type" in value
        and value.keys() <= SPARK_VECTOR_FIELDS
    )


def _build_string_schema(keys: Iterable[str]) -> pl.Schema:
    """Build a schema of strings, since a dtype inferred from some lines may round other lines."""
    return pl.Schema(dict.fromkeys(keys, pl.String))
