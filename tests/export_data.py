"""Calibrators of each map kind, and edge-case scores for testing exports."""

import numpy as np
import pytest
from scipy.special import expit, logit
from support import (
    CALIBRATOR_CLASSES,
    CALIBRATOR_FACTORIES,
    import_onnxruntime,
    make_binary_data,
    make_multiclass_data,
)

SCALES = ("probability", "logit", "score")


def _select_one_calibrator_per_map_kind():
    """Return factories that cover every map kind. Exports depend on the map, not the method."""
    factories, seen_kinds = {"beta-full": CALIBRATOR_FACTORIES["beta-full"]}, {"beta"}
    for name, make_calibrator in CALIBRATOR_CLASSES.items():
        base_maps = [
            make_calibrator().fit(*make_data(60)).map_.base_map
            for make_data in (make_binary_data, make_multiclass_data)
        ]
        kinds = {base_map.kind for base_map in base_maps}
        if not kinds <= seen_kinds:
            factories[name], seen_kinds = make_calibrator, seen_kinds | kinds
    return factories


parametrize_map_kinds = pytest.mark.parametrize(
    "make_calibrator",
    (_FACTORIES_BY_NAME := _select_one_calibrator_per_map_kind()).values(),
    ids=_FACTORIES_BY_NAME,
)


def convert_to_scale(p, scale):
    if scale == "probability":
        return p
    z = logit(p) if p.ndim == 1 else np.log(p)
    return z if scale == "logit" else np.round(600 - 40 * z) if p.ndim == 1 else 50 + 10 * z


def supports_scale(make_calibrator, scale):
    return scale != "score" or not (
        make_calibrator().requires_probabilities or make_calibrator().name == "intercept"
    )


def make_export_case(make_calibrator, scale, make_data=make_binary_data):
    """Return a fitted calibrator, and test scores that include its training scores and knots."""
    p, y = make_data()
    x = convert_to_scale(p, scale)
    if scale == "score" and p.ndim == 1 and make_calibrator().name == "temperature":
        x = 1200 - x  # temperature scaling is strictly increasing
    cal = make_calibrator(scale=scale).fit(x, y)
    return cal, make_edge_case_scores(cal, x)


def make_max_knots_case():
    """Return an AutoCalibration near its maximum knot count, and scores around its knots."""
    x = np.linspace(0.001, 0.999, 6000)
    event_rates = 0.02 + 0.96 * np.floor(200 * x) / 200
    cal = CALIBRATOR_CLASSES["auto"]().fit(x, event_rates, counts=np.full(len(x), 10**7))
    assert len(cal.map_.knots) > 250
    return cal, make_edge_case_scores(cal, x[::20])


def make_edge_case_scores(cal, x):
    """Return `x`, the extremes of the scale, and each map parameter with its adjacent floats."""
    parameter_values = []
    cal.map_.transform_arrays(lambda _, array: parameter_values.append(np.ravel(array)) or array)
    parameter_values = np.unique(np.concatenate(parameter_values))
    parameter_values = parameter_values[np.abs(parameter_values) < 1e100]
    if x.ndim == 2:
        k = x.shape[1]
        if cal.scale_ == "probability":
            first_column = np.append(
                parameter_values[(parameter_values >= 0) & (parameter_values <= 1)][:400],
                [0, 1e-300, 1, 1 / k],
            )
            return np.vstack(
                [x, np.column_stack([first_column, *[(1 - first_column) / (k - 1)] * (k - 1)])]
            )
        extreme_scores = [0, 1e-300, 1, 40, -40, 800, -800] + [-np.inf] * (cal.scale_ == "logit")
        return np.vstack(
            [x, np.column_stack([extreme_scores, *np.zeros((k - 1, len(extreme_scores)))])]
        )
    parameter_values = np.concatenate(
        [
            parameter_values,
            np.nextafter(parameter_values, -1e9),
            np.nextafter(parameter_values, 1e9),
        ]
    )
    if cal.scale_ == "probability":
        boundary_scores = [0, 5e-324, 1e-300, 1e-30, 1 - 1e-16, 1]
        return np.concatenate(
            [
                x,
                parameter_values[(parameter_values >= 0) & (parameter_values <= 1)],
                expit(parameter_values),
                boundary_scores,
            ]
        )
    extreme_scores = [0, 1e-300, 1, 40, -40, 800, -800, 1e100, -1e100]
    return np.concatenate(
        [x, parameter_values, extreme_scores, [np.inf, -np.inf] * (cal.scale_ == "logit")]
    )


def make_segment_data(n_rows=3000, seed=0):
    """Return binary data with overestimated, underestimated, reversed and missing segments."""
    rng = np.random.default_rng(seed)
    group_codes = rng.integers(0, 4, n_rows)
    z = rng.normal(0, 1.5, n_rows)
    true_probability = expit(
        np.array([1, 0.6, -1, 1])[group_codes] * z + np.array([-1, 1, 0, 0])[group_codes]
    )
    group_names = np.array(["north", "it's \\ south", "east", None])
    return expit(z), (rng.random(n_rows) < true_probability).astype(int), group_names[group_codes]


def make_multilabel_data(n_rows=400, n_labels=3):
    columns = [make_binary_data(n_rows, seed) for seed in range(n_labels)]
    return tuple(np.column_stack(arrays) for arrays in zip(*columns, strict=True))


def run_exports(cal, x):
    """Return the outputs of the torch and ONNX exports and, if `x` is 1-D, of the SQL export."""
    import duckdb
    import torch

    session = import_onnxruntime().InferenceSession(cal.to_onnx().SerializeToString())
    outputs = [cal.to_torch()(torch.tensor(x)).numpy(), session.run(None, {"scores": x})[0]]
    if x.ndim == 1:
        rows = duckdb.execute(f"SELECT {cal.to_sql('x')} FROM unnest(?) t(x)", [x.tolist()])
        outputs.append(np.array(rows.fetchall(), float)[:, 0])
    return outputs
