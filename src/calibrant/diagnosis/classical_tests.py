"""Spiegelhalter's and Hosmer and Lemeshow's tests, which validation reports customarily give."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr

from calibrant.diagnosis.bins import ProbabilityBins, SortedSample
from calibrant.diagnosis.significance import ChiSquaredTest, correct_binned_test
from calibrant.formatting.result import Serializable, to_jsonable
from calibrant.numerics.bins import compute_quantile_edges
from calibrant.numerics.blocks import reduce_blocks
from calibrant.runtime.document import JsonValue
from calibrant.stats.sandwich import EstimatingEquation

_DECILE_COUNT = 10


@dataclass(frozen=True)
class HypothesisTest(Serializable):
    """A test of the null hypothesis that the probabilities are calibrated.

    Attributes
    ----------
    statistic : float
        Spiegelhalter's z, or Hosmer and Lemeshow's χ².
    p_value : float
        It is two-sided, and accounts for weights, groups and times.
    degrees_of_freedom : int or None
        For χ², the number of bins, since no parameter was fitted to these rows. None for z.

    Examples
    --------
    >>> import calibrant as cb
    >>> test = cb.diagnose([0.3], [0.2], counts=[100]).spiegelhalter
    >>> round(test.statistic, 2), round(test.p_value, 3)
    (2.5, 0.012)
    """

    statistic: float
    p_value: float
    degrees_of_freedom: int | None = None

    def to_dict(self) -> dict[str, JsonValue]:
        return to_jsonable(
            {
                "statistic": self.statistic,
                "p_value": self.p_value,
                "degrees_of_freedom": self.degrees_of_freedom,
            }
        )


def run_spiegelhalter_test(data: SortedSample) -> HypothesisTest | None:
    """Test the Brier score against its null mean: Spiegelhalter (1986), doi:10.1002/sim.4780050506.

    Return None if every probability is 0, 0.5 or 1, so that the score has no variance.
    """

    def sum_block(p: np.ndarray, y: np.ndarray, weight: np.ndarray | None) -> np.ndarray:
        x = 1 - 2 * p
        weighted_x = x if weight is None else x * weight
        return np.array([weighted_x @ (y - p), (weighted_x * x) @ (p * (1 - p))])

    p = data.sample.scores
    score, information = reduce_blocks(sum_block, p, data.y, data.sample.weights.values)
    if not information > 1e-50:
        return None
    variance, degrees_of_freedom = 1 / information, np.inf
    if not data.is_iid:
        x = 1 - 2 * p
        variance = EstimatingEquation.from_rates(data, x[None], p).independent_variance.item()
        if not data.is_independent:  # a cluster's residual must exclude the error that is tested
            rate = p + score / information * x * p * (1 - p)
            equation = EstimatingEquation.from_rates(data, x[None], rate, p * (1 - p))
            clustered = equation.estimate_variance()
            # As with O/E, too few events would understate the variance under the null.
            scale = information / max(
                float(data.sum_weighted(x**2 * rate * (1 - rate))[0]), 1e-3 * information
            )
            variance = max(variance, clustered.value.item() * max(scale, 1))
            degrees_of_freedom = clustered.degrees_of_freedom.item()
    z = float(score / information / np.sqrt(max(variance, 1e-300)))
    return HypothesisTest(z, 2 * float(stdtr(degrees_of_freedom, -abs(z))))


def run_hosmer_lemeshow_test(data: SortedSample) -> HypothesisTest | None:
    """Compare observed with expected events in the deciles of the probability.

    A decile whose probabilities are all 0 or all 1 has no variance, so it joins its neighbor.
    Return None if no probability is strictly between them.
    """
    p, weight = data.sample.scores, data.sample.weights.values
    interior = p[p.searchsorted(1e-100) : p.searchsorted(1)]
    if not len(interior):
        return None
    edges = compute_quantile_edges(p, None if weight is None else weight.cumsum(), _DECILE_COUNT)
    is_kept = (edges == 0) | ((edges > interior[0]) & (edges <= interior[-1]))
    bins = ProbabilityBins.from_edges(data, edges[is_kept])
    variance = bins.weight * bins.p * (1 - bins.p) * bins.compute_design_effect(bins.p)
    if not variance.min() > 1e-100:
        return None
    if data.sample.weights.has_importance:  # one event with a large weight is not many events
        non_event_squares, event_squares = bins.squared_weight
        variance = np.maximum(
            variance, non_event_squares * bins.p**2 + event_squares * (1 - bins.p) ** 2
        )
    statistic = float(((bins.weight * (bins.rate - bins.p)) ** 2 / variance).sum())
    test = correct_binned_test(ChiSquaredTest(statistic, len(variance)), bins, variance)
    return HypothesisTest(statistic, test.compute_p_value(), len(variance))
