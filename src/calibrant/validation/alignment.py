"""The check that row-wise pandas arguments can be matched by position.

Rows are always matched by position. If one argument's index is a permutation of another's, matching
by index is plausible too. The values can settle that: an argument depends on the scores only if its
rows are matched correctly.
"""

import math
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from calibrant.exceptions import AmbiguousInputError
from calibrant.validation.containers import as_2d_array, as_array, is_pandas
from calibrant.validation.time_to_event import TimeToEvent

if TYPE_CHECKING:
    import pandas as pd

type _PandasData = pd.Series | pd.DataFrame

# Chernoff's bound exceeds the p-value about tenfold here, so the false positive rate is 1/1,000.
_EVIDENCE_THRESHOLD = math.log(100)
_MAX_TESTED_VALUES = 2**20  # with more, the rows are subsampled
_MAX_REFERENCE_COLUMNS = 3
_QUANTILE_BIN_COUNT = 4
_DETRENDING_BLOCK_ROWS = 20


class IndexAlignment:
    """The reference argument of one call, and the indexes of the arguments checked so far.

    The reference is the scores or, if there are several models, their shared outcomes.
    """

    __slots__ = ("_indexes", "_reference", "_reference_name")

    def __init__(self, reference: object, parameter_name: str = "scores") -> None:
        self._reference, self._reference_name = reference, parameter_name
        self._indexes = [(parameter_name, reference.index)] if is_pandas(reference) else []

    def check_arguments(self, **arguments: object) -> None:
        """Raise AmbiguousInputError if an argument's rows may not be in the reference's order.

        An argument without a pandas index is ignored. Each value of a dict is checked.
        """
        self._check_indexes(arguments, is_dependent=False)

    def check_dependent_arguments(self, **arguments: object) -> None:
        """Check `arguments` that are expected to depend on the reference, as outcomes on scores.

        They can contradict a wrong match, so beside a default index, position is assumed.
        """
        self._check_indexes(arguments, is_dependent=True)

    def _check_indexes(self, arguments: Mapping[str, object], is_dependent: bool) -> None:
        named_data = _list_pandas_data(arguments)
        for name, data in named_data:
            index = data.index
            if (permutation := self._find_permutation(index)) is not None:
                other_name, rows = permutation
                indexes = [other for _, other in self._indexes]
                is_position_assumed = any(map(index.equals, indexes)) or (
                    is_dependent and any(map(_is_default_index, [index, *indexes]))
                )
                same_index_data = [item for _, item in named_data if item.index.equals(index)]
                if not self._is_positional(same_index_data, rows, is_position_assumed):
                    advice = (
                        f"pass {name}.loc[{other_name}.index] to match by index"
                        if index.is_unique
                        else "take both from the same data frame, since the index has duplicates"
                    )
                    raise AmbiguousInputError(
                        f"{name}.index is a permutation of {other_name}.index, but rows are "
                        f"matched by position; {advice}, or pass "
                        f"{name}.set_axis({other_name}.index) to match by position"
                    )
            self._indexes.append((name, index))

    def _find_permutation(self, index: pd.Index) -> tuple[str, np.ndarray] | None:
        """Return the name of an argument whose index `index` permutes, and the permutation."""
        is_equal = [index.equals(other) for _, other in self._indexes]
        # Two default indexes are always equal, so their equality says nothing about the rows.
        if all(is_equal) or (any(is_equal) and not _is_default_index(index)):
            return None
        for name, other in sorted(self._indexes, key=lambda item: _is_default_index(item[1])):
            if len(other) == len(index) and not index.equals(other):
                # Rows with the same index value are paired in their order.
                all_values = index.to_flat_index().append(other.to_flat_index())
                codes = all_values.factorize(use_na_sentinel=False)[0].reshape(2, -1)
                order, other_order = codes.argsort(kind="stable")
                if np.array_equal(codes[0, order], codes[1, other_order]):
                    return name, order[other_order.argsort()]
        return None

    def _is_positional(self, data: list[_PandasData], rows: np.ndarray, is_assumed: bool) -> bool:
        """Return whether `data` matches the reference by position, and not in the order `rows`."""
        reference = as_2d_array(as_array(self._reference, self._reference_name))
        columns = [
            column
            for item in data
            for _, column in (item.to_frame() if item.ndim == 1 else item).items()
        ]
        if len(reference) != len(rows) or all(  # the caller reports unequal lengths
            column.iloc[rows].set_axis(column.index).equals(column) for column in columns
        ):
            return True
        differing_rows = np.flatnonzero(rows != np.arange(len(rows)))
        differing_rows = differing_rows[
            :: len(differing_rows) * len(columns) // _MAX_TESTED_VALUES + 1
        ]
        ranks = _compute_reference_ranks(reference[differing_rows])

        def compute_evidence(order: np.ndarray, ranks: np.ndarray) -> float:
            evidence = max(_compute_dependence_evidence(x.iloc[order], ranks) for x in columns)
            return evidence - math.log(len(columns) * ranks.shape[1])  # Bonferroni correction

        index_evidence = compute_evidence(rows[differing_rows], ranks)
        if is_assumed:  # a trend over the rows can make both orders dependent
            position_evidence = compute_evidence(differing_rows, ranks)
            return index_evidence <= max(_EVIDENCE_THRESHOLD, 3 * position_evidence)
        # Two arguments that were sorted separately share a trend, which is no evidence of a match.
        position_evidence = compute_evidence(differing_rows, _remove_trend(ranks))
        return index_evidence <= _EVIDENCE_THRESHOLD < position_evidence


