"""Formatting and input validation shared by the decision analyses."""

import numpy as np

from calibrant.exceptions import InvalidInputError
from calibrant.validation.sample import Sample


def format_exact_percent(proportion: float) -> str:
    """Format a user-specified `proportion` as a percentage, without trailing zeros.

    >>> format_exact_percent(0.07), format_exact_percent(0.00125)
    ('7%', '0.125%')
    """
    return f"{100 * proportion:.10g}%"


def cast_thresholds(thresholds: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Cast probability `thresholds` to `dtype`, without underflow of a positive one to 0."""
    min_values = np.finfo(dtype).smallest_subnormal * (thresholds > 0)
    return np.maximum(thresholds.astype(dtype), min_values)


def round_converted_percentages(sample: Sample) -> np.ndarray:
    """Return the probabilities of `sample`, to be compared with decimal thresholds.

    A percentage must reach the threshold that it equals, but 0.7 / 100 < 0.007 in floating point.
    """
    return sample.scores.round(15) if sample.input_scale.name == "percent" else sample.scores


def check_binary_sample(sample: Sample, analysis_name: str) -> None:
    """Raise an error if `sample` has a single group or more than two classes."""
    if sample.groups is not None and (sample.groups == sample.groups[0]).all():
        raise InvalidInputError(
            f"groups has 1 distinct value, but {analysis_name} needs at least 2 to estimate the "
            "variance; pass ids of clusters of dependent rows, such as customers or centres"
        )
    if not sample.is_binary:
        raise InvalidInputError(
            f"the scores have {len(sample.classes)} classes, but {analysis_name} needs a binary "
            "outcome; pass the probability of one class, and labels that indicate that class"
        )
