"""Tests of label sources: a separate file, event counts, multilabel data and a class named NA."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import support
from numpy.testing import assert_allclose

import calibrant as cb

JOIN_OPTIONS = "p.csv --score p --label y --labels y.csv"


def assert_saved_calibrator_matches(p, y):
    assert_allclose(cb.load("cal.json").transform(p), cb.AutoCalibration().fit_transform(p, y))


@pytest.mark.parametrize(
    ("format_score_id", "format_label_id"),
    [
        (str, lambda i: f"{i}.0"),
        (lambda i: f"{i:05}", str),
        (lambda i: str(2**70 + i), lambda i: f" {2**70 + i}"),
        (lambda i: f"1234567.{i:04}1", lambda i: f"1234567.{i:04}10"),
        (lambda i: f"case {i}", lambda i: f"case {i} "),
    ],
)
def test_labels_are_joined_by_id(cli, format_score_id, format_label_id):
    p, y = support.make_binary_data(400)
    pl.DataFrame({"id": list(map(format_score_id, range(400))), "p": p})[5:].write_csv("p.csv")
    pl.DataFrame({"id": list(map(format_label_id, range(400))), "y": y})[:-3].reverse().write_csv(
        "y.csv"
    )
    for command in ("fit", "check", "compare --method platt"):
        summary_line = cli(f"{command} {JOIN_OPTIONS} --on id").out.splitlines()[0]
        assert summary_line.endswith(
            "392 rows of p.csv; 3 more left out for a missing label (no match in the label file); "
            "no score matches 5 rows of the label file"
        )
    assert_saved_calibrator_matches(p[5:-3], y[5:-3])


def test_positional_join_allows_same_name_for_score_and_label(cli):
    p, y = support.make_binary_data(400)
    pl.DataFrame({"id": range(400), "target": p}).write_csv("p.csv")
    pl.DataFrame({"id": range(400), "target": y}).write_parquet("y.parquet")
    out = cli("fit p.csv --score target --label target --labels y.parquet").out
    assert "target; the positive class is 1" in out
    assert_saved_calibrator_matches(p, y)


@pytest.mark.parametrize(
    ("scores", "labels", "options", "message"),
    [
        ("1,.2 2,.7", "2,1 1,0", "", "join them with --on id"),
        (
            "1,.2 2,.7",
            "1,0",
            "",
            "has 2 rows and y.csv has 1, so they cannot be matched by position; pass an id",
        ),
        ("1,.2", "1,0 2,1", "", "has 1 rows and y.csv has 2"),
        ("1,.2 2,.7", "1,0 1.0,1", "--on id", "y.csv, line 3, column 'id': '1.0' is a duplicate"),
        ("1,.2 1,.7", "1,0 2,1", "--on id", "p.csv, line 3, column 'id': '1' is a duplicate"),
        ("1,.2 2,.7", "3,0 4,1", "--on id", "no 'id' of p.csv is in y.csv"),
        ("1,.2 2,.7", "1,0 2,1", "--on id -o y.csv", "y.csv"),
        ("1,.2 2,.7 3,.1 4,.1", "4,0 3,1 2,x 1,0", "--on id", "y.csv, column 'y', in the row for"),
    ],
)
def test_invalid_join_is_rejected(cli, scores, labels, options, message):
    Path("p.csv").write_text("\n".join(["id,p", *scores.split()]))
    Path("y.csv").write_text(content := "\n".join(["id,y", *labels.split()]))
    result = cli(f"fit {JOIN_OPTIONS} {options}")
    assert result.exit_code == 2
    assert message in result.err
    assert Path("y.csv").read_text() == content


def test_join_rejects_float_ids_with_precision_loss(cli):
    pl.DataFrame({"id": [2.0**60, 1.0], "p": [0.2, 0.7]}).write_parquet("p.parquet")
    pl.DataFrame({"id": [2**60, 1], "y": [0, 1]}).write_csv("y.csv")
    assert (
        "too large for an exact floating-point id"
        in cli("fit p.parquet --score p --label y --labels y.csv --on id").err
    )


@pytest.mark.parametrize("command", ["check", "compare --method platt,isotonic"])
def test_event_counts_match_expanded_rows(cli, command):
    p, events, n = [0.13, 0.31, 0.5, 0.62, 0.9], [0, 40, 0, 51, 20], [30, 100, 0, 90, 20]
    pl.DataFrame({"p": p, "e": events, "n": n}).write_csv("grouped.csv")
    y = np.concatenate([np.arange(count) < e for e, count in zip(events, n, strict=True)])
    pl.DataFrame({"p": np.repeat(p, n), "y": y.astype(int)}).write_csv("rows.csv")
    for name, values in (("p", p), ("e", events), ("n", n)):
        np.save(name, values)
    expected = cli(f"{command} rows.csv --score p --label y").out.split("\n\n")[1:]
    for input_options in (
        "grouped.csv --score p --events e --counts n",
        "p.npy --events e.npy --counts n.npy",
    ):
        assert cli(f"{command} {input_options}").out.split("\n\n")[1:] == expected != []
        assert cli(f"fit {input_options} -o cal.json").exit_code == 0
        assert_saved_calibrator_matches(np.repeat(p, n), y)


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        (
            "11,10",
            "--events e --counts n",
            "line 3, column 'e': '11.0' exceeds the number of cases in 'n'",
        ),
        ("0.5,10", "--events e --counts n", "use --label for a rate"),
        ("1,-2", "--events e --counts n", "column 'n'"),
        ("1,10", "--events e", "--events needs --counts"),
        ("1,10", "--events e --counts n --label e", "remove --label"),
        ("5,10", "--label e --counts n", "--events e"),
    ],
)
def test_invalid_event_counts_are_rejected(cli, row, options, message):
    Path("rows.csv").write_text(f"p,e,n\n0.2,2,10\n0.7,{row}\n0.9,9,10\n")
    assert message in cli(f"check rows.csv --score p {options}").err


def test_events_can_refer_to_first_score_column(cli):
    Path("rows.csv").write_text("bad,good,e,n\n0.2,0.8,20,100\n0.7,0.3,70,100\n")
    result = cli("check rows.csv --score bad,good --events e --counts n --classes 1,0 --json")
    assert json.loads(result.out)["ece"] == pytest.approx(0, abs=1e-12)


def make_multilabel_logits():
    rng = np.random.default_rng(0)
    z = rng.normal(0, 2, (2000, 3))
    return z, (rng.random(z.shape) < 1 / (1 + np.exp(-z * [1, 1, 0.3]))).astype(int)


def test_commands_handle_multilabel_arrays(cli):
    z, y = make_multilabel_logits()
    np.save("z", z)
    np.save("y", y)
    assert "multilabel" in cli("fit z.npy --label y.npy").out
    assert cli("apply cal.json z.npy -o p.npy").exit_code == 0
    assert_allclose(np.load("p.npy"), cb.PerLabel().fit(z, y).transform(z))
    assert "multilabel" in cli("compare z.npy --label y.npy").err
    assert "--report needs one outcome" in cli("check z.npy --label y.npy --report r.html").err


def test_multilabel_columns_are_matched_by_name(cli):
    z, y = make_multilabel_logits()
    table = pl.DataFrame(z, ["z_a", "z_b", "z_c"]).hstack(pl.DataFrame(y, list("abc")))
    table.write_csv("rows.csv")
    input_options = "rows.csv --score z_a,z_b,z_c --label c,a,b"
    assert "a for z_a, b for z_b, c for z_c; multilabel" in cli(f"fit {input_options}").out
    assert cli("apply cal.json rows.csv -o new.csv").exit_code == 0
    assert_allclose(pl.read_csv("new.csv")[:, 6:], cb.PerLabel().fit(z, y).transform(z))
    result = cli(f"check {input_options} --json --strict")
    statuses = {entry["name"]: entry["status"] for entry in json.loads(result.out)["labels"]}
    assert statuses == {"a": "fine", "b": "fine", "c": "off"}
    assert (result.exit_code, result.err.splitlines()[-1]) == (
        1,
        'failed: for label c, the verdict is "off"',
    )
    assert "\nc      off " in cli(f"check {input_options}").out


def test_invalid_one_hot_labels_require_multilabel_option(cli):
    z, y = support.make_multiclass_data(400, n_classes=3)
    one_hot = np.eye(3, dtype=int)[y]
    one_hot[7:400:50] = 1
    np.save("z", np.log(z) + 3)
    np.save("y", one_hot)
    err = cli("fit z.npy --label y.npy").err
    assert "y.npy, row 7: the row sums to 3" in err
    assert "--multilabel" in err
    assert "each of 3 labels" in cli("fit z.npy --label y.npy --multilabel").out


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl", "xlsx"])
@pytest.mark.parametrize(
    ("classes", "options"),
    [
        (["APAC", "EU", "NA"], "--score a,b,c --classes APAC,EU,NA"),
        (["APAC", "EU", "NA"], "--score p_APAC,p_EU,p_NA"),
        (["1", "2", "None"], "--score a,b,c --classes 1,2,None"),
        (["EU", "NA"], "--score a --pos-label NA"),
        (["alt", "null"], "--score P(alt),P(null)"),
    ],
)
def test_named_class_is_not_parsed_as_missing_value(cli, classes, options, suffix):
    z, y = support.make_multiclass_data(300, n_classes=len(classes))
    names = options.split()[1].split(",")
    table = pl.DataFrame(z[:, -len(names) :], names)
    table = table.with_columns(y=pl.Series([None, "n/a", *np.array(classes)[y[2:]].tolist()]))
    writers = {"jsonl": "ndjson", "xlsx": "excel"}
    getattr(table, f"write_{writers.get(suffix, suffix)}")(f"rows.{suffix}")
    assert "298 rows" in cli(f"fit rows.{suffix} --label y {options}").out
    assert cb.load("cal.json").score_classes_.tolist() == classes
