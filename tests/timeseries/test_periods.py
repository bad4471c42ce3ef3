"""Tests of date parsing and period encoding."""

from datetime import date, datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from calibrant.exceptions import InvalidInputError, InvalidParameterError, RowError
from calibrant.timeseries.periods import encode_periods


def format_period_starts(time, period=None):
    encoding, period_ids = encode_periods(time, period)
    return [encoding.format_period(start) for start in encoding.to_start_times(period_ids)]


TIMESTAMPS = pd.to_datetime(["2023-12-31 00:00", "2024-01-05 13:30", "2024-02-29 23:59"])


@pytest.mark.parametrize(
    "date_format",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%Y%m%d%H%M%S", "%Y年%m月%d日"),
        *("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%m/%d/%y", "%d-%b-%y", "%d%b%Y", "%d %B %Y"),
        *("%B %d, %Y", "%a, %d %b %Y %H:%M:%S GMT", "%m/%d/%Y %I:%M %p", " %Y-%m-%dT%H:%M:%S.%fZ"),
    ],
)
def test_date_formats_are_parsed(date_format):
    assert format_period_starts(list(TIMESTAMPS.strftime(date_format)), "day") == list(
        TIMESTAMPS.strftime("%Y-%m-%d")
    )
    if "%M" in date_format:
        assert format_period_starts(list(TIMESTAMPS.strftime(date_format)), "hour") == list(
            TIMESTAMPS.strftime("%Y-%m-%d %H:00")
        )


@pytest.mark.parametrize(
    ("time_value", "expected"),
    [
        *[(text, "2024-04-01") for text in ("2024-04", "04/2024", "04.2024", "Apr 2024", 202404)],
        *[(text, "2024-04-01") for text in ("2024Q2", "Q2 2024", "2024-W14", "2024M04")],
        *[(value, "2024-04-01") for value in (date(2024, 4, 1), datetime(2024, 4, 1), 20240401.0)],
        (pd.Period("2024-04-03", "W"), "2024-04-01"),
        ("1st of April 2024", "2024-04-01"),
    ],
)
def test_period_values_map_to_start_date(time_value, expected):
    assert format_period_starts([time_value]) == [expected]


@pytest.mark.parametrize(
    ("period", "pandas_frequency"),
    [
        ("hour", "h"),
        *((name, name[0].upper()) for name in ("day", "week", "month", "quarter", "year")),
    ],
)
def test_periods_match_pandas(period, pandas_frequency):
    time = pd.Series(pd.to_datetime(np.random.default_rng(0).integers(-2e9, 2e9, 500), unit="s"))
    encoding, period_ids = encode_periods(time, period)
    assert (
        np.array(encoding.to_start_times(period_ids))
        == time.dt.to_period(pandas_frequency).dt.start_time
    ).all()
    assert np.ptp(period_ids - time.dt.to_period(pandas_frequency).array.asi8) == 0


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_unix_timestamps_are_parsed(unit):
    assert format_period_starts(TIMESTAMPS.as_unit(unit).asi8, "day") == list(
        TIMESTAMPS.strftime("%Y-%m-%d")
    )


@pytest.mark.parametrize(
    "make_container",
    [
        pd.Series,
        pd.Index,
        list,
        pa.array,
        lambda t: pl.Series(pa.array(t)),
        lambda t: [*map(str, t)],
    ],
)
def test_days_are_local_and_hours_are_unique_at_end_of_dst(make_container):
    time = pd.date_range("2024-11-03", periods=25, freq="h", tz="America/New_York")
    assert set(format_period_starts(make_container(time), "day")) == {"2024-11-03"}
    assert format_period_starts(make_container(time), "hour") == list(
        time.tz_convert(None).strftime("%Y-%m-%d %H:%M")
    )


def test_excel_serial_dates_are_parsed():
    assert format_period_starts([45292, 45292.5], "hour") == [
        "2024-01-01 00:00",
        "2024-01-01 12:00",
    ]


def test_equal_instants_with_different_offsets_have_same_period():
    time = ["2024-01-01T12:00Z", "2024-01-01 17:30+05:30", "2024-01-01 08:30:00-0330"]
    assert set(format_period_starts(time)) == {"2024-01-01 12:00:00"}


@pytest.mark.parametrize(
    ("time", "period", "message", "error_class"),
    [
        (["01/01/2024", "01/02/2024"], None, "row 1.*could be 2024-02-01 or 2024-01-02", RowError),
        (["24-01-15"], None, "could be 2015-01-24 or 2024-01-15", RowError),
        (["13/01/2024", "01/14/2024"], None, "row 1.*different day-month order", RowError),
        (["2024-01-01", "2024-02-30"], None, "row 1.*not a date", RowError),
        (
            ["2024-01-01 10:00:00"] * 2 + ["2024-01-01 25:00:00"],
            None,
            "row 2.*not a date",
            RowError,
        ),
        (["2024-01-01 13:00 PM"], None, "not a date", RowError),
        (["2024-01-01", None], None, "row 1.*missing", RowError),
        (pd.to_datetime(["2024-01-01", None]), "day", "row 1.*missing", RowError),
        ([1, np.nan], None, "row 1.*missing", RowError),
        (["1", "2", "x"], None, "row 2.*not a number", RowError),
        ([1, 52], "week", "requires dates", InvalidParameterError),
        ([1, 2], "fortnight", "period='fortnight' is invalid", InvalidParameterError),
        ([True, False], None, "one date or number", InvalidInputError),
    ],
)
def test_encode_periods_rejects_invalid_input(time, period, message, error_class):
    with pytest.raises(error_class, match=message):
        encode_periods(time, period)


@pytest.mark.parametrize("container", [list, pl.Series])
def test_two_digit_year_of_ambiguous_century_is_rejected(container):
    times = ["15-Mar-69", "15-Mar-39", "15-Mar-2048"]
    assert format_period_starts(container(times), "year") == ["1969", "2039", "2048"]
    with pytest.raises(RowError, match="row 3: '15-Mar-48' has a two-digit year"):
        encode_periods(container([*times, "15-Mar-48"]), "year")


def test_six_digits_are_not_read_as_months_for_weekly_periods():
    assert format_period_starts([202301, 202312], "quarter") == ["2023-Q1", "2023-Q4"]
    with pytest.raises(InvalidParameterError, match="requires dates"):
        encode_periods([202301, 202312], "week")


def test_month_with_hyphenated_two_digit_year():
    assert format_period_starts(["Dec-09", "Jan-24"], "month") == ["2009-12", "2024-01"]
    for text in ("Jan 24", "24-Jan", "Jan-5"):  # days without a year
        with pytest.raises(RowError, match="is not a date"):
            encode_periods([text], "month")
