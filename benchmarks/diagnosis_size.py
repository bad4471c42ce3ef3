"""Estimate the size and power of the test in `diagnose`, and the coverage of its intervals.

python benchmarks/diagnosis_size.py [RUNS]
"""

import sys

import numpy as np
from scipy.special import expit, ndtr

import calibrant as cb


def make_independent_design(
    n, mean=0.0, std=1.0, true_logit=lambda z: z, negative_sampling_rate=1.0, log_weight_std=0.0
):
    """Return a function that samples `n` normal logits z, with true log odds `true_logit(z)`.

    Negatives are sampled at `negative_sampling_rate` and get inverse probability weights. All
    weights are multiplied by log-normal noise with parameter `log_weight_std`.
    """

    def generate_data(rng):
        z = rng.normal(mean, std, n)
        y = rng.random(n) < expit(true_logit(z))
        is_sampled = y | (rng.random(n) < negative_sampling_rate)
        weight = np.where(y, 1, 1 / negative_sampling_rate) * rng.lognormal(0, log_weight_std, n)
        return {"y": y[is_sampled], "p": expit(z[is_sampled]), "sample_weight": weight[is_sampled]}

    return generate_data


def make_grouped_design(
    group_sizes, outcome_correlation, logit_correlation, mean=-1.0, true_logit=lambda z: z
):
    """Return a function that samples clustered data with the specified latent correlations."""
    groups = np.arange(len(group_sizes)).repeat(group_sizes)

    def generate_data(rng):
        def sample_correlated_normal(correlation):
            group_effect, row_effect = (
                rng.normal(size=len(group_sizes))[groups],
                rng.normal(size=len(groups)),
            )
            return np.sqrt(correlation) * group_effect + np.sqrt(1 - correlation) * row_effect

        z = mean + sample_correlated_normal(logit_correlation)
        return {
            "y": ndtr(sample_correlated_normal(outcome_correlation)) < expit(true_logit(z)),
            "p": expit(z),
            "groups": groups,
        }

    return generate_data


CENTRE_SIZES = np.geomspace(50, 2000, 16).astype(int)
GROUPED_DESIGNS = {
    "2,000 groups of 1 row": make_grouped_design([1] * 2000, 0, 0),
    "1,000 groups of 3 identical rows": make_grouped_design([3] * 1000, 1, 1),
    "200 groups of 20 related rows": make_grouped_design([20] * 200, 0.4, 0.5),
    "200 groups of 20 identical rows, 7% events": make_grouped_design([20] * 200, 1, 1, mean=-3),
    "16 centres of 50 to 2,000 rows": make_grouped_design(CENTRE_SIZES, 0.03, 0.1),
    "10 centres of 300 rows": make_grouped_design([300] * 10, 0.05, 0.1),
}
CALIBRATED_DESIGNS = {
    "100 rows": make_independent_design(100),
    "1,000 rows": make_independent_design(1000),
    "5,000 rows, 1% events": make_independent_design(5000, mean=-5.1),
    "20,000 rows, 1% events, negatives cut 30:1": make_independent_design(
        20_000, mean=-5.1, negative_sampling_rate=1 / 30
    ),
    "1,000 rows, log-normal weights": make_independent_design(1000, log_weight_std=1),
} | GROUPED_DESIGNS
MISCALIBRATED_DESIGNS = {
    "1,000 rows, slope 0.7": make_independent_design(1000, true_logit=lambda z: 0.7 * z),
    "1,000 rows, log odds off by 0.3": make_independent_design(1000, true_logit=lambda z: z + 0.3),
    "5,000 rows, a narrow bump": make_independent_design(
        5000, true_logit=lambda z: z + 0.8 * (abs(z) < 0.1)
    ),
    "16 centres, slope 0.7": make_grouped_design(
        CENTRE_SIZES, 0.03, 0.1, true_logit=lambda z: 0.7 * z
    ),
}
COLUMNS = ("p < 0.05", "slope", "intercept", "O/E", "band", "ICI")


def simulate_rates(generate_data, run_count):
    """Return the rejection rate, and each interval's coverage of its value under calibration."""
    rng, results = np.random.default_rng(0), []
    for _ in range(run_count):
        diagnosis = cb.diagnose(**generate_data(rng))
        bins = diagnosis.curve.bins
        median_index = bins.proportion.cumsum().searchsorted(0.5)
        low, high = diagnosis.curve.band[:, median_index]
        results.append(
            [
                diagnosis.p_value < 0.05,
                not diagnosis.slope.excludes(1),
                not diagnosis.intercept.excludes(0),
                not diagnosis.observed_expected.excludes(1),
                low <= bins.p[median_index] <= high,
                not diagnosis.ici.excludes(0),
            ]
        )
    return dict(zip(COLUMNS, np.mean(results, axis=0), strict=True))


if __name__ == "__main__":
    print("| design |", " | ".join(COLUMNS), "|\n|---|" + "---:|" * len(COLUMNS))
    for name, generate_data in (CALIBRATED_DESIGNS | MISCALIBRATED_DESIGNS).items():
        rates = [
            f"{rate:.1%}"
            for rate in simulate_rates(generate_data, int([*sys.argv, 2000][1])).values()
        ]
        rates = rates if name in CALIBRATED_DESIGNS else rates[:1] + [""] * (len(COLUMNS) - 1)
        print(f"| {name} |", " | ".join(rates), "|", flush=True)
