"""The timing of events within one stratum of the score, by a Cox model on the score's rank.

Without that model, censoring that depends on the score within the stratum would bias the timing.
If all scores are equal, it gives the Aalen-Johansen estimate and Greenwood's variance.
"""

from dataclasses import replace

import numpy as np

from calibrant.validation.follow_up import (
    CENSORED,
    COMPETING_EVENT,
    EVENT,
    FollowUp,
    IncidenceCurve,
)
from calibrant.validation.sample import Weights

_NEWTON_STEP_COUNT = 3


class TimingModel:
    """The model of rows that have at least one event. `z` is their centered normal score."""

    def __init__(self, follow_up: FollowUp, weights: Weights, z: np.ndarray) -> None:
        self._status, self._weights, self._z = follow_up.status, weights, z
        curve, weight = IncidenceCurve.from_follow_up(follow_up, weights.values), weights.to_array()
        events, observed_sum = curve.status_weights[EVENT], weight @ (z * (self._status == EVENT))
        coefficient = 0.0
        for _ in range(_NEWTON_STEP_COUNT):  # the coefficient has a standard normal prior
            risk_weight = weight * np.exp(coefficient * z)
            total, first, second = (
                curve.sum_at_risk(x) for x in (risk_weight, risk_weight * z, risk_weight * z * z)
            )
            self._mean_z = first / total
            self._information = events @ (second / total - self._mean_z**2) + 1
            gradient = observed_sum - events @ self._mean_z - coefficient
            coefficient += np.clip(gradient / self._information, -2, 2)
        self._hazard_ratio = np.exp(coefficient * z)
        self._time_ratio = curve.at_risk / curve.sum_at_risk(weight * self._hazard_ratio)
        self._baseline = replace(curve, event_hazard_ratio=self._time_ratio)
        self._log_complement = np.log1p(-self._baseline.incidence.clip(max=1 - 1e-15))
        self.risk = -np.expm1(self._hazard_ratio * self._log_complement[-1])
        """Each row's probability of the event by the horizon."""

    def compute_exposures(self) -> np.ndarray:
        """Compute 1 − (the risk that remains at censoring) / `risk`, or 1 if not censored."""
        baseline, rows = self._baseline, np.flatnonzero(self._status == CENSORED)
        steps, ratio, risk = baseline.time_indices[rows], self._hazard_ratio[rows], self.risk[rows]
        elapsed_risk = -np.expm1(ratio * self._log_complement[steps])
        # Competing events take the same proportion of every row's probability of no event.
        competing_risk = (1 - baseline.incidence - baseline.survival)[steps].clip(0)
        competing_risk *= np.exp((ratio - 1) * self._log_complement[-1])
        survival = (1 - elapsed_risk - competing_risk).clip(1e-15)
        exposure = np.ones(len(self._status))
        exposure[rows] = 1 - ((risk - elapsed_risk) / survival).clip(max=1) / risk
        return exposure

    def compute_variance(self) -> float:
        """Compute the variance of the weighted sum of `risk`, by the infinitesimal jackknife."""
        curve, steps, weight = self._baseline, self._baseline.time_indices, self._weights.to_array()
        # The derivative of each row's risk with respect to the baseline's.
        sensitivity = self._hazard_ratio * np.exp(
            (self._hazard_ratio - 1) * self._log_complement[-1]
        )
        total_sensitivity = weight @ sensitivity
        remaining_risk = (curve.incidence[-1] - curve.incidence) / curve.survival.clip(1e-300)
        event_effect = total_sensitivity * curve.previous_survival * (1 - remaining_risk)
        jumps = np.zeros_like(curve.status_weights)  # the effect of ending with each status
        jumps[EVENT] = event_effect * self._time_ratio / curve.at_risk
        jumps[COMPETING_EVENT] = -(weight @ self.risk) / curve.incidence[-1] * remaining_risk
        jumps[COMPETING_EVENT] *= curve.previous_survival / curve.at_risk
        event_sum, competing_sum = (jumps[[EVENT, COMPETING_EVENT]] * curve.hazards).cumsum(axis=1)
        influence = jumps[self._status, steps] - competing_sum[steps]
        influence -= self._hazard_ratio * event_sum[steps]

        # The coefficient matters if the scores of those who stay at risk differ from the others.
        target_z = (weight * sensitivity) @ self._z / total_sensitivity
        coefficient_effect = (event_effect * curve.hazards[0]) @ (target_z - self._mean_z)
        squares, is_event = self._weights.to_squared_array(), self._status == EVENT
        coefficient_variance = squares @ is_event / (weight @ is_event) / self._information
        return float(squares @ influence**2 + coefficient_effect**2 * coefficient_variance)