def check_row_alignment(
    scores: object, y: object, sample_weight: object, counts: object, scores_name: str = "scores"
) -> IndexAlignment:
    """Check the arguments that every labeled input has. The result checks any further ones."""
    alignment = IndexAlignment(scores, scores_name)
    alignment.check_dependent_arguments(
        **(y._pandas_arguments if isinstance(y, TimeToEvent) else {"y": y})
    )
    if sample_weight is not None or counts is not None:
        alignment.check_arguments(sample_weight=sample_weight, counts=counts)
    return alignment


def _list_pandas_data(arguments: Mapping[str, object]) -> list[tuple[str, _PandasData]]:
    """List each pandas object in `arguments` or in their dicts, with an expression for it."""
    named_data = []
    for name, value in arguments.items():
        if is_pandas(value):
            named_data.append((name, value))
        elif isinstance(value, dict):
            named_data += _list_pandas_data({f"{name}[{key!r}]": value[key] for key in value})
    return named_data


def _is_default_index(index: pd.Index) -> bool:
    """Return whether `index` is 0, 1, 2, ..., which pandas assigns to data without an index."""
    return bool(index.equals(sys.modules["pandas"].RangeIndex(len(index))))


def _compute_reference_ranks(values: np.ndarray) -> np.ndarray:
    """Compute standardized ranks of the first columns of `values`, and of each row's argmax."""
    frame = sys.modules["pandas"].DataFrame(values[:, :_MAX_REFERENCE_COLUMNS])
    if values.dtype.kind in "biuf" and values.shape[1] > _MAX_REFERENCE_COLUMNS:
        frame["argmax"] = values.argmax(axis=1)
    ranks = np.column_stack([_encode_levels(column) for _, column in frame.items()])
    ranks = ranks - ranks.mean(axis=0)
    return np.asarray(ranks / ranks.std(axis=0).clip(1e-300))


def _remove_trend(ranks: np.ndarray) -> np.ndarray:
    """Subtract from `ranks`, of shape (n, k), the mean of each block of consecutive rows."""
    blocks = np.arange(len(ranks)) // _DETRENDING_BLOCK_ROWS
    means = np.column_stack([np.bincount(blocks, rank) / np.bincount(blocks) for rank in ranks.T])
    return np.asarray(ranks - means[blocks])


def _encode_levels(column: pd.Series) -> np.ndarray:
    """Return each value's index in the sorted distinct values. A missing value is distinct."""
    values = column if column.dtype.kind in "biufmM" else column.astype(str)
    return np.asarray(values.factorize(sort=True, use_na_sentinel=False)[0])


def _compute_dependence_evidence(column: pd.Series, ranks: np.ndarray) -> float:
    """Compute −log of a bound on the Kruskal-Wallis p-value of `ranks`, grouped by `column`.

    `ranks` has shape (n, k), and the result is the maximum over its columns.
    """
    codes = _encode_levels(column)
    if (level_count := codes.max() + 1) > max(len(codes) / 10, _QUANTILE_BIN_COUNT):
        codes = codes * _QUANTILE_BIN_COUNT // level_count
    sizes = np.bincount(codes)
    statistic = max(float((np.bincount(codes, rank) ** 2 / sizes).sum()) for rank in ranks.T)
    degrees_of_freedom = max(len(sizes) - 1, 1)
    ratio = max(statistic / degrees_of_freedom, 1)
    return degrees_of_freedom * (ratio - 1 - math.log(ratio)) / 2
