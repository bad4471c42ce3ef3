"""Time the metrics and `diagnose` against peer libraries: python benchmarks/diagnosis_speed.py."""

import numpy as np
import relplot
from model_diagnostics.scoring import LogLoss, SquaredError, decompose
from sklearn.isotonic import IsotonicRegression
from sklearn.metrics import roc_auc_score
from timing import HEADER, compare_speed, simulate_binary

import calibrant as cb


def time_metrics(n):
    p, y = simulate_binary(n)
    compare_speed(
        f"smooth ECE, {n:,} rows",
        lambda: cb.metrics.smooth_calibration_error(y, p),
        {"relplot": lambda: relplot.smECE(p, y)},
    )
    for loss_name, loss in (("brier", SquaredError()), ("log", LogLoss())):
        compare_speed(
            f"decompose {loss_name}, {n:,} rows",
            lambda loss_name=loss_name: cb.metrics.decompose(y, p, loss_name),
            {"model-diagnostics": lambda loss=loss: decompose(y, p, scoring_function=loss)},
        )


def time_diagnose(n, is_weighted):
    p, y = simulate_binary(n)
    sample_weight = np.random.default_rng(1).lognormal(size=n) if is_weighted else None

    def run_sklearn_baseline():
        IsotonicRegression().fit(p, y, sample_weight)
        roc_auc_score(y, p, sample_weight=sample_weight)

    compare_speed(
        f"diagnose, {n:,} {'weighted ' * is_weighted}rows",
        lambda: cb.diagnose(y, p, sample_weight),
        {"scikit-learn's isotonic fit and AUC": run_sklearn_baseline},
    )


if __name__ == "__main__":
    print(HEADER)
    for row_count in (1000, 1_000_000):
        time_metrics(row_count)
        time_diagnose(row_count, is_weighted=False)
    time_diagnose(1_000_000, is_weighted=True)
