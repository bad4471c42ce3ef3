"""Tests that the SQL and ONNX exports match segments of every dtype as `transform` does."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from segment_data import (
    SEGMENT_COLUMNS,
    compute_expected_probabilities,
    fit_per_group,
    make_segment_frame,
    parametrize_segment_columns,
)
from support import import_onnxruntime

import calibrant as cb
from calibrant.exceptions import InputWarning

SQL_TYPES = {
    "integers": "BIGINT",
    "floats": "DOUBLE PRECISION",
    "float32": "REAL",
    "booleans": "BOOLEAN",
    "decimals": "DECIMAL(9, 3)",
    "dates": "TIMESTAMP",
    "timestamps": "TIMESTAMP",
    "subsecond-timestamps": "TIMESTAMP",
    "tz-aware": "TIMESTAMPTZ",
}


@pytest.mark.parametrize("name", SEGMENT_COLUMNS)
@pytest.mark.parametrize("fit_dtype", ["typed", "text"])
def test_to_sql_matches_segments_in_text_and_typed_columns(name, fit_dtype, database):
    rows = make_segment_frame(SEGMENT_COLUMNS[name])
    text_rows = rows.cast({"g": str})
    sql = fit_per_group(rows if fit_dtype == "typed" else text_rows).to_sql("p", database.dialect)
    columns = {"p": rows["p"][:3], "g": text_rows["g"][:3]}
    assert_allclose(database(sql, columns), compute_expected_probabilities(rows)[:3])
    lacks_type = database.dialect == "sqlite" or (database.dialect, name) == ("mysql", "tz-aware")
    if name in SQL_TYPES and not lacks_type:
        assert_allclose(
            database(sql, columns, casts={"g": SQL_TYPES[name]}),
            compute_expected_probabilities(rows)[:3],
        )


@pytest.mark.parametrize("name", ["integers", "floats", "tz-aware"])
def test_to_sql_uses_shared_curve_for_unknown_segments(name, database):
    cal = fit_per_group(make_segment_frame(SEGMENT_COLUMNS[name]))
    unknown_segments = ["north", "7a", "", "2024", "2025-01-01", None]
    actual = database(cal.to_sql("p", database.dialect), {"p": [0.5] * 6, "g": unknown_segments})
    assert_allclose(actual, cal.transform([0.5] * 6, groups=[None] * 6))


def run_onnx(cal, p, groups):
    session = import_onnxruntime().InferenceSession(cal.to_onnx().SerializeToString())
    return session.run(None, {"scores": p.to_numpy(), "groups": groups})[0]


@parametrize_segment_columns
def test_to_onnx_matches_segments_formatted_with_str(values):
    rows = make_segment_frame(values)
    groups = np.array([str(value) for value in rows["g"].to_numpy()], object)
    if isinstance(values.dtype, pl.Datetime):
        groups = np.array([str(timestamp) for timestamp in rows["g"].to_numpy().tolist()], object)
    groups = rows["g"].to_numpy() if values.dtype.is_integer() else groups
    assert_allclose(
        run_onnx(fit_per_group(rows), rows["p"], groups), compute_expected_probabilities(rows)
    )


def test_exports_match_multi_column_segments(database):
    rows = make_segment_frame(SEGMENT_COLUMNS["unnormalized-text"]).with_columns(
        h=pl.int_range(1500) % 2
    )
    cal = cb.PerGroup(cb.PlattScaling()).fit(rows["p"], rows["y"], groups=rows[["g", "h"]])
    rows = rows[:7].with_columns(h=pl.Series([0.0, 1, 0, 1, 0, 1, 5]))
    with pytest.warns(InputWarning, match="1 of 7 rows"):
        p = cal.transform(rows["p"], groups=rows[["g", "h"]])
    assert_allclose(database(cal.to_sql("p", database.dialect), rows.to_dict()), p)
    assert_allclose(run_onnx(cal, rows["p"], rows[["g", "h"]].cast(str).to_numpy()), p)
