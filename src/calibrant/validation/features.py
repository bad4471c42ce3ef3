"""Feature columns: validation, type inference, and encoding as one-byte codes.

`FeatureTable` keeps the user's columns in their native types, and converts each to a
`FeatureColumn` on demand. Text is read by `column_types`, so a CSV file gives the same result as
the data frame that wrote it. `FeatureEncoder` maps a column to the bins or levels of a fit.
"""

from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, cast, get_args

import numpy as np

from calibrant.exceptions import (
    InputWarning,
    InvalidInputError,
    InvalidParameterError,
    emit_warning,
)
from calibrant.numerics.arrays import Array, cast_like
from calibrant.numerics.bins import find_bin_indices
from calibrant.validation.categories import (
    CategoryIndex,
    factorize_column,
    format_category,
    normalize_key,
    to_category_value,
)
from calibrant.validation.column_types import (
    UNIX_EPOCH,
    ColumnKind,
    ColumnType,
    format_epoch_day,
    infer_column_type,
)
from calibrant.validation.constants import MAX_FEATURES, STRIP_CHARACTERS
from calibrant.validation.containers import (
    ArrayLike,
    Column,
    Table,
    as_array,
    get_column_names,
    is_pandas,
)
from calibrant.validation.errors import format_list, format_option, format_value, require_condition
from calibrant.validation.options import DateOrder, Label

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl

type FeaturesLike = ArrayLike | Mapping[str, object]
"""A data frame, a dict of columns, a list of dicts, or an array with positional columns."""

MISSING_TOKENS = (
    "",
    "NA",
    "N/A",
    "n/a",
    "#N/A",
    "<NA>",
    "NaN",
    "nan",
    "NaT",
    "NULL",
    "null",
    "None",
)
"""Strings that denote a missing value, as in pandas' readers, unless they are fitted levels."""

MAX_FEATURE_CODES = 256
"""The number of codes per feature that fit in one byte."""
MAX_ABS_EDGE = 1e38
"""The bound on the magnitude of a bin edge, so that it is finite in float32."""
FLOAT32_INTEGER_LIMIT = 2.0**24
"""Larger edges are not rounded to float32, which would merge integers such as 20240115."""
EPOCH_DAY_BOUNDS = (-719_162, 2_932_896)
"""The range of Python's dates, in days since 1970-01-01."""

_KIND_BY_DTYPE = {"b": "boolean", "M": "date", "m": "duration"}
_MAX_UNKNOWN_EXAMPLES = 7  # one more than a message lists


@dataclass(frozen=True, eq=False)
class FeatureColumn:
    """A feature as an `array` of values, or of indices into `unique_values` if that is set."""

    name: str
    array: np.ndarray
    unique_values: list[object] | None = None
    is_categorical: bool = False
    """Whether the input had a categorical dtype."""
    column_type: ColumnType | None = None
    """The type that was inferred from all rows. If `array` has floats, they were parsed so."""

    @property
    def _subject(self) -> str:
        return f"feature {format_value(self.name)}"

    def infer_type(
        self, decimal: str | None = None, date_order: DateOrder | None = None
    ) -> ColumnType:
        """Return `column_type`, or infer it with the explicit `decimal` and `date_order`."""
        if self.column_type is not None:
            return self.column_type
        if self.unique_values is None:
            return ColumnType(_KIND_BY_DTYPE.get(self.array.dtype.kind, "number"))
        return infer_column_type(
            self._select_used_values(self.unique_values)[1],
            self._subject,
            is_categorical=self.is_categorical,
            decimal=decimal,
            date_order=date_order,
        )

    def to_float_array(self, column_type: ColumnType) -> np.ndarray:
        """Convert the rows to float64, as `ColumnType.parse_values` does."""
        if self.unique_values is not None:
            codes, values = self._select_used_values(self.unique_values)
            numbers = np.empty(len(self.unique_values))
            numbers[codes] = column_type.parse_values(values, self._subject)
            return numbers[self.array]
        array, kinds = self.array, {self.infer_type().kind, column_type.kind}
        if array.dtype.kind == "M":
            array = array - np.datetime64(UNIX_EPOCH, "D")
        if array.dtype.kind == "m":
            array = array / np.timedelta64(1, "D")
        x = array.astype(float)
        x[np.isinf(x)] = np.nan
        if len(kinds) > 1 and kinds & {"date", "duration"} and not np.isnan(x).all():
            raise column_type.build_kind_error(self._subject, self.array[np.isnan(x).argmin()])
        if self.column_type is None:
            column_type.check_typed_numbers(x, self._subject)
        return x

    def _select_used_values(self, values: list[object]) -> tuple[np.ndarray, list[object]]:
        """Return the indices and the entries of `values` that some row refers to."""
        codes = np.flatnonzero(np.bincount(self.array))
        return codes, [values[code] for code in codes.tolist()]

    def factorize(self) -> tuple[list[object], np.ndarray]:
        """Return the unique values, and each row's index into them."""
        if self.unique_values is not None:
            return self.unique_values, self.array
        column = factorize_column(self.array, None)
        return [value for (value,) in column.categories], column.codes

    def to_category_key(self, value: object, tokens: Sequence[str] = MISSING_TOKENS) -> str | None:
        """Return the normalized text of a `value` of this column, or None if it is missing.

        `tokens` are the strings that denote a missing value.
        """
        try:
            key = normalize_key(to_category_value(value))
        except TypeError, ValueError:
            raise _build_unsupported_type_error(self.name, format_value(value)) from None
        return None if key is None or key in tokens else format_category(key)


