"""Tests of `calibrant check` with `--groups`, `--tolerance`, `--versus`, `--by` and `--report`."""

import hashlib
import json
import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy.special import expit, logit

import calibrant as cb

RNG = np.random.default_rng(0)
CASE_IDS = np.arange(2000).repeat(3)
P = expit(RNG.normal(-1, 1, 2000))
Y = (RNG.random(2000) < P).astype(int)
ROWS = pl.DataFrame({"p": P, "low": P / 2, "z": logit(P), "y": Y, "age": RNG.uniform(18, 90, 2000)})


@pytest.fixture
def check_cli(cli):
    ROWS[CASE_IDS].with_columns(case=CASE_IDS).write_csv("data.csv")
    return lambda options, *extra_args: cli(f"check data.csv --label y {options}", *extra_args)


def test_check_passes_groups_and_tolerance_to_diagnose(check_cli):
    actual = json.loads(check_cli("--score p --groups case --tolerance 0.2 --json").out)
    expected = cb.diagnose(Y[CASE_IDS], P[CASE_IDS], groups=CASE_IDS, tolerance=0.2)
    assert (actual["n_groups"], actual["verdict"]) == (2000, expected.verdict)
    assert "--groups" in check_cli("--score p").out
    assert "--tolerance 0.1" in check_cli("--score p --tolerance 10").err


def test_fail_on_off_ignores_inconclusive_result(check_cli, cli):
    assert check_cli("--score low --groups case --fail-on off").exit_code == 1
    ROWS[:200].write_csv("few.csv")
    command_line = "check few.csv --score p --label y"
    assert [
        cli(f"{command_line} {threshold_option}").exit_code
        for threshold_option in ("--strict", "--fail-on off")
    ] == [1, 0]


def test_versus_compares_models(check_cli):
    exit_code, out, _ = check_cli("--score p --versus low,z --groups case --json --fail-on off")
    actual = json.loads(out)
    expected = cb.diagnose(Y[CASE_IDS], {"p": P[CASE_IDS], "low": P[CASE_IDS] / 2}, groups=CASE_IDS)
    assert (exit_code, list(actual["models"])) == (0, ["p", "low", "z"])
    assert actual["differences"][0]["brier"] == pytest.approx(
        expected.differences[0].brier._asdict()
    )
    assert actual["differences"][1]["brier"]["value"] == pytest.approx(0, abs=1e-12)
    assert "repeat a column" in check_cli("--score p --versus p").err


@pytest.mark.parametrize("csv_options", [{}, {"separator": ";", "decimal_comma": True}])
def test_numeric_by_column_is_binned(cli, csv_options):
    ROWS.write_csv("data.csv", **csv_options)
    actual = json.loads(cli("check data.csv --score p --label y --by age --json").out)
    expected = cb.diagnose(Y, P, by=ROWS["age"])
    assert [(segment["name"], segment["rows"]) for segment in actual["segments"]] == [
        (segment.name, segment.rows) for segment in expected.segments
    ]


def test_verdict_reports_missing_label_proportion(cli):
    ROWS.with_columns(pl.when(pl.int_range(2000) % 5 > 1).then("y")).write_csv("data.csv")
    actual = json.loads(cli("check data.csv --score p --label y --json").out)
    assert "800 of 2,000 rows (40.0%) were left out" in actual["verdict"]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["check", "fit", "compare", "check --versus low"])
def test_report_contains_title_groups_and_file_hash(check_cli, cli, command):
    command_line = f"{command} data.csv --score p --label y --groups case --report r.html --title"
    assert cli(command_line, "PD model 7", "--notes", "For the file").exit_code == 0
    report_html = Path("r.html").read_text(encoding="utf-8")
    digest = hashlib.sha256(Path("data.csv").read_bytes()).hexdigest()
    for expected_text in ("<h1>PD model 7</h1>", "For the file", digest, "in 2,000 groups"):
        assert expected_text in report_html


@pytest.mark.slow
def test_report_table_matches_saved_calibrator(check_cli, cli):
    assert (
        cli("fit data.csv --score p --label y --method platt --mean 0.05 --report r.html").exit_code
        == 0
    )
    report_html = Path("r.html").read_text(encoding="utf-8")
    table = report_html.partition("The map as a table")[2].partition("</table>")[0]
    raw_percentages, calibrated_percentages = np.array(
        re.findall(r">([\d.]+)%</th>\s*<td>([\d.]+)%", table), float
    ).T
    np.testing.assert_allclose(
        100 * cb.load("cal.json").transform(raw_percentages / 100),
        calibrated_percentages,
        atol=0.051,
    )
    assert "shifted to a mean of 0.05" in report_html
