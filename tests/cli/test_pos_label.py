"""Tests that `--pos-label` selects one class against any number of others."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import calibrant as cb
from calibrant.exceptions import InvalidInputError

INPUT_OPTIONS = "--score risk --label status"
LABEL_SETS = pytest.mark.parametrize(
    "labels", [["0", "1", "2"], ["alive", "Relapse", "died"], ["no", "Yes", "maybe"]]
)


def make_table(labels, codes, week=0):
    return pd.DataFrame({"risk": 0.25, "status": np.array(labels)[codes], "week": week})


@LABEL_SETS
def test_competing_event_is_negative(cli, labels):
    make_table(labels, [1, 0, 2, 0] * 25).to_csv("rows.csv", index=False)
    assert cli(f"check rows.csv {INPUT_OPTIONS}").exit_code == 2
    options = f"rows.csv {INPUT_OPTIONS} --pos-label {labels[1]}"
    result = json.loads(cli(f"check {options} --json").out)
    assert (result["rows"], result["observed"]) == (100, 0.25)
    assert cli(f"fit {options} --method intercept -o cal.json").exit_code == 0
    assert_allclose(cb.load("cal.json").transform([0.25]), 0.25, atol=0.01)
    assert cli(f"compare {options} --method platt").exit_code == 0
    assert cli(f"monitor {options} --time week").exit_code == 0


@LABEL_SETS
def test_update_accepts_any_subset_of_negative_labels(cli, labels):
    periods = [[0, 0, 0, 1], [0, 1, 2, 2], [0, 2, 2, 0], [0, 1, 0, 0], [2, 2, 2, 2]]
    expected = cb.OnlineCalibration()
    for week, codes in enumerate(periods):
        table = make_table(labels, codes * 10, week)
        table.to_csv("rows.csv", index=False)
        fit_command = (
            f"fit rows.csv {INPUT_OPTIONS} --pos-label {labels[1]} --time week -o cal.json"
        )
        result = cli("update cal.json rows.csv" if week else fit_command)
        assert result.exit_code == 0
        assert ("counts as negative" in " ".join(result.err.split())) == (week == 1)
        expected.partial_fit(table.risk, table.status == labels[1], time=week)
    assert_allclose(cb.load("cal.json").transform([0.25]), expected.transform([0.25]))


def test_update_rejects_third_class_without_pos_label(cli):
    make_table([0, 1], [0, 0, 0, 1] * 25).to_csv("old.csv", index=False)
    make_table([0, 1, 2], [0, 1, 2, 0] * 25, week=1).to_csv("new.csv", index=False)
    options = f"{INPUT_OPTIONS} --time week -o cal.json"
    cli(f"fit old.csv {options}")
    assert "fit again to all rows with --pos-label 1" in cli("update cal.json new.csv").err
    assert cli(f"fit old.csv new.csv {options} --pos-label 1").exit_code == 0


@pytest.mark.parametrize(
    ("labels", "expected_row_count"),
    [
        *((["ok", "fraud", marker], 75) for marker in ["?", "-", ".", "n.a.", "NA"]),
        (["-", "+", "?"], 75),
        (["+", "-", "?"], 75),
        (["-", "+", "-"], 100),
        (["-", "fraud", "-"], 100),
        (["-", "2+", "1+"], 100),
        (["none", "severe", "mild"], 100),
    ],
)
def test_missing_marker_is_dropped_unless_it_is_a_class(cli, labels, expected_row_count):
    table = make_table(labels, [1, 0, 2, 0] * 25)
    table.to_csv("rows.csv", index=False)
    output = cli(f"check rows.csv {INPUT_OPTIONS} --json --pos-label={labels[1]}").out
    result = json.loads(output)
    assert (result["rows"], result["observed"]) == (expected_row_count, 25 / expected_row_count)
    if expected_row_count == 100:
        assert cb.diagnose(table.status, table.risk, pos_label=labels[1]).observed == 0.25
        return
    assert result["dropped_rows"]["missing_label"] == 25
    for pos_label in (None, labels[1]):
        with pytest.raises(InvalidInputError, match="missing-value code"):
            cb.diagnose(table.status, table.risk, pos_label=pos_label)


def test_missing_marker_in_most_rows_does_not_make_labels_numeric(cli):
    make_table(["ok", "fraud", "?"], [0, 1, 2, 2, 2] * 20).to_csv("rows.csv", index=False)
    assert "--pos-label" in cli(f"check rows.csv {INPUT_OPTIONS}").err


@pytest.mark.parametrize(("prediction", "expected_row_count"), [("dog", 75), ("?", 100)])
def test_missing_marker_is_a_class_only_if_predicted(cli, prediction, expected_row_count):
    table = make_table(["cat", "dog", "?"], [0, 1, 2, 0] * 25)
    table.assign(guess=["cat", "cat", prediction, "dog"] * 25).to_csv("rows.csv", index=False)
    result = json.loads(cli(f"check rows.csv {INPUT_OPTIONS} --predicted guess --json").out)
    assert result["rows"] == expected_row_count
