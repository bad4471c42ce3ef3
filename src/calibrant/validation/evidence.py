"""Tests of association between scores and outcomes, on which `inference` bases its decisions.

Evidence is the negative logarithm of an upper bound on a p-value, under the null hypothesis that
the scores are independent of the outcomes.

The objective of an assignment of classes to columns is the sum, over classes, of the mean log
probability that the class's rows receive from its column. If a model is calibrated up to a
temperature and per-class biases of any size, the correct assignment maximizes that objective.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from calibrant.numerics.arrays import MAX_FINITE_SCORE, log_softmax, to_numpy
from calibrant.numerics.quantiles import compute_midquantiles
from calibrant.validation.sample import Sample
from calibrant.validation.scales import Scale
from calibrant.validation.subsampling import subsample_rows

EVIDENCE_THRESHOLD = math.log(1000)
"""Uninformative scores exceed this evidence with a probability of at most 1/1,000."""
_MAX_ABS_LOG_PROBABILITY = 12.0  # a more extreme value adds noise but no information
_MAX_SUBSAMPLE_SCORES = 2**18  # exceeded only to give each of many classes its minimum of rows
_MIN_SUBSAMPLE_ROWS_PER_CLASS = 64


class ClassSubsample(NamedTuple):
    """A class-stratified subsample, with log probabilities and hard labels."""

    log_probabilities: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    importance: np.ndarray
    """The weight of a single observation in each row."""

    @classmethod
    def from_sample(cls, sample: Sample) -> ClassSubsample:
        """Subsample `sample`. A soft binary label becomes a negative and a positive row."""
        k = len(sample.classes)
        max_rows = max(_MAX_SUBSAMPLE_SCORES // k, _MIN_SUBSAMPLE_ROWS_PER_CLASS * k)
        sample, _ = subsample_rows(sample, max_rows)
        weights = sample.weights.to_array()
        importance = sample.weights.to_squared_array() / weights
        if sample.is_binary:
            proportions = np.array([1.0 - sample.y, sample.y])
            y, rows = np.nonzero(proportions)
            weights = weights[rows] * proportions[y, rows]
        else:
            y = sample.y if sample.y.ndim == 1 else sample.y.argmax(axis=1)
            rows = np.arange(len(sample))
        log_probabilities = _compute_log_probabilities(to_numpy(sample.scores[rows]), sample.scale)
        return cls(log_probabilities, y, weights, importance[rows])

    def compute_mean_log_probabilities(self) -> np.ndarray:
        """Compute the mean log probability by class and column. An absent class gets 0."""
        k = self.log_probabilities.shape[1]
        class_totals = np.bincount(self.y, self.weights, k).clip(1e-300)
        sums = [
            np.bincount(self.y, self.weights * column, k) for column in self.log_probabilities.T
        ]
        return (np.array(sums) / class_totals).T

    def compute_permutation_evidence(self, cycle: list[int]) -> float:
        """Compute the evidence that each class in `cycle` belongs to the next class's column.

        Bernstein's inequality gives the bound, so it holds for few events and for skewed scores.
        """
        gain = variance = max_term = 0.0
        for column, next_column in zip(cycle, [*cycle[1:], cycle[0]], strict=True):
            difference = self.log_probabilities[:, next_column] - self.log_probabilities[:, column]
            difference -= np.average(difference, weights=self.weights)
            is_in_class = self.y == column
            weights, importance = self.weights[is_in_class], self.importance[is_in_class]
            total = weights.sum()
            gain += weights @ difference[is_in_class] / total
            variance += (
                np.average(difference**2, weights=self.weights) * (weights @ importance) / total**2
            )
            max_term = max(max_term, np.abs(difference).max() * importance.max() / total)
        return float(gain**2 / (2 * (variance + max_term * gain / 3))) if gain > 1e-9 else 0.0


def _compute_log_probabilities(x: np.ndarray, scale: Scale) -> np.ndarray:
    """Convert scores to clipped log probabilities of shape (n, k), up to a constant per row."""
    if scale.is_ranking_only:  # such scores have no unit
        x = compute_midranks(x)
    if x.ndim == 1:
        z = scale.to_logits(x, -MAX_FINITE_SCORE, MAX_FINITE_SCORE)
        # Center before clipping, since all logits of a rare event are far below 0.
        z = (z - np.median(z)).clip(-_MAX_ABS_LOG_PROBABILITY, _MAX_ABS_LOG_PROBABILITY)
        return np.column_stack([np.zeros(len(z)), z])
    with np.errstate(under="ignore"):
        return log_softmax(scale.to_finite_logits(x)).clip(-_MAX_ABS_LOG_PROBABILITY)


def compute_midranks(x: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Compute ranks scaled to [0, 2]. Tied values get their mean rank."""
    return 2 * compute_midquantiles(x.ravel(), weights).reshape(x.shape)


