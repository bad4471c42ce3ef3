"""Benchmark the false alarm rate, detection delay and speed of `monitor` on immature cohorts.

python benchmarks/cohort_quality.py [alarms] [delays] [speed]
"""

import sys
import time
import tracemalloc

import numpy as np
from scipy.special import expit, ndtri

import calibrant as cb

HORIZON, GRADE_COUNT = 12, 20
_MONTHS = np.arange(1, HORIZON + 1)
TIMINGS = {  # the relative number of events in each month on book
    "uniform": np.ones(HORIZON),
    "hump": _MONTHS**2 * np.exp(-_MONTHS / 3),
    "lumpy": np.where(_MONTHS % 3, 0.02, 1) * (_MONTHS >= 3),
}


def simulate_portfolio(
    rng,
    cohort_sizes,
    *,
    timing="hump",
    mean_logit=-3.8,
    logit_trend=0.0,
    risk_dependence=0.0,
    prepayment=0.0,
    loss=0.0,
    odds_ratio=1.0,
    onset=0,
    is_calendar_drift=False,
):
    """Return a function that gives the arguments of `monitor` at the end of a month, as counts.

    Events follow proportional hazards, and `risk_dependence` makes those of high risks earlier
    still. `prepayment` and `loss` are monthly probabilities, of a competing event and of censoring.
    """
    start, grade = np.indices((len(cohort_sizes), GRADE_COUNT)).reshape(2, -1, 1)
    z = mean_logit + logit_trend * start + ndtri((grade + 0.5) / GRADE_COUNT)
    shape = (TIMINGS[timing].cumsum() / TIMINGS[timing].sum()) ** np.exp(
        -risk_dependence * (z - mean_logit)
    )
    incidence, drifted_incidence = (
        1 - expit(-z - shift) ** np.pad(shape, ((0, 0), (1, 0)))
        for shift in (0, np.log(odds_ratio))
    )
    is_drifted = start + (_MONTHS - 1) * is_calendar_drift >= onset
    events = np.where(is_drifted, np.diff(drifted_incidence), np.diff(incidence))
    prepaid = (
        (1 - events.sum(axis=1, keepdims=True)) * prepayment * (1 - prepayment) ** (_MONTHS - 1)
    )
    retained = (1 - loss) ** (_MONTHS - 1)
    lost = (1 - (events + prepaid).cumsum(axis=1)) * retained * loss
    cells = np.hstack([lost, events * retained, prepaid * retained])
    cells[:, HORIZON - 1] += 1 - cells.sum(axis=1)
    counts = rng.multinomial(np.asarray(cohort_sizes)[start[:, 0]] // GRADE_COUNT, cells)
    rows, columns = counts.nonzero()
    code, duration = np.divmod(columns, HORIZON)

    def get_arguments(month):
        age = month + 1 - start[rows, 0]
        observed = np.minimum(duration + 1, age), code * (duration < age)
        return {
            "y": cb.TimeToEvent(*(x[age > 0] for x in observed), HORIZON, censored=0),
            "p": expit(z[rows, 0])[age > 0],
            "time": start[rows, 0][age > 0],
            "counts": counts[rows, columns][age > 0],
        }

    return get_arguments


def find_alarm_month(get_arguments, months, *, is_grouped=False, **options):
    """Call `monitor` at the end of each of `months`, and return the first with an alarm."""
    for month in months:
        arguments = get_arguments(month)
        if cb.monitor(
            **arguments, groups=arguments["time"] if is_grouped else None, **options
        ).alarm:
            return month
    return np.inf


CALIBRATED_DESIGNS = {
    "2,000 a month": {},
    "lumpy timing": {"timing": "lumpy"},
    "growth from 100 to 100,000 a month": {"cohort_sizes": [100] * 12 + [100_000] * 12},
    "risks near 30%, earlier if high, rising": {
        "mean_logit": -1.5,
        "risk_dependence": 0.3,
        "logit_trend": 0.04,
        "cohort_sizes": [20_000] * 24,
    },
    "4% prepaid and 4% lost a month": {
        "prepayment": 0.04,
        "loss": 0.04,
        "cohort_sizes": [20_000] * 24,
    },
}


def measure_false_alarms(run_count=40):
    """Count the runs with an alarm in any month. `tolerance=0` makes the test most sensitive."""
    print(f"| calibrated, 24 monthly calls | runs with an alarm, of {run_count} |")
    for name, design in CALIBRATED_DESIGNS.items():
        portfolios = (
            simulate_portfolio(rng, **{"cohort_sizes": [2000] * 24} | design)
            for rng in map(np.random.default_rng, range(run_count))
        )
        alarm_count = sum(find_alarm_month(x, range(24), tolerance=0) < 24 for x in portfolios)
        print(f"| {name} | {alarm_count} |", flush=True)


DRIFT_DESIGNS = {
    "× 3, uniform timing": {"odds_ratio": 3, "timing": "uniform"},
    "× 3": {"odds_ratio": 3},
    "× 3, after 12 months": {"odds_ratio": 3, "onset": 12},
    "× 3, from the start": {"odds_ratio": 3, "onset": 0},
    "× 3, 2% prepaid and 1% lost a month": {"odds_ratio": 3, "prepayment": 0.02, "loss": 0.01},
    "× 3, in all open loans": {"odds_ratio": 3, "is_calendar_drift": True},
    "× 1.5": {"odds_ratio": 1.5},
    "÷ 3": {"odds_ratio": 1 / 3},
}


def measure_detection_delay(run_count=21):
    print(f"| odds | median months to the alarm in {run_count} runs | from mature cohorts only |")
    for name, design in DRIFT_DESIGNS.items():
        delays, onset = [], design.get("onset", 24)
        for rng in map(np.random.default_rng, range(run_count)):
            portfolio = simulate_portfolio(rng, [2000] * (onset + 24), **design | {"onset": onset})
            month = find_alarm_month(portfolio, range(onset, onset + 24))
            # The first cohort to raise the alarm, once mature, does so 11 months after its start.
            alarm = cb.monitor(**portfolio(onset + 24 + HORIZON)).alarm
            delays.append([month, alarm.period + HORIZON - 1 if alarm else np.inf])
        medians = np.median(delays, axis=0) - onset + 1
        print(f"| {name} | {medians[0]:g} | {medians[1]:g} |", flush=True)


def measure_speed():
    print("| loans, in 730 daily cohorts | odds ratio | seconds | peak MB |")
    rng = np.random.default_rng(0)
    for row_count, odds_ratio in [(100_000, 1), (1_000_000, 1), (1_000_000, 3)]:
        start, z = rng.integers(730, size=row_count), rng.normal(-3.8, 1, row_count)
        has_event = rng.random(row_count) < expit(z + np.log(odds_ratio) * (start >= 550))
        event_time = np.where(has_event, rng.integers(1, 366, row_count), np.inf)
        outcome = cb.TimeToEvent(
            np.minimum(event_time, 730 - start), event_time <= 730 - start, 365
        )
        start_time = time.perf_counter()
        cb.monitor(outcome, expit(z), start)
        seconds = time.perf_counter() - start_time
        tracemalloc.start()
        cb.monitor(outcome, expit(z), start)
        megabytes = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        print(f"| {row_count:,} | {odds_ratio} | {seconds:.1f} | {megabytes:.0f} |", flush=True)


if __name__ == "__main__":
    benchmarks = {
        "alarms": measure_false_alarms,
        "delays": measure_detection_delay,
        "speed": measure_speed,
    }
    for name, run_benchmark in benchmarks.items():
        if name in sys.argv or len(sys.argv) == 1:
            run_benchmark()
            print()
