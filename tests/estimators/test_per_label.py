"""Tests of `PerLabel`, which fits one calibrator to each column of multilabel scores."""

import numpy as np
import pandas as pd
import pytest
import torch
from export_data import make_multilabel_data
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logit
from sklearn.base import clone
from support import parametrize_methods

import calibrant as cb
from calibrant.exceptions import InvalidInputError, InvalidParameterError, RowError


@parametrize_methods
@pytest.mark.parametrize("k", [1, 2, 3])
def test_fit_matches_per_column_fits_and_round_trips(make_calibrator, k, tmp_path):
    p, y = make_multilabel_data(n_labels=k)
    weights, counts = np.random.default_rng(0).integers(0, 4, (2, len(y)))
    cal = clone(cb.PerLabel(make_calibrator())).fit(p, y, weights, counts=counts)
    column_calibrators = [
        make_calibrator().fit(p[:, i], y[:, i], weights, counts=counts) for i in range(k)
    ]
    assert_allclose(
        cal.transform(p).T,
        [column_cal.transform(x) for column_cal, x in zip(column_calibrators, p.T, strict=True)],
    )

    priors = np.linspace(0.1, 0.8, k)
    expected = [
        column_cal.with_prior(prior).transform(x)
        for column_cal, prior, x in zip(column_calibrators, priors, p.T, strict=True)
    ]
    cal.with_prior(priors).save(tmp_path / "cal.json")
    loaded_cal = cb.load(tmp_path / "cal.json")
    assert isinstance(loaded_cal, cb.PerLabel)
    assert_allclose(loaded_cal.predict_proba(p).T, expected, atol=1e-12)
    # Temperature scaling has no intercept, so estimate_prior may raise an error.
    if cal.name != "temperature":
        expected = [
            column_cal.estimate_prior(x)[1]
            for column_cal, x in zip(column_calibrators, p.T, strict=True)
        ]
        assert_allclose(cal.estimate_prior(p), expected, atol=1e-6)


def test_columns_are_matched_by_name():
    p, y = make_multilabel_data()
    scores = pd.DataFrame(p, columns=["p_cat", "p_dog", "p_fox"])
    labels = pd.DataFrame(y, columns=["cat", "dog", "fox"])[["fox", "cat", "dog"]]
    cal = cb.PerLabel(cb.PlattScaling()).fit(scores, labels)
    assert cal.classes_.tolist() == ["cat", "dog", "fox"]
    expected = cb.PerLabel(cb.PlattScaling()).fit_transform(p, y)
    assert_allclose(cal.transform(scores.iloc[:, ::-1]), expected)
    assert_array_equal(cal.predict(scores), expected > 0.5)
    assert cal.transform(torch.tensor(p).float()).dtype == torch.float32


def test_scale_is_inferred_from_all_columns():
    p, y = make_multilabel_data()
    z = np.column_stack([logit(p[:, 0]), p[:, 1], logit(p[:, 2])])
    assert cb.PerLabel(cb.PlattScaling()).fit(z, y).scale_ == "logit"


def test_single_class_label_gets_identity_map():
    p, y = make_multilabel_data()
    y[:, 1] = 0
    for x in (p, logit(p)):
        cal = cb.PerLabel(cb.IsotonicCalibration()).fit(x, y)
        assert_allclose(cal.transform(x)[:, 1], p[:, 1])
    with pytest.raises(InvalidInputError, match=r"column 1.*one class"):
        cb.PerLabel(cb.PlattScaling()).fit(p * 1000, y)


def test_invalid_inputs_and_calibrator_are_rejected():
    p, y = make_multilabel_data()
    cal = cb.PerLabel(cb.PlattScaling()).fit(p, y)
    with pytest.raises(InvalidInputError, match="fitted to 3 labels"):
        cal.transform(p[:, :2])
    with pytest.raises(InvalidInputError, match="one column per label"):
        cal.fit(p, y[:, 0])
    with pytest.raises(InvalidParameterError, match="got calibrator='platt'"):
        cb.PerLabel("platt").fit(p, y)
    for invalid_score in (np.nan, -1):
        p[7, 2] = invalid_score
        with pytest.raises(RowError, match="scores, row 7, column 2"):
            cal.fit(p, y)
