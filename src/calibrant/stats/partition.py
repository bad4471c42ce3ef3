"""Sums and other reductions over the subsets of a partition, such as periods or clusters."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Partition(NamedTuple):
    """An assignment of items to `size` subsets, some of which may be empty."""

    codes: np.ndarray | None = None
    """Each item's subset. None puts all items in one subset, for which reductions are faster."""
    size: int = 1

    def sum(self, values: np.ndarray, weight: np.ndarray | None = None) -> np.ndarray:
        """Sum `values`, times `weight` if given, over each subset. Items are on the first axis."""
        if self.codes is None:
            total = values.sum(axis=0, dtype=float) if weight is None else weight @ values
            return np.asarray(total, float)[None]
        if values.ndim > 1:
            return np.column_stack([self.sum(column, weight) for column in values.T])
        return np.bincount(self.codes, values if weight is None else values * weight, self.size)

    def sum_outer_products(
        self, features: np.ndarray | Sequence[np.ndarray], weight: np.ndarray
    ) -> np.ndarray:
        """Compute Σ `weight` x xᵀ in each subset. `features` has a row for each element of x."""
        sums = np.empty((self.size, len(features), len(features)))
        for i, feature in enumerate(features):
            weighted_feature = feature * weight
            for j in range(i + 1):
                sums[:, i, j] = sums[:, j, i] = self.sum(features[j], weighted_feature)
        return sums

    def compute_mean(self, values: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Compute the weighted mean of `values` in each subset, or 0 if it has no weight."""
        return np.asarray(self.sum(values, weight) / self.sum(weight).clip(1e-300))

    def compute_max(self, values: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        """Compute each subset's maximum of `values`, within any `mask`, or −inf if it has none."""
        mask = np.ones(len(values), bool) if mask is None else mask
        if self.codes is None:
            return np.array([values.compress(mask).max(initial=-np.inf)])
        maxima = np.full(self.size, -np.inf)
        np.maximum.at(maxima, self.codes[mask], values[mask])
        return maxima

    def expand(self, subset_values: np.ndarray) -> np.ndarray:
        """Return an array that broadcasts to the value of each item's subset."""
        return subset_values if self.codes is None else subset_values[self.codes]

    def take(self, indices: np.ndarray | slice) -> Partition:
        """Select the items at `indices`."""
        return self if self.codes is None else Partition(self.codes[indices], self.size)

    def intersect(self, codes: np.ndarray) -> tuple[Partition, Partition]:
        """Split each subset by the non-negative integer `codes` of its items.

        Return the partition of the items into the intersections, and of those into the subsets.
        """
        if self.codes is None:
            return Partition(codes, int(codes.max()) + 1), self
        keys, new_codes = np.unique(codes * np.int64(self.size) + self.codes, return_inverse=True)
        return Partition(new_codes, len(keys)), Partition(keys % self.size, self.size)
