"""Tests of the contract common to all calibrators, run for every registered method."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logit
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from support import make_binary_data, make_multiclass_data, parametrize_methods, parametrize_tasks

import calibrant as cb
from calibrant.exceptions import (
    AmbiguousInputError,
    InvalidInputError,
    InvalidParameterError,
    RowError,
)

pytestmark = parametrize_methods


def assert_close(actual, expected, atol=1e-7):
    assert_allclose(actual, expected, rtol=0, atol=atol)


@parametrize_tasks
def test_calibration_reduces_brier_score_of_overconfident_scores(make_calibrator, make_data):
    if make_calibrator is cb.InterceptShift and make_data is not make_binary_data:
        pytest.skip("InterceptShift corrects only class bias, and the multiclass data has none")
    (scores, y), (test_scores, test_y) = make_data(6000), make_data(20_000, seed=1)
    p = make_calibrator().fit(scores, y).transform(test_scores)
    assert cb.metrics.brier_score(test_y, p) < cb.metrics.brier_score(test_y, test_scores)


@parametrize_tasks
def test_calibrator_follows_sklearn_estimator_api(make_calibrator, make_data):
    scores, y = make_data()
    cal = make_calibrator(scale="probability")
    assert clone(cal).get_params() == cal.get_params()
    for method in (cal.transform, cal.predict, cal.predict_proba, cal.save):
        with pytest.raises(NotFittedError):
            method(scores)
    p = cal.fit_transform(scores, y)
    assert_array_equal(pickle.loads(pickle.dumps(cal)).transform(scores), p)
    pipeline = make_pipeline(FunctionTransformer(), clone(cal)).fit(scores, y)
    assert_array_equal(pipeline.predict_proba(scores), cal.predict_proba(scores))
    assert_array_equal(cal.predict(scores), cal.classes_[cal.predict_proba(scores).argmax(axis=1)])
    assert cal.scale_ == "probability"


def test_metadata_routing_passes_weights_but_not_scores(make_calibrator):
    scores, y = make_binary_data()
    weights = np.arange(1.0, 401)
    with sklearn.config_context(enable_metadata_routing=True):
        cal = make_calibrator().set_fit_request(sample_weight=True)
        assert "scores" not in cal.get_metadata_routing().fit.requests
        actual = make_pipeline(cal).fit(scores, y, sample_weight=weights).transform(scores)
    assert_array_equal(actual, make_calibrator().fit(scores, y, weights).transform(scores))


def test_binary_score_shapes_give_equal_probabilities(make_calibrator):
    p, y = make_binary_data()
    expected = make_calibrator().fit(p, y).transform(p)
    assert expected.shape == (400,)
    column_cal = make_calibrator().fit(p[:, None], y[:, None])
    assert_array_equal(column_cal.transform(p[:, None]), expected[:, None])
    two_column_scores = np.column_stack([1 - p, p])
    assert_close(
        make_calibrator().fit(two_column_scores, np.eye(2)[y]).transform(two_column_scores),
        np.column_stack([1 - expected, expected]),
        1e-12,
    )
    assert_close(column_cal.predict_proba(p), np.column_stack([1 - expected, expected]), 1e-12)
    assert column_cal.transform(p[:0]).shape == (0,)


def test_two_logit_columns_match_their_difference(make_calibrator):
    p, y = make_binary_data()
    z = logit(p).astype(np.float32).astype(float)  # so that the difference is exact
    two_column_logits = np.column_stack([np.ones(400), z + 1])
    expected = make_calibrator(scale="logit").fit(z, y).transform(z)
    assert_close(
        make_calibrator(scale="logit").fit(two_column_logits, y).transform(two_column_logits)[:, 1],
        expected,
    )


def test_multiclass_rows_sum_to_one_with_unseen_class(make_calibrator):
    p, y = make_multiclass_data()
    result = make_calibrator().fit(p[y != 2], y[y != 2]).transform(p)
    assert result.shape == p.shape
    assert_close(result.sum(axis=1), 1, 1e-12)
    assert (result >= 0).all()
    assert (result[:, 2] > 0).all()


@parametrize_tasks
@pytest.mark.parametrize("container_type", ["list", "pandas", "polars", "arrow", "torch"])
def test_fit_and_transform_accept_container_types(make_calibrator, make_data, container_type):
    scores, y = make_data(150)

    def to_container(x):
        if container_type in ("list", "torch"):
            return x.tolist() if container_type == "list" else torch.tensor(x)
        if x.ndim == 1:
            return {"pandas": pd.Series, "polars": pl.Series, "arrow": pa.array}[container_type](x)
        frame_constructor = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "arrow": pa.table}[
            container_type
        ]
        return frame_constructor(dict(zip("abcd", x.T, strict=True)))

    result = (
        make_calibrator().fit(to_container(scores), to_container(y)).transform(to_container(scores))
    )
    assert isinstance(result, torch.Tensor if container_type == "torch" else np.ndarray)
    assert_close(result, make_calibrator().fit(scores, y).transform(scores))


def test_transform_matches_columns_by_name(make_calibrator):
    p, y = make_multiclass_data()
    names = np.array(["owl", "cat", "yak", "dog"])
    frame = pd.DataFrame(p, columns=names)
    cal = make_calibrator().fit(frame, names[y])
    assert cal.score_classes_.tolist() == names.tolist()
    assert_close(
        cal.transform(frame[["cat", "dog", "owl", "yak"]]), make_calibrator().fit(p, y).transform(p)
    )
    with pytest.raises(InvalidInputError, match="lacks the columns 'owl'"):
        cal.transform(frame.rename(columns={"owl": "emu"}))
    result = cal.set_output(transform="pandas").transform(frame)
    assert result.columns.tolist() == [f"{name}_calibrated" for name in names]


@parametrize_tasks
def test_float32_is_preserved_and_matches_float64(make_calibrator, make_data):
    scores, y = make_data()
    float32_scores = scores.astype(np.float32)
    result = make_calibrator().fit(float32_scores, y).transform(float32_scores)
    assert result.dtype == np.float32
    assert_close(
        result,
        make_calibrator()
        .fit(float32_scores.astype(float), y)
        .transform(float32_scores.astype(float)),
        1e-5,
    )


@parametrize_tasks
def test_fit_is_invariant_to_row_order(make_calibrator, make_data):
    scores, y = make_data()
    order = np.random.default_rng(1).permutation(400)
    shuffled_cal = make_calibrator().fit(scores[order], y[order])
    assert_close(shuffled_cal.transform(scores), make_calibrator().fit(scores, y).transform(scores))


@parametrize_tasks
def test_counts_match_repeated_rows(make_calibrator, make_data):
    scores, y = make_data(200)
    counts = np.random.default_rng(2).integers(0, 4, 200)
    repeated_rows_cal = make_calibrator().fit(scores.repeat(counts, axis=0), y.repeat(counts))
    assert_close(
        make_calibrator().fit(scores, y, counts=counts).transform(scores),
        repeated_rows_cal.transform(scores),
    )


@parametrize_tasks
@pytest.mark.parametrize("factor", [1e-200, 3, 1e200])
def test_fit_is_invariant_to_weight_scale(make_calibrator, make_data, factor):
    scores, y = make_data(200)
    weights = np.random.default_rng(3).exponential(size=200)
    expected = make_calibrator().fit(scores, y, weights).transform(scores)
    assert_close(make_calibrator().fit(scores, y, weights * factor).transform(scores), expected)


@parametrize_tasks
def test_zero_weight_excludes_row(make_calibrator, make_data):
    scores, y = make_data(200)
    scores_with_nan = scores.copy()
    scores_with_nan[:20] = np.nan
    weighted_cal = make_calibrator().fit(scores_with_nan, y, np.arange(200) >= 20)
    assert_array_equal(
        weighted_cal.transform(scores), make_calibrator().fit(scores[20:], y[20:]).transform(scores)
    )


@parametrize_tasks
def test_soft_labels_match_repeated_hard_labels(make_calibrator, make_data):
    (scores, y), (_, other_y) = make_data(200), make_data(200, seed=5)
    one_hot = np.eye(y.max() + 1)
    soft_label_cal = make_calibrator().fit(
        scores, (one_hot[y] + one_hot[other_y]) / 2, counts=np.full(200, 2)
    )
    hard_label_cal = make_calibrator().fit(
        np.concatenate([scores, scores]), np.concatenate([y, other_y])
    )
    assert_close(soft_label_cal.transform(scores), hard_label_cal.transform(scores), 1e-6)


@parametrize_tasks
@pytest.mark.parametrize("scale", ["probability", "logit"])
def test_save_load_round_trip_is_exact(make_calibrator, make_data, scale, tmp_path):
    scores, y = make_data()
    scores = scores if scale == "probability" else np.log(scores) + 1
    cal = make_calibrator(scale=scale).fit(scores, y + 5)
    cal.save(tmp_path / "cal.json")
    loaded_cal = cb.load(tmp_path / "cal.json")
    assert type(loaded_cal) is type(cal)
    assert loaded_cal.get_params() == cal.get_params()
    assert_array_equal(loaded_cal.transform(scores), cal.transform(scores))
    assert_array_equal(loaded_cal.predict(scores), cal.predict(scores))
    fitted_attributes = [
        name for name in dir(cal) if name.endswith("_") and not name.startswith("_")
    ]
    assert [
        name for name in fitted_attributes if hasattr(loaded_cal, name) != hasattr(cal, name)
    ] == []


@parametrize_tasks
def test_results_are_invariant_to_thread_count_and_batch_size(
    make_calibrator, make_data, monkeypatch
):
    monkeypatch.setattr("calibrant.numerics.blocks.BLOCK_SIZE", 512)
    monkeypatch.setattr("calibrant.validation.logit_sample.MAX_UNAGGREGATED_ROWS", 1000)
    scores, y = make_data(3000)
    results = []
    for thread_count in (1, 3):
        monkeypatch.setattr("calibrant.numerics.blocks.get_thread_count", lambda n=thread_count: n)
        cal = make_calibrator().fit(scores, y)
        results.append(cal.transform(scores))
    assert_array_equal(*results)
    assert_close(
        np.concatenate([cal.transform(scores[i : i + 1]) for i in range(50)]), results[0][:50]
    )


@parametrize_tasks
def test_transform_is_thread_safe(make_calibrator, make_data):
    cal = make_calibrator().fit(*make_data())
    batches = [make_data(size, seed=size)[0] for size in (1, 7, 300, 20_000)] * 4
    with ThreadPoolExecutor(8) as pool:
        for batch, result in zip(batches, pool.map(cal.transform, batches), strict=True):
            assert_array_equal(result, cal.transform(batch))


@parametrize_tasks
def test_fit_and_transform_do_not_modify_inputs(make_calibrator, make_data):
    scores, y = make_data()
    weights = np.arange(1.0, 401)
    for array in (scores, y, weights):
        array.flags.writeable = False
    assert not np.shares_memory(make_calibrator().fit(scores, y, weights).transform(scores), scores)


def test_scale_is_fixed_at_fit(make_calibrator):
    p, y = make_binary_data()
    cal, unit_interval_logits = (
        make_calibrator(scale="logit").fit(logit(p), y),
        np.array([0.1, 0.9]),
    )
    assert_close(
        cal.transform(unit_interval_logits), cal.transform([*unit_interval_logits, -4.0])[:2], 0
    )
    with pytest.raises(RowError, match=r"row 1: 3 .*scale"):
        make_calibrator().fit(p, y).transform([0.5, 3.0])


@pytest.mark.parametrize(
    ("scores", "y", "fit_params", "error_class", "message"),
    [
        ([0.2, np.nan, 0.6], [0, 1, 1], {}, RowError, r"scores, row 1: .*NaN"),
        ([0.2, None, 0.6], [0, 1, 1], {}, RowError, r"scores, row 1: .*NaN"),
        ([0.2, "high", 0.6], [0, 1, 1], {}, RowError, "scores, row 1: 'high' is not a number"),
        ([0.2, 0.6], [0, 1, 1], {}, InvalidInputError, "2 rows and y has 3"),
        ([], [], {}, InvalidInputError, "scores is empty"),
        ([0.2, 0.6], [1, 1], {}, InvalidInputError, "only one class"),
        ([0.2, 0.6], [0, 1], {"sample_weight": [1, 0]}, InvalidInputError, "only one class"),
        ([0.2, 0.6], [0, np.nan], {}, RowError, "y, row 1: .*missing"),
        ([0.2, 0.6], ["fraud", "ok"], {}, AmbiguousInputError, "pos_label"),
        ([0.2, 0.6], [0, 1], {"sample_weight": [1, -1]}, RowError, "sample_weight, row 1: -1"),
        ([0.2, 0.6], [0, 1], {"sample_weight": [0, 0]}, InvalidInputError, "zero in every row"),
        ([0.2, 0.6], [0, 1], {"counts": [1, 0.5]}, RowError, "counts, row 1: 0.5"),
        ([0.2, 0.3, np.nan], [0, 1, 1], {"counts": [0, 1, 1]}, RowError, "scores, row 2"),
        ([[0.2, 0.3], [0.5, 0.5]], [0, 1], {}, RowError, "row 0: .*scale"),
        ([[[0.5]]], [0], {}, InvalidInputError, "got shape"),
    ],
)
def test_fit_rejects_invalid_input(make_calibrator, scores, y, fit_params, error_class, message):
    with pytest.raises(error_class, match=message):
        make_calibrator().fit(scores, y, **fit_params)


def test_invalid_parameter_error_names_parameter(make_calibrator):
    for name in make_calibrator().get_params():
        with pytest.raises(InvalidParameterError, match=name):
            make_calibrator().set_params(**{name: "nonsense"}).fit(*make_binary_data())


@parametrize_tasks
def test_transform_rejects_invalid_scores(make_calibrator, make_data):
    scores, y = make_data()
    cal = make_calibrator().fit(scores, y)
    with pytest.raises(InvalidInputError, match="3 columns"):
        cal.transform(np.full((5, 3), 1 / 3))
    large_batch = np.concatenate([scores] * 200)
    large_batch[[70_001, 79_000]] = np.nan
    with pytest.raises(RowError, match=r"row 70001.*NaN"):
        cal.transform(large_batch)
