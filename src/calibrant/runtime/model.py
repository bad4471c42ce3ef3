"""`CalibrationModel`, the result of a fit, and the functions that apply its map to a batch."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from calibrant.exceptions import (
    AmbiguousInputError,
    InvalidInputError,
    InvalidParameterError,
    RowError,
    ScaleMismatchError,
)
from calibrant.maps import CalibrationMap, compute_calibrated_probabilities
from calibrant.maps.base import check_range, check_same_scale, check_shape
from calibrant.numerics.arrays import (
    Array,
    as_float,
    get_namespace,
    move_to_device_of,
    to_column_major,
)
from calibrant.numerics.blocks import compute_value_range, map_blocks
from calibrant.runtime import document, schema
from calibrant.runtime.document import JsonValue
from calibrant.validation.alignment import IndexAlignment
from calibrant.validation.categories import CategoricalColumn, validate_categorical_column
from calibrant.validation.column_names import is_named_for_label, match_labels_to_columns
from calibrant.validation.constants import BOOLEAN_WORDS, MAX_CLASSES
from calibrant.validation.containers import (
    ArrayLike,
    as_2d_array,
    as_array,
    as_label_array,
    get_column_names,
    is_tensor,
)
from calibrant.validation.errors import (
    check_integer_range,
    format_list,
    format_option,
    format_value,
    require_condition,
)
from calibrant.validation.features import FeatureSetEncoder
from calibrant.validation.inference import check_batch_scale
from calibrant.validation.labels import infer_binary_column_order, is_first_class_positive
from calibrant.validation.masks import apply_class_mask
from calibrant.validation.options import Label, ScaleOption
from calibrant.validation.scales import LOGIT, Scale, check_scores
from calibrant.validation.schema import ScoreSchema, prepare_score_batch
from calibrant.validation.segments import SegmentEncoder

if TYPE_CHECKING:
    from calibrant.validation.sample import Sample


def apply_map(
    calibration_map: CalibrationMap,
    x: Array,
    codes: np.ndarray | None = None,
    score_schema: ScoreSchema | None = None,
    *,
    all_classes: bool = False,
) -> Array:
    """Validate the scores `x` against `score_schema`, and compute calibrated probabilities.

    `codes` are the rows' codes in ``calibration_map.context``, if the map has one.
    """
    xp, input_schema = get_namespace(x), score_schema or ScoreSchema(calibration_map.scale)
    dtype = xp.float64 if x.dtype == xp.float64 else xp.float32
    is_multiclass = x.ndim == 2 and x.shape[1] > 1 and not calibration_map.is_multilabel
    scale, mask_rule = input_schema.scale, input_schema.mask_rule
    # A bounded map accepts any number, and returns NaN outside its bounds.
    accepts_any_number = scale.is_probability and calibration_map.base_map.bounds

    def validate_block(block: Array) -> tuple[Array, float]:
        value_range = (
            compute_value_range(block if xp is np else block.detach()) if len(block) else (0.0, 0.0)
        )
        block = check_scores(
            block,
            value_range,
            LOGIT if accepts_any_number else scale,
            multilabel=calibration_map.is_multilabel,
        )
        if accepts_any_number and not 0 <= value_range[0] <= value_range[1] <= 1:
            block = xp.where(scale.is_valid(block), scale.clip_scores(block), block)
        input_schema.check_missing_codes(block, value_range)
        return to_column_major(block), value_range[0]

    def compute_probabilities(row_map: CalibrationMap, block: Array) -> Array:
        return compute_calibrated_probabilities(row_map, block, dtype, all_classes=all_classes)

    def calibrate_block(block: Array, codes: Array) -> Array:
        block, min_score = validate_block(block)
        has_masks = is_multiclass and mask_rule.is_in_mask_range(min_score, scale)
        if has_masks:
            block = mask_rule.replace_sentinels(block, scale)
        p = calibration_map.apply_with_context(
            compute_probabilities, scale.to_base(block, multiclass=is_multiclass), codes
        )
        if has_masks and mask_rule.is_enabled:
            return apply_class_mask(p, mask_rule.find_masked(block, scale))
        return p

    if xp is not np:
        return calibrate_block(x, move_to_device_of(codes, x))
    try:
        with np.errstate(over="ignore", under="ignore"):  # a logit may saturate
            return map_blocks(calibrate_block, x, dtype, codes)
    except RowError as error:
        block_error = error
    # The row index in `block_error` is relative to its block, so validate the whole batch.
    validate_block(x)
    raise block_error


def predict_sample(
    calibration_map: CalibrationMap,
    sample: Sample,
    codes: np.ndarray | None = None,
    *,
    all_classes: bool = False,
) -> np.ndarray:
    """Compute the calibrated probabilities of `sample` in float64, with 0 for masked classes."""
    p = apply_map(calibration_map, as_float(sample.scores), codes, all_classes=all_classes)
    return np.asarray(p if sample.class_mask is None else apply_class_mask(p, sample.class_mask))


def check_in_bounds(probabilities: Array) -> np.ndarray:
    """Convert (n, k) `probabilities` to NumPy. Raise RowError if a bounded map returned NaN."""
    p = as_array(probabilities, "scores")
    if (is_nan := np.isnan(p)).any():
        raise RowError(
            "scores",
            int(is_nan.any(axis=1).argmax()),
            None,
            "out of bounds of the fitted scores, so its probability is NaN; drop the row, or use "
            "out_of_bounds='clip'",
        )
    return p


def to_input_array_type(result: Array, scores: Array) -> Array:
    """Convert a numeric `result` to a tensor on the device of `scores`, if `scores` is a tensor."""
    if not is_tensor(scores) or not (is_tensor(result) or result.dtype.kind in "biuf"):
        return result
    result = sys.modules["torch"].as_tensor(result, device=result.device)
    needs_float32 = scores.device.type == "mps" and result.is_floating_point()
    return (result.float() if needs_float32 else result).to(scores.device)


@dataclass(frozen=True, eq=False)
class CalibrationModel:
    """The result of a fit: a map and its metadata. `MODEL_SCHEMA` defines its saved keys."""

    method: str
    options: dict[str, object]
    classes: np.ndarray
    """In the order of the score columns. For a single score, [negative, positive]."""
    prior: np.ndarray
    column_count: int
    column_names: list[Label] | None
    description: str | None
    map: CalibrationMap
    score_schema: ScoreSchema
    state: Any = None
    """The state of an online method, as JSON or as an `OnlineState`. Prediction ignores it."""

    @property
    def scale(self) -> Scale:
        """The scale of the input scores."""
        return self.score_schema.scale

    @property
    def segments(self) -> SegmentEncoder | None:
        """The encoder of ``groups=``, if the map has segments."""
        return self.map.context if isinstance(self.map.context, SegmentEncoder) else None

    @property
    def features(self) -> FeatureSetEncoder | None:
        """The encoder of ``features=``, if any. It is empty if the fit selected no feature."""
        return self.map.context if isinstance(self.map.context, FeatureSetEncoder) else None

    @cached_property
    def _sorted_class_indices(self) -> list[int] | None:
        """The indices that sort `classes`, or None if their order is kept."""
        if self.map.is_multilabel:  # the columns must stay aligned with those of y
            return None
        try:
            indices = np.argsort(self.classes).tolist()
        except TypeError:  # labels of mixed types have no order
            return None
        return None if indices == sorted(indices) else indices

    @property
    def sorted_classes(self) -> np.ndarray:
        """The class of each column of `predict_sorted_probabilities`."""
        indices = self._sorted_class_indices
        return self.classes if indices is None else self.classes[indices]

    @property
    def _column_noun(self) -> str:
        return "labels" if self.map.is_multilabel else "classes"

    def require_no_features(self, operation: str) -> None:
        """Raise an error if the map requires features, which `operation` does not support."""
        if self.features is not None:
            raise InvalidParameterError(
                f"this calibrator requires features as well as scores, so it has no {operation}"
            )

    def require_second_class_positive(self, operation: str) -> None:
        """Raise an error if the first class is positive, since `operation` refers to the second."""
        has_two_columns = self.column_count == 2 and self.map.is_binary
        if has_two_columns and is_first_class_positive(self.classes, self.options.get("pos_label")):
            raise InvalidInputError(
                f"{operation} would refer to the second column's class, "
                f"{format_value(self.classes[1])}, but the positive class is "
                f"{format_value(self.classes[0])}; fit with the positive class's column second or, "
                "for scores or a prior, pass values for both classes"
            )

    def require_binary(self, operation: str) -> None:
        """Raise an error unless the map is binary and the second class is the positive one."""
        if not self.map.is_binary:
            raise InvalidParameterError(
                f"{operation} requires two classes, but this calibrator has "
                f"{len(self.classes)} {self._column_noun}; fit a binary calibrator to the score "
                "and the outcome of one of them"
            )
        self.require_second_class_positive(operation)

    def bind_single_column(self, name: str) -> CalibrationModel:
        """Validate a single score column `name`, and return the model to apply to it.

        If `name` is the second fitted column, the second class becomes the positive one.
        """
        self._check_single_column(name)
        if (self.column_names or [])[1:] == [name] and self.options.get("pos_label") is None:
            return replace(self, options=self.options | {"pos_label": self.classes[1]})
        return self

    def _check_single_column(self, name: object) -> None:
        """Raise an error if `name` shows that a single column is not the second class's score."""
        if not self.map.is_binary or not isinstance(name, str):
            return
        fitted_names, (first_class, second_class) = self.column_names or [], self.classes.tolist()
        if len(set(fitted_names)) == 2 and name in fitted_names:
            if self.scale.base is self.scale and not self.scale.is_probability:
                raise InvalidInputError(
                    f"the column {format_value(name)} is one of two fitted scores, but the "
                    "calibrator uses their difference; pass both, or one column of "
                    f"{format_value(fitted_names[1])} minus {format_value(fitted_names[0])}"
                )
            if name == fitted_names[0]:
                raise InvalidInputError(
                    f"the column {format_value(name)} is the first class's score; pass the second "
                    f"class's column, {format_value(fitted_names[1])}"
                )
        words = (
            [first_class]
            if isinstance(first_class, str)
            else [word for word, value in BOOLEAN_WORDS.items() if value == first_class]
        )
        aliases: list[Label] = [word for word in words if len(word) > 1]
        # A name such as "p0" identifies the first class only if the fitted column was "p1".
        labels = [
            int(label) if isinstance(label, bool) else label
            for label in (first_class, second_class)
        ]
        column_indices = match_labels_to_columns(labels, [name, *fitted_names])
        if len(fitted_names) == 1 and column_indices == [0, 1]:
            aliases.append(labels[0])
        if name not in fitted_names and any(is_named_for_label(name, alias) for alias in aliases):
            raise InvalidInputError(
                f"the column {format_value(name)} is named for the class "
                f"{format_value(first_class)}; pass the score for {format_value(second_class)}, "
                "which the calibrator expects, or rename the column if it is that score"
            )

    def sort_columns_by_class[Column: Label](self, names: list[Column]) -> list[Column]:
        """Sort column `names` in class order, if they name the classes and were not fitted."""
        if len(names) != len(self.classes) or set(names) == set(self.column_names or ()):
            return names
        classes = self.classes.tolist()
        indices = match_labels_to_columns(classes, names)
        if (
            indices is None
            and (class_order := infer_binary_column_order(classes))
            and (name_order := infer_binary_column_order(names))
        ):
            indices = [name_order.index(position) for position in class_order]
        # Consecutive numbers may be positions rather than class labels, as in "probs[0]".
        is_positional = any(
            match_labels_to_columns(range(start, start + len(names)), names)
            == list(range(len(names)))
            for start in (0, 1)
        )
        return names if indices is None or is_positional else [names[index] for index in indices]

    def read_scores(self, scores: object) -> Array:
        """Convert `scores` to an array with the fitted columns in order, or one binary column."""
        input_names = get_column_names(scores) if self.column_names is None else None
        x = prepare_score_batch(
            scores, self.sort_columns_by_class(input_names) if input_names else self.column_names
        )
        column_count, k = 1 if x.ndim == 1 else x.shape[1], len(self.classes)
        if column_count == 1 and self.map.is_binary:
            self._check_single_column((get_column_names(scores) or [None])[0])
            self.require_second_class_positive("a single score column")
        elif column_count != k:
            raise InvalidInputError(
                f"scores has {column_count} column{'' if column_count == 1 else 's'}, but this "
                f"calibrator was fitted to {k} {self._column_noun}; pass "
                f"{'1 or 2' if self.map.is_binary else k} columns, with one row per observation"
            )
        return x

    def encode_context(
        self,
        groups: ArrayLike | CategoricalColumn | None,
        row_count: int,
        features: object = None,
        *,
        warn: bool = True,
    ) -> np.ndarray | None:
        """Encode `groups` or `features` for the map. Return None if it requires neither."""
        if features is not None and self.features is None:
            raise InvalidParameterError(
                "features is for a Multicalibration, but this calibrator uses none; omit features"
            )
        if self.segments is not None:
            return self.segments.encode(
                validate_categorical_column(groups, "groups", row_count), warn=warn
            )
        if groups is not None:
            raise InvalidParameterError(
                "groups is for a PerGroup, but this calibrator has no segments; "
                + ("omit groups" if self.features is None else "pass features= instead")
            )
        return (
            None if self.features is None else self.features.encode(features, row_count, warn=warn)
        )

    def encode_sample_context(self, sample: Sample) -> np.ndarray | None:
        """Encode the segments or the features of `sample`, whichever the map requires."""
        segments = None if self.segments is None else sample.segments
        features = None if self.features is None else sample.features
        return self.encode_context(segments, len(sample), features, warn=False)

    def with_scale_option(self, scale: ScaleOption | None) -> CalibrationModel:
        """Return the model that trusts `scale`, if it is explicit. Raise if it is another scale."""
        if scale not in (None, "auto", self.scale.name):
            raise ScaleMismatchError(
                f"got {format_option('scale', scale)}, but the calibrator was fitted on the "
                f"{self.scale.name} scale; convert the scores, or fit again"
            )
        if scale != self.scale.name or not self.score_schema.is_scale_inferred:
            return self
        trusted_schema = replace(self.score_schema, missing_codes=(), is_scale_inferred=False)
        return replace(self, score_schema=trusted_schema)

    def check_batch_scale(self, x: Array) -> None:
        """Raise ScaleMismatchError if the valid batch `x` is decisively on another scale."""
        check_batch_scale(self.score_schema, x, multilabel=self.map.is_multilabel)

    def predict_probabilities(
        self,
        scores: object,
        groups: ArrayLike | CategoricalColumn | None = None,
        scale: ScaleOption | None = None,
        *,
        features: object = None,
        all_classes: bool = False,
    ) -> Array:
        """Compute probabilities in the shape of `scores`, or per class with `all_classes`.

        Unless `scale` is explicit here or was in the fit, the batch as a whole is checked.
        """
        x = self.read_scores(scores)
        if self.column_count == 1 and x.shape[1:] == (2,):
            self._check_two_column_order(get_column_names(scores))
        codes = self.encode_context(groups, len(x), features)
        if codes is not None:
            IndexAlignment(scores).check_arguments(groups=groups, features=features)
        model = self.with_scale_option(scale)
        if self.map.is_multilabel:
            p = apply_map(self.map, as_2d_array(x), None, model.score_schema)
            p = p if all_classes else p.reshape(x.shape)
        else:
            p = apply_map(self.map, x, codes, model.score_schema, all_classes=all_classes)
        model.check_batch_scale(x)
        return to_input_array_type(p, scores)

    def _check_two_column_order(self, names: list[Label] | None) -> None:
        """Raise if the positive class sorts first, and `names` do not identify its column.

        scikit-learn then puts that column first, where `classes` has it second.
        """
        if self._sorted_class_indices is not None and (
            names is None
            or self.sort_columns_by_class(names) != self.sort_columns_by_class(names[::-1])
        ):
            positive_class = format_value(self.classes[1])
            raise AmbiguousInputError(
                f"scores has 2 columns, and either could be for {positive_class}, because the fit "
                f"had one; pass only the score for {positive_class}"
            )

    def predict_sorted_probabilities(
        self,
        scores: object,
        groups: ArrayLike | CategoricalColumn | None = None,
        scale: ScaleOption | None = None,
        *,
        features: object = None,
    ) -> Array:
        """Compute probabilities with a column for each of `sorted_classes`."""
        p = self.predict_probabilities(scores, groups, scale, features=features, all_classes=True)
        return p if self._sorted_class_indices is None else p[:, self._sorted_class_indices]

    def predict_classes(
        self,
        scores: object,
        groups: ArrayLike | CategoricalColumn | None = None,
        scale: ScaleOption | None = None,
        *,
        features: object = None,
    ) -> Array:
        """Predict the most probable class or, for multilabel scores, 1 where p exceeds 0.5."""
        p = check_in_bounds(
            self.predict_probabilities(scores, groups, scale, features=features, all_classes=True)
        )
        predictions = (
            (p > 0.5).astype(int) if self.map.is_multilabel else self.classes[p.argmax(axis=1)]
        )
        return to_input_array_type(predictions, scores)

    def to_bytes(self) -> bytes:
        """Serialize the model as the content of a saved file."""
        for value in [*self.classes.tolist(), *(self.column_names or ())]:
            if not isinstance(value, str | int | float | np.number | np.bool_):
                raise document.build_unserializable_error(value)
        content = MODEL_SCHEMA.encode(self)
        if not self.state:
            del content["state"]
        return document.dumps(content)

    @classmethod
    def from_dict(cls, content: Mapping[str, JsonValue]) -> CalibrationModel:
        """Decode a saved model. Raise ValueError for `content` that `to_bytes` cannot produce."""
        model = MODEL_SCHEMA.decode({"state": None, **content}, "the calibrator")
        calibration_map, column_count, k = model.map, model.column_count, len(model.classes)
        check_integer_range(
            "the number of classes", k, 1 if calibration_map.is_multilabel else 2, MAX_CLASSES
        )
        require_condition(
            calibration_map.is_multilabel or calibration_map.is_binary == (k == 2),
            f"a map of kind {calibration_map.kind!r} does not support {k} classes",
        )
        require_condition(
            column_count == k or (column_count == 1 and calibration_map.is_binary),
            f"columns must be {'1 or 2' if calibration_map.is_binary else k}, got {column_count}",
        )
        require_condition(
            model.column_names is None or len(model.column_names) == column_count,
            f"names must have {column_count} entries, got {len(model.column_names or ())}",
        )
        check_shape("prior", model.prior, (k,))
        check_range("prior", model.prior, 0, 1)
        check_same_scale("map", calibration_map, model.scale.base)
        calibration_map.validate(k)
        return model

    def format_summary(self) -> str:
        """Describe the method, the scale and the classes in one line."""
        parts = [f"{len(self.classes):,} {self._column_noun}"]
        if self.map.context is not None:
            parts.append(
                f"{len(self.map.context):,} {'features' if self.segments is None else 'segments'}"
            )
        return f"{self.method} on the {self.scale.name} scale, for {' and '.join(parts)}"


