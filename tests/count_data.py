"""Test data in which three rows account for most of the observation counts."""

import numpy as np


def make_skewed_count_data(n_rows=20_000):
    """Return calibrated three-class probabilities, labels and counts."""
    rng = np.random.default_rng(0)
    p = rng.dirichlet([0.3] * 3, n_rows)
    y = (p.cumsum(axis=1) < rng.random((n_rows, 1))).sum(axis=1)
    counts = np.ones(n_rows, int)
    indices = [10, n_rows // 2, n_rows - 10]
    p[indices], y[indices], counts[indices] = [0.5, 0.3, 0.2], [0, 1, 2], [15_000, 9000, 6000]
    return p, y, counts
