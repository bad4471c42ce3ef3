"""Tests on Spark in local mode. Each job takes about 1 s, so tests combine checks in one job."""

import numpy as np
import polars as pl
import pytest
import segment_data
from count_data import make_skewed_count_data
from engines import (
    SUMMARIZE_ARGUMENTS,
    assert_summaries_equal,
    make_edge_case_frame,
    to_polars_frame,
)
from export_data import SCALES, make_export_case, make_segment_data, supports_scale
from numpy.testing import assert_allclose, assert_array_equal
from segment_data import SEGMENT_COLUMNS
from support import (
    CALIBRATOR_FACTORIES,
    make_binary_data,
    make_multiclass_data,
    parametrize_methods,
)

import calibrant as cb
from calibrant.exceptions import InputWarning, InvalidParameterError
from calibrant.metrics import log_loss
from calibrant.validation import constants


@pytest.fixture
def frame_factory(spark):
    return lambda rows: spark.createDataFrame(rows.to_arrow(compat_level=pl.CompatLevel.oldest()))


@pytest.mark.parametrize("arguments", SUMMARIZE_ARGUMENTS)
def test_summarize_matches_polars(frame_factory, arguments):
    rows = make_edge_case_frame()
    assert_summaries_equal(
        cb.summarize(frame_factory(rows), **arguments), cb.summarize(rows, **arguments)
    )


def test_special_column_names_are_supported(frame_factory):
    rows = pl.DataFrame({"a.b": [300] * 4 + [800] * 4, "a `y`": [0, 0, 0, 1, 0, 1, 1, 1]})
    cal = cb.IsotonicCalibration().fit(cb.summarize(frame_factory(rows), "a.b", "a `y`"))
    actual = to_polars_frame(cal.transform_frame(frame_factory(rows)))["a.b_calibrated"]
    assert_array_equal(actual, [0.25] * 4 + [0.75] * 4)


def test_transform_frame_matches_transform_for_all_methods(frame_factory):
    p, y = make_binary_data()
    rows = pl.DataFrame({"p": [*p, None, np.nan]}, schema={"p": pl.Float32})
    frame = frame_factory(rows)
    calibrators = {name: factory().fit(p, y) for name, factory in CALIBRATOR_FACTORIES.items()}
    for name, cal in calibrators.items():
        frame = cal.transform_frame(frame, "p", suffix=name)
    actual = to_polars_frame(frame)
    for name, cal in calibrators.items():
        assert actual[f"p{name}"].dtype == pl.Float32
        assert actual[f"p{name}"].to_list() == [*cal.transform(rows["p"][:-2]), None, None]


def test_nullable_int64_groups_keep_full_precision(frame_factory):
    p, y, names = make_segment_data()
    ids = {"north": 2**53 + 1, "east": 2**53, None: None}
    groups = [ids.get(name, 7) for name in names]
    cal = cb.PerGroup(cb.PlattScaling()).fit(p, y, groups=groups)
    rows = pl.DataFrame({"p": p, "id": groups})
    actual = to_polars_frame(cal.transform_frame(frame_factory(rows), "p", groups="id"))
    assert_allclose(actual["p_calibrated"], cal.transform(p, groups=groups), rtol=1e-12)


def test_multiclass_scores_are_subsampled_fitted_and_transformed(frame_factory, monkeypatch):
    scores, y = make_multiclass_data(8000)
    names = list("abcd")
    frame = frame_factory(pl.DataFrame(scores, names).with_columns(y=y))
    monkeypatch.setattr(constants, "MAX_IN_MEMORY_ROWS", 4000)
    with pytest.warns(InputWarning, match="of the 8,000 rows"):
        first_sample, second_sample = (cb.summarize(frame, names, "y") for _ in range(2))
    assert_array_equal(first_sample.scores, second_sample.scores)
    assert len(first_sample.y) == pytest.approx(4000, abs=200)
    cal = cb.TemperatureScaling().fit(first_sample)
    assert_allclose(
        to_polars_frame(cal.transform_frame(frame))[:, 5:], cal.transform(scores), rtol=1e-12
    )


@parametrize_methods
def test_to_sql_matches_transform(frame_factory, make_calibrator):
    cases = {
        scale: make_export_case(make_calibrator, scale)
        for scale in SCALES
        if supports_scale(make_calibrator, scale)
    }
    row_count = max(len(x) for _, x in cases.values())
    rows = {scale: [*np.resize(x, row_count), None, np.nan] for scale, (_, x) in cases.items()}
    expressions = [cal.to_sql(scale, "spark") for scale, (cal, _) in cases.items()]
    actual = frame_factory(pl.DataFrame(rows)).selectExpr(*expressions).collect()
    for column, (cal, x) in zip(zip(*actual, strict=True), cases.values(), strict=True):
        assert_allclose(column[: len(x)], cal.transform(x), rtol=0, atol=1e-9)
        assert column[-2:] == (None, None)


