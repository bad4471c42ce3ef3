"""The base class of calibration methods, and the functions that validate and fit one.

A method is a dataclass of options with one or two functions that return a calibration map. A method
that defines only a binary fit is applied one-vs-rest to multiclass scores.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import ClassVar

import numpy as np

from calibrant.exceptions import (
    InputWarning,
    InvalidParameterError,
    NotApplicableError,
    emit_warning,
)
from calibrant.maps import BinaryMap, CalibrationMap, OneVsRestMap
from calibrant.numerics.arrays import to_column_major
from calibrant.numerics.blas import limit_blas_threads
from calibrant.numerics.blocks import map_parallel, reduce_blocks
from calibrant.runtime.model import CalibrationModel
from calibrant.validation.containers import ArrayLike
from calibrant.validation.errors import check_choice, format_option
from calibrant.validation.evidence import EVIDENCE_THRESHOLD, compute_decreasing_evidence
from calibrant.validation.options import SCALE_OPTIONS, Label, ScaleOption
from calibrant.validation.sample import Sample
from calibrant.validation.scales import LOGIT, Scale
from calibrant.validation.schema import ScoreSchema
from calibrant.validation.validators import InputOptions


@dataclass(eq=False, repr=False)
class CalibrationMethod:
    """A calibration algorithm and its options. Fitting does not modify the instance."""

    name: ClassVar[str]
    """The method's name in saved files and on the command line."""
    maps: ClassVar[tuple[type[CalibrationMap], ...]]
    """The map classes that the method can return. A binary map may also be used one-vs-rest."""
    requires_probabilities: ClassVar[bool] = False
    max_device_columns: ClassVar[int] = 0
    """The maximum number of score columns that are fitted on a GPU without a copy to the host."""
    is_parametric: ClassVar[bool] = False
    """If True, the method has few parameters and is insensitive to the order of close scores."""

    _: KW_ONLY
    scale: ScaleOption = "auto"
    pos_label: Label = None
    classes: ArrayLike | None = None

    def _check_options(self) -> None:
        """Raise InvalidParameterError if an option that the subclass defines is invalid."""

    def _fit_binary(self, sample: Sample) -> BinaryMap:
        raise NotImplementedError

    def _fit_multiclass(self, sample: Sample) -> CalibrationMap:
        return fit_one_vs_rest(
            self._fit_binary, sample, None if self._is_bounded else sample.class_mask
        )

    def _fit_with_description(self, sample: Sample) -> tuple[CalibrationMap, str | None]:
        """Fit the map to `sample`, and return it with an optional one-sentence description."""
        return self._fit_binary(sample) if sample.is_binary else self._fit_multiclass(sample), None

    @property
    def _is_top_class_preserved(self) -> bool:
        return False

    @property
    def _is_bounded(self) -> bool:
        """Whether the map is NaN outside the fitted range, which must then include the masks."""
        return False


def get_method_options(method: CalibrationMethod) -> dict[str, object]:
    """Validate the options of `method`, and return them sorted by name."""
    method._check_options()
    check_choice("scale", method.scale, SCALE_OPTIONS)
    return {name: getattr(method, name) for name in sorted(field.name for field in fields(method))}


def build_input_options(method: CalibrationMethod) -> InputOptions:
    """Build the options with which the training input of `method` is validated."""
    method._check_options()
    return InputOptions(
        method.scale,
        method.pos_label,
        method.classes,
        max_device_columns=method.max_device_columns,
        split_by_outcome=method.is_parametric,
    )


def check_method_scale(method: CalibrationMethod, scale: Scale) -> None:
    """Raise an error if `scale` conflicts with ``method.scale``, or `method` cannot fit it."""
    if method.scale not in ("auto", scale.name):
        raise InvalidParameterError(
            f"the method {method.name!r} has {format_option('scale', method.scale)}, but the "
            f"scores have {format_option('scale', scale.name)}; pass the same scale with the scores"
        )
    if method.requires_probabilities and not scale.base.is_probability and method.scale != "logit":
        raise NotApplicableError(
            f"the method {method.name!r} needs probabilities in [0, 1], but the scores were read "
            f"as {format_option('scale', scale.name)}; pass {format_option('scale', 'logit')} or "
            "'percent' explicitly if they are logits or percentages, or use another method"
        )


