"""The result classes of `audit`."""

from dataclasses import dataclass

from calibrant.formatting.follow_up import FollowUpSummary, format_borrowed_timing_sentences
from calibrant.formatting.result import Serializable, TableResult, to_jsonable
from calibrant.formatting.tables import TextTable
from calibrant.formatting.values import (
    format_count,
    format_estimate,
    format_label,
    format_p_value_statement,
    format_percent,
    format_significant,
)
from calibrant.runtime.document import JsonValue
from calibrant.stats.intervals import Estimate
from calibrant.validation.errors import format_list


@dataclass(frozen=True, eq=False, repr=False)
class AuditSegment(Serializable):
    """A miscalibrated segment. Its intervals and p-value are adjusted for multiple testing.

    Attributes
    ----------
    rule : str
        The conditions that define the segment, such as "age < 25 and country is FR".
    features : tuple of str
        The feature columns in `rule`, excluding the probability itself ("predicted").
    rows : int
        The number of observations that satisfy `rule`.
    predicted, observed : float
        The mean probability and the event rate of those observations.
    interval : tuple of two floats
        The simultaneous 95% confidence interval of `observed`.
    odds_ratio : Estimate
        The factor on the predicted odds that makes `predicted` equal `observed`.
    p_value : float
        For the null hypothesis that `odds_ratio` is within the tolerance.
    observed_expected : Estimate or None
        `observed` / `predicted`, as `diagnose` gives it for these rows, ignoring the search.
    follow_up : FollowUpSummary or None
        The numbers of subjects by status, if `y` is a `TimeToEvent`.

    Examples
    --------
    >>> import calibrant as cb
    >>> shop = ["web"] * 400 + ["store"] * 400
    >>> y = [1, 1, 1, 0] * 100 + [1, 0, 0, 0] * 100
    >>> cb.audit(y, [0.25] * 800, {"shop": shop}).segments[0]
    shop is web: 400 rows, predicted 25.0%, observed 75.0%
    """

    rule: str
    features: tuple[str, ...]
    rows: int
    predicted: float
    observed: float
    interval: tuple[float, float]
    odds_ratio: Estimate
    p_value: float
    observed_expected: Estimate | None
    follow_up: FollowUpSummary | None

    def __repr__(self) -> str:
        return (
            f"{self.rule}: {format_count(self.rows, 'row')}, "
            f"predicted {format_percent(self.predicted)}, observed {format_percent(self.observed)}"
        )

    def to_dict(self) -> dict[str, JsonValue]:
        return to_jsonable(
            {
                "rule": self.rule,
                "features": self.features,
                "rows": self.rows,
                "predicted": self.predicted,
                "observed": self.observed,
                "interval": self.interval,
                "odds_ratio": self.odds_ratio,
                "observed_expected": self.observed_expected,
                "p_value": self.p_value,
                "follow_up": self.follow_up,
            }
        )


@dataclass(frozen=True, eq=False, repr=False)
class Audit(TableResult):
    """The result of `audit`.

    Attributes
    ----------
    verdict : str
        The conclusion as text.
    p_value : float
        For the null hypothesis that no segment's relative error in the odds exceeds `tolerance`.
        It is adjusted for all possible rules.
    segments : tuple of AuditSegment
        Up to five, in ascending order of p-value; empty unless `p_value` is below 0.05. They may
        overlap.
    rows : int
        The number of observations.
    search_rows : int
        The number of observations from which rules were proposed. Every rule is tested on all.
    tolerance : float
        The largest acceptable relative error in the odds.
    detectable : float
        The approximate minimum detectable odds ratio, in a typical segment with 10% of the rows.
    features : tuple of str
        The columns that were searched.
    left_out : dict
        The reason for excluding each other column: "an id" or "one value".
    repeats : bool
        Whether rows with the same probability were found to be duplicates, and treated as a group.
    follow_up : FollowUpSummary or None
        The numbers of subjects by status, if `y` is a `TimeToEvent`.
    dropped_rows : mapping
        The number of input rows that were left out, by reason.

    Examples
    --------
    >>> import calibrant as cb
    >>> result = cb.audit([1, 0] * 500, [0.5] * 1000, {"shop": ["web"] * 500 + ["store"] * 500})
    >>> result.p_value, result.segments
    (1.0, ())
    """

    p_value: float
    segments: tuple[AuditSegment, ...]
    rows: int
    tolerance: float
    detectable: float
    features: tuple[str, ...]
    left_out: dict[str, str]
    search_rows: int

    def _format_conclusion(self) -> str:
        rules = [x.rule for x in self.segments if x.follow_up and x.follow_up.borrowed_timing]
        conclusion = " ".join(
            [self._format_finding(), *format_borrowed_timing_sentences("segment", rules)]
        )
        if not self.left_out:
            return conclusion
        columns = [f"{format_label(name)} ({reason})" for name, reason in self.left_out.items()]
        return f"{conclusion} Not searched: {format_list(columns, str, style='count')}."

    def _format_finding(self) -> str:
        test_text = (
            f"{format_p_value_statement(self.p_value)}, after a search of "
            f"{format_count(len(self.features), 'feature')}"
        )
        if self.search_rows < self.rows:
            test_text += f" in a random {self.search_rows:,} rows, with tests on all {self.rows:,}"
        if self.segments:
            return (
                f"Off in {format_count(len(self.segments), 'segment')} ({test_text}). "
                f"The clearest is {self.segments[0]!r}."
            )
        conclusion = f"No segment was found to be off by over {100 * self.tolerance:g}% in the odds"
        if self.detectable > 100:
            return f"{conclusion} ({test_text}), but there is too little data to find one."
        return (
            f"{conclusion} ({test_text}). In a tenth of the rows, it would take a factor of about "
            f"{format_significant(self.detectable, 2)} to show."
        )

    @property
    def table(self) -> TextTable:
        """A text table with one row for each of `segments`."""
        rows = [
            [
                segment.rule,
                format_count(segment.rows),
                format_percent(segment.predicted),
                format_estimate(Estimate(segment.observed, *segment.interval), format_percent),
            ]
            for segment in self.segments
        ]
        note = "Segments may overlap. The 95% intervals hold all at once, and allow for the search."
        return TextTable(["Segment", "Rows", "Predicted", "Observed"], rows, note)

    def _format_paragraphs(self) -> list[str]:
        return [self.verdict]

    def _format_tables(self) -> list[TextTable]:
        return [self.table] if self.segments else []

    def to_dict(self) -> dict[str, JsonValue]:
        return to_jsonable(
            {
                "verdict": self.verdict,
                "dropped_rows": self.dropped_rows,
                "follow_up": self.follow_up,
                "p_value": self.p_value,
                "segments": self.segments,
                "rows": self.rows,
                "search_rows": self.search_rows,
                "tolerance": self.tolerance,
                "detectable": self.detectable,
                "features": self.features,
                "left_out": self.left_out,
                "repeats": self.repeats,
            }
        )
