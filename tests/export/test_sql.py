"""Tests of `to_sql` on each SQL engine."""

import re
import sqlite3

import numpy as np
import pandas as pd
import pytest
import sqlglot
from databases import SQLite
from export_data import (
    SCALES,
    convert_to_scale,
    make_edge_case_scores,
    make_export_case,
    make_max_knots_case,
    make_segment_data,
    parametrize_map_kinds,
    supports_scale,
)
from numpy.testing import assert_allclose
from support import make_binary_data, make_multiclass_data

import calibrant as cb
from calibrant.exceptions import ExportError, ExportWarning, InvalidParameterError


def assert_sql_matches_transform(database, cal, x):
    actual = database(cal.to_sql("score", database.dialect), {"score": x})
    assert_allclose(actual, cal.transform(x), rtol=0, atol=1e-9)


@parametrize_map_kinds
def test_to_sql_matches_transform_on_all_scales_and_knots(make_calibrator, database):
    for scale in SCALES:
        if supports_scale(make_calibrator, scale):
            assert_sql_matches_transform(database, *make_export_case(make_calibrator, scale))


@parametrize_map_kinds
def test_to_sql_matches_transform_after_prior_shift(make_calibrator, database):
    cal, x = make_export_case(make_calibrator, "probability")
    assert_sql_matches_transform(database, cal.with_prior(0.02), x)


@parametrize_map_kinds
@pytest.mark.filterwarnings("ignore:.*negatively associated")  # one group is reversed
def test_per_group_to_sql_matches_transform(make_calibrator, database):
    p, y, groups = make_segment_data(1000)
    cal = cb.PerGroup(make_calibrator()).fit(p, y, groups=pd.Series(groups, name="the region"))
    x = make_edge_case_scores(cal, p[:100])[::-3]
    groups = np.resize(["north", "it's \\ south", "east", "new", None], len(x))
    actual = database(cal.to_sql("p", database.dialect), {"p": x, "the region": groups})
    assert_allclose(actual, cal.transform(x, groups=groups), rtol=0, atol=1e-9)


@pytest.mark.parametrize("labels", [[7, -2], [True, False], [0.5, 2.5]])
def test_to_sql_supports_numeric_and_boolean_groups(labels, database):
    p, y, groups = make_segment_data()
    groups = np.where(groups == "north", *labels)
    cal = cb.PerGroup(cb.PlattScaling()).fit(p, y, groups=groups)
    actual = database(cal.to_sql("p", database.dialect, by="g"), {"p": p[:50], "g": groups[:50]})
    assert_allclose(actual, cal.transform(p[:50], groups=groups[:50]), rtol=0, atol=1e-9)


@parametrize_map_kinds
def test_to_sql_returns_null_for_missing_and_invalid_scores(make_calibrator, database):
    invalid_scores = {"probability": [-0.01, 1.01, np.inf], "logit": [], "score": [np.inf, -np.inf]}
    for scale in (scale for scale in SCALES if supports_scale(make_calibrator, scale)):
        sql = make_export_case(make_calibrator, scale)[0].to_sql("x", database.dialect)
        actual = database(sql, {"x": [0.5, None, np.nan, *invalid_scores[scale]]})
        assert np.isnan(actual).tolist() == [False] + [True] * (len(actual) - 1)


def test_to_sql_returns_null_for_out_of_bounds_scores(database):
    cal = cb.IsotonicCalibration("nan").fit([0.2, 0.4, 0.6, 0.8], [0, 1, 0, 1])
    for calibrator in (cal, cal.with_prior(0.1)):
        assert_sql_matches_transform(database, calibrator, np.array([0.1, 0.2, 0.3, 0.8, 0.9, 1.5]))


def test_histogram_fitted_to_float32_keeps_bins_after_cast_to_double(database):
    x = (np.arange(200) % 10 / 10).astype(np.float32)
    cal = cb.HistogramBinning().fit(x, np.arange(200) / 200 < x)
    for doubles in (x.astype(float), np.arange(200) % 10 / 10):
        assert_allclose(cal.transform(doubles), cal.transform(x), atol=1e-7)
        assert_sql_matches_transform(database, cal, doubles)


def test_to_sql_handles_subnormal_knots_and_constant_curves(database):
    x = np.array([0, 5e-324, 1e-310, 1e-300, 1e-250, 1e-200, 1e-18, 0.5, 1])
    y = [0, 0, 0.01, 0.02, 0.1, 0.2, 0.3, 0.3001, 0.3002]
    assert_sql_matches_transform(database, cb.IsotonicCalibration().fit(x, y), np.append(x, x / 3))
    assert_sql_matches_transform(database, cb.IsotonicCalibration().fit([0, 1], [0.1, 0.2]), x)
    assert_sql_matches_transform(database, cb.IsotonicCalibration().fit([0.5] * 4, [0, 0, 0, 1]), x)
    assert_sql_matches_transform(database, cb.PlattScaling().fit([0.5] * 4, [0, 0, 0, 1]), x)


