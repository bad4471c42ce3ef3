"""Inference of the class of each score column, and the encoding of labels to match.

`encode_labels` is the entry point. It converts labels to outcomes in [0, 1], to column indices,
or to class probabilities.
"""

import re
from itertools import compress
from numbers import Real

import numpy as np

from calibrant.exceptions import (
    AmbiguousInputError,
    InvalidInputError,
    InvalidParameterError,
    RowError,
)
from calibrant.numerics.arrays import Array, to_numpy
from calibrant.validation.categories import NUMBER_PATTERN
from calibrant.validation.column_names import (
    is_named_for_label,
    is_negative_class_name,
    match_label_columns,
    match_labels_to_columns,
)
from calibrant.validation.constants import MISSING_VALUE_CODES
from calibrant.validation.containers import as_float_array, as_label_array
from calibrant.validation.errors import (
    build_row_error,
    format_list,
    format_option,
    format_predicted_class_hint,
    format_value,
)
from calibrant.validation.labels import (
    EncodedLabels,
    LabelSpec,
    UniqueLabels,
    compute_label_range,
    encode_boolean_labels,
    encode_numeric_outcomes,
    find_missing_label_markers,
    infer_binary_column_order,
    is_one_vs_rest,
    is_same_label,
)
from calibrant.validation.options import CLI_MODE, Label
from calibrant.validation.scales import check_row_sums

_MISSING_CLASS_CODES = (*MISSING_VALUE_CODES, 99, 255)  # 255 marks unlabeled pixels


def encode_labels(y: np.ndarray, scores: Array, spec: LabelSpec) -> EncodedLabels:
    """Encode `y` to match the columns of `scores`.

    With two classes, `y` becomes the outcome of the second class. With more, it becomes column
    indices, or keeps shape (n, k) if the labels are soft.
    """
    column_count = 1 if scores.ndim == 1 else scores.shape[1]
    class_count = max(column_count, 2)
    classes = _validate_classes(spec, column_count, class_count)
    if classes is None and y.ndim == 2 and column_count == 1 and len(spec.label_names or ()) == 2:
        classes = _infer_one_hot_classes(spec.label_names or [], spec.pos_label)

    if y.ndim == 2:
        labels = _encode_label_matrix(as_float_array(y, "y"), class_count, classes, spec)
    elif classes is not None:
        labels = _encode_with_classes(y, classes)
    elif column_count == 1:
        labels = _encode_for_single_score(y, spec.pos_label, (spec.score_names or [None])[0])
    else:
        labels = _encode_for_score_columns(y, scores, spec)
    _check_pos_label(labels, spec, column_count)
    return labels


def _validate_classes(spec: LabelSpec, column_count: int, class_count: int) -> np.ndarray | None:
    """Return `spec.classes` as an array, checking the options against the score columns."""
    classes = None if spec.classes is None else np.asarray(spec.classes, object).ravel().tolist()
    if classes is not None and not len(classes) == len(set(classes)) == class_count:
        raise InvalidParameterError(
            f"classes must list {class_count} distinct labels in column order, got "
            + format_list(classes)
        )
    if spec.pos_label is not None and class_count > 2:
        raise InvalidParameterError(
            f"{format_option('pos_label')} requires two classes, but scores has {class_count} "
            f"columns; use {format_option('classes')} instead"
        )
    if classes is None:
        return None
    class_array = as_label_array(classes)
    classes, names = class_array.tolist(), spec.score_names
    if column_count > 1 and names is not None and set(classes) == set(names) and classes != names:
        raise InvalidParameterError(
            f"{format_option('classes', classes)} conflicts with the order of the score columns "
            f"{format_list(names)}; omit classes, or reorder the columns to match"
        )
    return class_array


