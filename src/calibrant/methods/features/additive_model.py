"""Cross-validation folds, and a Bayesian additive model of logit offsets fitted by backfitting.

Folds are assigned by the content of an observation, not by its position. So the row order has no
effect, and a row with a count is equivalent to that many repeated rows. If the rows have times,
the folds are consecutive blocks of time.

The model has a lookup table for each feature. A table is a sum of terms with normal priors, whose
standard deviation is one of `_PRIOR_STD_GRID`. The mixture weights of that grid are estimated from
all features (empirical Bayes), so many uninformative features increase the shrinkage of each.
Backfitting moves each term in turn towards its posterior mean, conditional on the others.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from calibrant.exceptions import InvalidInputError
from calibrant.numerics.quantiles import assign_quantile_blocks
from calibrant.stats.regression import fit_logistic_intercept
from calibrant.validation.errors import format_option
from calibrant.validation.features import FeatureEncoder
from calibrant.validation.sample import Sample
from calibrant.validation.subsampling import expand_rates_to_outcomes

FOLD_COUNT = 5
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

# Tuned on the eight tasks of docs/features.md, whose results are insensitive to them.
_PRIOR_STD_GRID = np.array([0.0, 0.025, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6])  # in logits
_UNIFORM_PSEUDO_COUNTS = np.ones(len(_PRIOR_STD_GRID))  # one feature for each standard deviation
_SPARSE_PSEUDO_COUNTS = len(_PRIOR_STD_GRID) / 2.0 ** np.arange(1, len(_PRIOR_STD_GRID) + 1)
_SLOPE_PRIOR_STD = 0.3
_MAX_COSINE_TERMS = 10
_BACKFITTING_ITERATIONS = 8
_STEP_SIZE = 0.5  # damping, so that correlated features share an effect


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """The training data of the feature correction."""

    codes: np.ndarray
    logits: np.ndarray
    """The logits of the calibration curve, without a correction."""
    y: np.ndarray
    weight: np.ndarray
    """The effective number of observations in each row."""
    fold: np.ndarray
    groups: np.ndarray | None
    is_forward: bool = False
    """If True, the folds are in time order, and each is predicted from the earlier ones only."""

    def take(self, rows: np.ndarray) -> TrainingRows:
        """Select `rows`, which is a mask or an array of indices."""
        codes = np.asfortranarray(self.codes[rows])
        groups = None if self.groups is None else self.groups[rows]
        columns = self.logits[rows], self.y[rows], self.weight[rows], self.fold[rows]
        return TrainingRows(codes, *columns, groups, self.is_forward)

    def take_split(self, fold: int) -> TrainingRows:
        """Select the rows of `fold`, and the rows on which the model that predicts it is fitted."""
        if not self.is_forward:
            return self
        # The curve was fitted to all rows. Refit its intercept without the later ones, or a drift
        # of the overall rate would count against the features.
        rows, is_training = self.take(self.fold <= fold), self.fold < fold
        weight = self.weight[is_training]
        prior_weight = 1 / (1 + weight.sum())  # keeps the intercept finite for a single class
        targets = self.y[is_training] * (1 - prior_weight) + prior_weight / 2
        shift = fit_logistic_intercept(self.logits[is_training], targets, weight)
        return replace(rows, logits=rows.logits + shift)

    def compute_code_weights(self, encoders: list[FeatureEncoder]) -> list[np.ndarray]:
        """Compute the weight sum of each code of each feature."""
        return [
            np.bincount(codes, self.weight, encoder.code_count)
            for encoder, codes in zip(encoders, self.codes.T, strict=True)
        ]

    def compute_log_loss(self, offsets: np.ndarray | float) -> float:
        """Compute the summed log loss after adding `offsets` to the logits."""
        z = self.logits + offsets
        return float(self.weight @ (np.logaddexp(0, z) - self.y * z))


def assign_folds(sample: Sample, codes: np.ndarray, logits: np.ndarray) -> TrainingRows:
    """Assign the observations of `sample` to folds: by time, or else keeping groups together.

    The result has one row for each distinct observation in each fold.
    """
    y = sample.y.astype(float)
    source_rows, y, counts = (
        (np.arange(len(y)), y, np.ones(len(y)))
        if sample.weights.counts is None
        else expand_rates_to_outcomes(y, sample.weights.counts)
    )
    importance = (sample.weights.to_array() / sample.weights.to_count_array())[source_rows]
    hashes = _hash_rows([*codes.T, (sample.scores + 0.0).astype(float).view(np.uint64)])
    hashes = _hash_rows([hashes[source_rows], y.astype(np.float32).view(np.uint32)])
    groups = None
    if sample.groups is not None:
        groups = np.unique(sample.groups, return_inverse=True)[1][source_rows]
        group_hashes = np.zeros(groups.max() + 1, np.uint64)
        # An outer cross-validation fold has no input row count, and gets only the curve.
        if len(group_hashes) < 2 and sample.metadata.row_count is not None:
            raise InvalidInputError(
                f"{format_option('groups')} has one group, but cross-validation needs at least "
                "two; omit it"
            )
        np.add.at(group_hashes, groups, hashes * counts.astype(np.uint64))
        groups = group_hashes.argsort(kind="stable").argsort()[groups]
        hashes = _hash_rows([hashes, groups])

    blocks = None
    if sample.times is not None:
        blocks = assign_quantile_blocks(sample.times[source_rows], counts, FOLD_COUNT + 1)
        hashes = _hash_rows([hashes, blocks])

    weight_keys = importance.astype(np.float32)
    order = np.lexsort([weight_keys, hashes]) if sample.weights.has_importance else hashes.argsort()
    is_distinct = (hashes[order][1:] != hashes[order][:-1]) | (np.diff(weight_keys[order]) != 0)
    starts = np.flatnonzero(np.append(True, is_distinct))
    counts, indices = np.add.reduceat(counts[order], starts), order[starts]
    groups = None if groups is None else groups[indices]
    if blocks is not None:
        fold = blocks[indices]
    elif groups is None:
        fold_counts = np.random.default_rng(0).multinomial(
            counts.astype(np.int64), [1 / FOLD_COUNT] * FOLD_COUNT
        )
        positions, fold = np.nonzero(fold_counts)
        indices, counts = indices[positions], fold_counts[positions, fold]
    else:
        fold = groups % FOLD_COUNT

    rows, p = source_rows[indices], expit(logits)
    information_ratio = sample.compute_information_ratio(
        sample.y * (1 - p) ** 2 + (1.0 - sample.y) * p**2
    )
    weight = counts * importance[indices] * information_ratio
    codes = np.asfortranarray(codes[rows])
    return TrainingRows(codes, logits[rows], y[indices], weight, fold, groups, blocks is not None)


def _hash_rows(columns: list[np.ndarray]) -> np.ndarray:
    """Compute a 64-bit hash of each row of the integer `columns`."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        hashes = (hashes + column.astype(np.uint64) + np.uint64(1)) * _HASH_MULTIPLIER
        hashes ^= hashes >> np.uint64(29)
    return hashes


