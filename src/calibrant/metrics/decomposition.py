"""The CORP decomposition of a proper scoring rule, by isotonic regression."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
from scipy.special import entr

from calibrant.formatting.docstrings import fill_docstring
from calibrant.formatting.result import Serializable, to_jsonable
from calibrant.formatting.tables import TextTable, render_html
from calibrant.metrics.binary_views import map_one_vs_rest
from calibrant.metrics.scoring_rules import (
    compute_brier_score,
    compute_counted_label_variance,
    compute_label_variance,
    compute_mean_loss,
    compute_row_log_losses,
)
from calibrant.numerics.isotonic import ScoreBlocks, fit_isotonic_blocks
from calibrant.validation.containers import ArrayLike
from calibrant.validation.errors import check_choice
from calibrant.validation.options import Label, ScaleOption
from calibrant.validation.sample import Sample
from calibrant.validation.validators import AggregatedInput, validate_evaluation_input

if TYPE_CHECKING:
    from calibrant.runtime.document import JsonValue


@dataclass(frozen=True)
class Decomposition(Serializable):
    """The result of `decompose`: ``score = miscalibration − discrimination + uncertainty``.

    Attributes
    ----------
    score : float
        The mean Brier score or log loss of the probabilities.
    miscalibration : float
        `score` minus the in-sample score of an isotonic regression.
    discrimination : float
        `uncertainty` minus the score of that isotonic regression.
    uncertainty : float
        The score of always predicting the base rate.

    Examples
    --------
    >>> decompose([0, 1], [0.5, 0.5]).uncertainty
    0.25
    """

    score: float
    miscalibration: float
    discrimination: float
    uncertainty: float

    def _repr_html_(self) -> str:
        header = ["Score", "Miscalibration", "Discrimination", "Uncertainty"]
        values = self.score, self.miscalibration, self.discrimination, self.uncertainty
        return render_html([], [TextTable(header, [[f"{value:.4g}" for value in values]])])

    def __str__(self) -> str:
        return (
            f"{self.score:.4g} = miscalibration {self.miscalibration:.3g} - discrimination "
            f"{self.discrimination:.3g} + uncertainty {self.uncertainty:.4g}"
        )

    def to_dict(self) -> "dict[str, JsonValue]":  # noqa: UP037 (for inspect.signature)
        return to_jsonable(
            {
                "score": self.score,
                "miscalibration": self.miscalibration,
                "discrimination": self.discrimination,
                "uncertainty": self.uncertainty,
            }
        )


@fill_docstring
def decompose(
    y: ArrayLike | AggregatedInput,
    p: ArrayLike | None = None,
    score: Literal["brier", "log"] = "brier",
    *,
    sample_weight: ArrayLike | None = None,
    counts: ArrayLike | None = None,
    scale: ScaleOption = "probability",
    pos_label: Label = None,
    classes: ArrayLike | None = None,
) -> Decomposition:
    """Compute the CORP decomposition of the Brier score or the log loss.

    Dimitriadis, Gneiting and Jordan (2021), doi:10.1073/pnas.2016191118. With more than two
    classes both scores are sums over the classes, and each class has its own isotonic regression.

    The miscalibration is an in-sample estimate, so it overstates what a calibrator would gain on
    new data. `calibrant.compare` estimates that gain by cross-validation.

    Parameters
    ----------
    {y, p}
    score : {"brier", "log"}, default "brier"
        The scoring rule to decompose.
    {sample_weight}
    {counts}
    {scale of p}
    {pos_label, classes}

    Returns
    -------
    Decomposition

    Examples
    --------
    >>> print(decompose([0, 0, 0, 1, 0, 1, 1, 1], [0.1] * 4 + [0.9] * 4))
    0.21 = miscalibration 0.0225 - discrimination 0.0625 + uncertainty 0.25
    """
    check_choice("score", score, ("brier", "log"))
    sample = validate_evaluation_input(y, p, sample_weight, counts, pos_label, classes, scale)
    return compute_score_decomposition(sample, fit_isotonic_per_class(sample), score)


def fit_isotonic_per_class(sample: Sample) -> list[ScoreBlocks]:
    """Fit a one-vs-rest isotonic regression for each class, or one for a binary `sample`."""
    return map_one_vs_rest(
        lambda view: fit_isotonic_blocks(view.scores, view.y, view.weights.values), sample
    )


def compute_score_decomposition(
    sample: Sample, isotonic_fits: list[ScoreBlocks], score: str
) -> Decomposition:
    """Decompose the "brier" or "log" `score`, given the result of `fit_isotonic_per_class`."""

    def compute_entropy(rate: np.ndarray) -> np.ndarray:
        """Compute the expected loss of predicting `rate` when it is the true event rate."""
        if score == "brier":
            return rate * (1 - rate)
        return entr(rate) + entr(1 - rate) if sample.is_binary else entr(rate)

    isotonic_loss = (
        sum(float((fit.weight * compute_entropy(fit.event_rate)).sum()) for fit in isotonic_fits)
        / sample.total_weight
    )
    base_rates = np.array(
        [(fit.weight * fit.event_rate).sum() / fit.weight.sum() for fit in isotonic_fits]
    )
    uncertainty = float(compute_entropy(base_rates.clip(0, 1)).sum())
    if score == "brier":
        # The entropy assumes 0/1 outcomes, so it overstates the squared error of soft labels.
        soft_label_variance = compute_label_variance(sample) - compute_counted_label_variance(
            sample
        )
        isotonic_loss -= soft_label_variance
        uncertainty -= soft_label_variance
        loss = compute_brier_score(sample)
    else:
        loss = compute_mean_loss(compute_row_log_losses, sample)
    return Decomposition(
        loss, max(loss - isotonic_loss, 0.0), max(uncertainty - isotonic_loss, 0.0), uncertainty
    )
