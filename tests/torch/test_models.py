"""Tests of scalers on the supported structures of batches, model outputs and logits."""

import copy
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import make_multiclass_data
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import calibrant.torch as ct
from calibrant.exceptions import (
    AmbiguousInputError,
    InputWarning,
    InvalidInputError,
    InvalidParameterError,
)
from calibrant.torch.shapes import LogitReservoir

Z, Y = (
    torch.tensor(np.log(make_multiclass_data(420)[0])).float(),
    torch.tensor(make_multiclass_data(420)[1]),
)


def get_temperature(scaler):
    return scaler.calibrator_.temperature_


def fit_temperature_scaler(z=Z, y=Y):
    return ct.TemperatureScaler().fit([(z, y)])


def test_fit_uses_eval_mode_and_restores_training_flags():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Dropout(0.5).eval())
    original_model = copy.deepcopy(model)
    scaler = ct.TemperatureScaler(model).fit(DataLoader(TensorDataset(Z, Y), 50))
    assert [module.training for module in model.modules()] == [True, True, True, False]
    assert_close(model.state_dict(), original_model.state_dict(), rtol=0, atol=0)
    assert get_temperature(scaler) == get_temperature(
        fit_temperature_scaler(original_model.eval()(Z))
    )
    with pytest.raises(InvalidInputError, match="labels of shape"):
        scaler.fit([(Z, Y[:3])])
    assert model.training


class KeywordInputModel(nn.Module):
    def forward(self, left, right=0):
        return SimpleNamespace(logits=left + right)


class DictInputModel(nn.Module):
    def forward(self, batch):
        return {"out": batch["left"] + batch["right"]}


@pytest.mark.parametrize(
    ("model", "batch"),
    [
        (KeywordInputModel(), {"left": Z / 2, "right": Z / 2, "id": Y, "text": ["a"], "labels": Y}),
        (KeywordInputModel(), (Z / 2, Z / 2, Y)),
        (KeywordInputModel(), [{"left": Z}, Y[:, None]]),
        (DictInputModel(), {"left": Z / 2, "right": Z / 2, "target": Y}),
        (nn.Identity(), {"image": Z, "label": Y.tolist()}),
        (lambda x: (x, "state"), (Z, nn.functional.one_hot(Y))),
        (None, {"logits": Z, "id": Y, "y": Y.float()}),
    ],
)
def test_fit_accepts_supported_batch_and_output_structures(model, batch):
    scaler = ct.TemperatureScaler(model).fit([batch])
    assert get_temperature(scaler) == pytest.approx(get_temperature(fit_temperature_scaler()))
    inputs = [batch] if isinstance(batch, dict) else batch[:-1]
    assert_close(scaler(*inputs), fit_temperature_scaler()(Z))


def test_keyword_inputs_and_fit_predict_match_direct_call():
    scaler = fit_temperature_scaler()
    scaler.set_model(KeywordInputModel())
    assert_close(scaler(left=Z), fit_temperature_scaler()(Z))
    assert_close(scaler(Z / 2, right=Z / 2), fit_temperature_scaler()(Z))
    assert_close(
        ct.TemperatureScaler().fit_predict(DataLoader(TensorDataset(Z, Y), 99)),
        fit_temperature_scaler()(Z),
    )


@pytest.mark.parametrize(
    ("shape", "axis"), [((10, 6, 7), 1), ((21, 20), -1), ((21, 4, 5), 1), ((2, 3, 7, 10), 1)]
)
def test_fit_infers_class_axis_of_segmentation_and_token_logits(shape, axis):
    def reshape_logits(z):
        return z.reshape(*shape, 4).movedim(-1, axis)

    y = torch.where(torch.arange(420) % 3 == 0, 255, Y)
    expected = fit_temperature_scaler(Z[y != 255], Y[y != 255])
    for labels in (y.reshape(shape).to(torch.uint8), y.reshape(shape).unsqueeze(axis)):
        scaler = ct.TemperatureScaler(ignore_index=255).fit([(reshape_logits(Z), labels)])
        restored_scaler = ct.TemperatureScaler()
        restored_scaler.load_state_dict(scaler.state_dict())
        assert_close(restored_scaler(reshape_logits(Z)), reshape_logits(expected(Z)))


def test_ambiguous_shape_requires_explicit_class_axis():
    z, y = Z.reshape(-1, 4, 4), Y.reshape(-1, 4)
    with pytest.raises(AmbiguousInputError, match="class_axis"):
        ct.TemperatureScaler().fit([(z, y)])
    assert_close(
        ct.TemperatureScaler(class_axis=-1).fit([(z, y)])(z),
        fit_temperature_scaler()(Z).reshape(z.shape),
    )


