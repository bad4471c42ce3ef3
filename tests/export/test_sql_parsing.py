"""Tests that each SQL engine compares text and parses numbers and dates as `transform` does."""

import re
from datetime import date
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sqlglot
from databases import DIALECTS
from numpy.testing import assert_allclose
from scipy.special import expit
from support import make_binary_data

import calibrant as cb
from calibrant.exceptions import ExportError, InvalidInputError
from calibrant.export.sql import dialect as sql_dialect

pytestmark = pytest.mark.filterwarnings("ignore:.*not seen in fit", "ignore:the dialect")
parametrize_databases = pytest.mark.parametrize(
    "database", [*DIALECTS, pytest.param("spark", marks=pytest.mark.slow)], indirect=True
)


@cache
def fit_to_levels(calibrator_type, *levels):
    """Fit to rows in which each of `levels` shifts the log odds by a different amount."""
    rng = np.random.default_rng(0)
    codes, z = np.arange(3000) % len(levels), rng.normal(size=3000)
    y = rng.random(3000) < expit(z + np.linspace(-2, 2.5, len(levels))[codes])
    column = [levels[code] for code in codes]
    if calibrator_type == "features":
        calibrator = cb.Multicalibration().fit(expit(z), y, features={"g": column})
        assert calibrator.features_ == ["g"]
        return calibrator
    return cb.PerGroup(cb.PlattScaling()).fit(expit(z), y, groups=column)


def transform_or_nan(calibrator, value):
    """Return the probability of a score of 0.5 with `value`, or NaN if `value` is invalid."""
    if isinstance(calibrator, cb.PerGroup):
        return calibrator.transform([0.5], groups=[value])[0]
    try:
        return calibrator.transform([0.5], features={"g": [value]})[0]
    except InvalidInputError:
        return np.nan


def assert_sql_equals_transform(database, calibrator, values, sql_type=None):
    by = "g" if isinstance(calibrator, cb.PerGroup) else None
    expression = calibrator.to_sql("p", database.dialect, by=by)
    casts = {"g": sql_type} if sql_type else None
    actual = database(expression, {"p": [0.5] * len(values), "g": values}, casts)
    expected = [transform_or_nan(calibrator, value) for value in values]
    assert len(np.unique(expected)) > 1
    mismatches = ~np.isclose(actual, expected, rtol=0, atol=1e-9, equal_nan=True)
    assert [
        value for value, is_mismatch in zip(values, mismatches, strict=True) if is_mismatch
    ] == []


parametrize_calibrator_types = pytest.mark.parametrize("calibrator_type", ["segments", "features"])

CASE_INSENSITIVE_TYPES = {
    "duckdb": ["TEXT COLLATE NOCASE", "TEXT COLLATE NOCASE.NOACCENT"],
    "sqlite": ["TEXT COLLATE NOCASE"],
    "postgres": ["TEXT COLLATE insensitive"],
    "mysql": ["TEXT", "VARCHAR(20) CHARACTER SET latin1", "VARCHAR(20) COLLATE utf8mb4_unicode_ci"],
    "clickhouse": ["String"],
    "spark": ["STRING COLLATE UTF8_LCASE", "STRING COLLATE UNICODE_CI_AI"],
}


@parametrize_databases
@parametrize_calibrator_types
def test_text_comparison_is_exact_under_any_collation(database, calibrator_type):
    calibrator = fit_to_levels(calibrator_type, "a", "A", "e", "é", "7", "2024-01-31")
    if database.dialect == "postgres":
        options = "provider = icu, locale = 'und-u-ks-level1', deterministic = false"
        database.execute(f"CREATE COLLATION IF NOT EXISTS insensitive ({options})")
    values = ["a", "A", "e", "é", "E", "É", "á", " A ", "7.0", "2024-01-31 00:00", "null", "Null"]
    for sql_type in CASE_INSENSITIVE_TYPES[database.dialect]:
        assert_sql_equals_transform(database, calibrator, values, sql_type)


