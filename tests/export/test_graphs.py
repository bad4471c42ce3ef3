"""Tests that the ONNX and torch exports match `transform`."""

import numpy as np
import onnx
import pytest
import torch
from export_data import (
    SCALES,
    make_edge_case_scores,
    make_export_case,
    make_max_knots_case,
    make_multilabel_data,
    make_segment_data,
    parametrize_map_kinds,
    supports_scale,
)
from numpy.testing import assert_allclose
from support import CALIBRATOR_FACTORIES, import_onnxruntime, make_binary_data, make_multiclass_data

import calibrant as cb
from calibrant.exceptions import InvalidInputError, InvalidParameterError


def run_onnx(cal, x, groups=None):
    column_count = x.shape[1] if x.ndim == 2 else None
    model = cal.to_onnx(x.dtype, column_count)
    onnx.checker.check_model(model)
    options = import_onnxruntime().SessionOptions()
    options.intra_op_num_threads = 1
    session = import_onnxruntime().InferenceSession(model.SerializeToString(), options)
    inputs = {"scores": x} if groups is None else {"scores": x, "groups": groups}
    for row_count in (0, 1):  # the batch dimension is dynamic
        assert len(session.run(None, {k: v[:row_count] for k, v in inputs.items()})[0]) == row_count
    return session.run(["probabilities"], inputs)[0]


def run_torch(cal, x, groups=None):
    if groups is not None and groups.dtype.kind == "i":
        groups = torch.from_numpy(groups)
    return cal.to_torch()(torch.from_numpy(x), groups).numpy()


parametrize_backends = pytest.mark.parametrize("run_export", [run_onnx, run_torch])


def assert_export_matches_transform(run_export, cal, x, atol=1e-9, **groups):
    actual, expected = run_export(cal, x, **groups), cal.transform(x, **groups)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert_allclose(actual, expected, rtol=0, atol=atol)


@parametrize_backends
@parametrize_map_kinds
def test_export_matches_transform_on_all_scales_and_knots(make_calibrator, run_export):
    for scale in SCALES:
        if supports_scale(make_calibrator, scale):
            assert_export_matches_transform(run_export, *make_export_case(make_calibrator, scale))


@parametrize_backends
@parametrize_map_kinds
@pytest.mark.parametrize("scale", SCALES[:2])
def test_multiclass_export_matches_transform(make_calibrator, scale, run_export):
    assert_export_matches_transform(
        run_export, *make_export_case(make_calibrator, scale, make_multiclass_data)
    )


@parametrize_backends
def test_export_matches_transform_with_max_knots(run_export):
    assert_export_matches_transform(run_export, *make_max_knots_case())


@parametrize_backends
def test_export_preserves_bin_of_logits_on_quantile_edges(run_export):
    make_calibrator = CALIBRATOR_FACTORIES["histogram-quantile"]
    assert_export_matches_transform(
        run_export, *make_export_case(make_calibrator, "logit", make_multiclass_data)
    )


@parametrize_backends
@parametrize_map_kinds
def test_per_label_export_matches_transform_after_prior_shift(make_calibrator, run_export):
    p, y = make_multilabel_data()
    y[:, 1] = 0
    cal = cb.PerLabel(make_calibrator()).fit(p, y).with_prior([0.1, 0, 0.7])
    assert_export_matches_transform(
        run_export, cal, np.repeat(make_edge_case_scores(cal, p[:, 0])[:, None], 3, axis=1)
    )


