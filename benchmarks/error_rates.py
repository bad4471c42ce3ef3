"""Estimate the false alarm rate, coverage and power of every analysis, on a grid of designs.

python benchmarks/error_rates.py [RUNS] [ANALYSIS,...] [TEXT IN THE DESIGN'S NAME ...]

A design has rare or common events, one of four kinds of weights, and independent, clustered or
serially correlated rows. Each outcome is drawn from its probability, or from 1.5 times its odds.
"""

import sys
from itertools import product
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed
from scipy.signal import lfilter
from scipy.special import expit, ndtr

import calibrant as cb
from calibrant.stats.paired import estimate_mean_difference
from calibrant.timeseries.timed_sample import attach_times
from calibrant.validation.validators import validate_evaluation_input

EVENT_RATES = {"rare": (5000, -4.0), "common": (1500, -0.5)}  # row count and mean logit
WEIGHTS = ("no", "log-normal", "Pareto", "downsampling")
DEPENDENCE = ("independent", "clustered", "AR(0.7)")
ODDS_FACTOR = 1.5
GROUP_COUNT, GROUP_CORRELATION, TIME_COUNT, PERIOD_COUNT = 100, 0.1, 1000, 20


class Design(NamedTuple):
    events: str
    weights: str
    dependence: str

    def __str__(self):
        return f"{self.events}, {self.weights} weights, {self.dependence}"

    def draw_latent_normals(self, rng, row_count):
        """Draw standard normal errors that are dependent as the design says."""
        noise, positions = rng.normal(size=row_count), np.arange(row_count)
        if self.dependence == "clustered":
            shocks = rng.normal(size=GROUP_COUNT)[positions * GROUP_COUNT // row_count]
            return np.sqrt(GROUP_CORRELATION) * shocks + np.sqrt(1 - GROUP_CORRELATION) * noise
        if self.dependence == "AR(0.7)":  # the rows of one day share their error
            series = lfilter([np.sqrt(1 - 0.7**2)], [1, -0.7], rng.normal(size=TIME_COUNT + 50))
            return series[50 + positions * TIME_COUNT // row_count]
        return noise

    def generate_data(self, rng, odds_factor=1.0):
        """Return the arguments of `diagnose`, and each row's position from 0 to 1."""
        row_count, mean_logit = EVENT_RATES[self.events]
        z, positions = rng.normal(mean_logit, 1, row_count), np.arange(row_count) / row_count
        y = ndtr(self.draw_latent_normals(rng, row_count)) < expit(z + np.log(odds_factor))
        data, is_kept = {"y": y, "p": expit(z)}, np.ones(row_count, bool)
        if self.weights == "log-normal":
            data["sample_weight"] = rng.lognormal(0, 1.5, row_count)
        elif self.weights == "Pareto":
            data["sample_weight"] = 1 + rng.pareto(1.2, row_count)
        elif self.weights == "downsampling":
            rate = 0.1 if self.events == "rare" else 0.4
            is_kept = y | (rng.random(row_count) < rate)
            data["sample_weight"] = np.where(y, 1, 1 / rate)
        if self.dependence == "clustered":
            data["groups"] = np.arange(row_count) * GROUP_COUNT // row_count
        elif self.dependence == "AR(0.7)":
            data["time"] = np.arange(row_count) * TIME_COUNT // row_count
        return {name: values[is_kept] for name, values in data.items()}, positions[is_kept]


def convert_times_to_groups(data, positions):
    """Replace `time` by a group for each period, for the analyses that take only `groups`."""
    if "time" not in data:
        return data
    data = {name: values for name, values in data.items() if name != "time"}
    return data | {"groups": (positions * PERIOD_COUNT).astype(int)}


def is_covered(estimate, value):
    return estimate is None or not estimate.excludes(value)


def run_diagnose(data, positions, rng):
    result = cb.diagnose(**data)
    return {
        "alarm": result.status == "off",
        "O/E": is_covered(result.observed_expected, 1),
        "intercept": is_covered(result.intercept, 0),
        "slope": is_covered(result.slope, 1),
        "Spiegelhalter alarm": result.spiegelhalter.p_value < 0.05,
        "Hosmer-Lemeshow alarm": result.hosmer_lemeshow.p_value < 0.05,
    }


def run_backtest(data, positions, rng):
    result = cb.backtest(**convert_times_to_groups(data, positions), grades=5)
    return {
        "alarm": result.total.light != "green",
        "grade alarm": np.mean([grade.light != "green" for grade in result.grades]),
        "grade rate": np.mean(
            [x.interval[0] <= x.predicted <= x.interval[1] for x in result.grades]
        ),
    }


def run_audit(data, positions, rng):
    features = {"x": rng.normal(size=len(positions)), "region": rng.integers(0, 4, len(positions))}
    result = cb.audit(**convert_times_to_groups(data, positions), features=features)
    return {"alarm": bool(result.segments)}


def run_monitor(data, positions, rng):
    periods = (positions * PERIOD_COUNT).astype(int)
    return {
        "alarm": cb.monitor(**convert_times_to_groups(data, positions), time=periods).alarm
        is not None
    }


def run_side_by_side(data, positions, rng):
    """Compare two models that have equal expected Brier scores if `p` is calibrated."""
    y, p = data["y"], data["p"]
    sample = validate_evaluation_input(y, p, data.get("sample_weight"), None, None, None)
    sample = attach_times(sample.with_groups(data.get("groups")), data.get("time"))
    gap = 0.3 * p * (1 - p)
    # This is `Difference.brier`, without the time that `diagnose` spends on each model.
    difference = estimate_mean_difference((p - gap - y) ** 2 - (p + gap - y) ** 2, sample)
    return {"alarm": difference.excludes(0)}


ANALYSES = {
    "diagnose": run_diagnose,
    "backtest": run_backtest,
    "audit": run_audit,
    "monitor": run_monitor,
    "models": run_side_by_side,
}
DESIGNS = [Design(*fields) for fields in product(EVENT_RATES, WEIGHTS, DEPENDENCE)]


def simulate_rates(analysis, design, run_count, odds_factor=1.0):
    """Return the mean of each result of `analysis`, over `run_count` seeded samples."""
    rng = np.random.default_rng(0)
    results = [
        ANALYSES[analysis](*design.generate_data(rng, odds_factor), rng) for _ in range(run_count)
    ]
    return {name: np.mean([result[name] for result in results]) for name in results[0]}


def format_row(analysis, design, run_count):
    """Format each rate in percent. An alarm rate is followed by its power."""
    rates = simulate_rates(analysis, design, run_count)
    power = simulate_rates(analysis, design, max(run_count // 4, 1), ODDS_FACTOR)
    return {"design": str(design)} | {
        name: f"{100 * rate:.1f}" + (f" ({100 * power[name]:.0f})" if "alarm" in name else "")
        for name, rate in rates.items()
    }


def main(run_count=2000, analyses="", *name_parts):
    designs = [design for design in DESIGNS if all(part in str(design) for part in name_parts)]
    for analysis in analyses.split(",") if analyses else ANALYSES:
        rows = Parallel(n_jobs=-1, return_as="generator")(
            delayed(format_row)(analysis, design, int(run_count)) for design in designs
        )
        print(f"\n{analysis}: false alarms (power) and coverage, in percent\n")
        for index, row in enumerate(rows):
            if index == 0:
                print("|", " | ".join(row), "|\n|---|" + "---:|" * (len(row) - 1))
            print("|", " | ".join(row.values()), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
