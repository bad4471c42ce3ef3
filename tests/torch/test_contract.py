"""Tests of the `Scaler` contract, for every calibration method."""

import copy
import io

import numpy as np
import pytest
import torch
from export_data import convert_to_scale, make_multilabel_data, parametrize_map_kinds
from numpy.testing import assert_allclose
from safetensors.torch import load, save
from sklearn.exceptions import NotFittedError
from support import (
    CALIBRATOR_FACTORIES,
    make_binary_data,
    make_multiclass_data,
    parametrize_methods,
    parametrize_tasks,
)
from torch import nn
from torch.testing import assert_close

import calibrant as cb
import calibrant.torch as ct
from calibrant.exceptions import SavedFileError


def make_batch(make_data):
    p, y = make_data()
    return torch.tensor(convert_to_scale(p, "logit"), dtype=torch.float32), torch.tensor(y)


def fit_scaler(make_calibrator, make_data):
    """Return a scaler that is fitted in batches of 64 rows, and its training logits."""
    z, y = make_batch(make_data)
    return ct.Scaler(make_calibrator()).fit(zip(z.split(64), y.split(64), strict=True)), z


@parametrize_tasks
@parametrize_methods
def test_output_matches_calibrator_probabilities(make_calibrator, make_data):
    (scaler, z), y = fit_scaler(make_calibrator, make_data), make_batch(make_data)[1]
    expected = make_calibrator(scale="logit").fit(z, y).transform(z.double())
    for x in (z.double(), z.double().requires_grad_()):  # the NumPy path, then the torch path
        output = scaler(x)
        assert (output.shape, output.dtype) == (x.shape, x.dtype)
        assert_close(
            output.sigmoid() if z.ndim == 1 else output.exp(), expected, rtol=0, atol=1.01e-6
        )


@parametrize_tasks
@parametrize_methods
def test_serialization_deepcopy_and_dtype_casts_preserve_output(make_calibrator, make_data):
    scaler, z = fit_scaler(make_calibrator, make_data)
    file = io.BytesIO()
    torch.save(scaler.state_dict(), file)
    copies = [copy.deepcopy(scaler), copy.deepcopy(scaler).half(), copy.deepcopy(scaler).bfloat16()]
    for state in (torch.load(io.BytesIO(file.getvalue())), load(save(scaler.state_dict()))):
        copies.append(ct.Scaler(make_calibrator(), eps=0.1))
        copies[-1].load_state_dict(state)
    for scaler_copy in copies:
        assert torch.equal(scaler_copy(z), scaler(z))
        assert torch.equal(
            scaler_copy(z.clone().requires_grad_()), scaler(z.clone().requires_grad_())
        )


@parametrize_tasks
@parametrize_map_kinds
def test_fullgraph_compile_and_dynamic_batch_export_match_eager(make_calibrator, make_data):
    scaler, z = fit_scaler(make_calibrator, make_data)
    torch.compiler.reset()
    assert_close(torch.compile(scaler, fullgraph=True, backend="eager")(z), scaler(z))
    program = torch.export.export(scaler, (z[:9],), dynamic_shapes=({0: torch.export.Dim("n")},))
    assert_close(program.module()(z), scaler(z))


@parametrize_tasks
@parametrize_methods
def test_gradients_match_finite_differences(make_calibrator, make_data):
    scaler, z = fit_scaler(make_calibrator, make_data)
    x = z[:5].double() + 1e-3 * torch.randn(z[:5].shape, generator=torch.manual_seed(0))
    assert torch.autograd.gradcheck(scaler, x.requires_grad_(), eps=1e-7, atol=1e-4)


@parametrize_tasks
@parametrize_methods
def test_extreme_logits_give_finite_results_and_gradients(make_calibrator, make_data):
    scaler, z = fit_scaler(make_calibrator, make_data)
    x = torch.zeros_like(z[:5])
    x.reshape(5, -1)[:, 0] = torch.tensor([0, 90, -800, 60_000, -torch.inf])
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        leaf = x.to(dtype, copy=True).requires_grad_()
        output = scaler(leaf)
        assert output.dtype == dtype
        assert output.isfinite().all()
        assert scaler(leaf.detach()).isfinite().all()
        output[:4].sum().backward()
        assert leaf.grad[:4].isfinite().all()


@parametrize_methods
def test_autocast_does_not_change_output(make_calibrator):
    scaler, z = fit_scaler(make_calibrator, make_multiclass_data)
    z.requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        output = scaler(z)
    assert torch.equal(output, scaler(z))


