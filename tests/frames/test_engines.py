"""Tests that `summarize` and `transform_frame` give the same results on all in-process engines."""

import datetime
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest
from engines import (
    SUMMARIZE_ARGUMENTS,
    assert_summaries_equal,
    make_edge_case_frame,
    parametrize_engines,
    to_dask_frame,
    to_polars_frame,
)
from numpy.testing import assert_allclose, assert_array_equal
from polars.testing import assert_frame_equal
from support import make_binary_data, make_multiclass_data, parametrize_methods, parametrize_tasks

import calibrant as cb
from calibrant.exceptions import InputWarning, InvalidInputError, InvalidParameterError
from calibrant.frames.summary import api as summary_api
from calibrant.validation import constants


def make_score_frame(scores):
    columns = scores.reshape(len(scores), -1).T
    return pl.DataFrame({f"p{i}": column for i, column in enumerate(columns)})


@parametrize_engines
@pytest.mark.parametrize("arguments", SUMMARIZE_ARGUMENTS)
def test_summarize_matches_polars(engine, arguments, monkeypatch):
    rows = make_edge_case_frame()
    expected = cb.summarize(rows, **arguments)
    monkeypatch.setattr(summary_api, "MAX_SLICE_ROWS", 2000)
    assert_summaries_equal(cb.summarize(engine(rows), **arguments), expected)


@parametrize_engines
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("n_bins", [10, 15, 100])
def test_summary_bins_edge_scores_like_in_memory_fit(engine, dtype, n_bins):
    edges = (np.arange(n_bins + 1) / n_bins).astype(dtype)
    p = np.concatenate([edges, np.nextafter(edges, 0), np.nextafter(edges, 1)]).repeat(7)
    y = np.random.default_rng(0).integers(2, size=len(p))
    summary = cb.summarize(engine(pl.DataFrame({"p": p, "y": y})), "p", "y")
    actual, expected = (
        cb.HistogramBinning(n_bins).fit(summary),
        cb.HistogramBinning(n_bins).fit(p, y),
    )
    assert_allclose(actual.bin_calibrations_, expected.bin_calibrations_, rtol=1e-14)


@parametrize_engines
@pytest.mark.parametrize(
    "label_dtype", [pl.Boolean, pl.Int8, pl.Float32, pl.String, pl.Categorical]
)
def test_summarize_supports_label_dtypes_and_special_column_names(engine, label_dtype):
    y = pl.Series([0, 0, 0, 1, 0, 1, 1, 1])
    y = y.replace_strict({0: "no", 1: "yes"}) if label_dtype in (pl.String, pl.Categorical) else y
    rows = pl.DataFrame(
        {"^a.b$": [300] * 4 + [800] * 4, 'cell "*': y.cast(label_dtype), "score": 0}
    )
    cal = cb.IsotonicCalibration().fit(cb.summarize(engine(rows), "^a.b$", 'cell "*'))
    assert cal.scale_ == "score"
    result = to_polars_frame(cal.transform_frame(engine(rows)))
    assert result.to_series(3)[3:5].to_list() == [0.25, 0.75]


@parametrize_engines
def test_empty_frame_can_be_summarized_merged_and_transformed(engine):
    rows = pl.DataFrame(dict(zip("py", make_binary_data(), strict=True)))
    empty_summary, full_summary = (
        cb.summarize(engine(rows[:0]), "p", "y"),
        cb.summarize(rows, "p", "y"),
    )
    assert_summaries_equal(empty_summary + full_summary, full_summary)
    with pytest.raises(InvalidInputError, match="summary is empty"):
        cb.PlattScaling().fit(empty_summary)
    result = cb.PlattScaling().fit(full_summary).transform_frame(engine(rows[:0]))
    assert to_polars_frame(result).shape == (0, 3)


