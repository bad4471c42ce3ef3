"""A bounded record of the rows that an online fit has learnt, to tell new rows from repeated ones.

Rows are counted by time bucket (see `PeriodEncoding.to_bucket_ids`). The ledger stores totals and
hashes, and no scores.
"""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from scipy.special import bdtrc

from calibrant.maps.base import ParameterArray
from calibrant.timeseries.timed_sample import TimedSample
from calibrant.validation.errors import require_condition

_MAX_ENTRY_COUNT = 400  # a year of days; earlier entries are merged into one
_FINGERPRINT_COUNT = 3
_FINGERPRINT_WINDOW_ROWS = 200
_HASH_MODULUS = 2**32
_UNKNOWN_HASH = -1.0
_MAX_P_VALUE = 1e-4  # small, because a stream is tested at every update
_MIN_EQUAL_TOTALS, _MIN_EQUAL_FRACTION = 4, 0.75  # of buckets; fewer can be equal by chance
_MIN_AGGREGATED_COUNT = 10  # a row with this count is an aggregate, which does not recur by chance
UNBOUNDED_TIME = 1e300


class _Column(IntEnum):
    """The columns of `Ledger.entries`."""

    FIRST_BUCKET = 0
    LAST_BUCKET = 1
    LAST_TIME = 2
    ROW_COUNT = 3
    LABEL_SUM = 4
    CHECKSUM = 5
    TIED_PAIRS = 6
    """The pairs of rows with equal fingerprints, among the last `_FINGERPRINT_WINDOW_ROWS`."""
    FINGERPRINTS = 7
    """The first of `_FINGERPRINT_COUNT` columns, which identify the entry's latest rows."""


_COLUMN_COUNT = _Column.FINGERPRINTS + _FINGERPRINT_COUNT


class _Rows(NamedTuple):
    """The ledger's view of the rows of a `TimedSample`."""

    buckets: np.ndarray
    first_times: np.ndarray
    last_times: np.ndarray
    counts: np.ndarray
    label_sums: np.ndarray
    fingerprints: np.ndarray
    """A hash of each row's time and scores."""
    checksums: np.ndarray
    """A hash of each row's fingerprint and label, times its count."""

    @classmethod
    def from_timed_sample(cls, history: TimedSample) -> _Rows:
        """Hash the rows of `history`, which must have times."""
        sample, times = history.sample, history.times
        assert times is not None
        counts, x, y = sample.weights.to_count_array(), sample.scores, sample.y
        labels = y.astype(float) if y.ndim == 1 else y @ np.arange(y.shape[1], dtype=float)
        columns = [x] if x.ndim == 1 else [x[:, 0], x.max(axis=1), x.min(axis=1)]
        hashes = _combine_hashes(np.zeros(len(x), np.uint64), times)
        with np.errstate(over="ignore", under="ignore"):
            for column in columns:  # in float32, because file formats differ in their precision
                hashes = _combine_hashes(hashes, column.astype(np.float32))
        return cls(
            history.period_encoding.to_bucket_ids(times).astype(float),
            times.astype(float),
            (times if history.last_times is None else history.last_times).astype(float),
            counts,
            labels * counts,
            (hashes % _HASH_MODULUS).astype(float),
            _combine_hashes(hashes, labels) * counts.astype(np.uint64),
        )

    def take(self, indices: np.ndarray) -> _Rows:
        """Select the rows at `indices`."""
        return _Rows(*(column[indices] for column in self))

    def compute_totals(self, groups: np.ndarray, group_count: int) -> np.ndarray:
        """Compute the row count, label sum and checksum of each group, as three columns."""
        checksums = np.zeros(group_count, np.uint64)
        np.add.at(checksums, groups, self.checksums)
        sums = (np.bincount(groups, x, group_count) for x in (self.counts, self.label_sums))
        return np.column_stack([*sums, checksums % _HASH_MODULUS])


def _summarize_fingerprints(fingerprints: np.ndarray) -> np.ndarray:
    """Count the tied pairs of the last `fingerprints`, and select those with the fewest ties."""
    values, indices, counts = np.unique(
        fingerprints[::-1][:_FINGERPRINT_WINDOW_ROWS], return_index=True, return_counts=True
    )
    selected_values = np.resize(values[np.lexsort([indices, counts])], _FINGERPRINT_COUNT)
    return np.append(_count_pairs(counts), selected_values)


