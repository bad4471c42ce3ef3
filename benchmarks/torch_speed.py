"""Time `IsotonicRegressionScaler` and `CalibrationError` against scikit-learn and torchmetrics.

python benchmarks/torch_speed.py [scaler | metric]
"""

import sys

import numpy as np
import torch
from sklearn.isotonic import IsotonicRegression
from timing import HEADER, compare_speed, simulate_multiclass
from torchmetrics.classification import BinaryCalibrationError, MulticlassCalibrationError

from calibrant.torch import CalibrationError, IsotonicRegressionScaler


class PerClassIsotonic:
    """One-vs-rest isotonic regression on the softmax, returning normalized log probabilities."""

    def fit(self, batches):
        logits, labels = (torch.cat(tensors) for tensors in zip(*batches, strict=True))
        p, y = logits.softmax(dim=1).numpy(), labels.numpy()
        self.regressors = [
            IsotonicRegression(out_of_bounds="clip").fit(column, y == label)
            for label, column in enumerate(p.T)
        ]
        return self

    def __call__(self, logits):
        p = logits.softmax(dim=1).numpy()
        p = np.column_stack(
            [regressor.predict(x) for regressor, x in zip(self.regressors, p.T, strict=True)]
        )
        p = torch.from_numpy(p).clamp(1e-6, 1 - 1e-6)
        return (p / p.sum(dim=1, keepdim=True)).log()


def time_scaler(n, k):
    z, _, y = map(torch.from_numpy, simulate_multiclass(n, k))
    batches = list(zip(z.split(500), y.split(500), strict=True))
    calibrant_scaler, peer_scaler = IsotonicRegressionScaler(), PerClassIsotonic()
    jobs = {
        "fit": lambda scaler: scaler.fit(batches),
        "run": lambda scaler: scaler(z),
        "fit and run": lambda scaler: scaler.fit(batches)(z),
        "run on 64 rows": lambda scaler: scaler(z[:64]),
    }
    for name, job in jobs.items():
        peer_calls = {"scikit-learn": lambda job=job: job(peer_scaler)}
        compare_speed(f"{name}, {n:,} × {k}", lambda job=job: job(calibrant_scaler), peer_calls)


def time_metric(batch_count, batch_size, k):
    """Time one epoch: `batch_count` calls of `update`, and one of `compute`."""
    z, _, y = map(torch.from_numpy, simulate_multiclass(batch_size, max(k, 2)))
    z = z if k > 1 else z[:, 1] - z[:, 0]

    def run_epoch(metric):
        metric.reset()
        for _ in range(batch_count):
            metric.update(z, y)
        return metric.compute()

    def make_peer_call(validate_args):
        options = {"n_bins": 10, "ignore_index": None, "validate_args": validate_args}
        metric = (
            MulticlassCalibrationError(k, **options) if k > 1 else BinaryCalibrationError(**options)
        )
        return lambda: run_epoch(metric)

    calibrant_metric = CalibrationError()
    # The tolerance is loose because torchmetrics accumulates in float32.
    assert abs(run_epoch(calibrant_metric) - make_peer_call(validate_args=True)()) < 1e-2
    for peer_name, validate_args in (("torchmetrics", True), ("torchmetrics, no checks", False)):
        compare_speed(
            f"error of {batch_count} batches, {batch_size:,} × {k:,}",
            lambda: run_epoch(calibrant_metric),
            {peer_name: make_peer_call(validate_args)},
        )


if __name__ == "__main__":
    print(HEADER)
    if "metric" not in sys.argv:
        time_scaler(10_000, 100)
        time_scaler(1_000, 10)
    if "scaler" not in sys.argv:
        for shape in [
            (100, 64, 1),
            (100, 64, 10),
            (10, 100_000, 1),
            (10, 100_000, 10),
            (20, 1024, 100),
            (20, 256, 1000),
            (2, 512, 50_000),
        ]:
            time_metric(*shape)
