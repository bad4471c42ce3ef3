"""Tests of `calibrant apply`: it appends calibrated columns and preserves the input data."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
import support

import calibrant as cb

READERS = {
    "csv": pl.read_csv,
    "csv.gz": pl.read_csv,
    "parquet": pl.read_parquet,
    "jsonl": pl.read_ndjson,
    "xlsx": pl.read_excel,
}
WRITERS = {
    "csv": pl.DataFrame.write_csv,
    "parquet": pl.DataFrame.write_parquet,
    "jsonl": pl.DataFrame.write_ndjson,
    "xlsx": pl.DataFrame.write_excel,
}


@pytest.fixture
def cal(cli):
    p, y = support.make_binary_data()
    calibrator = cb.PlattScaling().fit(pl.DataFrame({"p": p}), y)
    calibrator.save("cal.json")
    return calibrator


@pytest.mark.parametrize("input_format", WRITERS)
@pytest.mark.parametrize("output_format", READERS)
def test_apply_converts_between_file_formats(cli, cal, input_format, output_format):
    table = pl.DataFrame({"name": ["=a", "é, b", "c"], "p": [0.125, None, 0.875]})
    WRITERS[input_format](table, f"in.{input_format}")
    exit_code, out, err = cli(f"apply cal.json in.{input_format} -o out.{output_format}")
    assert (exit_code, err) == (0, "")
    assert "3 rows" in out
    assert "1 with no score" in out
    result = READERS[output_format](f"out.{output_format}")
    assert result.drop("p_calibrated").cast({"p": pl.Float64}).equals(table)
    expected_low, expected_high = cal.transform([0.125, 0.875])
    np.testing.assert_allclose(result["p_calibrated"], [expected_low, np.nan, expected_high], 1e-15)


def test_apply_accepts_score_and_suffix_options_and_writes_to_stdout(cli, cal):
    Path("in.csv").write_text("q,q_calibrated\n0.5,x\n")
    assert "no column 'p'" in cli("apply cal.json in.csv").err
    assert "--suffix" in cli("apply cal.json in.csv --score q").err
    expected = f"q,q_calibrated,q_2\n0.5,x,{cal.transform([0.5])[0]}\n"
    assert cli("apply cal.json in.csv --score q --suffix _2") == (0, expected, "")


def test_apply_matches_saved_columns_by_name(cli):
    z, y = support.make_multiclass_data(n_classes=3)
    table = pl.DataFrame(z, ["a", "b", "c"])
    cal = cb.IsotonicCalibration().fit(table, y)
    cal.save("cal.json")
    table.select("c", "a", "b").write_csv("in.csv")
    assert cli("apply cal.json in.csv --score C,a,b -o out.csv").exit_code == 0
    result = pl.read_csv("out.csv").select(f"{name}_calibrated" for name in "abc")
    np.testing.assert_allclose(result, cal.transform(z), 1e-12)
    assert "calibrator expects 3" in cli("apply cal.json in.csv --score a,b").err


@pytest.mark.parametrize("output_option", ["-o old.csv", "-o in.csv", "-o new.parquet", ""])
def test_apply_modifies_no_file_on_error(cli, cal, tmp_path, output_option):
    Path("in.csv").write_text("x,p\na,NA\nb,0.5\nc,3\n")
    Path("old.csv").write_text("earlier")
    original_contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    exit_code, out, err = cli(f"apply cal.json in.csv {output_option}")
    assert (exit_code, out) == (2, "")
    assert err.startswith("error: in.csv, line 4, column 'p': 3 is not a probability")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == original_contents


def test_apply_overwrites_input_only_if_it_is_the_single_data_file(cli, cal):
    for name in ("a.csv", "b.csv"):
        Path(name).write_text("p\nNA\n")
    assert "is also an input file" in cli("apply cal.json *.csv -o a.csv").err
    assert "is also an input file" in cli("apply cal.json a.csv -o cal.json").err
    assert cli("apply cal.json a.csv -o a.csv").exit_code == 0
    assert Path("a.csv").read_text() == "p,p_calibrated\nNA,\n"


def test_apply_rejects_missing_value_sentinel_in_credit_scores(cli):
    p, y = support.make_binary_data()
    pl.DataFrame({"points": (300 + 550 * p).round(), "y": y}).write_csv("data.csv")
    Path("in.csv").write_text("points\n700\n-999\n")
    assert "plain scores" in cli("fit data.csv --score points --label y").out
    error = cli("apply cal.json in.csv").err
    assert "line 3, column 'points': -999 is a common missing-value code" in error
    assert "pass --scale score" in error
    assert cli("apply cal.json in.csv --scale score").exit_code == 0
    cli("fit data.csv --score points --label y --scale score -o cal.json")
    assert cli("apply cal.json in.csv").exit_code == 0


def test_apply_uses_per_segment_calibration_maps(cli):
    rng = np.random.default_rng(0)
    p, shop = rng.uniform(0.3, 0.7, 2000), rng.integers(1, 3, 2000)
    y = rng.random(2000) < p + np.where(shop == 1, 0.25, -0.25)
    pl.DataFrame({"p": p, "y": y, "shop": shop}).write_parquet("data.parquet")
    out = cli("fit data.parquet --score p --label y --by shop --method platt").out
    assert "better" in out  # a global map gains nothing: the segment biases cancel
    Path("in.csv").write_text("Shop,p\n1.0,0.5\n2,0.5\n3,0.5\n,0.5\n")
    exit_code, _, err = cli("apply cal.json in.csv -o out.csv")
    assert (exit_code, err[:16]) == (0, "warning: 2 rows ")
    expected = cb.PerGroup(cb.PlattScaling()).fit(p, y, groups=shop)
    np.testing.assert_allclose(
        pl.read_csv("out.csv")["p_calibrated"], expected.transform([0.5] * 4, groups=[1, 2, 3, 3])
    )


def test_fit_and_apply_support_npy_files(cli, monkeypatch):
    monkeypatch.setattr("calibrant.io.arrays.MAX_BATCH_CELLS", 100)
    z, y = support.make_multiclass_data()
    z = np.asfortranarray(z, np.float32)
    np.save("z.npy", z)
    np.save("y.npy", y)
    assert "400 rows of z.npy" in cli("fit z.npy --label y.npy --method temperature").out
    assert cli("apply cal.json z.npy -o p.npy").exit_code == 0
    expected = cb.TemperatureScaling().fit(z, y).transform(z)
    np.testing.assert_allclose(np.load("p.npy"), expected, rtol=1e-5, strict=True)
    z[300, 2] = np.nan
    np.save("z.npy", z)
    assert "z.npy, row 300, column 2" in cli("apply cal.json z.npy -o p.npy").err
    assert "z.npy, row 300, column 2" in cli("fit z.npy --label y.npy -o other.json").err
    np.save("y.npy", y.astype(object))
    assert "y.npy cannot be read" in cli("fit z.npy --label y.npy -o other.json").err


@pytest.mark.parametrize(
    ("name", "scores", "method"),
    [
        ("nfl_games.csv", ["prob1"], cb.IsotonicCalibration),
        ("world_cup_matches_men.csv", ["prob1", "probtie", "prob2"], cb.TemperatureScaling),
    ],
)
def test_apply_matches_library_on_real_data(cli, shared, name, scores, method):
    path, labels = shared / "files" / name, [f"{score}_outcome" for score in scores]
    cli(f"fit --score {','.join(scores)} --label {','.join(labels)} --method {method.name}", path)
    assert cli("apply -o out.csv cal.json", path).exit_code == 0
    lines = [line.rsplit(b",", len(scores)) for line in Path("out.csv").read_bytes().splitlines()]
    assert [line[0] for line in lines] == path.read_bytes().splitlines()
    table = pl.read_csv(path, infer_schema_length=None)
    expected = method().fit_transform(table[scores].to_numpy(), table[labels].to_numpy())
    np.testing.assert_allclose([list(map(float, line[1:])) for line in lines[1:]], expected, 1e-12)


def test_pattern_does_not_mix_columns_with_calibrated_copies(cli):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (500, 3))
    table = pl.DataFrame(logits, schema=["logit_a", "logit_b", "logit_c"])
    table.with_columns(y=(logits + rng.gumbel(size=(500, 3))).argmax(axis=1)).write_csv("in.csv")
    options = "--label y --json --score"
    cli("fit in.csv --label y --score logit_* -o three.json")
    expected = cli(f"check in.csv {options} logit_*").out
    for path in ("out.csv", "out.parquet"):
        cli(f"apply three.json in.csv -o {path}")
        assert cli(f"check {path} {options} logit_*").out == expected.replace("in.csv", path)
        assert cli(f"check {path} {options} *_calibrated").exit_code == 0
    cli("apply three.json in.csv -o out.csv --suffix _new")
    assert "list the columns by name" in cli(f"check out.csv {options} logit_*").err
    assert cli(f"check out.csv {options} logit_a,logit_b,logit_c").exit_code == 0
