"""Benchmark the false alarm rate, detection delay and speed of `monitor` against probcal.

python benchmarks/monitor_quality.py [alarms] [weights] [shocks] [delays] [speed]
"""

import sys
from itertools import product

import numpy as np
from scipy.special import expit, logit, ndtr, ndtri
from timing import HEADER, compare_speed

import calibrant as cb

ONSET_PERIOD, ROWS_PER_PERIOD = 100, 500
DRIFTS = {"shift 0.3": (0.3, 1.0), "shift 0.6": (0.6, 1.0), "slope 0.7": (0.0, 0.7)}


def simulate_history(rng, period_count, shift=0.0, slope=1.0, mean=-1.0):
    """Return (y, p, time). From `ONSET_PERIOD`, the true logit is `shift + slope * logit(p)`."""
    time = np.arange(period_count).repeat(ROWS_PER_PERIOD)
    z = rng.normal(mean, 1.2, len(time))
    true_probability = expit(np.where(time < ONSET_PERIOD, z, shift + slope * z))
    return rng.random(len(time)) < true_probability, expit(z), time


def simulate_calibrated_history(rng, scenario, period_count=200):
    """Return keyword arguments of `monitor`, with the groups or weights that `scenario` names."""
    y, p, time = simulate_history(rng, period_count, mean=-4.0 if "rare" in scenario else -1.0)
    selection, options = slice(None), {}
    if "share" in scenario:
        fixed_size = {"pairs": 2, "tens": 10}.get(scenario.split()[0])
        group_sizes = fixed_size or rng.zipf(2, len(y)).clip(1, 300)
        groups = np.arange(len(y)).repeat(group_sizes)[: len(y)]
        if "across" in scenario:  # each group recurs in 20 consecutive periods
            groups = time // 20 * ROWS_PER_PERIOD + np.arange(len(y)) % ROWS_PER_PERIOD
        y, p, options = y[groups], p[groups], {"groups": groups}
    elif "downsampled" in scenario:
        selection = y | (rng.random(len(y)) < 0.1)
        options = {"sample_weight": np.where(y, 1, 10)[selection]}
    elif "stratified" in scenario:
        selection = (p > 0.2) | (rng.random(len(y)) < 0.05)
        options = {"sample_weight": np.where(p > 0.2, 1, 20)[selection]}
    elif "weights" in scenario:
        options = {"sample_weight": rng.lognormal(0, 2, len(y))}
    return {"y": y[selection], "p": p[selection], "time": time[selection], **options}


SCENARIOS = [
    "independent rows",
    "tens share an outcome",
    "groups of 1 to 300 share an outcome",
    "groups of 1 to 300 share a rare outcome",
    "rows share an outcome across 20 periods",
    "lognormal weights",
    "lognormal weights, rare events",
    "negatives downsampled, rare events",
    "stratified by score",
]


def measure_false_alarms(run_count=100):
    print(f"| calibrated history | alarms in {run_count} | with no tolerance |\n|---|---:|---:|")
    for scenario in SCENARIOS:
        alarm_counts = np.zeros(2, int)
        for seed in range(run_count):
            arguments = simulate_calibrated_history(np.random.default_rng(seed), scenario)
            alarm_counts += [
                cb.monitor(**arguments, tolerance=tolerance).alarm is not None
                for tolerance in (0.1, 0)
            ]
        print(f"| {scenario} | {alarm_counts[0]} | {alarm_counts[1]} |", flush=True)


WEIGHT_DISTRIBUTIONS = {
    "none": lambda rng, y: np.ones(len(y)),
    "log-normal, sigma 1": lambda rng, y: rng.lognormal(0, 1, len(y)),
    "log-normal, sigma 2": lambda rng, y: rng.lognormal(0, 2, len(y)),
    "Pareto(1.2)": lambda rng, y: 1 + rng.pareto(1.2, len(y)),
    "a tenth of non-events": lambda rng, y: np.where(y, 1, 10 * (rng.random(len(y)) < 0.1)),
}


def simulate_weighted_history(rng, distribution, period_count, rows_per_period, odds_ratio=1.0):
    """Return keyword arguments of `monitor` for rare events, with weights from `distribution`."""
    time = np.arange(period_count).repeat(rows_per_period)
    z = rng.normal(-4, 1, len(time))
    y = rng.random(len(z)) < expit(z + np.log(odds_ratio))
    weight = WEIGHT_DISTRIBUTIONS[distribution](rng, y)
    return {"y": y, "p": expit(z), "time": time, "sample_weight": weight}


def measure_weighted_alarms(run_count=100):
    designs = [(24, 2000, 1), (600, 50, 1), (24, 2000, 1.5)]
    print(f"| weights | alarms in {run_count} for (periods, rows, odds ratio) in {designs} |")
    for distribution in WEIGHT_DISTRIBUTIONS:
        alarm_counts = [
            sum(
                cb.monitor(**simulate_weighted_history(rng, distribution, *design)).status
                == "alarm"
                for rng in map(np.random.default_rng, range(run_count))
            )
            for design in designs
        ]
        print("|", " | ".join(map(str, [distribution, *alarm_counts])), "|", flush=True)