@parametrize_calibrator_types
@pytest.mark.parametrize(
    ("database", "set_statement", "reset_statement"),
    [
        ("duckdb", "SET default_collation = 'nocase'", "RESET default_collation"),
        ("mysql", "SET sql_mode = 'NO_BACKSLASH_ESCAPES,ANSI'", "SET sql_mode = DEFAULT"),
    ],
    indirect=["database"],
)
def test_session_settings_do_not_affect_text_comparison(
    database, set_statement, reset_statement, calibrator_type
):
    levels = ["a", "A", "b\\n", "b\nc", "😀", "😁"]
    database.execute(set_statement)
    try:
        assert_sql_equals_transform(database, fit_to_levels(calibrator_type, *levels), levels)
    finally:
        database.execute(reset_statement)


@parametrize_databases
def test_trailing_spaces_distinguish_segments_in_version_1_file(database):
    calibrator = cb.load(Path(__file__).parents[1] / "saved/version-1/per-group-untidy.json")
    levels = [str(name) for name in calibrator.groups_ if isinstance(name, str)]
    assert any(level != level.rstrip() and level.rstrip() in levels for level in levels)
    assert_sql_equals_transform(database, calibrator, levels)


NUMBERS = ["0", "1", "2", "10", "1.0", "+1", "1.", "010", "1e1", "1E+1", ".1e1", " 2 ", "-0"]
NON_NUMBERS = [
    "n/a",
    "NA",
    "other",
    "",
    "1d",
    "2F",
    "1f",
    "1_0",
    "0x1",
    "1x",
    "1 0",
    "1,0",
    "1e",
    "+",
]
NON_NUMBERS += ["inf", "NaN", "١", "1.0.0", "--1", None]

EXTREME_NUMBERS = ["1e-200", "12e100", "1.0e+001", "1e-310", "1e-999", "1.7976931348623157e308"]


@parametrize_databases
@parametrize_calibrator_types
def test_to_sql_parses_only_valid_numeric_text(database, calibrator_type):
    calibrator = fit_to_levels(calibrator_type, 0, 1, 2, 10)
    values = [*NUMBERS, *NON_NUMBERS, *EXTREME_NUMBERS, "true", "FALSE"]
    assert_sql_equals_transform(database, calibrator, values)


@parametrize_databases
@parametrize_calibrator_types
def test_float32_column_keeps_full_precision(database, calibrator_type):
    levels = np.float32([1 / 3, 2 / 3, 0.1234567, 1234.567]).tolist()
    assert_sql_equals_transform(database, fit_to_levels(calibrator_type, *levels), levels, "REAL")


@pytest.mark.parametrize("database", ["mysql"], indirect=True)
@parametrize_calibrator_types
@pytest.mark.parametrize(
    ("sql_type", "values"),
    [
        ("ENUM('9', '2', '1', '0')", ["0", "1", "2", "9"]),
        ("SET('9', '2', '1', '0')", ["0", "1", "2", "9"]),
        ("BIT(2)", [0, 1, 2, 3]),
        ("DECIMAL(40, 30)", [0, 1, 2, 3]),
    ],
)
def test_mysql_matches_enum_set_bit_and_decimal_by_value(
    database, calibrator_type, sql_type, values
):
    calibrator = fit_to_levels(calibrator_type, 0, 1, 2, 10)
    assert_sql_equals_transform(database, calibrator, values, sql_type)


@pytest.mark.parametrize("database", ["duckdb", "postgres", "mysql"], indirect=True)
def test_time_of_day_matches_with_zero_fractional_seconds(database):
    times = ["09:00:00", "10:30:00"]
    sql_type = "TIME" if database.dialect == "duckdb" else "TIME(6)"
    assert_sql_equals_transform(database, fit_to_levels("segments", *times), times, sql_type)


@parametrize_databases
def test_date_and_number_segments_produce_compact_sql(database):
    rng = np.random.default_rng(0)
    month, store = rng.integers(0, 12, 20_000), rng.integers(0, 10, 20_000)
    z = rng.normal(size=20_000)
    y = rng.random(20_000) < expit(z + rng.normal(size=(12, 10))[month, store])
    groups = pd.DataFrame({"month": [f"2024-{m + 1:02}-01" for m in month], "store": store})
    calibrator = cb.PerGroup(cb.PlattScaling()).fit(expit(z), y, groups=groups)
    expression = calibrator.to_sql("p", database.dialect)
    assert len(expression) < 200_000
    months, stores = ["2024-02-01", "2024-03-01T00:00Z", "2025-01-01"], ["3", "04", "x", None]
    rows = pd.DataFrame(product(months, stores), columns=["month", "store"], dtype=object)
    actual = database(expression, {"p": [0.5] * 12, **rows.to_dict("list")})
    assert len(np.unique(actual)) == 5
    assert_allclose(actual, calibrator.transform([0.5] * 12, groups=rows))