def test_to_sql_supports_1500_knots_and_bins(database, request):
    if database.dialect == "clickhouse":  # the query exceeds its default limits
        limit_statement = "SET max_query_size = {0}, max_ast_elements = {0}"
        database.execute(limit_statement.format(1_000_000))
        request.addfinalizer(lambda: database.execute(limit_statement.format("DEFAULT")))
    x = np.sort(np.random.default_rng(0).random(1500))
    assert_sql_matches_transform(
        database, cb.IsotonicCalibration().fit(x, x**2).with_prior(0.2), x[::10]
    )
    assert_sql_matches_transform(
        database, cb.HistogramBinning(1500, "quantile").fit(x, x**2), x[::10]
    )


def test_to_sql_matches_transform_with_max_knots(database):
    assert_sql_matches_transform(database, *make_max_knots_case())


def test_to_sql_avoids_integer_division(database):
    cal = cb.PlattScaling().fit([300, 500, 700, 850], [1, 0, 1, 0])
    assert_sql_matches_transform(database, cal, [300, 600, 851])


@pytest.mark.parametrize("name", ["select", "My Score", 'a"b', "a.b", "x'); --", "{0}", "é\\"])
def test_to_sql_quotes_identifiers(name, database):
    cal = cb.BetaCalibration().fit(*make_binary_data())
    actual = database(cal.to_sql(name, database.dialect), {name: [0.3]})
    assert_allclose(actual, cal.transform([0.3]))


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_sqlite_returns_null_for_non_numeric_text(database):
    cal = cb.PlattScaling().fit(*make_binary_data())
    actual = database(cal.to_sql("p", "sqlite"), {"p": ["0.25", "", "n/a"]})
    assert_allclose(actual, [*cal.transform([0.25]), np.nan, np.nan])


@parametrize_map_kinds
def test_to_sql_matches_transform_on_real_scores(make_calibrator, database, shared):
    task = np.load(shared / "arena/tasks/cell_segment_nb.npz")
    cal = make_calibrator().fit(task["scores"][:500], task["y"][:500])
    assert_sql_matches_transform(
        database, cal, make_edge_case_scores(cal, task["scores"].astype(float))
    )


@pytest.mark.parametrize("dialect", ["bigquery", "snowflake", "teradata", "trino", "tsql"])
def test_untested_dialects_warn_and_parse(dialect):
    with pytest.warns(ExportWarning, match="untested"):
        sql = cb.BetaCalibration().fit(*make_binary_data()).to_sql("my score", dialect)
    columns = sqlglot.parse_one(sql, dialect=dialect).find_all(sqlglot.exp.Column)
    assert {column.name for column in columns} == {"my score"}


def test_to_sql_rejects_invalid_arguments_and_multiclass():
    cal = cb.PlattScaling().fit(*make_binary_data())
    with pytest.raises(InvalidParameterError, match=r"dialect='oracel' is invalid.*'duckdb'"):
        cal.to_sql("p", "oracel")
    with pytest.raises(InvalidParameterError, match="column must be a column name"):
        cal.to_sql("", "duckdb")
    with pytest.raises(InvalidParameterError, match="no groups"):
        cal.to_sql("p", "duckdb", by="region")
    with pytest.raises(ExportError, match=r"binary.*ONNX"):
        cb.PlattScaling().fit(*make_multiclass_data()).to_sql("p", "duckdb")
    p, y, groups = make_segment_data()
    with pytest.raises(InvalidParameterError, match="by= in to_sql"):
        cb.PerGroup(cb.PlattScaling()).fit(p, y, groups=groups).to_sql("p", "duckdb")


@pytest.mark.parametrize("scale", SCALES)
def test_platt_sql_has_sigmoid_formula_on_one_line(scale):
    cal = make_export_case(cb.PlattScaling, scale)[0]
    lines = cal.to_sql("s", "postgres").replace('CAST("s" AS DOUBLE PRECISION)', "s").splitlines()
    z = "LN(s / (1 - s))" if scale == "probability" else "s"
    slope, intercept = float(cal.map_.slope), float(cal.map_.intercept)
    assert f"    ELSE 1 / (1 + EXP(-({slope}e0 * {z} + {intercept}e0)))" in lines


@parametrize_map_kinds
def test_to_sql_has_one_when_per_line_and_no_canceling_terms(make_calibrator):
    for scale in (scale for scale in SCALES if supports_scale(make_calibrator, scale)):
        sql = make_export_case(make_calibrator, scale)[0].with_prior(0.1).to_sql("s", "postgres")
        assert max(line.count("WHEN") for line in sql.splitlines()) == 1
        assert not re.search(r"\+ (\S+) - \1", sql)


