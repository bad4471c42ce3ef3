"""Simulators of scores with known true probabilities, for quality.py.

A simulator takes `(rng, n)` and returns the scores as logits, and the true probabilities: of the
positive class in a binary problem, and of each class in a multiclass problem.
"""

import numpy as np
from scipy.special import expit, logit, softmax


def make_normal_simulator(true_curve, mean=0.0, std=2.0):
    """Return a simulator of normal logits z, whose true probability is `true_curve(z)`."""

    def simulate(rng, n):
        z = rng.normal(mean, std, n)
        return z, true_curve(z)

    return simulate


def make_uniform_simulator(true_curve):
    """Return a simulator of uniform probabilities p, whose true probability is `true_curve(p)`."""

    def simulate(rng, n):
        p = rng.uniform(1e-9, 1 - 1e-9, n)
        return logit(p), true_curve(p)

    return simulate


def simulate_two_clusters(rng, n):
    """Simulate two clusters of logits of width 0.001, with a steep true curve within each."""
    is_upper, offset = rng.random(n) < 0.5, rng.random(n)
    return np.where(is_upper, 1, -1) + 1e-3 * offset, 0.1 + 0.45 * is_upper + 0.35 * offset


def simulate_forest_votes(rng, n):
    """Simulate the vote fractions of 20 trees: 21 distinct scores, with point masses at 0 and 1."""
    z = rng.normal(-1, 2, n)
    vote_fraction = (expit(z) * 20).round() / 20
    return logit(vote_fraction.clip(1e-6, 1 - 1e-6)), 0.01 + 0.97 * vote_fraction**1.5


def make_multiclass_simulator(true_map, k=10, std=2.0):
    """Return a simulator of `k` normal logits z, whose true probabilities are `true_map(z)`."""

    def simulate(rng, n):
        z = rng.normal(0, std, (n, k))
        return z, true_map(z)

    return simulate


def to_probabilities(z):
    return softmax(z, axis=1)


# quality.py derives each seed from the simulator's name, so renaming one changes its results.
SIMULATORS = {
    "binary": {
        "calibrated": make_normal_simulator(expit),
        "overconfident": make_normal_simulator(lambda z: expit(0.4 * z), std=4),
        "rare and shifted": make_normal_simulator(lambda z: expit(1.2 * z - 4.5), std=1.5),
        "nearly separated": make_normal_simulator(lambda z: expit(3 * z), mean=-3, std=3),
        "noisy labels": make_normal_simulator(lambda z: 0.1 + 0.8 * expit(2 * z)),
        "a kink": make_normal_simulator(lambda z: expit(np.minimum(z, 0.2 * z))),
        "waves": make_normal_simulator(lambda z: expit(z + 0.33 * np.sin(3 * z))),
        "a slope with a jump": make_normal_simulator(
            lambda z: expit(0.5 * z + 1.5 * (z > 1) - 0.5)
        ),
        "a step": make_uniform_simulator(lambda p: np.where(p > 0.6, 0.9, 0.1)),
        "five stairs": make_uniform_simulator(lambda p: 0.1 + 0.2 * np.floor(5 * p)),
        "a sharp top": make_uniform_simulator(lambda p: np.where(p > 0.98, 0.9, 0.03)),
        "no signal": make_uniform_simulator(lambda p: np.full_like(p, 0.3)),
        "two clumps": simulate_two_clusters,
        "votes": simulate_forest_votes,
    },
    "multiclass": {
        "calibrated classes": make_multiclass_simulator(to_probabilities),
        "overconfident classes": make_multiclass_simulator(
            lambda z: to_probabilities(z / 2), std=4
        ),
        "favoured classes": make_multiclass_simulator(
            lambda z: to_probabilities(z + np.linspace(-1, 1, z.shape[1]))
        ),
        "confused classes": make_multiclass_simulator(
            lambda z: to_probabilities(0.8 * z + 0.4 * np.roll(z, 1, axis=1))
        ),
        "noisy classes": make_multiclass_simulator(
            lambda z: 0.8 * to_probabilities(1.5 * z) + 0.2 / z.shape[1]
        ),
        "three bent classes": make_multiclass_simulator(
            lambda z: to_probabilities(2 * np.arcsinh(z)), k=3, std=4
        ),
    },
}
