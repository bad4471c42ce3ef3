"""`DroppedRows`, the counts of input rows that a result does not include.

Whatever drops or subsamples rows records them in a sample's metadata. Every result copies them from
there, and reports them in its verdict and its JSON.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

EXCLUSION_REASONS = {
    "missing_score": "a missing score",
    "missing_label": "a missing label",
    "missing_class": "a missing label or predicted class",
    "missing_time": "a missing duration or start time",
    "unmatched_id": "a missing label (no match in the label file)",
    "invalid_weight": "an invalid weight",
    "invalid_counts": "an invalid count",
}
"""The description of each reason that may bias a result, by its JSON key."""
NOT_SAMPLED = "not_sampled"
"""The key for valid rows that are not in a random subsample."""
NOT_STARTED = "not_started"
"""The key for rows whose follow-up starts after ``--as-of``. They are not part of the total."""
UNMATCHED_LABEL = "unmatched_label"
"""The key for rows of a label file that match no score. They are not part of the total."""


@dataclass(frozen=True, eq=False, repr=False)
class DroppedRows(Mapping[str, int]):
    """A read-only mapping from a reason to its positive number of dropped rows.

    >>> dropped_rows = DroppedRows({"missing_score": 0, "missing_label": 5}, used_row_count=15)
    >>> dropped_rows, dropped_rows.excluded_proportion
    ({'missing_label': 5}, 0.25)
    """

    counts: Mapping[str, int] = field(default_factory=dict)
    used_row_count: int = 0

    def __getitem__(self, reason: str) -> int:
        if not (count := self.counts[reason]):
            raise KeyError(reason)
        return count

    def __iter__(self) -> Iterator[str]:
        return (reason for reason, count in self.counts.items() if count)

    def __len__(self) -> int:
        return sum(map(bool, self.counts.values()))

    def __repr__(self) -> str:
        return repr(dict(self))

    @property
    def excluded_row_count(self) -> int:
        """The number of rows that were dropped for one of `EXCLUSION_REASONS`."""
        return sum(self.get(reason, 0) for reason in EXCLUSION_REASONS)

    @property
    def valid_row_count(self) -> int:
        """The number of rows before any subsampling."""
        return self.used_row_count + self.get(NOT_SAMPLED, 0)

    @property
    def excluded_proportion(self) -> float:
        """`excluded_row_count` as a proportion of all input rows."""
        return self.excluded_row_count / max(self.excluded_row_count + self.valid_row_count, 1)

    def record_subsample(self, sampled_row_count: int) -> DroppedRows:
        """Return the counts after subsampling the used rows to `sampled_row_count`."""
        counts = {**self.counts, NOT_SAMPLED: self.valid_row_count - sampled_row_count}
        return DroppedRows(counts, sampled_row_count)
