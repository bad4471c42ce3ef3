"""Measure the estimates and the recalibration of censored outcomes.

python benchmarks/censoring_quality.py simulations [RUNS] [ROWS]
python benchmarks/censoring_quality.py recalibration [SPLITS]
"""

import sys
import warnings
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from lifelines import CoxPHFitter, KaplanMeierFitter, datasets
from scipy.optimize import brentq
from scipy.special import expit, logit

import calibrant as cb

CENSORED_PROPORTION = 0.45
# The log hazard ratio of censoring per standard deviation of the log odds.
DEPENDENCE = {"falls": -0.7, "level": 0.0, "rises": 0.7}
MEAN_LOG_ODDS = {"proportional": -0.5, "fixed timing": -0.5, "competing": -1.0, "rare": -3.0}
STATISTICS = ("observed_expected", "intercept", "slope", "auc", "concordance")


class Cohort(NamedTuple):
    """Subjects with calibrated risks for a horizon of 1."""

    risk: np.ndarray
    duration: np.ndarray
    event: np.ndarray

    @property
    def outcome(self):
        return cb.TimeToEvent(self.duration, self.event, horizon=1, censored=0)


def simulate_cohort(rng, row_count, design="proportional", dependence=0.0, is_censored=True):
    """Simulate a cohort in which `CENSORED_PROPORTION` of the subjects are censored.

    The hazards are proportional, except in the design "fixed timing".
    """
    z = rng.standard_normal(row_count)
    risk = expit(MEAN_LOG_ODDS[design] + z)
    time, event = rng.exponential(-1 / np.log1p(-risk)), np.ones(row_count, int)
    if design == "fixed timing":
        time = np.where(time <= 1, rng.beta(2, 3, row_count), 2.0)
    if design == "competing":  # 30% of the subjects without the event
        is_competing = (time > 1) & (rng.random(row_count) < 0.3)
        time, event = np.where(is_competing, rng.random(row_count), time), 1 + is_competing
    if not is_censored:
        return Cohort(risk, time, event)
    end = rng.exponential(np.exp(-dependence * z))
    end *= brentq(lambda k: np.mean(k * end < np.minimum(time, 1)) - CENSORED_PROPORTION, 1e-3, 1e3)
    return Cohort(risk, np.minimum(time, end), event * (time <= end))


def measure_design(design, dependence, run_count, row_count):
    """Return the mean O/E, the false alarm rate, and the coverage of each of `STATISTICS`."""
    rng = np.random.default_rng(0)
    population = simulate_cohort(rng, 1_000_000, design, is_censored=False)
    truth = cb.diagnose(population.outcome, population.risk)
    true_values = 1, 0, 1, truth.auc.value, truth.concordance.value
    results = []
    for _ in range(run_count):
        cohort = simulate_cohort(rng, row_count, design, dependence)
        diagnosis = cb.diagnose(cohort.outcome, cohort.risk)
        is_covered = [
            not getattr(diagnosis, name).excludes(value)
            for name, value in zip(STATISTICS, true_values, strict=True)
        ]
        results.append([diagnosis.observed_expected.value, diagnosis.detected, *is_covered])
    return np.mean(results, axis=0)


def print_simulations(run_count=1000, row_count=2000):
    print("| design | censoring | O/E | false alarms |", " | ".join(STATISTICS), "|")
    for design, name in product(MEAN_LOG_ODDS, DEPENDENCE):
        ratio, *rates = measure_design(design, DEPENDENCE[name], run_count, row_count)
        cells = " | ".join(f"{rate:.1%}" for rate in rates)
        print(f"| {design} | {name} | {ratio:.3f} | {cells} |", flush=True)


