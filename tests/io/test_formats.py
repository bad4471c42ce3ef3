"""Tests of reading and writing Parquet, JSON Lines, xlsx and multi-file datasets."""

import datetime
import io
import json
import zipfile
from decimal import Decimal

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from calibrant.exceptions import DataFileError
from calibrant.validation.segments import split_rows_by_segment

ONE_THIRD = 0.3333333333333333


def make_workbook(**sheets):
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for row_index, row in enumerate(rows):
                sheet.write_row(row_index, 1, row)
    return buffer.getvalue()


def make_parquet(**columns):
    buffer = io.BytesIO()
    pl.DataFrame(columns).write_parquet(buffer)
    return buffer.getvalue()


def test_parquet_output_preserves_dtypes_and_rows_with_nulls(workspace, small_blocks):
    columns = {
        "P": pl.Series([0.5, None, float("nan"), 1] * 50, dtype=pl.Float32),
        "y": [True, False] * 100,
        "day": [datetime.date(2020, 1, 2)] * 200,
        "tags": [["a"], []] * 100,
    }
    dataset = workspace.read(make_parquet(**columns))
    assert (
        dataset.row_count,
        dataset.dropped_rows.excluded_row_count,
        dataset.scores["p"].dtype,
    ) == (
        100,
        100,
        pl.Float32,
    )
    output = pq.read_table(
        io.BytesIO(workspace.append_half_column(make_parquet(**columns), "out.parquet"))
    )
    assert pl.DataFrame(output).drop("half").equals(pl.DataFrame(columns))
    assert output["half"].to_pylist() == [0.25, None, None, 0.5] * 50


def test_decimal_label_is_not_rounded(workspace):
    content = make_parquet(p=[Decimal("0.25")], y=[Decimal("0.5")])
    assert workspace.read_rows(content) == [(0.25, 0.5)]


def test_parquet_writer_propagates_error_from_later_batch(workspace, small_blocks):
    with pytest.raises(DataFileError, match="row 201, column 'p': 'x'"):
        workspace.append_half_column(make_parquet(p=["1"] * 200 + ["x"]), "out.parquet")


def test_hive_partitioned_directory_is_loaded(workspace):
    workspace.save(make_parquet(p=[0.1], y=[0]), "logs/zip=01/part-0.parquet")
    workspace.save(make_parquet(y=[1.0], p=[0.9]), "logs/zip=a%20b/part-0.parquet")
    workspace.save(b"", "logs/_SUCCESS")
    workspace.save(b"crc", "logs/zip=01/.part-0.parquet.crc")
    for path in ("logs", "logs/*/*.parquet", "**/part-*"):
        dataset = workspace.read(workspace.directory / path, by=["zip"])
        assert (dataset.y.tolist(), list(split_rows_by_segment(dataset.segments))) == (
            [0, 1],
            ["01", "a b"],
        )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("trailing_newline", ["", "\r\n"])
def test_multiple_csv_files_are_written_with_one_header(workspace, encoding, trailing_newline):
    workspace.save(f"\ufeffx,p\r\na,1{trailing_newline}".encode(encoding), "1.csv")
    workspace.save("\ufeffTitle\r\nx,p\r\nb,2\r\n".encode(encoding), "2.csv")
    expected = "\ufeffx,p,half\r\na,1,0.5\r\nb,2,1.0\r\n"
    assert workspace.append_half_column(workspace.directory / "*.csv") == expected.encode(encoding)


def test_writer_rejects_files_with_different_columns(workspace):
    workspace.save("x,p\na,1\n", "1.csv")
    workspace.save("p,x\n2,b\n", "2.csv")
    with pytest.raises(DataFileError, match=r"2\.csv differs from .*1\.csv"):
        workspace.append_half_column(workspace.directory / "*.csv")


def test_json_lines_dtype_is_not_fixed_by_first_lines(workspace):
    content = (
        '{"p": 1, "y": 1}\n' * 2000 + f'\n{{"y": 0.5, "p": {ONE_THIRD}, "z": [1]}}\r\n{{"y": 1}}'
    )
    assert workspace.read_rows(content)[-1] == (ONE_THIRD, 0.5)
    last_record = pl.read_parquet(workspace.append_half_column(content, "out.parquet")).row(
        -2, named=True
    )
    assert last_record == {"p": ONE_THIRD, "y": 0.5, "z": [1], "half": ONE_THIRD / 2}


