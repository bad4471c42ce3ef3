"""Tests of horizons in text, and of durations in calendar units."""

import numpy as np
import pandas as pd
import pytest

from calibrant.exceptions import AmbiguousInputError, InvalidParameterError
from calibrant.timeseries.durations import Horizon, compute_durations


def to_microseconds(times):
    return np.array(times, "datetime64[us]").view(np.int64)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("12months", (12, "month")),
        (" 12 Months ", (12, "month")),
        ("12mo", (12, "month")),
        ("1y", (1, "year")),
        ("5-year", (5, "year")),
        ("2,5 yrs", (2.5, "year")),
        ("30D", (30, "day")),
        ("48h", (48, "hour")),
        ("6 weeks", (6, "week")),
        ("4q", (4, "quarter")),
        ("1e3", (1000, None)),
    ],
)
def test_horizon_parses_number_and_unit(text, expected):
    assert Horizon.from_text(text) == expected


@pytest.mark.parametrize("text", ["", "months", "0", "-3d", "inf", "nan", "3s", "1y6mo", "1,825d"])
def test_horizon_rejects_invalid_text(text):
    with pytest.raises(InvalidParameterError, match="horizon"):
        Horizon.from_text(text)


def test_horizon_rejects_ambiguous_unit():
    with pytest.raises(AmbiguousInputError, match="12months"):
        Horizon.from_text("12M")


@pytest.mark.parametrize("month_count", [0, 1, 6, 12, 13, 48])
@pytest.mark.parametrize("first_start", ["1968-01-01", "2023-01-01 09:30"])
def test_months_match_pandas_date_offset(first_start, month_count):
    start = pd.date_range(first_start, periods=800)
    end = start + pd.DateOffset(months=month_count)
    start, end = to_microseconds(start), to_microseconds(end)
    assert (compute_durations(start, end, "month") == month_count).all()
    assert (compute_durations(start, end, "year") == month_count / 12).all()
    assert (compute_durations(start, end - 10**6, "month") < month_count).all()
    assert (compute_durations(start, end + 10**6, "month") > month_count).all()


@pytest.mark.parametrize(
    ("unit", "expected"),
    [("hour", 336), ("day", 14), ("week", 2), ("month", 0.5), ("quarter", 0.5 / 3)],
)
def test_partial_month_is_proportion_of_its_days(unit, expected):
    start, end = to_microseconds([["2023-01-31"], ["2023-02-14"]])
    assert compute_durations(start, end, unit) == pytest.approx([expected])