def _check_pos_label(labels: EncodedLabels, spec: LabelSpec, column_count: int) -> None:
    """Raise unless `spec.pos_label` is the second class, or verifiably the first of two columns."""
    if (pos_label := spec.pos_label) is None:
        return
    first_class, second_class = classes = labels.classes.tolist()
    if is_same_label(second_class, pos_label):
        return
    option = format_option("pos_label", pos_label)
    if not is_same_label(first_class, pos_label):
        raise InvalidParameterError(f"{option} is not one of the classes {format_list(classes)}")
    if column_count == 1:
        raise InvalidParameterError(
            f"{option} is the first class, but a single score column refers to the second class, "
            f"{format_value(second_class)}; pass {format_option('classes', classes[::-1])}"
        )
    if labels.source != "explicit" and infer_binary_column_order(spec.score_names) is None:
        raise AmbiguousInputError(
            f"{option} does not determine which score column belongs to that class; pass "
            f"{format_option('classes', classes)} for the first column, or "
            f"{format_option('classes', classes[::-1])} for the second"
        )


def _encode_with_classes(y: np.ndarray, classes: np.ndarray) -> EncodedLabels:
    """Encode 1-D labels against explicit `classes`."""
    order = classes.tolist()
    if is_one_vs_rest(order):
        return _encode_one_vs_rest(UniqueLabels.from_array(y), order[1])
    if order in ([0, 1], [1, 0]) and (outcomes := encode_numeric_outcomes(y)) is not None:
        return EncodedLabels(
            (outcomes if order == [0, 1] else outcomes.swap_classes()).y, classes, "explicit"
        )
    unique_labels = UniqueLabels.from_array(y)
    unique_labels.check_missing_codes(set(_MISSING_CLASS_CODES).difference(order))
    return EncodedLabels(unique_labels.to_class_indices(order), classes, "explicit")


def _encode_label_matrix(
    y: np.ndarray, class_count: int, classes: np.ndarray | None, spec: LabelSpec
) -> EncodedLabels:
    """Encode one-hot or soft labels, matched to the score columns by name or else by position."""
    if y.shape[1] != class_count:
        raise InvalidInputError(
            f"y has {y.shape[1]} columns, but there are {class_count} classes; pass one column "
            "per class"
        )
    low, high = compute_label_range(y)
    if low < 0 or high > 1:
        raise build_row_error(
            "y",
            y,
            (y < 0) | (y > 1),
            "{} is outside [0, 1]; pass one-hot labels or class probabilities"
            + _format_multilabel_hint(),
        )
    check_row_sums(
        y,
        "y",
        "each row must be one-hot or contain class probabilities" + _format_multilabel_hint(),
    )
    is_explicit = classes is not None
    names, class_names = spec.label_names, spec.score_names if classes is None else classes.tolist()
    if (
        names is not None
        and class_names is not None
        and len(class_names) == class_count
        and (order := match_label_columns(class_names, names))
    ):
        y, names, is_explicit = y[:, order], [names[index] for index in order], True
    if classes is None:
        classes = (
            as_label_array(names)
            if names is not None and len(set(names)) == class_count
            else np.arange(class_count)
        )
    if np.count_nonzero(y) == len(y):
        return EncodedLabels(y.argmax(axis=1), classes).mark_explicit(is_explicit)
    y = y / y.sum(axis=1, keepdims=True, dtype=float)
    return EncodedLabels(y[:, 1] if class_count == 2 else y, classes).mark_explicit(is_explicit)


def _format_multilabel_hint() -> str:
    """Return the advice for a label matrix that may be multilabel. The commands detect one."""
    if CLI_MODE.get():
        return ""
    return ". For multilabel data, fit PerLabel(calibrator), and evaluate one column at a time"


def _infer_one_hot_classes(names: list[Label], pos_label: Label) -> np.ndarray:
    """Order the `names` of two label columns as [negative, positive], for a single score."""
    is_positive = [is_same_label(name, pos_label) for name in names]
    if not any(is_positive) and pos_label is None:
        is_positive = [code == 1 for code in infer_binary_column_order(names) or ()]
    if sum(is_positive) != 1:
        raise AmbiguousInputError(
            f"cannot infer the positive class from the columns of y, {format_list(names)}; pass "
            f"the class that the score predicts as {format_option('pos_label')}"
        )
    return as_label_array(names if is_positive[1] else names[::-1])