def test_indentation_preserves_newlines_in_identifiers_and_literals(database):
    p, y, groups = make_segment_data(1000)
    groups = np.where(groups == "north", "a\n  CASE b", "c")
    cal = cb.PerGroup(cb.PlattScaling()).fit(p, y, groups=groups)
    sql = cal.to_sql("p\nq", database.dialect, by="g")
    assert_allclose(database(sql, {"p\nq": p, "g": groups}), cal.transform(p, groups=groups))


@parametrize_map_kinds
def test_to_sql_does_not_underflow_near_zero(make_calibrator, database):
    x = np.array([5e-324, 1e-320, 1e-308, 1e-290, 1e-121, 1e-119])
    z, y, groups = make_segment_data(600)
    z = 20 * convert_to_scale(z, "logit")
    for cal in (
        make_calibrator(scale="logit").fit(z, y),
        make_calibrator(scale="logit").fit(z, y).with_prior(0.1),
    ):
        assert_sql_matches_transform(database, cal, np.append(x, -x))
    cal = cb.PerGroup(make_calibrator(scale="logit")).fit(z, y, groups=groups)
    actual = database(cal.to_sql("z", database.dialect, by="g"), {"z": x, "g": ["north"] * 6})
    assert_allclose(actual, cal.transform(x, groups=["north"] * 6), rtol=0, atol=1e-9)


@pytest.mark.parametrize("slope", [1e-3, 40])
@pytest.mark.parametrize("scale", ["probability", "percent", "logprob", "logit"])
def test_to_sql_matches_transform_for_extreme_slopes_and_scores(slope, scale, database):
    z = np.linspace(-3, 3, 50)
    p, y = 1 / (1 + np.exp(-z)), 1 / (1 + np.exp(-slope * z))
    extreme_probabilities = np.concatenate(
        [10.0 ** -np.arange(1, 300, 7), 1 - 10.0 ** -np.arange(1, 17), p]
    )
    convert_scores = {"percent": lambda p: 100 * p, "logprob": np.log}.get(
        scale, lambda p: convert_to_scale(p, scale)
    )
    cal = cb.PlattScaling(False, scale=scale).fit(convert_scores(p), y)
    actual = database(
        cal.to_sql("x", database.dialect), {"x": convert_scores(extreme_probabilities)}
    )
    assert_allclose(
        actual, cal.transform(convert_scores(extreme_probabilities), scale=scale), rtol=0, atol=1e-9
    )


@parametrize_map_kinds
@pytest.mark.parametrize("dialect", ["tsql", "oracle", "snowflake"])
@pytest.mark.filterwarnings("ignore:the dialect")
def test_untested_dialects_bound_literals_and_match_transform(make_calibrator, dialect, request):
    """These servers are not available, so SQLite evaluates the generated SQL."""
    connection = sqlite3.connect(":memory:")
    request.addfinalizer(connection.close)
    for name, function in {"LEAST": min, "GREATEST": max, "LOG": np.log}.items():
        connection.create_function(name, -1, function)
    for scale in (scale for scale in SCALES if supports_scale(make_calibrator, scale)):
        base_calibrator, x = make_export_case(make_calibrator, scale)
        x = x[(x == 0) | (np.abs(x) > 1e-120)]
        # SQLite may parse a bin edge with an error in the last digit.
        x = x[:400] if base_calibrator.map_.is_lookup_table else x
        for cal in (base_calibrator, base_calibrator.with_prior(0.1)):
            sql = cal.to_sql("x", dialect)
            magnitudes = [abs(float(n)) for n in re.findall(r"[\d.]+e[-+]?\d+", sql)]
            assert all(magnitude == 0 or 1e-120 <= magnitude <= 1e120 for magnitude in magnitudes)
            actual = SQLite("sqlite", connection)(sql, {"x": x})
            assert_allclose(actual, cal.transform(x), rtol=0, atol=1e-9)


def test_to_sql_supports_unquoted_identifiers(database):
    p, y, groups = make_segment_data(600)
    cal = cb.PerGroup(cb.PlattScaling()).fit(p, y, groups=groups)
    score, group = ("score", "g") if database.dialect == "clickhouse" else ("SCORE", "G")
    sql = cal.to_sql(f"cases.{score}", database.dialect, by=group, quote=False)
    assert_allclose(database(sql, {"score": [0.3], "g": ["east"]}), cal.transform([0.3], ["east"]))
    for name in ("a b", "x); --", "1", "null", "a\n"):
        with pytest.raises(InvalidParameterError, match="not a valid unquoted identifier"):
            cal.to_sql(name, database.dialect, by="g", quote=False)
