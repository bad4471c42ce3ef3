"""Export of a calibration map as an ONNX model, by tracing its own functions with ndonnx."""

import json
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from calibrant.exceptions import ExportError, InvalidParameterError
from calibrant.export.graph import compute_graph_probabilities
from calibrant.numerics.arrays import Array, as_float
from calibrant.runtime.model import CalibrationModel
from calibrant.validation.categories import format_category
from calibrant.validation.errors import check_choice, check_integer_range, import_extra
from calibrant.validation.features import FeatureEncoder
from calibrant.validation.segments import SegmentEncoder

if TYPE_CHECKING:
    from onnx import ModelProto

_DEFAULT_OPSET = 21


def to_onnx(
    model: CalibrationModel,
    dtype: object,
    column_count: int | None,
    after: object = None,
    opset: int | None = None,
) -> ModelProto:
    """Export `model` for `column_count` score columns, by default as many as it was fitted to.

    See `Calibrator.to_onnx` for the other parameters.
    """
    ndx = import_extra("ndonnx", "onnx")
    from onnx import helper

    from calibrant.export.onnx import graph_ops

    dtype_name = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    if dtype is not None:
        check_choice("dtype", dtype_name, ("float64", "float32"))
    if opset is not None:
        check_integer_range("opset", opset, graph_ops.MIN_OPSET, graph_ops.MAX_OPSET)
    if after is None:
        proto = _trace_model(ndx, model, "float64" if dtype is None else dtype_name, column_count)
        proto = graph_ops.make_portable_model(proto, opset or _DEFAULT_OPSET)
    else:
        scorer = graph_ops.load_scoring_model(after, model)
        if column_count not in (None, scorer.column_count):
            raise InvalidParameterError(
                f"columns={column_count} does not match the output of the model in after=; omit it"
            )
        if dtype is None:
            dtype_name = "float64" if scorer.is_float64 else "float32"
        opset = opset or max(graph_ops.get_opsets(scorer.model).get("", 0), graph_ops.MIN_OPSET)
        proto = _trace_model(
            ndx, model, dtype_name, scorer.column_count, is_1d=scorer.column_count is None
        )
        proto = graph_ops.compose_models(scorer, graph_ops.make_portable_model(proto, opset))
    metadata = {entry.key: entry.value for entry in proto.metadata_props} | {
        "calibrant.classes": json.dumps(model.classes.tolist(), default=str),
        "calibrant.scale": model.scale.name,
        "calibrant.method": model.method,
    }
    helper.set_model_props(proto, metadata)
    return proto


def _trace_model(
    ndx: ModuleType,
    model: CalibrationModel,
    dtype_name: str,
    column_count: int | None,
    *,
    is_1d: bool = False,
) -> ModelProto:
    """Trace `model` on scores of shape (n, `column_count`), or of shape (n,) if `is_1d`."""
    if column_count is not None or is_1d:
        allowed_counts = (1, 2) if model.map.is_binary else (model.column_count,)
        check_choice("columns", 1 if is_1d else column_count, allowed_counts)
        model.read_scores(np.empty((0, column_count or 1)))
    else:
        is_1d = model.column_count == 1 and not model.map.is_multilabel

    float_type = getattr(ndx, dtype_name)
    shape = ("n",) if is_1d else ("n", column_count or model.column_count)
    x = ndx.argument(shape=shape, dtype=float_type)
    inputs, codes = {"scores": x}, None
    if (segments := model.segments) is not None:
        inputs["groups"] = ndx.argument(
            shape=("n",) if len(segments.by) == 1 else ("n", len(segments.by)),
            dtype=ndx.int64 if segments.is_integer else ndx.utf8,
        )
        codes = _encode_segments(ndx, segments, inputs["groups"])
    elif model.features:
        for feature in model.features.encoders:
            if feature.name in ("", "scores", "probabilities"):
                raise ExportError(
                    f"the feature name {feature.name!r} is reserved in the ONNX model; rename "
                    "that column, and fit again"
                )
            inputs[feature.name] = ndx.argument(
                shape=("n",), dtype=float_type if feature.is_ordered else ndx.utf8
            )
        code_columns = [
            _encode_feature(ndx, feature, inputs[feature.name])
            for feature in model.features.encoders
        ]
        codes = ndx.stack(code_columns, axis=1)

    with np.errstate(all="ignore"):
        onnx_map = model.map.transform_arrays(lambda _, array: ndx.asarray(array))
        p = compute_graph_probabilities(onnx_map, model.score_schema, x, x.dtype, codes)
        proto = ndx.build(inputs, {"probabilities": p})
    proto.producer_name = "calibrant"
    proto.graph.output[0].type.CopyFrom(proto.graph.input[0].type)  # inference loses the shape
    return proto


def _encode_feature(ndx: ModuleType, feature: FeatureEncoder, values: Array) -> Array:
    """Return the bin index of each float in `values`, or the level index of each string."""
    if feature.is_ordered and feature.levels:
        raise ExportError(
            f"the feature {feature.name!r} has {feature.levels[0]!r} among its {feature.kind}s, "
            "which a float input cannot represent; replace such words with numbers or missing "
            "values, and fit again"
        )
    if feature.is_ordered:
        x = as_float(values)
        return ndx.where(ndx.isfinite(x), feature.find_bins(x), feature.missing_code)
    level_by_alias = feature.category_index.build_alias_map(feature.aliases)
    code_by_alias = {alias: feature.code_by_level[level] for alias, level in level_by_alias.items()}
    code_by_alias |= dict.fromkeys(feature.missing_tokens, feature.missing_code)
    return ndx.extensions.static_map(values, code_by_alias, len(feature.levels))


def _encode_segments(ndx: ModuleType, segments: SegmentEncoder, groups: Array) -> Array:
    """Return each row's segment code, by looking up the columns of `groups` in sequence."""
    static_map = ndx.extensions.static_map
    # `prefix_codes` has the value that `codes` takes in each segment after the columns so far.
    codes, prefix_codes = 0, [0] * len(segments)
    for column, levels in enumerate(segments.category_indexes):
        index_by_level = {level: index for index, level in enumerate(levels.categories)}
        index_by_value: dict[object, int] = (
            {int(level): index for level, index in index_by_level.items()}
            if segments.is_integer
            else {
                alias: index_by_level[level]
                for alias, level in levels.build_alias_map(segments.aliases).items()
            }
        )
        values = groups if groups.ndim == 1 else groups[:, column]
        radix = len(index_by_level) + 1
        keys = [
            code * radix + index_by_level[format_category(names[column])]
            for code, names in zip(prefix_codes, segments.names, strict=True)
        ]
        code_by_key = {key: code for code, key in enumerate(keys)}
        level_indices = static_map(values, index_by_value or {0: 0}, len(index_by_level))
        codes = static_map(codes * radix + level_indices, code_by_key or {0: 0}, len(segments))
        prefix_codes = [code_by_key[key] for key in keys]
    return codes
