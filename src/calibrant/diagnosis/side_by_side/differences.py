"""Paired differences between the metrics of two models, on the rows that both have."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from calibrant.diagnosis.significance import apply_holm_correction
from calibrant.diagnosis.statistics import compute_placement_values
from calibrant.formatting.result import Serializable, to_jsonable
from calibrant.metrics.scoring_rules import (
    compute_mean_loss,
    compute_row_brier_losses,
    compute_row_log_losses,
)
from calibrant.runtime.document import JsonValue
from calibrant.stats.intervals import Estimate
from calibrant.stats.paired import (
    Conclusion,
    classify_loss_difference,
    compute_difference_p_value,
    estimate_mean_difference,
    estimate_outcome_mean,
    get_outcome_proportions,
)
from calibrant.stats.tolerance import SIGNIFICANCE_LEVEL
from calibrant.validation.censoring import weight_for_models
from calibrant.validation.missing_scores import find_common_rows
from calibrant.validation.sample import Sample

_REVERSED_CONCLUSIONS: dict[Conclusion, Conclusion] = {"better": "worse", "worse": "better"}


@dataclass(frozen=True)
class Difference(Serializable):
    """The metrics of `model` minus those of `against`, with paired 95% confidence intervals.

    Attributes
    ----------
    model, against : str
        The names of the two models.
    log_loss, brier : Estimate or None
        Negative if `model` is better. None if `rows` is 0.
    auc : Estimate or None
        Positive if `model` is better. None for more than two classes, or if only one occurs.
    rows : int
        The number of observations that both models have a forecast for. Only they are compared.
    conclusion : {"better", "worse", "tied", "unclear"}
        How `model` compares by log loss. "better" and "worse" need a `p_value` below 0.05. "tied"
        means that a difference of 1% is ruled out, and "unclear" that the rows can't tell.
    p_value : float
        For the null hypothesis of equal expected log loss, by Holm's method over every pair.

    Examples
    --------
    >>> import calibrant as cb
    >>> result = cb.diagnose([0, 1] * 9, {"flat": [0.5] * 18, "sharp": [0.1, 0.9] * 9})
    >>> round(result.differences[0].brier.value, 2), result.differences[0].conclusion
    (-0.24, 'better')
    """

    model: str
    against: str
    log_loss: Estimate | None
    brier: Estimate | None
    auc: Estimate | None
    rows: int
    conclusion: Conclusion
    p_value: float

    def to_dict(self) -> dict[str, JsonValue]:
        return to_jsonable(
            {
                "model": self.model,
                "against": self.against,
                "rows": self.rows,
                "conclusion": self.conclusion,
                "p_value": self.p_value,
                "log_loss": self.log_loss,
                "brier": self.brier,
                "auc": self.auc,
            }
        )


def reverse_difference(difference: Difference) -> Difference:
    """Swap the two models of `difference`."""
    log_loss, brier, auc = (
        None if estimate is None else Estimate(-estimate.value, -estimate.high, -estimate.low)
        for estimate in (difference.log_loss, difference.brier, difference.auc)
    )
    return replace(
        difference,
        model=difference.against,
        against=difference.model,
        log_loss=log_loss,
        brier=brier,
        auc=auc,
        conclusion=_REVERSED_CONCLUSIONS.get(difference.conclusion, difference.conclusion),
    )


def compute_differences(samples: Mapping[str, Sample]) -> tuple[Difference, ...]:
    """Compare each of `samples` with each earlier one, starting with those against the first."""
    ranks = {
        name: np.unique(sample.scores, return_inverse=True)[1]
        for name, sample in samples.items()
        if sample.is_binary
    }

    def compare_pair(against: str, model: str) -> Difference:
        baseline_rows, model_rows = find_common_rows([samples[against], samples[model]])
        if len(samples[model].y[model_rows]) == 0:
            return Difference(model, against, None, None, None, 0, "unclear", 1.0)
        baseline, sample = samples[against].take(baseline_rows), samples[model].take(model_rows)
        if baseline.groups is None:
            baseline = replace(baseline, groups=sample.groups)
        if baseline.censoring is not None:
            baseline = weight_for_models(baseline, [baseline.scores, sample.scores])
            sample = replace(sample, y=baseline.y)
        log_losses = _subtract_losses(compute_row_log_losses, sample, baseline)
        log_loss = estimate_mean_difference(log_losses, baseline)
        brier_losses = _subtract_losses(compute_row_brier_losses, sample, baseline)
        auc = None
        if baseline.is_binary and baseline.get_single_class() is None:  # DeLong et al. (1988)
            auc = estimate_outcome_mean(
                _compute_auc_pseudo_values(ranks[model][model_rows], baseline)
                - _compute_auc_pseudo_values(ranks[against][baseline_rows], baseline),
                baseline,
            )
        row_count = round(baseline.weights.observation_count)
        lower_loss = compute_mean_loss(compute_row_log_losses, baseline) + min(log_loss.value, 0)
        return Difference(
            model,
            against,
            log_loss,
            estimate_mean_difference(brier_losses, baseline),
            auc,
            row_count,
            classify_loss_difference(log_loss, lower_loss, row_count),
            compute_difference_p_value(log_losses, baseline),
        )

    pairs = [compare_pair(*names) for names in combinations(samples, 2)]
    p_values = apply_holm_correction(np.array([pair.p_value for pair in pairs])).tolist()
    return tuple(
        replace(
            pair,
            p_value=p_value,
            conclusion=pair.conclusion
            if p_value < SIGNIFICANCE_LEVEL or pair.conclusion == "tied"
            else "unclear",
        )
        for pair, p_value in zip(pairs, p_values, strict=True)
    )


def _subtract_losses(
    row_loss: Callable[[np.ndarray, np.ndarray], np.ndarray], sample: Sample, baseline: Sample
) -> np.ndarray:
    """Compute `row_loss` of `sample` minus that of `baseline`, for `estimate_mean_difference`."""
    if baseline.weights.counts is None or baseline.y.dtype.kind != "f":
        return row_loss(sample.scores, sample.y) - row_loss(baseline.scores, baseline.y)
    # Labels with counts are event rates, so the loss also varies within a row. An outcome that did
    # not occur has a difference of 0, so that it is not taken for an outlier.
    outcomes = [np.full(len(baseline), outcome) for outcome in range(len(baseline.classes))]
    differences = [row_loss(sample.scores, y) - row_loss(baseline.scores, y) for y in outcomes]
    return np.where(get_outcome_proportions(baseline) > 0, differences, 0.0)


def _compute_auc_pseudo_values(ranks: np.ndarray, sample: Sample) -> np.ndarray:
    """Compute the AUC of `ranks` plus each row's influence on it, as a non-event and an event."""
    weights = get_outcome_proportions(sample) * sample.weights.to_array()
    outcome_weights = np.array([np.bincount(ranks, row) for row in weights])
    placements = compute_placement_values(outcome_weights)
    totals = outcome_weights.sum(axis=1, keepdims=True)
    auc = placements[1] @ outcome_weights[1] / totals[1]
    return auc + ((placements - auc) * sample.total_weight / totals).take(ranks, axis=1)
