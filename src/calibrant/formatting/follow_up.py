"""`FollowUpSummary`, the counts of a time-to-event sample that its results report."""

from dataclasses import dataclass

from calibrant.formatting.result import Serializable, to_jsonable
from calibrant.formatting.values import format_count
from calibrant.runtime.document import JsonValue
from calibrant.validation.errors import format_list
from calibrant.validation.follow_up import (
    CENSORED,
    COMPETING_EVENT,
    EVENT,
    EVENT_FREE,
    format_duration,
)
from calibrant.validation.options import PeriodName
from calibrant.validation.sample import Sample


@dataclass(frozen=True)
class FollowUpSummary(Serializable):
    """The numbers of subjects by their status at the horizon of a `TimeToEvent`.

    Attributes
    ----------
    horizon : float
    unit : str or None
        The unit of `horizon`, if it is known.
    events, competing : int
        The subjects with the event, and with a competing event, by the horizon.
    censored : int
        The subjects whose follow-up ended before the horizon without any event.
    at_risk : int
        The subjects who were followed to the horizon without any event.
    borrowed_timing : bool
        Whether these subjects are a subset with too little follow-up of its own. Its estimates then
        assume that its events are timed like those of other subjects with similar risks.

    Examples
    --------
    >>> import calibrant as cb
    >>> outcome = cb.TimeToEvent([2, 3, 6, 8], [1, 0, 1, 0], horizon=5)
    >>> follow_up = cb.diagnose(outcome, [0.5, 0.4, 0.3, 0.2]).follow_up
    >>> follow_up.events, follow_up.censored, follow_up.at_risk
    (1, 1, 2)
    """

    horizon: float
    unit: PeriodName | None
    events: int
    competing: int
    censored: int
    at_risk: int
    borrowed_timing: bool

    def __str__(self) -> str:
        subject_count = self.events + self.competing + self.censored + self.at_risk
        competing = f", {self.competing:,} a competing event" if self.competing else ""
        return (
            f"Of {format_count(subject_count, 'subject')}, {self.events:,} had the event by the "
            f"horizon of {format_duration(self.horizon, self.unit)}{competing}, "
            f"{self.censored:,} {'was' if self.censored == 1 else 'were'} censored before it, and "
            f"{self.at_risk:,} {'was' if self.at_risk == 1 else 'were'} still at risk."
        )

    def to_dict(self) -> dict[str, JsonValue]:
        return to_jsonable(
            {
                "horizon": self.horizon,
                "unit": self.unit,
                "events": self.events,
                "competing": self.competing,
                "censored": self.censored,
                "at_risk": self.at_risk,
                "borrowed_timing": self.borrowed_timing,
            }
        )


def summarize_follow_up(sample: Sample) -> FollowUpSummary | None:
    """Count the subjects of `sample` by status. Return None if its outcomes are plain labels."""
    if (follow_up := sample.follow_up) is None:
        return None
    counts = follow_up.sum_by_status(sample.weights.counts).astype(int).tolist()
    return FollowUpSummary(
        follow_up.horizon,
        follow_up.unit,
        events=counts[EVENT],
        competing=counts[COMPETING_EVENT],
        censored=counts[CENSORED],
        at_risk=counts[EVENT_FREE],
        borrowed_timing=follow_up.has_borrowed_timing,
    )


def format_borrowed_timing_sentences(noun: str, names: list[str]) -> list[str]:
    """Format the caveat for the subsets with `names`, which have `borrowed_timing`, if any."""
    if not names:
        return []
    names_text = format_list(names, str, max_items=3, separator="; ", style="count")
    return [
        f"{format_count(len(names), noun)} ({names_text}) {'has' if len(names) == 1 else 'have'} "
        "too little follow-up, so the timing of events is taken from all subjects, and an excess "
        "there could mean earlier events rather than more."
    ]