def _decode_classes(value: JsonValue, key: str) -> np.ndarray:
    classes = _LABELS.decode(value, key)
    require_condition(
        len(set(classes)) == len(classes), f"{key} must be distinct, got {format_list(classes)}"
    )
    return as_label_array(classes)


_LABELS = schema.build_list_codec(schema.LABEL, list)
# The runtime leaves an online state as JSON. Only the online method decodes it.
_STATE = schema.Codec(
    lambda value, _: value, lambda state: state.to_dict() if hasattr(state, "to_dict") else state
)
MODEL_SCHEMA = schema.RecordSchema(
    CalibrationModel,
    ("method", lambda x: x.method, schema.STRING),
    ("options", lambda x: x.options, schema.OBJECT),
    ("classes", lambda x: x.classes, schema.Codec(_decode_classes)),
    ("prior", lambda x: x.prior, schema.ARRAY),
    ("columns", lambda x: x.column_count, schema.INTEGER),
    ("names", lambda x: x.column_names, schema.build_optional_codec(_LABELS)),
    ("description", lambda x: x.description, schema.build_optional_codec(schema.STRING)),
    ("map", lambda x: x.map, schema.MAP),
    ("intake", lambda x: x.score_schema, schema.SCORE_SCHEMA),
    ("state", lambda x: x.state, _STATE),
)
