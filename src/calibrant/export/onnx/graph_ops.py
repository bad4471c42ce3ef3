"""ONNX graph transformations.

`make_portable_model` converts a traced graph to an opset that older runtimes load.
`load_scoring_model` reduces a user's model to its score output, and `compose_models` connects that
output to a calibrator's graph.

A user's model is validated by running it on synthetic rows, because its declared types are
unreliable: skl2onnx names an SVM's margins "probabilities", declares one column as two, and negates
some of them.
"""

import copy
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np
import onnx
from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    helper,
    numpy_helper,
)

from calibrant.exceptions import ExportError, InvalidParameterError
from calibrant.runtime.model import CalibrationModel
from calibrant.validation.errors import format_list, format_option, import_extra
from calibrant.validation.labels import is_same_label
from calibrant.validation.scales import PROBABILITY, ROW_SUM_TOLERANCE

MIN_OPSET = 17
MAX_OPSET = 28  # the highest that onnxruntime 1.32 loads; onnx itself defines later ones

_ML_DOMAIN = "ai.onnx.ml"
_SCORE_OUTPUT_NAMES = ("probabilities", "output_probability", "logits")
_FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_DYNAMIC_AXIS_SIZE = 16  # in the synthetic input


def get_opsets(model: ModelProto) -> dict[str, int]:
    """Return the opset version of each domain, with the default domain under ``""``.

    The default domain is also named "ai.onnx", and skl2onnx may list it twice.
    """
    return {
        "" if opset.domain == "ai.onnx" else opset.domain: opset.version
        for opset in model.opset_import
    }


def _set_opsets(model: ModelProto, versions: dict[str, int]) -> None:
    model.ClearField("opset_import")
    model.opset_import.extend(helper.make_opsetid(*entry) for entry in versions.items())


def _convert_opset(model: ModelProto, opset: int) -> ModelProto:
    """Convert the default domain of `model` to version `opset`. This may modify `model`."""
    versions = {"": opset} | get_opsets(model)
    _set_opsets(model, versions)
    return model if versions[""] == opset else onnx.version_converter.convert_version(model, opset)


def _get_subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _iter_input_names(node: NodeProto) -> Iterator[str]:
    """Yield the names of the values that `node` and its subgraphs read."""
    yield from node.input
    for graph in _get_subgraphs(node):
        yield from (output.name for output in graph.output)
        for inner_node in graph.node:
            yield from _iter_input_names(inner_node)


def _remove_unused_nodes(graph: GraphProto) -> None:
    """Remove the nodes and initializers of `graph` on which no output depends."""
    used_names, used_nodes = {output.name for output in graph.output}, []
    for node in reversed(graph.node):
        if used_names.intersection(node.output):
            used_names.update(filter(None, _iter_input_names(node)))
            used_nodes.append(node)
    unused_initializers = {tensor.name for tensor in graph.initializer} - used_names
    output_names = {name for node in used_nodes for name in node.output}
    fields: dict[str, list[object]] = {
        "node": [*reversed(used_nodes)],
        "initializer": [tensor for tensor in graph.initializer if tensor.name in used_names],
        "input": [value for value in graph.input if value.name not in unused_initializers],
        "value_info": [value for value in graph.value_info if value.name in output_names],
    }
    for field_name, entries in fields.items():
        graph.ClearField(field_name)
        getattr(graph, field_name).extend(entries)


def make_portable_model(model: ModelProto, opset: int) -> ModelProto:
    """Convert ndonnx's `model` to `opset`, replacing the operators and types of newer opsets."""
    nodes = [new_node for node in model.graph.node for new_node in _convert_node(node)]
    if opset < 18 and any(node.op_type == "BitwiseAnd" for node in nodes):
        nodes = _replace_bitwise_and(nodes)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    _remove_unused_nodes(model.graph)
    for entry in model.opset_import:
        entry.version = 2 if entry.domain == _ML_DOMAIN else entry.version
    model = _convert_opset(model, opset)
    model.ir_version = helper.find_min_ir_version_for(model.opset_import)
    return model


