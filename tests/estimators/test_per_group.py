"""Tests of `PerGroup`, which fits one calibration map to each segment."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from export_data import make_segment_data
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax
from support import make_multiclass_data, parametrize_methods, parametrize_tasks

import calibrant as cb
from calibrant.exceptions import InvalidInputError, InvalidParameterError


def simulate_train_test(n, group_count, effect_std, k=2, seed=0):
    """Yield a calibration set and a test set, with group intercepts of std `effect_std`."""
    rng = np.random.default_rng(seed)
    slope, bias = (
        np.exp(rng.normal(-0.3, effect_std / 3, (group_count, 1))),
        rng.normal(0, effect_std, (group_count, k)),
    )
    for size in (n, 40_000):
        z, groups = rng.normal(0, 1.5, (size, k)), rng.integers(0, group_count, size)
        y = (slope[groups] * z + bias[groups] + rng.gumbel(size=z.shape)).argmax(axis=1)
        yield softmax(z, axis=1), y, groups


def compute_log_loss_ratio(cal, **options):
    (p, y, groups), (test_p, test_y, test_groups) = simulate_train_test(**options)
    per_group_p = cb.PerGroup(cal).fit(p, y, groups=groups).transform(test_p, groups=test_groups)
    global_p = cal.fit(p, y).transform(test_p)
    return cb.metrics.log_loss(test_y, per_group_p) / cb.metrics.log_loss(test_y, global_p)


@pytest.mark.parametrize("k", [2, 4])
@pytest.mark.parametrize("group_count", [5, 200])
def test_log_loss_improves_with_group_effects_and_matches_without(group_count, k):
    assert (
        compute_log_loss_ratio(
            cb.AutoCalibration(), n=4000, group_count=group_count, effect_std=0.8, k=k
        )
        < 0.95
    )
    assert (
        compute_log_loss_ratio(
            cb.AutoCalibration(), n=4000, group_count=group_count, effect_std=0, k=k
        )
        < 1.002
    )


def test_large_groups_match_separate_fits_including_reversed_scores():
    p, y, groups = make_segment_data(40_000)
    cal = cb.PerGroup(cb.PlattScaling()).fit(p, y, groups=groups)
    for name in cal.groups_:
        mask = groups == name
        expected = cb.PlattScaling(pos_label=1).fit_transform(p[mask], y[mask])
        assert_allclose(cal.transform(p[mask], groups=groups[mask]), expected, atol=0.01)


def test_isotonic_fits_group_with_different_curve_shape():
    rng = np.random.default_rng(0)
    z, groups = rng.normal(0, 2, 20_000), rng.integers(0, 4, 20_000)
    true_p = np.where(groups == 0, np.where(z > 1, 0.9, 0.3), expit(z))
    cal = cb.PerGroup(cb.IsotonicCalibration()).fit(z, rng.random(len(z)) < true_p, groups=groups)
    assert_allclose(
        cal.transform([-2, 0.5, 1.5, 3], groups=[0] * 4), [0.3, 0.3, 0.9, 0.9], atol=0.04
    )


@parametrize_tasks
@parametrize_methods
def test_unseen_and_missing_groups_use_global_map_and_fit_round_trips(
    make_calibrator, make_data, tmp_path
):
    p, y = make_data()
    groups = pl.Series("region", np.where((y == 0) & (np.arange(len(y)) % 2 == 0), "a", "b"))
    cal = cb.PerGroup(make_calibrator()).fit(p, y, groups=groups)
    unknown_groups = np.resize(["new", None, np.nan, ""], len(y))
    assert_allclose(
        cal.transform(p, groups=unknown_groups), make_calibrator().fit_transform(p, y), atol=1e-12
    )

    cal.save(tmp_path / "cal.json")
    for loaded_cal in (cb.load(tmp_path / "cal.json"), pickle.loads(pickle.dumps(cal))):
        assert (type(loaded_cal), loaded_cal.by_, loaded_cal.groups_.tolist()) == (
            cb.PerGroup,
            "region",
            ["a", "b"],
        )
        assert_array_equal(loaded_cal.predict_proba(p, groups), cal.predict_proba(p, groups))


def test_groups_are_matched_by_string_value():
    p, y, names = make_segment_data()
    codes = np.where(names == "north", 1, 2)
    cal = cb.PerGroup(cb.PlattScaling()).fit(p, y, groups=codes)
    for equivalent_groups in (
        codes.astype(str),
        codes.astype(float),
        pd.Categorical(codes),
        torch.tensor(codes),
    ):
        assert_array_equal(
            cal.transform(p, groups=equivalent_groups), cal.transform(p, groups=codes)
        )


def test_fit_is_invariant_to_count_expansion_row_order_and_weight_scale():
    p, y, groups = make_segment_data()
    counts = np.random.default_rng(0).integers(0, 4, len(y))
    groups[counts == 0] = "dropped"

    def fit_and_transform(row_indices=slice(None), **options):
        cal = cb.PerGroup(cb.PlattScaling()).fit(
            p[row_indices], y[row_indices], groups=groups[row_indices], **options
        )
        return cal.transform(p, groups=groups)

    assert_allclose(
        fit_and_transform(counts=counts),
        fit_and_transform(np.arange(len(y)).repeat(counts)[::-1]),
        atol=1e-9,
    )
    assert_allclose(
        fit_and_transform(sample_weight=counts),
        fit_and_transform(sample_weight=counts * 1e6),
        atol=1e-9,
    )


def test_fit_to_segmented_summary_matches_fit_to_rows():
    p, y, groups = make_segment_data()
    summary = cb.summarize(pl.DataFrame({"p": p, "y": y, "g": groups.tolist()}), "p", "y", by="g")
    cal = cb.PerGroup(cb.PlattScaling()).fit(summary)
    expected = cb.PerGroup(cb.PlattScaling()).fit_transform(p, y, groups=groups)
    assert cal.by_ == "g"
    assert_allclose(cal.transform(p, groups=groups), expected, atol=1e-3)


def test_top_class_is_preserved_if_base_calibrator_preserves_it():
    (p, y, groups), _ = simulate_train_test(3000, 4, 1.0, k=4)
    for cal in (cb.TemperatureScaling(), cb.AutoCalibration(keep_top_class=True)):
        assert_array_equal(
            cb.PerGroup(cal).fit(p, y, groups=groups).predict(p, groups), p.argmax(1)
        )


def test_transform_of_large_tensor_matches_numpy_and_is_differentiable():
    p, y, groups = make_segment_data(70_000)
    cal = cb.PerGroup(cb.PlattScaling()).fit(p[:3000], y[:3000], groups=groups[:3000])
    x = torch.tensor(p, requires_grad=True)
    result = cal.transform(x, groups=groups)
    assert_allclose(result.detach(), cal.transform(p, groups=groups))
    result.sum().backward()
    assert_array_equal(x.grad < 0, groups == "east")
    p, y = make_multiclass_data()
    cal.fit(p, y, groups=y % 2)
    x = torch.tensor(p, requires_grad=True)
    assert_allclose(cal.transform(x, groups=y % 2).detach(), cal.transform(p, groups=y % 2))


def test_missing_and_invalid_groups_are_rejected():
    p, y, groups = make_segment_data()
    cal = cb.PerGroup(cb.PlattScaling()).fit(p, y, groups=groups)
    for call in (
        lambda: cal.fit(p, y),
        lambda: cal.transform(p),
        lambda: cal.to_torch()(torch.ones(1)),
    ):
        with pytest.raises(InvalidInputError, match=r"groups is (missing|required)"):
            call()
    with pytest.raises(InvalidParameterError, match="has no segments"):
        cb.PlattScaling().fit(p, y).to_torch()(torch.ones(1), ["east"])
    with pytest.raises(InvalidInputError, match="one value per row"):
        cal.transform(p, groups=groups[:5])
    with pytest.raises(InvalidInputError, match="got the duration"):
        cal.fit(p, y, groups=np.arange(len(y)).astype("timedelta64[D]"))