def _encode_for_single_score(y: np.ndarray, pos_label: Label, score_name: Label) -> EncodedLabels:
    """Encode `y` with the positive class from `pos_label`, `score_name` or convention."""
    outcomes = encode_numeric_outcomes(y)
    if outcomes is not None and pos_label is None:
        # The name is inconclusive: "p0" may number a model, and "p_no_show" may predict label 1.
        if is_negative_class_name(score_name):
            return outcomes._replace(source="conflicting")
        return outcomes
    if outcomes is not None and pos_label in (0, 1):
        return (outcomes if pos_label == 1 else outcomes.swap_classes()).mark_explicit()

    unique_labels = UniqueLabels.from_array(y)
    name_matches = [
        value
        for value in unique_labels.values
        if isinstance(value, str) and score_name and is_named_for_label(score_name, value)
    ]
    positive_class = name_matches[0] if pos_label is None and name_matches else pos_label
    labels = encode_boolean_labels(unique_labels, positive_class)
    if labels is None and len(unique_labels.values) > 2:
        if pos_label is None:
            raise _build_multiclass_error(unique_labels)
        _check_pos_label_occurs(unique_labels.values, pos_label)
        return _encode_one_vs_rest(unique_labels, pos_label)
    labels = labels or _encode_binary(unique_labels, positive_class)
    if (
        positive_class is None
        and score_name
        and (
            is_negative_class_name(score_name) or is_named_for_label(score_name, labels.classes[0])
        )
    ):
        return labels._replace(source="conflicting")
    return labels.mark_explicit(pos_label is not None)


def _encode_binary(unique_labels: UniqueLabels, pos_label: Label) -> EncodedLabels:
    """Encode at most two labels. Of two numbers, the larger is positive by default."""
    values = unique_labels.values
    if pos_label is None:
        if len(values) == 1:
            raise InvalidInputError(
                f"y has only one class, {format_list(values)}; both classes are required"
            )
        if not isinstance(values[0], Real):
            raise AmbiguousInputError(
                f"cannot infer the positive class from the labels of y, {format_list(values)}; "
                f"pass the class that the score predicts as {format_option('pos_label')}"
            )
        if values != [-1, 1]:
            unique_labels.check_missing_codes(
                MISSING_VALUE_CODES, f"pass {format_option('pos_label')}"
            )
        pos_label = values[1]
    _check_pos_label_occurs(values, pos_label)
    codes = [int(is_same_label(value, pos_label)) for value in values]
    negative_class = values[codes.index(0)] if 0 in codes else None
    return EncodedLabels(unique_labels.encode(codes), as_label_array([negative_class, pos_label]))


def _encode_one_vs_rest(unique_labels: UniqueLabels, pos_label: Label) -> EncodedLabels:
    """Encode `pos_label` as 1 and all other labels as 0."""
    y, values = unique_labels.y, unique_labels.values
    codes = [int(is_same_label(value, pos_label)) for value in values]
    markers = _find_unlabeled_markers([*values, pos_label])
    for value in compress(values, np.logical_not(codes)):
        if str(value).strip().casefold() == str(pos_label).strip().casefold():
            reason = f"may be a variant of the positive label {format_value(pos_label)}"
        elif value in markers and value not in (-1, 99):  # those often mean "other"
            reason = "is a common missing-value code"
        elif pos_label in (0, 1) and isinstance(value, float) and 0 < value < 1:
            reason = f"may be a proportion, but y has the classes {format_list(values)}"
        else:
            continue
        raise build_row_error(
            "y", y, y == value, f"{{}} {reason}; correct or drop such rows, or rename that class"
        )
    return EncodedLabels(
        unique_labels.encode(codes), as_label_array([f"not {pos_label}", pos_label]), "explicit"
    )


def _check_pos_label_occurs(values: list[Label], pos_label: Label) -> None:
    """Raise if there are several `values`, and none is `pos_label`."""
    if len(values) > 1 and not any(is_same_label(value, pos_label) for value in values):
        raise InvalidParameterError(
            f"{format_option('pos_label', pos_label)} is not in y; expected one of "
            + format_list(values)
        )


