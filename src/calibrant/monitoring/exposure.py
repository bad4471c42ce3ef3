"""The exposure of time-to-event rows, and the allowance for its estimation error.

A row's exposure is the probability that its event, if it has one by the horizon, has been observed.
Its expected number of events so far is its risk times its exposure. Exposures come from the timing
of events in mature cohorts. High risks have earlier events, so it is estimated by risk stratum.
"""

from dataclasses import dataclass, replace

import numpy as np

from calibrant.numerics.arrays import sigmoid
from calibrant.stats.partition import Partition
from calibrant.timeseries.event_timing import EventTiming
from calibrant.validation.follow_up import CENSORED, COMPETING_EVENT, EVENT, FollowUp
from calibrant.validation.sample import Weights

_MAX_STRATUM_WIDTH = 0.7  # in logits, which is a factor of 2 in the odds
_BASE_EDGES = _MAX_STRATUM_WIDTH * np.arange(-12, 8)
_MIN_STRATUM_EVENTS = 100
_LEVEL_COUNT = 25  # exposures are rounded to these levels, evenly spaced on the arcsine scale
_LEVELS = np.sin(np.linspace(0, np.pi / 2, _LEVEL_COUNT)) ** 2
_NEWTON_STEPS = 6


@dataclass(frozen=True, eq=False)
class Exposure:
    """The estimated exposure of each row."""

    values: np.ndarray
    """The point estimates. Those of pending rows are 0 if no timing is known."""
    std: np.ndarray
    is_mature: np.ndarray
    is_pending: np.ndarray
    """Whether a row has no event so far, and its exposure may be less than 1."""
    strata: np.ndarray
    event_weight: np.ndarray
    """The weight of the mature events from which each row's value was estimated."""
    timings: dict[int, EventTiming]
    """The timing of each risk stratum. Empty if the mature cohorts have no event."""

    @classmethod
    def from_follow_up(
        cls, follow_up: FollowUp, ages: np.ndarray, z: np.ndarray, weights: Weights
    ) -> Exposure:
        """Estimate the exposures of rows with the logits `z`, whose cohorts have the `ages`.

        A stratum without mature events takes the timing of all strata, with the widest bounds.
        """
        status, weight, is_mature = follow_up.status, weights.to_array(), ages >= follow_up.horizon
        is_mature_event = is_mature & (status == EVENT)
        edges = _find_stratum_edges(z[is_mature_event], weights.to_count_array()[is_mature_event])
        strata = edges.searchsorted(z)
        is_resolved = is_mature & (status != CENSORED)
        values, timings = is_resolved.astype(float), {}

        def estimate_timing(rows: np.ndarray) -> EventTiming | None:
            return EventTiming.from_follow_up(follow_up.take(rows), weight[rows])

        if overall_timing := estimate_timing(np.flatnonzero(is_mature)):
            for stratum in np.unique(strata).tolist():
                rows = np.flatnonzero(strata == stratum)
                timings[stratum] = timing = estimate_timing(rows[is_mature[rows]]) or overall_timing
                values[rows] = timing.compute_exposures(follow_up.take(rows), ages[rows])
                if len(rows := rows[status[rows] == COMPETING_EVENT]):
                    risk = min(float(sigmoid(z[rows]).mean()), 0.99)
                    values[rows] = timing.compute_exposures(follow_up.take(rows), ages[rows], risk)
        values = values.round(10)
        is_resolved &= values == 1
        event_weight, event_squares = (
            np.bincount(strata, x * is_mature_event)[strata]
            for x in (weight, weights.to_squared_array())
        )
        event_count = event_weight**2 / event_squares.clip(1e-300)
        mean = (values * event_count + 0.5) / (event_count + 1)  # of the Jeffreys posterior
        std = np.sqrt(mean * (1 - mean) / (event_count + 2)) * ~is_resolved
        is_pending = ~is_resolved & np.isin(status, (CENSORED, COMPETING_EVENT))
        return cls(values, std, is_mature, is_pending, strata, event_weight, timings)

    def take(self, rows: np.ndarray) -> Exposure:
        """Select the rows at the indices `rows`."""
        return Exposure(
            self.values[rows],
            self.std[rows],
            self.is_mature[rows],
            self.is_pending[rows],
            self.strata[rows],
            self.event_weight[rows],
            self.timings,
        )

    def with_exact_timing(self) -> Exposure:
        """Return a copy whose bounds are the point estimates."""
        return replace(self, event_weight=np.full(len(self.values), np.inf))

    def with_unknown_timing(self) -> Exposure:
        """Return a copy whose bounds hold for any timing of events in the immature cohorts."""
        return replace(self, event_weight=self.event_weight * self.is_mature)

    def compute_covariance(self, subsets: Partition, terms: np.ndarray) -> np.ndarray:
        """Compute the covariance of the sums Σ `terms` × `values` in each of the `subsets`.

        `terms` has one row per sum. Errors within a risk stratum are taken as perfectly correlated.
        """
        cells, cell_subsets = subsets.intersect(self.strata)
        errors = [cells.sum(term * self.std) for term in terms]
        return cell_subsets.sum_outer_products(errors, np.ones(cells.size))

    def compute_bounds(self, cost: np.ndarray) -> np.ndarray:
        """Compute exposures that oppose a test whose log ratio is about −Σ `cost` × exposure.

        The sum at these exposures is its maximum over all timings, less the log likelihood ratio by
        which the mature events contradict each timing. This holds for the k youngest cohorts, for
        every k. Without mature events, an exposure is 1 if `cost` is positive and 0 otherwise.
        """
        if np.isinf(self.event_weight).all():
            return self.values
        is_positive, has_timing = cost > 0, self.event_weight > 0
        levels = np.rint(np.arcsin(np.sqrt(self.values)) * (_LEVEL_COUNT - 1) * 2 / np.pi)
        problems = 2 * self.strata + is_positive
        cells = (2 * problems + self.is_mature) * _LEVEL_COUNT + levels.astype(np.intp)
        event_weights = np.full(problems.max() + 1, 1e-9)
        event_weights[problems[has_timing]] = self.event_weight[has_timing]
        costs = np.bincount(cells, cost * has_timing, len(event_weights) * 2 * _LEVEL_COUNT)
        costs = costs.reshape(len(event_weights), -1)
        allowances = _compute_allowances(costs, event_weights)
        max_allowances = np.maximum(costs, 0) - costs * np.tile(_LEVELS, 2)
        fractions = (allowances.clip(0, max_allowances) + 1e-100) / (max_allowances + 1e-100)
        fraction = np.where(has_timing, fractions.ravel()[cells], 1)
        return np.asarray(self.values + fraction * (is_positive - self.values))


