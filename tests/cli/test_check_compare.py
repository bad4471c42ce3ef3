"""Tests of `calibrant check` and `calibrant compare`: output, exit codes and reports."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy.special import expit, logit
from support import make_binary_data

import calibrant as cb

P, Y = make_binary_data(4000)
COLUMNS = {
    "p": P,
    "z": logit(P),
    "true": expit(0.6 * logit(P) + 0.3),
    "points": np.round(600 + 40 * logit(P)),
    "y": Y,
    "w": np.arange(4000) % 3,
    "<i>site": ["a", "b"] * 2000,
    "patient": np.arange(4000) // 4,
}


@pytest.fixture
def cli_with_data(cli):
    pl.DataFrame(COLUMNS).write_csv("data.csv")
    return lambda command, options: cli(f"{command} data.csv --label y {options}")


@pytest.mark.parametrize("score_column", ["p", "z"])
def test_check_output_matches_diagnose(cli_with_data, score_column):
    expected = cb.diagnose(Y, P, COLUMNS["w"], COLUMNS["<i>site"])
    options = f"--score {score_column} --weight w --by <i>site"
    assert cli_with_data("check", options).out.endswith(f"{expected}\n")
    exit_code, out, _ = cli_with_data("check", f"{options} --json")
    actual = json.loads(out)
    assert (exit_code, actual["verdict"]) == (0, expected.verdict)
    assert actual["segments"][0]["slope"] == pytest.approx(expected.segments[0].slope._asdict())


def test_compare_output_matches_library(cli_with_data):
    expected = cb.compare(P, Y, cv=3, groups=COLUMNS["patient"], methods=["beta", "platt"])
    options = "--score p --cv 3 --groups patient --method beta,platt"
    actual = json.loads(cli_with_data("compare", f"{options} --json").out)
    assert [r["log_loss"] for r in actual["results"]] == pytest.approx(
        [r.log_loss for r in expected.results], rel=1e-3
    )
    assert "each group in one fold" in cli_with_data("compare", options).out


@pytest.mark.parametrize(
    ("command", "threshold_option"),
    [
        ("check", "--max-ece 0.04"),
        ("check", "--max-ici 0.04"),
        ("check", "--strict"),
        ("compare", "--max-gain 0.01 --method platt"),
    ],
)
def test_failure_threshold_sets_exit_code(cli_with_data, command, threshold_option):
    assert cli_with_data(command, f"--score true {threshold_option}").exit_code == 0
    exit_code, out, err = cli_with_data(command, f"--score p {threshold_option} --json")
    assert (exit_code, json.loads(out)["passed"]) == (1, False)
    assert "failed: " in err


@pytest.mark.parametrize(
    ("command", "options", "expected_text"),
    [
        ("check", "--score p --by <i>site --strict", "&lt;i&gt;site"),
        ("compare", "--score points", "These scores only rank"),
        ("fit", "--score p --method platt --by <i>site", "platt by segment"),
    ],
)
def test_report_is_written_even_if_check_fails(cli_with_data, command, options, expected_text):
    assert cli_with_data(command, f"{options} --report r.html").exit_code == ("--strict" in options)
    report_html = Path("r.html").read_text(encoding="utf-8")
    assert expected_text in report_html
    assert "Methods compared" in report_html


@pytest.mark.parametrize(
    ("command", "options", "expected_text"),
    [
        ("check", "--score points", "needs probabilities"),
        ("check", "--score p --max-ece nan", "from 0 to 1"),
        ("check", "--score p --max-ici 5", "from 0 to 1"),
        ("check", "--score p --report data.csv", "also an input file"),
        ("compare", "--score points --max-gain 0.1", "undefined for --scale score"),
        ("compare", "--score p --method magic", "unknown"),
    ],
)
def test_check_and_compare_reject_invalid_options(cli_with_data, command, options, expected_text):
    exit_code, out, err = cli_with_data(command, options)
    assert (exit_code, out) == (2, "")
    assert expected_text in err
