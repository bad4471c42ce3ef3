"""Tests that a segment has the same key in every container, engine and saved file."""

import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from engines import parametrize_engines, to_polars_frame
from numpy.testing import assert_allclose, assert_array_equal
from segment_data import (
    SEGMENT_COLUMNS,
    compute_expected_probabilities,
    fit_per_group,
    make_segment_frame,
    parametrize_segment_columns,
)

import calibrant as cb
from calibrant import runtime
from calibrant.exceptions import InputWarning, InvalidInputError, InvalidParameterError

pytestmark = pytest.mark.filterwarnings("error:.*not seen in fit")
SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"


@parametrize_segment_columns
def test_transform_matches_segments_in_every_container(values):
    frame = make_segment_frame(values)
    cal, g = cb.load(fit_per_group(frame).to_bytes()), frame["g"]
    arrow_series = g.to_pandas(use_pyarrow_extension_array=True)
    for groups in (
        g,
        g.to_list(),
        g.to_numpy(),
        g.to_pandas(),
        arrow_series,
        g.to_arrow(),
        g.cast(str),
    ):
        assert_allclose(
            cal.transform(frame["p"], groups=groups), compute_expected_probabilities(frame)
        )
    assert_allclose(
        cal.to_torch()(torch.tensor(frame["p"].to_numpy()), g),
        compute_expected_probabilities(frame),
    )
    scalar_result = runtime.load(cal.to_bytes()).transform(frame["p"][1], groups=g[1])
    assert scalar_result == pytest.approx(compute_expected_probabilities(frame)[1])


@parametrize_engines
@parametrize_segment_columns
def test_every_engine_fits_and_matches_segments(values, engine):
    frame = make_segment_frame(values)
    summary = cb.summarize(engine(frame), "p", "y", by="g")
    summary_calibrator = cb.PerGroup(cb.PlattScaling()).fit(summary)
    for cal in (summary_calibrator, fit_per_group(frame)):
        actual = to_polars_frame(cal.transform_frame(engine(frame)))["p_calibrated"]
        assert_allclose(actual, compute_expected_probabilities(frame), atol=1e-4)
    assert_allclose(
        summary_calibrator.transform(frame["p"], groups=frame["g"]),
        compute_expected_probabilities(frame),
        atol=1e-4,
    )


@pytest.mark.parametrize(
    ("fit_values", "transform_values"),
    [
        ([True, False, False], [1, 0, 0]),
        ([1, 0, 0], ["TRUE", "False", "0.0"]),
        ([0.1, 0.7, 2.0], np.float32([0.1, 0.7, 2])),
        (["UK ", "e\u0301", "1.0"], ["UK", "é", 1]),
        (["007", "1.50", "1e3"], [7, 1.5, 1000]),
        (
            SEGMENT_COLUMNS["tz-aware"],
            SEGMENT_COLUMNS["tz-aware"].dt.convert_time_zone("Asia/Tokyo").to_list(),
        ),
        (
            SEGMENT_COLUMNS["dates"],
            ["2024-01-01T00:00:00Z", "2024-02-01 01:00+01:00", "2024-03-01"],
        ),
    ],
)
def test_equivalent_values_match_same_segment(fit_values, transform_values):
    frame = make_segment_frame(pl.Series(fit_values))
    assert_allclose(
        fit_per_group(frame).transform(frame["p"][:3], groups=transform_values),
        compute_expected_probabilities(frame)[:3],
    )


def test_warning_counts_unseen_segments_but_not_missing_values():
    frame = make_segment_frame(SEGMENT_COLUMNS["versions"])
    groups = ["1.100", "east", "east", None, "", "1.1"]
    with pytest.warns(InputWarning, match=r"3 of 6 rows .* \('1.100', 'east'\)") as warning_records:
        p = fit_per_group(frame).transform([0.5] * 6, groups=groups)
    assert len(warning_records) == 1
    assert_allclose(p[:5], cb.PlattScaling().fit(frame["p"], frame["y"]).transform([0.5] * 5))


def test_large_integer_ids_with_null_remain_distinct():
    ids = pl.Series([2**60, 2**60 + 1, None])
    for container in (ids, ids.to_arrow(), pd.Series(ids.to_list(), dtype="Int64"), ids.to_list()):
        diagnosis = cb.diagnose([0, 1, 1], [0.5] * 3, by=container)
        assert {segment.name for segment in diagnosis.segments} == {2**60, 2**60 + 1, None}


