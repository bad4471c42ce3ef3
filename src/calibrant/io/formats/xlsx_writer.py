"""Writing xlsx: creating a workbook, and appending columns to a copy of an existing one.

A workbook is a zip archive of XML parts. Libraries that load and save one discard its charts or
its formulas' cached values, so columns are appended by editing the XML. Rows and columns are
indexed from 0 unless stated otherwise.
"""

import io
import math
import posixpath
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import cache, partial
from pathlib import Path
from typing import IO, NamedTuple
from xml.etree import ElementTree
from xml.sax.saxutils import escape, quoteattr

import numpy as np
import polars as pl
import xlsxwriter
from xlsxwriter.exceptions import FileCreateError
from xlsxwriter.utility import xl_cell_to_rowcol, xl_col_to_name, xl_rowcol_to_cell
from xlsxwriter.worksheet import Worksheet

from calibrant.exceptions import DataFileError, ExportWarning, emit_warning
from calibrant.io.table import WriteOptions, quote_value
from calibrant.validation.number_parsing import PLAIN_NUMBER_PATTERN

# Excel's limits.
MAX_SHEET_ROWS, MAX_SHEET_COLUMNS, MAX_CELL_CHARACTERS = 1_048_576, 16_384, 32_767

WORKBOOK_PATH = "xl/workbook.xml"
_SUFFIX_BY_CONTENT_TYPE = {
    b"ms-excel.sheet.macroEnabled": ".xlsm",
    b"ms-excel.template.macroEnabled": ".xltm",
    b"spreadsheetml.template": ".xltx",
}

_MAX_EXACT_INTEGER = 10**15 - 1  # Excel displays and edits 15 significant digits
_NUMBER_PATTERN = re.compile(PLAIN_NUMBER_PATTERN)

# Both templates have four groups: the text before the range, the range's first cell, its last
# column and its last row. The first is formatted with tag names, the second with a sheet index.
_RANGE_GROUPS = rb"(\$?[A-Z]+\$?\d+:\$?)([A-Z]+)(\$?\d+)"
_RANGE_ATTRIBUTE_TEMPLATE = rb"""(<(?:\w+:)?(?:%s)\s(?:[^>]*?\s)?ref=["'])""" + _RANGE_GROUPS
_FILTER_NAME_TEMPLATE = (
    rb"""(<(?:\w+:)?definedName(?=[^>]*_xlnm\._FilterDatabase)"""
    rb"""[^>]*localSheetId=["']%d["'][^>]*>[^<]*!)"""
) + _RANGE_GROUPS
_TABLE_COLUMNS_PATTERN = re.compile(
    rb"<((?:\w+:)?)tableColumns\b[^>]*>(.*)</\1tableColumns>", re.DOTALL
)
_TABLE_COLUMN_ID_PATTERN = re.compile(rb"""tableColumn\s(?:[^>]*?\s)?id=["'](\d+)""")

# The groups are an element's namespace prefix, its attributes and its content.
_ROW_PATTERN = re.compile(rb"<((?:\w+:)?)row\b([^>]*?)(?:/>|>(.*?)</\1row>)", re.DOTALL)
_CELL_PATTERN = re.compile(rb"<((?:\w+:)?)c\b([^>]*?)(?:/>|>(.*?)</\1c>)", re.DOTALL)
_REFERENCE_ATTRIBUTE_PATTERN = re.compile(rb"""\sr=["']([A-Z]*)(\d+)""")
_SPANS_ATTRIBUTE_PATTERN = re.compile(rb"""\sspans=["'][^"']*["']""")
_CELL_CONTENT_PATTERN = re.compile(rb"<(?:\w+:)?(?:f\b|[vt]\b[^>/]*>[^<])")


# Creating a workbook


class _NonClosingBuffer(io.BytesIO):
    """Ignores `close`: after a failure, xlsxwriter's archive still writes in its finalizer."""

    def close(self) -> None:
        pass


class _RoundTripFloat(float):
    """Ignores the format specifier: xlsxwriter writes 16 digits, but a float may need 17."""

    def __format__(self, format_spec: str) -> str:
        return repr(self).removesuffix(".0")


