"""Adjust a fitted model to a new class prior, and estimate that prior from unlabeled scores.

Both assume label shift: the class proportions change, but the score distribution within each class
does not. Saerens, Latinne and Decaestecker (2002), doi:10.1162/089976602753284446.

An estimate is checked using likelihood ratios: each class's calibrated probability divided by its
training prior. The thresholds of the checks were tuned on the tasks and simulations of
`benchmarks/stacks_quality.py`.
"""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from calibrant.exceptions import InvalidInputError, InvalidParameterError
from calibrant.maps.wrappers import shift_logits
from calibrant.numerics.arrays import logit, to_column_major
from calibrant.numerics.blocks import reduce_blocks
from calibrant.runtime.model import CalibrationModel, apply_map
from calibrant.stats.regression import fit_logistic_intercept
from calibrant.validation.containers import ArrayLike, as_float_parameter
from calibrant.validation.errors import format_list, format_option, format_value
from calibrant.validation.scales import ROW_SUM_TOLERANCE
from calibrant.validation.subsampling import sample_row_indices

_MIN_PRIOR = 1e-300  # replaces a prior of 0, so that a later shift can reverse this one
_EXAMPLE_SCORES = {"probability": (0.1, 0.9), "logit": (-2.0, 2.0)}
_MAX_UNSEEN_CLASS_PROBABILITY = 0.01  # mean over a batch, of the classes with no training rows
_MAX_CHECKED_SCORES = 2_000_000  # a larger batch is checked on a subsample
_MIN_ESTIMATION_ROWS = 5
# Two classes need a separation of _SEPARATION_FACTOR / √n. Above _MAX_EFFECTIVE_ROWS the error of
# the calibration map dominates, so the threshold stops at 0.025, which is an AUC of about 0.59.
_SEPARATION_FACTOR, _MAX_EFFECTIVE_ROWS = 0.75, 900
_MIN_MAJOR_CLASS_PRIOR = 0.05  # confusion between two rarer classes has little effect on the prior

type PriorLike = ArrayLike | float | Mapping[Any, float]  # Mapping is invariant in its key type


def shift_to_prior(model: CalibrationModel, prior: PriorLike) -> CalibrationModel:
    """Return a copy of `model` adjusted to `prior`: class proportions, or multilabel rates."""
    if model.map.is_multilabel:
        return _shift_to_label_rates(model, _validate_proportions(prior, model.classes))
    return _shift_to_class_prior(model, _validate_class_prior(prior, model.classes))


def _shift_to_label_rates(model: CalibrationModel, rates: np.ndarray) -> CalibrationModel:
    """Add the log odds ratio of `rates` to ``model.prior`` to the logit of each label."""
    old_rates = model.prior
    is_fitted = (old_rates > 0) & (old_rates < 1)
    if (is_invalid := ~is_fitted & (rates != old_rates)).any():
        index = is_invalid.argmax()
        raise InvalidParameterError(
            f"prior is {rates[index]:g} for label {format_value(model.classes[index])}, which had "
            "only one outcome in the calibration rows; refit with rows of both outcomes, or pass "
            f"{old_rates[index]:g} in prior to leave it unchanged"
        )
    rates = rates.clip(1e-15, 1 - 1e-15)
    shift = np.where(is_fitted, logit(rates) - logit(old_rates), 0.0)
    return _apply_shift(model, shift, np.where(is_fitted, rates, old_rates))


def _shift_to_class_prior(model: CalibrationModel, prior: np.ndarray) -> CalibrationModel:
    """Add the log ratio of `prior` to ``model.prior`` to the logit of each class."""
    is_fitted = model.prior > 0
    if (is_invalid := ~is_fitted & (prior > 0)).any():
        raise InvalidParameterError(
            f"prior is {prior[is_invalid][0]:g} for class "
            f"{format_value(model.classes[is_invalid][0])}, which had no calibration rows; refit "
            "with rows of that class, or pass 0 in prior to leave it unchanged"
        )
    prior = np.where(is_fitted, prior.clip(_MIN_PRIOR), 0.0)
    shift = np.log(np.where(is_fitted, prior, 1.0)) - np.log(np.where(is_fitted, model.prior, 1.0))
    return _apply_shift(model, shift[1] - shift[0] if len(prior) == 2 else shift, prior)


