"""Measure how often `abstention` meets its target error rate on real scores, and its coverage.

    python benchmarks/abstention_quality.py TASK.npz:ERROR[:calibrated] ...

Each file has `scores` with one column per class, `y`, and `kind` ("proba" or "logit"). The
threshold is selected on a random half of the rows and tested on the other half. With `calibrated`,
`AutoCalibration` is first fitted to 20% of the rows, which are then excluded.
"""

import sys
from pathlib import Path

import numpy as np
from scipy.special import softmax

import calibrant as cb

SPLIT_COUNT = 1000


def evaluate_task(path, target_error, should_calibrate=False):
    task, rng, target_error = np.load(path), np.random.default_rng(0), float(target_error)
    p, y = task["scores"].astype(float), task["y"]
    p = softmax(p, axis=1) if task["kind"] == "logit" else p
    if should_calibrate:
        fit_rows, holdout_rows = np.split(rng.permutation(len(y)), [len(y) // 5])
        cal = cb.AutoCalibration().fit(p[fit_rows], y[fit_rows])
        p, y = cal.transform(p[holdout_rows]), y[holdout_rows]
    confidence, is_error = p.max(axis=1), p.argmax(axis=1) != y
    split_results = []
    for _ in range(SPLIT_COUNT):
        train_rows, test_rows = np.array_split(rng.permutation(len(y)), 2)
        threshold = cb.abstention(y[train_rows], p[train_rows], target_error).threshold
        is_accepted = confidence >= (np.inf if threshold is None else threshold)
        excess_error = (is_error - target_error) * is_accepted
        split_results.append(
            [
                excess_error.sum() <= 0,
                excess_error[test_rows].sum() <= 0,
                is_accepted[test_rows].mean(),
            ]
        )
    risk = is_error[np.argsort(-confidence)].cumsum() / np.arange(1, len(y) + 1)
    oracle_coverage = (np.flatnonzero(risk <= target_error).max(initial=-1) + 1) / len(y)
    cells = " | ".join(f"{rate:.1%}" for rate in (*np.mean(split_results, axis=0), oracle_coverage))
    task_name = Path(path).stem + (", calibrated" if should_calibrate else "")
    print(f"| {task_name} | {target_error:.0%} | {cells} |")


if __name__ == "__main__":
    print("| task | target | kept on all rows | on the other half | coverage | with hindsight |")
    print("|---|---:|---:|---:|---:|---:|")
    for argument in sys.argv[1:]:
        evaluate_task(*argument.split(":"))
