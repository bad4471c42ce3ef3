"""Measure the false positive rate of `audit`, and its power to detect a miscalibrated segment.

    python benchmarks/audit_quality.py DIRECTORY [RUNS]

DIRECTORY has Parquet files with columns `score`, `y` and features. Labels are resampled from the
output of `AutoCalibration`, so the true probabilities are known.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit, logit

import calibrant as cb

ROW_COUNT = 20_000
SEGMENT_PROPORTION = 0.05
SEGMENT_LOGIT_SHIFT = 0.7


def sample_condition(column, rng):
    """Return the row mask of a random level of `column`, or of one side of a random threshold."""
    if column.dtype.kind != "f":
        return (column == column.iloc[rng.integers(len(column))]).to_numpy()
    threshold = column.quantile(rng.uniform(0.05, 0.95), interpolation="nearest")
    return (column < threshold if rng.random() < 0.5 else column >= threshold).to_numpy()


def sample_segment(features, rng):
    """Return the feature names and the row mask of a random conjunction of two conditions.

    The conjunction selects about SEGMENT_PROPORTION of the rows. Each condition alone selects more
    than twice as many, so that both are needed to identify the segment.
    """
    while True:
        feature_names = rng.choice(features.columns, 2, replace=False)
        first_mask, second_mask = (sample_condition(features[name], rng) for name in feature_names)
        proportion = (first_mask & second_mask).mean()
        needs_both = min(first_mask.mean(), second_mask.mean()) > 2 * proportion
        if abs(proportion / SEGMENT_PROPORTION - 1) < 0.1 and needs_both:
            return set(feature_names), first_mask & second_mask


def evaluate_task(path, run_count):
    """Return the false positive rates with and without tolerance, power, and recovery rate."""
    rng, frame = np.random.default_rng(0), pd.read_parquet(path)
    frame["p"] = cb.AutoCalibration().fit_transform(frame.score.astype(float), frame.y)
    counts = np.zeros(4)
    for _ in range(run_count):
        sample = frame.sample(ROW_COUNT, replace=len(frame) < ROW_COUNT, random_state=rng)
        features, p = sample.iloc[:, 2:-1], sample.p.to_numpy()
        feature_names, segment_mask = sample_segment(features, rng)
        y_calibrated, y_shifted = (
            rng.random(ROW_COUNT) < expit(logit(p) + shift)
            for shift in (0, SEGMENT_LOGIT_SHIFT * segment_mask)
        )
        result = cb.audit(y_shifted, p, features)
        counts += [
            cb.audit(y_calibrated, p, features).p_value < 0.05,
            cb.audit(y_calibrated, p, features, tolerance=0).p_value < 0.05,
            result.p_value < 0.05,
            any(feature_names <= set(segment.features) for segment in result.segments),
        ]
    return counts / run_count


def print_row(name, rates):
    print(f"| {name} | " + " | ".join(f"{rate:.0%}" for rate in rates) + " |", flush=True)


if __name__ == "__main__":
    run_count = int(sys.argv[2]) if sys.argv[2:] else 50
    print("| features of | false alarms | with no tolerance | alarms if planted | names both |")
    print("|---|---:|---:|---:|---:|")
    task_rates = []
    for path in sorted(Path(sys.argv[1]).glob("*.parquet")):
        task_rates.append(evaluate_task(path, run_count))
        print_row(path.stem, task_rates[-1])
    print_row("all", np.mean(task_rates, axis=0))