def write_workbook(frames: Iterable[pl.DataFrame], file: IO[bytes], options: WriteOptions) -> None:
    """Write `frames` to `file` as one sheet. No string is converted to a formula or a link."""
    table = _concatenate_frames(frames)
    # A column is converted as a whole, because Excel's SUM silently skips a cell of text.
    is_numeric = [
        options.has_untyped_cells and (i in options.score_indices or _has_exact_numbers(column))
        for i, column in enumerate(table)
    ]
    buffer = _NonClosingBuffer()
    # xlsxwriter removes its temporary files only on success.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        workbook = xlsxwriter.Workbook(
            buffer,
            {
                "constant_memory": True,
                "default_date_format": "yyyy-mm-dd hh:mm:ss",
                "remove_timezone": True,
                "tmpdir": directory,
                "use_zip64": True,
            },
        )
        sheet = workbook.add_worksheet()
        try:
            with _translate_temporary_file_errors():
                for column, name in enumerate(table.columns if options.include_header else ()):
                    _write_cell(sheet, 0, column, name, parse_numbers=False)
                for row, values in enumerate(table.iter_rows(), int(options.include_header)):
                    for column, value in enumerate(values):
                        _write_cell(sheet, row, column, value, is_numeric[column])
                workbook.close()
        finally:
            with suppress(OSError):
                sheet.row_data_fh.close()
    file.write(buffer.getbuffer())


@contextmanager
def _translate_temporary_file_errors() -> Iterator[None]:
    """Name the temporary directory in an `OSError`, since it may not be on the output's disk."""
    try:
        yield
    except (OSError, FileCreateError) as error:
        cause = error if isinstance(error, OSError) else error.args[0]
        raise OSError(
            cause.errno,
            f"{cause.strerror} in {tempfile.gettempdir()}, where the workbook's temporary files "
            "are written; free disk space, or set TMPDIR",
        ) from None


