"""Tests of where `calibrant apply` inserts the calibrated column in an Excel workbook."""

import zipfile
from pathlib import Path
from xml.etree import ElementTree

import polars as pl
import pytest
import support
import xlsxwriter

import calibrant as cb

ROWS = [["a", 0.25], ["b", 0.5], ["c", 0.75]]
SHEET_PART, TABLE_PART = "xl/worksheets/sheet1.xml", "xl/tables/table1.xml"


@pytest.fixture
def apply_to_workbook(cli):
    """Return a function that runs `apply` on a three-row sheet edited by `update_sheet`."""
    p, y = support.make_binary_data()
    cb.PlattScaling().fit(pl.DataFrame({"p": p}), y).save("cal.json")

    def run_apply(update_sheet, top=0, left=0, file_arguments="in.xlsx -o out.xlsx"):
        with xlsxwriter.Workbook(file_arguments.split()[0]) as workbook:
            worksheet = workbook.add_worksheet()
            for row_index, row in enumerate([["id", "p"], *ROWS], top):
                worksheet.write_row(row_index, left, row)
            update_sheet(workbook, worksheet)
        return cli(f"apply cal.json {file_arguments}")

    return run_apply


def find_elements(part, tag):
    with zipfile.ZipFile("out.xlsx") as workbook:
        return ElementTree.fromstring(workbook.read(part)).findall(f".//{{*}}{tag}")


def get_attribute_values(part, tag, attribute):
    return [element.get(attribute) for element in find_elements(part, tag)]


def get_cell_references(row_index):
    return [cell.get("r") for cell in find_elements(SHEET_PART, "row")[row_index]]


def add_table(worksheet, cell_range):
    worksheet.add_table(cell_range, {"columns": [{"header": "id"}, {"header": "p"}]})


def test_apply_extends_table_with_unrelated_cell_to_its_right(apply_to_workbook):
    def update_sheet(workbook, worksheet):
        add_table(worksheet, "B3:C6")
        worksheet.write("H4", "a note")

    assert apply_to_workbook(update_sheet, 2, 1)[::2] == (0, "")
    with zipfile.ZipFile("out.xlsx") as workbook:
        assert ElementTree.fromstring(workbook.read(TABLE_PART)).get("ref") == "B3:D6"
    assert get_attribute_values(TABLE_PART, "autoFilter", "ref") == ["B3:D6"]
    assert get_attribute_values(TABLE_PART, "tableColumns", "count") == ["3"]
    assert get_attribute_values(TABLE_PART, "tableColumn", "id") == ["1", "2", "3"]
    assert get_cell_references(1) == ["B4", "C4", "D4", "H4"]
    actual = pl.read_excel("out.xlsx", table_name="Table1")
    assert actual.columns == ["id", "p", "p_calibrated"]
    expected = cb.load("cal.json").transform([0.25, 0.5, 0.75])
    assert actual["p_calibrated"].to_list() == expected.tolist()


def test_apply_warns_if_table_cannot_be_extended(apply_to_workbook):
    def update_sheet(workbook, worksheet):
        add_table(worksheet, "A1:B4")
        worksheet.write_column("C1", ["other", 1, 2, 3])

    exit_code, _, err = apply_to_workbook(update_sheet)
    assert (exit_code, "could not be extended" in err) == (0, True)
    assert get_cell_references(1) == ["A2", "B2", "C2", "D2"]


@pytest.mark.parametrize(
    ("filter_range", "last_column"), [("A1:B4", "C"), ("A1:A4", "C"), ("A1:F4", "F")], ids=str
)
def test_autofilter_includes_calibrated_column(apply_to_workbook, filter_range, last_column):
    assert (
        apply_to_workbook(lambda workbook, worksheet: worksheet.autofilter(filter_range)).exit_code
        == 0
    )
    assert get_attribute_values(SHEET_PART, "autoFilter", "ref") == [f"A1:{last_column}4"]
    assert (
        find_elements("xl/workbook.xml", "definedName")[0].text == f"Sheet1!$A$1:${last_column}$4"
    )
    assert get_cell_references(0) == ["A1", "B1", "C1"]


def test_apply_ignores_styled_blank_cells(apply_to_workbook):
    def update_sheet(workbook, worksheet):
        for cell_reference in ("Z1", "C2", "D2"):
            worksheet.write_blank(
                cell_reference, None, workbook.add_format({"num_format": "yyyy-mm-dd"})
            )

    assert apply_to_workbook(update_sheet).exit_code == 0
    assert (get_cell_references(0), get_cell_references(1)) == (
        ["A1", "B1", "C1", "Z1"],
        ["A2", "B2", "C2", "D2"],
    )
    assert get_attribute_values(SHEET_PART, "dimension", "ref") == ["A1:Z4"]
    assert pl.read_excel("out.xlsx")["p_calibrated"].dtype == pl.Float64


def test_apply_ignores_merged_title_and_skips_merged_data_cells(apply_to_workbook):
    def update_sheet(workbook, worksheet):
        worksheet.merge_range("A1:K1", "Title")
        worksheet.merge_range("C4:D4", "", workbook.add_format({"bold": True}))

    assert apply_to_workbook(update_sheet, 2).exit_code == 0
    assert get_cell_references(1) == ["A3", "B3", "E3"]


def test_macro_workbook_requires_xlsm_suffix(apply_to_workbook, cli):
    Path("macros.bin").write_bytes(b"macros")
    file_arguments = "in.xlsm -o out.xlsx"
    exit_code, _, err = apply_to_workbook(
        lambda workbook, worksheet: workbook.add_vba_project("macros.bin"),
        file_arguments=file_arguments,
    )
    assert (exit_code, err.endswith("use the suffix .xlsm\n")) == (2, True)
    assert not Path("out.xlsx").exists()
    Path("in.xlsm").rename("unnamed")
    assert cli("apply cal.json unnamed -o out.xlsx").exit_code == 2
    assert cli("apply cal.json unnamed -o out.xlsm").exit_code == 0
    with zipfile.ZipFile("out.xlsm") as workbook:
        assert workbook.read("xl/vbaProject.bin") == b"macros"
