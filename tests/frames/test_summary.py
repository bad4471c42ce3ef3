"""Tests of fitting, evaluating, merging and saving a Summary."""

import datetime
import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from engines import SUMMARIZE_ARGUMENTS, assert_summaries_equal, make_edge_case_frame
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, logit
from support import make_binary_data, parametrize_methods, read_sample

import calibrant as cb
from calibrant.exceptions import (
    InvalidInputError,
    InvalidParameterError,
    RowError,
    SavedFileError,
    ScaleMismatchError,
)
from calibrant.frames.summary import cell_sums


def summarize_arrays(p, y, weight=None, counts=None, by=None, **options):
    columns = {"weight": weight, "counts": counts, "by": by}
    columns = {
        parameter_name: values for parameter_name, values in columns.items() if values is not None
    }
    rows = pl.DataFrame({"p": p, "y": y, **columns})
    return cb.summarize(
        rows, "p", "y", **{parameter_name: parameter_name for parameter_name in columns}, **options
    )


def make_scenario_data(scenario, n, seed):
    """Return scores and labels drawn from the distribution that `scenario` names."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=n)
    x, true_logits = {
        "balanced": (expit(2 * z), 1.2 * z + 0.3),
        "clicks": (expit(z - 6).astype(np.float32), 1.2 * z - 5),
        "saturated": (expit(20 * z), 2 * z),
        "underconfident": (expit(0.2 * z), 2 * z),
        "votes": (rng.binomial(50, expit(2 * z)) / 50, 1.5 * z),
        "half-tied": (expit(z * (np.arange(n) % 2) - 1), 1.5 * z * (np.arange(n) % 2)),
        "logits": (5 * z - 2, 2 * z),
        "credit": (620 + 60 * z.clip(-5, 5), -1.5 * z - 2),
    }[scenario]
    return x, (rng.random(n) < expit(true_logits)).astype(int)


parametrize_scenarios = pytest.mark.parametrize(
    "scenario",
    ["balanced", "clicks", "saturated", "underconfident", "votes", "half-tied", "logits", "credit"],
)


@given(st.lists(st.floats(-1e149, 1e149) | st.floats(0, 1), min_size=1, max_size=20))
def test_cell_width_is_within_documented_bound(centers):
    nearby_scores = np.outer(centers, 1 + np.linspace(-0.01, 0.01, 201)).ravel()
    x = np.append(nearby_scores, 1 - nearby_scores.clip(0, 1))
    cells = summarize_arrays(x, np.zeros(len(x), int)).cells
    assert (cells.high[:-1] < cells.low[1:]).all()
    is_nonzero_width = cells.low < cells.high
    low, high = np.sort(np.abs([cells.low[is_nonzero_width], cells.high[is_nonzero_width]]), axis=0)
    is_probability = high < 1
    assert (high - low)[is_probability].max(initial=0) <= 1 / 1200
    assert (logit(high[is_probability]) - logit(low[is_probability])).max(
        initial=0
    ) <= 1.000001 / 256
    assert np.log(high / low)[~is_probability].max(initial=0) <= 1.000001 / 1024


@parametrize_scenarios
@pytest.mark.parametrize("row_count", [2000, 200_000])
def test_platt_fit_is_within_documented_bound(scenario, row_count):
    x, y = make_scenario_data(scenario, row_count, 0)
    actual, expected = cb.PlattScaling().fit(summarize_arrays(x, y)), cb.PlattScaling().fit(x, y)
    assert actual.scale_ == expected.scale_
    assert_allclose([actual.A_, actual.B_], [expected.A_, expected.B_], rtol=1e-4, atol=1e-5)
    assert_allclose(actual.transform(x), expected.transform(x), rtol=0, atol=1e-4)


def compute_test_loss_ratio(make_calibrator, scenario):
    (x, y), (x_test, y_test) = (
        make_scenario_data(scenario, 100_000, 0),
        make_scenario_data(scenario, 100_000, 1),
    )
    calibrators = make_calibrator().fit(summarize_arrays(x, y)), make_calibrator().fit(x, y)
    # Clip, since one wrong isotonic prediction of 0 or 1 would dominate the log loss.
    actual, expected = (
        cb.metrics.log_loss(y_test, cal.transform(x_test).clip(1e-4, 1 - 1e-4))
        for cal in calibrators
    )
    return actual / expected


@parametrize_scenarios
def test_auto_calibration_log_loss_matches_in_memory_fit(scenario):
    assert compute_test_loss_ratio(cb.AutoCalibration, scenario) == pytest.approx(1, abs=1e-4)


@parametrize_methods
@pytest.mark.parametrize("scenario", ["balanced", "clicks"])
def test_log_loss_increase_is_below_0_1_percent_for_all_methods(make_calibrator, scenario):
    assert compute_test_loss_ratio(make_calibrator, scenario) < 1.001


@parametrize_methods
@pytest.mark.parametrize("is_weighted", [False, True])
def test_fit_on_rounded_scores_matches_in_memory_fit(make_calibrator, is_weighted):
    p, y = make_binary_data(3000)
    p, rng = p.round(2), np.random.default_rng(0)
    weight, counts = (
        (rng.exponential(size=3000), rng.integers(3, size=3000)) if is_weighted else (None,) * 2
    )
    actual = make_calibrator().fit(summarize_arrays(p, y, weight, counts))
    expected = make_calibrator().fit(p, y, weight, counts=counts)
    assert_allclose(actual.transform(p), expected.transform(p), atol=1e-6)
    assert_allclose(actual.prior_, expected.prior_)


def test_metrics_diagnose_and_plot_accept_summary():
    p, y = make_binary_data(50_000)
    summary = summarize_arrays(p, y)
    assert str(cb.diagnose(summary)).startswith(str(cb.diagnose(y, p)).splitlines()[0])
    assert cb.plot.reliability(summary).lines
    for metric in (cb.metrics.log_loss, cb.metrics.brier_score):
        assert metric(summary) == pytest.approx(metric(y, p), rel=1e-4)
    compute_ece = cb.metrics.expected_calibration_error
    assert compute_ece(summary) == pytest.approx(compute_ece(y, p), rel=1e-9)


def test_isotonic_covers_full_range_and_ties_scores_within_cell():
    p, y = np.tile([0.41231, 0.41232, 0.91231, 0.91232], 50), np.tile([0, 1, 0, 1], 50)
    assert_array_equal(cb.IsotonicCalibration("nan").fit(summarize_arrays(p, y)).transform(p), 0.5)


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        ([-1, 1], {}),
        ([False, True], {}),
        (["No", "YES"], {}),
        (["ok", "fraud"], {"pos_label": "fraud"}),
        ([1, 0], {"pos_label": 0}),
        (["b", "a"], {"classes": ["b", "a"]}),
        ([0.2, 0.9], {}),
    ],
)
def test_labels_are_resolved_after_merging_single_class_summaries(labels, options):
    p, y = make_binary_data()
    p, y = p.round(2), np.array(labels)[y]
    merged_summary = sum(summarize_arrays(p[y == label], y[y == label]) for label in labels)
    actual, expected = (
        cb.PlattScaling(**options).fit(merged_summary),
        cb.PlattScaling(**options).fit(p, y),
    )
    assert_array_equal(actual.classes_, expected.classes_)
    assert_allclose(actual.transform(p), expected.transform(p), atol=1e-9)


@pytest.mark.parametrize("factor", [1e-100, 1e100])
def test_normalized_weights_are_scale_invariant(factor):
    (p, y), weight = make_binary_data(), np.random.default_rng(0).exponential(size=400)
    actual, expected = (read_sample(summarize_arrays(p, y, weight * f), None) for f in (factor, 1))
    assert_allclose(actual.weights.values, expected.weights.values)
    assert_allclose(actual.weights.squares, expected.weights.squares)


@pytest.mark.parametrize("arguments", SUMMARIZE_ARGUMENTS)
def test_saved_partitions_merge_to_full_summary(arguments, tmp_path):
    rows = make_edge_case_frame().sample(fraction=1, shuffle=True, seed=0)
    for index, partition in enumerate(rows.iter_slices(700)):
        cb.summarize(partition, **arguments, scale="logit").save(tmp_path / f"{index}.json")
    merged_summary = sum(map(cb.Summary.load, tmp_path.iterdir()))
    assert_summaries_equal(merged_summary, cb.summarize(rows, **arguments))
    assert (merged_summary.scale, merged_summary.by) == ("logit", arguments.get("by"))


def test_float32_and_float64_summaries_share_bin_edges():
    summaries = [
        summarize_arrays(np.full(4, 0.7, dtype), [0, 1, 1, 1]) for dtype in (np.float32, np.float64)
    ]
    assert cb.HistogramBinning().fit(sum(summaries)).transform([0.7]) == 0.75


def test_segments_returns_summary_per_segment(tmp_path):
    p, y = make_binary_data()
    days = [datetime.date(2024, 5, 1 + row % 2) for row in range(400)]
    summarize_arrays(p, y, by=days).save(tmp_path / "days.json")
    segments = cb.Summary.load(tmp_path / "days.json").segments()
    assert list(segments) == ["2024-05-01", "2024-05-02"]
    assert_summaries_equal(segments["2024-05-02"], summarize_arrays(p[1::2], y[1::2]))


def test_merge_rejects_mismatched_scale_or_segments():
    p, y = make_binary_data()
    for other_scores in (logit(p), 300 + 500 * p):
        with pytest.raises(ScaleMismatchError, match="inferred as scale="):
            summarize_arrays(p, y) + summarize_arrays(other_scores, y)
    with pytest.raises(ScaleMismatchError, match="with scale='logit' and scale='score'"):
        summarize_arrays(p, y, scale="logit") + summarize_arrays(p, y, scale="score")
    with pytest.raises(InvalidInputError, match="with by="):
        summarize_arrays(p, y) + summarize_arrays(p, y, by=y)
    merged_summary = summarize_arrays(p, y, scale="logit") + summarize_arrays(logit(p), y)
    assert cb.PlattScaling().fit(merged_summary).scale_ == "logit"
    with pytest.raises(ScaleMismatchError, match="scale='logit'"):
        cb.metrics.log_loss(merged_summary)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("p", np.nan, "3 rows with a missing score"),
        ("y", np.nan, "3 rows with a missing label"),
        ("weight", -1, "3 rows with a weight that is negative"),
        ("counts", 0.5, "3 rows with counts"),
        ("p", -1, r"3 of 400 rows .* -1 is outside \[0, 1\]"),
        ("p", 1.0002, r"1.0002 is outside \[0, 1\]"),
        ("y", 2, "in 3 rows: 2 is one of more than two classes"),
    ],
)
def test_invalid_rows_are_counted_and_rejected(column, value, message):
    p, y = make_binary_data()
    columns = {"p": p, "y": y.astype(float), "weight": np.ones(400), "counts": np.ones(400)}
    columns[column][:3] = value
    with pytest.raises(RowError, match="row 0"):
        read_sample(*columns.values())
    summary = summarize_arrays(**columns)
    with pytest.raises(InvalidInputError, match=message):
        cb.PlattScaling().fit(summary)
    if summary.invalid:
        assert_summaries_equal(summary.drop_invalid(), summarize_arrays(p[3:], y[3:].astype(float)))


def test_summarize_drops_zero_weight_rows_without_validation():
    summary = summarize_arrays([0.2, 0.8, None, -7.0], [0, 1, 1, None], [1, 1, 0, 0])
    assert_summaries_equal(summary, summarize_arrays([0.2, 0.8], [0, 1]))


def test_fit_accepts_infinite_logits_and_rejects_infinite_scores():
    x, y = [-np.inf, -1, -1, 1, 1, np.inf], [0, 0, 1, 0, 1, 1]
    actual, expected = cb.PlattScaling().fit(summarize_arrays(x, y)), cb.PlattScaling().fit(x, y)
    assert_allclose(actual.transform(x), expected.transform(x))
    with pytest.raises(InvalidInputError, match="inf is too large"):
        cb.PlattScaling(scale="score").fit(summarize_arrays(x, y))


def test_fit_rejects_narrow_score_range_but_accepts_constant():
    p, y = make_binary_data(5000)
    for x in (1e6 + p, np.append(1e6 + p[1:], 0), 0.5 + p / 1000):
        with pytest.raises(InvalidInputError, match="range too narrow"):
            cb.PlattScaling().fit(summarize_arrays(x, y))
    constant_summary = summarize_arrays(0.123 * (1 + 1e-15 * p), y)
    assert_allclose(cb.IsotonicCalibration().fit(constant_summary).transform([0.123]), y.mean())


def test_summarize_and_fit_reject_invalid_arguments(monkeypatch):
    p, y = make_binary_data()
    rows = pl.DataFrame({"p": p, "y": y, "text": "a", "list": [[1]] * 400})
    for arguments, error_class, message in [
        (("scores.csv", "p", "y"), InvalidParameterError, "got str"),
        ((rows, "q", "y"), InvalidParameterError, "score='q' is not a column"),
        ((rows, "p", "list"), InvalidInputError, "one number or string"),
        ((rows, "p", "y", "text"), InvalidInputError, "weight='text'"),
    ]:
        with pytest.raises(error_class, match=message):
            cb.summarize(*arguments)
    with pytest.raises(InvalidParameterError, match="pass it alone"):
        cb.PlattScaling().fit(summarize_arrays(p, y), y)
    with pytest.raises(InvalidInputError, match="only one class"):
        cb.PlattScaling().fit(summarize_arrays(p, 0 * y))
    monkeypatch.setattr(cell_sums, "MAX_SEGMENTS", 100)
    with pytest.raises(InvalidInputError, match="fewer segments"):
        summarize_arrays(p, y, by=np.arange(400))


@pytest.mark.parametrize("invalid_value", [None, -1, "x", [], [[1]], {"a": 1}])
def test_load_rejects_malformed_file(invalid_value, tmp_path):
    path = tmp_path / "summary.json"
    summarize_arrays(*make_binary_data(20)).save(path)
    original_text = path.read_text()
    for name in ("scale", "single", "cells", "invalid", *json.loads(original_text)["cells"]):
        content = json.loads(original_text)
        (content if name in content else content["cells"])[name] = invalid_value
        path.write_text(json.dumps(content))
        with pytest.raises(SavedFileError, match="damaged"):
            cb.Summary.load(path)


def test_importing_summarize_does_not_import_sklearn():
    script = "import sys, calibrant; calibrant.summarize; sys.exit('sklearn' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
