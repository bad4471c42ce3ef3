"""Tests of time-to-event outcomes on the command line, from durations and from dates."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

import calibrant as cb
from calibrant.cli.loading import load_data, load_timed_data
from calibrant.cli.options import DataOptions, ReportOptions, TimeOptions
from calibrant.validation import constants
from calibrant.validation.follow_up import CENSORED, COMPETING_EVENT, EVENT, EVENT_FREE

AS_OF = pd.Timestamp("2024-06-30")
DURATION_FLAGS = "--score p --label code --duration days --horizon 365d"
DATE_FLAGS = "--score p --time start --event-time end --as-of 2024-06-30 --horizon 365d"
DURATION_OPTIONS = {"label": ["code"], "duration": "days"}
DATE_OPTIONS = {"label": ["code"], "event_time": "end", "as_of": "2024-06-30"}


@pytest.fixture
def loans(cli):
    """Write loans.csv, in which 1 is a default and 2 is a prepayment."""
    rng, row_count = np.random.default_rng(0), 600
    frame = pd.DataFrame({"id": range(row_count), "p": rng.beta(3, 7, row_count).round(4)})
    frame["start"] = AS_OF - pd.to_timedelta(rng.integers(1, 900, row_count), "D")
    event_days = np.ceil(rng.exponential([365 / -np.log1p(-frame.p), np.full(row_count, 3000)]))
    end = frame.start + pd.to_timedelta(event_days.min(axis=0), "D")
    frame["end"] = end.where(end <= AS_OF)
    frame["days"] = (frame.end.fillna(AS_OF) - frame.start).dt.days
    frame["code"] = np.where(frame.end.isna(), 0, 1 + event_days.argmin(axis=0))
    frame["baseline"], frame["region"] = (frame.p**1.2).round(4), rng.choice(["n", "s"], row_count)
    frame.to_csv("loans.csv", index=False)
    return frame


def build_outcome(frame, **options):
    return cb.TimeToEvent(frame.days, frame.code, 365, unit="day", **options)


def load_outcome(*paths, horizon="365d", **options):
    """Return the follow-up of the files' outcome, and their dropped rows."""
    time_options = TimeOptions("start" if "event_time" in options else None)
    data_options = DataOptions(list(paths), ["p"], horizon=horizon, **options)
    if time_options.time is None:
        dataset, _ = load_data(data_options, ReportOptions(), evaluation_only=True)
        return dataset.y._follow_up, dataset.dropped_rows
    sample, *_ = load_timed_data(data_options, time_options, ReportOptions(), evaluation_only=True)
    return sample.follow_up, sample.metadata.dropped_rows


def assert_same_outcome(loaded, frame, expected_dropped_rows=None):
    (actual, dropped_rows), expected = loaded, build_outcome(frame)._follow_up
    np.testing.assert_allclose(actual.duration, expected.duration)
    np.testing.assert_array_equal(actual.status, expected.status)
    assert dict(dropped_rows) == (expected_dropped_rows or {})


def run_json(cli, command):
    result = cli(f"{command} --json")
    assert result.exit_code == 0, result.err
    return json.loads(result.out)


def assert_same_json(actual, result):
    expected = json.loads(json.dumps(result.to_dict()))
    assert {key: actual[key] for key in expected} == expected


@pytest.mark.parametrize("flags", [DURATION_FLAGS, f"{DATE_FLAGS} --label code"])
def test_check_matches_library(cli, loans, flags):
    actual = run_json(cli, f"check loans.csv {flags} --grades 4 --thresholds 0.2,0.3")
    outcome = build_outcome(loans)
    assert_same_json(actual, cb.diagnose(outcome, loans.p))
    assert_same_json(actual["backtest"], cb.backtest(outcome, loans.p, 4))
    assert_same_json(actual["decision_curve"], cb.decision_curve(outcome, loans.p, [0.2, 0.3]))


