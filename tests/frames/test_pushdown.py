"""Tests that SQL pushdown in DuckDB and Spark has the same results and errors as `transform`."""

import re

import duckdb
import numpy as np
import polars as pl
import pytest
from engines import ENGINES, assert_summaries_equal, to_polars_frame
from export_data import SCALES, make_export_case, supports_scale
from numpy.testing import assert_allclose
from support import make_binary_data, parametrize_methods

import calibrant as cb
from calibrant.exceptions import InvalidInputError
from calibrant.frames import pushdown

to_duckdb_frame = ENGINES["duckdb"]


@pytest.fixture(params=["duckdb", pytest.param("spark", marks=pytest.mark.slow)])
def frame_factory(request):
    if request.param == "duckdb":
        return to_duckdb_frame
    spark = request.getfixturevalue("spark")
    return lambda rows: spark.createDataFrame(rows.to_arrow(compat_level=pl.CompatLevel.oldest()))


@parametrize_methods
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_pushdown_matches_transform_on_edge_case_scores(make_calibrator, dtype):
    for scale in (scale for scale in SCALES if supports_scale(make_calibrator, scale)):
        cal, x = make_export_case(make_calibrator, scale)
        x = x[np.isinf(x) | (np.abs(x) <= np.finfo(dtype).max)].astype(dtype)
        expected = cal.transform(x, scale=scale)
        rows = pl.DataFrame({"x": x}).vstack(
            pl.DataFrame({"x": [np.nan, None]}, {"x": pl.Series(x).dtype})
        )
        actual = to_polars_frame(cal.transform_frame(to_duckdb_frame(rows), "x"))["x_calibrated"]
        assert actual[-2:].to_list() == [None, None]
        assert actual[:-2].to_numpy().dtype == dtype
        assert_allclose(
            actual[:-2], expected, rtol=1e-6 if dtype == np.float32 else 1e-9, atol=1e-15
        )
        if cal.map_.is_interior:
            assert 0 < actual.min() <= actual.max() < 1


@pytest.mark.slow
def test_spark_spline_lookup_matches_transform(spark):
    p, y = make_binary_data()
    cases = [make_export_case(cb.AutoCalibration, scale) for scale in SCALES]
    cases += [(cb.AutoCalibration(scale="percent").fit(100 * p, y), 100 * cases[0][1])]
    cases += [(cb.AutoCalibration().fit(p, y).with_prior(0.01), cases[0][1])]
    row_count = max(len(x) for _, x in cases)
    rows = pl.DataFrame({f"x{i}": np.resize(x, row_count) for i, (_, x) in enumerate(cases)})
    frame = spark.createDataFrame(rows.to_arrow())
    for name, (cal, _) in zip(rows.columns, cases, strict=True):
        frame = cal.transform_frame(frame, name)
    actual = to_polars_frame(frame.filter("x0_calibrated > 0"))
    for name, (cal, _) in zip(rows.columns, cases, strict=True):
        expected = cal.transform(rows[name].to_numpy(), scale=cal.scale_)
        assert_allclose(actual[f"{name}_calibrated"], expected, rtol=1e-9, atol=1e-15)


def test_pushdown_does_not_call_python_udf(frame_factory, monkeypatch):
    p, y = make_binary_data()
    cal = cb.AutoCalibration().fit(p, y)
    expected = cal.transform(p)
    monkeypatch.setattr("calibrant.frames.transform._BatchTransformer.input_names", None)
    name = "it's `${p}` \\ \"."
    rows = pl.DataFrame({"__": 1, name: p, "___": 2})
    actual = to_polars_frame(cal.transform_frame(frame_factory(rows), name))
    assert actual[:, :3].equals(rows)
    assert actual.columns[3:] == [f"{name}_calibrated"]
    assert_allclose(actual[:, 3], expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("scale", "factor", "invalid_score"),
    [("probability", 1, -0.25), ("percent", 100, 101), ("logprob", -1, 2), ("auto", 800, -999)],
)
def test_pushdown_error_message_matches_polars(frame_factory, scale, factor, invalid_score):
    p, y = make_binary_data()
    cal = cb.PlattScaling(scale=scale, pos_label=1).fit(p * factor, y)
    rows = pl.DataFrame({"it's": [0.5 * factor, None, invalid_score]})
    with pytest.raises(InvalidInputError, match="column") as error_info:
        to_polars_frame(cal.transform_frame(rows.lazy(), "it's"))
    with pytest.raises(Exception, match=re.escape(str(error_info.value).splitlines()[0])):
        to_polars_frame(cal.transform_frame(frame_factory(rows), "it's"))


def test_pushdown_ignores_invalid_scores_in_filtered_rows(frame_factory):
    cal = cb.PlattScaling().fit(*make_binary_data())
    rows = frame_factory(pl.DataFrame({"p": [0.5, -1.0] * 20_000, "note": ["ok", "bad"] * 20_000}))
    result = cal.transform_frame(rows.filter("upper(note) LIKE '%O%'"), "p")
    assert len(to_polars_frame(result.filter("p_calibrated > 0"))) == 20_000


def test_transform_frame_falls_back_to_python_without_sqlglot(monkeypatch):
    p, y = make_binary_data()
    cal = cb.PlattScaling().fit(p, y)
    monkeypatch.setattr(pushdown, "find_spec", lambda name: None)
    monkeypatch.setattr(pushdown, "to_sql", None)
    actual = cal.transform_frame(duckdb.from_arrow(pl.DataFrame({"p": p}).to_arrow()), "p")
    assert_allclose(actual.pl()["p_calibrated"], cal.transform(p))


def test_segments_and_labels_ignore_column_collation(frame_factory):
    p, y = make_binary_data()
    segments = np.resize(["a", "A", "e", "é"], len(p))
    rows = pl.DataFrame({"p": p.round(1), "y": np.array(["x", "X"])[y], "g": segments})
    frame = frame_factory(rows)
    if isinstance(frame, duckdb.DuckDBPyRelation):
        frame = frame.select("p, y COLLATE NOCASE AS y, g COLLATE NOCASE.NOACCENT AS g")
    else:
        frame = frame.selectExpr("p", "y COLLATE UTF8_LCASE AS y", "g COLLATE UNICODE_CI_AI AS g")
    assert_summaries_equal(
        cb.summarize(frame, "p", "y", by="g"), cb.summarize(rows, "p", "y", by="g")
    )
    calibrator = cb.PerGroup(cb.PlattScaling()).fit(p, y | (segments == "A"), groups=segments)
    actual = to_polars_frame(
        calibrator.transform_frame(frame, "p", groups="g").select("p_calibrated")
    )
    assert_allclose(actual.to_series(), calibrator.transform(rows["p"], segments))


def test_summarize_accepts_duckdb_json_segment_column():
    rows = duckdb.sql("SELECT 0.5::DOUBLE AS p, i % 2 AS y, '1'::JSON AS g FROM range(9) AS t(i)")
    assert list(cb.summarize(rows, "p", "y", by="g").segments()) == ["1"]
