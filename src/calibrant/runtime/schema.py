"""Schemas of saved records: each saved key, the attribute that stores it, and its codec.

The keys are the file format (docs/file-format.md), so they do not follow a renamed attribute.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from calibrant.exceptions import SavedFileError
from calibrant.maps import (
    AdjustedSoftmaxMap,
    AffineSoftmaxMap,
    BetaMap,
    BinaryAffineMap,
    BinaryMap,
    CalibrationMap,
    FeatureCorrectionMap,
    HistogramMap,
    IntervalStepFunction,
    LogisticMap,
    LogitSpline,
    OneVsRestMap,
    PerLabelMap,
    PerSegmentMap,
    PiecewiseLinear,
    SoftmaxMap,
    StepFunction,
)
from calibrant.maps.trees import DecisionTree, FeatureCorrection
from calibrant.maps.wrappers import AffineLogitBinaryMap, AffineLogitSoftmaxMap
from calibrant.numerics.arrays import MAX_FINITE_SCORE
from calibrant.runtime.document import JsonValue
from calibrant.validation.distribution import ScoreDistribution
from calibrant.validation.errors import check_choice, format_list, format_value, require_condition
from calibrant.validation.features import FeatureEncoder, FeatureSetEncoder
from calibrant.validation.masks import MaskRule
from calibrant.validation.scales import SCALES, Scale
from calibrant.validation.schema import ScoreSchema
from calibrant.validation.segments import SegmentEncoder


class Codec(NamedTuple):
    """The JSON decoder and encoder of a value. `json.dumps` converts arrays and tuples."""

    decode: Callable[[JsonValue, str], Any]
    """Called with the JSON value and its key. It raises a ValueError that names the key."""
    encode: Callable[[Any], object] = lambda value: value


type Field[T] = tuple[str, Callable[[T], object], Codec | RecordSchema[Any]]
"""A saved key, the getter of the attribute that stores its value, and the value's codec."""


class RecordSchema[T]:
    """The codec of a class that is saved as a JSON object.

    `fields` are in the order of the keys in the file, which is that of the constructor's arguments.
    """

    def __init__(self, record_type: type[T], *fields: Field[T]) -> None:
        self.record_type, self.fields = record_type, fields
        self.keys = tuple(key for key, _, _ in fields)

    def encode(self, record: T) -> dict[str, object]:
        """Convert `record` to a dict by saved key."""
        return {key: codec.encode(getter(record)) for key, getter, codec in self.fields}

    def decode(self, value: JsonValue, name: str) -> T:
        """Construct the record from the JSON object `value`, which has exactly the saved keys."""
        if not isinstance(value, dict) or set(value) != set(self.keys):
            raise SavedFileError(
                f"{name} must be an object with exactly the keys {', '.join(self.keys)}, got "
                + (
                    format_list([*value], max_items=20)
                    if isinstance(value, dict)
                    else format_value(value)
                )
            )
        return self.record_type(*(codec.decode(value[key], key) for key, _, codec in self.fields))


def build_type_codec(*types: type) -> Codec:
    """Build the codec of a JSON value of one of `types`. It rejects NaN."""
    expected = " or ".join(value_type.__name__ for value_type in types)

    def decode(value: JsonValue, key: str) -> JsonValue:
        if type(value) not in types or value != value:
            raise SavedFileError(f"{key} must be of type {expected}, got {format_value(value)}")
        return value

    return Codec(decode)


def build_optional_codec(codec: Codec | RecordSchema[Any]) -> Codec:
    """Build the codec of a value that may be null."""
    return Codec(
        lambda value, key: None if value is None else codec.decode(value, key),
        lambda value: None if value is None else codec.encode(value),
    )


def build_list_codec(item_codec: Codec | RecordSchema[Any], container: type = tuple) -> Codec:
    """Build the codec of a JSON array, which is decoded to a `container` of items."""

    def decode(values: JsonValue, key: str) -> object:
        if not isinstance(values, list):
            raise SavedFileError(f"{key} must be a list, got {format_value(values)}")
        return container(item_codec.decode(value, key) for value in values)

    return Codec(decode, lambda values: [item_codec.encode(value) for value in values])