def _convert_column(column: Column, name: str) -> FeatureColumn:
    """Convert a native column, using its own library to find the unique values."""
    library = type(column).__module__.partition(".")[0]
    try:
        if library == "pandas":
            return _convert_pandas_series(cast("pd.Series", column), name)
        if library == "polars":
            return _convert_polars_series(cast("pl.Series", column), name)
        if library == "pyarrow":
            from calibrant.validation.arrow import convert_arrow_column

            return _convert_polars_series(convert_arrow_column(column, name), name)
        feature = FeatureColumn(name, cast(np.ndarray, column))
        if feature.array.dtype.kind in "biufmM":
            return feature
        unique_values, codes = feature.factorize()
    except TypeError:  # lists and dicts are unhashable
        raise _build_unsupported_type_error(name, "several values in one row") from None
    return FeatureColumn(name, codes, unique_values)


def _convert_pandas_series(series: pd.Series, name: str) -> FeatureColumn:
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biufmM":
        return FeatureColumn(name, series.to_numpy())
    if series.dtype.kind == "f":
        return FeatureColumn(name, series.to_numpy(float, na_value=np.nan))
    codes, unique_values = series.factorize()
    codes = np.where(codes < 0, len(unique_values), codes)
    return FeatureColumn(name, codes, [*unique_values.tolist(), None], series.dtype == "category")


def _convert_polars_series(series: pl.Series, name: str) -> FeatureColumn:
    import polars as pl

    dtype = series.dtype
    if dtype.is_nested() or dtype == pl.Binary:
        raise _build_unsupported_type_error(name, f"type {dtype}")
    if dtype == pl.Object:
        return _convert_column(series.to_numpy(), name)
    if (
        (dtype.is_integer() and not series.has_nulls() and not str(dtype).endswith("128"))
        or dtype.is_float()
        or dtype in (pl.Date, pl.Datetime, pl.Duration)
    ):
        return FeatureColumn(name, series.to_numpy())
    strings = series.cast(pl.String)
    unique_values = strings.drop_nulls().unique()
    codes = strings.cast(pl.Enum(unique_values)).to_physical().cast(pl.Int64)
    return FeatureColumn(
        name,
        codes.fill_null(len(unique_values)).to_numpy(),
        [*unique_values.to_list(), None],
        is_categorical=dtype in (pl.Categorical, pl.Enum),
    )


def _build_unsupported_type_error(name: str, actual: str) -> InvalidInputError:
    return InvalidInputError(
        f"feature {format_value(name)} must contain strings, numbers, booleans or dates, got "
        f"{actual}; convert or drop that column"
    )


