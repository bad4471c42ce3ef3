"""Tests of `calibrant export`."""

import duckdb
import polars as pl
import pytest
from export_data import make_segment_data
from numpy.testing import assert_allclose
from support import import_onnxruntime, make_binary_data, make_multiclass_data

import calibrant as cb


def test_export_sql_uses_fitted_column_names(cli):
    p, y, groups = make_segment_data()
    pl.DataFrame({"my score": p, "y": y, "region": groups.tolist()}).write_parquet("data.parquet")
    assert (
        cli("fit data.parquet --label y --by region -o cal.json --score", "my score").exit_code == 0
    )
    sql = cli("export cal.json --to sql --dialect duckdb").out
    actual = duckdb.sql(f"SELECT {sql} AS p FROM 'data.parquet'").fetchnumpy()["p"]
    assert_allclose(actual, cb.load("cal.json").transform(p, groups=groups), rtol=0, atol=1e-9)


def test_export_onnx_matches_transform(cli):
    p, y = make_multiclass_data()
    cal = cb.TemperatureScaling().fit(p, y)
    cal.save("cal.json")
    assert cli("export cal.json --to onnx -o cal.onnx").exit_code == 0
    (actual,) = import_onnxruntime().InferenceSession("cal.onnx").run(None, {"scores": p})
    assert_allclose(actual, cal.transform(p), rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("make_data", "options", "message"),
    [
        (make_binary_data, "--to sql -o out", "--score"),
        (make_binary_data, "--to sql --score p --dialect excel -o out", "dialect='excel'"),
        (make_multiclass_data, "--to sql -o out", "binary"),
        (make_binary_data, "--to onnx -o cal.onnx.gz", "remove the suffix .gz"),
        (make_binary_data, "--to onnx -o cal.json", "is also an input file"),
    ],
)
def test_export_error_is_one_line_and_writes_no_file(make_data, options, message, cli, tmp_path):
    cb.PlattScaling().fit(*make_data()).save("cal.json")
    result = cli(f"export cal.json {options}")
    assert (result.exit_code, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err
    assert [path.name for path in tmp_path.iterdir()] == ["cal.json"]