@pytest.mark.parametrize("database", ["sqlite", "mysql", "clickhouse"], indirect=True)
def test_non_numeric_score_returns_null(database):
    calibrator = cb.PlattScaling().fit(*make_binary_data())
    scores = ["0.25", "2.5e-1", "", " ", "n/a", "0.5x", "0,5"]
    actual = database(calibrator.to_sql("p", database.dialect), {"p": scores})
    assert_allclose(actual, [*calibrator.transform([0.25] * 2), *[np.nan] * 5])


@pytest.mark.parametrize("database", ["mysql"], indirect=True)
@parametrize_calibrator_types
def test_mysql_update_succeeds_in_strict_mode(database, calibrator_type):
    calibrator = fit_to_levels(calibrator_type, 0, 1, 2, 10)
    expression = calibrator.to_sql("p", "mysql", by="g" if calibrator_type == "segments" else None)
    expected = database(expression, {"p": ["0.5", "", "0.5"], "g": ["n/a", "1", "1x"]})
    database.execute(f"UPDATE cases SET p = {expression}")
    assert_allclose(np.array(database.execute("SELECT p FROM cases"), float)[:, 0], expected)


DAYS = ["2024-01-31", "2024-02-01", "2024-02-29", "2024-03-01"]
VALID_TIMES = ["2024-01-31T00:00", "2024-02-01 00:00:00.000", "2024-02-29T00:00:00Z", "2000-02-29"]
VALID_TIMES += ["2024-01-31 19:00-05", "2024-01-31T18:30:00-0530", "2024-03-01 05:30:00+05:30"]
VALID_TIMES += ["2024-02-01T00:00Z", "2024-02-01 00:30:00+01:00", "0001-01-01", "9999-12-31"]
INVALID_TIMES = ["2024-02-30", "2023-02-29", "1900-02-29", "2024-04-31", "0000-00-00", "0000-01-01"]
INVALID_TIMES += ["2024-13-01", "2024-02-00", "2024-02-01 25:00", "2024-02-01 00:60", "2024-2-1"]
INVALID_TIMES += ["2024/02/01", "2024-02", "2024", "20240201", "2024-02-01x", "epoch", "now", "NaT"]
INVALID_TIMES += ["2024-02-01 00:00:00+25:00", "2024-02-01 00:00:60", "2024-02-01T", "2024-02-01Z"]


@parametrize_databases
@parametrize_calibrator_types
def test_to_sql_parses_only_valid_iso_dates(database, calibrator_type):
    calibrator = fit_to_levels(calibrator_type, *DAYS)
    end_of_day = [] if database.dialect == "spark" else ["2024-01-31 24:00:00"]
    values = [*DAYS, *VALID_TIMES, *end_of_day, *INVALID_TIMES, None]
    assert_sql_equals_transform(database, calibrator, values)


def test_timestamp_pattern_accepts_exactly_valid_dates():
    pattern = re.compile(sql_dialect._TIMESTAMP)
    years = [0, 1, 4, 100, 400, 999, *range(1896, 2105), 2400, 9996, 9999]
    texts = [
        f"{y:04}-{m:02}-{d:02}" for y in years for m in range(14) for d in (0, 1, *range(28, 33))
    ]
    for text in texts:
        try:
            is_valid = bool(date.fromisoformat(text))
        except ValueError:
            is_valid = False
        assert bool(pattern.fullmatch(text)) == is_valid, text


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
@pytest.mark.parametrize("date_style", ["SQL, DMY", "German", "Postgres, MDY"])
@parametrize_calibrator_types
def test_postgres_date_matching_ignores_datestyle(database, date_style, calibrator_type):
    calibrator = fit_to_levels(calibrator_type, *DAYS)
    database.execute(f"SET DateStyle = '{date_style}'")
    try:
        for sql_type in ("DATE", "TIMESTAMP", "TIMESTAMPTZ"):
            values = [f"{day} 00:00:00+00:00" for day in DAYS]
            assert_sql_equals_transform(database, calibrator, values, sql_type)
    finally:
        database.execute("RESET DateStyle")


