"""Tests of in-memory subsampling, against the sums of the full sample."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import make_multiclass_data

from calibrant.stats.means import estimate_mean
from calibrant.stats.strata import StratifiedSample
from calibrant.validation import subsampling
from calibrant.validation.subsampling import ReservoirSampler, subsample_rows
from calibrant.validation.validators import InputOptions, validate_input


def make_sample(row_count=20_000, prevalence=0.1, sample_weight=None, counts=None):
    # With seed 0, the scores would equal the sampling keys of a sampler that also used seed 0.
    rng = np.random.default_rng(0)
    p = 2 * prevalence * rng.random(row_count)
    return validate_input(p, rng.random(row_count) < p, sample_weight, counts, InputOptions())


def test_sample_within_limit_is_returned_unchanged():
    sample = make_sample(500)
    assert subsample_rows(sample, 500) == (sample, slice(None))


def test_stratified_subsample_retains_rare_class_and_has_max_rows():
    sample = make_sample(prevalence=0.005)
    subsample, _ = subsample_rows(sample, 1000)
    assert (len(subsample), subsample.y.sum()) == (1000, sample.y.sum())
    assert_allclose(
        subsample.class_totals / subsample.total_weight, sample.class_totals / 20_000, rtol=0.1
    )


def test_stratified_subsample_balances_multiclass_labels():
    p, y = make_multiclass_data(20_000, n_classes=3)
    rows = np.flatnonzero((y > 0) | (np.arange(len(y)) < 3000))
    sample = validate_input(p[rows], y[rows], None, None, InputOptions())
    subsample, _ = subsample_rows(sample, 1500)
    assert_allclose(np.bincount(subsample.y), 500, rtol=0.15)


def test_unstratified_subsample_of_unweighted_rows_is_unweighted():
    subsample, _ = subsample_rows(make_sample(), 1000, stratify=False)
    assert (len(subsample), subsample.weights.values) == (1000, None)


@pytest.mark.parametrize("stratify", [True, False])
def test_groups_and_times_stay_with_their_rows_in_order(stratify):
    row_indices = np.arange(20_000)
    sample = replace(make_sample(), groups=row_indices // 10, times=row_indices)
    subsample, indices = subsample_rows(sample, 1000, stratify=stratify)
    assert (np.diff(indices) > 0).all()
    assert_array_equal(subsample.scores, sample.scores[indices])
    assert_array_equal([subsample.times, subsample.groups], [indices, indices // 10])


@pytest.mark.parametrize("stratify", [True, False])
@pytest.mark.parametrize("has_weights", [True, False])
@pytest.mark.parametrize("has_counts", [True, False])
def test_interval_from_subsample_covers_mean_of_all_rows(
    stratify, has_weights, has_counts, monkeypatch
):
    rng = np.random.default_rng(1)
    sample = make_sample(
        sample_weight=rng.lognormal(0, 1, 20_000) if has_weights else None,
        counts=rng.integers(1, 200, 20_000) if has_counts else None,
    )
    expected, covered_count = np.average(sample.scores, weights=sample.weights.values), 0
    for seed in range(100):
        monkeypatch.setattr(subsampling, "SEED", 10 * seed + 10)
        subsample, _ = subsample_rows(sample, 1000, stratify=stratify)
        estimate = estimate_mean(subsample.scores, StratifiedSample(subsample))
        covered_count += estimate.low <= expected <= estimate.high
    assert covered_count >= 89


def test_subsample_is_independent_of_data_simulated_with_seed_zero():
    subsample, _ = subsample_rows(make_sample(), 2000)
    mean = np.average(subsample.scores, weights=subsample.weights.values)
    assert mean == pytest.approx(0.1, rel=0.05)


def test_in_memory_subsample_equals_streamed_subsample():
    rng = np.random.default_rng(1)
    counts, weights = rng.integers(1, 20, 20_000).astype(float), rng.lognormal(0, 1, 20_000)
    reservoir = ReservoirSampler(1000, np.take)
    for chunk in np.array_split(np.arange(20_000), 7):
        reservoir.add(len(chunk), chunk.take, counts[chunk], weights[chunk])
    indices = np.concatenate(reservoir.get_chunks())
    expected_counts, _ = reservoir.rescale_counts_and_weights(counts[indices], weights[indices])
    sample = make_sample(sample_weight=weights, counts=counts)
    subsample, actual_indices = subsample_rows(sample, 1000, stratify=False)
    assert_array_equal([actual_indices, subsample.weights.counts], [indices, expected_counts])
