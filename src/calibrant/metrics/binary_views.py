"""Reductions of a multiclass sample to binary samples: top-label and one-vs-rest."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import get_args

import numpy as np

from calibrant.numerics.arrays import to_column_major
from calibrant.numerics.blocks import map_parallel, reduce_blocks
from calibrant.stats.duplicates import group_duplicate_rows
from calibrant.validation.errors import check_choice
from calibrant.validation.options import MetricKind
from calibrant.validation.sample import Sample

_COLUMN_BATCH_SIZE = 16  # columns that are transposed together: one cache line of float32


def to_top_label_sample(sample: Sample) -> Sample:
    """Return the binary sample of each row's highest probability and whether its class is correct.

    A binary `sample` is returned unchanged.
    """
    if sample.is_binary:
        return sample

    def fill_block(
        p: np.ndarray, y: np.ndarray, confidence: np.ndarray, correctness: np.ndarray
    ) -> int:
        row_indices = np.arange(len(p))
        if y.ndim == 1 and p.shape[1] <= 32:  # NumPy's argmax is slow on short rows
            columns = to_column_major(p)
            columns.max(axis=1, out=confidence)
            if np.count_nonzero(columns == confidence[:, None]) == len(p):  # no tied maximum
                np.equal(p.take(row_indices * p.shape[1] + y), confidence, out=correctness)
                return len(p)
        top_class = p.argmax(axis=1)
        confidence[:] = p[row_indices, top_class]
        correctness[:] = top_class == y if y.ndim == 1 else y[row_indices, top_class]
        return len(p)

    confidence = np.empty(len(sample), sample.scores.dtype)
    correctness = np.empty(len(sample), bool if sample.y.ndim == 1 else float)
    reduce_blocks(fill_block, sample.scores, sample.y, confidence, correctness)
    return sample.as_binary(confidence, correctness)


def group_duplicate_cases(sample: Sample) -> Sample:
    """Apply `group_duplicate_rows` to a `sample` with any number of classes."""
    if sample.groups is not None:
        return sample
    grouped = group_duplicate_rows(to_top_label_sample(sample))
    return replace(sample, groups=grouped.groups, metadata=grouped.metadata)


def map_one_vs_rest[T](function: Callable[[Sample], T], sample: Sample) -> list[T]:
    """Apply `function` to each class's one-vs-rest sample, or once to a binary `sample`."""
    if sample.is_binary:
        return [function(sample)]
    batch_size = _COLUMN_BATCH_SIZE if len(sample.classes) >= 4 * _COLUMN_BATCH_SIZE else 1

    def map_batch(start: int) -> list[T]:
        columns = np.ascontiguousarray(sample.scores[:, start : start + batch_size].T)
        return [
            function(sample.as_binary(p, sample.get_class_indicator(column)))
            for column, p in enumerate(columns, start)
        ]

    starts = range(0, len(sample.classes), batch_size)
    # Threads are faster only on arrays for which NumPy releases the GIL for long enough.
    batches = map_parallel(map_batch, starts) if len(sample) > 50_000 else map(map_batch, starts)
    return list(chain(*batches))


def evaluate_binary_views(
    metric: Callable[[Sample], float], sample: Sample, kind: MetricKind | None
) -> list[float]:
    """Evaluate a binary `metric` on the top label, or on each class if `kind` is "classwise".

    A binary `sample` is evaluated on its positive class, unless `kind` is "top-label".
    """
    if kind is not None:
        check_choice("kind", kind, get_args(MetricKind))
    if kind == "top-label" and sample.is_binary:
        p, y = sample.scores, sample.y
        sample = sample.as_binary(np.maximum(p, 1 - p), np.where(p > 0.5, y, 1.0 - y))
    return map_one_vs_rest(metric, sample if kind == "classwise" else to_top_label_sample(sample))
