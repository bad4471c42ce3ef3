"""Reading one sheet of a workbook. `xlsx_writer` has the code that writes workbooks.

fastexcel reads the cell values. Merged ranges and formulas are read from the sheet's XML.
"""

import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Self

import fastexcel
import numpy as np
import polars as pl
from xlsxwriter.utility import xl_cell_to_rowcol

from calibrant.exceptions import DataFileError
from calibrant.io.cells import check_duplicate_column, detect_decimal_mark
from calibrant.io.formats.xlsx_writer import (
    WORKBOOK_PATH,
    append_workbook_columns,
    find_cell_ranges,
    get_sheet_path,
)
from calibrant.io.header import (
    MAX_HEADER_SEARCH_ROWS,
    Header,
    HeaderCandidate,
    build_numbered_header,
    find_header,
)
from calibrant.io.table import (
    ArrowTable,
    Batch,
    BatchTransform,
    SourceFile,
    Table,
    deduplicate_column_names,
    quote_value,
)
from calibrant.io.totals import check_no_subtotal_rows, check_no_totals_row

# From a substring of fastexcel's error detail to the value that Excel displays.
_FORMULA_ERROR_VALUES = {
    "(Div0)": "#DIV/0!",
    "(NA)": "#N/A",
    "(Name)": "#NAME?",
    "(Num)": "#NUM!",
    "(Ref)": "#REF!",
    "(Value)": "#VALUE!",
}
# The groups are the cell's reference and its cached value.
_FORMULA_CELL_PATTERN = re.compile(
    rb"""<(?:\w+:)?c\b[^>]*?\sr=["'](\w+)[^>]*>\s*<(?:\w+:)?f\b(?:[^>]*/>|[^<]*<[^>]*>)"""
    rb"""\s*(?:<(?:\w+:)?v>([^<]*))?"""
)
_RECALCULATION_FLAG_PATTERN = re.compile(rb"""fullCalcOnLoad=["'](1|true)""")

# Up to 20 years from the epoch, which is 1900 or 1904. Later dates need not be read again.
_EARLY_DATE_PATTERN = r"^(189|190|191)\d-\d\d-\d\d "
_MILLISECONDS_PER_DAY = 86_400_000


