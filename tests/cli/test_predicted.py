"""Tests of `--predicted`, and of the error for top-label confidences passed without it."""

import json

import numpy as np
import polars as pl
import pytest

import calibrant as cb

INPUT_OPTIONS = "rows.csv --score score --label gold"


def make_confidence_data(classes, row_count=600):
    rng = np.random.default_rng(1)
    score, predicted_labels = (
        rng.uniform(0.5, 1, row_count),
        rng.integers(0, len(classes), row_count),
    )
    is_correct = rng.random(row_count) < score
    true_labels = np.where(
        is_correct,
        predicted_labels,
        (predicted_labels + rng.integers(1, len(classes), row_count)) % len(classes),
    )
    class_names = np.array(classes)
    return pl.DataFrame(
        {"out": class_names[predicted_labels], "score": score, "gold": class_names[true_labels]}
    ), is_correct


@pytest.mark.parametrize(
    ("classes", "options"),
    [
        ([0, 1], ""),
        ([0, 1, 2], ""),
        (["NEG", "POS"], ""),
        (["NEG", "POS"], "--pos-label POS"),
        (["NEG", "POS"], "--pos-label POS --scale probability"),
        (list("aAtyfn"), ""),
    ],
)
def test_confidence_error_suggests_predicted_option(cli, classes, options):
    table, is_correct = make_confidence_data(classes)
    table.write_csv("rows.csv")
    for command in ("fit", "check", "compare --method platt"):
        result = cli(f"{command} {INPUT_OPTIONS} {options}")
        assert result.exit_code == 2
        assert "--predicted out" in result.err
        out = cli(f"{command} {INPUT_OPTIONS} {options} --predicted out").out
        assert "gold; the outcome is whether it equals the predicted class, out" in out
    assert cli("apply cal.json rows.csv -o new.csv").exit_code == 0
    expected = cb.AutoCalibration().fit_transform(table["score"], is_correct)
    np.testing.assert_allclose(pl.read_csv("new.csv")["score_calibrated"], expected)


@pytest.mark.parametrize(
    ("true_labels", "predicted_labels"),
    [(["1.0", "0.0"], [1, 0]), (["TRUE", "no"], [1, 0]), ([" Cat", "DOG"], ["cat", "dog"])],
)
def test_predicted_and_true_labels_are_normalized(cli, true_labels, predicted_labels):
    table, is_correct = make_confidence_data([0, 1])
    table.with_columns(
        pl.col("gold").replace_strict([0, 1], true_labels),
        pl.col("out").replace_strict([0, 1], predicted_labels),
    ).write_csv("rows.csv")
    actual = json.loads(cli(f"check {INPUT_OPTIONS} --predicted out --json").out)
    assert actual["events"] == is_correct.sum()


def test_na_class_is_dropped_unless_passed_in_classes(cli):
    table, _ = make_confidence_data(["EU", "APAC", "NA"])
    table.write_csv("rows.csv")
    assert "more left out" in cli(f"check {INPUT_OPTIONS} --predicted out").out
    assert "600 rows" in cli(f"check {INPUT_OPTIONS} --predicted out --classes APAC,EU,NA").out


@pytest.mark.parametrize("predicted_expression", [pl.col("out") + 1, pl.format("class {}", "out")])
def test_mismatched_class_names_are_rejected(cli, predicted_expression):
    make_confidence_data([0, 1, 2])[0].with_columns(out=predicted_expression).write_csv("rows.csv")
    assert "use the same class names" in cli(f"check {INPUT_OPTIONS} --predicted out").err
    assert "--predicted" in cli(f"check {INPUT_OPTIONS}").err


@pytest.mark.parametrize("min_score", [0, 0.5])
def test_positive_class_probabilities_are_not_detected_as_confidences(cli, min_score):
    rng = np.random.default_rng(2)
    score = rng.uniform(min_score, 1, 2000)
    true_labels = rng.random(2000) < score
    extra_columns = {
        "pred": score > 0.5,
        "strict_pred": score > 0.8,
        "member": rng.random(2000) < 0.5,
    }
    extra_columns["old_pred"] = score + rng.normal(0, 0.3, 2000) > 0.75
    table = pl.DataFrame(
        {"score": score, "gold": true_labels, "label_copy": true_labels, **extra_columns}
    )
    table.with_columns(pl.col(pl.Boolean).cast(int)).write_csv("rows.csv")
    assert "the positive class is 1" in cli(f"check {INPUT_OPTIONS}").out


def test_predicted_none_disables_confidence_detection(cli):
    make_confidence_data([0, 1])[0].write_csv("rows.csv")
    assert "--predicted none" in cli(f"check {INPUT_OPTIONS}").err
    assert "the positive class is 1" in cli(f"check {INPUT_OPTIONS} --predicted none").out


def test_predicted_column_can_be_segment_column(cli):
    make_confidence_data(["a", "b"])[0].write_csv("rows.csv")
    assert "each of 2 segments" in cli(f"fit {INPUT_OPTIONS} --predicted out --by out").out


def test_predicted_accepts_npy_file(cli):
    table, is_correct = make_confidence_data([0, 1, 2])
    for column in table:
        np.save(column.name, column.to_numpy())
    actual = json.loads(cli("check score.npy --label gold.npy --predicted out.npy --json").out)
    assert actual["events"] == is_correct.sum()