def shift_to_mean(
    model: CalibrationModel, mean: float, p: np.ndarray, weight: np.ndarray | None
) -> CalibrationModel:
    """Return a copy of the binary `model`, shifted so that its mean probability is `mean`.

    `p` is the output of `model` for the target rows, with shape (n, 2).
    """
    if not isinstance(mean, Real) or not 0 < mean < 1:
        raise InvalidParameterError(
            f"{format_option('mean', mean)} must be strictly between 0 and 1, such as 0.03 for 3%"
        )
    weight = np.ones(len(p)) if weight is None else weight
    if not weight.sum() > 0:
        raise InvalidInputError("scores has no rows with a positive weight; pass at least one")
    p, weight = p.astype(float), weight / weight.sum()
    is_interior = (p > 0).all(axis=1)  # a logit shift does not change a probability of 0 or 1
    min_mean, interior_weight = weight[p[:, 0] == 0].sum(), weight[is_interior].sum()
    if not min_mean < mean < min_mean + interior_weight:
        raise InvalidParameterError(
            f"no logit shift gives a mean of {mean:g}: {min_mean:.1%} of the rows have a "
            f"probability of exactly 1, and {weight[p[:, 1] == 0].sum():.1%} of exactly 0; use a "
            "method that never returns 0 or 1, such as the default"
        )
    z = np.log(p[is_interior, 1]) - np.log(p[is_interior, 0])
    targets = np.full(len(z), (mean - min_mean) / interior_weight)
    shift = fit_logistic_intercept(z, targets, weight[is_interior])
    return _apply_shift(model, np.array(shift), np.array([1 - mean, mean], float))


def _apply_shift(model: CalibrationModel, shift: np.ndarray, prior: np.ndarray) -> CalibrationModel:
    """Return a copy of `model` with `shift` added to its logits, and with the new `prior`."""
    model = replace(model, map=shift_logits(model.map, shift), prior=prior)
    return replace(model, description=_describe_shift(model)) if model.description else model


def _describe_shift(model: CalibrationModel) -> str:
    """Describe a shifted `model`, for which the numbers in the original description are stale."""
    class_index = int(model.prior.argmax()) if len(model.prior) > 2 else 1
    text = (
        f"calibrated for cases of which {100 * model.prior[class_index]:.4g}% are class "
        f"{format_value(model.classes[class_index])}"
    )
    scores = _EXAMPLE_SCORES.get(model.map.scale.name)
    if scores is None or not model.map.is_binary or model.map.context is not None:
        return text
    examples = zip(scores, apply_map(model.map, np.array(scores)), strict=True)
    return f"{text}: " + " and ".join(f"{score:g} becomes {p:.3g}" for score, p in examples)


def _validate_proportions(prior: Any, classes: np.ndarray) -> np.ndarray:
    """Convert a sequence, dict or Series `prior` to one number in [0, 1] for each of `classes`."""
    if hasattr(prior, "keys"):
        prior_by_label, labels = dict(prior.items()), classes.tolist()
        if set(prior_by_label) != set(labels):
            raise InvalidParameterError(
                f"prior must have the keys {format_list(labels)}, but has "
                f"{format_list([*prior_by_label])}"
            )
        prior = [prior_by_label[label] for label in labels]
    proportions = as_float_parameter(prior, "prior", "proportions from 0 to 1")
    if proportions.shape != classes.shape or not ((proportions >= 0) & (proportions <= 1)).all():
        raise InvalidParameterError(
            f"prior must be {len(classes)} proportions in [0, 1], one for each of "
            f"{format_list(classes)}, but is {format_list(proportions)}"
        )
    return proportions


