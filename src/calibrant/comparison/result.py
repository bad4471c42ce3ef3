"""The ranking of calibration methods by cross-validated log loss, and its result classes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np

from calibrant.comparison.cross_validation import (
    CrossValidationFolds,
    CrossValidationResult,
    FitFunction,
)
from calibrant.diagnosis.text import CAPPED_LOG_LOSS_NOTE
from calibrant.exceptions import InvalidInputError, NotApplicableError
from calibrant.formatting.docstrings import fill_docstring
from calibrant.formatting.follow_up import summarize_follow_up
from calibrant.formatting.result import (
    Result,
    Serializable,
    TableResult,
    format_duplicate_sentences,
    format_sample_sentences,
    to_jsonable,
)
from calibrant.formatting.tables import ProgressCallback, TextTable
from calibrant.formatting.values import (
    format_estimate,
    format_fixed,
    format_label,
    format_percentage_points,
    format_significant,
)
from calibrant.methods.features.multicalibration import warn_on_excluded_features
from calibrant.methods.registry import METHOD_REGISTRY
from calibrant.metrics.binary_views import to_top_label_sample
from calibrant.metrics.calibration_errors import compute_binary_ece
from calibrant.metrics.scoring_rules import (
    LOG_LOSS_EPSILON,
    compute_mean_loss,
    compute_row_brier_losses,
    compute_row_log_losses,
)
from calibrant.runtime.document import FilePath, JsonValue
from calibrant.stats.intervals import Estimate
from calibrant.stats.paired import (
    MIN_RELATIVE_DIFFERENCE,
    TIE_MARGIN,
    Conclusion,
    classify_loss_difference,
)
from calibrant.validation.sample import Sample

if TYPE_CHECKING:
    from calibrant.estimators.base import Calibrator

BASELINE_TITLE = "none"
ALL_METHOD_NAMES = sorted(METHOD_REGISTRY, key=lambda name: (name != "auto", name))
"""The default method is first, so that it is selected in a tie."""
_ALTERNATIVE_TEMPLATES = {
    "tied": " Tied with it: {}.",
    "unclear": " The rows can't tell it from: {}.",
}
_MULTICLASS_METHODS = ("vector", "matrix", "dirichlet")  # redundant for two classes


@dataclass(frozen=True)
class MethodResult(Serializable):
    """The cross-validated metrics of one calibration method.

    Attributes
    ----------
    method : str
        The method's title, or "none" for the uncalibrated scores.
    log_loss, brier, ece : float
        The out-of-fold log loss, Brier score and expected calibration error.
    change : Estimate or None
        The log loss minus the uncalibrated log loss. None for ranking scores (``scale="score"``).
    behind : Estimate
        The log loss minus that of the top-ranked method.
    conclusion : {"worse", "tied", "unclear"}
        How it compares with that method. "tied" means that a difference of 1% is ruled out, and
        "unclear" that the rows can't tell.

    Examples
    --------
    >>> import calibrant as cb
    >>> cb.compare([0.1, 0.9] * 20, [0, 1, 1, 0] * 10, methods=["platt"]).results[0].method
    'platt'
    """

    method: str
    log_loss: float
    brier: float
    ece: float
    change: Estimate | None
    behind: Estimate
    conclusion: Conclusion

    def to_dict(self) -> dict[str, JsonValue]:
        return to_jsonable(
            {
                "method": self.method,
                "log_loss": self.log_loss,
                "brier": self.brier,
                "ece": self.ece,
                "change": self.change,
                "behind": self.behind,
                "conclusion": self.conclusion,
            }
        )


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """The result of `compare`.

    Attributes
    ----------
    verdict : str
        The conclusion as text.
    results : tuple of MethodResult
        In ascending order of log loss. The uncalibrated scores are included as "none".
    best : Calibrator
        The top-ranked calibrator, fitted to all rows, even if "none" ranks above it.
    winner : MethodResult
        The metrics of `best`.
    helps : bool
        Whether `best` reduces the log loss significantly and by at least 0.1%. Always True for
        ranking scores (``scale="score"``).
    skipped : dict
        The reason for skipping each inapplicable method, by name.
    capped : bool
        Whether any row's log loss was clipped to its maximum of 36.04.
    repeats : bool
        Whether rows with the same score were found to be duplicates, and treated as a group.
    follow_up : FollowUpSummary or None
        The numbers of subjects by status, if `y` is a `TimeToEvent`.
    dropped_rows : mapping
        The number of input rows that were left out, by reason.

    Examples
    --------
    >>> import calibrant as cb
    >>> cb.compare([0.1, 0.9] * 20, [0, 1, 1, 0] * 10, methods=["platt"]).best
    PlattScaling(scale='probability')
    """

    results: tuple[MethodResult, ...]
    held_out: CrossValidationResult
    skipped: dict[str, str]
    capped: bool
    sample: Sample
    best: "Calibrator"  # noqa: UP037 (for inspect.signature)

    @property
    def winner(self) -> MethodResult:
        """The first result other than "none"."""
        return next(result for result in self.results if result.method != BASELINE_TITLE)

    @property
    def helps(self) -> bool:
        """Whether `winner` reduces the log loss significantly and by 0.1%, or has no baseline."""
        change = self.winner.change
        return change is None or (
            change.high < 0 and self.held_out.relative_improvement >= MIN_RELATIVE_DIFFERENCE
        )

    def _format_paragraphs(self) -> list[str]:
        winner = self.winner
        if self.helps:
            advice = f"Use {winner.method}."
            for conclusion, template in _ALTERNATIVE_TEMPLATES.items():
                if methods := [
                    result.method
                    for result in self.results
                    if result.conclusion == conclusion
                    and result.method not in (BASELINE_TITLE, winner.method)
                ]:
                    advice += template.format(", ".join(methods))
        elif winner.change is not None and winner.change.high < 0:
            advice = "Calibration gains next to nothing here."
        else:
            advice = "No method clearly beats leaving the scores alone."
        sentences = [advice, str(self.held_out), *format_sample_sentences(self)]
        sentences += format_duplicate_sentences(self)
        if self.held_out.folds.is_subsampled:
            sentences.append(
                f"The methods were compared on a random {self._get_compared_row_count():,} of the "
                f"{self.sample.weights.observation_count:,.0f} rows."
            )
        return [" ".join(sentences)]

    def _get_compared_row_count(self) -> int:
        return round(self.held_out.folds.sample.weights.observation_count)

    def _format_tables(self) -> list[TextTable]:
        return [build_ranking_table(self)]

    def to_dict(self) -> dict[str, JsonValue]:
        return to_jsonable(
            {
                "verdict": self.verdict,
                "dropped_rows": self.dropped_rows,
                "follow_up": self.follow_up,
                "repeats": self.repeats,
                "best": self.winner.method,
                "scale": self.sample.input_scale.name,
                "folds": len(self.held_out.folds.split_counts),
                "thinned": self.held_out.folds.is_subsampled,
                "rows": round(self.sample.weights.observation_count),
                "compared_rows": self._get_compared_row_count(),
                "results": self.results,
                "skipped": self.skipped,
            }
        )

    @fill_docstring
    def to_html(
        self,
        path: FilePath,
        *,
        title: str | None = None,
        notes: str | None = None,
        include: Iterable[TableResult] = (),
    ) -> None:
        """Write a self-contained HTML report: the ranking, and diagnoses before and after `best`.

        Parameters
        ----------
        path : str or path-like
            The output file.
        {report options}
        """
        from calibrant.report.diagnosis import build_report_content, write_diagnosis_report

        content = build_report_content(title, notes, include)
        write_diagnosis_report(path, None, self, content, (self.held_out, self.best.fitted_))


def rank_methods(
    sample: Sample,
    folds: CrossValidationFolds,
    fit_functions: Mapping[str, FitFunction],
    *,
    skip_inapplicable: bool,
    progress: ProgressCallback = lambda fraction: None,
) -> Comparison:
    """Cross-validate each of `fit_functions` on `folds`, and rank them by log loss.

    With `skip_inapplicable`, a method that raises NotApplicableError or is redundant for two
    classes is recorded in `Comparison.skipped`.
    """
    if sample.features is not None:
        warn_on_excluded_features(sample)
    sample.require_two_classes()
    skip_reasons = {}
    if skip_inapplicable and sample.is_binary:
        skip_reasons = dict.fromkeys(
            _MULTICLASS_METHODS, "of two classes, it repeats Platt's or the beta method"
        )
        fit_functions = {
            name: fit for name, fit in fit_functions.items() if name not in skip_reasons
        }
    row_losses: dict[str, np.ndarray] = {}
    metrics: dict[str, tuple[float, float, float]] = {}  # log loss, Brier score and ECE

    def record_metrics(name: str, predictions: Sample) -> None:
        row_losses[name] = compute_row_log_losses(predictions.scores, predictions.y)
        metrics[name] = (
            compute_mean_loss(compute_row_log_losses, predictions),
            compute_mean_loss(compute_row_brier_losses, predictions),
            compute_binary_ece(to_top_label_sample(predictions)),
        )

    if folds.uncalibrated_sample is not None:
        record_metrics(BASELINE_TITLE, folds.uncalibrated_sample)
    best_result = None
    for completed_count, (name, fit) in enumerate(fit_functions.items(), 1):
        try:
            result = CrossValidationResult.from_folds(name, fit, folds)
        except NotApplicableError as error:
            if not skip_inapplicable:
                raise
            skip_reasons[name] = str(error)
        else:
            record_metrics(name, result.calibrated_sample)
            if best_result is None or metrics[name][0] < metrics[best_result.title][0]:
                best_result = result
        progress(completed_count / len(fit_functions))
    if best_result is None:
        raise InvalidInputError(f"no method applies: {list(skip_reasons.values())[-1]}")

    ranking = sorted(metrics, key=lambda name: metrics[name][0])
    row_count = folds.test_sample.weights.observation_count

    def build_result(name: str) -> MethodResult:
        change = None
        if BASELINE_TITLE in row_losses:
            change = folds.estimate_loss_difference(row_losses[name] - row_losses[BASELINE_TITLE])
        behind = folds.estimate_loss_difference(row_losses[name] - row_losses[ranking[0]])
        conclusion = classify_loss_difference(behind, metrics[ranking[0]][0], row_count)
        return MethodResult(name, *metrics[name], change, behind, conclusion)

    return Comparison(
        results=tuple(map(build_result, ranking)),
        held_out=best_result,
        skipped=skip_reasons,
        capped=any(losses.max() >= -np.log(LOG_LOSS_EPSILON) for losses in row_losses.values()),
        sample=sample,
        dropped_rows=sample.metadata.dropped_rows,
        follow_up=summarize_follow_up(sample),
        repeats=folds.has_inferred_groups,
        # `compare` sets `best`. The CLI never reads it, and so does not import scikit-learn.
        best=cast("Calibrator", None),
    )


def build_ranking_table(comparison: Comparison) -> TextTable:
    """Build the table of methods, in ascending order of log loss."""
    top_result = comparison.results[0]
    decimals = len(format_significant(max(top_result.log_loss, 1e-4), 4).partition(".")[2])
    format_loss = partial(format_fixed, decimals=decimals)
    # Ranking scores have no uncalibrated log loss, so the reference is then the best method.
    has_baseline = top_result.change is not None
    rows = [
        [
            format_label(result.method),
            format_loss(result.log_loss),
            ""
            if result.method == BASELINE_TITLE or (result is top_result and not has_baseline)
            else format_estimate(result.change if has_baseline else result.behind, format_loss),
            format_significant(result.brier, 4),
            format_percentage_points(result.ece),
            "best" if result is top_result else result.conclusion,
        ]
        for result in comparison.results
    ]
    reference = "none" if has_baseline else "the best"
    header = ["Method", "Log loss", f"Against {reference} (95% interval)", "Brier", "ECE", "Rank"]
    note = (
        f'{comparison.held_out.folds} Lower is better. "tied" is within {TIE_MARGIN:.0%} of the '
        'best, and "unclear" means that the rows can\'t tell. The ECE is in percentage points.'
    )
    if comparison.capped:
        note += f" {CAPPED_LOG_LOSS_NOTE}"
    redundant_methods = _MULTICLASS_METHODS if comparison.sample.is_binary else ()
    if skipped_methods := [name for name in comparison.skipped if name not in redundant_methods]:
        note += f" Not applicable here: {', '.join(skipped_methods)}."
    return TextTable(header, rows, note)
