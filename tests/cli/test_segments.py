"""Tests that the CLI, the library and the SQL export use the same segment keys."""

import duckdb
import polars as pl
import pytest
import xlsxwriter
from numpy.testing import assert_allclose
from segment_data import (
    SEGMENT_COLUMNS,
    compute_expected_probabilities,
    make_segment_frame,
    parametrize_segment_columns,
)

import calibrant as cb
from calibrant.validation import constants

FIT_OPTIONS = "--score p --label y --method platt -o cal.json"


@parametrize_segment_columns
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("max_in_memory_rows", [10_000, 500], ids=["rows", "summary"])
@pytest.mark.slow
def test_apply_transform_frame_and_sql_agree_on_segments(
    values, suffix, max_in_memory_rows, cli, monkeypatch
):
    monkeypatch.setattr(constants, "MAX_IN_MEMORY_ROWS", max_in_memory_rows)
    rows = make_segment_frame(values)
    rows.write_csv("data.csv")
    rows.write_parquet("data.parquet")
    assert cli(f"fit data.{suffix} --by g {FIT_OPTIONS}").exit_code == 0
    for input_path in ("data.csv", "data.parquet"):
        assert cli(f"apply cal.json {input_path} -o out.parquet").err == ""
        assert_allclose(
            pl.read_parquet("out.parquet")["p_calibrated"],
            compute_expected_probabilities(rows),
            atol=1e-4,
        )
    assert_allclose(
        cb.load("cal.json").transform_frame(rows)["p_calibrated"],
        compute_expected_probabilities(rows),
        atol=1e-4,
    )
    sql = cli("export cal.json --to sql").out
    actual = duckdb.sql(f"SELECT {sql} AS q FROM 'data.parquet'").fetchnumpy()["q"]
    assert_allclose(actual, compute_expected_probabilities(rows), atol=1e-4)


@pytest.mark.parametrize("max_in_memory_rows", [10_000, 500], ids=["rows", "summary"])
def test_two_by_columns_are_crossed(max_in_memory_rows, cli, monkeypatch):
    monkeypatch.setattr(constants, "MAX_IN_MEMORY_ROWS", max_in_memory_rows)
    rows = make_segment_frame(SEGMENT_COLUMNS["text"]).with_columns(h=pl.int_range(1500) % 2)
    rows.write_csv("data.csv")
    assert "each of 6 segments" in cli(f"fit data.csv --by g --by h {FIT_OPTIONS}").out
    cli("apply cal.json data.csv -o out.csv")
    crossed_rows = rows.with_columns(g=pl.concat_str("g", "h"))
    assert_allclose(
        pl.read_csv("out.csv")["p_calibrated"],
        compute_expected_probabilities(crossed_rows),
        atol=1e-4,
    )
    assert "UK / 1" in cli("check data.csv --score p --label y --by g --by h").out
    assert (
        "Use platt by segment"
        in cli("compare data.csv --score p --label y --by g --method platt").out
    )
    assert "2 segment column" in cli("apply cal.json data.csv --by g").err


@pytest.mark.parametrize("top_left_cell", [(0, 0), (2, 3)])
def test_vertically_merged_cells_apply_to_each_row(top_left_cell, cli):
    rows, (top, left) = (
        make_segment_frame(SEGMENT_COLUMNS["text"]).sort("g", maintain_order=True),
        top_left_cell,
    )
    with xlsxwriter.Workbook("data.xlsx") as workbook:
        worksheet = workbook.add_worksheet()
        worksheet.write_row(top, left, ["g", "p", "y"])
        for column_index, name in enumerate(["p", "y"], left + 1):
            worksheet.write_column(top + 1, column_index, rows[name])
        for start_row in range(0, 1500, 500):
            worksheet.merge_range(
                top + start_row + 1, left, top + start_row + 500, left, rows["g"][start_row]
            )
    cli(f"fit data.xlsx --by g {FIT_OPTIONS}")
    assert cli("apply cal.json data.xlsx -o out.csv").err == ""
    assert_allclose(
        pl.read_csv("out.csv", columns=["p_calibrated"]).to_series(),
        compute_expected_probabilities(rows),
    )
