"""Tests that each Arrow type in a Parquet file is converted, or rejected with its column name."""

import json
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose
from support import make_binary_data, make_multiclass_data

import calibrant as cb

P, Y = make_binary_data()
UTC_TIMESTAMP = datetime(2024, 1, 31, 21, tzinfo=UTC)
LOCAL_TIMESTAMP_TEXT = "2024-02-01 02:30:00.000000+05:30"
OFFSET_TIMESTAMP = pa.timestamp("us", "+05:30")
LONG_DECIMAL = "1234567890123456789012345678901234567890.5"

# Arrow type -> (input value, expected JSON Lines value).
SCALAR_TYPES = {
    OFFSET_TIMESTAMP: (UTC_TIMESTAMP, LOCAL_TIMESTAMP_TEXT),
    pa.decimal256(10, 2): (Decimal("1.25"), "1.25"),
    pa.decimal256(50, 1): (Decimal(LONG_DECIMAL), LONG_DECIMAL),
    pa.json_(): ('{"a": 1}', '{"a": 1}'),
}
NESTED_TYPES = {
    pa.list_view(pa.float64()): ([1.5, 2.5], [1.5, 2.5]),
    pa.large_list_view(pa.list_view(pa.int64())): ([[1], [], None], [[1], [], None]),
    pa.list_(OFFSET_TIMESTAMP): ([UTC_TIMESTAMP], [LOCAL_TIMESTAMP_TEXT]),
    pa.struct({"t": OFFSET_TIMESTAMP, "n": pa.int8()}): (
        (UTC_TIMESTAMP, 1),
        {"t": LOCAL_TIMESTAMP_TEXT, "n": 1},
    ),
    pa.map_(pa.string(), pa.int64()): ([("a", 1)], {"a": 1}),
    pa.map_(pa.int64(), pa.string()): ([(1, "a")], [{"key": 1, "value": "a"}]),
    pa.map_(pa.string(), OFFSET_TIMESTAMP): (
        [("a", UTC_TIMESTAMP)],
        [{"key": "a", "value": LOCAL_TIMESTAMP_TEXT}],
    ),
}
TYPES = SCALAR_TYPES | NESTED_TYPES


@pytest.fixture
def apply_to_column(cli):
    """Return a function that runs `apply` on a Parquet file with `array` as column "extra"."""

    def run_apply(array, suffix, metadata=None):
        cb.PlattScaling().fit(P, Y).save("cal.json")
        table = pa.table({"p": P[: len(array)]})
        table = table.append_column(pa.field("extra", array.type, metadata=metadata), array)
        pq.write_table(table, "data.parquet")
        return cli(f"apply cal.json data.parquet --score p -o out.{suffix}")

    return run_apply


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_json_lines_and_parquet_output_support_all_types(dtype, apply_to_column):
    value, expected = TYPES[dtype]
    array = pa.array([value, None, value], dtype)
    assert apply_to_column(array, "jsonl").exit_code == 0
    lines = Path("out.jsonl").read_text().splitlines()
    assert [json.loads(line)["extra"] for line in lines] == [expected, None, expected]
    assert apply_to_column(array, "parquet").exit_code == 0
    assert pq.read_table("out.parquet")["extra"].equals(pq.read_table("data.parquet")["extra"])


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_csv_and_xlsx_write_text_and_csv_rejects_nested_types(dtype, suffix, apply_to_column):
    value, expected = TYPES[dtype]
    result = apply_to_column(pa.array([value], dtype), suffix)
    if suffix == "csv" and dtype in NESTED_TYPES:
        assert "cannot store the column 'extra'" in result.err
        return
    assert result.exit_code == 0, result.err
    read_output = pl.read_csv if suffix == "csv" else pl.read_excel
    (actual,) = read_output(f"out.{suffix}", infer_schema_length=0)["extra"]
    assert actual == str(expected)


def test_json_lines_rejects_nested_infinity(apply_to_column):
    array = pa.array([[("a", [np.inf])]], pa.map_(pa.string(), pa.list_(pa.float64())))
    assert "cannot store the infinities in 'extra'" in apply_to_column(array, "jsonl").err


def test_fixed_offset_timestamp_preserves_nanoseconds(apply_to_column):
    apply_to_column(pa.array([123_456_789], pa.timestamp("ns", "+05:30")), "csv")
    assert "1970-01-01 05:30:00.123456789+05:30" in Path("out.csv").read_text()


def test_unregistered_string_extension_type_is_written_as_text(apply_to_column):
    metadata = {"ARROW:extension:name": "example.wkt", "ARROW:extension:metadata": ""}
    assert apply_to_column(pa.array(["POINT (1 2)"]), "csv", metadata).exit_code == 0
    assert pl.read_csv("out.csv")["extra"].to_list() == ["POINT (1 2)"]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "xlsx"])
@pytest.mark.parametrize(
    "array",
    [
        pa.array([[("a", b"\xff")]], pa.map_(pa.string(), pa.binary())),
        pa.array([[b"\xff"]], pa.list_view(pa.binary())),
        pa.array([0], pa.timestamp("us", "Mars/Olympus")),
        pa.array([2**31 - 1], pa.date32()),  # DuckDB's infinity
        pa.array([[2**63 - 1]], pa.list_(pa.timestamp("us"))),
    ],
    ids=lambda array: str(array.type),
)
def test_unserializable_type_error_names_column(array, suffix, apply_to_column):
    result = apply_to_column(array, suffix)
    assert result.exit_code == 2
    assert "'extra'" in result.err
    assert not Path(f"out.{suffix}").exists()


@pytest.mark.parametrize("dtype", [pl.Int128, pl.List(pl.UInt128)])
def test_int128_error_names_column(dtype, cli):
    ids = pl.Series([None] * len(P), dtype=dtype)
    pl.DataFrame({"p": P, "y": Y, "id": ids}).write_parquet("data.parquet")
    assert "the column 'id' has the type" in cli("check data.parquet --score p --label y").err


def test_converted_types_work_as_input_columns(cli):
    p, y = make_multiclass_data()
    table = {
        "lists": pa.array(p.tolist(), pa.list_view(pa.float64())),
        "y": y,
        "score": pa.array([Decimal(f"{x:.6f}") for x in P], pa.decimal256(50, 20)),
        "label": pa.array(np.array(["false", "true"])[Y].tolist(), pa.json_()),
        "t": pa.array([UTC_TIMESTAMP] * len(P), OFFSET_TIMESTAMP),
    }
    pq.write_table(pa.table(table), "data.parquet")
    assert cli("fit data.parquet --score lists --label y --method temperature").exit_code == 0
    assert_allclose(
        cb.load("cal.json").temperature_, cb.TemperatureScaling().fit(p, y).temperature_
    )
    result = cli("monitor data.parquet --score score --label label --time t --period month --json")
    (period,) = json.loads(result.out)["periods"]
    assert period["name"] == "2024-02"
