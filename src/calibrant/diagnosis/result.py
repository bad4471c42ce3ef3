"""`Diagnosis`, the result of `diagnose` for one model."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Self

from calibrant.diagnosis import text
from calibrant.diagnosis.classical_tests import HypothesisTest
from calibrant.diagnosis.curve import CalibrationCurve
from calibrant.diagnosis.significance import Stretch
from calibrant.diagnosis.statistics import Pooled
from calibrant.diagnosis.thresholds import (
    LARGE_ERROR_FACTOR,
    RMS_ERROR_FACTOR,
    compute_negligible_error,
)
from calibrant.formatting.docstrings import fill_docstring
from calibrant.formatting.result import Result, TableResult, to_jsonable
from calibrant.formatting.tables import TextTable
from calibrant.metrics.decomposition import Decomposition
from calibrant.runtime.document import FilePath, JsonValue
from calibrant.stats.intervals import Estimate
from calibrant.stats.tolerance import SIGNIFICANCE_LEVEL, compute_max_logit_error
from calibrant.validation.options import Label

if TYPE_CHECKING:
    from calibrant.comparison.result import Comparison

type Status = Literal["fine", "off", "partly off", "too little data"]


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(Result):
    """The result of `diagnose` for one model. A statistic that cannot be estimated is None.

    With more than two classes, `log_loss` and `brier` cover all classes. The other statistics and
    the segments refer to the top label, for which an event is a correct prediction.

    Attributes
    ----------
    status : {"fine", "off", "partly off", "too little data"}
        The conclusion, based on the test of calibration and the tolerance.
    verdict, headline : str
        The conclusion as text, and its first sentence.
    rows, events, n_classes : number
        The numbers of observations, events and classes.
    n_groups : int or None
        The number of groups, if `groups` was passed or `repeats` is True.
    n_times : int or None
        The number of distinct times, merged to at most 1,000, if `time` was passed.
    effective_rows : float
        The effective sample size of `observed_expected`, given the weights, groups and times.
    predicted, observed : float
        The mean probability and the event rate.
    log_loss, brier : Decomposition
        The log loss and the Brier score, with their CORP decompositions.
    scaled_brier : float or None
        The Brier skill score: 1 − Brier score / Brier score of the base rate.
    auc, observed_expected : Estimate or None
        The area under the ROC curve with DeLong's interval, and `observed` / `predicted` with
        Wilson's interval.
    concordance : Estimate or None
        Uno's C up to the horizon, if `y` is a `TimeToEvent`. `auc` is then the time-dependent AUC,
        and `observed` is the risk by the horizon.
    intercept : Estimate or None
        Calibration-in-the-large: the shift in log odds, with the slope fixed at 1.
    slope, joint_intercept : Estimate or None
        The coefficients of a logistic regression of the outcomes on the log odds.
    ici : Estimate
        The integrated calibration index: the mean absolute difference between the calibration
        curve and the probabilities.
    smooth_ici : float
        The ICI of the smooth curve, without the correction for significant lack of fit.
    e50, e90, emax : float
        The median, 90th percentile and maximum of those absolute differences.
    ece, ece_by_chance : float
        The expected calibration error in 10 bins, and its expectation under perfect calibration.
    p_value : float
        For the null hypothesis that the probabilities are calibrated.
    spiegelhalter, hosmer_lemeshow : HypothesisTest or None
        The customary tests of that hypothesis. They do not affect `status`.
    log_odds_error : float
        The root mean square error of the log odds, corrected for sampling noise.
    stretch : Stretch or None
        The range of probabilities whose error most significantly exceeds three tolerances. If there
        is none and the ICI is within `tolerance`, the one that so exceeds one tolerance, if any.
    odds_tolerance, tolerance : float
        The tolerated relative error in the odds, and the ICI that such an error would cause.
    weighted, impossible : bool
        Whether the rows had importance weights, and whether an outcome with a probability of
        exactly 0 occurred.
    repeats : bool
        Whether the rows appear to be duplicates of fewer cases, although `groups` was not passed.
        Rows with the same probability are then treated as one group.
    segments, classes : tuple of Diagnosis
        Each has a ``name`` and an ``adjusted_p_value``, by Holm's method over the tuple.
    ordered, banded : bool
        Whether `segments` are in natural order, such as by month, rather than by severity; and
        whether they are bands of a numeric column.
    overlapping : bool
        Whether this segment shares rows with the others: a single value among bands, or a band
        among single values. It is listed only because it is off, and `pooled` omits it.
    pooled : Pooled or None
        The random-effects meta-analysis of the segments' observed/expected ratios.
    follow_up : FollowUpSummary or None
        The numbers of subjects by status, if `y` is a `TimeToEvent`.
    dropped_rows : mapping
        The number of input rows that were left out, by reason.
    left_out : float
        The fraction of the input rows that were left out, other than by subsampling.
    off_where : str or None
        The rule of the most significant segment, if a CLI command also audited features.
    sha256 : str
        A hash of the input rows, which depends on their order.

    Examples
    --------
    >>> import calibrant as cb
    >>> diagnosis = cb.diagnose([0, 1] * 50, [0.5] * 50 + [0.9] * 50, by=["a"] * 50 + ["b"] * 50)
    >>> [(segment.name, segment.status) for segment in diagnosis.segments]
    [('b', 'off'), ('a', 'too little data')]
    """

    rows: int
    events: float
    n_classes: int
    n_groups: int | None
    n_times: int | None
    effective_rows: float
    weighted: bool
    predicted: float
    observed: float
    log_loss: Decomposition
    brier: Decomposition
    auc: Estimate | None
    concordance: Estimate | None
    observed_expected: Estimate | None
    intercept: Estimate | None
    slope: Estimate | None
    joint_intercept: Estimate | None
    ici: Estimate
    smooth_ici: float
    e50: float
    e90: float
    emax: float
    ece: float
    ece_by_chance: float
    p_value: float
    spiegelhalter: HypothesisTest | None
    hosmer_lemeshow: HypothesisTest | None
    log_odds_error: float
    stretch: Stretch | None
    tolerance: float
    odds_tolerance: float
    impossible: bool
    curve: CalibrationCurve
    name: Label = None
    adjusted_p_value: float | None = None
    segments: tuple[Self, ...] = ()
    ordered: bool = False
    banded: bool = False
    overlapping: bool = False
    pooled: Pooled | None = None
    classes: tuple[Self, ...] = ()
    off_where: str | None = None
    sha256: str | None = None

    @property
    def left_out(self) -> float:
        """The fraction of the input rows that were left out, other than by subsampling."""
        return self.dropped_rows.excluded_proportion

    @property
    def scaled_brier(self) -> float | None:
        """The Brier skill score: 1 − Brier score / Brier score of the base rate."""
        uncertainty = self.brier.uncertainty
        return 1 - self.brier.score / uncertainty if uncertainty > 1e-12 else None

    @property
    def detected(self) -> bool:
        """Whether the p-value is below 0.05. A segment or class uses its `adjusted_p_value`."""
        return (
            self.p_value if self.adjusted_p_value is None else self.adjusted_p_value
        ) < SIGNIFICANCE_LEVEL

    @property
    def overall_status(self) -> Status:
        """The status of all rows together, ignoring the statuses of segments and classes."""
        max_rms_error = RMS_ERROR_FACTOR * compute_max_logit_error(self.odds_tolerance)
        has_local_error = self.stretch is not None or self.log_odds_error > max_rms_error
        if self.detected and (self.ici.value > self.tolerance or has_local_error):
            return "off"
        # For a nearly perfect classifier, `tolerance` is close to 0 and needs a lower bound.
        max_ici = max(
            LARGE_ERROR_FACTOR * self.tolerance,
            compute_negligible_error(self.observed, self.odds_tolerance),
        )
        return "fine" if self.ici.high <= max_ici and self.stretch is None else "too little data"

    @property
    def status(self) -> Status:
        """One of "fine", "off", "partly off" (in a segment or class) and "too little data"."""
        has_off_subset = self.off_where is not None or any(
            subset.status == "off" for subset in (*self.segments, *self.classes)
        )
        return (
            "partly off" if has_off_subset and self.overall_status != "off" else self.overall_status
        )

    @property
    def headline(self) -> str:
        """The first sentence of `verdict`."""
        return text.format_headline(self)

    def _format_paragraphs(self) -> list[str]:
        return [self.headline, " ".join(text.format_details(self) + text.format_advice(self))]

    def _format_tables(self) -> list[TextTable]:
        return text.build_diagnosis_tables(self)

    def to_dict(self) -> dict[str, JsonValue]:
        """Convert every attribute except `curve` to a JSON-serializable dict.

        Returns
        -------
        dict
        """
        entries = {
            "status": self.status,
            "verdict": self.verdict,
            "rows": self.rows,
            "events": self.events,
            "n_classes": self.n_classes,
            "n_groups": self.n_groups,
            "n_times": self.n_times,
            "effective_rows": self.effective_rows,
            "weighted": self.weighted,
            "predicted": self.predicted,
            "observed": self.observed,
            "log_loss": self.log_loss,
            "brier": self.brier,
            "auc": self.auc,
            "concordance": self.concordance,
            "observed_expected": self.observed_expected,
            "intercept": self.intercept,
            "slope": self.slope,
            "joint_intercept": self.joint_intercept,
            "ici": self.ici,
            "smooth_ici": self.smooth_ici,
            "e50": self.e50,
            "e90": self.e90,
            "emax": self.emax,
            "ece": self.ece,
            "ece_by_chance": self.ece_by_chance,
            "p_value": self.p_value,
            "spiegelhalter": self.spiegelhalter,
            "hosmer_lemeshow": self.hosmer_lemeshow,
            "log_odds_error": self.log_odds_error,
            "stretch": self.stretch,
            "tolerance": self.tolerance,
            "odds_tolerance": self.odds_tolerance,
            "impossible": self.impossible,
            "repeats": self.repeats,
            "name": self.name,
            "adjusted_p_value": self.adjusted_p_value,
            "overlapping": self.overlapping,
            "segments": self.segments,
            "ordered": self.ordered,
            "banded": self.banded,
            "pooled": self.pooled,
            "classes": self.classes,
            "left_out": self.left_out,
            "dropped_rows": self.dropped_rows,
            "follow_up": self.follow_up,
            "off_where": self.off_where,
            "sha256": self.sha256,
            "scaled_brier": self.scaled_brier,
        }
        if self.adjusted_p_value is None:  # only segments, classes and labels have these
            del entries["name"], entries["adjusted_p_value"], entries["overlapping"]
        return to_jsonable(entries)

    @fill_docstring
    def to_html(
        self,
        path: FilePath,
        comparison: "Comparison | None" = None,  # noqa: UP037 (for inspect.signature)
        *,
        title: str | None = None,
        notes: str | None = None,
        include: Iterable[TableResult] = (),
    ) -> None:
        """Write a self-contained HTML report.

        Parameters
        ----------
        path : str or path-like
            The output file.
        comparison : Comparison, optional
            The result of `compare` on the same rows. It adds statistics after calibration.
        {report options}
        """
        from calibrant.report.diagnosis import build_report_content, write_diagnosis_report

        write_diagnosis_report(path, self, comparison, build_report_content(title, notes, include))