def _validate_class_prior(prior: Any, classes: np.ndarray) -> np.ndarray:
    """Convert `prior` to proportions that sum to 1. A scalar is that of the second of 2 classes."""
    if len(classes) == 2 and not hasattr(prior, "keys") and np.size(prior) == 1:
        prevalence = np.asarray(prior, float).item()
        if not 0 < prevalence < 1:
            raise InvalidParameterError(
                f"prior={prevalence} must be strictly between 0 and 1, such as 0.05 for 5%"
            )
        prior = [1 - prevalence, prevalence]
    proportions = _validate_proportions(prior, classes)
    if abs(proportions.sum() - 1) > ROW_SUM_TOLERANCE:
        raise InvalidParameterError(
            f"prior sums to {proportions.sum():.4g}; pass proportions that sum to 1"
        )
    if np.count_nonzero(proportions) < 2:
        raise InvalidParameterError(
            "prior is positive for only one class; pass a proportion above 0 for at least two"
        )
    return proportions / proportions.sum()


def estimate_prior(model: CalibrationModel, p: np.ndarray) -> np.ndarray:
    """Estimate the class proportions, or multilabel rates, from the output `p` of `model`."""
    if len(p) == 0:
        raise InvalidInputError("scores is empty; pass at least one row")
    if not model.map.is_multilabel:
        return _estimate_class_prior(p, model.prior, model.classes)
    rates = []
    for label, label_p, rate in zip(model.classes, p.T.astype(float), model.prior, strict=True):
        binary_p, old_prior = np.column_stack([1 - label_p, label_p]), np.array([1 - rate, rate])
        try:
            rates.append(_estimate_class_prior(binary_p, old_prior, np.arange(2))[1])
        except ValueError as error:
            raise InvalidInputError(f"label {format_value(label)}: {error}") from None
    return np.array(rates)


