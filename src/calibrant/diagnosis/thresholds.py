"""Thresholds that determine the status of a diagnosis, and ordering by severity.

The status is "off" if the miscalibration is statistically significant and exceeds the tolerance. It
is "fine" if the confidence interval excludes a large error. `stats.tolerance` defines the
tolerance, in log odds, so that the same thresholds apply to rare events.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from calibrant.stats.tolerance import DEFAULT_TOLERANCE

if TYPE_CHECKING:
    from calibrant.diagnosis.result import Diagnosis

RMS_ERROR_FACTOR = 1.5
"""The limit of the RMS log-odds error, in tolerances. It detects large errors in few rows."""
LARGE_ERROR_FACTOR = 3
"""A large error, in tolerances. Excluding it takes the 100 to 200 events advised for validation."""
NEGLIGIBLE_VARIANCE_FRACTION = 0.01
"""An absolute error below this fraction of the outcome variance is never a large one."""


def compute_negligible_error(rate: float, tolerance: float) -> float:
    """Compute the absolute error below which no error is large, at an event rate of `rate`."""
    return NEGLIGIBLE_VARIANCE_FRACTION * (tolerance / DEFAULT_TOLERANCE) * rate * (1 - rate)


def sort_by_severity(diagnoses: Sequence[Diagnosis]) -> list[Diagnosis]:
    """Sort `diagnoses` with status "off" by descending ICI, then the others by p-value."""
    return sorted(
        diagnoses,
        key=lambda result: -result.ici.value if result.status == "off" else result.p_value,
    )


def select_most_severe(diagnoses: Sequence[Diagnosis], max_count: int) -> list[Diagnosis]:
    """Return the `max_count` most severe `diagnoses`, in their original order."""
    selection = set(sort_by_severity(diagnoses)[:max_count])
    return [diagnosis for diagnosis in diagnoses if diagnosis in selection]
