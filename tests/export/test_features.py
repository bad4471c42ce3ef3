"""Tests that Multicalibration gives the same probabilities for all feature dtypes and exports."""

import json
from pathlib import Path

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from feature_data import (
    make_feature_data,
    make_feature_edge_case,
    make_formatted_feature_data,
    make_mixed_type_feature_data,
)
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, logit
from support import import_onnxruntime

import calibrant as cb
from calibrant import runtime
from calibrant.exceptions import ExportError, InvalidParameterError

pytestmark = pytest.mark.filterwarnings("ignore:.*check that column")


feature_case = pytest.fixture(make_feature_edge_case, scope="module", name="feature_case")


def test_transform_is_invariant_to_feature_container_and_dtype(feature_case, tmp_path):
    cal, p, frame, expected = feature_case
    frame.to_csv(tmp_path / "rows.csv", index=False)
    dtypes = {"age": float, "new": int, "ratio": "float32", "noise": "float32", "store": float}
    for features in (
        frame.iloc[:, ::-1].assign(extra=[[]] * 400),
        frame.astype(dtypes),
        frame.astype(str),
        frame.astype(object),
        frame.astype("category"),
        frame.convert_dtypes(),
        frame.convert_dtypes(dtype_backend="pyarrow"),
        frame.assign(day=frame.day.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")),
        frame.assign(day=frame.day.dt.date, country=" " + frame.country),
        pl.from_pandas(frame),
        pl.from_pandas(frame).cast(
            {"day": pl.Date, "country": pl.Categorical, "age": pl.Decimal(5, 1)}
        ),
        pa.table(frame),
        pd.read_csv(tmp_path / "rows.csv"),
        pl.read_csv(tmp_path / "rows.csv", infer_schema=False),
        frame.to_dict("records"),
        frame.to_records(),
    ):
        assert_array_equal(cal.transform(p, features=features), expected)


def test_fit_parses_string_features_as_typed_values():
    p, y, frame = make_mixed_type_feature_data(2000, 0)
    frame = frame.drop(columns="store")
    calibrators = [
        cb.Multicalibration().fit(p, y, features=features)
        for features in (frame, frame.astype(str))
    ]
    assert calibrators[0].to_bytes() == calibrators[1].to_bytes()


def test_runtime_transforms_batches_and_single_rows(feature_case):
    cal, p, frame, expected = feature_case
    loaded_calibrator = runtime.load(cal.to_bytes())
    assert_array_equal(loaded_calibrator.transform(p, features=frame), expected)
    for i in (0, 100, 110, 112):
        for row in (frame.iloc[i], frame.iloc[i].to_dict(), frame.iloc[[i]]):
            assert loaded_calibrator.transform(p[i], features=row) == expected[i]
    assert "7 features" in repr(loaded_calibrator)


@pytest.mark.parametrize("engine", ["pandas", "polars", "lazy", "arrow", "duckdb", "dask"])
def test_transform_frame_matches_transform(feature_case, engine):
    cal, p, frame, expected = feature_case
    table = frame.assign(p=np.where(np.arange(400) == 5, np.nan, p))
    make_frame, collect_frame = {
        "pandas": (lambda: table, pd.DataFrame),
        "polars": (lambda: pl.from_pandas(table), lambda result: result),
        "lazy": (lambda: pl.from_pandas(table).lazy(), lambda result: result.collect()),
        "arrow": (lambda: pa.table(table), lambda result: result),
        "duckdb": (lambda: duckdb.from_df(table), lambda result: result.df()),
        "dask": (
            lambda: dd.from_pandas(table, npartitions=3),
            lambda result: result.compute(),
        ),
    }[engine]
    actual = np.asarray(collect_frame(cal.transform_frame(make_frame(), "p"))["p_calibrated"])
    assert_array_equal(actual, np.where(table.p.isna(), np.nan, expected))
    with pytest.raises(InvalidParameterError, match="'age' is not a column"):
        cal.transform_frame(table.drop(columns="age"), "p")


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_to_onnx_matches_transform(feature_case, dtype):
    cal, p, frame, expected = feature_case
    days = (frame.day - pd.Timestamp("1970-01-01")).dt.days
    inputs = {"scores": p, **frame.assign(day=days)}
    for name, values in inputs.items():
        is_text = name in ("country", "store")
        inputs[name] = np.array([str(v) for v in values]) if is_text else np.asarray(values, dtype)
    session = import_onnxruntime().InferenceSession(cal.to_onnx(dtype).SerializeToString())
    assert_allclose(
        session.run(None, inputs)[0], expected, atol=1e-9 if dtype == "float64" else 1e-6
    )


def to_sql_columns(p, frame):
    frame = frame.assign(day=frame.day.dt.strftime("%Y-%m-%d"), store=frame.store.astype(int))
    frame = frame.astype(object).where(frame.notna(), None)
    first_complete_index = (
        frame.notna().all(axis=1).argmax()
    )  # its values determine the SQL column types
    order = np.roll(np.arange(len(p)), -first_complete_index)
    return order, {"p": p[order], **{name: frame[name].iloc[order].tolist() for name in frame}}


@pytest.mark.parametrize("column_types", ["native", "text", "narrow"])
def test_to_sql_matches_transform(feature_case, database, column_types):
    cal, p, frame, expected = feature_case
    order, columns = to_sql_columns(p, frame)
    casts = {"day": "DATE", "ratio": "REAL", "noise": "REAL", "store": "DECIMAL(4, 1)"}
    if column_types == "text":
        columns |= {name: ["" if v is None else str(v) for v in columns[name]] for name in frame}
    elif database.dialect == "mysql":  # MySQL has no infinity; transform treats it as missing
        columns["noise"] = [None if value == np.inf else value for value in columns["noise"]]
    casts = casts if column_types == "narrow" and database.dialect != "sqlite" else None
    actual = database(cal.to_sql("p", database.dialect), columns, casts)
    assert_allclose(actual, expected[order], atol=1e-9)


def test_to_sql_returns_null_for_invalid_values_and_fails_on_missing_column(feature_case, database):
    cal, p, frame, _ = feature_case
    _, columns = to_sql_columns(p[:3], frame[:3].assign(ratio=0.5))
    columns |= {"p": [0.5, 0.5, 1.5], "age": ["30", "old", "30"]}
    expression = cal.to_sql("p", database.dialect)
    assert np.isnan(database(expression, columns)).tolist() == [False, True, True]
    del columns["country"]
    with pytest.raises(Exception, match="country"):
        database(expression, columns)


@pytest.mark.parametrize(
    "names", [["r", "c0'; --", 'a"b`c', "t1", "s"], ["_rv", "_rc", "_rt", "_rts", "_rvs"]]
)
def test_to_sql_aliases_do_not_collide_with_column_names(database, names):
    p, y, frame = make_feature_data(1500)
    frame["ratio"] = frame.ratio.fillna(0)
    frame.columns = names
    cal = cb.Multicalibration().fit(logit(p), y, features=frame)
    columns = {"c": logit(p[:50]), **frame[:50].to_dict("list")}
    actual = database(cal.to_sql("c", database.dialect), columns)
    assert_allclose(actual, cal.transform(logit(p), features=frame)[:50], atol=1e-9)


def test_exports_match_auto_calibration_when_no_feature_is_used(database):
    p, y, _ = make_feature_data(300)
    cal, baseline = cb.Multicalibration().fit(p, y, features={"x": [1] * 300}), cb.AutoCalibration()
    expected = baseline.fit_transform(p, y)
    assert_allclose(database(cal.to_sql("p", database.dialect), {"p": p}), expected, atol=1e-9)
    session = import_onnxruntime().InferenceSession(cal.to_onnx().SerializeToString())
    assert_allclose(session.run(None, {"scores": p})[0], expected, atol=1e-9)
    assert_array_equal(cal.transform_frame(pl.DataFrame({"p": p}), "p")["p_calibrated"], expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("feature_count", "level_format"),
    [(24, ""), (64, ""), (14, "merchant number {}"), (14, "{:05}")],
)
def test_largest_sql_is_under_250_kb_and_matches_transform(database, feature_count, level_format):
    rng = np.random.default_rng(0)
    x = np.where(
        rng.random((30_000, feature_count)) < 0.05, np.nan, rng.normal(size=(30_000, feature_count))
    )
    frame, x = pd.DataFrame(x).add_prefix("a_rather_long_name_"), np.nan_to_num(x)
    z, p = (
        2 * (x[:, :-1] * x[:, 1:])[:, :6].sum(axis=1) + x.sum(axis=1) / 2,
        rng.uniform(0.4, 0.6, 30_000),
    )
    for name in frame.columns[8 : 14 if level_format else 8]:
        level_codes = rng.integers(0, 250, 30_000)
        frame[name], z = (
            list(map(level_format.format, level_codes)),
            z + rng.normal(size=250)[level_codes],
        )
    cal = cb.Multicalibration().fit(p, rng.random(30_000) < expit(z), features=frame)
    expression = cal.to_sql("p", database.dialect)
    assert len(cal.map_.correction.trees) > 200 and len(expression.encode()) < 250_000
    complete_rows = frame.dropna()[:20]
    actual = database(expression, {"p": p[:20], **complete_rows.to_dict("list")})
    assert_allclose(actual, cal.transform(p[:20], features=complete_rows), atol=1e-9)


@pytest.mark.parametrize("name", ["day", "opened", "amount", "fee"])
def test_to_sql_rejects_formatted_feature_and_to_onnx_takes_its_number(name):
    p, y, typed_frame, text_frame = make_formatted_feature_data()
    cal = cb.Multicalibration().fit(p, y, features=text_frame[[name]])
    with pytest.raises(ExportError, match=f"{name!r} was fitted to .* convert it"):
        cal.to_sql("p", "duckdb")
    assert name in cb.Multicalibration().fit(p, y, features=typed_frame[[name]]).to_sql("p")
    values = typed_frame[name].to_numpy()
    values = values.astype("M8[D]") if values.dtype.kind == "M" else values
    session = import_onnxruntime().InferenceSession(cal.to_onnx().SerializeToString())
    actual = session.run(None, {"scores": p, name: values.astype(float)})[0]
    assert_allclose(actual, cal.transform(p, features=text_frame), atol=1e-9)


def test_to_sql_reads_decimal_commas_and_words(database):
    p, y, frame = make_feature_data(2000)
    texts = [f"{age / 10:.1f}".replace(".", ",") if age < 65 else "Unknown" for age in frame.age]
    y = np.where(frame.age > 55, frame.age < 65, y)
    cal = cb.Multicalibration().fit(p, y, features={"x": texts})
    for values in (["2,5", "6,100", "6.100", "6", "Unknown", "NA"], [2.5, 6.1, 6.125]):
        columns = {"p": [0.5] * len(values), "x": values}
        expected = cal.transform(columns["p"], features=columns)
        assert np.ptp(expected) > 0.2
        assert_allclose(database(cal.to_sql("p", database.dialect), columns), expected, atol=1e-9)


def test_version_2_features_are_migrated_to_plain_text_format():
    path = Path(__file__).parents[1] / "saved" / "version-2" / "by-features.json"
    features = json.loads(cb.load(path).to_bytes())["map"]["features"]["each"]
    keys = ("decimal", "date_order", "formatted", "percent")
    assert features
    for feature in features:
        assert [feature[key] for key in keys] == [None, None, False, False]


def test_exports_distinguish_the_level_na_from_missing_values(database):
    rng = np.random.default_rng(0)
    p, region = rng.uniform(0.1, 0.4, 3000), rng.choice(["EU", "NA", ""], 3000)
    y = rng.random(3000) < p + 0.3 * (region == "NA")
    cal = cb.Multicalibration().fit(p, y, features={"region": region})
    p, region = np.full(3, 0.25), np.array(["NA", "", "null"])
    expected = runtime.load(cal.to_bytes()).transform(p, features={"region": region})
    assert_allclose(expected, [0.55, 0.25, 0.25], atol=0.05)
    actual = database(cal.to_sql("p", database.dialect), {"p": p, "region": region.tolist()})
    assert_allclose(actual, expected, atol=1e-9)
    session = import_onnxruntime().InferenceSession(cal.to_onnx().SerializeToString())
    assert_allclose(session.run(None, {"scores": p, "region": region})[0], expected, atol=1e-9)