def test_json_lines_output_preserves_input_bytes(workspace):
    content = '\ufeff{"id":1.10,"p":"50%"} \r\n\n{ }\n{"p": NaN, "é": {}}'
    expected_prefix = '\ufeff{"id":1.10,"p":"50%", "half": 0.25} \r\n\n{ "half": null}\n'
    assert (
        workspace.append_half_column(content).decode()
        == expected_prefix + '{"p": NaN, "é": {}, "half": null}'
    )


def test_json_nan_is_missing_value(workspace):
    assert (
        workspace.append_half_column('{"p": NaN}\n{"p": 1}\n', "out.csv") == b"p,half\n,\n1,0.5\n"
    )


def test_output_name_without_suffix_preserves_format(workspace):
    assert workspace.append_half_column(make_parquet(p=[1]), "part-0000").startswith(b"PAR1")


def test_list_column_is_rejected_as_single_score_and_in_csv(workspace):
    with pytest.raises(DataFileError, match=r"'p' expands to columns such as 'p\[0\]'"):
        workspace.read(make_parquet(p=[[0.2, 0.8]], y=[1]))
    with pytest.raises(DataFileError, match="CSV cannot store the column 'tags'"):
        workspace.append_half_column(make_parquet(p=[0.2], tags=[["a"]]))


def test_json_lines_files_are_concatenated(workspace):
    workspace.save('{"p": 1}', "1.jsonl")
    workspace.save('\ufeff{"p": 2, "x": 0}\n', "2.jsonl")
    lines = workspace.append_half_column(workspace.directory / "*.jsonl").splitlines()
    assert [json.loads(line)["half"] for line in lines] == [0.5, 1]


@pytest.mark.parametrize(
    ("last_line", "message"),
    [
        ('{"p": 0.', r"line 1501: '{\"p\": 0.' is not a JSON object"),
        ("[1]", r"line 1501: '\[1\]' is not a JSON object"),
        ("null", r"line 1501: 'null' is not a JSON object"),
        ('{"p": [1, 2]}', r"line 1501, column 'p': '\[1, 2\]' is not a number"),
        ('{"p": 1, "half": 2}', "line 1501 already has the key 'half'"),
    ],
)
def test_invalid_json_lines_error_reports_line(workspace, last_line, message):
    with pytest.raises(DataFileError, match=message):
        workspace.append_half_column('{"p": 1}\n' * 1500 + last_line)


def test_xlsx_sheet_is_detected_and_read_in_full_precision(workspace):
    rows = [[], ["Title"], ["P", "y"], [ONE_THIRD, True], [], [1e-12, "no"], ["0,5", 1], [None, 1]]
    dataset = workspace.read(make_workbook(Notes=[["read me"]], Empty=[], Scores=rows))
    assert dataset.scores["p"].to_list() == [ONE_THIRD, 1e-12, 0.5]
    assert (dataset.y.tolist(), dataset.dropped_rows.excluded_row_count) == ([1, 0, 1], 1)


def test_multiple_matching_sheets_require_sheet_option(workspace):
    content = make_workbook(Old=[["p", "y"], [0.1, 0]], New=[["p", "y"], [0.9, 1]])
    assert workspace.read_rows(content, sheet="new") == [(0.9, 1)]
    with pytest.raises(DataFileError, match=r"'Old', 'New' .* --sheet"):
        workspace.read(content)
    with pytest.raises(DataFileError, match="no sheet 'Next'; its sheets are 'Old', 'New'"):
        workspace.read(content, sheet="Next")


@pytest.mark.parametrize(
    ("last_row", "message"),
    [(["a", "high", 1], "row 5, column 'p': 'high'"), (["Mean", 0.5, 0.5], "row 5, column 'x'")],
)
def test_xlsx_error_reports_spreadsheet_row_number(workspace, last_row, message):
    with pytest.raises(DataFileError, match=message):
        workspace.read(
            make_workbook(S=[[], ["x", "p", "y"], ["a", 0.25, 0], ["b", 0.75, 1], last_row])
        )


def test_xlsx_formula_error_is_not_missing_value(workspace):
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(1, 1, ["y", "p"])
        for row, error in enumerate(["#N/A", "#DIV/0!"], 2):
            sheet.write(row, 1, 1)
            sheet.write_formula(row, 2, "=1/0", None, error)
    with pytest.raises(DataFileError, match="row 4, column 'p': '#DIV/0!'"):
        workspace.read(buffer.getvalue())


