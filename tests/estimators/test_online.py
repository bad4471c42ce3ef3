"""Tests of `OnlineCalibration`: drift tracking, period validation and saved state."""

import copy
import json
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.special import expit, logit, softmax
from sklearn.base import clone
from sklearn.metrics import log_loss
from support import import_onnxruntime, make_binary_data, make_multiclass_data

import calibrant as cb
from calibrant.exceptions import (
    CalibrantError,
    InputWarning,
    InvalidInputError,
    InvalidParameterError,
    RowError,
    ScaleMismatchError,
    StalePeriodError,
)

GRID = np.linspace(0.02, 0.98, 25)
SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"


def simulate_stream(period_count, rows_per_period, true_logit, seed=0, mean=-1.0):
    rng = np.random.default_rng(seed)
    time = np.arange(period_count).repeat(rows_per_period)
    z = rng.normal(mean, 1.3, len(time))
    q = expit(true_logit(z, time))
    return expit(z), (rng.random(len(z)) < q).astype(int), time, q


def predict_walk_forward(cal, scores, y, time):
    """Predict each period after the first with the calibrator fitted to all earlier periods."""
    p = np.full(np.shape(scores), np.nan)
    for period in np.unique(time):
        mask = time == period
        if period:
            p[mask] = cal.transform(scores[mask])
        cal.partial_fit(scores[mask], y[mask])
    return p


def compute_logit_rmse(p, q):
    """Return the RMSE between the logits of `p` and `q`, weighted by ``q * (1 - q)``."""
    return np.sqrt(np.average((logit(p) - logit(q)) ** 2, weights=q * (1 - q)))


@pytest.mark.parametrize(
    ("true_logit", "max_error"),
    [
        (lambda z, t: z, 0.04),
        (lambda z, t: z + 1.2 * (t >= 25), 0.15),
        (lambda z, t: z * (1 - t / 80) + t / 30, 0.17),
        (lambda z, t: 0.3 * z + 1.5 * np.tanh(2 * (z + 1)), 0.1),
    ],
    ids=["stable", "jump", "trend", "nonlinear"],
)
def test_predictions_track_stable_and_drifting_streams(true_logit, max_error):
    scores, y, time, q = simulate_stream(60, 400, true_logit)
    p = predict_walk_forward(cb.OnlineCalibration(), scores, y, time)
    assert compute_logit_rmse(p[time >= 30], q[time >= 30]) < max_error


def test_predictions_track_rare_events_and_decreasing_scores():
    scores, y, time, q = simulate_stream(30, 5000, lambda z, t: z + (t >= 10), mean=-6)
    for input_scores in (scores, (600 - 40 * logit(scores)).round()):
        p = predict_walk_forward(cb.OnlineCalibration(), input_scores, y, time)
        assert compute_logit_rmse(p[time >= 20], q[time >= 20]) < 0.3


def test_multiclass_predictions_track_temperature_and_prior():
    rng = np.random.default_rng(0)
    time = np.arange(40).repeat(400)
    z = rng.normal(0, 2, (len(time), 4))
    q = softmax(np.where(time[:, None] < 15, z, 0.5 * z + [1, 0, 0, -1]), axis=1)
    y = (np.log(q) + rng.gumbel(size=z.shape)).argmax(axis=1)
    cal, is_evaluated = cb.OnlineCalibration(), time >= 20
    p = predict_walk_forward(cal, z, y, time)
    assert (
        log_loss(y[is_evaluated], p[is_evaluated])
        < log_loss(y[is_evaluated], q[is_evaluated]) + 0.01
    )
    np.testing.assert_allclose(cal.prior_, q[is_evaluated].mean(axis=0), atol=0.05)


