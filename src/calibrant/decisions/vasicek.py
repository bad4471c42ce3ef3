"""Vasicek's one-factor model of correlated events, and quadrature over its Gaussian factor."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtr, ndtri

_MAX_FACTOR = 12  # the factor's mass beyond this is 2e-33
_PROBIT_BIN_WIDTH = 0.005  # in standard deviations of the idiosyncratic noise
_MIN_PANEL_WIDTH = 2.0**-22  # below the width of a test's transition with 1e9 rows
_UNIFORM_EDGES = np.arange(-_MAX_FACTOR, _MAX_FACTOR + 0.5, 0.5)
_GEOMETRIC_OFFSETS = 2.0 ** np.arange(np.log2(_MIN_PANEL_WIDTH), 0)
_LEGENDRE_NODES, _LEGENDRE_WEIGHTS = np.polynomial.legendre.leggauss(8)


@dataclass(frozen=True)
class VasicekModel:
    """Rows that are independent given a standard normal factor z, which they all share.

    Given z, a row's probability p becomes Φ((Φ⁻¹(p) + √ρ z) / √(1 − ρ)), whose mean is p.
    """

    probits: np.ndarray
    proportions: np.ndarray
    correlation: float

    @classmethod
    def from_probabilities(cls, p: np.ndarray, weight: np.ndarray, correlation: float) -> Self:
        """Aggregate the rows into narrow bins of the probit, preserving their mean probability."""
        p = p.astype(float)
        keys = np.floor(ndtri(p) / (_PROBIT_BIN_WIDTH * np.sqrt(1 - correlation)))
        bin_indices = np.unique(keys, return_inverse=True)[1]
        weight_sums = np.bincount(bin_indices, weight)
        bin_means = np.bincount(bin_indices, weight * p) / weight_sums
        return cls(ndtri(bin_means), weight_sums / weight_sums.sum(), correlation)

    def compute_conditional_rates(self, factor: np.ndarray | float) -> np.ndarray:
        """Compute the rows' mean probability for each value of `factor`.

        The factor is applied to each bin, since applying it to the mean probability of unequal
        rows would overstate the variance of the rate.
        """
        shifted = np.add.outer(np.sqrt(self.correlation) * factor, self.probits)
        return np.minimum(ndtr(shifted / np.sqrt(1 - self.correlation)) @ self.proportions, 1)

    def build_quadrature(self, event_rate: float) -> tuple[np.ndarray, np.ndarray]:
        """Return conditional rates, and weights that average a function of them over the factor.

        With many rows, a conditional p-value is nearly a step function of the factor, which
        Gauss-Hermite quadrature cannot resolve. The Gauss-Legendre panels therefore shrink
        geometrically toward the step, where the conditional rate equals `event_rate`.
        """
        step_count = round(_MAX_FACTOR / _MIN_PANEL_WIDTH)
        step_index = bisect_left(
            range(-step_count, step_count),
            event_rate,
            key=lambda index: float(self.compute_conditional_rates(index * _MIN_PANEL_WIDTH)),
        )
        center = (step_index - step_count) * _MIN_PANEL_WIDTH
        edges = np.union1d(_UNIFORM_EDGES, center + np.outer([-1, 1], _GEOMETRIC_OFFSETS))
        half_widths = np.diff(edges)[:, None] / 2
        factor = edges[:-1, None] + half_widths * (1 + _LEGENDRE_NODES)
        weights = half_widths * _LEGENDRE_WEIGHTS * np.exp(-(factor**2) / 2)
        return self.compute_conditional_rates(factor.ravel()), weights.ravel() / weights.sum()
