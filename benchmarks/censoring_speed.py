"""Time the diagnosis and the recalibration of censored outcomes against lifelines.

python benchmarks/censoring_speed.py [ROWS ...]
"""

import contextlib
import io
import sys

import numpy as np
import pandas as pd
from censoring_quality import fit_cox, simulate_cohort
from lifelines import CoxPHFitter
from lifelines.calibration import survival_probability_calibration
from matplotlib.figure import Figure
from timing import HEADER, compare_speed, measure_peak_memory

import calibrant as cb


def time_censored_outcomes(row_count):
    cohort = simulate_cohort(np.random.default_rng(0), row_count, dependence=0.7)
    x = np.log(-np.log1p(-cohort.risk))
    frame = pd.DataFrame({"x": x, "duration": cohort.duration, "event": cohort.event})
    model = CoxPHFitter().fit(frame, "duration", "event")  # not timed

    def run_lifelines():
        with contextlib.redirect_stdout(io.StringIO()):
            survival_probability_calibration(model, frame, 1.0, Figure().subplots())

    def diagnose():
        return cb.diagnose(cohort.outcome, cohort.risk)

    compare_speed(f"diagnose, {row_count:,} subjects", diagnose, {"lifelines": run_lifelines})
    compare_speed(
        f"fit the default, {row_count:,} subjects",
        lambda: cb.AutoCalibration().fit(cohort.risk, cohort.outcome),
        {"lifelines' Cox model": lambda: fit_cox({"x": x}, cohort.duration, cohort.event, 1.0)},
    )
    print(
        f"| diagnose, bytes per subject | {measure_peak_memory(diagnose) / row_count:.0f} | | | |"
    )


if __name__ == "__main__":
    print(HEADER)
    for count in map(int, sys.argv[1:] or (1000, 1_000_000)):
        time_censored_outcomes(count)
