"""Tests that multiplying a Summary by a factor scales the weights of its rows."""

import numpy as np
import polars as pl
import pytest
from support import make_binary_data

import calibrant as cb
from calibrant.exceptions import InvalidParameterError


def summarize_arrays(p, y):
    return cb.summarize(pl.DataFrame({"p": p, "y": y}), "p", "y")


def test_multiplication_is_equivalent_to_sample_weight(tmp_path):
    p, y = make_binary_data(2000)
    p = p.round(2)
    decayed_summary = np.float64(0.5) * summarize_arrays(p[:900], y[:900]) * 0.5 + summarize_arrays(
        p[900:], y[900:]
    )
    decayed_summary.save(tmp_path / "decayed.json")
    weight = np.where(np.arange(2000) < 900, 0.25, 1)
    np.testing.assert_allclose(
        cb.PlattScaling().fit(cb.Summary.load(tmp_path / "decayed.json")).transform(p),
        cb.PlattScaling().fit(p, y, weight).transform(p),
    )


def test_fully_decayed_rows_are_dropped():
    old_summary, new_summary = (
        summarize_arrays([0.123, 0.456], [1, 0]),
        summarize_arrays(*make_binary_data()),
    )
    assert (
        (0 * old_summary + new_summary).rows
        == (old_summary * 1e-100 * 1e-100 + new_summary).rows
        == new_summary.rows
    )


@pytest.mark.parametrize("factor", [-0.5, np.nan, np.inf])
def test_multiplication_rejects_negative_or_non_finite_factor(factor):
    with pytest.raises(InvalidParameterError, match="cannot multiply"):
        factor * summarize_arrays(*make_binary_data())
