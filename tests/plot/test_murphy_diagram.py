"""Tests of the Murphy diagram."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from support import make_binary_data, make_multiclass_data

import calibrant as cb
from calibrant.exceptions import InvalidInputError


def plot_murphy(*arguments, **options):
    return cb.plot.murphy(*arguments, ax=Figure().subplots(), **options)


@pytest.mark.parametrize("logit", [False, True])
def test_curve_equals_mean_elementary_score(logit):
    p, y = make_binary_data(200)
    p, weight = p.round(1), np.random.default_rng(0).lognormal(size=200)
    thresholds, scores = plot_murphy(y, p, sample_weight=weight, logit=logit).lines[0].get_data()
    is_last_vertex = np.diff(thresholds, append=2) > 0
    theta = thresholds[is_last_vertex, None]
    expected = np.where(y == 1, (1 - theta) * (p <= theta), theta * (p > theta))
    assert scores[is_last_vertex] == pytest.approx(np.average(expected, axis=1, weights=weight))


@pytest.mark.parametrize("make_data", [make_binary_data, make_multiclass_data])
def test_area_is_half_the_brier_score(make_data):
    p, y = make_data()
    counts = 1 + np.arange(len(y)) % 3
    thresholds, scores = plot_murphy(y, p, counts=counts).lines[0].get_data()
    assert 2 * np.trapezoid(scores, thresholds) == pytest.approx(
        cb.metrics.brier_score(y, p, counts=counts)
    )


def test_models_are_scored_on_common_rows():
    p, y = make_binary_data(200)
    is_early = np.arange(200) < 50
    models = {"_full": p, "$late$": np.where(is_early, np.nan, p**2)}
    ax = plot_murphy(y, models)
    assert ax.get_title() == "On 150 common rows"
    assert [text.get_text() for text in ax.get_legend().get_texts()] == list(models)
    expected_line = plot_murphy(y[50:], p[50:]).lines[0]
    assert ax.lines[0].get_xydata() == pytest.approx(expected_line.get_xydata())
    with pytest.raises(InvalidInputError, match="no row has a forecast from every model"):
        plot_murphy(y, models | {"early": np.where(is_early, p, np.nan)})