def _estimate_class_prior(p: np.ndarray, old_prior: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Estimate and check the prior. A class whose `old_prior` is 0 gets 0, if `p` is near 0."""
    is_fitted = old_prior > 0
    if not is_fitted.all():
        unseen_means = p.mean(axis=0, dtype=float) * ~is_fitted
        if unseen_means.sum() > _MAX_UNSEEN_CLASS_PROBABILITY:
            raise InvalidInputError(
                f"class {format_value(classes[unseen_means.argmax()])} had no calibration rows, so "
                "its prior cannot be estimated, but its mean probability for these scores is "
                f"{unseen_means.max():.2g}; refit with rows of that class"
            )
        p = p[:, is_fitted]
    prior = is_fitted.astype(float)
    if is_fitted.sum() > 1:
        prior[is_fitted] = _maximize_prior_likelihood(p, old_prior[is_fitted])
        _check_prior_estimate(p, old_prior[is_fitted], prior[is_fitted], classes[is_fitted])
    return prior


def _maximize_prior_likelihood(p: np.ndarray, old_prior: np.ndarray) -> np.ndarray:
    """Find the prior q that maximizes Σᵢ ln Σₖ pᵢₖ qₖ / old_priorₖ, the fixed point of EM.

    EM needs thousands of iterations if the classes overlap, so L-BFGS is used instead. The
    substitution q = u² and the Lagrange term Σ q make the problem unconstrained.
    """
    from scipy.optimize import minimize

    def compute_objective(u: np.ndarray) -> tuple[float, np.ndarray]:
        def sum_block(block: np.ndarray) -> np.ndarray:
            block = to_column_major(block).astype(float, copy=False)
            likelihood = (block @ (u**2 / old_prior)).clip(1e-100)
            return np.append(np.log(likelihood).sum(), (1 / likelihood) @ block)

        means = reduce_blocks(sum_block, p) / len(p)
        return u @ u - means[0], 2 * u * (1 - means[1:] / old_prior)

    options = {"ftol": 1e-15, "gtol": 1e-9, "maxiter": 1000}
    start = np.sqrt(old_prior.clip(1e-6))
    u = minimize(compute_objective, start, jac=True, method="L-BFGS-B", options=options).x
    prior = (u**2).clip(1e-12)
    return prior / prior.sum()


def _check_prior_estimate(
    p: np.ndarray, old_prior: np.ndarray, new_prior: np.ndarray, classes: np.ndarray
) -> None:
    """Raise InvalidInputError if `p` does not identify `new_prior`, or contradicts label shift."""
    row_count, max_rows = len(p), max(1000, _MAX_CHECKED_SCORES // len(old_prior))
    if row_count < _MIN_ESTIMATION_ROWS:
        raise InvalidInputError(
            f"the prior estimate is too uncertain: scores has {row_count} row(s); pass at least "
            f"{_MIN_ESTIMATION_ROWS}"
        )
    if row_count > max_rows:
        p = p[sample_row_indices(row_count, max_rows)]
    ratios = p / old_prior
    ratios /= (ratios @ new_prior).clip(1e-100)[:, None]

    separation, i, j = _find_min_separation(ratios, new_prior)
    if separation < _SEPARATION_FACTOR / np.sqrt(min(row_count, _MAX_EFFECTIVE_ROWS)):
        needs_more_rows = separation >= _SEPARATION_FACTOR / np.sqrt(_MAX_EFFECTIVE_ROWS)
        raise InvalidInputError(
            f"the prior estimate is too uncertain: the {row_count:,} rows of scores do not "
            f"separate the classes {format_value(classes[i])} and {format_value(classes[j])} "
            f"enough; {'pass more rows, or ' if needs_more_rows else ''}label some rows and pass "
            "their class proportions to with_prior"
        )
    if (class_index := _find_negative_prior_class(ratios)) is not None:
        raise InvalidInputError(
            "scores is inconsistent with label shift: fewer rows have high probabilities of class "
            f"{format_value(classes[class_index])} than a prior of 0 would give; pass rows that "
            "were not selected by score, or refit on new labels"
        )


def _find_min_separation(ratios: np.ndarray, prior: np.ndarray) -> tuple[float, int, int]:
    """Return the minimum separation of a major class from any other class, and their indices.

    The separation of two classes is the mean of (2b − 1)² over their rows, where b is the pairwise
    probability under equal priors. It is 0 for uninformative scores, and 1 for separable classes.
    """
    candidates = []
    posterior = ratios * prior
    for i in np.flatnonzero(prior >= min(_MIN_MAJOR_CLASS_PRIOR, prior.max())).tolist():
        class_ratios = ratios[:, [i]]
        contrast = (class_ratios - ratios) / (class_ratios + ratios).clip(1e-300)
        weight = posterior + posterior[:, [i]]
        separation = (weight * contrast**2).sum(axis=0) / weight.sum(axis=0)
        separation[i] = np.inf
        candidates.append((float(separation.min()), i, int(separation.argmin())))
    return min(candidates)


def _find_negative_prior_class(ratios: np.ndarray) -> int | None:
    """Return the index of a class whose unconstrained prior estimate is negative, or None.

    Under label shift, each class's likelihood ratio to the mixture has mean 1, even if its prior
    is 0. A lower mean is not evidence if the ratios are heavy-tailed, since the batch may lack the
    largest ones, or if it is near 0, as when the scores separate the classes.
    """
    mean, std = ratios.mean(axis=0), ratios.std(axis=0)
    relative_std = std / mean.clip(1e-100)
    # The heavier the tail, the more the sample standard deviation underestimates the true one.
    standard_error = np.maximum(std, (relative_std**2).clip(max=1.5)) / np.sqrt(len(ratios))
    is_testable = (mean > 0.04) & (relative_std < 1.7) & (len(ratios) >= 100)
    is_negative = is_testable & (mean + 4 * standard_error < 0.9)
    return int(is_negative.argmax()) if is_negative.any() else None