@pytest.mark.parametrize(
    ("database", "sql_type"),
    [
        *[(dialect, "TIMESTAMPTZ") for dialect in ("duckdb", "postgres", "clickhouse")],
        pytest.param("spark", "TIMESTAMP", marks=pytest.mark.slow),
    ],
    indirect=["database"],
)
def test_timestamps_are_matched_in_utc(database, sql_type):
    """05:00 UTC is 00:00 in New York and 14:00 in Tokyo, which are segments too."""
    calibrator = fit_to_levels("segments", *(f"2024-01-31 {hour:02}:00:00" for hour in (0, 5, 14)))
    values = [f"2024-01-31 {hour:02}:00:00+00:00" for hour in (0, 5, 14)]
    assert_sql_equals_transform(database, calibrator, values, sql_type)


@pytest.mark.parametrize("dialect", sql_dialect.UNTESTED_DIALECTS)
def test_untested_dialects_parse_and_use_safe_casts_for_segments(dialect):
    levels = ["é'", "7", "0.5", *["2024-01-31"] * (dialect != "oracle")]
    expression = fit_to_levels("segments", *levels).to_sql("p", dialect, by="g")
    tree = sqlglot.parse_one(expression, dialect=dialect)
    assert {column.name for column in tree.find_all(sqlglot.exp.Column)} - {"BINARY"} == {"p", "g"}
    assert re.search("TRY_CAST|SAFE_CAST|DEFAULT NULL ON CONVERSION ERROR", expression)
    assert "CLOB" not in expression
    assert ("COLLATE" in expression) == (dialect != "trino")  # Trino has no collations


@pytest.mark.parametrize("dialect", ["bigquery", "databricks", "snowflake"])
@pytest.mark.parametrize("levels", [DAYS, [0, 1, 2, 10], ["a", "A"]])
def test_untested_dialects_parse_with_features(dialect, levels):
    expression = fit_to_levels("features", *levels).to_sql("p", dialect)
    tree = sqlglot.parse_one(expression, dialect=dialect)
    assert {"p", "g"} <= {column.name for column in tree.find_all(sqlglot.exp.Column)}
    assert (tree.find(sqlglot.exp.TryCast) is None) == (levels == ["a", "A"])


def test_tsql_literals_are_unicode_without_line_continuation():
    expression = fit_to_levels("segments", "東京", "a\\\nb").to_sql("p", "tsql", by="g")
    assert "IN (N'東京')" in expression
    assert "IN (N'a\\' + N'\nb')" in expression


def test_tsql_case_nesting_depth_does_not_exceed_ten():
    x = np.linspace(0.001, 0.999, 3000)
    groups = np.resize(["a", "7", "2024-01-31"], 3000)
    calibrator = cb.PerGroup(cb.IsotonicCalibration()).fit(
        x, x ** (1 + (groups == "a")), groups=groups
    )
    keywords = re.findall(r"\b(CASE|END)\b", calibrator.with_prior(0.1).to_sql("p", "tsql", by="g"))
    assert np.cumsum([1 if keyword == "CASE" else -1 for keyword in keywords]).max() <= 10


def test_to_sql_rejects_unsupported_dialect_for_segments_and_features():
    with pytest.raises(ExportError, match=r"'teradata' cannot match segments .*postgres"):
        fit_to_levels("segments", "a", "A").to_sql("p", "teradata", by="g")
    with pytest.raises(ExportError, match="'oracle' cannot match segments that are dates"):
        fit_to_levels("segments", *DAYS).to_sql("p", "oracle", by="g")
    for dialect in ("oracle", "tsql", "trino"):
        with pytest.raises(ExportError, match=r"with features; use one of .*to_onnx"):
            fit_to_levels("features", *DAYS).to_sql("p", dialect)


def test_mariadb_is_alias_of_mysql_dialect():
    calibrator = cb.PlattScaling().fit(*make_binary_data())
    assert calibrator.to_sql("p", "mariadb") == calibrator.to_sql("p", "mysql")
