"""Each row's quantile among times or scores, and blocks of consecutive quantiles."""

import numpy as np


def compute_midquantiles(values: np.ndarray, counts: np.ndarray | None) -> np.ndarray:
    """Compute the proportion of `counts` below each of `values`, where ties count half."""
    codes = np.unique(values, return_inverse=True)[1]
    sizes = np.bincount(codes, counts)
    return np.asarray(((sizes.cumsum() - sizes / 2) / sizes.sum())[codes])


def assign_quantile_blocks(
    values: np.ndarray, counts: np.ndarray | None, max_block_count: int
) -> np.ndarray:
    """Number each row's block from 0, by ascending value. Blocks have about equal sums of `counts`.

    Rows with the same value are in the same block, so there may be fewer than `max_block_count`.
    """
    blocks = (compute_midquantiles(values, counts) * max_block_count).astype(np.intp)
    return np.asarray((np.cumsum(np.bincount(blocks) > 0) - 1)[blocks])
