"""The multiclass default: standardize its terms on a sample, and fit them by empirical Bayes.

The constants were tuned on 27 sets of real and simulated scores; docs/default.md gives the results
on held-out sets.
"""

from dataclasses import replace

import numpy as np

from calibrant.maps.adjusted_softmax import (
    AdjustedSoftmaxMap,
    compress_log_probabilities,
    compute_clipped_exp,
)
from calibrant.methods.multiclass.empirical_bayes import (
    CLASS_BIAS_GROUP,
    CLASS_SLOPE_GROUP,
    CoefficientGroup,
    compute_principal_axes,
    fit_empirical_bayes,
)
from calibrant.methods.multiclass.likelihood import MulticlassLikelihood
from calibrant.methods.multiclass.pilot_fit import PilotFit
from calibrant.numerics.arrays import cast_like
from calibrant.numerics.blocks import add_tuples, reduce_blocks

NONLINEAR_PRIOR_STDS = (0.3, 0.15, 0.09, 0.06)  # a wider range of ln p needs a smaller slope
ROW_MEAN_PRIOR_STD = 0.03
CLASS_FREQUENCY_PRIOR_STD = 0.3
PCA_PRIOR_STD = 0.6  # of the total contribution to a logit of the axes, and of their interactions

MAX_PCA_CLASSES = 256  # with more classes, the axes are expensive and have few rows per class
MAX_PCA_COEFFICIENTS = 3200  # classes × axes; allows every axis up to 57 classes
MAX_INTERACTION_AXES = 8  # also at most a fifth of the allowed axes, so fewer above 80 classes
INTERACTION_CLIP_STDS = 3.0  # clip each component before multiplying, to limit outliers
WHITENING_RIDGE = 0.01  # relative to the mean variance, so that rounding error is not amplified


def fit_multiclass_default(pilot: PilotFit, keep_top_class: bool) -> AdjustedSoftmaxMap:
    """Fit the default method's map to ``pilot.sample``, starting from ``pilot.slope``."""
    unfitted_map = _build_unfitted_map(pilot, keep_top_class)
    shared_stds = np.array([*NONLINEAR_PRIOR_STDS, ROW_MEAN_PRIOR_STD, CLASS_FREQUENCY_PRIOR_STD])
    class_groups = [CLASS_SLOPE_GROUP, CLASS_BIAS_GROUP]
    if unfitted_map.principal_axes is not None and unfitted_map.interaction_limits is not None:
        interaction_axis_count = len(unfitted_map.interaction_limits)
        class_groups += [
            CoefficientGroup(unfitted_map.principal_axes.shape[1], PCA_PRIOR_STD),
            CoefficientGroup(
                interaction_axis_count * (interaction_axis_count + 1) // 2, PCA_PRIOR_STD
            ),
        ]
    likelihood = MulticlassLikelihood(
        pilot, lambda x: unfitted_map.compute_terms(pilot.compute_log_probabilities(x))
    )
    shared_weights, class_weights = fit_empirical_bayes(
        likelihood, [CoefficientGroup(len(shared_stds), shared_stds)], class_groups
    )
    return replace(unfitted_map, shared_weights=shared_weights, class_weights=class_weights)


def _build_unfitted_map(pilot: PilotFit, keep_top_class: bool) -> AdjustedSoftmaxMap:
    """Build a map without coefficients, with its terms centered and scaled on ``pilot.sample``."""
    sample, class_count = pilot.sample, len(pilot.sample.classes)
    use_pca = class_count <= MAX_PCA_CLASSES

    def compute_moments(
        x: np.ndarray, weight: np.ndarray
    ) -> tuple[list[float], *tuple[np.ndarray, ...]]:
        log_p = pilot.compute_log_probabilities(x)
        p, z = compute_clipped_exp(log_p), compress_log_probabilities(log_p)
        variance, row_mean, weight = p * (1 - p), z.mean(axis=1), weight / sample.total_weight
        rounded_weight = cast_like(weight, log_p)
        means = [
            rounded_weight @ values for values in (p, variance, variance * z, row_mean, row_mean**2)
        ]
        if use_pca:
            centered = z.astype(float)  # float32 rounding error would exceed the smallest variances
            centered -= centered.mean(axis=1, keepdims=True)
            means += [weight @ centered, (centered.T * weight) @ centered]
        return [float(log_p.min())], *(np.asarray(mean, float) for mean in means)

    block_minima, mean_p, mean_variance, weighted_mean, row_mean, row_mean_square, *pca_moments = (
        reduce_blocks(compute_moments, sample.scores, sample.weights.values, combine=add_tuples)
    )
    center = axes = interaction_limits = None
    if use_pca:
        center, second_moment = pca_moments
        max_axes = MAX_PCA_COEFFICIENTS // class_count
        axes, variances = compute_principal_axes(second_moment - np.outer(center, center), max_axes)
        # Whiten, because the direction that separates two classes often has a small variance.
        axis_scales = (variances + WHITENING_RIDGE * variances.mean()) ** -0.5
        axis_scales /= np.sqrt(variances @ axis_scales**2)
        axes, stds = axes * axis_scales, np.sqrt(variances) * axis_scales
        interaction_limits = (
            INTERACTION_CLIP_STDS * stds[: min(MAX_INTERACTION_AXES, max_axes // 5)]
        )
    sample_size = float(np.clip(sample.total_weight, 1, 1e15))
    return AdjustedSoftmaxMap(
        scale=sample.scale,
        floor=pilot.floor,
        slope=np.array(pilot.slope),
        min_log_probability=min(block_minima),
        class_mean_probabilities=(sample_size * mean_p + 1) / (sample_size + class_count),
        class_center=weighted_mean / (mean_variance + 1e-9),  # weighted by p (1 − p)
        row_mean_center=np.array(row_mean),
        row_mean_scale=np.array((abs(row_mean_square - row_mean**2) + 1e-4) ** -0.5),
        pca_center=center,
        principal_axes=axes,
        interaction_limits=interaction_limits,
        shared_weights=np.empty(0),
        class_weights=np.empty(0),
        smoothing=1 / (min(pilot.input_row_count, 1e15) + 1),  # one uniform pseudo-observation
        keep_top_class=bool(keep_top_class),
    )
