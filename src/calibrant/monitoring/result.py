"""The result classes of `monitor`."""

from dataclasses import dataclass
from typing import Literal, Self

from calibrant.formatting.result import Result, Serializable, to_jsonable
from calibrant.formatting.tables import TextTable
from calibrant.monitoring import text
from calibrant.monitoring.alarm import Alarm
from calibrant.monitoring.cohorts import Cohort, VintageCurves
from calibrant.runtime.document import FilePath, JsonValue
from calibrant.stats.intervals import Estimate
from calibrant.timeseries.periods import PeriodEncoding, TimeValue
from calibrant.validation.options import Label

_MAX_TABLE_ROWS = 24


@dataclass(frozen=True, slots=True)
class Period(Serializable):
    """The statistics of one period of a `Monitor`.

    Statistics that need labels describe the labeled rows, and are None if the period is set aside.

    Attributes
    ----------
    start : numpy.datetime64 or number
        The start time of the period.
    name : str
        The formatted start time, such as "2024-03" or "2024-Q1".
    rows, waiting : int
        The number of observations, and the number of them that are unlabeled.
    complete : bool
        Whether every row of the period is labeled, in all segments.
    predicted : float
        The mean predicted probability.
    events, observed : float or None
        The number of events, and the weighted event rate.
    observed_expected, slope : Estimate or None
        The O/E ratio and the calibration slope, as in `Diagnosis`. The 95% intervals are pointwise.
        That of the O/E ratio covers any values of the missing labels.
    evidence : float or None
        The e-value after this period, capped at 1e300. The alarm is raised when it reaches 20.
        A period that is set aside has it only if it is at least 20.
    score_shift : float or None
        For an incomplete period, the population stability index of its scores relative to the
        periods that are not set aside. It measures drift of the scores, not calibration.
    cohort : Cohort or None
        For a `TimeToEvent`, the follow-up of the subjects that started in this period. `events` and
        `observed_expected` then count events so far, `observed` is projected to the horizon, and
        `waiting` is the number of subjects whose outcome at the horizon is unknown.

    Examples
    --------
    >>> import calibrant as cb
    >>> first, second = cb.monitor([0, 1, 1, None], [0.5] * 4, [1, 1, 2, 2]).periods
    >>> first.observed_expected.value, second.waiting, second.observed_expected
    (1.0, 1, None)
    """

    start: TimeValue
    name: str
    rows: int
    waiting: int
    complete: bool
    predicted: float
    events: float | None = None
    observed: float | None = None
    observed_expected: Estimate | None = None
    slope: Estimate | None = None
    evidence: float | None = None
    score_shift: float | None = None
    cohort: Cohort | None = None

    def to_dict(self) -> dict[str, JsonValue]:
        return to_jsonable(
            {
                "start": self.start,
                "name": self.name,
                "rows": self.rows,
                "waiting": self.waiting,
                "complete": self.complete,
                "predicted": self.predicted,
                "events": self.events,
                "observed": self.observed,
                "observed_expected": self.observed_expected,
                "slope": self.slope,
                "evidence": self.evidence,
                "score_shift": self.score_shift,
                "cohort": self.cohort,
            }
        )


@dataclass(frozen=True, eq=False, repr=False)
class Monitor(Result):
    """The result of `monitor`. Plot it with `calibrant.plot.timeline`.

    Attributes
    ----------
    status : {"no alarm", "alarm", "waiting"}
    verdict : str
        The conclusion, as text.
    alarm : Alarm or None
    periods : tuple of Period
        All periods, in chronological order.
    set_aside : tuple of Period
        The periods that lack over 5% of their labels, and so have no statistics. For a
        `TimeToEvent`, the immature cohorts whose number of events expected so far is 0 or unknown.
    missing_labels : int
        The number of missing labels. An alarm holds for every value of them, unless they
        are those of a `TimeToEvent`.
    vintages : VintageCurves or None
        For a `TimeToEvent`, each cohort's cumulative events. Plot them with
        `calibrant.plot.vintage_curves`.
    tolerance : float
    n_classes : int
        With more than two classes, an event is a correct top-label prediction.
    segments : tuple of Monitor
        The result for each segment, identified by its ``name``. Segments with an alarm come first.
    repeats : bool
        Whether rows with the same score were found to be duplicates, and treated as a group.
    dropped_rows : mapping
        The number of input rows that were left out, by reason.

    Examples
    --------
    >>> import calibrant as cb
    >>> days = ["2024-01-30", "2024-01-31", "2024-02-01", "2024-02-02"]
    >>> result = cb.monitor([0, 1, 0, None], [0.5] * 4, days, "month")
    >>> result.status, [period.name for period in result.set_aside]
    ('no alarm', ['2024-02'])
    """

    periods: tuple[Period, ...]
    alarm: Alarm | None
    tolerance: float
    n_classes: int
    period_encoding: PeriodEncoding
    name: Label = None
    segments: tuple[Self, ...] = ()
    vintages: VintageCurves | None = None

    @property
    def set_aside(self) -> tuple[Period, ...]:
        """The periods that lack too many labels for statistics."""
        return tuple(period for period in self.periods if period.observed is None)

    @property
    def missing_labels(self) -> int:
        """The number of missing labels."""
        return sum(period.waiting for period in self.periods)

    @property
    def status(self) -> Literal["alarm", "no alarm", "waiting"]:
        """One of "alarm", "no alarm" and, if every period is set aside, "waiting"."""
        if self.alarm is not None:
            return "alarm"
        return "no alarm" if len(self.set_aside) < len(self.periods) else "waiting"

    def _format_paragraphs(self) -> list[str]:
        return [text.format_headline(self), " ".join(text.format_details(self))]

    def _format_tables(self) -> list[TextTable]:
        return text.build_monitor_tables(self, _MAX_TABLE_ROWS)

    def to_dict(self) -> dict[str, JsonValue]:
        return to_jsonable(
            {
                "status": self.status,
                "verdict": self.verdict,
                "dropped_rows": self.dropped_rows,
                "repeats": self.repeats,
                "alarm": self.alarm,
                "tolerance": self.tolerance,
                "n_classes": self.n_classes,
                "missing_labels": self.missing_labels,
                "set_aside": [period.name for period in self.set_aside],
                "periods": self.periods,
                "vintages": self.vintages,
                "segments": [
                    {"name": to_jsonable(segment.name)} | segment.to_dict()
                    for segment in self.segments
                ],
            }
        )

    def to_html(
        self, path: FilePath, *, title: str | None = None, notes: str | None = None
    ) -> None:
        """Write a self-contained HTML report.

        Parameters
        ----------
        path : str or path
            The output file.
        title, notes : str, optional
            The page heading, and additional text to display below it.
        """
        from calibrant.report.monitoring import write_monitor_report

        write_monitor_report(path, self, (), title, notes)