def test_multi_column_segments_match_concatenated_column():
    frame = make_segment_frame(SEGMENT_COLUMNS["text"]).with_columns(h=pl.int_range(1500) % 2 == 0)
    concatenated_frame = frame.with_columns(g=pl.concat_str("g", "h"))
    cal = cb.PerGroup(cb.PlattScaling()).fit(frame["p"], frame["y"], groups=frame[["g", "h"]])
    cal = cb.load(cal.to_bytes())
    assert (cal.by_, cal.groups_[0], len(cal.groups_)) == (("g", "h"), ("007", False), 6)
    for groups in (frame[["h", "g"]], frame[["g", "h"]].to_pandas(), frame[["g", "h"]].rows()):
        assert_allclose(
            cal.transform(frame["p"], groups=groups),
            compute_expected_probabilities(concatenated_frame),
        )
    assert_allclose(
        cal.transform_frame(frame.lazy()).collect()["p_calibrated"],
        compute_expected_probabilities(concatenated_frame),
    )

    summary = cb.summarize(frame, "p", "y", by=["g", "h"])
    summary_calibrator = cb.PerGroup(cb.PlattScaling()).fit(summary)
    assert_allclose(
        summary_calibrator.transform_frame(frame)["p_calibrated"],
        compute_expected_probabilities(concatenated_frame),
        atol=1e-4,
    )
    assert list(summary.segments()) == cal.groups_.tolist()
    assert "UK / true" in repr(cb.diagnose(summary)).replace("True", "true")
    with pytest.raises(InvalidInputError, match="expected 2 segment column"):
        cal.transform(frame["p"], groups=frame["g"])


def test_multi_column_summary_round_trips(tmp_path):
    summary = cb.summarize(make_segment_frame(SEGMENT_COLUMNS["dates"]), "p", "y", by=["g", "y"])
    summary.save(tmp_path / "s.json")
    assert cb.diagnose(cb.Summary.load(tmp_path / "s.json") + summary).rows == 3000


def test_compare_accepts_segments_through_by():
    frame = make_segment_frame(SEGMENT_COLUMNS["text"])
    p, y, g = frame.get_columns()
    comparison = cb.compare(
        p, y, by=g, groups=np.arange(1500) // 2, methods=[cb.PerGroup(), "auto"]
    )
    assert isinstance(comparison.best, cb.PerGroup)
    assert comparison.best.by_ == "g"
    assert cb.compare(p, y, by=g).winner.method == "auto by segment"
    with pytest.raises(InvalidInputError, match="as by= in compare"):
        cb.compare(p, y, groups=g, methods=[cb.PerGroup()])


def test_summary_rejects_additional_segments():
    frame = make_segment_frame(SEGMENT_COLUMNS["text"])
    for by in ("g", None):
        summary = cb.summarize(frame, "p", "y", by=by)
        with pytest.raises(InvalidParameterError, match="pass by= to summarize"):
            cb.PerGroup().fit(summary, groups=frame["g"])
        with pytest.raises(InvalidParameterError, match="pass by= to summarize"):
            cb.diagnose(summary, by=frame["g"])


@pytest.mark.parametrize("container", [list, pl.Series, pd.Series])
def test_long_segment_name_does_not_pad_other_names(container):
    names = container(["x" * 20_000, *(f"shop {i}" for i in range(49_999))])
    p = np.random.default_rng(0).random(50_000)
    tracemalloc.start()
    cal = cb.PerGroup(cb.PlattScaling()).fit(p, p > 0.4, groups=names)
    assert len(cal.groups_) == len(cal.transform(p, groups=names)) == 50_000
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 200e6  # a fixed-width string array of the names would use 4 GB


def test_version_1_calibrator_matches_aware_times_by_local_time():
    cal = cb.load(SAVED_DIRECTORY / "version-1/per-group-zoned.json")
    hours = pd.Series(pd.date_range("2024-01-01", periods=3, freq="h", tz="Europe/Paris"))
    for calibrator in (cal, cb.load(cal.to_bytes())):
        p = calibrator.transform([0.5] * 3, groups=hours)
        assert_array_equal(p, cal.transform([0.5] * 3, groups=cal.groups_))


def test_version_1_summary_loads_and_matches_datetime_segments():
    summary = cb.Summary.load(SAVED_DIRECTORY / "summary-version-1.json")
    assert [segment_summary.rows for segment_summary in summary.segments().values()] == [200] * 3
    assert cb.metrics.brier_score(summary) == pytest.approx(0.1903)
    days = pd.date_range("2024-01-01", periods=3)
    p = cb.PerGroup(cb.PlattScaling()).fit(summary).transform([0.5] * 3, groups=days)
    assert p[0] > 0.7 > p[1] > 0.3 > p[2]