def _convert_node(node: NodeProto) -> list[NodeProto]:
    """Return nodes equivalent to `node`, without If or a LabelEncoder with tensor attributes."""
    if node.op_type == "LabelEncoder":
        return [_convert_label_encoder(node)]
    if node.op_type != "If":
        return [node]
    # ndonnx branches only to reduce an empty array, and a row of scores is never empty.
    branch = helper.get_node_attr_value(node, "else_branch")
    is_boolean = branch.output[0].type.tensor_type.elem_type == TensorProto.BOOL
    nodes = []
    for inner_node in branch.node:
        needs_cast = is_boolean and inner_node.op_type in ("ReduceMin", "ReduceMax")
        nodes += _convert_boolean_reduction(inner_node) if needs_cast else _convert_node(inner_node)
    return [*nodes, helper.make_node("Identity", [branch.output[0].name], node.output)]


def _convert_boolean_reduction(reduction: NodeProto) -> list[NodeProto]:
    """Run `reduction` on int32, since opsets before 20 cannot reduce booleans."""
    input_name, output_name = reduction.input[0], reduction.output[0]
    reduction.input[0], reduction.output[0] = f"{output_name}_all", f"{output_name}_one"
    return [
        helper.make_node("Cast", [input_name], [reduction.input[0]], to=TensorProto.INT32),
        reduction,
        helper.make_node("Cast", [reduction.output[0]], [output_name], to=TensorProto.BOOL),
    ]


def _replace_bitwise_and(nodes: list[NodeProto]) -> list[NodeProto]:
    """Replace each BitwiseAnd of two bytes with a table lookup, since opset 17 lacks it."""
    byte_values = np.arange(256, dtype=np.uint8)
    constants: dict[str, np.ndarray] = {
        "and_table": (byte_values[:, None] & byte_values).ravel(),
        "and_width": np.array(256, np.int32),
    }
    result = [
        helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))
        for name, value in constants.items()
    ]
    for node in nodes:
        if node.op_type != "BitwiseAnd":
            result.append(node)
            continue
        a, b, offset, index = (f"{node.output[0]}_{name}" for name in ("a", "b", "row", "place"))
        result += [
            helper.make_node("Cast", node.input[:1], [a], to=TensorProto.INT32),
            helper.make_node("Cast", node.input[1:], [b], to=TensorProto.INT32),
            helper.make_node("Mul", [a, "and_width"], [offset]),
            helper.make_node("Add", [offset, b], [index]),
            helper.make_node("Gather", ["and_table", index], node.output),
        ]
    return result


def _convert_label_encoder(encoder: NodeProto) -> NodeProto:
    """Convert a LabelEncoder to version 2, whose attributes are lists instead of tensors."""
    keys, values, default = (
        numpy_helper.to_array(helper.get_node_attr_value(encoder, f"{name}_tensor")).ravel()
        for name in ("keys", "values", "default")
    )
    return helper.make_node(
        "LabelEncoder",
        encoder.input,
        encoder.output,
        domain=_ML_DOMAIN,
        values_int64s=values.tolist(),
        default_int64=int(default[0]),
        keys_int64s=keys.tolist() if keys.dtype.kind == "i" else None,
        keys_strings=None if keys.dtype.kind == "i" else keys.tolist(),
    )


@dataclass(frozen=True)
class ScoringModel:
    """An ONNX model whose only output is the scores."""

    model: ModelProto
    is_float64: bool
    """True if the scores are float64."""
    column_count: int | None
    """The number of columns that the calibrator receives, or None for shape (n,)."""
    column_indices: list[int] | None
    """The columns to select from the output, or None for all of them in order."""


