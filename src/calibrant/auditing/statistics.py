"""The likelihood ratio test of a constant shift in one segment's log odds.

Unlike a Wald test, it has accurate tail probabilities, which the multiple testing correction
requires. For weights and groups, the statistic is divided by a design effect (Rao and Scott).
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, log_expit, stdtr, stdtrit

from calibrant.stats.partition import Partition
from calibrant.stats.sandwich import EstimatingEquation
from calibrant.stats.strata import StratifiedSample
from calibrant.validation.sample import Sample

MAX_ABS_LOGIT = 25.0
MAX_ABS_SHIFT = 2 * MAX_ABS_LOGIT
_LOGIT_BIN_WIDTH = 0.02  # rows are aggregated into bins of this width, for speed


@dataclass(frozen=True, eq=False)
class LogitShiftTest:
    """The binomial likelihood of a shift in log odds, for a segment's rows binned by logit."""

    logits: np.ndarray
    weight: np.ndarray
    events: float
    design_effect: float = 1.0
    degrees_of_freedom: float = np.inf
    """The degrees of freedom of the estimate of `design_effect`."""

    def compute_mean_probability(self, shift: float) -> float:
        """Compute the mean probability after adding `shift` to each logit."""
        return float(self.weight @ expit(self.logits + shift) / self.weight.sum())

    @cached_property
    def shift(self) -> float:
        """The maximum likelihood estimate of the shift, clipped to ±`MAX_ABS_SHIFT`."""
        observed, bounds = self.events / self.weight.sum(), (-MAX_ABS_SHIFT, MAX_ABS_SHIFT)
        min_rate, max_rate = map(self.compute_mean_probability, bounds)
        if not min_rate < observed < max_rate:
            return MAX_ABS_SHIFT if observed > 0.5 else -MAX_ABS_SHIFT
        return float(
            brentq(lambda x: self.compute_mean_probability(x) - observed, *bounds, xtol=1e-9)
        )

    def _compute_log_likelihood(self, shift: float) -> float:
        return float(self.events * shift + self.weight @ log_expit(-self.logits - shift))

    def compute_log_likelihood_ratio(self, null_shift: float) -> float:
        """Compute the log likelihood ratio against `null_shift`, divided by the design effect."""
        ratio = self._compute_log_likelihood(self.shift) - self._compute_log_likelihood(null_shift)
        return max(ratio, 0.0) / self.design_effect

    def compute_p_value(self, tolerance: float) -> float:
        """Test the null hypothesis that |shift| is at most `tolerance`, in log odds."""
        if abs(self.shift) <= tolerance or self.degrees_of_freedom < 1:
            return 1.0
        # At the boundary of the null hypothesis, an estimate this extreme can occur in either tail.
        ratios = np.array([self.compute_log_likelihood_ratio(x) for x in (-tolerance, tolerance)])
        return float(stdtr(self.degrees_of_freedom, -np.sqrt(2 * ratios)).sum())

    def compute_interval(self, alpha: float) -> tuple[float, float]:
        """Compute the likelihood ratio interval of the shift, with coverage 1 − `alpha`."""
        critical_value = float(stdtrit(self.degrees_of_freedom, alpha / 2)) ** 2 / 2

        def find_bound(limit: float) -> float:
            if self.compute_log_likelihood_ratio(limit) <= critical_value:
                return limit * np.inf
            return float(
                brentq(
                    lambda x: self.compute_log_likelihood_ratio(x) - critical_value,
                    self.shift,
                    limit,
                )
            )

        return find_bound(-MAX_ABS_SHIFT), find_bound(MAX_ABS_SHIFT)


