"""Tests of the streaming metric `CalibrationError`, and of metrics on small batches."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import make_multiclass_data
from torchmetrics.functional import calibration_error

from calibrant import metrics
from calibrant.exceptions import InvalidInputError, ScaleMismatchError
from calibrant.torch import CalibrationError


def make_batch(k, n=3000):
    p, y = make_multiclass_data(n, max(k, 2))
    z = torch.tensor(np.log(p)).float()
    return z if k > 1 else z[:, 1] - z[:, 0], torch.tensor(y), p


def compute_streaming_ece(z, y, batch_size, **options):
    metric = CalibrationError(**options)
    for batch in zip(z.split(batch_size), y.split(batch_size), strict=True):
        metric.update(*batch)
    return metric.compute().item()


@pytest.mark.parametrize("kind", [None, "top-label", "classwise"])
@pytest.mark.parametrize("k", [1, 2, 5, 120])
def test_streaming_ece_matches_full_ece_for_any_batch_size(k, kind):
    z, y, p = make_batch(k)
    is_labeled = np.arange(len(y)) % 7 > 1
    y[~is_labeled] = -100
    options = {"n_bins": 15, "kind": kind}
    classes = range(p.shape[1])
    expected = metrics.expected_calibration_error(
        y[is_labeled], p[is_labeled], classes=classes, **options
    )
    for batch_size in (2, 64, 3000):
        assert compute_streaming_ece(z, y, batch_size, **options) == pytest.approx(
            expected, abs=1e-6
        )


@pytest.mark.parametrize("k", [1, 10])
def test_streaming_ece_matches_torchmetrics(k):
    z, y, _ = make_batch(k)
    expected = calibration_error(z, y, "binary" if k == 1 else "multiclass", 10, num_classes=k)
    assert compute_streaming_ece(z, y, 100) == pytest.approx(expected.item(), abs=1e-5)


def test_update_accepts_supported_shapes_and_dtypes():
    z, y, _ = make_batch(4)
    y[::3] = 255
    expected = pytest.approx(compute_streaming_ece(z, y, 3000, ignore_index=255), abs=1e-7)
    token_logits, pixel_logits = z.reshape(30, 100, 4), z.reshape(30, 10, 10, 4).movedim(-1, 1)
    assert compute_streaming_ece(token_logits, y.reshape(30, 100), 7, ignore_index=255) == expected
    assert (
        compute_streaming_ece(pixel_logits, y.reshape(30, 10, 10).byte(), 7, ignore_index=255)
        == expected
    )
    assert (
        compute_streaming_ece(z.double().requires_grad_(), y.float(), 50, ignore_index=255)
        == expected
    )
    z_bfloat16, y = z.bfloat16(), y % 4
    assert compute_streaming_ece(z_bfloat16, y, 50) == pytest.approx(
        compute_streaming_ece(z_bfloat16.float(), y, 50), abs=1e-7
    )
    multilabel_targets = z > -1
    assert compute_streaming_ece(z, multilabel_targets, 50, class_axis=None) == pytest.approx(
        metrics.expected_calibration_error(multilabel_targets.flatten(), z.sigmoid().flatten()),
        abs=1e-6,
    )


def test_update_handles_infinite_logits_ties_and_soft_labels():
    assert (
        compute_streaming_ece(torch.tensor([torch.inf, -torch.inf]), torch.tensor([0, 0]), 1) == 0.5
    )
    tied_logits = torch.tensor([[0, 0, -torch.inf]] * 2)
    assert compute_streaming_ece(tied_logits, torch.tensor([0, 1]), 1) == 0
    assert compute_streaming_ece(torch.zeros(4), torch.tensor([1, 0.25, 0.25, 1]), 1) == 0.125


def test_update_copies_inputs_and_uses_bounded_memory():
    z, y, _ = make_batch(10, 64)
    metric, reused_buffer = CalibrationError(), z.clone()
    for _ in range(500):
        metric(reused_buffer.copy_(z), y)
        reused_buffer.zero_()
    assert len(pickle.dumps(metric)) < 200_000  # the batches total 1.5 MB
    assert metric.half().compute().item() == pytest.approx(
        compute_streaming_ece(z, y, 64), abs=1e-7
    )
    metric.reset()
    assert metric.compute().isnan()


Z, Y, _ = make_batch(4, 40)


@pytest.mark.parametrize(
    ("z", "y", "match"),
    [
        (Z, Y + 1, "class indices from 0 to 3"),
        (Z, Y - 1, "ignore_index"),
        (Z, Y / 2, "class indices from 0 to 3"),
        (Z * torch.nan, Y, "NaN"),
        (Z[:, :3], Y % 3, "earlier batches had 4"),
        (Z, Y[:3], "do not match logits"),
        (Z, torch.eye(4)[Y], "one class index per row"),
    ],
)
def test_update_rejects_invalid_batch_without_changing_state(z, y, match):
    metric = CalibrationError()
    metric.update(Z, Y)
    with pytest.raises(InvalidInputError, match=match):
        metric.update(z, y)
    assert metric.compute().item() == compute_streaming_ece(Z, Y, 40)


@pytest.mark.parametrize("batch_size", [4, 40])
def test_streaming_ece_rejects_probabilities(batch_size):
    with pytest.raises(ScaleMismatchError, match="pass scale='probability'"):
        compute_streaming_ece(Z.exp(), Y, batch_size)


WORKER_SCRIPT = """
import sys, torch
from calibrant.torch import CalibrationError
rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", "file://" + sys.argv[2], rank=rank, world_size=3)
z, y = torch.load("rows.pt")
metric = CalibrationError(kind="classwise")
row_slice = [slice(0, 10), slice(10, None), slice(0, 0)][rank]
metric.update(z[row_slice], y[row_slice])
print(metric.compute().item(), metric.compute().item())
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_compute_aggregates_across_processes_with_one_empty_rank(tmp_path):
    torch.save((Z, Y), tmp_path / "rows.pt")
    commands = [
        [sys.executable, "-c", WORKER_SCRIPT, str(rank), tmp_path / "group"] for rank in range(3)
    ]
    processes = [
        subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) for command in commands
    ]
    try:
        outputs = [process.communicate(timeout=200)[0].split()[-2:] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert np.array(outputs, float) == pytest.approx(
        compute_streaming_ece(Z, Y, 40, kind="classwise"), abs=1e-7
    )


METRIC_FUNCTIONS = [getattr(metrics, name) for name in metrics.__all__ if name.islower()]


@pytest.mark.parametrize("metric", METRIC_FUNCTIONS)
@pytest.mark.parametrize("y", [[0], [1], [2, 2], [1, 2], [3, 1, 1], [4, 4]])
def test_metrics_accept_small_batch_with_absent_classes(metric, y):
    p = make_multiclass_data(len(y), 5)[0]
    assert metric(y, p) == metric(y, p, classes=range(5))
    for outcome in (0, 1):
        constant_labels = [outcome] * len(y)
        assert metric(constant_labels, p[:, 0]) == metric(constant_labels, p[:, 0], classes=[0, 1])


def test_decomposition_text_is_encodable_as_cp1252():
    assert b"- discrimination" in str(metrics.decompose([0, 1], [0.2, 0.7])).encode("cp1252")