def build_map_codec(base_type: type[CalibrationMap]) -> Codec:
    """Build the codec of any subclass of `base_type`. The key "kind" selects its schema."""

    def decode(value: JsonValue, key: str) -> object:
        if not isinstance(value, dict):
            raise SavedFileError(f"{key} must be an object, got {format_value(value)}")
        entries = dict(value)
        kind = entries.pop("kind", None)
        valid_kinds = [
            name
            for name, record in MAP_SCHEMAS.items()
            if issubclass(record.record_type, base_type)
        ]
        if not isinstance(kind, str) or kind not in valid_kinds:
            raise SavedFileError(
                f"{key} has the invalid kind {format_value(kind)}; expected one of "
                + ", ".join(valid_kinds)
            )
        return MAP_SCHEMAS[kind].decode(entries, key)

    return Codec(decode, lambda value: {"kind": value.kind} | MAP_SCHEMAS[value.kind].encode(value))


def get_saved_keys(calibration_map: CalibrationMap) -> tuple[str, ...]:
    """Return the saved key of each field of `calibration_map`, in order."""
    return MAP_SCHEMAS[calibration_map.kind].keys


def _decode_array(value: JsonValue, key: str) -> np.ndarray:
    try:
        array = np.array(value)
    except ValueError:
        raise SavedFileError(
            f"{key} must be a rectangular array, got rows of unequal length"
        ) from None
    require_condition(
        array.dtype.kind in "if" and np.isfinite(array).all(),
        f"{key} must contain only finite numbers",
    )
    return array.astype(float)


def _decode_float(value: JsonValue, key: str) -> float:
    array = _decode_array(value, key)
    require_condition(array.ndim == 0, f"{key} must be a scalar, got shape {array.shape}")
    return float(array)


def _decode_quantiles(value: JsonValue, key: str) -> tuple[float, ...]:
    array = _decode_array(value, key)
    require_condition(
        array.ndim == 1
        and len(array) >= 2
        and np.abs(array).max() < MAX_FINITE_SCORE
        and (np.diff(array) >= 0).all(),
        f"{key} must be a list of at least two ascending scores",
    )
    return tuple(array.tolist())


def _decode_mask_gap(value: JsonValue, key: str) -> float:
    gap = np.inf if value is None else _decode_float(value, key)
    require_condition(gap > 0, f"{key} must be positive or null, got {gap}")
    return gap


def _decode_scale(value: JsonValue, key: str) -> Scale:
    check_choice(key, value, SCALES)
    return SCALES[str(value)]


ARRAY = Codec(_decode_array)
FLOAT = Codec(_decode_float)
BOOLEAN = build_type_codec(bool)
INTEGER = build_type_codec(int)
STRING = build_type_codec(str)
OBJECT = build_type_codec(dict)
LABEL = build_type_codec(str, int, float, bool)
MAP = build_map_codec(CalibrationMap)
_BINARY_MAP = build_map_codec(BinaryMap)
_SCALE = Codec(_decode_scale, lambda scale: scale.name)
_OPTIONAL_ARRAY = build_optional_codec(ARRAY)