@dataclass(frozen=True, eq=False)
class FeatureTable:
    """Feature columns by name, each in its native type."""

    columns: dict[str, Column]
    has_names: bool = True
    """False if the input had no column names, so that they are x0, x1, ..."""
    row_indices: np.ndarray | None = None
    """The selected rows of `columns`. None selects all rows."""
    column_types: Mapping[str, ColumnType] = field(default_factory=dict)
    """The known types. Such a column has been parsed to floats, unless it has any category."""
    decimal: str | None = None
    date_order: DateOrder | None = None
    """With `decimal`, the format of ambiguous text, if a command's input declares it."""
    trusted_names: tuple[str, ...] = ()
    """The columns that a fit does not check for target leakage."""

    def __len__(self) -> int:
        return len(
            next(iter(self.columns.values()), ()) if self.row_indices is None else self.row_indices
        )

    def take(self, rows: np.ndarray | slice) -> FeatureTable:
        """Select `rows` without copying the columns."""
        row_indices = np.arange(len(self)) if self.row_indices is None else self.row_indices
        return replace(self, row_indices=row_indices[rows])

    def get_column(self, name: str) -> FeatureColumn:
        """Convert the selected rows of the column `name`."""
        column = self.columns[name]
        if (rows := self.row_indices) is not None:
            column = column.take(rows) if hasattr(column, "take") else column[rows]
        return replace(_convert_column(column, name), column_type=self.column_types.get(name))

    def with_column_types(self) -> FeatureTable:
        """Infer each column's type and parse its text, so that all folds read it identically."""
        columns, column_types = dict(self.columns), dict(self.column_types)
        for name in sorted(self.columns.keys() - self.column_types.keys()):
            column = self.get_column(name)
            if column.unique_values is None:
                continue
            column_type = column_types[name] = column.infer_type(self.decimal, self.date_order)
            if column_type.kind != "category" and not column_type.words:
                x = np.full(len(columns[name]), np.nan)
                rows = slice(None) if self.row_indices is None else self.row_indices
                x[rows] = column.to_float_array(column_type)
                columns[name] = x
        return replace(self, columns=columns, column_types=column_types)

    def with_trusted_names(self, names: str | Iterable[str] | None) -> FeatureTable:
        """Exempt the columns `names` from the check for target leakage. None has no effect."""
        if names is None:
            return self
        is_scalar = isinstance(names, str) or not isinstance(names, Iterable)
        trusted_names = tuple(map(str, [names] if is_scalar else names))
        if unknown_names := [name for name in trusted_names if name not in self.columns]:
            raise InvalidParameterError(
                f"{format_option('trusted_features', unknown_names)} must name columns of the "
                f"features, which are {format_list(list(self.columns))}"
            )
        return replace(self, trusted_names=trusted_names)


def validate_features(
    data: object, row_count: int | None, required_names: Sequence[str] | None = None
) -> FeatureTable:
    """Convert `data` to a table, and check that its columns have `row_count` rows.

    With `required_names`, those columns must exist and no others are checked. If `row_count` is
    None, the columns only need equal lengths.
    """
    if data is None:
        raise InvalidInputError("features is required, got None; pass a data frame as features=")
    table = data if isinstance(data, FeatureTable) else _build_feature_table(data, required_names)
    if required_names is None and not 0 < len(table.columns) <= MAX_FEATURES:
        raise InvalidInputError(
            f"features must have from 1 to {MAX_FEATURES:,} columns, got {len(table.columns):,}"
        )
    if missing_names := [name for name in required_names or () if name not in table.columns]:
        raise InvalidInputError(
            f"features lacks the required columns {format_list(missing_names)}, and has "
            + (format_list(list(table.columns)) if table.has_names else "no column names")
        )
    for name in table.columns if required_names is None else required_names:
        length = len(table.columns[name] if table.row_indices is None else table.row_indices)
        row_count = length if row_count is None else row_count
        if length != row_count:
            raise InvalidInputError(
                f"feature {format_value(name)} has {length} rows and the scores have {row_count}; "
                "the lengths must be equal"
            )
    return table


def _build_feature_table(data: object, required_names: Sequence[str] | None) -> FeatureTable:
    """Split `data` into columns. Validate only those in `required_names`, or all if it is None."""
    if isinstance(data, list) and data and isinstance(data[0], Mapping):
        keys = dict.fromkeys(key for row in data for key in row)
        data = {key: [row.get(key) for row in data] for key in keys}
    if (named_columns := _list_named_columns(data)) is None:
        array = as_array(data, "features")
        arrays = [array] if array.ndim == 1 else array.T
        return FeatureTable({f"x{i}": column for i, column in enumerate(arrays)}, has_names=False)
    columns: dict[str, Column] = {}
    for label, column in named_columns:
        name = str(label)
        is_required = required_names is None or name in required_names
        if is_required and name in columns:
            raise InvalidInputError(
                f"features has two columns named {format_value(label)}; rename or drop one"
            )
        columns[name] = _validate_column(column, name) if is_required else column
    return FeatureTable(columns)