@pytest.mark.parametrize("make_data", [make_binary_data, make_multiclass_data])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_fit_matches_partial_fit_per_period_with_save_and_load(make_data, is_weighted):
    scores, y = make_data(600)
    rng = np.random.default_rng(1)
    time = np.datetime64("2024-01-01") + rng.choice([0, 3, 8, 9, 30, 100, 101, 130], len(y)).astype(
        "m8[D]"
    )
    fit_params = {"sample_weight": 7 * rng.random(len(y)), "counts": rng.integers(0, 3, len(y))}
    fit_params = fit_params if is_weighted else {}
    batch_cal = cb.OnlineCalibration("week").fit(scores, y, time=time, **fit_params)
    incremental_cal, reloaded_cal = cb.OnlineCalibration("week"), cb.OnlineCalibration("week")
    weeks = pd.DatetimeIndex(time).to_period("W")
    for week in weeks.unique().sort_values():
        mask = weeks == week
        period_params = {name: values[mask] for name, values in fit_params.items()}
        incremental_cal.partial_fit(scores[mask], y[mask], time=time[mask], **period_params)
        reloaded_cal = cb.load(
            reloaded_cal.partial_fit(
                scores[mask], y[mask], time=time[mask], **period_params
            ).to_bytes()
        )
    assert reloaded_cal.to_bytes() == incremental_cal.to_bytes()
    assert is_weighted or batch_cal.to_bytes() == incremental_cal.to_bytes()
    np.testing.assert_allclose(
        batch_cal.transform(scores), incremental_cal.transform(scores), rtol=1e-7
    )


def test_time_gap_increases_weight_of_new_period_in_any_unit():
    scores, y, time, _ = simulate_stream(11, 200, lambda z, t: z + t / 10 + (t == 10))

    def fit_and_transform_grid(times):
        return cb.OnlineCalibration().fit(scores, y, time=times, allow_gaps=True).transform(GRID)

    time_with_gap = np.where(time == 10, 60, time)
    assert fit_and_transform_grid(time_with_gap).mean() > fit_and_transform_grid(time).mean() + 0.01
    np.testing.assert_allclose(
        fit_and_transform_grid(
            np.datetime64("2024-01-01") + time_with_gap.astype("timedelta64[W]")
        ),
        fit_and_transform_grid(time_with_gap),
    )


def test_partial_fit_rejects_invalid_period_and_preserves_state():
    scores, y = make_binary_data()
    cal = cb.OnlineCalibration("month").fit(scores, y, time="2024-03-05").partial_fit(scores, y)
    original_bytes = cal.to_bytes()
    for options, error_class, message in [
        ({"time": "2024-04-30"}, StalePeriodError, "400 rows of the period 2024-04 may have been"),
        ({"time": "2024-03-05"}, StalePeriodError, "400 rows of the period 2024-03 may have been"),
        ({"time": 5}, InvalidParameterError, "requires dates"),
        ({"new_only": True}, InvalidParameterError, "these rows have none"),
        ({"new_only": True, "append": True}, InvalidParameterError, "cannot be combined"),
    ]:
        with pytest.raises(error_class, match=message):
            cal.partial_fit(scores, y, **options)
    assert cal.to_bytes() == original_bytes


def test_periods_with_missing_labels_are_skipped_and_learnt_later():
    scores, y, time, _ = simulate_stream(8, 50, lambda z, t: z)
    is_pending = np.isin(time, [4, 7])
    incomplete_y = np.where(is_pending & (y == 0), None, y)
    with pytest.warns(InputWarning, match="skipped 100 rows of the periods 4, 7"):
        cal = cb.OnlineCalibration().fit(scores, incomplete_y, time=time)
    assert (cal.row_counts_["learnt"], cal.row_counts_["pending"]) == (300, 100)
    with pytest.raises(InvalidInputError, match="no period has all its labels"):
        cal.partial_fit(scores[350:], incomplete_y[350:], time=time[350:])
    cal.partial_fit(scores[is_pending], y[is_pending], time=time[is_pending])
    expected = cb.OnlineCalibration().fit(scores, y, time=time)
    assert cal.description_ == expected.description_
    np.testing.assert_allclose(cal.transform(GRID), expected.transform(GRID), atol=2e-3)


