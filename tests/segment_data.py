"""Segment columns of every supported dtype, and data with a calibration curve per segment."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import calibrant as cb

HOURLY_TIMESTAMPS = [datetime(2024, 3, 31) + timedelta(hours=hours) for hours in range(3)]
UTC_TIMESTAMPS = pl.Series([hour.replace(tzinfo=UTC) for hour in HOURLY_TIMESTAMPS])
SEGMENT_COLUMNS = {
    "text": pl.Series(["UK", "é", "007"]),
    "unnormalized-text": pl.Series(["UK ", "\t1.0", "TRUE"]),
    "versions": pl.Series(["1.1", "1.10", "01.1"]),
    "integers": pl.Series([7, -2, 2**53 + 1]),
    "floats": pl.Series([0.1, 1 / 3, 2.0]),
    "float32": pl.Series([0.1, 1 / 3, 2.0], dtype=pl.Float32),
    "booleans": pl.Series([True, False, False]),
    "decimals": pl.Series([Decimal("1.50"), Decimal("2.00"), Decimal("0.10")]),
    "dates": pl.Series([date(2024, month, 1) for month in (1, 2, 3)]),
    "timestamps": pl.Series(HOURLY_TIMESTAMPS),
    "subsecond-timestamps": pl.Series(
        [HOURLY_TIMESTAMPS[0] + timedelta(milliseconds=250 * i) for i in range(3)]
    ),
    "tz-aware": UTC_TIMESTAMPS.dt.convert_time_zone("Europe/Paris"),  # spans a DST transition
    "times-of-day": pl.Series([time(9), time(10, 30), time(23)]),
}
parametrize_segment_columns = pytest.mark.parametrize(
    "values", SEGMENT_COLUMNS.values(), ids=SEGMENT_COLUMNS
)


def make_segment_frame(values, n_rows=1500):
    """Return a frame with a different logit shift for each of the three `values` in column "g"."""
    rng = np.random.default_rng(0)
    codes, z = np.arange(n_rows) % 3, rng.normal(0, 1, n_rows)
    y = rng.random(n_rows) < expit(z + np.array([-1.5, 1.5, 0.7])[codes])
    return pl.DataFrame({"p": expit(z).round(3), "y": y.astype(int), "g": values.gather(codes)})


def compute_expected_probabilities(rows):
    """Fit to integer segment codes, as a reference that does not depend on value matching."""
    codes = rows["g"].to_physical().rank("dense").to_numpy()
    return cb.PerGroup(cb.PlattScaling()).fit_transform(rows["p"], rows["y"], groups=codes)


def fit_per_group(rows):
    return cb.PerGroup(cb.PlattScaling()).fit(rows["p"], rows["y"], groups=rows["g"])
