"""Tests that Arrow and Polars column types give the same results as NumPy arrays."""

from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from zoneinfo import ZoneInfo

import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import make_binary_data

import calibrant as cb
from calibrant.exceptions import InvalidInputError

P, Y = make_binary_data()

TIME_CONTAINERS = {
    "arrow array": lambda times: times,
    "arrow chunks": lambda times: pa.chunked_array([times[:7], times[7:]]),
    "arrow dictionary": lambda times: times.dictionary_encode(),
    "arrow table": lambda times: pa.table({"t": times}),
    "arrow batch": lambda times: pa.record_batch({"t": times}),
    "pandas series": lambda times: times.to_pandas(),
    "pandas frame": lambda times: pa.table({"t": times}).to_pandas(),
    "pandas arrow series": lambda times: pd.Series(pd.arrays.ArrowExtensionArray(times)),
    "pandas arrow frame": lambda times: pa.table({"t": times}).to_pandas(
        types_mapper=pd.ArrowDtype
    ),
    "pandas arrow dictionary": lambda times: pd.arrays.ArrowExtensionArray(
        times.dictionary_encode()
    ),
    "pandas categories": lambda times: times.to_pandas().astype("category"),
    "polars series": pl.Series,
    "polars frame": lambda times: pl.DataFrame({"t": times}),
    "narwhals series": lambda times: nw.from_native(pl.Series(times), series_only=True),
    "narwhals frame": lambda times: nw.from_native(pa.table({"t": times})),
}
TIME_ZONES = {
    "America/New_York": ZoneInfo("America/New_York"),
    "-05:00": timezone(timedelta(hours=-5)),
    "+05:30": timezone(timedelta(hours=5.5)),
    "-03:30": timezone(timedelta(hours=-3.5)),
}


@pytest.mark.parametrize(
    ("container", "zone"),
    [
        (container, zone)
        for container in TIME_CONTAINERS
        for zone in TIME_ZONES
        if not (container.startswith(("polars", "narwhals series")) and zone.endswith("30"))
    ],
)
def test_monitor_uses_local_months_and_utc_hours(container, zone):
    local_times = [datetime(2024, 1, 31, 21), datetime(2024, 3, 1, 2)]
    aware_times = [time.replace(tzinfo=TIME_ZONES[zone]) for time in local_times]
    times = pa.array(np.repeat(aware_times, len(Y) // 2), pa.timestamp("us", zone))
    times = TIME_CONTAINERS[container](times)
    monthly_periods = cb.monitor(Y, P, times, period="month").periods
    assert [period.name for period in monthly_periods] == ["2024-01", "2024-03"]
    hourly_periods = cb.monitor(Y, P, times, period="hour").periods
    assert [period.name for period in hourly_periods] == [
        f"{aware_time.astimezone(UTC):%Y-%m-%d %H}:00" for aware_time in aware_times
    ]


def test_feature_with_fixed_utc_offset_is_converted_to_utc():
    rng = np.random.default_rng(0)
    utc_times = np.datetime64("2024-01-01T00", "us") + rng.integers(0, 100, 3000).astype("m8[h]")
    p = np.full(3000, 0.5)
    y = rng.random(3000) < np.where(utc_times < np.datetime64("2024-01-03"), 0.2, 0.8)
    calibrator = cb.Multicalibration().fit(p, y, features={"t": utc_times})
    expected = calibrator.transform(p, features={"t": utc_times})
    assert np.ptp(expected) > 0.3
    table = pa.table({"t": pa.array(utc_times).cast(pa.timestamp("us", "+05:30"))})
    assert_array_equal(calibrator.transform(p, features=table), expected)


def test_monitor_rejects_unknown_time_zone():
    times = pa.array(range(len(Y)), pa.timestamp("s", "Mars/Olympus"))
    with pytest.raises(InvalidInputError, match=r"'time' has the unsupported type.*Mars/Olympus"):
        cb.monitor(Y, P, times)


DECIMAL_CONTAINERS = {
    "arrow": lambda table: table,
    "pandas": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
}


@pytest.mark.parametrize("container", DECIMAL_CONTAINERS)
@pytest.mark.parametrize("dtype", [pa.decimal128(9, 6), pa.decimal128(38, 18)], ids=str)
def test_decimal_scores_on_bin_edges_match_floats(container, dtype):
    p = P.round(1)
    counts = 1 + np.arange(len(p)) % 7
    columns = {"p": p, "q": (1 - p).round(1), "y": Y, "n": counts}
    table = pa.table(
        {
            name: pa.array([Decimal(str(x)) for x in values], dtype)
            for name, values in columns.items()
        }
    )
    frame = DECIMAL_CONTAINERS[container](table)
    calibrator = cb.HistogramBinning(10).fit(p, Y, counts=counts)
    expected = calibrator.transform(p)
    assert_array_equal(calibrator.transform(frame["p"]), expected)
    assert_array_equal(calibrator.transform_frame(frame, "p")["p_calibrated"], expected)
    summary_calibrator = cb.HistogramBinning(10).fit(cb.summarize(frame, "p", "y", counts="n"))
    assert_allclose(summary_calibrator.transform(p), expected, rtol=1e-12)
    assert_array_equal(cb.summarize(frame, ["q", "p"], "y").scores[:, 1], p)


@pytest.mark.parametrize("dtype", [pl.Int128, pl.UInt128])
def test_128_bit_integers_are_accepted_in_every_column_role(dtype):
    scores, codes = (1000 * P).astype(int), np.arange(len(Y)) % 3
    frame = pl.DataFrame({"s": scores, "y": Y, "n": codes + 1, "g": codes}).cast(dtype)
    frame = frame.with_columns(
        id=pl.Series([2**100 + code for code in codes.tolist()], dtype=dtype)
    )
    calibrator = cb.PerGroup(cb.PlattScaling(scale="score"))
    expected = calibrator.fit_transform(scores, Y, counts=codes + 1, groups=codes)
    for groups in (frame[["g"]], frame["id"]):
        actual = calibrator.fit_transform(frame["s"], frame["y"], counts=frame["n"], groups=groups)
        assert_allclose(actual, expected)
    assert_allclose(calibrator.transform_frame(frame)["s_calibrated"], expected)
    summary = cb.summarize(frame, "s", "y", counts="n", by="id")
    assert_allclose(calibrator.fit(summary).transform(scores, frame["id"]), expected, atol=1e-3)
    assert_array_equal(cb.summarize(frame, ["s", "n"], "y").y, Y)
    assert len(cb.monitor(Y, P, frame["g"]).periods) == 3
    logits = np.column_stack([0 * scores, scores // 200])
    temperature_scaling = cb.TemperatureScaling(scale="logit").fit(logits, Y)
    logit_column = pl.Series(logits).cast(pl.Array(dtype, 2))
    assert_allclose(
        temperature_scaling.transform(logit_column), temperature_scaling.transform(logits)
    )
