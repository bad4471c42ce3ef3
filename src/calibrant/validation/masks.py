"""Masked classes: those that a row of class scores excludes, such as the padding of a short row.

A masked class is represented by a probability of exactly 0, which is a logit of −inf. A finite
sentinel such as −9999 is converted to −inf before a method or a map receives it. A fit infers one
`MaskRule`, which is saved and applied to every later row.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from calibrant.numerics.arrays import (
    MIN_POSITIVE_FLOAT64,
    Array,
    as_float,
    clip,
    get_namespace,
    softmax,
    to_column_major,
    to_numpy,
)
from calibrant.numerics.blocks import map_blocks, reduce_blocks
from calibrant.validation.scales import LOGPROB, Scale

DEFAULT_MASK_GAP = 1000.0
_MAX_SENTINEL = -99.0  # a higher logit is always a real score
_DEFAULT_GAP_FACTOR = 10.0  # a logit this many times lower than every other one is a sentinel
# A log-softmax or rounding spreads a sentinel s over [s, 0.9 s]. With at least 5 scores in that
# cluster, it is a sentinel if no other score is below 0.7 s.
_CLUSTER_FACTOR, _SEPARATION_FACTOR, _MIN_CLUSTER_SIZE = 0.9, 0.7, 5
_MAX_MASKED_LABEL_RATE = 0.02  # of the rows that have a masked class
# The proportion of probabilities within a factor of 10 of the lowest: at least 0.1 for forests and
# nearest neighbors, and under 0.05 for the softmax of all but the weakest models.
_MIN_CENSORED_PROPORTION = 0.05
_MAX_UNDERFLOW_PROBABILITY = 1e-30
_MAX_CENSORING_SCORES = 2**16


@dataclass(frozen=True)
class MaskRule:
    """Which scores of a row of classes are masks. The default is none."""

    is_enabled: bool = False
    """Whether a probability of 0 is a mask. If not, it is a low score like a forest's 0."""
    gap: float = math.inf
    """A logit this far below 0 and its row's maximum is a sentinel for −inf."""
    masked_label_count: int = 0
    """The number of calibration rows whose true class had a probability of 0."""

    @classmethod
    def from_scores(
        cls,
        x: Array,
        min_score: float,
        scale: Scale,
        label_candidates: list[np.ndarray],
        counts: np.ndarray | None,
    ) -> MaskRule:
        """Infer the rule from the valid class scores `x` and their outcomes.

        `label_candidates` has the encoded labels under each class order that is still possible.
        """
        if scale.supports_masking:
            if min_score > _MAX_SENTINEL:
                return cls(True, DEFAULT_MASK_GAP)
            rule = cls(True, _infer_mask_gap(x := to_numpy(x), min_score))
        elif scale.base.is_probability and min_score <= 0 and x.shape[1] > 2:
            rule, x = cls(), to_numpy(x)
        else:  # two probabilities are equivalent to one, which has no mask
            return cls()
        mask = map_blocks(lambda block: rule.find_masked(block, scale), x, bool)
        if not mask.any():
            return rule
        row_counts = np.ones(len(x)) if counts is None else counts
        label_count = min(row_counts @ compute_masked_label_mass(mask, y) for y in label_candidates)
        is_enabled = label_count <= _compute_max_masked_labels(x, mask, scale, row_counts)
        return cls(bool(is_enabled), rule.gap, round(label_count))

    def merge(self, other: MaskRule) -> MaskRule:
        """Return this rule, disabled if the later rows that gave `other` refute it."""
        is_refuted = not other.is_enabled and other.masked_label_count > 1
        return replace(
            self, is_enabled=self.is_enabled and not is_refuted, gap=min(self.gap, other.gap)
        )

    def is_in_mask_range(self, min_score: float, scale: Scale) -> bool:
        """Return whether `find_masked` can be true for scores whose minimum is `min_score`."""
        return min_score <= (-self.gap if scale.supports_masking else 0)

    def find_masked(self, x: Array, scale: Scale) -> Array:
        """Return whether each of the class scores `x` represents a probability of 0."""
        return _find_masked_logits(x, self.gap) if scale.supports_masking else x <= 0

    def replace_sentinels(self, x: Array, scale: Scale) -> Array:
        """Replace each sentinel among the class scores `x` with −inf."""
        if self.gap == math.inf or not scale.supports_masking:
            return x
        if isinstance(x, np.ndarray) and x.min(initial=0) > np.float64(-self.gap):
            return x
        return get_namespace(x).where(self.find_masked(x, scale), -math.inf, x)

    def to_base(self, x: Array, scale: Scale) -> Array:
        """Convert scores without sentinels to ``scale.base``, on which only a mask is 0 or −inf."""
        p = scale.to_base(x, multiclass=x.ndim == 2)
        if scale is not LOGPROB or not self.is_enabled:
            return p
        # The exponential underflows to 0 and, which matters for two classes, rounds to 1.
        xp, mask = get_namespace(x), x == -math.inf
        p = xp.where(mask, 0.0, clip(p, MIN_POSITIVE_FLOAT64))
        if x.shape[1] > 2:
            return p
        return xp.where(xp.any(mask, axis=1, keepdims=True), p, clip(p, None, 1 - 2.0**-53))


NO_MASKS = MaskRule()


