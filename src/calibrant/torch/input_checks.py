"""Checks that the scalers and the metric share: the range of the labels, and the input's scale.

Both take logits by default. With ``scale="auto"``, one value that cannot be a probability confirms
that scale for the whole fit or stream. If no value does, the outcomes must confirm it.
"""

from dataclasses import replace
from typing import Literal

import numpy as np
from torch import Tensor

from calibrant.exceptions import InvalidInputError, ScaleMismatchError
from calibrant.validation.errors import format_list, format_option, format_value
from calibrant.validation.evidence import EVIDENCE_THRESHOLD
from calibrant.validation.inference import check_batch_scale
from calibrant.validation.scales import LOGIT, PROBABILITY, ROW_SUM_TOLERANCE
from calibrant.validation.schema import ScoreSchema

TensorScale = Literal["auto", "logit", "probability"]

_MAX_UNCHECKED_VALUES = 10  # so few logits can all be in [0, 1] by chance
_MAX_MISFIT_STATISTIC = 13.8  # the 99.9% quantile of χ² with 2 degrees of freedom


def find_invalid_labels(labels: np.ndarray, class_count: int) -> list[float]:
    """Return the distinct labels that are not class indices or, for two classes, in [0, 1]."""
    is_valid = (labels >= 0) & (labels <= class_count - 1)
    if class_count > 2 and labels.dtype.kind == "f":
        is_valid &= labels == labels.round()
    return [] if is_valid.all() else np.unique(labels[~is_valid]).tolist()


def build_label_error(
    invalid_labels: list[float], class_count: int, ignore_index: int | None, is_index_used: bool
) -> InvalidInputError:
    """Build the error for the distinct `invalid_labels`.

    `is_index_used` is whether other rows have the label `ignore_index`, which must then be kept.
    """
    if len(invalid_labels) == 1 and float(invalid_labels[0]).is_integer() and not is_index_used:
        option = format_option("ignore_index", invalid_labels[0])
        advice = f"if it marks unlabeled rows, pass {option}"
    elif ignore_index is None:
        advice = "give all unlabeled rows one integer label, and pass it as ignore_index"
    else:
        advice = f"give all unlabeled rows the label {ignore_index}, which is ignore_index"
    if class_count == 2 and len(invalid_labels) == 1 and invalid_labels[0] > 2:
        label = format_value(invalid_labels[0])
        advice = f"if it marks the positive class, pass labels == {label}; {advice}"
    if invalid_labels == [class_count]:
        advice += f". If the classes are numbered from 1 to {class_count}, subtract 1"
    return InvalidInputError(
        f"labels contains {format_list(invalid_labels)}, but must be class indices from 0 to "
        f"{class_count - 1}; {advice}"
    )


def is_probability_batch(z: Tensor) -> bool:
    """Return whether `z`, of shape (n, k), is in [0, 1] and, if k > 1, has rows that sum to 1."""
    for rows in (z[:1], z):  # the first row usually decides, which avoids a pass over the batch
        if not all(PROBABILITY.is_valid(float(bound)) for bound in rows.aminmax()):
            return False
        if z.shape[1] > 1 and (rows.double().sum(dim=1) - 1).abs().max() > ROW_SUM_TOLERANCE:
            return False
    return True


def check_probability_batch(z: Tensor) -> None:
    """Raise ScaleMismatchError if `z`, of shape (n, k), contradicts ``scale="probability"``."""
    if not is_probability_batch(z):
        low, high = (format_value(float(f"{bound:.4g}")) for bound in z.aminmax())
        raise ScaleMismatchError(
            f"scale='probability' requires values in [0, 1] that sum to 1 over the class axis, if "
            f"any, but they range from {low} to {high}; normalize them or, for logits, pass "
            + format_option("scale", "logit")
        )


