"""Encoding of rows as segment codes and group codes."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import ClassVar, cast

import numpy as np

from calibrant.exceptions import (
    InputWarning,
    InvalidInputError,
    InvalidParameterError,
    emit_warning,
)
from calibrant.validation.categories import (
    CategoricalColumn,
    CategoryIndex,
    CategoryValue,
    format_category,
    normalize_key,
    to_category_value,
)
from calibrant.validation.constants import MAX_SEGMENTS
from calibrant.validation.errors import format_list, format_option, require_condition
from calibrant.validation.labels import is_missing
from calibrant.validation.options import CLI_MODE, Label

_MISSING_CODE, _UNSEEN_CODE = -1, -2
_MISSING_GROUP_KEYS = {"None", "nan", "<NA>", "NaT"}  # str() of each kind of missing value
_MAX_MISSING_GROUP_PROPORTION = 0.02


@dataclass(frozen=True, eq=False)
class SegmentEncoder:
    """Encode each row as its segment's index in `names`, or as ``len(names)`` if it has none."""

    parameter_name: ClassVar[str] = "groups"

    by: tuple[str | None, ...]
    """The name of each segment column, or None where it had no name."""
    names: tuple[tuple[CategoryValue, ...], ...]
    """Each segment's value in each column."""
    aliases: tuple[str, ...] = ()
    """Input strings seen in fit that differ from their normalized values in `names`."""
    use_local_time: bool = False
    """Whether zoned timestamps match by local time, to the second, as in format version 1."""

    @classmethod
    def from_column(cls, column: CategoricalColumn) -> SegmentEncoder:
        """Collect and sort the segments of `column`. A row with any missing value has none."""
        segment_by_key: dict[tuple[str, ...], tuple[CategoryValue, ...]] = {}
        aliases = set()
        for values in column.remove_unused_categories().categories:
            segment = tuple(
                category
                for value in values
                if (category := normalize_key(to_category_value(value))) is not None
            )
            if len(segment) == len(values):
                key = tuple(map(format_category, segment))
                segment_by_key[key] = segment
                aliases |= set(map(str, values)) - set(key)
            if len(segment_by_key) > MAX_SEGMENTS:
                raise InvalidInputError(
                    f"{column.parameter_name} has {len(column.categories):,} distinct values; "
                    f"the limit is {MAX_SEGMENTS:,}"
                )
        try:
            segments = sorted(segment_by_key.values())
        except TypeError:  # a column mixes numbers and strings
            segments = sorted(segment_by_key)
        return cls(column.names, tuple(segments), tuple(sorted(aliases)))

    def __len__(self) -> int:
        return len(self.names)

    @property
    def labels(self) -> list[CategoryValue | tuple[CategoryValue, ...]]:
        """The public label of each segment: a scalar for one column, and a tuple for several."""
        return [segment if len(segment) > 1 else segment[0] for segment in self.names]

    @property
    def is_integer(self) -> bool:
        """Whether every value is a 64-bit integer."""
        return all(
            type(value) is int and abs(value) < 2**63 for segment in self.names for value in segment
        )

    @cached_property
    def category_indexes(self) -> list[CategoryIndex]:
        """The lookup table of each column's categories."""
        return [
            CategoryIndex(segment[column] for segment in self.names)
            for column in range(len(self.by))
        ]

    @cached_property
    def code_by_key(self) -> dict[tuple[str | None, ...], int]:
        """The code of each segment, keyed by its formatted values."""
        return {
            tuple(map(format_category, segment)): code for code, segment in enumerate(self.names)
        }

    def resolve_columns(self, by: str | Sequence[str] | None) -> list[str]:
        """Return the names of a table's segment columns: `by`, or by default those of the fit."""
        fitted_names = [name for name in self.by if name is not None]
        names = (
            fitted_names
            if by is None
            else list(by)
            if isinstance(by, list | tuple)
            else [cast(str, by)]
        )
        if len(names) != len(self.by):
            raise InvalidParameterError(
                f"expected the names of {len(self.by)} segment column(s), as in fit, got "
                f"{len(names)}; pass them with "
                + ("--by" if CLI_MODE.get() else "by= in to_sql, or groups= in transform_frame")
            )
        return fitted_names if set(names) == set(fitted_names) else names

    def encode(self, column: CategoricalColumn, *, warn: bool = False) -> np.ndarray:
        """Return each row's segment code. If `warn`, warn about rows of unseen segments."""
        if len(column.names) != len(self.by):
            raise InvalidInputError(
                f"expected {len(self.by)} segment column(s), got {len(column.names)}; pass the "
                "same columns as in fit"
            )
        column = column.remove_unused_categories()
        order = list(range(len(self.by)))
        if None not in self.by and set(column.names) == set(self.by):
            order = [column.names.index(name) for name in self.by]
        codes = np.array(
            [self._find_code([values[i] for i in order]) for values in column.categories], np.int64
        )
        if warn and (is_unseen := codes == _UNSEEN_CODE).any():
            examples = [
                value for i in np.flatnonzero(is_unseen)[:7] for value in column.categories[i]
            ]
            emit_warning(
                f"{np.count_nonzero(is_unseen[column.codes]):,} of {len(column.codes):,} rows "
                f"belong to segments that were not seen in fit ({format_list(examples)}); the "
                "shared curve was applied to them",
                InputWarning,
            )
        return np.where(codes < 0, len(self), codes)[column.codes]

    def _find_code(self, values: list[object]) -> int:
        """Return the code of the segment with `values`, `_MISSING_CODE` or `_UNSEEN_CODE`."""
        key = []
        for index, value in zip(self.category_indexes, values, strict=True):
            if self.use_local_time and isinstance(value, datetime) and not is_missing(value):
                value = np.datetime64(value.isoformat()[:19])
            category = to_category_value(value)
            key.append(None if category is None else index.find_category(category))
            if key[-1] is None and normalize_key(category) is None:
                return _MISSING_CODE
        return self.code_by_key.get(tuple(key), _UNSEEN_CODE)

    def validate(self) -> None:
        """Raise SavedFileError if the fields that were loaded from a file are inconsistent."""
        require_condition(
            len(self.by) > 0 and all(len(segment) == len(self.by) for segment in self.names),
            "each segment must have one value for each of at least one column",
        )
        require_condition(len(self.code_by_key) == len(self), "segment names must be unique")