@parametrize_engines
@parametrize_tasks
@pytest.mark.parametrize("dtype", [pl.Float64, pl.Float32])
def test_transform_frame_appends_columns_and_preserves_frame_type(engine, make_data, dtype):
    scores, y = make_data(5000)
    rows = make_score_frame(scores).cast(dtype)
    cal = cb.PlattScaling().fit(rows, y)
    expected = cal.transform(rows)
    is_missing = np.arange(len(y)) % 9 == 0
    is_missing[:2500] = True  # some batches contain only missing scores
    expected[is_missing] = np.nan
    input_frame = engine(
        rows.with_columns(rows["p0"].set(pl.Series(is_missing), None)).select(rows.columns[::-1])
    )
    result = cal.transform_frame(input_frame)
    cal.fit(rows, y[::-1])
    assert type(result) is type(input_frame)
    assert to_polars_frame(input_frame).width == rows.width
    output_columns = pl.DataFrame(expected, list(cal.get_feature_names_out()), nan_to_null=True)
    assert_frame_equal(
        to_polars_frame(result), to_polars_frame(input_frame).hstack(output_columns), abs_tol=1e-12
    )


@parametrize_methods
@parametrize_tasks
def test_transform_frame_supports_lazy_frames_for_all_methods(make_calibrator, make_data):
    scores, y = make_data()
    cal, rows = make_calibrator().fit(scores, y), make_score_frame(scores)
    for frame in (rows.lazy(), duckdb.connect().from_arrow(rows.to_arrow()), to_dask_frame(rows)):
        actual = to_polars_frame(cal.transform_frame(frame, score=rows.columns))[:, rows.width :]
        assert_allclose(actual.to_numpy().reshape(scores.shape), cal.transform(scores), rtol=1e-11)


