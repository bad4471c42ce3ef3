"""Seeded random subsampling of rows, to bound the time and memory of a computation.

Each observation is retained with probability min(1, rate × weight), and its weight is divided by
that probability (Horvitz-Thompson), so sums are unbiased. A row with a count is sampled as that
many observations, so confidence intervals remain valid.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import numpy as np

from calibrant.validation.sample import Sample, Weights

SEED = 7919  # not 0, which would repeat the random stream of data that was simulated with seed 0


def subsample_rows(
    sample: Sample, max_rows: int, *, stratify: bool = True
) -> tuple[Sample, np.ndarray | slice]:
    """Reduce `sample` to at most `max_rows` rows, and return it with their ascending indices.

    With `stratify`, each class has an equal expected number of observations, or all of its own if
    it has fewer (case-control sampling).
    """
    row_count, weights, y = len(sample), sample.weights, sample.y
    if row_count <= max_rows:
        return sample, slice(None)
    if not stratify and weights.values is None:
        indices = sample_row_indices(row_count, max_rows)
        return sample.take(indices), indices
    class_factors = np.broadcast_to(1.0, row_count)
    if stratify:
        inverse_totals = 1 / sample.class_totals.clip(1e-300)
        if sample.is_binary:
            class_factors = (1.0 - y) * inverse_totals[0] + y * inverse_totals[1]
        else:
            class_factors = inverse_totals[y] if y.ndim == 1 else y @ inverse_totals
    sampling_weights = class_factors
    if weights.has_importance:
        sampling_weights = class_factors * (weights.to_array() / weights.to_count_array())
    reservoir = ReservoirSampler[np.ndarray](max_rows, np.take)
    reservoir.add(row_count, lambda indices: indices, weights.counts, sampling_weights)
    (indices,) = reservoir.get_chunks()
    counts, new_weights = reservoir.rescale_counts_and_weights(
        None if weights.counts is None else weights.counts[indices], sampling_weights[indices]
    )
    importance = cast(np.ndarray, new_weights) / class_factors[indices]
    weights = Weights.from_importance(len(indices), importance, counts)
    return replace(sample.take(indices), weights=weights), indices


def sample_row_indices(row_count: int, size: int) -> np.ndarray:
    """Draw `size` indices below `row_count` uniformly without replacement, in ascending order."""
    rng = np.random.default_rng(SEED)
    return np.sort(rng.choice(row_count, size, replace=False, shuffle=False))


class ReservoirSampler[Chunk]:
    """A random sample of at most `max_rows` rows of a stream, in their original order.

    Each row gets a random key, and the rows with the smallest keys are retained (priority
    sampling). Systematic sampling could alias with a period in the data, such as an image's width.
    ``take_rows(chunk, indices)`` must return the rows of `chunk` at `indices`.
    """

    def __init__(self, max_rows: int, take_rows: Callable[[Chunk, np.ndarray], Chunk]) -> None:
        self.max_rows, self.seen_row_count = max_rows, 0
        self._take_rows, self._rng = take_rows, np.random.default_rng(SEED)
        self._keyed_chunks: list[tuple[np.ndarray, Chunk]] = []
        self._stored_row_count, self._key_threshold = 0, np.inf

    def add(
        self,
        row_count: int,
        fetch_rows: Callable[[np.ndarray], Chunk],
        counts: np.ndarray | None = None,
        weights: np.ndarray | None = None,
    ) -> None:
        """Add `row_count` rows. `fetch_rows` receives the indices of those that may be retained.

        Rows with a count or weight of 0 get infinite keys, and are evicted first.
        """
        keys = compute_sampling_keys(self._rng.random(row_count), counts, weights)
        indices = np.flatnonzero(keys <= self._key_threshold)
        self._keyed_chunks.append((keys[indices], fetch_rows(indices)))
        self.seen_row_count += row_count
        self._stored_row_count += len(indices)
        # Evicting after every chunk would take quadratic time.
        if self._stored_row_count > 1.2 * self.max_rows:
            self._drop_excess_rows()

    def get_chunks(self) -> list[Chunk]:
        """Return the non-empty chunks, reduced to the retained rows."""
        if self._stored_row_count > self.max_rows:
            self._drop_excess_rows()
        return [chunk for keys, chunk in self._keyed_chunks if len(keys)]

    def rescale_counts_and_weights(
        self, counts: np.ndarray | None, weights: np.ndarray | None
    ) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Apply `subsample_counts` to the `counts` and `weights` of the rows of `get_chunks`."""
        keys = self._get_keys()
        new_counts, new_weights = (
            np.ones(len(keys)) if values is None else values.astype(float)
            for values in (counts, weights)
        )
        new_counts, new_weights = subsample_counts(
            keys, new_counts, new_weights, self._key_threshold
        )
        return None if counts is None else new_counts, None if weights is None else new_weights

    def _get_keys(self) -> np.ndarray:
        return np.concatenate([keys for keys, _ in self._keyed_chunks])

    def _drop_excess_rows(self) -> None:
        last_index = self.max_rows - 1
        self._key_threshold = min(np.partition(self._get_keys(), last_index)[last_index], 1e300)
        # Chunks are replaced one at a time, so that memory use does not double.
        for chunk_index, (keys, chunk) in enumerate(self._keyed_chunks):
            indices = np.flatnonzero(keys <= self._key_threshold)
            self._keyed_chunks[chunk_index] = keys[indices], self._take_rows(chunk, indices)
        self._keyed_chunks = [(keys, chunk) for keys, chunk in self._keyed_chunks if len(keys)]
        self._stored_row_count = min(
            self.max_rows, sum(len(keys) for keys, _ in self._keyed_chunks)
        )


def compute_sampling_keys(
    draws: np.ndarray, counts: np.ndarray | None, weights: np.ndarray | None
) -> np.ndarray:
    """Convert each row's uniform draw to the minimum of `counts` draws, divided by its weight.

    A row has a retained observation if its key is at most the sampling rate.
    """
    with np.errstate(all="ignore"):
        if counts is not None:
            draws = np.where(counts > 0, -np.expm1(np.log1p(-draws) / counts), np.inf)
        return draws if weights is None else draws / weights


def subsample_counts(
    keys: np.ndarray, counts: np.ndarray, weights: np.ndarray, rate: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the retained counts and the new weights of rows whose `keys` are at most `rate`."""
    min_draws, probability = keys * weights, np.minimum(weights, 1 / rate) * rate
    conditional_probability = ((probability - min_draws) / (1 - min_draws)).clip(0, 1)
    new_counts = 1.0 + np.random.default_rng(SEED + 1).binomial(
        counts.astype(np.int64) - 1, conditional_probability
    )
    return new_counts, np.maximum(weights, 1 / rate)


def expand_rates_to_outcomes(
    rates: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Split each rate among `counts` observations into 1s, 0s and one fractional remainder.

    Return the source row index, the outcome and the count of each new row. Without this step, every
    cross-validation fold would have the same rate, which leaks test labels into training.
    """
    event_counts, remainder = np.divmod((rates * counts).round(6), 1)
    new_counts = np.concatenate(
        [event_counts, counts - event_counts - (remainder > 0), remainder > 0]
    )
    outcomes = np.concatenate([np.ones(len(rates)), np.zeros(len(rates)), remainder])
    indices = np.flatnonzero(new_counts > 0)
    return indices % len(rates), outcomes[indices], new_counts[indices]
