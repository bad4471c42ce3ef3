"""Tests of `summarize` and `transform_frame` on a Dask cluster with two worker processes."""

import os

import numpy as np
import polars as pl
from engines import SUMMARIZE_ARGUMENTS, assert_summaries_equal, make_edge_case_frame, to_dask_frame
from numpy.testing import assert_array_equal
from support import make_binary_data

import calibrant as cb


def add_worker_crash(frame, pid_path):
    """Return `frame`, modified so that the first worker to read its middle partition exits."""
    middle_index = frame.npartitions // 2

    def read_partition(partition, partition_info):
        if partition_info["number"] == middle_index and not pid_path.exists():
            pid_path.write_text(str(os.getpid()))
            os._exit(1)
        return partition

    return frame.map_partitions(read_partition, meta=frame._meta)


def test_summarize_is_unaffected_by_worker_crash(cluster, tmp_path):
    rows, arguments = make_edge_case_frame(), SUMMARIZE_ARGUMENTS[-1]
    frame = to_dask_frame(rows, 20)
    expected = cb.summarize(frame, **arguments)
    assert_summaries_equal(expected, cb.summarize(rows, **arguments))

    worker_pids = cluster.run(os.getpid).values()
    actual = cb.summarize(add_worker_crash(frame, tmp_path / "pid"), **arguments)
    assert int((tmp_path / "pid").read_text()) in worker_pids
    expected.save(tmp_path / "expected.json")
    actual.save(tmp_path / "actual.json")
    assert (tmp_path / "expected.json").read_bytes() == (tmp_path / "actual.json").read_bytes()


def test_transform_frame_runs_on_workers(cluster):
    p, y = make_binary_data()
    cal = cb.IsotonicCalibration().fit(p, y)
    result = cal.transform_frame(to_dask_frame(pl.DataFrame({"p": p})), "p")
    assert result["p_calibrated"].dtype == np.float64
    assert_array_equal(cluster.compute(result).result()["p_calibrated"], cal.transform(p))