def _list_named_columns(data: object) -> list[tuple[Label, Column]] | None:
    """List the (name, column) pairs of `data`, or return None if it has no column names."""
    if isinstance(data, Mapping):
        return list(data.items())
    if field_names := getattr(getattr(data, "dtype", None), "names", None):  # a structured array
        return [(name, cast(np.ndarray, data)[name]) for name in field_names]
    is_in_memory = hasattr(data, "__array__") and not hasattr(data, "compute")
    if not isinstance(data, list | tuple) and not is_in_memory:
        raise InvalidInputError(
            "features must be an in-memory data frame or a dict of columns, got type "
            f"{type(data).__name__}; collect a lazy table first"
        )
    if (names := get_column_names(data)) is None:
        return None
    table = cast(Table, data)
    if len(table.shape) == 1:
        return [(names[0], cast(Column, data))]
    if is_pandas(data):
        return list(data.items())
    columns = data.get_columns() if hasattr(data, "get_columns") else table.columns
    return list(zip(names, columns, strict=True))


def _validate_column(column: Column, name: str) -> Column:
    """Return a pandas, Polars or Arrow `column` unchanged, and any other as a 1-D array."""
    if type(column).__module__.partition(".")[0] in ("pandas", "polars", "pyarrow"):
        return column
    parameter_name = f"feature {format_value(name)}"
    if isinstance(column, str) or not isinstance(column, Sized):
        raise InvalidInputError(
            f"{parameter_name} must have one value per row, got the scalar {format_value(column)}"
        )
    values = as_array(column, parameter_name)
    if values.ndim > 1:
        raise InvalidInputError(
            f"{parameter_name} must have one value per row, got shape {values.shape}"
        )
    return values


