"""Tests of the reliability, before-and-after, calibration map and segment plots."""

import io
from itertools import pairwise

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.special import expit, logit
from support import make_binary_data, make_multiclass_data, parametrize_tasks

import calibrant as cb
from calibrant.exceptions import InvalidParameterError


@pytest.fixture
def ax():
    """Yield new Axes, then check that the figure renders and that `rcParams` is unchanged."""
    matplotlib.get_backend()  # resolves rcParams["backend"] before it is copied
    initial_rc_params, ax = dict(matplotlib.rcParams), Figure().subplots()
    yield ax
    ax.figure.savefig(io.BytesIO(), format="svg")
    assert dict(matplotlib.rcParams) == initial_rc_params


@pytest.mark.parametrize("logit", [False, True])
@pytest.mark.parametrize(
    ("y", "p"),
    [
        make_binary_data()[::-1],
        make_multiclass_data()[::-1],
        ([0, 0, 1, 1], [0.1, 0.2, 0.8, 0.9]),
        ([0, 1, 1], [0.0, 0.0, 1.0]),
        ([0] * 50, [0.3] * 50),
        ([1], [1e-300]),
    ],
)
def test_reliability_coordinates_are_in_unit_interval(ax, y, p, logit):
    assert cb.plot.reliability(y, p, ax, logit=logit) is ax
    coordinates = [
        path.vertices for collection in ax.collections for path in collection.get_paths()
    ]
    coordinates = np.vstack(coordinates + [line.get_xydata() for line in ax.lines])
    assert 0 <= np.nanmin(coordinates) <= np.nanmax(coordinates) <= 1  # NaN is a break in the curve


def test_reliability_markers_show_observed_rates(ax):
    cb.plot.reliability([0, 1, 0, 1], [0.1, 0.1, 0.9, 0.9], ax, counts=[30, 10, 10, 30])
    np.testing.assert_allclose(ax.lines[-1].get_xydata(), [[0.1, 0.25], [0.9, 0.75]])
    assert ax.get_xscale() == "linear"


def test_tick_labels_on_small_logit_axes_do_not_overlap():
    ax = Figure(figsize=(2.5, 2.5)).subplots()
    cb.plot.reliability(*make_binary_data()[::-1], ax, logit=True).figure.draw_without_rendering()
    bounding_boxes = [label.get_window_extent() for label in ax.get_xticklabels()]
    assert len(bounding_boxes) >= 2
    assert not any(a.overlaps(b) for a, b in pairwise(bounding_boxes))


def test_reliability_uses_logit_axes_for_rare_events(ax):
    rng = np.random.default_rng(0)
    p = expit(rng.normal(-6, 1, 20_000))
    cb.plot.reliability(cb.diagnose(rng.random(len(p)) < p, p), ax=ax)
    assert ax.get_xscale() == ax.get_yscale() == "logit"
    assert ax.get_xlim()[1] < 0.2


def test_before_after_lines_differ_in_style_and_marker(ax):
    p, y = make_binary_data()
    before_line, after_line = (
        cb.plot.before_after(y, p, expit(0.6 * logit(p)), ax).get_legend().get_lines()
    )
    assert before_line.get_linestyle() != after_line.get_linestyle()
    assert before_line.get_marker() != after_line.get_marker()


@pytest.mark.parametrize("convert_scores", [lambda p: p, logit, lambda p: 600 + 50 * logit(p)])
def test_fitted_map_matches_transform(ax, convert_scores):
    p, y = make_binary_data()
    calibrator = cb.IsotonicCalibration().fit(convert_scores(p), y)
    x, plotted_p = cb.plot.fitted_map(calibrator, convert_scores(p), ax).lines[-1].get_data()
    np.testing.assert_array_equal(plotted_p, calibrator.transform(x))


def test_multiclass_fitted_map_requires_scores(ax):
    p, y = make_multiclass_data()
    calibrator = cb.TemperatureScaling().fit(p, y)
    with pytest.raises(InvalidParameterError, match="scores="):
        cb.plot.fitted_map(calibrator, ax=ax)
    plotted_p = cb.plot.fitted_map(calibrator, p, ax).lines[-1].get_ydata()
    np.testing.assert_array_equal(plotted_p, calibrator.transform(p).max(axis=1))


@parametrize_tasks
def test_by_segment_creates_figure_and_does_not_parse_titles_as_mathtext(make_data):
    from matplotlib import pyplot

    p, y = make_data()
    axes = cb.plot.by_segment(cb.diagnose(y, p, by=["$\\bad{$", "b"] * 200))
    axes[0].figure.savefig(io.BytesIO(), format="svg")
    pyplot.close(axes[0].figure)
    assert sorted(ax.get_title().split(":")[0] for ax in axes) == ["$\\bad{$", "b"]


@pytest.mark.parametrize(
    ("center", "signs", "slope"),
    [(-15, [1], 0.3), (8, [-1, 1], 0.6), (20, [-1, 1], 0.2), (12, [1], 0.07)],
    ids=["rare", "both tails", "extreme tails", "overconfident"],
)
def test_probabilities_near_0_or_1_are_spread_along_the_axis(ax, center, signs, slope):
    rng = np.random.default_rng(0)
    z = rng.choice(signs, 5000) * rng.normal(center, 2, 5000)
    cb.plot.reliability(rng.random(5000) < expit(slope * z), expit(z), ax)
    ax.figure.draw_without_rendering()
    low, high = logit(ax.get_xlim())
    assert ax.get_xscale() == "logit"
    assert np.mean((low < z) & (z < high)) > 0.5
    labels = ax.get_xticklabels()
    assert len({label.get_text() for label in labels}) == len(labels) >= 2
    assert not any(
        left.get_window_extent().overlaps(right.get_window_extent())
        for left, right in pairwise(labels)
    )


def test_probabilities_of_only_0_and_1_have_linear_axes(ax):
    assert cb.plot.reliability([1] * 95 + [0] * 5, [1.0] * 100, ax).get_xscale() == "linear"


def test_twenty_models_have_distinct_styles_and_no_bands(ax):
    p, y = make_binary_data(300)
    cb.plot.reliability(y, {f"model {index}": p ** (1 + index / 20) for index in range(20)}, ax)
    styles = {(line.get_color(), line.get_marker()) for line in ax.get_legend().get_lines()}
    assert len(styles) == 20
    assert not ax.collections