def split_rows_by_segment(column: CategoricalColumn) -> dict[Label, np.ndarray]:
    """Map each segment's label to its row indices. Rows without a segment have the label None."""
    encoder = SegmentEncoder.from_column(column)
    row_indices = split_rows_by_code(encoder.encode(column), len(encoder) + 1)
    return {
        label: rows
        for label, rows in zip([*encoder.labels, None], row_indices, strict=True)
        if len(rows)
    }


def split_rows_by_code(codes: np.ndarray, code_count: int) -> list[np.ndarray]:
    """Return the row indices of each code in ``range(code_count)``."""
    order = codes.astype(np.min_scalar_type(code_count)).argsort(kind="stable")
    return np.split(order, np.bincount(codes, minlength=code_count).cumsum()[:-1])


def encode_groups(column: CategoricalColumn) -> np.ndarray:
    """Encode each row's group as an integer from 0. Unlike segments, groups have no count limit.

    Each row with a missing group gets its own group. If there are many such rows, raise, since
    their dependence is unknown.
    """
    code_by_key: dict[tuple[str, ...], int] = {}
    keys = (
        tuple(str(normalize_key(value) if isinstance(value, str) else value) for value in values)
        for values in column.categories
    )
    codes = np.array([code_by_key.setdefault(key, len(code_by_key)) for key in keys])[column.codes]
    missing_codes = [
        code for key, code in code_by_key.items() if _MISSING_GROUP_KEYS.issuperset(key)
    ]
    if not missing_codes:
        return codes
    missing_rows = np.flatnonzero(np.isin(codes, missing_codes))
    if len(missing_rows) > _MAX_MISSING_GROUP_PROPORTION * len(codes):
        raise InvalidInputError(
            f"{format_option('groups')} is missing in {len(missing_rows):,} of {len(codes):,} "
            "rows; assign each of these rows its group, or a unique value if it is independent of "
            "all other rows"
        )
    codes[missing_rows] = len(code_by_key) + np.arange(len(missing_rows))
    return np.unique(codes, return_inverse=True)[1]
