"""Discretize features into bins or levels, drop uninformative ones, and detect target leakage."""

import math
import re
from dataclasses import dataclass, replace

import numpy as np

from calibrant.exceptions import AmbiguousInputError, InputWarning, emit_warning
from calibrant.validation.errors import format_list, format_option, format_value
from calibrant.validation.features import (
    EPOCH_DAY_BOUNDS,
    FLOAT32_INTEGER_LIMIT,
    MAX_ABS_EDGE,
    MAX_FEATURE_CODES,
    MISSING_TOKENS,
    FeatureColumn,
    FeatureEncoder,
    FeatureSetEncoder,
    validate_features,
)
from calibrant.validation.sample import Sample
from calibrant.validation.subsampling import subsample_rows

MAX_EXTRA_CODES = 5
"""The codes of a numeric feature beyond the requested bins: four tail bins, and missing values."""

_MIN_LEVEL_COUNT = 10  # observations, for a category's level or a number's own bin
_MIN_LEVEL_GROUPS = 3  # with fewer groups, a level could occur in only one fold
_ID_NAME_PATTERN = re.compile(r"(?i:(^|[^a-z])(id|key|index|idx|uuid)$|^unnamed: )|[a-z]I[Dd]$")
_CONSTANT_REASON, _ID_REASON = "one value", "an id"

# A feature leaks if it leaves less than this fraction of the outcome's variance unexplained, as a
# copy of balanced labels with 2.5% errors does.
_LEAKAGE_VARIANCE_FRACTION = 0.1
_MIN_LEAKAGE_CLASS_SIZE = 10  # effective observations; a smaller class may be separable by chance
_MAX_LEAKAGE_ROWS = 100_000


@dataclass(frozen=True, eq=False)
class BinnedFeatures:
    """Discretized features, sorted by name so that the order of the input columns has no effect."""

    features: FeatureSetEncoder
    codes: np.ndarray
    """The bin or level of each row, with one column per feature."""
    excluded_columns: dict[str, str]
    """The reason for excluding each other column, by name."""

    def describe_excluded_columns(self) -> str:
        """List the excluded columns with their reasons, or return "" if there are none."""
        columns = [f"{format_value(name)} ({why})" for name, why in self.excluded_columns.items()]
        return format_list(columns, str, style="sentence")

    def warn_on_excluded_columns(self) -> None:
        """Warn if a column was excluded."""
        if columns := self.describe_excluded_columns():
            emit_warning(f"the fit does not use the features {columns}", InputWarning)


def bin_features(sample: Sample, bin_count: int, p: np.ndarray | None = None) -> BinnedFeatures:
    """Discretize ``sample.features``, with about `bin_count` bins for each numeric feature.

    If `p` is passed, raise for target leakage. It is the probability without the features.
    """
    table = validate_features(sample.features, len(sample))
    counts = sample.weights.to_count_array()
    encoders, excluded_columns = list[FeatureEncoder](), {}
    detector, leakage = None if p is None else LeakageDetector(sample, p), {}
    codes = np.empty((len(sample), len(table.columns)), np.uint8, order="F")
    # A row with a rate aggregates observations, so a value that occurs in one row is not an id.
    has_rates = sample.y.dtype.kind == "f" and bool((sample.y % 1).any())
    for name in sorted(table.columns):
        column = table.get_column(name)
        if (column_type := column.infer_type()).kind == "category":
            encoder, x = _fit_category_encoder(column, counts, sample.groups), None
            column_codes, is_id = encoder.encode(column), not encoder.levels
        else:
            x = column.to_float_array(column_type)
            if column_type.kind == "number" and not has_rates and _is_id_column(name, x, counts):
                excluded_columns[name] = _ID_REASON
                continue
            is_date = column_type.kind == "date"
            edges = compute_bin_edges(x, sample.weights.counts, bin_count, is_date=is_date)
            encoder = FeatureEncoder.from_column_type(name, column_type, edges)
            column_codes, is_id = encoder.encode_ordered(column, x), False
        is_missing = column_codes == encoder.missing_code
        if column_codes.min() == column_codes.max():
            excluded_columns[name] = _ID_REASON if is_id and not is_missing[0] else _CONSTANT_REASON
            continue
        if detector is not None and (proportion := detector.detect_leakage(column_codes, x)):
            leakage[name] = proportion
        codes[:, len(encoders)] = column_codes
        missing_proportion = float(counts @ is_missing / counts.sum())
        encoders.append(replace(encoder, missing_proportion=missing_proportion))
    _check_leakage(leakage, table.trusted_names)
    return BinnedFeatures(
        FeatureSetEncoder(tuple(encoders), None if table.has_names else len(table.columns)),
        codes[:, : len(encoders)],
        excluded_columns,
    )