def fit_method(method: CalibrationMethod, sample: Sample) -> CalibrationModel:
    """Fit one map of `method` to all rows of `sample`."""
    options = get_method_options(method)
    check_method_scale(method, sample.input_scale)
    sample.require_two_classes()
    with np.errstate(under="ignore"), limit_blas_threads(sample.score_count > 5000):
        calibration_map, description = method._fit_with_description(
            sample if method._is_bounded else sample.select_fit_rows()
        )
    score_schema = sample.metadata.schema or ScoreSchema(sample.scale)
    return CalibrationModel(
        method=method.name,
        options=options,
        classes=sample.classes,
        prior=sample.class_totals / sample.class_totals.sum(),
        column_count=sample.metadata.column_count,
        column_names=sample.metadata.column_names,
        description=description,
        map=calibration_map,
        score_schema=record_masked_labels(score_schema, sample.count_masked_labels()),
    )


def record_masked_labels(
    schema: ScoreSchema, row_count: int, previous_count: int = 0
) -> ScoreSchema:
    """Warn of `row_count` rows whose true class is masked, and return `schema` with the total."""
    if row_count:
        emit_warning(
            f"the true class is masked in {row_count:,} row(s), which were excluded from the fit "
            "because a masked class gets a probability of 0; check their labels",
            InputWarning,
        )
    if (total := previous_count + row_count) == schema.mask_rule.masked_label_count:
        return schema
    return replace(schema, mask_rule=replace(schema.mask_rule, masked_label_count=total))


def fit_one_vs_rest(
    fit_binary: Callable[[Sample], BinaryMap], sample: Sample, class_mask: np.ndarray | None
) -> OneVsRestMap:
    """Fit a one-vs-rest map, by calling `fit_binary` for each class that has rows in `sample`.

    A class is fitted to the rows in which `class_mask` is false, if they have both outcomes.
    """
    scores = _compute_one_vs_rest_scores(sample) if sample.scale is LOGIT else sample.scores

    def fit_column(column: int) -> BinaryMap:
        x = np.ascontiguousarray(scores[:, column])
        binary_sample = sample.as_binary(x, sample.get_class_indicator(column))
        if class_mask is None or not class_mask[:, column].any():
            return fit_binary(binary_sample)
        subset = binary_sample.take(np.flatnonzero(~class_mask[:, column]))
        return fit_binary(subset if subset.get_single_class() is None else binary_sample)

    columns = np.flatnonzero(sample.class_totals > 0).tolist()
    # Threads are faster only on arrays large enough for NumPy to release the GIL for long.
    maps = map_parallel(fit_column, columns) if len(sample) > 20_000 else map(fit_column, columns)
    maps_by_column = dict(zip(columns, maps, strict=True))
    return OneVsRestMap(sample.scale, *stack_binary_maps(maps_by_column, len(sample.class_totals)))


def _compute_one_vs_rest_scores(sample: Sample) -> np.ndarray:
    """Compute each class's one-vs-rest scores, as a new column-major float64 array."""

    def fill_block(block: np.ndarray, output: np.ndarray) -> int:
        output[...] = sample.scale.to_one_vs_rest(to_column_major(block))
        return len(block)

    scores = np.empty(sample.scores.shape, order="F")
    reduce_blocks(fill_block, sample.scores, scores)
    return scores


def stack_binary_maps(
    maps_by_column: dict[int, BinaryMap], column_count: int
) -> tuple[BinaryMap, np.ndarray | None]:
    """Stack binary maps into one map of `column_count` columns.

    Also return a 0/1 mask of the columns in `maps_by_column`, or None if it contains all of them.
    Any other column gets a copy of the first map as a placeholder, which is never applied.
    """
    columns, first_map = range(column_count), next(iter(maps_by_column.values()))
    stacked_map = first_map.stack([maps_by_column.get(column, first_map) for column in columns])
    is_fitted = np.isin(columns, [*maps_by_column])
    return stacked_map, None if is_fitted.all() else is_fitted * 1.0


def has_decreasing_trend(sample: Sample) -> bool:
    """Return whether `sample` is binary and its event rate decreases with the score.

    A ranking score may have either direction, so about two standard errors are sufficient.
    Probabilities and logits are assumed to be increasing up to `EVIDENCE_THRESHOLD`.
    """
    return sample.is_binary and compute_decreasing_evidence(sample) > (
        2 if sample.scale.is_ranking_only else EVIDENCE_THRESHOLD
    )