def test_per_group_to_sql_matches_transform(frame_factory):
    p, y, groups = make_segment_data()
    cal = cb.PerGroup(cb.IsotonicCalibration()).fit(p, y, groups=groups).with_prior(0.2)
    frame = frame_factory(pl.DataFrame({"p": p, "the region": groups.tolist()}))
    actual = frame.selectExpr(cal.to_sql("p", "spark", by="the region")).collect()
    assert_allclose(np.ravel(actual), cal.transform(p, groups=groups), rtol=0, atol=1e-9)


def test_to_sql_prevents_variable_substitution(spark):
    p, y, groups = make_segment_data()
    groups = np.where(groups == "north", "${spark.master}", "other")
    cal = cb.PerGroup(cb.PlattScaling()).fit(p, y, groups=groups)
    frame = spark.createDataFrame([(0.5, "${spark.master}")], ["a`b", "g"])
    (row,) = frame.selectExpr(cal.to_sql("a`b", "spark", by="g")).collect()
    assert_allclose(row, cal.transform([0.5], groups=["${spark.master}"]))
    with pytest.raises(InvalidParameterError, match="variable"):
        cal.to_sql("${p}", "spark", by="g")


@pytest.mark.parametrize("name", [name for name in SEGMENT_COLUMNS if name != "times-of-day"])
def test_segments_of_all_dtypes_match_in_non_utc_time_zone(name, spark, tmp_path):
    rows = segment_data.make_segment_frame(SEGMENT_COLUMNS[name])
    rows.write_parquet(tmp_path / "rows.parquet")
    cal, expected = (
        segment_data.fit_per_group(rows),
        segment_data.compute_expected_probabilities(rows),
    )
    original_time_zone = spark.conf.get("spark.sql.session.timeZone")
    spark.conf.set("spark.sql.session.timeZone", "America/New_York")
    try:
        frame = spark.read.parquet(str(tmp_path / "rows.parquet"))
        summary_calibrator = cb.PerGroup(cb.PlattScaling()).fit(
            cb.summarize(frame, "p", "y", by="g")
        )
        actual = summary_calibrator.transform_frame(frame).selectExpr(
            "p_calibrated", cal.to_sql("p", "spark")
        )
        np.testing.assert_allclose(actual.collect(), np.column_stack([expected] * 2), atol=1e-4)
    finally:
        spark.conf.set("spark.sql.session.timeZone", original_time_zone)
    np.testing.assert_allclose(
        summary_calibrator.transform(rows["p"], rows["g"]), expected, atol=1e-4
    )


def test_duplicate_column_names_are_rejected_only_if_used(frame_factory):
    p, y = make_binary_data()
    ids = np.arange(len(p))
    left_frame, right_frame = (
        frame_factory(pl.DataFrame({"id": ids})),
        frame_factory(pl.DataFrame({"id": ids, "old_p": 1 - p, "p": p, "y": y})),
    )
    joined_frame = left_frame.join(right_frame, left_frame["id"] == right_frame["id"])
    cal = cb.PlattScaling().fit(cb.summarize(joined_frame, "p", "y"))
    assert_allclose(cal.transform(p), cb.PlattScaling().fit_transform(p, y), atol=1e-4)
    actual = sorted(cal.transform_frame(joined_frame).collect())
    assert_allclose(actual, np.c_[ids, ids, 1 - p, p, y, cal.transform(p)])
    with pytest.raises(InvalidParameterError, match="'id' matches several columns"):
        cb.summarize(joined_frame, "id", "y")


def test_ml_vector_column_is_supported(spark):
    from pyspark.ml.linalg import Vectors

    z, y = make_multiclass_data(200, n_classes=3)
    z[0], y[0] = (0, 1, 0), 1
    vectors = [Vectors.sparse(3, [1], [1.0]), *map(Vectors.dense, z[1:])]
    frame = spark.createDataFrame(list(zip(vectors, y.tolist(), strict=True)), ["z", "y"])
    cal = cb.TemperatureScaling().fit(cb.summarize(frame, "z", "y"))
    assert cal.temperature_ == pytest.approx(cb.TemperatureScaling().fit(z, y).temperature_)
    actual = cal.transform_frame(frame).collect()
    assert [row.z for row in actual] == vectors
    assert_allclose([row.z_calibrated for row in actual], cal.transform(z), rtol=1e-12)


def test_subsample_accounts_for_counts(frame_factory, monkeypatch):
    p, y, n = make_skewed_count_data()
    frame = frame_factory(pl.DataFrame(p, list("abc")).with_columns(y=y, n=n))
    monkeypatch.setattr(constants, "MAX_IN_MEMORY_ROWS", 4000)
    with pytest.warns(InputWarning, match="by count and weight"):
        sample = cb.summarize(frame, list("abc"), "y", counts="n")
    assert log_loss(sample) == pytest.approx(log_loss(y, p, n), rel=0.02)