class SheetTable(Table):
    """The sheet named `source.sheet` or, by default, the only sheet that has the columns `names`.

    A sheet has at most about a million rows, so it is read into memory.
    """

    location_unit = "row"
    has_untyped_cells = True

    def __init__(self, source: SourceFile, names: Sequence[str]) -> None:
        super().__init__(source)
        self.has_header = source.has_header is not False
        try:
            self._workbook = fastexcel.read_excel(source.path.read_bytes())
            self.sheet, header = self._find_sheet(names)
            cells = self._read_cells()
        except fastexcel.FastExcelError as error:
            reason = str(error).splitlines()[0]
            raise DataFileError(f"{source.name} cannot be read as a workbook: {reason}") from None
        header_row, self.column_indices, duplicate_columns = header
        self.columns = [cell.strip() for cell in header_row.cells]
        self.header_line = header_row.line_number
        is_nonblank = cells.select(pl.any_horizontal(pl.all().str.strip_chars() != "")).to_series()
        row_indices = is_nonblank.arg_true().to_numpy().astype(np.int64)
        row_indices = row_indices[row_indices >= (self.header_line or 0)]
        if is_xlsx := _is_xlsx(source.path):
            self.lossless_formats = ("xlsx",)
            cells = self._fill_merged_cells(cells)
        self._frame = cells[row_indices]
        self._frame.columns = deduplicate_column_names(self.columns)
        requested_cells = pl.DataFrame(
            {name: self._frame.to_series(i) for name, i in self.column_indices.items()}
        )
        self._batch = Batch(self, requested_cells, row_indices + 1, 1.0)
        self.decimal = detect_decimal_mark(requested_cells)
        if is_xlsx:
            self._check_formulas_computed()
        for name, duplicate_indices in duplicate_columns.items():
            for i in duplicate_indices:
                check_duplicate_column(self._batch, name, i, self._frame.to_series(i))

    def iter_batches(self) -> Iterator[Batch]:
        if self._frame.height and self.source.check_totals:
            last_row = [cell or "" for cell in self._frame.row(-1)]
            check_no_totals_row(self._batch, last_row, self._frame.to_series)
            check_no_subtotal_rows(self._batch, lambda: self._frame)
        yield self._batch

    def iter_full_batches(self) -> Iterator[tuple[Batch, ArrowTable]]:
        return ((batch, self._frame.to_arrow()) for batch in self.iter_batches())

    def write_with_columns(
        self,
        other_tables: Iterator[Self],
        names: Sequence[str],
        transform: BatchTransform,
        file: IO[bytes],
    ) -> None:
        for table in other_tables:
            raise table.build_error("workbooks cannot be concatenated; apply to each separately")
        new_cells: dict[int | None, Sequence[object]] = {self.header_line: names}
        for batch in self.iter_batches():
            new_cells.update(zip(batch.line_numbers.tolist(), transform(batch).rows(), strict=True))
        append_workbook_columns(self.source.path, self.sheet, new_cells, file)

    def _find_sheet(self, names: Sequence[str]) -> tuple[str, Header]:
        """Return the name and the header of the only eligible sheet that has `names`."""
        file_name, requested_sheet = self.source.name, self.source.sheet
        sheet_names = [
            name
            for name in self._workbook.sheet_names
            if requested_sheet is None or name.strip().lower() == requested_sheet.strip().lower()
        ]
        if not sheet_names:
            raise DataFileError(
                f"{file_name} has no sheet {quote_value(requested_sheet)}; its sheets are "
                + ", ".join(map(quote_value, self._workbook.sheet_names))
            )
        headers, errors = {}, []
        for sheet_name in sheet_names:
            head = self._load_sheet(sheet_name, "string", MAX_HEADER_SEARCH_ROWS).to_polars()
            rows = islice(head.fill_null("").iter_rows(), MAX_HEADER_SEARCH_ROWS)
            candidates = (HeaderCandidate(list(row), line) for line, row in enumerate(rows, 1))
            location = f"{file_name}, sheet {quote_value(sheet_name)}"
            first_row = None if self.has_header else next(candidates, None)
            try:
                headers[sheet_name] = (
                    find_header(candidates, names, location, bool(self.source.has_header))
                    if first_row is None
                    else build_numbered_header(first_row, names, location)
                )
            except DataFileError as error:
                errors.append(error)
        if len(headers) > 1:
            raise self.build_error(
                f"the sheets {', '.join(map(quote_value, headers))} all have the requested "
                "columns; choose one with --sheet"
            )
        if not headers:
            raise max(errors, key=lambda error: len(str(error)))  # the most detailed message
        return headers.popitem()

    def _load_sheet(
        self, sheet_name: str, dtype: fastexcel.DType, max_rows: int | None = None
    ) -> fastexcel.ExcelSheet:
        return self._workbook.load_sheet(
            sheet_name, header_row=None, skip_rows=0, n_rows=max_rows, dtypes=dtype
        )

    def _read_cells(self) -> pl.DataFrame:
        """Read every cell as a string, restoring numbers that fastexcel rounds to 9 decimals."""
        text_table, cell_errors = self._load_sheet(self.sheet, "string").to_arrow_with_errors()
        float_frame = self._load_sheet(self.sheet, "float").to_polars()
        text_columns, columns = self._restore_times(pl.DataFrame(text_table)), []
        for texts, values in zip(text_columns, float_frame, strict=True):
            is_rounded = (texts.cast(pl.Float64, strict=False) != values).fill_null(False)
            texts = texts.str.replace(r"^(\d{4}-\d\d-\d\d) 00:00:00$", "$1")  # midnight: a date
            columns.append(values.cast(pl.String).zip_with(is_rounded, texts))
        # fastexcel returns null for a formula error, which would be read as a missing value.
        errors_by_column = defaultdict[int, dict[int, str]](dict)
        for error in cell_errors.errors if cell_errors else []:
            row, column = error.offset_position
            errors_by_column[column][row] = next(
                (value for key, value in _FORMULA_ERROR_VALUES.items() if key in error.detail),
                "#ERROR",
            )
        for column, errors in errors_by_column.items():
            columns[column] = columns[column].scatter(list(errors), list(errors.values()))
        return pl.DataFrame(columns)

    def _restore_times(self, frame: pl.DataFrame) -> list[pl.Series]:
        """Rewrite times and durations, which fastexcel formats as dates after the epoch."""
        columns = frame.get_columns()
        indices = [
            i for i, texts in enumerate(columns) if texts.str.contains(_EARLY_DATE_PATTERN).any()
        ]
        if not indices:
            return columns
        durations = self._load_sheet(self.sheet, "duration").to_polars()
        for i in indices:
            milliseconds = durations.to_series(i).dt.total_milliseconds()
            is_early = columns[i].str.contains(_EARLY_DATE_PATTERN)
            is_time = milliseconds.is_between(0, _MILLISECONDS_PER_DAY, closed="left")
            # Only the cell's format distinguishes 36:00 from a date such as 1900-01-01 12:00.
            for row in (~is_time & is_early).arg_true().head(1):
                sheet = self._workbook.load_sheet(
                    self.sheet,
                    header_row=None,
                    skip_rows=row,
                    n_rows=1,
                    use_columns=[i + self._column_offset],
                )
                is_time |= sheet.selected_columns[0].dtype == "duration"
            is_time = (is_time & is_early & milliseconds.is_not_null()).fill_null(False)
            columns[i] = _format_durations(milliseconds).zip_with(is_time, columns[i])
        return columns

    @cached_property
    def _column_offset(self) -> int:
        """The number of leading empty columns, which fastexcel omits."""
        return self._load_sheet(self.sheet, "string", 1).available_columns()[0].absolute_index

    def _read_sheet_xml(self) -> bytes:
        with zipfile.ZipFile(self.source.path) as archive:
            return archive.read(get_sheet_path(archive, self.sheet))

    def _fill_merged_cells(self, cells: pl.DataFrame) -> pl.DataFrame:
        """In the requested columns, repeat a vertically merged cell's value in all its rows."""
        source_rows = {i: np.arange(cells.height) for i in self.column_indices.values()}
        for top, left, bottom, _ in find_cell_ranges(self._read_sheet_xml(), b"mergeCell"):
            if left - self._column_offset in source_rows and top >= (self.header_line or 0):
                source_rows[left - self._column_offset][top : bottom + 1] = top
        return cells.with_columns(cells.to_series(i)[rows] for i, rows in source_rows.items())

    def _check_formulas_computed(self) -> None:
        """Raise if a requested column has formulas that no spreadsheet application has evaluated.

        A library that writes a formula caches 0 or no value as its result.
        """
        first_rows = _find_uncomputed_columns(self._read_sheet_xml(), self.header_line or 0)
        for request_index, (name, column_index) in enumerate(self.column_indices.items()):
            if (row := first_rows.get(column_index + self._column_offset)) is None:
                continue
            # Computed labels may all be 0, unlike computed scores, which are requested first.
            has_only_zero_scores = request_index == 0 and (self._batch.cells[name] == "0").all()
            if has_only_zero_scores or _needs_recalculation(self.source.path):
                raise self.build_error(
                    "the formulas in this column were never computed; open the workbook in a "
                    "spreadsheet application, recalculate it and save it",
                    row + 1,
                    name,
                )


