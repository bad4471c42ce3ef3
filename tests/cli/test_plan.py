"""Tests of `calibrant plan`."""

import json
from pathlib import Path

import numpy as np
import pytest

import calibrant as cb

RISKS, COUNTS, WEIGHTS = [0.02, 0.1, 0.4], [700, 200, 100], [1, 2, 5]


@pytest.fixture(autouse=True)
def cohort(cli):
    Path("a.csv").write_text(
        "risk;pct;n;w;same\n0,02;2,1;700;1;0,1\n0,1;3;200;2;0,1\n0,4;4;100;5;0,1\n"
    )


def test_plan_json_matches_library(cli):
    options = "--counts n --weight w --oe-width 0.3 --slope-width none --auc-width 0.05 --json"
    expected = cb.plan_sample_size(
        RISKS, oe_width=0.3, slope_width=None, auc_width=0.05, counts=COUNTS, sample_weight=WEIGHTS
    )
    assert json.loads(cli(f"plan a.csv --score risk {options}").out) == expected.to_dict()


def test_plan_reads_npy_file(cli):
    np.save("p.npy", RISKS)
    assert str(cb.plan_sample_size(RISKS)) in cli("plan p.npy").out


def test_plan_counts_missing_scores_and_ignores_missing_labels(cli):
    Path("b.csv").write_text("id,risk,died\n1,2%,\n2,NA,\n3,10%,\n4,40%,\n")
    result = json.loads(cli("plan b.csv --score risk --json").out)
    assert result["dropped_rows"] == {"missing_score": 1} and "missing score" in result["verdict"]
    assert result["row_count"] == cb.plan_sample_size(RISKS).row_count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "--score is required"),
        ("--score same", "--slope-width none"),
        ("--score pct", "--scale percent"),
        ("--score n", "needs probabilities"),
        ("--score risk,same", "2 columns"),
        ("--score pct --scale probability", "line 2"),
        ("--score risk --oe-width 0", "--oe-width 0 must be"),
        ("--score risk --auc-width wide", "or none"),
    ],
)
def test_plan_rejects_invalid_input(cli, options, message):
    result = cli(f"plan a.csv {options}")
    assert result.exit_code == 2 and message in result.err
