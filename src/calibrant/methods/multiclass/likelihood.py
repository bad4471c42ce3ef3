"""The log loss of a multinomial logistic model, with its gradient and block-diagonal Hessian."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from calibrant.maps.adjusted_softmax import DesignTerms, compute_clipped_exp
from calibrant.methods.multiclass.pilot_fit import BlockCache, PilotFit, compute_residuals
from calibrant.numerics.arrays import cast_like, subtract_row_max
from calibrant.numerics.blocks import map_parallel
from calibrant.numerics.optimization import get_label_logits

# A class's Hessian omits the rows whose variance p (1 − p) is below this fraction of its mean.
MIN_RELATIVE_VARIANCE = 0.25


class Coefficients(NamedTuple):
    """The coefficients of `DesignTerms.compute_logits`, or a gradient with respect to them."""

    shared: np.ndarray
    per_class: np.ndarray


class QuadraticApproximation(NamedTuple):
    """A second-order expansion of the loss, without the Hessian's off-diagonal blocks."""

    loss: float
    gradient: Coefficients
    shared_hessian: np.ndarray
    class_hessians: np.ndarray
    """The Hessian of each class's coefficients, with shape (k, 1 + d, 1 + d)."""


class MulticlassLikelihood:
    """The log loss on ``pilot.sample`` of the model that is linear in ``make_terms(scores)``."""

    def __init__(self, pilot: PilotFit, make_terms: Callable[[np.ndarray], DesignTerms]) -> None:
        self.pilot_fit, self.sample = pilot, pilot.sample
        self.pass_count = 0
        self.on_pass: Callable[[int], None] = lambda pass_count: None
        """Called before each pass over the sample, with the number of completed passes."""
        self._terms = BlockCache(self.sample, make_terms)
        self._weight = self.sample.weights.to_array().astype(
            np.float32 if pilot.use_float32 else np.float64
        )
        totals = self.sample.class_totals + 0.5
        self._min_variance = cast_like(
            MIN_RELATIVE_VARIANCE * pilot.brier_score * totals / totals.sum(), self._weight
        )

    def _run_pass(
        self, coefficients: Coefficients, extra_kernel: Callable[..., tuple[np.ndarray, ...]]
    ) -> tuple[np.ndarray, ...]:
        """Sum the loss, both gradients and ``extra_kernel(terms, p, weight, rows)`` over blocks."""
        self.on_pass(self.pass_count)
        self.pass_count += 1
        cast_coefficients = [cast_like(values, self._weight) for values in coefficients]

        def sum_block(terms: DesignTerms, rows: slice) -> tuple[object, ...]:
            y, weight = self.sample.y[rows], self._weight[rows]
            logits = terms.compute_logits(*cast_coefficients)
            logits = subtract_row_max(self.sample.mask_logits(logits, self.sample.scores[rows]))
            p = compute_clipped_exp(logits)
            normalizer = p.sum(axis=1)
            p *= 1 / normalizer[:, None]
            residuals = compute_residuals(p, y)
            residuals *= weight[:, None]
            input_gradient = terms.inputs.T @ residuals
            shared_gradient = [
                term @ input_gradient[0] if term.ndim == 1 else _sum_products(residuals, term)
                for term in terms.shared
            ]
            class_gradient = np.vstack(
                [np.einsum("ij,ij->j", residuals, terms.diagonal), input_gradient]
            )
            loss = weight @ (np.log(normalizer) - get_label_logits(logits, y))
            return loss, shared_gradient, class_gradient, *extra_kernel(terms, p, weight, rows)

        return self._terms.sum(sum_block)

    def compute_loss_and_gradient(self, coefficients: Coefficients) -> tuple[float, Coefficients]:
        """Compute the summed log loss and its gradient at `coefficients`."""
        loss, *gradient = self._run_pass(coefficients, lambda *_: ())
        return float(loss), Coefficients(*gradient)

    def compute_quadratic_approximation(self, coefficients: Coefficients) -> QuadraticApproximation:
        """Compute the loss, its gradient and its block-diagonal Hessian at `coefficients`.

        A class has appreciable variance in few rows, and its Hessian is summed over only those.
        They are similar, so the Hessian is far from diagonal: a diagonal approximation would
        overestimate the effective number of parameters, and shrink the coefficients too much.
        """
        block_size, class_count = coefficients.per_class.shape
        has_cross_terms = block_size > 2  # the Hessian of a slope and a bias needs only one pass
        inputs = np.empty((len(self.sample), block_size - 1), self._weight.dtype)
        variances = np.empty((class_count if has_cross_terms else 0, len(self.sample)), np.float32)

        def compute_hessians(
            terms: DesignTerms, p: np.ndarray, weight: np.ndarray, rows: slice
        ) -> tuple[np.ndarray, ...]:
            variance = p * (1 - p)
            if has_cross_terms:
                variance *= variance > self._min_variance
                variance = cast_like(variance.astype(np.float32, copy=False), p)  # as in variances
                inputs[rows], variances[:, rows] = terms.inputs, variance.T
            weighted_variance = variance * weight[:, None]
            return (
                _compute_shared_hessian(terms, p, weight),
                _compute_slope_hessian_rows(terms, weighted_variance),
                weighted_variance.sum(axis=0),
            )

        loss, *gradient, shared_hessian, slope_rows, bias_curvature = self._run_pass(
            coefficients, compute_hessians
        )
        hessians = np.empty((class_count, block_size, block_size))
        hessians[:, 0], hessians[:, :, 0], hessians[:, 1, 1] = (
            slope_rows,
            slope_rows,
            bias_curvature,
        )
        if has_cross_terms:
            hessians[:, 1:, 1:] = _compute_input_hessians(inputs, variances, self._weight)
        for matrices in (shared_hessian, hessians):  # stay positive definite despite rounding error
            np.einsum("...ii->...i", matrices)[...] *= 1 + (
                3e-5 if self.pilot_fit.use_float32 else 1e-9
            )
        return QuadraticApproximation(
            float(loss), Coefficients(*gradient), shared_hessian, hessians
        )