def load_scoring_model(source: object, calibrator: CalibrationModel) -> ScoringModel:
    """Load the ONNX model `source`, and validate its score output against `calibrator`."""
    model = _load_model(source)
    if not model.graph.output:
        raise InvalidParameterError(
            f"{format_option('after')} is not an ONNX model, or has no outputs"
        )
    if any(entry.key == "calibrant.method" for entry in model.metadata_props):
        raise InvalidParameterError(
            f"the model in {format_option('after')} is already calibrated; pass the original model"
        )
    if (opset := get_opsets(model).get("", 0)) > MAX_OPSET:
        raise ExportError(
            f"{format_option('after')} has opset {opset}, but onnxruntime loads at most "
            f"{MAX_OPSET}; export the model with opset {MAX_OPSET} or lower"
        )
    output = _find_score_output(model)
    labels = _find_class_labels(model)
    scores, predictions = _run_on_synthetic_input(model, output.name)
    model.graph.ClearField("output")
    model.graph.output.append(output)
    _remove_unused_nodes(model.graph)

    column_count, column_indices = _infer_column_count(output, scores, calibrator), None
    _check_scale(calibrator, scores, _find_final_operator(model, output.name))
    classes = calibrator.classes.tolist()
    order = [
        index
        for class_label in classes
        for index, label in enumerate(labels)
        if is_same_label(class_label, label)
    ]
    is_permuted = len(order) == len(labels) == len(classes) and order != sorted(order)
    is_margin = (
        calibrator.column_count == 1
        and calibrator.scale.base is not PROBABILITY
        and len(labels) == 2
    )
    if is_permuted and (is_margin or column_count in (None, 1)):
        raise ExportError(
            f"the model's positive class is {labels[1]!r}, but the calibrator's is "
            f"{classes[1]!r}; fit the calibrator with {format_option('pos_label', labels[1])}"
        )
    if is_margin and column_count == 2:
        column_count, column_indices = 1, [_find_margin_column(scores, predictions, labels[1])]
    elif is_permuted:
        column_indices = order
    is_float64 = output.type.tensor_type.elem_type == TensorProto.DOUBLE
    return ScoringModel(model, is_float64, column_count, column_indices)


def _load_model(source: object) -> ModelProto:
    """Return a copy of the ONNX model `source`, which may also be its bytes or its path."""
    source = getattr(source, "model_proto", source)  # unwrap the result of torch.onnx.export
    if isinstance(source, ModelProto):
        return copy.deepcopy(source)
    if not isinstance(source, bytes | str | os.PathLike):
        raise InvalidParameterError(
            f"{format_option('after')} must be an ONNX model, its bytes or its path, got "
            f"{type(source).__name__}; convert it with torch.onnx.export or skl2onnx first"
        )
    from google.protobuf.message import DecodeError

    try:
        return (
            onnx.load_from_string(source)
            if isinstance(source, bytes)
            else onnx.load(source, "protobuf")
        )
    except DecodeError:
        raise InvalidParameterError(
            f"{format_option('after')} is not an ONNX model: it cannot be parsed as protobuf"
        ) from None


def _find_score_output(model: ModelProto) -> ValueInfoProto:
    """Return the only float output, or the one with a conventional name.

    If that output is produced by skl2onnx's ZipMap, return the ZipMap's input instead.
    """
    zip_maps = {node.output[0]: node for node in model.graph.node if node.op_type == "ZipMap"}
    outputs = [
        output
        for output in model.graph.output
        if output.name in zip_maps or output.type.tensor_type.elem_type in _FLOAT_TYPES
    ]
    outputs = [output for output in outputs if output.name in _SCORE_OUTPUT_NAMES] or outputs
    if len(outputs) != 1:
        raise ExportError(
            "cannot identify the scores among the model's outputs "
            f"{format_list([output.name for output in model.graph.output])}; name the score "
            "output 'logits' or 'probabilities'"
        )
    if (zip_map := zip_maps.get(outputs[0].name)) is None:
        return outputs[0]
    shape = [None, len(_get_node_labels(zip_map))]
    return helper.make_tensor_value_info(zip_map.input[0], TensorProto.FLOAT, shape)


def _get_node_labels(node: NodeProto) -> list[int | str]:
    """Return the values of the ``classlabels_*`` attributes of `node`."""
    return [
        label
        for attribute in node.attribute
        if attribute.name.startswith("classlabels_")
        for label in [*attribute.ints, *map(bytes.decode, attribute.strings)]
    ]


def _find_class_labels(model: ModelProto) -> list[int | str]:
    """Return the class of each score column, which skl2onnx stores and torch does not, or []."""
    for tensor in model.graph.initializer:
        if tensor.name == "classes":
            return list(numpy_helper.to_array(tensor).ravel().tolist())
    return next(filter(None, map(_get_node_labels, reversed(model.graph.node))), [])


