"""A seeded simulation of the batch check: how often it rejects valid and converted batches."""

from collections import Counter

import numpy as np
from scipy.special import expit, log_expit

import calibrant as cb
from calibrant.exceptions import InvalidInputError


def draw_normal(mean, deviation):
    return lambda rng, n: rng.normal(mean, deviation, n)


def draw_bimodal(rng, n):
    return rng.normal(0, 1.5, n) + rng.choice([-4, 4], n)


def to_credit_points(z):
    return (600 - 40 * z).round().clip(300, 850)


CONVERTERS = {
    "probability": expit,
    "percent": lambda z: 100 * expit(z),
    "logit": lambda z: z,
    "logprob": log_expit,
    "points": to_credit_points,
}
# Each kind has a distribution of true logits, the scale of its scores and their rounding.
SCORE_KINDS = {
    "balanced logits": (draw_normal(0, 1.5), "logit", None),
    "weak logits": (draw_normal(0, 0.3), "logit", None),
    "positive logits": (draw_normal(2, 1), "logit", None),
    "confident logits": (draw_normal(0, 4), "logit", None),
    "imbalanced logits": (draw_normal(-1, 1), "logit", None),
    "rare-event logits": (draw_normal(-4, 1), "logit", None),
    "bimodal logits": (draw_bimodal, "logit", None),
    "heavy-tailed logits": (lambda rng, n: rng.standard_t(4, n), "logit", None),
    "rounded logits": (draw_normal(-0.5, 2), "logit", lambda x: x.round(1)),
    "probabilities": (draw_normal(0, 1.5), "probability", None),
    "rare-event probabilities": (draw_normal(-6, 0.6), "probability", None),
    "votes of 50 trees": (draw_normal(-1, 2), "probability", lambda x: (50 * x).round() / 50),
    "percentages": (draw_normal(0, 1.5), "percent", None),
    "stated confidences": (draw_normal(1.7, 0.9), "percent", lambda x: 5 * (x / 5).round()),
    "skewed points": (draw_normal(-3, 1.3), "percent", lambda x: (9.99 * x).round()),
    "credit points": (draw_normal(-2.5, 1.2), "points", None),
}


def iter_valid_logits(draw, rng):
    """Yield (category, true logits) of batches that must be accepted."""
    for row_count in (20, 50, 100, 300, 1000):
        z = draw(rng, 5 * row_count)
        p = expit(z)
        yield "random", z[:row_count]
        for low, high in [(0.5, 0.7), (0, 0.5), (0.5, 1), np.sort(rng.random(2))]:
            yield "filtered", z[(p >= low) & (p < high)][:row_count]
        yield "filtered", z[z <= np.quantile(z, 0.1)]
        yield "filtered", z[np.abs(z) > 1.5][:row_count]
        for shift in (-2, -1, 1, 2):
            yield "drifted", z[:row_count] * rng.uniform(0.6, 1.5) + shift
        yield "single row", z[:1]
    for row_count in (500, 2000):
        for chunk in np.sort(draw(rng, row_count)).reshape(-1, 100):
            yield "sorted", chunk


def is_rejected(cal, x):
    try:
        cal.transform(x)
    except InvalidInputError:
        return True
    return False


def simulate(seed, fit_row_counts):
    """Count the batches and the rejections, by category. "converted" ones must be rejected."""
    rng, totals, rejections = np.random.default_rng(seed), Counter(), Counter()
    for draw, scale, round_scores in SCORE_KINDS.values():

        def to_scores(z, scale=scale, round_scores=round_scores):
            x = CONVERTERS[scale](z)
            return x if round_scores is None else round_scores(x)

        for fit_row_count in fit_row_counts:
            z = draw(rng, fit_row_count)
            cal = cb.PlattScaling().fit(to_scores(z), expit(z))
            batches = [(name, to_scores(z)) for name, z in iter_valid_logits(draw, rng) if len(z)]
            for other_scale in sorted(CONVERTERS.keys() - {scale}):
                # Points after a fit to other points have the same scale, "score".
                if other_scale == "points" and cal.scale_ == "score":
                    continue
                for row_count in (100, 300, 2000):
                    z = draw(rng, row_count)
                    x = CONVERTERS[other_scale](z)
                    is_invalid = cal.scale_ == "probability" and not 0 <= x.min() <= x.max() <= 1
                    if is_invalid or (
                        abs(cal.transform(x, scale=cal.scale_).mean() - expit(z).mean()) > 0.05
                    ):
                        batches.append(("converted", x))
            for category, x in batches:
                totals[category] += 1
                rejections[category] += is_rejected(cal, x)
    return totals, rejections


def test_batch_check_meets_error_rates():
    totals, rejections = simulate(0, [300, 1000, 3000, 20_000])
    assert rejections.pop("converted") >= 0.95 * totals.pop("converted")
    assert totals.total() > 5000
    assert rejections.total() <= totals.total() / 1000


def test_points_are_rejected_after_fit_to_widely_spread_percentages():
    z = np.random.default_rng(0).normal(0, 2, 2000)
    cal = cb.PlattScaling().fit((100 * expit(z)).round(1), expit(z))
    assert is_rejected(cal, np.round(600 - 29 * z))
