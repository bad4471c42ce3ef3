"""Tests of `plan_sample_size` against pmvalsampsize, and by simulation."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

import calibrant as cb
from calibrant.exceptions import AmbiguousInputError, InvalidInputError, InvalidParameterError

QUANTILES = (np.arange(20_000) + 0.5) / 20_000
RISKS = expit(stats.norm.ppf(QUANTILES, -1.75, 1.47))


def get_row_counts(plan):
    return [criterion.row_count for criterion in plan.criteria.values()]


# The expected sizes are from pmvalsampsize 0.2.1, given each distribution's event rate and AUC.
@pytest.mark.parametrize(
    ("p", "oe_width", "expected"),
    [
        (stats.beta.ppf(QUANTILES, 1.33, 1.75), 0.2, [506, 2136, 325]),
        (stats.beta.ppf(QUANTILES, 0.5, 0.5), 0.2, [385, 1644, 150]),
        (expit(stats.norm.ppf(QUANTILES, -5, 2.5)), 1, [301, 4544, 580]),
        (expit(stats.norm.ppf(QUANTILES, -4, 1)), 0.2, [13296, 16077, 3251]),
        (RISKS, 0.2, [1374, 2405, 410]),
    ],
)
def test_row_counts_match_pmvalsampsize(p, oe_width, expected):
    plan = cb.plan_sample_size(p[::-1], oe_width=oe_width)
    np.testing.assert_allclose(get_row_counts(plan), expected, rtol=0.005)
    assert (plan.row_count, plan.binding_criterion) == (max(get_row_counts(plan)), "slope")
    assert plan.event_count == pytest.approx(plan.row_count * p.mean())


def test_expected_auc_matches_sklearn_with_ties_and_certain_rows():
    rng = np.random.default_rng(0)
    p, weight = rng.random(300).round(1), rng.lognormal(size=300)
    expected = roc_auc_score(
        np.repeat([1, 0], 300), np.tile(p, 2), sample_weight=np.r_[weight * p, weight * (1 - p)]
    )
    actual = cb.plan_sample_size(p, sample_weight=weight).criteria["auc"].expected_value
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize("weight_sigma", [0, 0.7])
def test_diagnose_reaches_target_widths_at_planned_sizes(weight_sigma):
    rng = np.random.default_rng(0)
    weight = rng.lognormal(0, weight_sigma, len(RISKS))
    plan = cb.plan_sample_size(RISKS, sample_weight=weight)
    for name, attribute in {"oe": "observed_expected", "slope": "slope", "auc": "auc"}.items():
        criterion, widths = plan.criteria[name], []
        for rows in rng.integers(len(RISKS), size=(12, criterion.row_count)):
            y = rng.random(len(rows)) < RISKS[rows]
            estimate = getattr(cb.diagnose(y, RISKS[rows], sample_weight=weight[rows]), attribute)
            widths.append(estimate.high - estimate.low)
        assert 0.8 < np.mean(widths) / criterion.width < 1.1


def test_counts_scales_and_containers_give_same_plan():
    p, counts = np.array([0.4, 0.02, 0.1, 0.9]), [100, 700, 200, 0]
    rows = p.repeat(counts)
    expected = get_row_counts(cb.plan_sample_size(rows))
    for plan in (
        cb.plan_sample_size(p, counts=counts),
        cb.plan_sample_size(p, counts=counts, sample_weight=[7] * 4),
        cb.plan_sample_size(100 * rows, scale="percent"),
        cb.plan_sample_size(logit(rows), scale="logit"),
        cb.plan_sample_size(np.c_[1 - rows, rows]),
        cb.plan_sample_size(cb.summarize(pd.DataFrame({"p": rows, "y": rows > 0.3}), "p", "y")),
    ):
        assert (get_row_counts(plan), plan.input_row_count) == (expected, 1000)


def test_input_array_is_not_modified():
    p = np.array([0.4, 0.02, 0.1])
    cb.plan_sample_size(p)
    assert p.tolist() == [0.4, 0.02, 0.1]


def test_constant_probability_is_accepted_without_slope():
    plan = cb.plan_sample_size([0.1], slope_width=None)
    assert (list(plan.criteria), plan.criteria["auc"].expected_value) == (["oe", "auc"], 0.5)
    assert f"{plan.row_count:,} rows" in plan.verdict and str(plan).isascii()
    assert json.loads(json.dumps(plan.to_dict(), allow_nan=False))["row_count"] == plan.row_count


@pytest.mark.parametrize(
    ("p", "options", "error_class", "message"),
    [
        ([0.1, 0.1, 1], {}, InvalidInputError, "slope_width=None"),
        ([0, 1], {}, InvalidInputError, "not labels"),
        ([0.1, np.nan], {}, InvalidInputError, "row 1"),
        ([[0.2, 0.3, 0.5]], {}, InvalidInputError, "3 columns"),
        (pd.DataFrame({"p_1": [0.2], "p_0": [0.8]}), {}, InvalidInputError, "2 columns"),
        ([0.5, 3.5], {"scale": "auto"}, AmbiguousInputError, "scale='percent'"),
        ([-0.5, -3.5], {"scale": "auto"}, AmbiguousInputError, "scale='logprob'"),
        ([0.1, 0.2], {"oe_width": 1e-200}, InvalidParameterError, "larger width"),
        (
            [0.1, 0.2],
            dict.fromkeys(["oe_width", "slope_width", "auc_width"]),
            InvalidParameterError,
            "every criterion",
        ),
        *(
            ([0.1, 0.2], {"auc_width": width}, InvalidParameterError, "^auc_width=")
            for width in (0, -0.1, np.nan, np.inf, True, "0.1")
        ),
    ],
)
def test_plan_rejects_invalid_input(p, options, error_class, message):
    with pytest.raises(error_class, match=message):
        cb.plan_sample_size(p, **options)
