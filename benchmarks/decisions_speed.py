"""Time `backtest` against probcal, `decision_curve` against dcurves, and `abstention`.

python benchmarks/decisions_speed.py
"""

import numpy as np
import pandas as pd
from dcurves import dca
from probcal.metrics.grade import binomial_grade_test, jeffreys_grade_test
from timing import HEADER, compare_speed, format_duration, measure_min_time, simulate_binary

import calibrant as cb

THRESHOLDS = np.arange(1, 100) / 100


def time_decision_analyses(n):
    p, y = simulate_binary(n)
    grade_indices = np.digitize(p, np.arange(1, 10) / 10)
    grade_names = np.array([*"ABCDEFGHIJ"])[grade_indices]
    for grade_type, grades in (("numbered", grade_indices), ("named", grade_names)):
        compare_speed(
            f"backtest, 10 {grade_type} grades, {n:,} rows",
            lambda grades=grades: cb.backtest(y, p, grades),
            {
                "probcal's two tests": lambda grades=grades: (
                    jeffreys_grade_test(y, p, grades),
                    binomial_grade_test(y, p, grades),
                )
            },
        )
    frame = pd.DataFrame({"y": y, "p": p})
    compare_speed(
        f"decision curve, 99 thresholds, {n:,} rows",
        lambda: cb.decision_curve(y, p, THRESHOLDS),
        {"dcurves": lambda: dca(frame, "y", ["p"], THRESHOLDS)},
    )
    seconds = measure_min_time(lambda: cb.abstention(y, p, 0.2))
    print(f"| abstention, {n:,} rows | {format_duration(seconds)} | | | |")


if __name__ == "__main__":
    print(HEADER)
    for row_count in (1000, 1_000_000):
        time_decision_analyses(row_count)