def _find_stratum_edges(event_z: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Subdivide `_BASE_EDGES` at quantiles of the mature events' logits `event_z`.

    More events give narrower strata, so that the variation of the timing within a stratum remains
    small compared with its standard error. For the same reason, they shorten the margin by which
    a timing is extrapolated beyond the range of `event_z`.
    """
    z, indices = np.unique(event_z, return_inverse=True)
    stratum_size = max(_MIN_STRATUM_EVENTS, 2 * np.sqrt(counts.sum()))
    quantiles = np.bincount(indices, counts).cumsum() // stratum_size
    is_edge = (np.diff(quantiles) > 0) & (np.diff(_BASE_EDGES.searchsorted(z)) == 0)
    margin = _MAX_STRATUM_WIDTH * _MIN_STRATUM_EVENTS / stratum_size
    edges = np.concatenate([z[:1] - margin, (z[:-1] + z[1:])[is_edge] / 2, z[-1:] + margin])
    return np.union1d(_BASE_EDGES, edges)


def _compute_allowances(costs: np.ndarray, event_weights: np.ndarray) -> np.ndarray:
    """Compute max_Q [E_Q g − m KL(P, Q)] − E_P g, as increments along each row of `costs`.

    P is the distribution of the m mature events over the intervals between `_LEVELS`, and g is the
    cumulative cost of the cells that are exposed to an interval. By duality, the maximum is the
    minimum of λ − m − m E_P ln((λ − g) / m) over λ ≥ max g. If U is that for a fixed λ, and X is
    the true mean of g, then E exp(X − U) ≤ 1, so U can replace X in an e-value.
    """
    # The first and the last interval are before and after all mature events.
    probabilities = np.diff(_LEVELS, prepend=0, append=1)
    is_exposed = np.tile(np.tri(_LEVEL_COUNT, _LEVEL_COUNT + 1), (2, 1))
    rows, columns = np.flatnonzero(costs.any(axis=1)), np.flatnonzero(costs.any(axis=0))
    g = (costs[rows][:, columns, None] * is_exposed[columns]).cumsum(axis=1)
    m = event_weights[rows, None, None]
    min_distance = m * probabilities + 1e-100
    multiplier = (g + min_distance).max(axis=-1, keepdims=True)
    for _ in range(_NEWTON_STEPS):  # solves 1 / E_P[m / (λ − g)] = 1, from below
        distance = np.maximum(multiplier - g, min_distance)
        ratios = m * probabilities / distance
        total = ratios.sum(axis=-1, keepdims=True)
        multiplier += (total - 1).clip(0) * total / (ratios / distance).sum(axis=-1, keepdims=True)
    log_ratios = np.log(np.maximum(multiplier - g, min_distance) / m)
    allowances, totals = np.zeros_like(costs), (multiplier - m - m * log_ratios - g) @ probabilities
    allowances[np.ix_(rows, columns)] = np.diff(totals, prepend=0)
    return allowances