def _check_leakage(leakage: dict[str, float], trusted_names: tuple[str, ...]) -> None:
    """Raise unless each key of `leakage`, the explained variance by feature, is trusted."""
    if names := [name for name in leakage if name not in trusted_names]:
        others = f", like {format_list(names[1:], style='sentence')}" if names[1:] else ""
        raise AmbiguousInputError(
            f"the feature {format_value(names[0])} alone explains {leakage[names[0]]:.0%} of the "
            f"outcome's variance{others}, which indicates target leakage; remove it or, if it is "
            "known at prediction time, pass "
            + format_option("trusted_features", [*trusted_names, *names])
        )


def compute_bin_edges(
    x: np.ndarray, counts: np.ndarray | None, bin_count: int, *, is_date: bool = False
) -> tuple[float, ...]:
    """Compute rounded edges of about `bin_count` quantile bins of `x`, plus smaller tail bins.

    A frequent value, such as the code −8, also gets its own bin.
    """
    is_present = ~np.isnan(x)
    with np.errstate(under="ignore"):
        x = (
            np.floor(x.clip(*EPOCH_DAY_BOUNDS))
            if is_date
            else _round_for_comparison(x.clip(-MAX_ABS_EDGE, MAX_ABS_EDGE))
        )
    value_counts: np.ndarray
    if counts is None:
        values, value_counts = np.unique(x[is_present], return_counts=True)
    else:
        values, inverse = np.unique(x[is_present], return_inverse=True)
        value_counts = np.bincount(inverse, counts[is_present])
    if len(values) < 2:
        return ()
    if len(values) <= bin_count:
        lower_indices = upper_indices = np.arange(len(values) - 1)
    else:
        frequent_indices = _find_frequent_values(value_counts, bin_count)
        # Without a cap, a frequent value such as 0 would leave few bins for the other values.
        value_counts = np.minimum(value_counts, 3 * value_counts.sum() / bin_count)
        ranks = value_counts.cumsum()[:-1] / value_counts.sum()  # between adjacent values
        quantiles = (
            np.array([0.125, 0.4, *range(1, bin_count), bin_count - 0.4, bin_count - 0.125])
            / bin_count
        )
        tolerance = np.minimum(np.minimum(quantiles, 1 - quantiles), 1 / bin_count) * (
            0 if is_date else 0.3
        )
        nearest_indices = np.rint(np.interp(quantiles, ranks, np.arange(len(ranks)))).astype(int)
        lower_indices = np.minimum(nearest_indices, ranks.searchsorted(quantiles - tolerance))
        upper_indices = np.maximum(nearest_indices, ranks.searchsorted(quantiles + tolerance) - 1)
        # An edge at index i lies between values i and i + 1.
        frequent_edges = np.union1d(frequent_indices - 1, frequent_indices)
        frequent_edges = frequent_edges[(frequent_edges >= 0) & (frequent_edges < len(ranks))]
        is_distinct = frequent_edges.searchsorted(lower_indices) == frequent_edges.searchsorted(
            upper_indices, "right"
        )
        lower_indices = np.append(lower_indices[is_distinct], frequent_edges)
        upper_indices = np.append(upper_indices[is_distinct], frequent_edges)
    bounds = zip(values[lower_indices], values[upper_indices + 1], strict=True)
    return tuple(
        sorted({float(high) if is_date else _find_round_edge(low, high) for low, high in bounds})
    )