@pytest.mark.parametrize(
    ("scale", "scores"),
    [
        ("auto", [0.3, 0, 1, 0.3, 1e-300]),
        ("logit", [0.5, -np.inf, np.inf, 900, -3]),
        ("score", [600, 600, 1e9, -5, 0]),
        ("percent", [30, 0, 100, 2, 99]),
    ],
)
def test_single_row_periods_give_monotone_map(scale, scores):
    cal = cb.OnlineCalibration(scale=scale)
    for score, outcome in zip(scores * 2, [1, 1, 0, 1, 0, 0, 0, 1, 0, 1], strict=True):
        cal = cb.load(cal.partial_fit([score], [outcome]).to_bytes())
        p = cal.transform(np.unique(scores))
        assert ((p > 0) & (p < 1)).all() and len(set(np.sign(np.diff(p))) - {0}) == 1


def test_single_row_fit_stays_near_identity_and_accepts_new_scores():
    assert np.abs(cb.OnlineCalibration().fit([0.5], [1]).transform(GRID) - GRID).max() < 0.12
    cal = cb.OnlineCalibration(scale="logit").fit([9.0], [1])
    assert cal.transform(np.linspace(-5, -1, 50)).max() < 0.5
    assert cb.OnlineCalibration().fit([[0.2, 0.3, 0.5]], [2]).score_classes_.tolist() == [0, 1, 2]


def test_partial_fit_reuses_schema_of_first_period():
    scores, y = make_binary_data()
    cal = cb.OnlineCalibration(pos_label="bad").fit(scores[:1], ["bad"])
    cal.partial_fit(scores, np.where(y, "bad", "good")).partial_fit(scores[:2], ["good"] * 2)
    assert cal.score_classes_.tolist() == ["good", "bad"]
    with pytest.raises(InvalidInputError, match="'god'"):
        cal.partial_fit(scores[:1], ["god"])
    with pytest.raises(RowError, match="not a probability"):
        cal.partial_fit(logit(scores), np.where(y, "bad", "good"))
    with pytest.raises(ScaleMismatchError, match="look like probabilities"):
        cb.OnlineCalibration().fit(logit(scores), y).partial_fit(scores, y)
    p, y = make_multiclass_data()
    frame = pd.DataFrame(p, columns=list("abcd"))
    calibrators = [
        cb.OnlineCalibration().fit(frame, y).partial_fit(next_frame, y)
        for next_frame in (frame, frame.iloc[:, ::-1])
    ]
    assert calibrators[0].to_bytes() == calibrators[1].to_bytes()


def test_weight_scale_is_consistent_across_small_periods():
    scores, y, time, q = simulate_stream(300, 40, lambda z, t: z, mean=-3)
    mask = (y == 1) | (np.arange(len(y)) % 20 == 0)
    weights = np.where(y, 1, 20)[mask]
    cal = cb.OnlineCalibration().fit(scores[mask], y[mask], weights, time=time[mask])
    assert compute_logit_rmse(cal.transform(scores), q) < 0.2


def test_fit_to_summaries_matches_fit_to_rows():
    scores, y, time, _ = simulate_stream(5, 300, lambda z, t: z + t / 5)
    frame = pl.DataFrame({"p": scores.round(2), "y": y, "t": time, "w": 1.0 + time + y})
    rows_cal = cb.OnlineCalibration().fit(frame["p"], y, frame["w"], time=time)
    incremental_cal = cb.OnlineCalibration()
    for (t,), period_frame in frame.group_by("t", maintain_order=True):
        incremental_cal.partial_fit(cb.summarize(period_frame, "p", "y", "w"), time=t)
    for cal in (
        incremental_cal,
        cb.OnlineCalibration().fit(cb.summarize(frame, "p", "y", "w", by="t")),
    ):
        np.testing.assert_allclose(cal.transform(GRID), rows_cal.transform(GRID), atol=1e-4)


@pytest.mark.slow
def test_state_size_is_bounded():
    scores, y, time, _ = simulate_stream(800, 20, lambda z, t: z)
    cal = cb.OnlineCalibration().fit(scores[:8000], y[:8000], time=time[:8000])
    size = len(cal.to_bytes())
    cal.partial_fit(scores[8000:], y[8000:], time=time[8000:])
    assert len(cal.to_bytes()) < 1.05 * size < 150_000


