"""Tests of the conversion of durations and event codes by `TimeToEvent`."""

from datetime import timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.model_selection import train_test_split

import calibrant as cb
from calibrant.exceptions import (
    AmbiguousInputError,
    InputWarning,
    InvalidInputError,
    InvalidParameterError,
    RowError,
)

DURATION = [1, 2, 3, 5, 5, 5, 6, 9]
EVENT = [1, 0, 2, 1, 0, 2, 1, 0]
RISK = np.linspace(0.6, 0.2, 8)


def count_statuses(outcome):
    summary = cb.diagnose(outcome, RISK).follow_up
    return summary.events, summary.competing, summary.censored, summary.at_risk


def test_event_at_horizon_counts_and_follow_up_to_horizon_is_known():
    assert count_statuses(cb.TimeToEvent(DURATION, EVENT, horizon=5)) == (2, 2, 1, 3)


@pytest.mark.parametrize("container", [list, np.array, pd.Series, pd.Categorical, pl.Series])
@pytest.mark.parametrize(
    ("codes", "options"),
    [
        ([0, 1, 2], {}),
        ([0.0, 1.0, 2.0], {}),
        (["0", "1", "2"], {}),
        ([0, 7, 1], {"event_of_interest": 7}),
        (["Censored", "relapse ", "death"], {"event_of_interest": "Relapse"}),
        (["", "default", "prepaid"], {"event_of_interest": "default"}),
        ([None, "default", "prepaid"], {"event_of_interest": "default"}),
        (["alive", "relapse", "dead"], {"event_of_interest": "relapse", "censored": "alive"}),
        ([0, 1, 2], {"censored": 9}),
        (["Lost to follow-up", "yes", "death"], {}),
        ([1, 2, 3], {"event_of_interest": 2, "censored": [1, 9]}),
    ],
)
def test_event_codes_are_equivalent(container, codes, options):
    event = container([codes[code] for code in EVENT])
    assert count_statuses(cb.TimeToEvent(DURATION, event, 5, **options)) == (2, 2, 1, 3)


@pytest.mark.parametrize("codes", [[False, True], ["no", "yes"], ["FALSE", "TRUE"]])
def test_boolean_codes_need_no_option(codes):
    event = [codes[code == 1] for code in EVENT]
    assert count_statuses(cb.TimeToEvent(DURATION, event, 5)) == (2, 0, 2, 4)


@pytest.mark.parametrize(
    ("duration", "horizon", "unit"),
    [
        (np.array(DURATION, "m8[D]"), np.timedelta64(120, "h"), None),
        (np.array(DURATION, "m8[Y]"), np.timedelta64(60, "M"), None),
        (pd.Series(pd.to_timedelta(DURATION, "D")), pd.Timedelta(days=5), None),
        (pl.Series([timedelta(days) for days in DURATION]), timedelta(5), None),
        ([timedelta(days) for days in DURATION], 5, "day"),
        (DURATION, timedelta(weeks=5), "week"),
        (np.float32(DURATION) / np.float32(7), 5 / 7, None),
    ],
)
def test_time_types_are_equivalent(duration, horizon, unit):
    assert count_statuses(cb.TimeToEvent(duration, EVENT, horizon, unit=unit)) == (2, 2, 1, 3)


def test_byte_codes_are_text():
    event = np.array([b"0", b"relapse", b"death"])[EVENT]
    assert count_statuses(cb.TimeToEvent(DURATION, event, 5, "relapse")) == (2, 2, 1, 3)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("dtypes", [(bool, float), (int, int), (float, float)])
def test_structured_array_has_both_fields(order, dtypes):
    fields = [np.equal(EVENT, 1).astype(dtypes[0]), np.array(DURATION, dtypes[1])][::order]
    outcome = cb.TimeToEvent(np.rec.fromarrays(fields), horizon=5)
    assert count_statuses(outcome) == (2, 0, 2, 4)


