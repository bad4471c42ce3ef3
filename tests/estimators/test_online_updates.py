"""Tests that `OnlineCalibration` learns each row once, in any order, and rejects mistyped times."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy.special import expit, softmax
from support import make_binary_data

import calibrant as cb
from calibrant.exceptions import AmbiguousInputError, InputWarning, StalePeriodError
from calibrant.methods.online import ledger

MONDAY = np.datetime64("2024-01-01")
ALL_ROWS = slice(None)
SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"


class PredictionLog:
    """100 rows for each of 70 days, whose calibration changes on day 45."""

    def __init__(self, kind="dates", period="week"):
        rng, self.period = np.random.default_rng(0), period
        self.day = np.arange(70).repeat(100)
        size, has_changed = len(self.day), self.day >= 45
        self.time = MONDAY + self.day.astype("m8[D]")
        if kind == "timestamps":
            self.time = np.sort(self.time + rng.integers(0, 86_400, size).astype("m8[s]"))
        if kind == "multiclass":
            z = rng.normal(0, 2, (size, 3))
            true_z = np.where(has_changed[:, None], 0.6 * z + [1, 0, 0], z)
            self.scores, self.y = softmax(z, axis=1), (true_z + rng.gumbel(size=z.shape)).argmax(1)
        else:
            z = rng.normal(-1, 1.3, size)
            self.scores = expit(z).round(1 if kind == "rounded" else 15).clip(0.05, 0.95)
            self.y = (rng.random(size) < expit(z + 0.8 * has_changed)).astype(int)
        self.weights = {}
        if kind == "weighted":
            self.weights = {
                "sample_weight": 1 + rng.random(size),
                "counts": rng.choice([1, 2], size),
            }

    def fit(self, rows=ALL_ROWS, **options):
        return self.update(cb.OnlineCalibration(self.period), rows, **options)

    def update(self, cal, rows=ALL_ROWS, **options):
        weights = {name: values[rows] for name, values in self.weights.items()}
        return cal.partial_fit(
            self.scores[rows], self.y[rows], time=self.time[rows], **weights, **options
        )

    def compute_mean_error(self, cal):
        """Check that `cal` has learnt each row once, and compare it with one fit to all rows."""
        expected = self.fit()
        states = [json.loads(x.to_bytes())["state"] for x in (cal, expected)]
        assert states[0]["rows"] == pytest.approx(states[1]["rows"])
        assert cal.description_ == expected.description_
        np.testing.assert_allclose(cal.prior_, expected.prior_, atol=0.03)
        return np.abs(cal.transform(self.scores) - expected.transform(self.scores)).mean()


def reload_calibrator(cal):
    return cb.load(cal.to_bytes())


KINDS = ["dates", "timestamps", "rounded", "weighted", "multiclass"]


@pytest.mark.parametrize("kind", KINDS)
def test_new_only_with_whole_log_matches_single_fit(kind):
    log = PredictionLog(kind)
    order = np.random.default_rng(1).permutation(7000)
    cal = log.fit(np.setdiff1d(np.arange(5750), order[:2000]))
    cal = log.update(reload_calibrator(cal), order, new_only=True)
    assert cal.row_counts_["late"] > 1500 and log.compute_mean_error(cal) < 1e-9
    content = cal.to_bytes()
    assert log.update(cal, new_only=True).to_bytes() == content and not cal.row_counts_["learnt"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("period", "overlap"), [("week", 0), ("month", 0), ("week", 230)])
def test_daily_updates_with_new_rows_or_rolling_log_match_single_fit(kind, period, overlap):
    log = PredictionLog(kind, period)
    cal = log.fit(slice(5750))  # until noon on a Tuesday
    for start in range(5750, 7000, 250):
        rows = slice(start - overlap, start + 250)
        cal = log.update(reload_calibrator(cal), rows, new_only=overlap > 0)
        assert cal.row_counts_["unmatched"] == 0
    assert log.compute_mean_error(cal) < (0.01 if kind == "multiclass" else 0.002)


@pytest.mark.parametrize("first_days", [range(56), range(63, 70)])
def test_periods_in_reverse_order_match_single_fit(first_days):
    log = PredictionLog()
    cal = log.fit(np.isin(log.day, first_days))
    for week in sorted(set(range(10)) - {day // 7 for day in first_days}, reverse=True):
        cal = log.update(reload_calibrator(cal), log.day // 7 == week)
    assert log.compute_mean_error(cal) < (1e-9 if len(first_days) > 7 else 0.005)


@pytest.mark.parametrize("kind", ["dates", "timestamps", "multiclass"])
def test_late_rows_of_one_class_are_learnt(kind):
    log = PredictionLog(kind)
    is_late = (log.y == 1) & (np.arange(7000) % 3 == 0)
    cal = log.fit(~is_late)
    error_before = np.abs(cal.transform(log.scores) - log.fit().transform(log.scores)).mean()
    log.update(cal, is_late)
    assert cal.row_counts_["learnt"] == is_late.sum()
    assert cal.row_counts_["late"] == (is_late & (log.day < 63)).sum()
    assert log.compute_mean_error(cal) < error_before * (0.6 if kind == "multiclass" else 0.3)


def test_late_rows_in_shuffled_rolling_log_are_learnt_once():
    log = PredictionLog()
    is_late = (log.y == 1) & (np.arange(7000) % 3 == 0) & (log.day >= 56)
    rows = np.random.default_rng(1).permutation(np.arange(5000, 7000))
    cal = log.update(log.fit(~is_late), rows, new_only=True)
    assert cal.row_counts_["learnt"] == is_late.sum() and log.compute_mean_error(cal) < 0.01
    assert log.update(cal, rows, new_only=True).row_counts_["repeated"] == 2000


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [ALL_ROWS, slice(100, 200), slice(3400, 4200)])
def test_repeated_rows_are_rejected(kind, rows):
    log = PredictionLog(kind)
    cal = log.fit(slice(3500))
    content = cal.to_bytes()
    with pytest.raises(StalePeriodError, match=r"new_only=True .* append=True"):
        log.update(cal, rows)
    assert cal.to_bytes() == content
    assert log.update(reload_calibrator(cal), rows, append=True).row_counts_["repeated"] == 0
    assert log.update(cal, rows, new_only=True).row_counts_["repeated"] >= 100


def test_many_late_rows_with_tied_scores_are_learnt_once():
    log = PredictionLog()
    log.scores, log.time[2000:] = log.scores.round(3), np.resize(log.time[:700], 5000)
    late_rows = slice(2000, None)
    assert log.update(log.fit(slice(2000)), late_rows).row_counts_["late"] == 5000
    with pytest.raises(StalePeriodError):
        log.update(log.fit(), late_rows)


def make_coarse_log(kind):
    """Return a log whose scores have 1 or 2 decimals, or are the 12 leaf values of a tree."""
    log = PredictionLog()
    if kind == "tree":
        log.scores = expit(np.digitize(log.scores, np.linspace(0.1, 0.9, 11)) / 3 - 2)
    else:
        log.scores = log.scores.round(kind)
    return log


@pytest.mark.parametrize("kind", [1, 2, "tree"])
@pytest.mark.parametrize(("batch_size", "new_only"), [(1, False), (1, True), (4, False)])
def test_stream_of_coarse_scores_loses_no_row(kind, batch_size, new_only):
    log = make_coarse_log(kind)
    cal = log.fit(slice(1020))
    for start in range(1020, 1120, batch_size):
        log.update(cal, slice(start, start + batch_size), new_only=new_only)
        assert cal.row_counts_["learnt"] == batch_size


@pytest.mark.parametrize(("kind", "batch_size"), [(1, 40), ("tree", 40), (2, 5), (15, 3)])
def test_rerun_and_growing_log_of_coarse_scores_are_recognized(kind, batch_size):
    log, rows = make_coarse_log(kind), slice(1020, 1020 + batch_size)
    cal = log.update(log.fit(slice(1020)), rows)
    with pytest.raises(StalePeriodError):
        log.update(cal, rows)
    assert log.update(cal, rows, new_only=True).row_counts_["repeated"] == batch_size
    assert log.update(cal, slice(rows.stop + 1), new_only=True).row_counts_["learnt"] == 1


@pytest.mark.parametrize("kind", KINDS)
def test_new_only_skips_subset_of_learnt_rows(kind):
    log, rows = PredictionLog(kind), slice(6000, None, 3)
    cal = log.fit()
    content = cal.to_bytes()
    with pytest.warns(InputWarning, match="append=True"):
        assert log.update(cal, rows, new_only=True).to_bytes() == content
    assert cal.row_counts_["unmatched"] >= 300
    assert log.update(cal, rows, append=True).row_counts_["learnt"] >= 334


@pytest.mark.parametrize("end", [1060, 1100])
def test_rolling_log_that_starts_within_last_day_reports_skipped_rows(end):
    log = PredictionLog()
    with pytest.warns(InputWarning, match="pass the whole log"):
        cal = log.update(log.fit(slice(1050)), slice(1030, end), new_only=True)
    assert cal.row_counts_["repeated"] == 0
    assert cal.row_counts_["learnt"] + cal.row_counts_["unmatched"] == end - 1030


@pytest.mark.parametrize("scale", ["probability", "increasing score", "decreasing score"])
@pytest.mark.parametrize("inverted_column", ["y", "scores"])
def test_inverted_update_is_rejected_unless_append(scale, inverted_column):
    log, rows = PredictionLog(), slice(6300, None)
    if scale == "decreasing score":
        log.scores = 1 - log.scores
    cal = log.update(cb.OnlineCalibration("week", scale=scale.split()[-1]), slice(5600))
    content = log.update(cal, slice(5600, 6300)).to_bytes()
    column = getattr(log, inverted_column)
    column[rows] = 1 - column[rows]
    for input_rows, new_only in (rows, False), (ALL_ROWS, True):
        with pytest.raises(AmbiguousInputError, match=r"inverted.*append=True"):
            log.update(cal, input_rows, new_only=new_only)
    assert cal.to_bytes() == content
    assert log.update(cal, rows, append=True).row_counts_["learnt"] == 700


def test_log_with_inverted_learnt_labels_is_not_refitted():
    log = PredictionLog()
    cal = log.fit()
    log.y = 1 - log.y
    with pytest.raises(AmbiguousInputError, match="inverted"):
        log.update(cal, new_only=True)


@pytest.mark.parametrize(("slope", "shift"), [(0, 0), (-0.1, 0), (1, 4), (0.2, -3)])
def test_weak_or_drifted_update_is_learnt(slope, shift):
    rng = np.random.default_rng(0)
    z = rng.normal(-1, 1.3, 50_000)
    y = rng.random(len(z)) < expit(slope * z + shift)
    cal = PredictionLog().fit().partial_fit(expit(z), y, time="2024-03-11")
    assert cal.row_counts_["learnt"] == len(z)


def test_direction_of_few_ranking_scores_does_not_reject_update():
    log = PredictionLog()
    cal = cb.OnlineCalibration(scale="score").fit([0.1, 0.2, 0.7, 0.8], [1, 1, 0, 0])
    assert cal.partial_fit(log.scores, log.y).row_counts_["learnt"] == 7000


@pytest.mark.parametrize("date_format", ["%d/%m/%Y", "%m/%d/%Y"])
@pytest.mark.parametrize("first_format", [None, "%Y-%m-%d"])
def test_date_order_is_inferred_once_and_saved(date_format, first_format):
    log = PredictionLog()
    dates = pl.Series(log.time)
    log.time = dates.dt.strftime(first_format or date_format).to_numpy()
    cal = log.fit(slice(2000))
    log.time = dates.dt.strftime(date_format).to_numpy()
    cal = reload_calibrator(log.update(cal, slice(2000, 3100)))
    assert log.update(cal, slice(3100, 3600)).description_.endswith("2024-02-05")
    summary = cb.summarize(pl.DataFrame({"p": log.scores, "y": log.y}), "p", "y")
    assert cal.partial_fit(summary, time=log.time[6400]).description_.endswith("2024-03-04")


def test_log_is_recognized_after_its_scores_are_rounded():
    log = PredictionLog()
    cal = log.fit(slice(5750))
    log.scores = log.scores.round(3)
    with pytest.raises(StalePeriodError):
        log.update(cal)
    assert log.compute_mean_error(log.update(cal, new_only=True)) < 1e-9


def test_revised_labels_are_refitted_or_reported():
    log = PredictionLog()
    cal = log.fit()
    log.y[6000:6100] = 1
    with pytest.warns(InputWarning, match="skipped 100 rows of the period 2024-02-26.*whole log"):
        assert log.update(cal, slice(5000, None), new_only=True).row_counts_["unmatched"] == 100
    assert log.compute_mean_error(log.update(cal, new_only=True)) < 1e-9


def test_merged_ledger_entries_still_count_rows(monkeypatch):
    monkeypatch.setattr(ledger, "_MAX_ENTRY_COUNT", 10)
    log = PredictionLog()
    cal = log.fit(slice(50, 6000))
    assert len(json.loads(cal.to_bytes())["state"]["ledger"]) == 10
    assert log.update(cal, new_only=True).row_counts_["learnt"] == 1050
    assert log.compute_mean_error(cal) < 1e-9


def test_grown_summary_is_learnt_once():
    log = PredictionLog()
    frame = pl.DataFrame({"p": log.scores, "y": log.y, "day": log.time})
    first, grown = (cb.summarize(rows, "p", "y", by="day") for rows in (frame[:5750], frame))
    cal = cb.OnlineCalibration("week").fit(first)
    with pytest.raises(StalePeriodError):
        cal.partial_fit(grown)
    assert log.compute_mean_error(cal.partial_fit(grown, new_only=True)) < 1e-3


def test_version_2_state_learns_rest_of_its_last_period():
    path = SAVED_DIRECTORY / "version-2" / "online.json"  # 105 rows in 3 weeks, up to 2024-01-15
    log = PredictionLog()
    state = json.loads(cb.load(path).to_bytes())["state"]
    assert state["open"] == [] and len(state["ledger"]) == 1
    with pytest.raises(StalePeriodError):
        log.update(cb.load(path), log.day == 16)
    cal = log.update(cb.load(path), log.day == 16, append=True)
    assert "3 periods" in cal.description_ and json.loads(cal.to_bytes())["state"]["rows"] == 205
    assert log.compute_mean_error(log.update(cb.load(path), new_only=True)) < 1e-9


@pytest.mark.parametrize("period", ["day", "week", "month", "quarter", None])
@pytest.mark.parametrize("mistyped_rows", [[-1], [-30, -20, -10, -1], slice(-200, None)])
def test_mistyped_year_is_rejected_and_preserves_state(period, mistyped_rows):
    log = PredictionLog(period=period)
    cal = log.fit(slice(-200))
    content = cal.to_bytes()
    log.time[mistyped_rows] += np.timedelta64(366, "D")
    for fit_rows in (log.fit, lambda: log.update(cal, slice(-200, None))):
        with pytest.raises(AmbiguousInputError, match=r"2025.*allow_gaps=True"):
            fit_rows()
    assert cal.to_bytes() == content
    assert "2025" in log.update(cal, slice(-200, None), allow_gaps=True).description_


@pytest.mark.parametrize("period", ["week", None])
def test_mistyped_years_throughout_log_are_rejected(period):
    log = PredictionLog(period=period)
    log.time[::500] += np.timedelta64(366, "D")
    log.time[1] -= np.timedelta64(3660, "D")
    with pytest.raises(AmbiguousInputError, match="only 14 rows"):
        log.fit()


@pytest.mark.parametrize("period", ["day", "week", None])
@pytest.mark.parametrize("days", [-366, 20])
def test_earlier_or_slightly_later_mistyped_date_barely_changes_fit(period, days):
    log = PredictionLog(period=period)
    expected = log.fit().transform(log.scores)
    log.time[-2:] += np.timedelta64(days, "D")
    for cal in (log.fit(), log.update(log.fit(slice(-200)), slice(-200, None))):
        np.testing.assert_allclose(cal.transform(log.scores), expected, atol=0.01)


@pytest.mark.parametrize(
    ("period", "days"),
    [
        ("day", [*range(30), 45]),
        ("week", [*range(0, 70, 7), *range(250, 320, 7), 615]),
        ("week", [365 * year + day for year in range(6) for day in range(0, 100, 7)][:-12]),
        ("day", range(0, 400, 30)),
        (None, np.random.default_rng(0).geometric(0.05, 30).cumsum()),
        ("year", [0, 370, 1100]),
    ],
    ids=["holiday", "third-season", "sixth-season", "monthly", "sparse", "years"],
)
def test_ordinary_gaps_are_accepted(period, days):
    log = PredictionLog(period=period)
    log.time = (MONDAY + np.array(days).astype("m8[D]")).repeat(20)
    size = len(log.time)
    assert log.fit(slice(size)).row_counts_["learnt"] == size
    cal = log.update(log.fit(slice(size - 20)), slice(size - 20, size))
    assert cal.row_counts_["learnt"] == 20


def test_one_vs_rest_update_rejects_respelled_labels():
    p, y = make_binary_data(2000)
    labels = np.where(y, "fraud", np.where(np.arange(2000) % 2, "ok", "declined"))
    cal = cb.OnlineCalibration(pos_label="fraud").fit(p[:1000], labels[:1000])
    saved_bytes = cal.to_bytes()
    with pytest.raises(AmbiguousInputError, match="no row has the positive label 'fraud'"):
        cal.partial_fit(p[1000:], y[1000:])
    assert cal.to_bytes() == saved_bytes
    assert cal.partial_fit(p[1000:1005], ["ok"] * 5).row_counts_["learnt"] == 5
    assert cal.partial_fit(p[1000:], ["ok"] * 1000, append=True).row_counts_["learnt"] == 1000
