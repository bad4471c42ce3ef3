"""``transform`` as one function without data-dependent branches, for torch and ONNX.

A computation graph cannot raise an error, so a row that ``transform`` would reject yields NaN.
"""

import numpy as np

from calibrant.maps import CalibrationMap, compute_calibrated_probabilities
from calibrant.numerics.arrays import Array, as_float, get_namespace
from calibrant.validation.masks import apply_class_mask
from calibrant.validation.scales import Scale
from calibrant.validation.schema import ScoreSchema


def convert_to_map_scale(scale: Scale, x: Array, *, multiclass: bool = False) -> Array:
    """Convert valid scores `x` on `scale` to the scale of the map."""
    return scale.clip_scores(scale.to_base(x, multiclass=multiclass))


def compute_graph_probabilities(
    calibration_map: CalibrationMap,
    schema: ScoreSchema,
    x: Array,
    dtype: object,
    codes: Array = None,
) -> Array:
    """Compute calibrated probabilities as `dtype`, with NaN in the rows where `x` is invalid.

    `codes` contains each row's segment code or feature codes, if the map uses them.
    """
    xp = get_namespace(x)
    multiclass = x.ndim == 2 and x.shape[1] > 1 and not calibration_map.is_multilabel
    is_valid = schema.is_valid(as_float(x), multiclass=multiclass)
    x = xp.where(is_valid, x, 0.5)
    if multiclass:
        x = schema.mask_rule.replace_sentinels(x, schema.scale)
    p = calibration_map.apply_with_context(
        lambda row_map, scores: compute_calibrated_probabilities(row_map, scores, dtype),
        convert_to_map_scale(schema.scale, x, multiclass=multiclass),
        codes,
    )
    if multiclass and schema.mask_rule.is_enabled:
        p = apply_class_mask(p, schema.mask_rule.find_masked(x, schema.scale))
    return xp.where(is_valid, p, np.nan)