@pytest.mark.parametrize(
    ("arguments", "error_class", "pattern"),
    [
        (([1, -2], [1, 0], 5), RowError, "duration, row 1: -2 is negative"),
        (([1, np.nan], [1, 0], 5), RowError, "duration, row 1"),
        ((np.array([1, "NaT"], "m8[D]"), [1, 0], timedelta(5)), RowError, "duration, row 1"),
        (([1, 2], [1, np.nan], 5), RowError, "event, row 1"),
        (([1, 2], [1], 5), InvalidInputError, "shape"),
        (([1, 0], [2.5, 7.1], 5), InvalidInputError, "swapped"),
        ((EVENT, DURATION, 5), InvalidInputError, "swapped"),
        (([1, 2], [1, -1], 5), AmbiguousInputError, "censored="),
        (([1, 2], 5), InvalidParameterError, "horizon="),
        (([True, False], [2, 7], 5), InvalidInputError, "elapsed"),
        ((np.array([1, 2], "M8[D]"), [1, 0], 5), InvalidInputError, "elapsed"),
        (([1, 2], [0, 2], 5), InvalidInputError, "event_of_interest"),
        (([1, 2], [1, 0], 5, 0), InvalidParameterError, "code for censoring"),
        (([1, 2], ["dead", "alive"], 5, "dead"), AmbiguousInputError, "censored="),
        (([1, 2], [1, 0], timedelta(5)), AmbiguousInputError, "unit="),
        (([1, 2], [1, 0]), InvalidParameterError, "horizon"),
        (([1, 2], [1, 0], 0), InvalidParameterError, "positive"),
        (([1, 2], [1, 0], [1, 2]), InvalidParameterError, "horizon"),
        (([1, 2], None, 5), InvalidParameterError, "event is required"),
    ],
)
def test_invalid_arguments_raise(arguments, error_class, pattern):
    with pytest.raises(error_class, match=pattern):
        cb.TimeToEvent(*arguments)


def test_censoring_code_that_matches_no_row_raises():
    with pytest.raises(AmbiguousInputError, match="none is known to mean censoring"):
        cb.TimeToEvent([1, 2], ["dead", "alive"], 5, "dead", censored="alve")


def test_codes_one_and_two_warn_unless_censored_is_passed():
    with pytest.warns(InputWarning, match="competing events"):
        cb.TimeToEvent([1, 2], [1, 2], 5)
    assert "1 censored" in repr(cb.TimeToEvent([1, 2], [1, 2], 5, 2, censored=1))


def test_event_that_has_not_occurred_is_accepted_if_censored_is_passed():
    with pytest.warns(InputWarning, match="not occurred yet"):
        outcome = cb.TimeToEvent([1, 2], ["open", "prepaid"], 5, "default", censored="open")
    assert "0 events, 1 competing, 1 censored" in repr(outcome)


def test_input_is_not_modified():
    duration = np.array([1.0, 5 + 1e-9, 9.0])
    cb.TimeToEvent(duration, [1, 0, 0], 5)
    assert duration.tolist() == [1.0, 5 + 1e-9, 9.0]


def test_scikit_learn_splits_an_outcome_with_its_rows():
    outcome = cb.TimeToEvent(pd.Series(DURATION), EVENT, 5)
    rows, _, subset, _ = train_test_split(np.arange(8), outcome, random_state=0)
    assert repr(subset) == repr(cb.TimeToEvent(np.take(DURATION, rows), np.take(EVENT, rows), 5))


def test_permuted_pandas_index_raises():
    rng = np.random.default_rng(0)
    risk = pd.Series(rng.uniform(0.05, 0.95, 500))
    duration = pd.Series(rng.exponential(-1 / np.log1p(-risk))).sample(frac=1, random_state=0)
    with pytest.raises(AmbiguousInputError, match=r"duration\.index is a permutation"):
        cb.diagnose(cb.TimeToEvent(duration, np.ones(500), 1), risk)


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda y: cb.diagnose(y, np.full((8, 4), 0.25)), "pass one column"),
        (lambda y: cb.diagnose(y, RISK, pos_label=0), "event_of_interest"),
        (lambda y: cb.PerLabel().fit(np.c_[RISK, RISK], y), "cannot be converted"),
        (lambda y: cb.diagnose(np.rec.fromarrays([EVENT, DURATION]), RISK), r"TimeToEvent\(y"),
        (lambda y: cb.abstention(y, RISK), "censored subjects"),
    ],
)
def test_unsupported_uses_raise(call, pattern):
    with pytest.raises(ValueError, match=pattern):
        call(cb.TimeToEvent(DURATION, EVENT, 5))
