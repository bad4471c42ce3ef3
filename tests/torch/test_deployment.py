"""Tests of scalers with torch's model wrappers, checkpoints, devices and ONNX exporters."""

import io
from typing import NamedTuple

import numpy as np
import onnx
import pytest
import torch
import torch.distributed.checkpoint as checkpoint
from export_data import parametrize_map_kinds
from support import import_onnxruntime, make_binary_data, make_multiclass_data, parametrize_tasks
from torch import nn
from torch.testing import assert_close

import calibrant as cb
import calibrant.torch as ct
from calibrant.exceptions import InvalidInputError
from calibrant.torch.model_io import to_device

Z, Y = (
    torch.tensor(np.log(make_multiclass_data()[0])).float(),
    torch.tensor(make_multiclass_data()[1]),
)
EXPECTED = ct.AutoScaler().fit([(Z, Y)])(Z)


def make_identity_model(k=4):
    model = nn.Linear(k, k, bias=False)
    nn.init.eye_(model.weight)
    return model


class TensorPair(NamedTuple):
    left: torch.Tensor
    right: torch.Tensor


class Batch(NamedTuple):
    label: torch.Tensor
    input: torch.Tensor
    id: torch.Tensor


@pytest.mark.parametrize(
    "wrap",
    [nn.DataParallel, lambda model: torch.compile(model, backend="eager")],
    ids=["data-parallel", "compiled"],
)
def test_wrapped_model_receives_only_accepted_batch_keys(wrap):
    for batch in ({"input": Z, "id": Y, "labels": Y}, {"image": Z, "labels": Y}):
        assert_close(ct.AutoScaler(wrap(make_identity_model())).fit([batch])(batch), EXPECTED)


def test_fit_accepts_named_tuples():
    pair = TensorPair(Z / 2, Z / 2)
    assert_close(ct.AutoScaler(lambda x: x.left + x.right).fit([(pair, Y)])(pair), EXPECTED)
    assert to_device([pair], torch.device("meta"))[0].right.is_meta
    assert_close(ct.AutoScaler(make_identity_model()).fit([Batch(Y, Z, Y.flip(0))])(Z), EXPECTED)


def test_fit_accepts_tensors_instead_of_dataloader():
    assert_close(ct.AutoScaler().fit(Z, Y)(Z), EXPECTED)
    assert_close(ct.AutoScaler().fit(Z.numpy(), Y.numpy())(Z), EXPECTED)
    assert_close(ct.AutoScaler(make_identity_model()).fit_predict(Z, Y.tolist()), EXPECTED)
    assert_close(ct.AutoScaler().fit([(Z, Y)], False)(Z), EXPECTED)
    with pytest.raises(InvalidInputError, match="labels is None"):
        ct.AutoScaler().fit(Z)


def test_fit_predict_consumes_iterator_once():
    batches = zip(Z.split(64), Y.split(64), strict=True)
    assert_close(ct.AutoScaler(make_identity_model()).fit_predict(batches), EXPECTED)


@parametrize_tasks
@parametrize_map_kinds
def test_backward_succeeds_after_fit_in_inference_mode(make_calibrator, make_data):
    p, y = map(torch.tensor, make_data())
    with torch.inference_mode():
        scaler = ct.Scaler(make_calibrator()).fit(p.log(), y).to("cpu")
        module = scaler.calibrator_.to_torch()
    for layer in (scaler, module):
        z = p.log().requires_grad_()
        layer(z).sum().backward()
        assert z.grad.isfinite().all()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoint_loads_after_resizing_extra_state(tmp_path):
    checkpoint.save(
        ct.AutoScaler(make_identity_model()).fit(Z, Y).state_dict(), checkpoint_id=tmp_path
    )
    restored_scaler = ct.AutoScaler(nn.Linear(4, 4, bias=False))
    metadata = checkpoint.FileSystemReader(tmp_path).read_metadata().state_dict_metadata
    state = restored_scaler.state_dict()
    state["_extra_state"].resize_(metadata["_extra_state"].size)
    checkpoint.load(state, checkpoint_id=tmp_path)
    restored_scaler.load_state_dict(state)
    assert_close(restored_scaler(Z), EXPECTED)


