"""Tests that `apply` does not alter the cells that it converts to another format."""

from pathlib import Path

import polars as pl
import pytest
import xlsxwriter

import calibrant as cb

CELLS = ["007", "1.10", "1e5", "12345678901234567890", "+49", "1.0", ".5", "-0", "0.1" + "2" * 20]
READERS = {
    "csv": lambda path: pl.read_csv(path, infer_schema=False),
    "jsonl": pl.read_ndjson,
    "parquet": pl.read_parquet,
    "xlsx": pl.read_excel,
}
WRITERS = {"csv": "write_csv", "jsonl": "write_ndjson", "parquet": "write_parquet"}


@pytest.fixture(autouse=True)
def saved_calibrator(cli):
    cb.PlattScaling().fit(pl.DataFrame({"p": [0.2, 0.4, 0.6, 0.8]}), [0, 1, 0, 1]).save("cal.json")


@pytest.mark.parametrize("output_suffix", READERS)
@pytest.mark.parametrize("input_suffix", READERS)
def test_text_cells_are_unchanged(cli, input_suffix, output_suffix):
    columns = {f"c{i}": [cell, "7"] for i, cell in enumerate(CELLS)}
    table = pl.DataFrame({"p": [0.5, 0.25], **columns})
    getattr(table, WRITERS.get(input_suffix, "write_excel"))(f"in.{input_suffix}")
    assert cli(f"apply cal.json in.{input_suffix} -o out.{output_suffix}").exit_code == 0
    output = READERS[output_suffix](f"out.{output_suffix}")
    assert output[list(columns)].to_dict(as_series=False) == columns


def test_xlsx_has_exact_numbers_for_scores_and_plain_numeric_columns(cli):
    Path("in.csv").write_text(f"p,n,x\n0.50,12,{0.1 + 0.2}\n2.5E-01,-3,0.00001\n")
    assert cli("apply cal.json in.csv -o out.xlsx").exit_code == 0
    probabilities = cb.load("cal.json").transform([0.5, 0.25])
    assert pl.read_excel("out.xlsx").rows() == [
        (0.5, 12, 0.1 + 0.2, probabilities[0]),
        (0.25, -3, 0.00001, probabilities[1]),
    ]


def test_xlsx_preserves_typed_strings_and_long_integers(cli):
    pl.DataFrame({"p": [0.5], "code": ["12"], "id": [2**53 + 1]}).write_parquet("in.parquet")
    assert cli("apply cal.json in.parquet -o out.xlsx").exit_code == 0
    assert pl.read_excel("out.xlsx").row(0)[:3] == (0.5, "12", str(2**53 + 1))


@pytest.mark.parametrize("output_suffix", ["csv", "parquet", "xlsx"])
def test_json_integers_beyond_64_bits_become_text(cli, output_suffix):
    ids, note = ["7", str(2**63), str(-(10**41) - 1)], f"a: {10**20}"
    lines = (f'{{"p": 0.5, "id": {value}, "note": "{note}"}}\n' for value in ids)
    Path("in.jsonl").write_text("".join(lines))
    assert cli(f"apply cal.json in.jsonl -o out.{output_suffix}").exit_code == 0
    output = READERS[output_suffix](f"out.{output_suffix}")
    assert output["id", "note"].rows() == [(value, note) for value in ids]


@pytest.mark.parametrize("is_1904", [False, True])
def test_xlsx_times_and_durations_are_not_dates(cli, is_1904):
    date = "1904-01-03" if is_1904 else "1900-01-02"
    columns = {
        "hh:mm": {0.5: "12:00:00", 0: "00:00:00", 0.50001: "12:00:00.864"},
        "[h]:mm": {0.25: "06:00:00", 100.5: "2412:00:00", -0.5: "-12:00:00"},
        "[mm]:ss": {"late": "late", 2: "48:00:00", 1.5: "36:00:00"},
        "yyyy-mm-dd": {2: date, 2.5: f"{date} 12:00:00", "never": "never"},
    }
    with xlsxwriter.Workbook("in.xlsx", {"date_1904": is_1904}) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_column(2, 2, ["p", 0.2, 0.4, 0.6])
        for index, (number_format, cells) in enumerate(columns.items(), 3):
            cell_format = workbook.add_format({"num_format": number_format})
            sheet.write_column(2, index, [number_format, *cells], cell_format)
    assert cli("apply cal.json in.xlsx -o out.csv").exit_code == 0
    output = READERS["csv"]("out.csv")
    for name, cells in columns.items():
        assert output[name].to_list() == list(cells.values())
