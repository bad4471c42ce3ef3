"""Measure each dataframe engine's `summarize` and `transform_frame` throughput, and summary size.

    python benchmarks/summary_speed.py [--rows 10000000] [--only polars,spark]

The input is the Parquet click log of big_files.py. Times include reading it, except for pandas, and
exclude engine startup. Each `open_*` context manager yields the frame, and a function that sums a
column, which forces a lazy frame to be evaluated.
"""

import argparse
import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
from big_files import write_click_log

import calibrant as cb

CPU_COUNT = os.process_cpu_count()


@contextmanager
def open_polars(path):
    import polars as pl

    yield (
        pl.scan_parquet(path),
        lambda frame, column: frame.select(pl.sum(column)).collect(engine="streaming"),
    )


@contextmanager
def open_duckdb(path):
    import duckdb

    yield duckdb.read_parquet(path), lambda frame, column: frame.sum(column).fetchall()


@contextmanager
def open_pandas(path):
    import pandas as pd

    yield pd.read_parquet(path), lambda frame, column: frame[column].sum()


@contextmanager
def open_dask(path):
    import dask.dataframe as dd
    from dask.distributed import Client, LocalCluster

    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=CPU_COUNT, **options) as cluster, Client(cluster):
        frame = dd.read_parquet(path, split_row_groups=True)
        yield frame, lambda frame, column: frame[column].sum().compute()


@contextmanager
def open_spark(path):
    from pyspark.sql import SparkSession

    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    settings = {"spark.ui.enabled": False, "spark.ui.showConsoleProgress": False}
    builder = SparkSession.builder.master(f"local[{CPU_COUNT}]").config(map=settings)
    with builder.getOrCreate() as spark:
        yield spark.read.parquet(path), lambda frame, column: frame.agg({column: "sum"}).collect()


ENGINES = {
    "polars": open_polars,
    "duckdb": open_duckdb,
    "pandas": open_pandas,
    "dask": open_dask,
    "spark": open_spark,
}


def get_process_tree_cpu_time():
    """Return the user and system CPU seconds of this process and all its descendants."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:4]) for process in processes)


def measure_cpu_time(function):
    """Return the minimum CPU seconds of two calls of `function`, worker processes included."""
    times = []
    for _ in range(2):
        start = get_process_tree_cpu_time()
        function()
        times.append(get_process_tree_cpu_time() - start)
    return min(times)


def time_engine(engine_name, frame, sum_column, row_count, directory):
    summary = cb.summarize(frame, "score", "clicked")
    cal = cb.AutoCalibration().fit(summary)
    summarize_time = measure_cpu_time(lambda: cb.summarize(frame, "score", "clicked"))
    fit_time = measure_cpu_time(lambda: cb.AutoCalibration().fit(summary))
    transform_time = measure_cpu_time(
        lambda: sum_column(cal.transform_frame(frame), "score_calibrated")
    )
    summary_path = directory / "summary.json"
    summary.save(summary_path)
    rates = "".join(
        f"{row_count / seconds / 1e6:17.1f}" for seconds in (summarize_time, transform_time)
    )
    sizes = f"{len(summary.cells):9,}{summary_path.stat().st_size / 1e6:9.2f}"
    print(f"{engine_name:<8}{rates}{sizes}{fit_time * 1000:9.0f}", flush=True)


def time_engines(engine_names, row_count, directory):
    path = directory / "clicks.parquet"
    write_click_log(path, row_count)
    print(f"{row_count:,} rows, {CPU_COUNT} cores; rates are millions of rows per CPU second")
    print(f"{'':8}{'summarize':>17}{'transform_frame':>17}{'cells':>9}{'MB':>9}{'fit, ms':>9}")
    for engine_name, open_engine in ENGINES.items():
        if engine_name in engine_names:
            with open_engine(str(path)) as (frame, sum_column):
                time_engine(engine_name, frame, sum_column, row_count, directory)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--only", default="", help="the engines to run, separated by commas")
    options = parser.parse_args()
    engine_names = options.only.split(",") if options.only else list(ENGINES)
    with tempfile.TemporaryDirectory() as directory:
        time_engines(engine_names, options.rows, Path(directory))


if __name__ == "__main__":
    main()