_SCORE_DISTRIBUTION = RecordSchema(
    ScoreDistribution,
    ("quantiles", lambda x: x.quantiles, Codec(_decode_quantiles, list)),
    ("rows", lambda x: x.row_count, FLOAT),
)
_MASK_RULE = RecordSchema(
    MaskRule,
    ("enabled", lambda x: x.is_enabled, BOOLEAN),
    ("gap", lambda x: x.gap, Codec(_decode_mask_gap, lambda gap: None if gap == np.inf else gap)),
    ("masked_labels", lambda x: x.masked_label_count, INTEGER),
)
SCORE_SCHEMA = RecordSchema(
    ScoreSchema,
    ("scale", lambda x: x.scale, _SCALE),
    ("masks", lambda x: x.mask_rule, _MASK_RULE),
    ("missing_codes", lambda x: x.missing_codes, build_list_codec(FLOAT)),
    ("distribution", lambda x: x.distribution, build_optional_codec(_SCORE_DISTRIBUTION)),
    ("scale_inferred", lambda x: x.is_scale_inferred, BOOLEAN),
)
_SEGMENTS = RecordSchema(
    SegmentEncoder,
    ("by", lambda x: x.by, build_list_codec(build_optional_codec(STRING))),
    ("names", lambda x: x.names, build_list_codec(build_list_codec(LABEL))),
    ("spellings", lambda x: x.aliases, build_list_codec(STRING)),
    ("wall_clock", lambda x: x.use_local_time, BOOLEAN),
)
_FEATURE = RecordSchema(
    FeatureEncoder,
    ("name", lambda x: x.name, STRING),
    ("kind", lambda x: x.kind, STRING),
    ("edges", lambda x: x.edges, build_list_codec(FLOAT)),
    ("levels", lambda x: x.levels, build_list_codec(STRING)),
    ("spellings", lambda x: x.aliases, build_list_codec(STRING)),
    ("unknown_share", lambda x: x.missing_proportion, FLOAT),
    ("decimal", lambda x: x.decimal, build_optional_codec(STRING)),
    ("date_order", lambda x: x.date_order, build_optional_codec(STRING)),
    ("formatted", lambda x: x.is_formatted, BOOLEAN),
    ("percent", lambda x: x.has_percent_signs, BOOLEAN),
)
_FEATURES = RecordSchema(
    FeatureSetEncoder,
    ("each", lambda x: x.encoders, build_list_codec(_FEATURE)),
    ("width", lambda x: x.input_column_count, build_optional_codec(INTEGER)),
)
_TREE = RecordSchema(
    DecisionTree,
    ("leaves", lambda x: x.split_leaves, build_list_codec(INTEGER)),
    ("columns", lambda x: x.split_columns, build_list_codec(INTEGER)),
    ("moved", lambda x: x.split_codes, build_list_codec(ARRAY)),
    ("values", lambda x: x.leaf_values, ARRAY),
)
_CORRECTION = RecordSchema(
    FeatureCorrection,
    ("tables", lambda x: x.tables, build_list_codec(ARRAY)),
    ("trees", lambda x: x.trees, build_list_codec(_TREE)),
)