def compute_scale_statistics(z: Tensor, y: Tensor | None) -> np.ndarray | None:
    """Compute the sums that `check_logit_scale` needs, or None if `z` cannot be probabilities.

    `z` has shape (n, k). `y` has the outcomes, if k is 1. The sums of several batches add up.
    """
    if len(z) and not is_probability_batch(z):
        return None
    statistics = np.zeros(8)
    statistics[:2] = z.numel(), int(z.count_nonzero())
    if y is not None and z.shape[1] == 1:
        x, y = z[:, 0].double(), y.double()
        p = x.sigmoid()
        residual, variance = y - p, p * (1 - p)
        brier_gain = (y - x).square() - residual.square()
        terms = brier_gain, residual, residual * x, variance, variance * x, variance * x * x
        statistics[2:] = [float(term.sum()) for term in terms]
    return statistics


def check_logit_scale(statistics: np.ndarray | None) -> None:
    """Raise ScaleMismatchError if the values are valid probabilities, unless they fit as logits.

    They fit if their sigmoid has the lower Brier score, and passes the score test of a calibration
    intercept and slope. The Brier score alone would take overconfident probabilities for logits.
    """
    if statistics is None:
        return
    value_count, nonzero_count, brier_gain = statistics[:3]
    if value_count <= _MAX_UNCHECKED_VALUES or not nonzero_count:  # as from zero weights
        return
    gradient, information = statistics[3:5], statistics[[[5, 6], [6, 7]]]
    misfit = gradient @ np.linalg.pinv(information, rtol=1e-12) @ gradient
    if not (brier_gain > 0 and misfit < _MAX_MISFIT_STATISTIC):
        raise _build_probability_error(int(value_count), "pass ")


def compute_softmax_statistics(z: Tensor, y: Tensor) -> np.ndarray | None:
    """Compute the sums that `check_softmax_input` needs, or None unless `z` is in [0, 1].

    `z` has shape (n, k), and `y` has class indices. The sums of several batches add up.
    """
    if z.shape[1] == 1 or not PROBABILITY.is_valid(z).all():
        return None
    residuals = z.gather(1, y.long()[:, None])[:, 0] - (z.softmax(dim=1) * z).sum(dim=1)
    ranges = z.amax(dim=1) - z.amin(dim=1)
    return np.array([float(residuals.sum()), float(ranges.square().sum())])


def check_softmax_input(statistics: np.ndarray | None) -> None:
    """Raise ScaleMismatchError if class columns in [0, 1] predict better than such logits can.

    One-vs-rest probabilities do. The test is Hoeffding's bound on the true classes' values.
    """
    if statistics is None:
        return
    residual_sum, squared_range_sum = statistics
    if squared_range_sum and 2 * max(residual_sum, 0) ** 2 > EVIDENCE_THRESHOLD * squared_range_sum:
        raise ScaleMismatchError(
            "expected logits, but all values are in [0, 1] and predict the labels better than "
            "their softmax does; if they come from one sigmoid per class, divide each row by its "
            "sum and pass scale='probability', and if they are logits, pass scale='logit'"
        )


def check_logit_batch(z: Tensor, schema: ScoreSchema) -> None:
    """Raise ScaleMismatchError if a fitted scaler's input `z`, of shape (n, k), is probabilities.

    Without outcomes, binary values must also match the sigmoid of the logits in `schema`.
    """
    if z.numel() <= _MAX_UNCHECKED_VALUES or not is_probability_batch(z):
        return
    error = _build_probability_error(z.numel(), "set scaler.")
    if z.shape[1] > 1:
        raise error
    if schema.scale is LOGIT:
        try:
            check_batch_scale(replace(schema, is_scale_inferred=True), z[:, 0].double().numpy())
        except ScaleMismatchError:
            raise error from None


def _build_probability_error(value_count: int, advice_prefix: str) -> ScaleMismatchError:
    return ScaleMismatchError(
        f"expected logits, but all {value_count:,} values are valid probabilities; if they come "
        f"from a sigmoid or a softmax, {advice_prefix}scale='probability', and if they are logits, "
        f"{advice_prefix}scale='logit'"
    )
