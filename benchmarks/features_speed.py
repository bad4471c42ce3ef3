"""Time `Multicalibration` against MCGrad with default parameters, on rows with 20 features.

    python benchmarks/features_speed.py [ROWS ...]
    python benchmarks/features_speed.py transform ROWS
    python benchmarks/features_speed.py memory ROWS

MCGrad's other requirements are not needed: pip install --no-deps mcgrad psutil
"""

import logging
import resource
import sys
import time
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit
from timing import format_duration, measure_min_time

import calibrant as cb

NUMERIC_COLUMNS = [f"x{i}" for i in range(15)]
CATEGORICAL_COLUMNS = [f"c{i}" for i in range(5)]


def simulate_frame(n, seed=0):
    """Return features, labels and scores that omit some main effects and pairwise interactions."""
    rng = np.random.default_rng(seed)
    columns = {name: rng.standard_normal(n, np.float32) for name in NUMERIC_COLUMNS}
    codes = [rng.integers(0, level_count, n, np.int8) for level_count in (2, 5, 10, 30, 100)]
    for name, column_codes in zip(CATEGORICAL_COLUMNS, codes, strict=True):
        columns[name] = pd.Categorical.from_codes(column_codes, [f"level {i}" for i in range(100)])
    x0, x1, x2, x3, x4 = (columns[name] for name in NUMERIC_COLUMNS[:5])
    z = x0 + rng.standard_normal(n, np.float32) - 1.5
    residual = 0.3 * np.sin(2 * x1) + 0.3 * x2 * x3 + 0.8 * ((x4 > 0.7) & (codes[1] == 0))
    residual += 0.3 * np.cos(codes[3])
    columns |= {"score": expit(z).astype(float), "y": rng.random(n) < expit(z + residual)}
    return pd.DataFrame(columns, copy=False).astype({"y": np.int8})


def fit_calibrant(train_frame):
    """Fit `Multicalibration`, and return a function that calibrates a frame."""
    features = train_frame[NUMERIC_COLUMNS + CATEGORICAL_COLUMNS]
    cal = cb.Multicalibration().fit(train_frame.score, train_frame.y, features=features)
    return lambda frame: cal.transform(frame.score, features=frame)


def fit_mcgrad(train_frame):
    """Fit MCGrad, and return a function that calibrates a frame."""
    from mcgrad.methods import MCGrad

    column_options = {
        "categorical_feature_column_names": CATEGORICAL_COLUMNS,
        "numerical_feature_column_names": NUMERIC_COLUMNS,
    }
    model = MCGrad().fit(train_frame, "score", "y", **column_options)
    return lambda frame: model.predict(frame, "score", **column_options)


def print_timing_row(operation, n, calibrant_time, mcgrad_time):
    print(
        f"| {operation}, {n:,} rows | {format_duration(calibrant_time)} "
        f"| {format_duration(mcgrad_time)} | {mcgrad_time / calibrant_time:.1f}× |"
    )


def time_fit_and_transform(n):
    train_frame, test_frame = simulate_frame(n), simulate_frame(n, seed=1)
    results = {fit_calibrant: [], fit_mcgrad: []}
    for _ in range(3 if n <= 100_000 else 1):
        for fit, runs in results.items():
            start = time.perf_counter()
            transform = fit(train_frame)
            fit_time = time.perf_counter() - start
            transform_time = measure_min_time(partial(transform, test_frame))
            test_loss = cb.metrics.log_loss(test_frame.y, transform(test_frame))
            runs.append((fit_time, transform_time, test_loss))
    calibrant_result, mcgrad_result = (np.min(runs, axis=0) for runs in results.values())
    for index, operation in enumerate(("fit", "transform")):
        print_timing_row(operation, n, calibrant_result[index], mcgrad_result[index])
    print(
        f"| held-out log loss | {calibrant_result[2]:.4f} | {mcgrad_result[2]:.4f} | |", flush=True
    )


def time_transform(n):
    """Time the transform of `n` rows. Both fits use 20,000 rows, because MCGrad's fit is slow."""
    test_frame = simulate_frame(n, seed=1)
    calibrant_time, mcgrad_time = (
        measure_min_time(partial(fit(simulate_frame(20_000)), test_frame))
        for fit in (fit_calibrant, fit_mcgrad)
    )
    print_timing_row("transform", n, calibrant_time, mcgrad_time)


def print_peak_memory(n):
    frame, start = simulate_frame(n), time.perf_counter()
    fit_calibrant(frame)
    seconds = time.perf_counter() - start
    peak_kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    frame_gigabytes = frame.memory_usage().sum() / 1e9
    print(
        f"{n:,} rows: {seconds:.0f} s; a peak of {peak_kilobytes / 1e6:.2f} GB, "
        f"with {frame_gigabytes:.2f} GB of table"
    )


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    if sys.argv[1:2] in (["memory"], ["transform"]):
        (print_peak_memory if sys.argv[1] == "memory" else time_transform)(int(sys.argv[2]))
    else:
        print("| job | calibrant | MCGrad | ratio |\n|---|---:|---:|---:|")
        for row_count in map(int, sys.argv[1:] or [20_000, 1_000_000]):
            time_fit_and_transform(row_count)