class LabeledLogits:
    """A binary sample with a logit for each row, from which segments' shift tests are built."""

    def __init__(self, sample: Sample, logits: np.ndarray) -> None:
        self.sample, self.logits = sample, logits.clip(-MAX_ABS_LOGIT, MAX_ABS_LOGIT)
        self.p = expit(self.logits)
        self.data = StratifiedSample(replace(sample, scores=self.p, features=None, segments=None))
        self.y, self.weight = self.data.y, self.data.weight
        self._bin_codes = np.rint((self.logits + MAX_ABS_LOGIT) / _LOGIT_BIN_WIDTH).astype(np.int16)

    def build_shift_test(self, indices: np.ndarray) -> LogitShiftTest:
        """Build the test for the segment that consists of the rows at `indices`."""
        codes, weight = self._bin_codes[indices].astype(np.intp), self.weight[indices]
        weight_sums = np.bincount(codes, weight)
        is_nonempty = weight_sums > 0
        test = LogitShiftTest(
            np.bincount(codes, weight * self.logits[indices])[is_nonempty]
            / weight_sums[is_nonempty],
            weight_sums[is_nonempty],
            float(weight @ self.y[indices]),
        )
        if self.data.is_iid:
            return test
        return LogitShiftTest(
            test.logits,
            test.weight,
            test.events,
            *self._estimate_design_effect(indices, test.shift),
        )

    def compute_overall_design_effect(self) -> float:
        """Compute the design effect of the segment that contains every row."""
        return self.build_shift_test(np.arange(len(self.p))).design_effect

    def _estimate_design_effect(self, indices: np.ndarray, shift: float) -> tuple[float, float]:
        """Estimate the design effect of the rows at `indices`, and its degrees of freedom.

        It is the larger of the segment's empirical estimate and the value predicted from all rows.
        The former is too low if the segment happens to contain no events with large weights.
        """
        p, weight = self.p[indices], self.weight[indices]
        binomial_variance, fitted_p = weight * p * (1 - p), expit(self.logits[indices] + shift)
        weight_effect = 1.0
        if self.sample.weights.has_importance:
            weight_effect = self._estimate_weight_effect(indices, fitted_p)
        if self.data.is_independent:
            return weight_effect, np.inf

        ones = np.ones(len(indices))
        equation = EstimatingEquation.from_rates(
            self.data.take(indices), ones[None], fitted_p, ones
        )
        variance = replace(equation, null_variance=None).estimate_variance()
        information = max(weight @ (fitted_p * (1 - fitted_p)), binomial_variance.sum())
        design_effect = max(weight_effect, variance.value.item() * weight.sum() ** 2 / information)
        degrees_of_freedom = (
            np.inf if self.sample.times is None else variance.degrees_of_freedom.item()
        )
        if self.sample.groups is None:
            return float(design_effect), degrees_of_freedom

        groups = self.sample.groups[indices]
        independent_variance = weight_effect * np.bincount(groups, binomial_variance)
        max_excess = (self._compute_max_variance(groups, indices) - independent_variance).clip(0)
        group_variance = independent_variance + self._intraclass_correlation * max_excess
        group_count = group_variance.sum() ** 2 / (group_variance @ group_variance)
        predicted_effect = group_variance.sum() / binomial_variance.sum()
        return float(max(predicted_effect, design_effect)), min(
            degrees_of_freedom, float(group_count - 1)
        )

    def _estimate_weight_effect(self, indices: np.ndarray, fitted_p: np.ndarray) -> float:
        """Estimate the design effect that the importance weights alone give the rows `indices`."""
        p, y, weight = self.p[indices], self.y[indices], self.weight[indices]
        mean_weights = np.maximum(self._compute_mean_weights(indices), self._overall_mean_weights)
        variance = weight * p * (1 - p)
        null_effect, fitted_effect = (
            mean_weights @ [variance @ (1 - rate), variance @ rate] / variance.sum()
            for rate in (p, fitted_p)
        )
        # After downsampling, a small segment can lack the heavier outcome by chance, and its
        # likelihood ratio is then far too high.
        heavier_count = weight @ (y, 1 - y)[mean_weights.argmax()] / mean_weights.max()
        effect = null_effect + max(fitted_effect - null_effect, 0) / (1 + heavier_count)
        squared_errors = y * (1 - p) ** 2 + (1 - y) * p**2
        squares = self.sample.weights.to_squared_array()[indices]
        effect = max(effect, squares @ squared_errors / (weight @ squared_errors))
        model = self.data.weight_model
        # With censoring, the weight that an absent event would have had is known.
        is_censored = self.sample.censoring is not None
        if strength := float(is_censored) or model.compute_strength(Partition(), indices).item():
            effect += strength * max(
                model.null_variance[indices].sum() / variance.sum() - effect, 0
            )
        return float(effect)

    def _compute_mean_weights(self, indices: np.ndarray | slice) -> np.ndarray:
        """Compute Σ w² / Σ w of the events and of the non-events, among the rows at `indices`."""
        outcomes = np.array([self.y[indices], 1 - self.y[indices]])
        weight_sums = (outcomes @ self.weight[indices]).clip(1e-300)
        return np.asarray(outcomes @ self.sample.weights.to_squared_array()[indices] / weight_sums)

    @cached_property
    def _overall_mean_weights(self) -> np.ndarray:
        return self._compute_mean_weights(slice(None))

    def _compute_max_variance(self, groups: np.ndarray, indices: np.ndarray | slice) -> np.ndarray:
        """Compute the variance of each group's Σ w y, under perfect within-group correlation."""
        p = self.p[indices]
        return np.bincount(groups, self.weight[indices] * np.sqrt(p * (1 - p))) ** 2

    @cached_property
    def _intraclass_correlation(self) -> float:
        """The moment estimate of the correlation between two residuals in the same group."""
        groups, p, y = np.asarray(self.sample.groups), self.p, self.y
        squared_weight = self.sample.weights.to_squared_array()
        covariance = (np.bincount(groups, self.weight * (y - p)) ** 2).sum()
        covariance -= squared_weight @ (y * (1 - p) ** 2 + (1 - y) * p**2)
        max_covariance = self._compute_max_variance(groups, slice(None)).sum() - (
            squared_weight @ (p * (1 - p))
        )
        return float(np.clip(covariance / max_covariance, 0, 1)) if max_covariance > 1e-9 else 0.0
