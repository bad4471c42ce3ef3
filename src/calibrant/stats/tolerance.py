"""The significance level and the tolerance, which have one definition in every analysis.

A probability is within a tolerance t if its true odds are between its odds divided by 1 + t and its
odds multiplied by 1 + t. That is, the error of its log odds is at most ln(1 + t) in either sign.
"""

import math

import numpy as np

from calibrant.numerics.arrays import sigmoid

SIGNIFICANCE_LEVEL = 0.05
DEFAULT_TOLERANCE = 0.1


def compute_max_logit_error(tolerance: float) -> float:
    """Compute the largest absolute error of the log odds that is within `tolerance`."""
    return math.log1p(tolerance)


def compute_probability_bounds(logits: np.ndarray, max_logit_error: float) -> np.ndarray:
    """Compute the lowest and highest probabilities within `max_logit_error` of each logit."""
    return sigmoid(logits + np.array([[-max_logit_error], [max_logit_error]]))