def apply_class_mask(p: Array, mask: Array) -> Array:
    """Set the probabilities `p` to 0 where the (n, k) `mask` is true, and renormalize those rows.

    If `p` has shape (n,), it is the probability of the second of two classes. A row of zeros, in
    which every class is masked, becomes uniform.
    """
    xp = get_namespace(p)
    if mask.shape[1] == 2:
        masked_p = xp.astype(~mask, p.dtype)
    else:
        masked_p = xp.where(mask, 0.0, clip(p, float(xp.finfo(p.dtype).smallest_normal)))
        masked_p = xp.where(xp.all(mask, axis=1, keepdims=True), 1.0, masked_p)
        masked_p = masked_p / xp.sum(masked_p, axis=1, keepdims=True)
    if p.ndim == 1:
        return xp.where(xp.any(mask, axis=1), masked_p[:, 1], p)
    return xp.where(xp.any(mask, axis=1, keepdims=True), masked_p, p)


def compute_masked_label_mass(mask: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Compute the proportion of each row's encoded label `y` that is on a masked class."""
    if y.ndim == 2:
        return (y * mask).sum(axis=1, dtype=float)
    if mask.shape[1] == 2:
        return mask[:, 0] * (1.0 - y) + mask[:, 1] * y
    return mask[np.arange(len(y)), y].astype(float)


def _compute_max_masked_labels(
    x: np.ndarray, mask: np.ndarray, scale: Scale, counts: np.ndarray
) -> float:
    """Compute how many true classes may be in `mask` if it is deliberate; −1 if it cannot be.

    The more the zeros resemble those of a random forest, the fewer outcomes refute them.
    """
    is_padding = x.shape[1] > 2 and bool((mask[:, 1:] >= mask[:, :-1]).all())
    has_sentinel = scale.supports_masking and bool((mask & (x > -math.inf)).any())
    is_censored = not has_sentinel and _is_censored(x, mask, scale)
    evidence_count = scale.supports_masking + is_padding + (not is_censored)
    if evidence_count > 1:
        return max(1.0, _MAX_MASKED_LABEL_RATE * float(counts @ mask.any(axis=1)))
    is_unanimous = is_censored and bool(((~mask).sum(axis=1) == 1).any())
    return -1 if evidence_count == 0 else 0 if is_unanimous else 1


def _is_censored(x: np.ndarray, mask: np.ndarray, scale: Scale) -> bool:
    """Return whether the zeros in `mask` look like probabilities below the resolution of `x`.

    Votes and rounded probabilities accumulate just above 0, and those that underflow approach the
    limit of their type.
    """
    rows = slice(None, None, x.size // _MAX_CENSORING_SCORES + 1)
    x, mask = as_float(x[rows]), mask[rows]
    with np.errstate(under="ignore"):
        p = (softmax(x) if scale.supports_masking else scale.to_base(x))[~mask]
    min_p, reference_count = p.min(initial=1.0), p.size
    if not scale.supports_masking:
        if min_p < _MAX_UNDERFLOW_PROBABILITY:
            return True
        reference_count = min(p.size, np.count_nonzero(mask))  # fine rounding gives few zeros
    return bool(np.count_nonzero(p < 10 * min_p) >= _MIN_CENSORED_PROPORTION * reference_count)


def _find_masked_logits(z: Array, gap: float) -> Array:
    """Return whether each logit in (n, k) `z` is at least `gap` below 0 and its row's maximum."""
    if gap == math.inf:
        return z == -math.inf
    z = to_column_major(as_float(z, use_float32=True))
    return clip(get_namespace(z).max(z, axis=1, keepdims=True), None, 0.0) - z >= gap


def _infer_mask_gap(z: np.ndarray, min_logit: float) -> float:
    """Infer the `MaskRule.gap` that separates the sentinels in the logits `z` from its scores.

    `min_logit` is the minimum of `z`. Sentinels are removed from the lowest up, so `z` may have
    several.
    """
    gap = math.inf
    if min_logit == -math.inf:
        min_logit = _summarize_above(z, -math.inf)[0]
    while min_logit <= _MAX_SENTINEL:
        next_min, cluster_size, has_contrast = _summarize_above(z, _CLUSTER_FACTOR * min_logit)
        is_repeated = cluster_size >= _MIN_CLUSTER_SIZE
        factor = _SEPARATION_FACTOR if is_repeated else 1 / _DEFAULT_GAP_FACTOR
        if not has_contrast or next_min <= factor * min_logit:
            break
        gap, min_logit = -_SEPARATION_FACTOR * min_logit, next_min
    gap = min(gap, max(DEFAULT_MASK_GAP, -_DEFAULT_GAP_FACTOR * min_logit))
    return gap if gap < float(np.finfo(np.float32).max) else math.inf


def _summarize_above(z: np.ndarray, threshold: float) -> tuple[float, int, bool]:
    """Split the logits `z` at `threshold`.

    Return the minimum of those above it, the size of the cluster just below it, and whether any
    row has two above it.
    """

    def summarize_block(block: np.ndarray) -> tuple[float, int, bool]:
        block = to_column_major(as_float(block))
        is_above = block > threshold
        return (
            float(np.where(is_above, block, math.inf).min()),
            int(np.count_nonzero(~is_above & (block >= threshold / _CLUSTER_FACTOR**2))),
            bool((is_above.sum(axis=1) > 1).any()),
        )

    return reduce_blocks(
        summarize_block, z, combine=lambda a, b: (min(a[0], b[0]), a[1] + b[1], a[2] or b[2])
    )
