"""The data file formats. `FORMATS` maps each to its reader and its writer.

To add a file format:

1. Add a module to this package with a subclass of `calibrant.io.table.Table`, whose constructor
   takes `(source, names)`. `base` has subclasses for text files and for nested columns. `npz` is
   a short example.
2. Add an entry to `FORMATS` with the `reader` and the `signatures` that identify the format. A
   format without a fixed signature needs a rule in `detect_file_format`.
3. To convert other formats to it, give the entry `suffixes` and a writer. To copy a file without
   conversion, set `Table.lossless_formats` and implement `Table.write_with_columns`.

Import a module that needs a heavy library on first use, as for Parquet and xlsx below.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO

import polars as pl

from calibrant.io.formats.base import TextReader
from calibrant.io.formats.delimited import DelimitedTable, write_delimited
from calibrant.io.formats.json_lines import JsonArrayTable, JsonLinesTable, write_json_lines
from calibrant.io.formats.npz import NpzTable
from calibrant.io.table import ArrowTable, SourceFile, Table, WriteOptions
from calibrant.validation.features import EPOCH_DAY_BOUNDS

_ZIP_SIGNATURE = b"PK\x03\x04"


@dataclass(frozen=True)
class FileFormat:
    """How to detect, read and write one file format, and which values it can store."""

    display_name: str
    reader: Callable[[SourceFile, Sequence[str]], Table] | None = None
    """Opens a file for the requested column names. None if the format has no named columns."""
    signatures: tuple[bytes, ...] = ()
    """The byte prefixes that identify an input file."""
    suffixes: tuple[str, ...] = ()
    """The output suffixes that select this format's writer, the recommended one first."""
    frame_writer: Callable[[Iterator[pl.DataFrame], IO[bytes], WriteOptions], None] | None = None
    """Takes `(frames, file, options)`. The frames are checked against the limits below."""
    arrow_writer: Callable[[Iterator[ArrowTable], IO[bytes]], None] | None = None
    """Replaces `frame_writer` in a format that can store every Arrow type."""
    is_compressed: bool = False
    """If True, a `.gz` suffix on the output is an error."""
    supports_non_text_dtypes: bool = True
    """Whether lists, structs and durations can be written."""
    supports_infinity: bool = True
    epoch_day_bounds: tuple[int, int] = (-90_000_000, 90_000_000)
    """The writable dates, in days from 1970. The default is just within what Polars formats."""


def _open_parquet(source: SourceFile, names: Sequence[str]) -> Table:
    from calibrant.io.formats.parquet import ParquetTable

    return ParquetTable(source, names)


def _write_parquet(arrow_tables: Iterator[ArrowTable], file: IO[bytes]) -> None:
    from calibrant.io.formats.parquet import write_parquet

    write_parquet(arrow_tables, file)


def _open_xlsx(source: SourceFile, names: Sequence[str]) -> Table:
    from calibrant.io.formats.xlsx import SheetTable

    return SheetTable(source, names)


def _write_xlsx(frames: Iterator[pl.DataFrame], file: IO[bytes], options: WriteOptions) -> None:
    from calibrant.io.formats.xlsx_writer import write_workbook

    write_workbook(frames, file, options)


FORMATS = {
    "csv": FileFormat(
        "CSV",
        reader=DelimitedTable,
        suffixes=(".csv", ".txt"),
        frame_writer=partial(write_delimited, separator=","),
        supports_non_text_dtypes=False,
    ),
    "tsv": FileFormat(
        "TSV",
        reader=DelimitedTable,
        suffixes=(".tsv",),
        frame_writer=partial(write_delimited, separator="\t"),
        supports_non_text_dtypes=False,
    ),
    "jsonl": FileFormat(
        "JSON Lines",
        reader=JsonLinesTable,
        suffixes=(".jsonl", ".ndjson", ".json"),
        frame_writer=write_json_lines,
        supports_infinity=False,
    ),
    "json": FileFormat("JSON", reader=JsonArrayTable),
    "parquet": FileFormat(
        "Parquet",
        reader=_open_parquet,
        signatures=(b"PAR1",),
        suffixes=(".parquet", ".pq"),
        arrow_writer=_write_parquet,
        is_compressed=True,
    ),
    "xlsx": FileFormat(
        "xlsx",
        reader=_open_xlsx,
        signatures=(_ZIP_SIGNATURE, b"\xd0\xcf\x11\xe0"),  # fastexcel also reads the older xls
        suffixes=(".xlsx",),
        frame_writer=_write_xlsx,
        is_compressed=True,
        epoch_day_bounds=EPOCH_DAY_BOUNDS,  # the range of Python's dates
    ),
    "npz": FileFormat("npz", reader=NpzTable),
    "npy": FileFormat("npy", signatures=(b"\x93NUMPY",)),  # read and written by io/arrays.py
}


def detect_file_format(source: SourceFile) -> str:
    """Return the key in `FORMATS` for `source`, from its content, since a pipe has no suffix."""
    with source.path.open("rb") as file:
        prefix = file.read(1024)
    # A zip archive starts with its first member's name, so this also works on a truncated file.
    member_name = prefix[30 : 30 + int.from_bytes(prefix[26:28], "little")]
    if prefix.startswith(_ZIP_SIGNATURE) and member_name.endswith(b".npy"):
        return "npz"
    for format_key, file_format in FORMATS.items():
        if prefix.startswith(file_format.signatures):
            return format_key
    text = next(TextReader(source).iter_blocks())[0][:4096].decode(errors="replace")
    text = "".join(text.lstrip("\ufeff").split())
    if text.startswith('[{"'):
        return "json"
    has_jsonl_suffix = source.path.suffix.lower() in (".jsonl", ".ndjson")
    return "jsonl" if has_jsonl_suffix or text.startswith('{"') else "csv"
