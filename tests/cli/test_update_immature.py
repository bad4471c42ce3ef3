"""Tests of `calibrant fit --time` and `calibrant update` on a log whose old rows gain outcomes."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss

import calibrant as cb

FIT_COMMAND = "fit log.csv --score p --time day --horizon 5d"


def write_log(as_of, first_day=0, loss_rate=1e-9, daily_rows=300):
    """Write the rows that are known on day `as_of` to log.csv, and return them."""
    rng, day = np.random.default_rng(0), np.arange(12).repeat(daily_rows)
    z, delay = rng.normal(-1, 1, len(day)), rng.integers(0, 6, len(day))
    converts = rng.random(len(day)) < expit(z)
    age = np.minimum(as_of - day, np.floor(rng.exponential(1 / loss_rate, len(day))))
    has_event, dates = converts & (delay <= age), pd.date_range("2024-01-01", periods=20)
    rows = pd.DataFrame(
        {
            "day": dates[day],
            "p": expit(z + 0.5),
            "elapsed": np.where(has_event, delay, age),
            "status": np.where(has_event, "bought", "open"),
            "bought_on": dates[day + delay].where(has_event),
            "converts": converts,
        }
    )[(day >= first_day) & (day <= as_of)]
    rows.to_csv("log.csv", index=False)
    return rows


@pytest.mark.parametrize(
    ("fit_options", "update_options"),
    [
        ("--label status --duration elapsed --event-of-interest bought --censored open", ""),
        ("--event-time bought_on --as-of 2024-01-09", "--as-of 2024-01-11"),
    ],
)
def test_update_reuses_the_outcome_options_and_matches_one_fit(cli, fit_options, update_options):
    write_log(8)
    result = cli(f"{FIT_COMMAND} {fit_options}")
    assert "1,200 mature and learnt; 1,500 immature and learnt provisionally" in result.out
    rows = write_log(10, first_day=3)
    result = cli(f"update cal.json log.csv --new-only --json {update_options}")
    counts = {"learnt": 600, "repeated": 300, "provisional": 1500, "omitted": 0}
    assert counts.items() <= json.loads(result.out)["rows"].items()
    content, rows = Path("cal.json").read_bytes(), write_log(10)
    outcome = cb.TimeToEvent(rows.elapsed, rows.status == "bought", 5)
    expected = cb.OnlineCalibration().fit(rows.p, outcome, time=rows.day).transform(rows.p)
    np.testing.assert_allclose(cb.load("cal.json").transform(rows.p), expected, atol=1e-7)
    result = cli(f"update cal.json log.csv --new-only {update_options}")
    assert result.exit_code == 0 and "nothing new" in result.out
    assert Path("cal.json").read_bytes() == content
    result = cli(f"update cal.json log.csv --new-only --horizon 4d {update_options}")
    assert result.exit_code == 2 and "fitted with 5 days" in result.err


def test_fit_measures_the_log_loss_of_final_outcomes(cli):
    rows = write_log(8, loss_rate=0.15, daily_rows=5000)
    options = "--label status --duration elapsed --event-of-interest bought --censored open"
    result = cli(f"{FIT_COMMAND} {options} --report report.html")
    before = re.search(r"([\d.]+) before, [\d.]+ after, on 2 later mature periods", result.out)
    assert float(before[1]) == pytest.approx(log_loss(rows.converts, rows.p), abs=0.015)
    assert "later mature periods" in Path("report.html").read_text()
