"""Simulate `OnlineCalibration` on logs whose latest conversions are still to come.

python benchmarks/online_immature.py [RUNS]
"""

import sys
from typing import NamedTuple

import numpy as np
from scipy.special import expit

import calibrant as cb

DAY_COUNT, MEAN_DELAY = 60, 7.0


class Scenario(NamedTuple):
    daily_rows: int = 2000
    horizon: int = 30
    odds_ratio: float = 1.0
    """The change of the true odds in the last 14 days."""
    delay_slope: float = 0.0
    """The decrease of the log delay for each unit of the logit."""
    exit_rate: float = 0.0
    """The daily hazard of competing events, and that of loss to follow-up."""
    mean_logit: float = -3.0


SCENARIOS = {
    "2,000 rows a day": Scenario(),
    "100 rows a day": Scenario(daily_rows=100),
    "20,000 rows a day": Scenario(daily_rows=20_000),
    "A horizon of 7 days": Scenario(horizon=7),
    "A rate of 50%": Scenario(mean_logit=0),
    "Delays halve per logit, 20,000 a day": Scenario(daily_rows=20_000, delay_slope=np.log(2)),
    "Competing events and loss, 2% a day each": Scenario(exit_rate=0.02),
    "Odds × 1.5 for 14 days": Scenario(odds_ratio=1.5),
    "Odds ÷ 1.5 for 14 days": Scenario(odds_ratio=1 / 1.5),
    "Odds × 1.5 for 14 days, 20,000 a day": Scenario(daily_rows=20_000, odds_ratio=1.5),
}


def measure_errors(scenario, rng):
    """Return the relative error of each fit's rate, and the worst of the first fit by quintile."""
    size, horizon = DAY_COUNT * scenario.daily_rows, scenario.horizon
    start, noise = rng.uniform(0, DAY_COUNT, size), rng.normal(size=size)
    z = scenario.mean_logit + noise
    scores = expit(0.8 * z)  # miscalibrated
    has_changed = start > DAY_COUNT - 14
    converts = rng.random(size) < expit(z + np.log(scenario.odds_ratio) * has_changed)
    mean_delay = MEAN_DELAY * np.exp(-scenario.delay_slope * (noise - 1))
    delay = -mean_delay * np.log1p(rng.random(size) * np.expm1(-horizon / mean_delay))
    competing_time, loss_time = rng.exponential(1 / (scenario.exit_rate or 1e-12), (2, size))
    end_times = [
        np.minimum(DAY_COUNT - start, loss_time),
        np.where(converts, delay, competing_time),
    ]
    duration = np.min(end_times, axis=0)
    event = np.argmin(end_times, axis=0) * np.where(converts, 1, 2)
    day, outcome = start.astype(int), cb.TimeToEvent(duration, event, horizon)
    label, is_mature = (event == 1) & (duration <= horizon), day < DAY_COUNT - horizon
    fits = [
        cb.OnlineCalibration().fit(scores, outcome, time=day),
        cb.OnlineCalibration().fit(scores[is_mature], outcome[is_mature], time=day[is_mature]),
        cb.OnlineCalibration().fit(scores, label, time=day),
    ]
    expected = expit(z + np.log(scenario.odds_ratio))
    predictions = [fit.transform(scores) for fit in fits]
    quintiles = z.argsort().argsort() * 5 // size
    ratios = np.bincount(quintiles, predictions[0]) / np.bincount(quintiles, expected)
    return [*(p.sum() / expected.sum() - 1 for p in predictions), np.abs(ratios - 1).max()]


def main(run_count):
    print(
        "| Log | Mean error | Largest | Worst quintile | Mature rows only | As plain labels |\n"
        "|---|---:|---:|---:|---:|---:|"
    )
    for name, scenario in SCENARIOS.items():
        rng = np.random.default_rng(0)
        errors = np.array([measure_errors(scenario, rng) for _ in range(run_count)])
        mean, mature, plain, quintile = errors.mean(axis=0)
        cells = f"{mean:+.1%} | {np.abs(errors[:, 0]).max():.1%} | {quintile:.0%}"
        print(f"| {name} | {cells} | {mature:+.1%} | {plain:+.0%} |".replace("-", "−"), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 5)
