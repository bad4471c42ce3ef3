"""A fitted map as a formula and as a lookup table, so that it can be checked or applied by hand."""

import numpy as np

from calibrant.formatting.tables import TextTable
from calibrant.formatting.values import format_percent
from calibrant.maps import BetaMap, LogisticMap
from calibrant.runtime.model import CalibrationModel, apply_map
from calibrant.validation.sample import Sample

_QUANTILE_LEVELS = [0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99]


def format_map_formula(model: CalibrationModel) -> str | None:
    """Format a logistic map, or a beta map of probabilities. Return None for other maps."""
    calibration_map = model.map
    if isinstance(calibration_map, LogisticMap):
        scale = calibration_map.scale
        z = "ln(p / (1 − p))" if scale.is_probability else scale.name
        linear_predictor = f"{calibration_map.intercept:.6g} + {calibration_map.slope:.6g} × {z}"
        formula = f"1 / (1 + exp(−({linear_predictor})))"
    elif isinstance(calibration_map, BetaMap) and calibration_map.scale.is_probability:
        linear_predictor = (
            f"{calibration_map.intercept:.6g} + {calibration_map.left_slope:.6g} × ln p "
            f"− {calibration_map.right_slope:.6g} × ln(1 − p)"
        )
        floor, ceiling = calibration_map.floor, calibration_map.ceiling
        offset = f"{floor:.6g} + " if floor else ""
        formula = f"{offset}{ceiling - floor:.6g} / (1 + exp(−({linear_predictor})))"
    else:
        return None
    return f"probability = {formula}".replace("+ -", "− ").replace("(0 + ", "(")


def build_score_table(model: CalibrationModel, sample: Sample) -> TextTable | None:
    """Tabulate the calibrated probability at rounded weighted quantiles of the scores.

    Return None for a multiclass `sample`, or if `model` uses features.
    """
    if not sample.is_binary or model.features:
        return None
    order, scale = sample.scores.argsort(), model.map.scale
    cdf = sample.weights.to_array()[order].cumsum() / sample.total_weight
    scores = sample.scores[order[cdf.searchsorted(_QUANTILE_LEVELS)]].astype(float)
    if scale.is_probability:
        score_texts = [format_percent(score) for score in scores]
        scores = np.array([float(text.removesuffix("%")) / 100 for text in score_texts])
    else:
        finite_scores = scores[np.isfinite(scores)]
        score_range = np.ptp(finite_scores) if len(finite_scores) else 0
        decimals = 2 - int(np.floor(np.log10(score_range or 1)))
        scores = scores.round(decimals)
        score_texts = [f"{score:z,.{max(decimals, 0)}f}" for score in scores]
    probabilities = apply_map(model.map.default_map, scores)
    rows = {  # keyed by text, to merge quantiles that round to the same score
        text: [text, format_percent(p), f"{level:.0%}"]
        for text, p, level in zip(score_texts, probabilities, _QUANTILE_LEVELS, strict=True)
    }
    title = "Probability as given" if scale.is_probability else scale.name.capitalize()
    return TextTable([title, "Calibrated probability", "Percentile"], list(rows.values()))