def test_parquet_output_preserves_schema_and_drops_spark_metadata(workspace):
    table = pa.table({"p": [0.5], "at": pa.array([1], pa.time32("ms")), "a.b": ["x"]})
    path = workspace.directory / "in.parquet"
    pq.write_table(table.replace_schema_metadata({"org.apache.spark.sql": "[p, at]"}), path)
    output = pq.read_table(io.BytesIO(workspace.append_half_column(path, "out.parquet")))
    assert output.drop_columns("half").equals(table)
    assert not output.schema.metadata


def test_xlsx_output_preserves_other_sheets_and_formulas(workspace):
    input_bytes = make_workbook(
        Other=[["=1+1"]], S=[["Title"], ["p", "f"], [0.5, "=B3"], [None, "x"], [1]]
    )
    output_bytes = workspace.append_half_column(input_bytes, "out.xlsx", name="=half<")
    input_archive, output_archive = (
        zipfile.ZipFile(io.BytesIO(input_bytes)),
        zipfile.ZipFile(io.BytesIO(output_bytes)),
    )
    changed_members = [
        name
        for name in input_archive.namelist()
        if input_archive.read(name) != output_archive.read(name)
    ]
    assert changed_members == ["xl/worksheets/sheet2.xml"]
    assert output_archive.read(changed_members[0]).count(b"<f>") == 1
    table = pl.read_excel(output_bytes, sheet_name="S", read_options={"header_row": 1})
    assert table["=half<"].to_list() == [0.25, None, 0.5]


def test_xlsx_output_writes_strings_literally(workspace):
    cells = ["=1+1", "{=1+1}", "@SUM(1)", "https://example.org", "007", "12345678901234567890"]
    output_bytes = workspace.append_half_column(
        "=x,p\n" + "".join(f"{cell},1\n" for cell in cells), "out.xlsx"
    )
    sheet = zipfile.ZipFile(io.BytesIO(output_bytes)).read("xl/worksheets/sheet1.xml")
    assert b"<f" not in sheet
    assert b"hyperlink" not in sheet
    assert pl.read_excel(output_bytes).rows() == [(cell, 1, 0.5) for cell in cells]