def _find_frequent_values(value_counts: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the indices of up to `bin_count` values that must not share a bin.

    Each fills half a quantile bin, or has a count far above that of a typical value.
    """
    half_bin_count = value_counts.sum() / bin_count / 2
    if value_counts.max() < max(half_bin_count / 16, _MIN_LEVEL_COUNT):
        return np.empty(0, np.intp)
    outlier_count = max(3 * np.median(value_counts), half_bin_count / 16)
    min_count = max(min(half_bin_count, outlier_count), _MIN_LEVEL_COUNT)
    indices = np.flatnonzero(value_counts >= min_count)
    return indices[np.argsort(-value_counts[indices], kind="stable")[:bin_count]]


def _round_for_comparison(x: np.ndarray) -> np.ndarray:
    """Round `x` to float32 where that keeps integers exact, as `FeatureEncoder` does."""
    return np.where(np.abs(x) > FLOAT32_INTEGER_LIMIT, x, x.astype(np.float32))


def _find_round_edge(low: float, high: float) -> float:
    """Find the number with the fewest significant digits in the interval (`low`, `high`]."""
    # The shortest float32 representation gives 0.7 rather than 0.699999988.
    max_edge = float(high if abs(high) > FLOAT32_INTEGER_LIMIT else str(np.float32(high)))
    max_exponent = math.floor(math.log10(max(abs(float(low)), abs(max_edge)))) + 1
    for exponent in range(max_exponent, max_exponent - 16, -1):
        for step in (10, 5):
            multiple = math.floor(max_edge / float(f"{step}e{exponent - 1}") + 1e-9)
            edge = float(f"{multiple * step}e{exponent - 1}")
            if abs(edge) <= MAX_ABS_EDGE and low < _round_for_comparison(np.array(edge)) <= high:
                return edge
    return max_edge


def _is_id_column(name: str, x: np.ndarray, counts: np.ndarray) -> bool:
    """Return whether `x` is an integer row identifier, by its `name`, duplicates and density.

    Integer measurements would have duplicates before they had so many consecutive values. A row
    has as many duplicates as if it were repeated by its entry in `counts`.
    """
    is_present = ~np.isnan(x)
    x = x[is_present]
    if len(x) < 20 or (x != np.floor(x)).any():
        return False
    with np.errstate(over="ignore"):
        differences = np.diff(np.sort(x))
    observation_count = float(counts[is_present].sum())
    duplicate_count = observation_count - 1 - int(np.count_nonzero(differences))
    if _ID_NAME_PATTERN.search(name):
        return duplicate_count < observation_count / 10
    return duplicate_count == 0 and int(np.count_nonzero(differences == 1)) >= 15


def _fit_category_encoder(
    column: FeatureColumn, counts: np.ndarray, groups: np.ndarray | None
) -> FeatureEncoder:
    """Build an encoder with a level for each of the most frequent values of `column`."""
    values, inverse = column.factorize()
    keys = _to_level_keys(column, values)
    distinct_keys = list(dict.fromkeys(keys))
    key_count, code_by_key = len(distinct_keys), {key: i for i, key in enumerate(distinct_keys)}
    codes = np.array([code_by_key[key] for key in keys])[inverse]
    key_counts = np.bincount(codes, counts, key_count)
    if None in code_by_key:
        key_counts[code_by_key[None]] = 0
    is_frequent = key_counts >= _MIN_LEVEL_COUNT
    if groups is not None:
        group_key_pairs = np.unique(groups.astype(np.int64) * key_count + codes)
        min_groups = min(_MIN_LEVEL_GROUPS, int(np.count_nonzero(np.bincount(groups))))
        is_frequent &= np.bincount(group_key_pairs % key_count, minlength=key_count) >= min_groups
    order = sorted(np.flatnonzero(is_frequent), key=lambda i: (-key_counts[i], distinct_keys[i]))
    levels = {str(distinct_keys[i]) for i in order[: MAX_FEATURE_CODES - 2]}
    aliases = {str(value) for value, key in zip(values, keys, strict=True) if key in levels}
    return FeatureEncoder(
        column.name,
        "category",
        levels=tuple(sorted(levels)),
        aliases=tuple(sorted(aliases - levels)),
    )


def _to_level_keys(column: FeatureColumn, values: list[object]) -> list[str | None]:
    """Return the level of each of the distinct `values`, or None if it is missing.

    If all other missing values are blank, "None" is a level, and so is "NA" among upper-case codes.
    """
    literal_keys = [column.to_category_key(value, [""]) for value in values]
    keys = [None if key in MISSING_TOKENS else key for key in literal_keys]
    tokens = {literal for literal, key in zip(literal_keys, keys, strict=True) if key is None}
    is_upper_case = all(key.isupper() for key in keys if key is not None)
    is_level = tokens == {None, "None"} or (tokens == {None, "NA"} and is_upper_case)
    return literal_keys if is_level else keys


class LeakageDetector:
    """Detects a feature that alone predicts the outcome almost perfectly, and better than `p`.

    Such a feature is usually recorded after the outcome.
    """

    def __init__(self, sample: Sample, p: np.ndarray) -> None:
        subsample, self._rows = subsample_rows(sample, _MAX_LEAKAGE_ROWS)
        y, p, weight = subsample.y.astype(float), p[self._rows], subsample.weights.to_array()
        self._weight, self._events = weight, weight * y
        self._total_error = float(_compute_sum_of_squares(self._events.sum(), weight.sum()))
        self._baseline_error = weight @ (y * (1 - p) ** 2 + (1 - y) * p**2)
        self._class_sizes = [_compute_effective_size(subsample, labels) for labels in (y, 1 - y)]

    def detect_leakage(self, codes: np.ndarray, x: np.ndarray | None) -> float | None:
        """Return the explained variance if a feature's `codes`, or its numbers `x`, leak `y`."""
        if min(self._class_sizes) < _MIN_LEAKAGE_CLASS_SIZE:
            return None
        weight_sums = np.bincount(codes[self._rows], self._weight)
        event_sums = np.bincount(codes[self._rows], self._events)
        error = _compute_sum_of_squares(event_sums, weight_sums).sum()
        is_informative = error < 0.98 * self._total_error
        if sum(self._class_sizes) < 3 * np.count_nonzero(weight_sums):  # so many bins would overfit
            error = self._total_error
        if x is not None and is_informative:
            error = min(error, _compute_stump_error(x[self._rows], self._events, self._weight))
        max_error = min(_LEAKAGE_VARIANCE_FRACTION * self._total_error, self._baseline_error / 4)
        return float(1 - error / self._total_error) if error < max_error else None


def _compute_effective_size(sample: Sample, class_indicator: np.ndarray) -> float:
    """Compute Kish's effective number of observations, or of groups, in one class."""
    weights = sample.weights
    weight = weights.to_array() * class_indicator
    if sample.groups is not None:
        square_sum = (np.bincount(sample.groups, weight) ** 2).sum()
    else:
        square_sum = (
            weights.to_squared_array() @ class_indicator if weights.has_importance else weight.sum()
        )
    return float(weight.sum() ** 2 / max(square_sum, 1e-300))


def _compute_sum_of_squares(event_sum: np.ndarray, weight_sum: np.ndarray) -> np.ndarray:
    """Compute the sum of squared deviations of binary outcomes from their mean."""
    return event_sum * (weight_sum - event_sum) / np.maximum(weight_sum, 1e-300)


def _compute_stump_error(x: np.ndarray, events: np.ndarray, weight: np.ndarray) -> float:
    """Compute the squared error of the best decision stump on `x`, with a leaf for NaN.

    Its threshold may lie inside a bin.
    """
    is_missing = np.isnan(x)
    inverse = np.unique(x[~is_missing], return_inverse=True)[1]
    left_events, left_weight = (
        np.bincount(inverse, values[~is_missing], 1).cumsum() for values in (events, weight)
    )
    errors = _compute_sum_of_squares(left_events, left_weight) + _compute_sum_of_squares(
        left_events[-1] - left_events, left_weight[-1] - left_weight
    )
    return float(
        errors.min() + _compute_sum_of_squares(events[is_missing].sum(), weight[is_missing].sum())
    )
