"""The verdict sentences and tables of a `Diagnosis`, for the terminal and the HTML report."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from calibrant.diagnosis.significance import compute_deviances
from calibrant.diagnosis.thresholds import (
    select_most_severe,
    sort_by_severity,
)
from calibrant.formatting.follow_up import format_borrowed_timing_sentences
from calibrant.formatting.result import format_duplicate_sentences, format_sample_sentences
from calibrant.formatting.tables import TextTable
from calibrant.formatting.values import (
    NOT_AVAILABLE,
    format_count,
    format_estimate,
    format_fixed,
    format_label,
    format_p_value,
    format_p_value_statement,
    format_percent,
    format_percentage_points,
    format_significant,
)
from calibrant.stats.tolerance import DEFAULT_TOLERANCE, SIGNIFICANCE_LEVEL
from calibrant.validation.errors import format_list, format_option
from calibrant.validation.follow_up import format_duration

if TYPE_CHECKING:
    from calibrant.diagnosis.result import Diagnosis

CAPPED_LOG_LOSS_NOTE = (
    "An outcome that was given a probability of 0 counts as 36 in log loss, not infinity."
)
_REQUIRED_EVENT_COUNT = 200  # advised for a validation study; applies at the default tolerance
_MIN_RELIABLE_GROUP_COUNT = 10
_MIN_SUSPICIOUS_COUNT = 20  # expected cases of an outcome that never occurs
_MIN_RELIABLE_TIME_COUNT = 50


def format_headline(diagnosis: Diagnosis) -> str:
    """Format the first sentence of the verdict, which gives the status."""
    status, ici = diagnosis.status, diagnosis.ici
    if status == "off" and ici.value > diagnosis.tolerance:
        return f"Off, by {format_percentage_points(ici.value)} percentage points on average."
    if status == "off":
        return "Off in places."
    if status == "partly off" and _is_off_only_by_audit(diagnosis):
        return "Off in a segment that a search of the features found."
    if status == "partly off":
        return f"Off in some {'segments' if _has_off_segment(diagnosis) else 'classes'}."
    if status == "too little data":
        return "Too little data to say."
    bound = f"at most {format_percentage_points(ici.high)} percentage points"
    if ici.high <= diagnosis.tolerance:
        return f"Fine: no gap large enough to matter; on average it is {bound}."
    return f"Fine as far as these rows can tell: the average gap is {bound}."


def _has_off_segment(diagnosis: Diagnosis) -> bool:
    return any(segment.status == "off" for segment in diagnosis.segments)


def _is_off_only_by_audit(diagnosis: Diagnosis) -> bool:
    """Return whether an audit found a segment, although none of `diagnosis.segments` is "off"."""
    return diagnosis.off_where is not None and not _has_off_segment(diagnosis)


def format_details(diagnosis: Diagnosis) -> list[str]:
    """Format the sentences after the headline: the follow-up, dropped rows and findings."""
    return [*format_sample_sentences(diagnosis), *format_findings(diagnosis)]


def format_findings(diagnosis: Diagnosis) -> list[str]:
    """Format the overall result, then that of the subsets, then the caveats."""
    return [
        *_format_overall_result(diagnosis),
        *_format_additional_findings(diagnosis),
        *_format_segment_statuses(diagnosis),
        *_format_heterogeneity(diagnosis),
        *_format_status_counts(diagnosis.classes, "class"),
        *_format_caveats(diagnosis),
    ]


def format_advice(diagnosis: Diagnosis) -> list[str]:
    """Format the recommended next step, for use when no `Comparison` is available."""
    if diagnosis.status not in ("off", "partly off"):
        return []
    if diagnosis.overall_status != "off" and diagnosis.off_where is not None:
        return ["Run compare with these features to see whether correcting by them would help."]
    if diagnosis.overall_status != "off" and _has_off_segment(diagnosis):
        return ["Run compare with these segments to see whether a curve for each would help."]
    return ["Run compare to see whether recalibration would help, and by which method."]


def _format_overall_result(diagnosis: Diagnosis) -> list[str]:
    """Describe the ICI and the test of calibration, with details that depend on the status."""
    test_text = format_p_value_statement(
        diagnosis.p_value if diagnosis.adjusted_p_value is None else diagnosis.adjusted_p_value
    )
    prefix = "Overall, the" if diagnosis.segments or diagnosis.classes else "The"
    rates = "confidence and accuracy" if diagnosis.n_classes > 2 else "predicted and observed rates"
    subject = f"{prefix} average gap between {rates}"
    value, low, high = map(format_percentage_points, diagnosis.ici)
    ici_text = f"{value} points (95% interval {low} to {high}; {test_text})"
    if diagnosis.overall_status == "too little data":
        return [
            f"{subject} could be anything up to {high} points ({test_text}).",
            *_format_required_sample_size(diagnosis),
        ]
    if diagnosis.overall_status == "fine":
        result = f"detectable: {ici_text}" if diagnosis.detected else f"within chance ({test_text})"
        return [
            f"{subject} is {result}.",
            "A gap beyond the tolerance, which is "
            f"{format_percentage_points(diagnosis.tolerance)} points here, "
            f"{'is' if diagnosis.ici.high <= diagnosis.tolerance else 'is not'} ruled out.",
        ]
    sentences = [
        f"{subject} is {ici_text}.",
        *_format_intercept_and_slope(diagnosis),
        _format_worst_range(diagnosis),
    ]
    if diagnosis.ici.value > max(1.5 * diagnosis.smooth_ici, diagnosis.tolerance):
        sentences.append(
            "The gap changes sharply from one probability to the next, so a smooth curve shows "
            f"only {format_percentage_points(diagnosis.smooth_ici)} points of it."
        )
    return sentences


def _format_intercept_and_slope(diagnosis: Diagnosis) -> list[str]:
    """Describe an intercept or slope error that is significant and exceeds half the tolerance."""
    sentences, min_error = [], diagnosis.odds_tolerance / 2
    intercept, slope = diagnosis.intercept, diagnosis.slope
    predicted, observed = format_percent(diagnosis.predicted), format_percent(diagnosis.observed)
    if predicted != observed and (
        intercept is None or (intercept.excludes(0) and abs(intercept.value) > min_error)
    ):
        is_too_high = diagnosis.predicted > diagnosis.observed
        sentences.append(
            f"The model is {'overconfident' if is_too_high else 'underconfident'}: "
            f"{predicted} sure on average, and {observed} right."
            if diagnosis.n_classes > 2
            else f"Probabilities run too {'high' if is_too_high else 'low'}: "
            f"{predicted} predicted, {observed} observed."
        )
    if slope is not None and slope.excludes(1) and abs(slope.value - 1) > min_error:
        predicate = "are too extreme" if slope.value < 1 else "vary too little"
        predicate = "point the wrong way" if slope.high < 0 else predicate
        subject = "They also" if sentences and diagnosis.n_classes == 2 else "Probabilities"
        clause = f"{subject} {predicate}".replace("also are", "are also")
        sentences.append(f"{clause} (slope {format_fixed(slope.value)}, where 1 is right).")
    return sentences


def _format_worst_range(diagnosis: Diagnosis) -> str:
    """Describe `diagnosis.stretch` or, if it is None, the display bin with the largest deviance."""
    if (stretch := diagnosis.stretch) is not None:
        low, high, mean = map(format_percent, (stretch.low, stretch.high, stretch.predicted))
        range_text = low if low == high else f"{low} to {high} ({mean} on average)"
        proportion, observed = stretch.share, stretch.observed
    else:
        bins = diagnosis.curve.build_display_bins()
        # An outcome that rounding explains must not give a probability of 0 or 1 a huge deviance.
        p = bins.p.clip(*diagnosis.curve.bins.p[[0, -1]])
        index = compute_deviances(bins.rate, p, bins.effective_size).argmax()
        range_text = f"about {format_percent(bins.p[index])}"
        proportion, observed = bins.proportion[index], bins.rate[index]
    return (
        f"The gap is clearest in the {format_percent(proportion)} of rows where the model says "
        f"{range_text} and the observed rate is {format_percent(observed)}."
    )


def _format_required_sample_size(diagnosis: Diagnosis) -> list[str]:
    """Describe the number of rows or groups that a conclusive status would require."""
    bins = diagnosis.curve.bins
    required_variance = _REQUIRED_EVENT_COUNT * (DEFAULT_TOLERANCE / diagnosis.odds_tolerance) ** 2
    variance = float(bins.variance.sum())
    if bins.groups is not None:
        variance *= min(diagnosis.effective_rows / bins.effective_size.sum(), 1)
    has_few_times = 1 < (diagnosis.n_times or 0) < _MIN_RELIABLE_TIME_COUNT
    if has_few_times or not 0.1 < variance < required_variance / 1.3:
        return []
    count, unit = diagnosis.rows, "rows"
    if bins.groups is not None and diagnosis.n_times is None:
        count, unit = len(bins.groups), "groups"
    required_count = float(f"{count * required_variance / variance:.2g}")
    return [f"It would take about {required_count:,.0f} such {unit} to tell."]


def _format_additional_findings(diagnosis: Diagnosis) -> list[str]:
    """Describe the segment from a feature audit, and outcomes that had a probability of 0."""
    sentences = []
    if diagnosis.off_where is not None:
        sentences.append(f"A search of the features finds it off where {diagnosis.off_where}.")
    if diagnosis.impossible:
        is_rounded = not diagnosis.curve.bins.has_impossible_outcome
        sentences.append(
            "Some outcomes happened that were given a probability of exactly 0"
            + ("; it is taken to be a rounded one." if is_rounded else ".")
        )
    return sentences


def _format_segment_statuses(diagnosis: Diagnosis) -> list[str]:
    """Describe the statuses of the disjoint segments, and name the overlapping ones."""
    disjoint = [segment for segment in diagnosis.segments if not segment.overlapping]
    noun = "band" if diagnosis.banded else "segment"
    if disjoint and _is_off_only_by_audit(diagnosis):
        return [
            f"The split by {format_option('by')} into {format_count(len(disjoint), noun)} does not "
            "isolate those rows."
        ]
    sentences = _format_status_counts(disjoint, noun)
    overlapping = [segment for segment in diagnosis.segments if segment.overlapping]
    if not overlapping:
        return sentences
    names = [format_label(segment.name) for segment in sort_by_severity(overlapping)]
    subject = "Single values" if diagnosis.banded else "Ranges of values"
    names_text = format_list(names, str, max_items=3, separator="; ", style="count")
    return [f"{subject} that are off: {names_text}.", *sentences]


def _format_status_counts(diagnoses: Sequence[Diagnosis], noun: str) -> list[str]:
    """Describe how many `diagnoses` have each status, and name up to three that are "off"."""
    if not diagnoses:
        return []
    counts = Counter[str](diagnosis.status for diagnosis in diagnoses)
    off_diagnoses = sort_by_severity(diagnoses)[: min(counts["off"], 3)]
    names = "; ".join(format_label(diagnosis.name) for diagnosis in off_diagnoses)
    clauses = [f"{counts['off']:,} off (worst: {names})" if names else "none found off"]
    clauses += [
        f"{counts[status]:,} {description}"
        for status, description in (
            ("fine", "fine"),
            ("too little data", "with too little data to say"),
        )
        if counts[status]
    ]
    return [f"Of {format_count(len(diagnoses), noun)}: {', '.join(clauses)}."]


def _format_heterogeneity(diagnosis: Diagnosis) -> list[str]:
    """Describe significant heterogeneity of the O/E ratios, even if no segment is "off"."""
    pooled, min_tau = diagnosis.pooled, diagnosis.odds_tolerance / 2
    if pooled is None or pooled.p_value >= SIGNIFICANCE_LEVEL or pooled.tau < min_tau:
        return []
    return [
        "Observed / expected differs between the segments by more than chance, with a standard "
        f"deviation of {pooled.tau:.0%} ({format_p_value_statement(pooled.p_value)})."
    ]


def _format_caveats(diagnosis: Diagnosis) -> list[str]:
    """Describe what may invalidate the inference: duplicates, one outcome, few groups or times."""
    sentences = format_duplicate_sentences(diagnosis)
    censored_count = 0 if diagnosis.follow_up is None else diagnosis.follow_up.censored
    sentences += format_constant_outcome_sentences(
        diagnosis.rows - censored_count, diagnosis.events, diagnosis.predicted
    )
    immature_names = [
        format_label(segment.name)
        for segment in diagnosis.segments
        if segment.follow_up is not None and segment.follow_up.borrowed_timing
    ]
    sentences += format_borrowed_timing_sentences("segment", immature_names)
    if diagnosis.n_groups is not None and 1 < diagnosis.n_groups < _MIN_RELIABLE_GROUP_COUNT:
        sentences.append(
            f"There are only {diagnosis.n_groups} groups, too few for sound intervals. If they are "
            f"kinds of rows, and not a sample of many, give them as {format_option('by')} alone."
        )
    if diagnosis.n_times is not None and 1 < diagnosis.n_times < _MIN_RELIABLE_TIME_COUNT:
        sentences.append(
            f"There are only {diagnosis.n_times} distinct times, too few to estimate how long an "
            "error persists. If errors last for several of them, the intervals are too narrow."
        )
    return sentences


def format_constant_outcome_sentences(row_count: int, events: float, predicted: float) -> list[str]:
    """Format the sentence for rows that all have one outcome, where many of the other were due."""
    expected_count = row_count * (predicted if events == 0 else 1 - predicted)
    if 0 < events < row_count or expected_count < _MIN_SUSPICIOUS_COUNT:
        return []
    return [
        f"{'No' if events == 0 else 'Every'} row is an event, although about "
        f"{format_count(round(row_count * predicted))} were expected: check the labels."
    ]


def build_diagnosis_tables(diagnosis: Diagnosis) -> list[TextTable]:
    """Build the tables for the terminal: statistics, then any segments and classes."""
    tables = [build_statistics_table([diagnosis])]
    if diagnosis.segments:
        # With the "Observed" column, the table is wider than a terminal.
        tables.append(_drop_column(build_segments_table(diagnosis, 24), "Observed"))
    return [*tables, build_classes_table(diagnosis, 10)] if diagnosis.classes else tables


def build_statistics_table(
    diagnoses: Sequence[Diagnosis], titles: Sequence[str] = ("Value (95% interval)",)
) -> TextTable:
    """Build a table with a row per statistic, a column per diagnosis, and the ideal values."""
    columns = [_format_statistics(diagnosis) for diagnosis in diagnoses]
    rows = [
        [name, *(column[index][1] for column in columns), ideal_value]
        for index, (name, _, ideal_value) in enumerate(columns[0])
    ]
    notes = dict.fromkeys(note for result in diagnoses for note in _format_statistics_notes(result))
    return TextTable(["Figure", *titles, "Ideal"], rows, " ".join(notes))


def _format_statistics(result: Diagnosis) -> list[tuple[str, str, str]]:
    """Format each statistic of `result` as (name, value, ideal value)."""
    is_binary, follow_up = result.n_classes <= 2, result.follow_up
    rate_title, auc_title = "Observed rate", "AUC"
    if not is_binary:
        rate_title, auc_title = "Accuracy", "AUC of confidence"
    count_rows, concordance_rows = [], []
    format_auc = partial(format_estimate, formatter=partial(format_fixed, decimals=3))
    if follow_up is not None:
        rate_title, auc_title = "Observed risk", "Time-dependent AUC"
        count_rows = [
            ("Competing events", format_count(follow_up.competing), ""),
            ("Censored", format_count(follow_up.censored), ""),
            (
                f"At risk at {format_duration(follow_up.horizon, follow_up.unit)}",
                format_count(follow_up.at_risk),
                "",
            ),
        ]
        concordance_rows = [("Uno's C", format_auc(result.concordance), "")]
    rows = [
        ("Rows", format_count(result.rows), ""),
        *([] if result.n_groups is None else [("Groups", format_count(result.n_groups), "")]),
        ("Events" if is_binary else "Right predictions", format_count(result.events), ""),
        *count_rows,
        (
            "Mean probability" if is_binary else "Mean confidence",
            format_percent(result.predicted),
            "",
        ),
        (rate_title, format_percent(result.observed), ""),
        ("Observed / expected", format_estimate(result.observed_expected), "1"),
        ("Calibration intercept", format_estimate(result.intercept), "0"),
        ("Calibration slope", format_estimate(result.slope), "1"),
        (
            "Average gap (ICI), points",
            format_estimate(result.ici, format_percentage_points),
            "near 0",
        ),
        ("  median (E50)", format_percentage_points(result.e50), ""),
        ("  90th percentile (E90)", format_percentage_points(result.e90), ""),
        ("  largest (Emax)", format_percentage_points(result.emax), ""),
        ("ECE in 10 bins, points", format_percentage_points(result.ece), ""),
        ("  if perfectly calibrated", format_percentage_points(result.ece_by_chance), ""),
        ("Test of calibration, p", format_p_value(result.p_value), "above 0.05"),
        *(
            (name, NOT_AVAILABLE if test is None else format_p_value(test.p_value), "")
            for name, test in (
                ("  Spiegelhalter, p", result.spiegelhalter),
                ("  Hosmer-Lemeshow, p", result.hosmer_lemeshow),
            )
        ),
        (auc_title, format_auc(result.auc), ""),
        *concordance_rows,
    ]
    for title, decomposition in (("Log loss", result.log_loss), ("Brier score", result.brier)):
        rows += [
            (title, format_significant(decomposition.score, 4), ""),
            ("  miscalibration", format_significant(decomposition.miscalibration), ""),
            ("  discrimination", format_significant(decomposition.discrimination), ""),
            ("  uncertainty", format_significant(decomposition.uncertainty, 4), ""),
        ]
    scaled_brier = (
        NOT_AVAILABLE if result.scaled_brier is None else format_fixed(result.scaled_brier, 3)
    )
    return [*rows, ("Scaled Brier score", scaled_brier, "")]


def _format_statistics_notes(diagnosis: Diagnosis) -> list[str]:
    """Return the notes under the statistics table that apply to `diagnosis`."""
    conditional_notes = [
        (True, "Points are percentage points."),
        (
            diagnosis.n_classes > 2,
            "Log loss and Brier score are of all classes; the rest, of the top label.",
        ),
        (diagnosis.weighted, "Rows and events are counted; the rest is weighted."),
        (
            diagnosis.follow_up is not None and diagnosis.follow_up.censored > 0,
            "The estimates, intervals and tests allow for censoring.",
        ),
        (diagnosis.n_groups is not None, "The intervals and tests allow for the groups."),
        (diagnosis.n_times is not None, "The intervals and tests allow for serial correlation."),
        (diagnosis.impossible, CAPPED_LOG_LOSS_NOTE),
        (
            diagnosis.impossible or diagnosis.curve.bins.is_zero_or_one.any(),
            "Slope and intercept leave out probabilities of exactly 0 and 1.",
        ),
    ]
    return [note for is_applicable, note in conditional_notes if is_applicable]


def build_segments_table(diagnosis: Diagnosis, max_rows: int, width: int = 24) -> TextTable:
    """Build the table of the `max_rows` most severe segments, with the meta-analysis as a note."""
    table = _build_subset_table(diagnosis.segments, "Segment", max_rows, width, diagnosis.ordered)
    notes = [table.note]
    if diagnosis.banded:
        notes.append(
            f"Numbers were cut into bands; {format_option('bands', 0)} keeps each value apart."
        )
    if any(segment.overlapping for segment in diagnosis.segments):
        notes.append("A single value and a range that contains it share their rows.")
    if any(segment.n_groups == 1 for segment in diagnosis.segments):
        notes.append("In a segment that is one group, rows are taken to be independent.")
    if (pooled := diagnosis.pooled) is not None:
        notes.append(
            f"Pooled O/E {format_estimate(pooled.observed_expected)}; I-squared "
            f"{pooled.i_squared:.0%} ({format_p_value_statement(pooled.p_value)})."
        )
        if pooled.prediction is not None:
            notes.append(
                f"A new segment's O/E would lie from {format_fixed(pooled.prediction.low)} to "
                f"{format_fixed(pooled.prediction.high)}."
            )
    return table._replace(note=" ".join(notes))


def build_classes_table(diagnosis: Diagnosis, max_rows: int, width: int = 24) -> TextTable:
    """Build the table of the `max_rows` most severe classes."""
    return _drop_column(
        _build_subset_table(diagnosis.classes, "Class", max_rows, width, is_ordered=False), "Rows"
    )


def _build_subset_table(
    diagnoses: Sequence[Diagnosis], title: str, max_rows: int, width: int, is_ordered: bool
) -> TextTable:
    """Build a table with a row per segment or class, with names truncated to `width` characters."""
    rows = [
        [
            format_label(diagnosis.name, width),
            diagnosis.status,
            format_count(diagnosis.rows),
            format_count(diagnosis.events),
            format_percent(diagnosis.predicted),
            format_percent(diagnosis.observed),
            format_estimate(diagnosis.observed_expected),
            NOT_AVAILABLE if diagnosis.slope is None else format_fixed(diagnosis.slope.value),
            format_percentage_points(diagnosis.ici.value),
            format_p_value(diagnosis.adjusted_p_value or 0.0),
        ]
        for diagnosis in select_most_severe(diagnoses, max_rows)
    ]
    order_note = "In their own order" if is_ordered else "Worst first"
    if len(diagnoses) > max_rows:
        order_note = f"The worst {max_rows:,} of {len(diagnoses):,}" + (
            ", in their own order" if is_ordered else ""
        )
    return TextTable(
        [title, "Verdict", "Rows", "Events", "Predicted", "Observed", "O/E", "Slope", "ICI", "p"],
        rows,
        f"{order_note}. O/E is observed / expected, and the ICI is in points. p-values are "
        "corrected for testing them all (Holm).",
    )


def _drop_column(table: TextTable, title: str) -> TextTable:
    index = table.header.index(title)
    header, *rows = ([*row[:index], *row[index + 1 :]] for row in (table.header, *table.rows))
    return TextTable(header, rows, table.note)
