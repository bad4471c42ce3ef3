"""Test data, converters and fixtures for data frame engines. Dask and Spark use 127.0.0.1."""

import os
import shutil
import sys

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest
from support import make_binary_data

ENGINES = {
    "pandas": lambda rows: rows.to_pandas(),
    "pandas-arrow": lambda rows: rows.to_pandas(use_pyarrow_extension_array=True),
    "arrow": lambda rows: rows.to_arrow(),
    "polars": lambda rows: rows,
    "polars-lazy": lambda rows: rows.lazy(),
    "duckdb": lambda rows: duckdb.connect().from_arrow(rows.to_arrow()),
    "dask": lambda rows: to_dask_frame(rows),
}
parametrize_engines = pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)


def to_dask_frame(rows, partition_count=3):
    import dask.dataframe as dd

    return dd.from_pandas(rows.to_pandas(), npartitions=partition_count)


def to_polars_frame(frame):
    """Materialize a frame of any engine as a Polars DataFrame."""
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        return frame.lazy().collect()
    if isinstance(frame, duckdb.DuckDBPyRelation):
        return frame.pl()
    for method in ("compute", "toArrow"):
        frame = getattr(frame, method)() if hasattr(type(frame), method) else frame
    return pl.from_pandas(frame) if isinstance(frame, pd.DataFrame) else pl.DataFrame(frame)


def make_edge_case_frame(n_rows=3000):
    """Return a frame of edge-case scores, labels, weights and segments on which engines differ."""
    p, y = make_binary_data(n_rows)
    rng = np.random.default_rng(1)
    p[: n_rows // 4] = p[: n_rows // 4].round(2)
    edge_scores = [0.0, -0.0, 1.0, 0.5, 0.25, 0.7 - 0.4, 5e-324, 1e-300, 1 - 2**-53, None, np.nan]
    edge_scores += [np.inf, -np.inf, 1e300, -3.0, -0.5, 512.0, *range(300, 851, 5)]
    weights = [None, np.nan, -1.0, np.inf, 0.0, *rng.exponential(size=n_rows - 5)]
    return pl.DataFrame(
        {
            "p": pl.Series([*p[len(edge_scores) :], *edge_scores], dtype=pl.Float64),
            "y": [None if row % 500 == 7 else label for row, label in enumerate(y.tolist())],
            "soft_label": rng.choice([0.0, 0.3, 0.5, 1.0, np.nan], n_rows),
            "w": pl.Series(weights, dtype=pl.Float64),
            "n": [*rng.integers(0, 4, n_rows - 200).tolist(), -1, None, *[1] * 198],
            "segment": rng.choice(np.array(["north", "south", None]), n_rows).tolist(),
        }
    ).with_columns(
        p_float32=pl.col("p").cast(pl.Float32),
        text_label=pl.col("y").replace_strict({0: "ok", 1: "fraud"}, default=None),
    )


SUMMARIZE_ARGUMENTS = [
    {"score": "p", "label": "y"},
    {"score": "p_float32", "label": "text_label", "counts": "n"},
    {"score": "p", "label": "soft_label", "weight": "w", "counts": "n", "by": "segment"},
]


def assert_summaries_equal(actual, expected):
    """Assert equality up to the rounding error of the sums, which depends on the row order."""
    assert (actual.invalid, actual.rows) == (expected.invalid, expected.rows)
    assert actual.single == expected.single
    for name in ("segments", "labels", "segment", "cell", "label", "low", "high"):
        np.testing.assert_array_equal(getattr(actual.cells, name), getattr(expected.cells, name))
    np.testing.assert_allclose(actual.cells.sums, expected.cells.sums, rtol=1e-12, atol=1e-320)


@pytest.fixture(scope="module")
def cluster():
    """A Dask client with two worker processes. It is the default scheduler for the module."""
    from dask.distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **options) as local_cluster,
        Client(local_cluster) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def spark(unavailable, tmp_path_factory):
    if not (os.environ.get("JAVA_HOME") or shutil.which("java")):
        unavailable("Spark needs Java 17")
    from pyspark.sql import SparkSession

    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": False,
        "spark.ui.showConsoleProgress": False,
        "spark.sql.shuffle.partitions": 2,
        "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
    }
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
        with SparkSession.builder.master("local[2]").config(map=settings).getOrCreate() as session:
            yield session