@dataclass(frozen=True, eq=False)
class AdditiveModel:
    """A logit offset: `slope` times the logit, plus one entry of each of `tables`."""

    slope: float
    tables: list[np.ndarray]

    def predict_logit_offsets(self, rows: TrainingRows) -> np.ndarray:
        """Predict the offset to add to the logit of each of `rows`."""
        offsets = self.slope * rows.logits
        for table, codes in zip(self.tables, rows.codes.T, strict=True):
            offsets += table.take(codes)
        return offsets


class _Term:
    """One value per code: a linear combination of the columns of `basis`, or independent if None.

    A term with `is_sparse` has a prior that favors small standard deviations.
    """

    def __init__(self, size: int, basis: np.ndarray | None = None, is_sparse: bool = False) -> None:
        self.basis, self.is_sparse = basis, is_sparse
        self.values, self.std_posterior = np.zeros(size), np.zeros(len(_PRIOR_STD_GRID))

    def update(self, gradient: np.ndarray, curvature: np.ndarray, prior: np.ndarray) -> np.ndarray:
        """Move `values` towards the posterior mean under a quadratic likelihood; return the step.

        `prior` has the unnormalized mixture weights of `_PRIOR_STD_GRID`.
        """
        basis, normalized_curvature = self.basis, curvature / curvature.sum()
        gradient = gradient + curvature * self.values
        gradient -= normalized_curvature * gradient.sum()  # the intercept absorbs the mean
        if basis is not None:
            basis = basis - normalized_curvature @ basis
            curvature, eigenvectors = np.linalg.eigh((basis.T * curvature) @ basis)
            basis = basis @ eigenvectors
            gradient = gradient @ basis
        variances = _PRIOR_STD_GRID[:, None] ** 2
        inflation = 1 + variances * curvature.clip(0)
        log_evidence = (gradient**2 * variances / inflation - np.log(inflation)).sum(axis=1) / 2
        self.std_posterior = prior * np.exp(log_evidence - log_evidence.max())
        self.std_posterior /= self.std_posterior.sum()
        mean = gradient * (self.std_posterior @ (variances / inflation))
        # The quadratic approximation is inaccurate beyond one logit.
        step = (_STEP_SIZE * ((mean if basis is None else basis @ mean) - self.values)).clip(-1, 1)
        self.values += step
        return step


