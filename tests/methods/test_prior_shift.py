"""Tests of `with_prior` and `estimate_prior`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from support import make_binary_data, make_multiclass_data, parametrize_methods, parametrize_tasks

import calibrant as cb
from calibrant.exceptions import InvalidInputError, InvalidParameterError, RowError


def sample_rows_with_prior(y, prior, n, rng):
    row_weights = (np.asarray(prior) / np.bincount(y))[y]
    return rng.choice(len(y), n, p=row_weights / row_weights.sum())


@parametrize_tasks
@parametrize_methods
def test_with_prior_applies_bayes_rule_and_round_trips(make_calibrator, make_data, tmp_path):
    p, y = make_data()
    sample_weight = np.random.default_rng(0).random(len(y))
    cal = make_calibrator().fit(p, y, sample_weight)
    original_p, old_prior = (
        cal.predict_proba(p),
        np.bincount(y, sample_weight) / sample_weight.sum(),
    )
    new_prior = np.arange(1, len(old_prior) + 1) / np.arange(len(old_prior) + 1).sum()
    shifted_calibrator, expected = cal.with_prior(new_prior), original_p * new_prior / old_prior
    assert_allclose(
        shifted_calibrator.predict_proba(p), expected / expected.sum(axis=1)[:, None], atol=1e-12
    )
    assert_array_equal(cal.predict_proba(p), original_p)
    assert_allclose(
        shifted_calibrator.with_prior(old_prior).predict_proba(p), original_p, atol=1e-12
    )

    shifted_calibrator.save(tmp_path / "cal.json")
    loaded_calibrator = cb.load(tmp_path / "cal.json")
    assert_array_equal(loaded_calibrator.transform(p), shifted_calibrator.transform(p))
    assert_array_equal(loaded_calibrator.prior_, shifted_calibrator.prior_)
    assert_array_equal(shifted_calibrator.fit(p, y, sample_weight).predict_proba(p), original_p)


def test_with_prior_accepts_scalar_list_dict_and_series():
    p, y = make_binary_data()
    cal = cb.PlattScaling().fit(p, np.where(y, "yes", "no"))
    expected = cal.with_prior([0.9, 0.1]).transform(p)
    for prior in (0.1, [0.1], {"yes": 0.1, "no": 0.9}, pd.Series({"yes": 0.1, "no": 0.9})):
        assert_allclose(cal.with_prior(prior).transform(p), expected)
    assert cal.with_prior(0.1).A_ == cal.A_


@pytest.mark.parametrize(
    "prior", [0, 1, 1.5, np.nan, "high", [0.5, 0.6], [1, 0], [0.2] * 5, {1: 0.5, 2: 0.5}, None]
)
def test_with_prior_rejects_invalid_prior(prior):
    with pytest.raises(InvalidParameterError, match=r"^prior"):
        cb.PlattScaling().fit(*make_binary_data()).with_prior(prior)


def test_with_prior_handles_zero_prior_and_unobserved_class():
    p, y = make_multiclass_data()
    cal = cb.TemperatureScaling().fit(p, y)
    shifted_calibrator = cal.with_prior([0.5, 0.25, 0.25, 0])
    assert shifted_calibrator.transform(p)[:, 3].max() < 1e-200
    assert_allclose(shifted_calibrator.with_prior(cal.prior_).transform(p), cal.transform(p))
    cal = cb.TemperatureScaling().fit(p[y < 3], y[y < 3])
    assert_allclose(cal.with_prior(cal.prior_).transform(p), cal.transform(p))


def test_positive_prior_for_unobserved_class_is_rejected():
    p, y = make_multiclass_data(n_classes=3)
    cal = cb.TemperatureScaling().fit(p[y < 2], y[y < 2])
    with pytest.raises(
        InvalidParameterError, match=r"class 2, which had no calibration rows.*pass 0 "
    ):
        cal.with_prior([0.1, 0.1, 0.8])
    assert cal.with_prior([0.3, 0.7, 0]).prior_.tolist() == [0.3, 0.7, 0]
    with pytest.raises(InvalidInputError, match="class 2 had no calibration rows"):
        cal.estimate_prior(p)
    suppressed_p = p * [1, 1, 1e-12]
    prior = cal.estimate_prior(suppressed_p / suppressed_p.sum(axis=1)[:, None])
    assert prior[2] == 0
    assert_allclose(cal.with_prior(prior).prior_, prior)


@pytest.mark.parametrize("outcome", [0, 1])
def test_prior_shift_for_constant_label_is_rejected(outcome):
    p, y = make_binary_data()
    p, y = np.column_stack([p, p]), np.column_stack([y, np.full_like(y, outcome)])
    cal = cb.PerLabel(cb.PlattScaling()).fit(p, y)
    with pytest.raises(InvalidParameterError, match=f"label 1, .* one outcome.*pass {outcome} "):
        cal.with_prior([0.1, 0.8])
    assert_allclose(cal.with_prior([0.1, outcome]).transform(p)[:, 1], p[:, 1])
    with pytest.raises(InvalidInputError, match=r"label 1: .* no calibration rows"):
        cal.estimate_prior(p)


@pytest.mark.parametrize(
    "make_calibrator", [cb.AutoCalibration, cb.PlattScaling, cb.IsotonicCalibration]
)
@pytest.mark.parametrize("k", [2, 3])
@pytest.mark.parametrize("row_count", [10, 1000, 100_000])
def test_estimate_prior_rejects_uninformative_scores(make_calibrator, k, row_count):
    rng = np.random.default_rng(0)
    cal = make_calibrator().fit(rng.dirichlet(np.ones(k), 5000), rng.integers(0, k, 5000))
    with pytest.raises(InvalidInputError, match="too uncertain"):
        cal.estimate_prior(rng.dirichlet(np.ones(k), row_count))


@pytest.mark.parametrize(
    "make_calibrator", [cb.AutoCalibration, cb.PlattScaling, cb.IsotonicCalibration]
)
def test_estimate_prior_rejects_rows_selected_by_score(make_calibrator):
    rng = np.random.default_rng(0)
    p = rng.random(5000)
    y = rng.random(5000) < p
    cal = make_calibrator().fit(p, y)
    for is_selected in (p < 0.6, p < 0.2, p > 0.4):
        with pytest.raises(InvalidInputError, match="inconsistent with label shift"):
            cal.estimate_prior(p[is_selected])
    assert cal.estimate_prior(p[y])[1] > 0.97
    assert cal.estimate_prior(p[~y])[1] < 0.03


@pytest.mark.parametrize("separation", [2, 4, 10])
@pytest.mark.parametrize("row_count", [20, 100, 5000])
@pytest.mark.parametrize("prevalence", [0, 0.02, 0.7])
def test_estimate_prior_recovers_label_shift_at_any_batch_size(separation, row_count, prevalence):
    rng = np.random.default_rng(0)
    y = rng.random(2000) < 0.3
    cal = cb.AutoCalibration(scale="logit").fit(rng.normal(separation * (y - 0.5)), y)
    label_batches = rng.random((20, row_count)) < prevalence
    estimates = [
        cal.estimate_prior(rng.normal(separation * (labels - 0.5)))[1] for labels in label_batches
    ]
    assert np.mean(estimates) == pytest.approx(label_batches.mean(), abs=0.05)


@parametrize_tasks
def test_estimate_prior_matches_em_fixed_point(make_data):
    p, y = make_data(2000)
    cal, new_scores = cb.PlattScaling().fit(p, y), p[(y > 0) | (np.arange(2000) % 3 == 0)]
    prior = cal.prior_
    for _ in range(1000):
        posterior = cal.predict_proba(new_scores) * prior / cal.prior_
        prior = (posterior / posterior.sum(axis=1)[:, None]).mean(axis=0)
    assert_allclose(cal.estimate_prior(new_scores), prior, atol=1e-6)


@pytest.mark.parametrize("task_name", ["sst2_gpt2_4shot", "cifar10_resnet20", "satellite__lgbm"])
def test_estimate_prior_recovers_known_shift_on_real_scores(task_name, shared):
    task, rng = np.load(shared / f"arena/tasks/{task_name}.npz"), np.random.default_rng(0)
    x, y = task["scores"], task["y"]
    train_indices, held_out_indices = np.array_split(rng.permutation(len(y)), 2)
    prior = np.arange(1.0, y.max() + 2) ** 3
    prior /= prior.sum()
    test_indices = held_out_indices[sample_rows_with_prior(y[held_out_indices], prior, 5000, rng)]
    cal = cb.AutoCalibration().fit(x[train_indices], y[train_indices])
    estimate = cal.estimate_prior(x[test_indices])
    # The bound is 3 standard errors.
    assert np.abs(estimate - prior).max() < 3 * 0.5 / np.sqrt(len(train_indices))
    losses = [
        cb.metrics.log_loss(y[test_indices], calibrator.transform(x[test_indices]))
        for calibrator in (cal.with_prior(estimate), cal)
    ]
    assert losses[0] < losses[1]


def test_prior_shift_rejects_unfitted_calibrator_and_invalid_scores():
    with pytest.raises(NotFittedError):
        cb.PlattScaling().with_prior(0.5)
    with pytest.raises(InvalidInputError, match="scores is empty"):
        cb.PlattScaling().fit(*make_binary_data()).estimate_prior([])
    with pytest.raises(InvalidInputError, match="at least 5"):
        cb.PlattScaling().fit(*make_binary_data()).estimate_prior([0.99])
    with pytest.raises(RowError, match="row 1: out of bounds"):
        cb.IsotonicCalibration("nan").fit(*make_binary_data()).estimate_prior([0.5, 0])