_SCALE_FIELD: Field[CalibrationMap] = ("scale", lambda x: x.scale, _SCALE)
_LOGISTIC_FIELDS: list[Field[LogisticMap | BetaMap | BinaryAffineMap]] = [
    _SCALE_FIELD,
    ("low", lambda x: x.low, ARRAY),
    ("high", lambda x: x.high, ARRAY),
    ("intercept", lambda x: x.intercept, ARRAY),
]
_TWO_SLOPE_FIELDS: list[Field[BetaMap | BinaryAffineMap]] = [
    *_LOGISTIC_FIELDS,
    ("left", lambda x: x.left_slope, ARRAY),
    ("right", lambda x: x.right_slope, ARRAY),
]
_STEP_FIELDS: list[Field[HistogramMap | StepFunction]] = [
    _SCALE_FIELD,
    ("starts", lambda x: x.starts, ARRAY),
    ("values", lambda x: x.values, ARRAY),
]
_MAP_RECORDS = (
    RecordSchema(LogisticMap, *_LOGISTIC_FIELDS, ("slope", lambda x: x.slope, ARRAY)),
    RecordSchema(
        BetaMap,
        *_TWO_SLOPE_FIELDS,
        ("floor", lambda x: x.floor, ARRAY),
        ("ceiling", lambda x: x.ceiling, ARRAY),
    ),
    RecordSchema(BinaryAffineMap, *_TWO_SLOPE_FIELDS),
    RecordSchema(
        LogitSpline,
        _SCALE_FIELD,
        ("knots", lambda x: x.knots, ARRAY),
        ("values", lambda x: x.values, ARRAY),
    ),
    RecordSchema(
        PiecewiseLinear,
        _SCALE_FIELD,
        ("knots", lambda x: x.knots, ARRAY),
        ("values", lambda x: x.values, ARRAY),
        ("bounded", lambda x: x.is_bounded, BOOLEAN),
    ),
    RecordSchema(HistogramMap, *_STEP_FIELDS),
    RecordSchema(StepFunction, *_STEP_FIELDS),
    RecordSchema(
        IntervalStepFunction,
        *_STEP_FIELDS,
        ("lower", lambda x: x.lower, ARRAY),
        ("upper", lambda x: x.upper, ARRAY),
    ),
    RecordSchema(
        SoftmaxMap,
        _SCALE_FIELD,
        ("slope", lambda x: x.slope, ARRAY),
        ("floor", lambda x: x.floor, FLOAT),
    ),
    RecordSchema(
        AffineSoftmaxMap,
        _SCALE_FIELD,
        ("max_gap", lambda x: x.max_logit_range, FLOAT),
        ("floor", lambda x: x.floor, FLOAT),
        ("normalised", lambda x: x.use_log_softmax, BOOLEAN),
        ("weights", lambda x: x.weights, ARRAY),
        ("biases", lambda x: x.biases, ARRAY),
    ),
    RecordSchema(
        AdjustedSoftmaxMap,
        _SCALE_FIELD,
        ("floor", lambda x: x.floor, FLOAT),
        ("slope", lambda x: x.slope, ARRAY),
        ("lowest", lambda x: x.min_log_probability, FLOAT),
        ("shares", lambda x: x.class_mean_probabilities, ARRAY),
        ("own_centre", lambda x: x.class_center, ARRAY),
        ("depth_centre", lambda x: x.row_mean_center, ARRAY),
        ("depth_unit", lambda x: x.row_mean_scale, ARRAY),
        ("centre", lambda x: x.pca_center, _OPTIONAL_ARRAY),
        ("axes", lambda x: x.principal_axes, _OPTIONAL_ARRAY),
        ("pair_limits", lambda x: x.interaction_limits, _OPTIONAL_ARRAY),
        ("shared", lambda x: x.shared_weights, ARRAY),
        ("per_class", lambda x: x.class_weights, ARRAY),
        ("smoothing", lambda x: x.smoothing, FLOAT),
        ("keep_top_class", lambda x: x.keep_top_class, BOOLEAN),
    ),
    RecordSchema(
        OneVsRestMap,
        _SCALE_FIELD,
        ("curves", lambda x: x.class_maps, _BINARY_MAP),
        ("seen", lambda x: x.fitted_mask, _OPTIONAL_ARRAY),
    ),
    RecordSchema(
        AffineLogitBinaryMap,
        _SCALE_FIELD,
        ("inner", lambda x: x.inner, _BINARY_MAP),
        ("slope", lambda x: x.slope, ARRAY),
        ("intercept", lambda x: x.intercept, ARRAY),
    ),
    RecordSchema(
        AffineLogitSoftmaxMap,
        _SCALE_FIELD,
        ("inner", lambda x: x.inner, MAP),
        ("slope", lambda x: x.slope, ARRAY),
        ("intercept", lambda x: x.intercept, ARRAY),
    ),
    RecordSchema(
        PerLabelMap,
        _SCALE_FIELD,
        ("inner", lambda x: x.inner, _BINARY_MAP),
        ("seen", lambda x: x.fitted_mask, _OPTIONAL_ARRAY),
    ),
    RecordSchema(
        PerSegmentMap,
        _SCALE_FIELD,
        ("inner", lambda x: x.inner, MAP),
        ("segments", lambda x: x.segments, _SEGMENTS),
        ("slopes", lambda x: x.slopes, ARRAY),
        ("intercepts", lambda x: x.intercepts, ARRAY),
        ("own", lambda x: x.segment_maps, build_list_codec(MAP)),
    ),
    RecordSchema(
        FeatureCorrectionMap,
        _SCALE_FIELD,
        ("inner", lambda x: x.inner, MAP),
        ("features", lambda x: x.features, _FEATURES),
        ("score", lambda x: x.score_encoder, _FEATURE),
        ("slope", lambda x: x.slope, ARRAY),
        ("intercept", lambda x: x.intercept, ARRAY),
        ("correction", lambda x: x.correction, _CORRECTION),
    ),
)
MAP_SCHEMAS: dict[str, RecordSchema[Any]] = {
    record.record_type.kind: record for record in _MAP_RECORDS
}
"""The schema of each map, by the value of its saved key "kind"."""
