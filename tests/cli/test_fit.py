"""Tests of `calibrant fit`: the saved calibrator, the printed summary and the errors."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
import support
from sklearn.isotonic import IsotonicRegression
from sklearn.metrics import log_loss
from support import CALIBRATOR_CLASSES

import calibrant as cb

FIT_COMMAND = "fit data.csv --score p --label y"


@pytest.fixture
def table(cli):
    p, y = support.make_binary_data()
    rng = np.random.default_rng(1)
    frame = pl.DataFrame({"p": p, "y": y, "w": rng.random(len(p)), "n": rng.integers(0, 4, len(p))})
    frame.cast({"y": pl.Int64}).write_csv("data.csv")
    return frame


def test_fit_isotonic_matches_scikit_learn(cli, table):
    exit_code, out, err = cli(f"{FIT_COMMAND} --method isotonic")
    assert (exit_code, err) == (0, "")
    expected = IsotonicRegression().fit_transform(table["p"], table["y"])
    np.testing.assert_allclose(cb.load("cal.json").transform(table["p"]), expected, atol=1e-12)
    assert "400 rows of data.csv" in out
    assert "probability scale" in out
    assert "positive class is 1" in out
    assert f"{log_loss(table['y'], table['p']):#.4g} before" in out


@pytest.mark.parametrize("method", CALIBRATOR_CLASSES)
def test_fit_matches_library_for_each_method(cli, table, method):
    assert cli(f"{FIT_COMMAND} --method {method} --weight w --counts n").exit_code == 0
    expected = CALIBRATOR_CLASSES[method]().fit(
        table["p"], table["y"], table["w"], counts=table["n"]
    )
    cal = cb.load("cal.json")
    np.testing.assert_allclose(cal.transform(table["p"]), expected.transform(table["p"]), 1e-12)


@pytest.mark.parametrize(
    ("class_labels", "options", "positive_class"),
    [
        (["No", "YES"], "", "yes"),
        (["-1", "+1"], "", "1"),
        (["ok", "Fraud"], "--pos-label fraud", "Fraud"),
        (["2", "1"], "--pos-label 1", "1"),
        (["Y", "N"], "--pos-label N", "n"),
        (["1", "0"], "--pos-label 0", "0"),
        (["b", "a"], "--classes b,a", "a"),
    ],
)
def test_fit_resolves_positive_class(cli, table, class_labels, options, positive_class):
    table.with_columns(y=pl.Series(class_labels).gather(table["y"].cast(int))).write_csv("data.csv")
    assert (
        f"positive class is {positive_class}\n"
        in cli(f"{FIT_COMMAND} --method platt {options}").out
    )
    expected = cb.PlattScaling().fit(table["p"], table["y"])
    assert cb.load("cal.json").A_ == pytest.approx(expected.A_)  # noqa: SIM300


@pytest.mark.parametrize("label_columns", ["name", "number", "is_cat,is_ant,is_bee"])
def test_fit_accepts_multiclass_label_encodings(cli, label_columns):
    z, y = support.make_multiclass_data(n_classes=3)
    class_names = ["cat", "ant", "bee"]
    columns = dict(zip(class_names, z.T, strict=True)) | {
        "name": np.take(class_names, y),
        "number": y + 1.0,
    }
    pl.DataFrame(columns | {f"is_{n}": y == i for i, n in enumerate(class_names)}).write_csv(
        "data.csv"
    )
    assert (
        cli(
            f"fit data.csv --score cat,ant --score bee --label {label_columns} --method temperature"
        )[0]
        == 0
    )
    expected = cb.TemperatureScaling().fit(z, y).temperature_
    assert cb.load("cal.json").temperature_ == pytest.approx(expected)


@pytest.mark.parametrize(
    ("last_line", "options", "message"),
    [
        ("-1,0,1,1", "", "data.csv, line 402, column 'p': -1 is outside [0, 1]"),
        ("-1,0,1,1", "", "--scale logit"),
        ("0.5,-1,1,1", "", "data.csv, line 402, column 'y': -1 "),
        ("0.5,1,-2,1", "--weight w", "data.csv, line 402, column 'w': -2 "),
        ("0.5,1,1,1.5", "--counts n", "data.csv, line 402, column 'n': 1.5 "),
        ("", "--weight ww", "no column 'ww'; similar names are: 'w'"),
        ("", "--weight p", "selected more than once"),
        ("", "--method plat", "platt"),
        ("", "--scale odds", "--scale"),
        ("", "--colour", "--colour"),
        ("", "--pos-label 7", "--pos-label 7 is not in"),
        ("", "other.csv", "other.csv: no such file"),
        ("", "-o data.csv", "data.csv is also an input file"),
        ("", "-o nowhere/cal.json", "directory nowhere does not exist"),
    ],
)
def test_fit_error_is_one_line_and_writes_no_file(
    cli, table, tmp_path, last_line, options, message
):
    content = Path("data.csv").read_text() + last_line
    Path("data.csv").write_text(content)
    exit_code, out, err = cli(f"{FIT_COMMAND} {options}")
    assert (exit_code, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert [path.read_text() for path in tmp_path.iterdir()] == [content]


def test_fit_writes_report(cli, table):
    assert "--output and --report are both" in cli(f"{FIT_COMMAND} -o r.html --report r.html").err
    assert "Report    r.html" in cli(f"{FIT_COMMAND} --method platt --report r.html").out
    assert "400 rows of data.csv" in Path("r.html").read_text(encoding="utf-8")


def test_fit_does_not_overwrite_default_output(cli, table):
    Path("cal.json").write_text("precious")
    assert "-o cal.json" in cli(FIT_COMMAND).err
    assert Path("cal.json").read_text() == "precious"
    assert cli(f"{FIT_COMMAND} -o cal.json").exit_code == 0


def test_fit_escapes_terminal_control_codes(cli):
    Path("data.csv").write_text("a,b,y\n" + "0.4,0.6,\x1b[2Jx\n0.7,0.3,z\n" * 5)
    out = cli("fit data.csv --score a,b --label y --method platt").out
    assert "\\x1b[2Jx for a" in out


def test_fit_reports_missing_and_invalid_scores_in_real_data(cli, shared):
    flares_path = shared / "files" / "SF.FC.C1.csv"
    valid_row_count = pl.read_csv(flares_path, null_values="NA", infer_schema_length=None)[
        "AMOS"
    ].count()
    out = cli("fit --score AMOS --label rlz.C1 --method platt", flares_path).out
    assert f"{valid_row_count} rows" in out
    assert f"{731 - valid_row_count} more left out" in out
    err = cli("fit --score MCSTAT --label rlz.C1 -o other.json", flares_path).err
    assert "line 157, column 'MCSTAT': -0.01" in err
