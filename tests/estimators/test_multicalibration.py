"""Tests of `Multicalibration`: feature effects, fallback, validation and the estimator API."""

import pickle
import re
import sys

import lightgbm
import numpy as np
import pandas as pd
import pytest
import sklearn
from feature_data import make_drifting_feature_data, make_feature_data, make_rapid_test_data
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, logit
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from support import make_multiclass_data

import calibrant as cb
from calibrant.exceptions import (
    AmbiguousInputError,
    InputWarning,
    InvalidInputError,
    InvalidParameterError,
    NotApplicableError,
)
from calibrant.maps.trees import FeatureCorrection
from calibrant.methods.features import boosting
from calibrant.methods.features.additive_model import TrainingRows
from calibrant.validation.features import FeatureEncoder

P, Y, FRAME = make_feature_data(2000)
TEST_P, TEST_Y, TEST_FRAME = make_feature_data(20_000, seed=1)


def fit_calibrator(p=P, y=Y, frame=FRAME, **fit_params):
    return cb.Multicalibration().fit(p, y, features=frame, **fit_params)


def assert_same_predictions(actual_cal, expected_cal, atol=1e-9):
    assert actual_cal.features_
    predictions = (cal.transform(P, features=FRAME) for cal in (actual_cal, expected_cal))
    assert_allclose(*predictions, rtol=0, atol=atol)


def compute_log_loss_reduction(cal, p, y, frame):
    """Return the relative reduction in log loss of `cal` compared with its base map."""
    baseline_loss = cb.metrics.log_loss(y, expit(cal.map_.base_map.compute_logits(p)))
    return 1 - cb.metrics.log_loss(y, cal.transform(p, features=frame)) / baseline_loss


@pytest.fixture(scope="module")
def cal():
    return fit_calibrator()


def test_fit_removes_audit_segments_and_describes_features():
    cal = fit_calibrator(*make_feature_data(20_000))
    assert len(cb.audit(TEST_Y, TEST_P, TEST_FRAME).segments) >= 3
    assert not cb.audit(TEST_Y, cal.transform(TEST_P, features=TEST_FRAME), TEST_FRAME).segments
    assert [name for name in FRAME if repr(name) not in cal.description_] == ["noise"]


def test_fit_learns_interaction_without_main_effects():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(12_000, 3))
    y, p = rng.random(12_000) < expit(np.sign(x[:, 0] * x[:, 1])), np.full(6000, 0.5)
    assert (
        compute_log_loss_reduction(fit_calibrator(p, y[:6000], x[:6000]), p, y[6000:], x[6000:])
        > 0.12
    )  # optimum: 0.16


@pytest.mark.slow
def test_uninformative_features_fall_back_to_auto_calibration():
    fallback_count = 0
    for seed in range(40):
        p, y, frame = make_feature_data(1000, seed, effect_size=0)
        cal = fit_calibrator(p, y, frame)
        if not cal.features_:
            fallback_count += 1
            assert cal.description_.startswith("the features add nothing")
            expected = cb.AutoCalibration().fit(p, y).transform(TEST_P)
            assert_array_equal(cal.transform(TEST_P, features=TEST_FRAME), expected)
    assert fallback_count >= 36


@pytest.mark.slow
def test_feature_selection_does_not_overfit():
    rng = np.random.default_rng(0)
    x, p = rng.normal(size=(13_000, 200)), np.full(13_000, 0.5)
    assert not fit_calibrator(p[:3000], rng.random(3000) < 0.5, x[:3000]).features_
    y = rng.random(13_000) < expit(x[:, 150])
    cal = fit_calibrator(p[:3000], y[:3000], x[:3000])
    assert "mostly by 'x150'," in cal.description_ and len(cal.features_) < 70
    assert compute_log_loss_reduction(cal, p[3000:], y[3000:], x[3000:]) > 0.11  # optimum: 0.135