def load_cohorts():
    """Return five of lifelines' data sets, each as (features, duration, event, horizon)."""
    lung, trial = datasets.load_lung(), pd.read_csv(datasets.__path__[0] + "/ACTG175.csv")
    trial_columns = ["age", "wtkg", "karnof", "symptom", "treat", "str2", "cd40", "cd80", "drugs"]
    specifications = {
        "gbsg2": (datasets.load_gbsg2(), "time", "cens", 1460),
        "rossi": (datasets.load_rossi(), "week", "arrest", 52),
        "lung": (lung.drop(columns="inst").fillna(lung.median()), "time", "status", 365),
        "kidney_transplant": (datasets.load_kidney_transplant(), "time", "death", 1825),
        "ACTG175": (trial[[*trial_columns, "days", "cens"]], "days", "cens", 1000),
    }
    return {
        name: (
            pd.get_dummies(frame.drop(columns=[duration, event]), drop_first=True, dtype=float),
            frame[duration].to_numpy(float),
            frame[event].to_numpy(bool),
            horizon,
        )
        for name, (frame, duration, event, horizon) in specifications.items()
    }


def fit_cox(features, duration, event, horizon, penalizer=0.0):
    """Fit a Cox model, and return the function that predicts the risk by `horizon`."""
    frame = pd.DataFrame(features).assign(duration=duration, event=event)
    model = CoxPHFitter(penalizer=penalizer).fit(frame, "duration", "event")
    return lambda x: 1 - model.predict_survival_function(pd.DataFrame(x), [horizon]).to_numpy()[0]


def compute_ipcw_losses(risk, duration, event, horizon):
    """Compute the log loss and the Brier score, weighted by lifelines' censoring distribution."""
    y, is_known = event & (duration <= horizon), event | (duration >= horizon)
    censoring = KaplanMeierFitter().fit(duration - 1e-6 * event, ~event)
    weight = is_known / censoring.predict(np.minimum(duration, horizon) - 1e-3).to_numpy()
    losses = -np.log(np.where(y, risk, 1 - risk).clip(1e-15)), (y - risk) ** 2
    return np.average(losses, axis=1, weights=weight)


def compare_recalibration(cohort, rng):
    """Return the test losses by (distortion, method, loss), for one split into thirds."""
    features, duration, event, horizon = cohort
    train, calibration, test = np.array_split(rng.permutation(len(event)), 3)
    predict = fit_cox(features.iloc[train], duration[train], event[train], horizon, penalizer=0.01)
    z = logit(predict(features).clip(1e-6, 1 - 1e-6))
    outcome, losses = cb.TimeToEvent(duration, event, horizon), []
    for risk in expit([z, z + 0.7, z.mean() + 2 * (z - z.mean())]).clip(1e-9, 1 - 1e-9):
        x = np.log(-np.log1p(-risk))
        cox = fit_cox({"x": x[calibration]}, duration[calibration], event[calibration], horizon)
        default = cb.AutoCalibration().fit(risk[calibration], outcome[calibration])
        losses.append(
            [
                compute_ipcw_losses(q, duration[test], event[test], horizon)
                for q in (risk[test], cox({"x": x[test]}), default.transform(risk[test]))
            ]
        )
    return losses


def print_recalibration(split_count=20):
    print("| data | log loss: none | Cox | default | Brier score: none | Cox | default |")
    losses, rng = {}, np.random.default_rng(0)
    with warnings.catch_warnings(action="ignore"):
        for name, cohort in load_cohorts().items():
            splits = [compare_recalibration(cohort, rng) for _ in range(split_count)]
            losses[name] = np.mean(splits, axis=0)
    overall = np.mean(list(losses.values()), axis=0)
    rows = {name: values.mean(axis=0) for name, values in (losses | {"mean": overall}).items()}
    rows |= dict(zip(["as fitted", "odds doubled", "too extreme"], overall, strict=True))
    for name, values in rows.items():
        print(f"| {name} |", " | ".join(f"{value:.4f}" for value in values.T.ravel()), "|")


if __name__ == "__main__":
    commands = {"simulations": print_simulations, "recalibration": print_recalibration}
    commands[sys.argv[1]](*map(int, sys.argv[2:]))
