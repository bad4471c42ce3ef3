"""Tests of list columns, duplicate column names, and subsampling with counts or weights."""

import dask
import duckdb
import numpy as np
import polars as pl
import pytest
from count_data import make_skewed_count_data
from engines import parametrize_engines, to_polars_frame
from numpy.testing import assert_allclose
from support import make_binary_data, make_multiclass_data

import calibrant as cb
from calibrant.exceptions import InputWarning, InvalidInputError, InvalidParameterError
from calibrant.metrics import log_loss
from calibrant.validation import constants


@pytest.fixture(autouse=True)
def dask_config(request):
    """Disable Dask's conversion of object columns to strings, to preserve list columns."""
    if "dask" not in request.node.name:
        yield
        return
    with dask.config.set({"dataframe.convert-string": False}):
        yield


@parametrize_engines
@pytest.mark.parametrize("k", [2, 4])
def test_list_column_provides_one_score_per_class(engine, k):
    z, y = make_multiclass_data(300, n_classes=k)
    rows = pl.DataFrame({"y": y, "z": z.tolist()})
    cal = cb.TemperatureScaling().fit(cb.summarize(engine(rows), "z", "y"))
    assert cal.temperature_ == pytest.approx(cb.TemperatureScaling().fit(z, y).temperature_)

    rows_with_nulls = pl.DataFrame({"z": [None, *z.tolist(), [None] + [0.5] * (k - 1)]})
    first_row, *actual, last_row = to_polars_frame(cal.transform_frame(engine(rows_with_nulls)))[
        "z_calibrated"
    ].to_list()
    assert first_row is last_row is None
    assert_allclose(actual, cal.transform(z), rtol=1e-12)


@parametrize_engines
def test_summarize_rejects_ragged_lists(engine):
    rows = pl.DataFrame({"y": [0, 1], "z": [[0.1, 0.9], [0.2, 0.3, 0.5]]})
    with pytest.raises(InvalidInputError, match="lists of 2 and of 3 scores"):
        cb.summarize(engine(rows), "z", "y")


@parametrize_engines
def test_spark_vector_structs_are_read_by_other_engines(engine):
    dense_vector = {"type": 1, "size": None, "indices": None, "values": [0.2, 0.3, 0.5]}
    sparse_vector = {"type": 0, "size": 3, "indices": [0, 2], "values": [0.4, 0.6]}
    rows = pl.DataFrame({"v": [dense_vector, sparse_vector], "y": [0, 2]})
    x = [[0.2, 0.3, 0.5], [0.4, 0, 0.6]]
    assert_allclose(cb.summarize(engine(rows), "v", "y").scores, x)
    cal = cb.TemperatureScaling(scale="logit").fit(*make_multiclass_data(n_classes=3))
    actual = to_polars_frame(cal.transform_frame(engine(rows), "v"))["v_calibrated"]
    assert_allclose(actual.to_list(), cal.transform(x))


@pytest.mark.parametrize("duplicate_name", ["id", "ID"])
def test_unused_duplicate_column_names_are_supported(duplicate_name):
    p, y = make_binary_data()
    ids, connection = np.arange(len(p)), duckdb.connect()
    connection.register("a", pl.DataFrame({"id": ids}).to_arrow())
    connection.register(
        "b", pl.DataFrame({duplicate_name: ids, "old_p": 1 - p, "p": p, "y": y}).to_arrow()
    )
    joined_frame = connection.sql("select * from a join b on a.id = b.id order by a.id")
    cal = cb.PlattScaling().fit(cb.summarize(joined_frame, "p", "y"))
    assert_allclose(cal.transform(p), cb.PlattScaling().fit_transform(p, y), atol=1e-4)
    assert_allclose(cb.summarize(joined_frame, ["old_p", "p"], "y").scores, np.c_[1 - p, p])
    actual = cal.transform_frame(joined_frame)
    assert actual.columns == ["id", duplicate_name, "old_p", "p", "y", "p_calibrated"]
    assert_allclose(actual.fetchall(), np.c_[ids, ids, 1 - p, p, y, cal.transform(p)])


def test_duplicate_score_column_is_rejected():
    joined_frame = duckdb.sql("select * from (select 0.1 p) a, (select 0.9 p, 1 y) b")
    with pytest.raises(InvalidParameterError, match="'p' matches several columns"):
        cb.summarize(joined_frame, "p", "y")
    with pytest.raises(InvalidParameterError, match="'p' matches several columns"):
        cb.PlattScaling().fit(*make_binary_data()).transform_frame(joined_frame, "p")


@parametrize_engines
@pytest.mark.parametrize("parameter_name", ["counts", "weight"])
def test_subsample_accounts_for_counts_and_weights(engine, parameter_name, monkeypatch):
    p, y, n = make_skewed_count_data()
    rows = pl.DataFrame(p, list("abc")).with_columns(y=y, n=n)
    monkeypatch.setattr(constants, "MAX_IN_MEMORY_ROWS", 4000)
    with pytest.warns(InputWarning, match="by count and weight"):
        sample = cb.summarize(engine(rows), list("abc"), "y", **{parameter_name: "n"})
    assert len(sample.y) < 4400
    assert log_loss(sample) == pytest.approx(log_loss(y, p, n), rel=0.02)


@parametrize_engines
@pytest.mark.parametrize("invalid_count", [-1, 1.5, None])
def test_summarize_rejects_invalid_count_outside_subsample(engine, invalid_count, monkeypatch):
    z, y = make_multiclass_data(400, n_classes=3)
    rows = pl.DataFrame(z, list("abc")).with_columns(
        y=y, n=pl.Series([1.0] * 399 + [invalid_count])
    )
    monkeypatch.setattr(constants, "MAX_IN_MEMORY_ROWS", 20)
    with pytest.raises(InvalidInputError, match="counts has a value that is negative"):
        cb.summarize(engine(rows), list("abc"), "y", counts="n")
