"""Tests of the error rate guarantee, coverage and input validation of `abstention`."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, log_expit, softmax
from support import make_binary_data, make_multiclass_data

import calibrant as cb
from calibrant.exceptions import InvalidInputError, InvalidParameterError

# Error probability as a function of c, the proportion of rows with a higher confidence.
ERROR_PROFILES = {
    "constant above target": lambda c: np.full_like(c, 0.0505),
    "linear": lambda c: 0.2 * c,
    "errors at highest confidence": lambda c: np.where(c < 0.02, 0.5, 0.15 * c**3),
}


@pytest.mark.slow
@pytest.mark.parametrize("profile", ERROR_PROFILES)
@pytest.mark.parametrize(("n", "level_count"), [(100, 10_000), (3000, 10_000), (3000, 20)])
def test_error_rate_is_controlled_across_error_profiles_and_ties(profile, n, level_count):
    rng, rank = np.random.default_rng(0), (np.arange(level_count) + 0.5) / level_count
    error_probability, confidence, violation_count = ERROR_PROFILES[profile](rank), 1 - rank, 0
    for _ in range(300):
        level_indices = rng.integers(level_count, size=n)
        result = cb.abstention(
            rng.random(n) > error_probability[level_indices],
            confidence[level_indices],
            top_label=True,
        )
        violation_count += (
            result.threshold is not None
            and error_probability[confidence >= result.threshold].mean() > 0.05
        )
    assert violation_count <= 0.05 * 300


@pytest.mark.parametrize(
    ("profile", "max_coverage"), [("linear", 0.5), ("errors at highest confidence", 1)]
)
def test_coverage_approaches_maximum_with_large_sample(profile, max_coverage):
    rng = np.random.default_rng(0)
    rank = rng.random(200_000)
    result = cb.abstention(
        rng.random(200_000) > ERROR_PROFILES[profile](rank), 1 - rank, top_label=True
    )
    assert max_coverage - 0.03 <= result.coverage <= max_coverage


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "max_error_rate"),
    [("agnews_gpt2", 0.05), ("cifar10_resnet20", 0.05), ("letter__rf", 0.01)],
)
def test_error_rate_is_controlled_on_held_out_real_data(shared, task, max_error_rate):
    data, rng, violation_count = (
        np.load(shared / f"arena/tasks/{task}.npz"),
        np.random.default_rng(0),
        0,
    )
    p, y = data["scores"], data["y"]
    p = softmax(p, axis=1) if data["kind"] == "logit" else p
    confidence, is_error = p.max(axis=1), p.argmax(axis=1) != y
    for _ in range(200):
        calibration_indices, test_indices = np.array_split(rng.permutation(len(y)), 2)
        threshold = cb.abstention(
            y[calibration_indices], p[calibration_indices], max_error_rate
        ).threshold
        violation_count += (
            threshold is not None
            and is_error[test_indices][confidence[test_indices] >= threshold].mean()
            > max_error_rate
        )
    assert violation_count <= 10


@pytest.mark.parametrize("dtype", [np.float32, float])
@pytest.mark.parametrize("make_data", [make_binary_data, make_multiclass_data])
def test_threshold_reproduces_reported_coverage_and_risk(make_data, dtype):
    p, y = make_data(5000)
    probabilities = p if p.ndim == 2 else np.array([1 - p, p]).T.round(2)
    probabilities = probabilities.astype(dtype)
    for max_error_rate in (0.25, 0.3, 0.6):
        result = cb.abstention(y, probabilities, max_error_rate)
        is_accepted = probabilities.max(axis=1) >= result.threshold
        assert result.coverage == is_accepted.mean()
        assert result.risk == (probabilities.argmax(axis=1) != y)[is_accepted].mean()


def test_top_label_does_not_treat_low_confidence_as_negative_prediction():
    is_correct, confidence, counts = [1, 0, 0, 1], [0.9, 0.1, 0.5, 0.5], [500, 500, 100, 100]
    assert cb.abstention(is_correct, confidence, counts=counts).coverage == 1000 / 1200
    assert (
        cb.abstention(is_correct, confidence, counts=counts, top_label=True).coverage == 500 / 1200
    )


def test_rows_needed_estimates_sample_size_when_no_threshold_is_valid():
    assert cb.abstention([1] * 58, [0.9] * 58).rows_needed == 59
    assert cb.abstention([1] * 59, [0.9] * 59).threshold == 0.5
    small_sample_result = cb.abstention([1, 0], [0.9, 0.9], counts=[96, 4])
    assert (small_sample_result.threshold, small_sample_result.coverage) == (
        None,
        0,
    ) and f"{small_sample_result.rows_needed:,} rows" in small_sample_result.verdict
    for multiplier, is_sufficient in (
        (small_sample_result.rows_needed // 100 + 1, True),
        (small_sample_result.rows_needed // 130, False),
    ):
        result = cb.abstention([1, 0], [0.9, 0.9], counts=[96 * multiplier, 4 * multiplier])
        assert (result.threshold is not None) == is_sufficient
    infeasible_result = cb.abstention([1, 0], [0.9, 0.9], counts=[90, 10])
    assert infeasible_result.rows_needed is None and "wrong too often" in str(infeasible_result)
    assert json.loads(json.dumps(infeasible_result.to_dict(), allow_nan=False))["threshold"] is None


def test_counts_and_summary_match_expanded_rows():
    p, y = make_binary_data(3000)
    p, counts = p.round(2), np.random.default_rng(0).integers(0, 4, 3000)
    frame = pd.DataFrame({"p": p.repeat(counts), "y": y.repeat(counts)})
    expected = cb.abstention(frame.y, frame.p, 0.2).to_dict()
    assert expected["threshold"] is not None
    assert cb.abstention(y, p, 0.2, counts=counts).to_dict() == expected
    assert cb.abstention(cb.summarize(frame, "p", "y"), error=0.2).to_dict() == expected


@pytest.mark.parametrize(
    ("arguments", "error_class", "pattern"),
    [
        ({"sample_weight": [1, 2]}, InvalidInputError, "importance weights"),
        ({"groups": ["a", "a"]}, InvalidInputError, "independent rows"),
        ({"y": [0.3, 1]}, InvalidInputError, "y has soft labels"),
        ({"error": 5}, InvalidParameterError, "error=5"),
        ({"confidence": 1}, InvalidParameterError, "confidence=1"),
    ],
)
def test_abstention_rejects_non_iid_input_and_invalid_parameters(arguments, error_class, pattern):
    with pytest.raises(error_class, match=pattern):
        cb.abstention(**{"y": [0, 1], "p": [0.2, 0.9]} | arguments)


# Each scale's scores from logits, and the confidence that its two-sided rule compares.
SCALE_RULES = {
    "probability": (expit, lambda p: np.maximum(p, 1 - p)),
    "percent": (
        lambda z: 100 * expit(z),
        lambda percent: np.maximum(percent, np.float32(100) - percent),
    ),
    "logit": (lambda z: z, np.abs),
    "logprob": (log_expit, lambda x: np.maximum(x, np.log(-np.expm1(x.astype(float))))),
}


@pytest.mark.parametrize("scale", SCALE_RULES)
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16])
@pytest.mark.parametrize("top_label", [True, False])
def test_threshold_on_input_scale_accepts_counted_rows(scale, dtype, top_label):
    rng, (convert, to_confidence) = np.random.default_rng(0), SCALE_RULES[scale]
    for error in np.linspace(0.04, 0.2, 20):
        z = rng.normal(1, 3, 4000).round(rng.integers(0, 6)).clip(-12, 12)
        scores, y = convert(z).astype(dtype), rng.random(4000) < expit(z)
        result = cb.abstention(y, scores, error, top_label=top_label, scale=scale)
        is_accepted = (scores if top_label else to_confidence(scores)) >= result.threshold
        is_error = y != (top_label or scores.astype(float) > convert(0.0))
        assert (is_accepted.mean(), is_error[is_accepted].mean()) == (result.coverage, result.risk)
        assert result.scale == result.to_dict()["scale"] == scale
        assert result.to_dict()["threshold"] == result.threshold
        assert result.coverage == 1 or f"at least {result.threshold!r}," in result.verdict


@pytest.mark.parametrize("scale", SCALE_RULES)
@pytest.mark.parametrize("dtype_name", ["float64", "float32", "float16", "bfloat16"])
def test_threshold_separates_adjacent_scores(scale, dtype_name):
    import torch

    y, dtype = [0] * 200 + [1] * 200, getattr(torch, dtype_name)
    for score in SCALE_RULES[scale][0](np.linspace(-2, 3, 24)):
        low = torch.tensor(score, dtype=dtype)
        high = low + 1e-13 if dtype_name == "float64" else low.nextafter(low + 50)
        scores = torch.stack([low, high]).repeat_interleave(200)
        result = cb.abstention(y, scores, top_label=True, scale=scale)
        assert (scores >= result.threshold).tolist() == y


@pytest.mark.parametrize(
    ("scale", "expected"), [("percent", 0), ("logit", -np.inf), ("logprob", -np.inf)]
)
def test_threshold_that_accepts_all_rows_is_lowest_score(scale, expected):
    scores = SCALE_RULES[scale][0](np.linspace(-5, 5, 100))
    result = cb.abstention([1] * 100, scores, top_label=True, scale=scale)
    assert result.threshold == expected
    assert (scores >= result.to_dict()["threshold"]).all()


@pytest.mark.parametrize("class_count", [2, 4])
def test_threshold_for_several_columns_is_probability(class_count):
    p, y = make_multiclass_data(3000, class_count)
    expected = cb.abstention(y, p, 0.3)
    for scale, scores in {"percent": 100 * p, "logit": np.log(p), "logprob": np.log(p)}.items():
        result = cb.abstention(y, scores, 0.3, scale=scale)
        assert (result.scale, result.threshold) == ("probability", expected.threshold)