@dataclass(frozen=True, eq=False)
class FeatureEncoder:
    """Encode one feature as bin indices, or as indices into `levels`.

    The last code is for missing values. A categorical feature has a code for each level, and then
    one for all rare and unseen categories. Any other has one for each bin, and then each level.
    """

    name: str
    kind: str
    edges: tuple[float, ...] = ()
    """The lower edge of each bin except the first."""
    levels: tuple[str, ...] = ()
    """The categories or, for an ordered feature, `ColumnType.words`."""
    aliases: tuple[str, ...] = ()
    """Input strings seen in fit that differ from their normalized values in `levels`."""
    missing_proportion: float = 0.0
    """The proportion of the fit's rows that were missing."""
    decimal: str | None = None
    date_order: DateOrder | None = None
    is_formatted: bool = False
    has_percent_signs: bool = False

    @classmethod
    def from_column_type(
        cls, name: str, column_type: ColumnType, edges: tuple[float, ...]
    ) -> FeatureEncoder:
        """Build the encoder of a column of `column_type` that is cut into bins at `edges`."""
        return cls(
            name,
            column_type.kind,
            edges,
            column_type.words,
            decimal=column_type.decimal,
            date_order=column_type.date_order,
            is_formatted=column_type.is_formatted,
            has_percent_signs=column_type.has_percent_signs,
        )

    @cached_property
    def column_type(self) -> ColumnType:
        """The kind and the text format of the column."""
        return ColumnType(
            self.kind,
            self.decimal,
            self.date_order,
            self.is_formatted,
            self.levels,
            self.has_percent_signs,
        )

    @property
    def is_ordered(self) -> bool:
        """Whether the feature has bins."""
        return self.kind != "category"

    @property
    def bin_count(self) -> int:
        """The number of bins of an ordered feature, which is also the code of its first level."""
        return len(self.edges) + 1

    @property
    def missing_code(self) -> int:
        """The code of a missing value."""
        return len(self.edges) + len(self.levels) + 1

    @property
    def code_count(self) -> int:
        """The number of codes, including `missing_code`."""
        return self.missing_code + 1

    @cached_property
    def thresholds(self) -> np.ndarray:
        """For each edge, the smallest float64 that is not below it after rounding both to float32.

        As a result, 0.7 is in the same bin as a string, a float64 and a float32 (0.699999988).
        """
        if self.kind == "date":
            return np.array(self.edges, float)
        edges = np.array(self.edges, np.float32)
        with np.errstate(under="ignore"):
            midpoints = (edges.astype(float) + np.nextafter(edges, np.float32(-np.inf))) / 2
            rounds_to_edge = midpoints.astype(np.float32) == edges
        thresholds = np.where(rounds_to_edge, midpoints, np.nextafter(midpoints, np.inf))
        return np.where(np.abs(self.edges) > FLOAT32_INTEGER_LIMIT, self.edges, thresholds)

    @cached_property
    def category_index(self) -> CategoryIndex:
        """The lookup table of `levels`."""
        return CategoryIndex(self.levels)

    @cached_property
    def code_by_level(self) -> dict[str | None, int]:
        """The code of each level."""
        return {level: code for code, level in enumerate(self.levels)}

    @cached_property
    def missing_tokens(self) -> tuple[str, ...]:
        """The strings that denote a missing value of a categorical feature."""
        return tuple(token for token in MISSING_TOKENS if token not in self.levels)

    def format_edge(self, index: int) -> str:
        """Format ``edges[index]`` as a date, a duration or a number."""
        edge = self.edges[index]
        if self.kind == "date":
            return format_epoch_day(edge)
        return f"{edge:.15g}" + (" days" if self.kind == "duration" else "")

    def find_bins(self, x: Array) -> Array:
        """Return the bin indices of `x`, a float64 array of any array library, without NaN."""
        if isinstance(x, np.ndarray):
            return self.thresholds.searchsorted(x, side="right")
        return find_bin_indices(cast_like(np.append(-np.inf, self.thresholds), x), x)

    def encode_numbers(self, x: np.ndarray) -> np.ndarray:
        """Return the code of each number in `x`, which is `missing_code` for NaN."""
        codes: np.ndarray = self.find_bins(x).astype(np.uint8)
        codes[np.isnan(x)] = self.missing_code
        return codes

    def encode_ordered(self, column: FeatureColumn, x: np.ndarray) -> np.ndarray:
        """Return the code of each row of `column`, whose numbers are `x`."""
        codes = self.encode_numbers(x)
        for index, value in enumerate(column.unique_values or ()) if self.levels else ():
            if (level := self.code_by_level.get(str(value).strip(STRIP_CHARACTERS))) is not None:
                codes[column.array == index] = self.bin_count + level
        return codes

    def encode(self, column: FeatureColumn) -> np.ndarray:
        """Return the code of each row of `column`."""
        if self.is_ordered:
            return self.encode_ordered(column, column.to_float_array(self.column_type))
        unique_values, indices = column.factorize()
        codes = [
            self.missing_code
            if key is None
            else self.code_by_level.get(self.category_index.find_category(key), len(self.levels))
            for key in (column.to_category_key(x, self.missing_tokens) for x in unique_values)
        ]
        return np.array(codes, np.uint8)[indices]

    def validate(self) -> None:
        """Raise SavedFileError if the fields that were loaded from a file are inconsistent."""
        feature = f"feature {format_value(self.name)}"
        require_condition(
            self.kind in get_args(ColumnKind),
            f"{feature} has the unknown kind {format_value(self.kind)}",
        )
        require_condition(
            self.is_ordered or not self.edges,
            f"{feature} has kind {format_value(self.kind)}, so it must not have edges",
        )
        require_condition(
            self.code_count <= MAX_FEATURE_CODES,
            f"{feature} must have at most {MAX_FEATURE_CODES - 2} edges or levels, got "
            f"{self.code_count - 2}",
        )
        low, high = EPOCH_DAY_BOUNDS if self.kind == "date" else (-MAX_ABS_EDGE, MAX_ABS_EDGE)
        require_condition(
            all(low <= edge <= high for edge in self.edges),
            f"the edges of {feature} must be in [{low}, {high}]",
        )
        require_condition(
            np.diff(self.edges) > 0, f"the edges of {feature} must be in ascending order"
        )
        require_condition(
            len(self.code_by_level) == len(self.levels), f"the levels of {feature} must be unique"
        )
        require_condition(
            self.decimal in (None, ".", ",") and self.date_order in (None, *get_args(DateOrder)),
            f"{feature} has an invalid decimal or date_order: {format_value(self.decimal)} and "
            f"{format_value(self.date_order)}",
        )
        require_condition(
            0 <= self.missing_proportion <= 1,
            f"unknown_share of {feature} must be in [0, 1], got {self.missing_proportion}",
        )


