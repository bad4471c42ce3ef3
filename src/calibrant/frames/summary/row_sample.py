"""`RowSample`: Poisson sampling of a table's rows inside its engine.

Multiclass scores have no small exact summary, so rows are sampled with a probability that is
proportional to count times weight.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import mul
from typing import cast

import narwhals as nw
import numpy as np
from narwhals.typing import Frame

from calibrant.exceptions import InputWarning, InvalidInputError, RowError, emit_warning
from calibrant.frames.engines import (
    cast_to_float,
    collect_frame,
    get_column_index,
    is_dask,
    open_frame,
    project_columns,
    reduce_partitions,
    to_categorical_column,
    to_exact_array,
    to_float_array,
)
from calibrant.frames.list_columns import build_element_names, is_float32_dtype, to_score_matrix
from calibrant.validation.categories import CategoricalColumn
from calibrant.validation.constants import get_max_in_memory_rows
from calibrant.validation.dropped_rows import DroppedRows
from calibrant.validation.errors import format_list
from calibrant.validation.options import ScaleOption
from calibrant.validation.sample import Sample
from calibrant.validation.subsampling import (
    SEED,
    compute_sampling_keys,
    sample_row_indices,
    subsample_counts,
)
from calibrant.validation.validators import AggregatedInput, InputOptions, validate_input

_INVALID_EXPONENT = 9999.0  # the histogram bin of invalid rows; no float64 has this exponent


@dataclass(frozen=True, eq=False, repr=False)
class RowSample(AggregatedInput):
    """A sample of a table's rows, as returned by `summarize` for several scores per row.

    It is accepted wherever a `Summary` is, but cannot be saved or merged.

    Attributes
    ----------
    rows : int
        The number of rows in the source table.
    scale : str
        The scale that was passed to `summarize`, or "auto".

    Examples
    --------
    >>> import polars as pl
    >>> import calibrant as cb
    >>> frame = pl.DataFrame({"a": [0.8, 0.3], "b": [0.2, 0.7], "y": ["a", "b"]})
    >>> cb.summarize(frame, ["a", "b"], "y")
    RowSample of 'a', 'b': 2 of 2 rows
    """

    scores: np.ndarray
    score_names: list[str]
    y: np.ndarray
    weight: np.ndarray | None
    counts: np.ndarray | None
    segments: CategoricalColumn | None
    scale: ScaleOption
    rows: int

    def __repr__(self) -> str:
        return (
            f"RowSample of {format_list(self.score_names)}: {len(self.y):,} of {self.rows:,} rows"
        )

    def _to_sample(self, options: InputOptions) -> Sample:
        options = options._replace(column_names=options.column_names or [*self.score_names])
        try:
            sample = validate_input(self.scores, self.y, self.weight, self.counts, options)
        except RowError as error:
            raise InvalidInputError(
                f"{error.parameter_name}, in a row of the table: {error.reason}"
            ) from None
        dropped_rows = DroppedRows(used_row_count=self.rows).record_subsample(len(self.y))
        return sample.with_segments(self.segments).with_dropped_rows(dropped_rows)


def build_row_sample(
    frame: object,
    score_names: list[str],
    name_by_role: dict[str, str],
    by: list[str],
    scale: ScaleOption,
) -> RowSample:
    """Sample the columns `score_names`, `by`, and the "label", "weight" and "counts" columns.

    If there is only one score column, it must contain lists.
    """
    names = dict.fromkeys([*score_names, *name_by_role.values(), *by])
    aliases = {name: f"c{i}" for i, name in enumerate(names)}
    table = _select_columns(frame, aliases)
    width = len(score_names) if len(score_names) > 1 else _infer_list_width(table, score_names[0])
    size_columns: dict[str, str] = {
        role: aliases[name_by_role[role]] for role in ("weight", "counts") if role in name_by_role
    }
    subsample, row_count, adjusted_arrays = _subsample_rows(
        table, get_max_in_memory_rows(width), size_columns
    )
    if len(subsample) < row_count:
        description = "sample, by count and weight," if adjusted_arrays else "uniform sample"
        emit_warning(
            f"{width} score columns cannot be summarized exactly, so the result is a seeded "
            f"{description} of {len(subsample):,} of the {row_count:,} rows",
            InputWarning,
        )
    columns = dict(zip(aliases, subsample.iter_columns(), strict=True))
    use_float32 = all(is_float32_dtype(columns[name].dtype) for name in score_names)
    if len(score_names) > 1:
        scores = np.array([to_float_array(columns[name], use_float32) for name in score_names]).T
        column_names = list(map(str, score_names))
    else:
        scores = to_score_matrix(columns[score_names[0]], score_names[0], use_float32)
        column_names = build_element_names(score_names[0], scores.shape[1])
    arrays = {role: to_exact_array(columns[name]) for role, name in name_by_role.items()}
    arrays |= adjusted_arrays
    segment_columns = [to_categorical_column(columns[name], str(name)) for name in by]
    return RowSample(
        scores,
        column_names,
        arrays["label"],
        arrays.get("weight"),
        arrays.get("counts"),
        CategoricalColumn.from_columns(segment_columns) if by else None,
        scale,
        row_count,
    )


def _load_frame(frame: object) -> nw.DataFrame:
    """Materialize a frame of any engine, including Dask, as an eager narwhals frame."""
    return collect_frame(open_frame(frame.compute() if is_dask(frame) else frame))


def _select_columns(frame: object, aliases: dict[str, str]) -> object:
    """Select and rename columns. The result is a narwhals frame, or a Dask frame if `frame` is."""
    if is_dask(frame):
        return frame[list(aliases)].rename(columns=aliases)
    table = open_frame(frame)
    schema = table.collect_schema()
    return project_columns(
        table,
        {alias: nw.nth(get_column_index(schema, name, "")) for name, alias in aliases.items()},
    )


def _infer_list_width(frame: object, name: str) -> int:
    """Return the length of the lists in the first rows of the first column."""
    table = open_frame(frame.partitions[0].compute() if is_dask(frame) else frame)
    return to_score_matrix(collect_frame(table.head(100))["c0"], name, use_float32=False).shape[1]


def _subsample_rows(
    frame: object, max_rows: int, size_columns: dict[str, str]
) -> tuple[nw.DataFrame, int, dict[str, np.ndarray]]:
    """Sample at most about `max_rows` rows from the result of `_select_columns`.

    `size_columns` maps "weight" and "counts", if present, to column names. Returns the sampled
    rows, the row count of `frame`, and any adjusted weights and counts under the same keys.
    """
    row_count = (
        len(frame)
        if is_dask(frame) or isinstance(frame, nw.DataFrame)
        else collect_frame(cast(Frame, frame).select(nw.len())).item()
    )
    if row_count <= max_rows:
        return _load_frame(frame), row_count, {}
    if not size_columns and isinstance(frame, nw.DataFrame):
        return frame[sample_row_indices(row_count, max_rows)], row_count, {}
    if not size_columns:
        return _draw_poisson_sample(frame, max_rows / row_count, []), row_count, {}

    compute_histogram = partial(_compute_size_histogram, size_columns=size_columns)
    histogram = (
        reduce_partitions(frame, compute_histogram, np.hstack)
        if is_dask(frame)
        else compute_histogram(frame)
    )
    rate = _solve_sampling_rate(histogram, max_rows)
    candidates = _draw_poisson_sample(frame, rate, list(size_columns.values()))
    weights, counts = (
        to_float_array(candidates[size_columns[role]], use_float32=False)
        if role in size_columns
        else np.ones(len(candidates))
        for role in ("weight", "counts")
    )
    # A candidate's inclusion probability is an upper bound on the probability that any of its
    # observations is sampled, so draw conditionally on its inclusion.
    inclusion_probabilities = np.minimum(1, rate * weights * counts)
    draws = np.random.default_rng(SEED + 2).random(len(candidates)) * inclusion_probabilities
    keys = compute_sampling_keys(draws, counts, weights)
    rows = np.flatnonzero(keys < rate)
    counts, weights = subsample_counts(keys[rows], counts[rows], weights[rows], rate)
    arrays = {"weight": weights, "counts": counts}
    return candidates[rows], row_count, {role: arrays[role] for role in size_columns}


def _build_product(table: Frame, names: Sequence[str]) -> nw.Expr:
    """Return the product of the columns `names` in float64."""
    schema = table.collect_schema()
    return reduce(
        mul, (cast_to_float(nw.col(name), schema[name], table.implementation) for name in names)
    )


def _compute_size_histogram(frame: object, size_columns: dict[str, str]) -> np.ndarray:
    """Bin the rows by the binary exponent of their size, which is count times weight.

    Returns an array with two rows: the row count and the total size of each bin.
    """
    table = open_frame(frame)
    size = _build_product(table, list(size_columns.values()))
    is_valid = size < float("inf")
    for role, name in size_columns.items():
        values = _build_product(table, [name])
        is_valid = is_valid & (values >= 0)
        if role == "counts":
            is_valid = is_valid & (values == values.floor()) & (values <= 2.0**53)
    table = table.select(size=nw.when(is_valid).then(size).otherwise(-1.0))
    size = nw.col("size")
    exponent = nw.when(size > 0).then(size).otherwise(1.0).log(2).floor()
    table = table.filter(size != 0).with_columns(
        power=nw.when(size > 0).then(exponent).otherwise(_INVALID_EXPONENT)
    )
    result = collect_frame(table.group_by("power").agg(size.sum(), rows=nw.len()))
    histogram = np.array([result[name].to_numpy() for name in ("rows", "size")], float)
    if (histogram[1] < 0).any():
        raise InvalidInputError(
            "weight or counts has a value that is negative, missing or infinite, or counts has a "
            "non-integer; correct it, or use 0 to exclude the row"
        )
    return histogram


def _solve_sampling_rate(histogram: np.ndarray, max_rows: int) -> float:
    """Find by bisection the rate at which ``Σ min(1, rate * size)`` is about `max_rows`."""
    row_counts, size_sums = histogram
    if not len(row_counts):
        raise InvalidInputError(
            "weight or counts is zero in every row; expected at least one positive value"
        )
    low, high = max_rows / size_sums.sum(), 2 * (row_counts / size_sums).max()
    for _ in range(60):
        rate = np.sqrt(low) * np.sqrt(high)
        expected_rows = np.minimum(row_counts, rate * size_sums).sum()
        low, high = (rate, high) if expected_rows <= max_rows else (low, rate)
    return float(low)


def _draw_poisson_sample(frame: object, rate: float, factor_names: list[str]) -> nw.DataFrame:
    """Sample each row independently, with probability `rate` times the columns `factor_names`."""
    if is_dask(frame):
        # Dask's `sample` rounds the row count of each partition, which can be 0 for a small one.
        return _load_frame(
            frame.map_partitions(_sample_partition, rate, factor_names, meta=frame._meta)
        )
    table = cast(Frame, frame)
    native_frame = table.to_native()
    if isinstance(table, nw.DataFrame):
        return _load_frame(_sample_partition(native_frame, rate, factor_names))
    if table.implementation.is_polars():
        import polars as pl

        draws = pl.col("draw").hash(SEED) / 2.0**64
        native_frame = native_frame.with_row_index("draw").with_columns(draws)
    elif table.implementation.is_duckdb():  # USING SAMPLE is reproducible only on one thread
        native_frame = native_frame.select("*, hash(row_number() OVER ()) / pow(2, 64) AS draw")
    elif table.implementation.is_spark_like():
        native_frame = native_frame.selectExpr("*", f"rand({SEED}) AS draw")
    else:
        raise InvalidInputError(
            f"frame has too many rows to load, and sampling is not supported for "
            f"{table.implementation}; sample the rows first"
        )
    probability = _build_product(table, factor_names) * rate if factor_names else rate
    return collect_frame(open_frame(native_frame).filter(nw.col("draw") < probability).drop("draw"))


def _sample_partition(
    partition: object,
    rate: float,
    factor_names: list[str],
    partition_info: dict[str, int] | None = None,
) -> object:
    """Draw a Poisson sample of an eager frame. Dask passes `partition_info` for the seed."""
    table = _load_frame(partition)
    sizes = (
        table.select(size=_build_product(table, factor_names))["size"].to_numpy()
        if factor_names
        else 1.0
    )
    rng = np.random.default_rng([SEED, partition_info["number"] if partition_info else 0])
    return table[np.flatnonzero(rng.random(len(table)) < rate * sizes)].to_native()