def _build_terms(encoder: FeatureEncoder, code_weights: np.ndarray) -> list[_Term]:
    """Build independent levels for a categorical feature, or a smooth and a sparse term otherwise.

    The smooth term is a linear trend, the cosine basis of a random walk, and a level for missing
    values. Bin positions average uniform and rank spacing, so that small bins can still deviate.
    """
    if not encoder.is_ordered:
        return [_Term(encoder.code_count)]
    bin_weights = code_weights[: encoder.bin_count]
    widths = (bin_weights / max(bin_weights.sum(), 1e-300) + 1 / encoder.bin_count) / 2
    positions = widths.cumsum() - widths / 2
    frequencies = np.arange(1, min(_MAX_COSINE_TERMS, len(encoder.edges)) + 1)
    bin_count, trend_column = encoder.bin_count, len(frequencies)
    unordered_count = encoder.code_count - bin_count  # any levels, and the missing value
    basis = np.zeros((encoder.code_count, trend_column + 1 + unordered_count))
    basis[:bin_count, :trend_column] = (
        np.cos(np.pi * frequencies * positions[:, None]) / frequencies
    )
    basis[:bin_count, trend_column] = np.sqrt(12) * (positions - 0.5)
    # 2 is about the magnitude of the linear trend at its ends.
    basis[bin_count:, trend_column + 1 :] = 2 * np.eye(unordered_count)
    return [_Term(encoder.code_count, basis), _Term(encoder.code_count, is_sparse=True)]


def fit_additive_model(rows: TrainingRows, encoders: list[FeatureEncoder]) -> AdditiveModel:
    """Fit by backfitting. The last of `encoders` is the score's, whose table has the intercept."""
    code_weights = rows.compute_code_weights(encoders)
    terms_by_feature = list(map(_build_terms, encoders, code_weights, strict=True))
    design = np.array([np.ones(len(rows.y)), rows.logits])
    precision = np.diag([1.0, _SLOPE_PRIOR_STD**-2])
    theta, offsets = np.zeros(2), np.zeros(len(rows.y))
    for _ in range(_BACKFITTING_ITERATIONS):
        p = expit(rows.logits + offsets).clip(1e-9, 1 - 1e-9)
        residual, curvature = rows.weight * (rows.y - p), rows.weight * p * (1 - p)
        priors = {False: _UNIFORM_PSEUDO_COUNTS.copy(), True: _SPARSE_PSEUDO_COUNTS.copy()}
        for term in (term for terms in terms_by_feature for term in terms):
            priors[term.is_sparse] += term.std_posterior
        for terms, column in zip(terms_by_feature, rows.codes.T, strict=True):
            codes, step = column.astype(np.intp), np.zeros(len(terms[0].values))
            gradient, code_curvature = (
                np.bincount(codes, values, len(step)) for values in (residual, curvature)
            )
            for term in terms:
                step += term.update(
                    gradient - code_curvature * step, code_curvature, priors[term.is_sparse]
                )
            row_step = step.take(codes)
            offsets += row_step
            residual -= curvature * row_step
        hessian = (design * curvature) @ design.T + precision
        step = np.linalg.solve(hessian, design @ residual - precision @ theta)
        step /= max(np.abs(step @ design).max(), 1)
        theta, offsets = theta + step, offsets + step @ design

    tables = [np.sum([term.values for term in terms], axis=0) for terms in terms_by_feature]
    for encoder, table, weights in zip(encoders, tables, code_weights, strict=True):
        is_unseen = weights == 0
        # An empty numeric bin keeps the value that the smooth term interpolates.
        is_unseen[: encoder.bin_count] &= not encoder.is_ordered
        table[is_unseen] = table @ weights / weights.sum()
    tables[-1] += theta[0]
    return AdditiveModel(float(theta[1]), tables)
