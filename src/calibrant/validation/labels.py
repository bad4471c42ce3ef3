"""Label data structures, and the encoding of labels that are already binary outcomes."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np

from calibrant.exceptions import InvalidInputError
from calibrant.numerics.blocks import compute_value_range, reduce_blocks
from calibrant.validation.column_names import extract_distinguishing_words
from calibrant.validation.constants import BINARY_CLASS_WORDS, parse_boolean_word
from calibrant.validation.containers import ArrayLike, as_label_array
from calibrant.validation.errors import build_row_error, format_list, format_option
from calibrant.validation.number_parsing import MISSING_NUMBER_MARKERS
from calibrant.validation.options import Label

_MISSING_LABEL_TEMPLATE = "the label is missing ({}); drop the row"

LabelMappingSource = Literal["explicit", "convention", "inferred", "conflicting"]
"""How the class of each score column was determined.

explicit
    From a parameter or a column name.
convention
    A single score is for 1 or "yes", or integer labels are column indices.
inferred
    From a weaker default, such as the sort order of the labels.
conflicting
    From a default, although the name of the score column suggests the other class.
"""


class LabelSpec(NamedTuple):
    """The options and names that determine the class of each score column."""

    pos_label: Label
    classes: ArrayLike | None
    score_names: list[Label] | None
    label_names: list[Label] | None
    category_order: list[Label] | None
    """The label order that the dtype of `y` declares, if any."""
    allow_missing_classes: bool = False
    """Whether some classes may have no rows, as in a small batch that is passed to a metric."""


class EncodedLabels(NamedTuple):
    """Encoded outcomes, and the class of each column of ``predict_proba``."""

    y: np.ndarray
    classes: np.ndarray
    source: LabelMappingSource = "inferred"
    alternative_order: list[int] | None = None
    """Each class's column in another order that is equally conventional."""

    def swap_classes(self) -> EncodedLabels:
        """Exchange the positive and the negative class."""
        return self._replace(y=1 - self.y.astype(float), classes=self.classes[::-1].copy())

    def mark_explicit(self, condition: bool = True) -> EncodedLabels:
        """Set `source` to "explicit" if `condition` is true."""
        return self._replace(source="explicit") if condition else self


@dataclass(frozen=True)
class UniqueLabels:
    """A label array `y` and its sorted unique `values`."""

    y: np.ndarray
    values: list[Any]

    @classmethod
    def from_array(cls, y: np.ndarray) -> UniqueLabels:
        """Find the unique labels of `y`. Raise if any is missing, or if they cannot be sorted."""
        if y.dtype.kind in "biuf":
            low, high = compute_label_range(y)
            if y.dtype.kind == "i" and low >= 0 and high < 2**16:
                counts = reduce_blocks(lambda block: np.bincount(block, None, int(high) + 1), y)
                return cls(y, np.flatnonzero(counts).tolist())
            return cls(y, np.unique(y).tolist())
        values = list(dict.fromkeys(y.tolist()))
        if any(map(is_missing, values)):
            raise build_row_error(
                "y", y, np.array(list(map(is_missing, y.tolist()))), _MISSING_LABEL_TEMPLATE
            )
        try:
            values.sort()
        except TypeError:
            raise InvalidInputError(
                f"y has labels of mixed types ({format_list(values)}); convert them to one type"
            ) from None
        return cls(
            y, [value.item() if isinstance(value, np.generic) else value for value in values]
        )

    def encode(self, codes: list[int]) -> np.ndarray:
        """Replace each label in `y` by its entry in `codes`, which is parallel to `values`."""
        if self.y.dtype.kind not in "biuf":
            code_by_label = dict(zip(self.values, codes, strict=True))
            return np.fromiter(
                map(code_by_label.__getitem__, self.y.tolist()), np.intp, len(self.y)
            )
        if self.y.dtype.kind == "i" and self.y.itemsize >= 4 and codes == self.values:
            return self.y
        return np.take(codes, np.array(self.values, self.y.dtype).searchsorted(self.y))

    def to_class_indices(self, classes: list[Label]) -> np.ndarray:
        """Replace each label in `y` by its index in `classes`."""
        index_by_class = {label: index for index, label in enumerate(classes)}
        indices = self.encode([index_by_class.get(value, -1) for value in self.values])
        if not all(value in index_by_class for value in self.values):
            raise build_row_error(
                "y",
                self.y,
                indices < 0,
                f"{{}} is not one of the classes {format_list(classes)}; correct "
                f"{format_option('classes')} or the label, or drop such rows",
            )
        return indices

    def check_missing_codes(self, missing_codes: Collection[Label], advice: str = "") -> None:
        """Raise RowError if a label is in `missing_codes`. `advice` applies if it is a class."""
        for value in self.values:
            if value in missing_codes:
                raise build_row_error(
                    "y",
                    self.y,
                    self.y == value,
                    "{} is a common missing-value code, like torch's ignore_index; drop such rows, "
                    "or give them a weight of 0" + (advice and f". If it is a class, {advice}"),
                )


