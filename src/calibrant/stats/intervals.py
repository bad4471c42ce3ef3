"""Point estimates with 95% confidence intervals, and the Wald and Wilson intervals."""

from typing import NamedTuple

import numpy as np

from calibrant.numerics.arrays import logit, sigmoid

Z_CRITICAL_95 = 1.959963984540054
"""The 97.5% quantile of the standard normal distribution."""


class Estimate(NamedTuple):
    """A point estimate with its 95% confidence interval.

    Attributes
    ----------
    value : float
        The point estimate.
    low, high : float
        The lower and upper bounds of the interval.

    Examples
    --------
    >>> Estimate(0.8, 0.7, 0.9).excludes(1)
    True
    >>> print(Estimate(0.8, 0.7, 0.9))
    0.8 (0.7 to 0.9)
    """

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return "{:.3g} ({:.3g} to {:.3g})".format(*self)

    def excludes(self, value: float) -> bool:
        """Return whether `value` is outside the closed interval from `low` to `high`.

        Parameters
        ----------
        value : float
            The value to test, such as 1 for a calibration slope.

        Returns
        -------
        bool
        """
        return not self.low <= value <= self.high


def compute_wald_interval(value: float, variance: float) -> Estimate:
    """Compute the 95% Wald interval around `value`. A negative `variance` is treated as 0."""
    half_width = Z_CRITICAL_95 * float(np.sqrt(max(variance, 0.0)))
    return Estimate(float(value), float(value) - half_width, float(value) + half_width)


def compute_logit_interval(value: float, variance: float) -> Estimate:
    """Compute the 95% Wald interval of a `value` in (0, 1) on the logit scale."""
    bounds = compute_wald_interval(logit(np.float64(value)), variance / (value * (1 - value)) ** 2)
    return Estimate(value, *sigmoid(np.array([bounds.low, bounds.high])).tolist())


def compute_wilson_interval(rate: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Compute the 95% Wilson score interval of `rate` among `size` independent observations.

    The lower and upper bounds are stacked along the first axis.
    """
    half_width = Z_CRITICAL_95 * np.sqrt(size * rate * (1 - rate) + Z_CRITICAL_95**2 / 4)
    numerators = size * rate + Z_CRITICAL_95**2 / 2 + np.array([-half_width, half_width])
    low, high = numerators / (size + Z_CRITICAL_95**2)
    return np.array([low.clip(0, rate), high.clip(rate, 1)])