def compute_decreasing_evidence(sample: Sample) -> float:
    """Compute the evidence that the outcomes of a binary `sample` decrease with its scores."""
    step = len(sample) // 4096 + 1
    x = to_numpy(sample.scores[::step]).astype(float, copy=False)
    weights = 1.0 if sample.weights.values is None else sample.weights.values[::step]
    if np.abs(x).max() < 1e100:  # fast path: a clearly positive covariance is the usual case
        events = sample.y[::step] * weights
        total_weight = len(x) if sample.weights.values is None else np.sum(weights)
        residuals = events - weights * (events.sum() / total_weight)
        if residuals @ x > (0 if step == 1 else 5 * np.linalg.norm(residuals * (x - x.mean()))):
            return 0.0
    if sample.get_single_class() is not None:
        return 0.0
    return ClassSubsample.from_sample(sample).compute_permutation_evidence([0, 1])


def compute_increasing_evidence(sample: Sample) -> float:
    """Compute the evidence that the outcomes of a binary `sample` increase with its scores."""
    return compute_decreasing_evidence(replace(sample, y=1.0 - sample.y))


def compute_trend_evidence(sample: Sample) -> float:
    """Compute the evidence of a trend in either direction, for the most frequent class if k > 2."""
    if not sample.is_binary:
        column = int(sample.class_totals.argmax())
        scores = sample.scale.to_one_vs_rest(to_numpy(sample.scores))[:, column]
        sample = sample.as_binary(scores, sample.get_class_indicator(column))
    return max(compute_decreasing_evidence(sample), compute_increasing_evidence(sample))


def find_class_permutation(subsample: ClassSubsample) -> list[int] | None:
    """Return each column's class in the optimal assignment, if it significantly beats identity."""
    from scipy.optimize import linear_sum_assignment

    classes = np.unique(subsample.y)
    k = len(classes)
    objective = subsample.compute_mean_log_probabilities()[np.ix_(classes, classes)]
    assignment = linear_sum_assignment(objective + 1e-9 * np.eye(k), maximize=True)[1]
    for cycle in _iter_cycles(
        dict(zip(classes.tolist(), classes[assignment].tolist(), strict=True))
    ):
        # Bonferroni correction for the number of cycles that could have been selected.
        log_cycle_count = (
            math.lgamma(k + 1) - math.lgamma(k - len(cycle) + 1) + math.log((k - 1) / len(cycle))
        )
        if subsample.compute_permutation_evidence(cycle) > EVIDENCE_THRESHOLD + log_cycle_count:
            order = np.arange(subsample.log_probabilities.shape[1])
            order[classes[assignment]] = classes
            return order.tolist()
    return None


def _iter_cycles(permutation: dict[int, int]) -> Iterator[list[int]]:
    """Yield the cycles of `permutation`, except its fixed points."""
    successors = {source: target for source, target in permutation.items() if source != target}
    while successors:
        cycle = [next(iter(successors))]
        while (successor := successors.pop(cycle[-1])) != cycle[0]:
            cycle.append(successor)
        yield cycle


def find_label_permutation(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray | None
) -> list[int] | None:
    """Return each column's label in the optimal multilabel assignment, if it beats identity.

    The objective is the standardized covariance of each label with each score's rank.
    """
    k = x.shape[1]
    rows = slice(None, None, len(x) // max(_MAX_SUBSAMPLE_SCORES // 8 // k, 512) + 1)
    x, y = x[rows], y[rows]
    weights = np.ones(y.shape) if weights is None else weights[rows]
    ranks = np.column_stack([compute_midranks(column) - 1 for column in x.T])
    residuals = weights * (y - (weights * y).sum(axis=0) / weights.sum(axis=0).clip(1e-300))
    trend = ranks.T @ residuals / np.linalg.norm(residuals, axis=0).clip(1e-300)
    # The ranks lie within ±1, so Hoeffding's inequality applies to uninformative scores.
    critical_value = math.sqrt(2 * (EVIDENCE_THRESHOLD + 2 * math.log(k)))
    is_significant = trend - trend.diagonal() > critical_value
    if is_significant.any(axis=0).sum() < 2:
        return None
    from scipy.optimize import linear_sum_assignment

    assignment = linear_sum_assignment(trend + 1e-9 * np.eye(k), maximize=True)[1]
    return assignment.tolist() if is_significant[np.arange(k), assignment].sum() >= 2 else None
