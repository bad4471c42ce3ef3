"""Net benefit of a model, and its paired difference from a baseline, with 95% intervals."""

from typing import NamedTuple

import numpy as np

from calibrant.decisions.common import cast_thresholds
from calibrant.numerics.bins import sum_by_bin
from calibrant.numerics.blocks import reduce_blocks
from calibrant.stats.intervals import Z_CRITICAL_95
from calibrant.stats.means import estimate_mean
from calibrant.stats.strata import StratifiedSample
from calibrant.validation.sample import Sample

# The Wald interval undercovers when few rows are treated. As in the Agresti-Coull interval, each
# bound is widened by this many pseudo-observations with the most extreme possible value.
_PSEUDO_OBSERVATION_COUNT = 2


class Band(NamedTuple):
    """An estimate at each threshold, with its pointwise 95% confidence interval."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


class TreatmentPolicy(NamedTuple):
    """The policy that treats the rows whose probability `p` is at least the threshold."""

    p: np.ndarray
    treated_weights: np.ndarray
    """Shape (4, thresholds): Σ w of the treated events and non-events, then Σ w² of each."""


class NetBenefitEstimator:
    """Estimate the net benefit of `p` on the outcomes of `sample`, at `thresholds` in any order.

    A treated row contributes 1 if it is an event, and minus the threshold's odds otherwise.
    """

    def __init__(self, sample: Sample, p: np.ndarray, thresholds: np.ndarray) -> None:
        self.sample, self.thresholds = sample, thresholds
        self.odds = thresholds / (1 - thresholds)
        self.model_policy, total_weights = self._build_policy(p)
        self.treat_all = TreatmentPolicy(np.ones(1), total_weights)
        self.treat_none = TreatmentPolicy(np.full(1, -np.inf), np.zeros_like(total_weights))

    def compute_net_benefit(self, policy: TreatmentPolicy) -> np.ndarray:
        """Compute the net benefit of `policy` at each threshold."""
        true_positives, false_positives = policy.treated_weights[:2]
        return (true_positives - self.odds * false_positives) / self.sample.total_weight

    def compare_to_treat_none(self) -> Band:
        """Estimate the model's net benefit, which is its gain over treating no rows."""
        return self._estimate_gain(self.treat_none, self.treat_none, self.odds, 1.0)

    def compare_to_treat_all(self) -> Band:
        """Estimate the model's gain over treating all rows."""
        max_loss = np.sign(self.thresholds)  # every policy treats all rows at a threshold of 0
        return self._estimate_gain(self.treat_all, self.model_policy, max_loss, self.odds)

    def compare_to_policy(self, baseline: TreatmentPolicy) -> Band:
        """Estimate the model's gain over `baseline`, another model's policy for the same rows."""
        intersection, _ = self._build_policy(
            np.minimum(self._to_float64(self.model_policy.p), self._to_float64(baseline.p))
        )
        max_difference = np.maximum(self.odds, np.sign(self.thresholds))
        return self._estimate_gain(baseline, intersection, max_difference, max_difference)

    def _to_float64(self, p: np.ndarray) -> np.ndarray:
        """Return float64 values that reach the same thresholds as `p` does in its dtype."""
        if p.dtype == float:
            return p
        rank = np.sort(cast_thresholds(self.thresholds, p.dtype)).searchsorted(p, side="right")
        return np.append(0.0, np.sort(cast_thresholds(self.thresholds, np.dtype(float))))[rank]

    def _build_policy(self, p: np.ndarray) -> tuple[TreatmentPolicy, np.ndarray]:
        """Return the policy for `p`, and the same four weight sums over all rows."""
        weights, thresholds = self.sample.weights, cast_thresholds(self.thresholds, p.dtype)
        edges = np.unique(np.append(thresholds, p.dtype.type(0)))

        def sum_block(p: np.ndarray, y: np.ndarray, *weights: np.ndarray | None) -> np.ndarray:
            columns = (column for w in weights for column in (y if w is None else w * y, w))
            return sum_by_bin(p, edges, *columns)

        squares = [weights.squares] if weights.has_importance else []
        # Without importance weights there are two sums, which also serve as the sums of squares.
        sums = reduce_blocks(sum_block, p, self.sample.y, weights.values, *squares)[[0, 1, -2, -1]]
        sums[1::2] -= sums[::2]
        tail_sums = sums[:, ::-1].cumsum(axis=1)[:, ::-1]
        return TreatmentPolicy(p, tail_sums[:, edges.searchsorted(thresholds)]), tail_sums[:, :1]

    def _estimate_gain(
        self,
        baseline: TreatmentPolicy,
        intersection: TreatmentPolicy,
        max_loss: np.ndarray | float,
        max_gain: np.ndarray | float,
    ) -> Band:
        """Estimate the model's gain over `baseline`, with an adjusted Wald interval.

        `intersection` treats the rows that both policies treat. The contribution of one row lies
        in [−`max_loss`, `max_gain`].
        """
        gain = self.compute_net_benefit(self.model_policy) - self.compute_net_benefit(baseline)
        total_weight = self.sample.total_weight
        total_squared_weight = self.treat_all.treated_weights[2:].sum()
        if self.sample.groups is None and self.sample.times is None:
            model_squares, baseline_squares, common_squares = (
                policy.treated_weights[2:] for policy in (self.model_policy, baseline, intersection)
            )
            difference = model_squares - baseline_squares
            disagreement = model_squares + baseline_squares - 2 * common_squares
            sum_of_squares = (
                (disagreement[0] + self.odds**2 * disagreement[1])
                - 2 * gain * (difference[0] - self.odds * difference[1])
                + gain**2 * total_squared_weight
            )
            half_width = Z_CRITICAL_95 * np.sqrt(sum_of_squares.clip(0)) / total_weight
        else:
            half_width = self._compute_clustered_half_widths(baseline)
        # A pseudo-observation has the size-biased mean weight, since heavy rows may be unobserved.
        pseudo_weight = float(total_squared_weight / total_weight)
        padding = Z_CRITICAL_95 * np.sqrt(_PSEUDO_OBSERVATION_COUNT) * pseudo_weight / total_weight
        return Band(
            gain,
            np.maximum(gain - np.hypot(half_width, padding * max_loss), -max_loss),
            np.minimum(gain + np.hypot(half_width, padding * max_gain), max_gain),
        )

    def _compute_clustered_half_widths(self, baseline: TreatmentPolicy) -> np.ndarray:
        """Compute the half-width of the gain's cluster-robust interval at each threshold."""
        y = self.sample.y.astype(float)
        model_p, baseline_p = self._to_float64(self.model_policy.p), self._to_float64(baseline.p)
        data, half_widths = StratifiedSample(self.sample), []
        for threshold, odds in zip(
            cast_thresholds(self.thresholds, model_p.dtype), self.odds, strict=True
        ):
            difference = np.subtract(model_p >= threshold, baseline_p >= threshold, dtype=float)
            gain = estimate_mean(difference * (y * (1 + odds) - odds), data)
            half_widths.append(gain.high - gain.value)
        return np.array(half_widths)