def _find_unlabeled_markers(values: list[Label]) -> list[Label]:
    """Return the missing-value codes among `values`, except those in a run of class numbers."""
    codes = [
        code
        for code in _MISSING_CLASS_CODES
        if code in values and code - 1 not in values and code + 1 not in values
    ]
    return [*codes, *find_missing_label_markers(values)]


def _find_surplus_label_rows(unique_labels: UniqueLabels, class_count: int) -> np.ndarray:
    """Return a mask of the rows of the label that is least likely among `class_count` classes.

    That is the rarest label. If the labels include all 0-based or all 1-based column indices, it is
    the rarest of the others. A marker of unlabeled rows raises RowError.
    """
    values = unique_labels.values
    unique_labels.check_missing_codes(_find_unlabeled_markers(values))
    index_ranges = [range(base, base + class_count) for base in (0, 1)]
    index_sets = [set(indices) for indices in index_ranges if set(values).issuperset(indices)]
    is_index = [bool(index_sets) and all(value in s for s in index_sets) for value in values]
    codes = unique_labels.to_class_indices(values)
    row_counts = np.where(is_index, np.inf, np.bincount(codes))
    return np.asarray(codes == np.flatnonzero(row_counts == row_counts.min())[-1])


def _build_multiclass_error(unique_labels: UniqueLabels) -> RowError:
    """Build the error for more than two labels with a single score, at the likeliest wrong row."""
    y, values = unique_labels.y, unique_labels.values
    is_invalid = _find_surplus_label_rows(unique_labels, 2)
    if all(isinstance(value, Real) for value in values) and len(values) > 3:
        is_invalid = (y < 0) | (y > 1)  # some value is, or the labels would be soft
    return build_row_error(
        "y",
        y,
        is_invalid,
        f"{{}} is one of more than two classes ({format_list(values)}), but there is one score "
        "per row; correct the labels, or pass one score column per class. If the score is the "
        f"confidence in a predicted class, {format_predicted_class_hint()}. If it predicts one "
        f"class against all others, pass that class as {format_option('pos_label')}",
    )


def _encode_for_score_columns(y: np.ndarray, scores: Array, spec: LabelSpec) -> EncodedLabels:
    """Encode `y` by the first rule that applies: binary values, names, sort order or indices."""
    column_count = scores.shape[1]
    if column_count == 2 and (labels := _encode_by_binary_value(y, spec.score_names)) is not None:
        return labels
    unique_labels = UniqueLabels.from_array(y)
    values = unique_labels.values
    if (labels := _encode_by_name(unique_labels, spec.score_names)) is not None:
        return labels
    if len(values) == column_count:
        return _encode_by_sort_order(unique_labels, spec.category_order)
    if column_count == 2 and (labels := encode_boolean_labels(unique_labels, None)) is not None:
        return labels
    if len(values) < column_count:
        return _encode_as_column_indices(unique_labels, scores, spec.allow_missing_classes)
    raise build_row_error(
        "y",
        y,
        _find_surplus_label_rows(unique_labels, column_count),
        f"{{}} is one of {len(values)} labels ({format_list(values)}), but scores has "
        f"{column_count} columns; correct the labels, or pass one score column per class",
    )


def _encode_by_binary_value(y: np.ndarray, names: list[Label] | None) -> EncodedLabels | None:
    """Encode `y` for two columns if it is in [0, 1], or if it and `names` are boolean words."""
    order = infer_binary_column_order(names)
    if (labels := encode_numeric_outcomes(y)) is not None:
        # "p_positive" does not prove which label it predicts, and "p_0", "p_1" may only enumerate
        # the columns. Only the order "p_1", "p_0" is conclusive.
        labels = labels.mark_explicit(match_labels_to_columns([0, 1], names) == [1, 0])
    elif (
        order is not None
        and (labels := encode_boolean_labels(UniqueLabels.from_array(y), None)) is not None
    ):
        labels = labels.mark_explicit(
            match_labels_to_columns(labels.classes.tolist(), names) is not None
        )
    return labels.swap_classes() if labels is not None and order == [1, 0] else labels