def simulate_shocked_history(
    rng, base_rate, correlation, month_count, *, odds_ratio=1, onset=0, autocorrelation=0, regions=1
):
    """Return keyword arguments of `monitor` for months of 2,000 rows in 20 grades, as counts.

    Each region's month is a group that shares a Vasicek shock with asset `correlation`. Averaged
    over the shock, the odds are those predicted, times `odds_ratio` from month `onset`.
    """
    shock = rng.normal(size=(month_count, regions))
    for month in range(1, month_count):
        shock[month] *= np.sqrt(1 - autocorrelation**2)
        shock[month] += autocorrelation * shock[month - 1]
    time, region, grade = np.indices((month_count, regions, 20)).reshape(3, -1)
    z = logit(base_rate) - 0.2 + 0.8 * ndtri((grade + 0.5) / 20)
    threshold = ndtri(expit(z + np.log(odds_ratio) * (time >= onset)))
    rate = ndtr((threshold + np.sqrt(correlation) * shock[time, region]) / np.sqrt(1 - correlation))
    events = rng.binomial(row_count := 100 // regions, rate)
    columns = {"p": expit(z), "time": time, "groups": time * regions + region}
    return {
        "y": np.repeat([1, 0], len(z)),
        "counts": np.append(events, row_count - events),
        **{name: np.tile(values, 2) for name, values in columns.items()},
    }


def measure_shocks(run_count=200):
    def find_alarm_months(*arguments, **options):
        alarms = (
            cb.monitor(**simulate_shocked_history(rng, *arguments, **options)).alarm
            for rng in map(np.random.default_rng, range(run_count))
        )
        return np.array([alarm.period if alarm else np.inf for alarm in alarms])

    print("| correlation | autocorrelation | regions | false alarms in 60 months at 2%; at 20% |")
    designs = [(0, 0, 1), *product((0.03, 0.1, 0.2), (0, 0.7), [1]), (0.03, 0, 4), (0.2, 0, 4)]
    for correlation, autocorrelation, regions in designs:
        options = {"autocorrelation": autocorrelation, "regions": regions}
        rates = [
            f"{np.isfinite(find_alarm_months(base_rate, correlation, 60, **options)).mean():.1%}"
            for base_rate in (0.02, 0.2)
        ]
        print("|", " | ".join(map(str, [correlation, *options.values(), *rates])), "|", flush=True)
    print("\n| odds ratio | correlation | onset | within 12 months (median) at 2%; at 20% |")
    for odds_ratio, correlation, onset in product((3, 1 / 3), (0, 0.03), (0, 24)):
        options, cells = {"odds_ratio": odds_ratio, "onset": onset}, []
        for base_rate in (0.02, 0.2):
            delays = find_alarm_months(base_rate, correlation, onset + 12, **options) - onset + 1
            cells.append(f"{np.mean((delays > 0) & (delays <= 12)):.1%} ({np.median(delays):g})")
        print(f"| {odds_ratio:.2g} | {correlation} | {onset} | {' | '.join(cells)} |", flush=True)


def find_probcal_alarm_period(y, p, time, stop_on_alarm=True):
    from probcal.monitor import CalibrationMonitor

    probcal_monitor = CalibrationMonitor()
    for period, (outcomes, scores) in enumerate(
        zip(y.reshape(-1, ROWS_PER_PERIOD), p.reshape(-1, ROWS_PER_PERIOD), strict=True)
    ):
        if probcal_monitor.update(outcomes.astype(float), scores).alarm and stop_on_alarm:
            return period
    return np.inf


def measure_detection_delay(run_count=30):
    print("| change | calibrant | probcal | ratio |\n|---|---:|---:|---:|")
    for name, drift in DRIFTS.items():
        alarm_periods = []
        for seed in range(run_count):
            data = simulate_history(np.random.default_rng(seed), ONSET_PERIOD + 60, *drift)
            alarm = cb.monitor(*data).alarm
            alarm_periods.append(
                [alarm.period if alarm else np.inf, find_probcal_alarm_period(*data)]
            )
        # An alarm in the onset period has a delay of 1.
        calibrant_delay, probcal_delay = np.median(alarm_periods, axis=0) - ONSET_PERIOD + 1
        ratio = calibrant_delay / probcal_delay
        print(f"| {name} | {calibrant_delay:g} | {probcal_delay:g} | {ratio:.2f} |", flush=True)


def measure_speed():
    print(HEADER)
    for period_count in (24, 200):
        data = simulate_history(np.random.default_rng(0), period_count)
        baselines = {
            "probcal": lambda data=data: find_probcal_alarm_period(*data, stop_on_alarm=False)
        }
        compare_speed(
            f"{period_count} periods of {ROWS_PER_PERIOD} rows",
            lambda data=data: cb.monitor(*data),
            baselines,
        )


if __name__ == "__main__":
    benchmarks = {
        "alarms": measure_false_alarms,
        "weights": measure_weighted_alarms,
        "shocks": measure_shocks,
        "delays": measure_detection_delay,
        "speed": measure_speed,
    }
    for name, run_benchmark in benchmarks.items():
        if name in sys.argv or len(sys.argv) == 1:
            run_benchmark()
            print()
