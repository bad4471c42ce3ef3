"""Cross-validation of calibration methods: fold assignment, and out-of-fold log loss."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from calibrant.exceptions import SUPPRESS_WARNINGS, InvalidInputError, InvalidParameterError
from calibrant.formatting.values import format_percent, format_significant
from calibrant.metrics.binary_views import group_duplicate_cases
from calibrant.metrics.scoring_rules import compute_mean_loss, compute_row_log_losses
from calibrant.numerics.quantiles import assign_quantile_blocks
from calibrant.runtime.model import CalibrationModel, predict_sample
from calibrant.stats.intervals import Estimate
from calibrant.stats.paired import estimate_mean_difference
from calibrant.validation.sample import Sample, Weights
from calibrant.validation.subsampling import expand_rates_to_outcomes, subsample_rows

# A sample with more rows or scores is subsampled, to bound the cost of cross-validation.
MAX_CV_ROWS, MAX_CV_SCORES = 200_000, 4_000_000
_MAX_STRATIFIED_OBSERVATIONS = 2_000_000  # with more, unstratified folds are sufficiently balanced

type TrainTestSplit = tuple[np.ndarray, np.ndarray]
"""The training and test row indices of a fold, or its training and test counts for each row."""
type FitFunction = Callable[[Sample], CalibrationModel]


@dataclass(frozen=True, eq=False)
class CrossValidationFolds:
    """Folds that all methods share, so that their losses can be paired by row."""

    sample: Sample
    split_counts: list[TrainTestSplit]
    """For each fold, how many of each row's observations are in the training and test sets."""
    is_subsampled: bool
    """Whether `sample` is a random subsample of the input."""
    is_forward: bool
    """Whether the folds are blocks of time, each of which is predicted from the earlier ones."""
    has_inferred_groups: bool
    """Whether the groups are duplicated rows, which would otherwise be in both sets of a split."""

    @classmethod
    def from_sample(
        cls, sample: Sample, cv: int | Sequence[TrainTestSplit] = 5
    ) -> CrossValidationFolds:
        """Build `cv` folds, or convert the (train, test) indices in `cv`.

        The folds are forward if `sample` has times, and otherwise seeded and stratified.
        """
        sample = group_duplicate_cases(sample)
        has_inferred_groups = sample.metadata.has_inferred_groups
        rng, input_row_count = np.random.default_rng(0), len(sample)
        max_rows = max(1000, min(MAX_CV_ROWS, MAX_CV_SCORES * len(sample) // sample.score_count))
        sample, rows = subsample_rows(sample, max_rows, stratify=sample.is_binary)
        is_subsampled = len(sample) < input_row_count
        sample, source_indices = _expand_rate_labels(sample, np.arange(input_row_count)[rows])
        counts = sample.weights.to_count_array()
        is_forward = isinstance(cv, int) and sample.times is not None
        if isinstance(cv, int) and sample.times is not None:
            blocks = assign_quantile_blocks(sample.times, counts, cv + 1)
            splits = [(counts * (blocks < i), counts * (blocks == i)) for i in range(1, cv + 1)]
        elif isinstance(cv, int):
            splits = [(counts - test, test) for test in _assign_folds(sample, counts, cv, rng)]
        else:
            splits = [
                (
                    counts * np.bincount(train, minlength=input_row_count)[source_indices],
                    counts * np.bincount(test, minlength=input_row_count)[source_indices],
                )
                for train, test in cv
            ]
        splits = [(train, test) for train, test in splits if train.any() and test.any()]
        if not splits:
            raise InvalidInputError(
                f"cv gives no fold with both training and test rows (row count: {input_row_count:,}"
                "); cross-validation needs at least two rows, in different groups"
            )
        return cls(sample, splits, is_subsampled, is_forward, has_inferred_groups)

    def __str__(self) -> str:
        split_note = ", each group in one fold" if self._has_disjoint_groups() else ""
        if self.is_forward:
            split_note = ", each predicted from earlier rows alone"
        size_note = f", on a random {len(self.sample):,} of the rows" if self.is_subsampled else ""
        return f"Cross-validated in {len(self.split_counts)} folds{split_note}{size_note}."

    def _has_disjoint_groups(self) -> bool:
        """Return whether there are groups, and none is in both sets of a split."""
        groups = self.sample.groups
        return groups is not None and not any(
            np.isin(groups[test > 0], groups[train > 0]).any() for train, test in self.split_counts
        )

    @cached_property
    def test_indices(self) -> np.ndarray:
        """The indices of the test rows, concatenated over the folds."""
        return np.concatenate([np.flatnonzero(test) for _, test in self.split_counts])

    @cached_property
    def test_sample(self) -> Sample:
        """The rows at `test_indices`, with their test counts and original scores."""
        counts = np.concatenate([test[test > 0] for _, test in self.split_counts])
        return _take_with_counts(self.sample, self.test_indices, counts)

    @cached_property
    def uncalibrated_sample(self) -> Sample | None:
        """`test_sample` as probabilities, or None for ranking scores."""
        return None if self.sample.scale.is_ranking_only else self.test_sample.to_probabilities()

    def iter_splits(self) -> Iterator[tuple[Sample, Sample]]:
        """Yield the training and test samples of each fold."""
        for train_counts, test_counts in self.split_counts:
            train_indices = np.flatnonzero(train_counts)
            yield (
                _take_with_counts(self.sample, train_indices, train_counts[train_indices]),
                self.sample.take(np.flatnonzero(test_counts)),
            )

    def estimate_loss_difference(self, differences: np.ndarray) -> Estimate:
        """Estimate the mean of `differences`, which has one entry per row of `test_sample`."""
        test_counts, counts = sum(test for _, test in self.split_counts), self.sample.weights.counts
        repeat_counts = test_counts if counts is None else test_counts / counts
        return estimate_mean_difference(
            differences, self.test_sample, np.take(repeat_counts, self.test_indices)
        )


def _take_with_counts(sample: Sample, indices: np.ndarray, counts: np.ndarray) -> Sample:
    """Select the rows at `indices`, and replace their observation counts with `counts`."""
    weights = sample.weights
    if weights.counts is None and counts.max() == 1:
        return sample.take(indices)
    values, squares = counts, None
    if weights.has_importance:
        fraction = counts if weights.counts is None else counts / weights.counts[indices]
        values = weights.to_array()[indices] * fraction
        squares = weights.to_squared_array()[indices] * fraction
    return replace(
        sample.take(indices), weights=Weights(len(counts), values, squares, counts).normalize()
    )


def _expand_rate_labels(sample: Sample, source_indices: np.ndarray) -> tuple[Sample, np.ndarray]:
    """Apply `expand_rates_to_outcomes` to `sample`, and update its `source_indices` to match."""
    y, counts = sample.y, sample.weights.counts
    if counts is None or not sample.is_binary or not ((y > 0) & (y < 1) & (counts > 1)).any():
        return sample, source_indices
    indices, outcomes, counts = expand_rates_to_outcomes(y, counts)
    return replace(_take_with_counts(sample, indices, counts), y=outcomes), source_indices[indices]


def _assign_folds(
    sample: Sample, counts: np.ndarray, k: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Split observations into up to `k` stratified folds, and return each fold's test counts."""

    def assign_stratified(strata: np.ndarray) -> np.ndarray:
        order = rng.permutation(len(strata))
        fold_ids = np.empty_like(order)
        fold_ids[order[strata[order].argsort(kind="stable")]] = np.arange(len(order)) % k
        return fold_ids

    if sample.is_binary:
        labels = (sample.y > 0.5).astype(np.intp)
    else:
        labels = sample.y if sample.y.ndim == 1 else sample.y.argmax(axis=1)
    if sample.groups is not None:
        # A group's stratum is the least frequent class among its rows.
        group_codes = np.unique(sample.groups, return_inverse=True)[1]
        frequency_ranks = np.bincount(labels, counts).argsort().argsort()[labels]
        group_strata = np.full(group_codes.max() + 1, frequency_ranks.max())
        np.minimum.at(group_strata, group_codes, frequency_ranks)
        fold_ids = assign_stratified(group_strata)[group_codes]
        return [counts * (fold_ids == fold_id) for fold_id in range(min(k, len(group_strata)))]
    if counts.sum() > _MAX_STRATIFIED_OBSERVATIONS:
        return list(rng.multinomial(counts.astype(np.int64), [1 / k] * k).T.astype(float))
    row_indices = np.arange(len(counts)).repeat(counts.astype(np.intp))
    fold_ids = assign_stratified(labels[row_indices])
    return [
        np.bincount(row_indices[fold_ids == fold_id], minlength=len(counts))
        for fold_id in range(fold_ids.max() + 1)
    ]


@dataclass(frozen=True, eq=False)
class CrossValidationResult:
    """The out-of-fold predictions of one calibration method, and their log loss."""

    title: str
    fit: FitFunction
    folds: CrossValidationFolds
    calibrated_sample: Sample
    """`folds.test_sample`, with out-of-fold probabilities as its scores."""
    log_loss_before: float | None
    """The uncalibrated log loss. None for ranking scores."""
    log_loss_after: float
    log_loss_change: Estimate | None
    """Calibrated minus uncalibrated log loss, so negative is better. None for ranking scores."""

    @classmethod
    def from_folds(
        cls, title: str, fit: FitFunction, folds: CrossValidationFolds
    ) -> CrossValidationResult:
        """Call `fit` on each training set of `folds`, and evaluate the model on the test set."""
        with SUPPRESS_WARNINGS.set(True):  # the final fit to all rows emits each warning once
            predictions = [_predict_fold(fit, train, test) for train, test in folds.iter_splits()]
        sample = folds.test_sample.with_probabilities(np.concatenate(predictions))
        losses = compute_row_log_losses(sample.scores, sample.y)
        loss_after, baseline = (
            compute_mean_loss(compute_row_log_losses, sample),
            folds.uncalibrated_sample,
        )
        if baseline is None:
            return cls(title, fit, folds, sample, None, loss_after, None)
        baseline_losses = compute_row_log_losses(baseline.scores, baseline.y)
        return cls(
            title,
            fit,
            folds,
            calibrated_sample=sample,
            log_loss_before=compute_mean_loss(compute_row_log_losses, baseline),
            log_loss_after=loss_after,
            log_loss_change=folds.estimate_loss_difference(losses - baseline_losses),
        )

    @property
    def relative_improvement(self) -> float:
        """The fractional reduction in log loss; 0 for ranking scores."""
        if not self.log_loss_before or self.log_loss_change is None:
            return 0.0
        return -self.log_loss_change.value / self.log_loss_before

    def __str__(self) -> str:
        subject, change = f"On held-out rows, {self.title}", self.log_loss_change
        loss_after = format_significant(self.log_loss_after, 4)
        if self.log_loss_before is None or change is None:
            return f"{subject} turns the scores into probabilities with log loss {loss_after}."
        reduction = f", {format_percent(self.relative_improvement)} less" if change.high < 0 else ""
        return (
            f"{subject} takes the log loss from {format_significant(self.log_loss_before, 4)} to "
            f"{loss_after}{reduction} (95% interval of the change: "
            f"{format_significant(change.low, 2)} to {format_significant(change.high, 2)})."
        )


def _predict_fold(fit: FitFunction, train: Sample, test: Sample) -> np.ndarray:
    """Fit a model to `train`, and return its probabilities for `test`."""
    if train.get_single_class() is None:
        model = fit(train)
        p = predict_sample(model.map, test, model.encode_sample_context(test))
        if np.isnan(p).any():
            raise InvalidParameterError(
                "the calibrator returned NaN for held-out scores outside its fitted range, but "
                "cross-validation needs a probability for every row; use out_of_bounds='clip'"
            )
        return p
    # No model can be fitted to a single class. Use the uncalibrated probabilities or, for ranking
    # scores, the Laplace-smoothed class priors.
    if not train.scale.is_ranking_only:
        return test.to_probabilities().scores
    priors = (train.class_totals + 1) / (train.total_weight + len(train.classes))
    return np.broadcast_to(priors[1] if train.is_binary else priors, test.scores.shape)
