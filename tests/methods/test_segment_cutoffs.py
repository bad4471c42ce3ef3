"""Tests of `inverse_transform` with a scalar segment, and of its out-of-range message."""

import numpy as np
import pytest
from support import make_binary_data

import calibrant as cb
from calibrant.exceptions import InvalidParameterError


def test_inverse_transform_broadcasts_scalar_segment():
    p, y = make_binary_data()
    cal = cb.PerGroup().fit(p, y, groups=["north", "south"] * 200)
    expected = cal.inverse_transform([0.3, 0.5], ["south", "south"])
    np.testing.assert_array_equal(cal.inverse_transform([0.3, 0.5], "south"), expected)
    assert cal.inverse_transform(0.3, "south") == expected[0]


def test_out_of_range_error_does_not_round_probability():
    cal = cb.IsotonicCalibration().fit([0.2, 0.2, 0.8, 0.8], [0, 1, 0, 1])
    with pytest.raises(InvalidParameterError, match=r"of 0\.9999999;"):
        cal.inverse_transform(0.9999999)