def is_missing(value: object) -> bool:
    """Return whether `value` is a blank string, None, NA or NaN."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def find_missing_label_markers(labels: Collection[Label]) -> list[str]:
    """Return the `labels` that are text for a missing value.

    "none" is a common class name, and so is a dash beside a grade such as "+" or "2+".

    >>> find_missing_label_markers(["none", "-", "?"]), find_missing_label_markers(["+", "-", "?"])
    (['-', '?'], ['?'])
    """
    names = {label: label.strip().lower() for label in labels if isinstance(label, str)}
    has_plus = any(re.fullmatch(r"\d?\++", name) for name in names.values())
    markers = set(MISSING_NUMBER_MARKERS) - {"none", *("-–—" if has_plus else "")}
    return [label for label, name in names.items() if name in markers]


def is_same_label(left: Label, right: Label) -> bool:
    """Return whether two labels are equal. A string never equals a non-string."""
    return isinstance(left, str) == isinstance(right, str) and bool(left == right)


def normalize_class_label(label: Label) -> str:
    """Convert `label` to a canonical string, so that aliases such as No, false and 0.0 match."""
    boolean = parse_boolean_word(label)
    return str(label if boolean is None else boolean).casefold().removesuffix(".0")


def is_one_vs_rest(classes: Sequence[Label]) -> bool:
    """Return whether `classes` is ["not X", X], in which every label except X is negative."""
    negative_class = classes[0]
    return (
        len(classes) == 2
        and isinstance(negative_class, str)
        and negative_class.startswith("not ")
        and normalize_class_label(negative_class[4:]) == normalize_class_label(classes[1])
    )


def compute_label_range(y: np.ndarray) -> tuple[float, float]:
    """Return the minimum and the maximum of `y`. Raise RowError if a label is not finite."""
    low, high = compute_value_range(y)
    if not np.isfinite(low + high):
        raise build_row_error("y", y, ~np.isfinite(y), _MISSING_LABEL_TEMPLATE)
    return low, high


def encode_numeric_outcomes(y: np.ndarray) -> EncodedLabels | None:
    """Use `y` directly as outcomes if all its values are numbers in [0, 1]; else return None."""
    if y.dtype == object and all(
        isinstance(value, Real | Decimal | np.bool_) for value in set(y.tolist())
    ):
        y = np.array(y.tolist())
        y = y.astype(float) if y.dtype == object else y
    if y.dtype.kind in "biu":  # one pass suffices: any integer except 0 and 1 has a higher bit set
        is_valid = 0 <= reduce_blocks(np.bitwise_or.reduce, y, combine=np.bitwise_or) <= 1
    else:
        is_valid = (
            y.dtype.kind == "f" and (bounds := compute_label_range(y))[0] >= 0 and bounds[1] <= 1
        )
    return EncodedLabels(y, np.array([0, 1], y.dtype), "convention") if is_valid else None


def encode_boolean_labels(unique_labels: UniqueLabels, pos_label: Label) -> EncodedLabels | None:
    """Encode case-insensitive yes/no or true/false labels. Return None for any other labels."""
    positive_value = parse_boolean_word("yes" if pos_label is None else pos_label)
    boolean_values = list(map(parse_boolean_word, unique_labels.values))
    if positive_value is None or None in boolean_values:
        return None
    codes = [int(value == positive_value) for value in boolean_values]
    label_by_code = {0: "no", 1: "yes"} | dict(zip(codes, unique_labels.values, strict=True))
    classes = [label_by_code[0], label_by_code[1] if pos_label is None else pos_label]
    return EncodedLabels(unique_labels.encode(codes), as_label_array(classes), "convention")


def infer_binary_column_order(names: Sequence[Label] | None) -> list[int] | None:
    """Return [0, 1] or [1, 0] if `names` denote a negative and a positive class; else None."""
    order = [BINARY_CLASS_WORDS.get(word, -1) for word in extract_distinguishing_words(names or [])]
    return order if sorted(order) == [0, 1] else None


def is_first_class_positive(classes: np.ndarray, pos_label: Label) -> bool:
    """Return whether the first of two `classes` is `pos_label` or, by default, 1, "yes" etc."""
    if pos_label is not None:
        return is_same_label(classes[0], pos_label)
    return infer_binary_column_order(classes.tolist()) == [1, 0]
