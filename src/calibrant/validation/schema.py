"""The scale and distribution of a fit's input scores, and the validation of later scores."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np

from calibrant.exceptions import InvalidInputError
from calibrant.numerics.arrays import (
    Array,
)
from calibrant.validation.constants import MAX_TYPICAL_LOGIT
from calibrant.validation.containers import (
    Table,
    as_float_array,
    get_column_names,
    get_score_column_names,
    is_tensor,
)
from calibrant.validation.distribution import ScoreDistribution
from calibrant.validation.errors import build_row_error, format_list, format_option
from calibrant.validation.masks import NO_MASKS, MaskRule
from calibrant.validation.options import Label
from calibrant.validation.scales import Scale

if TYPE_CHECKING:
    import pyarrow as pa
    import torch


@dataclass(frozen=True)
class ScoreSchema:
    """The scale of a fit's input scores, and the constraints that later scores must satisfy."""

    scale: Scale
    mask_rule: MaskRule = NO_MASKS
    missing_codes: tuple[float, ...] = ()
    """Scores that are rejected as missing-value codes."""
    distribution: ScoreDistribution | None = None
    """Of all scores or, for two columns, of their difference."""
    is_scale_inferred: bool = False
    """Whether no scale was passed, so that later batches are checked against `distribution`."""

    @property
    def has_percent_units(self) -> bool:
        """Whether the text "96.3%" is the score 96.3, as after a fit to numbers from 0 to 100."""
        if not self.scale.is_ranking_only or self.distribution is None:
            return self.scale.name == "percent"
        return MAX_TYPICAL_LOGIT < self.distribution.quantiles[-1] <= 100

    def is_valid(self, x: Array, *, multiclass: bool = False) -> Array:
        """Return whether each float64 score or, if `multiclass`, each row can be calibrated."""
        if multiclass:
            return self.scale.is_valid_row(x)
        is_valid = self.scale.is_valid(x)
        for code in self.missing_codes:
            is_valid = is_valid & (x != code)
        return is_valid

    def check_missing_codes(self, x: Array, score_range: tuple[float, float]) -> None:
        """Raise RowError if `x`, whose range is `score_range`, contains one of `missing_codes`."""
        codes = [code for code in self.missing_codes if score_range[0] <= code <= score_range[1]]
        if codes and (is_code := np.isin(x := as_float_array(x, "scores"), codes)).any():
            raise build_row_error(
                "scores",
                x,
                is_code,
                "{} is a common missing-value code, and is far from the scores seen in fit; drop "
                "the row or leave its cell empty. If it is a score, pass "
                + format_option("scale", self.scale.name),
            )


def prepare_score_batch(scores: object, fitted_names: list[Label] | None) -> Array:
    """Convert `scores` to floats, with the columns `fitted_names` in order. Values are unchecked.

    A tensor that requires a gradient or is not on the CPU stays a tensor. One on an Apple GPU,
    which has no float64, is moved to the CPU.
    """
    if fitted_names is not None:
        scores = _select_fitted_columns(scores, fitted_names)
    if (
        is_tensor(scores)
        and (scores.requires_grad or scores.device.type != "cpu")
        and scores.ndim in (1, 2)
    ):
        return cast_tensor_to_float(scores.cpu() if scores.device.type == "mps" else scores)
    return as_float_array(scores, "scores")


def cast_tensor_to_float(tensor: torch.Tensor) -> torch.Tensor:
    """Cast `tensor` to the dtype that `as_float_array` returns, to which bin edges are rounded."""
    if not tensor.is_floating_point():
        return tensor.double()
    return tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor


def _select_fitted_columns(scores: object, fitted_names: list[Label]) -> object:
    """Select the columns `fitted_names` from `scores`, unless its columns match by position."""
    batch_names = _get_batch_column_names(scores, fitted_names)
    if batch_names is None or batch_names == fitted_names:
        return scores
    available_names = set(batch_names)
    if not (missing_names := [name for name in fitted_names if name not in available_names]):
        if type(scores).__module__.startswith("pyarrow"):
            return cast("pa.Table", scores).select(fitted_names)
        return cast(Table, scores)[fitted_names]
    if len(fitted_names) == len(batch_names) == 1:
        return scores  # a single column may have any name
    raise InvalidInputError(
        f"scores lacks the columns {format_list(missing_names)} that were seen in fit, and has "
        f"{format_list(batch_names)}; rename them, or pass an array in the fitted order"
    )


def _get_batch_column_names(scores: object, fitted_names: list[Label]) -> list[Label] | None:
    """Return the column names of `scores`, or None if its columns match by position.

    The default names 0, 1, 2, ... of pandas count as names only if both fit and batch have them.
    """
    batch_names, default_names = get_column_names(scores), list(range(len(fitted_names)))
    if len(fitted_names) == 1 or set(fitted_names) != set(default_names):
        return batch_names
    if batch_names is None:
        return (
            get_score_column_names(scores)
            if getattr(scores, "shape", ())[1:] == (len(fitted_names),)
            else None
        )
    if fitted_names == default_names and not set(fitted_names) <= set(batch_names):
        return None
    return batch_names