@parametrize_engines
@pytest.mark.parametrize(
    "group_values", [["a", "b", None], [1, 2, None], [1.0, 2.5, None], [True, False]]
)
def test_per_group_transform_frame_uses_fitted_group_column(engine, group_values):
    p, y = make_binary_data(900)
    rows = pl.DataFrame({"p": p, "g": group_values * (900 // len(group_values))})
    y[:: len(group_values)] = 1
    summary = cb.summarize(engine(rows.with_columns(y=y)), "p", "y", by="g")
    cal = cb.PerGroup(cb.PlattScaling()).fit(summary)
    expected = cal.transform(p, groups=rows["g"])
    reference = cb.PerGroup(cb.PlattScaling()).fit(p, y, groups=rows["g"])
    assert_allclose(expected, reference.transform(p, groups=rows["g"]), atol=1e-3)
    assert_allclose(to_polars_frame(cal.transform_frame(engine(rows)))["p_calibrated"], expected)


@parametrize_engines
def test_per_label_transform_frame_calibrates_each_column(engine):
    rows = make_score_frame(np.array([make_binary_data(seed=seed)[0] for seed in range(3)]).T)
    y = np.array([make_binary_data(seed=seed)[1] for seed in range(3)]).T
    cal = cb.PerLabel(cb.PlattScaling()).fit(rows, y)
    assert_allclose(to_polars_frame(cal.transform_frame(engine(rows)))[:, 3:], cal.transform(rows))


@parametrize_engines
def test_transform_frame_rejects_out_of_range_score(engine):
    cal = cb.PlattScaling().fit(*make_binary_data())
    with pytest.raises(
        (InvalidInputError, duckdb.Error), match=r"column 'p'.*3 is not a probability"
    ):
        to_polars_frame(cal.transform_frame(engine(pl.DataFrame({"p": [0.5, None, 3.0]})), "p"))


def test_nullable_pandas_columns_are_supported():
    rows = pd.DataFrame({"p": [0.1, 0.1, 0.9, None, 0.9], "y": [0, 1, 1, 1, None]}).convert_dtypes()
    summary = cb.summarize(rows, "p", "y")
    assert summary.invalid == {"score": 1, "label": 1}
    result = cb.IsotonicCalibration().fit(summary.drop_invalid()).transform_frame(rows)
    assert_array_equal(result["p_calibrated"], [0.5, 0.5, 1, np.nan, 1])


def test_transform_frame_preserves_other_columns_and_index():
    cal = cb.PlattScaling().fit(*make_binary_data())
    rows = pd.DataFrame({"p": [0.2, 0.9], 7: ["a", None]}, index=["z", "z"])
    result = cal.transform_frame(rows, "p")
    pd.testing.assert_frame_equal(result.drop(columns="p_calibrated"), rows)
    assert_array_equal(result["p_calibrated"], cal.transform([0.2, 0.9]))

    values = [2**53 + 1, Decimal("1234567890123456789.01"), 0.1 + 0.2, float("inf"), b"\0\xff'"]
    values += [["a, b", "NULL", None, " '["], {"k": "x}"}, datetime.date(2020, 1, 1), "", True]
    connection = duckdb.connect()
    columns = ", ".join(f"? AS c{i}" for i in range(len(values)))
    connection.execute(f"CREATE TABLE t AS SELECT 0.5 AS p, uuid() AS u, {columns}", values)
    connection.execute("INSERT INTO t (p) VALUES (0.1)")
    for table in (connection.table("t"), connection.table("t").filter("p < 0.2")):
        result = cal.transform_frame(table, "p")
        assert result.types[:-1] == table.types
        assert [row[:-1] for row in result.fetchall()] == table.fetchall()


@pytest.mark.parametrize(
    ("options", "error_class", "message"),
    [
        ({}, InvalidParameterError, "column names as score="),
        ({"score": "q"}, InvalidParameterError, "score='q' is not a column"),
        ({"score": "text_label"}, InvalidInputError, "cast it"),
        ({"score": ["p", "p"]}, InvalidParameterError, "distinct columns"),
        ({"score": ["p", "y", "w"]}, InvalidInputError, "3 columns"),
        ({"score": "p", "suffix": ""}, InvalidParameterError, "already has"),
        ({"score": "p", "groups": "segment"}, InvalidParameterError, "PerGroup"),
    ],
)
def test_transform_frame_validates_arguments_eagerly(options, error_class, message):
    with pytest.raises(error_class, match=message):
        cb.PlattScaling().fit(*make_binary_data()).transform_frame(
            make_edge_case_frame().lazy(), **options
        )


@parametrize_engines
def test_multiclass_subsample_is_uniform_and_deterministic(engine, monkeypatch):
    scores, y = make_multiclass_data(20_000)
    rows = make_score_frame(scores).with_columns(y=y, row_index=np.arange(len(y)))
    arguments = {"score": rows.columns[:4], "label": "y", "by": "row_index"}
    full_calibrator = cb.TemperatureScaling().fit(cb.summarize(engine(rows), **arguments))
    assert full_calibrator.temperature_ == pytest.approx(
        cb.TemperatureScaling().fit(scores, y).temperature_
    )

    monkeypatch.setattr(constants, "MAX_IN_MEMORY_ROWS", 4000)
    with pytest.warns(InputWarning, match="seeded uniform sample of .* of the 20,000 rows"):
        first_sample, second_sample = (cb.summarize(engine(rows), **arguments) for _ in range(2))
    row_indices, repeated_indices = (
        np.ravel(s.segments.categories)[s.segments.codes] for s in (first_sample, second_sample)
    )
    assert_array_equal(row_indices, repeated_indices)
    assert_array_equal(first_sample.y, y[row_indices])
    assert_allclose(np.bincount(row_indices // 5000), 1000, atol=4 * 1000**0.5)
    cal = cb.TemperatureScaling().fit(first_sample)
    assert cal.temperature_ == pytest.approx(full_calibrator.temperature_, rel=0.1)
    assert cal.feature_names_in_.tolist() == arguments["score"]