def _sum_products(a: np.ndarray, b: np.ndarray) -> float:
    """Compute ``(a * b).sum()``, without a copy if `a` and `b` have the same memory layout."""
    return float(np.vdot(a.T, b.T) if a.flags.f_contiguous else np.vdot(a, b))


def _compute_shared_hessian(terms: DesignTerms, p: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Compute the covariance of the shared terms under each row of `p`, summed over the rows."""
    weighted_p = p * weight[:, None]
    centered_terms: list[np.ndarray] = []
    hessian = np.empty((len(terms.shared),) * 2)
    for i, term in enumerate(terms.shared):  # one BLAS product of so few long rows is much slower
        term = np.broadcast_to(term, p.shape)
        mean = np.einsum("ij,ij->i", p, term)
        centered_terms.append(np.subtract(term, mean[:, None], out=np.empty_like(p)))
        weighted_term = weighted_p * centered_terms[i]
        hessian[i, : i + 1] = hessian[: i + 1, i] = [
            _sum_products(weighted_term, other_term) for other_term in centered_terms
        ]
    return hessian


def _compute_slope_hessian_rows(terms: DesignTerms, variance: np.ndarray) -> np.ndarray:
    """Compute the first row of each class's Hessian: its slope with itself and with each input."""
    weighted_diagonal = variance * terms.diagonal
    slope_curvature = np.einsum("ij,ij->j", weighted_diagonal, terms.diagonal)
    return np.vstack([slope_curvature, terms.inputs.T @ weighted_diagonal]).T


def _compute_input_hessians(
    inputs: np.ndarray, variances: np.ndarray, weight: np.ndarray
) -> list[np.ndarray]:
    """Compute each class's Hessian in `inputs`, from the rows where its variance is not 0."""

    def compute_hessian(variance: np.ndarray) -> np.ndarray:
        rows = np.flatnonzero(variance)
        design = inputs.take(rows, axis=0) * np.sqrt(variance[rows] * weight[rows])[:, None]
        return design.T @ design

    if inputs.shape[1] >= 48:  # for smaller matrices, threads cost more than they save
        return map_parallel(compute_hessian, list(variances))
    return list(map(compute_hessian, variances))
