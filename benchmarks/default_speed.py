"""Time the multiclass `AutoCalibration.fit` against probmetrics' SMS and SVS, and at large k.

python benchmarks/default_speed.py TASK_DIRECTORY

A task is an .npz file with `scores`, `y` and `kind` ("proba" or "logit"), as for quality.py.
"""

import sys
from pathlib import Path

import numpy as np
import timing
from probmetrics_compat import get_calibrator
from scipy.special import softmax

import calibrant as cb

# (task name, row count, probmetrics calibrator name)
JOBS = [
    ("letter__rf", 4000, "sms"),
    ("letter__rf", 10_000, "sms"),
    ("cifar100_resnet20", 4000, "sms"),
    ("cifar100_repvgg_a2", 4000, "sms"),
    ("next_token_1000__distilgpt2", 4000, "svs"),  # SMS is impractical with 1,000 classes
]


def time_task_fit(task_directory, task_name, row_count, peer_name):
    with np.load(Path(task_directory) / f"{task_name}.npz") as task:
        row_indices = np.random.default_rng(0).permutation(len(task["y"]))[:row_count]
        scores, y, score_kind = task["scores"][row_indices], task["y"][row_indices], task["kind"]
    p = softmax(scores.astype(float), axis=1) if score_kind == "logit" else scores
    options = {"sms_print_init_info": False, "svs_print_init_info": False}
    timing.compare_speed(
        f"{task_name}, {row_count:,} × {scores.shape[1]:,}",
        lambda: cb.AutoCalibration(classes=range(scores.shape[1])).fit(scores, y),
        {
            f"probmetrics {peer_name.upper()}": lambda: get_calibrator(peer_name, **options).fit(
                p, y
            )
        },
    )


def time_large_vocabulary_fit(n=1300, k=50_257):
    """Compare with temperature scaling, because peers have no richer method for this `k`."""
    z, _, y = timing.simulate_multiclass(n, k)
    timing.compare_speed(
        f"simulated, {n:,} × {k:,}",
        lambda: cb.AutoCalibration(classes=range(k)).fit(z, y),
        {"our temperature scaling": lambda: cb.TemperatureScaling(classes=range(k)).fit(z, y)},
    )


def print_peak_memory(n=50_000, k=1000):
    z, _, y = timing.simulate_multiclass(n, k)
    peak_bytes = timing.measure_peak_memory(lambda: cb.AutoCalibration().fit(z, y))
    print(
        f"\n{n:,} × {k:,} float32 scores take {z.nbytes / 1e6:.0f} MB. The fit adds "
        f"{peak_bytes / 1e6:.0f} MB at its peak, {peak_bytes / z.nbytes:.2f} times that."
    )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print(timing.HEADER)
    for job in JOBS:
        time_task_fit(sys.argv[1], *job)
    time_large_vocabulary_fit()
    print_peak_memory()