@parametrize_tasks
@parametrize_methods
def test_to_moves_map_buffers_and_preserves_float64(make_calibrator, make_data):
    scaler, z = fit_scaler(make_calibrator, make_data)
    scaler.to("meta", torch.float16)
    assert {(buffer.device.type, buffer.dtype) for buffer in scaler.map.buffers()} == {
        ("meta", torch.float64)
    }
    assert scaler(z.to("meta")).shape == z.shape


@parametrize_methods
def test_fit_infers_multilabel_task(make_calibrator):
    z, y = make_batch(lambda: make_multilabel_data(n_labels=2))
    scaler = ct.Scaler(make_calibrator()).fit([(z, y.float())])
    expected = cb.PerLabel(make_calibrator(scale="logit")).fit(z, y).transform(z)
    assert_close(scaler(z).sigmoid(), expected, rtol=0, atol=2e-6)


SCALER_CLASSES = [
    getattr(ct, name) for name in ct.__all__ if name.endswith("Scaler") and name != "Scaler"
]


@pytest.mark.parametrize("scaler_class", SCALER_CLASSES)
def test_scaler_subclasses_load_state_as_submodules(scaler_class):
    torch.manual_seed(0)
    z, y = make_batch(make_multiclass_data)
    scaler, restored_scaler = (
        scaler_class(model=nn.Linear(4, 4)),
        scaler_class(model=nn.Linear(4, 4)),
    )
    nn.init.eye_(scaler.model.weight)
    with pytest.raises(NotFittedError, match="call fit"):
        scaler(z)
    scaler.fit([(z, y)], progress=False)
    nn.Sequential(restored_scaler).load_state_dict(nn.Sequential(scaler).state_dict())
    assert restored_scaler.trained
    assert torch.equal(restored_scaler(z), scaler(z))
    restored_scaler.load_state_dict(scaler_class(model=nn.Linear(4, 4)).state_dict())
    assert not restored_scaler.trained


def test_load_state_dict_rejects_different_method():
    state = fit_scaler(cb.IsotonicCalibration, make_binary_data)[0].state_dict()
    with pytest.raises(SavedFileError, match=r"'isotonic'.*'temperature'"):
        ct.TemperatureScaler().load_state_dict(state)


@pytest.mark.parametrize("method", ["auto", "isotonic"])
def test_compile_supports_backward_graph(method):
    scaler, z = fit_scaler(CALIBRATOR_FACTORIES[method], make_binary_data)
    torch.compiler.reset()
    assert_close(
        torch.compile(scaler, fullgraph=True, backend="aot_eager")(z.requires_grad_()), scaler(z)
    )


@parametrize_tasks
def test_scaler_accepts_calibrator_prefitted_on_probabilities(make_data):
    cal = cb.PlattScaling().fit(*make_data())
    output = ct.Scaler(cal)(make_batch(make_data)[0])
    assert_allclose(
        output.sigmoid() if output.ndim == 1 else output.exp(), cal.transform(make_data()[0]), 1e-5
    )


def test_all_zero_probabilities_normalize_to_uniform():
    z = 9 * torch.eye(3).repeat(4, 1)
    for scaler_class in (ct.IsotonicRegressionScaler, ct.HistogramBinningScaler):
        scaler = scaler_class().fit([(torch.cat([z, z / 2]), z.argmax(1).repeat(2))])
        assert_allclose(scaler(torch.zeros(1, 3)).exp(), [[1 / 3] * 3], atol=1e-6)


def test_fit_supports_soft_labels_and_bfloat16_logits():
    z = torch.tensor([-1.0, 1.0], dtype=torch.bfloat16)
    y = torch.tensor([0.3, 0.7])
    scaler = ct.IsotonicRegressionScaler().fit([(z, y)])
    assert_close(scaler(z.float()).sigmoid(), y)
    z, y = torch.eye(3), torch.eye(3) * 0.4 + 0.2
    assert_close(ct.TemperatureScaler().fit([(z, y)])(z).exp(), y)


def test_output_is_strictly_increasing_for_large_logits():
    scaler = fit_scaler(cb.TemperatureScaling, make_binary_data)[0]
    assert (np.diff(scaler(torch.arange(15.0, 200.0))) > 0).all()


def test_eps_clips_probabilities():
    z, y = torch.tensor([-1.0, 1.0]), torch.tensor([0, 1])
    scaler = ct.IsotonicRegressionScaler(eps=0.01).fit([(z, y)])
    assert_close(scaler(z).sigmoid(), torch.tensor([0.01, 0.99]))