def _count_pairs(counts: np.ndarray) -> float:
    """Count the pairs within groups whose sizes are `counts`."""
    return float(counts @ (counts - 1) / 2)


def _combine_hashes(hashes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Combine the 64-bit `hashes` with `values`, by the finalizer of SplitMix64."""
    x = np.add(values, 0.0, dtype=float).view(np.uint64)  # adding 0 turns -0 into 0
    x += hashes
    x += np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x ^= x >> shift
        x *= np.uint64(multiplier)
    x ^= x >> 31
    return np.asarray(x)


class LedgerMatch(NamedTuple):
    """The result of comparing rows with a `Ledger`, if some of them may have been learnt."""

    new_fractions: np.ndarray
    """1 for a new row and 0 for any other. If the new rows of a bucket cannot be identified, each
    of its rows has the fraction that they make up."""
    is_recounted: np.ndarray
    """A mask of the rows of those buckets."""
    is_unmatched: np.ndarray
    """A mask of the rows that are not new, in buckets whose totals contradict the ledger, or
    whose match may be a coincidence."""
    is_complete: bool
    """Whether every bucket has at least as many rows as were learnt."""


@dataclass(frozen=True, eq=False)
class Ledger:
    """One entry for each bucket of each update, sorted by bucket.

    An entry covers a range of buckets if the times of its rows are unknown, or if it merges old
    entries. Two ranges are either identical, and then form a group, or disjoint.
    """

    entries: ParameterArray

    @classmethod
    def initialize(cls) -> Ledger:
        """Create an empty ledger."""
        return cls(np.empty((0, _COLUMN_COUNT)))

    @property
    def row_count(self) -> float:
        """The number of observations in all entries."""
        return float(self.entry_row_counts.sum())

    @property
    def entry_row_counts(self) -> np.ndarray:
        """The number of observations in each entry."""
        return self.entries[:, _Column.ROW_COUNT]

    @property
    def last_buckets(self) -> np.ndarray:
        """The last bucket of each entry."""
        return self.entries[:, _Column.LAST_BUCKET]

    def overlaps(self, first_bucket: float, last_bucket: float) -> bool:
        """Return whether any entry is for a bucket in the closed range."""
        first_buckets = self.entries[:, _Column.FIRST_BUCKET]
        return bool(((first_buckets <= last_bucket) & (self.last_buckets >= first_bucket)).any())

    def add_range(self, first_bucket: float, last_bucket: float, row_count: float) -> Ledger:
        """Record `row_count` rows with unknown times, in a range that has no entry yet."""
        entry = np.full(_COLUMN_COUNT, _UNKNOWN_HASH)
        entry[: _Column.LABEL_SUM] = first_bucket, last_bucket, UNBOUNDED_TIME, row_count
        return _build_ledger(np.vstack([self.entries, entry]))

    def add_rows(self, history: TimedSample, is_recounted: np.ndarray) -> Ledger:
        """Record the rows of `history`. Those in `is_recounted` replace their buckets' entries."""
        rows = _Rows.from_timed_sample(history)
        if (np.diff(rows.last_times) < 0).any():
            order = rows.last_times.argsort(kind="stable")
            rows, is_recounted = rows.take(order), is_recounted[order]
        starts = np.append(0, np.flatnonzero(np.diff(rows.buckets)) + 1)
        entry_indices, is_covered = self._find_entries(rows.buckets[starts])
        ranges = np.column_stack([rows.buckets[starts]] * 2)
        ranges[is_covered] = self.entries[entry_indices[is_covered], : _Column.LAST_TIME]
        is_new_range = np.diff(ranges[:, 1], prepend=-np.inf) > 0
        starts, ranges = starts[is_new_range], ranges[is_new_range]
        groups = np.arange(len(starts)).repeat(np.diff(starts, append=len(rows.buckets)))
        entries = np.column_stack(
            [
                ranges,
                np.maximum.reduceat(rows.last_times, starts),
                rows.compute_totals(groups, len(starts)),
                list(map(_summarize_fingerprints, np.split(rows.fingerprints, starts[1:]))),
            ]
        )
        if history.last_times is not None:  # aggregated rows cannot be recognized later
            entries[:, _Column.CHECKSUM :] = _UNKNOWN_HASH
        is_replaced = np.isin(self.last_buckets, ranges[groups[is_recounted], 1])
        return _build_ledger(np.vstack([self.entries[~is_replaced], entries]))

    def merge(self, other: Ledger) -> Ledger:
        """Combine the entries with those of `other`."""
        return _build_ledger(np.vstack([self.entries, other.entries]))

    def select_buckets(self, buckets: np.ndarray) -> Ledger:
        """Keep the entries that cover any of the sorted `buckets`."""
        starts = buckets.searchsorted(self.entries[:, _Column.FIRST_BUCKET])
        return Ledger(self.entries[starts < buckets.searchsorted(self.last_buckets, side="right")])

    def contains_buckets(self, buckets: np.ndarray) -> np.ndarray:
        """Return a mask of the `buckets` that have an entry."""
        return self._find_entries(buckets.astype(float))[1]

    def _find_entries(self, buckets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the index of the first entry for each of `buckets`, and whether there is one."""
        indices = self.last_buckets.searchsorted(buckets)
        first_buckets = np.append(self.entries[:, _Column.FIRST_BUCKET], np.inf)
        return indices, first_buckets[indices] <= buckets

    def match(self, history: TimedSample, is_log: bool) -> LedgerMatch | None:
        """Find the rows of `history` that were learnt, or return None if all of them are new.

        `is_log` states that repeated rows are expected. Rows that cannot be recognized are then
        unmatched rather than new, unless the input starts at the last learnt time.
        """
        assert history.times is not None
        buckets = history.period_encoding.to_bucket_ids(history.times).astype(float)
        entry_indices, is_covered = self._find_entries(buckets)
        if not is_covered.any():
            return None
        is_first_entry = np.diff(self.last_buckets, prepend=-np.inf) > 0
        entry_groups, starts = is_first_entry.cumsum() - 1, np.flatnonzero(is_first_entry)
        last_times = np.maximum.reduceat(self.entries[:, _Column.LAST_TIME], starts)
        candidates = np.flatnonzero(is_covered)
        groups = entry_groups[entry_indices[candidates]]
        is_earlier = history.times[candidates].astype(float) <= last_times[groups]
        candidates, groups = candidates[is_earlier], groups[is_earlier]
        if not len(candidates):
            return None

        rows = _Rows.from_timed_sample(history).take(candidates)
        entry_totals = self.entries[:, _Column.ROW_COUNT : _Column.TIED_PAIRS]
        expected, actual = (
            np.add.reduceat(entry_totals, starts),
            rows.compute_totals(groups, len(starts)),
        )
        expected[:, 2] %= _HASH_MODULUS
        is_unknown = np.minimum.reduceat(entry_totals[:, 2], starts) == _UNKNOWN_HASH
        has_label_sum = np.minimum.reduceat(entry_totals[:, 1], starts) >= 0
        is_equal = np.isclose(actual[:, :2], expected[:, :2], rtol=1e-9)
        has_equal_totals = is_equal[:, 0] & (is_equal[:, 1] | ~has_label_sum)
        is_present = actual[:, 0] > 0
        fingerprints = self.entries[is_present[entry_groups], _Column.FINGERPRINTS :]
        has_fingerprints = np.isin(fingerprints, rows.fingerprints).all(axis=1)
        has_surplus = (actual[:, 0] > expected[:, 0]) & ~is_equal[:, 0]
        has_deficit = (actual[:, 0] < expected[:, 0]) & ~is_equal[:, 0]
        new_fractions = np.ones(len(buckets))
        new_fractions[candidates] = 0
        is_recounted, is_unmatched = np.zeros((2, len(buckets)), bool)
        is_exact = (actual == expected)[:, ::2].all(axis=1)
        is_exact[entry_groups[(actual[entry_groups] == entry_totals)[:, ::2].all(axis=1)]] = True
        is_identified = is_exact[groups]
        for group in np.flatnonzero(has_surplus):
            indices = np.flatnonzero(groups == group)
            group_rows, input_indices = rows.take(indices), candidates[indices]
            if (is_new := _find_appended_rows(group_rows, expected[group])) is not None:
                new_fractions[input_indices], is_identified[indices] = is_new, ~is_new
            else:
                new_fractions[input_indices] = _compute_new_fractions(group_rows, expected[group])
                is_recounted[input_indices] = True
        tie_rate = self._estimate_tie_rate(history.sample.scores)
        has_repeated_rows = (
            history.last_times is not None
            or (is_unknown & is_present).any()
            # The scores may have been rounded since they were learnt.
            or has_equal_totals.sum()
            >= max(_MIN_EQUAL_TOTALS, _MIN_EQUAL_FRACTION * is_present.sum())
            or _compute_checksum_p_value(
                rows.take(is_identified), groups[is_identified], len(fingerprints), tie_rate
            )
            < _MAX_P_VALUE
            or _compute_fingerprint_p_value(
                rows, fingerprints, has_fingerprints, tie_rate * actual[:, 0].max()
            )
            < _MAX_P_VALUE
        )
        starts_at_last_time = rows.first_times.min() >= last_times[-1]
        if not has_repeated_rows:
            has_last_rows = has_fingerprints[-1] and len(set(fingerprints[-1])) > 2
            is_grown_log = has_fingerprints.all() and has_surplus.any()
            if not is_log or (starts_at_last_time and not has_last_rows and not is_grown_log):
                return None
            if not is_grown_log:
                new_fractions[candidates], is_recounted[:] = 0, False
            is_complete = bool(is_grown_log and not has_deficit.any())
            return LedgerMatch(new_fractions, is_recounted, new_fractions < 1, is_complete)
        is_contradicted = ~has_equal_totals & ~has_surplus
        first_group = groups.min()
        if not is_equal[first_group, 0] and not is_unknown[first_group]:
            # A rolling log can start within a bucket. At the last time, that hides its new rows.
            is_contradicted[first_group] = starts_at_last_time and not is_identified.any()
        is_unmatched[candidates] = is_contradicted[groups]
        return LedgerMatch(new_fractions, is_recounted, is_unmatched, not has_deficit.any())

    def _estimate_tie_rate(self, new_scores: np.ndarray) -> float:
        """Estimate the probability that two rows of one bucket have the same time and scores."""
        entries = self.entries[self.entries[:, _Column.CHECKSUM] != _UNKNOWN_HASH]
        # Pairs are observed within each entry, and between the first fingerprints of entries.
        cross_tie_count, cross_pair_count = (
            _count_pairs(np.unique(entries[:, column], return_counts=True)[1])
            for column in (_Column.FINGERPRINTS, _Column.LAST_BUCKET)
        )
        pair_count = _count_pairs(entries[:, _Column.ROW_COUNT].clip(1, _FINGERPRINT_WINDOW_ROWS))
        x = new_scores.flat[:_FINGERPRINT_WINDOW_ROWS].astype(float)
        prior_tie_count = 0.1 * np.allclose(x, x.round(5), rtol=1e-7, atol=0)  # rounded scores tie
        tie_count = entries[:, _Column.TIED_PAIRS].sum() + cross_tie_count + prior_tie_count
        return float(tie_count / (pair_count + cross_pair_count + 1))

    def validate(self) -> None:
        """Check the entries loaded from a file."""
        require_condition(
            self.entries.ndim == 2 and self.entries.shape[1] == _COLUMN_COUNT,
            f"state.ledger must have {_COLUMN_COUNT} columns, but has shape {self.entries.shape}",
        )
        require_condition(
            (np.abs(self.entries) <= UNBOUNDED_TIME).all()
            and (np.diff(self.last_buckets) >= 0).all()
            and (self.entries[:, _Column.FIRST_BUCKET] <= self.last_buckets)
            & (self.entry_row_counts > 0),
            f"state.ledger must have sorted ranges, positive row counts, and values within "
            f"±{UNBOUNDED_TIME:g}",
        )


def _compute_checksum_p_value(
    rows: _Rows, groups: np.ndarray, entry_count: int, tie_rate: float
) -> float:
    """Approximate the probability that new `rows` equal the learnt rows of their `groups`.

    This is Stirling's approximation of the multinomial probability of each group's distinct rows,
    times the number of ways to choose the groups from the `entry_count` that were compared.
    """
    if rows.counts.max(initial=0) >= _MIN_AGGREGATED_COUNT:
        return 0.0
    _, indices, counts = np.unique(rows.checksums, return_index=True, return_counts=True)
    group_sizes = np.bincount(groups)
    probabilities = (2 * np.pi * counts) ** -0.5
    single_row_probabilities = group_sizes[groups[indices]] * max(tie_rate, 1e-12) / np.e
    probabilities = np.minimum(probabilities, np.where(counts > 1, 1, single_row_probabilities))
    group_sizes = group_sizes[group_sizes > 0]
    log_p_value = np.log(probabilities).sum() + np.log(2 * np.pi * group_sizes).sum() / 2
    return math.exp(min(log_p_value + math.log(math.comb(entry_count, len(group_sizes))), 0))


def _compute_fingerprint_p_value(
    rows: _Rows, fingerprints: np.ndarray, is_matched: np.ndarray, prior_rate: float
) -> float:
    """Compute the probability that new `rows` have all the `fingerprints` of this many entries.

    Coarse scores recur by chance, at the Good-Turing rate of `rows`, shrunk towards `prior_rate`.
    """
    counts = np.bincount(np.unique(rows.fingerprints, return_inverse=True)[1], rows.counts)
    recurrence_rate = (counts[counts > 1].sum() + 20 * min(prior_rate, 1)) / (counts.sum() + 20)
    is_usable = (np.diff(np.sort(fingerprints)) > 0).all(axis=1)
    if not (match_count := is_matched[is_usable].sum()):
        return 1.0
    return float(bdtrc(match_count - 1, is_usable.sum(), recurrence_rate**_FINGERPRINT_COUNT))


def _find_appended_rows(rows: _Rows, learnt_totals: np.ndarray) -> np.ndarray | None:
    """Return a mask of a bucket's new `rows`, if the first or last ones have the learnt totals."""
    learnt_count, _, learnt_checksum = learnt_totals
    for order in (slice(None), slice(None, None, -1)):
        is_learnt = rows.counts[order].cumsum() <= learnt_count
        if rows.checksums[order][is_learnt].sum() % _HASH_MODULUS == learnt_checksum:
            return np.asarray(~is_learnt[order])
    return None


def _compute_new_fractions(rows: _Rows, learnt_totals: np.ndarray) -> np.ndarray:
    """Compute the fraction of a bucket's `rows` that is new; by class, for labels of 0 and 1."""
    learnt_count, learnt_events, _ = learnt_totals
    is_event = rows.label_sums > 0
    class_counts = np.bincount(is_event, rows.counts, 2)
    learnt_class_counts = np.array([learnt_count - learnt_events, learnt_events])
    if (rows.label_sums == is_event * rows.counts).all() and (
        (learnt_class_counts >= 0) & (learnt_class_counts <= class_counts)
    ).all():
        return np.asarray(1 - learnt_class_counts / class_counts.clip(1))[is_event.astype(int)]
    return np.full(len(rows.counts), 1 - learnt_count / rows.counts.sum())


def _build_ledger(entries: np.ndarray) -> Ledger:
    """Sort `entries`, and merge the earliest ones if there are more than `_MAX_ENTRY_COUNT`."""
    entries = entries[entries[:, _Column.LAST_BUCKET].argsort(kind="stable")]
    if len(entries) <= _MAX_ENTRY_COUNT:
        return Ledger(entries)
    last_buckets = entries[:, _Column.LAST_BUCKET]
    end = last_buckets.searchsorted(last_buckets[-_MAX_ENTRY_COUNT], side="right")
    merged_entry = np.full(_COLUMN_COUNT, _UNKNOWN_HASH)
    merged_entry[: _Column.ROW_COUNT] = entries[:end, : _Column.ROW_COUNT].max(axis=0)
    merged_entry[_Column.FIRST_BUCKET] = entries[0, _Column.FIRST_BUCKET]
    merged_entry[_Column.ROW_COUNT] = entries[:end, _Column.ROW_COUNT].sum()
    if (label_sums := entries[:end, _Column.LABEL_SUM]).min() >= 0:
        merged_entry[_Column.LABEL_SUM] = label_sums.sum()
    return Ledger(np.vstack([merged_entry, entries[end:]]))
