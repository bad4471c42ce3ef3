"""Tests that the option named by a rejection of a file accepts that file."""

import json
from pathlib import Path

import polars as pl
import pytest

import calibrant as cb


def run_check(cli, options):
    return json.loads(cli(f"check data.csv {options} --json").out)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("name,p,y,note\nShell,0.2,0,a\nBP,0.4,1,b\nTotal,0.7,1,\n", "--label y"),
        ("name,p,e,n\nAll,0.3,30,100\nA,0.2,10,60\nB,0.4,20,40\n", "--events e --counts n"),
    ],
)
def test_no_totals_accepts_rows_that_resemble_totals(cli, content, options):
    Path("data.csv").write_text(content)
    assert "pass --no-totals" in cli(f"check data.csv --score p {options}").err
    assert "3 rows of" in cli(f"check data.csv --score p {options} --no-totals").out


def test_apply_calibrates_a_row_that_resembles_a_total(cli):
    cb.PlattScaling().fit(pl.DataFrame({"p": [0.2, 0.4, 0.6, 0.8]}), [0, 1, 0, 1]).save("cal.json")
    Path("data.csv").write_text("name,p\nShell,0.2\nBP,0.4\nTotal,0.3\n")
    assert cli("apply cal.json data.csv -o out.csv").exit_code == 0
    assert pl.read_csv("out.csv")["p_calibrated"].count() == 3


def test_header_accepts_names_that_resemble_data(cli):
    Path("data.csv").write_text("1,0\n0.3,0\n0.6,1\n")
    assert "add --header" in cli("check data.csv --score 1 --label 0").err
    assert run_check(cli, "--score 1 --label 0 --header")["rows"] == 2


def test_percent_scale_accepts_cells_with_and_without_sign(cli):
    Path("data.csv").write_text("p,y\n30%,0\n45,1\n60 %,1\n")
    assert "has no percent sign" in cli("check data.csv --score p --label y").err
    result = run_check(cli, "--score p --label y --scale percent")
    assert result["predicted"] == pytest.approx(0.45)
