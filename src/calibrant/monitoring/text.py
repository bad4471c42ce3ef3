"""The verdict and the tables of a `Monitor`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from calibrant.diagnosis.text import format_constant_outcome_sentences
from calibrant.formatting.dropped_rows import format_dropped_row_sentences
from calibrant.formatting.result import format_duplicate_sentences
from calibrant.formatting.tables import TextTable
from calibrant.formatting.values import (
    NOT_AVAILABLE,
    format_count,
    format_estimate,
    format_fixed,
    format_label,
    format_percent,
    format_significant,
)
from calibrant.monitoring.alarm import ALARM_THRESHOLD, Alarm
from calibrant.stats.intervals import Estimate
from calibrant.validation.errors import format_list

if TYPE_CHECKING:
    from calibrant.monitoring.cohorts import Cohort
    from calibrant.monitoring.result import Monitor, Period

_MAX_NAMES_PER_SENTENCE = 4


def format_headline(result: Monitor) -> str:
    """Format the first sentence of the verdict."""
    if (alarm := result.alarm) is not None:
        alarm_period, onset = map(result.period_encoding.format_period, (alarm.period, alarm.since))
        scope = "" if alarm.overall else f" in {format_count(len(alarm.segments), 'segment')}"
        if result.vintages is not None:
            return (
                f"Alarm, raised by the cohorts up to {alarm_period}: off{scope} since about cohort "
                f"{onset}."
            )
        return f"Alarm, raised in period {alarm_period}: off{scope} since about {onset}."
    if result.status == "waiting":
        if result.vintages is not None:
            return "No alarm so far, but no mature cohort shows when events occur."
        return "Nothing to judge yet: every period lacks too many labels."
    noun = "evaluated " * bool(result.set_aside) + ("cohort" if result.vintages else "period")
    return f"No alarm in {format_count(len(result.periods) - len(result.set_aside), noun)}."


def format_details(result: Monitor) -> list[str]:
    """Format the remaining sentences: the miscalibration, the advice and the missing labels."""
    sentences = format_dropped_row_sentences(result.dropped_rows)
    sentences += format_duplicate_sentences(result)
    if result.alarm is not None:
        sentences += _describe_alarm(result, result.alarm)
    elif result.status == "no alarm":
        sentences.append(
            f"No error of more than {100 * result.tolerance:.3g}% in the odds has been shown. "
            "With few events or groups, that does not rule one out."
        )
    if result.vintages is not None:
        return sentences + _describe_follow_up(result)
    if result.alarm is None and (periods := [x for x in result.periods if x.observed is not None]):
        row_counts = [period.rows - period.waiting for period in periods]
        sentences += format_constant_outcome_sentences(
            sum(row_counts),
            sum(period.events or 0 for period in periods),
            float(np.average([period.predicted for period in periods], weights=row_counts)),
        )
    if result.n_classes > 2:
        sentences.append("An event is a right prediction, and its probability is the top label's.")
    if missing_count := result.missing_labels:
        is_skippable = any(period.waiting == period.rows for period in result.periods)
        sentences.append(
            f"{format_count(missing_count, 'label')} {'is' if missing_count == 1 else 'are'} "
            "missing. The test takes the values least favorable to an alarm"
            f"{', and skips large periods without any label' if is_skippable else ''}."
        )
    if incomplete_periods := result.set_aside:
        names = format_list(
            incomplete_periods,
            lambda period: period.name,
            max_items=_MAX_NAMES_PER_SENTENCE,
            style="count",
        )
        verb = "is" if len(incomplete_periods) == 1 else "are"
        sentences.append(
            f"{format_count(len(incomplete_periods), 'period')} {verb} set aside, with too few "
            f"labels for statistics: {names}."
        )
        if result.periods[0].observed is None:
            sentences.append("If some labels will never come, leave their rows out.")
    return sentences


def _describe_follow_up(result: Monitor) -> list[str]:
    """Format the sentences on the events so far, and on the subjects whose outcome is unknown."""
    assert result.vintages is not None
    cohorts, horizon = _get_cohorts(result.periods), result.vintages.ages[-1]
    sentences = [] if result.alarm else [f"The cohorts have {_format_events(result.periods)}."]
    if immature_count := sum(cohort.age < horizon for cohort in cohorts):
        verb = "has" if immature_count == 1 else "have"
        sentences.append(
            f"{format_count(immature_count, 'cohort')} {verb} not reached the horizon."
        )
    if result.missing_labels:
        censored_count = sum(cohort.censored for cohort in cohorts)
        subjects = format_count(sum(period.rows for period in result.periods), "subject")
        loss = f", including {censored_count:,} lost to follow-up" if censored_count else ""
        sentences += [
            f"The outcome is unknown for {result.missing_labels:,} of {subjects}{loss}.",
            "They count for the time observed, with the timing of events in mature cohorts."
            if result.vintages.expected is not None
            else "Without an event in a mature cohort, an alarm must hold for any timing.",
        ]
    return sentences


def _get_cohorts(periods: Sequence[Period]) -> list[Cohort]:
    return [period.cohort for period in periods if period.cohort is not None]


def _format_events(periods: Sequence[Period]) -> str:
    """Format the events of `periods`, with the numbers expected so far and by the horizon."""
    cohorts = _get_cohorts(periods)
    events = format_count(sum(period.events or 0 for period in periods), "event")
    total = format_count(sum(cohort.expected_at_horizon for cohort in cohorts))
    if all(period.complete for period in periods):
        return f"{events}, against {total} expected"
    if any(cohort.expected is None for cohort in cohorts):
        return f"{events} so far, against {total} expected by the horizon"
    expected = format_count(sum(cohort.expected or 0 for cohort in cohorts))
    return f"{events} so far, against {expected} expected by now and {total} by the horizon"


def _describe_alarm_cohorts(result: Monitor, alarm: Alarm) -> list[str]:
    """Format the events of the miscalibrated cohorts, and whether their timing may be the cause."""
    source = result if alarm.overall else result.segments[0]
    periods = [
        period
        for period in source.periods
        if period.start >= alarm.since and (alarm.until is None or period.start <= alarm.until)
    ]
    if not source.vintages or source.vintages.expected is None:  # later cohorts show nothing yet
        periods = [period for period in periods if period.start <= alarm.period]
    first, last = periods[0].name, periods[-1].name
    subject = f"Cohort {first} has" if len(periods) == 1 else f"Cohorts {first} to {last} have"
    sentences = [f"{subject} {_format_events(periods)}."]
    if alarm.depends_on_timing:
        is_excess = alarm.shift is None or alarm.shift.value > 0
        cause = "earlier events rather than more" if is_excess else "later events rather than fewer"
        sentences.append(
            f"This could mean {cause}: if so, the alarm will clear as the cohorts mature."
        )
    elif not all(period.complete for period in periods):
        sentences.append("The alarm holds whatever the timing of events in immature cohorts.")
    return sentences


def _describe_alarm(result: Monitor, alarm: Alarm) -> list[str]:
    sentences = []
    if alarm.segments:
        names = format_list(
            alarm.segments, format_label, max_items=_MAX_NAMES_PER_SENTENCE, style="count"
        )
        predicate = "are off, and so are" if alarm.overall else "raise no alarm, unlike"
        sentences.append(f"The rows as a whole {predicate} those of {names}.")
    if result.vintages is not None:
        sentences += _describe_alarm_cohorts(result, alarm)
    if alarm.until is not None:
        sentences.append(
            f"The gap lasted until about {result.period_encoding.format_period(alarm.until)}."
        )
    subject = "During the gap" if alarm.overall else f"In {format_label(alarm.segments[0])}"
    if alarm.latest is not None:
        change_point = result.period_encoding.format_period(alarm.latest)
        subject += f", in its latest stretch from about {change_point}"
    if alarm.impossible:
        sentences.append(
            f"{format_count(alarm.impossible, 'outcome')} happened at a probability of exactly 0, "
            "which the figures that follow leave out."
        )
    if alarm.shift is not None:
        odds_ratio = Estimate(*np.exp(np.clip(alarm.shift, -700, 700)).tolist())
        odds = format_estimate(odds_ratio, format_significant)
        slope = "" if alarm.slope is None else f", and the slope was {format_estimate(alarm.slope)}"
        sentences.append(f"{subject}, the odds were {odds} times those predicted{slope}.")
        if alarm.missing_labels:
            sentences.append(
                "These figures and the advice come from the labeled rows; the interval of the odds "
                f"covers any values of {format_count(alarm.missing_labels, 'missing label')}."
            )
    if alarm.until is not None:
        remedy = "A shift" if alarm.advice == "shift" else "Only a refit"
        sentences.append(
            f"{remedy} would have closed it; find its cause before changing anything now."
        )
    elif alarm.varies == "segments":
        sentences.append(
            "The segments need different shifts: refit a curve for each, on recent rows."
        )
    elif alarm.varies == "time":
        sentences.append("The gap keeps changing: refit on recent rows, or calibrate online.")
    elif alarm.advice == "refit":
        sentences.append("A shift will not close it: refit the calibrator on recent rows.")
    elif alarm.shift is not None:
        sentences.append(f"A shift of {alarm.shift.value:+.2f} in the log odds will close it.")
    elif result.vintages is not None and result.missing_labels:
        sentences.append("The size of the gap at the horizon is not yet known.")
    elif alarm.missing_labels:
        sentences.append("Its labeled rows all had the same outcome, so its size is not yet known.")
    else:
        sentences.append(
            "All its rows had the same outcome; check the labels before shifting the odds."
        )
    if not alarm.depends_on_timing:
        sentences.append("The alarm stays raised for as long as those periods are among the rows.")
    return sentences


def build_monitor_tables(result: Monitor, max_rows: int) -> list[TextTable]:
    """Build the non-empty tables of periods and segments, each with at most `max_rows` rows."""
    tables = [
        build_periods_table(result, max_rows),
        build_incomplete_periods_table(result, max_rows),
        build_segments_table(result, max_rows),
    ]
    return [table for table in tables if table.rows]


def build_periods_table(result: Monitor, max_rows: int) -> TextTable:
    """Build the table of the last `max_rows` evaluated periods, or cohorts."""
    if result.vintages is not None:
        return _build_cohorts_table(result, max_rows)
    evaluated_periods = [period for period in result.periods if period.observed is not None]
    has_missing_labels = any(period.waiting for period in evaluated_periods)
    rows = [
        [
            period.name,
            format_count(period.rows),
            *([format_count(period.waiting)] if has_missing_labels else []),
            format_count(period.events or 0),
            format_estimate(period.observed_expected),
            format_estimate(period.slope),
            _format_e_value(period.evidence or 0),
        ]
        for period in evaluated_periods[-max_rows:]
    ]
    note = (
        f"{_format_truncation_note(max_rows, evaluated_periods)}O/E is observed over expected "
        "events. One interval in twenty misses by chance, so go by the evidence, which raises the "
        f"alarm at {ALARM_THRESHOLD:g}."
    )
    count_headers = ["Rows", "No label"] if has_missing_labels else ["Rows"]
    return TextTable(["Period", *count_headers, "Events", "O/E", "Slope", "Evidence"], rows, note)


def _build_cohorts_table(result: Monitor, max_rows: int) -> TextTable:
    """Build the table of the last `max_rows` cohorts, without the counts that are 0 in all."""
    periods = result.periods[-max_rows:]
    cohorts = _get_cohorts(periods)
    counts = {
        "Competing": [cohort.competing for cohort in cohorts],
        "Censored": [cohort.censored for cohort in cohorts],
        "At risk": [cohort.at_risk for cohort in cohorts],
    }
    columns = {
        "Cohort": [period.name for period in periods],
        "Age": [format_count(cohort.age) for cohort in cohorts],
        "Subjects": [format_count(period.rows) for period in periods],
        **{name: list(map(format_count, values)) for name, values in counts.items() if any(values)},
        "Events": [format_count(period.events or 0) for period in periods],
        "Expected": [
            NOT_AVAILABLE if x.expected is None else f"{x.expected:,.1f}" for x in cohorts
        ],
        "O/E": [format_estimate(period.observed_expected) for period in periods],
        "Evidence": [_format_e_value(period.evidence or 0) for period in periods],
    }
    note = (
        f"{_format_truncation_note(max_rows, result.periods)}Events and their expected number are "
        "up to each cohort's age. The evidence is from that cohort and the earlier ones, and "
        f"raises the alarm at {ALARM_THRESHOLD:g}."
    )
    return TextTable(list(columns), list(map(list, zip(*columns.values(), strict=True))), note)


def _format_e_value(value: float) -> str:
    return "<0.1" if value < 0.1 else ">1e6" if value > 1e6 else format_significant(value, 2)


def build_incomplete_periods_table(result: Monitor, max_rows: int) -> TextTable:
    """Build the table of the last `max_rows` periods set aside, with their score drift."""
    incomplete_periods = () if result.vintages else result.set_aside  # cohorts have one table
    rows = [
        [
            period.name,
            format_count(period.rows),
            format_count(period.waiting),
            format_percent(period.predicted),
            NOT_AVAILABLE if period.score_shift is None else format_fixed(period.score_shift),
        ]
        for period in incomplete_periods[-max_rows:]
    ]
    note = _format_truncation_note(max_rows, incomplete_periods)
    if evaluated_periods := [period for period in result.periods if period.observed is not None]:
        mean_probability = np.average(
            [period.predicted for period in evaluated_periods],
            weights=[period.rows for period in evaluated_periods],
        )
        note += (
            f"The evaluated periods predicted {format_percent(float(mean_probability))}. PSI is "
            "how far the scores have moved from theirs: over 0.25 is far, and chance gives about "
            "9 / rows. "
        )
    note += "This is not calibration, which only labels can show."
    return TextTable(["Set aside", "Rows", "No label", "Predicted", "PSI"], rows, note)


def build_segments_table(result: Monitor, max_rows: int) -> TextTable:
    """Build the table of the first `max_rows` segments. Segments with an alarm come first."""
    rows = []
    for segment in result.segments[:max_rows]:
        if (alarm := segment.alarm) is None:
            cells = ["none" if segment.status == "no alarm" else "waiting", "", ""]
        else:
            cells = [
                *map(result.period_encoding.format_period, (alarm.period, alarm.since)),
                alarm.advice,
            ]
        row_count = sum(period.rows for period in segment.periods)
        rows.append([format_label(segment.name), format_count(row_count), *cells])
    omitted_count = len(result.segments) - max_rows
    note = f"And {format_count(omitted_count, 'more segment')}." if omitted_count > 0 else ""
    return TextTable(["Segment", "Rows", "Alarm", "Since", "Advice"], rows, note)


def _format_truncation_note(max_rows: int, periods: Sequence[Period]) -> str:
    return f"The last {max_rows} of {len(periods):,}. " if len(periods) > max_rows else ""