def test_check_with_segments_and_groups_matches_library(cli, loans):
    loans.assign(id=loans.id // 2).to_csv("loans.csv", index=False)
    actual = run_json(cli, f"check loans.csv {DURATION_FLAGS} --by region --groups id")
    expected = cb.diagnose(build_outcome(loans), loans.p, by=loans.region, groups=loans.id // 2)
    assert_same_json(actual, expected)


def test_check_versus_matches_library(cli, loans):
    loans.loc[:9, "baseline"] = np.nan
    loans.to_csv("loans.csv", index=False)
    actual = run_json(cli, f"check loans.csv {DURATION_FLAGS} --versus baseline")
    expected = cb.diagnose(build_outcome(loans), {"p": loans.p, "baseline": loans.baseline})
    assert_same_json(actual, expected)


def test_period_makes_start_date_order_rows(cli, loans):
    actual = run_json(cli, f"check loans.csv {DATE_FLAGS} --label code --period month")
    expected = cb.diagnose(build_outcome(loans), loans.p, time=loans.start.dt.to_period("M"))
    assert actual["n_times"] == 30
    assert actual["intercept"] == pytest.approx(expected.intercept._asdict())


def test_compare_matches_library(cli, loans):
    actual = run_json(cli, f"compare loans.csv {DATE_FLAGS} --label code --method platt")
    assert_same_json(actual, cb.compare(loans.p, build_outcome(loans), methods=["platt"]))


@pytest.mark.parametrize("flags", [DURATION_FLAGS, f"{DATE_FLAGS} --label code"])
def test_fit_matches_library(cli, loans, flags):
    assert cli(f"fit loans.csv {flags} --method platt").exit_code == 0
    expected = cb.PlattScaling().fit(loans.p, build_outcome(loans)).transform(loans.p)
    np.testing.assert_allclose(cb.load("cal.json").transform(loans.p), expected)


def test_fit_from_dates_is_online_unless_it_has_segments(cli, loans):
    command = f"fit loans.csv {DATE_FLAGS} --label code -o cal.json"
    assert "Method    online" in cli(f"{command} --period quarter").out
    assert "a curve for each of 2 segments" in cli(f"{command} --by region").out


def test_status_lines_describe_codes_and_times(cli, loans):
    loans["code"] = loans.code.map({0: "Active", 1: "Default", 2: "Prepaid"})
    loans.to_csv("loans.csv", index=False)
    output = cli(f"check loans.csv {DATE_FLAGS} --label code --event-of-interest default").out
    assert "code; event: Default; competing: Prepaid; censored: Active\n" in output
    latest_time = max(loans.start.max(), loans.end.max())
    assert f"from start to end, as of 2024-06-30 (the data ends at {latest_time:%F})" in output


@pytest.mark.parametrize("options", [DURATION_OPTIONS, DATE_OPTIONS])
@pytest.mark.parametrize("suffix", ["parquet", "xlsx", "jsonl", "npz"])
def test_each_format_gives_same_outcome(loans, suffix, options):
    frame = pl.from_pandas(loans.drop(columns="region"))
    if suffix == "npz":
        np.savez("loans.npz", **{column.name: column.to_numpy() for column in frame})
    else:
        writer = {"parquet": "parquet", "xlsx": "excel", "jsonl": "ndjson"}[suffix]
        getattr(frame, f"write_{writer}")(f"loans.{suffix}")
    assert_same_outcome(load_outcome(f"loans.{suffix}", **options), loans)


def test_npy_arrays_give_same_result(cli, loans):
    for name in ("p", "days", "code"):
        np.save(name, loans[name])
    actual = run_json(cli, "check p.npy --label code.npy --duration days.npy --horizon 365d")
    assert_same_json(actual, cb.diagnose(build_outcome(loans), loans.p))


@pytest.mark.parametrize("options", [DURATION_OPTIONS, DATE_OPTIONS])
def test_several_files_give_same_outcome(loans, options):
    loans = loans.sort_values("code")
    loans[:100].to_csv("a.csv", index=False)  # it has no event
    loans[100:].to_parquet("b.parquet")
    assert_same_outcome(load_outcome("a.csv", "b.parquet", **options), loans)


def test_large_file_is_not_summarized_or_subsampled(cli, loans, monkeypatch):
    monkeypatch.setattr(constants, "MAX_IN_MEMORY_ROWS", 100)
    monkeypatch.setattr(constants, "MAX_IN_MEMORY_SCORES", 100)
    assert "600 rows of loans.csv\n" in cli(f"fit loans.csv {DURATION_FLAGS} --method platt").out
    assert_same_outcome(load_outcome("loans.csv", **DURATION_OPTIONS), loans)
    assert_same_outcome(load_outcome("loans.csv", **DATE_OPTIONS), loans)


@pytest.mark.parametrize("writer", ["to_csv", "to_parquet"])
def test_timedeltas_are_converted_to_unit_of_horizon(cli, loans, writer):
    loans["days"] += 0.25
    getattr(loans.assign(days=pd.to_timedelta(loans.days, "D")), writer)("timedeltas")
    follow_up, _ = load_outcome("timedeltas", horizon="52weeks", **DURATION_OPTIONS)
    np.testing.assert_allclose(follow_up.duration, (loans.days / 7).clip(upper=52))
    assert "needs a unit" in cli(f"check timedeltas {DURATION_FLAGS} --horizon 365").err


@pytest.mark.parametrize(
    ("codes", "options"),
    [
        ([0.0, 1.0, 2.0], {}),
        (["censored", "event", "death"], {}),
        (["No", "Yes", "Died"], {}),
        (["none", "relapse", "death"], {"event_of_interest": "Relapse"}),
        ([None, "relapse", "death"], {"event_of_interest": "relapse"}),
        ([0, "relapse", "death"], {"event_of_interest": "relapse"}),
        (["alive", "relapse", "death"], {"event_of_interest": "relapse", "censored": ["alive,x"]}),
        ([1, 2, 3], {"event_of_interest": "2", "censored": ["1"]}),
        ([None, 1, 2], {"censored": [""]}),
        (["NA", 1, 2], {"censored": ["NA"]}),
    ],
)
@pytest.mark.parametrize("time_options", [DURATION_OPTIONS, DATE_OPTIONS])
def test_event_codes_give_same_outcome(loans, codes, options, time_options):
    loans.assign(code=np.array(codes, object)[loans.code]).to_csv("loans.csv", index=False)
    assert_same_outcome(load_outcome("loans.csv", **time_options, **options), loans)


@pytest.mark.parametrize(
    "format_dates",
    [
        lambda x: x.dt.strftime("%d/%m/%Y"),
        lambda x: x.dt.strftime("%b %d, %Y").fillna("NULL"),
        lambda x: x.dt.strftime("%Y%m%d").fillna("NaT"),
        lambda x: x.dt.strftime("%F").fillna("9999-12-31"),
        lambda x: x.dt.strftime("%FT%T-05:00"),
        lambda x: (x - pd.Timestamp("1899-12-30")).dt.days,
        lambda x: (x - pd.Timestamp("1970-01-01")).dt.total_seconds(),
    ],
)
def test_date_formats_give_same_outcome(loans, format_dates):
    frame = loans.assign(start=format_dates(loans.start), end=format_dates(loans.end))
    frame.to_csv("loans.csv", index=False)
    assert_same_outcome(load_outcome("loans.csv", **DATE_OPTIONS), loans)


def test_columns_in_different_time_zones_give_same_outcome(loans):
    start, end = (loans[name].dt.tz_localize("Asia/Tokyo") for name in ("start", "end"))
    loans.assign(start=start, end=end.dt.tz_convert("America/Lima")).to_parquet("zones.parquet")
    for as_of in ("2024-06-30", "2024-06-29T15:00:00Z"):
        assert_same_outcome(load_outcome("zones.parquet", **DATE_OPTIONS | {"as_of": as_of}), loans)


@pytest.mark.parametrize("decimal", [".", ","])
def test_numeric_times_give_same_outcome(loans, decimal):
    frame = loans.assign(**{x: (loans[x] - AS_OF).dt.days + 1000.5 for x in ("start", "end")})
    frame.to_csv("loans.csv", index=False, sep=";", decimal=decimal)
    options = DATE_OPTIONS | {"as_of": "1000.5"}
    assert_same_outcome(load_outcome("loans.csv", horizon="365", **options), loans)


def test_event_dates_determine_order_of_start_dates(cli, loans):
    loans["start"] = loans.start.dt.to_period("M").dt.start_time
    loans["days"] = (loans.end.fillna(AS_OF) - loans.start).dt.days
    loans.to_csv("loans.csv", index=False, date_format="%d/%m/%Y")
    assert_same_outcome(load_outcome("loans.csv", **DATE_OPTIONS), loans)
    assert cli(f"check loans.csv {DATE_FLAGS} --label code --period month").exit_code == 0


def test_months_are_calendar_months(cli):
    rows = [
        ("2023-01-15", "2024-01-15", 1, EVENT),
        ("2023-01-15", "2024-01-16", 1, EVENT_FREE),
        ("2020-02-29", "2021-02-28", 1, EVENT),
        ("2020-02-29", "2021-03-01", 1, EVENT_FREE),
        ("2023-06-30", "", 0, EVENT_FREE),
        ("2023-07-01", "", 0, CENSORED),
        ("2023-01-15", "2023-05-01", 0, CENSORED),
        ("2023-01-15 14:00", "2023-01-15", 2, COMPETING_EVENT),
    ]
    frame = pd.DataFrame(rows, columns=["start", "end", "code", "status"]).assign(p=0.3)
    frame.to_csv("rows.csv")
    follow_up, _ = load_outcome("rows.csv", horizon="12months", **DATE_OPTIONS)
    assert follow_up.status.tolist() == frame.status.tolist()
    assert (follow_up.horizon, follow_up.unit) == (12, "month")


def test_without_label_each_date_is_event(loans):
    loaded = load_outcome("loans.csv", **DATE_OPTIONS | {"label": None})
    assert_same_outcome(loaded, loans.assign(code=loans.code.clip(upper=1)))


def test_past_as_of_date_replays_history(cli, loans):
    as_of = pd.Timestamp("2023-12-31")
    past = loans[loans.start <= as_of].assign(code=lambda x: x.code.where(x.end <= as_of, 0))
    past["days"] = (past.end.fillna(as_of).clip(upper=as_of) - past.start).dt.days
    dropped_rows = {"not_started": len(loans) - len(past)}
    loaded = load_outcome("loans.csv", **DATE_OPTIONS | {"as_of": "31 Dec 2023"})
    assert_same_outcome(loaded, past, dropped_rows)
    actual = run_json(cli, f"check loans.csv {DATE_FLAGS} --label code --as-of 2023-12-31")
    assert actual["dropped_rows"] == dropped_rows
    assert "after the as-of date" in actual["verdict"]


def test_as_of_is_optional_if_every_row_has_end_date(loans):
    loans.assign(end=loans.end.fillna(AS_OF)).to_csv("loans.csv")
    assert_same_outcome(load_outcome("loans.csv", **DATE_OPTIONS | {"as_of": None}), loans)


@pytest.mark.parametrize("code", [0, None, "active"])
def test_rows_without_any_event_can_be_loaded(loans, code):
    loans = loans[loans.code == 0]
    loans.assign(code=code).to_csv("loans.csv")
    assert_same_outcome(load_outcome("loans.csv", **DATE_OPTIONS), loans)


@pytest.mark.parametrize(("options", "name"), [(DURATION_OPTIONS, "days"), (DATE_OPTIONS, "start")])
def test_rows_with_missing_values_are_counted(loans, options, name):
    frame = loans.sort_values("code", ascending=False, ignore_index=True)
    incomplete_frame = frame.copy()
    incomplete_frame.loc[0, "p"] = incomplete_frame.loc[1:2, "code"] = None
    incomplete_frame.loc[3:5, name] = None
    incomplete_frame.to_csv("loans.csv")
    dropped_rows = {"missing_score": 1, "missing_label": 2, "missing_time": 3}
    assert_same_outcome(load_outcome("loans.csv", **options), frame[6:], dropped_rows)


@pytest.mark.parametrize("options", [DURATION_OPTIONS, DATE_OPTIONS])
def test_label_file_of_all_subjects_drops_unmatched_rows(loans, options):
    loans[["id", "p", "start"]].to_csv("scores.csv", index=False)
    loans[:4:-1][["id", "end", "days", "code"]].to_csv("labels.csv", index=False)
    loaded = load_outcome("scores.csv", labels="labels.csv", on="id", **options)
    assert_same_outcome(loaded, loans[5:], {"unmatched_id": 5})


def test_label_file_with_censoring_dates_drops_unmatched_rows(loans):
    loans[["id", "p", "start"]].to_csv("scores.csv", index=False)
    loans[5:][["id", "end", "code"]].fillna({"end": AS_OF}).to_csv("labels.csv", index=False)
    loaded = load_outcome("scores.csv", labels="labels.csv", on="id", **DATE_OPTIONS)
    assert_same_outcome(loaded, loans[5:], {"unmatched_id": 5})


@pytest.mark.parametrize("label", [["code"], None])
def test_label_file_of_only_events_keeps_unmatched_rows(cli, loans, label):
    loans[["id", "p", "start"]].to_csv("scores.csv", index=False)
    loans[loans.code > 0][["id", "end", "code"]].to_parquet("events.parquet")
    options = DATE_OPTIONS | {"label": label, "labels": "events.parquet", "on": "id"}
    expected = loans if label else loans.assign(code=loans.code.clip(upper=1))
    assert_same_outcome(load_outcome("scores.csv", **options), expected)
    output = cli(f"fit scores.csv {DATE_FLAGS} --labels events.parquet --on id --method platt").out
    assert f"no event in {(loans.code == 0).sum()} rows absent from the label file" in output


def test_label_file_overrides_durations_of_score_file(loans):
    loans[["id", "p"]].assign(days=0).to_csv("scores.csv", index=False)
    loans.assign(days=pd.to_timedelta(loans.days, "D")).to_parquet("labels.parquet")
    options = DURATION_OPTIONS | {"labels": "labels.parquet", "on": "id", "horizon": "52weeks"}
    follow_up, _ = load_outcome("scores.csv", **options)
    np.testing.assert_allclose(follow_up.duration, (loans.days / 7).clip(upper=52))


@pytest.mark.parametrize(
    ("flags", "cells", "expected"),
    [
        (DURATION_FLAGS, {"days": -3}, "column 'days': -3 is negative"),
        (DURATION_FLAGS, {"days": "soon"}, "column 'days': 'soon' is not a number"),
        (DURATION_FLAGS, {"code": "l"}, "column 'code': 'l' is not a numeric"),
        (f"{DURATION_FLAGS} --scale probability", {"p": 7}, "column 'p': 7"),
        (f"{DURATION_FLAGS} --time start", {"start": "soon"}, "column 'start': 'soon' is not"),
        (DATE_FLAGS, {"start": "2023-02-30"}, "column 'start': '2023-02-30' is not a date"),
        (DATE_FLAGS, {"end": "soon"}, "column 'end': 'soon' is not a date"),
        (DATE_FLAGS, {"end": "2001-01-01"}, "column 'end': '2001-01-01' is before the start"),
        (f"{DATE_FLAGS} --label code", {"end": "", "code": 1}, "column 'code': 1 is the code of"),
        (f"{DATE_FLAGS} --label code", {"end": "", "code": 3}, "column 'code': 3 is the code of"),
    ],
)
def test_error_locates_invalid_cell(cli, loans, flags, cells, expected):
    frame = pd.read_csv("loans.csv", dtype=object)
    frame.loc[0, "p"] = frame.loc[1, "days"] = None
    frame.loc[40, list(cells)] = list(cells.values())
    frame.to_csv("loans.csv", index=False)
    result = cli(f"check loans.csv {flags}")
    assert result.exit_code == 2
    assert f"loans.csv, line 42, {expected}" in result.err


@pytest.mark.parametrize("name", ["days", "code"])
def test_blank_cells_in_all_censored_rows_are_rejected(cli, loans, name):
    loans.assign(**{name: loans[name].where(loans.code > 0)}).to_csv("loans.csv")
    result = cli(f"check loans.csv {DURATION_FLAGS}")
    assert result.exit_code == 2
    assert "all other rows have an event" in result.err


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--score p --label code --horizon 5", "--horizon applies to a time-to-event"),
        ("--score p --label code --censored 0", "--censored applies to a time-to-event"),
        ("--score p --label code --duration days", "--duration needs --horizon"),
        ("--score p --duration days --horizon 5", "--duration needs --label"),
        ("--score p --event-time end --horizon 5d", "--event-time needs --time"),
        ("--score p --time start --event-time end --horizon 5d", "--as-of is required"),
        (f"{DURATION_FLAGS} --event-time end", "cannot be combined with --event-time"),
        (f"{DURATION_FLAGS} --multilabel", "cannot be combined with --multilabel"),
        (f"{DURATION_FLAGS} --pos-label 2", "pass --event-of-interest"),
        (f"{DURATION_FLAGS} --as-of 2024-01-01", "remove --as-of"),
        (f"{DURATION_FLAGS} --score baseline", "needs one --score"),
        (f"{DURATION_FLAGS} --features days", "leaks the outcome"),
        (f"{DURATION_FLAGS} --horizon 1y", "pass --horizon 365.25days"),
        (f"{DURATION_FLAGS} --horizon 12m", "months or minutes"),
        (f"{DURATION_FLAGS} --horizon 2000", "--horizon"),
        (f"{DURATION_FLAGS} --event-of-interest 7", "column 'code': it has the codes 0, 1, 2"),
        (f"{DURATION_FLAGS} --event-of-interest 0", "is a code for censoring"),
        (f"{DURATION_FLAGS} --duration code", "code"),
        ("--score p --label days --duration code --horizon 1", "not swapped"),
        (f"{DATE_FLAGS} --event-of-interest 2", "--event-of-interest needs --label"),
        (f"{DATE_FLAGS} --horizon 12", "needs a unit"),
        (f"{DATE_FLAGS} --as-of soon", "--as-of: 'soon' is not a date"),
        (f"{DATE_FLAGS} --as-of 01/02/2024", "--date-order"),
        (f"{DATE_FLAGS} --as-of 36", "--as-of is a number"),
        (f"{DATE_FLAGS} --as-of 2001-01-01", "before every start"),
        (f"{DATE_FLAGS} --event-time days", "--event-time is a number"),
    ],
)
def test_invalid_options_exit_with_status_2(cli, loans, flags, expected):
    result = cli(f"fit loans.csv {flags}")
    assert result.exit_code == 2
    assert expected in result.err
    assert not Path("cal.json").exists()


def test_many_dated_rows_without_a_code_are_refused(cli, loans):
    loans.assign(code=loans.code.where(loans.code != 2)).to_csv("blank.csv", index=False)
    result = cli(f"check blank.csv {DATE_FLAGS} --label code")
    assert result.exit_code == 2 and "have an --event-time but no code" in result.err
    assert cli(f"check blank.csv {DATE_FLAGS} --label code --censored=").exit_code == 0