def _encode_by_name(unique_labels: UniqueLabels, names: list[Label] | None) -> EncodedLabels | None:
    """Encode each label as the index of the column that is named after it, if all have one."""
    values = unique_labels.values
    if (
        names is None
        or len(values) > len(names)
        or (indices := match_labels_to_columns(values, names)) is None
    ):
        return None
    label_by_index = dict(zip(indices, values, strict=True))
    classes = [label_by_index.get(index, name) for index, name in enumerate(names)]
    # Ascending numbers in the names may only enumerate the columns, as in "probs[0]".
    is_enumeration = not isinstance(values[0], str) and indices == sorted(indices)
    return EncodedLabels(
        unique_labels.encode(indices),
        as_label_array(classes),
        "convention" if is_enumeration else "explicit",
    )


def _encode_by_sort_order(
    unique_labels: UniqueLabels, category_order: list[Label] | None
) -> EncodedLabels:
    """Assign k labels to k columns in `category_order`, or else in sorted order.

    Numeric strings are sorted by value. scikit-learn sorts them lexicographically, so that order
    is returned as the alternative.
    """
    order = values = unique_labels.values
    k, is_text = len(values), isinstance(values[0], str)
    if not is_text and np.ptp(np.array(values, float)) >= k and values != [-1, 1]:
        unique_labels.check_missing_codes(_MISSING_CLASS_CODES, f"pass {format_option('classes')}")
    if category_order is not None:
        order = [label for label in category_order if label in values]
    elif is_text and all(re.fullmatch(NUMBER_PATTERN, value) for value in values):
        order = sorted(values, key=float)
    return EncodedLabels(
        unique_labels.to_class_indices(order),
        as_label_array(order),
        "convention" if values == list(range(k)) else "inferred",
        None if order == values else np.argsort(sorted(range(k), key=order.__getitem__)).tolist(),
    )


def _encode_as_column_indices(
    unique_labels: UniqueLabels, scores: Array, allow_missing_classes: bool
) -> EncodedLabels:
    """Encode fewer labels than columns. The labels must be 0-based or 1-based column indices."""
    values, k = unique_labels.values, scores.shape[1]
    if all(isinstance(value, Real) and value == round(value) for value in values):
        base = 0 if values[0] == 0 else 1 if values[-1] == k else None
        if base is None:
            base = _infer_index_base(unique_labels.y, scores, allow_missing_classes)
        if base is not None and base <= values[0] and values[-1] < k + base:
            codes = unique_labels.encode([int(value) - base for value in values])
            return EncodedLabels(codes, np.arange(base, k + base), "convention")
    unique_labels.check_missing_codes(
        _find_unlabeled_markers(values), f"pass {format_option('classes')}"
    )
    raise AmbiguousInputError(
        f"y has only {len(values)} of {k} classes ({format_list(values)}), so their score columns "
        f"cannot be inferred; list the classes in column order with {format_option('classes')}"
    )


def _infer_index_base(y: np.ndarray, scores: Array, allow_missing_classes: bool) -> int | None:
    """Infer whether labels that include neither 0 nor k are 0-based or 1-based, or return None.

    A base is accepted if its top-1 accuracy is significantly higher, and the class that it leaves
    without rows is rarely predicted. With `allow_missing_classes`, the base is 0 unless the
    accuracy significantly favors 1.
    """
    predictions = to_numpy(scores).argmax(axis=1)
    match_counts = [np.count_nonzero(predictions + base == y) for base in (0, 1)]
    base = int(np.argmax(match_counts))
    is_significant = abs(match_counts[0] - match_counts[1]) > 4 * sum(match_counts) ** 0.5
    if allow_missing_classes and not (is_significant and base == 1):
        return 0
    absent_column = base * (scores.shape[1] - 1)
    return base if is_significant and np.mean(predictions == absent_column) < 0.05 else None