def test_calibrator_supports_runtime_onnx_sql_and_per_group():
    onnxruntime = import_onnxruntime()
    for make_data in (make_multiclass_data, make_binary_data):
        scores, y = make_data()
        cal = clone(cb.OnlineCalibration()).fit(scores, y, time=np.arange(400) // 100)
        p = cal.transform(scores)
        np.testing.assert_array_equal(cb.runtime.load(cal.to_bytes()).transform(scores), p)
        session = onnxruntime.InferenceSession(cal.to_onnx().SerializeToString())
        np.testing.assert_allclose(session.run(None, {"scores": scores})[0], p)
    table = duckdb.from_df(pd.DataFrame({"s": scores}))
    np.testing.assert_allclose(np.ravel(table.select(cal.to_sql("s")).fetchall()), p)
    per_group_cal = cb.PerGroup(cb.OnlineCalibration()).fit(scores, y, groups=np.arange(400) % 2)
    assert isinstance(cb.load(per_group_cal.to_bytes()), cb.PerGroup)


def test_partial_fit_rejects_shifted_prior_and_changed_period():
    cal = cb.OnlineCalibration().fit(*make_binary_data())
    with pytest.raises(InvalidParameterError, match="update the original"):
        cb.load(cal.with_prior(0.1).to_bytes()).partial_fit(*make_binary_data())
    with pytest.raises(InvalidParameterError, match="fitted period, None"):
        cal.set_params(period="day").partial_fit(*make_binary_data())


@pytest.mark.parametrize("name", ["online", "online-multiclass"])
def test_released_state_gives_recorded_update(name):
    case = json.loads((SAVED_DIRECTORY / "expected.json").read_text())[f"version-2/{name}"]
    cal = cb.load(SAVED_DIRECTORY / "version-2" / f"{name}.json")
    cal.partial_fit(case["scores"], case["y"], time=case["time"])
    np.testing.assert_allclose(cal.transform(case["scores"]), case["updated"], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("make_data", [make_binary_data, make_multiclass_data])
def test_corrupted_state_is_rejected_or_updatable(make_data):
    document = json.loads(
        cb.OnlineCalibration().fit(*make_data(60), time=np.arange(60) // 8).to_bytes()
    )

    def iter_corrupted_copies(node):
        for key in node if isinstance(node, dict) else [0][: len(node)]:
            corrupted_children = (
                iter_corrupted_copies(node[key]) if isinstance(node[key], dict | list) else ()
            )
            for value in (None, "x", -1, 0, 7, 1e308, -1e308, [], *corrupted_children):
                corrupted_node = copy.copy(node)
                corrupted_node[key] = value
                yield corrupted_node

    scores, y = make_data(20, seed=1)
    for state in iter_corrupted_copies(document["state"]):
        try:
            cal = cb.load(json.dumps(document | {"state": state}).encode())
            cal.partial_fit(scores, y, time=[0, 5, 7, 8] * 5, append=True, allow_gaps=True)
        except CalibrantError as error:
            assert any(
                text in str(error)
                for text in ("is damaged", "update the original", "earlier times")
            )
            continue
        assert np.isfinite(cb.load(cal.to_bytes()).transform(scores)).all()


@pytest.mark.parametrize(("bias", "tolerance"), [(0, 0.002), (1, 0.02)])
def test_single_multiclass_period_corrects_only_a_real_bias(bias, tolerance):
    rng = np.random.default_rng(0)
    z = rng.normal(size=(3000, 3))
    p, true_p = softmax(z, axis=1), softmax(z + np.array([bias, 0, 0]), axis=1)
    y = (rng.random((3000, 1)) > true_p.cumsum(axis=1)).sum(axis=1)
    calibrated = cb.OnlineCalibration().fit(p, y).transform(p)
    assert np.abs(calibrated - true_p).mean() < tolerance
