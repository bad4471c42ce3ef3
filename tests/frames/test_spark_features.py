"""Tests of Multicalibration on Spark."""

import polars as pl
from feature_data import make_feature_edge_case
from numpy.testing import assert_allclose


def test_transform_frame_and_to_sql_match_transform(spark):
    cal, p, frame, expected = make_feature_edge_case()
    rows = pl.from_pandas(frame.assign(p=p, store=frame.store.astype(int)))
    rows = rows.with_columns(
        pl.col("day").dt.replace_time_zone("UTC"), pl.col("ratio").cast(pl.Float32)
    )
    spark_frame = spark.createDataFrame(rows.to_arrow(compat_level=pl.CompatLevel.oldest()))
    result = cal.transform_frame(spark_frame, "p").selectExpr(
        "p_calibrated", cal.to_sql("p", "spark")
    )
    for actual in zip(*result.collect(), strict=True):
        assert_allclose(actual, expected, atol=1e-9)