def _find_final_operator(model: ModelProto, value_name: str) -> str:
    """Return the type of the operator that computes `value_name`, skipping casts and reshapes."""
    for node in reversed(model.graph.node):
        if value_name in node.output:
            if node.op_type not in ("Identity", "Cast", "Squeeze", "Reshape", "Flatten"):
                return str(node.op_type)
            value_name = node.input[0]
    return ""


def _run_on_synthetic_input(
    model: ModelProto, score_name: str
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Return the scores and predicted labels for synthetic rows; each is None if unavailable."""
    if sys.version_info >= (3, 15) and find_spec("onnxruntime") is None:
        raise ImportError(
            f"{format_option('after')} needs onnxruntime to validate the model, and the [onnx] "
            "extra installs it only on Python 3.14; run this export on Python 3.14"
        )
    onnxruntime = import_extra("onnxruntime", "onnx")
    model, rng = copy.deepcopy(model), np.random.default_rng(0)
    for node in model.graph.node:
        for attribute in node.attribute:
            if node.op_type == "OneHotEncoder" and attribute.name == "zeros":
                attribute.i = 1  # encode an unknown category as zeros instead of failing
    output_names = [output.name for output in model.graph.output]
    if score_name not in output_names:
        model.graph.output.append(ValueInfoProto(name=score_name))
    label_names = [name for name in output_names if name in ("label", "output_label")]

    def generate_input(value_info: ValueInfoProto) -> np.ndarray:
        tensor_type = value_info.type.tensor_type
        shape = [axis.dim_value or _DYNAMIC_AXIS_SIZE for axis in tensor_type.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
        if tensor_type.elem_type in _FLOAT_TYPES:
            return rng.standard_normal(shape).astype(dtype)
        return np.full(shape, "a" if tensor_type.elem_type == TensorProto.STRING else 1, dtype)

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    try:
        inputs = {
            value.name: generate_input(value)
            for value in model.graph.input
            if value.name not in initializer_names
        }
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        scores, *predictions = session.run([score_name, *label_names], inputs)
    except Exception:  # onnxruntime's errors have no common base class
        return None, None
    return scores if np.isfinite(scores).all() else None, predictions[0] if predictions else None


def _infer_column_count(
    output: ValueInfoProto, scores: np.ndarray | None, calibrator: CalibrationModel
) -> int | None:
    """Validate the shape of the score output, and return its column count, or None if it is 1-D."""
    declared_shape = tuple(
        axis.dim_value or calibrator.column_count for axis in output.type.tensor_type.shape.dim
    )
    row_shape = (declared_shape if scores is None else scores.shape)[1:]
    allowed_shapes = [(), (1,), (2,)] if calibrator.map.is_binary else [(calibrator.column_count,)]
    if row_shape not in allowed_shapes:
        raise ExportError(
            f"the model outputs scores of shape {('n', *row_shape)}, but the calibrator expects "
            f"{('n', calibrator.column_count)}; fit it to this model's scores"
        )
    return row_shape[0] if row_shape else None


def _check_scale(
    calibrator: CalibrationModel, scores: np.ndarray | None, final_operator: str
) -> None:
    """Raise ExportError if `scores` or `final_operator` contradict the scale of `calibrator`."""
    in_unit_interval = scores is not None and bool(PROBABILITY.is_valid(scores).all())
    if calibrator.scale is PROBABILITY:
        if final_operator in ("Gemm", "LogSoftmax") or not (scores is None or in_unit_interval):
            raise ExportError(
                "the calibrator was fitted to probabilities, but the model outputs other scores; "
                "append its softmax or sigmoid to the model, or fit to the scores that it outputs"
            )
        return
    rows_sum_to_one = (
        scores is not None
        and in_unit_interval
        and scores.ndim == 2
        and scores.shape[1] > 1
        and np.abs(scores.sum(axis=1) - 1).max() < ROW_SUM_TOLERANCE
    )
    distribution = calibrator.score_schema.distribution
    fitted_in_unit_interval = (
        distribution is not None and PROBABILITY.is_valid(np.array(distribution.quantiles)).all()
    )
    is_probability = rows_sum_to_one or final_operator in ("Softmax", "Sigmoid")
    if is_probability and not fitted_in_unit_interval:
        raise ExportError(
            f"the calibrator was fitted on the {calibrator.scale.name} scale, but the model "
            "outputs probabilities; fit to those, or export the model without its final "
            "activation (in skl2onnx, with the option raw_scores)"
        )


def _find_margin_column(
    scores: np.ndarray | None, predictions: np.ndarray | None, positive_label: object
) -> int:
    """Return which of skl2onnx's two columns, d and −d, is the ``decision_function``."""
    if scores is not None and predictions is not None and np.allclose(scores[:, 0], -scores[:, 1]):
        for column in (1, 0):
            if np.array_equal(scores[:, column] > 0, predictions.ravel() == positive_label):
                return column
    raise ExportError(
        "the calibrator expects one score column, but the model outputs two and neither is "
        "identifiable as the margin; fit it to both columns of the ONNX model's output"
    )


def compose_models(scorer: ScoringModel, calibrator: ModelProto) -> ModelProto:
    """Connect the output of `scorer` to the score input of `calibrator`.

    The result has the scorer's inputs plus any segments or features, and outputs "probabilities".
    """
    versions = get_opsets(calibrator)
    model = _convert_scoring_model_opset(scorer.model, versions[""])
    graph, calibrator_graph = model.graph, calibrator.graph
    input_names = {value.name for value in graph.input}
    if "probabilities" in input_names:
        raise ExportError(
            "the model has an input named 'probabilities', which is reserved for the output; "
            "rename it"
        )
    score_input, *covariate_inputs = calibrator_graph.input
    public_names = {"probabilities", *(value.name for value in covariate_inputs)} - input_names

    # Prefix the internal names of each graph, to prevent collisions.
    _rename_values(graph, lambda name: name if name in input_names else f"model/{name}")
    _rename_values(
        calibrator_graph, lambda name: name if name in public_names else f"calibrator/{name}"
    )
    source = graph.output[0].name
    if scorer.column_indices is not None:
        indices = numpy_helper.from_array(np.array(scorer.column_indices, np.int64), "join/columns")
        graph.initializer.append(indices)
        graph.node.append(helper.make_node("Gather", [source, indices.name], ["join/x"], axis=1))
        source = "join/x"
    dtype = score_input.type.tensor_type.elem_type
    graph.node.append(helper.make_node("Cast", [source], [score_input.name], to=dtype))
    graph.node.extend(calibrator_graph.node)
    graph.initializer.extend(calibrator_graph.initializer)
    graph.input.extend(covariate_inputs)
    graph.ClearField("output")
    graph.output.extend(calibrator_graph.output)

    opsets = get_opsets(model)
    opsets |= {domain: max(version, opsets.get(domain, 0)) for domain, version in versions.items()}
    _set_opsets(model, opsets)
    model.ir_version = max(model.ir_version, calibrator.ir_version)
    return model


def _convert_scoring_model_opset(model: ModelProto, opset: int) -> ModelProto:
    """Convert a user's `model` to `opset`, or raise ExportError."""
    source_opset = get_opsets(model).get("")
    try:
        if model.functions and source_opset != opset:
            raise RuntimeError("the version converter would drop the model's functions")
        return _convert_opset(model, opset)
    except RuntimeError as error:
        raise ExportError(
            f"the model cannot be converted from opset {source_opset} to {opset}; export it at "
            f"opset {opset}, or omit {format_option('opset')}"
        ) from error


def _rename_values(graph: GraphProto, rename: Callable[[str], str]) -> None:
    """Apply `rename` in place to each value name and node name in `graph` and its subgraphs."""
    initializers = [*graph.initializer, *(tensor.values for tensor in graph.sparse_initializer)]
    for value in (*graph.input, *graph.output, *graph.value_info, *initializers):
        value.name = rename(value.name)
    for node in graph.node:
        node.name = node.name and rename(node.name)
        node.input[:] = [name and rename(name) for name in node.input]  # "" is an omitted input
        node.output[:] = [name and rename(name) for name in node.output]
        for subgraph in _get_subgraphs(node):
            _rename_values(subgraph, rename)
