"""Tests that `calibrant monitor` matches `cb.monitor` for each input format."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from support import make_multiclass_data

import calibrant as cb
from calibrant.io import timed_loader
from calibrant.io.formats import parquet

MONITOR_COMMAND = "monitor --score p --label y --time day --period month --json"


@pytest.fixture
def rows():
    rng = np.random.default_rng(0)
    day = pd.date_range("2024-01-01", "2024-06-30").repeat(20)
    z = rng.normal(-1, 1.2, len(day))
    y = pd.array(rng.random(len(z)) < expit(z + (day.month >= 4)), "Int64")
    y[-50:] = None
    extra_columns = {"site": rng.choice(["a", "b"], len(z)), "w": rng.integers(0, 4, len(z))}
    return pd.DataFrame({"id": range(len(z)), "day": day, "p": expit(z), "y": y, **extra_columns})


def extract_period_statistics(report):
    """Return an array of the per-period statistics in `report`, the output of `to_dict`."""
    periods = [period for series in [report, *report["segments"]] for period in series["periods"]]
    keys = "rows", "waiting", "predicted", "observed", "score_shift"
    return np.array(
        [
            [*(period[key] for key in keys), *(period["slope"] or dict.fromkeys("abc")).values()]
            for period in periods
        ],
        float,
    )


def assert_matches_library(result, expected, **tolerance):
    actual = json.loads(result.out)
    assert result.exit_code == (expected.alarm is not None) and actual["passed"] == (
        expected.alarm is None
    )
    assert actual["verdict"][:50] == expected.verdict[:50]
    np.testing.assert_allclose(
        extract_period_statistics(actual),
        extract_period_statistics(expected.to_dict()),
        **tolerance,
    )


@pytest.mark.parametrize(
    ("options", "column_parameters"),
    [
        ("", {}),
        ("--weight w --by site", {"sample_weight": "w", "by": "site"}),
        ("--counts w", {"counts": "w"}),
        ("--groups site", {"groups": "site"}),
    ],
)
def test_monitor_matches_library_in_memory_and_aggregated(
    cli, rows, options, column_parameters, monkeypatch
):
    if "counts" in column_parameters:  # distinct scores with counts would be duplicated cases
        rows = rows.assign(p=rows.p.round(2).clip(0.01, 0.99))
    expected = cb.monitor(
        rows.y,
        rows.p,
        rows.day,
        "month",
        **{name: rows[column] for name, column in column_parameters.items()},
    )
    rows.assign(y=rows.y.map({0: "No", 1: "Yes"})).to_csv("log.csv", index=False)
    assert_matches_library(cli(f"{MONITOR_COMMAND} log.csv {options}"), expected, rtol=1e-6)
    rows.sample(frac=1, random_state=0).to_parquet("log.parquet")
    monkeypatch.setattr(parquet, "MAX_BATCH_CELLS", 2000)
    monkeypatch.setattr(timed_loader, "get_max_in_memory_rows", lambda column_count: 1000)
    assert_matches_library(cli(f"{MONITOR_COMMAND} log.parquet {options}"), expected, atol=5e-3)


def test_monitor_treats_ids_missing_from_labels_file_as_unlabeled(cli, rows):
    rows.drop(columns="y").to_csv("scores.csv", index=False)
    rows[["id", "y"]].dropna().to_csv("labels.csv", index=False)
    result = cli(f"{MONITOR_COMMAND} scores.csv --labels labels.csv --on id --report r.html")
    assert_matches_library(result, cb.monitor(rows.y, rows.p, rows.day, "month"), rtol=1e-6)
    assert "50 have no label yet" in result.err


def test_monitor_supports_event_counts_and_multiclass(cli):
    columns = {"day": ["2024-01", "2024-02"], "p": 0.5, "n": 100, "k": [45, None]}
    pd.DataFrame(columns).to_csv("k.csv", index=False)
    result = cli("monitor k.csv --score p --events k --counts n --time day --json")
    assert [(period["rows"], period["events"]) for period in json.loads(result.out)["periods"]] == [
        (100, 45),
        (100, None),
    ]
    p, y = make_multiclass_data()
    day = np.arange(len(y)) * 3 // len(y)
    labels = np.where(np.arange(len(y)) < len(y) - 5, y, None)
    pd.DataFrame(p).add_prefix("p").assign(y=labels, day=day).to_csv("m.csv", index=False)
    assert_matches_library(
        cli("monitor m.csv --score p* --label y --time day --json"),
        cb.monitor(labels, p, day),
        rtol=1e-6,
    )


@pytest.mark.parametrize("time_zone", ["Asia/Tokyo", "+05:30"])
def test_monitor_uses_column_time_zone_for_periods(cli, rows, time_zone):
    rows.assign(day=rows.day.dt.tz_localize(time_zone)).to_parquet("log.parquet")
    assert_matches_library(
        cli(f"{MONITOR_COMMAND} log.parquet"),
        cb.monitor(rows.y, rows.p, rows.day, "month"),
        rtol=1e-6,
    )


def test_monitor_resolves_date_order_from_later_file_or_option(cli, rows):
    formatted_rows = rows.assign(day=rows.day.dt.strftime("%d/%m/%Y"))
    is_ambiguous_date = rows.day.dt.day <= 12
    formatted_rows[is_ambiguous_date].to_csv("a.csv", index=False)
    formatted_rows[~is_ambiguous_date].to_csv("b.csv", index=False)
    assert_matches_library(
        cli(f"{MONITOR_COMMAND} a.csv b.csv"),
        cb.monitor(rows.y, rows.p, rows.day, "month"),
        rtol=1e-6,
    )
    result = cli(f"{MONITOR_COMMAND} a.csv")
    assert (
        result.exit_code == 2
        and "line 22" in result.err
        and "--date-order dmy or mdy" in result.err
    )
    rows = rows[is_ambiguous_date]
    assert_matches_library(
        cli(f"{MONITOR_COMMAND} a.csv --date-order dmy"),
        cb.monitor(rows.y, rows.p, rows.day, "month"),
        rtol=1e-6,
    )


@pytest.mark.parametrize(("last_month", "exit_code"), [(3, 0), (5, 1)])
def test_monitor_evaluates_periods_with_one_missing_label(cli, rows, last_month, exit_code):
    rows.loc[rows.day.dt.month.drop_duplicates().index, "y"] = None
    rows[rows.day.dt.month <= last_month].to_csv("log.csv", index=False)
    result = cli(f"{MONITOR_COMMAND} log.csv")
    assert result.exit_code == exit_code
    assert json.loads(result.out)["missing_labels"] == last_month


def test_monitor_exits_2_if_all_periods_are_incomplete(cli, rows):
    rows[-100:].to_csv("log.csv", index=False)
    result = cli(f"{MONITOR_COMMAND} log.csv")
    assert result.exit_code == 2 and json.loads(result.out)["status"] == "waiting"


def test_monitor_uses_immature_cohorts(cli):
    rng = np.random.default_rng(0)
    start = np.arange(16).repeat(500)
    has_event = rng.random(len(start)) < np.where(start < 11, 0.1, 0.4)
    event_time = np.where(has_event, rng.integers(1, 13, len(start)), 99)
    columns = {"months": np.minimum(event_time, 16 - start), "y": event_time <= 16 - start}
    day = (np.datetime64("2023-01") + start.astype("m8[M]")).astype(str)
    pd.DataFrame({"day": day, "p": 0.1, **columns}).to_csv("loans.csv", index=False)
    result = cli(f"{MONITOR_COMMAND} loans.csv --duration months --horizon 12")
    outcome = cb.TimeToEvent(*columns.values(), horizon=12)
    expected = cb.monitor(outcome, np.full(len(start), 0.1), day, "month").to_dict()
    actual = json.loads(result.out)
    assert result.exit_code == 1 and actual["alarm"]["since"] == "2023-12-01"
    assert actual["vintages"] == expected["vintages"]