def _concatenate_frames(frames: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Concatenate `frames`, raising as soon as they exceed the size of a sheet."""
    parts, row_count = [], 1
    for frame in frames:
        _check_sheet_size(row_count := row_count + frame.height, frame.width)
        parts.append(frame)
    return pl.concat(parts)


def _has_exact_numbers(column: pl.Series) -> bool:
    """Return whether a number can reproduce each numeric string, unlike 007, 1.10 and 1e5."""
    return column.dtype == pl.String and all(
        np.format_float_positional(value := float(text), trim="-") == text
        and abs(value) <= _MAX_EXACT_INTEGER
        and text != "-0"
        for text in column.drop_nulls().unique()
        if _NUMBER_PATTERN.fullmatch(text)
    )


def _to_number(value: object, parse_numbers: bool) -> float | None:
    """Return `value` as a finite float, or None if it must be written as text."""
    if isinstance(value, int | Decimal):
        is_exact = (
            abs(Decimal(value)) <= _MAX_EXACT_INTEGER and Decimal(repr(float(value))) == value
        )
        return float(value) if is_exact else None
    if parse_numbers and isinstance(value, str) and _NUMBER_PATTERN.fullmatch(value):
        value = float(value)
    return value if isinstance(value, float) and math.isfinite(value) else None


def _write_cell(
    sheet: Worksheet, row: int, column: int, value: object, parse_numbers: bool
) -> None:
    if value is None or isinstance(value, bool) or hasattr(value, "isoformat"):
        sheet.write(row, column, value)
    elif (number := _to_number(value, parse_numbers)) is not None:
        sheet.write_number(row, column, _RoundTripFloat(number))
    elif len(text := str(value)) <= MAX_CELL_CHARACTERS:
        sheet.write_string(row, column, text)
    else:
        raise DataFileError(
            f"a cell has {len(text):,} characters, but the limit in xlsx is "
            f"{MAX_CELL_CHARACTERS:,} characters; write CSV or Parquet"
        )


def _check_sheet_size(row_count: int, column_count: int) -> None:
    if row_count > MAX_SHEET_ROWS or column_count > MAX_SHEET_COLUMNS:
        raise DataFileError(
            f"the output exceeds the xlsx limit of {MAX_SHEET_ROWS:,} rows and "
            f"{MAX_SHEET_COLUMNS:,} columns; write CSV or Parquet"
        )


# Appending columns to a workbook


def get_workbook_suffix(path: Path) -> str:
    """Return the suffix for a copy. Excel rejects macros or a template under another suffix."""
    with zipfile.ZipFile(path) as archive:
        content_types = archive.read("[Content_Types].xml")
    for content_type, suffix in _SUFFIX_BY_CONTENT_TYPE.items():
        if content_type + b".main+xml" in content_types:
            return suffix
    suffix = path.suffix.lower()
    return suffix if suffix in _SUFFIX_BY_CONTENT_TYPE.values() else ".xlsx"


def append_workbook_columns(
    path: Path, sheet_name: str, new_cells: Mapping[int | None, Sequence[object]], file: IO[bytes]
) -> None:
    """Copy the workbook at `path` to `file`, with `new_cells` to the right of one sheet's data.

    The keys of `new_cells` are row numbers, from 1. If the sheet has no header row, the key None
    has the column names.
    """
    with zipfile.ZipFile(path) as archive:
        modified_parts = _build_modified_parts(archive, sheet_name, new_cells)
        with zipfile.ZipFile(file, "w") as output:
            for member in archive.infolist():
                if member.filename in modified_parts:
                    output.writestr(member, modified_parts[member.filename])
                else:
                    with archive.open(member) as source, output.open(member, "w") as target:
                        shutil.copyfileobj(source, target)


def _build_modified_parts(
    archive: zipfile.ZipFile, sheet_name: str, new_cells: Mapping[int | None, Sequence[object]]
) -> dict[str, bytes]:
    """Return the new XML, by path, of the sheet and of the tables and filters that it extends."""
    cells_by_row = {number - 1: cells for number, cells in new_cells.items() if number is not None}
    if not cells_by_row:
        return {}
    sheet_path = get_sheet_path(archive, sheet_name)
    sheet_xml, top, bottom = archive.read(sheet_path), min(cells_by_row), max(cells_by_row)

    def find_overlapping_ranges(xml: bytes, tag: bytes) -> list[CellRange]:
        return [area for area in find_cell_ranges(xml, tag) if area.has_rows_between(top, bottom)]

    table_parts = {
        path: archive.read(path)
        for path in _read_relationships(archive, sheet_path, "/table").values()
    }
    table_ranges = {
        path: area
        for path, xml in table_parts.items()
        for area in find_overlapping_ranges(xml, b"table")
    }
    filter_ranges = find_overlapping_ranges(sheet_xml, b"autoFilter")
    occupied_columns = _find_nonempty_columns(sheet_xml, top, bottom)
    for area in [*find_overlapping_ranges(sheet_xml, b"mergeCell"), *table_ranges.values()]:
        occupied_columns.update(range(area.left, area.right + 1))
    column_count = max(map(len, cells_by_row.values()))
    left = _find_free_column(
        occupied_columns, {*table_ranges.values(), *filter_ranges}, column_count
    )
    _check_sheet_size(1, left + column_count)
    new_range = CellRange(top, left, bottom, left + column_count - 1)

    sheet_xml = _insert_cells(sheet_xml, cells_by_row, left)
    parts = {sheet_path: _extend_ranges(sheet_xml, b"dimension", new_range)}
    if filter_ranges:
        parts[sheet_path] = _extend_ranges(parts[sheet_path], b"autoFilter|sortState", new_range)
        # The workbook part repeats the filter's range, as a defined name.
        parts[WORKBOOK_PATH] = re.sub(
            _FILTER_NAME_TEMPLATE % list(_read_sheet_ids(archive)).index(sheet_name),
            partial(_extend_range, new_range),
            archive.read(WORKBOOK_PATH),
        )
    names = [str(name) for name in new_cells.get(None, cells_by_row[top])]
    header_row = None if None in new_cells else top
    for path, area in table_ranges.items():
        xml = table_parts[path]
        # Another part also lists the columns of a query table, so extending one would corrupt it.
        is_query_table = re.search(rb"""tableType=["'](?:queryTable|xml)""", xml)
        is_header_aligned = area.top == header_row or re.search(rb"""headerRowCount=["']0""", xml)
        if not is_query_table and is_header_aligned and area.right + 1 == left:
            parts[path] = _append_table_columns(xml, names, new_range)
    if table_ranges and not parts.keys() & table_ranges.keys():
        emit_warning(
            f"the table on the sheet {quote_value(sheet_name)} could not be extended, so sorting "
            "it would not reorder the new cells; resize it in Excel first",
            ExportWarning,
        )
    return parts


def _find_free_column(occupied_columns: set[int], areas: set[CellRange], column_count: int) -> int:
    """Return the first of `column_count` free columns.

    They directly follow the only table or filter in `areas` if they fit there, and otherwise follow
    all of `occupied_columns`.
    """
    if len(areas) == 1:
        (area,) = areas
        left = max((i for i in occupied_columns if i <= area.right), default=area.right) + 1
        while left in occupied_columns:
            left += 1
        if occupied_columns.isdisjoint(range(left, left + column_count)):
            return left
    return max(occupied_columns) + 1


# Parts of the archive


def get_sheet_path(archive: zipfile.ZipFile, sheet_name: str) -> str:
    """Return the path in `archive` of the sheet `sheet_name`."""
    return _read_relationships(archive, WORKBOOK_PATH)[_read_sheet_ids(archive)[sheet_name]]


def _read_sheet_ids(archive: zipfile.ZipFile) -> dict[str, str]:
    """Map each sheet's name to its relationship id, in the workbook's order."""
    return {
        sheet.attrib["name"]: next(value for key, value in sheet.items() if key.endswith("}id"))
        for sheet in ElementTree.fromstring(archive.read(WORKBOOK_PATH)).iterfind(".//{*}sheet")
    }


def _read_relationships(
    archive: zipfile.ZipFile, part_path: str, type_suffix: str = ""
) -> dict[str, str]:
    """Map id to target path for the relationships of `part_path` whose type has `type_suffix`."""
    directory, name = posixpath.split(part_path)
    relationships_path = f"{directory}/_rels/{name}.rels"
    if relationships_path not in archive.namelist():
        return {}
    return {
        relationship.attrib["Id"]: posixpath.normpath(
            posixpath.join("/", directory, relationship.attrib["Target"])
        ).lstrip("/")
        for relationship in ElementTree.fromstring(archive.read(relationships_path))
        if relationship.get("Type", "").endswith(type_suffix)
    }


# Cell ranges


class CellRange(NamedTuple):
    """A rectangle of cells, with inclusive bounds."""

    top: int
    left: int
    bottom: int
    right: int

    def has_rows_between(self, top: int, bottom: int) -> bool:
        """Return whether the range includes any row from `top` to `bottom`, inclusive."""
        return self.top <= bottom and top <= self.bottom


def find_cell_ranges(xml: bytes, tag: bytes) -> list[CellRange]:
    """Return the range in the "ref" attribute of each `tag` element in `xml`."""
    return [_parse_range(match) for match in re.finditer(_RANGE_ATTRIBUTE_TEMPLATE % tag, xml)]


def _parse_range(match: re.Match[bytes]) -> CellRange:
    first_cell, last_cell = b"".join(match.groups()[1:]).decode().split(":")
    return CellRange(*xl_cell_to_rowcol(first_cell), *xl_cell_to_rowcol(last_cell))


def _extend_ranges(xml: bytes, tags: bytes, new_range: CellRange) -> bytes:
    """Apply `_extend_range` to the elements that match `tags`, a regular expression."""
    return re.sub(_RANGE_ATTRIBUTE_TEMPLATE % tags, partial(_extend_range, new_range), xml)


def _extend_range(new_range: CellRange, match: re.Match[bytes]) -> bytes:
    """Extend the range in `match` to the last column of `new_range`, if their rows overlap."""
    area = _parse_range(match)
    if area.right >= new_range.right or not area.has_rows_between(new_range.top, new_range.bottom):
        return match[0]
    return match[1] + match[2] + str(xl_col_to_name(new_range.right)).encode() + match[4]


def _append_table_columns(table_xml: bytes, names: Sequence[str], new_range: CellRange) -> bytes:
    """Return `table_xml` with the columns `names` appended and its ranges extended."""
    column_ids = list(map(int, _TABLE_COLUMN_ID_PATTERN.findall(table_xml)))

    def append_elements(match: re.Match[bytes]) -> bytes:
        prefix, elements = match[1].decode(), match[2].decode()
        for column_id, name in enumerate(names, max(column_ids) + 1):
            quoted_name = quoteattr(name.replace("\n", "_x000a_"))
            elements += f'<{prefix}tableColumn id="{column_id}" name={quoted_name}/>'
        count = len(column_ids) + len(names)
        return f'<{prefix}tableColumns count="{count}">{elements}</{prefix}tableColumns>'.encode()

    return _extend_ranges(
        _TABLE_COLUMNS_PATTERN.sub(append_elements, table_xml),
        b"table|autoFilter|sortState",
        new_range,
    )


# Rows and cells of a sheet


def _find_nonempty_columns(sheet_xml: bytes, top: int, bottom: int) -> set[int]:
    """Return the columns with a value or a formula, not just a style, in rows `top` to `bottom`."""
    columns, row_index = set(), -1
    for row in _ROW_PATTERN.finditer(sheet_xml):
        row_index = _parse_row_index(row, row_index)
        if top <= row_index <= bottom:
            for column, cell in _iter_cells(row):
                if column not in columns and _CELL_CONTENT_PATTERN.search(cell[3] or b""):
                    columns.add(column)
    return columns


def _insert_cells(
    sheet_xml: bytes, cells_by_row: Mapping[int, Sequence[object]], first_column: int
) -> bytes:
    """Return `sheet_xml` with `cells_by_row` inserted in the blank columns from `first_column`."""
    row_index = -1

    def extend_row(row: re.Match[bytes]) -> bytes:
        nonlocal row_index
        row_index = _parse_row_index(row, row_index)
        if row_index not in cells_by_row:
            return row[0]
        # A blank cell is replaced with its style, since a date format would hide a probability.
        cells = {
            column: _format_cell(row[1].decode(), xl_rowcol_to_cell(row_index, column), value)
            for column, value in enumerate(cells_by_row[row_index], first_column)
            if value is not None
        }
        for column, cell in _iter_cells(row):
            cells.setdefault(column, cell[0])
        start_tag = b"<%srow%s>" % (row[1], _SPANS_ATTRIBUTE_PATTERN.sub(b"", row[2]))
        return start_tag + b"".join(cells[i] for i in sorted(cells)) + b"</%srow>" % row[1]

    return _ROW_PATTERN.sub(extend_row, sheet_xml)


def _parse_row_index(row: re.Match[bytes], previous_index: int) -> int:
    reference = _REFERENCE_ATTRIBUTE_PATTERN.search(row[2])
    return int(reference[2]) - 1 if reference else previous_index + 1


def _iter_cells(row: re.Match[bytes]) -> Iterator[tuple[int, re.Match[bytes]]]:
    """Yield `(column_index, cell)`. A cell without a reference follows the previous cell."""
    column = -1
    for cell in _CELL_PATTERN.finditer(row[3] or b""):
        reference = _REFERENCE_ATTRIBUTE_PATTERN.search(cell[2])
        column = _parse_column_index(reference[1]) if reference else column + 1
        yield column, cell


@cache
def _parse_column_index(letters: bytes) -> int:
    return int(xl_cell_to_rowcol(f"{letters.decode()}1")[1])


def _format_cell(prefix: str, reference: str, value: object) -> bytes:
    """Return the XML element for `value`. An inline string is never evaluated as a formula."""
    if isinstance(value, str):
        text = f'<{prefix}t xml:space="preserve">{escape(value)}</{prefix}t>'
        type_attribute, content = ' t="inlineStr"', f"<{prefix}is>{text}</{prefix}is>"
    else:
        type_attribute, content = "", f"<{prefix}v>{value!r}</{prefix}v>"
    return f'<{prefix}c r="{reference}"{type_attribute}>{content}</{prefix}c>'.encode()