@dataclass(frozen=True, eq=False)
class FeatureSetEncoder:
    """Encode the features that a map uses. Any other columns of a table are ignored."""

    parameter_name: ClassVar[str] = "features"

    encoders: tuple[FeatureEncoder, ...]
    input_column_count: int | None = None
    """The number of input columns in the fit, if they had no names and are matched by position."""

    def __len__(self) -> int:
        return len(self.encoders)

    @property
    def names(self) -> list[str]:
        """The name of each feature."""
        return [encoder.name for encoder in self.encoders]

    def encode(
        self,
        data: object,
        row_count: int | None,
        *,
        warn: bool = False,
        counter: UnknownValueCounter | None = None,
    ) -> np.ndarray:
        """Return one column of codes per feature.

        Values that the fit did not cover are reported if `warn`, or are added to `counter`.
        """
        if not self.encoders and data is None:
            return np.empty((row_count or 0, 0), np.uint8)
        table = validate_features(data, row_count, self.names)
        if not table.has_names and self.encoders and len(table.columns) != self.input_column_count:
            raise InvalidInputError(
                f"features has {len(table.columns)} unnamed columns, which does not match the "
                f"fit; pass a data frame with the columns {format_list(self.names)}"
            )
        row_count = len(table) if row_count is None else row_count
        codes = np.empty((row_count, len(self)), np.uint8, order="F")
        counter = UnknownValueCounter() if warn else counter
        for index, encoder in enumerate(self.encoders):
            column = table.get_column(encoder.name)
            codes[:, index] = encoder.encode(column)
            if counter is not None:
                counter.add_column(encoder, column, codes[:, index])
        if warn and counter is not None:
            counter.emit_warnings()
        return codes

    def validate(self) -> None:
        """Raise SavedFileError if the fields that were loaded from a file are inconsistent."""
        require_condition(len(set(self.names)) == len(self), "feature names must be unique")
        for encoder in self.encoders:
            encoder.validate()


class UnknownValueCounter:
    """Counts, over any number of batches, the missing values and the categories with no level."""

    def __init__(self) -> None:
        self._counts: dict[FeatureEncoder, tuple[int, int, int]] = {}
        self._examples: dict[FeatureEncoder, list[object]] = {}

    def add_column(self, encoder: FeatureEncoder, column: FeatureColumn, codes: np.ndarray) -> None:
        """Count the `codes` that `encoder` assigned to the rows of `column`."""
        row_count, missing_count, unknown_count = self._counts.get(encoder, (0, 0, 0))
        if not encoder.is_ordered and (is_unknown := codes == len(encoder.levels)).any():
            unknown_count += int(np.count_nonzero(is_unknown))
            values, indices = column.factorize()
            new_indices = np.unique(indices[is_unknown])[:_MAX_UNKNOWN_EXAMPLES]
            examples = {*self._examples.get(encoder, ()), *(values[i] for i in new_indices)}
            self._examples[encoder] = sorted(examples, key=str)[:_MAX_UNKNOWN_EXAMPLES]
        missing_count += int(np.count_nonzero(codes == encoder.missing_code))
        self._counts[encoder] = row_count + len(codes), missing_count, unknown_count

    def emit_warnings(self) -> None:
        """Warn about every category with no level, and about more missing values than in fit."""
        for encoder, (row_count, missing_count, unknown_count) in self._counts.items():
            if unknown_count:
                emit_warning(
                    f"feature {format_value(encoder.name)} has values that were absent or rare in "
                    f"fit ({format_list(self._examples[encoder])}) in {unknown_count:,} of "
                    f"{row_count:,} rows, which share one correction; its levels are "
                    f"{format_list(encoder.levels)}; check that column",
                    InputWarning,
                )
            proportion = encoder.missing_proportion
            max_count = 10 + row_count * min(2 * proportion + 0.1, (1 + proportion) / 2)
            if missing_count > (max_count if proportion else 0):
                emit_warning(
                    f"feature {format_value(encoder.name)} is missing in {missing_count:,} of "
                    f"{row_count:,} rows, compared with {proportion:.0%} of the rows in fit; check "
                    "that column",
                    InputWarning,
                )
