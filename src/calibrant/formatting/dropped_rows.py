"""The text that reports `DroppedRows`, in a verdict and in a command's status line."""

from calibrant.formatting.values import format_count, format_percent
from calibrant.validation.dropped_rows import (
    EXCLUSION_REASONS,
    NOT_SAMPLED,
    NOT_STARTED,
    UNMATCHED_LABEL,
    DroppedRows,
)


def format_dropped_row_sentences(dropped_rows: DroppedRows) -> list[str]:
    """Format the sentences of a verdict that report `dropped_rows`: none if it is empty.

    >>> format_dropped_row_sentences(DroppedRows({"missing_label": 5}, 15))[0]
    '5 of 20 rows (25.0%) were left out for a missing label.'
    """
    sentences = []
    if excluded_count := dropped_rows.excluded_row_count:
        sentences += [
            f"{excluded_count:,} of {excluded_count + dropped_rows.valid_row_count:,} rows "
            f"({format_percent(dropped_rows.excluded_proportion)}) "
            f"{'was' if excluded_count == 1 else 'were'} left out{_format_reasons(dropped_rows)}.",
            "The result holds for all rows only if those left out are like the rest.",
        ]
    return sentences + [
        f"{clause[0].upper()}{clause[1:]}." for clause in _format_other_clauses(dropped_rows)
    ]


def format_dropped_row_clauses(dropped_rows: DroppedRows) -> list[str]:
    """Format the clauses that follow the count of valid rows in a command's status line.

    >>> format_dropped_row_clauses(DroppedRows({"missing_score": 2, "missing_label": 5}, 15))
    ['7 more left out: 2 for a missing score, 5 for a missing label']
    """
    clauses = _format_other_clauses(dropped_rows)
    if excluded_count := dropped_rows.excluded_row_count:
        clauses.insert(0, f"{excluded_count:,} more left out{_format_reasons(dropped_rows)}")
    return clauses


def _format_reasons(dropped_rows: DroppedRows) -> str:
    counts = {
        description: dropped_rows[reason]
        for reason, description in EXCLUSION_REASONS.items()
        if reason in dropped_rows
    }
    if len(counts) == 1:
        return f" for {next(iter(counts))}"
    return ": " + ", ".join(f"{count:,} for {description}" for description, count in counts.items())


def _format_other_clauses(dropped_rows: DroppedRows) -> list[str]:
    clauses = []
    if count := dropped_rows.get(UNMATCHED_LABEL):
        clauses.append(f"no score matches {format_count(count, 'row')} of the label file")
    if count := dropped_rows.get(NOT_STARTED):
        clauses.append(f"left out for a start after the as-of date: {format_count(count, 'row')}")
    if NOT_SAMPLED in dropped_rows:
        clauses.append(
            f"only a random sample of {dropped_rows.used_row_count:,} of the "
            f"{dropped_rows.valid_row_count:,} rows is used"
        )
    return clauses