def _format_durations(milliseconds: pl.Series) -> pl.Series:
    """Format `milliseconds` as hours, minutes and seconds, such as 36:00:00 or -00:00:01.500."""
    signs = (milliseconds < 0).replace_strict({True: "-", False: ""}, return_dtype=pl.String)
    hours = (milliseconds.abs() // 3_600_000).cast(pl.String).str.zfill(2)
    return signs + hours + milliseconds.abs().cast(pl.Datetime("ms")).dt.strftime(":%M:%S%.f")


def _is_xlsx(path: Path) -> bool:
    """Return whether the workbook is xlsx, rather than another format that fastexcel reads."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return WORKBOOK_PATH in archive.namelist()


def _needs_recalculation(path: Path) -> bool:
    """Return whether the workbook has fullCalcOnLoad, which libraries that write formulas set."""
    with zipfile.ZipFile(path) as archive:
        return bool(_RECALCULATION_FLAG_PATTERN.search(archive.read(WORKBOOK_PATH)))


def _find_uncomputed_columns(sheet_xml: bytes, first_row: int) -> dict[int, int]:
    """Map each column whose formulas all cache 0 or no value to the row of its first formula.

    Rows before `first_row` are ignored. Rows and columns are indexed from 0.
    """
    if not re.search(rb"[<:]f[ >]", sheet_xml):
        return {}
    first_rows: dict[int, int] = {}
    computed_columns = set()
    for reference, cached_value in _FORMULA_CELL_PATTERN.findall(sheet_xml):
        row, column = xl_cell_to_rowcol(reference.decode())
        if row >= first_row:
            first_rows.setdefault(column, row)
            if cached_value not in (b"", b"0"):
                computed_columns.add(column)
    return {column: row for column, row in first_rows.items() if column not in computed_columns}
