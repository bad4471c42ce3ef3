"""Tests of `calibrant cutoff`, and of `calibrant fit` with `--prior` and `--mean`."""

import json

import numpy as np
import polars as pl
import pytest
from scipy.special import logit
from support import make_binary_data

import calibrant as cb

P, Y = make_binary_data(2000)
POINTS = np.round(600 - 40 * logit(P))
SITE = np.array(["north", "south"])[np.arange(2000) % 2]
WEIGHT = 1.0 + np.arange(2000) % 5


@pytest.fixture
def fit_cli(cli):
    table = {"p": P, "q": 1 - P, "points": POINTS, "y": Y, "site": SITE, "w": WEIGHT}
    pl.DataFrame(table).write_csv("data.csv")
    return lambda options: cli(f"fit data.csv --label y -o cal.json {options}")


def test_cutoff_is_upper_bound_for_decreasing_scores(cli, fit_cli):
    fit_cli("--score points")
    cutoff = cb.load("cal.json").inverse_transform(0.2)
    assert f"points <= {cutoff!r}" in cli("cutoff cal.json --probability 0.2").out
    actual = json.loads(cli("cutoff cal.json --costs 1,4 --json").out)
    assert actual == {"probability": 0.2, "comparison": "<=", "cutoff": cutoff}


def test_cutoff_requires_segment_for_per_group_calibrator(cli, fit_cli):
    fit_cli("--score p --by site")
    assert "--segment" in cli("cutoff cal.json --probability 0.3").err
    cutoff = cb.load("cal.json").inverse_transform(0.3, ["south"])
    assert f"p >= {cutoff!r}" in cli("cutoff cal.json --probability 0.3 --segment south").out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "exactly one of"),
        ("--probability 0.1 --costs 1,2", "exactly one of"),
        ("--probability 5", "0.05 for 5%"),
        ("--costs 1", "two positive numbers"),
        ("--costs 1,-2", "two positive numbers"),
        ("--probability 0.3 --segment north", "fitted with --by"),
    ],
)
def test_cutoff_rejects_invalid_options(options, message, cli, fit_cli):
    fit_cli("--score p --method platt")
    result = cli(f"cutoff cal.json {options}")
    assert result.exit_code == 2 and message in result.err


def test_fit_mean_matches_weighted_mean(fit_cli):
    assert "to a mean of 0.141" in fit_cli("--score points --weight w --by site --mean 0.141").out
    p = cb.load("cal.json").transform(POINTS, SITE)
    assert np.average(p, weights=WEIGHT) == pytest.approx(0.141, rel=1e-9)


def test_fit_mean_targets_positive_class_in_first_column(fit_cli):
    fit_cli("--score p,q --classes 1,0 --mean 0.1")
    class_probabilities = np.column_stack([P, 1 - P])
    assert cb.load("cal.json").transform(class_probabilities)[:, 0].mean() == pytest.approx(0.1)


def test_fit_prior_matches_with_prior(fit_cli):
    fit_cli("--score p --method platt --prior 0.02")
    expected = cb.PlattScaling().fit(P, Y).with_prior(0.02).transform(P)
    np.testing.assert_allclose(cb.load("cal.json").transform(P), expected)
    assert (
        "--prior and --mean cannot be combined" in fit_cli("--score p --prior 0.1 --mean 0.1").err
    )
    assert "0.03 for 3%" in fit_cli("--score p --mean 14").err


def test_cutoff_for_two_log_probabilities_names_normalized_score(cli):
    scores = np.log([[0.4, 0.1]] * 4 + [[0.1, 0.4]] * 4)
    cb.PlattScaling(scale="logprob").fit(scores, [0, 0, 0, 1, 0, 1, 1, 1]).save("cal.json")
    operand, cutoff = cli("cutoff cal.json --probability 0.5").out.splitlines()[0].split(">=")
    assert "second score - log(exp(first score) + exp(second score))" in operand
    assert float(cutoff) == pytest.approx(np.log(0.5))