def test_fit_accepts_binary_segmentation_masks():
    z, y = Z[:, 0].reshape(10, 1, 6, 7), (Y == 0).reshape(10, 1, 6, 7)
    expected = fit_temperature_scaler(Z[:, 0], Y == 0)(Z[:, 0]).reshape(z.shape)
    assert_close(fit_temperature_scaler(z, y)(z), expected)
    assert_close(fit_temperature_scaler(z, y[:, 0])(z), expected)
    scaler = ct.TemperatureScaler(class_axis=None).fit([(z[:, 0], y[:, 0])])
    assert_close(scaler(z[:, 0]), expected[:, 0])


def test_ignore_index_excludes_entries_of_multilabel_targets():
    y = (torch.rand(Z.shape, generator=torch.manual_seed(0)) < Z.exp()).float()
    y[:100, 1] = -100
    scaler = ct.IsotonicRegressionScaler().fit([(Z, y)])
    single_label_scaler = ct.IsotonicRegressionScaler().fit([(Z[100:, 1], y[100:, 1])])
    assert_close(scaler(Z)[:, 1], single_label_scaler(Z[:, 1]))


def test_labels_are_column_indices_when_classes_are_absent():
    assert fit_temperature_scaler(Z[Y % 2 == 1], Y[Y % 2 == 1]).calibrator_.classes_.tolist() == [
        0,
        1,
        2,
        3,
    ]
    with pytest.raises(InvalidInputError, match="labels contains 4, but must be class indices"):
        fit_temperature_scaler(Z, Y + 1)


def test_fit_subsamples_above_max_rows_and_warns():
    class StreamingDataset(IterableDataset):
        def __iter__(self):
            return ((Z, Y) for _ in range(100))

    with pytest.warns(InputWarning, match="5,000 of the 42,000 rows"):
        scaler = ct.TemperatureScaler(max_rows=5000).fit(DataLoader(StreamingDataset(), None))
    assert get_temperature(scaler) == pytest.approx(
        get_temperature(fit_temperature_scaler()), rel=0.1
    )


def test_reservoir_samples_uniformly_and_preserves_label_alignment():
    reservoir = LogitReservoir(5000)
    for batch in torch.arange(100_000)[:, None].split(3001):
        reservoir.add(batch.float(), batch, torch.arange(len(batch)))
    z, y, _ = reservoir.to_arrays()
    assert len(np.unique(y)) == 5000
    assert (z == y).all()
    assert np.abs(np.bincount(y[:, 0] // 10_000) - 500).max() < 4 * 500**0.5


def test_fit_shows_progress_bar_in_terminal(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    ct.TemperatureScaler().fit([(Z, Y)], progress=False)
    assert capsys.readouterr().err == ""
    ct.TemperatureScaler().fit([(Z, Y)])
    assert "Collecting logits" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "error_class", "match"),
    [
        (lambda: ct.TemperatureScaler().fit([]), InvalidInputError, "0 labelled rows"),
        (lambda: ct.TemperatureScaler().fit([Z]), InvalidInputError, "inputs, labels"),
        (lambda: ct.TemperatureScaler().fit([{"x": Z}]), InvalidInputError, "no labels"),
        (
            lambda: ct.TemperatureScaler().fit([(Z, ["a"] * 420)]),
            InvalidInputError,
            "class indices",
        ),
        (
            lambda: ct.TemperatureScaler().fit([(Z, Y), (Z[:, :3], Y)]),
            InvalidInputError,
            "number of classes",
        ),
        (
            lambda: ct.TemperatureScaler(lambda x: None).fit([(Z, Y)]),
            InvalidInputError,
            "model's output",
        ),
        (lambda: fit_temperature_scaler(Z * torch.nan), InvalidInputError, "NaN"),
        (lambda: fit_temperature_scaler()(Z[:, :3]), InvalidInputError, "fitted to 4"),
        (lambda: ct.IsotonicRegressionScaler(eps=0.7), InvalidParameterError, "eps"),
        (lambda: ct.HistogramBinningScaler(num_bins=0), InvalidParameterError, "bins"),
        (
            lambda: ct.VectorScaler(num_classes=10).fit([(Z, Y)]),
            InvalidParameterError,
            "num_classes=10",
        ),
        (lambda: ct.Scaler(nn.Identity()), InvalidParameterError, "expected a calibrator"),
    ],
)
def test_scaler_rejects_invalid_inputs_and_parameters(call, error_class, match):
    with pytest.raises(error_class, match=match):
        call()


def test_distilbert_example_reduces_log_loss(unavailable, tmp_path, monkeypatch):
    from transformers import AutoModelForSequenceClassification

    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/calibrate_distilbert.py"))
    try:
        AutoModelForSequenceClassification.from_pretrained(example["MODEL"])
    except OSError:
        unavailable(f"{example['MODEL']} is not cached and cannot be downloaded")
    monkeypatch.chdir(tmp_path)
    loss_before, loss_after = example["main"]()
    assert loss_after < loss_before
