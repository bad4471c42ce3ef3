"""Tests of feature parsing for large integers, durations, formatted text and unknown values."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from feature_data import make_formatted_feature_data
from numpy.testing import assert_array_equal

import calibrant as cb
from calibrant import runtime
from calibrant.exceptions import ExportError, InputWarning, InvalidInputError

RNG = np.random.default_rng(0)
LEVELS, P = RNG.integers(0, 4, 4000), RNG.uniform(0.1, 0.4, 4000)
Y = RNG.random(4000) < P + 0.3 * (LEVELS == 1)


@pytest.mark.parametrize("first_code", [20240115, 10**9 + 1, 10**14 + 1])
def test_audit_distinguishes_adjacent_large_integers(first_code):
    segment = cb.audit(Y, P, {"code": first_code + LEVELS}).segments[0]
    assert segment.rows == np.count_nonzero(LEVELS == 1)


@pytest.mark.parametrize("sign", ["%", " ％"])
def test_percent_feature_rejects_number_without_percent_sign(sign):
    texts = [f"{12.5 + 50 * level}{sign}" for level in LEVELS]
    cal = cb.load(cb.Multicalibration().fit(P, Y, features={"x": texts}).to_bytes())
    for values in ([12.5, 62.5], ["12.5", "62.5"], pl.Series([12, None]), ["12.5%", "62.5"]):
        with pytest.raises(InvalidInputError, match=r"no percent sign.*'12.5%'"):
            cal.transform([0.2, 0.2], features={"x": values})
    p = cal.transform([0.2] * 3, features={"x": ["12.5%", "62.5%", "112.5%"]})
    assert p[1] > max(p[0], p[2]) + 0.1
    assert_array_equal(cal.transform([0.2] * 2, features={"x": [0.125, 0.625]}), p[:2])


@pytest.mark.slow
def test_duration_feature_rejects_unitless_numbers():
    frame = pd.DataFrame({"wait": pd.to_timedelta(10 * LEVELS, unit="D")})
    cal = cb.Multicalibration().fit(P, Y, features=frame)
    expected = cal.transform(P, features=frame)
    for equivalent_frame in (pl.from_pandas(frame), frame.astype(object)):
        np.testing.assert_array_equal(
            cb.load(cal.to_bytes()).transform(P, features=equivalent_frame), expected
        )
    with pytest.raises(InvalidInputError, match="must contain durations"):
        cal.transform(P, features={"wait": 10 * LEVELS})
    with pytest.raises(ExportError, match="number of days"):
        cal.to_sql("p", "duckdb")
    assert "days" in cb.audit(Y, P, frame).segments[0].rule


def test_formatted_features_match_typed_features_in_single_rows():
    p, y, typed_frame, text_frame = make_formatted_feature_data()
    assert cb.audit(y, p, text_frame).to_dict() == cb.audit(y, p, typed_frame).to_dict()
    expected = cb.Multicalibration().fit_transform(p, y, features=typed_frame)
    cal = runtime.load(cb.Multicalibration().fit(p, y, features=text_frame).to_bytes())
    assert_array_equal(cal.transform(p, features=typed_frame), expected)
    rows = text_frame[:60].to_dict("records")
    actual = [cal.transform(p[index], features=row) for index, row in enumerate(rows)]
    assert_array_equal(actual, expected[:60])


def test_date_order_is_inferred_from_all_folds():
    days = np.where(LEVELS == 1, "01/02/2024", "03/04/2024")
    days[0] = "13/04/2024"
    comparison = cb.compare(P, Y, features={"day": days}, methods=[cb.Multicalibration()])
    assert comparison.best.transform([0.2], features={"day": ["2024-02-01"]}) > 0.4


def test_words_among_numbers_are_separate_values_in_fit_and_transform():
    income = np.choose(
        LEVELS.clip(max=2), ["refused", "unknown", (np.arange(4000) / 7).astype(str)]
    )
    assert cb.audit(Y, P, {"income": income}).segments[0].rule == "income is unknown"
    cal = cb.load(cb.Multicalibration().fit(P, Y, features={"income": income}).to_bytes())
    p = cal.transform([0.25] * 3, features={"income": ["unknown ", "refused", 5]})
    assert p == pytest.approx([0.55, 0.25, 0.25], abs=0.06)
    with pytest.raises(ExportError, match="'refused' among its numbers"):
        cal.to_onnx()
    with pytest.raises(InvalidInputError, match="must contain numbers, got 'high'"):
        cal.transform([0.2], features={"income": ["high"]})


@pytest.mark.parametrize("row_count", [1, 5, 1000])
@pytest.mark.parametrize(("value", "message"), [("PARIS", r"\('PARIS'\)"), (None, "is missing")])
def test_unseen_value_warns_in_any_batch_size(row_count, value, message):
    cities = np.array(["Rome", "Paris", "Oslo", "Bern"], object)[LEVELS]
    cal = cb.Multicalibration().fit(P, Y, features={"city": cities})
    batch = cities[:row_count].copy()
    for calibrator in (cal, runtime.load(cal.to_bytes())):
        with warnings.catch_warnings(action="error"):
            calibrator.transform(P[:row_count], features={"city": cities[:row_count]})
        batch[0] = value
        with pytest.warns(InputWarning, match=f"'city'.*{message} in 1 of {row_count:,} rows"):
            calibrator.transform(P[:row_count], features={"city": batch})


@pytest.mark.parametrize("date_format", ["%d-%b-%y", "%m/%d/%y"])
def test_birth_dates_require_four_digit_years(date_format):
    dates = pd.to_datetime(["1962-03-15", "1948-03-15", "1975-03-15", "1999-03-15"])[LEVELS]
    with pytest.raises(InvalidInputError, match="write years with four digits"):
        cb.audit(Y, P, {"born": dates.strftime(date_format)})
    segment = cb.audit(Y, P, {"born": dates.strftime(date_format.replace("y", "Y"))}).segments[0]
    assert segment.rows == np.count_nonzero(LEVELS == 1)


@pytest.mark.parametrize(
    ("values", "is_level"),
    [
        (["EU", "NA", "APAC", None], True),
        (["Mild", "None", "Severe", ""], True),
        (["Paris", "NA", "Rome", None], False),
        (["EU", "NA", "null", None], False),
    ],
)
def test_missing_token_beside_blanks_can_be_a_level(values, is_level):
    cal = cb.Multicalibration().fit(P, Y, features={"x": np.array(values, object)[LEVELS]})
    token_p, blank_p = cal.transform([0.25, 0.25], features={"x": [values[1], None]})
    assert token_p - blank_p == pytest.approx(0.3 * is_level, abs=0.06)
