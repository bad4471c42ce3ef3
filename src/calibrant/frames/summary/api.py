"""`summarize`: one group-by query, executed by the engine of the data frame."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import mul
from typing import overload

import narwhals as nw
import numpy as np
from narwhals.typing import Frame

from calibrant.formatting.docstrings import fill_docstring
from calibrant.frames.engines import (
    cast_to_float,
    check_numeric_column,
    collect_frame,
    get_scalar_column,
    is_dask,
    open_frame,
    project_columns,
    reduce_partitions,
    to_column_names,
)
from calibrant.frames.list_columns import is_list_column
from calibrant.frames.summary.cell_sums import (
    MISSING_CELL,
    SUM_NAMES,
    CellSums,
    assign_cells,
    build_case_expression,
    factorize_values,
)
from calibrant.frames.summary.result import Summary
from calibrant.frames.summary.row_sample import RowSample, build_row_sample
from calibrant.validation.constants import MAX_SUMMARY_BINS
from calibrant.validation.errors import check_choice
from calibrant.validation.labels import is_missing
from calibrant.validation.options import SCALE_OPTIONS, Label, ScaleOption

SOFT_LABEL_BIN_COUNT = 16  # soft labels are aggregated within equal-width bins of (0, 1)
MAX_SLICE_ROWS = 2**20  # per query on a pandas or Arrow table, to bound the temporary columns
_ZERO_WEIGHT_CELL, _INVALID_WEIGHT_CELL, _INVALID_COUNTS_CELL = range(
    MISSING_CELL + 1, MISSING_CELL + 4
)


@overload
def summarize(
    frame: object,
    score: str,
    label: str,
    weight: str | None = None,
    *,
    counts: str | None = None,
    by: str | Sequence[str] | None = None,
    scale: ScaleOption = "auto",
) -> Summary: ...
@overload
def summarize(
    frame: object,
    score: list[str] | tuple[str, ...],
    label: str,
    weight: str | None = None,
    *,
    counts: str | None = None,
    by: str | Sequence[str] | None = None,
    scale: ScaleOption = "auto",
) -> Summary | RowSample: ...
@fill_docstring
def summarize(
    frame: object,
    score: str | Sequence[str],
    label: str,
    weight: str | None = None,
    *,
    counts: str | None = None,
    by: str | Sequence[str] | None = None,
    scale: ScaleOption = "auto",
) -> Summary | RowSample:
    """Reduce a table of binary scores and labels, in one pass, to a small `Summary`.

    Parameters
    ----------
    frame : data frame
        A pandas, Polars, Arrow, DuckDB, Dask or Spark table. A lazy table is not materialized.
    score : str or list of str
        The score column. For several columns, or a list column with one score per class, the
        result is a `RowSample` of about a million rows, which is used like a `Summary`.
    label : str
        The column of observed outcomes.
    weight, counts : str, optional
        The columns that correspond to ``sample_weight`` and ``counts`` in ``fit``.
    by : str or list of str, optional
        The segment column. Each segment is summarized separately, and several columns are crossed.
    {scale}

    Returns
    -------
    Summary or RowSample
        With ``scale="auto"``, the scale is inferred from all rows when the result is used.

    Examples
    --------
    >>> import polars as pl
    >>> import calibrant as cb
    >>> frame = pl.LazyFrame({"p": [0.1] * 4 + [0.9] * 4, "y": [0, 0, 0, 1, 0, 1, 1, 1]})
    >>> summary = cb.summarize(frame, score="p", label="y")
    >>> cb.IsotonicCalibration().fit(summary).transform([0.1, 0.9])
    array([0.25, 0.75])
    """
    check_choice("scale", scale, SCALE_OPTIONS)
    schema, score_names = open_frame(frame).collect_schema(), to_column_names(score)
    segment_names = [] if by is None else to_column_names(by, "by")
    name_by_role = {
        role: name for role, name in (("weight", weight), ("counts", counts)) if name is not None
    }
    has_list_scores = len(score_names) == 1 and is_list_column(frame, schema, score_names[0])
    scalar_scores = [] if has_list_scores else [("score", name) for name in score_names]
    for role, name in [*scalar_scores, *name_by_role.items()]:
        check_numeric_column(schema, name, role)
    for role, name in [("label", label), *(("by", name) for name in segment_names)]:
        get_scalar_column(schema, name, role)
    name_by_role["label"] = label
    if has_list_scores or len(score_names) > 1:
        return build_row_sample(frame, score_names, name_by_role, segment_names, scale)

    name_by_role = {"score": score_names[0], **name_by_role}
    summarize_frame = partial(
        _summarize_frame, name_by_role=name_by_role, by=segment_names, scale=scale
    )
    if is_dask(frame):
        used_names = list(dict.fromkeys([*name_by_role.values(), *segment_names]))
        return reduce_partitions(frame[used_names], summarize_frame, Summary.of_parts)
    return summarize_frame(frame)


def _summarize_frame(
    frame: object, name_by_role: dict[str, str], by: list[str], scale: ScaleOption
) -> Summary:
    """Summarize a frame or a Dask partition whose columns have been validated."""
    table = open_frame(frame)
    schema = table.collect_schema()
    label_dtype = schema[name_by_role["label"]]
    has_soft_labels = label_dtype.is_float() or label_dtype.is_decimal()
    is_float32 = schema[name_by_role["score"]] == nw.Float32
    columns = {f"by{i}": get_scalar_column(schema, name, "by") for i, name in enumerate(by)}
    segment_keys = list(columns)
    for role, name in name_by_role.items():
        columns[role] = get_scalar_column(schema, name, role)
        if role != "label" or has_soft_labels:
            columns[role] = cast_to_float(columns[role], schema[name], table.implementation)
    slices: list[Frame] = (
        [table.lazy()]
        if table.implementation.is_polars() or isinstance(table, nw.LazyFrame)
        else [table[i : i + MAX_SLICE_ROWS] for i in range(0, len(table), MAX_SLICE_ROWS)]
    )
    summary_by = None if not by else by[0] if len(by) == 1 else tuple(by)
    no_cells = CellSums.create_empty()
    summary = empty_summary = Summary(
        name_by_role["score"], summary_by, scale, is_float32, no_cells, {}, no_cells
    )
    for table_slice in slices:
        query = _build_query(
            project_columns(table_slice, columns),
            set(name_by_role),
            segment_keys,
            is_float32,
            has_soft_labels,
        )
        slice_summary = _fill_summary(empty_summary, collect_frame(query), segment_keys)
        summary = Summary.of_parts([summary, slice_summary])
    return summary


def _build_query(
    frame: Frame, roles: set[str], by: list[str], is_float32: bool, has_soft_labels: bool
) -> Frame:
    """Build the query that computes `SUM_NAMES` for each segment, cell and label.

    `roles` are the columns of `frame`. A sum that would duplicate another one is omitted.
    """
    frame = assign_cells(frame, is_float32)
    score, label, weight, counts = map(nw.col, ("score", "label", "weight", "counts"))
    checks = []
    if "weight" in roles:
        checks.append(("weight", (weight >= 0) & (weight < float("inf")), _INVALID_WEIGHT_CELL))
    if "counts" in roles:
        is_valid = (counts >= 0) & (counts <= 2.0**53) & (counts == counts.floor())
        checks.append(("counts", is_valid, _INVALID_COUNTS_CELL))
    if checks:
        cell = build_case_expression(
            *((nw.col(name) == 0, _ZERO_WEIGHT_CELL) for name, _, _ in checks),
            default=nw.col("cell"),
        )
        for _, is_valid, invalid_cell in checks:
            cell = nw.when(is_valid).then(cell).otherwise(invalid_cell)
        masked_columns = {
            name: nw.when(is_valid).then(nw.col(name)).otherwise(0.0)
            for name, is_valid, _ in checks
        }
        frame = frame.with_columns(cell=cell, **masked_columns)

    def apply_weights(value: nw.Expr) -> nw.Expr:
        return reduce(mul, (nw.col(name) for name, _, _ in checks), value)

    terms = {"score_sum": apply_weights(score)}
    if "counts" in roles:
        terms["count"] = counts
    if "weight" in roles:
        terms |= {
            "weight_sum": weight * counts if "counts" in roles else weight,
            "squared_weight_sum": apply_weights(weight),
        }
    if has_soft_labels:
        soft_label = nw.col("soft_label")
        bin_center = ((soft_label * SOFT_LABEL_BIN_COUNT).floor() + 0.5) / SOFT_LABEL_BIN_COUNT
        frame = frame.with_columns(
            soft_label=nw.when(label > 0, label < 1).then(label).otherwise(0.0)
        ).with_columns(label=nw.when(soft_label > 0).then(bin_center).otherwise(label))
        terms["event_sum"] = apply_weights(soft_label)
    keys = ["cell", "label", *by]
    sums = [nw.col(name).sum() for name in terms]
    return (
        frame.select(*keys, "score", **terms)
        .group_by(keys, drop_null_keys=False)
        .agg(*sums, rows=nw.len(), low=score.min(), high=score.max())
        .head(MAX_SUMMARY_BINS + 1)
    )


def _fill_summary(empty_summary: Summary, result: nw.DataFrame, by: list[str]) -> Summary:
    """Return `empty_summary` with the cells of the query's `result`, and its invalid row counts."""
    columns = {
        name: result[name].to_numpy().astype(float)
        for name in {*SUM_NAMES, "cell", "rows", "low", "high"} & set(result.columns)
    }
    count = columns.get("count", columns["rows"])
    columns = {
        "count": count,
        "weight_sum": count,
        "squared_weight_sum": count,
        "event_sum": np.zeros(len(result)),
    } | columns
    cell = columns["cell"].astype(np.int64)
    labels, label = factorize_values(result["label"].to_list())
    segments: list[Label] = [None]
    segment = np.zeros_like(cell)
    if by:
        segments, segment = factorize_values(
            result.select(by).rows() if len(by) > 1 else result[by[0]].to_list()
        )
    is_unlabeled = np.array(
        [is_missing(value) or value in (np.inf, -np.inf) for value in labels], bool
    )[label]
    invalid_masks = {
        "score": cell == MISSING_CELL,
        "label": is_unlabeled & (cell < MISSING_CELL),
        "weight": cell == _INVALID_WEIGHT_CELL,
        "counts": cell == _INVALID_COUNTS_CELL,
    }
    invalid_counts = {
        role: int(columns["rows"][mask].sum()) for role, mask in invalid_masks.items() if mask.any()
    }
    sums = np.array([columns[name] for name in SUM_NAMES])
    cells = CellSums(segments, labels, segment, cell, label, sums, columns["low"], columns["high"])
    cells.check_size()
    return replace(
        empty_summary,
        cells=cells.take(~is_unlabeled & (cell < MISSING_CELL)),
        invalid=invalid_counts,
        unlabelled=cells.take(invalid_masks["label"]).drop_labels(),
    )