@pytest.mark.parametrize(
    "content",
    [make_parquet(p=[0.5], y=[1]), make_workbook(S=[["p", "y"], [0.5, 1]])],
    ids=["parquet", "xlsx"],
)
def test_truncated_binary_file_is_rejected(workspace, content):
    with pytest.raises(DataFileError, match=r"data\.csv (is corrupt|cannot be read)"):
        workspace.read(content[: len(content) // 2])


DETAIL_ROWS = [("N", "a", 0.1, 10, 100), ("N", "b", 0.3, 70, 200), ("S", "a", 0.1, 45, 400)]
DETAIL_ROWS += [("S", "b", 0.3, 150, 500)]
NORTH_SUBTOTAL, SOUTH_SUBTOTAL, GRAND_TOTAL = (0.2, 80, 300), (0.2, 195, 900), (0.2, 275, 1200)


def make_count_table(rows, file_format="csv"):
    frame = pl.DataFrame(rows, ["region", "grade", "p", "events", "n"], orient="row")
    frame = frame.with_columns(y=(pl.col("events") / pl.col("n")).round(4))
    if file_format == "xlsx":
        return make_workbook(S=[frame.columns, *frame.rows()])
    buffer = io.BytesIO()
    getattr(frame, f"write_{file_format}")(buffer)
    return buffer.getvalue()


@pytest.mark.parametrize("file_format", ["csv", "parquet", "ndjson", "json", "xlsx"])
@pytest.mark.parametrize("label", ["y", "events"])
@pytest.mark.parametrize(
    "rows",
    [
        [*DETAIL_ROWS, ("All", "All", *GRAND_TOTAL)],
        [("Total", "x", *GRAND_TOTAL), *DETAIL_ROWS],
        [
            *DETAIL_ROWS[:2],
            ("N Total", "x", *NORTH_SUBTOTAL),
            *DETAIL_ROWS[2:],
            ("S Total", "x", *SOUTH_SUBTOTAL),
        ],
        [
            (None, None, *GRAND_TOTAL),
            ("N", None, *NORTH_SUBTOTAL),
            *DETAIL_ROWS[:2],
            ("S", None, *SOUTH_SUBTOTAL),
            *DETAIL_ROWS[2:],
        ],
        [*DETAIL_ROWS, ("(all)", "a", 0.1, 55, 500), ("(all)", "b", 0.3, 220, 700)],
    ],
    ids=["total last", "total first", "subtotals", "rollup", "margins"],
)
def test_aggregate_row_in_count_table_is_rejected(workspace, rows, label, file_format):
    with pytest.raises(DataFileError, match="marks a row of totals"):
        workspace.read(make_count_table(rows, file_format), label=[label], counts="n")


@pytest.mark.parametrize("label", ["y", "events"])
@pytest.mark.parametrize(
    "row",
    [("All", "c", 0.2, 200, 1200), ("All", "c", 0.2, 275, 1300), ("W", "c", *GRAND_TOTAL)],
    ids=["different events", "different count", "no total marker"],
)
def test_partial_aggregate_match_is_retained(workspace, row, label):
    assert (
        workspace.read(make_count_table([*DETAIL_ROWS, row]), label=[label], counts="n").row_count
        == 5
    )


def test_small_counts_with_nulls_are_not_aggregates(workspace):
    rng = np.random.default_rng(0)
    for _ in range(20):
        counts = rng.integers(1, 5, 200).tolist()
        rows = [("N", "a" if rng.random() < 0.7 else None, 0.5, n // 2, n) for n in counts]
        assert workspace.read(make_count_table(rows), label=["events"], counts="n").row_count == 200


@pytest.mark.parametrize("cached_value", [0, ""])
def test_xlsx_rejects_uncomputed_formulas(workspace, cached_value):
    def make_formula_workbook(values):
        buffer = io.BytesIO()
        with xlsxwriter.Workbook(buffer) as workbook:
            sheet = workbook.add_worksheet()
            sheet.write_column(0, 1, ["y", 0, 1, 1])
            sheet.write_column(0, 2, ["p", 0.5])
            for row, value in enumerate(values, 2):
                sheet.write_formula(row, 2, "=B2/4", None, value)
        return buffer.getvalue()

    with pytest.raises(DataFileError, match=r"row 3, column 'p': .* never computed"):
        workspace.read(make_formula_workbook([cached_value, cached_value]))
    assert workspace.read_rows(make_formula_workbook([0, 0.25])) == [(0.5, 0), (0, 1), (0.25, 1)]


@pytest.mark.parametrize(
    ("metadata_path", "table_format"),
    [("_delta_log/0.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg")],
)
def test_delta_and_iceberg_directories_are_rejected(workspace, metadata_path, table_format):
    part_path = workspace.save(make_parquet(p=[0.5], y=[1]), "lake/t/data/day=1/0.parquet")
    workspace.save("{}", f"lake/t/{metadata_path}")
    for path in ("lake", "lake/t", "lake/t/data/day=1", "lake/**/*.parquet"):
        with pytest.raises(DataFileError, match=f"{table_format} table, .*sink_parquet"):
            workspace.read(workspace.directory / path)
    assert workspace.read_rows(part_path) == [(0.5, 1)]


@pytest.mark.parametrize(
    "times",
    [
        pa.array([datetime.datetime(9999, 12, 31), None, datetime.datetime(1, 1, 1)]),
        pa.array([1_700_000_000_123_456_789, None, -1], pa.timestamp("ns")),
    ],
)
def test_parquet_int96_timestamps_are_preserved(workspace, times):
    path = workspace.directory / "in.parquet"
    table = pa.table({"p": [1, 1, 1], "until": times})
    pq.write_table(table, path, use_deprecated_int96_timestamps=True, store_schema=False)
    output = pq.read_table(io.BytesIO(workspace.append_half_column(path, "out.parquet")))
    assert output["until"].combine_chunks().equals(times)


def test_parquet_duplicate_columns_must_be_equal(workspace):
    path = workspace.directory / "in.parquet"
    pq.write_table(pa.table([[0.5, 0.1], [1, 0], [0.5, 0.1]], ["p", "y", "p"]), path)
    assert workspace.read_rows(path) == [(0.5, 1), (0.1, 0)]
    pq.write_table(pa.table([[0.5, 0.1], [1, 0], [0.5, 0.2]], ["p", "y", "p"]), path)
    with pytest.raises(DataFileError, match="in columns 1 and 3, which differ at row 2"):
        workspace.read(path)


def test_null_or_short_list_is_missing_score(workspace):
    content = make_parquet(p=[None, [], [0.2, 0.8], [0.5, None], [0.6, 0.4]], y=[1, 1, 1, 0, 0])
    dataset = workspace.read(content, score=["p[0]", "p[1]"])
    assert (dataset.scores.rows(), dataset.dropped_rows.excluded_row_count) == (
        [(0.2, 0.8), (0.6, 0.4)],
        3,
    )