def test_scaler_constructed_on_meta_device_can_be_materialized():
    fitted_scaler = ct.AutoScaler(make_identity_model()).fit(Z, Y)
    with torch.device("meta"):
        assigned_scaler = ct.AutoScaler(make_identity_model())
        materialized_scaler = ct.AutoScaler(make_identity_model())
        prefitted_scaler = ct.Scaler(fitted_scaler.calibrator_)
        module = fitted_scaler.calibrator_.to_torch()
    assigned_scaler.load_state_dict(fitted_scaler.state_dict(), assign=True)
    materialized_scaler.to_empty(device="cpu").load_state_dict(fitted_scaler.state_dict())
    for scaler in (assigned_scaler, materialized_scaler, prefitted_scaler.to_empty(device="cpu")):
        assert_close(scaler(Z.clone().requires_grad_()), EXPECTED)
        assert_close(scaler.to("cpu").state_dict()["_extra_state"], fitted_scaler.get_extra_state())
    assert_close(module.to_empty(device="cpu")(Z), EXPECTED.exp())


def test_bfloat16_binning_matches_between_torch_and_numpy():
    cal = cb.HistogramBinning().fit(*make_binary_data())
    p = (torch.arange(11) / 10).bfloat16()
    expected = cal.transform(p)
    assert_close(cal.transform(p.clone().requires_grad_()), expected)
    assert_close(cal.to_torch()(p), expected)


class FakeMpsTensor(torch.Tensor):
    """A CPU tensor that reports the MPS device, and fails on any computation."""

    device = torch.device("mps")

    def cpu(self):
        return self.as_subclass(torch.Tensor)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        assert function.__name__ in ("__get__", "as_subclass"), function
        return super().__torch_function__(function, (), args, kwargs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_mps_tensor_is_transformed_on_host(dtype, monkeypatch):
    cal, p = cb.HistogramBinning().fit(*make_binary_data()), (torch.arange(11) / 10).to(dtype)
    expected, transferred_dtypes, original_to = cal.transform(p).float(), [], torch.Tensor.to

    def record_transfer(tensor, *args, **kwargs):
        if args == (FakeMpsTensor.device,):
            transferred_dtypes.append(tensor.dtype)
            return tensor
        return original_to(tensor, *args, **kwargs)

    monkeypatch.setattr(torch.Tensor, "to", record_transfer)
    assert_close(cal.transform(p.as_subclass(FakeMpsTensor)), expected)
    assert transferred_dtypes == [torch.float32]


def assert_onnx_matches_scaler(model, scaler, z):
    onnx.checker.check_model(model)
    session = import_onnxruntime().InferenceSession(model.SerializeToString())
    z = torch.cat([z, 40 * z, 0 * z[:1]])
    (actual,) = session.run(None, {session.get_inputs()[0].name: z.numpy()})
    assert_close(torch.tensor(actual), scaler(z), rtol=1e-5, atol=1e-4)


def fit_identity_scaler(make_calibrator, k):
    p, y = map(torch.tensor, make_multiclass_data(n_classes=max(k, 2)))
    z = (p.log() if k > 1 else p[:, 1:].logit()).float()
    return ct.Scaler(make_calibrator(), make_identity_model(k)).fit(z, y).eval(), z


@pytest.mark.slow
@pytest.mark.parametrize("k", [1, 2, 4])
def test_dynamo_onnx_export_supports_auto_calibration(k):
    scaler, z = fit_identity_scaler(cb.AutoCalibration, k)
    program = torch.onnx.export(scaler, (z[:7],), dynamo=True, dynamic_shapes=({0: "n"},))
    assert_onnx_matches_scaler(program.model_proto, scaler, z)


@parametrize_map_kinds
@pytest.mark.parametrize("k", [2, 4])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_torchscript_onnx_export_supports_all_map_kinds(make_calibrator, k):
    (scaler, z), file = fit_identity_scaler(make_calibrator, k), io.BytesIO()
    export_options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}}
    with pytest.deprecated_call():
        torch.onnx.export(scaler, (z[:7],), file, dynamo=False, **export_options)
    assert_onnx_matches_scaler(onnx.load_from_string(file.getvalue()), scaler, z)
