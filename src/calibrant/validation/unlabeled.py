"""Validation of binary scores that have no outcomes."""

import numpy as np

from calibrant.exceptions import AmbiguousInputError, InvalidInputError
from calibrant.validation.containers import ArrayLike, as_2d_array, as_score_array, get_column_names
from calibrant.validation.errors import check_choice, format_option
from calibrant.validation.options import SCALE_OPTIONS
from calibrant.validation.sample import Sample
from calibrant.validation.scales import LOGIT
from calibrant.validation.validators import (
    AggregatedInput,
    InputOptions,
    validate_arrays,
    validate_input,
)


def validate_unlabeled_input(
    scores: ArrayLike | AggregatedInput,
    sample_weight: ArrayLike | None,
    counts: ArrayLike | None,
    options: InputOptions,
) -> Sample:
    """Validate the event's scores, or two unnamed columns. The sample's `y` is a placeholder."""
    if isinstance(scores, AggregatedInput):
        return validate_input(scores, None, sample_weight, counts, options)
    check_choice("scale", options.scale, SCALE_OPTIONS)
    x = as_2d_array(as_score_array(scores, options.scores_parameter_name, 0))
    if x.shape[1] > (1 if get_column_names(scores) else 2):
        raise InvalidInputError(
            f"the scores have {x.shape[1]} columns, and there are no outcomes to match them to; "
            "pass only the column of the event's probability"
        )
    options = options._replace(classes=[0, 1])
    sample, _ = validate_arrays(scores, np.zeros(len(x), bool), sample_weight, counts, options)
    low, high = sample.score_range
    if options.scale == "auto" and sample.scale is LOGIT and x.shape[1] == 1 and not low < 0 < high:
        other_scale = "percent" if high > 0 else "logprob"
        raise AmbiguousInputError(
            f"the scores, from {low:g} to {high:g}, are not probabilities, and there are no "
            f"outcomes to determine their scale; pass {format_option('scale', 'logit')} or "
            f"{format_option('scale', other_scale)}"
        )
    return sample