def test_groups_are_not_split_across_folds():
    """A customer's rows share one label, so folds that split a customer reward overfitting."""
    rng = np.random.default_rng(0)
    customer_ids = rng.integers(0, 150, 3000)
    y, x = (rng.random(150) < 0.4)[customer_ids], rng.normal(size=(150, 4))[customer_ids]
    p = np.full(3000, 0.4)
    assert (
        fit_calibrator(p, y, x).features_
        and not fit_calibrator(p, y, x, groups=customer_ids).features_
    )
    assert fit_calibrator(groups=np.arange(2000) // 4).features_
    with pytest.raises(InvalidInputError, match="one group"):
        fit_calibrator(groups=np.zeros(2000))


def test_extracted_trees_match_lightgbm_predictions():
    rng = np.random.default_rng(0)
    encoders = [
        FeatureEncoder("a", "number", (1.0, 2.0, 3.0)),
        FeatureEncoder("b", "category", levels=("x", "y")),
    ]
    codes = np.column_stack(
        [rng.integers(0, encoder.code_count, 5000) for encoder in encoders]
    ).astype(np.uint8)
    y = rng.random(5000) < rng.random((5, 4))[codes[:, 0], codes[:, 1]]
    rows = TrainingRows(codes, np.zeros(5000), 1.0 * y, np.ones(5000), np.arange(5000) % 5, None)
    fold_booster = boosting._FoldBooster(rows, encoders, 0, np.zeros(5000), 1)
    assert isinstance(fold_booster.booster, lightgbm.Booster)
    for _ in range(15):
        fold_booster.run_boosting_rounds()
    correction = FeatureCorrection(
        (np.zeros(5), np.zeros(4)), tuple(fold_booster.extract_trees(15))
    )
    x = np.where(codes == [4, -1], np.nan, codes)
    expected = fold_booster.booster.predict(x, raw_score=True)
    assert len(correction.trees) > 64
    assert_allclose(correction.compute_logit_offsets(list(codes.T), expected), expected, atol=1e-12)


@pytest.mark.parametrize(
    "leaking_feature",
    [
        Y,
        np.where(Y, "lost", "repaid"),
        np.where(Y, np.arange(2000) + 0.5, np.nan),
        np.where(Y, [f"case {i}" for i in range(2000)], None),
        Y + np.random.default_rng(0).normal(0, 0.1, 2000),
        Y ^ (np.arange(2000) % 100 == 0),
    ],
)
def test_target_leakage_error_names_feature(leaking_feature):
    with pytest.raises(AmbiguousInputError, match=r"'status'.*target leakage"):
        fit_calibrator(P, Y, FRAME.assign(status=leaking_feature))


def test_trusted_feature_is_exempt_from_leakage_check():
    p, y, result = make_rapid_test_data()
    features, options = {"test": result}, {"trusted_features": ["test"]}
    with pytest.raises(AmbiguousInputError, match=r"pass trusted_features=\['test'\]"):
        fit_calibrator(p, y, features)
    actual = cb.Multicalibration().fit_transform(p, y, features=features, **options)
    assert actual[result == "positive"].mean() == pytest.approx(0.98, abs=0.02)
    assert cb.compare(
        p, y, features=features, methods=[cb.Multicalibration()], **options
    ).best.features_
    with pytest.raises(AmbiguousInputError, match=r"'copy'.*=\['test', 'copy'\]"):
        fit_calibrator(p, y, features | {"copy": y}, **options)
    with pytest.raises(InvalidParameterError, match=r"\['tset'\] must name columns"):
        fit_calibrator(p, y, features, trusted_features="tset")


def test_leakage_check_rejects_rare_event_leak_and_accepts_accurate_score():
    rng = np.random.default_rng(0)
    y = np.arange(20_000) % 1000 == 0
    with pytest.raises(InvalidInputError, match=r"'loss'.*target leakage"):
        fit_calibrator(TEST_P / 300, y, {"loss": y + rng.random(20_000) / 2})
    p = expit(rng.normal(0, 40, 2000))
    fit_calibrator(p, rng.random(2000) < p, {"score": p})


def test_id_columns_are_excluded_and_not_required_by_transform(cal):
    order = Y.argsort()
    id_columns = {
        "row": np.arange(2000),
        "userId": np.arange(2000) * 977,
        "code": list(map(hex, order)),
    }
    with pytest.warns(InputWarning, match="does not use the features 'code'"):
        cal_with_ids = fit_calibrator(P[order], Y[order], FRAME.iloc[order].assign(**id_columns))
    assert_same_predictions(cal_with_ids, cal)
    assert cal_with_ids.description_.endswith(
        "left out 'code' (an id), 'row' (an id) and 'userId' (an id)"
    )


def test_fit_is_invariant_to_row_and_column_order(cal):
    order, groups = np.random.default_rng(0).permutation(2000), np.arange(2000) // 3
    shuffled_data = P[order], Y[order], FRAME.iloc[order, ::-1]
    assert_same_predictions(fit_calibrator(*shuffled_data), cal)
    assert_same_predictions(
        fit_calibrator(*shuffled_data, groups=groups[order].astype(str)),
        fit_calibrator(groups=groups),
    )


def test_counts_match_repeated_rows():
    counts = np.random.default_rng(0).integers(0, 4, 2000)
    row_indices = np.arange(2000).repeat(counts)
    assert_same_predictions(
        fit_calibrator(counts=counts),
        fit_calibrator(P[row_indices], Y[row_indices], FRAME.iloc[row_indices]),
    )


def test_rates_with_counts_match_repeated_labels():
    other_y, row_indices = np.where(np.arange(2000) % 3, Y, 0), np.tile(np.arange(2000), 2)
    rates_cal = fit_calibrator(y=(Y + other_y) / 2, counts=np.full(2000, 2))
    assert_same_predictions(
        rates_cal,
        fit_calibrator(P[row_indices], np.append(Y, other_y), FRAME.iloc[row_indices]),
        1e-4,
    )


def test_binomial_noise_in_rates_selects_no_features():
    rng = np.random.default_rng(0)
    y = rng.binomial(400, 0.3, 200) / 400
    assert not fit_calibrator(
        np.full(200, 0.3), y, rng.normal(size=(200, 4)), counts=[400] * 200
    ).features_


def test_weights_are_scale_invariant_and_zero_excludes_row():
    weights = np.random.default_rng(0).exponential(size=2000) * (np.arange(2000) >= 100)
    expected_cal = fit_calibrator(P[100:], Y[100:], FRAME[100:], sample_weight=weights[100:])
    invalid_frame = FRAME.assign(age=FRAME.age.astype(object).where(weights > 0, "?!"))
    assert_same_predictions(
        fit_calibrator(frame=invalid_frame, sample_weight=weights * 1e200), expected_cal
    )


def test_weights_correct_sampling_bias():
    p, y, frame = make_feature_data(30_000)
    is_downsampled = (y == 0) & frame.new.to_numpy()
    mask = ~is_downsampled | (np.arange(30_000) % 5 == 0)
    cal = fit_calibrator(p[mask], y[mask], frame[mask], sample_weight=1 + 4 * is_downsampled[mask])
    is_new = TEST_FRAME.new.to_numpy()
    assert cal.transform(TEST_P, features=TEST_FRAME)[is_new].mean() == pytest.approx(
        TEST_Y[is_new].mean(), 0.06
    )


def test_subsampling_of_large_input_is_unbiased(monkeypatch):
    monkeypatch.setattr("calibrant.validation.constants.MAX_IN_MEMORY_ROWS", 6000)
    cal = fit_calibrator(*make_feature_data(40_000))
    assert cal.description_.endswith("of the 40,000 rows")
    assert cal.transform(TEST_P, features=TEST_FRAME).mean() == pytest.approx(TEST_Y.mean(), 0.04)
    assert compute_log_loss_reduction(cal, TEST_P, TEST_Y, TEST_FRAME) > 0.07


@pytest.mark.slow
@pytest.mark.parametrize("row_count", [2000, 70_000])
def test_results_are_invariant_to_thread_count_and_batch_size(row_count, monkeypatch):
    data, saved_bytes = make_feature_data(row_count), []
    for thread_count in (1, 3):
        for module in ("numerics.blocks", "methods.features.boosting"):
            monkeypatch.setattr(f"calibrant.{module}.get_thread_count", lambda n=thread_count: n)
        saved_bytes.append((cal := fit_calibrator(*data)).to_bytes())
    assert saved_bytes[0] == saved_bytes[1]
    single_row_results = [
        cal.transform(data[0][[i]], features=data[2].iloc[[i]])[0] for i in range(-20, 0)
    ]
    assert_array_equal(single_row_results, cal.transform(data[0], features=data[2])[-20:])


def test_calibrator_supports_scales_shapes_and_string_labels(cal):
    expected = cal.transform(P, features=FRAME)
    two_column_scores = np.column_stack([1 - P, P])
    two_column_cal = fit_calibrator(two_column_scores, np.array(["no", "yes"])[Y])
    assert_allclose(two_column_cal.transform(two_column_scores, features=FRAME)[:, 1], expected)
    assert_array_equal(
        two_column_cal.predict(two_column_scores, features=FRAME) == "yes", expected > 0.5
    )
    assert cal.transform(P.astype(np.float32), features=FRAME).dtype == np.float32
    assert cal.transform(P[:0], features=FRAME[:0]).shape == (0,)
    for x, scale in [(logit(P), "logit"), (600 - 40 * logit(P), "score"), (100 * P, "percent")]:
        p = cb.Multicalibration(scale=scale).fit_transform(x, Y, features=FRAME)
        assert np.abs(p - expected).mean() < 0.03


def test_calibrator_follows_sklearn_estimator_api(cal):
    with pytest.raises(NotFittedError):
        clone(cal).transform(P, features=FRAME)
    assert_same_predictions(pickle.loads(pickle.dumps(cal)), cal, 0)
    with sklearn.config_context(enable_metadata_routing=True):
        step = clone(cal).set_fit_request(features=True).set_transform_request(features=True)
        actual = make_pipeline(step).fit(P, Y, features=FRAME).transform(P, features=FRAME)
    assert_array_equal(actual, cal.transform(P, features=FRAME))


def test_lightgbm_is_required_only_by_fit(monkeypatch):
    cal = cb.Multicalibration(scale="probability").fit(P, Y, features=FRAME)
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    loaded_cal = cb.load(cal.to_bytes())
    assert_same_predictions(loaded_cal, cal, 0)
    assert (repr(loaded_cal), loaded_cal.description_) == (repr(cal), cal.description_)
    with pytest.raises(ImportError, match=r'pip install "\.\[features\]"'):
        fit_calibrator()


def test_with_prior_and_with_mean_shift_predictions(cal):
    original_p, low_prior_cal = cal.transform(P, features=FRAME), cal.with_prior(0.05)
    shift = logit(low_prior_cal.transform(P, features=FRAME)) - logit(original_p)
    assert_allclose(shift, logit(0.05) - logit(Y.mean()))
    shifted_cal = cal.with_mean(0.1, P, features=FRAME)
    assert shifted_cal.transform(P, features=FRAME).mean() == pytest.approx(0.1)
    assert cal.estimate_prior(TEST_P, features=TEST_FRAME)[1] == pytest.approx(
        TEST_Y.mean(), abs=0.04
    )


@pytest.mark.slow
def test_compare_includes_multicalibration_for_binary_labels_only():
    comparison = cb.compare(P, Y, features=FRAME)
    assert comparison.winner.method == "auto by features" and comparison.best.features_
    p, y = make_multiclass_data(2000)
    assert "two classes" in cb.compare(p, y, features=FRAME).skipped["auto by features"]


@pytest.mark.parametrize("row_count", [2, 3, 12])
def test_tiny_sample_selects_no_features(row_count):
    assert not fit_calibrator(P[:row_count], np.arange(row_count) % 2, FRAME[:row_count]).features_


def test_invalid_inputs_and_unsupported_operations_raise(cal):
    for call, error_class, message in [
        (
            lambda: fit_calibrator(*make_multiclass_data(2000)),
            NotApplicableError,
            "two classes, but the scores have 4",
        ),
        (lambda: fit_calibrator(frame=None), InvalidInputError, "features is required"),
        (
            lambda: fit_calibrator(cb.summarize(pd.DataFrame({"p": P, "y": Y}), "p", "y"), None),
            InvalidParameterError,
            "a summary",
        ),
        (lambda: cal.transform(P), InvalidInputError, "features is required"),
        (lambda: cal.transform(P, FRAME), InvalidParameterError, "pass features="),
        (
            lambda: cal.transform(P, features=FRAME[:5]),
            InvalidInputError,
            "5 rows and the scores have 2000",
        ),
        (
            lambda: cal.transform(P, features=FRAME.drop(columns="age")),
            InvalidInputError,
            "lacks the required columns 'age', and",
        ),
        (
            lambda: cal.transform(P, features=FRAME.to_numpy()),
            InvalidInputError,
            "has no column names",
        ),
        (
            lambda: cal.transform(P, features=FRAME.assign(age="old")),
            InvalidInputError,
            "'age' must contain numbers.*'old'",
        ),
        (lambda: cal.inverse_transform(0.5), InvalidParameterError, "no cut-off"),
        (cal.to_torch, InvalidParameterError, "no torch module"),
        (
            lambda: cb.PerGroup(cal).fit(P, Y, groups=Y),
            InvalidParameterError,
            "got calibrator=Multicalibration",
        ),
        (
            lambda: cb.PlattScaling().fit(P, Y).transform(P, features=FRAME),
            InvalidParameterError,
            "omit features",
        ),
    ]:
        with pytest.raises(error_class, match=message):
            call()


def test_transform_rejects_array_with_different_column_count():
    x = FRAME.drop(columns="country").to_numpy(float)
    with pytest.raises(InvalidInputError, match="5 unnamed columns"):
        fit_calibrator(frame=x).transform(P, features=np.column_stack([P, x]))


def test_unseen_category_warns_and_gets_intermediate_probability(cal):
    young_frame = FRAME.assign(age=20)
    with pytest.warns(InputWarning, match=r"'country'.* in 2,000 of 2,000 rows"):
        unseen_mean = cal.transform(P, features=young_frame.assign(country="fr")).mean()
    known_means = [
        cal.transform(P, features=young_frame.assign(country=country)).mean()
        for country in ("DE", "FR")
    ]
    assert known_means[0] - 0.02 < unseen_mean < known_means[1]


def test_transform_warns_on_all_missing_feature(cal):
    with pytest.warns(InputWarning, match=r"'ratio' is missing.* 1.% of the rows in fit"):
        cal.transform(P, features=FRAME.assign(ratio=None))


def test_compare_fits_all_folds_with_one_string_in_numeric_feature():
    frame = FRAME.assign(age=["unknown", *FRAME.age[1:]])
    assert cb.compare(P, Y, features=frame, methods=[cb.Multicalibration()]).best.features_


def test_worker_threads_print_no_lightgbm_warnings(capfd):
    p, y, frame = make_feature_data()
    cb.Multicalibration().fit(p, y, features=frame[["country"]])
    assert capfd.readouterr() == ("", "")


def measure_gains(frame, **fit_params):
    """Fit to the first 6,000 rows. Return the reported gain, and the gain on the later rows."""
    train, test = frame[:6000], frame[6000:]
    fit_params = {name: train[column] for name, column in fit_params.items()}
    cal = cb.Multicalibration().fit(train.p, train.y, features=train[["x"]], **fit_params)
    baseline = cb.AutoCalibration().fit(train.p, train.y).transform(test.p)
    losses = [
        cb.metrics.log_loss(test.y, p) for p in (cal.transform(test.p, features=test), baseline)
    ]
    match = re.search(r"saved ([\d.]+)%", cal.description_)
    return float(match[1]) / 100 if match else 0.0, 1 - losses[0] / losses[1]


@pytest.mark.parametrize(
    "compute_effect",
    [lambda time: 1.5 - 2.2 * time, lambda time: np.where(time < 0.6, 1, -0.5)],
    ids=["gradual", "abrupt"],
)
def test_forward_folds_do_not_harm_later_rows_under_drift(compute_effect):
    frame = make_drifting_feature_data(compute_effect)
    reported_gain, later_gain = measure_gains(frame)
    assert reported_gain > 0.03 and later_gain < -0.03
    reported_gain, later_gain = measure_gains(frame, time="day")
    assert reported_gain < 0.003 and later_gain > -0.001


def test_forward_folds_keep_stable_effect():
    frame = make_drifting_feature_data(lambda time: 0.7)
    reported_gain, later_gain = measure_gains(frame, time="day")
    assert later_gain > 0.9 * measure_gains(frame)[1] > 0.04
    assert reported_gain == pytest.approx(later_gain, abs=0.025)


def test_forward_folds_are_invariant_to_row_order_and_time_format():
    frame = make_drifting_feature_data(lambda time: 0.7, 2000)
    shuffled = frame.sample(frac=1, random_state=0)
    actual, expected = (
        cb.Multicalibration()
        .fit(rows.p, rows.y, features=rows[["x"]], time=time)
        .transform(frame.p, features=frame)
        for rows, time in ((shuffled, shuffled.day.dt.strftime("%d %b %Y")), (frame, frame.day))
    )
    assert_allclose(actual, expected, atol=1e-4)


def test_time_is_routed_and_validated():
    frame = make_drifting_feature_data(lambda time: 0.7, 2000)
    arguments = {"features": frame[["x"]], "time": frame.day}
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(cb.Multicalibration().set_fit_request(features=True, time=True))
        pipeline.fit(frame[["p"]], frame.y, **arguments)
    assert "predicted from earlier ones" in pipeline[-1].description_
    for time, message in ((np.ones(2000), "one distinct value"), ([1, 2], "2 values for 2000")):
        with pytest.raises(InvalidInputError, match=message):
            cb.Multicalibration().fit(frame.p, frame.y, features=frame[["x"]], time=time)


@pytest.mark.parametrize("effect", [0.0, 1.5])
def test_forward_folds_learn_a_level_that_only_the_last_block_has(effect):
    rng, day = np.random.default_rng(0), np.arange(48_000) // 400
    z, is_new = rng.normal(-1, 1, len(day)), (day >= 102) & (rng.random(len(day)) < 0.4)
    features = {"channel": np.where(is_new, "new", rng.choice(["a", "b"], len(day)))}
    true_p = expit(z + effect * is_new)
    y = rng.random(len(day)) < true_p
    cal = cb.Multicalibration().fit(expit(z), y, features=features, time=day)
    errors = cal.transform(expit(z), features=features) - true_p
    assert_allclose([errors[is_new].mean(), errors[~is_new].mean()], 0, atol=0.06)