@parametrize_backends
@pytest.mark.parametrize(
    ("calibrator_class", "group_labels"),
    [(cb.PlattScaling, ["a", "b", "c", "new"]), (cb.HistogramBinning, [5, -1, 3, 4])],
)
def test_per_group_export_matches_transform(calibrator_class, group_labels, run_export):
    p, y, segment_names = make_segment_data()
    groups = np.array(group_labels)[(segment_names == "north") + 2 * (segment_names == "east")]
    cal = cb.PerGroup(calibrator_class()).fit(p, y, groups=groups).with_prior(0.3)
    assert cal.map_.segment_maps
    for x in (p, np.column_stack([1 - p, p])):
        assert_export_matches_transform(run_export, cal, x, groups=np.resize(group_labels, len(p)))

    p, y = make_multiclass_data(len(groups))
    cal = cb.PerGroup(calibrator_class()).fit(
        p, np.where(segment_names == "east", (y + 1) % 4, y), groups=groups
    )
    assert_export_matches_transform(run_export, cal, p, groups=np.resize(group_labels, len(p)))


@parametrize_backends
@pytest.mark.parametrize("calibrator_class", [cb.TemperatureScaling, cb.HistogramBinning])
def test_export_supports_input_shapes_dtypes_and_priors(calibrator_class, run_export):
    p, y = make_binary_data()
    cal, p = calibrator_class().fit(p, y), np.append(p, np.arange(11) / 10)
    for x in (p[:, None], np.column_stack([1 - p, p])):
        assert_export_matches_transform(run_export, cal, x)
    assert_export_matches_transform(run_export, cal, p.astype(np.float32), atol=1e-7)
    p, y = make_multiclass_data()
    cal = calibrator_class().fit(p, y).with_prior([0.7, 0.1, 0.2, 0])
    assert_export_matches_transform(run_export, cal, p)
    assert_export_matches_transform(run_export, cal, p.astype(np.float32), atol=1e-6)


@parametrize_backends
def test_export_returns_nan_for_invalid_rows(run_export):
    cal = cb.HistogramBinning().fit(*make_binary_data())
    actual = run_export(cal, np.array([0.5, 1.00001, np.nan, -0.01, 1.5]))
    assert_allclose(actual, [*cal.transform([0.5, 1]), np.nan, np.nan, np.nan])
    p, y = make_multiclass_data()
    cal, p[0, 1] = cb.IsotonicCalibration().fit(p, y), np.nan
    assert np.isnan(run_export(cal, p)).sum(axis=1).tolist() == [4] + [0] * (len(p) - 1)
    bounded_calibrator = cb.IsotonicCalibration("nan").fit([0.2, 0.4, 0.6, 0.8], [0, 1, 0, 1])
    assert_export_matches_transform(
        run_export, bounded_calibrator, np.array([0.1, 0.2, 0.5, 0.9, 1.5])
    )


@parametrize_backends
@parametrize_map_kinds
@pytest.mark.parametrize("name", ["cell_segment_nb", "dna__bnb"])
def test_export_matches_transform_on_real_scores(make_calibrator, name, run_export, shared):
    task = np.load(shared / f"arena/tasks/{name}.npz")
    cal = make_calibrator().fit(task["scores"][:500], task["y"][:500])
    assert_export_matches_transform(
        run_export, cal, make_edge_case_scores(cal, task["scores"].astype(float))
    )


def test_torch_module_supports_half_autograd_and_torch_export():
    cal = cb.BetaCalibration().fit(*make_binary_data())
    module, x = cal.to_torch().half(), torch.tensor([0.1, 0.6], dtype=torch.float64)
    assert_allclose(module(x), cal.transform(x), rtol=1e-14)
    assert torch.autograd.gradcheck(module, x.requires_grad_())
    exported_module = torch.export.export(module, (x.detach(),)).module()
    assert_allclose(exported_module(x.detach()), cal.transform(x.detach()), rtol=1e-14)


def test_exports_reject_invalid_dtype_and_column_count():
    cal = cb.TemperatureScaling().fit(*make_multiclass_data())
    with pytest.raises(InvalidParameterError, match="dtype='int8'"):
        cal.to_onnx("int8")
    with pytest.raises(InvalidParameterError, match="columns=3"):
        cal.to_onnx(columns=3)
    with pytest.raises(InvalidInputError, match="fitted to 4 classes"):
        cal.to_torch()(torch.rand(2, 3))
